"""The pytest plugin, as its users meet it."""

import gc
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import Program, wait_until

import gpumemd
from gpumemd.testing import Daemon

USERS_TESTS = """
import gpumemd, pytest

kept = []

@pytest.fixture
def buffer(gpumemd_client):
    return gpumemd_client.allocate(1)

@pytest.mark.parametrize("run", range(4))
def test_is_private(gpumemd_client, run):
    gpumemd_client.publish("b", {"x": b"1"}, expected_version=gpumemd.ABSENT)
    gpumemd_client.unpublish("b")

def test_uses_a_fixture(buffer):
    buffer.memset(1)

@pytest.mark.gpumemd(memory_limit="4MiB", model_roots="/usr/share")
def test_has_a_limit(gpumemd_client):
    with pytest.raises(gpumemd.OutOfMemoryError):
        gpumemd_client.allocate(5 << 20)

def test_leaks_a_buffer(gpumemd_client):
    kept.append(gpumemd_client.allocate(123))

def test_leaks_a_bundle(gpumemd_daemon):
    gpumemd.connect(gpumemd_daemon.tcp_address).publish("forgotten", {"x": b"1"})

@pytest.mark.gpumemd(allow_leaks=True)
def test_may_leak(gpumemd_client):
    kept.append(gpumemd_client.allocate(1))

def test_fails(gpumemd_client):
    buffer = gpumemd_client.allocate(1)
    assert buffer.size == 2
"""


def test_fixtures_are_private_under_xdist_and_catch_leaks(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-n2", "--strict-markers"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.search("1 failed, 9 passed, .*2 errors", output), output
    for expected in ("leaked 123 bytes", "['forgotten']", "gpumemd's log", "allow_leaks=True"):
        assert expected in output


def test_a_stopped_daemons_port_is_kept_for_it():
    with Daemon() as daemon, socket.socket() as other:
        daemon.stop()
        with pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", int(daemon.tcp_address.rpartition(":")[2])))
        daemon.start()


SHARING_TESTS = """
import gpumemd, pytest

@pytest.fixture(scope="session")
def gpumemd_session_options():
    return {"memory_limit": "8MiB"}

def test_publishes(gpumemd_session_daemon):
    gpumemd.connect().publish("shared", {"x": b"1"})

def test_has_a_daemon_of_its_own(gpumemd_daemon):
    client = gpumemd.connect()
    assert (client.address, client.list()) == (gpumemd_daemon.address, [])

def test_finds_it_published(gpumemd_session_daemon):
    client = gpumemd.connect()
    assert [bundle.name for bundle in client.list()] == ["shared"]
    assert {device.limit_bytes for device in client.usage().devices.values()} == {8 << 20}
"""


def test_the_code_under_test_finds_the_sessions_daemon_or_its_own(tmp_path):
    (tmp_path / "test_user.py").write_text(SHARING_TESTS)
    command = [sys.executable, "-m", "pytest"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "= 3 passed" in output, output


def test_a_daemon_that_cannot_start_says_why(tmp_path):
    with pytest.raises(gpumemd.UnreachableError, match="GPUMEMD_BINARY"):
        Daemon(binary=tmp_path / "missing")
    with pytest.raises(gpumemd.UnreachableError, match="--no-such-flag"):
        Daemon(arguments=["--no-such-flag"])


def test_a_daemon_takes_no_settings_from_the_shell(monkeypatch):
    def devices(**options):
        with Daemon(backend="cpu", **options) as daemon, daemon.connect() as client:
            return len(client.list_devices())

    monkeypatch.setenv("GPUMEMD_CPU_DEVICES", "3")
    assert (devices(), devices(environment={"GPUMEMD_CPU_DEVICES": "2"})) == (1, 2)


def test_a_slow_collection_of_garbage_is_no_leak(daemon, client, monkeypatch):
    release = threading.Timer(0.05, client.allocate(1).release)

    def collect():
        time.sleep(2.1)
        release.start()

    with monkeypatch.context() as patch:
        patch.setattr(gc, "collect", collect)
        daemon.assert_nothing_in_use()


def test_a_daemon_starts_no_keeper_that_would_outlive_it(client):
    assert client.usage().keeper == gpumemd.KeeperState.NONE


def test_a_daemon_dies_with_its_test():
    source = """
        from gpumemd.testing import Daemon
        daemon = Daemon()
        print(daemon.address)
        input()
    """

    def is_gone(address):
        try:
            return not gpumemd.check_health(address)
        except gpumemd.UnreachableError:
            return True

    with Program(source) as program:
        address = program.read()
        assert not is_gone(address)
    wait_until(lambda: is_gone(address))
    shutil.rmtree(Path(address.removeprefix("unix:")).parent)
