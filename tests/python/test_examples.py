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


@pytest.mark.gpumemd(memory_limit="256MiB")
def test_the_examples_of_the_manual_run(capsys):
    assert run_examples("python.md")["plan"].info.devices
    assert "OUT_OF_MEMORY" in capsys.readouterr().out


@pytest.mark.gpumemd(allow_leaks=True, arguments=["--model-root=hf://HuggingFaceTB"])
def test_the_guide_to_sharing_a_model_runs(download, tmp_path, monkeypatch, capsys):
    pytest.importorskip("diffusers")
    pytest.importorskip("peft")
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    names = run_examples("guides/share-a-model.md")
    assert "Paris" in capsys.readouterr().out
    assert names["image"].size == (32, 32)
    assert names["tuned"](**names["prompt"]).logits.isfinite().all()
    assert not names["layer"].weight.is_meta
    assert len(names["client"].list("pretrained/HuggingFaceTB/")) == 1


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
