"""Demoting and waking a model of 16 GB, against the bus, the disk and vLLM's own sleep.

The state folder takes 12 GB in $TMPDIR, whose disk is the one that is measured.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from figures import Baseline, report
from harness import BACKEND, GIB, gb_per_s, gpu_daemon, median_seconds, verify
from load import DEVICE, disk_rate, evict

import gpumemd
import gpumemd.torch

TENSORS = 300
SHAPE = (4096, 6528 if BACKEND == "cuda" else 16)
SIZE = TENSORS * SHAPE[0] * SHAPE[1] * 2
RUNS = 3

Tensors = Mapping[str, torch.Tensor]


def weights(dtype: torch.dtype = torch.bfloat16, count: int = TENSORS) -> Tensors:
    scale = 1.0 if dtype.itemsize == 1 else 0.02  # Quantizers scale values into the type's range.
    return {str(i): (scale * torch.randn(SHAPE, device=DEVICE)).to(dtype) for i in range(count)}


def random_bits() -> Tensors:
    def one() -> torch.Tensor:
        return torch.randint(-(1 << 15), 1 << 15, SHAPE, dtype=torch.int16, device=DEVICE)

    return {str(i): one().view(torch.bfloat16) for i in range(TENSORS)}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def check(shared: Tensors, original: Tensors, what: str) -> None:
    pairs = ((shared[name].view(torch.uint8), t.view(torch.uint8)) for name, t in original.items())
    verify(all(torch.equal(*pair) for pair in pairs), what)


def share(client: gpumemd.Client, name: str, tensors: Tensors) -> gpumemd.torch.Weights:
    gpumemd.torch.push(client, name, tensors, durable=False)
    with client.open(name) as bundle:
        return gpumemd.torch.state_dict(bundle)


def bus_rates() -> tuple[float, float]:
    """To the GPU, and back."""
    host = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
    device = host.to(DEVICE)
    return gb_per_s(GIB, lambda: device.copy_(host)), gb_per_s(GIB, lambda: host.copy_(device))


def measure_host(
    client: gpumemd.Client, tensors: Tensors, kind: str, bus: tuple[float, float]
) -> None:
    firsts, wakes, agains = [], [], []
    for _ in range(RUNS):
        shared = share(client, "model", tensors)
        check(shared, tensors, "a push")
        shared.sleep()
        firsts.append(seconds(lambda: client.demote("model")))
        for _ in range(2):
            time.sleep(0.5)  # The driver clears what was freed. A switch has to bear that.
            wakes.append(seconds(shared.wake))
            check(shared, tensors, "a wake from host memory")
            shared.sleep()
            agains.append(seconds(lambda: client.demote("model")))
        host_bytes = client.describe_bundle("model").bundle.host_bytes
        client.unpublish("model")
        while client.usage().devices["cpu:0"].cached_bytes:
            time.sleep(0.05)
    packs = not kind
    to_gpu = Baseline("the bus", bus[0], 1.25 if packs else None)
    report(f"Wake from host memory{kind}", SIZE / statistics.median(wakes) / 1e9, "GB/s", to_gpu)
    to_host = Baseline("the bus", bus[1], 0.5 if packs else None, ceiling=True)
    report(f"First demotion{kind}", SIZE / statistics.median(firsts) / 1e9, "GB/s", to_host)
    if packs:
        report("Later eviction", 1e3 * statistics.median(agains), "ms", target=20)
    plain = Baseline("the model", SIZE / 1e9, 0.72 if packs else 1.01)
    report(f"Host memory{kind}", host_bytes / 1e9, "GB", plain)


def measure_other_types(client: gpumemd.Client) -> None:
    for dtype in (torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2):
        tensors = weights(dtype, TENSORS // 10)
        shared = share(client, "model", tensors)
        shared.sleep()
        host_bytes = client.demote("model").host_bytes
        shared.wake()
        check(shared, tensors, f"a wake of {dtype}")
        client.unpublish("model")
        plain = Baseline("the model", sum(tensor.nbytes for tensor in tensors.values()) / 1e9)
        report(f"Host memory, {str(dtype).removeprefix('torch.')}", host_bytes / 1e9, "GB", plain)


def measure_move(client: gpumemd.Client, tensors: Tensors, bus: tuple[float, float]) -> None:
    shared = share(client, "model", tensors)
    shared.sleep()
    times = []
    for _ in range(RUNS):
        times.append(seconds(lambda: client.move("model", "cpu")))
        client.move("model")
    shared.wake()
    check(shared, tensors, "a move")
    client.unpublish("model")

    def allocate() -> None:
        client.allocate(SIZE, device="cpu").release()

    report(
        "`move` to `cpu`",
        SIZE / statistics.median(times) / 1e9,
        "GB/s",
        Baseline("the bus", bus[1], 0.5, ceiling=True),
        Baseline("allocating that memory", SIZE / seconds(allocate) / 1e9, ceiling=True),
    )


def vllms_sleep_and_wake() -> float:
    """Of weights alone, by the allocator that its sleep mode is made of."""
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = CuMemAllocator.get_instance()
    original = weights()
    with allocator.use_memory_pool(tag="weights"):
        tensors = {name: tensor.clone() for name, tensor in original.items()}

    def switch() -> None:
        allocator.sleep(offload_tags=("weights",))
        allocator.wake_up()
        torch.cuda.synchronize()

    median = median_seconds(switch, RUNS)
    check(tensors, original, "vLLM's wake")
    return median


def measure_switch(tensors: Tensors) -> None:
    peers = []
    if importlib.util.find_spec("vllm"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
            peers = [
                Baseline("vLLM's sleep and wake", peer.submit(vllms_sleep_and_wake).result(), 0.5)
            ]
    with gpu_daemon(f"--memory-limit={SIZE * 3 // 2}") as daemon:
        models = []
        for name in "ab":  # As two processes would, each has a lease of its own.
            models.append(share(gpumemd.connect(daemon.unix), name, tensors))
            with models[-1].use():
                pass
        times = []
        for model in models * (RUNS + 1):
            start = time.perf_counter()
            with model.use():
                times.append(time.perf_counter() - start)
                check(model, tensors, "a switch")
    report("Switch between two models", statistics.median(times[2:]), "s", *peers)


def measure_disk(tensors: Tensors, folder: Path) -> None:
    with gpu_daemon(f"--state-dir={folder}") as daemon, gpumemd.connect(daemon.unix) as client:
        shared = share(client, "model", tensors)
        with client.open("model") as bundle:
            write = seconds(lambda: client.publish("model", bundle))
        shared.wake()
        [file] = folder.glob("bundles/*.data")
        plain, wakes = [], []
        for threads in (4, 16, 8):
            shared.sleep()
            disk_bytes = client.demote("model", to_disk=True).disk_bytes
            plain.append(disk_rate([file], threads, os.O_DIRECT))
            evict([file])
            wakes.append(seconds(shared.wake))
            check(shared, tensors, "a wake from disk")
        client.unpublish("model")
    best = Baseline("best plain read", max(plain), 1.25)
    report("Wake from disk, cold", SIZE / statistics.median(wakes) / 1e9, "GB/s", best)
    report("Durable publish", SIZE / write / 1e9, "GB/s")
    report("Disk", disk_bytes / 1e9, "GB", Baseline("the model", SIZE / 1e9, 0.72))


def measure_reboot(folder: Path) -> None:
    def start_seconds() -> float:
        evict(list(folder.glob("bundles/*")))
        with gpu_daemon(f"--state-dir={folder}") as daemon:
            return daemon.start_seconds

    empty = statistics.median(start_seconds() for _ in range(RUNS))
    values = np.arange(TENSORS * 16, dtype=np.float32).reshape(TENSORS, 16)
    with gpu_daemon(f"--state-dir={folder}") as daemon, gpumemd.connect(daemon.unix) as client:
        whole = client.upload_tensor(values)
        rows = {f"model.layers.{i}.self_attn.q_proj.weight": whole[i] for i in range(TENSORS)}
        for number in range(1000):
            client.publish(f"model{number}", rows)
    full = statistics.median(start_seconds() for _ in range(RUNS))
    with gpu_daemon(f"--state-dir={folder}") as daemon, gpumemd.connect(daemon.unix) as client:
        found = np.stack([tensor.numpy() for tensor in client.open("model999").values()])
        verify(len(client.list()) == 1000 and np.array_equal(found, values), "a reboot")
    report("Ready with 1,000 stored bundles", full, "s", Baseline("with none", empty), target=1)


def main() -> None:
    tensors = weights()
    if BACKEND == "cuda":
        bus = bus_rates()
        with gpu_daemon() as daemon, gpumemd.connect(daemon.unix) as client:
            measure_host(client, tensors, "", bus)
            measure_host(client, random_bits(), ", random bytes", bus)
            measure_other_types(client)
            measure_move(client, tensors, bus)
        torch.cuda.empty_cache()
        measure_switch(tensors)
    with tempfile.TemporaryDirectory() as folder:
        measure_disk(tensors, Path(folder))
        measure_reboot(Path(folder))


if __name__ == "__main__":
    main()
