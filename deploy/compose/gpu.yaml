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
  model:
    build:
      args:
        WORKER_IMAGE: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
  worker:
    deploy: *gpus
