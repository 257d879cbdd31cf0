"""Views, copies and shards of tensors, against NumPy."""

import mmap

import numpy as np
import pytest
from support import MIB

import gpumemd
from gpumemd import Dtype, InvalidArgumentError, ShardedTensor, Tensor, _tensor

pytestmark = pytest.mark.gpumemd(arguments=["--cpu-devices=2"])

DTYPES = [np.uint8, np.int16, np.uint32, np.int64, np.complex128]


def random_array(rng, shape, dtype=None):
    return rng.integers(1, 250, shape).astype(dtype or DTYPES[rng.integers(len(DTYPES))])


def random_shape(rng, least_rank=0):
    extents = [0, 1, 2, 3, 5, 8, 13]
    odds = [0.02, 0.1, 0.1, 0.2, 0.2, 0.2, 0.18]
    return tuple(rng.choice(extents, rng.integers(least_rank, 5), p=odds).tolist())


def random_key(rng, shape):
    def bound(extent):
        return int(rng.integers(-extent - 2, extent + 3)) if rng.random() < 0.3 else None

    def entry(extent):
        if extent and rng.random() < 0.2:
            return rng.integers(-extent, extent)
        return slice(bound(extent), bound(extent), int(rng.choice([1, 1, 2, 3, -1, -2])))

    key = [entry(extent) for extent in shape]
    start = rng.integers(len(key) + 1)
    key[start : start + rng.integers(2)] = [...]  # Keeps NumPy's result an array.
    if rng.random() < 0.2:
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


def random_view(rng, tensor, array):
    for _ in range(rng.integers(1, 3)):
        key = random_key(rng, array.shape)
        axes = rng.permutation(array[key].ndim)
        tensor, array = tensor[key].permute(axes), array[key].transpose(axes)
    return tensor, array


def assert_same(tensor, array):
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.fixture
def devices(client):
    return [device.id for device in client.list_devices()]


def test_random_views_are_numpys(client):
    rng = np.random.default_rng(1)
    for _ in range(30):
        array = random_array(rng, random_shape(rng))
        tensor = client.upload_tensor(array, device="cpu")
        memory = tensor.buffer.map().numpy()
        for _ in range(100):
            view, expected = random_view(rng, tensor, array)
            strides = [step * array.itemsize for step in view.strides]
            seen = np.ndarray(view.shape, array.dtype, memory, view.offset, strides)
            assert (seen.shape, seen.tobytes()) == (expected.shape, expected.tobytes())
            assert view.is_contiguous() == expected.flags.c_contiguous


@pytest.mark.parametrize("scratch_bytes", [256, MIB])
def test_random_views_are_read_and_written_and_nothing_between(
    client, devices, monkeypatch, scratch_bytes
):
    monkeypatch.setattr(_tensor, "SCRATCH_BYTES", scratch_bytes)
    rng = np.random.default_rng(scratch_bytes)
    for round_ in range(100):
        array = random_array(rng, random_shape(rng))
        tensor = client.upload_tensor(array, device=rng.choice(devices))
        view, expected = random_view(rng, tensor, array)
        assert_same(view, expected)
        packed = view.contiguous()
        assert (packed is view, packed.device) == (view.is_contiguous(), view.device)
        assert (
            packed.buffer.download(offset=packed.offset, size=packed.nbytes) == expected.tobytes()
        )

        new = np.asarray(random_array(rng, expected.shape[::-1], array.dtype))
        if round_ % 2:
            source = client.upload_tensor(new, device=rng.choice(devices))
            view[...] = source.permute(reversed(range(new.ndim)))
        else:
            view[...] = new.T
        expected[...] = new.T
        assert_same(tensor, array)


def test_random_tensors_are_sharded_resharded_and_gathered(client, devices):
    rng = np.random.default_rng(2)
    for _ in range(60):
        array = random_array(rng, random_shape(rng, least_rank=1))
        current = client.upload_tensor(array, device=rng.choice(devices))[::-1]
        array = array[::-1]
        for _ in range(2):
            axis = int(rng.integers(-array.ndim, array.ndim))
            where = rng.choice(devices, rng.integers(1, 5)).tolist()
            cut = current.shard if isinstance(current, Tensor) else current.reshard
            current = cut(axis, where)
            block = -(-array.shape[axis] // len(where))
            parts = np.split(array, [block * n for n in range(1, len(where))], axis)
            assert (current.devices, current.shape) == (where, array.shape)
            for shard, part in zip(current.shards, parts, strict=True):
                assert shard.buffer.download() == part.tobytes()
        assert_same(current, array)
        assert_same(current.gather(rng.choice(devices)), array)


def test_any_tensors_that_agree_are_shards_of_one(client):
    array = np.arange(60).reshape(6, 10)
    parts = [client.upload_tensor(part.T).permute(1, 0) for part in np.split(array, [1, 7], 1)]
    sharded = ShardedTensor(parts, -1)
    assert_same(sharded.reshard(0), array)
    sharded.copy_from(-array)
    assert_same(sharded.gather(), -array)
    with pytest.raises(InvalidArgumentError, match=r"shard 1 is I64\[6, 6\].*axis 0"):
        ShardedTensor(parts, 0)


@pytest.mark.parametrize("rows", [2, 1], ids=["equal", "unequal"])
def test_shards_are_written_on_streams_in_any_order(client, rows):
    array = np.arange(12).reshape(4, 3)
    places = {"cpu:1": rows, "cpu:0": 4 - rows}
    parts = [client.allocate_tensor((n, 3), array.dtype, device=on) for on, n in places.items()]
    sharded, source = ShardedTensor(parts, 0), client.upload_tensor(array, device="cpu:0")
    streams = [client.create_stream(device=device) for device in ("cpu:0", "cpu:1")]
    with pytest.raises(InvalidArgumentError, match=r"one on each of \['cpu:0', 'cpu:1'\]"):
        sharded.copy_from(source, streams=streams[:1])
    with pytest.raises(InvalidArgumentError, match="default streams"):
        sharded.copy_from(array, streams=streams)
    sharded.copy_from(source, streams=streams, wait=True)
    assert_same(sharded, array)


def test_tensors_can_be_pinned_or_have_a_block_of_their_own(client):
    def both(**flags):
        return client.allocate_tensor(3, "u1", **flags), client.upload_tensor(b"abc", **flags)

    assert [tensor.buffer.pinned for tensor in both(pinned=True)] == [True, True]
    tensors = [*both(device="cpu", dedicated=True), *both(device="cpu", dedicated=True)]
    assert [tensor.map().data_ptr % mmap.PAGESIZE for tensor in tensors] == [0] * 4


@pytest.mark.gpumemd(memory_limit="20MiB")
def test_a_slice_downloads_only_its_bytes_in_bounded_scratch(remote, monkeypatch):
    monkeypatch.setattr(_tensor, "SCRATCH_BYTES", MIB)
    array = random_array(np.random.default_rng(3), (4096, 4096), np.uint8)
    tensor, seen = remote.upload_tensor(array), []
    sliced = tensor[:, ::2].numpy(progress=lambda done, total: seen.append(done))
    np.testing.assert_array_equal(sliced, array[:, ::2])
    assert seen == [n * MIB for n in range(1, 9)]
    usage = remote.usage()
    assert usage.tenants["default"].transferred_bytes["download"] == sliced.nbytes
    assert usage.staging_bytes == 0


@pytest.mark.gpumemd(memory_limit="2MiB", backend="cpu")
def test_a_slice_of_a_full_device_downloads_too(client):
    array = random_array(np.random.default_rng(4), (1024, 2048), np.uint8)
    assert_same(client.upload_tensor(array, device="cpu:1")[:, 5], array[:, 5])


def test_copies_follow_a_bundle_that_another_client_has_moved(client, remote):
    array = np.arange(12).reshape(3, 4)
    client.publish("b", {"x": array})
    first, second, third = (client.open("b")["x"][:, ::2] for _ in range(3))
    remote.move("b", "cpu:1")
    client.unpublish("b")
    assert first.contiguous().device == "cpu:1"
    assert_same(second, array[:, ::2])
    assert_same(third.shard(0, ["cpu:0", "cpu:1"]), array[:, ::2])


def test_packed_dtypes_are_cut_and_copied_in_whole_bytes(client):
    packed = Tensor(client.upload(b"abcdef"), Dtype.F4, (3, 4))
    assert packed[1:].clone().buffer.download() == b"cdef"
    for refused in (
        lambda: packed[:, :2],
        lambda: packed[0, 1:3],
        lambda: packed.shard(0, ["cpu"]),
    ):
        with pytest.raises(InvalidArgumentError, match="F4"):
            refused()


def test_mistakes_are_named_and_leave_nothing_behind(client):
    tensor = client.allocate_tensor((2, 3), np.int32)
    for kind, fault, mistake in [
        (IndexError, "index 2 is out of range for axis 0", lambda: tensor[2]),
        (IndexError, "too many", lambda: tensor[0, 0, 0]),
        (IndexError, "one Ellipsis", lambda: tensor[..., ...]),
        (TypeError, "not list", lambda: tensor[[0]]),
        (TypeError, "not bool", lambda: tensor[True]),
        (ValueError, "zero", lambda: tensor[::0]),
        (InvalidArgumentError, "each of 2 axes once", lambda: tensor.permute(0, -2)),
        (InvalidArgumentError, "no axis 2", lambda: tensor.shard(2, ["cpu"])),
        (InvalidArgumentError, "one name for each", lambda: tensor.shard(0, "cpu")),
        (gpumemd.UnknownDeviceError, "cpu:9", lambda: tensor.shard(0, ["cpu", "cpu:9"])),
        (InvalidArgumentError, r"F64\[2, 3\] into I32", lambda: tensor.copy_from(np.ones((2, 3)))),
        (InvalidArgumentError, r"I32\[3\] into I32\[2, 3\]", lambda: tensor.copy_from(tensor[0])),
        (InvalidArgumentError, "overlap", lambda: tensor.copy_from(tensor[::-1])),
    ]:
        with pytest.raises(kind, match=fault) as raised:
            mistake()
        assert client.usage().used_bytes == tensor.nbytes, raised
