"""from_pretrained: its sources, its options, and which bundles it shares, makes and frees."""

import json
import mmap
import os
import shutil
from pathlib import Path

import pytest
from support import Program

import gpumemd

torch = pytest.importorskip("torch")
huggingface_hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.torch")
transformers = pytest.importorskip("transformers")

from models import assert_same, is_shared, run, saved, tiny  # noqa: E402

from gpumemd import _identity  # noqa: E402
from gpumemd.torch import from_pretrained, push, weights_of  # noqa: E402
from gpumemd.torch._configs import find_difference  # noqa: E402

pytestmark = pytest.mark.gpumemd(backend="cpu", allow_leaks=True)

Causal = transformers.AutoModelForCausalLM


def check(source, folder=None, **options):
    """Loads a model, which must be shared and equal to the library's own."""
    ours = from_pretrained(source, **options)
    assert all(map(is_shared, ours.parameters()))
    assert_same(ours, type(ours).from_pretrained(folder or source, **options))
    return ours


def names(client):
    return [info.name.rpartition(":")[0] for info in client.list()]


def test_a_hub_id_is_downloaded_and_shared_also_offline_and_across_caches(
    client, download, tmp_path
):
    name = "distilbert/distilgpt2"
    snapshot = Path(download(name))
    first = check(name)
    shutil.copytree(snapshot.parents[1], tmp_path / snapshot.parents[1].name, symlinks=True)
    if (blobs := snapshot.parents[2] / "blobs").exists():
        (tmp_path / "blobs").symlink_to(blobs)
    for link in (tmp_path / snapshot.relative_to(snapshot.parents[2])).iterdir():
        os.utime(link, follow_symlinks=False)  # A download makes the links last.
    later = from_pretrained(name, cache_dir=tmp_path, revision=snapshot.name, local_files_only=True)
    assert run(later).equal(run(first))
    assert names(client) == [f"pretrained/{name}:cpu0"]
    with pytest.raises(gpumemd.UnknownFileError, match="is not in the Hugging Face cache"):
        from_pretrained(name, revision="other", local_files_only=True)


def test_the_hub_is_not_asked_for_files_that_a_cached_commit_lacks(client, tmp_path, monkeypatch):
    model, commit = tmp_path / "models--org--name", "a" * 40
    saved(model / "snapshots" / commit)
    for note in (
        "refs/main",
        f".no_exist/{commit}/modules.json",
        f".no_exist/{commit}/model_index.json",
    ):
        (model / note).parent.mkdir(parents=True, exist_ok=True)
        (model / note).write_text(commit)
    asked, fetch = [], huggingface_hub.hf_hub_download
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: asked.append(a[1]) or fetch(*a, **k)
    )
    check("org/name", cache_dir=tmp_path, local_files_only=True)
    assert set(asked) == {"config.json"}


def test_revisions_in_a_cache_get_their_own_weights(client, tmp_path):
    model = tmp_path / "models--org--name"
    for digit, ref in [("a", "main"), ("b", "old")]:
        snapshot = saved(model / "snapshots" / (digit * 40))
        (model / "refs").mkdir(exist_ok=True), (model / "blobs").mkdir(exist_ok=True)
        (model / "refs" / ref).write_text(digit * 40)
        (snapshot / "model.safetensors").rename(model / "blobs" / (digit * 64))
        (snapshot / "model.safetensors").symlink_to(f"../../blobs/{digit * 64}")
    options = {"cache_dir": tmp_path, "local_files_only": True}
    main, old = (check("org/name", revision=ref, **options) for ref in ("main", "old"))
    assert not run(main).equal(run(old))
    assert names(client) == ["pretrained/org/name:cpu0"] * 2
    # Through the link, so that the blob is no longer what its name says.
    shutil.copyfile(model / "blobs" / ("b" * 64), model / "blobs" / ("a" * 64))
    assert run(check("org/name", **options)).equal(run(old))


def test_subfolders_variants_pickles_and_classes(client, tmp_path):
    saved(tmp_path / "sub")
    tiny().save_pretrained(tmp_path / "sub", variant="other", max_shard_size="90KB")
    plain, other = (
        check(tmp_path, subfolder="sub"),
        check(tmp_path, subfolder="sub", variant="other"),
    )
    assert not run(plain).equal(run(other))
    base = from_pretrained(tmp_path / "sub", transformers.AutoModel)
    assert_same(base, transformers.AutoModel.from_pretrained(tmp_path / "sub"))
    assert len(client.list()) == 2

    original = tiny("bert")
    original.config.architectures = [type(original).__name__]
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    check(tmp_path), check(tmp_path)
    assert len(client.list()) == 3
    torch.save({"w": Path("an object")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(Exception, match="Weights only load failed"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["as it is", "converted"])
def test_a_folder_saved_again_is_loaded_again_and_its_old_bundle_freed(client, tmp_path, dtype):
    old = check(saved(tmp_path), dtype=dtype)
    before = run(old)
    assert not run(check(saved(tmp_path), dtype=dtype)).equal(before)
    assert len(client.list()) == 1
    assert run(old).equal(before)
    with pytest.raises(gpumemd.LayoutMismatchError, match="have changed; load the model again"):
        weights_of(old).wake()


def test_a_write_that_leaves_no_stamp_is_noticed(client, tmp_path):
    with (
        (saved(tmp_path) / "model.safetensors").open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as m,
    ):
        m[-2] ^= 1
        before = run(check(tmp_path))
        m[-2] ^= 64
        assert not run(check(tmp_path)).equal(before)
    assert len(client.list()) == 1


def test_files_are_hashed_only_until_their_stamps_can_vouch_for_them(client, tmp_path, monkeypatch):
    digests, digest = [], _identity._digest
    monkeypatch.setattr(_identity, "_digest", lambda paths: digests.append(1) or digest(paths))
    saved(tmp_path)
    for is_stamped, hashed in [(False, 1), (False, 2), (True, 3), (True, 3)]:
        monkeypatch.setattr(_identity, "_is_stamped", lambda _, answer=is_stamped: answer)
        check(tmp_path)
        assert (len(digests), len(client.list())) == (hashed, 1)


def test_a_conversion_replaces_its_checkpoint_unless_that_is_in_use(client, tmp_path):
    folder = saved(tmp_path / "m")
    first = check(folder)
    check(folder, dtype=torch.float16)
    assert names(client) == ["pretrained/m:cpu0", "pretrained/m:float16"]
    del first
    check(folder, dtype=torch.bfloat16)
    assert names(client) == ["pretrained/m:bfloat16", "pretrained/m:float16"]
    assert client.usage().used_bytes == sum(sum(b.resident_bytes.values()) for b in client.list())


def test_workers_that_start_together_convert_once(daemon, client, tmp_path):
    worker = """
        import gpumemd.torch, transformers.modeling_utils as loading
        convert, calls = loading.convert_and_load_state_dict_in_model, []
        loading.convert_and_load_state_dict_in_model = lambda **k: calls.append(1) or convert(**k)
        import transformers.models.mixtral.modeling_mixtral
        print(), input()
        gpumemd.torch.from_pretrained(sys.argv[1])
        print(len(calls))
    """
    saved(tmp_path, "mixtral")
    with (
        Program(worker, tmp_path, address=daemon.address) as one,
        Program(worker, tmp_path, address=daemon.address) as two,
    ):
        one.read(), two.read(), one.tell(), two.tell()
        assert sorted([one.finish(), two.finish()]) == ["0", "1"]
    assert len(client.list()) == 1


def test_a_later_worker_saves_what_the_first_does(daemon, tmp_path):
    saved(tmp_path / "m", "mixtral")
    for worker in ("first", "later"):
        from_pretrained(tmp_path / "m").save_pretrained(tmp_path / worker)
        stored = (tmp_path / worker / "model.safetensors").read_bytes()
        assert stored == (tmp_path / "m/model.safetensors").read_bytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_new_head_is_each_workers_own(client, tmp_path, dtype):
    kind = transformers.AutoModelForSequenceClassification
    saved(tmp_path)
    one, two = (from_pretrained(tmp_path, kind, dtype=dtype) for _ in range(2))
    assert [name for name, p in two.named_parameters() if not is_shared(p)] == ["score.weight"]
    assert not one.score.weight.equal(two.score.weight)
    assert len(client.list()) == 1


def test_a_worker_never_rolls_back_what_was_pushed_to_its_bundles_name(client, tmp_path):
    name = weights_of(check(saved(tmp_path))).info.name
    pushed = push(client, name, tiny())
    check(tmp_path), check(tmp_path)
    assert [info.name for info in client.list()] == [name, name + "+"]
    assert client.open(name).info.version == pushed.version


def test_a_loaded_name_needs_no_folder_and_no_network(daemon, client, download, monkeypatch):
    folder = shutil.copytree(download("openai/whisper-tiny"), daemon.model_root / "whisper")
    expected = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    client.load("org/speech", folder)
    shutil.rmtree(folder)
    monkeypatch.setattr("socket.socket.connect", None)
    model = from_pretrained("org/speech")
    assert_same(model, expected)
    assert model.name_or_path == "org/speech"
    processor = from_pretrained("org/speech", transformers.AutoProcessor)
    assert processor.tokenizer.decode(model.generation_config.decoder_start_token_id).startswith(
        "<|s"
    )
    assert [info.name for info in client.list()] == ["org/speech"]


def test_a_config_that_another_release_saved_is_the_same_config(daemon, client):
    folder = saved(daemon.model_root)
    current = json.loads((folder / "config.json").read_text())
    older = {key: current[key] for key in current.keys() - {"head_dim", "rope_parameters"}}
    older["rope_theta"] = current["rope_parameters"]["rope_theta"]

    def load_with(config):
        (folder / "config.json").write_text(json.dumps(config))
        return client.load("m", folder).bundle.version

    load_with(older)
    weights = weights_of(model := from_pretrained("m"))
    version = load_with(current)
    weights.wake()
    assert weights.info.version == version
    load_with(older | {"rope_theta": 5.0})
    with pytest.raises(gpumemd.LayoutMismatchError, match=r"rope_theta' \(5\.0, not 10000\.0\)"):
        weights_of(model).wake()


def test_a_null_setting_differs_from_its_default():
    mistral = {"model_type": "mistral"}
    old, new = (json.dumps(each).encode() for each in (mistral, mistral | {"sliding_window": None}))
    assert find_difference(old, new) == "another 'sliding_window' (None, not 4096)"


def test_a_config_that_transformers_refuses_is_a_difference():
    old, new = ({"model_type": "llama", "hidden_size": size} for size in (64, "large"))
    assert find_difference(json.dumps(old).encode(), json.dumps(new).encode())


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_named_model_follows_rollouts_but_not_another_config(daemon, client, architecture):
    def roll_out(version, **settings):
        folder = daemon.model_root / version
        tiny(architecture, **settings).save_pretrained(folder, max_shard_size=f"{version}0KB")
        client.load("m", folder)
        return run(Causal.from_pretrained(folder))

    roll_out("9")
    model = check("m", daemon.model_root / "9")
    expected = roll_out("20")
    weights_of(model).wake()
    assert run(model).equal(expected)
    roll_out("30", rms_norm_eps=0.5)
    with pytest.raises(
        gpumemd.LayoutMismatchError, match=r"another 'rms_norm_eps' \(.*\) in config\.json"
    ):
        weights_of(model).wake()
    assert run(model).equal(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_sleeper_loads_again_what_the_daemon_has_lost(client, tmp_path, dtype):
    model = from_pretrained(saved(tmp_path), client=client, dtype=dtype, private="lm_head.*")
    model.lm_head.weight.data *= 2
    weights, before = weights_of(model), run(model)
    weights.sleep()
    client.unpublish(weights.info.name)
    assert client.usage().used_bytes == 0
    weights.wake()
    assert run(model).equal(before)


def test_a_dropped_model_lets_go_of_its_bundle(daemon, client, tmp_path):
    for options in [{}, {"dtype": "float16"}]:
        run(from_pretrained(saved(tmp_path), **options))
        client.unpublish(client.list()[0].name)
        daemon.assert_nothing_in_use()


def test_a_failure_names_its_cause_and_leaves_nothing(client, tmp_path):
    folder = saved(tmp_path / "m")
    client.publish("bare", {})
    for source, options, kind, cause in [
        (tmp_path / "absent", {}, gpumemd.UnknownFileError, "neither a folder, a bundle nor"),
        (tmp_path, {}, gpumemd.UnknownFileError, "no config.json"),
        ("bare", {}, gpumemd.UnknownFileError, "load the model's whole folder"),
        (folder, {"device": "cuda:7"}, gpumemd.UnknownDeviceError, "cuda:7; it has cpu:0"),
        (folder, {"device": "gpu"}, gpumemd.InvalidArgumentError, "not one of PyTorch's"),
        (folder, {"device_map": {"": "disk"}}, gpumemd.UnsupportedError, "disk"),
        (folder, {"vocab_size": 9}, RuntimeError, "ignore_mismatched_sizes"),
        (folder, {"private": "typo"}, gpumemd.InvalidArgumentError, "typo"),
    ]:
        with pytest.raises(kind, match=cause):
            from_pretrained(source, **options)
        assert [info.name for info in client.list()] == ["bare"]
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(gpumemd.BadFileError, match=r"model\.safetensors.*truncated"):
        from_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"architectures": ["Unheard"]}))
    with pytest.raises(gpumemd.BadFileError, match=r"'Unheard'.*second argument"):
        from_pretrained(folder)


def test_the_library_is_unchanged_outside_a_call(client, tmp_path):
    from_pretrained(saved(tmp_path))
    assert not any(map(is_shared, Causal.from_pretrained(tmp_path).parameters()))


def test_a_follower_notices_a_tie_that_is_undone_and_a_config_that_is_added(daemon, client):
    folder = saved(daemon.model_root, tie_word_embeddings=True)
    generation = (folder / "generation_config.json").rename(folder / "aside")
    state = safetensors.load_file(folder / "model.safetensors")

    def roll_out(head):
        safetensors.save_file(state | {"lm_head.weight": head}, folder / "model.safetensors")
        client.load("m", folder)

    roll_out(state["model.embed_tokens.weight"].clone())
    weights = weights_of(from_pretrained("m"))
    roll_out(state["model.embed_tokens.weight"] + 1)
    with pytest.raises(gpumemd.LayoutMismatchError, match="does not tie"):
        weights.wake()
    generation.rename(folder / "generation_config.json")
    roll_out(state["model.embed_tokens.weight"].clone())
    with pytest.raises(gpumemd.LayoutMismatchError, match=r"in generation_config\.json"):
        weights.wake()


def test_a_named_variant_with_its_own_code_is_converted_once(daemon, client, tmp_path):
    folder = daemon.model_root
    tiny().save_pretrained(folder, variant="fp16")
    (folder / "own.py").write_text("import transformers\nclass Own(transformers.LlamaModel): pass")
    settings = {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    client.load("m", folder)
    for _ in range(2):
        model = from_pretrained("m", trust_remote_code=True, dtype="bfloat16")
        assert (type(model).__name__, len(client.list())) == ("Own", 2)


def test_bare_weights_load_with_a_class_and_a_config(daemon, client):
    expected = Causal.from_pretrained(saved(daemon.model_root))
    client.load("m", "model.safetensors")
    assert run(from_pretrained("m", Causal, config=expected.config)).equal(run(expected))
