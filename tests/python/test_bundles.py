"""Publishing and opening."""

import numpy as np
import pytest
from support import MIB, run

import gpumemd
from gpumemd import Dtype, Tensor
from gpumemd._protocol import POOL


def test_a_bundle_outlives_its_maker(daemon, client):
    source = 'gpumemd.connect().publish("b", {"z": np.eye(2), "a": b"hi"}, metadata={"k": "v"})'
    run(source, address=daemon.address)
    with client.open("b") as bundle:
        assert (list(bundle), bundle.metadata, [bundle.info]) == (
            ["z", "a"],
            {"k": "v"},
            client.list(),
        )
        tensor = bundle["z"]
        assert (tensor.dtype, tensor.shape, tensor.strides) == (Dtype.F64, (2, 2), (2, 1))
        assert (tensor.numpy() == np.eye(2)).all()
        client.unpublish("b")
        assert bundle["a"].numpy().tobytes() == b"hi"
    assert client.usage().used_bytes == 0
    with pytest.raises(gpumemd.UnknownBundleError):
        client.open("b")


def test_versions_are_checked_and_holders_keep_theirs(any_client):
    first = any_client.publish("b", {"x": b"1"}, expected_version=gpumemd.ABSENT)
    held = any_client.open("b")
    with pytest.raises(gpumemd.VersionMismatchError):
        any_client.publish("b", {"x": b"2"}, expected_version=gpumemd.ABSENT)
    assert any_client.usage().used_bytes == 1
    second = any_client.publish("b", {}, expected_version=first.version)
    with pytest.raises(gpumemd.VersionMismatchError):
        any_client.unpublish("b", expected_version=first.version)
    assert not any_client.unpublish("b", expected_version=second.version).keeper_updated
    assert held["x"].numpy().tobytes() == b"1"


def test_resident_tensors_are_sealed_in_place_with_their_layouts(client):
    values = np.arange(12, dtype=np.int16)
    buffer = client.upload(values, device="cpu")
    backwards = Tensor(buffer, np.int16, (2, 3), strides=(-6, 2), offset=14)
    client.publish("b", {"bytes": buffer, "backwards": backwards})
    bundle = client.open("b")
    client.unpublish("b")
    expected = values.reshape(2, 6)[::-1, 1::2]
    assert (bundle["backwards"].numpy() == expected).all()
    assert (bundle["backwards"].map().numpy() == expected).all()
    assert client.usage().used_bytes == values.nbytes
    with pytest.raises(gpumemd.ReadOnlyError):
        buffer.memset(0)


def test_an_array_under_two_names_is_stored_once(client):
    weights = np.ones(MIB, np.uint8)
    info = client.publish("b", {"a": weights, "b": weights[:]}, device="cpu")
    client.unpublish("b")
    assert info.resident_bytes == {"cpu:0": MIB}


def test_many_tensors_share_one_buffer_and_map_at_once(client):
    count = 10_000
    client.publish("b", {f"t{i}": np.full(3, i) for i in range(count)}, device="cpu")
    mappings = client.open("b").map()
    client.unpublish("b")
    assert [mapping.numpy()[2] for mapping in mappings.values()] == list(range(count))
    assert client.usage().used_bytes <= count * 256


def test_bundles_and_their_mappings_equal_only_themselves(client):
    client.publish("b", {"x": b"1"}, device="cpu")
    first, second = client.open("b"), client.open("b")
    client.unpublish("b")
    mapping = first.map()
    assert mapping == mapping
    assert len({first, second, mapping, first}) == 3


def test_list_goes_through_all_pages(client):
    names = [f"a/{i:04}" for i in range(1001)]
    for name in [*names, "b"]:
        client.publish(name, {})
    assert [info.name for info in client.list("a/")] == names


def test_dtypes_are_those_of_the_protocol():
    values = POOL.FindEnumTypeByName("gpumemd.v1.Dtype").values
    expected = {value.name.removeprefix("DTYPE_"): value.number for value in values if value.number}
    assert {dtype.name: dtype.value for dtype in Dtype} == expected


def test_every_whole_byte_dtype_goes_there_and_back(client):
    pytest.importorskip("ml_dtypes")
    arrays = {d.name: np.array([1, 2]).astype(d.numpy()) for d in Dtype if d.bits >= 8}
    client.publish("b", arrays, device="cpu")
    bundle = client.open("b")
    client.unpublish("b")
    for name, values in arrays.items():
        assert bundle[name].dtype.name == name
        np.testing.assert_array_equal(bundle[name].numpy(), values, strict=True)
        np.testing.assert_array_equal(bundle[name].map().numpy(), values, strict=True)


def test_impossible_tensors_are_refused(client):
    buffer = client.allocate(8)
    for layout in ({"shape": (9,)}, {"shape": (2,), "strides": (-1,)}):
        with pytest.raises(gpumemd.OutOfRangeError):
            Tensor(buffer, Dtype.U8, **layout)
    for dtype, shape in ((Dtype.U8, (-1,)), (Dtype.F4, (3,)), ("U2", (1,))):
        with pytest.raises(gpumemd.InvalidArgumentError):
            Tensor(buffer, dtype, shape)
    with pytest.raises(gpumemd.UnsupportedError, match="F4"):
        Tensor(buffer, Dtype.F4, (16,)).numpy()
