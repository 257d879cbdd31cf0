"""Claims, new versions, unmapping and remapping, and moving a bundle."""

import concurrent.futures
import re
from pathlib import Path

import numpy as np
import pytest
from support import MIB, Program, run, wait_until

import gpumemd
from gpumemd import LayoutMismatchError, Tensor

pytestmark = pytest.mark.gpumemd(backend="cpu", arguments=["--cpu-devices=2"])


def version(value):
    return {"w": np.full((2, 3), value, np.int32), "b": np.full(5, -value), "none": np.empty(0)}


def test_a_claim_is_one_clients_turn_until_it_ends(client, remote):
    with client.claim("b") as first:
        assert (bool(first), first.granted, first.bundle) == (True, True, None)
        with pytest.raises(gpumemd.TimeoutError, match="still building 'b'"):
            remote.claim("b", timeout=0.05)
    assert remote.claim("b", timeout=0).granted  # And is collected at once.
    with client.claim("b", timeout=30):
        published = client.publish("b", {})
        late = remote.claim("b", timeout=0)
    assert (bool(late), late.bundle.version) == (False, published.version)


def test_of_many_who_open_or_build_one_builds(daemon, client, threads):
    builds = []

    def build():
        builds.append(1)
        return version(7)

    def work(_):
        with daemon.connect() as worker:
            return worker.open_or_build("b", build, metadata={"k": "v"})["w"].numpy()[0, 0]

    assert (list(threads.map(work, range(5))), len(builds)) == ([7] * 5, 1)
    assert client.open("b").metadata == {"k": "v"}
    client.unpublish("b")


def test_what_is_built_may_be_copied_or_loaded(daemon, client):
    original = client.upload(b"old")
    copied = client.open_or_build("copied", lambda: {"x": original}, copy=True)
    original.upload(b"new")
    assert copied["x"].numpy().tobytes() == b"old"
    np.save(daemon.model_root / "a.npy", [1, 2])
    loaded = client.open_or_build("loaded", lambda: client.load("loaded", "a.npy"))
    assert loaded["data"].numpy().tolist() == [1, 2]
    for name in ("copied", "loaded"):
        client.unpublish(name)


def test_small_built_bundles_share_a_block(client):
    for name in "abc":
        client.open_or_build(name, lambda: {"x": b"1"})
    assert client.usage().reserved_bytes == 2 * MIB
    for name in "abc":
        client.unpublish(name)


def test_the_next_takes_over_from_a_builder_that_dies_or_fails(daemon, client, threads):
    source = "gpumemd.connect().open_or_build('b', lambda: print('building') or input())"
    with Program(source, address=daemon.address) as builder:
        assert builder.read() == "building"
        failing = threads.submit(client.open_or_build, "b", lambda: 1 / 0)
        assert concurrent.futures.wait([failing], timeout=0.1).not_done
    assert isinstance(failing.exception(), ZeroDivisionError)
    with daemon.connect() as last:
        bundle = last.open_or_build("b", lambda: last.publish("b", version(1)), timeout=30)
        assert list(bundle) == list(version(1))
        last.unpublish("b")


def test_a_wait_outlasts_the_clients_timeout_but_not_its_own(daemon, client, threads):
    first = client.publish("b", {})
    assert client.wait_for_version("b", timeout=0).version == first.version
    with daemon.connect(timeout=1) as hasty:
        waiting = threads.submit(hasty.wait_for_version, "b", after_version=first.version)
        with pytest.raises(gpumemd.TimeoutError, match=f"other than {first.version}"):
            hasty.wait_for_version("b", after_version=first.version, timeout=1.2)
        assert client.publish("b", {}).version == waiting.result().version


@pytest.mark.parametrize("wait", ["claim", "wait_for_version"])
def test_ctrl_c_ends_a_wait_and_leaves_no_claim(daemon, client, wait):
    source = """
        import signal
        client = gpumemd.connect()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            getattr(client, sys.argv[1])("b")
        except KeyboardInterrupt:
            client.synchronize()
            print("interrupted")
        input()
    """
    claim = client.claim("b")
    with Program(source, wait, address=daemon.address) as waiter:
        assert waiter.read() == "interrupted"
        claim.release()
        assert client.claim("b", timeout=30).granted


def test_a_mapping_sleeps_holding_nothing_and_wakes_in_place(client):
    client.publish("b", version(1))
    mapping = client.open("b").map()
    array = mapping["w"].numpy()
    (holder,) = client.describe_bundle("b").holders
    assert holder.mapped_bytes["cpu:0"] > 0
    for _ in range(2):
        mapping.unmap()
    assert (mapping.mapped, client.describe_bundle("b").holders) == (False, [])
    with pytest.raises(gpumemd.UnknownHandleError, match="unmapped"):
        mapping["w"].numpy()
    areas = re.findall(r"^(\w+)-(\w+) ---", Path("/proc/self/maps").read_text(), re.MULTILINE)
    assert any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in areas)
    mapping.remap()
    assert (array == 1).all()

    mapping.unmap()
    client.unpublish("b")
    assert client.usage().used_bytes == 0
    with pytest.raises(gpumemd.UnknownBundleError):
        mapping.remap()
    second = client.publish("b", version(2), metadata={"step": "2"})
    mapping.remap()
    client.unpublish("b")
    assert (array == 2).all()
    assert (mapping.info.version, mapping.metadata) == (second.version, {"step": "2"})


def test_a_mapped_version_is_swapped_for_any_clients_and_freed(daemon, client):
    size = client.publish("b", version(1)).resident_bytes["cpu:0"]
    mapping = client.open("b").map()
    array = mapping["b"].numpy()
    with client.allocate(100), daemon.connect() as other:
        for value in (2, 3):
            client.publish("b", version(value))
        mapping.remap(other.open("b"))
    assert (array == -3).all()
    wait_until(lambda: client.usage().used_bytes == size)
    client.unpublish("b")
    mapping.release()
    with pytest.raises(gpumemd.UnknownHandleError, match="released"):
        mapping["b"]
    assert (array == -3).all()


@pytest.mark.parametrize("asleep", [False, True])
def test_another_layout_is_refused_and_the_mapping_stays_as_it_was(client, asleep):
    first = client.publish("b", version(1))
    mapping = client.open("b").map()
    array = mapping["w"].numpy()
    if asleep:
        mapping.unmap()
    same = version(2)
    transposed = client.upload_tensor(np.zeros((3, 2), np.int32)).permute(1, 0)
    for fault, tensors in [
        ('"b" is missing', {"w": same["w"], "none": same["none"]}),
        ('"x" is not in the mapping', same | {"x": b""}),
        (r'"w" has shape \[3, 2\]', same | {"w": same["w"].T}),
        ('"w" is F32', same | {"w": np.zeros((2, 3), np.float32)}),
        (r"strides \[1, 2\]", same | {"w": transposed}),
        ("is on cpu:1", same | {"b": client.upload_tensor(same["b"], device="cpu:1")}),
    ]:
        client.publish("other", tensors)
        with pytest.raises(LayoutMismatchError, match=fault):
            mapping.remap(client.open("other"))
        assert (mapping.mapped, mapping.info.version) == (not asleep, first.version)
    client.unpublish("other")
    if asleep:
        mapping.remap()
    client.unpublish("b")
    assert (array == 1).all()


def test_a_small_version_fits_in_whatever_order_it_was_published(client):
    client.publish("b", version(1))
    mapping = client.open("b").map()
    client.publish("b", dict(reversed(version(2).items())))
    mapping.remap()
    client.unpublish("b")
    for name, expected in version(2).items():
        assert (mapping[name].numpy() == expected).all()


def test_versions_fit_in_whatever_order_they_name_their_blocks(client):
    def publish(**values):
        buffers = {name: client.upload(bytes([n]), dedicated=True) for name, n in values.items()}
        client.publish("b", buffers | {"empty": Tensor(client.allocate(2 * MIB), "u1", [0])})

    publish(x=1, y=2)
    mapping = client.open("b").map()
    x, y = (mapping[name].numpy() for name in "xy")
    publish(y=4, x=3)
    mapping.remap()
    client.unpublish("b")
    assert (x[0], y[0]) == (3, 4)


@pytest.mark.parametrize("copy", [False, True])
def test_small_bundles_share_a_block(client, copy):
    for number in range(100):
        client.publish(f"b{number}", {"x": np.full(4, number)}, copy=copy)
    usage = client.usage()
    assert usage.reserved_bytes - usage.staging_bytes == 2 * MIB
    for number in range(100):
        assert (client.open(f"b{number}")["x"].numpy() == number).all()
        client.unpublish(f"b{number}")


@pytest.mark.parametrize("copy", [False, True])
def test_a_small_bundle_remaps_wherever_its_versions_lie(daemon, client, copy):
    with daemon.connect() as follower:
        client.publish("neighbour", {"x": b"1"})
        client.publish("b", version(0), copy=copy)
        mappings = [each.open("b").map() for each in (client, follower)]
        arrays = [mapping["w"].numpy() for mapping in mappings]
        for value in range(1, 30):
            client.publish("neighbour", {"x": bytes(300 * value)})
            client.publish("b", version(value), copy=copy)
            for mapping, array in zip(mappings, arrays, strict=True):
                if value % 3 == 0:
                    mapping.unmap()
                mapping.remap()
                assert (array == value).all()
    for name in ("b", "neighbour"):
        client.unpublish(name)


def test_a_version_that_keeps_a_part_of_another_small_bundle_remaps(client):
    client.publish("base", {"x": b"x"})
    base = client.open("base")["x"]
    client.publish("b", {"base": base, "head": b"0"})
    mapping = client.open("b").map()
    arrays = [mapping[name].numpy() for name in ("base", "head")]
    for head in (b"1", b"2", b"3"):
        client.publish("b", {"base": base, "head": head})
        mapping.remap()
        assert [array.tobytes() for array in arrays] == [b"x", head]
    for name in ("b", "base"):
        client.unpublish(name)


def test_many_small_buffers_are_mapped_as_one_block(client):
    client.publish("b", {str(n): client.upload(bytes([n])) for n in range(100)})
    addresses = [mapping.data_ptr for mapping in client.open("b").map().values()]
    client.unpublish("b")
    assert max(addresses) - min(addresses) < 2 * MIB


def test_a_bundle_moves_unless_mapped_and_its_buffers_follow(client, remote):
    published = client.publish("b", version(1))
    own, others = client.open("b")["w"], remote.open("b")["w"]
    with own.map(), pytest.raises(gpumemd.BusyError):
        client.move("b", "cpu:1")
    with pytest.raises(gpumemd.VersionMismatchError):
        client.move("b", "cpu:1", expected_version=published.version + 1)
    moved = client.move("b", "cpu:1", expected_version=published.version)
    assert (moved.version, moved.moved, list(moved.resident_bytes)) == (
        published.version,
        True,
        ["cpu:1"],
    )
    assert own.device == own.map().device == "cpu:1"
    assert others.buffer.to("cpu:0").describe().device == "cpu:0"
    assert not remote.move("b").moved
    assert own.map().device == "cpu:0"
    assert (own.numpy() == 1).all()
    client.unpublish("b")


def test_200_000_tensors_map_with_few_descriptors_and_no_padding(daemon):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        client, count = gpumemd.connect(), 200_000
        whole = client.upload_tensor(np.arange(count))
        client.publish("b", {str(i): whole[i] for i in range(count)}, copy=True)
        del whole
        mapping = client.open("b").map()
        client.unpublish("b")
        print(all(mapping[str(i)].numpy() == i for i in range(0, count, 97)), len(mapping))
        print(client.usage().used_bytes <= count * 256)
    """
    assert run(source, address=daemon.address).split() == ["True", "200000", "True"]
