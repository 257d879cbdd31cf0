"""The engines' caches, their election, and the plugins' entry points."""

import io
import logging
import os
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from support import Program, run

from gpumemd._engines import caches
from gpumemd._engines.caches import Caches

pytestmark = pytest.mark.gpumemd(allow_leaks=True)


def start(client, folder, *made, versions="1", recipe=None):
    """A container's start, which compiles the files `made`. Returns the names that it then has."""
    shutil.rmtree(folder, ignore_errors=True)
    kept = Caches([folder], "caches", versions, recipe, logging.getLogger())
    kept.restore(client)
    for name in made:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
        (folder / name).chmod(0o755)
    kept.save(client)
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_each_start_gets_what_earlier_ones_compiled(client, tmp_path):
    start(client, tmp_path, "a/kernel.so", "a/build.lock")
    start(client, tmp_path, "b")
    (published,) = client.list()
    assert start(client, tmp_path) == {"a/kernel.so", "b"}
    assert (tmp_path / "a/kernel.so").read_text() == "a/kernel.so"
    assert os.access(tmp_path / "a/kernel.so", os.X_OK)
    assert client.list() == [published]


def test_other_settings_get_nothing_and_an_upgrade_frees_the_old(client, tmp_path):
    start(client, tmp_path, "a")
    assert start(client, tmp_path, recipe="other") == set()
    assert start(client, tmp_path, "b", versions="2") == {"b"}
    assert len(client.list()) == 1


@pytest.mark.gpumemd(tenants=[{"name": "other", "credentials": [{"token": "o" * 32}]}])
def test_caches_never_cross_tenants(daemon, client, tmp_path):
    other = daemon.connect(token="o" * 32)
    start(other, tmp_path, "theirs")
    assert start(client, tmp_path, "ours") == {"ours"}
    assert start(other, tmp_path) == {"theirs"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("../escaped", tarfile.REGTYPE), ("link/escaped", tarfile.REGTYPE), ("a", tarfile.SYMTYPE)],
)
def test_nothing_is_written_outside_the_folder(name, kind, client, tmp_path, caplog):
    folder = tmp_path / "cache"
    start(client, folder, "first")
    (folder / "link").symlink_to(tmp_path)
    member, packed = tarfile.TarInfo(name), io.BytesIO()
    member.type, member.linkname = kind, "first"
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(member)
    client.publish(client.list()[0].name, {"0": packed.getvalue()})
    Caches([folder], "caches", "1", None, logging.getLogger()).restore(client)
    assert "Could not restore" in caplog.text
    assert list(tmp_path.iterdir()) == [folder]
    assert {path.name for path in folder.iterdir()} == {"first", "link"}


def test_caches_are_restored_by_a_python_without_tar_filters(client, tmp_path, monkeypatch):
    monkeypatch.delattr(tarfile, "data_filter", raising=False)  # As in 3.11.2, of Debian 12.
    start(client, tmp_path, "first")
    assert start(client, tmp_path) == {"first"}


def test_caches_past_the_limit_are_not_kept(client, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(caches, "LARGEST_BYTES", 3)
    start(client, tmp_path, "four")
    assert "the limit is 3" in caplog.text
    assert client.list() == []


def candidate(daemon, group="pair"):
    """For each line, it tries for that many seconds to become active, and says whether it is."""
    source = """
        from gpumemd._engines.election import Election
        election = Election(gpumemd.connect(), sys.argv[1])
        for line in sys.stdin:
            print(election.win(eval(line)))
    """
    return Program(source, group, address=daemon.address)


def wins(program, timeout):
    program.tell(timeout)
    return {"True": True, "False": False}[program.read()]


@pytest.mark.parametrize("folder_is_new", [False, True])
def test_two_are_never_active_together(folder_is_new, daemon):
    with candidate(daemon) as first, candidate(daemon) as second:
        assert wins(first, 10)
        assert not wins(second, 0.2)
        with candidate(daemon, "another") as stranger:
            assert wins(stranger, 10)
        first.process.send_signal(signal.SIGSTOP)  # It cannot tell the next daemon of itself.
        daemon.stop()
        if folder_is_new:
            folder = Path(daemon.address.removeprefix("unix:")).parent
            shutil.rmtree(folder)
            daemon.model_root.mkdir(parents=True)
        daemon.start()
        assert not wins(second, 1)
        first.process.kill()
        assert wins(second, None)


def test_the_plugins_import_nothing_until_they_are_asked_for():
    source = """
        import importlib.metadata
        for name in [name for name in sys.modules if name.startswith("gpumemd")]:
            del sys.modules[name]
        for group in ("vllm.general_plugins", "sglang.srt.plugins"):
            importlib.metadata.entry_points(group=group)["gpumemd"].load()
        print(*sorted(name for name in sys.modules if name.startswith(("gpumemd", "torch"))))
    """
    assert run(source) == "gpumemd_plugins gpumemd_plugins.imports"
