"""Measures the C++ client on the daemon's host against the driver in process. Needs CuPy."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import cupy
import cupyx
import numpy as np
from harness import (
    BIN,
    GIB,
    MIB,
    Bytes,
    bench,
    gb_per_s,
    gpu_daemon,
    random_bytes,
    rate,
    report,
    run_json,
    verify,
)

SIZE = 4 * GIB
WAYS = ("upload", "download")


def driver_rates(data: Bytes, back: Bytes) -> tuple[float, float]:
    """What cuMemcpy reaches from `data` to the GPU, and from there into `back`."""
    memory = cupy.cuda.alloc(len(data))

    def upload() -> None:
        memory.copy_from_host(data.ctypes.data, len(data))
        cupy.cuda.runtime.deviceSynchronize()

    up = gb_per_s(len(data), upload)
    down = gb_per_s(len(data), lambda: memory.copy_to_host(back.ctypes.data, len(data)))
    verify(np.array_equal(data, back), "cuMemcpy")
    return up, down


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


def main() -> None:
    # Ordinary memory on both sides: NumPy would ask for huge pages, and a std::vector does not.
    np._core.multiarray._set_madvise_hugepage(False)  # type: ignore[attr-defined]
    data = random_bytes(SIZE)
    with gpu_daemon() as daemon:
        report("Mapping of 8 GiB", run_json(BIN / "map_time", daemon.unix), "ms")
        ours = bench(daemon.unix, SIZE, "transfers,sizes,pinned")
        for size in (4096 << shift for shift in range(0, 15, 2)):
            peers = driver_rates(data[:size], np.empty(size, np.uint8))
            for way, peer in zip(WAYS, peers, strict=True):
                report(f"{way}, {size >> 10} KiB", rate(ours, way, size), "GB/s", "pageable", peer)
        for way, peer in zip(WAYS, driver_rates(data, np.empty_like(data)), strict=True):
            report(f"{way}, 4 GiB", rate(ours, way, SIZE), "GB/s", "pageable", peer)
        pinned, pinned_back = (cupyx.empty_pinned(SIZE, np.uint8) for _ in range(2))
        pinned[:] = data
        for way, peer in zip(WAYS, driver_rates(pinned, pinned_back), strict=True):
            report(
                f"pinned {way}, 4 GiB", rate(ours, f"pinned_{way}", SIZE), "GB/s", "pinned", peer
            )

        # Many runs of a modest size, so that the clients overlap for nearly all of them.
        share = 256 * MIB
        with ThreadPoolExecutor(8) as pool:
            clients = list(pool.map(lambda _: bench(daemon.unix, share, "transfers", 41), range(8)))
        for way in WAYS:
            report(f"{way}, 8 clients together", sum(rate(c, way, share) for c in clients), "GB/s")

        with saturated_gpu():
            for size in (4096, MIB, GIB):
                busy = bench(daemon.unix, size, "transfers", runs=3)
                for way in WAYS:
                    report(
                        f"{way}, {size >> 10} KiB, GPU busy", rate(busy, way, size) * 1e3, "MB/s"
                    )


if __name__ == "__main__":
    main()
