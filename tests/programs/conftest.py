import os
import tempfile
from pathlib import Path

import pytest
from programs import BIN, Daemon, Stub


@pytest.fixture
def short_path():
    """A directory whose path leaves room for a socket's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


def serve(directory, backend):
    environment = dict(os.environ)
    if backend == "gpu" and not Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has no NVIDIA GPU")
    if backend == "fake_cuda":
        if not (BIN.parent / backend).exists():
            pytest.skip("this build has no fake CUDA driver")
        environment["LD_LIBRARY_PATH"] = str(BIN.parent / backend)
    flag = "--backend=cpu" if backend == "cpu" else "--backend=cuda"
    listen = [f"--listen=unix:{directory}/gpumemd.sock", "--listen=127.0.0.1:0"]
    with Daemon(flag, *listen, env=environment) as daemon:
        daemon.unix, daemon.tcp = daemon.addresses
        daemon.backend = backend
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
