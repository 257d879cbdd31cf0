"""Each fault gets a finding that says what to change."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest
from programs import BIN, Daemon, run
from secured import Identity, LoggedDaemon, tenant, write_tenants

NOBODY = 65534


def doctor(address, *flags, program="gpumemctl", **options):
    """By level, "CHECK: FINDING -> ADVICE" lines."""
    result = run(program, "--json", "-a", address, "doctor", *flags, **options)
    report = dict.fromkeys(("ok", "warning", "problem"), "")
    for finding in json.loads(result.stdout):
        assert bool(finding["advice"]) == (finding["level"] != "ok")
        report[finding["level"]] += "{check}: {finding} -> {advice}\n".format(**finding)
    assert result.returncode == bool(report["problem"])
    return report


def with_fake_driver(**variables):
    if not (BIN.parent / "fake_cuda").exists():
        pytest.skip("this build has no fake CUDA driver")
    return os.environ | {"LD_LIBRARY_PATH": str(BIN.parent / "fake_cuda"), **variables}


def test_a_healthy_daemon_has_no_problem(daemon):
    environment = with_fake_driver() if daemon.backend == "fake_cuda" else None
    report = doctor(daemon.unix, env=environment)
    assert report["problem"] == ""
    for check in ("socket", "permissions", "daemon", "credentials", "memlock", "mapping"):
        assert f"{check}: " in report["ok"]
    assert ("is cuda:0 here" in report["ok"]) == (daemon.backend != "cpu")
    assert doctor(daemon.tcp)["problem"] == ""


def test_a_daemon_without_model_roots_gets_a_warning():
    with Daemon("--backend=cpu", "--listen=127.0.0.1:0") as daemon:
        assert "--model-root" in doctor(daemon.addresses[0])["warning"]


def test_a_gpu_that_the_client_cannot_see_is_named(daemon):
    if daemon.backend == "cpu":
        report = doctor(daemon.unix, env=with_fake_driver())
        assert "the daemon uses no GPU" in report["warning"]
    else:
        report = doctor(daemon.unix, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        assert 'CUDA_VISIBLE_DEVICES is ""' in report["problem"]
        assert "mapping: this process cannot see GPU-" in report["problem"]


def test_it_works_without_a_daemon(short_path):
    report = doctor(f"unix:{short_path}/s", wrapper=["prlimit", "--memlock=65536"])
    assert "Start gpumemd, or set GPUMEMD_ADDRESS" in report["problem"]
    assert "64 KiB" in report["warning"]
    assert "LimitMEMLOCK" in report["warning"]
    assert "driver: " in report["ok"] + report["warning"]
    with socket.socket(socket.AF_UNIX) as stale, socket.socket() as closed:
        stale.bind(str(short_path / "s"))
        closed.bind(("127.0.0.1", 0))
        assert "Start gpumemd again" in doctor(f"unix:{short_path}/s")["problem"]
        assert "--listen" in doctor(f"127.0.0.1:{closed.getsockname()[1]}")["problem"]
    assert "Correct --address" in doctor("nonsense")["problem"]
    assert b"-> Correct --address" in run("gpumemctl", "-a", "nonsense", "doctor").stdout


def test_a_socket_mounted_without_its_neighbour(cpu_daemon, short_path):
    (short_path / "gpumemd.sock.fd").unlink()
    assert "mount the folder" in doctor(cpu_daemon.unix)["problem"]


def test_permissions_too_tight_and_too_loose(cpu_daemon, short_path):
    if os.geteuid() != 0 or not (BIN.parent / "CMakeCache.txt").exists():
        pytest.skip("needs root, to act as another user, and a program that runs when copied")
    short_path.chmod(0o755)
    stranger = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    stranger["program"] = shutil.copy(BIN / "gpumemctl", short_path)
    assert "--socket-group" in doctor(cpu_daemon.unix, **stranger)["problem"]
    closed = short_path / "closed"
    closed.mkdir(0o700)
    assert f"folder {closed} " in doctor(f"unix:{closed}/below/s", **stranger)["problem"]
    Path(cpu_daemon.unix.removeprefix("unix:")).chmod(0o666)
    assert "every user may connect" in doctor(cpu_daemon.unix)["warning"]


def test_credentials_and_certificates(tmp_path):
    authority, other = Identity(tmp_path, "ca"), Identity(tmp_path, "other")
    tenants = write_tenants(tmp_path / "tenants", tenant("a"))
    token = tmp_path / "token"
    token.write_text("a-secret")
    token.chmod(0o644)
    with LoggedDaemon(
        tmp_path, "--listen=127.0.0.1:0", *authority.serve().flags, tenants
    ) as daemon:
        [address] = daemon.addresses
        trust = ["--ca", authority.cert]
        report = doctor(address, *trust, env={"GPUMEMD_TOKEN_FILE": str(token)})
        assert report["problem"] == ""
        assert "tenant a, read-write" in report["ok"]
        assert f"chmod o-r {token}" in report["warning"]
        assert "a-secret" not in str(report)

        fresh, expired = authority.issue("fresh"), authority.issue("expired", days=-1)
        for flags, advice in [
            (trust, "tenants file"),
            ([*trust, "--token-file=missing"], "cannot read missing"),
            (["--token=a-secret"], "--tls"),
            (["--ca", other.cert], "authority that signed"),
            (["--ca", token], "holds no certificate"),
            ([*trust, "--cert", fresh.cert], "Give both"),
            ([*trust, "--cert", fresh.cert, "--key", other.key], "is not the key of"),
            ([*trust, "--cert", fresh.cert, "--key", fresh.cert], "no private key"),
            ([*trust, "--cert", expired.cert, "--key", expired.key], "expired 1 day"),
        ]:
            assert advice in doctor(address, *flags)["problem"], flags
