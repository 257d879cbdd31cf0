"""Loading a checkpoint to the GPU, against other loaders, the bus and the disk.

The files take 11 GB in $TMPDIR, whose disk is the one that is measured.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import mmap
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from figures import Baseline, report
from harness import BACKEND, BIN, MIB, gpu_daemon, run_json, verify
from safetensors.torch import load_file, save_file

import gpumemd
import gpumemd.torch

DEVICE = "cpu" if BACKEND == "cpu" else "cuda:0"
SHARDS, TENSORS = 4, 300
SHAPE = (4096, 4352 if DEVICE != "cpu" else 64)

Tensors = Mapping[str, torch.Tensor]


def write_checkpoint(folder: Path) -> tuple[Tensors, list[Path]]:
    tensors = {
        f"layer.{i}.weight": torch.randn(SHAPE, dtype=torch.bfloat16, device=DEVICE)
        for i in range(TENSORS)
    }
    files = [folder / f"model-{i + 1:05}-of-{SHARDS:05}.safetensors" for i in range(SHARDS)]
    homes = {name: files[i * SHARDS // TENSORS].name for i, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))

    def write(file: Path) -> None:
        save_file({k: v.cpu() for k, v in tensors.items() if homes[k] == file.name}, file)
        with file.open("rb") as written:
            os.fsync(written)

    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write, files))
    return tensors, files


def evict(files: list[Path]) -> None:
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(files: list[Path], threads: int, flags: int) -> float:
    """Reads the files in order, 4 MiB at a time, and returns GB/s."""
    evict(files)
    descriptors = [os.open(file, os.O_RDONLY | flags) for file in files]
    chunks = iter([(d, at) for d in descriptors for at in range(0, os.fstat(d).st_size, 4 * MIB)])
    start = time.perf_counter()

    def read(_: int) -> int:
        buffer, done = mmap.mmap(-1, 4 * MIB), 0
        while chunk := next(chunks, None):
            done += os.preadv(chunk[0], [buffer], chunk[1])
        return done

    with ThreadPoolExecutor(threads) as pool:
        rate = sum(pool.map(read, range(threads))) / (time.perf_counter() - start) / 1e9
    for descriptor in descriptors:
        os.close(descriptor)
    return rate


def with_safetensors(files: list[Path]) -> Tensors:
    return {k: v for file in files for k, v in load_file(file, DEVICE).items()}


def with_fastsafetensors(files: list[Path], held: contextlib.ExitStack) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, DEVICE, nogds=True)
    loader.add_filenames({0: [str(file) for file in files]})
    buffers = loader.copy_files_to_device()
    held.callback(loader.close)
    held.callback(buffers.close)
    return {name: buffers.get_tensor(name) for name in loader.get_keys()}


def with_instanttensor(files: list[Path], backend: str | None) -> Tensors:
    import instanttensor

    chosen = backend and getattr(instanttensor.Backend, backend)
    with instanttensor.safe_open([*map(str, files)], "pt", DEVICE, backend=chosen) as opened:
        return dict(opened.tensors())


def with_runai(files: Sequence[Path | str]) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files([*map(str, files)], device=DEVICE)
        return dict(streamer.get_tensors())


def measure(
    expected: Tensors,
    load: Callable[[], Any],
    before: Callable[[], object] = lambda: None,
    read: Callable[[Any], Tensors] = lambda loaded: loaded,
    runs: int = 5,
) -> float:
    """The median GB/s of several loads, each verified."""
    times = []
    for _ in range(runs):
        before()
        time.sleep(0.2)  # The driver frees the last load's memory in the background.
        start = time.perf_counter()
        loaded = load()
        if DEVICE != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        found = read(loaded)
        verify(all(torch.equal(found[name], tensor) for name, tensor in expected.items()), "a load")
        del loaded, found
        torch.cuda.empty_cache()
    return sum(tensor.nbytes for tensor in expected.values()) / statistics.median(times) / 1e9


def is_installed(peer: str) -> bool:
    if (found := importlib.util.find_spec(peer)) is None:
        print(f"{peer} is not installed, and is left out", file=sys.stderr)
    return found is not None


def streaming_peers(tensors: Tensors, files: list[Path], *, cold: bool) -> Iterator[Baseline]:
    """By default both pass the cache by, so for cached files they are told to use it."""
    timed = partial(measure, tensors, before=partial(evict, files), runs=3)
    timed = timed if cold else partial(measure, tensors)
    if DEVICE != "cpu" and is_installed("instanttensor"):
        os.environ["INSTANTTENSOR_CACHE_BUFFER"] = "1"  # It keeps its pinned buffers, as we do.
        load = partial(with_instanttensor, files, None if cold else "MMAP")
        yield Baseline("InstantTensor", timed(load), target=1)
    if is_installed("runai_model_streamer"):
        os.environ.update({} if cold else {"RUNAI_STREAMER_FS_STRATEGY": "sync_buffered"})
        yield Baseline("Run:ai Model Streamer", timed(partial(with_runai, files)), target=1)


def cached_baselines(tensors: Tensors, files: list[Path]) -> Iterator[Baseline]:
    rate = measure(tensors, partial(with_safetensors, files), runs=3)
    yield Baseline("safetensors", rate, target=7)
    if is_installed("fastsafetensors"):
        os.environ["FASTSAFETENSORS_ODIRECT"] = "0"  # Or it would pass the cache by.
        with contextlib.ExitStack() as held:
            rate = measure(tensors, partial(with_fastsafetensors, files, held), held.close)
        yield Baseline("fastsafetensors", rate, target=1)
    yield from streaming_peers(tensors, files, cold=False)
    if DEVICE != "cpu":
        import driver

        yield Baseline("the bus", driver.bus_rates()["upload"], target=0.85, ceiling=True)


def main(folder: Path) -> None:
    tensors, files = write_checkpoint(folder)
    with gpu_daemon(f"--model-root={folder}") as daemon, gpumemd.connect(daemon.unix) as client:

        def ours(before: Callable[[], object] = lambda: None, runs: int = 5) -> float:
            def start_afresh() -> None:
                """As for the peers, freeing the last load is not timed."""
                for bundle in client.list():
                    client.unpublish(bundle.name)
                before()

            def read(_: object) -> Tensors:
                return gpumemd.torch.state_dict(client.open("model"))

            return measure(tensors, partial(client.load, "model", folder), start_afresh, read, runs)

        # Cold comes first: pages that a peer has left mapped cannot be evicted.
        best = max(disk_rate(files, *way) for way in [(1, 0), (4, 0), (16, os.O_DIRECT)])
        disk = Baseline("the disk's best", best, target=0.8, ceiling=True)
        cold = ours(before=partial(evict, files), runs=3)
        report("Load, cache cold", cold, "GB/s", *streaming_peers(tensors, files, cold=True), disk)

        disk_rate(files, 16, 0)  # Fills the cache.
        cached = ours()
        baselines = cached_baselines(tensors, files)
        report("Load, files cached", cached, "GB/s", *baselines, chart="Load a cached checkpoint")
        if DEVICE != "cpu":
            times = run_json(BIN / "map_time", daemon.unix, "model")
            report("Open and map it, C++", times["ms"], "ms", target=10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
