import signal
import tempfile
from pathlib import Path

import pytest
from programs import BACKENDS, Daemon, Stub, backend_options

# Started in a shell's background, this would ignore SIGINT, and so would the programs under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--campaign-rounds", type=int, default=1, help="about 20 s each")
    parser.addoption("--campaign-seed", type=int, default=1)
    parser.addoption("--campaign-backend", choices=list(BACKENDS), default="cpu")
    parser.addoption("--soak-seconds", type=int, default=0)


@pytest.fixture
def short_path():
    """A directory whose path leaves room for a socket's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


def serve(directory, backend):
    flag, environment = backend_options(backend)
    models = directory / "models"
    models.mkdir()
    listen = [f"--listen=unix:{directory}/gpumemd.sock", "--listen=127.0.0.1:0"]
    more = [f"--model-root={models}", "--cpu-devices=2"]
    with Daemon(flag, *listen, *more, env=environment) as daemon:
        daemon.unix, daemon.tcp = daemon.addresses
        daemon.backend, daemon.models = backend, models
        yield daemon
        assert daemon.stop() == 0


@pytest.fixture(params=["cpu", "fake_cuda", "gpu"])
def daemon(request, short_path):
    yield from serve(short_path, request.param)


@pytest.fixture
def cpu_daemon(short_path):
    yield from serve(short_path, "cpu")


@pytest.fixture
def stub(daemon):
    stub = Stub(daemon.tcp).lease()
    with stub.channel:
        yield stub
