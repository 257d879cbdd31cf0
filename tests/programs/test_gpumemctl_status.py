"""status, top and end-lease, and the credentials that decide what they show."""

import json
import signal
import subprocess

import pytest
from control import Control, Terminal, publish, table
from programs import MIB, Stub, eventually, fails
from secured import Identity, LoggedDaemon, tenant, token, write_tenants

import gpumemd

BYTE = {"dtype": "DTYPE_U8"}


@pytest.fixture
def ctl(cpu_daemon):
    return Control(cpu_daemon.unix)


def test_status_tells_who_holds_the_memory(ctl, cpu_daemon):
    ctl("put", "file", "-", input=bytes(MIB))
    small, large = (Stub(cpu_daemon.tcp).lease(label=label) for label in ("small", "large"))
    small.allocate(2 * MIB)
    large.allocate(4 * MIB)
    status = ctl("status")
    [row] = table(status, "TENANT")
    assert (row["USED"], row["BUNDLES"], row["LEASES"]) == ("7 MiB", "1 (1 MiB)", "2")
    assert [(row["NAME"], row["SIZE"]) for row in table(status, "NAME")] == [("file", "1 MiB")]
    assert [(row["CLIENT"], row["HELD"]) for row in table(status, "LEASE")] == [
        ("large", "4 MiB on cpu:0"),
        ("small", "2 MiB on cpu:0"),
    ]
    data = ctl.json("status")
    assert [lease["held_bytes"] for lease in data["leases"]] == [
        {"cpu:0": 2 * MIB},
        {"cpu:0": 4 * MIB},
    ]
    assert data["usage"]["leases"] == data["usage"]["tenants"]["default"]["leases"] == 2


def test_ending_a_lease_frees_its_memory(ctl, cpu_daemon):
    stub = Stub(cpu_daemon.tcp).lease()
    stub.allocate(MIB)
    [lease] = ctl.json("status")["leases"]
    assert ctl.json("end-lease", lease["id"]) == {"id": lease["id"], "mapped_bytes": {}}
    assert ctl.json("status")["usage"]["used_bytes"] == 0
    with fails("LEASE_ENDED"):
        stub.allocate(1)
    assert ctl.json("end-lease", lease["id"], status=1)["reason"] == "LEASE_ENDED"


def test_a_mapping_is_shown_to_block_a_move_and_outlast_its_lease(short_path):
    with LoggedDaemon(short_path, f"--listen=unix:{short_path}/s", "--cpu-devices=2") as daemon:
        ctl = Control(daemon.addresses[0])
        ctl("put", "x", "-", input=bytes(2 * MIB))
        with gpumemd.connect(daemon.addresses[0]) as client, client.open("x")["data"].buffer.map():
            ctl("move", "x", "cpu:1", status=6)
            [row] = table(ctl("status"), "LEASE")
            assert b"2 MiB on cpu:0 stays mapped" in ctl("end-lease", row["LEASE"])
            assert table(ctl("status"), "LEASE")[0]["LEASE"] == f"{row['LEASE']} (ended)"


def test_names_stay_text(ctl, cpu_daemon):
    escapes = "\x1b]0;title\x07\x9b2J\r\n\x7f\u202e\u2028"
    stub = Stub(cpu_daemon.tcp).lease(label=f"label{escapes}")
    name = "name\u202e\x9b"
    publish(stub, name, b"1", {escapes: escapes}, **{escapes: BYTE})
    outputs = [ctl("rm", name + "?", status=4).encode(), ctl(escapes, status=2).encode()]
    for command in (["status"], ["top"], ["ls"], ["ls", "--names"], ["show", name], ["wait", name]):
        outputs += [ctl(*command), ctl("--json", *command)]
    for output in outputs:
        assert output.decode().replace("\n", "").isprintable(), output
    assert ctl.json("show", name)["metadata"] == {escapes: escapes}


def test_wide_characters_keep_columns_aligned(ctl):
    for name in ("模型模型", "abcdefgh"):
        ctl("put", name, "-", input=b"")
    _, narrow, wide = ctl("ls").decode().splitlines()
    assert (narrow[8:10], wide[4:6], narrow[10].isdigit(), wide[6].isdigit()) == ("  ", "  ", 1, 1)


def test_top_without_a_terminal_prints_plain_frames(ctl):
    ctl("put", "x", "-", input=b"1")
    assert ctl("top").count(b"gpumemd at") == 1
    frames = ctl("top", "--count=3", "--interval=0.01")
    assert (frames.count(b"gpumemd at"), frames.count(b"(0.00 GB/s)")) == (3, 2)
    assert b"\x1b" not in frames
    lines = ctl("top", "--json", "-n2", "--interval=0.01").splitlines()
    assert [json.loads(line)["bundles"][0]["name"] for line in lines] == ["x", "x"]


def test_top_on_a_terminal_is_live_and_fits_the_screen(ctl, cpu_daemon):
    stubs = [Stub(cpu_daemon.tcp).lease(label=f"worker{i}") for i in range(30)]
    with Terminal() as terminal:
        subprocess.run(["stty", "rows", "20"], stdin=terminal.end, check=True)
        with ctl.start("top", "--interval=0.05", stdout=terminal.end) as top:
            frame = terminal.read_until(b"\x1b[J")
            assert frame.count(b"\n") < 20
            assert b" more" in frame
            assert b"worker0" not in frame
            stubs[0].allocate(MIB)
            terminal.read_until(b"worker0")
            top.send_signal(signal.SIGINT)
            assert top.wait(60) == -signal.SIGINT


def test_credentials_decide_what_is_seen_and_allowed(tmp_path):
    authority = Identity(tmp_path, "ca")
    client = authority.issue("operator")
    tenants = write_tenants(
        tmp_path / "tenants",
        tenant("a", credentials=[token("a-secret"), token("viewer", role="read-only")]),
        tenant("b"),
        tenant("ops", credentials=[{"certificate": "operator"}], role="admin"),
    )
    flags = [*authority.issue("gpu", "DNS:gpu.test").flags, f"--tls-client-ca={authority.cert}"]
    flags += ["--listen=127.0.0.1:0", "--tls-client-optional", tenants]
    with LoggedDaemon(tmp_path, *flags) as daemon:
        [address] = daemon.addresses
        ctl = Control(address, "--ca", authority.cert, "--server-name=gpu.test")
        admin = ["--cert", client.cert, "--key", client.key]
        (tmp_path / "token").write_text("a-secret\n")
        ctl("--token-file", tmp_path / "token", "put", "x", "-", input=b"1")
        assert ctl("get", "x", "-", env={"GPUMEMD_TOKEN": "viewer"}) == b"1"
        ctl("rm", "x", "--token=viewer", status=7)
        ctl("ls", status=7)
        assert "guess" not in ctl("ls", "--token=guess", status=7)
        assert ctl("health") == b"SERVING\n"

        with ctl.start("wait", "y", "--token=a-secret"):
            assert eventually(lambda: ctl.json("status", *admin)["leases"])
            seen = ctl.json("status", *admin)
            assert seen["usage"]["tenants"]["a"]["used_bytes"] == 1
            other = ctl.json("status", "--token=b-secret")
            assert (list(other["usage"]["tenants"]), other["leases"]) == (["b"], [])
            ctl("end-lease", seen["leases"][0]["id"], "--token=b-secret", status=7)
            ctl("end-lease", seen["leases"][0]["id"], *admin)
