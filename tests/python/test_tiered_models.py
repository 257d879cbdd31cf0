"""Models from `from_pretrained` on a device that has room for only some of them."""

import json
import subprocess
import sys
import urllib.request

import pytest
from support import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
shared = pytest.importorskip("gpumemd.torch")

import models  # noqa: E402


def save_models(folder, count):
    """Each takes 2 MiB, and as much again in host memory for its files."""
    import tokenizers

    words = tokenizers.models.WordLevel({str(i): i for i in range(64)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    config = transformers.GPT2Config(n_embd=256, n_layer=1, n_head=2, vocab_size=64, n_positions=32)
    for number in range(count):
        transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(folder / str(number))
        tokenizer.save_pretrained(folder / str(number))
        yield folder / str(number)


@pytest.mark.gpumemd(memory_limit="6MiB", state=True, allow_leaks=True)
def test_models_take_turns_and_give_their_own_logits(client, tmp_path):
    loaded = []
    for folder in save_models(tmp_path, 5):
        model = shared.from_pretrained(folder, client=client)
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder).to(model.device)
        loaded.append((model, reference))
        with shared.weights_of(model).use():
            pass
    first = loaded[0][0]
    assert shared.weights_of(first).asleep
    with pytest.raises(RuntimeError, match="asleep"):
        first.lm_head.weight.sum()
    for model, reference in loaded * 2:
        with shared.weights_of(model).use():
            models.assert_same_tensors(model, reference)
    assert all(info.wakes == 2 for info in client.list())


@pytest.mark.gpumemd(memory_limit="6MiB", state=True, allow_leaks=True)
def test_the_gateway_serves_more_models_than_fit(daemon, client, tmp_path, threads, monkeypatch):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)
    names = list(map(str, save_models(tmp_path, 6)))
    command = [sys.executable, ROOT / "examples/python/gateway.py", "--port=0", *names]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(name):
        request = json.dumps({"model": name, "prompt": "7"}).encode()
        return json.load(direct.open(f"http://127.0.0.1:{port}", request))["text"]

    def expected(name):
        device = "cpu" if client.list_devices()[0].is_cpu else "cuda"
        model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
        tokens = model.generate(torch.tensor([[7]], device=device), max_new_tokens=16)
        return " ".join(map(str, tokens[0].tolist()))

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as gateway:
        try:
            port = gateway.stdout.readline().split()[-1]
            assert list(threads.map(complete, names * 3)) == [*map(expected, names)] * 3
        finally:
            gateway.kill()
    assert client.usage().tenants["default"].evictions >= 6


@pytest.mark.gpumemd(state=True)
def test_a_real_checkpoint_shrinks(client, download):
    folder = download("HuggingFaceTB/SmolLM2-135M")
    info = client.load("model", folder, upload=True).bundle
    client.unpublish("model")
    assert info.disk_bytes < 0.72 * sum(info.device_bytes.values())


def test_a_push_keeps_every_bit(client):
    device = "cpu" if client.list_devices()[0].is_cpu else "cuda"
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=device)
    shared.push(
        client, "bits", {"a": bits.view(torch.bfloat16), "b": bits.clone().view(torch.half)}
    )
    with client.open("bits") as bundle:
        assert all(t.view(torch.int16).equal(bits) for t in shared.state_dict(bundle).values())
    client.unpublish("bits")
