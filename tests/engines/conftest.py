"""Tests of the real engines, on a GPU if there is one. Each has an environment of its own."""

import os
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
os.environ.setdefault("GPUMEMD_BINARY", str(HERE.parents[1] / "build/release/bin/gpumemd"))
os.environ |= {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "USE_HUB_KERNELS": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
if not torch.cuda.is_available():
    sys.path.insert(0, str(HERE / "on_cpu"))
    os.environ |= {
        "PYTHONPATH": os.pathsep.join([sys.path[0], *filter(None, [os.getenv("PYTHONPATH")])]),
        "SGLANG_USE_CPU_ENGINE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_TARGET_DEVICE": "cpu",
    }


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.gpumemd(allow_leaks=True))  # Bundles outlive engines.


@pytest.fixture
def daemon(gpumemd_daemon):
    return gpumemd_daemon


@pytest.fixture
def client(gpumemd_client):
    return gpumemd_client
