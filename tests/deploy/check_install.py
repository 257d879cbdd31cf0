"""The ways to install from source, and the two wheels, as their users meet them."""

import re
import shutil
import subprocess
import sys

import pytest
import tomllib
from containers import PACKAGES, ROOT, Container, make_model, output

USE = """
import importlib.resources, sys, gpumemd, gpumemd.testing, numpy
assert gpumemd.__file__.startswith(sys.prefix)
assert importlib.resources.files("gpumemd").joinpath("py.typed").is_file()
try:
    gpumemd._core.find_gpu("cuda:0", "GPU-0")
except gpumemd.Error as error:
    assert "libcuda" in str(error), error
with gpumemd.testing.Daemon() as daemon, gpumemd.connect(daemon.address) as client:
    mapping = client.upload(b"installed", device="cpu").map()
    print(numpy.from_dlpack(mapping).tobytes().decode())
"""

FIXTURE = """
import gpumemd, subprocess, sys, pathlib

def test_it_loads(gpumemd_daemon):
    programs = pathlib.Path(sys.executable).parent
    subprocess.run([programs / "gpumemctl", "health"], check=True)
    with gpumemd.connect() as client:
        assert client.upload(b"wheels").download() == b"wheels"
"""

WORKER = """
import gpumemd

with gpumemd.connect() as client:
    print(len(client.open("llama").map()), "mapped")
"""

FETCHING = """
cmake_minimum_required(VERSION 3.25)
project(user CXX)
include(FetchContent)
FetchContent_Declare(gpumemd GIT_REPOSITORY {url} GIT_TAG main)
FetchContent_MakeAvailable(gpumemd)
add_executable(round_trip {root}/examples/cpp/round_trip.cc)
target_link_libraries(round_trip PRIVATE gpumemd::client)
"""


@pytest.fixture
def repository(folder):
    """The working tree, committed."""
    copy = folder / "repository"
    listed = output("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-b", "main"], ["add", "."], ["commit", "--no-gpg-sign", "-mx"]):
        output(*git, *command, cwd=copy)
    return copy


def bare_debian(stack, packages, *volumes):
    volumes = [f"{PACKAGES}:/packages:ro", *volumes]
    container = Container(stack, "localhost/base", volumes, confined=False)
    install = ["apt-get", "install", "-y", "-qq", "--no-install-recommends"]
    container.run(*install, "ca-certificates", "python3-venv", *packages)
    container.run("python3", "-m", "venv", "/opt/venv")
    return container


def pip_install(container, requirements):
    container.run("sh", "-c", f"/opt/venv/bin/pip install --quiet {requirements}")


@pytest.mark.parametrize("source", ["git+file:///src", "/src"])
def test_pip_builds_it_with_only_a_compiler(stack, repository, source):
    container = bare_debian(stack, ["g++", "git", "python3-dev"], f"{repository}:/src:ro")
    pip_install(container, f"{source} /packages/gpumemd_daemon-*.whl")
    assert container.run("/opt/venv/bin/python", "-c", USE) == "installed\n"


def test_the_clients_wheel_suits_ubuntu_22_04_and_python_3_10_on():
    (wheel,) = PACKAGES.glob("gpumemd-*.whl")
    assert "-cp310-abi3-" in wheel.name
    shown = output("auditwheel", "show", wheel)
    assert int(re.search(r'tag:\s+"manylinux_2_(\d+)_', shown)[1]) <= 35


def test_the_two_wheels_need_nothing_else(stack, folder):
    container = bare_debian(stack, [], f"{make_model(folder / 'models')}:/models/llama:ro")
    pip_install(container, "/packages/*.whl pytest")
    (container.root / "tmp/test_user.py").write_text(FIXTURE)
    tested = container.run("sh", "-c", "cd /tmp && /opt/venv/bin/pytest -q test_user.py")
    assert "1 passed" in tested
    guide = (ROOT / "docs/guides/testing.md").read_text()
    (container.root / "tmp/test_cache.py").write_text(
        re.search(r"```python\n(.*?)```", guide, re.S)[1]
    )
    assert "3 passed" in container.run(
        "sh", "-c", "cd /tmp && /opt/venv/bin/pytest -q test_cache.py"
    )
    (container.root / "tmp/worker.py").write_text(WORKER)
    script = """
        . /opt/venv/bin/activate
        gpumemd --model-root /models >/dev/null &
        trap 'kill $! && wait' EXIT
        gpumemctl health --wait
        gpumemctl load llama llama
        python /tmp/worker.py"""
    assert re.search(r"^[1-9]\d* mapped$", container.run("sh", "-ec", script), re.MULTILINE)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest have no wheels for this Python")
def test_it_works_with_the_oldest_dependencies(folder):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [requirement.replace(">=", "==") for requirement in declared]
    output(sys.executable, "-m", "venv", folder / "env")
    python = [folder / "env/bin/python", "-m"]
    (wheel,) = PACKAGES.glob("gpumemd-*.whl")
    output(*python, "pip", "install", "--quiet", wheel, *oldest, "pytest", "pytest-timeout")
    tests = ["test_client.py", "test_examples.py", "test_transfers.py"]
    selection = "tcp or once or manual or odd or streams or missing or dead"
    command = [*python, "pytest", "-p", "no:cacheprovider", "-k", selection, *tests]
    assert " passed" in output(*command, cwd=ROOT / "tests/python")


def test_cmake_fetches_the_library_from_git(repository, folder):
    (folder / "CMakeLists.txt").write_text(FETCHING.format(url=repository.as_uri(), root=ROOT))
    output("cmake", "-S", folder, "-B", folder / "build", "-GNinja", "-DCMAKE_UNITY_BUILD=ON")
    output("cmake", "--build", folder / "build", "--target", "round_trip")
    command = [ROOT / "build/release/bin/gpumemd", "--keeper=none", "--listen=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            address = daemon.stdout.readline().split()[1]
            assert "The bytes match" in output(folder / "build/round_trip", __file__, address)
        finally:
            daemon.terminate()
