"""from_pretrained with diffusers, sentence-transformers, timm, PEFT and bitsandbytes."""

import shutil

import pytest

import gpumemd

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from models import assert_same_tensors, is_shared, run, saved, tiny  # noqa: E402

from gpumemd.torch import from_pretrained, weights_of  # noqa: E402
from gpumemd.torch._weights import modules_in  # noqa: E402

pytestmark = pytest.mark.gpumemd(allow_leaks=True)


@pytest.fixture
def device(client):
    return "cpu" if client.list_devices()[0].is_cpu else "cuda:0"


@pytest.fixture(params=["folder", "name"])
def workers(request, client):
    """Gives the first worker's model and a later one's, which must take no further memory."""

    def workers(folder, **options):
        source = folder
        if request.param == "name":
            client.load(source := "m", folder, upload=True)
        first = from_pretrained(source, **options)
        before = client.list(), client.usage().used_bytes
        later = from_pretrained(source, **options)
        assert (client.list(), client.usage().used_bytes) == before
        if request.param == "name" and not options:
            assert len(client.list()) == 1
        weights_of(later).sleep()
        weights_of(later).wake()
        return first, later

    return workers


def own(model):
    return [name for name, parameter in model.named_parameters() if not is_shared(parameter)]


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}], ids=["as it is", "converted"])
def test_a_diffusers_pipeline(workers, tmp_path, device, options):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    text = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 9}
    diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=16,
            **blocks,
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            **blocks,
        ),
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(num_hidden_layers=1, **text)
        ),
        tokenizer=transformers.CLIPTokenizer(model_max_length=8),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(tmp_path, max_shard_size="100KB")

    def draw(pipeline):
        seeded = torch.Generator().manual_seed(0)
        return pipeline("", num_inference_steps=2, output_type="pt", generator=seeded).images

    dtype = options.get("dtype")
    expected = diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=dtype).to(device)
    for pipeline in workers(tmp_path, **options):
        assert draw(pipeline).equal(draw(expected))
        for name, component in modules_in(expected).items():
            assert_same_tensors(modules_in(pipeline)[name], component)
            assert own(modules_in(pipeline)[name]) == []
    unet = from_pretrained(tmp_path, subfolder="unet", **options)
    assert_same_tensors(unet, expected.unet)
    mixed = from_pretrained(tmp_path, unet=unet, vae=expected.vae, **options)
    assert weights_of(mixed) is not weights_of(unet)
    assert all(name.startswith("text_encoder.") for name in weights_of(mixed))
    assert not any(map(is_shared, expected.vae.parameters()))


def test_a_sentence_transformer_with_a_dense_layer(workers, tmp_path, device):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    transformers.BertModel(tiny("bert").config).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer().save_pretrained(tmp_path / "bert")
    layers = [
        modules.Transformer(str(tmp_path / "bert")),
        modules.Pooling(64),
        modules.Dense(64, 8),
    ]
    library.SentenceTransformer(modules=layers).save(str(tmp_path / "m"), create_model_card=False)
    expected = library.SentenceTransformer(str(tmp_path / "m"), device=device)
    for model in workers(tmp_path / "m"):
        assert (model.encode(["a b"]) == expected.encode(["a b"])).all()
        assert_same_tensors(model, expected)
        assert own(model) == []


def test_a_sentence_transformer_from_the_hub(client, download, device):
    library = pytest.importorskip("sentence_transformers")
    download(name := "sentence-transformers/all-MiniLM-L6-v2")
    model, expected = from_pretrained(name), library.SentenceTransformer(name, device=device)
    assert own(model) == []
    assert (model.encode(["Hello"]) == expected.encode(["Hello"])).all()


def test_a_timm_model(workers, tmp_path, device):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    expected = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval().to(device)
    image = torch.randn(1, 3, 64, 64, device=device)
    for model in workers(tmp_path):
        assert_same_tensors(model, expected)
        assert own(model) == []
        assert model(image).equal(expected(image))
    assert own(from_pretrained(tmp_path, num_classes=3)) == ["fc.weight", "fc.bias"]


def test_a_timm_model_from_the_hub(client, download, device):
    timm = pytest.importorskip("timm")
    download(name := "timm/resnet18.a1_in1k")
    expected = timm.create_model(f"hf-hub:{name}", pretrained=True).eval().half().to(device)
    assert_same_tensors(from_pretrained(name, dtype="float16"), expected)


@pytest.mark.parametrize("named", [False, True], ids=["folders", "names"])
def test_adapters_share_their_base_and_merge_privately(
    client, tmp_path, monkeypatch, device, named
):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or PEFT asks the hub about each folder's name.
    saved("base")
    expected = {}
    for adapter in ("one", "two"):
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        base = transformers.AutoModelForCausalLM.from_pretrained("base")
        peft.get_peft_model(base, config).save_pretrained(adapter)
        expected[adapter] = peft.AutoPeftModelForCausalLM.from_pretrained(adapter).to(device)
    for name in ("base", "one") if named else ():
        client.load(name, name, upload=True)
        shutil.rmtree(name)
    models = {adapter: from_pretrained(adapter) for adapter in expected}
    for adapter, model in models.items():
        assert_same_tensors(model, expected[adapter])
        assert all("lora_" in name for name in own(model))
        assert model.peft_config["default"].base_model_name_or_path == "base"
    assert run(from_pretrained("one", transformers.AutoModelForCausalLM)).equal(run(models["one"]))
    assert len(client.list()) == (2 if named else 1)

    if named:
        client.load("one", "two", upload=True)
        with pytest.raises(gpumemd.LayoutMismatchError, match="adapter 'one' has changed"):
            weights_of(models["one"]).wake()

    merged = models["one"].merge_and_unload()
    assert run(merged).equal(run(expected["one"].merge_and_unload()))
    assert len(own(merged)) == 4
    assert run(models["two"]).equal(run(expected["two"]))


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
@pytest.mark.parametrize("stored", ["plain", "quantized"])
def test_a_quantized_model_is_quantized_once(client, tmp_path, device, bits, stored):
    pytest.importorskip("bitsandbytes")
    kind = transformers.AutoModelForCausalLM
    options = {"quantization_config": transformers.BitsAndBytesConfig(**{bits: True})}
    saved(tmp_path, intermediate_size=128)  # With AVX512-BF16, a row must be whole blocks of 64.
    expected = kind.from_pretrained(tmp_path, device_map=device, **options)
    if stored == "quantized":
        expected.save_pretrained(tmp_path)
        options = {}
    for _ in range(2):
        model = from_pretrained(tmp_path, **options)
        assert own(model) == []
        assert run(model).equal(run(expected))
        [bundle] = client.list()
        assert sum(bundle.resident_bytes.values()) < 1.2 * expected.get_memory_footprint()
