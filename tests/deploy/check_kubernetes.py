"""deploy/kubernetes: a real control plane makes the pods, and buildah stands in for the kubelet."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import urllib.request

import grpc
from cluster import Cluster
from containers import (
    ROOT,
    SOCKET,
    Container,
    eventually,
    example_of,
    image_config,
    make_model,
    output,
    ready,
    stop,
    stop_keeper,
)
from survival import BUNDLE, Served, Worker

import gpumemd

POD_IP = "127.0.0.1"
SERVING = b"\x08\x01"


class Kubelet:
    """Runs pods' containers with their users, arguments, variables and volumes."""

    def __init__(self, stack, cluster, node):
        self.stack, self.cluster, self.node = stack, cluster, node

    def volume(self, pod, name):
        (volume,) = (volume for volume in pod["spec"]["volumes"] if volume["name"] == name)
        if claim := volume.get("persistentVolumeClaim"):
            bound = self.cluster.get("pvc", claim["claimName"])["spec"]["volumeName"]
            path = self.node / self.cluster.get("pv", bound)["spec"]["hostPath"]["path"].lstrip("/")
            path.mkdir(parents=True, exist_ok=True)
            return path
        path = self.node / "secrets" / volume["secret"]["secretName"]
        path.mkdir(parents=True, exist_ok=True)
        for key, data in self.cluster.get("secret", path.name)["data"].items():
            (path / key).write_bytes(base64.b64decode(data))
            (path / key).chmod(volume["secret"]["defaultMode"])
            os.chown(path / key, 0, pod["spec"]["securityContext"]["fsGroup"])
        return path

    def create(self, pod, spec):
        """Returns the container and its command."""
        volumes = [
            f"{self.volume(pod, mount['name'])}:{mount['mountPath']}:"
            + ("ro" if mount.get("readOnly") else "rw")
            for mount in spec["volumeMounts"]
        ]
        security = pod["spec"]["securityContext"] | spec["securityContext"]
        user = f"{security['runAsUser']}:{security['runAsGroup']}"
        env = {variable["name"]: variable.get("value", POD_IP) for variable in spec.get("env", [])}
        image = spec["image"].split(":")[0]
        config = image_config(image)
        command = spec.get("command") or (
            (config["Entrypoint"] or []) + (spec.get("args") or config["Cmd"] or [])
        )
        command = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], part) for part in command]
        return Container(self.stack, image, volumes, user, env), command

    def start(self, pod):
        for spec in pod["spec"].get("initContainers", []):
            container, command = self.create(pod, spec)
            container.run(*command)
        container, command = self.create(pod, *pod["spec"]["containers"])
        return container.start(*command)


def pods(cluster, name, count):
    def listed():
        found = cluster.get("pods", f"--selector=app.kubernetes.io/name={name}")["items"]
        return len(found) == count and found

    return eventually(listed)


def follow_the_manual(cluster, folder):
    script = example_of("Kubernetes")
    (folder / "deploy").symlink_to(ROOT / "deploy")
    printed = output("bash", "-euc", script, cwd=folder, env=cluster.env, stderr=subprocess.STDOUT)
    assert "Warning" not in printed


def upgrade(cluster, folder):
    """Applies the base with another tag for the daemon's image."""
    copy = shutil.copytree(ROOT / "deploy/kubernetes/base", folder / "next")
    file = copy / "kustomization.yaml"
    file.write_text(re.sub(r"(name: gpumemd, newTag: )[^}]+", r"\1next", file.read_text()))
    cluster.kubectl("apply", "--kustomize", copy)


def with_tag(tag, found):
    return [pod for pod in found if pod["spec"]["containers"][0]["image"].endswith(f":{tag}")]


def scheduled_counts(cluster):
    return [each["status"]["desiredNumberScheduled"] for each in cluster.get("daemonsets")["items"]]


def has_seen_its_change(controller):
    return controller["status"]["observedGeneration"] == controller["metadata"]["generation"] > 1


def test_the_manifests_make_pods_that_work(stack, folder):
    cluster = Cluster(stack, folder)
    cluster.create("node.k8s.io/v1", "RuntimeClass", {"name": "nvidia"}, handler="nvidia")
    cluster.create("v1", "Node", {"name": "plain"})
    cluster.create("v1", "Node", {"name": "gpu", "labels": {"nvidia.com/gpu.present": "true"}})
    follow_the_manual(cluster, folder)

    # With GPUs: a daemon on that node alone, which leaves the GPUs to the workers.
    (pod,) = pods(cluster, "gpumemd", 1)
    assert '"values": ["gpu"]' in json.dumps(pod["spec"]["affinity"])
    (keeper,) = pods(cluster, "gpumemd-keeper", 1)
    assert keeper["spec"]["affinity"] == pod["spec"]["affinity"]
    assert "nvidia.com/gpu" not in pod["spec"]["containers"][0]["resources"]["limits"]
    for worker in pods(cluster, "worker", 2):
        assert worker["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    eventually(lambda: {c["status"]["phase"] for c in cluster.get("pvc")["items"]} == {"Bound"})
    strictest = "pod-security.kubernetes.io/enforce=restricted"
    label = ["label", "namespace", "gpumemd", strictest, "--overwrite", "--dry-run=server"]
    complaints = cluster.kubectl(*label, stderr=subprocess.STDOUT)
    # Both for their init containers; pods with the same faults share a line.
    assert re.findall(r"Warning: (\w+)-\S+ \(and 1 other pod\)", complaints) == ["gpumemd"]
    assert "worker" not in complaints

    # Both leave the node while the GPU Operator changes its driver.
    for state, count in (("paused-for-driver-upgrade", 0), ("true", 1)):
        label = f"nvidia.com/gpu.deploy.device-plugin={state}"
        cluster.kubectl("label", "node", "gpu", label, "--overwrite")
        # With no scheduler their pods are on no node, so the node's change wakes no controller.
        cluster.kubectl("annotate", "--namespace=gpumemd", "ds", "--all", label, "--overwrite")
        eventually(lambda count=count: scheduled_counts(cluster) == [count, count])

    # Without: a daemon on each node. These are the pods that can run here.
    cluster.kubectl("delete", "--namespace=gpumemd", "daemonset,deployment,rs,pods", "--all")
    cluster.kubectl("apply", "--kustomize", ROOT / "deploy/kubernetes/base")
    pod = pods(cluster, "gpumemd", 2)[0]
    kubelet = Kubelet(stack, cluster, folder / "node")
    make_model(kubelet.volume(pod, "models"))
    keepers = pods(cluster, "gpumemd-keeper", 2)
    keeper = ready(kubelet.start(keepers[0]))
    daemon = ready(kubelet.start(pod))
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        address = f"{POD_IP}:{pod['spec']['containers'][0][probe]['grpc']['port']}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=20) == SERVING

    replicas = [kubelet.create(p, *p["spec"]["containers"]) for p in pods(cluster, "worker", 2)]
    workers = [Worker(stack, *container.command(command)) for container, command in replicas]
    run, token = kubelet.volume(pod, "socket"), folder / "worker.token"
    served = Served(workers, kubelet.volume(pod, "models"), run / SOCKET, token_file=token)
    (port,) = cluster.get("service", "gpumemd")["spec"]["ports"]
    remote = {"ca": folder / "tls.crt", "server_name": "gpumemd.gpumemd.svc"}
    address = f"{POD_IP}:{port['port']}"
    with gpumemd.connect(address, token_file=token, **remote) as client:
        assert client.open(BUNDLE).info.version == served.version
    url = f"http://{POD_IP}:{pod['metadata']['annotations']['prometheus.io/port']}/metrics"
    metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
    assert b'gpumemd_tenant_bundles{tenant="inference"} 1\n' in metrics
    assert b"gpumemd_keeper_attached 1\n" in metrics

    # An upgrade replaces the daemon's pods, and not the keeper's.
    upgrade(cluster, folder)
    pod = eventually(lambda: with_tag("next", pods(cluster, "gpumemd", 2)))[0]
    eventually(lambda: has_seen_its_change(cluster.get("daemonset", "gpumemd-keeper")))
    assert pods(cluster, "gpumemd-keeper", 2) == keepers
    assert stop(daemon, run) == 0
    served.expect_workers_to_go_on()
    daemon = ready(kubelet.start(pod))
    served.expect_it_kept()

    # Then the keeper's turn, after which it alone has the model.
    cluster.kubectl("delete", "--namespace=gpumemd", "pod", keepers[0]["metadata"]["name"])
    assert stop_keeper(keeper, kubelet.volume(pod, "keeper")) == 0
    (replacement,) = with_tag("next", pods(cluster, "gpumemd-keeper", 2))
    ready(kubelet.start(replacement))
    served.expect_it_kept()
    assert stop(daemon, run, signal.SIGKILL) != 0
    ready(kubelet.start(pod))
    served.expect_it_kept()
