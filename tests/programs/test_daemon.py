"""The daemon as a process: starting, stopping, and its clients' deaths."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from programs import BIN, GIB, MIB, SANITIZED, Daemon, Stub, eventually, run

HEALTH = "grpc.health.v1.Health"
SERVING, NOT_SERVING = 1, 2
NOBODY = 65534


def refusal(*arguments):
    result = run("gpumemd", "--backend=cpu", *arguments, text=True)
    assert result.returncode != 0
    assert result.stdout == ""
    return result.stderr


@pytest.fixture
def holder(daemon):
    """A C++ client that holds 4 MiB, blocked as it writes them to a pipe."""
    run("gpumemctl", "-a", daemon.unix, "put", "x", "-", input=bytes(4 * MIB))
    command = [BIN / "gpumemctl", "-a", daemon.unix, "get", "x", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        run("gpumemctl", "-a", daemon.unix, "rm", "x")
        yield process
        process.kill()


def test_a_local_client_keeps_its_memory_when_paused_and_loses_it_when_killed(stub, holder):
    holder.send_signal(signal.SIGSTOP)
    assert not eventually(lambda: stub.used() < 4 * MIB, 0.5)
    holder.kill()
    assert eventually(lambda: stub.GetUsage().total.reserved_bytes == 0, 2)


def test_sigterm_ends_it_with_clients_attached_and_transfers_running(daemon, stub, holder):
    handle = stub.allocate(256 * MIB)
    stalled, attached = stub.Download(handle=handle), stub.KeepLease()
    health = Stub(daemon.tcp, HEALTH).Watch()
    next(stalled), next(attached)
    assert next(health).status == SERVING
    assert daemon.stop(seconds=5) == 0
    assert dict(attached.trailing_metadata())["gpumemd-reason"] == "SHUTTING_DOWN"
    assert next(health).status == NOT_SERVING
    assert not Path(daemon.unix.removeprefix("unix:")).exists()


def test_shutdown_runs_to_its_end_after_large_downloads():
    for _ in range(1 if SANITIZED else 8):  # What gRPC leaves behind differs from run to run.
        with Daemon("--backend=cpu", "--listen=127.0.0.1:0", stderr=subprocess.PIPE) as daemon:
            transfers = ["bench", "--size=96MiB", "--runs=1", "--only=transfers"]
            assert run("gpumemctl", "-a", daemon.addresses[0], *transfers).returncode == 0
            daemon.process.terminate()
            assert "without finishing" not in daemon.process.communicate()[1]


def test_it_answers_while_a_large_lease_is_freed(daemon, stub):
    stub.allocate(20 * GIB if daemon.backend == "gpu" else 512 * MIB)
    for _ in range(1 if SANITIZED else 10):
        stub.Batch(operations=[{"allocate": {"size_bytes": 1}}] * 16384)
    closing = stub.CloseLease(future=True)
    options = [("grpc.use_local_subchannel_pool", 1)]
    while True:
        check = Stub(daemon.tcp, HEALTH, options).Check(future=True)
        assert check.result(timeout=1).status == SERVING
        usage = Stub(daemon.tcp, options=options).GetUsage(future=True).result(timeout=1)
        if closing.done() and not usage.total.reserved_bytes + usage.devices[0].cached_bytes:
            break


def test_a_second_daemon_leaves_a_live_address_alone(cpu_daemon):
    taken = f"another gpumemd is serving there, as process {cpu_daemon.process.pid}"
    assert taken in refusal("--listen", cpu_daemon.unix)
    assert "port is in use" in refusal("--listen", cpu_daemon.tcp)
    assert "port is in use" in refusal("--listen", cpu_daemon.tcp.replace("127.0.0.1", "localhost"))
    for address in cpu_daemon.addresses:
        assert run("gpumemctl", "-a", address, "health").returncode == 0


def test_a_restart_after_sigkill_needs_no_cleanup_and_repeats_no_version(short_path):
    listen, versions = [f"unix:{short_path}/new folder/s", "127.0.0.1:0"], []
    for _ in range(2):
        with Daemon("--backend=cpu", *(f"--listen={address}" for address in listen)) as daemon:
            listen[1] = daemon.addresses[-1]
            assert run("gpumemctl", "-a", listen[0], "put", "x", "-", input=b"").returncode == 0
            versions.append(Stub(listen[1]).List().bundles[0].version)
    assert versions[1] > versions[0]


def test_it_takes_no_path_that_is_not_its_own(short_path):
    (short_path / "file").write_text("precious")
    assert "is no socket" in refusal("--listen", short_path / "file")
    assert (short_path / "file").read_text() == "precious"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(short_path / "other"))
        other.listen()
        assert "another program" in refusal("--listen", short_path / "other")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--listen=0.0.0.0:0", "--insecure"),
        ("--listen=[::]:0", "--insecure"),
        ("--listen=nonsense", "unix:PATH or HOST:PORT"),
        ("--listen=unix:/" + "x" * 120, "too long"),
        ("--memory-limit=lots", "is not a size"),
        ("--memory-limit=1MiB", "less than one block"),
        ("--cpu-devices=0", "--cpu-devices"),
        ("--socket-mode=999", "octal"),
    ],
)
def test_a_bad_address_or_value_keeps_it_from_starting(flag, message):
    assert message in refusal(flag)


def test_insecure_allows_other_addresses_in_a_network_namespace():
    wrapper = ["unshare", "--net"]
    if subprocess.run([*wrapper, "true"], check=False).returncode != 0:
        pytest.skip("this user cannot make a network namespace")
    with Daemon("--backend=cpu", "--listen=0.0.0.0:0", "--insecure", wrapper=wrapper) as daemon:
        assert daemon.addresses[0].startswith("0.0.0.0:")


def test_each_kind_of_bad_socket_has_its_own_message(cpu_daemon, short_path):
    def message(path, program="gpumemctl", **options):
        result = run(program, "-a", f"unix:{path}", "status", text=True, **options)
        assert result.returncode != 0
        return result.stderr

    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(short_path / "stale"))
    assert "there is no socket" in message(short_path / "missing")
    assert "is stale" in message(short_path / "stale")
    assert "too long" in message(short_path / ("x" * 120))
    if os.geteuid() != 0 or not (BIN.parent / "CMakeCache.txt").exists():
        pytest.skip("needs root, to act as another user, and a program that runs when copied")
    short_path.chmod(0o755)
    program = shutil.copy(BIN / "gpumemctl", short_path)
    stranger = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    assert "no permission" in message(short_path / "gpumemd.sock", program, **stranger)


@pytest.mark.parametrize("user", [0, NOBODY])
def test_daemon_and_client_meet_with_no_flags(user):
    """In a mount namespace with an empty /run and /tmp, so that no real daemon is met."""
    if os.geteuid() != 0 or subprocess.run(["unshare", "-m", "true"], check=False).returncode:
        pytest.skip("this user cannot make a mount namespace")
    script = f"""
import os, subprocess
subprocess.run("mount -t tmpfs none /run && mkdir /run/build"
               " && mount --bind {BIN.parent} /run/build && mount -t tmpfs none /tmp",
               shell=True, check=True)
os.environ.pop("GPUMEMD_ADDRESS", None)
def start(name, *arguments):
    return subprocess.Popen([f"/run/build/{BIN.name}/{{name}}", *arguments], user={user},
                            stdout=subprocess.PIPE, text=True)
daemon = start("gpumemd")
print(daemon.stdout.readline() + start("gpumemctl", "health").stdout.read(), end="")
daemon.terminate()
daemon.wait()
"""
    output = subprocess.check_output(["unshare", "-m", sys.executable, "-c", script], text=True)
    directory = f"/tmp/gpumemd-{user}" if user else "/run/gpumemd"
    assert output == f"ready unix:{directory}/gpumemd.sock\nSERVING\n"


def test_compute_sanitizer_finds_nothing_from_start_to_shutdown(short_path):
    if not Path("/dev/nvidiactl").exists() or not shutil.which("compute-sanitizer"):
        pytest.skip("needs a GPU and compute-sanitizer")
    log = short_path / "log"
    wrapper = ["compute-sanitizer", "--leak-check=full", "--error-exitcode=9", f"--log-file={log}"]
    listen = ["--listen=127.0.0.1:0", f"--listen=unix:{short_path}/s"]
    with Daemon("--backend=cuda", *listen, wrapper=wrapper) as daemon:
        for address in daemon.addresses:
            assert run("round_trip", BIN / "gpumemd", address).returncode == 0
            parts = ["--size=16MiB", "--runs=1", "--only=transfers,sizes,pinned,device,calls"]
            assert run("gpumemctl", "-a", address, "bench", *parts).returncode == 0
            assert run("gpumemctl", "-a", address, "put", "x", BIN / "gpumemd").returncode == 0
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(str(short_path / "s"))
            pid = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
        os.kill(pid, signal.SIGTERM)
        assert daemon.process.wait(20) == 0, log.read_text()
    assert "ERROR SUMMARY: 0 errors" in log.read_text()
    assert "0 bytes leaked" in log.read_text()
