"""Copying a model between two daemons over loopback TCP, whole and after 1% of it has changed.

Bytes are counted by the kernel, for the whole loopback interface, so other traffic there counts
against us.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from figures import Baseline, report
from harness import BACKEND, bench, gpu_daemon, rate, sent_bytes, verify
from load import DEVICE, Tensors
from tiers import check, seconds

import gpumemd
import gpumemd.torch

TENSORS = 256
SHAPE = (4096, 4096 if BACKEND == "cuda" else 64)
SIZE = TENSORS * SHAPE[0] * SHAPE[1] * 2
RUNS = 5


def draw() -> torch.Tensor:
    return (0.02 * torch.randn(SHAPE, device=DEVICE)).to(torch.bfloat16)


def change(tensors: Tensors) -> None:
    """Draws 1% of the values anew, at random places: a step of training changes fewer bits."""
    for tensor in tensors.values():
        tensor.copy_(torch.where(torch.rand(SHAPE, device=DEVICE) < 0.01, draw(), tensor))
    if DEVICE != "cpu":
        torch.cuda.synchronize()


@dataclass(frozen=True)
class Copy:
    seconds: float
    wire_bytes: int
    payload_bytes: int


@dataclass(frozen=True)
class Pair:
    origin: gpumemd.Client
    receiver: gpumemd.Client
    url: str
    tensors: Tensors

    def push(self) -> float:
        return seconds(lambda: gpumemd.torch.push(self.origin, "model", self.tensors))

    def copy(self) -> Copy:
        def payload() -> int:
            return self.origin.usage().tenants["default"].transferred_bytes.get("to_peer", 0)

        time.sleep(0.5)  # The driver clears what was freed.
        wire_before, payload_before = sent_bytes("lo"), payload()
        taken = seconds(lambda: self.receiver.load("model", self.url))
        copy = Copy(taken, sent_bytes("lo") - wire_before, payload() - payload_before)
        with self.receiver.open("model") as bundle:
            check(gpumemd.torch.state_dict(bundle), self.tensors, "a copy")
        verify(self.origin.digest("model") == self.receiver.digest("model"), "a digest")
        return copy


def median_time(copies: Sequence[Copy]) -> float:
    return statistics.median(copy.seconds for copy in copies)


def report_bytes(work: str, copies: Sequence[Copy], target: float) -> None:
    most = max(copies, key=lambda copy: copy.wire_bytes)
    model = Baseline("the model", SIZE / 1e6, target)
    payload = Baseline("the origin's own count", most.payload_bytes / 1e6, ceiling=True)
    report(work, most.wire_bytes / 1e6, "MB", model, payload)


def measure(pair: Pair, download: float) -> None:
    firsts, agains, demoted, pushes = [], [], [], []
    for _ in range(RUNS):
        change(pair.tensors)
        pushes.append(pair.push())
        firsts.append(pair.copy())
        pair.receiver.unpublish("model")
        agains.append(pair.copy())
        pair.receiver.unpublish("model")
        if DEVICE != "cpu":
            pair.origin.demote("model")
            demoted.append(pair.copy())
            pair.receiver.unpublish("model")
        pair.origin.unpublish("model")
    for work, copies, target in (
        ("Copy a new version", firsts, 1.25),
        ("Copy one that was copied before", agains, None),
        ("Copy from the origin's host memory", demoted, None),
    ):
        if copies:
            baseline = Baseline("our download, C++", download, target)
            report(work, SIZE / median_time(copies) / 1e9, "GB/s", baseline)
    report_bytes("Bytes sent", firsts, 0.75)

    pair.push()
    pair.copy()
    steps, step_pushes = [], []
    for _ in range(RUNS):
        change(pair.tensors)
        step_pushes.append(pair.push())
        steps.append(pair.copy())
    report_bytes("Bytes sent when 1% changed", steps, 0.05)
    whole = Baseline("a whole copy", 1e3 * median_time(firsts))
    report("Copy when 1% changed", 1e3 * median_time(steps), "ms", whole)
    first_push = Baseline("a first push", 1e3 * statistics.median(pushes))
    report("The push before that", 1e3 * statistics.median(step_pushes), "ms", first_push)


def main() -> None:
    tensors = {f"layer.{i}.weight": draw() for i in range(TENSORS)}
    with gpu_daemon() as source:
        download = rate(bench(source.tcp, SIZE, "transfers"), "download", SIZE)
        root = f"gpumemd://{source.tcp}/"
        with (
            gpu_daemon(f"--model-root={root}") as target,
            gpumemd.connect(source.unix) as origin,
            gpumemd.connect(target.unix) as receiver,
        ):
            measure(Pair(origin, receiver, f"{root}model", tensors), download)


if __name__ == "__main__":
    main()
