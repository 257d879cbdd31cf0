"""The daemon's image, alone and with a keeper."""

import json
import shutil
import signal
import subprocess

import pytest
from containers import ROOT, SOCKET, Container, image_config, make_model, peer_of, ready, stop
from survival import Served, Worker

FAKE_DRIVER = ROOT / "build/release/fake_cuda"
KEEPER = {"GPUMEMD_KEEPER": "/run/gpumemd-keeper/keeper.sock"}


def start_daemon(stack, *volumes, **options):
    container = Container(stack, "gpumemd", volumes, **options)
    daemon = container.start(*image_config("gpumemd")["Entrypoint"])
    assert daemon.stdout.readline() == f"ready unix:/run/gpumemd/{SOCKET}\n"
    return container, daemon


def test_it_serves_a_worker_as_a_user_without_privileges(stack, folder):
    container, daemon = start_daemon(stack, f"{make_model(folder)}:/models:ro")
    run = container.root / "run/gpumemd"
    (folder / "run").symlink_to(run)  # A socket's path must be short.
    assert peer_of(folder / "run" / SOCKET)[1:] == [10001, 10001]
    kind, *health_check = image_config("gpumemd")["Healthcheck"]["Test"]
    assert (kind, container.run(*health_check)) == ("CMD", "SERVING\n")

    worker = Container(stack, "gpumemd-worker", [f"{run}:/run/gpumemd:ro"])
    command = [*image_config("gpumemd-worker")["Cmd"], "--once"]
    assert worker.run(*command).startswith("verified")
    with pytest.raises(subprocess.CalledProcessError):
        worker.run(*command, options=["--user=10002:10002"])

    # Another user of the socket's group, with nothing else in common.
    guest = Container(stack, "gpumemd", [f"{run}:/run/gpumemd:ro"], user="10002:10001")
    figures = json.loads(guest.run("gpumemctl", "--json", "bench", "--size=4MiB", "--runs=1"))
    assert figures["transfer_path"] == "shared_memory"

    assert stop(daemon, folder / "run") == 0
    with pytest.raises(subprocess.CalledProcessError):
        container.run(*health_check)
    assert (container.root / "etc/ssl/certs/ca-certificates.crt").stat().st_size > 0
    assert not shutil.which("gcc", path=container.root / "usr/bin")


def test_the_same_image_keeps_the_model_while_the_daemon_is_killed(stack, folder):
    keeper = Container(stack, "gpumemd", env=KEEPER)
    ready(keeper.start("gpumemd-keeper"))
    volumes = [
        f"{keeper.root}/run/gpumemd-keeper:/run/gpumemd-keeper:ro",
        f"{make_model(folder / 'models')}:/models:ro",
    ]
    container, daemon = start_daemon(stack, *volumes, env=KEEPER)
    run = folder / "run"
    run.symlink_to(container.root / "run/gpumemd")
    worker = Container(stack, "gpumemd-worker", [f"{run.resolve()}:/run/gpumemd:ro"])
    workers = [Worker(stack, *worker.command(image_config("gpumemd-worker")["Cmd"]))]
    served = Served(workers, folder / "models", run / SOCKET)

    assert stop(daemon, run, signal.SIGKILL) != 0
    served.expect_workers_to_go_on()
    ready(container.start("gpumemd"))
    served.expect_it_kept()


def test_the_same_image_uses_a_driver_that_is_mounted_into_it(stack, folder):
    if not (FAKE_DRIVER / "libcuda.so.1").exists():
        pytest.skip("build/release has no fake CUDA driver")
    volumes = [f"{FAKE_DRIVER}:/driver:ro", f"{make_model(folder)}:/models:ro"]
    container, _ = start_daemon(stack, *volumes, env={"LD_LIBRARY_PATH": "/driver"})
    container.run("gpumemctl", "put", "model", "/models/perceptron.safetensors")
    assert "cuda:0" in container.run("gpumemctl", "--json", "ls")
