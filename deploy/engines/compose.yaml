# Adds an engine to ../compose/compose.yaml and gpu.yaml, from whose folder paths are taken.
# MODEL is a folder beneath /srv/models.
x-engine: &engine
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  group_add: ["10001"]
  restart: unless-stopped
  shm_size: 1g
  tmpfs: ["/tmp:exec"] # Compiled kernels are loaded from there.
  depends_on:
    daemon: {condition: service_healthy}
  volumes:
    - socket:/run/gpumemd:ro,nocopy
    - /srv/models:/models:ro
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  vllm:
    <<: *engine
    build:
      context: ../..
      dockerfile: deploy/engines/Dockerfile
    entrypoint: [vllm, serve]
    command: ["/models/${MODEL}", --load-format=gpumemd]
    ports: ["127.0.0.1:8000:8000"]

  sglang:
    <<: *engine
    build:
      context: ../..
      dockerfile: deploy/engines/Dockerfile
      args: {ENGINE_IMAGE: "lmsysorg/sglang:v1.0.1"}
    entrypoint: [python3, -m, sglang.launch_server]
    command: ["--model-path=/models/${MODEL}", --load-format=gpumemd, --host=0.0.0.0]
    ports: ["127.0.0.1:30000:30000"]
