"""The peer and ceiling for work on the GPU: the driver, called in this process through CuPy."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import cupy
import cupyx
import numpy as np
from harness import GIB, MIB, Bytes, gb_per_s, random_bytes, same, verify


def transfer_rates(data: Bytes, back: Bytes) -> dict[str, float]:
    """GB/s of cuMemcpy from `data` to the GPU and on to `back`, timed as `gpumemctl bench` does."""
    memory = cupy.cuda.alloc(len(data))
    repeats = min(max(64 * MIB // len(data), 1), 100)
    source, target, size = data.ctypes.data, back.ctypes.data, len(data)

    def upload() -> None:
        for _ in range(repeats):
            memory.copy_from_host(source, size)
            cupy.cuda.runtime.deviceSynchronize()

    def download() -> None:
        for _ in range(repeats):
            memory.copy_to_host(target, size)

    rates = {work.__name__: gb_per_s(repeats * size, work) for work in (upload, download)}
    verify(same(data, back), "cuMemcpy")
    return rates


def bus_rates() -> dict[str, float]:
    """The same from and to pinned memory."""
    data, back = (cupyx.empty_pinned(GIB, np.uint8) for _ in range(2))
    data[:] = random_bytes(GIB)
    return transfer_rates(data, back)


def device_rates() -> dict[str, float]:
    """GB/s of memset and copy of 1 GiB, 100 of them queued back to back."""
    source = cupy.asarray(random_bytes(GIB))
    target = cupy.empty_like(source)
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.runtime.deviceSynchronize()

    def memset() -> None:
        for _ in range(100):
            target.data.memset_async(0x5A, GIB, stream)
        stream.synchronize()

    def copy() -> None:
        for _ in range(100):
            target.data.copy_from_device_async(source.data, GIB, stream)
        stream.synchronize()

    rates = {work.__name__: gb_per_s(100 * GIB, work) for work in (memset, copy)}
    verify(cupy.array_equal(source, target), "a device copy")
    return rates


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
