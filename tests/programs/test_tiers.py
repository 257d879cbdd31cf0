"""Eviction and waking."""

import json
import mmap
import os
import time
import urllib.request

import pytest
from control import Control, table
from programs import MIB, credential, eventually, fails
from tiered_host import (
    DEVICE,
    DISK,
    HOST,
    MODEL_BYTES,
    hold,
    info,
    make_tiered_host,
    publish,
    read,
    tiers,
    weights,
)


@pytest.fixture(params=["cpu", "fake_cuda", "gpu", "lavapipe", "vulkan_gpu"])
def any_host(request, short_path):
    yield from make_tiered_host(short_path, request.param)


@pytest.fixture(params=["fake_cuda", "gpu", "lavapipe", "vulkan_gpu"])
def gpu_host(request, short_path):
    yield from make_tiered_host(short_path, request.param)


@pytest.fixture
def host(short_path):
    yield from make_tiered_host(short_path, "cpu")


def fill(stub, names):
    return {name: publish(stub, name, weights(ord(name))) for name in names}


def resident(stub):
    return "".join(name for name, tier in tiers(stub).items() if tier == DEVICE)


def test_the_least_recently_used_makes_room_and_comes_back_as_it_was(any_host):
    stub = any_host.start()
    published = fill(stub, "abc")
    read(stub, "a")
    published |= fill(stub, "d")
    lower = DISK if any_host.backend == "cpu" else HOST
    assert tiers(stub) == {"a": DEVICE, "b": lower, "c": DEVICE, "d": DEVICE}
    demoted = info(stub, "b")
    assert not demoted.resident_bytes
    assert demoted.device_bytes == published["b"].resident_bytes

    assert read(stub, "b") == weights(ord("b"))
    assert resident(stub) == "abd"
    woken = info(stub, "b")
    assert woken.version == published["b"].version
    assert (woken.hits, woken.evictions, woken.wakes, info(stub, "a").hits) == (0, 1, 1, 1)
    assert 'evicted "c"' in any_host.log()

    for name in published:
        stub.Unpublish(name=name)
    assert eventually(lambda: stub.GetUsage().total.reserved_bytes == 0)
    assert not any_host.files()


@pytest.mark.parametrize("limit", [32, 256], ids=["by the CPU", "by kernels"])
def test_host_memory_holds_weights_packed_and_other_bytes_as_they_are(gpu_host, limit):
    stub = gpu_host.start(state=False, limit=limit * MIB)
    mixed = weights(1, 9 * MIB) + os.urandom(9 * MIB) + weights(2, 14 * MIB - 2)
    for data, most in (mixed, 28), (weights(3, 32 * MIB), 24):
        publish(stub, "x", data)
        assert stub.Demote(name="x").bundle.host_bytes <= most * MIB
        assert read(stub, "x") == data
        copied = stub.GetUsage().total.pinned_bytes
        assert stub.Demote(name="x").bundle.host_bytes == copied
        stub.Unpublish(name="x")
        assert eventually(lambda: stub.GetUsage().total.reserved_bytes == 0)


def test_a_full_host_passes_bundles_on_to_the_disk(gpu_host):
    stub = gpu_host.start("--pinned-limit=8MiB")
    for name in "abcdef":
        publish(stub, name, weights(ord(name)), durability="DURABILITY_NONE")
    assert list(tiers(stub).values()) == [DISK, HOST, HOST, DEVICE, DEVICE, DEVICE]
    for name in "abcdefba":
        assert read(stub, name) == weights(ord(name))
        assert stub.GetUsage().total.pinned_bytes <= 8 * MIB


def test_the_only_copy_is_never_dropped(gpu_host):
    stub = gpu_host.start("--pinned-limit=4MiB", state=False)
    fill(stub, "abcd")
    with fails("OUT_OF_MEMORY", "there is no --state-dir, and host memory has no room"):
        fill(stub, "e")
    stub.Unpublish(name="b")
    assert [read(stub, name) for name in "acd"] == [weights(ord(name)) for name in "acd"]


def test_what_is_open_mapped_or_locked_stays_and_the_error_names_it(any_host):
    stub, reader = any_host.start(), any_host.connect(label="the reader")
    fill(stub, "abcd")
    stub.Lock(name="a")
    hold(reader, "c")
    handle = hold(reader, "d")
    with reader.mapping(handle):
        reader.Release(handle=handle)
        for text in (
            '"a" (4 MiB, locked)',
            '"c" (4 MiB, open by lease',
            '"d" (4 MiB, mapped by',
            "the reader",
        ):
            with fails("OUT_OF_MEMORY", text):
                read(stub, "b")
        for name in "acd":
            with fails("BUSY", "cannot be demoted while it is"):
                stub.Demote(name=name)
    with fails("OUT_OF_MEMORY", "locked"):
        stub.allocate(2 * MODEL_BYTES)
    assert resident(stub) == "acd", "a bundle was evicted in vain"

    assert fill(stub, "a")["a"].locked
    stub.Unlock(name="a")
    stub.allocate(2 * MODEL_BYTES)
    assert resident(stub) == "c"


def test_buffers_are_named_and_what_shares_their_block_is_left_alone(host):
    stub = host.start()
    other = host.connect(label="the hoarder")
    other.allocate(10 * MIB)
    other.allocate(1000)
    other.publish("small", b"shares a block")
    with fails("OUT_OF_MEMORY", '("the hoarder") (10.00 MiB of buffers)'):
        stub.allocate(2 * MIB)
    assert tiers(stub) == {"small": DEVICE}


def test_a_woken_block_has_each_storage_in_its_place_and_nothing_else(host):
    stub = host.start()
    neighbour = stub.upload(b"\xff" * 1000)
    parts = {"a": b"first", "none": b"", "b": b"second" * 100, "large": os.urandom(3 * MIB + 1)}
    stub.publish("x", **parts)
    stub.Release(handle=neighbour)

    def places():
        [opened] = stub.Open(name="x")
        ranges = list(stub.Export(handles=[tensor.handle for tensor in opened.tensors]).ranges)
        with stub.mapping(opened.tensors[0].handle) as [block]:
            contents = bytes(mmap.mmap(block, 2 * MIB, prot=mmap.PROT_READ))
        stub.CloseLease()
        stub.lease()
        return ranges, contents.count(b"\xff")

    before, neighbours = places()
    assert neighbours == 1000
    for move in (False, True):
        if move:
            stub = host.start("--cpu-devices=2")
            stub.Move(name="x", device="cpu:1")
        assert stub.Demote(name="x").bundle.tier == DISK
        for size in (2 * MIB, 4 * MIB):  # The pool keeps these blocks for the wake.
            stub.Release(handle=stub.upload(b"\xff" * size, device="cpu:1" if move else ""))
        assert places() == (before, 0)
        assert stub.contents("x") == parts
    assert set(info(stub, "x").resident_bytes) == {"cpu:1"}


def test_room_is_made_for_memory_that_the_caller_allocates(host):
    stub = host.start("--cpu-memory=12MiB")
    fill(stub, "abc")
    stub.Lock(name="a")
    assert stub.MakeRoom(size_bytes=MIB).free_bytes == MODEL_BYTES
    with fails("OUT_OF_MEMORY", '"a" (4 MiB, locked)'):
        stub.MakeRoom(size_bytes=9 * MIB)
    assert resident(stub) == "ac"
    assert stub.MakeRoom(size_bytes=9 * MIB, partial=True).free_bytes == 8 * MIB


def test_without_a_lower_tier_a_full_device_is_an_error(host):
    stub = host.start(state=False)
    fill(stub, "abc")
    with fails("OUT_OF_MEMORY", "no --state-dir"):
        fill(stub, "d")
    with fails("UNSUPPORTED", "no --state-dir"):
        stub.Demote(name="a")


def start_with_tenants(host, *flags, **quotas):
    tenants = [
        {"name": name, "credentials": [credential(name)], **quotas.get(name, {})} for name in "pq"
    ]
    (host.directory / "tenants").write_text(json.dumps({"tenants": tenants}))
    return host.start(f"--tenants={host.directory}/tenants", *flags, bearer="p"), host.connect("q")


def test_a_tenant_cannot_evict_what_another_has_used_lately(host):
    p, q = start_with_tenants(host, "--eviction-grace=2")
    fill(p, "abc")
    with fails("OUT_OF_MEMORY", "held by other tenants (12 MiB)"):
        fill(q, "x")
    end = time.monotonic() + 2.1
    while time.monotonic() < end:
        for name in "ac":
            p.Release(handle=hold(p, name))
    fill(q, "xyz")
    assert (resident(p), resident(q)) == ("ac", "z")


def test_a_tenant_makes_no_more_room_at_others_cost_than_it_may_allocate(host):
    flags = "--eviction-grace=0", "--cpu-memory=12MiB"
    p, q = start_with_tenants(host, *flags, q={"quota": {"*": "2MiB"}})
    fill(p, "abc")
    for _ in range(2):
        assert q.MakeRoom(size_bytes=1 << 50, partial=True).free_bytes == MODEL_BYTES
    p, q = start_with_tenants(host, *flags, q={"role": "read-only"})
    read(p, "a")
    q.MakeRoom(size_bytes=12 * MIB, partial=True)
    assert resident(p) == "a"


def test_quotas_hold_in_every_tier(gpu_host):
    quota = {"quota": {"*": "4MiB"}, "pinned_quota": "4MiB", "disk_quota": "4MiB"}
    p, q = start_with_tenants(gpu_host, "--eviction-grace=0", q=quota)
    fill(p, "a")
    for name in "xyz":
        publish(q, name, weights(ord(name)), durability="DURABILITY_NONE")
    assert list(tiers(q).values()) == [DISK, HOST, DEVICE]
    with fails("OUT_OF_MEMORY", "disk_quota"):
        q.allocate(MIB)
    assert (resident(p), resident(q)) == ("a", "z")
    [usage] = q.GetUsage().tenants
    assert usage.host_bytes == 4 * MIB
    assert 2 * MIB < usage.disk_bytes <= usage.disk_limit_bytes == 4 * MIB


def test_a_copy_in_host_memory_outlives_a_crash(gpu_host):
    gpu_host.start_keeper()
    stub = gpu_host.start(state=False)
    published = fill(stub, "abcd")
    stub.Lock(name="a")
    before = tiers(stub)
    stub = gpu_host.start(state=False)
    assert tiers(stub) == before == {"a": DEVICE, "b": HOST, "c": DEVICE, "d": DEVICE}
    assert (info(stub, "a").locked, info(stub, "a").host_bytes) == (True, 4 * MIB)
    for name, bundle in published.items():
        assert (read(stub, name), info(stub, name).version) == (weights(ord(name)), bundle.version)


def test_a_worker_that_does_not_answer_a_recall_is_passed_over(host):
    stub, worker = host.start(), host.connect()
    fill(stub, "abc")
    stub.Lock(name="c")
    handle = hold(worker, "a")
    with worker.mapping(handle):
        worker.Release(handle=handle)
        worker.Offer(id=7, names=["a"])
        read(stub, "b")
        recall = worker.AwaitRecall(wait_ms=60_000, future=True)
        fill(stub, "d")
        assert list(recall.result().ids) == [7]
        assert not worker.AwaitRecall(known=[7], wait_ms=60_000).ids
        assert resident(stub) == "acd"


def test_tiers_are_shown_without_waking_anything(host):
    stub = host.start("--metrics-listen=127.0.0.1:0")
    ctl = Control(host.address)
    fill(stub, "ab")
    assert b"disk tier" in ctl("demote", "a")
    assert b"locked" in ctl("lock", "a")
    assert "locked" in ctl("demote", "a", status=6)
    ctl("demote", "b", "--disk")
    for command in ("ls", "top"):
        rows = {row["NAME"]: row for row in table(ctl(command), "NAME")}
        assert [rows[name]["TIER"] for name in "ab"] == ["device (locked)", "disk"]
        assert (rows["b"]["SIZE"], rows["b"]["EVICTIONS"], rows["b"]["WAKE"]) == ("4 MiB", "1", "-")
        assert float(rows["a"]["WAKE"].removesuffix("s")) < 60
    assert b"while it is resident" in ctl("show", "b")
    assert ctl.json("show", "b")["tier"] == "disk"
    assert not ctl.json("unlock", "a")["locked"]

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = direct.open(f"http://{host.daemon.addresses[-1]}/metrics").read().decode()
    assert 'gpumemd_bundle_tier{bundle="b",tenant="default",tier="disk"} 1' in metrics
    assert 'gpumemd_bundle_wakes_total{bundle="a",tenant="default"} 1' in metrics
    assert 'gpumemd_tenant_evictions_total{tenant="default"} 2' in metrics
    ctl("rm", "b")
    assert 'removed "b"' in host.log()
