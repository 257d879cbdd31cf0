"""The ring in shared memory against gRPC, from Python: alone, short of CPUs, and idle.

It always uses the CPU backend, and needs no GPU.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from figures import Baseline, report
from harness import KIB, WARM_UP_CALLS, Daemon, gpu_daemon, micros_in_turns, verify

import gpumemd

SIZE = 4 * KIB
TURNS, TURN_SECONDS = 3, 0.5
IDLE_CLIENTS, IDLE_PROCESSES = 1000, 8
# A process that has used gRPC must not fork.
CONTEXT = multiprocessing.get_context("forkserver")


def cpu_daemon() -> contextlib.AbstractContextManager[Daemon]:
    return gpu_daemon("--log-level=warning", backend="cpu")  # It would log the end of each lease.


def round_trips(client: gpumemd.Client) -> Callable[[], None]:
    """A function that uploads, downloads and verifies. It has been warmed up."""
    buffer, out = client.allocate(SIZE), bytearray(SIZE)
    contents = itertools.cycle([os.urandom(SIZE), os.urandom(SIZE)])

    def round_trip() -> None:
        data = next(contents)
        buffer.upload(data)
        buffer.download(out=out)
        verify(out == data, "a round trip")

    for _ in range(WARM_UP_CALLS):
        round_trip()
    return round_trip


def expect_ring() -> None:
    """A client that is refused a ring would fall back on gRPC, and not say so."""
    if "gpumemd-ring" not in Path("/proc/self/maps").read_text():
        raise RuntimeError("the client has no ring")


@contextlib.contextmanager
def processes(count: int, work: Callable[..., None], *args: object) -> Iterator[list[Connection]]:
    """Runs `work(pipe, *args)` in each, and yields the pipes' other ends once all have sent a word.

    `work` must return when its pipe is closed, so that it cannot outlive this process.
    """
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(count):
            ours, theirs = CONTEXT.Pipe()
            with theirs:
                process = CONTEXT.Process(target=work, args=(theirs, *args))
                process.start()
            stack.callback(process.join)
            pipes.append(stack.enter_context(ours))
        for pipe in pipes:
            pipe.recv()
        yield pipes


def requests(pipe: Connection) -> Iterator[Any]:
    """Says that this process is ready, and yields what it is sent until the pipe is closed."""
    pipe.send("ready")
    with contextlib.suppress(EOFError):
        while True:
            yield pipe.recv()


@contextlib.contextmanager
def confined_to(cpus: list[int]) -> Iterator[None]:
    """For this thread, and the programs that it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def alone() -> None:
    with (
        cpu_daemon() as daemon,
        gpumemd.connect(daemon.unix) as local,
        gpumemd.connect(daemon.tcp) as remote,
    ):
        ours, theirs = micros_in_turns(round_trips(local), round_trips(remote))
        expect_ring()
    report("A round trip of 4 KiB", ours, "µs", Baseline("gRPC over TCP", theirs, target=0.1))


def busy_client(pipe: Connection, cpus: list[int], address: str) -> None:
    """Answers a way and a time to start with the number of round trips in that turn."""
    os.sched_setaffinity(0, cpus)
    with gpumemd.connect(address) as ring, gpumemd.connect(address, shared_memory=False) as grpc:
        ways = {False: round_trips(grpc), True: round_trips(ring)}
        for shared_memory, start in requests(pipe):
            round_trip, count = ways[shared_memory], 0
            time.sleep(max(0, start - time.monotonic()))
            while time.monotonic() < start + TURN_SECONDS:
                round_trip()
                count += 1
            if shared_memory and count:
                expect_ring()
            pipe.send(count)


def burner(pipe: Connection, cpus: list[int]) -> None:
    os.sched_setaffinity(0, cpus)
    pipe.send("ready")
    while not pipe.poll():
        sum(range(1_000_000))


def total_rate(clients: list[Connection], shared_memory: bool) -> float:
    start = time.monotonic() + 0.05
    for client in clients:
        client.send((shared_memory, start))
    return sum(int(client.recv()) for client in clients) / TURN_SECONDS


def short_of_cpus(cpus: list[int], clients: int, burners: int = 0) -> None:
    with (
        confined_to(cpus),
        cpu_daemon() as daemon,
        processes(clients, busy_client, cpus, daemon.unix) as pipes,
        processes(burners, burner, cpus),
    ):
        # The first turn is dropped: rings that were made early have been closed as idle since.
        turns = [(total_rate(pipes, True), total_rate(pipes, False)) for _ in range(1 + TURNS)]
    ours, theirs = map(statistics.median, zip(*turns[1:], strict=True))
    who = f"1 client and {burners} busy processes" if burners else f"{clients} clients"
    where = "1 CPU" if len(cpus) == 1 else f"{len(cpus)} CPUs"
    peer = Baseline("gRPC on the same socket", theirs, target=1)
    report(f"Round trips, {who} on {where}", ours, "/s", peer, detail=len(cpus) > 1)


def quiet_clients(pipe: Connection, count: int, address: str) -> None:
    """They use their rings, wait, and when asked show that they were attached all along."""
    with contextlib.ExitStack() as stack:
        clients = []
        for _ in range(count):
            clients.append(round_trips(stack.enter_context(gpumemd.connect(address))))
            expect_ring()
        for _ in requests(pipe):
            for round_trip in clients:
                round_trip()
            pipe.send("attached")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def idle() -> None:
    with (
        cpu_daemon() as daemon,
        processes(
            IDLE_PROCESSES, quiet_clients, IDLE_CLIENTS // IDLE_PROCESSES, daemon.unix
        ) as pipes,
    ):
        time.sleep(5)  # Clients close the rings that they no longer use.
        start, before = time.monotonic(), cpu_seconds(daemon.pid)
        time.sleep(10)
        share = (cpu_seconds(daemon.pid) - before) / (time.monotonic() - start)
        for pipe in pipes:
            pipe.send(None)
            pipe.recv()
    report(
        f"The daemon's use of a core, {IDLE_CLIENTS:,} quiet clients", 100 * share, "%", target=1
    )


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    CONTEXT.set_forkserver_preload(["gpumemd", "harness"])
    alone()
    idle()
    available = sorted(os.sched_getaffinity(0))
    for count in (1, 2)[: len(available)]:
        for clients in (2, 8, 32):
            short_of_cpus(available[:count], clients)
        short_of_cpus(available[:count], clients=1, burners=2 * count)


if __name__ == "__main__":
    main()
