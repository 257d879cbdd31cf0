# Gives the daemon and the workers the host's GPUs, and the workers PyTorch.
x-gpus: &gpus
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  daemon:
    environment:
      GPUMEMD_BACKEND: cuda
    deploy: *gpus
    volumes:
      # Without a cache, a driver that must compile the kernels does so once for each GPU.
      - kernels:/var/cache/gpumemd
  model:
    build:
      args:
        WORKER_IMAGE: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
  worker:
    deploy: *gpus

volumes:
  kernels:
