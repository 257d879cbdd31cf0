"""What the benchmarks share: the built programs, a daemon to measure, data and timing."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
BIN = Path(os.environ.get("GPUMEMD_BIN", Path(__file__).parents[1] / "build/release/bin"))
# "cpu" rehearses the suites that can do without a GPU.
BACKEND = os.environ.get("GPUMEMD_BACKEND", "cuda")
THREADS = 16
# A client makes its staging only at the 16th small transfer.
WARM_UP_CALLS = 20

Bytes = npt.NDArray[np.uint8]


def random_bytes(size: int) -> Bytes:
    """`size` must be a multiple of 8."""
    words = np.empty(size // 8, np.uint64)

    def fill(part: npt.NDArray[np.uint64]) -> None:
        part[:] = np.random.PCG64().random_raw(len(part))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(fill, np.array_split(words, size // (8 * MIB) + 1)))
    return words.view(np.uint8)


def same(first: Bytes, second: Bytes) -> bool:
    parts = (np.array_split(array, len(first) // (8 * MIB) + 1) for array in (first, second))
    with ThreadPoolExecutor(THREADS) as pool:
        return all(pool.map(np.array_equal, *parts))


def median_seconds(work: Callable[[], object], runs: int = 5) -> float:
    """Times `work`, after one run to warm up."""
    work()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def micros_in_turns(*works: Callable[[], object]) -> list[float]:
    """For a call of each, the median of 7 loops of about 20 ms. They take turns."""

    def turn(work: Callable[[], object]) -> float:
        work()
        start, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 0.02 or count < 3:
            work()
            count += 1
        return seconds / count * 1e6

    for work in works:
        for _ in range(WARM_UP_CALLS):
            work()
    turns = [[turn(work) for work in works] for _ in range(7)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def gb_per_s(size: int, work: Callable[[], object]) -> float:
    return size / median_seconds(work) / 1e9


def verify(equal: object, what: str) -> None:
    if not equal:
        raise RuntimeError(f"{what} gave wrong bytes")


def run_json(*command: str | Path) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def bench(address: str, size: int, parts: str, runs: int = 5, flags: Sequence[str] = ()) -> Any:
    """The C++ client's figures, from `gpumemctl bench`."""
    options = [f"--size={size}", f"--only={parts}", f"--runs={runs}"]
    return run_json(BIN / "gpumemctl", "--address", address, *flags, "--json", "bench", *options)


def rate(figures: Any, work: str, size: int) -> float:
    return float(figures[f"{work}_gb_per_s"][str(size)])


def micros(figures: Any, work: str, size: int) -> float:
    return size / rate(figures, work, size) / 1e3


def size_name(size: int) -> str:
    unit, name = next((u, n) for u, n in [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")] if size >= u)
    return f"{size // unit} {name}"


def sent_bytes(interface: str, pid: int | str = "self") -> int:
    """The kernel's count, with all headers, for an interface in that process's network."""
    lines = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    rows = (line.replace(":", " ").split() for line in lines)
    return next(int(row[9]) for row in rows if row[0] == interface)


@dataclass
class Daemon:
    pid: int
    tcp: str
    unix: str
    other_addresses: list[str]
    start_seconds: float

    def memory_bytes(self, field: str) -> int:
        """A figure of /proc/PID/status, such as VmRSS."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


@contextlib.contextmanager
def serving(
    program: str, *flags: str, wrapper: Sequence[str] = ()
) -> Iterator[tuple[subprocess.Popen[str], list[str]]]:
    """Runs a server, and yields it with the addresses of its ready line."""
    command = [*wrapper, str(BIN / program), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            ready, *addresses = process.stdout.readline().split()
            assert ready == "ready"
            yield process, addresses
        finally:
            process.terminate()


@contextlib.contextmanager
def gpu_daemon(
    *flags: str, directory: str | None = None, backend: str = BACKEND
) -> Iterator[Daemon]:
    """A daemon on loopback TCP and on a Unix socket."""
    with tempfile.TemporaryDirectory() as scratch:
        listen = ["--listen=127.0.0.1:0", f"--listen=unix:{directory or scratch}/gpumemd.sock"]
        options = [f"--backend={backend}", *listen, *flags]
        start = time.perf_counter()
        with serving("gpumemd", *options) as (process, (tcp, unix, *others)):
            yield Daemon(process.pid, tcp, unix, others, time.perf_counter() - start)
