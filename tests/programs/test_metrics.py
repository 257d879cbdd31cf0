"""The metrics, as they are served and as Prometheus reads them."""

import json
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.parse

import pytest
from programs import MIB, ROOT, eventually, fails, run
from secured import Identity, LoggedDaemon, connect, fetch, scrape, tenant, token, write_tenants

ODD_NAME = 'é "x"} 1\n\\'


@pytest.fixture
def busy(short_path):
    """A daemon with two tenants, one of whom has sent 3 MiB and made an error."""
    odd = tenant(ODD_NAME, credentials=[token("odd")])
    flags = [write_tenants(short_path / "t", tenant("a", quota={"cpu": "64MiB"}), odd)]
    flags += [*Identity(short_path, "authority").serve().flags, "--metrics-listen=127.0.0.1:0"]
    flags += [f"--keeper={short_path}/away"]
    with LoggedDaemon(short_path, f"--listen={short_path}/s", *flags) as daemon:
        unix, daemon.metrics = daemon.addresses
        connect(unix, bearer="odd").lease(ttl_ms=600_000).allocate(5)
        stub = daemon.stub = connect(unix, bearer="a-secret").lease(ttl_ms=600_000)
        handle = daemon.handle = stub.allocate(3 * MIB)
        upload = {"header": {"handle": handle, "size_bytes": 3 * MIB}, "data": bytes(3 * MIB)}
        stub.Batch(operations=[{"upload": upload}])
        stub.publish_handles("empty")
        with fails("OUT_OF_MEMORY"):
            stub.allocate(65 * MIB)
        yield daemon


def test_the_figures_follow_what_clients_do(busy):
    samples = scrape(busy.metrics)
    expected = {
        "healthy": 1,
        "keeper_attached": 0,
        "unkept_bundles": 1,
        "stranded_bundles": 0,
        "leases": 2,
        'tenant_leases{tenant="a"}': 1,
        'device_used_bytes{device="cpu:0"}': 3 * MIB + 5,
        'tenant_used_bytes{device="cpu:0",tenant="a"}': 3 * MIB,
        'tenant_limit_bytes{device="cpu:0",tenant="a"}': 64 * MIB,
        'tenant_transferred_bytes_total{operation="upload",tenant="a"}': 3 * MIB,
        'call_duration_seconds_count{method="Allocate"}': 3,
        'call_errors_total{method="Allocate",reason="OUT_OF_MEMORY"}': 1,
        'reload_successful{files="tenants"}': 1,
    }
    assert {name: samples.get(f"gpumemd_{name}") for name in expected} == expected
    assert 0 < samples['gpumemd_call_duration_seconds_sum{method="Allocate"}'] < 60
    expiry = samples["gpumemd_certificate_expiry_timestamp_seconds"]
    assert expiry == pytest.approx(time.time() + 2 * 86400, abs=600)
    for secret in (busy.handle, busy.stub.token, "a-secret"):
        assert secret not in fetch(busy.metrics)

    busy.stub.CloseLease()
    with busy.logs("keeping the previous tenants"):
        (busy.log_path.parent / "t").write_text("{")
        busy.process.send_signal(signal.SIGHUP)
    assert scrape(busy.metrics)['gpumemd_reload_successful{files="tenants"}'] == 0
    assert eventually(
        lambda: scrape(busy.metrics)['gpumemd_device_used_bytes{device="cpu:0"}'] == 5
    )
    assert scrape(busy.metrics)["gpumemd_leases"] == 1


def test_the_manual_lists_every_metric(busy):
    served = re.findall(r"^# TYPE gpumemd_(\w+)", fetch(busy.metrics), re.MULTILINE)
    rows = re.findall(r"^- (`.*?):", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`gpumemd_(\w+)`", " ".join(rows))) == set(served)


def test_promtool_finds_nothing_and_prometheus_scrapes_it(busy, tmp_path):
    if not (shutil.which("promtool") and shutil.which("prometheus")):
        pytest.skip("Prometheus is not installed")
    text = fetch(busy.metrics)
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)

    job = {"job_name": "gpumemd", "static_configs": [{"targets": [busy.metrics]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(expression):
        try:
            reply = fetch(address, "/api/v1/query?query=" + urllib.parse.quote(expression))
        except OSError:
            return []
        return json.loads(reply)["data"]["result"]

    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path) as server:
        try:
            assert eventually(lambda: time.sleep(0.2) or query("up == 1"), 60)
            rows = query("sum by (tenant) (gpumemd_tenant_used_bytes)")
        finally:
            server.kill()
    used = {row["metric"]["tenant"]: int(row["value"][1]) for row in rows}
    assert used == {"a": 3 * MIB, ODD_NAME: 5}


def test_a_silent_scraper_delays_neither_another_nor_shutdown(busy):
    host, port = busy.metrics.split(":")
    with socket.create_connection((host, port)):
        assert scrape(busy.metrics)["gpumemd_healthy"] == 1
        assert busy.stop(seconds=5) == 0
    assert "too long" not in busy.log


def test_the_address_must_be_free_and_loopback(busy):
    for address, message in ((busy.metrics, "port is in use"), ("0.0.0.0:0", "--insecure-metrics")):
        flags = ["--backend=cpu", "--listen=127.0.0.1:0", f"--metrics-listen={address}"]
        result = run("gpumemd", *flags, text=True)
        assert (result.returncode, result.stdout) == (1, "")
        assert message in result.stderr
