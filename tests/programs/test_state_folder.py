"""Bundles on disk: reboots, damage, limits, and the format."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from programs import MIB, eventually, fails, run
from tiered_host import (
    DEVICE,
    DISK,
    SOURCE,
    info,
    make_tiered_host,
    publish,
    read,
    save,
    tiers,
    weights,
)

FORMAT_1 = Path(__file__).with_name("state_format_1")


@pytest.fixture(params=["cpu", "fake_cuda", "gpu", "lavapipe", "vulkan_gpu"])
def any_host(request, short_path):
    yield from make_tiered_host(short_path, request.param)


@pytest.fixture
def host(short_path):
    yield from make_tiered_host(short_path, "cpu")


def load(host, stub, name, data):
    save(host.directory / f"{name}.safetensors", data)
    return list(stub.Load(name=name, path=f"{name}.safetensors", metadata={"k": "v"}))[-1].bundle


def test_bundles_survive_a_reboot(any_host):
    stub = any_host.start()
    odd = "../a name/with.dots\u00e9" + "x" * 900
    publish(stub, odd, weights(0))
    published = publish(stub, odd, weights(1), metadata={"k": "v"})
    assert published.durable
    assert published.disk_bytes < 0.72 * len(weights(1))
    noise = os.urandom(3 * MIB)
    assert publish(stub, "noise", noise).disk_bytes < 1.01 * len(noise)
    stub.publish_handles("nothing")
    stub.publish("empty", b"")
    stub.publish("removed", b"gone")
    stub.Unpublish(name="removed")
    stub.Lock(name="noise")

    stub = any_host.start()
    expected = {odd: DISK, "noise": DEVICE, "nothing": DEVICE, "empty": DISK}
    assert eventually(lambda: tiers(stub) == expected)
    assert stub.GetUsage().unkept_bundles == 0
    assert (read(stub, odd), read(stub, "noise"), stub.contents("empty")) == (
        weights(1),
        noise,
        {"t": b""},
    )
    found = stub.DescribeBundle(name=odd)
    assert (found.bundle.version, dict(found.metadata)) == (published.version, {"k": "v"})
    assert stub.publish("later", b"x").version > published.version
    assert len(any_host.files()) == 10
    modes = {stat.S_IMODE(path.stat().st_mode) for path in any_host.state.rglob("*")}
    assert modes == {0o600, 0o700}


def test_a_bundle_of_a_gpu_that_has_gone_wakes_on_another_but_not_on_the_cpu(short_path):
    for host in make_tiered_host(short_path, "fake_cuda"):
        publish(host.start(), "x", weights(1), device="cuda:2")
        host.flag = "--backend=cpu"
        with fails("UNKNOWN_DEVICE", 'cannot open "x"'):
            read(host.start(), "x")
        host.flag = "--backend=cuda"
        stub = host.start("--devices=1")
        assert read(stub, "x") == weights(1)
        assert list(info(stub, "x").resident_bytes) == ["cuda:1"]


@pytest.mark.parametrize("keeper", [False, True])
def test_a_publisher_may_opt_out_or_not_wait(host, keeper):
    if keeper:
        host.start_keeper()
    stub = host.start()
    publish(stub, "policy", weights(1))
    stub.Lock(name="policy")
    assert not publish(stub, "policy", weights(2), durability="DURABILITY_NONE").durable
    stub.Unlock(name="policy")
    publish(stub, "cache", weights(3), durability="DURABILITY_LATER")
    assert host.daemon.stop() == 0
    stub = host.start()
    assert (info(stub, "cache").durable, info(stub, "policy").locked) == (True, False)
    assert (read(stub, "policy"), read(stub, "cache")) == (weights(2 if keeper else 1), weights(3))
    stub.Unpublish(name="policy")
    assert list(tiers(host.start())) == ["cache"]
    assert len(host.files()) == 2


def test_what_the_keeper_had_is_stored_once_there_is_a_folder(host):
    host.start_keeper()
    publish(host.start(state=False), "x", weights(1))
    stub = host.start()
    assert eventually(lambda: info(stub, "x").durable)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit of a chunk": lambda data, _: flip(data, MIB),
    "a bit of the index": lambda data, _: flip(data, -4096 + 40),
    "cut data": lambda data, _: os.truncate(data, 2 * MIB),
    "no data": lambda data, _: data.unlink(),
    "a bit of the record": lambda _, record: flip(record, 100),
    "an empty record": lambda _, record: os.truncate(record, 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_fails_that_bundle_alone_unless_it_has_a_source(host, damage):
    stub = host.start()
    publish(stub, "published", weights(1))
    publish(stub, "whole", weights(2))
    loaded = load(host, stub, "loaded", weights(3))
    assert eventually(lambda: info(stub, "loaded").durable)
    host.daemon.kill()
    for name in ("published", "loaded"):
        DAMAGE[damage](*host.files(f"*@{name}-*.data"), *host.files(f"*@{name}-*.bundle"))

    for _ in range(2):
        stub = host.start()
        for _ in range(2):
            with fails("BAD_FILE", '"published"'):
                read(stub, "published")
        assert [each.name for each in stub.GetUsage().stranded_bundles] == ["published"]
        assert (read(stub, "whole"), read(stub, "loaded")) == (weights(2), weights(3))
        assert info(stub, "loaded").version == loaded.version
        assert eventually(lambda stub=stub: info(stub, "loaded").durable)
    assert stub.Claim(name="published").claim
    publish(stub, "published", weights(4))
    assert len(host.files()) == 6
    assert read(host.start(), "published") == weights(4)


def test_a_damaged_copy_is_written_again_before_it_is_the_only_one(host):
    stub = host.start()
    publish(stub, "x", weights(1))
    for _ in range(2):
        flip(*host.files("*.data"), MIB)
        stub.Demote(name="x")
        assert read(stub, "x") == weights(1)


def test_a_load_that_was_never_written_is_read_from_its_source(host):
    stub = host.start("--state-limit=1MiB")
    loaded = {name: load(host, stub, name, weights(1)) for name in ("same", "changed", "gone")}
    assert eventually(lambda: host.log().count("is not on disk yet") == 3)
    save(host.directory / "changed.safetensors", weights(2))
    (host.directory / "gone.safetensors").unlink()
    stub = host.start()
    assert set(tiers(stub).values()) == {SOURCE}
    assert (read(stub, "same"), read(stub, "changed")) == (weights(1), weights(2))
    assert info(stub, "same").version == loaded["same"].version
    assert info(stub, "changed").version > loaded["changed"].version
    assert dict(stub.DescribeBundle(name="changed").metadata) == {"k": "v"}
    with fails("UNKNOWN_FILE", 'cannot wake "gone"'):
        read(stub, "gone")


def test_a_full_folder_fails_the_call_and_loses_nothing(host):
    stub = host.start("--state-limit=7MiB")
    first = publish(stub, "a", weights(1))
    publish(stub, "b", weights(2))
    for name in "ac":
        with fails("LIMIT_EXCEEDED", "--state-limit of 7 MiB"):
            publish(stub, name, weights(3))
    assert (info(stub, "a").version, len(host.files())) == (first.version, 4)
    stub.Unpublish(name="b")
    publish(stub, "a", weights(3))
    assert read(host.start(), "a") == weights(3)


def test_one_daemon_owns_a_folder_and_leaves_other_files_alone(host):
    (host.state / "bundles").mkdir(parents=True)
    for name in ("notes.txt", "x-1.bundle.tmp", "x-1.0.data"):
        (host.state / "bundles" / name).touch()
    host.start()
    assert [path.name for path in host.files()] == ["notes.txt"]
    flags = ["--backend=cpu", "--listen=127.0.0.1:0", "--keeper=none"]
    second = run("gpumemd", *flags, f"--state-dir={host.state}", text=True)
    assert second.returncode == 1
    assert f"another gpumemd uses the state folder {host.state}" in second.stderr


def pinned_tensors():
    """By dtype, with its width. Each has two tiles with a few escapes, and a tail."""
    formats = {10: (2, 10), 11: (2, 7), 12: (4, 23), 16: (1, 3), 17: (1, 2), 2: (1, 0)}
    for dtype, (width, mantissa) in formats.items():
        values = (
            (i % 2 << 8 * width - 1)
            | (1 if i % 97 == 0 else 9 + i % 5) << mantissa
            | i * 7919 % (1 << mantissa)
            for i in range(1030)
        )
        yield dtype, width, b"".join(value.to_bytes(width, "little") for value in values)


def test_a_folder_of_format_1_opens_whole(host):
    shutil.copytree(FORMAT_1, host.state / "bundles")
    stub = host.start(limit=64 * MIB)
    described = stub.DescribeBundle(name="old/model")
    assert dict(described.metadata) == {"key": "value"}
    assert described.bundle.durable
    [opened] = stub.Open(name="old/model")
    found = [(tensor.layout.dtype, stub.read(tensor.handle)) for tensor in opened.tensors]
    assert found == [(dtype, data) for dtype, _, data in pinned_tensors()]
    assert [(file.path, stub.read(file.handle)) for file in opened.files] == [
        ("config.json", b"{}")
    ]
