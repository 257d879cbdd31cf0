"""Forks, signals and exits."""

import signal
import time

import numpy as np
import pytest
from support import PATIENCE, Program, paused, run, wait_until


@pytest.fixture(params=["address", "tcp_address"])
def address(request, daemon):
    return getattr(daemon, request.param)


def test_a_forked_child_fails_with_advice_and_harms_nothing(address):
    source = """
        import gc
        client = gpumemd.connect()
        buffer = client.upload(b"k" * (1 << 20))
        if (child := os.fork()) == 0:
            for use in (buffer.download, buffer.map, client.usage, gpumemd.connect):
                try:
                    use()
                except gpumemd.ForkedError as error:
                    print("spawn" in str(error))
            buffer.release()
            client.close()
            del use, buffer, client
            gc.collect()
            sys.exit()
        print(os.waitpid(child, 0)[1], buffer.download() == b"k" * (1 << 20))
    """
    assert run(source, address=address).split() == ["True"] * 4 + ["0", "True"]


def test_a_failed_connect_leaves_a_forked_child_free_to_connect(daemon):
    source = """
        try:
            gpumemd.connect("unix:/nowhere/gpumemd.sock")
        except gpumemd.Error:
            if os.fork() == 0:
                print(gpumemd.connect().upload(b"fine").download() == b"fine")
            else:
                os.wait()
    """
    assert run(source, address=daemon.address).split() == ["True"]


def test_a_fork_from_c_is_noticed(daemon):
    source = """
        import ctypes
        client = gpumemd.connect()
        if ctypes.PyDLL(None).fork() == 0:
            try:
                client.usage()
            except gpumemd.ForkedError:
                os._exit(0)
            os._exit(1)
        print(os.wait()[1])
    """
    assert run(source, address=daemon.address).split() == ["0"]


def test_a_forked_child_does_not_keep_its_dead_parents_memory(daemon, client):
    source = """
        client = gpumemd.connect()
        mapping = client.allocate(100, device="cpu").map()
        buffer = client.upload(bytes(1 << 20))
        if os.fork() == 0:
            print("forked")
            sys.stdin.read()
        os._exit(0)
    """
    with Program(source, address=daemon.address) as program:
        assert program.read() == "forked"
        assert program.process.wait(PATIENCE) == 0
        wait_until(lambda: client.usage().used_bytes == 0)


def test_ctrl_c_interrupts_any_call(daemon, address):
    source = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        client = gpumemd.connect(timeout=1000)
        data = bytes(32 << 20)
        buffer = client.upload(data)
        print("ready")
        input()
        for call in (
            lambda: buffer.upload(data),
            buffer.download,
            client.synchronize,
            lambda: client.publish("b", {}, expected_version=1),
            lambda: client.open("b"),
            gpumemd.connect,
        ):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                call()
            except KeyboardInterrupt:
                print("interrupted")
        input()
        buffer.upload(b"after")
        print(buffer.download(size=5).decode())
    """
    with Program(source, address=address) as program:
        assert program.read() == "ready"
        with paused(daemon):
            program.tell()
            assert [program.read() for _ in range(6)] == ["interrupted"] * 6
        program.tell()
        assert program.finish() == "after"


def test_ctrl_c_at_any_moment_leaves_nothing_behind_and_the_client_working(daemon, client):
    source = """
        import gc, pathlib, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hear_again(lost):  # Python ignores what a finalizer raises.
            print("armed")
        sys.unraisablehook = hear_again
        client = gpumemd.connect()
        data = np.ones(1 << 20, np.uint8)
        client.publish("x", {"x": data})
        calls = [
            lambda: client.allocate(1),
            lambda: client.upload(data),
            lambda: client.open("x"),
            lambda: client.allocate(2 << 20, device="cpu").map(),
        ]
        for call in calls * 40:
            try:
                print("armed")
                while True:
                    call()
            except KeyboardInterrupt:
                pass
            other = threading.Thread(target=client.list_devices, daemon=True)
            other.start()
            other.join(20)
            assert not other.is_alive(), "gRPC's lock was left held"
        client.unpublish("x")
        gc.collect()
        print("done")
        input()
        files = [os.path.realpath(file) for file in pathlib.Path("/proc/self/fd").iterdir()]
        print(sum(file.startswith("/memfd:gpumemd ") for file in files))
    """
    random = np.random.default_rng(0)
    with Program(source, address=daemon.address) as program:
        while (line := program.read()) == "armed":
            time.sleep(random.uniform(0, 0.01))
            program.process.send_signal(signal.SIGINT)
        assert line == "done"
        wait_until(lambda: client.usage().reserved_bytes == 0)
        program.tell()
        assert program.finish() == "0"


@pytest.mark.gpumemd(allow_leaks=True)  # Over TCP the lease is left to its TTL.
def test_exit_waits_neither_for_the_daemon_nor_for_transfers(daemon, address):
    source = """
        import contextlib, threading
        client = gpumemd.connect(timeout=1000)
        buffer = client.upload(bytes(32 << 20))
        print("ready")
        input()
        under_way = threading.Event()

        def download():
            with contextlib.suppress(gpumemd.Error):
                buffer.download(progress=lambda *_: under_way.set())

        threading.Thread(target=download, daemon=True).start()
        under_way.wait()
    """
    with Program(source, address=address) as program:
        assert program.read() == "ready"
        with paused(daemon):
            program.tell()
            assert program.process.wait(PATIENCE) == 0


def test_exit_does_not_wait_for_a_lock_of_grpcs_thread(daemon):
    # Python stops daemon threads wherever they are. This one stands in for the one with which
    # grpcio ends a call, stopped while it has the call's lock. It has globals of its own, as the
    # program's would keep the client from being collected.
    source = """
        import atexit, threading
        closed, locked = threading.Event(), threading.Event()
        atexit.register(lambda: closed.set() or locked.wait())  # Runs after the client's.
        client = gpumemd.connect()
        lock = client._lease.transport.held_calls[0]._state.condition
        hold = "closed.wait(); lock.acquire(); locked.set(); threading.Event().wait()"
        names = dict(closed=closed, lock=lock, locked=locked, threading=threading)
        threading.Thread(target=exec, args=(hold, names), daemon=True).start()
    """
    with Program(source, address=daemon.address) as program:
        assert program.process.wait(PATIENCE) == 0


def test_a_thread_that_keeps_the_gil_does_not_lose_a_tcp_lease(daemon):
    source = """
        import ctypes
        buffer = gpumemd.connect(ttl=2).upload(b"kept")
        ctypes.PyDLL(None).sleep(6)
        print(buffer.download().decode())
    """
    assert run(source, address=daemon.tcp_address) == "kept"


def test_exit_ends_a_tcp_lease_without_waiting_for_its_ttl(daemon, client):
    run("buffer = gpumemd.connect(ttl=300).allocate(100)", address=daemon.tcp_address)
    assert client.usage().leases == 1


def test_a_killed_local_client_gives_everything_back(daemon, client):
    source = """
        client = gpumemd.connect(ttl=300)
        buffer = client.upload(bytes(1 << 20), device="cpu")
        mapping = buffer.map()
        print("ready")
        input()
    """
    with Program(source, address=daemon.address) as program:
        assert program.read() == "ready"
        assert client.usage().used_bytes == 1 << 20
        program.process.send_signal(signal.SIGKILL)
        wait_until(lambda: client.usage().reserved_bytes == 0)
