import concurrent.futures
import os

import pytest
from fake_gpu import DRIVER, Control, environment_for
from support import ROOT

import gpumemd
from gpumemd.testing import Daemon

os.environ.setdefault("GPUMEMD_BINARY", str(ROOT / "build/release/bin/gpumemd"))


def pytest_addoption(parser):
    parser.addoption("--architectures", choices=["quick", "listed", "all"], default="quick")


@pytest.fixture(scope="session")
def download():
    """Gives the folder of a model's snapshot in the cache, which is downloaded if need be."""
    hub = pytest.importorskip("huggingface_hub")

    def download(name):
        patterns = ["*.json", "*.txt", "model.safetensors"]
        try:
            return hub.snapshot_download(name, allow_patterns=patterns)
        except hub.errors.LocalEntryNotFoundError as error:
            pytest.skip(f"a model is not cached, and Hugging Face is out of reach: {error}")

    return download


@pytest.fixture
def daemon(gpumemd_daemon):
    return gpumemd_daemon


@pytest.fixture
def gpu_daemon(tmp_path):
    """Has a fake GPU, whose streams its `control` can hold."""
    if not DRIVER.exists():
        pytest.skip("the fake CUDA driver was not built")
    environment = environment_for(tmp_path / "control", device_count=1)
    with Daemon(backend="cuda", environment=environment) as daemon:
        daemon.control = Control(tmp_path / "control")
        yield daemon


@pytest.fixture
def client(gpumemd_client):
    return gpumemd_client


@pytest.fixture
def remote(daemon):
    with gpumemd.connect(daemon.tcp_address) as client:
        yield client


@pytest.fixture(params=["local", "remote"])
def any_client(request):
    return request.getfixturevalue({"local": "client", "remote": "remote"}[request.param])


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor() as executor:
        yield executor
