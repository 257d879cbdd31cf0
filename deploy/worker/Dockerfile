# An example worker; build it from the repository's root. For a GPU, give it a base with PyTorch.

ARG WORKER_IMAGE=python:3.12-slim

FROM ${WORKER_IMAGE}
COPY pyproject.toml /src/
COPY docs/python.md /src/docs/
COPY proto /src/proto
COPY client/python /src/client/python
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --quiet --no-cache-dir /src safetensors
COPY deploy/worker/*.py /app/
ENV GPUMEMD_ADDRESS=unix:/run/gpumemd/gpumemd.sock
# A user of its own, in the group of the daemon's socket.
USER 10002:10001
CMD ["python3", "/app/worker.py"]
