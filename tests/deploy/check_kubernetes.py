"""The Helm chart: a real control plane makes the pods, and buildah stands in for the kubelet."""

import json
import re
import signal
import subprocess

import grpc
import numpy as np
import pytest
from chart import CHART, PEERS, SERVICE, expand, files_of, project, texts_of, variables_of
from cluster import Cluster
from containers import (
    ROOT,
    SOCKET,
    Container,
    eventually,
    example_of,
    fetch,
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
# The last release that was installed with Kustomize.
KUSTOMIZE_RELEASE = "069f2d1"
INSTALL = example_of("With Kubernetes", ROOT / "docs/guides/cluster.md")
ON_THE_CPU = {"gpu": {"access": "none"}, "worker": {"replicas": 2}}


class Kubelet:
    """Runs pods' containers with their users, arguments, variables and volumes."""

    def __init__(self, stack, cluster, node):
        self.stack, self.cluster, self.node = stack, cluster, node
        node.mkdir()
        (node / "hosts").write_text(f"{POD_IP} localhost {PEERS}\n")

    def volume(self, pod, name):
        """Returns its folder, having brought a Secret's or a ConfigMap's up to date."""
        (volume,) = (volume for volume in pod["spec"]["volumes"] if volume["name"] == name)
        if claim := volume.get("persistentVolumeClaim"):
            bound = self.cluster.get("pvc", claim["claimName"])["spec"]["volumeName"]
            path = self.node / self.cluster.get("pv", bound)["spec"]["hostPath"]["path"].lstrip("/")
            path.mkdir(parents=True, exist_ok=True)
            return path
        path = self.node / "pods" / pod["metadata"]["name"] / name
        mode = (volume.get("secret") or volume["configMap"])["defaultMode"]
        group = pod["spec"]["securityContext"]["fsGroup"]
        project(path, files_of(volume, self.cluster.get), mode, group)
        return path

    def create(self, pod, spec):
        """Returns the container and its command."""
        volumes = [
            f"{self.volume(pod, mount['name'])}:{mount['mountPath']}:"
            + ("ro" if mount.get("readOnly") else "rw")
            for mount in spec["volumeMounts"]
        ]
        volumes.append(f"{self.node}/hosts:/etc/hosts:ro")
        security = pod["spec"]["securityContext"] | spec["securityContext"]
        user = f"{security['runAsUser']}:{security['runAsGroup']}"
        env = variables_of(spec, self.cluster.get, POD_IP)
        image = re.split("[/:]", spec["image"])[-2]
        config = image_config(image)
        command = spec.get("command") or (
            (config["Entrypoint"] or []) + (spec.get("args") or config["Cmd"] or [])
        )
        container = Container(self.stack, image, volumes, user, env)
        return container, [expand(part, env) for part in command]

    def start(self, pod):
        for spec in pod["spec"].get("initContainers", []):
            container, command = self.create(pod, spec)
            container.run(*command)
        container, command = self.create(pod, *pod["spec"]["containers"])
        return container.start(*command)

    def serve(self, pod, token):
        """Starts the example workers beside the daemon of `pod`."""
        replicas = [
            self.create(p, *p["spec"]["containers"]) for p in pods(self.cluster, "worker", 2)
        ]
        workers = [Worker(self.stack, *each.command(command)) for each, command in replicas]
        return Served(
            workers, self.volume(pod, "models"), self.volume(pod, "socket") / SOCKET, token=token
        )


def pods(cluster, name, count):
    def listed():
        found = cluster.get("pods", f"--selector=app.kubernetes.io/name={name}")["items"]
        return len(found) == count and found

    return eventually(listed)


@pytest.fixture
def cluster(stack, folder):
    cluster = Cluster(stack, folder)
    cluster.create("node.k8s.io/v1", "RuntimeClass", {"name": "nvidia"}, handler="nvidia")
    cluster.create("v1", "Node", {"name": "plain"})
    cluster.create("v1", "Node", {"name": "gpu", "labels": {"nvidia.com/gpu.present": "true"}})
    return cluster


def run_script(cluster, folder, script):
    printed = output("bash", "-euc", script, cwd=folder, env=cluster.env, stderr=subprocess.STDOUT)
    assert "warning" not in printed.lower()


def follow_the_manual(cluster, folder, script, values):
    (folder / "deploy").symlink_to(ROOT / "deploy")
    (folder / "values.yaml").write_text(json.dumps(values))
    run_script(cluster, folder, script)


def upgrade(cluster, values, *flags, **options):
    cluster.helm(
        "upgrade", "gpumemd", CHART, "--values=-", *flags, input=json.dumps(values), **options
    )


def secrets(cluster):
    """Those of the release."""
    found = cluster.get("secrets", "--selector=app.kubernetes.io/part-of=gpumemd")["items"]
    return {each["metadata"]["name"]: texts_of(each) for each in found}


def generations(cluster):
    found = cluster.get("daemonsets,deployments")["items"]
    return {each["metadata"]["name"]: each["metadata"]["generation"] for each in found}


def identities(found):
    return {pod["metadata"]["uid"] for pod in found}


def with_tag(tag, found):
    return [pod for pod in found if pod["spec"]["containers"][0]["image"].endswith(f":{tag}")]


def scheduled_counts(cluster):
    return [each["status"]["desiredNumberScheduled"] for each in cluster.get("daemonsets")["items"]]


def has_seen_its_change(controller):
    return controller["status"]["observedGeneration"] == controller["metadata"]["generation"] > 1


def test_the_manual_puts_a_daemon_on_each_gpu_node(cluster, folder):
    follow_the_manual(cluster, folder, INSTALL, {"worker": {"replicas": 2}})

    # A daemon on that node alone, which leaves the GPUs to the workers.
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

    # Peers find a daemon before it is ready, and clients do not.
    status = json.dumps({"status": {"podIP": "192.0.2.1", "podIPs": [{"ip": "192.0.2.1"}]}})
    name = pod["metadata"]["name"]
    cluster.kubectl("patch", "-n", "gpumemd", "pod", name, "--subresource=status", "-p", status)

    def ready_addresses(service):
        slices = cluster.get("endpointslices", f"-l=kubernetes.io/service-name={service}")["items"]
        endpoints = [each for found in slices for each in found["endpoints"] or []]
        return [each["addresses"] for each in endpoints if each["conditions"]["ready"]]

    assert cluster.get("service", "gpumemd-peers")["spec"]["clusterIP"] == "None"
    assert eventually(lambda: ready_addresses("gpumemd-peers")) == [["192.0.2.1"]]
    assert ready_addresses("gpumemd") == []

    # Both leave the node while the GPU Operator changes its driver.
    for state, count in (("paused-for-driver-upgrade", 0), ("true", 1)):
        label = f"nvidia.com/gpu.deploy.device-plugin={state}"
        cluster.kubectl("label", "node", "gpu", label, "--overwrite")
        # With no scheduler their pods are on no node, so the node's change wakes no controller.
        cluster.kubectl("annotate", "--namespace=gpumemd", "ds", "--all", label, "--overwrite")
        eventually(lambda count=count: scheduled_counts(cluster) == [count, count])

    for engine in ("vllm", "sglang"):
        run_script(cluster, folder, f"kubectl apply -f deploy/engines/{engine}.yaml")
        assert pods(cluster, engine, 1)
    for access in ("nri", "defaultRuntime"):
        upgrade(cluster, {"gpu": {"access": access}})
        assert "runtimeClassName" not in json.dumps(cluster.get("daemonset", "gpumemd")["spec"])

    # Nothing of a removed release is in the way of the next.
    cluster.helm("uninstall", "gpumemd")
    eventually(lambda: not cluster.get("pv,pvc")["items"])
    cluster.helm("install", "gpumemd", CHART)
    eventually(lambda: {c["status"]["phase"] for c in cluster.get("pvc")["items"]} == {"Bound"})


def test_secrets_change_only_when_they_must(cluster, folder):
    follow_the_manual(cluster, folder, INSTALL, {})
    first, unchanged = secrets(cluster), generations(cluster)
    upgrade(cluster, {})
    assert secrets(cluster) == first

    tenants = [
        {"name": "new", "tokenSecret": "new"},
        {"name": "inference", "tokenSecret": "worker-token"},
    ]
    values = {"tenants": tenants, "tls": {"extraNames": ["origin.test"]}}
    upgrade(cluster, values)
    second = secrets(cluster)

    def changed(earlier, later):
        return {
            (name, key)
            for name in earlier
            for key in earlier[name]
            if earlier[name][key] != later[name][key]
        }

    certificate = {("gpumemd-certificate", "tls.crt"), ("gpumemd-certificate", "tls.key")}
    hashes = ("gpumemd-credentials", "tenants.json")
    assert changed(first, second) == {*certificate, hashes}
    (folder / "ca.crt").write_text(first["gpumemd-certificate"]["ca.crt"])
    verify = ["openssl", "verify", f"-CAfile={folder}/ca.crt", "-verify_hostname=origin.test"]
    assert output(*verify, input=second["gpumemd-certificate"]["tls.crt"]) == "stdin: OK\n"

    # As the manual says to replace them.
    cluster.kubectl("delete", "--namespace=gpumemd", "secret", "gpumemd-certificate", "new")
    upgrade(cluster, values)
    assert changed(second, secrets(cluster)) == {*certificate, hashes, ("new", "token")}
    assert generations(cluster) == unchanged

    with pytest.raises(subprocess.CalledProcessError) as refused:
        upgrade(cluster, {"tls": {"existingSecret": "new"}}, stderr=subprocess.STDOUT)
    assert 'the Secret "new" has no ca.crt' in refused.value.output


def test_the_pods_work_through_new_models_and_a_new_image(stack, cluster, folder):
    follow_the_manual(cluster, folder, INSTALL, ON_THE_CPU)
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

    run, generated = kubelet.volume(pod, "socket"), secrets(cluster)
    token = generated["worker-token"]["token"]
    served = kubelet.serve(pod, token)
    (port,) = cluster.get("service", "gpumemd")["spec"]["ports"]
    remote = {"ca": kubelet.volume(pod, "tls") / "ca.crt", "server_name": SERVICE}
    with gpumemd.connect(f"{POD_IP}:{port['port']}", token=token, **remote) as client:
        assert client.open(BUNDLE).info.version == served.version
    metrics = fetch(
        f"http://{POD_IP}:{pod['metadata']['annotations']['prometheus.io/port']}/metrics"
    )
    assert 'gpumemd_tenant_bundles{tenant="inference"} 1\n' in metrics
    assert "gpumemd_keeper_attached 1\n" in metrics

    # A model comes and goes with the values, and nothing restarts.
    np.save(kubelet.volume(pod, "models") / "new.npy", np.arange(4))
    unchanged = generations(cluster), identities(cluster.get("pods")["items"]), generated
    model = {"name": "new", "source": "/models/new.npy", "load": "start"}
    for models, count in (([model], 2), ([], 1)):
        before = cluster.get("configmap", "gpumemd-models")["data"]
        upgrade(cluster, ON_THE_CPU | {"models": models})
        assert cluster.get("configmap", "gpumemd-models")["data"] != before
        kubelet.volume(pod, "declared-models")
        with served.connect() as client:
            eventually(lambda count=count: len(client.list()) == count)
        now = generations(cluster), identities(cluster.get("pods")["items"]), secrets(cluster)
        assert now == unchanged
    assert daemon.poll() is None

    # A new image replaces the daemon's pods, and not the keeper's.
    upgrade(cluster, ON_THE_CPU | {"image": {"tag": "next"}})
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


def test_the_chart_takes_over_from_kustomize_and_the_model_stays(stack, cluster, folder):
    old = folder / "old"
    old.mkdir()
    paths = ["deploy/kubernetes", "docs/deployment.md"]
    output("git", "archive", f"--output={old}/files.tar", KUSTOMIZE_RELEASE, *paths, cwd=ROOT)
    output("tar", "-xf", "files.tar", cwd=old)
    script = example_of("Kubernetes", old / "docs/deployment.md").replace(
        "-k deploy/kubernetes", "-k deploy/kubernetes/base"
    )
    run_script(cluster, old, script)
    pod, keepers = pods(cluster, "gpumemd", 2)[0], pods(cluster, "gpumemd-keeper", 2)
    kubelet = Kubelet(stack, cluster, folder / "node")
    make_model(kubelet.volume(pod, "models"))
    ready(kubelet.start(keepers[0]))
    daemon = ready(kubelet.start(pod))
    token = (old / "worker.token").read_text()
    served = kubelet.serve(pod, token)
    workers = pods(cluster, "worker", 2)

    values = {"gpu": {"access": "none"}, "image": {"tag": "next"}}
    follow_the_manual(cluster, folder, example_of("From Kustomize to Helm"), values)
    new = eventually(lambda: with_tag("next", cluster.get("pods")["items"]))[0]
    eventually(lambda: scheduled_counts(cluster) == [2, 2])
    assert new["metadata"]["ownerReferences"][0]["name"] == "gpumemd"
    eventually(
        lambda: all(p["metadata"].get("ownerReferences") for p in cluster.get("pods")["items"])
    )
    assert identities(pods(cluster, "gpumemd-keeper", 2)) == identities(keepers)
    assert identities(pods(cluster, "worker", 2)) == identities(workers)
    eventually(lambda: {c["status"]["phase"] for c in cluster.get("pvc")["items"]} == {"Bound"})

    assert stop(daemon, kubelet.volume(pod, "socket")) == 0
    served.expect_workers_to_go_on()
    ready(kubelet.start(new))
    served.expect_it_kept()
    remote = {"ca": old / "tls.crt", "server_name": SERVICE}
    with gpumemd.connect(f"{POD_IP}:7447", token=token, **remote) as client:
        assert client.open(BUNDLE).info.version == served.version
        # That release had no state folder.
        eventually(lambda: client.describe_bundle(BUNDLE).bundle.durable, 30)

    # With the chart's own secrets come peers, and the workers' token stays.
    upgrade(cluster, values, "--take-ownership")
    assert secrets(cluster)["worker-token"] == {"token": token}
    assert cluster.get("service", "gpumemd-peers")
