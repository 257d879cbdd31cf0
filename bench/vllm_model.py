"""What the benchmarks of vLLM share: a random Qwen3 of 16 GB, and the engine's settings."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from harness import BACKEND

PROMPT = list(range(100, 164))
NEW_TOKENS = 32
ON_GPU = BACKEND == "cuda"
SETTINGS: dict[str, Any] = {
    "attention_backend": "TRITON_ATTN" if ON_GPU else "CPU_ATTN",
    "compilation_config": (
        {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        if ON_GPU
        else {"mode": 0, "custom_ops": ["none"]}
    ),
    "enable_prefix_caching": False,  # It changes the order of sums, and so may change a token.
    "enforce_eager": not ON_GPU,
    "kernel_config": {"enable_flashinfer_autotune": False},
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 8,
    "skip_tokenizer_init": True,
}
SMALL_KV_CACHE = {"kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.3}


def save_model(folder: Path) -> int:
    """Returns the size."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen3Config

    large = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
    config = Qwen3Config(num_key_value_heads=8, **(large if ON_GPU else small))
    with torch.device(BACKEND):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    os.sync()  # Or writing back would slow the first starts.
    return sum(parameter.nbytes for parameter in model.parameters())


def environment(address: str, caches: Path) -> dict[str, str]:
    """Every compiler keeps its files beneath `caches`."""
    names = """CUDA_CACHE_PATH FLASHINFER_WORKSPACE_BASE TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR
        VLLM_CACHE_ROOT"""
    return {
        **os.environ,
        **{name: str(caches / name.lower()) for name in names.split()},
        "GLOO_SOCKET_IFNAME": "lo",
        "GPUMEMD_ADDRESS": address,
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_DEEP_GEMM": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
