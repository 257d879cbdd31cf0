"""Flags, variables and the configuration file; the log; and what a supervisor sees."""

import grp
import json
import os
import re
import shutil
import socket
import stat
import subprocess

import pytest
from programs import MIB, ROOT, fails, run
from secured import LoggedDaemon, connect, tenant, write_tenants

LOOPBACK = "--listen=127.0.0.1:0"
ACTIONS = {"help", "version", "generate"}


def flags():
    text = run("gpumemd", "--help", text=True).stdout
    return set(re.findall(r"^ +(?:-h, ?)?--([\w-]+)", text, re.MULTILINE))


def refusal(*arguments, **variables):
    result = run("gpumemd", *arguments, text=True, env=os.environ | variables)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


def test_a_flag_beats_a_variable_which_beats_the_file(short_path):
    (short_path / "a #root").mkdir()
    (short_path / "config").write_text(
        f"""# A comment.
        listen = ["unix:{short_path}/unused"]
        cpu-devices = 4
        memory_limit = "32MiB"  # Another.
        pinned-limit = "1.5 GiB"
        limit = ["leases=7", "manifest_bytes=1MiB"]
        model-root = [
          "{short_path}/a #root",
          "/usr",
        ]
        """
    )
    variables = {
        "GPUMEMD_CONFIG": f"{short_path}/config",
        "GPUMEMD_LISTEN": f"127.0.0.1:0, unix:{short_path}/s",
        "GPUMEMD_CPU_DEVICES": "3",
        "GPUMEMD_MEMORY_LIMIT": "16MiB",
        "GPUMEMD_PINNED_LIMIT": "",
    }
    with LoggedDaemon(short_path, "--cpu-devices=2", env=os.environ | variables) as daemon:
        tcp, unix = daemon.addresses
        assert unix == f"unix:{short_path}/s"
        info, usage = connect(tcp).GetInfo(), connect(tcp).GetUsage()
        limits = [(device.limit_bytes, device.pinned_limit_bytes) for device in usage.devices]
        assert limits == [(16 * MIB, 768 * MIB)] * 2
        assert list(info.model_roots) == [f"{short_path}/a #root", "/usr"]
        assert (info.limits.leases, info.limits.manifest_bytes) == (7, MIB)


def test_every_flag_is_a_variable_and_a_key(tmp_path):
    """Most refuse "?", naming its source. The rest are shown to be known by name."""
    config = tmp_path / "config"
    take_any_text = {"tls-cert", "tls-key", "tls-client-ca", "tenants"}
    take_any_text |= {"listen", "devices", "keeper", "state-dir", "peer-ca", "peer-token-file"}
    settings = flags() - ACTIONS - {"config"}
    assert len(settings) > 20
    unfinished = "--tls-client-optional"  # Is refused, last of all, so that no daemon starts.
    for name in settings:
        config.write_text(f'{name} = "?"')
        variable = "GPUMEMD_" + name.upper().replace("-", "_")
        if name in take_any_text:
            assert "unknown key" not in refusal("--config", config, unfinished)
            assert f"did you mean {variable}?" in warnings(**{variable + "X": "?"})
        else:
            assert str(config) in refusal("--config", config, "--tls-key=k"), name
            assert variable in refusal("--tls-key=k", **{variable: "?"}), name


def warnings(**variables):
    return run("gpumemd", "--listen=?", text=True, env=os.environ | variables).stderr


def test_the_variables_of_clients_and_of_kubernetes_draw_no_warning():
    names = "ADDRESS TOKEN TOKEN_FILE CA CERT KEY TLS SERVER_NAME BIN PORT SERVICE_HOST"
    assert "ignoring" not in warnings(**{f"GPUMEMD_{name}": "1" for name in names.split()})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tenant = 'x'", 'unknown key "tenant"; did you mean "tenants"?'),
        ("colour = 1", 'unknown key "colour"; the keys are backend,'),
        ("[tls]\ncert = 'x'", 'config:1: unknown key "tls"'),
        ("\ntenants", "config:2: "),
        ("memory-limit = 1.5", "a value must be"),
        ("config = 'other'", 'unknown key "config"'),
        ("log-level = 'info'\nlog_level = 'debug'", "is set twice"),
        ("log-level = ['info', 'debug']", "--log-level"),
        ("memory-limit = 'lots'", '--memory-limit: "lots" is not a size'),
        ("tenants = ''", '--tenants: "" is not a path'),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / "config").write_text(text)
    assert message in refusal("--config", tmp_path / "config", "--tls-client-optional")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=/nonexistent", "cannot read /nonexistent"),
        ("--config=/usr", "cannot read /usr"),
        ("--model-root=/nonexistent", "/nonexistent"),
        ("--tls-cert=x", "need each other"),
        ("--tls-client-ca=x", "needs --tls-cert"),
        ("--socket-group=no such", "group"),
        ("--metrics-listen=unix:/x", "HOST:PORT"),
        ("--limit=lease=1", 'did you mean "leases"?'),
        ("--limit=batch_operations=1", "batch_operations is fixed"),
        ("--limit=leases=0", "above zero"),
        ("--limit=leases", "NAME=N"),
    ],
)
def test_a_bad_flag_is_named(flag, message):
    assert message in refusal(flag, "--tls-client-optional")


def test_no_cpu_device_is_left_without_memory():
    assert "one block" in refusal("--cpu-memory=6MiB", "--cpu-devices=4", "--tls-client-optional")


def test_the_manual_and_the_man_page_have_every_flag():
    manual = (ROOT / "docs/daemon.md").read_text()
    assert set(re.findall(r"(?:^-|`,) `--([\w-]+)", manual, re.MULTILINE)) == flags()
    page = run("gpumemd", "--generate=man", text=True).stdout
    assert all(f"--{name}" in page for name in flags() - ACTIONS)
    if not shutil.which("mandoc"):
        pytest.skip("mandoc is not installed")
    subprocess.run(["mandoc", "-Tlint", "-Werror"], input=page, text=True, check=True)


def test_sockets_are_closed_to_others_unless_told_otherwise(short_path):
    def permissions(*arguments):
        with LoggedDaemon(short_path, f"--listen={short_path}/s", *arguments, umask=0):
            files = [(short_path / name).stat() for name in ("s", "s.fd")]
            return {(stat.S_IMODE(file.st_mode), file.st_gid) for file in files}

    assert permissions() == {(0o660, os.getegid())}
    (short_path / "config").write_text("socket-mode = 0o640")
    assert permissions(f"--config={short_path}/config") == {(0o640, os.getegid())}
    group = grp.getgrgid(1 if os.geteuid() == 0 else os.getgroups()[-1])
    for name in (group.gr_name, group.gr_gid):
        assert permissions("--socket-mode=620", f"--socket-group={name}") == {(0o620, group.gr_gid)}


@pytest.mark.parametrize("abstract", [False, True])
def test_a_supervisor_is_told_when_it_serves_and_when_it_stops(short_path, abstract):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        supervisor.bind("\0" * abstract + f"{short_path}/notify")
        supervisor.settimeout(20)
        variables = os.environ | {"NOTIFY_SOCKET": "@" * abstract + f"{short_path}/notify"}
        with LoggedDaemon(short_path, LOOPBACK, env=variables):
            assert supervisor.recv(100) == b"READY=1"
        assert supervisor.recv(100) == b"STOPPING=1"


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_log_has_no_secret_and_no_line_that_a_client_wrote(short_path, form):
    tenants = write_tenants(short_path / "t", tenant("a"))
    options = [f"--log-format={form}", "--log-level=debug"]
    with LoggedDaemon(short_path, LOOPBACK, tenants, *options) as daemon:
        with fails("UNAUTHENTICATED"):
            connect(*daemon.addresses, bearer="wrong-secret").GetInfo()
        stub = connect(*daemon.addresses, bearer="a-secret").lease(label='"}\nforged\x1b[2J é')
        released, held = stub.allocate(1), stub.allocate(1)
        stub.Release(handle=released)
        with fails("UNKNOWN_HANDLE"):
            stub.Describe(handle=released)
        with daemon.logs("forged"):
            stub.CloseLease()
    for secret in ("wrong-secret", "a-secret", stub.token, released, held):
        assert secret not in daemon.log
    assert "\x1b" not in daemon.log
    lines = daemon.log.splitlines()
    if form == "text":
        assert all(line.startswith("[20") for line in lines)
        assert "Describe failed with UNKNOWN_HANDLE" in daemon.log
    else:
        entries = [json.loads(line) for line in lines]
        assert all(set(entry) == {"time", "level", "message"} for entry in entries)
        pairs = [(entry["level"], entry["message"]) for entry in entries]
        assert ("debug", "GetInfo failed with UNAUTHENTICATED") in pairs


def test_the_level_hides_what_is_less(short_path):
    variables = os.environ | {"GPUMEMD_TENANT": "x"}
    with LoggedDaemon(short_path, LOOPBACK, "--log-level=warning", env=variables) as daemon:
        pass
    (line,) = daemon.log.splitlines()
    assert line.endswith("ignoring GPUMEMD_TENANT; did you mean GPUMEMD_TENANTS?")
