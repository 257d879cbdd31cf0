"""deploy/compose: Compose resolves the files, and buildah runs each service as they describe it."""

import json
import shutil

from containers import (
    MODEL_BYTES,
    ROOT,
    SOCKET,
    Container,
    image_config,
    output,
    stop,
    version_verified_by,
)

import gpumemd


def services(*files):
    flags = [f"--file={ROOT}/deploy/compose/{name}" for name in files]
    return json.loads(output("docker-compose", *flags, "config", "--format=json"))["services"]


def create(stack, folder, service):
    """Returns the service's container and command."""
    volumes = [
        f"{folder / volume['source']}:{volume['target']}" + ":ro" * volume.get("read_only", False)
        for volume in service["volumes"]
    ]
    container = Container(stack, service["image"], volumes, service.get("user"))
    for volume in service["volumes"]:
        # A new volume takes the owner of the image's folder.
        source, target = folder / volume["source"], container.root / volume["target"].lstrip("/")
        if not source.exists():
            source.mkdir()
            if target.exists():
                shutil.chown(source, target.stat().st_uid, target.stat().st_gid)
    config = image_config(service["image"])
    return container, (config["Entrypoint"] or []) + (service["command"] or config["Cmd"] or [])


def test_two_workers_share_one_copy_of_the_model(stack, folder):
    described = services("compose.yaml")
    server, command = create(stack, folder, described["daemon"])
    daemon = server.start(*command)
    assert daemon.stdout.readline().startswith("ready")
    job, command = create(stack, folder, described["model"])
    job.run(*command)

    count = described["worker"]["deploy"]["replicas"]
    replicas = [create(stack, folder, described["worker"]) for _ in range(count)]
    workers = [container.start(*command) for container, command in replicas]
    first, second = map(version_verified_by, workers)
    assert first == second
    with gpumemd.connect(f"unix:{folder}/socket/{SOCKET}") as client:
        assert client.usage().used_bytes == MODEL_BYTES
        assert len(client.describe_bundle("perceptron-cpu").holders) == 2
    assert stop(daemon, folder / "socket") == 0


def test_the_gpu_file_gives_daemon_and_workers_the_same_gpus():
    described = services("compose.yaml", "gpu.yaml")
    daemon, worker = (described[name]["deploy"] for name in ("daemon", "worker"))
    assert daemon["resources"] == worker["resources"]
    assert daemon["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert worker["replicas"] == 2
