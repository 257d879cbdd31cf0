"""Copy plans against a plain copy, torch.compile and NumPy."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from figures import Baseline, report
from harness import MIB, gpu_daemon, median_seconds, random_bytes, verify
from plan_cases import COMMON, Permutation, random_permutation

import gpumemd

# Enough for one timing to hide the call that starts it, which only our figures include.
REPEATS = 200
RANDOM = [random_permutation(seed, 256 * MIB) for seed in range(50)]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def row_major(element_bytes: int, shape: tuple[int, ...], device: str) -> gpumemd.CopyLayout:
    modes = [gpumemd.Mode(extent, math.prod(shape[i + 1 :])) for i, extent in enumerate(shape)]
    return gpumemd.CopyLayout(element_bytes, modes, [device])


def layouts(case: Permutation, device: str) -> tuple[gpumemd.CopyLayout, gpumemd.CopyLayout]:
    return (
        row_major(case.element_bytes, case.permuted_shape, device),
        row_major(case.element_bytes, case.shape, device),
    )


def make_plan(client: gpumemd.Client, case: Permutation, device: str) -> gpumemd.CopyPlan:
    return client.create_copy_plan(*layouts(case, device), destination_labels=case.axes)


def traffic(case: Permutation, work: Callable[[], object], repeats: int = REPEATS) -> float:
    """GB/s, read plus written."""
    return 2 * case.size_bytes * repeats / median_seconds(work, runs=3) / 1e9


def torch_traffic(case: Permutation, copy: Callable[[], object]) -> float:
    def work() -> None:
        for _ in range(REPEATS):
            copy()
        torch.cuda.synchronize()

    return traffic(case, work)


@contextlib.contextmanager
def mapped(
    client: gpumemd.Client, element_bytes: int, shape: tuple[int, ...]
) -> Iterator[tuple[gpumemd.Buffer, torch.Tensor]]:
    """A buffer of random bytes, and a tensor of the same memory."""
    with (
        client.allocate(element_bytes * math.prod(shape)) as buffer,
        buffer.map(writable=True) as mapping,
    ):
        tensor = torch.from_dlpack(mapping).random_(256)
        torch.cuda.synchronize()
        yield buffer, tensor.view(INTEGERS[element_bytes]).view(shape)


def on_gpu(client: gpumemd.Client, case: Permutation) -> tuple[float, float]:
    """The traffic of the plan, and of a plain copy between the same buffers."""
    with (
        mapped(client, case.element_bytes, case.shape) as (source, source_tensor),
        mapped(client, case.element_bytes, case.permuted_shape) as (target, target_tensor),
        make_plan(client, case, source.device) as plan,
    ):
        batch = gpumemd.Batch()
        for _ in range(REPEATS):
            batch.run_copy_plan(plan, [target], [source])
        batch.synchronize()
        ours = traffic(case, lambda: client.run(batch))
        verify(torch.equal(target_tensor, source_tensor.permute(case.axes)), str(case))
        copy = functools.partial(target_tensor.view(-1).copy_, source_tensor.view(-1))
        return ours, torch_traffic(case, copy)


def compiled_traffic(case: Permutation) -> float:
    dtype = {1: torch.uint8, 2: torch.float16, 4: torch.float32}[case.element_bytes]
    source = torch.randint(256, case.shape, dtype=dtype, device="cuda")
    torch.compiler.reset()
    permute = torch.compile(lambda x: x.permute(case.axes).contiguous(), dynamic=False)
    verify(torch.equal(permute(source), source.permute(case.axes)), "torch.compile")
    return torch_traffic(case, lambda: permute(source))


def plain_copy(rate: float, target: float | None = None) -> Baseline:
    return Baseline("a plain copy", rate, target, ceiling=True)


def common_permutations(client: gpumemd.Client) -> None:
    rates = [on_gpu(client, case) for case in COMMON]
    for case, (ours, plain) in zip(COMMON, rates, strict=True):
        report(str(case), ours, "GB/s", plain_copy(plain, target=0.75))
    ours, plain = (statistics.geometric_mean(column) for column in zip(*rates, strict=True))
    compiled = statistics.geometric_mean(map(compiled_traffic, COMMON))
    peer = Baseline("torch.compile", compiled, target=1)
    report("Their geometric mean", ours, "GB/s", peer, plain_copy(plain), chart="Permute a tensor")


def random_permutations(client: gpumemd.Client) -> None:
    results = sorted(
        ((*on_gpu(client, case), case) for case in RANDOM), key=lambda row: row[0] / row[1]
    )
    for rank, index, target in ("Median", (len(results) - 1) // 2, 0.7), ("Worst", 0, None):
        ours, plain, case = results[index]
        report(f"{rank} of {len(results)} random: {case}", ours, "GB/s", plain_copy(plain, target))


def planning(client: gpumemd.Client) -> None:
    times = []
    plans = []  # Kept, so that no timing includes destroying one.
    batch = gpumemd.Batch()
    for case in COMMON + RANDOM:
        start = time.perf_counter()
        plans.append(make_plan(client, case, "cuda:0"))
        times.append((time.perf_counter() - start) * 1e6)
        planned = batch.create_copy_plan(*layouts(case, "cuda:0"), destination_labels=case.axes)
        batch.release(planned)
    empty = Baseline("an empty call", median_seconds(client.synchronize, runs=len(times)) * 1e6)
    report("Make a plan from Python", statistics.median(times), "µs", empty, target=1000)
    report(f"The slowest of {len(times)}", max(times), "µs", target=1000)
    each = median_seconds(lambda: client.run(batch)) / len(plans) * 1e6
    report("Make and destroy one in a batch", each, "µs")


def on_cpu(client: gpumemd.Client, case: Permutation) -> None:
    array = random_bytes(case.size_bytes).view(f"u{case.element_bytes}").reshape(case.shape)
    expected = np.empty(case.permuted_shape, array.dtype)
    theirs = traffic(case, lambda: np.copyto(expected, array.transpose(case.axes)), repeats=1)
    with (
        client.upload(array, device="cpu") as source,
        client.allocate(case.size_bytes, device="cpu") as target,
        make_plan(client, case, "cpu") as plan,
    ):
        ours = traffic(case, lambda: plan.run([target], [source], wait=True), repeats=1)
        found = np.frombuffer(target.download(), array.dtype)
    verify(np.array_equal(found, expected.ravel()), str(case))
    report(f"On the CPU: {case}", ours, "GB/s", Baseline("NumPy", theirs, target=1))


def main() -> None:
    with gpu_daemon() as daemon, gpumemd.connect(daemon.unix) as client:
        common_permutations(client)
        random_permutations(client)
        planning(client)
        on_cpu(client, Permutation(4, (8192, 8192), (1, 0)))
        on_cpu(client, Permutation(4, (8190, 8209), (1, 0)))
        on_cpu(client, Permutation(1, (64, 720, 1280, 3), (0, 3, 1, 2)))


if __name__ == "__main__":
    main()
