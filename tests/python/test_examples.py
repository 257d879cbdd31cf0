"""The manual's examples and examples/python do what they say."""

import importlib.util
import re
import subprocess
import sys

import pytest
from support import ROOT


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.gpumemd(memory_limit="64MiB")
def test_the_examples_of_the_manual_run(daemon, client, monkeypatch):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)
    has_gpu = client.info.backend == "cuda" and importlib.util.find_spec("torch")
    names = {}
    for example in examples_of("python.md"):
        if has_gpu or not example.startswith("# Needs a GPU."):
            exec(example, names)
    names["test_a_full_device_is_reported"](client)
    names.clear()


@pytest.mark.gpumemd(allow_leaks=True)
def test_the_examples_of_the_pytorch_page_run(daemon, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(daemon.model_root / "gpt2")
    monkeypatch.chdir(daemon.model_root)
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)
    names = {}
    for example in examples_of("pytorch.md"):
        exec(example, names)
    assert names["logits"].isfinite().all()


def test_features_are_shared_between_two_runs(daemon, monkeypatch):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)
    command = [sys.executable, ROOT / "examples/python/share_features.py"]
    subprocess.run([*command, "publish"], check=True)
    assert "largest element is 1048575" in subprocess.check_output([*command, "read"], text=True)


def test_a_weight_is_resharded(daemon, monkeypatch):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)
    command = [sys.executable, ROOT / "examples/python/reshard.py", "cpu", "cpu"]
    output = subprocess.check_output(command, text=True)
    assert "row-parallel: (512, 4096) on cpu:0, (512, 4096) on cpu:0" in output
    assert output.endswith("True\n")
