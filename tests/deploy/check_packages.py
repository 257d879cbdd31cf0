"""The .deb packages, the wheel and the tarball, each in a bare Debian."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys

from containers import PACKAGES, ROOT, SOCKET, Container, make_model, output, peer_of, ready, stop
from survival import Served, Worker

PYTEST = """
import gpumemd, pytest

@pytest.mark.gpumemd(memory_limit="64MiB")
def test_it_runs_out(gpumemd_client):
    with pytest.raises(gpumemd.OutOfMemoryError):
        gpumemd_client.allocate(128 << 20)
"""


def run_the_job(stack, container, control, folder):
    """A worker outside has the model loaded and verifies it, and the packaged client lists it."""
    variables = {"GPUMEMD_ADDRESS": f"unix:{folder}/run/{SOCKET}", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, ROOT / "deploy/worker/worker.py"]
    worker = Worker(stack, *command, env=os.environ | variables)
    served = Served([worker], folder / "models", folder / "run" / SOCKET)
    assert str(served.version) in container.run(control, "--json", "ls")
    return served


def settings_of(unit):
    return dict(re.findall(r"^(\w+)=(.*)", unit.read_text(), re.MULTILINE))


def start_unit(container, unit, folder):
    """What systemd would do, short of its sandbox."""
    settings = settings_of(unit)
    owner, mode = f"--owner={settings['User']}", settings.get("RuntimeDirectoryMode", "755")
    container.run("install", "-d", owner, f"--mode={mode}", f"/run/{settings['RuntimeDirectory']}")
    if state := settings.get("StateDirectory"):
        container.run("install", "-d", owner, "--mode=700", f"/var/lib/{state}")
    notify = folder / "run/notify"
    options = [f"--user={settings['User']}", "--env=NOTIFY_SOCKET=/run/gpumemd/notify"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        notify.unlink(missing_ok=True)
        supervisor.bind(str(notify))
        supervisor.settimeout(60)
        notify.chmod(0o666)
        command = settings["ExecStart"].split()
        process = container.start(*command, options=[*options, "--cap-drop=all"])
        assert supervisor.recv(100) == b"READY=1"
    return process


def record_systemctl(container):
    """Makes the package's scripts believe that systemd runs. Returns the file of their commands."""
    (container.root / "run/systemd/system").mkdir(parents=True)
    program = container.root / "usr/bin/systemctl"
    program.write_text('#!/bin/sh\necho "$@" >>/tmp/systemctl\n')
    program.chmod(0o755)
    return container.root / "tmp/systemctl"


def bare_debian(stack, folder):
    (folder / "run").mkdir()
    volumes = [f"{folder}/run:/run/gpumemd", f"{make_model(folder / 'models')}:/srv/models:ro"]
    return Container(stack, "localhost/base", volumes, confined=False)


def test_the_tarball_runs_from_anywhere_with_nothing_installed(stack, folder):
    container = bare_debian(stack, folder)
    (tarball,) = PACKAGES.glob("*.tar.gz")
    output("tar", "-xf", tarball, "-C", folder)
    shutil.move(folder / tarball.name.removesuffix(".tar.gz"), container.root / "opt/some where")
    assert (container.root / "opt/some where/share/man/man8/gpumemd.8").exists()
    programs, keeper = "/opt/some where/bin", "/tmp/keeper.sock"
    ready(container.start(f"{programs}/gpumemd-keeper", f"--listen={keeper}"))
    flags = ["--model-root=/srv/models", "--metrics-listen=127.0.0.1:0", f"--keeper={keeper}"]
    daemon = ready(container.start(f"{programs}/gpumemd", *flags))
    served = run_the_job(stack, container, f"{programs}/gpumemctl", folder)

    assert stop(daemon, folder / "run", signal.SIGKILL) != 0
    served.expect_workers_to_go_on()
    daemon = ready(container.start(f"{programs}/gpumemd", *flags))
    served.expect_it_kept()
    assert stop(daemon, folder / "run") == 0


def test_the_deb_installs_services_that_keep_the_model_through_an_upgrade(stack, folder):
    container = bare_debian(stack, folder)
    (deb,) = PACKAGES.glob("gpumemd_*.deb")
    shutil.copy(deb, container.root / "tmp")
    container.run("apt-get", "install", "-y", "-qq", "--no-install-recommends", f"/tmp/{deb.name}")
    for path in (
        "man/man8/gpumemd.8",
        "man/man8/gpumemd-keeper.8",
        "man/man1/gpumemctl.1",
        "bash-completion/completions/gpumemd",
        "doc/gpumemd/examples/python/gateway.py",
    ):
        assert (container.root / "usr/share" / path).stat().st_size > 0

    # Only systemd's own units are missing there.
    unit = container.root / "lib/systemd/system/gpumemd.service"
    shutil.copytree(
        "/lib/systemd/system",
        unit.parent,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=lambda _, names: [name for name in names if not name.endswith(".target")],
    )
    keeper = unit.with_name("gpumemd-keeper.service")
    for each in (unit, keeper):
        verify = ["systemd-analyze", "verify", "--man=no", f"--root={container.root}", each.name]
        assert output(*verify, stderr=subprocess.STDOUT) == ""
        output("systemd-analyze", "security", "--offline=true", "--threshold=20", each)
        assert not settings_of(each).keys() & {"BindsTo", "PartOf", "Requires"}
        assert settings_of(each)["RuntimeDirectoryPreserve"] == "yes"
    wanted = re.findall(r"^Wants=(.*)", unit.read_text(), re.MULTILINE)
    assert keeper.name in wanted
    assert all(unit.with_name(name).exists() for name in wanted if name.startswith("gpumemd"))
    exempt = 'do shift; print grep { "$ARGV[0]" =~ $_ } keys %{$nrconf{override_rc}}'
    for each in (unit, keeper):
        printed = container.run(
            "perl", "-e", exempt, "/etc/needrestart/conf.d/gpumemd.conf", each.name
        )
        assert bool(printed) == (each == keeper)

    config = container.root / "etc/gpumemd/gpumemd.toml"
    config.write_text(config.read_text().replace("# model-root", "model-root"))
    start_unit(container, keeper, folder)
    daemon = start_unit(container, unit, folder)
    assert peer_of(folder / "run" / SOCKET)[1] != 0
    member = ["--user=nobody:gpumemd", "--cap-drop=all"]
    assert container.run("gpumemctl", "health", options=member) == "SERVING\n"
    served = run_the_job(stack, container, "gpumemctl", folder)

    # To dpkg, installing the same version again is an upgrade.
    commands = record_systemctl(container)
    container.run("dpkg", "--install", f"/tmp/{deb.name}")
    assert commands.read_text() == "daemon-reload\n"
    assert stop(daemon, folder / "run") == 0
    served.expect_workers_to_go_on()
    start_unit(container, unit, folder)
    served.expect_it_kept()

    container.run("dpkg", "--remove", "gpumemd")
    assert commands.read_text().endswith(f"disable --now {unit.name}\nstop {keeper.name}\n")
    assert not unit.exists()
    assert "\nmodel-root" in config.read_text()


def test_a_user_tests_their_programs_with_the_packages_alone(stack, folder):
    volumes = [f"{PACKAGES}:/packages:ro", f"{ROOT}/examples/cpp:/examples:ro"]
    container = Container(stack, "localhost/base", volumes, confined=False)
    (container.root / "tmp/test_memory.py").write_text(PYTEST)
    install = """
        apt-get install -y -qq --no-install-recommends /packages/*.deb \\
          ca-certificates cmake g++ libgtest-dev make python3-venv
        python3 -m venv /opt/venv
        /opt/venv/bin/pip install --quiet /packages/gpumemd-*.whl pytest"""
    container.run("sh", "-ec", install)
    test = """
        cd /tmp && /opt/venv/bin/pytest -q test_memory.py
        cmake -S /examples -B build && cmake --build build --target cache_test
        build/cache_test"""
    printed = container.run("sh", "-ec", test, options=["--user=nobody"])
    assert "1 passed" in printed
    assert "[  PASSED  ] 2 tests" in printed
