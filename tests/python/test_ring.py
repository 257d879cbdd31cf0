"""Calls and transfers of a local client, which take a ring in shared memory."""

import array
import contextlib
import ctypes
import hashlib
import json
import os
import signal
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fake_gpu import HELD_VALUE, Control
from support import (
    KIB,
    MIB,
    PATIENCE,
    ROOT,
    Program,
    paused,
    random_bytes,
    run,
    wait_until,
)

import gpumemd
from gpumemd import Batch, CopyLayout, Mode
from gpumemd.testing import Daemon

pytestmark = pytest.mark.gpumemd(backend="cpu")

DRIVER = ROOT / "build/release/fake_cuda"
GRID = np.arange(1, 25, dtype=np.int32).reshape(2, 3, 4)
TENANTS = [
    {
        "name": "a",
        "credentials": [{"token": "writer"}, {"token": "reader", "role": "read-only"}],
        "quota": {"*": "16MiB"},
    },
    {"name": "b", "credentials": [{"token": "unmapped"}], "may_map": False},
]


@pytest.fixture
def gpu_daemon(tmp_path):
    """Has a fake GPU, whose streams its `control` can hold."""
    if not DRIVER.exists():
        pytest.skip("the fake CUDA driver was not built")
    control = Control(tmp_path / "control", device_count=1)
    environment = {"LD_LIBRARY_PATH": str(DRIVER), "FAKE_CUDA_CONTROL": str(tmp_path / "control")}
    with Daemon(backend="cuda", environment=environment) as daemon:
        daemon.control = control
        yield daemon


@pytest.fixture(params=["daemon", "gpu_daemon"], ids=["cpu", "fake_cuda"])
def any_daemon(request):
    return request.getfixturevalue(request.param)


@contextlib.contextmanager
def holding(daemon):
    daemon.control.hold()
    try:
        yield
    finally:
        daemon.control.let_go()


@contextlib.contextmanager
def without_grpc(client):
    """Fails if the client makes a gRPC call in the block."""
    made = []

    class Channel:
        def __getattr__(self, kind):
            def make_stub(path):
                def stub(*_, **__):
                    made.append(path)
                    raise AssertionError(f"{path} went over gRPC")

                stub.future = stub
                return stub

            return make_stub

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client._lease.transport, "channel", lambda _: Channel())
        patch.setattr(client._lease.transport, "_stubs", {})
        yield
    assert made == []


def staged(client):
    """Gives it staging, so that even its smallest transfers are not batches."""
    assert client.transfer_path().kind == "shared_memory"
    return client


def rings_in(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("gpumemd-ring")


def outcome(call, *arguments, **options):
    """The class and the message of its failure, if any."""
    try:
        call(*arguments, **options)
    except Exception as error:
        return type(error), str(error)
    return None


def overlong(batch, buffer):
    """Makes the batch too long for a ring."""
    for _ in range(1000):
        batch.memset(buffer, 0, size=0)
    return batch


def held_call(client, buffer, marks, index):
    """Sets one of the marks, which are on the CPU, and then waits for the held GPU."""
    batch = Batch()
    batch.upload(marks, b"\1", offset=index)
    batch.memset(buffer, HELD_VALUE, offset=index, size=1, wait=True)
    client.run(batch)


def test_everyday_calls_need_no_grpc(client):
    data = random_bytes(MIB)
    forwards, backwards = (CopyLayout(1, [Mode(4, step)], ["cpu"]) for step in (1, -1))
    with without_grpc(client):
        with client.allocate(MIB) as large, client.upload(b"abcd") as small:
            large.upload(data)
            assert (large.download(), small.download()) == (data, b"abcd")
            with client.create_stream() as stream, client.record_event() as event:
                stream.wait_event(event)
                large.memset(ord("."), stream=stream)
                large.copy_from(small, offset=1, stream=stream)
                stream.record_event().synchronize()
                assert event.query()
            with client.create_copy_plan(forwards, backwards) as plan:
                plan.run([(large, 6)], [(small, 3)])
            client.synchronize()
            with large.view(0, 11) as view:
                assert view.describe().size_bytes == 11
                assert view.download(out=bytearray(11)) == b".abcd.dcba."
        assert client.allocate(1).size == 1  # Given back by its finalizer.
        client._lease.tidy()
    assert client.usage().used_bytes == 0


def test_a_client_without_shared_memory_opens_no_ring(daemon):
    with daemon.connect(shared_memory=False) as client:
        assert client.upload(bytes(MIB)).download() == bytes(MIB)
        assert rings_in(daemon.pid) == 0


@pytest.mark.gpumemd(memory_limit="64MiB")
def test_errors_are_those_of_grpc(daemon, client):
    foreign, sealed = client.allocate(8), client.allocate(MIB)
    client.publish("sealed", {"x": sealed})

    def errors_of(subject):
        buffer, released = subject.allocate(MIB), subject.allocate(MIB)
        read_only, published = buffer.view(read_only=True), subject.retain(sealed.handle)
        with released, subject.create_stream() as stream:
            pass
        too_much = Batch()
        too_much.download(buffer)
        too_much.download(buffer)
        calls = [
            lambda: subject.allocate(65 * MIB),
            lambda: subject.allocate(1, device="nowhere"),
            lambda: subject.retain("é" * 10_000),
            lambda: subject.borrow_event(foreign.handle).query(),
            lambda: buffer.memset(256),
            lambda: buffer.memset(1, offset=MIB, size=1),
            lambda: buffer.copy_from(foreign),
            lambda: subject.run(too_much),
        ]
        for size in (1, MIB):
            data = bytearray(size)
            calls += [
                lambda data=data: read_only.upload(data),
                lambda data=data: published.upload(data),
                lambda data=data: released.upload(data),
                lambda data=data: released.download(out=data),
                lambda data=data: buffer.upload(data, stream=stream),
                lambda data=data: buffer.download(out=data, offset=MIB),
            ]
        errors = []
        for call in calls:
            subject.transfer_path()  # Makes staging, which each failed transfer takes with it.
            errors.append(outcome(call))
        assert all(error and issubclass(error[0], gpumemd.Error) for error in errors), errors
        names = {released.handle: "HANDLE", stream.id: "STREAM"}
        for name, stand_in in names.items():
            errors = [(kind, text.replace(name, stand_in)) for kind, text in errors]
        return errors

    with daemon.connect(shared_memory=False) as plain:
        expected = errors_of(plain)
    wait_until(lambda: client.usage().used_bytes == MIB + 8)
    with daemon.connect() as subject, without_grpc(subject):
        assert errors_of(subject) == expected
    client.unpublish("sealed")


def test_calls_keep_their_order_whichever_way_they_go(gpu_daemon):
    with gpu_daemon.connect() as client, ThreadPoolExecutor(1) as other_thread:
        buffer = client.allocate(4)

        def over_grpc(offset):
            batch = overlong(Batch(), buffer)
            batch.memset(buffer, offset, offset=offset)
            client.run(batch)

        with holding(gpu_daemon):
            buffer.memset(HELD_VALUE)
            over_grpc(1)
            other_thread.submit(buffer.memset, 2, offset=2).result()
            other_thread.submit(over_grpc, 3).result()
            assert not client.record_event().query()
        staged(client)
        assert buffer.download() == bytes([HELD_VALUE, 1, 2, 3])


def test_more_calls_wait_at_once_than_there_are_rings(gpu_daemon):
    count = 40
    with gpu_daemon.connect() as client, ThreadPoolExecutor(count) as pool:
        buffer, marks = client.allocate(count), client.allocate(count, device="cpu")
        seen = marks.map().numpy()
        streams = [client.create_stream() for _ in range(count)]

        def wait_and_transfer(index):
            marks.upload(b"\1", offset=index)
            buffer.memset(HELD_VALUE, offset=index, size=1, stream=streams[index], wait=True)
            data = random_bytes(200 * KIB + index)
            return client.upload(data).download() == data

        with holding(gpu_daemon):
            calls = [pool.submit(wait_and_transfer, index) for index in range(count)]
            wait_until(lambda: seen.all() and rings_in(gpu_daemon.pid) >= 32)
            assert client.upload(b"goes on", device="cpu").size == 7
            assert rings_in(gpu_daemon.pid) == 32
            assert not any(call.done() for call in calls)
        assert all(call.result() for call in calls)
        assert buffer.download() == bytes([HELD_VALUE] * count)


def test_requests_and_replies_may_be_longer_than_a_ring_holds(client):
    data = random_bytes(MIB)
    buffer = client.upload(data)
    edges = [*range(200, 260), *range(32 * KIB - 300, 32 * KIB + 1)]
    for size in edges:
        batch = Batch()
        batch.upload(buffer, data[:size])
        client.run(batch)
    with without_grpc(client):
        for size in (*edges, *range(64 * KIB - 540, 64 * KIB - 500), MIB):
            batch = Batch()
            part = batch.download(buffer, size=size)
            assert client.run(batch)[part] == data[:size]


def test_sizes_around_each_threshold_stay_between_their_neighbours(any_daemon):
    edges = [4 * KIB, 32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, MIB, 2 * MIB, 16 * MIB]
    sizes = [1, 7, 63, *(edge + step for edge in edges for step in (-1, 0, 1))]
    noise = np.frombuffer(random_bytes(sizes[-1] + len(sizes)), np.uint8)
    with any_daemon.connect() as client:
        buffer = client.allocate(sizes[-1] + 8)
        with without_grpc(staged(client)):
            for shift, size in enumerate(sizes):
                data, out = noise[shift : shift + size], np.full(size + 10, 0xDD, np.uint8)
                buffer.memset(0xEE, size=size + 8)
                buffer.upload(data, offset=3)
                buffer.download(out=out[1:-1])
                assert out[:4].tobytes() + out[-6:].tobytes() == b"\xdd" + b"\xee" * 8 + b"\xdd"
                assert np.array_equal(out[4:-6], data), size


def test_small_transfers_get_staging_once_they_come_in_numbers(client):
    buffer = client.allocate(8)
    buffer.upload(b"x")
    assert client.usage().staging_bytes == 0

    def transfer_often():
        for value in range(16):
            buffer.upload(bytes([value]))
            assert buffer.download(size=1) == bytes([value])
        return client.usage().staging_bytes

    wait_until(transfer_often)
    assert client.usage().staging_bytes == 2 * MIB


def odd_memory():
    """New each time, as downloads fill it."""
    grid, read_only = GRID.copy, GRID.copy()
    read_only.flags.writeable = False
    return {
        "plain": grid(),
        "non-contiguous": grid()[:, ::2],
        "reversed": grid().ravel()[::-1],
        "broadcast": np.broadcast_to(grid()[0, 0], (5, 4)),
        "fortran": np.asfortranarray(GRID),
        "big-endian": GRID.astype(">i4"),
        "big-endian complex": GRID.astype(">c8"),
        "read-only": read_only,
        "unaligned": np.frombuffer(bytearray(range(17)), np.int64, offset=1),
        "bool": GRID % 2 == 0,
        "half": GRID.astype(np.float16),
        "long double": np.frombuffer(bytearray(range(32)), np.longdouble),
        "0-d": np.array(2.5),
        "0-d big-endian": np.array(2.5, ">f8"),
        "empty": np.empty((3, 0), np.float32),
        "structured": np.array([(1, 2), (3, 4)], "u1,>u2"),
        "one field": np.array([(1,), (3,)], [("x", ">u2")]),
        "datetime": np.array([1, 2], "M8[s]"),
        "big-endian datetime": np.array([1, 2], ">M8[s]"),
        "text": np.array(["ab", "c"], ">U2"),
        "strings": np.array([b"abc", b"d"]),
        "objects": np.array([None, None]),
        "bytes": bytes(range(1, 9)),
        "no bytes": b"",
        "bytearray": bytearray(b"abcdef"),
        "view": memoryview(bytearray(b"abcdef"))[1:],
        "read-only view": memoryview(bytearray(b"abcdef")).toreadonly(),
        "strided view": memoryview(bytearray(b"abcdef"))[::2],
        "reversed view": memoryview(bytearray(b"abcdef"))[::-1],
        "view of words": memoryview(array.array("H", [1, 2])),
        "view of ctypes": memoryview((ctypes.c_int16 * 2)(1, 2)),
        "view of big-endian": memoryview(GRID.astype(">i4")),
        "view of fortran": memoryview(np.asfortranarray(GRID)),
        "view of objects": memoryview(np.array([None, None])),
    }


def test_the_shortest_way_treats_odd_memory_as_the_long_one_does(daemon):
    before = random_bytes(256)

    def effects(client):
        buffer, seen = client.allocate(len(before)), {}
        for name, memory in odd_memory().items():
            buffer.upload(before)
            seen["upload", name] = outcome(buffer.upload, memory, offset=1), buffer.download()
            buffer.upload(before)
            failure = outcome(buffer.download, out=memory, offset=1)
            after = memory.tobytes() if isinstance(memory, np.ndarray) else bytes(memory)
            seen["download", name] = failure, after
        return seen

    with daemon.connect(shared_memory=False) as plain, daemon.connect() as client:
        expected = effects(plain)
        assert effects(staged(client)) == expected
    assert expected["upload", "big-endian"][1][1:97] == GRID.tobytes()
    assert expected["download", "bytes"] == (
        (gpumemd.InvalidArgumentError, "out is a read-only bytes"),
        bytes(range(1, 9)),
    )


def test_the_shortest_way_checks_offsets(client):
    buffer, out = staged(client).allocate(8), bytearray(2)
    for offset in (np.uint8(1), np.int64(3), np.array(6)):
        buffer.upload(b"ab", offset=offset)
        assert buffer.download(out=bytearray(2), offset=offset) == b"ab"
    for error, offsets in [
        (gpumemd.OutOfRangeError, [7, 9, -1, -2, np.int64(-1), 2**32, 2**63, 2**64 - 1, 2**64]),
        (TypeError, [1.0, "1", None]),
    ]:
        for offset in offsets:
            with pytest.raises(error):
                buffer.upload(b"!!", offset=offset)
            with pytest.raises(error):
                buffer.download(out=out, offset=offset)
    with pytest.raises(gpumemd.OutOfRangeError):
        buffer.upload(b"", offset=9)
    assert (buffer.download(), out) == (b"\0abab\0ab", bytes(2))


@pytest.mark.gpumemd(tenants=TENANTS)
def test_roles_and_quotas_hold_in_a_ring(daemon):
    data = random_bytes(MIB)
    with daemon.connect(token="writer") as writer, daemon.connect(token="reader") as reader:
        buffer = writer.upload(data)
        with without_grpc(writer), pytest.raises(gpumemd.OutOfMemoryError, match="quota"):
            writer.allocate(17 * MIB)
        with without_grpc(reader):
            theirs = reader.retain(buffer.handle)
            assert theirs.download() == data
            for change in (
                lambda: reader.allocate(1),
                lambda: theirs.memset(0),
                lambda: theirs.upload(b"x"),
                lambda: theirs.upload(bytes(MIB)),
            ):
                with pytest.raises((gpumemd.PermissionDeniedError, gpumemd.ReadOnlyError)):
                    change()
        assert buffer.download() == data


@pytest.mark.gpumemd(tenants=TENANTS)
def test_a_tenant_that_may_not_map_gets_a_ring_and_no_staging(daemon):
    with daemon.connect(token="unmapped") as client:
        with without_grpc(client):
            buffer = client.allocate(MIB)
            for value in range(20):
                buffer.upload(bytes([value]), offset=value)
        assert buffer.download() == bytes(range(20)).ljust(MIB, b"\0")
        assert client.usage().staging_bytes == 0


@pytest.fixture
def reloading(tmp_path):
    """A daemon with one tenant, whose token is "old" until `allow` gives it another."""

    def write(token, **fields):
        credentials = [{"token_sha256": hashlib.sha256(token.encode()).hexdigest()}]
        entry = {"name": "a", "credentials": credentials, **fields}
        (tmp_path / "draft").write_text(json.dumps({"tenants": [entry]}))
        (tmp_path / "draft").replace(tmp_path / "tenants")

    def allow(token, **fields):
        write(token, **fields)
        os.kill(daemon.pid, signal.SIGHUP)

    write("old")
    with Daemon(backend="cpu", arguments=[f"--tenants={tmp_path}/tenants"]) as daemon:
        daemon.allow = allow
        yield daemon


def test_an_open_ring_heeds_a_revoked_token_and_a_rotated_file(reloading, tmp_path):
    (file := tmp_path / "token").write_text("old")
    with reloading.connect(token_file=file) as client, without_grpc(client):
        buffer = client.upload(bytes(MIB))
        reloading.allow("new")
        wait_until(lambda: outcome(buffer.memset, 0))
        with pytest.raises(gpumemd.UnauthenticatedError):
            buffer.memset(1)
        file.write_text("new")
        buffer.memset(2, size=1)
        assert buffer.download() == b"\2".ljust(MIB, b"\0")
        file.write_text("old")
        with pytest.raises(gpumemd.UnauthenticatedError):
            buffer.download()


def test_transfers_go_on_when_the_tenant_may_no_longer_map(reloading):
    data = random_bytes(MIB)
    with reloading.connect(token="old") as client:
        buffer = client.upload(data)
        reloading.allow("old", may_map=False)
        wait_until(lambda: outcome(buffer.map))
        assert buffer.download() == data
        wait_until(lambda: client.usage().staging_bytes == 0)


@pytest.mark.gpumemd(arguments=["--metrics-listen=127.0.0.1:0"])
def test_metrics_count_a_rings_calls(daemon, client):
    with without_grpc(client):
        buffer = client.allocate(MIB)
        buffer.upload(bytes(MIB))
        buffer.download()
        buffer.memset(1)
        with pytest.raises(gpumemd.OutOfRangeError):
            buffer.memset(1, size=MIB + 1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{daemon._servers[-1].addresses[2]}/metrics") as reply:
        samples = reply.read().decode().splitlines()
    counts = {"Allocate": 1, "Upload": 1, "Download": 1, "Memset": 2}
    for method, count in counts.items():
        assert f'gpumemd_call_duration_seconds_count{{method="{method}"}} {count}' in samples
    assert 'gpumemd_call_errors_total{method="Memset",reason="OUT_OF_RANGE"} 1' in samples


@pytest.mark.gpumemd(arguments=["--pinned-limit=4MiB"])
@pytest.mark.parametrize("way", ["allocate", "allocate_pinned", "upload", "small upload", "batch"])
def test_a_clients_own_staging_makes_way_for_its_pinned_memory(client, way):
    data = random_bytes(16 * MIB)
    buffer = client.upload(data)
    assert client.usage().staging_bytes == 4 * MIB
    batch = Batch()
    planned = batch.allocate(4 * MIB, pinned=True)
    pinned = {
        "allocate": lambda: client.allocate(4 * MIB, pinned=True),
        "allocate_pinned": lambda: client.allocate_pinned(4 * MIB),
        "upload": lambda: client.upload(data[: 4 * MIB], pinned=True),
        "small upload": lambda: client.upload(b"x", pinned=True),
        "batch": lambda: client.run(batch)[planned],
    }[way]()
    assert pinned.pinned
    assert buffer.download() == data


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


def test_it_works_from_a_container_that_shares_only_the_sockets(daemon, client):
    container = ["unshare", "--user", "--pid", "--ipc", "--net", "--mount", "--kill-child"]
    if subprocess.run([*container, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this kernel gives no mount namespace to this user")
    source = """
        with gpumemd.connect() as client:
            buffer = client.retain(sys.argv[1])
            buffer.upload(np.full(buffer.size, 7, np.uint8))
            buffer.memset(8, size=1, wait=True)
            print(os.getpid(), os.getuid() != 0, "gpumemd-ring" in open("/proc/self/maps").read())
        """
    buffer = client.allocate(MIB)
    with Program(source, buffer.handle, address=daemon.address, launcher=container) as guest:
        assert guest.read() == "1 True True"
    assert buffer.download() == b"\x08" + b"\x07" * (MIB - 1)


def test_without_shared_memory_not_even_a_pinned_transfer_opens_one(daemon):
    with gpumemd.connect(daemon.address, shared_memory=False) as client:
        pinned, buffer = client.allocate_pinned(MIB), client.allocate(MIB)
        pinned.memset(5)  # The upload comes after this, as it is a copy in the same stream.
        buffer.upload(pinned.array[1:], offset=1)
        buffer.download(offset=0, out=pinned.array[2:4])
        assert buffer.download() == b"\0" + b"\5" * (MIB - 1)
        assert list(pinned.array[:5]) == [5, 5, 0, 5, 5]
        assert rings_in(daemon.pid) == 0
