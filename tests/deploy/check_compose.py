"""deploy/compose: Compose resolves the files, and buildah runs each service as they describe it."""

import json
import shutil
import signal

from containers import ROOT, SOCKET, Container, image_config, output, ready, stop
from survival import Served, Worker


def services(*files):
    flags = [f"--file={ROOT}/deploy/compose/{name}" for name in files]
    return json.loads(output("docker-compose", *flags, "config", "--format=json"))["services"]


def create(stack, folder, service):
    """Returns the service's container and command."""
    volumes = [
        f"{folder / volume['source']}:{volume['target']}" + ":ro" * volume.get("read_only", False)
        for volume in service["volumes"]
    ]
    # The keeper's image is the daemon's, built under another name.
    image = service["image"].removesuffix("-keeper")
    container = Container(stack, image, volumes, service.get("user"), service.get("environment"))
    for volume in service["volumes"]:
        # An empty volume takes the owner and mode of the image's folder.
        source, target = folder / volume["source"], container.root / volume["target"].lstrip("/")
        source.mkdir(exist_ok=True)
        if target.exists() and not volume["volume"].get("nocopy") and not any(source.iterdir()):
            shutil.chown(source, target.stat().st_uid, target.stat().st_gid)
            shutil.copymode(target, source)
    config = image_config(image)
    entrypoint = service["entrypoint"] or config["Entrypoint"] or []
    return container, entrypoint + (service["command"] or config["Cmd"] or [])


def up(stack, folder, service):
    container, command = create(stack, folder, service)
    return container, ready(container.start(*command))


def test_two_workers_share_one_copy_of_the_model_through_new_daemons(stack, folder):
    described = services("compose.yaml")
    _, daemon = up(stack, folder, described["daemon"])
    container, _ = up(stack, folder, described["keeper"])  # It may come second.
    container.run(*described["keeper"]["healthcheck"]["test"][1:])
    job, command = create(stack, folder, described["model"])
    job.run(*command)

    assert described["worker"]["deploy"]["replicas"] == 2
    replicas = [create(stack, folder, described["worker"]) for _ in range(2)]
    workers = [Worker(stack, *container.command(command)) for container, command in replicas]
    served = Served(workers, folder / "models", folder / "socket" / SOCKET)

    for how in (signal.SIGKILL, signal.SIGTERM):
        assert (stop(daemon, folder / "socket", how) == 0) == (how == signal.SIGTERM)
        served.expect_workers_to_go_on()
        _, daemon = up(stack, folder, described["daemon"])
        served.expect_it_kept()


def test_nothing_ties_the_keeper_to_another_service():
    others = services("compose.yaml", "gpu.yaml")
    keeper = others.pop("keeper")
    assert keeper["build"] == others["daemon"]["build"]
    assert not keeper.keys() & {"depends_on", "deploy"}
    for service in others.values():
        assert service["image"] != keeper["image"]
        assert "keeper" not in service.get("depends_on", {})


def test_the_gpu_file_gives_daemon_and_workers_the_same_gpus():
    described = services("compose.yaml", "gpu.yaml")
    daemon, worker = (described[name]["deploy"] for name in ("daemon", "worker"))
    assert daemon["resources"] == worker["resources"]
    assert daemon["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert worker["replicas"] == 2


def test_the_sources_file_gives_only_the_daemon_a_network_and_credentials(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("MODEL_ROOTS", "hf://org")
    others = services("compose.yaml", "gpu.yaml", "sources.yaml")
    daemon = others.pop("daemon")
    assert daemon["network_mode"] == "bridge"
    assert daemon["environment"]["HF_TOKEN"] == "secret"
    assert daemon["environment"]["GPUMEMD_MODEL_ROOT"] == "/models,hf://org"
    assert {service["network_mode"] for service in others.values()} == {"none"}
    assert "secret" not in json.dumps(others)


def test_the_engines_share_the_daemons_socket_and_gpus(monkeypatch):
    monkeypatch.setenv("MODEL", "tiny")
    described = services("compose.yaml", "gpu.yaml", "../engines/compose.yaml")
    for engine in (described["vllm"], described["sglang"]):
        assert engine["deploy"]["resources"] == described["daemon"]["deploy"]["resources"]
        assert described["worker"]["volumes"][0] in engine["volumes"]
        assert engine["build"]["context"] == str(ROOT)
