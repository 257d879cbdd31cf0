"""The manual's examples and examples/python do what they say."""

import importlib.util
import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.gpumemd(memory_limit="64MiB")
def test_the_examples_of_the_manual_run(daemon, client, monkeypatch):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)
    has_gpu = client.info().backend == "cuda" and importlib.util.find_spec("torch")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S):
        if has_gpu or not example.startswith("# Needs a GPU."):
            exec(example, names)
    names["test_a_full_device_is_reported"](client)
    names.clear()


def test_features_are_shared_between_two_runs(daemon, monkeypatch):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.address)
    command = [sys.executable, ROOT / "examples/python/share_features.py"]
    subprocess.run([*command, "publish"], check=True)
    assert "largest element is 1048575" in subprocess.check_output([*command, "read"], text=True)
