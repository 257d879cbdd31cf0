"""Uploads and downloads, by each of their ways."""

import array
import contextlib
import ctypes
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import KIB, MIB, Relay, paused, random_bytes, wait_until

import gpumemd

GRID = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
ODD_ARRAYS = {
    "empty": np.empty((3, 0), np.float32),
    "0-d": np.array(2.5),
    "scalar": np.int16(-3),
    "size-1": np.array([[7]], np.uint8),
    "non-contiguous": GRID[:, ::2, ::-1],
    "broadcast": np.broadcast_to(GRID[0, 0], (5, 4)),
    "fortran": np.asfortranarray(GRID),
    "read-only": np.frombuffer(b"abcdefgh", np.uint16),
    "big-endian": GRID.astype(">f8"),
    "big-endian complex": np.array([1 + 2j], ">c16"),
    "bool": GRID % 2 == 0,
    "unaligned": np.frombuffer(bytes(range(17)), np.int64, offset=1),
    "large fortran big-endian": np.arange(MIB, dtype=">u4").reshape(1024, -1).T,
}


class Foreign:
    """A tensor of another library's, which speaks only an early DLPack."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


def record_calls(client, monkeypatch):
    methods, stub = [], client._lease.transport.stub

    def recording(method, *channel):
        methods.append(method)
        return stub(method, *channel)

    monkeypatch.setattr(client._lease.transport, "stub", recording)
    return methods


def test_every_size_goes_there_and_back_between_its_neighbours(any_client):
    for size in (0, 1, 128 * KIB, 128 * KIB + 1, 4 * MIB + 1, 70 * MIB + 3):
        data = random_bytes(size)
        buffer = any_client.allocate(size + 4)
        buffer.memset(0xEE)
        buffer.upload(data, offset=3)
        assert buffer.download() == b"\xee" * 3 + data + b"\xee"
        assert buffer.download(offset=3, out=bytearray(size)) == data


def test_odd_arrays_keep_their_values(any_client):
    any_client.publish("odd", ODD_ARRAYS)
    bundle = any_client.open("odd")
    any_client.unpublish("odd")
    for name, values in ODD_ARRAYS.items():
        little_endian = np.asarray(values, values.dtype.newbyteorder("<"))
        buffer = any_client.upload(values)
        assert buffer.download() == little_endian.tobytes(), name
        np.testing.assert_array_equal(buffer.download(out=np.empty_like(values)), values, name)
        np.testing.assert_array_equal(bundle[name].numpy(), little_endian, name, strict=True)


def test_bytes_like_objects_and_foreign_tensors_are_taken(client):
    assert client.upload(memoryview(b"abcdef")[::2]).download() == b"ace"
    assert client.upload(array.array("H", [1, 2])).download() == b"\x01\x00\x02\x00"
    assert client.upload(np.array([(1, 2)], "u1,>u2")).download() == b"\x01\x02\x00"
    assert client.upload(np.array([1], "M8[s]")).download() == (1).to_bytes(8, "little")
    assert client.upload(np.empty(3, [])).download() == b""
    buffer = client.upload(Foreign(GRID.T))
    assert buffer.download() == GRID.T.tobytes()
    assert (buffer.download(out=Foreign(np.zeros_like(GRID).T)).values == GRID.T).all()


def test_negative_strides_that_were_divided_as_unsigned_are_understood(client):
    class LikeCupy(Foreign):
        def __dlpack__(self, stream=None):
            capsule = super().__dlpack__()
            kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            strides = ctypes.POINTER(ctypes.c_int64).from_address(tensor + 32)  # In a DLTensor.
            strides[0] = self.values.strides[0] % 2**64 // 4
            return capsule

    assert client.upload(LikeCupy(GRID[::-1])).download() == GRID[::-1].tobytes()


def test_what_has_no_bytes_is_refused(client):
    for data in ("text", 5, [1, 2], None):
        with pytest.raises(TypeError, match="bytes-like"):
            client.upload(data)
    with pytest.raises(gpumemd.InvalidArgumentError, match="objects"):
        client.upload(np.array([object()]))


def test_out_must_be_writable_and_of_the_size_asked_for(client):
    buffer = client.allocate(8)
    with pytest.raises(gpumemd.InvalidArgumentError, match="read-only"):
        buffer.download(out=bytes(8))
    with pytest.raises(gpumemd.InvalidArgumentError, match="out has 8"):
        buffer.download(size=4, out=bytearray(8))


def test_an_upload_past_the_end_touches_nothing(any_client):
    buffer = any_client.allocate(20 * MIB)
    with pytest.raises(gpumemd.OutOfRangeError):
        buffer.upload(b"\x01" * buffer.size, offset=1)
    assert buffer.download() == bytes(buffer.size)


def test_small_transfers_take_one_call(client, monkeypatch):
    calls = record_calls(client, monkeypatch)
    buffer = client.upload(bytes(128 * KIB))
    buffer.upload(b"x")
    buffer.download()
    assert calls == ["Batch"] * 3


def test_progress_grows_to_the_total_on_the_calling_thread(any_client):
    reports = []

    def progress(done, total):
        reports.append((done, total, threading.current_thread()))

    for size in (0, 64 * MIB):
        reports.clear()
        any_client.upload(bytes(size), progress=progress)
        assert reports == sorted(reports, key=lambda report: report[0])
        assert {report[1:] for report in reports} == {(size, threading.current_thread())}
        assert [done for done, *_ in reports].count(size) == 1


def test_a_failure_in_progress_stops_the_transfer(daemon, any_client):
    buffer = any_client.upload(bytes(32 * MIB))

    def progress(done, total):
        raise ZeroDivisionError

    with paused(daemon), pytest.raises(ZeroDivisionError):
        buffer.download(progress=progress)
    assert buffer.download() == bytes(buffer.size)


def test_a_large_transfer_gives_the_daemons_error(any_client):
    view = any_client.allocate(20 * MIB).view(read_only=True)
    with pytest.raises(gpumemd.ReadOnlyError):
        view.upload(bytes(view.size))


def test_a_transfer_that_stands_still_times_out(daemon):
    with gpumemd.connect(daemon.tcp_address, timeout=1) as client:
        buffer = client.allocate(32 * MIB)
        with paused(daemon), pytest.raises(gpumemd.TimeoutError, match="stood still"):
            buffer.upload(bytes(buffer.size))


@pytest.mark.parametrize("direction", ["up", "down"])
def test_tcp_transfers_are_striped_and_survive_a_broken_connection(daemon, direction):
    data = random_bytes(32 * MIB)
    large_reads = itertools.count()
    with (
        Relay(daemon.tcp_address) as relay,
        gpumemd.connect(relay.address, connections=3) as client,
    ):
        relay.cut_once(direction, lambda part: len(part) > KIB and next(large_reads) == 10)
        assert client.upload(data).download() == data
        assert relay.cuts == 1
        assert relay.connections > 3


@pytest.mark.gpumemd(memory_limit="48MiB")
@pytest.mark.parametrize("reconnect", [False, True])
def test_an_upload_that_a_long_cut_ended_leaves_room_to_try_again(daemon, reconnect):
    data = bytes(32 * MIB)
    options = {"connections": 1, "reconnect_timeout": 0.2, "ttl": 3600}
    with (
        socket.socket() as deaf,
        Relay(daemon.tcp_address) as relay,
        gpumemd.connect(relay.address, **options) as client,
    ):
        deaf.bind(("127.0.0.1", 0))
        relay.redirect(f"127.0.0.1:{deaf.getsockname()[1]}")  # For the transfer's connection.
        with pytest.raises(gpumemd.UnreachableError):
            client.upload(data)
        relay.redirect(daemon.tcp_address)
        if reconnect:
            client.reconnect(timeout=60)
        assert client.allocate(len(data)).size == len(data)


def test_staging_is_taken_on_first_need_and_returned_when_idle(client, monkeypatch):
    buffer = client.upload(bytes(KIB))
    assert client.usage().staging_bytes == 0
    calls = record_calls(client, monkeypatch)
    buffer = client.upload(bytes(300 * MIB))
    assert "Upload" not in calls
    usage = client.usage()
    assert 0 < usage.staging_bytes <= 256 * MIB
    assert usage.used_bytes == buffer.size
    assert client.transfer_path().kind == "shared_memory"
    wait_until(lambda: client.usage().pinned_bytes == 0)
    assert buffer.download(size=MIB) == bytes(MIB)


def test_the_staging_of_an_abandoned_transfer_is_not_used_again(daemon):
    with gpumemd.connect(daemon.address, timeout=1) as client:
        first, second = client.allocate(MIB), client.allocate(MIB)
        first.upload(b"a" * MIB)
        with paused(daemon), pytest.raises(gpumemd.TimeoutError, match="stood still"):
            first.upload(b"b" * MIB)
        second.upload(b"c" * MIB)
        assert first.download() in (b"a" * MIB, b"b" * MIB)
        assert second.download() == b"c" * MIB


@pytest.mark.gpumemd(arguments=["--pinned-limit=2MiB"])
def test_staging_makes_do_with_little_pinned_memory(client):
    data = random_bytes(50 * MIB)
    assert client.upload(data).download() == data
    assert client.usage().staging_bytes == 2 * MIB


@pytest.mark.gpumemd(arguments=["--pinned-limit=2MiB"])
@pytest.mark.parametrize("obstacle", ["TCP", "shared_memory", "descriptor socket", "pinned"])
def test_grpc_stands_in_for_shared_memory(daemon, tmp_path, obstacle):
    with contextlib.ExitStack() as stack:
        address = daemon.tcp_address if obstacle == "TCP" else daemon.address
        if obstacle == "descriptor socket":
            address = stack.enter_context(Relay(daemon.tcp_address, tmp_path / "s")).address
        if obstacle == "pinned":
            other = stack.enter_context(daemon.connect())
            stack.enter_context(other.allocate(2 * MIB, pinned=True))
        client = gpumemd.connect(address, shared_memory=obstacle != "shared_memory")
        stack.enter_context(client)
        data = random_bytes(5 * MIB)
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(lambda _: client.upload(data).download() == data, range(4)))
        assert client.transfer_path().kind == "grpc"
        assert obstacle in client.transfer_path().cause


@pytest.mark.gpumemd(arguments=["--cpu-devices=2"])
@pytest.mark.parametrize("device", [None, "cpu:1"])
def test_a_transfer_follows_the_work_of_any_stream(client, device):
    earlier, buffer = client.create_stream(), client.allocate(64 * MIB)
    buffer.memset(9, stream=earlier)
    stream = client.create_stream(device=device)
    stream.wait_event(earlier.record_event())
    assert buffer.download(offset=63 * MIB, stream=stream) == b"\x09" * MIB


def test_a_pinned_buffer_is_a_zeroed_array(client):
    with client.allocate_pinned((3, 2), np.float16) as pinned:
        assert (len(pinned), pinned.size, pinned.pinned) == (3, 12, True)
        np.testing.assert_array_equal(pinned.array, np.zeros((3, 2), np.float16), strict=True)
        np.asarray(pinned)[1] = 1
        assert pinned.download() == pinned.array.tobytes()
    assert client.usage().used_bytes == 0
    with pytest.raises(gpumemd.UnknownHandleError):
        len(pinned)


def test_a_pinned_buffer_may_be_empty(client):
    empty = client.allocate_pinned(0)
    assert client.upload(empty).download(out=empty).array.shape == (0,)


def test_pinned_arrays_move_by_one_copy_without_staging(client, monkeypatch):
    data = random_bytes(20 * MIB)
    memory, buffer = client.allocate_pinned(2 * len(data)).array, client.allocate(len(data))
    memory[5 : 5 + len(data)] = np.frombuffer(data, np.uint8)
    calls = record_calls(client, monkeypatch)
    buffer.upload(memory[5 : 5 + len(data)])
    buffer.download(out=memory[len(data) :])
    assert calls == []
    assert client.usage().staging_bytes == 0
    assert memory[len(data) :].tobytes() == buffer.download() == data


def test_the_array_of_a_released_pinned_buffer_is_ordinary_memory(client):
    with client.allocate_pinned(MIB) as pinned:
        memory = pinned.array
    memory[:] = 3
    assert client.upload(memory).download() == b"\x03" * MIB


@pytest.mark.gpumemd(arguments=["--pinned-limit=2MiB"])
def test_a_refused_pinned_buffer_says_why(client, remote):
    with pytest.raises(gpumemd.OutOfMemoryError, match="pinned"):
        client.allocate_pinned(3 * MIB)
    with pytest.raises(gpumemd.NotLocalError):
        remote.allocate_pinned(1)
