"""load, show, get, move, wait and rm."""

import io
import json
import os
import signal
import subprocess

import numpy as np
import pytest
from control import Control, Terminal, publish, table
from programs import GIB, MIB, SANITIZED, Daemon, Stub, eventually, peak_memory
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

WEIGHTS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(3, np.int8)}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    save_file(WEIGHTS, tmp_path / "root/model.safetensors", {"format": "pt"})
    return tmp_path / "root"


@pytest.fixture
def address(root):
    flags = ["--backend=cpu", "--cpu-devices=2", "--listen=127.0.0.1:0", f"--model-root={root}"]
    with Daemon(*flags) as daemon:
        yield daemon.addresses[0]
        assert daemon.stop() == 0


@pytest.fixture
def ctl(address):
    return Control(address)


@pytest.fixture
def holder(address):
    stub = Stub(address).lease(label="worker 7", ttl_ms=600_000)
    with stub.channel:
        yield stub


def f32(shape, strides=(), offset=0):
    return {"dtype": "DTYPE_F32", "shape": shape, "strides": strides, "offset_bytes": 4 * offset}


def test_load_makes_a_version_only_of_what_changed_or_is_forced(ctl, root):
    first = ctl.json("load", "m", ".", "--expected-version=absent")
    assert (first["tensor_count"], first["reused"]) == (2, False)
    again = ctl.json("load", "m", ".")
    assert again == first | {"reused": True, "last_used_unix_ms": again["last_used_unix_ms"]}
    assert b"up to date" in ctl("load", "m", ".")
    forced = ctl.json("load", "m", ".", "--force")
    assert forced["version"] > first["version"]
    save_file({"w": WEIGHTS["w"]}, root / "model.safetensors")
    ctl("load", "m", ".", f"--expected-version={first['version']}", status=6)
    assert b"1 tensor(s)" in ctl("load", "m", ".", f"--expected-version={forced['version']}")


@pytest.mark.parametrize("flags", [[], ["--upload"]])
def test_load_takes_a_device_and_metadata(ctl, root, flags):
    ctl("load", "--metadata", "a=b=c", "m", root, "--device=cpu:1", "--metadata=d=", *flags)
    shown = ctl.json("show", "m")
    assert list(shown["resident_bytes"]) == ["cpu:1"]
    assert shown["metadata"] == {"format": "pt", "a": "b=c", "d": ""}


def test_a_file_that_only_the_client_has_needs_upload(ctl, tmp_path):
    save_file(WEIGHTS, tmp_path / "mine")
    assert "--upload" in ctl("load", "m", tmp_path / "mine", status=7)
    assert "--upload" in ctl("load", "m", "mine", status=4, cwd=tmp_path)
    assert "--upload" not in ctl("load", "m", "nowhere", status=4, cwd=tmp_path)
    assert ctl.json("load", "m", "mine", "--upload", cwd=tmp_path)["tensor_count"] == 2


@pytest.mark.parametrize("flags", [[], ["--upload"]])
def test_ctrl_c_cancels_a_load_that_shows_its_progress(ctl, root, flags):
    np.lib.format.open_memmap(root / "large.npy", "w+", np.uint8, (2 * GIB,))
    with (
        Terminal() as terminal,
        ctl.start("load", "m", root / "large.npy", *flags, stderr=terminal.end) as process,
    ):
        terminal.read_until(b" of 2 GiB")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert eventually(lambda: ctl.json("status")["usage"]["used_bytes"] == 0)
    assert ctl.json("ls") == []


def test_ls_and_show_give_holders_and_tensors(ctl, holder):
    version = ctl.json("load", "m", "model.safetensors")["version"]
    assert table(ctl("show", "m"), "NAME")[0]["HOLDERS"] == "0"
    list(holder.Open(name="m"))
    [row] = table(ctl("ls"), "NAME")
    wanted = {"VERSION": str(version), "DEVICE": "cpu:0", "HOLDERS": "1", "TENSORS": "2"}
    assert wanted.items() <= row.items()
    shown = ctl("show", "m")
    assert b"Loaded from model.safetensors" in shown
    assert [lease["CLIENT"] for lease in table(shown, "LEASE")] == ["worker 7"]
    assert [(t["TENSOR"], t["DTYPE"], t["SHAPE"], t["SIZE"]) for t in table(shown, "TENSOR")] == [
        ("b", "I8", "[3]", "3 B"),
        ("w", "F32", "[2, 3]", "24 B"),
    ]
    assert [lease["label"] for lease in ctl.json("show", "m")["holders"]] == ["worker 7"]
    assert (ctl("ls", "--names"), ctl.json("ls", "--names")) == (b"m\n", ["m"])


def test_show_folds_the_layers_of_a_model(ctl, root):
    tensors = {f"layers.{i}.fc{j}": np.zeros(j, np.int8) for i in range(30) for j in (1, 2)}
    save_file(tensors | WEIGHTS, root / "deep.safetensors")
    ctl("load", "m", "deep.safetensors")
    rows, _, advice = ctl("show", "m").rpartition(b"--all")
    assert [(t["TENSOR"], t["SHAPE"], t["COUNT"]) for t in table(rows, "TENSOR")] == [
        ("b", "[3]", "1"),
        ("layers.*.fc1", "[1]", "30"),
        ("layers.*.fc2", "[2]", "30"),
        ("w", "[2, 3]", "1"),
    ]
    assert b"62 tensors" in advice
    listed = [row["TENSOR"] for row in table(ctl("show", "m", "--all"), "TENSOR")]
    assert listed == sorted(tensors | WEIGHTS)


def test_a_terminal_gets_versions_in_groups_which_options_accept(ctl):
    version = ctl.json("load", "m", ".")["version"]
    with Terminal() as terminal, ctl.start("ls", stdout=terminal.end):
        terminal.read_until(b"\n")
        grouped = terminal.read_until(b"\n").split()[1].decode()
    assert ([len(group) for group in grouped.split("_")], int(grouped)) == ([4] * 4, version)
    ctl("rm", "m", "--expected-version", grouped)


def test_rm_tries_every_name(ctl):
    for name in "abc":
        ctl("put", name, "-", input=b"")
    assert "one name" in ctl("rm", "a", "b", "--expected-version=1", status=2)
    assert ctl("rm", "a", "b") == b'removed "a"\nremoved "b"\n'
    first, second = ctl("rm", "a", "c", "b", status=4).splitlines()
    assert ('"a"' in first, '"b"' in second, ctl.json("ls")) == (True, True, [])


def test_rm_takes_each_name_as_it_is(ctl):
    for name in ("a", "b", "ls", "[a]", "[a,b]"):
        ctl("put", name, "-", input=b"")
    assert '"--jsn"' in ctl("rm", "a", "--jsn", status=2)
    assert ctl("rm", "[a]", "--timeout=9", "[a,b]", "ls").count(b"removed") == 3
    assert ctl.json("ls", "--names") == ["a", "b"]


@pytest.mark.parametrize("command", ["show", "rm"])
def test_part_of_a_name_suggests_the_whole(ctl, command):
    ctl("put", "pretrained/org/model:cpu0", "-", input=b"")
    assert 'did you mean "pretrained/org/model:cpu0"?' in ctl(command, "org/model", status=4)


@pytest.mark.parametrize(("typed", "meant"), [("list", "ls"), ("delete", "rm"), ("lod", "load")])
def test_an_unknown_command_suggests_the_right_one(ctl, typed, meant):
    assert f'unknown command "{typed}"; did you mean "{meant}"?' in ctl(typed, "m", status=2)


@pytest.fixture
def spool(tmp_path):
    """The options that give gpumemctl a $TMPDIR, which it must leave empty."""
    (tmp_path / "spool").mkdir()
    yield {"env": os.environ | {"TMPDIR": str(tmp_path / "spool")}}
    assert list((tmp_path / "spool").iterdir()) == []


def test_load_reads_a_pipe(ctl, root, spool):
    data = (root / "model.safetensors").read_bytes()
    assert b"2 tensor(s)" in ctl("load", "m", "-", input=data, **spool)
    assert "standard input: " in ctl("load", "m", "-", input=data[:-1], status=1, **spool)
    closed = {"preexec_fn": lambda: os.close(0)}
    assert "cannot read standard input" in ctl("load", "m", "-", status=1, **closed, **spool)
    ctl("get", "m", root / "out.safetensors")
    np.testing.assert_equal(load_file(root / "out.safetensors"), WEIGHTS)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_load_that_waits_for_its_pipe_ends_on_a_signal(ctl, spool, tmp_path, ending):
    with ctl.start("load", "m", "-", stdin=subprocess.PIPE, **spool) as process:
        assert eventually(lambda: list((tmp_path / "spool").glob("*/*")))
        process.send_signal(ending)
        assert process.wait(60) == -ending


def test_get_writes_out_aliases_and_strides(ctl, holder, tmp_path):
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    views = {
        "whole": (base, f32([4, 6])),
        "tied": (base, f32([4, 6])),
        "row": (base[2], f32([6], offset=12)),
        "transposed": (base.T, f32([6, 4], [1, 6])),
        "reversed": (base[::-1, 1::2], f32([4, 3], [-6, 2], 19)),
        "broadcast": (np.broadcast_to(base[1], (3, 6)), f32([3, 6], [0, 1], 6)),
    }
    publish(holder, "m", base.tobytes(), {"k": "v"}, **{k: v[1] for k, v in views.items()})
    ctl("get", "m", tmp_path / "out.safetensors")
    back = load_file(tmp_path / "out.safetensors")
    assert {k: v.tolist() for k, v in back.items()} == {k: v[0].tolist() for k, v in views.items()}
    with safe_open(tmp_path / "out.safetensors", "numpy") as file:
        assert file.metadata() == {"k": "v"}
    piped = ctl("get", "m", "-", "--format=npy", "--tensor=transposed")
    assert np.array_equal(np.load(io.BytesIO(piped)), base.T)
    assert ctl("get", "m", "-", "--format=raw", "--tensor=row") == base[2].tobytes()


def test_get_streams_a_strided_tensor_larger_than_its_window(ctl, holder):
    row = np.random.default_rng(0).random(MIB, np.float32)
    publish(holder, "m", row.tobytes(), w=f32([2, 80, MIB - 1], [1, 0, 1]))
    with ctl.start("get", "m", "-", "--format=raw", stdout=subprocess.PIPE) as process:
        for index in range(160):
            if index == 159 and not SANITIZED:  # Sanitizers keep freed memory.
                assert peak_memory(process.pid) < 500 * MIB
            expected = row[index // 80 :][: MIB - 1].tobytes()
            assert process.stdout.read(len(expected)) == expected
        assert (process.stdout.read(), process.wait()) == (b"", 0)


def test_get_refuses_what_a_format_cannot_hold_and_writes_nothing(ctl, holder, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    publish(holder, "m", bytes(16), half={"dtype": "DTYPE_BF16"}, wide={"dtype": "DTYPE_C128"})
    assert "--format" in ctl("get", "m", out / "x.bin", status=2)
    assert "--tensor" in ctl("get", "m", out / "x.npy", status=2)
    assert "BF16" in ctl("get", "m", out / "x.npy", "--tensor=half", status=1)
    assert "C128" in ctl("get", "m", out / "x.safetensors", status=1)
    assert "other" in ctl("get", "m", out / "x.npy", "--tensor=other", status=2)
    assert list(out.iterdir()) == []


def test_move_goes_there_and_back(ctl, tmp_path):
    version = ctl.json("load", "m", ".")["version"]
    moved = ctl.json("move", "m", "cpu:1")
    assert (moved["version"], list(moved["resident_bytes"])) == (version, ["cpu:1"])
    assert table(ctl("ls"), "NAME")[0]["DEVICE"] == "cpu:1 (moved)"
    ctl("move", "m", "cpu:2", status=4)
    ctl("move", "m", "--expected-version=1", status=6)
    assert b"on cpu:0" in ctl("move", "m")
    ctl("get", "m", tmp_path / "w.npy", "--tensor=w")
    assert np.array_equal(np.load(tmp_path / "w.npy"), WEIGHTS["w"])


def test_wait_ends_with_a_version_or_in_time(ctl):
    ctl("wait", "m", "--timeout=1", status=8)
    flags = []
    for _ in range(2):
        with ctl.start("--json", "wait", "m", *flags, stdout=subprocess.PIPE) as waiting:
            assert eventually(lambda: ctl.json("status")["leases"])
            assert waiting.poll() is None
            version = ctl.json("put", "m", "-", input=b"")["version"]
            assert json.load(waiting.stdout)["version"] == version
            assert waiting.wait() == 0
        flags = [f"--after-version={version}"]
    assert ctl.json("wait", "m")["version"] == version
    assert ctl.json("wait", "m", f"--after-version={version + 1}")["version"] == version
    ctl("wait", "m", "--next", "--timeout=1", status=8)
