import contextlib
import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from control import Control, Terminal
from programs import BIN, GIB, MIB, SANITIZED, Daemon, Stub, eventually, peak_memory, run


@pytest.fixture
def ctl(cpu_daemon):
    return Control(cpu_daemon.unix)


@pytest.mark.parametrize("size", [0, 1, 130 * MIB + 7])
def test_a_file_comes_back_as_it_went(ctl, tmp_path, size):
    data = random.randbytes(size)
    (tmp_path / "in").write_bytes(data)
    ctl("put", "a file", tmp_path / "in")
    ctl("get", "a file", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == data


@pytest.mark.parametrize("ending", ["npy", "safetensors"])
def test_a_plain_file_comes_back_under_any_ending(ctl, tmp_path, ending):
    ctl("put", "x", "-", input=b"anything")
    ctl("get", "x", tmp_path / f"out.{ending}")
    assert (tmp_path / f"out.{ending}").read_bytes() == b"anything"


def test_pipes_carry_only_the_bytes(ctl):
    data = random.randbytes(3 * MIB)
    ctl("put", "x", "-", input=data)
    assert ctl("--json", "get", "x", "-") == data


def test_an_empty_tmpdir_means_the_usual_one(ctl):
    def spools(pid):
        with contextlib.suppress(FileNotFoundError):  # Descriptors come and go.
            files = [file.readlink() for file in Path(f"/proc/{pid}/fd").iterdir()]
            return any(file.match("/tmp/gpumemctl-*") for file in files)

    with ctl.start("put", "x", "-", stdin=subprocess.PIPE, env=os.environ | {"TMPDIR": ""}) as put:
        assert eventually(lambda: spools(put.pid))


def test_only_a_large_transfer_has_a_rate(ctl):
    assert ctl("put", "x", "-", input=b"hello").endswith(b"5 B on cpu:0\n")
    assert ctl("put", "x", "-", input=bytes(MIB)).endswith(b" GB/s\n")


def test_health_can_wait_for_a_daemon(short_path):
    address = f"unix:{short_path}/s"
    ctl = Control(address)
    with ctl.start("health", "--wait", stdout=subprocess.PIPE) as waiting:
        assert "no socket" in ctl("health", "--wait", "--timeout=0.5", status=3)
        assert waiting.poll() is None
        with Daemon("--backend=cpu", f"--listen={address}"):
            assert (waiting.stdout.read(), waiting.wait()) == (b"SERVING\n", 0)


def test_tables_and_json_tell_the_same(ctl):
    version = json.loads(ctl("put", "größe", "-", "--json", input=bytes(2048)))["version"]
    [listed] = json.loads(ctl("--json", "ls"))
    assert (listed["version"], listed["resident_bytes"]) == (version, {"cpu:0": 2048})
    assert json.loads(ctl("--json", "show", "größe"))["tensors"][0]["shape"] == [2048]
    assert json.loads(ctl("--json", "status"))["usage"]["used_bytes"] == 2048
    assert json.loads(ctl("--json", "devices"))[0]["id"] == "cpu:0"
    assert json.loads(ctl("--json", "health")) == {"status": "SERVING"}
    head, row = ctl("ls").decode().splitlines()
    assert row.index("2 KiB") == head.index("SIZE")
    assert b"[2048]" in ctl("show", "größe")
    assert b"asked for with --backend cpu" in ctl("status")
    assert json.loads(ctl("--json", "ls", "other")) == []


def test_exit_statuses_tell_causes_apart(ctl, tmp_path):
    ctl("put", "x", "-", "--expected-version=absent", input=b"1")
    assert "No such file" in ctl("put", "y", tmp_path / "missing", status=1)
    assert "Is a directory" in ctl("put", "y", tmp_path, status=1)
    assert "FILE is required" in ctl("put", "y", status=2)
    assert run("gpumemctl", "-a", "unix:/nonexistent/s", "health").returncode == 3
    assert json.loads(ctl("--json", "rm", "y", status=4))["reason"] == "UNKNOWN_BUNDLE"
    assert "cpu:0" in ctl("put", "y", "-", "--device=cuda", input=b"", status=4)
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(4096 * GIB)
    assert "out of memory" in ctl("put", "y", tmp_path / "huge", status=5)
    assert "expected no version" in ctl(
        "put", "x", "-", "--expected-version=absent", input=b"", status=6
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["frobnicate"],
        ["end-lease", "x"],
        ["top", "--count=-1"],
        ["top", "--interval=nan"],
        ["rm", "x", "--expected-version=latest"],
        ["load", "x", "y", "--metadata=novalue"],
        ["wait", "x", "--next", "--after-version=1"],
    ],
)
def test_bad_usage_is_json_too(arguments):
    error = Control("unix:/nonexistent/s").json(*arguments, status=2)
    assert error["reason"] == "INVALID_ARGUMENT"


def test_a_failed_get_spares_the_existing_file_and_leaves_no_other(ctl, tmp_path):
    little_room = ["env", "--ignore-signal=XFSZ", "prlimit", f"--fsize={MIB}"]
    ctl("put", "x", "-", input=bytes(2 * MIB))
    (tmp_path / "old").write_text("precious")
    ctl("get", "unknown", tmp_path / "old", status=4)
    for name in ("old", "new"):
        assert "too large" in ctl("get", "x", tmp_path / name, status=1, wrapper=little_room)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("old", "precious")]


def test_get_keeps_a_link_and_the_mode_of_its_target(ctl, tmp_path):
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to("target")
    ctl("put", "x", "-", input=b"new")
    ctl("get", "x", tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "new"
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600


def test_get_needs_little_memory_for_a_large_file(cpu_daemon):
    if SANITIZED:
        pytest.skip("sanitizers keep freed memory")
    stub = Stub(cpu_daemon.tcp).lease()
    layout = {"dtype": "DTYPE_U8", "shape": [2 * GIB]}
    tensors = [{"handle": stub.allocate(2 * GIB), "layout": layout}]
    stub.Publish([{"header": {"name": "x", "tensor_count": 1}, "tensors": tensors}])
    command = [BIN / "gpumemctl", "-a", cpu_daemon.tcp, "get", "x", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for _ in range(2047):
            process.stdout.read(MIB)
        assert peak_memory(process.pid) < GIB
        assert len(process.stdout.read()) == MIB


def test_a_terminal_gets_a_progress_bar(cpu_daemon):
    with Terminal() as terminal:
        command = [BIN / "gpumemctl", "-a", cpu_daemon.tcp, "put", "x", "-"]
        subprocess.run(command, input=bytes(MIB), stderr=terminal.end, check=True)
        terminal.read_until(b"] 100%  1 MiB of 1 MiB")


def test_the_environment_gives_the_address_and_proxies_do_not_matter(cpu_daemon):
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), "http://127.0.0.1:1")
    result = run("gpumemctl", "status", env={"GPUMEMD_ADDRESS": cpu_daemon.tcp, **proxies})
    assert cpu_daemon.tcp.encode() in result.stdout


def test_bench_reports_each_part(ctl):
    figures = json.loads(
        ctl("--json", "bench", "--size=2MiB", "--runs=1", "--only=transfers,pinned,device,calls")
    )
    assert figures["transfer_path"] == "shared_memory"
    for work in ("upload", "download", "pinned_upload", "memset", "copy"):
        assert figures[f"{work}_gb_per_s"][str(2 * MIB)] > 0
    assert 0 < figures["allocate_us"]["median"] <= figures["allocate_us"]["p99"]
