"""What safetensors and NumPy write goes in by `load`, and they read what `get` gives back."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from control import Control
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from programs import Daemon
from safetensors.numpy import save, save_file

NUMPY_TYPES = "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8".split()  # noqa: SIM905
OTHER_TYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]

examples = settings(
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
names = st.text(max_size=12).filter(lambda name: name != "__metadata__")


@st.composite
def arrays(draw, dtypes=(*NUMPY_TYPES, *OTHER_TYPES)):
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    shape = draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    size = int(np.prod(shape)) * dtype.itemsize
    data = random.integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    return data.view(dtype).reshape(shape)


class Loader:
    def __init__(self, address, root, flags):
        self.ctl, self.root, self.flags = Control(address), root, flags

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.root))

    def load(self, path, **options):
        return self.ctl("load", "x", path, *self.flags, **options)

    def round_trip(self, path, ending):
        self.load(path)
        self.ctl("get", "x", self.root / f"out.{ending}")
        return self.root / f"out.{ending}"


@pytest.fixture(scope="module", params=["daemon", "upload"])
def loader(request):
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        upload = request.param == "upload"
        flags = ["--listen=127.0.0.1:0"] if upload else [f"--listen=unix:{root}/s"]
        with Daemon("--backend=cpu", *flags, f"--model-root={root}") as daemon:
            yield Loader(daemon.addresses[0], Path(root), ["--upload"] if upload else [])
            assert daemon.stop() == 0


def tensors_in(data):
    return dict(safetensors.deserialize(data))


@examples
@given(st.dictionaries(names, arrays(), max_size=6), st.dictionaries(names, st.text(), max_size=3))
def test_safetensors_come_back_equal_and_aligned(loader, tensors, metadata):
    path = loader.folder() / "in.safetensors"
    save_file(tensors, path, metadata or None)
    out = loader.round_trip(path, "safetensors")
    assert tensors_in(out.read_bytes()) == tensors_in(path.read_bytes())
    with safetensors.safe_open(out, "numpy") as file:
        assert (file.metadata() or {}) == metadata

    length = int.from_bytes(out.read_bytes()[:8], "little")
    header = json.loads(out.read_bytes()[8 : 8 + length])
    for name, array in tensors.items():
        assert (8 + length + header[name]["data_offsets"][0]) % array.itemsize == 0


@examples
@given(st.dictionaries(names, st.tuples(arrays(), st.integers(1, 3)), min_size=1, max_size=6))
def test_shards_come_back_as_one_file(loader, placed):
    folder = loader.folder()
    weight_map = {name: f"part-{shard}.safetensors" for name, (_, shard) in placed.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    decoy = np.array([-1.0])
    for shard in (1, 2, 3):
        tensors = {name: array if at == shard else decoy for name, (array, at) in placed.items()}
        save_file(tensors, folder / f"part-{shard}.safetensors")
    expected = save({name: array for name, (array, _) in placed.items()})
    assert tensors_in(loader.round_trip(folder, "safetensors").read_bytes()) == tensors_in(expected)


@examples
@given(arrays([*NUMPY_TYPES, "c16"]), st.sampled_from("<>"), st.booleans(), st.integers(1, 3))
def test_npy_comes_back_equal(loader, array, order, transposed, version):
    array = array.T if transposed else array
    stored = array.byteswap().view(array.dtype.newbyteorder()) if order == ">" else array
    path = loader.folder() / "in.npy"
    with path.open("wb") as file:
        np.lib.format.write_array(file, stored, (version, 0))
    back = np.load(loader.round_trip(path, "npy"))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


@examples
@given(arrays(NUMPY_TYPES), st.booleans(), st.data())
def test_a_file_cut_anywhere_is_called_truncated(loader, array, as_npy, data):
    path = loader.folder() / "in.npy"
    np.save(path, array) if as_npy else save_file({"w": array}, path)
    whole = path.read_bytes()
    path.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    assert "truncated" in loader.load(path, status=1)


def test_a_large_big_endian_transpose_keeps_its_values(loader):
    array = np.random.default_rng(0).random((1501, 2003)).astype(">f8").T
    path = loader.folder() / "in.npy"
    np.save(path, array)
    assert np.array_equal(np.load(loader.round_trip(path, "npy")), array)


def test_dtypes_that_numpy_lacks_come_back(loader):
    bits = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8}
    header, size = {}, 0
    for dtype, width in bits.items():
        header[dtype] = {"dtype": dtype, "shape": [2, 4], "data_offsets": [size, size + width]}
        size += width
    text = json.dumps(header).encode()
    path = loader.folder() / "in"
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(size)))
    out = loader.round_trip(path, "safetensors")
    assert tensors_in(out.read_bytes()) == tensors_in(path.read_bytes())


def test_pickles_are_refused_by_name(loader):
    folder = loader.folder()
    np.save(folder / "objects.npy", np.array([{}]), allow_pickle=True)
    np.savez(folder / "archive.npz", np.zeros(1))
    np.zeros(1).dump(folder / "model.bin")
    assert "object arrays" in loader.load(folder / "objects.npy", status=1)
    assert ".npz" in loader.load(folder / "archive.npz", status=1)
    assert "a pickle" in loader.load(folder / "model.bin", status=1)
    assert "save_torch_state_dict(" in loader.load(folder / "model.bin", status=1)
    assert "only pickles" in loader.load(folder, status=1)


def test_200_000_tensors_come_back(loader):
    if loader.flags:
        pytest.skip("the same parser and writer run without --upload")
    values = np.arange(200_000, dtype=np.int32)
    header = {
        f"t{i}": {"dtype": "I32", "shape": [], "data_offsets": [4 * i, 4 * i + 4]}
        for i in range(len(values))
    }
    text = json.dumps(header).encode()
    path = loader.folder() / "in"
    path.write_bytes(len(text).to_bytes(8, "little") + text + values.tobytes())
    back = safetensors.deserialize(loader.round_trip(path, "safetensors").read_bytes())
    assert len(back) == len(values)
    assert all(int.from_bytes(t["data"], "little") == int(name[1:]) for name, t in back)
