"""Calls and transfers of a local client, which take a ring in shared memory."""

import array
import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fake_gpu import HELD_VALUE
from rings import holding, outcome, overlong, rings_in, staged, without_grpc
from support import (
    KIB,
    MIB,
    Program,
    random_bytes,
    wait_until,
)

import gpumemd
from gpumemd import Batch, CopyLayout, Mode

pytestmark = pytest.mark.gpumemd(backend="cpu")

GRID = np.arange(1, 25, dtype=np.int32).reshape(2, 3, 4)


@pytest.fixture(params=["daemon", "gpu_daemon"], ids=["cpu", "fake_cuda"])
def any_daemon(request):
    return request.getfixturevalue(request.param)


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
        client._lease.flush_releases()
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
