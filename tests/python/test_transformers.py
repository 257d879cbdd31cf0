"""attach gives a transformers model the logits that from_pretrained does, or refuses."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from support import ROOT

import gpumemd.testing

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
shared = pytest.importorskip("gpumemd.torch")

import models  # noqa: E402

pytestmark = pytest.mark.gpumemd(backend="cpu")

TOKENS = torch.arange(3, 40).reshape(1, -1)
TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture(autouse=True)
def _no_gradients():
    """PyTorch may choose other kernels for weights that need them, as from_pretrained's do."""
    with torch.no_grad():
        yield


def attached(client, folder, kind, **options):
    client.load("m", folder, **options)
    with torch.device("meta"):
        model = kind.from_config(transformers.AutoConfig.from_pretrained(folder))
    shared.attach(model, client.open("m"))
    client.unpublish("m")
    return model


@pytest.fixture(scope="module")
def distilgpt2(download):
    return download("distilbert/distilgpt2")


def test_distilgpt2_loads_from_the_cache_and_gives_identical_logits(distilgpt2):
    cache = Path(distilgpt2).parents[2]
    with (
        gpumemd.testing.Daemon(backend="cpu", model_roots=[cache]) as daemon,
        daemon.connect() as client,
    ):
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoModel):
            model = attached(client, "distilbert/distilgpt2", kind)
            assert model(TOKENS)[0].equal(kind.from_pretrained(distilgpt2)(TOKENS)[0])


@pytest.mark.gpumemd(allow_leaks=True)
def test_the_example_gives_identical_logits(daemon, distilgpt2, monkeypatch, capsys):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)
    monkeypatch.setattr(sys, "argv", ["share_model.py", "--check"])
    runpy.run_path(ROOT / "examples/python/share_model.py", run_name="__main__")
    assert "identical to from_pretrained's: True" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("architecture", "kind", "settings"),
    [
        ("llama", "AutoModelForCausalLM", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
        ("gemma3_text", "AutoModelForCausalLM", {"num_key_value_heads": 1, "head_dim": 16}),
        ("bert", "AutoModelForMaskedLM", {}),
    ],
)
def test_ties_and_computed_buffers_are_right_in_a_sharded_checkpoint(
    daemon, client, architecture, kind, settings
):
    kind, folder = getattr(transformers, kind), daemon.model_root
    config = transformers.AutoConfig.for_model(architecture, **TINY, **settings)
    kind.from_config(config).save_pretrained(folder, max_shard_size="20KB")
    assert (folder / "model.safetensors.index.json").exists()
    model, expected = attached(client, folder, kind), kind.from_pretrained(folder)
    assert model(TOKENS).logits.equal(expected(TOKENS).logits)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for (name, buffer), wanted in zip(model.named_buffers(), expected.buffers(), strict=True):
        assert buffer.equal(wanted), name


@pytest.mark.parametrize("upload", [False, True], ids=["by-the-daemon", "uploaded"])
def test_a_folder_saved_to_again_gives_the_weights_that_from_pretrained_takes(
    daemon, client, upload
):
    kind, folder = transformers.AutoModelForCausalLM, daemon.model_root
    config = transformers.AutoConfig.for_model("llama", **TINY)

    def assert_same_weights():
        model = attached(client, folder, kind, upload=upload)
        assert model.lm_head.weight.equal(kind.from_pretrained(folder).lm_head.weight)

    sharded = {"max_shard_size": "40KB"}
    # Each save leaves some files of those before it: a stale index, a single file, a variant.
    for options in [sharded, {}, sharded, {"variant": "fp16"}]:
        kind.from_config(config).save_pretrained(folder, **options)
        assert_same_weights()
    for name in ["model.fp16.safetensors", "model.safetensors.index.json"]:
        settings = config.to_dict() | {"transformers_weights": name}
        (folder / "config.json").write_text(json.dumps(settings))
        assert_same_weights()


def test_old_names_without_the_prefix_are_found(client):
    original = transformers.BertForMaskedLM(transformers.BertConfig(**TINY)).eval()

    def old(name):
        name = name.replace("LayerNorm.weight", "LayerNorm.gamma")
        return name.replace("LayerNorm.bias", "LayerNorm.beta").removeprefix("bert.")

    client.publish("m", {old(name): tensor for name, tensor in original.state_dict().items()})
    with torch.device("meta"):
        model = transformers.BertForMaskedLM(original.config)
    shared.attach(model, client.open("m"))
    client.unpublish("m")
    assert model(TOKENS).logits.equal(original(TOKENS).logits)


@pytest.mark.parametrize("architecture", ["gpt_neox", "llava", "vit", "rwkv"])
def test_what_transformers_renames_or_writes_to_attaches(daemon, client, architecture):
    cls, folder = type(models.tiny(architecture)), models.saved(daemon.model_root, architecture)
    client.load("m", folder)
    with shared.meta_parameters():
        model = cls(transformers.AutoConfig.from_pretrained(folder))
    shared.attach(model, client.open("m"))
    client.unpublish("m")
    assert models.run(model).equal(models.run(cls.from_pretrained(folder)))


def test_the_checkpoints_generation_config_is_taken(daemon, client):
    original = models.tiny()
    original.generation_config.eos_token_id = [2, 77]
    original.save_pretrained(daemon.model_root)
    model = attached(client, daemon.model_root, transformers.AutoModelForCausalLM)
    assert model.generation_config.eos_token_id == [2, 77]


@pytest.mark.parametrize(
    ("architecture", "tensor"), [("t5", "wo.weight"), ("mixtral", "experts"), ("llama", "norm")]
)
def test_what_transformers_converts_is_refused_with_the_remedy(
    daemon, client, architecture, tensor
):
    original = models.tiny(architecture).half()
    if architecture == "llama":
        original.model.norm.float()
    original.save_pretrained(daemon.model_root)
    client.load("m", daemon.model_root)
    with torch.device("meta"):
        model = type(original)(original.config)
    with pytest.raises(gpumemd.LayoutMismatchError, match=f"{tensor}.*torch.from_pretrained"):
        shared.attach(model, client.open("m"))
    client.unpublish("m")
    assert all(parameter.is_meta for parameter in model.parameters())
