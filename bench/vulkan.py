"""The Vulkan backend against the CUDA backend, on one GPU.

The files take 8 GiB in $TMPDIR.
"""

from __future__ import annotations

import json
import statistics
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from figures import Baseline, report
from harness import (
    GIB,
    KIB,
    Bytes,
    bench,
    gpu_daemon,
    median_seconds,
    micros,
    random_bytes,
    rate,
    same,
    verify,
)

import gpumemd

SIZE = 4 * GIB
SHARDS = 4
SIDE = 16384
REPEATS = 100
# Each figure's unit and target.
Work = tuple[str, str, float | None]


def transfers(address: str) -> Iterator[tuple[Work, float]]:
    figures = bench(address, SIZE, "transfers,pinned,device", runs=3)
    for way in "upload", "download":
        name = f"{way.capitalize()} 4 GiB"
        yield (name, "GB/s", 0.8), rate(figures, way, SIZE)
        yield (f"{name}, pinned", "GB/s", 0.8), rate(figures, f"pinned_{way}", SIZE)
    for work in "memset", "copy":
        yield (f"{work.capitalize()} 1 GiB", "GB/s", 0.8), rate(figures, work, GIB)
    small = bench(address, 4 * KIB, "transfers")
    yield ("Upload 4 KiB", "µs", None), micros(small, "upload", 4 * KIB)


def write_checkpoint(folder: Path, data: Bytes) -> None:
    """Each of its shards has one tensor, which is half of the data."""
    homes = {f"w{i}": f"model-{i + 1:05}-of-{SHARDS:05}.safetensors" for i in range(SHARDS)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for (name, file), half in zip(homes.items(), 2 * np.split(data, 2), strict=True):
        entry = {"dtype": "U8", "shape": [half.size], "data_offsets": [0, half.size]}
        header = json.dumps({name: entry}).encode().ljust(256 - 8)
        with (folder / file).open("wb") as out:
            out.write(struct.pack("<Q", len(header)) + header)
            out.write(half.data)


def load(client: gpumemd.Client, folder: Path, data: Bytes) -> float:
    times = []
    for _ in range(3):
        time.sleep(0.2)  # The driver frees the last load's memory in the background.
        start = time.perf_counter()
        client.load("model", folder)
        times.append(time.perf_counter() - start)
        with client.open("model") as bundle:
            for i, half in enumerate(2 * np.split(data, 2)):
                verify(same(bundle[f"w{i}"].numpy(), half), "a load")
        client.unpublish("model")
    return 2 * data.size / statistics.median(times) / 1e9


def transpose(client: gpumemd.Client, element_bytes: int, data: Bytes) -> float:
    """GB/s, read plus written."""
    matrix = data[: element_bytes * SIDE**2]
    with client.upload(matrix) as source, client.allocate(matrix.size) as target:
        modes = [gpumemd.Mode(SIDE, SIDE), gpumemd.Mode(SIDE, 1)]
        layout = gpumemd.CopyLayout(element_bytes, modes, [source.device])
        with client.create_copy_plan(layout, layout, destination_labels=(1, 0)) as plan:
            batch = gpumemd.Batch()
            for _ in range(REPEATS):
                batch.run_copy_plan(plan, [target], [source])
            batch.synchronize()
            seconds = median_seconds(lambda: client.run(batch), runs=3)
        found = np.frombuffer(target.download(), f"u{element_bytes}").reshape(SIDE, SIDE)
    expected = matrix.view(found.dtype).reshape(SIDE, SIDE).T
    # In strips, which stay in the cache.
    strips = (np.s_[:, left : left + 64] for left in range(0, SIDE, 64))
    verify(all(np.array_equal(found[strip], expected[strip]) for strip in strips), "a transpose")
    return 2 * matrix.size * REPEATS / seconds / 1e9


def unaligned_copy(client: gpumemd.Client, data: Bytes) -> float:
    with client.upload(data[:GIB]) as source, client.allocate(GIB + 3) as target:
        batch = gpumemd.Batch()
        for _ in range(REPEATS):
            batch.copy(target, source, offset=3)
        batch.synchronize()
        seconds = median_seconds(lambda: client.run(batch), runs=3)
        verify(same(np.frombuffer(target.download(offset=3), np.uint8), data[:GIB]), "a copy")
    return GIB * REPEATS / seconds / 1e9


def measure(backend: str, folder: Path, data: Bytes) -> Iterator[tuple[Work, float]]:
    with gpu_daemon(f"--model-root={folder}", backend=backend) as daemon:
        yield from transfers(daemon.unix)
        with gpumemd.connect(daemon.unix) as client:
            yield ("Load 8 GiB, files cached", "GB/s", 0.8), load(client, folder, data)
            yield ("Copy 1 GiB, unaligned", "GB/s", 0.8), unaligned_copy(client, data)
            for width in 4, 2, 1:
                name = f"Transpose {SIDE} × {SIDE} of {width} byte{'s' * (width > 1)}"
                yield (name, "GB/s", 0.5), transpose(client, width, data)


def main(folder: Path) -> None:
    data = random_bytes(SIZE)
    write_checkpoint(folder, data)
    vulkan, cuda = (dict(measure(backend, folder, data)) for backend in ("vulkan", "cuda"))
    for work, ours in vulkan.items():
        name, unit, target = work
        report(name, ours, unit, Baseline("CUDA", cuda[work], target))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
