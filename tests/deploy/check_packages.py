"""The .deb and the tarball, each in a bare Debian."""

import os
import re
import shutil
import socket
import subprocess
import sys

from containers import ROOT, SOCKET, Container, make_model, output, peer_of, stop

PACKAGES = ROOT / "build/deployment/packages"


def run_the_job(container, control, folder):
    """A worker outside has the model loaded and verifies it, and the packaged client lists it."""
    variables = {"GPUMEMD_ADDRESS": f"unix:{folder}/run/{SOCKET}", "CUDA_VISIBLE_DEVICES": ""}
    worker = [sys.executable, ROOT / "deploy/worker/worker.py", "--once"]
    printed = output(*worker, env=os.environ | variables)
    version = re.fullmatch(r"verified version (\d+) .*\n", printed)[1]
    assert version in container.run(control, "--json", "ls")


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
    flags = ["--model-root=/srv/models", "--metrics-listen=127.0.0.1:0"]
    daemon = container.start("/opt/some where/bin/gpumemd", *flags)
    assert daemon.stdout.readline().startswith("ready")
    run_the_job(container, "/opt/some where/bin/gpumemctl", folder)
    assert stop(daemon, folder / "run") == 0


def test_the_deb_installs_a_service_that_runs(stack, folder):
    container = bare_debian(stack, folder)
    (deb,) = PACKAGES.glob("*.deb")
    shutil.copy(deb, container.root / "tmp")
    container.run("apt-get", "install", "-y", "-qq", "--no-install-recommends", f"/tmp/{deb.name}")
    for path in (
        "man/man8/gpumemd.8",
        "man/man1/gpumemctl.1",
        "bash-completion/completions/gpumemd",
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
    verify = ["systemd-analyze", "verify", "--man=no", f"--root={container.root}", unit.name]
    assert output(*verify, stderr=subprocess.STDOUT) == ""
    output("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)

    # What systemd would do, short of its sandbox.
    settings = dict(re.findall(r"^(\w+)=(.*)", unit.read_text(), re.MULTILINE))
    container.run("chown", f"{settings['User']}:", f"/run/{settings['RuntimeDirectory']}")
    config = container.root / "etc/gpumemd/gpumemd.toml"
    config.write_text(config.read_text().replace("# model-root", "model-root"))
    supervisor = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    supervisor.bind(str(folder / "run/notify"))
    supervisor.settimeout(60)
    (folder / "run/notify").chmod(0o666)
    options = [f"--user={settings['User']}", "--env=NOTIFY_SOCKET=/run/gpumemd/notify"]
    daemon = container.start(*settings["ExecStart"].split(), options=[*options, "--cap-drop=all"])
    assert supervisor.recv(100) == b"READY=1"
    assert peer_of(folder / "run" / SOCKET)[1] != 0
    member = ["--user=nobody:gpumemd", "--cap-drop=all"]
    assert container.run("gpumemctl", "health", options=member) == "SERVING\n"
    run_the_job(container, "gpumemctl", folder)
    assert stop(daemon, folder / "run") == 0

    container.run("dpkg", "--remove", "gpumemd")
    assert not unit.exists()
    assert "\nmodel-root" in config.read_text()
