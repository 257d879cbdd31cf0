"""A model's folder or GGUF files go in by `load`, and come back by `get`."""

import json
import struct

import gguf
import numpy as np
import pytest
from control import Control
from safetensors.numpy import load_file, save_file

import gpumemd


@pytest.fixture
def ctl(cpu_daemon):
    return Control(cpu_daemon.unix)


@pytest.fixture
def client(cpu_daemon):
    with gpumemd.connect(cpu_daemon.unix) as client:
        yield client


@pytest.fixture(params=["daemon", "gpumemctl", "python"])
def load(request, ctl, client):
    """Loads "m" in each of the three places that read files, and opens it."""

    def load(path):
        if request.param == "python":
            client.load("m", path, upload=True)
        else:
            ctl("load", "m", path, *["--upload"] * (request.param == "gpumemctl"))
        return client.open("m")

    return load


def write(folder, files):
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({key: np.array(value) for key, value in contents.items()}, path)
        else:
            is_bytes = isinstance(contents, bytes)
            path.write_bytes(contents if is_bytes else json.dumps(contents).encode())
    return folder


def read(folder):
    def contents(path):
        if path.suffix != ".safetensors":
            return path.read_bytes()
        return {name: array.tolist() for name, array in load_file(path).items()}

    return {str(p.relative_to(folder)): contents(p) for p in folder.rglob("*") if p.is_file()}


MODEL = {
    "config.json": {"model_type": "llama"},
    "generation_config.json": b'\xef\xbb\xbf{"eos_token_id": 2}\r\n',
    "tokenizer.model": bytes(range(256)),
    "additional_chat_templates/tools.jinja": b"",
    "model.safetensors": {"b": [1.0], "a": [2, 3]},
}
PIPELINE = {
    "model_index.json": {
        "_class_name": "Pipeline",
        "unet": ["diffusers", "UNet"],
        "text_encoder": ["transformers", "Encoder"],
        "scheduler": ["diffusers", "Scheduler"],
        "safety_checker": [None, None],
    },
    "unet/config.json": {"_class_name": "UNet"},
    "unet/diffusion_pytorch_model.safetensors": {"w": [1]},
    "text_encoder/config.json": {"model_type": "clip"},
    "text_encoder/model.safetensors": {"w": [2]},
    "scheduler/scheduler_config.json": {},
}

ROUTER = {
    "modules.json": [{"path": ""}],
    "router_config.json": {},
    "query_0/model.safetensors": {"w": [1]},
    "text_0/model.safetensors": {"w": [2]},
}


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (MODEL, ["a", "b"]),
        (PIPELINE, ["text_encoder/w", "unet/w"]),
        (ROUTER, ["query_0/w", "text_0/w"]),
    ],
)
def test_a_folder_comes_back_whole(cpu_daemon, ctl, load, tmp_path, files, names):
    folder = write(cpu_daemon.models / "m", files)
    expected = read(folder)
    write(folder, {"optimizer.pt": b"no part of the model", "onnx/model.onnx": b""})
    bundle = load(folder)
    assert (list(bundle), bundle.info.tensor_count) == (names, 2)
    assert bundle.files.keys() == files.keys()
    ctl("get", "m", tmp_path / "out")
    assert read(tmp_path / "out") == expected
    assert "not empty" in ctl("get", "m", tmp_path / "out", status=1)
    assert read(tmp_path / "out") == expected


def test_a_changed_config_makes_a_new_version(cpu_daemon, client):
    write(cpu_daemon.models / "m", MODEL)
    assert [client.load("m", "m").reused for _ in range(2)] == [False, True]
    write(cpu_daemon.models / "m", {"config.json": {"model_type": "gemma"}})
    assert not client.load("m", "m").reused
    assert b"gemma" in client.open("m").read_file("config.json")


def test_a_pipeline_that_lacks_a_component_is_refused(cpu_daemon, client):
    write(cpu_daemon.models / "m", {k: v for k, v in PIPELINE.items() if "unet" not in k})
    with pytest.raises(gpumemd.UnknownFileError, match='lacks the subfolder "unet"'):
        client.load("m", "m")


def test_the_layout_does_not_depend_on_the_shards(cpu_daemon, load):
    shards = {
        "config.json": MODEL["config.json"],
        "model.safetensors.index.json": {
            "weight_map": {"a": "2.safetensors", "b": "1.safetensors"}
        },
        "1.safetensors": {"b": [4.0]},
        "2.safetensors": {"a": [5, 6]},
    }
    mapping = load(write(cpu_daemon.models / "whole", MODEL)).map()
    array = mapping["a"].numpy()
    mapping.remap(load(write(cpu_daemon.models / "sharded", shards)))
    assert array.tolist() == [5, 6]


def test_files_stay_when_a_bundle_moves_and_must_stay_in_their_folder(client):
    client.publish("m", {"w": np.ones(3)}, files={"a/b.json": b"{}"})
    assert client.move("m", "cpu:1").resident_bytes.keys() == {"cpu:0", "cpu:1"}
    assert client.open("m").read_file("a/b.json") == b"{}"
    with pytest.raises(gpumemd.UnknownFileError, match=r"no file 'c\.json'"):
        client.open("m").read_file("c.json")
    for path in ("../up", "/root", "a//b", "", "a/./b"):
        with pytest.raises(gpumemd.InvalidArgumentError, match="path"):
            client.publish("m", {}, files={path: b""})


def write_gguf(path, **options):
    """Has a tensor of each type that the package knows."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_uint32("llama.block_count", 7)
    writer.add_float32("epsilon", 0.25)
    writer.add_array("tokenizer.ggml.tokens", ["a", "é"])
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        blocks = np.random.default_rng(kind).integers(0, 256, (3, 2 * block_bytes), np.uint8)
        writer.add_tensor(f"blk.{kind.name}", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("split_max_tensors", [0, 12], ids=["whole", "split"])
def test_gguf_loads_as_its_package_reads_it(cpu_daemon, ctl, load, tmp_path, split_max_tensors):
    folder = cpu_daemon.models / "m"
    folder.mkdir()
    write_gguf(folder / "m.gguf", split_max_tensors=split_max_tensors)
    files = sorted(folder.iterdir())
    expected = [tensor for file in files for tensor in gguf.GGUFReader(file).tensors]
    assert len(files) == (3 if split_max_tensors else 1)
    for path in (folder, files[-1]):
        bundle = load(path)
        assert bundle.keys() == {tensor.name for tensor in expected}
        assert (bundle.metadata["llama.block_count"], bundle.metadata["epsilon"]) == ("7", "0.25")
        for tensor in expected:
            found, kind = bundle[tensor.name], tensor.tensor_type
            assert found.numpy().tobytes() == tensor.data.tobytes()
            if gguf.GGML_QUANT_SIZES[kind][0] == 1:
                assert (found.dtype.name, found.shape) == (kind.name, (3, 2))
            else:
                assert bundle.metadata[f"gguf.type.{tensor.name}"] == kind.name
                assert (found.dtype.name, found.shape) == ("U8", tensor.data.shape)
    ctl("get", "m", f"{tmp_path}/")
    assert read(tmp_path) == read(folder)


def test_a_faulty_gguf_file_is_named(cpu_daemon, ctl):
    folder = cpu_daemon.models
    write_gguf(folder / "s.gguf", split_max_tensors=12)
    (folder / "s-00002-of-00003.gguf").unlink()
    assert "s-00002-of-00003.gguf" in ctl("load", "m", "s-00001-of-00003.gguf", status=4)
    write_gguf(path := folder / "m.gguf")
    whole = path.read_bytes()
    for data, cause in [
        (whole[:100], "truncated"),
        (whole[:-100], "truncated"),
        (b"GGUF" + struct.pack(">I", 3) + whole[8:], "big-endian"),
        (whole[:8] + struct.pack("<Q", 1 << 60) + whole[16:], "more than 1048576 tensors"),
    ]:
        path.write_bytes(data)
        assert cause in ctl("load", "m", path, status=1)
