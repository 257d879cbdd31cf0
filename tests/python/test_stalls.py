"""What the core's calls do when the daemon, or the program's own callback, holds them up."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest
from support import MIB, paused, run

import gpumemd
from gpumemd import _regions


@contextlib.contextmanager
def resumed_later(daemon):
    """Pauses the daemon until the function that it yields is called, or the block ends."""
    with paused(daemon):
        yield lambda: os.kill(daemon.pid, signal.SIGCONT)


@contextlib.contextmanager
def signalled(number):
    """Sends this thread the signal every 50 ms."""
    done, thread = threading.Event(), threading.get_ident()

    def send():
        while not done.wait(0.05):
            signal.pthread_kill(thread, number)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()


@pytest.fixture
def pause_after_export(daemon, monkeypatch):
    export = _regions.export

    def export_and_pause(*arguments):
        reply = export(*arguments)
        stack.enter_context(paused(daemon))
        return reply

    with contextlib.ExitStack() as stack:
        monkeypatch.setattr(_regions, "export", export_and_pause)
        yield


@pytest.fixture
def handle_sigusr1():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.gpumemd(allow_leaks=True)
@pytest.mark.usefixtures("pause_after_export")
def test_signals_do_not_put_off_a_mappings_timeout(daemon, handle_sigusr1):
    buffer = daemon.connect(timeout=1).allocate(8)
    handle_sigusr1(lambda *_: None)
    with signalled(signal.SIGUSR1), pytest.raises(gpumemd.TimeoutError, match="descriptor socket"):
        buffer.map()


def test_ctrl_c_interrupts_the_wait_for_descriptors(daemon):
    source = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = gpumemd.connect(timeout=1000)
        buffer, export = client.allocate(8), gpumemd._regions.export

        def pause():
            os.kill(int(sys.argv[1]), signal.SIGSTOP)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()

        def export_and_pause(*arguments):
            reply = export(*arguments)
            pause()
            threading.Event().wait(0.1)
            return reply

        gpumemd._regions.export = export_and_pause
        for call in (buffer.map, lambda: (pause(), client.transfer_path())):
            try:
                call()
            except KeyboardInterrupt:
                print("interrupted")
        os.kill(int(sys.argv[1]), signal.SIGCONT)
    """
    assert run(source, daemon.pid, address=daemon.address).split() == ["interrupted"] * 2


def test_releases_go_on_after_one_that_timed_out(daemon):
    with daemon.connect(timeout=1) as client:
        buffer = client.allocate(8)
        mappings = [buffer.map() for _ in range(800)]
        with paused(daemon):
            mappings.pop().release()
        last = mappings.pop()
        while mappings:
            mappings.pop().release()
        assert last.numpy().tobytes() == bytes(8)
        last.release()


def test_a_slow_progress_callback_is_not_the_daemons_timeout(daemon):
    def resume_and_dawdle(done, total):
        resume()
        time.sleep(1.2 * (done < total))

    with daemon.connect(timeout=1) as client:
        buffer = client.upload(bytes(MIB))
        with resumed_later(daemon) as resume:
            buffer.upload(b"1" * MIB, progress=resume_and_dawdle)
        assert buffer.download() == b"1" * MIB


@pytest.mark.gpumemd(
    tenants=[{"name": "t", "credentials": [{"token": "t"}], "pinned_quota": "2MiB"}]
)
def test_a_progress_callback_may_transfer_though_only_one_ring_can_have_staging(daemon):
    seen = []

    def resume_and_download(*_):
        resume()
        seen.append(other.download())

    with daemon.connect(token="t") as client:
        buffer, other = client.upload(bytes(MIB)), client.upload(b"2" * MIB)
        with resumed_later(daemon) as resume:
            buffer.upload(bytes(MIB), progress=resume_and_download)
    assert len(seen) > 1
    assert set(seen) == {b"2" * MIB}


@pytest.mark.gpumemd(arguments=["--limit=calls_in_flight=8"])
def test_a_pinned_transfer_takes_grpc_when_the_tenant_has_no_ring_left(daemon):
    with contextlib.ExitStack() as stack:
        for value in range(10):
            client = stack.enter_context(daemon.connect(connections=1))
            pinned = stack.enter_context(client.allocate_pinned(MIB))
            pinned.array[:] = value
            assert (client.upload_tensor(pinned).numpy() == np.uint8(value)).all()


def test_a_finalizer_in_a_cycle_may_unmap(daemon):
    source = """
        import gc
        client = gpumemd.connect()
        client.publish("b", {"x": b"1"})

        class Owner:
            def __init__(self):
                self.mapping, self.cycle = client.open("b").map(), self

            def __del__(self):
                self.mapping.unmap()

        for _ in range(50):
            Owner()
            gc.collect()
        client.unpublish("b")
        print(client.usage().used_bytes)
    """
    assert run(source, address=daemon.address) == "0"
