"""Measures gpumemd over loopback TCP against its peers, on a GPU. Needs CuPy and PyArrow."""

from __future__ import annotations

import statistics
import subprocess
import tempfile
from typing import Any

import flight
from harness import BIN, GIB, MIB, bench, gb_per_s, gpu_daemon, random_bytes, rate, report, run_json

SIZE = 4 * GIB


def empty_call() -> Any:
    command = [BIN / "empty_call"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        return run_json(BIN / "empty_call", server.stdout.readline().decode().strip(), "8000")


def driver_rates() -> tuple[float, float]:
    """Memset and copy of 1 GiB, 100 of them queued back to back, as `gpumemctl bench` does."""
    import cupy

    source = cupy.asarray(random_bytes(GIB))
    target = cupy.empty_like(source)
    stream = cupy.cuda.Stream(non_blocking=True)

    def memset() -> None:
        for _ in range(100):
            target.data.memset_async(0x5A, GIB, stream)
        stream.synchronize()

    def copy() -> None:
        for _ in range(100):
            target.data.copy_from_device_async(source.data, GIB, stream)
        stream.synchronize()

    return gb_per_s(100 * GIB, memset), gb_per_s(100 * GIB, copy)


def daemon_memory(size: int) -> None:
    """Puts and gets a file of `size` bytes, and reports the daemon's peak resident memory."""
    with gpu_daemon() as daemon, tempfile.NamedTemporaryFile() as file:
        idle = daemon.memory_bytes("VmRSS")
        # Sparse: what the bytes are does not matter here, and disks are small.
        file.truncate(size)
        control = [str(BIN / "gpumemctl"), "--address", daemon.tcp]
        for command in (["put", "file", file.name], ["get", "file", "/dev/null"]):
            subprocess.run([*control, *command], check=True, stdout=subprocess.DEVNULL)
        peak = daemon.memory_bytes("VmHWM")
        report(f"Daemon's peak host memory, {size // GIB} GiB each way", peak / MIB, "MiB")
        report("The same, above idle", (peak - idle) / MIB, "MiB")
        report("Start to ready", daemon.start_seconds, "s")


def main() -> None:
    for size in (SIZE, 40 * GIB):
        daemon_memory(size)
    with gpu_daemon() as daemon:
        ours = bench(daemon.tcp, SIZE, "transfers,device,batches")
        # Latency drifts with where threads happen to run, so the two take turns.
        turns = [(bench(daemon.tcp, MIB, "calls", runs=2), empty_call()) for _ in range(7)]
    for call in ("allocate", "memset", "release"):
        for figure in ("median", "p99"):
            micros = statistics.median(calls[f"{call}_us"][figure] for calls, _ in turns)
            empty = statistics.median(bare[figure] for _, bare in turns)
            report(f"{call}, {figure}", micros, "us", "empty call", empty)
    report("Batched operations", ours["batched_operations_per_s"], "/s")

    data = random_bytes(SIZE)
    for peer, gpu in (("Flight, no GPU", False), ("Flight and CuPy", True)):
        put, get = flight.measure(data, gpu)
        report("Upload of 4 GiB", rate(ours, "upload", SIZE), "GB/s", peer, put)
        report("Download of 4 GiB", rate(ours, "download", SIZE), "GB/s", peer, get)
    memset, copy = driver_rates()
    report("Memset of 1 GiB", rate(ours, "memset", GIB), "GB/s", "driver", memset)
    report("Copy of 1 GiB", rate(ours, "copy", GIB), "GB/s", "driver", copy)


if __name__ == "__main__":
    main()
