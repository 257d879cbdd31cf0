"""Single calls against an empty gRPC call, batches, and queued work against the driver."""

from __future__ import annotations

import statistics
import subprocess
from typing import Any

import driver
from figures import Baseline, report
from harness import BIN, GIB, MIB, bench, gpu_daemon, rate, run_json

TURNS = 7


def empty_call(settings: str) -> Any:
    command = [str(BIN / "empty_call"), settings]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        return run_json(*command, server.stdout.readline().decode().strip())


def single_calls(address: str) -> None:
    # Latency drifts with where threads happen to run, so all take turns.
    ours, stock, tuned = [], [], []
    for _ in range(TURNS):
        ours.append(bench(address, MIB, "calls", runs=2))
        stock.append(empty_call("stock"))
        tuned.append(empty_call("tuned"))

    def median(turns: list[Any], figure: str) -> float:
        return float(statistics.median(turn[figure] for turn in turns))

    for call in ("allocate", "memset", "release"):
        turns = [turn[f"{call}_us"] for turn in ours]
        report(
            f"{call.capitalize()} 4 KiB",
            median(turns, "median"),
            "µs",
            Baseline("an empty call", median(stock, "median"), target=1.25),
            Baseline("tuned", median(tuned, "median"), ceiling=True),
        )
        bare = Baseline("an empty call", median(stock, "p99"))
        report("Its 99th percentile", median(turns, "p99"), "µs", bare)


def queued_work(address: str) -> None:
    ours = bench(address, GIB, "device,batches")
    report("Operations in batches", ours["batched_operations_per_s"], "/s", target=200_000)
    for work, theirs in driver.device_rates().items():
        peer = Baseline("the driver in process", theirs, target=0.9, ceiling=True)
        report(f"{work.capitalize()} 1 GiB", rate(ours, work, GIB), "GB/s", peer)


if __name__ == "__main__":
    with gpu_daemon() as daemon:
        single_calls(daemon.tcp)
        queued_work(daemon.tcp)
