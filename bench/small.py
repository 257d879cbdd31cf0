"""Small work on the daemon's host: C++ against the driver, and Python against PyTorch."""

from __future__ import annotations

import driver
import numpy as np
import torch
from figures import Baseline, report
from harness import (
    BIN,
    KIB,
    MIB,
    bench,
    gpu_daemon,
    micros,
    micros_in_turns,
    random_bytes,
    run_json,
    same,
    size_name,
    verify,
)

import gpumemd

WAYS = ("upload", "download")
TRANSFER_SIZES = (4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 64 * MIB)
# The table has other sizes only where they miss a target.
SHOWN_SIZES = (4 * KIB, 256 * KIB, 64 * MIB)
DRIVER = "the driver"


def from_cpp(address: str) -> None:
    times: dict[str, list[tuple[int, float, float]]] = {}
    for row in run_json(BIN / "small_calls", address):
        times.setdefault(row["work"], []).append((row["size"], row["us"], row["driver_us"]))

    for way in WAYS:
        for size, ours, theirs in times[way]:
            report(
                f"{way.capitalize()} {size_name(size)}",
                ours,
                "µs",
                Baseline(DRIVER, theirs, target=1.2 if size < MIB else 1),
                chart=f"Local {way} by size",
                size=size,
                detail=size not in SHOWN_SIZES,
            )
    for size, ours, theirs in times["allocate"]:
        work = f"Allocate and release {size_name(size)}"
        peer = Baseline(DRIVER, theirs, target=1)
        report(work, ours, "µs", peer, detail=size not in SHOWN_SIZES)
    for size, ours, theirs in times["allocate_beside_another"]:
        work = f"Allocate and release {size_name(size)}, beside another"
        report(work, ours, "µs", Baseline(DRIVER, theirs))
    for call, plural in ("memset", "memsets"), ("copy", "copies"):
        for size, ours, theirs in times[call]:
            peer = Baseline(DRIVER, 1e6 / theirs, target=0.8)
            report(f"Queued {plural} of {size_name(size)}", 1e6 / ours, "/s", peer)


def beside_pytorch(buffer: gpumemd.Buffer, size: int) -> dict[str, list[float]]:
    """For each way, our microseconds and PyTorch's."""
    data, out, their_out = random_bytes(size), np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    on_gpu, on_host = torch.from_numpy(data).to("cuda"), torch.from_numpy(their_out)
    up = micros_in_turns(lambda: buffer.upload(data), lambda: torch.from_numpy(data).to("cuda"))
    down = micros_in_turns(lambda: buffer.download(out=out), lambda: on_host.copy_(on_gpu))
    verify(same(data, out), "a round trip")
    verify(same(data, their_out), "PyTorch's round trip")
    return {"upload": up, "download": down}


def from_python(address: str) -> None:
    with gpumemd.connect(address) as client, client.allocate(max(TRANSFER_SIZES)) as buffer:
        times = {size: beside_pytorch(buffer, size) for size in TRANSFER_SIZES}
    for way in WAYS:
        for size in TRANSFER_SIZES:
            ours, theirs = times[size][way]
            work = f"{way.capitalize()} {size_name(size)}, Python"
            peer = Baseline("PyTorch", theirs, target=1)
            report(work, ours, "µs", peer, detail=size not in SHOWN_SIZES)


def on_a_busy_gpu(address: str) -> None:
    size = 4 * KIB
    idle = bench(address, size, "transfers", runs=7)
    with driver.saturated_gpu():
        busy = bench(address, size, "transfers", runs=7)
    for way, target in ("upload", 100), ("download", None):
        work = f"{way.capitalize()} {size_name(size)}, GPU busy"
        alone = Baseline("GPU idle", micros(idle, way, size))
        report(work, micros(busy, way, size), "µs", alone, target=target)


if __name__ == "__main__":
    with gpu_daemon() as daemon:
        from_cpp(daemon.unix)
        from_python(daemon.unix)
        on_a_busy_gpu(daemon.unix)
