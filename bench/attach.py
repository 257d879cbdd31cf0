"""Attaching to a model from PyTorch: how long it takes, and how much memory is held."""

from __future__ import annotations

import contextlib
import multiprocessing
import resource
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from figures import Baseline, report
from harness import BACKEND, BIN, verify

import gpumemd
import gpumemd.torch
from gpumemd.testing import Daemon

TENSORS = 300
MODEL_BYTES = 10**10 if BACKEND == "cuda" else 10**8
WORKERS = 4
COUNTS = (20_000, 200_000)
RUNS = 9


class Worker:
    """What a worker's process keeps between the calls of the functions below."""

    client: gpumemd.Client
    weights: gpumemd.torch.Weights


def start(address: str, device: str) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    checksum(torch.zeros(1 << 20, dtype=torch.bfloat16, device=device))  # Starts CUDA.
    torch.cuda.empty_cache()
    Worker.client = gpumemd.connect(address)


def attach(name: str) -> float:
    """Returns the seconds that it took."""
    begin = time.perf_counter()
    Worker.weights = gpumemd.torch.state_dict(Worker.client.open(name))
    return time.perf_counter() - begin


def detach() -> None:
    Worker.weights.release()


def checksums() -> list[int]:
    sums = [checksum(tensor) for tensor in Worker.weights.values()]
    torch.cuda.empty_cache()
    return sums


def attach_many(name: str) -> tuple[float, int]:
    """Returns the seconds, and the growth of this process."""
    before = resident_bytes("self")
    seconds = attach(name)
    growth = resident_bytes("self") - before
    sample = range(0, len(Worker.weights), 997)
    verify(all(Worker.weights[str(i)].item() == i for i in sample), "attaching")
    return seconds, growth


def checksum(tensor: torch.Tensor) -> int:
    return int(tensor.view(torch.int64).sum())


def resident_bytes(process: int | str) -> int:
    """Private ones only, not those of shared memory."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


@contextlib.contextmanager
def workers(count: int, daemon: Daemon, device: str) -> Iterator[list[ProcessPoolExecutor]]:
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]
        for started in [pool.submit(start, daemon.address, device) for pool in pools]:
            started.result()
        yield pools


def publish_model(client: gpumemd.Client, device: str, size: int) -> tuple[int, list[int]]:
    """Returns its bytes, and each tensor's checksum."""
    shape = (size // TENSORS // 2 // 1024, 1024)
    tensors = {
        f"layers.{i}.weight": torch.randn(shape, dtype=torch.bfloat16, device=device)
        for i in range(TENSORS)
    }
    sums = [checksum(tensor) for tensor in tensors.values()]
    gpumemd.torch.publish(client, "model", tensors)
    torch.cuda.empty_cache()
    return sum(tensor.nbytes for tensor in tensors.values()), sums


def measure_model(
    client: gpumemd.Client, pools: list[ProcessPoolExecutor], device: str, size: int
) -> None:
    publish_model(client, device, 1 << 20)  # Loads this process's kernels, which takes memory.
    client.unpublish("model")
    time.sleep(1)  # The daemon's cache empties.
    free_bytes = client.list_devices()[0].free_bytes
    size, sums = publish_model(client, device, size)
    for layout in ("in pieces", "in one block"):
        times = []
        for _ in range(RUNS):
            times.append(pools[0].submit(attach, "model").result() * 1000)
            pools[0].submit(detach).result()
        report(f"Open and map, {layout}", statistics.median(times), "ms", target=50)
        report("The first time", times[0], "ms", target=50)
        for count, pool in enumerate(pools, 1):
            pool.submit(attach, "model").result()
            if count in (1, len(pools)):
                time.sleep(1)
                held = free_bytes - client.list_devices()[0].free_bytes
                report(
                    f"GPU memory beyond the tensors', {count} attached",
                    100 * (held / size - 1),
                    "%",
                    target=1,
                )
        for pool in pools:
            verify(pool.submit(checksums).result() == sums, "attaching")
            pool.submit(detach).result()
        client.publish("model", client.open("model"), copy=True)
    client.unpublish("model")


def measure_growth(
    daemon: Daemon, client: gpumemd.Client, pools: list[ProcessPoolExecutor]
) -> None:
    """Each count has a worker of its own, whose heap has not grown yet."""
    figures = []
    for count, pool in zip(COUNTS, pools, strict=True):
        before = resident_bytes(daemon.pid)
        whole = client.upload_tensor(np.arange(count))
        tensors = {str(i): whole[i] for i in range(count)}
        begin = time.perf_counter()
        info = client.publish(str(count), tensors, copy=True)
        publishing = time.perf_counter() - begin
        attaching, growth = pool.submit(attach_many, str(count)).result()
        totals = {
            ("Publish", "µs"): publishing * 1e6,
            ("Open and map", "µs"): attaching * 1e6,
            ("The worker's memory", "B"): growth,
            ("The daemon's memory", "B"): resident_bytes(daemon.pid) - before,
            ("The device's memory", "B"): sum(info.resident_bytes.values()),
        }
        figures.append({key: total / count for key, total in totals.items()})
    few, many = figures
    for (what, unit), figure in many.items():
        work = f"{what} per tensor, {COUNTS[1]:,} tensors"
        fewer = [Baseline(f"{COUNTS[0]:,} tensors", few[what, unit])] if few[what, unit] > 0 else []
        report(work, figure, unit, *fewer)


def main() -> None:
    with (
        Daemon(backend=BACKEND, binary=BIN / "gpumemd") as daemon,
        daemon.connect() as client,
        workers(WORKERS, daemon, BACKEND) as pools,
    ):
        measure_model(client, pools, BACKEND, MODEL_BYTES)
        measure_growth(daemon, client, pools[-2:])


if __name__ == "__main__":
    main()
