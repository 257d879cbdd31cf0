import concurrent.futures
import os

import pytest
from support import ROOT

import gpumemd

os.environ.setdefault("GPUMEMD_BINARY", str(ROOT / "build/release/bin/gpumemd"))


@pytest.fixture
def daemon(gpumemd_daemon):
    return gpumemd_daemon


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
