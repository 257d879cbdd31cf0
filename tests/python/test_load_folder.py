"""Which files a folder means. The daemon's reader and the client's own must agree."""

import json

import numpy as np
import pytest

from gpumemd import BadFileError, UnknownFileError

save_file = pytest.importorskip("safetensors.numpy").save_file

pytestmark = pytest.mark.gpumemd(backend="cpu")

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
STEM = "diffusion_pytorch_model"
DIFFUSERS = f"{STEM}.safetensors"


@pytest.fixture(params=[False, True], ids=["by-the-daemon", "uploaded"])
def load(request, client):
    """Loads a folder, and returns the name of the file that its tensor came from."""

    def load(folder):
        client.load("m", folder, upload=request.param)
        bundle = client.open("m")
        client.unpublish("m")
        return bundle.metadata["file"]

    return load


@pytest.fixture
def folder_of(daemon):
    """Makes a new folder from names, and from pairs of a name and its bytes or JSON."""

    def folder_of(*files):
        folder = daemon.model_root / str(len(list(daemon.model_root.iterdir())))
        for file in files:
            name, contents = (file, b"") if isinstance(file, str) else file
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".safetensors"):
                save_file({"w": np.ones(1)}, folder / name, {"file": name})
            else:
                is_bytes = isinstance(contents, bytes)
                (folder / name).write_bytes(contents if is_bytes else json.dumps(contents).encode())
        return folder

    return folder_of


def index(name, shard):
    return name, {"weight_map": {"w": shard}}


def config(**fields):
    return "config.json", fields


def shard(stem, variant=""):
    return f"{stem}-00001-of-00002{variant}.safetensors"


def test_a_folder_means_what_its_library_takes_by_default(folder_of, load):
    fp16 = shard(STEM, ".fp16")
    for expected, *others in [
        (SINGLE, index(INDEX, shard("model")), shard("model")),
        (SINGLE, index(INDEX, "deleted.safetensors")),
        (SINGLE, "model.fp16.safetensors", "pytorch_model.bin", "adapter_model.safetensors"),
        (shard("model"), index(INDEX, shard("model")), "consolidated.safetensors"),
        (shard(STEM), index(f"{DIFFUSERS}.index.json", shard(STEM)), DIFFUSERS),
        (DIFFUSERS, f"{STEM}.fp16.safetensors", f"{STEM}.bin"),
        (DIFFUSERS, index(f"{DIFFUSERS}.index.fp16.json", fp16), fp16),
        (DIFFUSERS, index("other.safetensors.index.json", "a.safetensors"), "a.safetensors"),
        ("adapter_model.safetensors", "adapter_config.json", "optimizer.safetensors"),
    ]:
        assert load(folder_of(expected, *others)) == expected, others


def test_without_a_default_the_only_checkpoint_loads(folder_of, load):
    new, old = shard("model.fp16"), shard(STEM, ".fp16")
    for expected, *others in [
        ("consolidated.safetensors", "training_args.bin"),
        ("model.fp16.safetensors", index("model.safetensors.index.fp16.json", new)),
        (new, index("model.safetensors.index.fp16.json", new)),
        (old, index(f"{DIFFUSERS}.fp16.index.json", old)),
    ]:
        assert load(folder_of(expected, *others)) == expected, others


def test_the_config_decides_between_checkpoints(folder_of, load):
    named = config(transformers_weights="a.safetensors", limit=[0, float("inf")])
    for expected, *others in [
        ("a.safetensors", SINGLE, named),
        ("a.safetensors", SINGLE, ("config.json", json.dumps(named[1]).encode("utf-8-sig"))),
        ("sub/a.safetensors", SINGLE, config(transformers_weights="sub/a.safetensors")),
        (shard("model"), SINGLE, index(INDEX, shard("model")), config(transformers_weights=INDEX)),
        (SINGLE, "a.safetensors", config(transformers_weights=None)),
        (SINGLE, DIFFUSERS, config(model_type="llama")),
        (DIFFUSERS, SINGLE, config(_class_name="AutoencoderKL")),
    ]:
        assert load(folder_of(expected, *others)) == expected, others


def test_an_ambiguous_folder_is_refused_with_both_names(folder_of, load):
    fp16 = shard("model.fp16")
    for first, second, *others in [
        (SINGLE, DIFFUSERS),
        (SINGLE, "adapter_model.safetensors", "adapter_config.json"),
        (SINGLE, DIFFUSERS, "snapshots/1/model.safetensors"),
        ("pytorch_model.bin", "value_head.safetensors"),
        ("pytorch_model.bin.index.json", "model.fp16.safetensors"),
        (f"{STEM}.bin", f"{STEM}.fp16.safetensors"),
        ("adapter_model.bin", "embeddings.safetensors", "adapter_config.json"),
        ("model.bf16.safetensors", "model.safetensors.index.fp16.json", fp16),
    ]:
        with pytest.raises(
            BadFileError, match=f"{first}.*name .*{second}|name .*{first}.*{second}"
        ):
            load(folder_of(first, second, *others))


def test_missing_weights_are_not_replaced_by_others(folder_of, load):
    for missing, *files in [
        ("absent.safetensors", SINGLE, config(transformers_weights="absent.safetensors")),
        (shard(STEM), DIFFUSERS, index(f"{DIFFUSERS}.index.json", shard(STEM))),
        ("index.json", shard(STEM, ".fp16")),
    ]:
        with pytest.raises(UnknownFileError, match=missing):
            load(folder_of(*files))


def test_a_config_cannot_name_a_pickle_or_leave_its_folder(folder_of, load):
    for name in ["", "adapter_model.bin", f"a/../../0/{SINGLE}", f"/{SINGLE}", f"sub/{INDEX}"]:
        with pytest.raises(BadFileError, match=f"transformers_weights.*{name}"):
            load(folder_of(SINGLE, config(transformers_weights=name)))


def test_an_unreadable_config_matters_only_where_it_could_decide(folder_of, load):
    for contents, cause in [
        ("{}".encode("utf-16"), "UTF-16"),
        (b'{"model_type": "lla', "JSON"),
        (b'{"transformers_weights": 1}', "transformers_weights.*string"),
    ]:
        assert load(folder_of(SINGLE, ("config.json", contents))) == SINGLE
        with pytest.raises(BadFileError, match=rf"config\.json.*{cause}"):
            load(folder_of(SINGLE, "a.safetensors", ("config.json", contents)))
