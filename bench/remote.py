"""Transfers over loopback TCP against Arrow Flight and bare sockets, and the daemon's memory."""

from __future__ import annotations

import flight
import loopback
import numpy as np
from figures import Baseline, report
from harness import (
    GIB,
    KIB,
    MIB,
    Bytes,
    bench,
    gpu_daemon,
    micros,
    random_bytes,
    rate,
    same,
    size_name,
    verify,
)

import gpumemd

SIZE = 4 * GIB


def transfers(data: Bytes) -> None:
    with gpu_daemon() as daemon:
        ours = bench(daemon.tcp, SIZE, "transfers,sizes")
    on_host, on_gpu = flight.measure(data, gpu=False), flight.measure(data, gpu=True)
    sockets = loopback.measure(data)
    for way in ("upload", "download"):
        report(
            f"{way.capitalize()} 4 GiB",
            rate(ours, way, SIZE),
            "GB/s",
            Baseline("Flight with CuPy", on_gpu[way], target=1.5),
            Baseline("Flight, no GPU", on_host[way], target=1),
            Baseline("bare TCP", sockets, ceiling=True),
            target=12,
            chart=f"{way.capitalize()} over loopback TCP",
        )
    for way in ("upload", "download"):
        for size in (64 * KIB, MIB, 16 * MIB, 64 * MIB):
            work = f"{way.capitalize()} {size_name(size)}"
            report(work, micros(ours, way, size), "µs", detail=size != MIB)


def daemon_memory(data: Bytes) -> None:
    """Fills one buffer with copies of `data` and reads them back, noting the daemon's peak."""
    back = np.empty_like(data)
    with gpu_daemon() as daemon, gpumemd.connect(daemon.tcp) as client:
        report("Start to ready", daemon.start_seconds, "s", target=1)
        report("Daemon's memory, idle", daemon.memory_bytes("VmRSS") / MIB, "MiB")
        buffer = client.allocate(10 * SIZE)
        for offset in range(0, buffer.size, SIZE):
            buffer.upload(data, offset=offset)
            back[::4096] = 0
            buffer.download(offset=offset, out=back)
            verify(same(back, data), "a round trip")
            if (moved := offset + SIZE) in (SIZE, buffer.size):
                peak = daemon.memory_bytes("VmHWM") / MIB
                report(f"Its peak, {size_name(moved)} each way", peak, "MiB", target=512)


if __name__ == "__main__":
    payload = random_bytes(SIZE)
    transfers(payload)
    daemon_memory(payload)
