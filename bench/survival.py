"""Kills the daemon 20 times under a PyTorch worker that computes on a kept bundle of 40 GB."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch
from figures import Baseline, report
from harness import BACKEND, MIB, Daemon, gpu_daemon, serving, verify

import gpumemd
import gpumemd.torch

SIDE = 8192 if BACKEND == "cuda" else 256
LAYERS = 300
KILLS = 20


def checksum(weights: gpumemd.torch.Weights) -> list[int]:
    sums = [tensor.view(torch.int64).sum() for tensor in weights.values()]
    return list(torch.stack(sums).tolist())


def build(address: str, conductor: Connection) -> None:
    tensors = {
        f"w{i}": torch.randn(SIDE, SIDE, dtype=torch.bfloat16, device=BACKEND)
        for i in range(LAYERS)
    }
    with gpumemd.connect(address) as client:
        weights = gpumemd.torch.publish(client, "model", tensors)
        verify(weights.info.kept, "keeping")
        conductor.send(checksum(weights))


def work(address: str, conductor: Connection) -> None:
    """Runs through all layers without pause. When asked, opens the bundle anew for a checksum."""
    client = gpumemd.connect(address)
    weights = gpumemd.torch.state_dict(client.open("model"))
    start = torch.randn(16, SIDE, dtype=torch.bfloat16, device=BACKEND)

    def forward() -> torch.Tensor:
        x = start
        for weight in weights.values():
            x = torch.tanh(x @ weight / 16)
        return x

    expected, passes = forward(), 0
    conductor.send(None)
    while True:
        verify(torch.equal(forward(), expected), "the worker")
        passes += 1
        if conductor.poll():
            if not conductor.recv():
                conductor.send(passes)
                return
            client.reconnect()
            with gpumemd.torch.state_dict(client.open("model")) as reopened:
                conductor.send(checksum(reopened))


@contextlib.contextmanager
def in_a_process(job: Callable[[str, Connection], None], address: str) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=job, args=(address, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
        process.join()
    finally:
        process.kill()


def free_mib(address: str) -> float:
    """The first device's free memory, once it has stood still for a second."""
    with gpumemd.connect(address) as client:
        last = None
        while last != (last := client.list_devices()[0].free_bytes):
            time.sleep(1)
        return last / MIB


def main(directory: str) -> None:
    with serving("gpumemd-keeper", f"--listen={directory}/keeper"), contextlib.ExitStack() as stack:

        def start() -> Daemon:
            return stack.enter_context(
                gpu_daemon(f"--keeper={directory}/keeper", directory=directory)
            )

        daemon = start()
        before = free_mib(daemon.unix)
        with in_a_process(build, daemon.unix) as builder:
            expected = builder.recv()

        restarts = []
        with in_a_process(work, daemon.unix) as worker:
            worker.recv()
            for _ in range(KILLS):
                killed = time.perf_counter()
                os.kill(daemon.pid, signal.SIGKILL)
                os.waitid(os.P_PID, daemon.pid, os.WEXITED | os.WNOWAIT)
                daemon = start()
                restarts.append((daemon.start_seconds, time.perf_counter() - killed))
                worker.send(True)
                verify(worker.recv() == expected, "the adopted bundle")
            worker.send(False)
            report("The worker's passes, all with the same result", worker.recv(), "passes")

        with gpumemd.connect(daemon.unix) as client:
            report("The bundle", client.usage().used_bytes / 1e9, "GB")
            client.unpublish("model")
        for origin, times in zip(["Start", "SIGKILL"], zip(*restarts, strict=True), strict=True):
            report(f"{origin} to ready, median of {KILLS}", statistics.median(times), "s")
            report("The slowest", max(times), "s", target=1 if origin == "Start" else None)
        at_first = Baseline("at the start", before)
        report("Free GPU memory at the end", free_mib(daemon.unix), "MiB", at_first)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
