"""The protocol as a client in any language sees it, on every backend."""

import contextlib
import itertools
import os
import queue
import random
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import grpc
import pytest
from programs import GIB, MIB, SANITIZED, Stub, eventually, fails, peak_memory

BYTES = {"dtype": "DTYPE_U8", "shape": [8]}


def header(handle, size, offset=0):
    return {"header": {"handle": handle, "size_bytes": size, "offset_bytes": offset}}


def publish(stub, name, handle, count=1):
    tensors = [{"name": "t", "handle": handle, "layout": BYTES}]
    return stub.Publish([{"header": {"name": name, "tensor_count": count}, "tensors": tensors}])


@contextlib.contextmanager
def open_upload(stub, handle, sequence=None):
    """An upload of 8 bytes that has delivered the first 4. Yields it, and its queue of messages."""
    messages = queue.Queue()
    messages.put(header(handle, 8) | {"data": b"half"})
    call = stub.Upload(iter(messages.get, None), sequence=sequence, future=True)
    try:
        assert eventually(lambda: stub.read(handle).startswith(b"half"))
        yield call, messages
    finally:
        messages.put(None)


def test_calls_need_a_living_lease(stub):
    handle = stub.allocate(1)
    token, stub.token = stub.token, None
    with fails("LEASE_REQUIRED", "gpumemd-lease"):
        stub.Release(handle=handle)
    stub.token = token[:-1] + ("0" if token[-1] != "0" else "1")
    with fails("LEASE_ENDED"):
        stub.Release(handle=handle)
    stub.token = token
    with fails("INVALID_ARGUMENT", "expected handle, found lease token"):
        stub.Release(handle=token)
    stub.CloseLease()
    stub.CloseLease()
    with fails("LEASE_ENDED"):
        stub.allocate(1)


def test_only_a_living_leases_handle_is_said_to_be_retainable(daemon, stub):
    other = Stub(daemon.tcp).lease()
    handle = other.allocate(1)
    with fails("OTHER_LEASE", "Retain it"):
        stub.Memset(handle=handle)
    other.CloseLease()
    with fails("OTHER_LEASE", "ended with it"):
        stub.Memset(handle=handle)


def test_upload_takes_messages_of_any_size(stub):
    data = random.randbytes(7 * MIB)
    handle = stub.allocate(len(data))
    cuts = [0, 0, 1, 70_000, 4 * MIB, len(data)]
    parts = [{"data": data[a:b]} for a, b in itertools.pairwise(cuts)]
    stub.Upload([header(handle, len(data)), *parts])
    assert stub.read(handle) == data


def test_an_upload_must_be_what_it_declared(stub):
    handle = stub.allocate(8)
    with fails("INCOMPLETE_UPLOAD", "declared 8 bytes but ended after 3"):
        stub.Upload([header(handle, 8) | {"data": b"\0\0\0"}])
    with fails("INCOMPLETE_UPLOAD", "declared 4 bytes"):
        stub.Upload([header(handle, 4) | {"data": b"12345"}])
    with fails("OUT_OF_RANGE", "exceeds the buffer's 8"):
        stub.Upload([header(handle, 2, offset=2**64 - 1) | {"data": b"12"}])
    with fails("INVALID_ARGUMENT", "header"):
        stub.Upload([{"data": b"1"}])
    with fails("INCOMPLETE_UPLOAD"):
        stub.Upload([])
    assert stub.read(handle) == bytes(8)


def test_a_manifest_cut_short_leaves_the_name_free(stub):
    handle = stub.allocate(8)
    with fails("INCOMPLETE_UPLOAD", "declared 2 tensors but has 1"):
        publish(stub, "x", handle, count=2)
    assert not stub.List().bundles
    stub.Memset(handle=handle, value=1)


def test_an_open_upload_blocks_publishing_and_nothing_else(stub):
    handle = stub.allocate(8)
    with open_upload(stub, handle) as (call, messages):
        with fails("BUSY", "open upload"):
            publish(stub, "x", handle)
        stub.Synchronize()
        messages.put({"data": b"rest"})
    call.result()
    publish(stub, "x", handle)
    assert stub.read(handle) == b"halfrest"


def test_the_end_of_a_lease_cancels_its_transfers(stub):
    with open_upload(stub, stub.allocate(8)) as (call, _):
        stub.CloseLease()
        assert call.exception(20).code() == grpc.StatusCode.CANCELLED
    assert eventually(lambda: stub.lease().used() == 0)


def test_a_repeated_call_is_replayed_and_an_abandoned_one_refused(stub):
    first = stub.Allocate(size_bytes=8, sequence=1).buffer.handle
    assert stub.Allocate(size_bytes=8, sequence=1).buffer.handle == first
    stub.Memset(handle=first, value=3, sequence=3)
    with fails("ABANDONED"):
        stub.Memset(handle=first, value=2, sequence=2)
    with fails("INVALID_ARGUMENT", "sequence"):
        stub.Memset(handle=first, sequence="4 5")
    assert (stub.used(), stub.read(first)) == (8, b"\3" * 8)


def test_an_abandoned_upload_cannot_land_after_a_later_call(stub):
    handle = stub.allocate(8)
    with open_upload(stub, handle, sequence=1) as (call, messages):
        stub.Memset(handle=handle, value=7, sequence=2)
        messages.put({"data": b"late"})
    assert call.exception(20) is not None
    assert stub.read(handle) == b"\7" * 8


def test_a_lease_lives_by_calls_or_attachment_and_ends_by_its_ttl(daemon, stub):
    other = Stub(daemon.tcp).lease(ttl_ms=600)
    other.allocate(8)
    assert not eventually(lambda: other.used() == 0, 1.2)
    attached = other.KeepLease()
    next(attached)
    assert not eventually(lambda: stub.used() == 0, 1.2)
    attached.cancel()
    assert stub.used() == 8
    assert eventually(lambda: stub.used() == 0, 2)


def test_stalled_downloads_do_not_starve_other_clients(daemon, stub):
    slow = Stub(daemon.tcp, options=[("grpc.http2.bdp_probe", 0)]).lease()
    handle = slow.allocate(32 * MIB)
    stalled = [slow.Download(handle=handle) for _ in range(70)]
    for call in stalled:
        next(call)
    data = random.randbytes(3 * MIB)
    own = stub.allocate(len(data))
    stub.Upload([header(own, len(data)) | {"data": data}])
    assert stub.read(own) == data
    slow.channel.close()


def test_a_stalled_download_does_not_hold_up_its_lease(daemon, stub):
    handle = stub.allocate(256 * MIB)
    program = f"""
import os, signal, programs
stub = programs.Stub({daemon.unix!r}, options=[("grpc.http2.lookahead_bytes", 1 << 30)])
stub.token = {stub.token!r}
next(download := stub.Download(handle={handle!r}, sequence=1))
os.kill(os.getpid(), signal.SIGSTOP)
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parent) as reader:
        try:
            os.waitpid(reader.pid, os.WUNTRACED)
            stub.Memset(handle=handle, size_bytes=1, sequence=2, future=True).result(timeout=20)
            assert daemon.stop(seconds=5) == 0
        finally:
            reader.kill()


def test_five_gib_go_there_and_back_in_bounded_memory(daemon, stub):
    if daemon.backend == "fake_cuda" or SANITIZED:
        pytest.skip("too large for a fake GPU, and sanitizers keep freed memory")
    size, block = 5 * GIB, random.randbytes(2 * MIB + 1)
    if stub.GetUsage().devices[0].limit_bytes < size:
        pytest.skip("this host has too little memory")
    handle, sent, received = stub.allocate(size), [0], 0

    def messages():
        yield header(handle, size)
        for offset in range(0, size, len(block)):
            data = (offset.to_bytes(8, "little") + block[8:])[: size - offset]
            sent[0] = zlib.crc32(data, sent[0])
            yield {"data": data}

    stub.Upload(messages())
    for message in stub.Download(handle=handle):
        received = zlib.crc32(message.data, received)
    assert received == sent[0]
    stored_on_host = size if daemon.backend == "cpu" else 0
    assert peak_memory(daemon.process.pid) - stored_on_host < 512 * MIB


def test_a_client_is_not_dropped_for_its_pings(daemon, stub):
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    eager = Stub(daemon.tcp, options=pings).lease(end_on_disconnect=True)
    eager.allocate(8)
    attached = eager.KeepLease()
    next(attached)
    assert not eventually(lambda: stub.used() == 0, 1.5)
    attached.cancel()
    assert eventually(lambda: stub.used() == 0, 2)


def test_a_ticket_is_good_once_and_its_mapping_ends_with_the_connection(daemon, stub):
    with fails("NOT_LOCAL", "local socket"):
        stub.Export(handles=[stub.allocate(0)])
    local = Stub(daemon.unix).lease()
    ticket = local.Export(handles=[local.allocate(8), local.allocate(8)]).ticket.encode()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(daemon.unix.removeprefix("unix:") + ".fd")

        def ask(request):
            connection.send(request)
            text, descriptors, _, _ = socket.recv_fds(connection, 4096, 128)
            for descriptor in descriptors:
                socket.close(descriptor)
            return text, len(descriptors)

        assert ask(b"map " + ticket) == (b"ok", 1)
        assert ask(b"map " + ticket)[0].startswith(b"error UNKNOWN_HANDLE")
        assert ask(b"hello")[0].startswith(b"error INVALID_ARGUMENT")
        unused = local.Export(handles=[mapped := local.allocate(8)], writable=True).ticket.encode()
        assert ask(b"release " + unused) == (b"ok", 0)
        local.Release(handle=mapped)
        assert stub.used() == 16
        local.CloseLease()
        assert stub.used() == 16
    assert eventually(lambda: stub.used() == 0)
