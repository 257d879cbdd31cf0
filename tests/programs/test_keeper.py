"""Bundles outlive the daemon, and the keeper outlives its absence."""

import contextlib
import itertools
import json
import os
import socket
import stat
import subprocess
import threading
from hashlib import sha256

import grpc
import numpy as np
import pytest
from keeper_host import AWAY, listing, make_host, memory, protected
from programs import MIB, Stub, eventually, fails, lock_byte, packet_socket, run


@pytest.fixture(params=["cpu", "fake_cuda", "gpu"])
def any_host(request, short_path):
    yield from make_host(short_path, request.param)


@pytest.fixture
def host(short_path):
    yield from make_host(short_path, "cpu")


def test_a_new_daemon_adopts_everything(any_host):
    stub = any_host.start()
    np.save(any_host.directory / "a.npy", np.arange(1_000_000, dtype=np.int32))
    list(stub.Load(name="loaded", path="a.npy", metadata={"from": "a file"}))
    stub.publish("small", a=b"first", b=b"second", none=b"")
    stub.publish("moved", os.urandom(3 * MIB))
    stub.Move(name="moved", device="cpu:1")
    stub.publish_handles("pinned", t=(stub.upload(b"pinned", pinned=True), 6))
    shared = stub.upload(b"one storage")
    stub.publish_handles("whole", t=(shared, 11))
    stub.publish_handles("part", t=(stub.Retain(handle=shared, offset_bytes=4).buffer.handle, 7))
    stub.publish_handles("nothing")
    stub.publish("removed", b"gone")
    assert stub.Unpublish(name="removed").keeper_updated
    unnamed = stub.allocate(1)
    stub.CloseLease()
    stub.lease()

    def everything(stub):
        bundles = listing(stub)
        return bundles, {name: stub.contents(name) for name in bundles}, memory(stub)

    assert eventually(lambda: stub.GetUsage().total.reserved_bytes == 12 * MIB)
    before = everything(stub)
    assert all(bundle.kept for bundle in before[0].values())
    for _ in range(2):
        stub = any_host.start()
        assert everything(stub) == before

    with fails("OTHER_DAEMON", "restarted"):
        stub.Retain(handle=unnamed)
    [opened] = stub.Open(name="loaded")
    assert dict(opened.metadata) == {"from": "a file"}
    with fails("READ_ONLY"):
        stub.Memset(handle=opened.buffers[0].handle)
    with stub.mapping(opened.buffers[0].handle) as descriptors:
        assert len(descriptors) == 1
    assert list(stub.Load(name="loaded", path="a.npy", metadata={"from": "a file"}))[-1].reused
    assert not stub.Move(name="moved").bundle.moved
    assert stub.publish("small", b"again").version > max(b.version for b in before[0].values())


def test_removed_bundles_leave_nothing_behind(any_host):
    stub = any_host.start()
    descriptors = any_host.kept_descriptors()
    stub.publish_handles(
        "many", **{f"t{i}": (stub.upload(b"!", dedicated=True), 1) for i in range(130)}
    )
    stub = any_host.start()
    assert len(stub.contents("many")) == 130
    stub.Unpublish(name="many")
    assert any_host.kept_descriptors() == descriptors
    assert eventually(lambda: stub.GetUsage().total.ByteSize() == 0)
    assert not listing(any_host.start())


def test_a_daemon_that_stops_never_unpublishes(host):
    host.start().publish("x", b"still here")
    assert host.daemon.stop() == 0
    assert host.start().contents("x") == {"t": b"still here"}


def test_a_kill_at_any_instant_leaves_the_old_version_or_the_new(host):
    def contents(parity):
        return {f"t{i}": bytes([parity, i]) for i in range(3)}

    def publish_without_pause(stub, started):
        """Each version has an empty tensor that is named by its number."""
        empty = (stub.allocate(0), 0)
        tensors = [
            {key: (stub.upload(data, dedicated=True), 2) for key, data in contents(parity).items()}
            for parity in (0, 1)
        ]
        with contextlib.suppress(grpc.RpcError):
            for number in itertools.count(acknowledged[-1] + 1):
                if stub.publish_handles("x", **tensors[number % 2], **{str(number): empty}).kept:
                    acknowledged.append(number)
                started.set()

    stub, acknowledged = host.start(), [0]
    descriptors = host.kept_descriptors()
    for delay in range(30):
        started = threading.Event()
        publisher = threading.Thread(target=publish_without_pause, args=[stub, started])
        publisher.start()
        assert started.wait(60)
        publisher.join(delay / 10_000)
        host.daemon.kill()
        publisher.join()
        stub = host.start()
        whole = [contents(n % 2) | {str(n): b""} for n in (acknowledged[-1], acknowledged[-1] + 1)]
        assert stub.contents("x") in whole
        assert host.kept_descriptors() == descriptors + 4  # The record and three blocks.


def test_a_restarted_keeper_is_refilled(host):
    stub = host.start()
    stub.publish("before", b"1")
    stub.publish("removed", b"2")
    host.keeper.kill()
    assert eventually(lambda: stub.GetUsage().keeper == AWAY)
    assert not stub.publish("meanwhile", b"3").kept
    assert not stub.Unpublish(name="removed").keeper_updated
    assert stub.GetUsage().unkept_bundles == 2
    assert not listing(stub)["before"].kept
    host.start_keeper()
    assert eventually(lambda: protected(stub))
    assert set(listing(host.start())) == {"before", "meanwhile"}


def test_a_paused_keeper_is_brought_up_to_date(host):
    stub = host.start()
    stub.publish("changed", b"old")
    stub.publish("removed", b"2")
    with host.keeper.paused():
        assert not stub.publish("changed", b"new").kept
        assert not stub.publish("changed", b"newer").kept
        assert not stub.Unpublish(name="removed").keeper_updated
        assert eventually(lambda: stub.GetUsage().keeper == AWAY)
    assert eventually(lambda: protected(stub))
    stub = host.start()
    assert {name: stub.contents(name) for name in listing(stub)} == {"changed": {"t": b"newer"}}


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_changes_that_a_paused_keeper_has_not_confirmed_outlive_the_daemon(host, end):
    stub = host.start()
    stub.publish("changed", b"old")
    stub.publish("removed", b"2")
    with host.keeper.paused():
        stub.publish("changed", b"new")
        current = stub.publish("changed", b"newer")
        assert not current.kept
        assert not stub.Unpublish(name="removed").keeper_updated
        getattr(host.daemon, end)()
    stub = host.start()
    assert {name: b.version for name, b in listing(stub).items()} == {"changed": current.version}
    assert stub.contents("changed") == {"t": b"newer"}


def test_a_stop_gives_a_keeper_that_has_just_come_what_it_lacks(host):
    stub = host.start()
    host.keeper.kill()
    assert not stub.publish("x", b"acknowledged").kept
    with host.daemon.paused():
        host.start_keeper()
        host.daemon.process.terminate()
    assert host.daemon.process.wait(60) == 0
    assert host.start().contents("x") == {"t": b"acknowledged"}


def test_a_keeper_that_comes_late_is_adopted_from(host):
    stub = host.start()
    stub.publish("kept", b"1")
    stub.publish("both", b"old")
    hidden = host.path.rename(host.directory / "hidden")
    stub = host.start()
    assert (stub.GetUsage().keeper, listing(stub)) == (AWAY, {})
    stub.publish("both", b"new")
    hidden.rename(host.path)
    assert eventually(lambda: protected(stub))
    stub = host.start()
    assert [stub.contents(name)["t"] for name in ("kept", "both")] == [b"1", b"new"]


def test_a_bundle_of_a_missing_device_stays_in_the_keeper(host):
    stub = host.start()
    stub.publish_handles("far", t=(stub.upload(b"far", device="cpu:1"), 3))
    stub = host.start("--cpu-devices=1")
    [stranded] = stub.GetUsage().stranded_bundles
    assert (stranded.name, listing(stub), stub.used()) == ("far", {}, 0)
    assert "no device" in stranded.cause
    assert host.start().contents("far") == {"t": b"far"}

    stub = host.start("--cpu-devices=1")
    assert stub.Unpublish(name="far").keeper_updated
    assert not stub.GetUsage().stranded_bundles
    assert not listing(host.start())


def test_a_bundle_that_does_not_fit_strands_no_other(host):
    stub = host.start()
    stub.publish("a", **{f"t{i}": bytes(2 * MIB) for i in range(3)})
    stub.publish("b", b"fits")
    stub = host.start("--memory-limit=4MiB")
    assert [bundle.name for bundle in stub.GetUsage().stranded_bundles] == ["a"]
    assert stub.contents("b") == {"t": b"fits"}


def test_gpus_are_matched_by_uuid(short_path):
    for host in make_host(short_path, "fake_cuda"):
        stub = host.start()
        stub.publish_handles("x", t=(stub.upload(b"bytes", device="cuda:2"), 5))
        uuid = stub.ListDevices().devices[2].uuid
        assert uuid in host.start("--devices=0,1").GetUsage().stranded_bundles[0].cause
        stub = host.start(f"--devices={uuid},0")
        assert list(listing(stub)["x"].resident_bytes) == ["cuda:2"]
        assert stub.contents("x") == {"t": b"bytes"}


def test_a_full_keeper_refuses_and_the_old_version_stays(host):
    host.keeper.kill()
    host.start_keeper(wrapper=["prlimit", "--nofile=32"])
    stub = host.start()
    stub.publish("x", b"old")
    tensors = {f"t{i}": (stub.allocate(2 * MIB), 1) for i in range(32)}
    with fails("LIMIT_EXCEEDED", "ulimit -n"):
        stub.publish_handles("x", **tensors)
    with host.keeper.paused():
        assert not stub.publish("y", b"").kept
        with fails("LIMIT_EXCEEDED", "ulimit -n"):
            stub.publish_handles("x", **tensors)
    stub.Memset(handle=tensors["t0"][0])  # Unsealed again.
    assert eventually(lambda: protected(stub))
    assert host.start().contents("x") == {"t": b"old"}


def test_the_advertised_number_of_bundles_fits_the_keeper_and_each_can_be_replaced(host):
    host.keeper.kill()
    host.start_keeper(wrapper=["prlimit", "--nofile=64"])
    stub = host.start()
    names = [f"name{n}" for n in range(stub.GetInfo().limits.bundles)]
    assert 10 < len(names) < 32
    for data in (b"first", b"second"):
        assert all(stub.publish(name, data).kept for name in names)
    with fails("LIMIT_EXCEEDED", "ulimit -n"):
        stub.publish("one more", b"!")
    stub = host.start()
    assert all(stub.contents(name) == {"t": b"second"} for name in names)


def test_a_tenant_that_fills_the_keeper_leaves_room_for_others_and_for_mappings(host):
    host.keeper.kill()
    host.start_keeper(wrapper=["prlimit", "--nofile=128"])
    entries = [
        {"name": name, "credentials": [{"token_sha256": sha256(name.encode()).hexdigest()}]}
        for name in ("greedy", "other")
    ]
    (file := host.directory / "tenants.json").write_text(json.dumps({"tenants": entries}))

    def start():
        return host.start("--cpu-devices=2", f"--tenants={file}", bearer="greedy")

    stub = start()
    tensors = {f"t{i}": (stub.allocate(2 * MIB), 1) for i in range(4)}

    def fill():
        for n in range(128):
            stub.publish_handles(f"name{n}", **tensors)

    with fails("LIMIT_EXCEEDED", "ulimit -n"):
        fill()
    assert Stub(stub.address, bearer="other").lease().publish("x", b"!").kept
    exported = stub.Export(handles=[tensors["t0"][0]])
    with stub.descriptor_socket() as ask:
        assert ask(f"locks {exported.ticket}") == "ok"
        lock_byte(ask.descriptors[0], exported.lock_offset)
        assert ask(f"map {exported.ticket}") == "ok"
        assert [lease.ended for lease in start().ListLeases().leases] == [True, False]


def test_what_a_keeper_refused_in_a_refill_is_offered_again(host):
    stub = host.start()
    for name in "ab":
        stub.publish_handles(name, **{f"t{i}": (stub.allocate(2 * MIB), 1) for i in range(8)})
    host.keeper.kill()
    host.start_keeper(wrapper=["prlimit", "--nofile=40"])
    assert eventually(lambda: [bundle.kept for bundle in stub.List().bundles] == [True, False])
    stub.Unpublish(name="a")
    assert eventually(lambda: protected(stub))
    assert list(listing(host.start())) == ["b"]


def test_a_move_that_waits_for_the_keeper_holds_up_no_mapping(host):
    stub = host.start()
    stub.publish("x", b"moving")
    other = Stub(stub.address).lease()
    handle = other.allocate(1)
    with host.keeper.paused():
        move = stub.Move(name="x", device="cpu:1", future=True)
        assert eventually(lambda: memory(other)[1].reserved_bytes > 0)
        for _ in range(20):
            other.Export(handles=[handle])
        assert not move.done()
    assert move.result().bundle.moved


def test_calls_without_a_lease_are_limited_too(host):
    stub = host.start("--limit=calls_in_flight=1")
    for name in "ab":
        stub.publish_handles(name)
    leaseless = Stub(stub.address)
    with host.keeper.paused():  # Holds up whichever removal is admitted.
        calls = [leaseless.Unpublish(name=name, future=True) for name in "ab"]
        assert eventually(lambda: any(call.done() for call in calls))
    [refused] = [call for call in calls if call.exception()]
    with fails("LIMIT_EXCEEDED", "calls without a lease"):
        refused.result()
    assert len(leaseless.List().bundles) == 1


def test_one_daemon_attaches_at_a_time(host):
    stub = host.start()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
        silent.connect(str(host.path))
        second = run("gpumemd", host.flag, "--listen=127.0.0.1:0", f"--keeper={host.path}")
    assert (second.returncode, second.stdout) == (1, b"")
    assert b"another daemon is attached" in second.stderr
    assert stub.publish("x", b"").kept
    second = run("gpumemd-keeper", "--listen", host.path)
    assert (second.returncode, b"another gpumemd-keeper" in second.stderr) == (1, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_the_keeper_serves_its_own_user_alone(host):
    assert stat.S_IMODE(host.path.stat().st_mode) == 0o600
    host.directory.chmod(0o755)
    host.path.chmod(0o666)
    os.seteuid(65534)
    try:
        with packet_socket(host.path) as ask:
            assert ask("hello 1").startswith("error PERMISSION_DENIED")
    finally:
        os.seteuid(0)


def test_the_keeper_links_no_cuda_and_no_grpc(host):
    program = f"/proc/{host.keeper.process.pid}/exe"
    libraries = subprocess.check_output(["ldd", os.path.realpath(program)], text=True)
    assert "libc.so" in libraries
    assert not [word for word in ("cuda", "grpc", "protobuf") if word in libraries]
