"""The daemon's image, as it runs with no arguments."""

import shutil
import subprocess

import pytest
from containers import ROOT, SOCKET, Container, image_config, make_model, peer_of, stop

FAKE_DRIVER = ROOT / "build/release/fake_cuda"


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

    assert stop(daemon, folder / "run") == 0
    with pytest.raises(subprocess.CalledProcessError):
        container.run(*health_check)
    assert not shutil.which("gcc", path=container.root / "usr/bin")


def test_the_same_image_uses_a_driver_that_is_mounted_into_it(stack, folder):
    if not (FAKE_DRIVER / "libcuda.so.1").exists():
        pytest.skip("build/release has no fake CUDA driver")
    volumes = [f"{FAKE_DRIVER}:/driver:ro", f"{make_model(folder)}:/models:ro"]
    container, _ = start_daemon(stack, *volumes, env={"LD_LIBRARY_PATH": "/driver"})
    container.run("gpumemctl", "put", "model", "/models/perceptron.safetensors")
    assert "cuda:0" in container.run("gpumemctl", "--json", "ls")
