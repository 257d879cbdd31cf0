"""vLLM's offline engine, many times in one process."""

import contextlib
import gc
import importlib.metadata
import json
import signal

import pytest
import torch
import vllm
from safetensors.torch import save_file
from servers import VLLM_SETTINGS
from tiny_models import EXPERTS, NEW_TOKENS, ON_GPU, PROMPT, greedy_tokens, make, save, weights_in
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest

import gpumemd
from gpumemd._engines import daemon as engines_daemon
from gpumemd.torch._guard import run_of

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="vLLM has no such kernels without a GPU")
GRAPHS = {
    "dtype": "bfloat16",
    "enforce_eager": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


@pytest.fixture(autouse=True)
def _connect_anew(daemon):
    engines_daemon.process_client.cache_clear()


@contextlib.contextmanager
def engine(model, load_format="gpumemd", **settings):
    try:
        llm = vllm.LLM(model, load_format=load_format, **VLLM_SETTINGS | settings)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            del llm.llm_engine
    finally:
        cleanup_dist_env_and_memory()
        gc.collect()


def tokens(llm, **options):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False, **options)
    return list(output.outputs[0].token_ids)


def tokens_from(model, load_format="gpumemd", **settings):
    with engine(model, load_format, **settings) as llm:
        return tokens(llm)


def shared_fraction(model):
    sizes = [(p.nbytes, run_of(p) is not None) for p in model.parameters()]
    return sum(size for size, is_shared in sizes if is_shared) / sum(size for size, _ in sizes)


def forbid_reading(monkeypatch):
    def fail(*_):
        raise AssertionError("the checkpoint was read again")

    monkeypatch.setattr("gpumemd._engines.vllm.adapter.VllmAdapter.load", fail)


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        pytest.param("qwen3", {"tie_word_embeddings": True}, {}, id="tied"),
        pytest.param("llama", {}, {"model_impl": "transformers"}, id="transformers-backend"),
        pytest.param("gpt2", {}, {}, id="gpt2"),
        pytest.param("qwen3_moe", EXPERTS, {}, id="experts"),
        pytest.param("qwen3", {}, GRAPHS, id="graphs", marks=needs_gpu),
        pytest.param("qwen3", {}, GRAPHS | {"quantization": "fp8"}, id="fp8", marks=needs_gpu),
        pytest.param("qwen3", {}, GRAPHS | {"kv_cache_dtype": "fp8"}, id="fp8-kv", marks=needs_gpu),
    ],
)
def test_starts_give_the_default_loaders_tokens(
    kind, sizes, settings, client, tmp_path, monkeypatch
):
    if ON_GPU and sizes is EXPERTS:
        pytest.importorskip("cutlass", reason="vLLM's router needs CUTLASS")
    model = save(tmp_path / "tiny", kind, **sizes)
    expected = tokens_from(model, "auto", **settings)
    assert tokens_from(model, **settings) == expected
    (published,) = weights_in(client).values()
    assert published.name.startswith("pretrained/tiny:vllm-")

    forbid_reading(monkeypatch)
    with engine(model, **settings, max_num_seqs=2, max_model_len=64) as llm:
        assert tokens(llm) == expected
        assert llm.apply_model(shared_fraction)[0] > 0.99
    assert list(weights_in(client).values()) == [published]


def test_other_weights_or_settings_get_a_bundle_of_their_own(client, tmp_path):
    first, second = save(tmp_path / "a/tiny", seed=1), save(tmp_path / "b/tiny", seed=2)
    assert tokens_from(first) == greedy_tokens(first)
    assert tokens_from(second) == greedy_tokens(second) != greedy_tokens(first)
    for count, settings in enumerate(
        [
            {"dtype": "bfloat16"},
            {"model_impl": "transformers"},
            {"hf_overrides": {"rms_norm_eps": 1.0}},
        ],
        start=3,
    ):
        assert tokens_from(first, **settings) == tokens_from(first, "auto", **settings)
        assert len(weights_in(client)) == count


def test_a_folder_that_is_saved_again_supersedes_its_bundle(client, tmp_path):
    model = save(tmp_path / "tiny", seed=1)
    old_tokens, old_names = tokens_from(model), set(weights_in(client))
    save(model, seed=2)
    assert tokens_from(model) == greedy_tokens(model) != old_tokens
    assert len(weights_in(client)) == 1
    assert old_names.isdisjoint(weights_in(client))


def test_an_upgrade_of_the_engine_supersedes_its_bundle(client, tmp_path, monkeypatch):
    model, version = save(tmp_path / "tiny"), importlib.metadata.version
    tokens_from(model)
    (old,) = weights_in(client)
    engines_daemon.process_client().close()  # As when the engine's process ends.
    engines_daemon.process_client.cache_clear()
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(name) + ".1")
    assert tokens_from(model) == greedy_tokens(model)
    (new,) = weights_in(client)
    assert new != old


def test_an_adapter_leaves_the_shared_base_as_it_was(client, tmp_path):
    model, adapter = save(tmp_path / "tiny"), tmp_path / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    stem = "base_model.model.model.layers.1.self_attn.o_proj"
    halves = {"lora_A": torch.randn(8, 256), "lora_B": torch.randn(256, 8)}
    save_file(
        {f"{stem}.{k}.weight": v for k, v in halves.items()}, adapter / "adapter_model.safetensors"
    )

    def both(load_format):
        with engine(model, load_format, enable_lora=True, dtype="bfloat16") as llm:
            return tokens(llm, lora_request=LoRARequest("a", 1, str(adapter))), tokens(llm)

    adapted, base = both("auto")
    assert adapted != base
    assert both("gpumemd") == (adapted, base)


@needs_gpu
def test_a_draft_model_is_shared_too(client, tmp_path, monkeypatch):
    model, draft = save(tmp_path / "tiny"), save(tmp_path / "small", seed=1, num_hidden_layers=1)
    speculation = {"method": "draft_model", "model": draft, "num_speculative_tokens": 2}
    speculation["attention_backend"] = "TRITON_ATTN"
    assert tokens_from(model, speculative_config=dict(speculation)) == greedy_tokens(model)
    assert [name.split("-")[:2] for name in weights_in(client)] == [
        ["pretrained/small:vllm", "draft"],
        ["pretrained/tiny:vllm", "float32"],
    ]
    forbid_reading(monkeypatch)
    assert tokens_from(model, speculative_config=dict(speculation)) == greedy_tokens(model)


def test_reloading_remaps_and_writing_in_place_is_refused(client, tmp_path):
    old, new = save(tmp_path / "old", seed=1), save(tmp_path / "new", seed=2)
    other = save(tmp_path / "other", seed=2, rms_norm_eps=1.0)
    with engine(old, enable_prefix_caching=False) as llm:
        with pytest.raises(gpumemd.UnsupportedError, match="cannot be changed in place"):
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": []})
        with pytest.raises(gpumemd.UnsupportedError, match="cannot be changed in place"):
            llm.apply_model(lambda model: model.load_weights([]))
        with pytest.raises(gpumemd.LayoutMismatchError, match="another 'rms_norm_eps'"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        assert tokens(llm) == greedy_tokens(old)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        assert tokens(llm) == greedy_tokens(new)
        assert [name.split(":")[0] for name in weights_in(client)] == ["pretrained/new"]


@needs_gpu
@pytest.mark.parametrize("level", [1, 2])
def test_sleep_gives_the_weights_memory_back_and_keeps_graphs(level, client, tmp_path):
    model = save(tmp_path / "tiny")
    with engine(model, enable_sleep_mode=True, **GRAPHS) as llm:
        expected = tokens(llm)
        llm.sleep(level)
        (bundle,) = weights_in(client).values()
        assert bundle.tier is gpumemd.Tier.HOST
        # Another model takes the room, and must give way to the KV cache.
        with client.allocate(2 << 30) as other:
            client.publish("other", {"weights": other})
        with client.allocate(client.list_devices()[0].free_bytes - (32 << 20)):
            llm.wake_up()
            assert client.describe_bundle("other").bundle.tier is gpumemd.Tier.HOST
        assert tokens(llm) == expected


def test_a_model_that_lacks_a_tensor_is_not_published(client, tmp_path):
    trained, model = make(), str(tmp_path / "tiny")
    partial = trained.state_dict()
    del partial["model.layers.1.mlp.down_proj.weight"]
    trained.save_pretrained(model, state_dict=partial)
    with pytest.raises(gpumemd.BadFileError, match=r"lacks values for .model\.layers\.1\.mlp"):
        tokens_from(model)
    assert not weights_in(client)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cpu_offload_gb": 1}, "does not work with offloading"),
        ({"model_loader_extra_config": {"folow": "a"}}, "takes .follow. and .standby."),
        ({"model_loader_extra_config": {"follow": "a"}}, "VLLM_ENABLE_V1_MULTIPROCESSING=0"),
    ],
)
def test_what_cannot_work_is_refused_at_once(settings, message, tmp_path):
    with pytest.raises(gpumemd.Error, match=message):
        tokens_from(save(tmp_path / "tiny"), **settings)


def test_without_a_daemon_the_error_says_how_to_start_one(daemon, tmp_path):
    daemon.stop()
    with pytest.raises(gpumemd.UnreachableError, match="Start one with `gpumemd`"):
        tokens_from(save(tmp_path / "tiny"))


def test_another_release_is_told_which_are_supported(tmp_path, monkeypatch):
    model, version = save(tmp_path / "tiny"), importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda n: {"vllm": "0.35.1"}.get(n) or version(n)
    )
    with pytest.raises(RuntimeError, match=r"supports vllm>=0\.36,<0\.37, but this is 0\.35\.1"):
        tokens_from(model)


@pytest.mark.parametrize(
    "keeps", [False, pytest.param(True, marks=pytest.mark.gpumemd(keeper=True))]
)
def test_an_engine_outlives_its_daemon(keeps, daemon, tmp_path, monkeypatch):
    model = save(tmp_path / "tiny")
    with engine(model) as llm:
        daemon.stop(signal.SIGKILL)
        assert tokens(llm) == greedy_tokens(model)
    daemon.start()
    if keeps:
        forbid_reading(monkeypatch)
    assert tokens_from(model) == greedy_tokens(model)
