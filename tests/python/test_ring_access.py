"""Roles, quotas, credentials and metrics, for calls that take a ring."""

import hashlib
import json
import os
import signal
import urllib.request

import pytest
from rings import outcome, without_grpc
from support import (
    MIB,
    random_bytes,
    wait_until,
)

import gpumemd
from gpumemd import Batch
from gpumemd.testing import Daemon

pytestmark = pytest.mark.gpumemd(backend="cpu")

TENANTS = [
    {
        "name": "a",
        "credentials": [{"token": "writer"}, {"token": "reader", "role": "read-only"}],
        "quota": {"*": "16MiB"},
    },
    {"name": "b", "credentials": [{"token": "unmapped"}], "may_map": False},
]


@pytest.mark.gpumemd(tenants=TENANTS)
def test_roles_and_quotas_hold_in_a_ring(daemon):
    data = random_bytes(MIB)
    with daemon.connect(token="writer") as writer, daemon.connect(token="reader") as reader:
        buffer = writer.upload(data)
        with without_grpc(writer), pytest.raises(gpumemd.OutOfMemoryError, match="quota"):
            writer.allocate(17 * MIB)
        with without_grpc(reader):
            theirs = reader.retain(buffer.handle)
            assert theirs.download() == data
            for change in (
                lambda: reader.allocate(1),
                lambda: theirs.memset(0),
                lambda: theirs.upload(b"x"),
                lambda: theirs.upload(bytes(MIB)),
            ):
                with pytest.raises((gpumemd.PermissionDeniedError, gpumemd.ReadOnlyError)):
                    change()
        assert buffer.download() == data


@pytest.mark.gpumemd(tenants=TENANTS)
def test_a_tenant_that_may_not_map_gets_a_ring_and_no_staging(daemon):
    with daemon.connect(token="unmapped") as client:
        with without_grpc(client):
            buffer = client.allocate(MIB)
            for value in range(20):
                buffer.upload(bytes([value]), offset=value)
        assert buffer.download() == bytes(range(20)).ljust(MIB, b"\0")
        assert client.usage().staging_bytes == 0


@pytest.fixture
def reloading(tmp_path):
    """A daemon with one tenant, whose token is "old" until `allow` gives it another."""

    def write(token, **fields):
        credentials = [{"token_sha256": hashlib.sha256(token.encode()).hexdigest()}]
        entry = {"name": "a", "credentials": credentials, **fields}
        (tmp_path / "draft").write_text(json.dumps({"tenants": [entry]}))
        (tmp_path / "draft").replace(tmp_path / "tenants")

    def allow(token, **fields):
        write(token, **fields)
        os.kill(daemon.pid, signal.SIGHUP)

    write("old")
    with Daemon(backend="cpu", arguments=[f"--tenants={tmp_path}/tenants"]) as daemon:
        daemon.allow = allow
        yield daemon


def test_an_open_ring_heeds_a_revoked_token_and_a_rotated_file(reloading, tmp_path):
    (file := tmp_path / "token").write_text("old")
    with reloading.connect(token_file=file) as client, without_grpc(client):
        buffer = client.upload(bytes(MIB))
        reloading.allow("new")
        wait_until(lambda: outcome(buffer.memset, 0))
        with pytest.raises(gpumemd.UnauthenticatedError):
            buffer.memset(1)
        file.write_text("new")
        buffer.memset(2, size=1)
        assert buffer.download() == b"\2".ljust(MIB, b"\0")
        file.write_text("old")
        with pytest.raises(gpumemd.UnauthenticatedError):
            buffer.download()


def test_transfers_go_on_when_the_tenant_may_no_longer_map(reloading):
    data = random_bytes(MIB)
    with reloading.connect(token="old") as client:
        buffer = client.upload(data)
        reloading.allow("old", may_map=False)
        wait_until(lambda: outcome(buffer.map))
        assert buffer.download() == data
        wait_until(lambda: client.usage().staging_bytes == 0)


@pytest.mark.gpumemd(arguments=["--metrics-listen=127.0.0.1:0"])
def test_metrics_count_a_rings_calls(daemon, client):
    with without_grpc(client):
        buffer = client.allocate(MIB)
        buffer.upload(bytes(MIB))
        buffer.download()
        buffer.memset(1)
        with pytest.raises(gpumemd.OutOfRangeError):
            buffer.memset(1, size=MIB + 1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{daemon._servers[-1].addresses[2]}/metrics") as reply:
        samples = reply.read().decode().splitlines()
    counts = {"Allocate": 1, "Upload": 1, "Download": 1, "Memset": 2}
    for method, count in counts.items():
        assert f'gpumemd_call_duration_seconds_count{{method="{method}"}} {count}' in samples
    assert 'gpumemd_call_errors_total{method="Memset",reason="OUT_OF_RANGE"} 1' in samples


@pytest.mark.gpumemd(arguments=["--pinned-limit=4MiB"])
@pytest.mark.parametrize("way", ["allocate", "allocate_pinned", "upload", "small upload", "batch"])
def test_a_clients_own_staging_makes_way_for_its_pinned_memory(client, way):
    data = random_bytes(16 * MIB)
    buffer = client.upload(data)
    assert client.usage().staging_bytes == 4 * MIB
    batch = Batch()
    planned = batch.allocate(4 * MIB, pinned=True)
    pinned = {
        "allocate": lambda: client.allocate(4 * MIB, pinned=True),
        "allocate_pinned": lambda: client.allocate_pinned(4 * MIB),
        "upload": lambda: client.upload(data[: 4 * MIB], pinned=True),
        "small upload": lambda: client.upload(b"x", pinned=True),
        "batch": lambda: client.run(batch)[planned],
    }[way]()
    assert pinned.pinned
    assert buffer.download() == data
