"""Copying a bundle from another daemon."""

import os
import re

import grpc
import numpy as np
import pytest
from control import Control
from peer_hosts import IMPATIENT, finish, make_network, on_every_backend
from programs import MIB, credential, eventually, fails
from secured import Identity, write_tenants
from tiered_host import DEVICE, DISK, HOST, publish, read, save, weights

import gpumemd

OTHER = weights(2, MIB // 4)


@pytest.fixture
def network(request, short_path):
    yield from make_network(request, short_path)


def snapshot(stub, name="m"):
    """All that a client can learn of a bundle's content, with numbers in place of handles."""
    messages = list(stub.Open(name=name))
    buffers = [buffer for message in messages for buffer in message.buffers]
    numbers = {buffer.handle: str(number) for number, buffer in enumerate(buffers)}
    entries = [entry for message in messages for entry in (*message.tensors, *message.files)]
    for entry in entries:
        entry.handle = numbers[entry.handle]
    contents = [(buffer.device, hash(stub.read(buffer.handle))) for buffer in buffers]
    for buffer in buffers:
        stub.Release(handle=buffer.handle)
    return dict(messages[0].metadata), entries, contents


def publish_views(stub, name, data, *, metadata=None, files=(), **layouts):
    handle = stub.upload(data)
    header = {"name": name, "tensor_count": len(layouts), "file_count": len(files)}
    request = {
        "header": header | {"metadata": metadata},
        "tensors": [{"name": k, "handle": handle, "layout": v} for k, v in layouts.items()],
        "files": [{"path": path, "handle": handle, "size_bytes": 10} for path in files],
    }
    stub.Publish([request])
    stub.Release(handle=handle)


def publish_medley(stub):
    """Many small buffers, an empty one, strided views of a large one, two devices and a file."""
    small = {f"small.{i}": stub.upload(os.urandom(1 + 37 * i)) for i in range(60)}
    large, config = stub.upload(weights(2, MIB + 2)), stub.upload(b"..{}", device="cpu:0")
    views = [
        *((name, small[name], "U8", [1 + 37 * i], [], 0) for i, name in enumerate(small)),
        ("empty", stub.allocate(0), "F32", [0, 3], [], 0),
        ("transposed", large, "BF16", [256, 1024], [1, 256], 256),
        ("reversed", large, "BF16", [100], [-3], MIB),
        ("scalar", large, "F64", [], [], 8),
        ("elsewhere", stub.upload(os.urandom(3 * MIB), device="cpu:1"), "F16", [MIB], [], 0),
    ]
    tensors = [
        {
            "name": name,
            "handle": handle,
            "layout": {"dtype": f"DTYPE_{t}", "shape": shape, "strides": by, "offset_bytes": at},
        }
        for name, handle, t, shape, by, at in views
    ]
    header = {"name": "m", "tensor_count": len(tensors), "file_count": 1, "metadata": {"a": "ü"}}
    files = [{"path": "sub/config.json", "handle": config, "offset_bytes": 2, "size_bytes": 2}]
    stub.Publish([{"header": header, "tensors": tensors, "files": files}])
    stub.CloseLease()
    stub.lease()


@on_every_backend
def test_a_copy_comes_packed_from_any_tier_and_wakes_nothing(network):
    origin, proxy, receiver = network.pair(state=True)
    digests = set()
    for tier in [DEVICE, DISK] if network.backend == "cpu" else [DEVICE, HOST, DISK]:
        origin.restart().publish(network.model)  # So that it remembers no digest.
        if tier != DEVICE:
            origin.stub.Demote(name="m", to_disk=tier == DISK)
        wire, received = proxy.sent, receiver.transferred("from_peer")
        copied = receiver.load(proxy.url)
        assert (copied.reused, copied.bundle.source_path) == (False, proxy.url)
        assert receiver.has(network.model)
        payload = receiver.transferred("from_peer") - received
        assert 0.6 * network.size < payload <= proxy.sent - wire <= 0.75 * network.size
        assert eventually(lambda payload=payload: origin.transferred("to_peer") == payload)
        digests |= {origin.digest(), receiver.digest()}
        assert (origin.info().tier, origin.info().wakes) == (tier, 0)
        assert receiver.empties()
    assert len(digests) == 1
    assert origin.empties()


@on_every_backend
def test_a_copy_has_the_files_metadata_devices_and_layout(network):
    flag = "--cpu-devices=2"
    origin, proxy, receiver = network.pair(flag, origin_flags=[flag], state=True)
    publish_medley(origin.stub)
    expected, digest = snapshot(origin.stub), origin.digest()
    for _ in "resident", "on disk":
        receiver.load(proxy.url)
        assert (snapshot(receiver.stub), receiver.digest()) == (expected, digest)
        assert eventually(lambda: receiver.info().durable)
        assert (receiver.restart().digest(), snapshot(receiver.stub)) == (digest, expected)
        assert receiver.empties()
        origin.stub.Demote(name="m", to_disk=True)
        origin.restart()


@pytest.mark.parametrize("network", ["fake_cuda", "gpu"], indirect=True)
def test_a_copy_goes_from_a_gpu_to_a_host_without_one_and_back(network):
    first, second = network.node(), network.node()
    data = os.urandom(4 * MIB) + weights(1, MIB + 6)
    first.start(second.root).publish(data)
    second.start(first.root, backend="cpu").load(first.url)
    assert list(first.load(second.url, "back").bundle.resident_bytes) == ["cuda:0"]
    assert second.has(data)
    assert first.has(data, "back")
    assert first.digest() == second.digest() == first.digest("back")


@pytest.mark.parametrize("network", ["cpu", "gpu"], indirect=True)
def test_a_worker_remaps_a_copied_version_at_the_same_addresses(network):
    origin, proxy, receiver = network.pair()
    with gpumemd.connect(origin.unix) as trainer, gpumemd.connect(receiver.unix) as worker:

        def publish_step(client, step):
            sizes = {"large": MIB, "bias": 7, "norm": 1000}
            client.publish("m", {k: np.full(n, step, np.float32) for k, n in sizes.items()})

        def values():
            if network.backend == "cpu":
                return {float(v) for part in mapping.values() for v in np.unique(part.numpy())}
            torch = pytest.importorskip("torch")
            return {float(v) for p in mapping.values() for v in torch.from_dlpack(p).unique()}

        publish_step(worker, 0)
        with worker.open("m") as bundle:
            mapping = bundle.map()
        addresses = [part.data_ptr for part in mapping.values()]
        for step in 1, 2:
            publish_step(trainer, step)
            worker.load("m", proxy.url)
            assert values() == {step - 1}
            mapping.remap()
            assert values() == {step}
            assert [part.data_ptr for part in mapping.values()] == addresses


def test_a_copy_takes_a_device_and_metadata_and_is_reused_while_the_content_is(network):
    origin, proxy, receiver = network.pair("--cpu-devices=2")
    ctl = Control(receiver.unix)
    ctl("load", "m", proxy.url, "--device=cpu:1", "--metadata", "by=me")
    assert list(receiver.info().resident_bytes) == ["cpu:1"]
    assert snapshot(receiver.stub)[0] == {"by": "me"}
    first = receiver.load(proxy.url)
    assert snapshot(receiver.stub)[0] == {}

    origin.publish(network.model)
    before, again = proxy.sent, receiver.load(proxy.url)
    assert (again.reused, again.bundle.version) == (True, first.bundle.version)
    assert proxy.sent - before < network.size / 1000
    with fails("VERSION_MISMATCH"):
        receiver.load(proxy.url, expected_version=0, force=True)
    assert receiver.load(proxy.url, force=True).bundle.version != first.bundle.version
    with fails("UNKNOWN_BUNDLE", "missing"):
        receiver.load(proxy.url + "issing")
    assert receiver.has(network.model)


def test_any_change_gives_another_digest(network):
    node, data = network.node().start(), weights(1, 4 * MIB + 1002)
    layout = {"dtype": "DTYPE_BF16", "shape": [2, 500]}

    def digest(data=data, tensor="w", metadata=None, files=("a.txt",), **changes):
        layouts = {tensor: layout | changes}
        publish_views(node.stub, "m", data, metadata=metadata, files=files, **layouts)
        return node.digest()

    def flipped(*places):
        copy = bytearray(data)
        for at in places:
            copy[at] ^= 0x80
        return bytes(copy)

    digests = [
        digest(),
        *(digest(flipped(*at)) for at in ([0], [4 * MIB - 1], [-1], [7, 15], [7, 7 + 4096])),
        digest(data[MIB : 2 * MIB] + data[:MIB] + data[2 * MIB :]),
        digest(data + b"\0\0"),
        digest(tensor="v"),
        digest(metadata={"a": "bc"}),
        digest(metadata={"ab": "c"}),
        digest(files=["b.txt"]),
        digest(dtype="DTYPE_F16"),
        digest(shape=[500, 2]),
        digest(strides=[1, 2]),
        digest(offset_bytes=2),
    ]
    assert len(set(digests)) == len(digests)
    assert re.fullmatch("[0-9a-f]{64}", digests[0])
    assert digest() == digests[0]


def test_a_digest_does_not_depend_on_the_daemon_the_name_or_the_neighbours(network):
    one, other = network.node().start(), network.node()
    other.start("--cpu-devices=2", f"--model-root={network.folder}")
    other.stub.upload(b"\xff" * 5000)
    other.stub.Release(handle=other.stub.upload(b"\xff" * 5000))
    for node, name in (one, "m"), (other, "n"):
        node.stub.publish(name, a=b"first", b=b"second" * 100, large=network.model)
    other.stub.Move(name="n", device="cpu:1")
    with gpumemd.connect(other.unix) as client:
        assert client.digest("n") == one.digest()
        with pytest.raises(gpumemd.UnknownBundleError):
            client.digest("m")

    save(network.folder / "m.safetensors", network.model)
    other.load("m.safetensors")
    Control(one.unix)("load", "--upload", "m", network.folder / "m.safetensors")
    assert one.digest() == other.digest()


def test_only_names_beneath_a_root_are_copied(network):
    origin, closed, narrow = network.node().start(), network.node().start(), network.node()
    proxy = network.proxy(origin)
    for name in "team/m", "teammate", "m":
        origin.publish(weights(1), name)
    base = f"gpumemd://{proxy.address}"
    narrow.start(f"--model-root={base}/team")
    refused = [f"{base}/m", f"{base}/teammate", f"gpumemd://{origin.address}/team/m"]
    for node, url in [(closed, f"{base}/team/m"), *((narrow, url) for url in refused)]:
        with fails("PERMISSION_DENIED"):
            node.load(url)
    assert proxy.sent == 0
    narrow.load(f"{base}/team/m")
    assert narrow.has(weights(1))


def refuses(node, url):
    with pytest.raises(grpc.RpcError) as caught:
        node.load(url)
    reason = dict(caught.value.trailing_metadata())["gpumemd-reason"]
    return reason in ("SOURCE_FAILED", "PERMISSION_DENIED") and node.info() is None


def test_tls_needs_a_trusted_certificate_that_names_the_host(network):
    authority, other = Identity(network.folder, "ca"), Identity(network.folder, "other")
    origin = network.node().start(*authority.issue("origin", "DNS:localhost").flags)
    origin.publish(network.model)
    proxy = network.proxy(origin)
    root, url = (text.replace("127.0.0.1", "localhost") for text in (proxy.root, proxy.url))
    for trust in [], [f"--peer-ca={other.cert}"]:
        assert refuses(network.node().start(root, IMPATIENT, *trust), url)
    receiver = network.node().start(root, proxy.root, IMPATIENT, f"--peer-ca={authority.cert}")
    assert refuses(receiver, proxy.url)
    receiver.load(url)
    assert receiver.has(network.model)


def test_with_mutual_tls_a_daemon_presents_its_own_certificate(network):
    authority, origin = Identity(network.folder, "ca"), network.node()
    mutual = f"--tls-client-ca={authority.cert}"
    identity = authority.issue("origin", f"IP:{origin.address.split(':')[0]}")
    origin.start(*identity.flags, mutual).publish(network.model)
    stranger = Identity(network.folder, "other").issue("stranger")
    for own in [], stranger.flags:
        node = network.node().start(origin.root, IMPATIENT, f"--peer-ca={authority.cert}", *own)
        assert refuses(node, origin.url)
    receiver = network.node().start(origin.root, *authority.issue("receiver").flags, mutual)
    receiver.load(origin.url)
    assert receiver.has(network.model)


def test_a_copy_never_crosses_tenants(network):
    origin, receiver = network.node(), network.node()
    theirs = [
        {"name": n, "credentials": [credential(n), credential(f"{n}-peer", role="read-only")]}
        for n in ("p", "q", "empty", "default")
    ]
    origin.start(write_tenants(origin.folder / "tenants", *theirs), bearer="p")
    for name in "p", "q", "default":
        publish(origin.connect(name), "m", weights(ord(name[0])))

    def tenant(name, token=None, roots=(f"gpumemd://{origin.address}/",)):
        entry = {"name": name, "credentials": [credential(name)], "model_roots": roots}
        if token:
            (receiver.folder / name).write_text(f"{token}-peer\n")
            entry["peer_token_file"] = str(receiver.folder / name)
        return entry

    def start(*tenants):
        receiver.start(write_tenants(receiver.folder / "tenants", *tenants), bearer="p")

    def load_as(name):
        finish((stub := receiver.connect(name)).Load(name="m", path=origin.url))
        return read(stub, "m") == weights(ord(name[0]))

    start(tenant("p", "p"), tenant("q", "q"), tenant("empty", "empty"), tenant("r", "p"))
    assert load_as("p")
    assert load_as("q")
    with fails("UNKNOWN_BUNDLE"):
        load_as("empty")
    with fails("PERMISSION_DENIED"):
        load_as("r")
    start(tenant("p", "q"), tenant("q"), tenant("default", "default", []), tenant("r", "wrong"))
    for name in "p", "q", "default", "r":
        with fails("PERMISSION_DENIED"):
            load_as(name)
    assert "-peer" not in receiver.log() + origin.log()

    receiver.start(origin.root, f"--peer-token-file={receiver.folder}/default").load(origin.url)
    assert receiver.has(weights(ord("d")))


@on_every_backend
def test_a_flipped_byte_or_a_broken_connection_costs_a_retry(network):
    origin, proxy, receiver = network.pair()
    for fault in "flip", "cut":
        proxy.arm(fault)
        receiver.load(proxy.url)
        assert proxy.struck.is_set()
        assert receiver.has(network.model)
        assert receiver.empties()
    assert origin.empties()


def test_a_silent_connection_costs_a_retry(network):
    origin, proxy, receiver = network.pair(IMPATIENT)
    proxy.arm("mute")
    receiver.load(proxy.url)
    assert proxy.struck.is_set()
    assert receiver.has(network.model)
    assert origin.empties()


@on_every_backend
def test_bytes_that_are_always_wrong_are_never_published(network):
    origin, proxy, receiver = network.pair(IMPATIENT)
    old, used = receiver.publish(OTHER), receiver.stub.used()
    proxy.arm("corrupt")
    with fails("SOURCE_FAILED", proxy.address):
        receiver.load(proxy.url)
    assert receiver.info().version == old.version
    assert receiver.has(OTHER)
    assert receiver.settles_at(used)
    assert origin.empties()


def held_copy(proxy, receiver):
    proxy.arm("hold")
    load = receiver.begin(proxy.url)
    assert proxy.struck.wait(20)
    return load


@on_every_backend
@pytest.mark.parametrize("end", ["the origin dies", "the client cancels"])
def test_a_copy_that_ends_midway_leaves_the_name_and_no_memory(network, end):
    origin, proxy, receiver = network.pair(*[IMPATIENT] * (end == "the origin dies"))
    old, used = receiver.publish(OTHER), receiver.stub.used()
    load = held_copy(proxy, receiver)
    if end == "the origin dies":
        origin.kill()
        proxy.release(cut=True)
        with fails("SOURCE_FAILED", proxy.address):
            finish(load)
        origin.restart().publish(network.model)
    else:
        load.cancel()
    assert receiver.settles_at(used)
    assert receiver.info().version == old.version
    assert receiver.has(OTHER)
    proxy.release()
    receiver.load(proxy.url)
    assert receiver.has(network.model)
    assert origin.empties()


def test_a_receiver_that_dies_midway_holds_nothing_at_the_origin(network):
    origin, proxy, receiver = network.pair()
    load = held_copy(proxy, receiver)
    receiver.kill()
    with pytest.raises(grpc.RpcError):
        finish(load)
    proxy.release()
    assert origin.empties()
    assert receiver.restart().info() is None


@pytest.mark.parametrize("cut", [False, True], ids=["connected", "cut"])
def test_a_name_that_is_replaced_during_a_copy_arrives_as_one_version(network, cut):
    origin, proxy, receiver = network.pair()
    old, new = weights(1, 5 * network.size), weights(2, 5 * network.size)
    origin.publish(old)
    load = held_copy(proxy, receiver)
    origin.publish(new)
    proxy.release(cut)
    finish(load)
    assert receiver.has(old) or receiver.has(new)
    assert origin.empties()
    assert receiver.empties()


def test_a_copy_that_does_not_fit_fails_and_holds_nothing(network):
    origin, proxy, receiver = network.pair("--memory-limit=8MiB")
    with fails("OUT_OF_MEMORY"):
        receiver.load(proxy.url)
    assert receiver.settles_at(0)
    assert origin.empties()


@pytest.mark.parametrize("network", ["cpu", "fake_cuda"], indirect=True)
def test_small_buffers_with_gaps_keep_their_digest_through_moves_and_tiers(network):
    origin, receiver = network.node(), network.node()
    origin.start(origin.state, "--cpu-devices=2")
    receiver.start(origin.root)
    values = [np.full(1000, i, np.uint16) for i in range(1, 5)]
    with gpumemd.connect(origin.unix) as client:
        buffers = [client.upload(array) for array in values]
        client.publish("m", {"b": buffers[1], "d": buffers[3]})
    receiver.load(origin.url)
    digest = receiver.digest()
    for change in ("Demote", "Move", "Demote"):
        getattr(origin.stub, change)(name="m", **{"device": "cpu:1"} if change == "Move" else {})
        assert receiver.empties()
        receiver.load(origin.url)
        assert receiver.digest() == origin.digest() == digest
        with gpumemd.connect(receiver.unix) as client, client.open("m") as bundle:
            assert [bundle[name].numpy().tobytes() for name in "bd"] == [
                a.tobytes() for a in values[1::2]
            ]
