"""The manual's examples and examples/python do what they say."""

import importlib.util
import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.fixture(autouse=True)
def _default_address(daemon, monkeypatch):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)


def run_examples(page):
    """Runs the page's blocks as one program, and returns its variables."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    names = {}
    for example in examples:
        # PyTorch is absent where the package is tried with its oldest dependencies.
        if not example.startswith("import torch") or importlib.util.find_spec("torch"):
            exec(example, names)
    return names


@pytest.mark.gpumemd(memory_limit="64MiB")
def test_the_examples_of_the_manual_run(client, capsys):
    names = run_examples("python.md")
    assert "OUT_OF_MEMORY" in capsys.readouterr().out
    names["test_a_full_device_is_reported"](client)


def test_the_examples_of_the_plans_page_run():
    assert run_examples("plans.md")["plan"].info.devices


@pytest.mark.gpumemd(allow_leaks=True)
def test_the_examples_of_the_pytorch_page_run(daemon, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(daemon.model_root / "gpt2")
    monkeypatch.chdir(daemon.model_root)
    assert run_examples("pytorch.md")["logits"].isfinite().all()


def test_features_are_shared_between_two_runs():
    command = [sys.executable, ROOT / "examples/python/share_features.py"]
    subprocess.run([*command, "publish"], check=True)
    assert "largest element is 1048575" in subprocess.check_output([*command, "read"], text=True)


def test_a_weight_is_resharded():
    command = [sys.executable, ROOT / "examples/python/reshard.py", "cpu", "cpu"]
    output = subprocess.check_output(command, text=True)
    assert "row-parallel: (512, 4096) on cpu:0, (512, 4096) on cpu:0" in output
    assert output.endswith("True\n")


@pytest.mark.gpumemd(backend="cpu")
def test_two_followers_serve_what_a_trainer_has_learnt():
    pytest.importorskip("transformers")
    command = [sys.executable, ROOT / "examples/python/train_and_follow.py"]
    output = subprocess.check_output(command, text=True)
    for follower in (1, 2):
        assert f"follower {follower} at step 60: [1, 2, 3, 4, 5, 6, 7, 8]" in output
