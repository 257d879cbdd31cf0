"""With no --keeper, a crash loses nothing, and a stop leaves nothing."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from keeper_host import listing, protected
from programs import (
    BIN,
    Daemon,
    Stub,
    backend_options,
    eventually,
    keepers,
    lasting,
    packet_socket,
    run,
)


class Host:
    def __init__(self, folder, running):
        self.folder, self.running = folder, running
        self.address = f"unix:{folder}/socket"

    def start(self, *flags, backend="cpu", **options):
        flag, environment = backend_options(backend)
        daemon = Daemon(flag, f"--listen={self.address}", *flags, env=environment, **options)
        self.daemon = self.running.enter_context(daemon)
        return Stub(daemon.addresses[0]).lease()


@pytest.fixture
def host(short_path):
    (short_path / "sockets").mkdir()
    with contextlib.ExitStack() as running:
        yield Host(short_path / "sockets", running)


def ends(keeper, seconds=20):
    assert keeper
    return eventually(lambda: keeper not in keepers(), seconds)


@pytest.mark.parametrize("backend", ["cpu", "fake_cuda", "gpu"])
def test_bundles_survive_crashes_and_go_with_a_stop(host, backend):
    published = lasting(host.start(backend=backend).publish("x", b"survivor"))
    assert published.kept
    keeper = host.daemon.own_keeper
    for _ in range(2):
        host.daemon.kill()
        stub = host.start(backend=backend)
        assert (listing(stub), stub.contents("x")) == ({"x": published}, {"t": b"survivor"})
        assert host.daemon.own_keeper is None
    assert host.daemon.stop() == 0
    assert ends(keeper, 1)
    assert not listing(host.start(backend=backend))


def test_a_stop_ends_a_keeper_that_is_paused(host):
    host.start().publish("x", b"!")
    os.kill(host.daemon.own_keeper, signal.SIGSTOP)
    assert host.daemon.stop() == 0
    assert host.daemon.own_keeper not in keepers()


def test_it_outlives_the_daemons_process_group(host):
    host.start(start_new_session=True).publish("x", b"survivor")
    os.killpg(host.daemon.process.pid, signal.SIGKILL)
    host.daemon.kill()
    assert host.start().contents("x") == {"t": b"survivor"}


def test_a_daemon_with_only_a_port_finds_it_again(host):
    host.address = "127.0.0.1:0"
    stub = host.start()
    stub.publish("x", b"survivor")
    host.daemon.kill()
    host.address = stub.address
    assert host.start().contents("x") == {"t": b"survivor"}


def test_a_daemon_on_another_socket_finds_nothing(host):
    host.start().publish("x", b"!")
    host.daemon.kill()
    host.address += "2"
    assert not listing(host.start())


def test_a_keeper_that_dies_is_replaced_and_refilled(host):
    stub = host.start()
    stub.publish("x", b"survivor")
    os.kill(host.daemon.own_keeper, signal.SIGKILL)
    assert eventually(lambda: host.daemon.started_keeper() not in (None, host.daemon.own_keeper))
    host.daemon.own_keeper = host.daemon.started_keeper()
    assert eventually(lambda: protected(stub))
    host.daemon.kill()
    assert host.start().contents("x") == {"t": b"survivor"}


def test_an_orphan_that_holds_nothing_exits(host):
    stub = host.start()
    stub.publish("x", b"!")
    stub.Unpublish(name="x")
    with stub.mapping(stub.allocate(1)):
        pass
    host.daemon.kill()
    assert ends(host.daemon.own_keeper)


def test_an_orphan_exits_once_the_sockets_folder_is_deleted(host):
    host.start().publish("x", b"!")
    host.daemon.kill()
    assert not ends(host.daemon.own_keeper, 0.5)
    shutil.rmtree(host.folder)
    assert ends(host.daemon.own_keeper)


def test_none_turns_it_off(host):
    assert not host.start("--keeper=none").publish("x", b"!").kept
    assert host.daemon.own_keeper is None


def test_a_daemon_without_it_ends_it_so_that_no_outdated_version_returns(host):
    host.start().publish("x", b"old")
    host.daemon.kill()
    host.start("--keeper=none").publish("x", b"new")
    assert host.daemon.stop() == 0
    assert not listing(host.start())


def test_it_outlives_the_folder_that_a_relative_socket_was_named_from(host):
    (scratch := host.folder.with_name("scratch")).mkdir()
    absolute, host.address = host.address, "unix:../sockets/socket"
    host.start(cwd=scratch).publish("x", b"survivor")
    host.daemon.kill()
    scratch.rmdir()
    assert not ends(host.daemon.own_keeper, 0.5)
    host.address = absolute
    assert host.start().contents("x") == {"t": b"survivor"}


def socket_name_of(keeper):
    links = {str(path.readlink()) for path in Path(f"/proc/{keeper}/fd").iterdir()}
    rows = (line.split() for line in Path("/proc/net/unix").read_text().splitlines())
    return next("\0" + row[7][1:] for row in rows if f"socket:[{row[6]}]" in links and row[7:])


def test_no_client_can_reach_it(host):
    host.start().publish("x", b"secret")
    assert {path.name for path in host.folder.iterdir()} == {"socket", "socket.fd", "socket.lock"}
    host.daemon.kill()
    with socket.socket(socket.AF_UNIX) as listener, Path("/proc/self/ns/mnt").open() as namespace:
        listener.bind(str(host.folder / "other"))
        listener.listen()
        for shown in ([], [listener.fileno(), namespace.fileno()]):
            with packet_socket(socket_name_of(host.daemon.own_keeper)) as ask:
                assert ask("hello 1", shown).startswith("error PERMISSION_DENIED")
    assert host.start().contents("x") == {"t": b"secret"}


def test_a_container_that_takes_over_the_socket_gets_nothing(host):
    container = ["unshare", "--mount"]
    if subprocess.run([*container, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this kernel gives no mount namespace to this user")
    host.start().publish("x", b"secret")
    host.daemon.kill()
    assert not listing(host.start(wrapper=container))
    assert host.daemon.stop() == 0
    assert host.start().contents("x") == {"t": b"secret"}


def test_a_missing_keeper_program_is_named(host):
    alone = shutil.copy(BIN / "gpumemd", host.folder)
    libraries = os.environ | {"LD_LIBRARY_PATH": str(BIN.parent / "lib")}
    result = run(alone, "--backend=cpu", f"--listen={host.address}", text=True, env=libraries)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"{host.folder}/gpumemd-keeper" in result.stderr
    assert "--keeper none" in result.stderr
