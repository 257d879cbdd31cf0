"""from_pretrained against transformers' own, what its guards cost, and push against a plain copy.

The model is a random Qwen3 of 8 GB, in a hub cache in $TMPDIR.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from figures import Baseline, report
from harness import BACKEND, BIN, verify
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3Config, Qwen3ForCausalLM
from transformers.utils import logging

import gpumemd
import gpumemd.torch
from gpumemd.testing import Daemon

RUNS = 3
NAME, TINY = "bench/model", "bench/tiny"
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
LARGE = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}

logging.disable_progress_bar()


def make_model(sizes: dict[str, int]) -> Any:
    config = Qwen3Config(num_key_value_heads=8, tie_word_embeddings=True, **sizes)
    with torch.device(BACKEND):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save_in_cache(model: Any, cache: Path, name: str) -> None:
    """As huggingface_hub lays a download out."""
    root, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    model.save_pretrained(root / "snapshots" / commit, max_shard_size="1GB")
    (root / "blobs").mkdir()
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)

    def link(path: Path) -> None:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        path.rename(root / "blobs" / digest)
        path.symlink_to(f"../../blobs/{digest}")

    with ThreadPoolExecutor() as threads:
        list(threads.map(link, list((root / "snapshots" / commit).iterdir())))


def seconds(work: Callable[[], object]) -> float:
    getattr(torch, BACKEND).synchronize()
    start = time.perf_counter()
    work()
    getattr(torch, BACKEND).synchronize()
    return time.perf_counter() - start


def logits_of(model: Any) -> str:
    with torch.no_grad():
        logits = model(torch.arange(32, device=BACKEND)[None]).logits
    return hashlib.sha256(logits.float().cpu().numpy()).hexdigest()


class Worker:
    """What a worker's process keeps between the calls of the functions below."""

    model: Any


def load(name: str, cache: Path, address: str | None) -> float:
    """Through the daemon, or without an address by transformers. Returns the seconds."""

    def work() -> None:
        options: dict[str, Any] = {"cache_dir": cache, "local_files_only": True}
        if address is None:
            Worker.model = Qwen3ForCausalLM.from_pretrained(name, device_map=BACKEND, **options)
        else:
            client = gpumemd.connect(address)
            Worker.model = gpumemd.torch.from_pretrained(name, client=client, **options)

    gc.collect()  # Or the imports' garbage is collected during one load or another, by chance.
    return seconds(work)


def answer_and_drop() -> str:
    logits = logits_of(Worker.model)
    Worker.model = None
    torch.cuda.empty_cache()
    return logits


def measure_loading(daemon: Daemon, client: gpumemd.Client, model: Any, cache: Path) -> None:
    """Each load is in a process of its own, which has loaded only a tiny model before."""
    size, expected = sum(p.nbytes for p in model.parameters()), logits_of(model)
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        addresses = [None, daemon.address, daemon.address] * RUNS
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in addresses]
        workers = list(zip(pools, addresses, strict=True))
        for warming in [pool.submit(load, TINY, cache, address) for pool, address in workers]:
            warming.result()
        for pool in pools:
            pool.submit(answer_and_drop).result()
        times, extras = [], []
        for number, (pool, address) in enumerate(workers):
            time.sleep(1.2)  # The daemon's cache empties.
            free = client.list_devices()[0].free_bytes
            times.append(1000 * pool.submit(load, NAME, cache, address).result())
            extras.append(100 * (free - client.list_devices()[0].free_bytes) / size)
            verify(pool.submit(answer_and_drop).result() == expected, "a worker")
            for bundle in client.list() if number % 3 == 2 else ():
                client.unpublish(bundle.name)
    theirs, first, later = (statistics.median(times[kind::3]) for kind in range(3))
    report("The first worker", first, "ms", Baseline("transformers", theirs, target=0.5))
    report("A later worker", later, "ms", Baseline("transformers", theirs, target=0.1))
    if BACKEND == "cuda":
        report("GPU memory beyond the model's, first", max(extras[1::3]) - 100, "%", target=1)
        report("GPU memory beyond the model's, later", max(extras[2::3]), "%", target=1)


def measure_pushing(client: gpumemd.Client, model: Any) -> None:
    size = sum(p.nbytes for p in model.parameters())
    source = torch.empty(size, dtype=torch.uint8, device=BACKEND)
    target = torch.empty_like(source)
    plain = statistics.median(seconds(lambda: target.copy_(source)) for _ in range(9))
    gpumemd.torch.push(client, "policy", model)
    follower = gpumemd.torch.from_pretrained("policy", client=client)
    weights, pushes, wakes = gpumemd.torch.weights_of(follower), [], []
    for _ in range(9):
        model.model.norm.weight.data += 0.125
        pushes.append(seconds(lambda: gpumemd.torch.push(client, "policy", model)))
        wakes.append(seconds(weights.wake))
        verify(logits_of(follower) == logits_of(model), "a push")
    ceiling = Baseline("a plain copy", size / plain / 1e9, target=0.5, ceiling=True)
    report("Push", size / statistics.median(pushes) / 1e9, "GB/s", ceiling)
    report("A follower's wake", 1000 * statistics.median(wakes), "ms")
    with torch.no_grad():
        measure_guards(
            follower, gpumemd.torch.from_pretrained("policy", client=client, private="*")
        )


def measure_guards(guarded: Any, plain: Any) -> None:
    """The two take turns, step by step. Eager decoding is bound by Python, as the guards are."""
    tokens = torch.ones(1, 32, dtype=torch.long, device=BACKEND)
    models = [(model, DynamicCache(config=model.config)) for model in (guarded, plain)]
    times: list[list[float]] = [[], []]
    for model, past in models:
        model(tokens, past_key_values=past)
    for _ in range(150):
        for (model, past), own in zip(models, times, strict=True):
            own.append(seconds(partial(model, tokens[:, :1], past_key_values=past)))
            past.crop(-1)  # Attention plans its kernel anew for each length.
    verify(logits_of(guarded) == logits_of(plain), "decoding")
    ours, theirs = (1000 * statistics.median(own) for own in times)
    report("A decode step", ours, "ms", Baseline("without guards", theirs, target=1.02))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as cache,
        Daemon(backend=BACKEND, binary=BIN / "gpumemd") as daemon,
        daemon.connect() as client,
    ):
        model = make_model(
            LARGE if BACKEND == "cuda" else LARGE | SMALL | {"num_hidden_layers": 36}
        )
        save_in_cache(make_model(SMALL), Path(cache), TINY)
        save_in_cache(model, Path(cache), NAME)
        measure_loading(daemon, client, model, Path(cache))
        measure_pushing(client, model)


if __name__ == "__main__":
    main()
