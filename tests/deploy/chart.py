"""Renders the Helm chart, and does for its pods what a kubelet would with their specs."""

import base64
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml
from containers import ROOT

CHART = ROOT / "deploy/helm/gpumemd"
PEERS = "gpumemd-peers.gpumemd.svc"
SERVICE = "gpumemd.gpumemd.svc"


def helm(command, values):
    """Runs `lint` or `template`, which reach no cluster."""
    if not shutil.which("helm"):
        pytest.skip("needs helm")
    arguments = ["helm", *command.split(), CHART, "--namespace=gpumemd", "--values=-"]
    text = yaml.safe_dump(values)
    return subprocess.run(arguments, input=text, capture_output=True, text=True, check=False)


def render(**values):
    """The chart's objects, by kind and name."""
    result = helm("template", values)
    assert result.returncode == 0, result.stderr
    objects = [each for each in yaml.safe_load_all(result.stdout) if each]
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_templates(objects):
    return {
        name: each["spec"]["template"]
        for (kind, name), each in objects.items()
        if kind in ("DaemonSet", "Deployment")
    }


def secret(**texts):
    return {"data": {key: base64.b64encode(text.encode()).decode() for key, text in texts.items()}}


def texts_of(secret):
    return {key: base64.b64decode(data).decode() for key, data in secret["data"].items()}


def files_of(volume, get):
    """The files of a Secret's or a ConfigMap's volume. `get` takes an object's kind and name."""
    if "configMap" in volume:
        return get("ConfigMap", volume["configMap"]["name"])["data"]
    texts = texts_of(get("Secret", volume["secret"]["secretName"]))
    items = volume["secret"].get("items")
    return {item["path"]: texts[item["key"]] for item in items} if items else texts


def project(folder, files, mode=0o644, group=-1):
    """Writes a volume as the kubelet does: all its files change at once, by the swap of a link."""
    folder.mkdir(parents=True, exist_ok=True)
    data, new = folder / "..data", Path(tempfile.mkdtemp(prefix="..", dir=folder))
    old = data.resolve() if data.exists() else None
    new.chmod(0o755)
    for name, text in files.items():
        (new / name).write_text(text)
        (new / name).chmod(mode)
        os.chown(new / name, -1, group)
    (folder / "..data_tmp").symlink_to(new.name)
    (folder / "..data_tmp").replace(data)
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)


def expand(text, variables):
    def replacement(match):
        return variables.get(match[1], match[0]) if match[1] else "$"

    return re.sub(r"\$\$|\$\((\w+)\)", replacement, text)


def variables_of(container, get, pod_ip):
    variables = {}
    for variable in container.get("env", []):
        name, source = variable["name"], variable.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            texts = texts_of(get("Secret", reference["name"]))
            if reference["key"] in texts or not reference.get("optional"):
                variables[name] = texts[reference["key"]]
        elif source:
            assert source["fieldRef"]["fieldPath"] == "status.podIP"
            variables[name] = pod_ip
        else:
            variables[name] = expand(variable.get("value", ""), variables)
    return variables


def dashboard_queries():
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def alert_rules():
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    return group["rules"]
