"""The C++ client on the daemon's host, against the driver in process."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import driver
import numpy as np
from figures import Baseline, report
from harness import (
    BIN,
    GIB,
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


def transfers(address: str) -> None:
    # Ordinary memory on both sides: NumPy would ask for huge pages, and a std::vector does not.
    np._core.multiarray._set_madvise_hugepage(False)  # type: ignore[attr-defined]
    data = random_bytes(SIZE)
    ours = bench(address, SIZE, "transfers,pinned")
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

    with driver.saturated_gpu():
        busy = {size: bench(address, size, "transfers", runs=3) for size in (MIB, GIB)}
    for way in WAYS:
        for size, figures in busy.items():
            work = f"{way.capitalize()} {size_name(size)}, GPU busy"
            report(work, micros(figures, way, size), "µs", detail=size != MIB)


if __name__ == "__main__":
    with gpu_daemon() as daemon:
        transfers(daemon.unix)
        mapping(daemon.unix)
        in_company(daemon.unix)
