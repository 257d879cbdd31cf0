"""The ring, with a client that does what the libraries never would."""

import contextlib
import fcntl
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from programs import MIB, Stub, eventually, fails
from raw_ring import LONGEST_BODY, SLOTS, TO_CLIENT, Kind, Ring, RingError, encode
from secured import LoggedDaemon, connect, tenant, token, write_tenants

STAGING = 2 * MIB
LARGEST = 2**64 - 1


@pytest.fixture
def local(cpu_daemon):
    stub = Stub(cpu_daemon.unix).lease(ttl_ms=600_000)
    with stub.channel:
        yield stub


@pytest.fixture
def ring(local):
    with ring_of(local) as ring:
        ring.stage(STAGING)
        yield ring


def ring_of(stub):
    return Ring(stub.address, stub.token, stub.authorization)


def refused(reason, text=""):
    return pytest.raises(RingError, match=f"^{reason} .*{text}")


def encoded(stub, method, **fields):
    return stub.request(method, **fields).SerializeToString()


def rings_in(daemon):
    return Path(f"/proc/{daemon.process.pid}/maps").read_text().count("gpumemd-ring")


def assert_no_ring_is_left(daemon, stub):
    assert eventually(lambda: rings_in(daemon) == 0)
    assert eventually(lambda: stub.GetUsage().total.pinned_bytes == 0)


def upload_half(ring, handle, **fields):
    ring.staging[:4] = b"half"
    ring.begin_transfer(Kind.UPLOAD, handle, 8, **fields)
    ring.stripe(0, 4)


def begin_long_reply(stub, ring):
    download = {"download": {"handle": stub.allocate(MIB)}}
    ring.begin_call("Batch", encoded(stub, "Batch", operations=[download]))
    assert ring.receive()[0] == Kind.PART


def test_bytes_pass_through_staging_which_ends_with_its_ring(cpu_daemon, local, ring):
    handle = local.upload(b"........")
    ring.staging[10:15] = b"lohel"
    ring.begin_transfer(Kind.UPLOAD, handle, 5, offset=1)
    ring.stripe(3, 2, 10)
    ring.stripe(0, 3, 12)
    ring.begin_transfer(Kind.DOWNLOAD, handle, 8)
    ring.stripe(0, 8, STAGING - 8)
    assert ring.staging[-8:] == local.read(handle) == b".hello.."
    for size in (2 * STAGING, 0, STAGING):
        ring.stage(size)
        assert local.GetUsage().total.staging_bytes == size
    assert ring.staging[:] == bytes(STAGING)
    ring.close()
    assert_no_ring_is_left(cpu_daemon, local)
    assert local.used() == 8


def test_a_ring_needs_a_living_lease_of_the_tokens_tenant(short_path):
    credentials = [token("a-secret"), token("reader", role="read-only")]
    tenants = [tenant("a", credentials=credentials), tenant("b", may_map=False)]
    flags = [f"--listen={short_path}/s", write_tenants(short_path / "t", *tenants)]
    with LoggedDaemon(short_path, *flags) as daemon:
        (address,) = daemon.addresses
        a, ended, b = (connect(address, bearer=f"{name}-secret").lease() for name in "aab")
        ended.CloseLease()
        for lease, bearer, reason in [
            (a.token, None, "UNAUTHENTICATED"),
            (a.token, "Bearer unknown", "UNAUTHENTICATED"),
            (a.token, "Bearer reader", "PERMISSION_DENIED"),
            (a.token, b.authorization, "LEASE_ENDED"),
            (None, a.authorization, "LEASE_REQUIRED"),
            (ended.token, a.authorization, "LEASE_ENDED"),
            (a.token[:-1] + "01"[a.token[-1] == "0"], a.authorization, "LEASE_ENDED"),
            (a.allocate(1), a.authorization, "INVALID_ARGUMENT"),
        ]:
            with refused(reason):
                Ring(address, lease, bearer)
            if lease == a.token:
                with ring_of(a) as ring:  # Each call is checked anew.
                    ring.authorization = bearer or ""
                    with refused(reason):
                        ring.call("Synchronize")
                    with refused(reason):
                        ring.stage(STAGING)
        with refused("INVALID_ARGUMENT", "ring 1"):
            Ring(address, a.token, a.authorization, request="ring 2")
        with ring_of(b) as ring, refused("PERMISSION_DENIED", "may not map"):
            ring.stage(STAGING)
        assert_no_ring_is_left(daemon, a)


def test_a_lease_has_only_so_many_rings(cpu_daemon, local):
    with contextlib.ExitStack() as stack:
        rings = [stack.enter_context(ring_of(local)) for _ in range(64)]
        with refused("LIMIT_EXCEEDED", "64"):
            ring_of(local)
        stack.enter_context(ring_of(Stub(cpu_daemon.unix).lease()))
        rings[0].close()
        assert eventually(lambda: rings_in(cpu_daemon) == 64)
        rings[0] = stack.enter_context(ring_of(local))
        assert {ring.call("Synchronize") for ring in rings} == {b""}


def test_the_size_of_shared_memory_cannot_be_changed(ring):
    for descriptor in (ring.descriptor, ring.staging_descriptor):
        for size in (0, 2 * STAGING):
            with pytest.raises(PermissionError):
                os.ftruncate(descriptor, size)
        with pytest.raises(PermissionError):
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
    assert ring.call("Synchronize") == b""


def test_a_malformed_message_ends_only_its_call(local, ring):
    handle = local.allocate(8)
    bodies = {
        Kind.CALL: encode("", "", "Synchronize", b""),
        Kind.STAGE: encode("", "", STAGING),
        Kind.UPLOAD: encode("", "", handle, 0, 8, "", ""),
        Kind.DOWNLOAD: encode("", "", handle, 0, 8, "", ""),
    }
    messages = [(Kind.STRIPE, encode(0, 8, 0)), (Kind.NEXT, b"")]
    messages += [(kind, encode("")) for kind in (0, Kind.PART, Kind.REPLY, Kind.ERROR, 255)]
    for kind, body in bodies.items():
        messages += [(kind, each) for each in (b"", body[:-1], body + b"\0", encode(LARGEST))]
        messages += [(kind, body, size) for size in (LONGEST_BODY, LONGEST_BODY + 1, 0xFFFFFF)]
    for message in messages:
        ring.post_body(*message)
        with refused("INVALID_ARGUMENT", "malformed"):
            ring.receive()
    for call, reason in [
        (("Memset", b"\xff"), "INVALID_ARGUMENT"),
        (("Synchronize", b"", "first"), "INVALID_ARGUMENT"),
        (("CloseLease",), "UNSUPPORTED"),
        ((b"\xff" * (LONGEST_BODY - 32),), "UNSUPPORTED"),
    ]:
        with refused(reason):
            ring.call(*call)
    for size in (1, STAGING + 1, 130 * MIB, LARGEST + 1 - STAGING):
        with refused("INVALID_ARGUMENT", "staging"):
            ring.stage(size)
    ring.begin_transfer(Kind.DOWNLOAD, handle, 8)  # There is no staging now.
    with refused("INVALID_ARGUMENT"):
        ring.receive()
    ring.call("Memset", encoded(local, "Memset", handle=handle, value=ord("x")))
    assert local.read(handle) == b"x" * 8


def test_a_message_out_of_turn_ends_the_call_and_is_not_served(local, ring):
    handle = local.allocate(8)
    for begin in (lambda: upload_half(ring, handle), lambda: begin_long_reply(local, ring)):
        begin()
        with refused("INVALID_ARGUMENT", "out of turn"):
            ring.call("Memset", encoded(local, "Memset", handle=handle, value=1))
    local.publish_handles("b", t=(handle, 8))
    assert local.contents("b") == {"t": b"half\0\0\0\0"}


def test_a_transfer_is_checked_as_over_grpc(cpu_daemon, local, ring):
    foreign = Stub(cpu_daemon.unix).lease().Allocate(size_bytes=8, pinned=True).buffer.handle
    handle, sealed = local.upload(b"12345678"), local.allocate(8)
    local.publish_handles("sealed", t=(sealed, 8))
    pinned = local.upload(b"abcdefgh", pinned=True)
    read_only = local.Retain(handle=pinned, read_only=True).buffer.handle
    for kind, target, size, fields, reason in [
        (Kind.UPLOAD, handle, 0, {}, "INVALID_ARGUMENT"),
        (Kind.UPLOAD, handle, 8, {"offset": 1}, "OUT_OF_RANGE"),
        (Kind.DOWNLOAD, handle, 8, {"offset": LARGEST}, "OUT_OF_RANGE"),
        (Kind.DOWNLOAD, handle, LARGEST, {"offset": 1}, "OUT_OF_RANGE"),
        (Kind.DOWNLOAD, foreign, 8, {}, "OTHER_LEASE"),
        (Kind.UPLOAD, handle, 8, {"pinned": foreign}, "OTHER_LEASE"),
        (Kind.UPLOAD, handle, 8, {"stream": handle}, "INVALID_ARGUMENT"),
        (Kind.UPLOAD, sealed, 8, {}, "READ_ONLY"),
    ]:
        ring.begin_transfer(kind, target, size, **fields)
        with refused(reason):
            ring.receive()
    for destination in (read_only, sealed):
        ring.begin_transfer(Kind.DOWNLOAD, handle, 8, pinned=destination)
        with refused("READ_ONLY"):
            ring.stripe(0, 8)
    assert [local.read(each) for each in (handle, pinned)] == [b"12345678", b"abcdefgh"]


@pytest.mark.parametrize("kind", [Kind.UPLOAD, Kind.DOWNLOAD], ids=["upload", "download"])
def test_a_stripe_out_of_range_moves_nothing(local, ring, kind):
    handle = local.upload(b"." * 24)
    for stripe, reason in [
        ((0, 0, 0), "INVALID_ARGUMENT"),
        ((0, 9, 0), "INVALID_ARGUMENT"),
        ((1, LARGEST, 1), "INVALID_ARGUMENT"),
        ((1, 8, 0), "OUT_OF_RANGE"),
        ((LARGEST, 2, 0), "OUT_OF_RANGE"),
        ((0, 8, STAGING - 7), "OUT_OF_RANGE"),
        ((0, 8, LARGEST - 3), "OUT_OF_RANGE"),
    ]:
        ring.begin_transfer(kind, handle, 8, offset=8)
        with refused(reason):
            ring.stripe(*stripe)
    assert (local.read(handle), ring.staging[:]) == (b"." * 24, bytes(STAGING))


def test_scribbling_harms_no_other_lease(cpu_daemon, local):
    bystander = Stub(cpu_daemon.unix).lease(ttl_ms=600_000)
    kept, handle = bystander.upload(b"kept" * 64), local.allocate(MIB)
    download = {"download": {"handle": handle, "size_bytes": 2 * LONGEST_BODY}}
    messages = [
        (Kind.CALL, encode("", "", "Memset", encoded(local, "Memset", handle=handle, value=1))),
        (Kind.CALL, encode("", "", "Batch", encoded(local, "Batch", operations=[download] * 9))),
        (Kind.NEXT, b""),
        (Kind.UPLOAD, encode("", "", handle, 8, 512, "", "")),
        (Kind.DOWNLOAD, encode("", "", handle, 8, 512, "", "")),
        *[(Kind.STRIPE, encode(offset, 256, 4096)) for offset in (0, 256, 0, 256)],
    ]
    chance = random.Random(1)
    for _ in range(40):
        with ring_of(local) as ring:
            ring.stage(STAGING)
            ring.memory[TO_CLIENT:] = chance.randbytes(TO_CLIENT)
            for kind, body in chance.choices(messages, k=SLOTS - 4):
                damaged = bytearray(body)
                if body and chance.random() < 0.3:
                    damaged[chance.randrange(len(body))] = chance.randrange(256)
                ring.post_body(kind, damaged)
            # The first ends whatever call is open, and the answer to the second shows the end.
            ring.post(0)
            ring.begin_call("TheEnd")
            assert eventually(lambda: ring.memory.find(b"TheEnd", TO_CLIENT) >= 0)
            for kind, body in chance.choices(messages, k=SLOTS):
                ring.post_body(kind, body)
                at = chance.randrange(len(ring.memory) - 4096)
                ring.memory[at : at + 4096] = chance.randbytes(4096)
            ring.memory[:] = chance.randbytes(len(ring.memory))
    assert bystander.read(kept) == b"kept" * 64
    assert_no_ring_is_left(cpu_daemon, local)
    local.CloseLease()
    assert eventually(lambda: bystander.used() == 256)


@pytest.mark.parametrize("end", ["kill", "close the lease", "later call"])
def test_a_stalled_upload_holds_up_only_a_publish_until_it_has_gone(cpu_daemon, local, end):
    source = """if True:
        import sys
        from raw_ring import Kind, Ring
        ring = Ring(*sys.argv[1:3])
        ring.stage(2 << 20)
        ring.staging[:4] = b"half"
        ring.begin_transfer(Kind.UPLOAD, sys.argv[3], 8, sequence="1")
        ring.stripe(0, 4)
        print("stalled", flush=True)
        sys.stdin.read()
    """
    writer, handle = Stub(cpu_daemon.unix).lease(ttl_ms=600_000), local.upload(b"old?old?")
    theirs = writer.Retain(handle=handle).buffer.handle
    command = [sys.executable, "-c", source, writer.address, writer.token, theirs]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parent, **pipes) as stalled:
        assert stalled.stdout.readline() == b"stalled\n"
        with fails("BUSY"):
            local.publish_handles("b", t=(handle, 8))
        with ring_of(local) as ring:
            ring.stage(STAGING)
            ring.begin_transfer(Kind.DOWNLOAD, handle, 8)
            ring.stripe(0, 8)
            assert ring.staging[:8] == b"halfold?"
        {
            "kill": stalled.kill,
            "close the lease": writer.CloseLease,
            "later call": lambda: writer.Synchronize(sequence=2),
        }[end]()
        assert_no_ring_is_left(cpu_daemon, local)
        local.publish_handles("b", t=(handle, 8))
    assert local.contents("b") == {"t": b"halfold?"}


def test_a_stalled_transfer_does_not_keep_its_lease_alive(cpu_daemon, local):
    silent = Stub(cpu_daemon.unix).lease(ttl_ms=1000)
    with ring_of(silent) as ring:
        ring.stage(STAGING)
        upload_half(ring, silent.allocate(8))
        with refused("LEASE_ENDED"):
            ring.receive()
        assert ring.was_closed()
        assert eventually(lambda: local.GetUsage().total.reserved_bytes == 0)


def test_an_idle_ring_does_not_keep_an_ended_leases_memory(cpu_daemon, local, ring):
    local.allocate(8)
    local.CloseLease()
    observer = Stub(cpu_daemon.unix)
    assert eventually(lambda: observer.used() == 0)
    with refused("LEASE_ENDED"):
        ring.call("Synchronize")
    ring.close()
    assert_no_ring_is_left(cpu_daemon, observer)


def test_stalled_rings_do_not_delay_shutdown(short_path):
    with (
        LoggedDaemon(short_path, f"--listen={short_path}/s") as daemon,
        contextlib.ExitStack() as stack,
    ):
        stub = connect(*daemon.addresses).lease(ttl_ms=600_000)
        rings = _, uploading, reading = [stack.enter_context(ring_of(stub)) for _ in range(3)]
        uploading.stage(STAGING)
        upload_half(uploading, stub.allocate(8))
        begin_long_reply(stub, reading)
        assert daemon.stop() == 0
        assert "too long" not in daemon.log
        assert all(ring.was_closed() for ring in rings)
