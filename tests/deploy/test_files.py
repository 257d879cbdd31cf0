"""What can be told of the units and the manifests without running them."""

import collections
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from chart import pod_templates, render

DEPLOY = Path(__file__).parents[2] / "deploy"
# Each of these keeps a unit's commands from making device files or loading modules.
CONFINING = {
    "CapabilityBoundingSet",
    "DeviceAllow",
    "DevicePolicy",
    "DynamicUser",
    "PrivateDevices",
    "ProtectClock",
    "ProtectKernelModules",
    "User",
}


def read_unit(name):
    """The words of each setting, from all of its lines."""
    settings = collections.defaultdict(list)
    for key, value in re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd" / name).read_text(), re.M):
        settings[key] += value.split()
    return settings


def test_device_files_are_made_outside_the_sandbox_before_each_start():
    daemon = read_unit("gpumemd.service")
    ours = [name for name in daemon["Wants"] if name.startswith("gpumemd")]
    earlier = [read_unit(name) for name in ours if name in daemon["After"]]
    (maker,) = (unit for unit in earlier if "--unified-memory" in unit["ExecStart"])
    assert not maker.keys() & CONFINING
    assert (maker["Type"], maker["RemainAfterExit"]) == (["oneshot"], [])


def test_systemd_accepts_the_units(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    for unit in (DEPLOY / "systemd").glob("*.service"):
        (tmp_path / unit.name).write_text(
            re.sub(r"/usr/bin/gpumemd\S*", "/bin/true", unit.read_text())
        )
    command = ["systemd-analyze", "verify", "--man=no", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "gpumemd" not in result.stderr  # It also complains of the host's own units.


def test_the_images_kernel_cache_is_writable_under_a_read_only_root():
    (cache,) = re.findall(r"CUDA_CACHE_PATH=(\S+)", (DEPLOY.parent / "Dockerfile").read_text())
    compose = yaml.safe_load((DEPLOY / "compose/gpu.yaml").read_text())
    assert any(each.endswith(f":{cache}") for each in compose["services"]["daemon"]["volumes"])
    pod = pod_templates(render())["gpumemd"]["spec"]
    mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
    assert {"name": mounts[cache], "emptyDir": {}} in pod["volumes"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engines_examples_reach_the_daemon_without_privileges(engine):
    service = yaml.safe_load((DEPLOY / "engines/compose.yaml").read_text())["services"][engine]
    deployment, _ = yaml.safe_load_all((DEPLOY / f"engines/{engine}.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    objects = render(worker={"replicas": 1})
    worker = pod_templates(objects)["worker"]["spec"]
    for volume in pod["volumes"]:
        if claim := volume.get("persistentVolumeClaim"):
            assert ("PersistentVolumeClaim", claim["claimName"]) in objects
        if secret := volume.get("secret"):
            assert "token" in objects["Secret", secret["secretName"]]["data"]
    assert container["securityContext"] == worker["containers"][0]["securityContext"]
    assert all(volume in pod["volumes"] for volume in worker["volumes"])
    assert service["group_add"] == [str(pod["securityContext"]["fsGroup"])]
    assert pod["securityContext"]["fsGroup"] == worker["securityContext"]["runAsGroup"]
    assert service["entrypoint"] == container["command"]
    assert "--load-format=gpumemd" in set(service["command"]) & set(container["args"])
