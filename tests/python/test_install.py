"""The package installs with no compiler, and works at both ends of what it declares."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

USE = """
import importlib.resources, gpumemd, gpumemd.testing, numpy
assert gpumemd.__file__.startswith(__import__("sys").prefix)
assert importlib.resources.files("gpumemd").joinpath("py.typed").is_file()
with gpumemd.testing.Daemon() as daemon, gpumemd.connect(daemon.address) as client:
    mapping = client.upload(b"installed", device="cpu").map()
    print(numpy.from_dlpack(mapping).tobytes().decode())
"""


def execute(*command, cwd):
    environment = {**os.environ, "CC": "false", "CXX": "false", "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(directory, *requirements):
    """Makes a clean environment, and returns its interpreter."""
    python = directory / "env/bin/python"
    execute(sys.executable, "-m", "venv", "--without-pip", "env", cwd=directory)
    pip = [sys.executable, "-m", "pip", "--python", python]
    execute(*pip, "install", "--no-compile", *requirements, cwd=directory)
    return python


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The package as a git URL, an sdist and a wheel, all from the working tree."""
    repository = tmp_path_factory.mktemp("repository")
    for directory in ("client/python", "docs", "proto"):
        shutil.copytree(ROOT / directory, repository / directory)
    for file in (".gitignore", "pyproject.toml"):
        shutil.copy(ROOT / file, repository)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["clean", "-dfX"], ["commit", "--no-gpg-sign", "-mx"]):
        execute(*git, *command, cwd=repository)
    execute(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--wheel", cwd=repository)
    return {
        "git": f"git+{repository.as_uri()}",
        "sdist": next(repository.glob("dist/*.tar.gz")),
        "wheel": next(repository.glob("dist/*.whl")),
    }


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_it_installs_and_works_with_the_newest_dependencies(sources, source, tmp_path):
    python = install(tmp_path, sources[source])
    assert execute(python, "-c", USE, cwd=tmp_path) == "installed\n"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest have no wheels for this Python")
def test_it_works_with_the_oldest_dependencies(sources, tmp_path):
    declared = importlib.metadata.requires("gpumemd")
    oldest = [requirement.replace(">=", "==") for requirement in declared if ";" not in requirement]
    python = install(tmp_path, sources["wheel"], *oldest, "pytest", "pytest-timeout")
    tests = ["test_client.py", "test_examples.py", "test_transfers.py"]
    selection = "tcp or once or manual or odd or streams or missing or dead"
    pytest_command = [python, "-m", "pytest", "-p", "no:cacheprovider", "-k", selection]
    assert " passed" in execute(*pytest_command, *tests, cwd=ROOT / "tests/python")
