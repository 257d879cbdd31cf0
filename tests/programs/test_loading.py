"""Load, Claim, WaitForVersion and Move in the raw protocol. test_formats.py has the formats."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import BIN, MIB, Daemon, Stub, backend_options, eventually, fails, lasting
from safetensors.numpy import save_file


def write(path, size=5 * MIB, seed=0):
    random = np.random.default_rng(seed)
    tensors = {
        "big": random.integers(0, 256, size, np.uint8),
        "odd": random.random((3, 7), np.float32),
        "empty": np.zeros((0, 4), np.int16),
    }
    save_file(tensors, path, {"seed": str(seed)})
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def load(stub, name="model", path="m.safetensors", **fields):
    return list(stub.Load(name=name, path=path, **fields))[-1]


@pytest.fixture
def model(daemon):
    return daemon.models / "m.safetensors"


@pytest.fixture
def other(daemon):
    other = Stub(daemon.tcp).lease(label="other")
    with other.channel:
        yield other


def test_a_load_is_packed_and_reports_its_progress(stub, model):
    expected = write(model)
    messages = list(stub.Load(name="model", path=str(model), metadata={"mine": "yes"}))
    done = [message.done_bytes for message in messages]
    assert done == sorted(done)
    assert [message.HasField("bundle") for message in messages[-2:]] == [False, True]
    assert 5 * MIB < done[-1] == messages[-1].total_bytes == stub.used() < 5 * MIB + 1024
    assert messages[-1].bundle.source_path == str(model)

    [opened] = stub.Open(name="model")
    assert dict(opened.metadata) == {"seed": "0", "mine": "yes"}
    assert [buffer.read_only for buffer in opened.buffers] == [True]
    assert all(tensor.layout.offset_bytes % 256 == 0 for tensor in opened.tensors)
    assert stub.contents("model") == expected


def test_simultaneous_loads_make_one_version(daemon, stub, model):
    write(model, 64 * MIB)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: load(Stub(daemon.tcp).lease()), range(6)))
    assert len({result.bundle.version for result in results}) == 1
    assert sorted(result.reused for result in results) == [False] + [True] * 5
    assert stub.used() == results[0].total_bytes


def test_changed_files_are_never_served_as_they_were(stub, model):
    write(model)
    first = load(stub).bundle.version
    times = model.stat()
    changed = write(model.with_name("new"), seed=1)
    with model.open("r+b") as file:  # The same inode, size and modification time.
        file.write(model.with_name("new").read_bytes())
    os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load(stub).bundle.version > first
    assert stub.contents("model") == changed


def test_a_write_through_a_mapping_is_noticed_though_it_changes_no_time(daemon, stub):
    array = np.lib.format.open_memmap(daemon.models / "a.npy", "w+", np.uint8, (MIB,))
    for value in (1, 2):
        array[:] = value
        assert not load(stub, path="a.npy").reused
        assert stub.contents("model") == {"data": bytes([value]) * MIB}
    assert load(stub, path="a.npy").reused


def test_only_an_equal_request_reuses_a_load(stub, model):
    write(model)
    version = load(stub).bundle.version
    assert load(stub, expected_version=version).reused
    with fails("VERSION_MISMATCH"):
        load(stub, expected_version=0)
    assert not load(stub, force=True).reused
    assert not load(stub, metadata={"a": "b"}).reused
    assert not load(stub, metadata={"a": "b"}, device="cpu:1").reused


def test_a_failed_load_leaves_the_name_and_memory_as_they_were(stub, model, short_path):
    expected = write(model)
    load(stub)
    used = stub.used()
    shutil.copy(model, short_path / "outside.safetensors")
    model.with_name("link.safetensors").symlink_to(short_path / "outside.safetensors")
    os.truncate(model, MIB)
    for path, reason in [
        ("m.safetensors", "BAD_FILE"),
        ("absent.safetensors", "UNKNOWN_FILE"),
        ("link.safetensors", "PERMISSION_DENIED"),
        ("../outside.safetensors", "PERMISSION_DENIED"),
    ]:
        with fails(reason):
            load(stub, path=path)
    assert stub.used() == used
    assert stub.contents("model") == expected


def sparse_array(path, size):
    np.lib.format.open_memmap(path, "w+", np.uint8, (size,))


@pytest.mark.parametrize("sequence", [None, 1])
def test_a_cancelled_load_returns_its_memory(daemon, stub, sequence):
    sparse_array(daemon.models / "large.npy", 1024 * MIB)
    call = stub.Load(name="model", path="large.npy", sequence=sequence)
    while next(call).total_bytes == 0:
        pass
    with daemon.paused():
        call.cancel()
    assert eventually(lambda: stub.GetUsage().total.reserved_bytes == 0 or stub.List().bundles)
    if daemon.backend != "gpu":  # There the load may be quicker than the cancellation.
        assert not stub.List().bundles


def test_a_file_cut_during_a_load_is_named(cpu_daemon):
    stub = Stub(cpu_daemon.tcp).lease()
    sparse_array(cpu_daemon.models / "large.npy", 1024 * MIB)
    call = stub.Load(name="model", path="large.npy")
    while next(call).total_bytes == 0:
        pass
    os.truncate(cpu_daemon.models / "large.npy", MIB)
    with fails("BAD_FILE", "large.npy"):
        list(call)
    assert stub.used() == 0


@pytest.mark.parametrize("backend", ["cpu", "fake_cuda", "gpu"])
def test_a_load_whose_disk_hangs_holds_up_neither_its_lease_nor_its_name(short_path, backend):
    expected = write(short_path / "m.safetensors")
    flag, environment = backend_options(backend)
    environment["LD_PRELOAD"] = str(BIN.parent / "libstuck_disk.so")
    environment["ASAN_OPTIONS"] = "verify_asan_link_order=0"
    environment["STUCK_WHILE"] = str(hanging := short_path / "hanging")
    hanging.touch()
    flags = [flag, "--listen=127.0.0.1:0", f"--model-root={short_path}"]
    with Daemon(*flags, env=environment) as daemon:
        stub = Stub(daemon.addresses[0], timeout=30).lease()
        call = stub.Load(name="model", path="m.safetensors", sequence=1)
        while next(call).total_bytes == 0:
            pass
        assert next(call).done_bytes == 0
        stub.Allocate(sequence=2)  # Abandons the load.
        assert stub.publish("model", b"other").kept
        hanging.unlink()
        load(stub)
        assert stub.contents("model") == expected
        assert daemon.stop() == 0


def test_one_worker_builds_while_the_others_wait(stub, other):
    claim = stub.Claim(name="x").claim
    assert claim
    assert other.Claim(name="x", wait_ms=30).WhichOneof("outcome") is None
    waiting = other.Claim(name="x", wait_ms=60_000, future=True)
    version = stub.publish("x", b"built").version
    assert waiting.result().bundle.version == version

    # The claim ended with the publishing, and dropping it late takes nobody else's turn.
    stub.Unpublish(name="x")
    assert other.Claim(name="x").claim
    stub.DropClaim(claim=claim)
    assert not stub.Claim(name="x").claim


def test_the_turn_passes_on_when_its_holder_goes(stub, other):
    stub.Claim(name="x")
    waiting = other.Claim(name="x", wait_ms=60_000, future=True)
    stub.CloseLease()
    claim = waiting.result().claim
    waiting = stub.lease().Claim(name="x", wait_ms=60_000, future=True)
    with fails("OTHER_LEASE"):
        stub.DropClaim(claim=claim)
    other.DropClaim(claim=claim)
    assert waiting.result().claim


def test_a_client_can_wait_for_the_next_version(stub, other):
    assert not other.WaitForVersion(name="x").HasField("bundle")
    first = stub.publish("x", b"one").version
    assert other.WaitForVersion(name="x").bundle.version == first
    waiting = other.WaitForVersion(name="x", after_version=first, wait_ms=60_000, future=True)
    stub.Unpublish(name="x")
    second = stub.publish("x", b"two").version
    assert waiting.result().bundle.version == second > first


def test_holders_are_those_with_a_handle_or_a_mapping(daemon, stub, other):
    stub.publish("x", b"12345678")
    stub.publish("y", b"other")
    other.allocate(100)
    assert [bundle.holder_count for bundle in stub.List().bundles] == [0, 0]
    [opened] = other.Open(name="x")
    [holder] = stub.DescribeBundle(name="x").holders
    assert (holder.label, holder.handles, list(holder.held_bytes.values())) == ("other", 1, [8])

    worker = Stub(daemon.unix).lease(label="worker")
    with worker.mapping(worker.Retain(handle=opened.buffers[0].handle).buffer.handle):
        worker.CloseLease()
        assert [bundle.holder_count for bundle in stub.List().bundles] == [2, 0]
        holder = stub.DescribeBundle(name="x").holders[1]
        assert (holder.ended, holder.peer, list(holder.mapped_bytes.values())) == (
            True,
            "unix",
            [8],
        )
        assert stub.ListLeases().leases[-1].label == "worker"
    assert eventually(lambda: len(stub.ListLeases().leases) == 2)


def reserved(stub):
    devices = stub.GetUsage().devices
    return {d.device for d in devices if d.memory.reserved_bytes + d.cached_bytes}


def test_a_move_frees_the_device_under_open_handles(stub, other, model):
    expected = write(model, 70 * MIB)
    loaded = load(stub).bundle
    [home] = loaded.resident_bytes
    handle = next(other.Open(name="model")).buffers[0].handle
    image = other.read(handle)

    moved = stub.Move(name="model", device="cpu:1").bundle
    assert (moved.version, moved.moved) == (loaded.version, True)
    assert reserved(stub) == set(moved.resident_bytes) == {"cpu:1"}
    assert other.Describe(handle=handle).buffer.device == "cpu:1"
    assert other.read(handle) == image
    with fails("READ_ONLY"):
        other.Memset(handle=handle)

    assert lasting(stub.Move(name="model").bundle) == lasting(loaded)
    assert reserved(stub) == {home}
    assert stub.contents("model") == expected


def test_a_move_keeps_each_tensors_place_in_its_block(daemon):
    stub = Stub(daemon.unix).lease()
    stub.upload(b"\xff" * 1000)  # A neighbour, which stays behind.
    parts = {"b": b"second", "a": b"first", "none": b""}
    stub.publish("x", **dict(reversed(parts.items())))

    def places():
        [opened] = stub.Open(name="x")
        exported = stub.Export(handles=[tensor.handle for tensor in opened.tensors])
        with stub.descriptor_socket() as ask:
            assert ask(f"release {exported.ticket}") == "ok"
        return [block.size_bytes for block in exported.blocks], list(exported.ranges)

    before = places()
    for device in ["cpu:1", ""]:
        stub.Move(name="x", device=device)
        assert places() == before
        assert stub.contents("x") == parts


def test_a_move_is_refused_while_it_would_free_nothing(daemon, stub):
    stub.publish("x", b"12345678")
    worker = Stub(daemon.unix).lease(label="worker")
    handle = next(worker.Open(name="x")).buffers[0].handle
    with worker.mapping(handle), fails("BUSY", '"worker"'):
        stub.Move(name="x", device="cpu:1")
    worker.publish_handles("alias", t=(handle, 8))
    with fails("BUSY", '"alias"'):
        stub.Move(name="x", device="cpu:1")
    stub.Unpublish(name="alias")
    with fails("VERSION_MISMATCH"):
        stub.Move(name="x", device="cpu:1", expected_version=1)
    assert stub.Move(name="x", device="cpu:1").bundle.moved
