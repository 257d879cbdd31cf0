"""What can be told of the units and the manifests without running them."""

import collections
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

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
OPERATOR_NODE = {
    "nvidia.com/gpu.present": "true",
    "nvidia.com/gpu.deploy.client": "true",
    "nvidia.com/gpu.deploy.device-plugin": "true",
}


def read_unit(name):
    """The words of each setting, from all of its lines."""
    settings = collections.defaultdict(list)
    for key, value in re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd" / name).read_text(), re.M):
        settings[key] += value.split()
    return settings


def test_device_files_are_made_outside_the_sandbox_before_each_start():
    daemon = read_unit("gpumemd.service")
    earlier = [read_unit(name) for name in daemon["Wants"] if name in daemon["After"]]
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


def pod_templates(folder):
    if not shutil.which("kubectl"):
        pytest.skip("needs kubectl")
    command = ["kubectl", "kustomize", DEPLOY / "kubernetes" / folder]
    documents = yaml.safe_load_all(subprocess.check_output(command))
    return {
        document["metadata"]["name"]: document["spec"]["template"]
        for document in documents
        if document["kind"] in ("DaemonSet", "Deployment")
    }


def node_agents(pods, labels):
    """Those of the daemon and the keeper that run on a node with these labels."""

    def holds(rule):
        listed = labels.get(rule["key"]) in rule["values"]
        return {"In": listed, "NotIn": not listed}[rule["operator"]]

    def fits(spec):
        affinity = spec.get("affinity", {}).get("nodeAffinity", {})
        required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
        terms = required.get("nodeSelectorTerms", [{"matchExpressions": []}])
        selected = spec.get("nodeSelector", {}).items() <= labels.items()
        return selected and any(all(map(holds, term["matchExpressions"])) for term in terms)

    return {name for name in ("gpumemd", "gpumemd-keeper") if fits(pods[name]["spec"])}


@pytest.mark.parametrize("folder", [".", "gpu", "nri"])
def test_daemon_and_keeper_leave_a_node_while_its_driver_changes(folder):
    pods = pod_templates(folder)
    assert node_agents(pods, OPERATOR_NODE) == {"gpumemd", "gpumemd-keeper"}
    for label in ("nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.device-plugin"):
        for state in ("paused-for-driver-upgrade", "paused-for-mig-change"):
            assert node_agents(pods, OPERATOR_NODE | {label: state}) == set()


@pytest.mark.parametrize("folder", [".", "gpu"])
def test_gpu_nodes_are_found_without_the_operator(folder):
    pods = pod_templates(folder)
    for label in (
        "nvidia.com/gpu.present",
        "feature.node.kubernetes.io/pci-10de.present",
        "feature.node.kubernetes.io/pci-0302_10de.present",
    ):
        assert node_agents(pods, {label: "true"}) == {"gpumemd", "gpumemd-keeper"}
    assert node_agents(pods, {}) == set()


@pytest.mark.parametrize(
    ("folder", "runtime_class", "cdi_device"),
    [(".", "nvidia", None), ("gpu", None, None), ("nri", None, "management.nvidia.com/gpu=all")],
)
def test_the_daemon_gets_its_gpus_in_the_way_of_its_cluster(folder, runtime_class, cdi_device):
    pods = pod_templates(folder)
    classes = {name: pod["spec"].get("runtimeClassName") for name, pod in pods.items()}
    assert classes == {"gpumemd": runtime_class, "worker": runtime_class, "gpumemd-keeper": None}
    (container,) = pods["gpumemd"]["spec"]["containers"]
    annotation = f"nvidia.cdi.k8s.io/container.{container['name']}"
    assert pods["gpumemd"]["metadata"]["annotations"].get(annotation) == cdi_device
    assert {"name": "GPUMEMD_BACKEND", "value": "cuda"} in container["env"]


def test_the_images_kernel_cache_is_writable_under_a_read_only_root():
    (cache,) = re.findall(r"CUDA_CACHE_PATH=(\S+)", (DEPLOY.parent / "Dockerfile").read_text())
    compose = yaml.safe_load((DEPLOY / "compose/gpu.yaml").read_text())
    assert any(each.endswith(f":{cache}") for each in compose["services"]["daemon"]["volumes"])
    pod = pod_templates("gpu")["gpumemd"]["spec"]
    mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
    assert {"name": mounts[cache], "emptyDir": {}} in pod["volumes"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engines_examples_reach_the_daemon_without_privileges(engine):
    service = yaml.safe_load((DEPLOY / "engines/compose.yaml").read_text())["services"][engine]
    deployment, _ = yaml.safe_load_all((DEPLOY / f"engines/{engine}.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    worker = pod_templates("base")["worker"]["spec"]
    assert container["securityContext"] == worker["containers"][0]["securityContext"]
    assert all(volume in pod["volumes"] for volume in worker["volumes"])
    assert service["group_add"] == [str(pod["securityContext"]["fsGroup"])]
    assert pod["securityContext"]["fsGroup"] == worker["securityContext"]["runAsGroup"]
    assert service["entrypoint"] == container["command"]
    assert "--load-format=gpumemd" in set(service["command"]) & set(container["args"])
