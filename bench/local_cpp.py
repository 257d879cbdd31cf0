"""The C++ client on the daemon's host, against the driver in process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import cupy
import driver
import numpy as np
from figures import Baseline, report
from harness import (
    BIN,
    GIB,
    KIB,
    MIB,
    bench,
    gpu_daemon,
    micros,
    random_bytes,
    rate,
    run_json,
    size_name,
)

SIZE = 4 * GIB
WAYS = ("upload", "download")
PAGEABLE = "cuMemcpy in process"


@contextlib.contextmanager
def saturated_gpu() -> Iterator[None]:
    """Keeps the GPU busy with matrix products, from this process."""
    stop = threading.Event()
    matrix = cupy.random.random((8192, 8192), dtype=cupy.float32)
    (matrix @ matrix).sum().get()

    def multiply() -> None:
        while not stop.is_set():
            (matrix @ matrix @ matrix).sum().get()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(multiply)
        try:
            yield
        finally:
            stop.set()
        running.result()


def transfers(address: str) -> None:
    # Ordinary memory on both sides: NumPy would ask for huge pages, and a std::vector does not.
    np._core.multiarray._set_madvise_hugepage(False)  # type: ignore[attr-defined]
    data = random_bytes(SIZE)
    ours = bench(address, SIZE, "transfers,sizes,pinned")
    pageable, bus = driver.transfer_rates(data, np.empty_like(data)), driver.bus_rates()
    for way, over_pageable, of_bus in ("upload", 5, 0.85), ("download", 2.5, None):
        report(
            f"{way.capitalize()} 4 GiB",
            rate(ours, way, SIZE),
            "GB/s",
            Baseline(PAGEABLE, pageable[way], target=over_pageable),
            Baseline("the bus", bus[way], target=of_bus, ceiling=True),
            chart=f"{way.capitalize()} on the daemon's host",
        )
    for way in WAYS:
        ceiling = Baseline("the bus", bus[way], target=0.95, ceiling=True)
        pinned = rate(ours, f"pinned_{way}", SIZE)
        report(f"{way.capitalize()} 4 GiB, pinned", pinned, "GB/s", ceiling)

    sizes = [4 * KIB, *(64 * KIB << shift for shift in range(0, 11, 2))]
    peers = {size: driver.transfer_rates(data[:size], np.empty(size, np.uint8)) for size in sizes}
    for way in WAYS:
        for size in sizes:
            work = f"{way.capitalize()} {size_name(size)}"
            peer = Baseline(PAGEABLE, size / peers[size][way] / 1e3)
            chart = work if (way, size) == ("upload", 4 * KIB) else None
            report(work, micros(ours, way, size), "µs", peer, chart=chart)


def mapping(address: str) -> None:
    times = run_json(BIN / "map_time", address)
    alone = Baseline("the driver's calls alone", times["driver_ms"], ceiling=True)
    report("Map a new buffer of 8 GiB", times["ms"], "ms", alone, target=2)


def in_company(address: str) -> None:
    # Many runs of a modest size, so that the clients overlap for nearly all of them.
    share = 256 * MIB
    with ThreadPoolExecutor(8) as pool:
        clients = list(pool.map(lambda _: bench(address, share, "transfers", 41), range(8)))
    for way in WAYS:
        total = sum(rate(client, way, share) for client in clients)
        report(f"{way.capitalize()}, sum of 8 clients", total, "GB/s")

    with saturated_gpu():
        busy = {size: bench(address, size, "transfers", runs=3) for size in (4 * KIB, MIB, GIB)}
    for way in WAYS:
        for size, figures in busy.items():
            work = f"{way.capitalize()} {size_name(size)}, GPU busy"
            report(work, micros(figures, way, size), "µs")


if __name__ == "__main__":
    with gpu_daemon() as daemon:
        transfers(daemon.unix)
        mapping(daemon.unix)
        in_company(daemon.unix)
