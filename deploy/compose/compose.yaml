# The daemon, its keeper, and two workers that map one copy of a model.
# Add `-f gpu.yaml` to use a GPU, and `-f sources.yaml` to load from URLs.
name: gpumemd

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  network_mode: none

services:
  # Holds the bundles while the daemon is replaced. So that Compose leaves it alone then, its image
  # has a name of its own and nothing depends on it. The two may start in any order.
  keeper:
    <<: *confined
    image: gpumemd-keeper
    build: ../..
    entrypoint: [gpumemd-keeper, --listen=/run/gpumemd-keeper/keeper.sock]
    environment:
      NVIDIA_VISIBLE_DEVICES: void
    healthcheck:
      test: [CMD, test, -S, /run/gpumemd-keeper/keeper.sock]
    restart: unless-stopped
    volumes:
      - keeper:/run/gpumemd-keeper

  daemon:
    <<: *confined
    image: gpumemd
    build: ../..
    command: [--keeper=/run/gpumemd-keeper/keeper.sock, --state-dir=/var/lib/gpumemd]
    restart: unless-stopped
    ulimits:
      memlock: -1
    volumes:
      - socket:/run/gpumemd
      - keeper:/run/gpumemd-keeper:ro,nocopy
      - models:/models:ro
      - state:/var/lib/gpumemd

  # Stands for fetching a real model.
  model:
    <<: *confined
    image: gpumemd-worker
    build:
      context: ../..
      dockerfile: deploy/worker/Dockerfile
    command: [python3, /app/make_model.py, /models]
    user: "0:0"
    volumes:
      - models:/models

  worker:
    <<: *confined
    image: gpumemd-worker
    pull_policy: never
    restart: unless-stopped
    deploy:
      replicas: 2
    depends_on:
      daemon: {condition: service_healthy}
      model: {condition: service_completed_successfully}
    volumes:
      # Connecting needs no write access to the folder, and without it no worker can replace the
      # socket. nocopy leaves the folder's owner to the daemon's image.
      - socket:/run/gpumemd:ro,nocopy

volumes:
  socket:
  keeper:
  models:
  state:
