"""How a ring and its calls end: by a death, an interruption, a timeout, a fork or disuse."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fake_gpu import HELD_VALUE
from rings import held_call, holding, overlong, rings_in, staged
from support import (
    KIB,
    MIB,
    PATIENCE,
    Program,
    paused,
    run,
    wait_until,
)

import gpumemd
from gpumemd import Batch

pytestmark = pytest.mark.gpumemd(backend="cpu")


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (signal.SIGKILL, gpumemd.UnreachableError),
        (signal.SIGTERM, (gpumemd.ShuttingDownError, gpumemd.UnreachableError)),
        ("end_lease", gpumemd.LeaseEndedError),
        ("close", gpumemd.LeaseEndedError),
    ],
    ids=["kill", "stop", "end_lease", "close"],
)
def test_a_waiting_call_and_transfer_end_with_the_lease(gpu_daemon, threads, end, error):
    with gpu_daemon.connect(timeout=1000, reconnect_timeout=0) as client, holding(gpu_daemon):
        buffer, marks = client.allocate(4 * MIB), client.allocate(1, device="cpu")
        seen, waiting = marks.map().numpy(), threading.Event()
        calls = [threads.submit(held_call, client, buffer, marks, 0)]
        wait_until(seen.all)
        buffer.memset(HELD_VALUE)
        calls.append(threads.submit(buffer.download, progress=lambda *_: waiting.set()))
        assert waiting.wait(PATIENCE)
        if end == "close":
            client.close()
        elif end == "end_lease":
            client.end_lease(*client.list_leases())
        else:
            os.kill(gpu_daemon.pid, end)
        for call in calls:
            assert isinstance(call.exception(PATIENCE), error)


def test_a_client_that_is_killed_in_a_transfer_leaves_nothing(gpu_daemon):
    source = f"""
        buffer = gpumemd.connect().allocate(8 << 20)
        buffer.memset({HELD_VALUE})
        buffer.upload(bytes(buffer.size), progress=lambda *_: print("waiting"))
    """
    with holding(gpu_daemon), Program(source, address=gpu_daemon.address) as program:
        assert program.read() == "waiting"
    with gpu_daemon.connect() as client:
        wait_until(lambda: client.usage().reserved_bytes == 0 == rings_in(gpu_daemon.pid))
    assert gpu_daemon.stop() == 0


def test_ctrl_c_interrupts_the_wait_in_an_open_ring(daemon):
    source = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        client = gpumemd.connect(timeout=1000)
        buffer, data = client.allocate(4 << 20), bytearray(4 << 20)
        pinning = gpumemd.Batch()
        pinning.allocate(1, pinned=True)
        for call in (
            lambda: client.run(pinning),
            client.synchronize,
            lambda: client.allocate(1).release(),
            lambda: buffer.upload(b"x"),
            lambda: buffer.download(out=data),
        ):
            buffer.upload(data)
            print("ready")
            input()
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                call()
            except KeyboardInterrupt:
                print("interrupted")
            input()
        buffer.upload(b"after")
        print(buffer.download(size=5).decode(), client.usage().used_bytes == buffer.size)
    """
    with Program(source, address=daemon.address) as program:
        for _ in range(5):
            assert program.read() == "ready"
            with paused(daemon):
                program.tell()
                assert program.read() == "interrupted"
            program.tell()
        assert program.finish() == "after True"


def test_a_call_that_timed_out_leaves_nothing_and_comes_after_no_later_one(daemon, threads):
    with daemon.connect(timeout=1) as allocator, daemon.connect(timeout=1) as writer:
        kept, buffer = allocator.allocate(1), writer.allocate(1)
        later = overlong(Batch(), buffer)
        later.memset(buffer, 2)
        with paused(daemon):
            calls = threads.submit(allocator.allocate, MIB), threads.submit(buffer.memset, 1)
            for call in calls:
                assert isinstance(call.exception(), gpumemd.TimeoutError)
        writer.run(later)
        allocator.synchronize()
        wait_until(lambda: allocator.usage().used_bytes == kept.size + buffer.size)
        assert buffer.download() == b"\2"


def test_a_forked_child_is_told_so_and_leaves_the_ring_alone(daemon):
    source = """
        import ctypes
        client = gpumemd.connect()
        buffer = client.upload(b"k" * (1 << 20))
        for fork in (os.fork, ctypes.PyDLL(None).fork):
            if fork() == 0:
                for use in (
                    lambda: buffer.upload(b"x"),
                    lambda: buffer.upload(bytes(1 << 20)),
                    lambda: buffer.download(out=bytearray(8)),
                    lambda: buffer.memset(0),
                    lambda: client.allocate(1, pinned=True),
                    client.transfer_path,
                ):
                    try:
                        use()
                    except gpumemd.ForkedError as error:
                        print("'spawn'" in str(error))
                os._exit(0)
            print(os.wait()[1], buffer.download() == b"k" * (1 << 20))
    """
    assert run(source, address=daemon.address).split() == (["True"] * 6 + ["0", "True"]) * 2


def test_what_is_not_used_is_given_back(gpu_daemon):
    def daemons_threads():
        return len(list(Path(f"/proc/{gpu_daemon.pid}/task").iterdir()))

    count = 16
    with gpu_daemon.connect() as idle, ThreadPoolExecutor(count) as pool:
        buffer = idle.upload(bytes(MIB))
        with holding(gpu_daemon):
            buffer.memset(HELD_VALUE)
            calls = [pool.submit(buffer.download, size=200 * KIB) for _ in range(count)]
            wait_until(lambda: idle.usage().staging_bytes == count * 2 * MIB)
            most_threads = daemons_threads()
        assert {call.result() for call in calls} == {bytes([HELD_VALUE]) * 200 * KIB}
        with gpu_daemon.connect() as busy:  # Its ring is in use, but not its staging.
            staged(busy)
            wait_until(lambda: busy.synchronize() or busy.usage().staging_bytes == 0)
        wait_until(lambda: rings_in(gpu_daemon.pid) == 0)
        # gRPC's own come and go.
        wait_until(lambda: daemons_threads() <= most_threads - count * 3 // 4)
        assert buffer.download() == bytes([HELD_VALUE]) * MIB
