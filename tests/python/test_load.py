"""Loading checkpoints. The daemon's reader and the client's own must agree on every file."""

import contextlib
import gc
import json
import os
import pickle
import signal
import struct
import threading
import tracemalloc

import numpy as np
import pytest
from support import MIB, paused, random_bytes

import gpumemd
from gpumemd import BadFileError, Dtype, UnknownFileError
from gpumemd._protocol import message

save_file = pytest.importorskip("safetensors.numpy").save_file


@pytest.fixture
def root(daemon):
    return daemon.model_root


@pytest.fixture(params=[False, True], ids=["by-the-daemon", "uploaded"])
def upload(request):
    return request.param


@pytest.fixture
def load(client, upload):
    def load(path, **options):
        client.load("m", path, upload=upload, **options)
        bundle = client.open("m")
        client.unpublish("m")
        return bundle

    return load


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(begin, end, dtype="U8", shape=None, **more):
    shape = [end - begin] if shape is None else shape
    return {"data_offsets": [begin, end], "shape": shape, "dtype": dtype, **more}


def npy(header, data=b"", version=b"\x01\x00"):
    return b"\x93NUMPY" + version + struct.pack("<H", len(header)) + header.encode() + data


def values(bundle):
    return {name: tensor.numpy().tolist() for name, tensor in bundle.items()}


def write_shards(folder, **shards):
    """Each shard is a dict of names to numbers."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard, tensors in shards.items():
        arrays = {name: np.array([value]) for name, value in tensors.items()}
        save_file(arrays, folder / f"{shard}.safetensors", {"shard": shard})


def write_index(folder, **weight_map):
    index = {"weight_map": {name: f"{shard}.safetensors" for name, shard in weight_map.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_file_of_the_reference_library_loads(root, load):
    arrays = {
        "matrix": np.random.default_rng(0).random((33, 7), np.float32),
        "scalar": np.array(-5, np.int64),
        "empty": np.empty((0, 3), np.float16),
        'any "text"\n\N{SNOWMAN}': np.array([True, False]),
    }
    save_file(arrays, root / "m.safetensors", {"kept": "file", "replaced": "file"})
    bundle = load(root / "m.safetensors", metadata={"replaced": "caller"})
    assert bundle.metadata == {"kept": "file", "replaced": "caller"}
    assert bundle.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(bundle[name].numpy(), array, strict=True)
        assert bundle[name].offset % 256 == 0


@pytest.mark.parametrize("metadata", [None, {}])
def test_all_that_the_format_allows_loads(root, load, metadata):
    header = {
        "unaligned": entry(1, 5, "I32", [], unknown=[{}]),
        "__metadata__": metadata,
        "first": entry(0, 1),
        "none": entry(1, 1, "F64", [0]),
        "nothing": entry(1, 1, "BF16", [2, 0]),
        "packed": entry(5, 8, "F6_E2M3", [4]),
    }
    text = b" " + json.dumps(header).encode() + b"  "
    (root / "blob").write_bytes(safetensors(text, b"\x07\x01\x01\x00\x00abc"))
    bundle = load(root / "blob")
    assert list(bundle) == ["first", "none", "nothing", "packed", "unaligned"]
    assert (bundle["unaligned"].numpy(), bundle["packed"].dtype) == (257, Dtype.F6_E2M3)
    assert bundle["packed"].buffer.download(offset=bundle["packed"].offset, size=3) == b"abc"
    (root / "blob").write_bytes(safetensors({}))
    assert len(load(root / "blob")) == 0


def test_any_numeric_npy_file_loads(root, load):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid.T.astype("f2"), grid.astype(">i4"), (grid * 1j).astype(">c16"), grid > 3]
    arrays += [np.array(2.5), np.empty((0, 2), "u2")]
    for array, version in zip(arrays, [(1, 0), (2, 0), (3, 0)] * 2, strict=True):
        with (root / "a.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version)
        expected = array.astype(array.dtype.newbyteorder("<"))
        np.testing.assert_array_equal(load(root / "a.npy")["data"].numpy(), expected, strict=True)
    (root / "a.npy").write_bytes(npy("{'shape':(2L,),'fortran_order':False,'descr':'u1'}", b"ab"))
    assert values(load(root)) == {"data": [97, 98]}


def test_an_index_decides_where_each_tensor_comes_from(root, load):
    write_shards(root, b={"x": 1, "y": 2}, a={"x": 3, "z": 4, "unlisted": 5})
    write_index(root, x="b", y="b", z="a")
    bundle = load(root)
    assert list(values(bundle).items()) == [("x", [1]), ("y", [2]), ("z", [4])]
    assert bundle.metadata == {"shard": "a"}
    write_index(root, x="b", lost="a")
    with pytest.raises(BadFileError, match=r"a\.safetensors.*lacks tensor .lost"):
        load(root)
    write_index(root, x="absent")
    with pytest.raises(UnknownFileError, match=r"absent\.safetensors"):
        load(root)


INDEX = '{\n  "metadata": {"by": "Zoë"},\n  "weight_map": {"x": "a.safetensors"}\n}\n'


def test_an_index_loads_as_editors_save_it(root, load):
    write_shards(root, a={"x": 1})
    for contents in [
        INDEX.encode("utf-8-sig"),
        ("\n" + INDEX).replace("\n", "\r\n").encode("utf-8-sig"),
        (" " * 100 + INDEX).encode(),
        INDEX.replace('"Zoë"', "[NaN, Infinity]").encode(),
    ]:
        (root / "model.safetensors.index.json").write_bytes(contents)
        assert values(load(root)) == {"x": [1]}, contents


def test_an_unreadable_index_is_named_with_its_cause(root, load):
    wide = ["utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    for contents, cause in [
        *((INDEX.encode(encoding), "UTF-16 or UTF-32.*saved as UTF-8") for encoding in wide),
        (INDEX.encode("cp1252"), "not UTF-8"),
        (INDEX[:20].encode(), "JSON"),
        (INDEX[:20].encode() + bytes(50), "byte 20 is zero, so it is damaged"),
        (bytes(70), "did not finish"),
        (b"<<<<<<< HEAD\n" + INDEX.encode(), "begins with .*<<<<<<< HEAD"),
        (INDEX[1:].encode(), "JSON index: it begins with .*metadata"),
    ]:
        (root / "model.safetensors.index.json").write_bytes(contents)
        with pytest.raises(BadFileError, match=rf"index\.json.*{cause}"):
            load(root)


def test_a_revision_is_read_as_shells_write_it(root, load):
    write_shards(root / "snapshots/abc", model={"x": 1})
    (main := root / "refs/main").parent.mkdir()
    main.write_text("abc \r\n", "utf-8-sig")
    assert values(load(root)) == {"x": [1]}
    for text, encoding, cause in [("abc", "utf-16", "UTF-16"), ("../a", "utf-8", "not a revision")]:
        main.write_text(text, encoding)
        with pytest.raises(BadFileError, match=f"refs/main.*{cause}"):
            load(root)


def test_a_hugging_face_cache_loads_and_a_snapshot_alone_is_explained(root, load):
    write_shards(root / "blobs", old={"x": 1}, new={"x": 2})
    for revision in ("old", "new"):
        (root / "snapshots" / revision).mkdir(parents=True)
        link = root / "snapshots" / revision / "model.safetensors"
        link.symlink_to(f"../../blobs/{revision}.safetensors")
    assert values(load(root / "snapshots/old")) == {"x": [1]}
    with pytest.raises(UnknownFileError, match="name one of the snapshots"):
        load(root)
    (root / "refs").mkdir()
    (root / "refs/main").write_text("new\n")
    assert values(load(root)) == {"x": [2]}
    (root / "blobs/new.safetensors").unlink()
    with pytest.raises(UnknownFileError, match=r"dangling.*blobs/"):
        load(root)


def test_a_cache_with_shared_blobs_loads_and_a_model_without_them_is_explained(root, load):
    model = root / "models--org--name"
    write_shards(root / "blobs/12", shared={"x": 1})
    for link, target in [
        ("blobs/etag", "../../blobs/12/shared.safetensors"),
        ("snapshots/abc/model.safetensors", "../../blobs/etag"),
    ]:
        (model / link).parent.mkdir(parents=True)
        (model / link).symlink_to(target)
    assert values(load(model)) == {"x": [1]}
    (root / "blobs").rename(root / "elsewhere")
    with pytest.raises(UnknownFileError, match=r"dangling.*blobs/12/shared.*the whole cache"):
        load(model)


BAD_FILES = {
    "empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "pickle": pickle.dumps({"x": 1}),
    "zip archive": b"PK\x03\x04" + b"x" * 60,
    "no weight_map": b'{"architectures": []}',
    "not a safetensors": struct.pack("<Q", 100_000_001) + b"{}",
    "truncated": safetensors({"x": entry(0, 4)}, b"abc"),
    "trailing": safetensors({"x": entry(0, 1)}, b"ab"),
    "hole": safetensors({"x": entry(1, 2)}, b"ab"),
    "overlap": safetensors({"x": entry(0, 2), "y": entry(1, 2)}, b"ab"),
    "takes 4 bytes": safetensors({"x": entry(0, 1, "F32", [1])}, b"a"),
    "C128": safetensors({"x": entry(0, 16, "C128", [1])}, bytes(16)),
    "tensor .negative": safetensors({"negative": entry(0, 0, "U8", [-1, 0])}),
    "tensor .huge": safetensors({"huge": entry(0, 0, "U8", [1 << 62, 1 << 62, 0])}),
    "tensor .half": safetensors({"half": entry(0, 0, "F4", [1])}),
    "tensor .bare": safetensors({"bare": {"dtype": "U8"}}),
    "twice": safetensors(b'{"__metadata__":{},"__metadata__":{}}'),
    "__metadata__": safetensors({"__metadata__": {"a": 1}}),
    "(?i)utf-8": safetensors(b'{"__metadata__":{"a":"\\ud800"}}'),
    "object arrays": npy("{'descr':'|O','fortran_order':False,'shape':()}"),
    "structured": npy("{'descr':[('a','u1')],'fortran_order':False,'shape':()}", b"a"),
    "unknown version": npy("{} ", version=b"\x04\x00"),
    "header": npy("{'descr':'u1','shape':print(1)}"),
    "is truncated": npy("{'descr':'<f8','fortran_order':False,'shape':(2,)}", bytes(15)),
}


def test_a_bad_file_is_named_with_its_fault_and_changes_nothing(client, root, upload):
    before = client.publish("m", {})
    for fault, contents in BAD_FILES.items():
        (root / "bad.safetensors").write_bytes(contents)
        with pytest.raises(BadFileError, match=fault) as raised:
            client.load("m", root / "bad.safetensors", upload=upload)
        assert "bad.safetensors" in str(raised.value)
    assert client.list() == [before]


def test_a_folder_without_one_checkpoint_says_what_it_holds(root, load):
    for names, kind, fault in [
        (["config.json"], UnknownFileError, "config.json"),
        (["pytorch_model.bin"], BadFileError, "pickles"),
        (["a.safetensors", "b.safetensors"], BadFileError, "several"),
        (["m-00001-of-00002.safetensors"], UnknownFileError, "index"),
    ]:
        (folder := root / names[0].replace(".", "_")).mkdir()
        for name in names:
            (folder / name).touch()
        with pytest.raises(kind, match=fault):
            load(folder)
    os.mkfifo(root / "pipe")
    with pytest.raises(BadFileError, match="regular file"):
        load(root / "pipe")
    with pytest.raises(UnknownFileError, match="missing"):
        load(root / "missing")


def test_a_failed_load_does_not_keep_its_callers_buffers(client, root, upload):
    def fail():
        with contextlib.suppress(UnknownFileError):
            buffer = client.allocate(MIB)
            client.load("m", root / "missing", upload=upload)
            return buffer

    gc.disable()
    try:
        assert fail() is None
        assert client.usage().used_bytes == 0
    finally:
        gc.enable()


def test_an_unexpected_version_is_refused(client, root, upload):
    np.save(root / "a.npy", np.ones(1))
    first = client.load("m", root, upload=upload, expected_version=gpumemd.ABSENT).bundle
    with pytest.raises(gpumemd.VersionMismatchError):
        client.load("m", root, upload=upload, force=True, expected_version=gpumemd.ABSENT)
    second = client.load("m", root, upload=upload, force=True, expected_version=first.version)
    assert not second.reused
    client.unpublish("m", expected_version=second.bundle.version)


def test_the_daemon_reads_only_beneath_its_roots_and_only_what_changed(client, root, tmp_path):
    np.save(root / "a.npy", np.ones(1))
    first, again = (client.load("m", "a.npy") for _ in range(2))
    assert (first.reused, first.bundle.source_path) == (False, "a.npy")
    assert (again.reused, again.bundle) == (True, first.bundle)
    np.save(root / "a.npy", np.zeros(1))
    assert client.load("m", "a.npy").bundle.version != first.bundle.version
    client.unpublish("m")
    np.save(tmp_path / "a.npy", np.ones(1))
    with pytest.raises(gpumemd.PermissionDeniedError, match="model roots"):
        client.load("m", tmp_path / "a.npy")


def test_a_file_that_is_rewritten_through_a_mapping_is_loaded_anew(client, root, upload):
    values = np.lib.format.open_memmap(root / "a.npy", "w+", np.int32, (1000,))
    for value in range(3):
        values[:] = value
        client.load("m", root, upload=upload)
        assert (client.open("m")["data"].numpy() == value).all()
    client.unpublish("m")


def test_an_upload_fits_the_mapping_of_the_daemons_own_load(client, root):
    rng = np.random.default_rng(0)
    arrays = {f"t{i}": rng.integers(1, 256, rng.choice([0, 5, 256, 2000]), "u1") for i in range(99)}
    save_file(arrays, root / "m.safetensors")
    client.load("m", root, device="cpu")
    image = client.open("m")["t0"].buffer.download()
    mapping = client.open("m").map()
    client.load("m", root, device="cpu", upload=True)
    assert client.open("m")["t0"].buffer.download() == image
    mapping.remap()
    client.unpublish("m")
    assert all((mapping[name].numpy() == array).all() for name, array in arrays.items())


def test_an_upload_over_the_network_takes_bounded_memory(daemon, tmp_path):
    remote = gpumemd.connect(daemon.tcp_address, connections=1)
    data = np.frombuffer(random_bytes(40 * MIB + 8), ">u8")
    np.save(tmp_path / "a.npy", data)
    remote.load("m", tmp_path, upload=True)  # A process's first transfer also tunes malloc.
    tracemalloc.start()
    try:
        remote.load("m", tmp_path, upload=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * MIB
    assert (remote.open("m")["data"].numpy() == data).all()
    remote.unpublish("m")


def test_progress_ends_with_the_total(root, load):
    np.save(root / "a.npy", np.ones(MIB))
    seen = []
    load(root, progress=lambda done, total: seen.append((done, total)))
    assert seen == sorted(seen)
    assert seen.index((8 * MIB, 8 * MIB)) == len(seen) - 1


def test_a_file_that_changes_during_an_upload_is_not_published(client, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.ones(8))
    fill = client._connection.transfers.fill

    def fill_and_grow(*arguments):
        fill(*arguments)
        with (tmp_path / "a.npy").open("ab") as file:
            file.write(b"x")

    monkeypatch.setattr(client._connection.transfers, "fill", fill_and_grow)
    with pytest.raises(BadFileError, match="changed"):
        client.load("m", tmp_path, upload=True)
    assert (client.list(), client.usage().used_bytes) == ([], 0)


def test_ctrl_c_cancels_a_load(daemon, client, root, upload):
    header = safetensors({"x": entry(0, size := MIB if upload else 2048 * MIB)})
    with (root / "big.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)
    with pytest.raises(KeyboardInterrupt):
        client.load(
            "m", root, upload=upload, progress=lambda *_: signal.raise_signal(signal.SIGINT)
        )
    daemon.assert_nothing_in_use()
    assert client.list() == []


def test_a_load_of_a_paused_daemon_times_out(daemon):
    client = daemon.connect(timeout=1)
    with paused(daemon), pytest.raises(gpumemd.TimeoutError, match="did not answer"):
        client.load("m", "a.npy")


class SlowLoad:
    """Stands in for a Load call, and sends a message every 10 ms until it is cancelled."""

    def __init__(self, monkeypatch, client, replies):
        self._replies = replies
        self.cancelled = threading.Event()
        monkeypatch.setitem(client._lease.transport._stubs, ("Load", 0), lambda *_, **__: self)

    def __iter__(self):
        for fields in self._replies:
            if self.cancelled.wait(0.01):
                return
            yield message("LoadResponse", **fields).SerializeToString()

    def cancel(self):
        self.cancelled.set()


def test_a_load_whose_disk_does_not_answer_times_out_and_the_lease_goes_on(daemon, monkeypatch):
    with daemon.connect(timeout=1) as client:
        call = SlowLoad(monkeypatch, client, [{"done_bytes": 3, "total_bytes": 8}] * 3000)
        with pytest.raises(gpumemd.TimeoutError, match="stood still for 1 s, with 3 of 8 bytes"):
            client.load("m", "a.npy")
        assert call.cancelled.is_set()
        assert client.upload(b"again").download() == b"again"


def test_a_load_that_waits_for_its_turn_outlasts_the_timeout(daemon, monkeypatch):
    with daemon.connect(timeout=1) as client:
        SlowLoad(monkeypatch, client, [*[{"waiting": True}] * 120, {"bundle": {"version": 7}}])
        assert client.load("m", "a.npy").bundle.version == 7
