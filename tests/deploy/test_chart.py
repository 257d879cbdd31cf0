"""What the Helm chart renders, and what it refuses."""

import hashlib
import json
import re
import shutil
import subprocess

import pytest
import yaml
from chart import (
    CHART,
    PEERS,
    SERVICE,
    alert_rules,
    expand,
    helm,
    pod_templates,
    render,
    texts_of,
)
from containers import ROOT

import gpumemd

OPERATOR_NODE = {
    "nvidia.com/gpu.present": "true",
    "nvidia.com/gpu.deploy.client": "true",
    "nvidia.com/gpu.deploy.device-plugin": "true",
}
MODEL = {"name": "m", "source": "hf://org/name"}
EVERYTHING = {
    "imagePullSecrets": [{"name": "registry"}],
    "models": [MODEL | {"load": "locked", "device": "cuda:0"}],
    "tls": {"issuerRef": {"name": "internal", "kind": "ClusterIssuer"}, "extraNames": ["a.test"]},
    "sources": {"huggingface": {"tokenSecret": "hub"}, "s3": {"credentialsSecret": "aws"}},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/r"}},
    "nodeSelector": {"pool": "inference"},
    "tolerations": [{"key": "pool", "operator": "Exists"}],
    "priorityClassName": "high",
    "daemon": {
        "extraArgs": ["--memory-limit=1GiB"],
        "extraEnv": [{"name": "AWS_CA_BUNDLE", "value": "/ca/ca.crt"}],
        "extraVolumes": [{"name": "ca", "configMap": {"name": "ca"}}],
        "extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}],
        "podAnnotations": {"prometheus.io/scrape": "false"},
    },
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "b"}},
    "worker": {"replicas": 2},
}


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_helm_finds_no_fault(values):
    result = helm("lint --strict", values)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_chart_has_the_projects_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == gpumemd.__version__


def test_the_manuals_values_are_accepted():
    guide = (ROOT / "docs/guides/cluster.md").read_text()
    (values,) = re.findall(r"```yaml\n(.*?)```", guide, re.S)
    assert "[[model]]" in str(render(**yaml.safe_load(values))["ConfigMap", "gpumemd-models"])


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


def pods_with(access):
    return pod_templates(render(gpu={"access": access}, worker={"replicas": 1}))


@pytest.mark.parametrize("access", ["runtimeClass", "defaultRuntime", "nri"])
def test_daemon_and_keeper_leave_a_node_while_its_driver_changes(access):
    pods = pods_with(access)
    assert node_agents(pods, OPERATOR_NODE) == {"gpumemd", "gpumemd-keeper"}
    for label in ("nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.device-plugin"):
        for state in ("paused-for-driver-upgrade", "paused-for-mig-change"):
            assert node_agents(pods, OPERATOR_NODE | {label: state}) == set()


@pytest.mark.parametrize("access", ["runtimeClass", "defaultRuntime"])
def test_gpu_nodes_are_found_without_the_operator(access):
    pods = pods_with(access)
    for label in (
        "nvidia.com/gpu.present",
        "feature.node.kubernetes.io/pci-10de.present",
        "feature.node.kubernetes.io/pci-0302_10de.present",
    ):
        assert node_agents(pods, {label: "true"}) == {"gpumemd", "gpumemd-keeper"}
    assert node_agents(pods, {}) == set()


@pytest.mark.parametrize(
    ("access", "runtime_class", "cdi_device"),
    [
        ("runtimeClass", "nvidia", None),
        ("defaultRuntime", None, None),
        ("nri", None, "management.nvidia.com/gpu=all"),
    ],
)
def test_the_daemon_gets_its_gpus_in_the_way_of_its_cluster(access, runtime_class, cdi_device):
    pods = pods_with(access)
    classes = {name: pod["spec"].get("runtimeClassName") for name, pod in pods.items()}
    assert classes == {"gpumemd": runtime_class, "worker": runtime_class, "gpumemd-keeper": None}
    (container,) = pods["gpumemd"]["spec"]["containers"]
    annotation = f"nvidia.cdi.k8s.io/container.{container['name']}"
    assert pods["gpumemd"]["metadata"]["annotations"].get(annotation) == cdi_device
    assert {"name": "GPUMEMD_BACKEND", "value": "cuda"} in container["env"]


def test_without_gpus_every_node_serves():
    pods = pods_with("none")
    assert node_agents(pods, {}) == {"gpumemd", "gpumemd-keeper"}
    assert "nvidia" not in json.dumps(pods)


def test_models_and_tenants_change_no_pod():
    before = render()
    after = render(tenants=[{"name": "a"}, {"name": "b"}], models=[MODEL | {"tenant": "b"}])
    assert pod_templates(after) == pod_templates(before)
    assert after["ConfigMap", "gpumemd-models"] != before["ConfigMap", "gpumemd-models"]
    assert "subPath" not in json.dumps(pod_templates(after))


def test_each_tenant_has_a_read_only_token_for_peers_that_no_worker_gets():
    own = {"name": "own", "peer_token_file": "/own"}
    objects = render(tenants=[{"name": "a", "tokenSecret": "a"}, {"name": "b"}, own])
    files = texts_of(objects["Secret", "gpumemd-credentials"])
    *tenants, third = json.loads(files.pop("tenants.json"))["tenants"]
    assert third == own | {"credentials": []}
    for tenant in tenants:
        token = files[tenant["peer_token_file"].removeprefix("/etc/gpumemd/tenants/")]
        digest = hashlib.sha256(token.encode()).hexdigest()
        assert tenant["credentials"][-1] == {"token_sha256": digest, "role": "read-only"}
    assert len({*files.values(), texts_of(objects["Secret", "a"])["token"]}) == 3


def test_existing_secrets_take_the_place_of_the_charts():
    objects = render(
        tls={"existingSecret": "mine", "caKey": "tls.crt"},
        existingTenantsSecret="ours",
        peers={"enabled": False},
    )
    assert not [name for kind, name in objects if kind == "Secret" or name == "gpumemd-peers"]
    pod = pod_templates(objects)["gpumemd"]["spec"]
    mounted = {volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume}
    assert mounted == {"mine", "ours"}
    flags = [flag for flag in pod["containers"][0]["args"] if flag.startswith("--peer")]
    assert flags == ["--peer-ca=/etc/gpumemd/tls/tls.crt"]


def test_cert_manager_is_asked_for_the_names_that_clients_and_peers_use():
    objects = render(**EVERYTHING)
    certificate = objects["Certificate", "gpumemd"]["spec"]
    assert certificate["dnsNames"] == [SERVICE, PEERS, "a.test"]
    assert ("Secret", certificate["secretName"]) not in objects
    volume = {"secretName": certificate["secretName"], "defaultMode": 0o440}
    assert {"name": "tls", "secret": volume} in pod_templates(objects)["gpumemd"]["spec"]["volumes"]


def test_the_optional_values_reach_the_pods():
    objects = render(**EVERYTHING)
    daemon, keeper, worker = map(
        pod_templates(objects).get, ("gpumemd", "gpumemd-keeper", "worker")
    )
    for pod in (daemon["spec"], keeper["spec"]):
        assert (pod["nodeSelector"], pod["priorityClassName"]) == ({"pool": "inference"}, "high")
    for pod in (daemon["spec"], keeper["spec"], worker["spec"]):
        assert [each["key"] for each in pod["tolerations"]] == ["pool", "nvidia.com/gpu"]
        assert pod["imagePullSecrets"] == EVERYTHING["imagePullSecrets"]
    extras, (container,) = EVERYTHING["daemon"], daemon["spec"]["containers"]
    assert container["args"][-1:] == extras["extraArgs"]
    assert container["env"][-1:] == extras["extraEnv"]
    assert container["volumeMounts"][-1:] == extras["extraVolumeMounts"]
    assert daemon["spec"]["volumes"][-1:] == extras["extraVolumes"]
    assert daemon["metadata"]["annotations"]["prometheus.io/scrape"] == "false"
    account = objects["ServiceAccount", daemon["spec"]["serviceAccountName"]]
    assert account["metadata"]["annotations"] == EVERYTHING["serviceAccount"]["annotations"]


def test_a_root_is_not_expanded_and_an_empty_list_means_none():
    def container(roots):
        return pod_templates(render(modelRoots=roots))["gpumemd"]["spec"]["containers"][0]

    root = '/a: "$(POD_IP)" $$ #<no value>'
    assert expand(container([root])["args"][-1], {"POD_IP": "1"}) == f"--model-root={root}"
    assert {"name": "GPUMEMD_MODEL_ROOT", "value": ""} in container([])["env"]


def models(*changes):
    return {"models": [MODEL | change for change in changes]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": []}, "'model' not allowed"),
        ({"gpu": {"access": "yes"}}, "/gpu/access': value must be one of"),
        ({"models": [{"name": "m"}]}, "/models/0': missing property 'source'"),
        (models({"sorce": "x"}), "'sorce' not allowed"),
        (models({"name": 7}), "/models/0/name': got number, want string"),
        (models({"name": "a\nb"}), "/models/0/name"),
        (models({"name": "é" * 513}), "more than 1024 bytes"),
        (models({"source": "gs://bucket/m"}), "/models/0/source"),
        (models({"source": "http://host/m"}), "/models/0/source"),
        (models({"device": "gpu0"}), "/models/0/device"),
        (models({"load": "always"}), "/models/0/load': value must be one of"),
        (models({"follow": True}), '"m" can follow only a gpumemd:// source'),
        (models({}, {"tenant": "inference"}), '"m" is declared twice'),
        (models({"tenant": "x"}), '"x", which is not in `tenants`'),
        (models({}) | {"tenants": [{"name": "a"}, {"name": "b"}]}, '"m" needs a tenant'),
        (models({}) | {"existingTenantsSecret": "mine"}, '"m" needs a tenant'),
        ({"modelRoots": ["models"]}, "/modelRoots/0"),
        ({"tenants": []}, "/tenants': minItems"),
        ({"tenants": [{"name": "a"}] * 2}, '"a" is listed twice'),
        ({"tenants": [{"name": "a", "quota": {"gpu": "1G"}}]}, "'gpu' does not match"),
        ({"tenants": [{"name": "a", "disk_quota": "lots"}]}, "/tenants/0/disk_quota"),
        ({"tenants": [{"name": "a", "credentials": [{"token": "t"}]}]}, "'token' not allowed"),
        ({"tenants": [{"name": n, "tokenSecret": "t"} for n in "ab"]}, "already has another use"),
        ({"tls": {"existingSecret": "a", "issuerRef": {"name": "b"}}}, "goes with neither"),
        ({"tls": {"caKey": "tls.crt"}}, "needs an existingSecret"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, message):
    result = helm("template", values)
    assert result.returncode != 0
    assert message in result.stderr


def test_the_operators_get_the_rules_and_the_dashboard_unchanged():
    objects = render(**EVERYTHING)
    rules, monitor = objects["PrometheusRule", "gpumemd"], objects["PodMonitor", "gpumemd"]
    dashboard = objects["ConfigMap", "gpumemd-dashboard"]
    assert rules["spec"]["groups"][0]["rules"] == alert_rules()
    assert dashboard["data"]["gpumemd.json"] == (CHART / "files/dashboard.json").read_text()
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert {each["metadata"]["labels"]["a"] for each in (rules, monitor, dashboard)} == {"b"}

    pod = pod_templates(objects)["gpumemd"]
    assert monitor["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert pod["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "gpumemd"
    port = {"name": monitor["spec"]["podMetricsEndpoints"][0]["port"], "containerPort": 9447}
    assert port in pod["spec"]["containers"][0]["ports"]


def test_each_alert_fires_when_it_should_and_only_then():
    if not shutil.which("promtool"):
        pytest.skip("Prometheus is not installed")
    cases = ROOT / "tests/deploy/alerts_test.yaml"
    subprocess.run(["promtool", "check", "rules", CHART / "files/alerts.yaml"], check=True)
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    names = {rule["alert"] for rule in alert_rules()}
    for file in (cases, ROOT / "docs/monitoring.md"):
        assert set(re.findall(r"Gpumemd\w+", file.read_text())) == names
