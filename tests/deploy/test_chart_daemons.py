"""The built programs on loopback, with the flags, variables and files of the chart's pods."""

import contextlib
import hashlib
import http.server
import json
import os
import random
import re
import shutil
import subprocess
import threading
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
from chart import (
    PEERS,
    SERVICE,
    alert_rules,
    dashboard_queries,
    expand,
    files_of,
    pod_templates,
    project,
    render,
    secret,
    texts_of,
    variables_of,
)
from cluster import free_port
from containers import ROOT, SOCKET, eventually, fetch, ready, start
from safetensors.numpy import save

import gpumemd

BIN = Path(os.environ.get("GPUMEMD_BIN", ROOT / "build/release/bin"))
WEIGHTS = {"w": np.random.default_rng(1).normal(size=3 << 20).astype(np.float32)}
CHECKPOINT = save(WEIGHTS)
ORIGIN = f"gpumemd://{PEERS}:7447/"
COMMIT = "c" * 40
SECRETS = {
    ("Secret", "hub"): secret(token="hub-token\n"),
    ("Secret", "aws"): secret(AWS_ACCESS_KEY_ID="key-id", AWS_SECRET_ACCESS_KEY="key"),
}
UNSHARE = ["unshare", "--map-root-user", "--mount"]


class Hub(http.server.BaseHTTPRequestHandler):
    """Has one private repository, org/name, and refuses all else."""

    def do_GET(self):
        self.server.authorizations.append(self.headers["Authorization"])
        size, digest = len(CHECKPOINT), hashlib.sha256(CHECKPOINT).hexdigest()
        file = {"type": "file", "path": "model.safetensors", "size": size, "oid": "0" * 40}
        listing = [file | {"lfs": {"oid": digest, "size": size}}]
        body = {
            "/api/models/org/name/revision/main": json.dumps({"sha": COMMIT}).encode(),
            f"/api/models/org/name/tree/{COMMIT}": json.dumps(listing).encode(),
            f"/org/name/resolve/{COMMIT}/model.safetensors": CHECKPOINT,
        }.get(self.path.split("?")[0])
        if not body or self.headers["Authorization"] != "Bearer hub-token":
            self.send_error(403)
            return
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.send_response(206 if wanted else 200)
        if wanted:
            first, last = int(wanted[1]), min(int(wanted[2]), len(body) - 1)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(body)}")
            body = body[first : last + 1]
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{digest}"')
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.authorizations, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


class Node:
    """Runs a release's keeper and daemon. Their mounts' paths are moved beneath `root`."""

    def __init__(self, stack, root, ip, objects, wrapper):
        self.root, self.ip, self.objects = root, ip, objects
        pods = pod_templates(objects)
        self.pod = pods["gpumemd"]["spec"]
        self.mounts = {m["name"]: m["mountPath"] for m in self.pod["containers"][0]["volumeMounts"]}
        for path in self.mounts.values():
            Path(f"{root}{path}").mkdir(parents=True, exist_ok=True)
        self.update_volumes()
        for name in ("gpumemd-keeper", "gpumemd"):
            (container,) = pods[name]["spec"]["containers"]
            variables = variables_of(container, self.get, ip)
            program, *flags = container.get("command") or [name, *container["args"]]
            command = [*wrapper, BIN / program, *(self.move(expand(f, variables)) for f in flags)]
            env = {key: self.move(value) for key, value in variables.items()}
            env |= {"HOME": str(root), "PATH": os.environ["PATH"]}
            self.process = ready(start(stack, *command, env=env, stdout=subprocess.PIPE))

    def get(self, kind, name):
        return self.objects[kind, name]

    def move(self, text):
        paths = "|".join(self.mounts.values())
        return re.sub(rf'(?<![^=:"])(?={paths})', str(self.root), text)

    def update_volumes(self):
        for volume in self.pod["volumes"]:
            if volume.keys() & {"secret", "configMap"}:
                files = {name: self.move(text) for name, text in files_of(volume, self.get).items()}
                project(Path(self.move(self.mounts[volume["name"]])), files)

    def connect(self, token_secret="worker-token", remote=False):
        token = texts_of(self.get("Secret", token_secret))["token"]
        if not remote:
            return gpumemd.connect(f"unix:{self.root}/run/gpumemd/{SOCKET}", token=token)
        authority = self.root / "etc/gpumemd/tls/ca.crt"
        return gpumemd.connect(f"{self.ip}:7447", token=token, ca=authority, server_name=SERVICE)

    def metrics(self):
        return fetch(f"http://{self.ip}:9447/metrics")

    def transferred(self, operation):
        series = rf'^gpumemd_tenant_transferred_bytes_total{{operation="{operation}".* (\S+)$'
        return sum(map(float, re.findall(series, self.metrics(), re.MULTILINE)))


class Release:
    """Nodes with loopback addresses of their own, to which the peers' name resolves for them."""

    def __init__(self, stack, folder, count, **values):
        self.values = values | {"gpu": {"access": "none"}, "peers": {"enabled": count > 1}}
        self.objects = render(**self.values) | SECRETS
        network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        ips, wrapper = [f"{network}.{i + 1}" for i in range(count)], []
        if count > 1:
            if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode:
                pytest.skip("this kernel gives no mount namespace to this user")
            hosts = folder / "hosts"
            hosts.write_text("".join(f"{ip} {PEERS}\n" for ip in ips))
            wrapper = [*UNSHARE, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
        self.nodes = [Node(stack, folder / ip, ip, self.objects, wrapper) for ip in ips]

    def declare(self, *models):
        """As `helm upgrade` with other models."""
        key = "ConfigMap", "gpumemd-models"
        self.objects[key] = render(**self.values, models=list(models))[key]
        for node in self.nodes:
            node.update_volumes()


def names(client):
    return {bundle.name for bundle in client.list()}


def expect_weights(client, name):
    with client.open(name) as bundle:
        np.testing.assert_equal(bundle["w"].numpy(), WEIGHTS["w"])


def test_models_of_any_name_come_and_go_without_a_restart(stack, folder):
    tenant = 'a "tenant"\\ é <no value>'
    quota = {"quota": {"cpu": 1 << 30}, "disk_quota": "1GiB"}
    release = Release(stack, folder, 1, tenants=[{"name": tenant, "tokenSecret": "t", **quota}])
    (node,) = release.nodes
    odd = ['" # \\u0041 \'\'\' """', "{{ .Values }} <no value>", "--- é😀\x85\u2028\ufeff", "007"]
    for name in odd:
        (node.root / f"models/{name}.safetensors").write_bytes(save({"w": np.ones(4)}))
    models = [{"name": n, "source": f"/models/{n}.safetensors", "load": "start"} for n in odd]
    with node.connect("t", remote=True) as client:
        assert names(client) == set()
        release.declare(*models)
        eventually(lambda: names(client) == set(odd), 20)
        release.declare(models[0] | {"load": "locked", "device": "cpu:0"})
        eventually(lambda: [bundle.locked for bundle in client.list()] == [True], 20)
        with pytest.raises(gpumemd.OutOfMemoryError, match="quota"):
            client.allocate(1 << 30)
    assert node.process.poll() is None


def test_only_a_tenants_token_gets_in_and_no_url_is_allowed_by_default(stack, folder, hub):
    (node,) = Release(stack, folder, 1, sources={"huggingface": {"endpoint": hub.url}}).nodes
    with pytest.raises(gpumemd.UnauthenticatedError):
        gpumemd.connect(f"unix:{node.root}/run/gpumemd/{SOCKET}")
    with node.connect() as client, pytest.raises(gpumemd.PermissionDeniedError):
        client.load("m", "hf://org/name")
    assert hub.authorizations == []


def test_requests_to_s3_are_signed_with_the_secret(stack, folder, hub):
    s3 = {"credentialsSecret": "aws", "region": "eu-north-1", "endpoint": hub.url}
    (node,) = Release(stack, folder, 1, modelRoots=["s3://bucket"], sources={"s3": s3}).nodes
    with node.connect() as client, pytest.raises(gpumemd.PermissionDeniedError):
        client.load("m", "s3://bucket/model.safetensors")
    assert re.search(r"Credential=key-id/\d+/eu-north-1/s3/", hub.authorizations[0])


@pytest.fixture
def fleet(stack, folder, hub):
    """Two daemons that have loaded a declared model from the hub."""
    sources = {"huggingface": {"tokenSecret": "hub", "endpoint": hub.url}}
    tenants = [{"name": name, "tokenSecret": f"{name}-token"} for name in ("worker", "other")]
    release = Release(stack, folder, 2, sources=sources, tenants=tenants)
    release.declare({"name": "m", "source": "hf://org/name", "load": "start", "tenant": "worker"})
    for node in release.nodes:
        with node.connect() as client:
            eventually(lambda client=client: names(client) == {"m"}, 30)
    return release


def test_one_daemon_reads_the_source_and_the_other_copies_from_it(fleet):
    for node in fleet.nodes:
        with node.connect() as client, node.connect("other-token") as other:
            expect_weights(client, "m")
            assert names(other) == set()
    assert 1 <= sum(n.transferred("from_source") for n in fleet.nodes) / len(CHECKPOINT) < 1.1
    assert sum(node.transferred("from_peer") for node in fleet.nodes) > len(CHECKPOINT) / 2


@pytest.fixture
def pair(stack, folder):
    """Two daemons. The peers' name leads only to the first, so that the second can name it."""
    release = Release(stack, folder, 2, modelRoots=[ORIGIN])
    (folder / "hosts").write_text(f"{release.nodes[0].ip} {PEERS}\n")
    return release


def test_a_declared_model_follows_another_daemon(pair):
    origin, follower = pair.nodes
    with origin.connect() as trainer, follower.connect() as client:
        trainer.publish("policy", {"w": np.zeros_like(WEIGHTS["w"])})
        pair.declare({"name": "copy", "source": f"{ORIGIN}policy", "follow": True, "load": "start"})
        eventually(lambda: names(client) == {"copy"}, 30)
        trainer.publish("policy", WEIGHTS)
        eventually(lambda: client.digest("copy") == trainer.digest("policy"), 30)
        expect_weights(client, "copy")


def test_peers_go_on_with_a_new_authority_and_new_tokens(pair):
    origin, receiver = pair.nodes
    with origin.connect() as trainer:
        trainer.publish("policy", WEIGHTS)
    pair.objects |= render(**pair.values)

    def has_reloaded(node):
        with contextlib.suppress(gpumemd.Error), node.connect(remote=True):
            return True
        return False

    for node in pair.nodes:
        node.update_volumes()
        eventually(lambda node=node: has_reloaded(node), 30)
    with receiver.connect() as client:
        client.load("copy", f"{ORIGIN}policy")
        expect_weights(client, "copy")


def test_the_rules_and_every_panel_have_data_in_prometheus(fleet, stack, folder):
    if not shutil.which("prometheus"):
        pytest.skip("Prometheus is not installed")
    for node in fleet.nodes:
        with node.connect() as client:
            expect_weights(client, "m")
            with pytest.raises(gpumemd.OutOfMemoryError):
                client.allocate(1 << 46)
    served = set(re.findall(r"^gpumemd_\w+", fleet.nodes[0].metrics(), re.MULTILINE))
    queries = [rule["expr"] for rule in alert_rules()] + dashboard_queries()
    assert set(re.findall(r"gpumemd_\w+", " ".join(queries))) <= served
    assert 'reason="OUT_OF_MEMORY"' in fleet.nodes[0].metrics()

    targets = [f"{node.ip}:9447" for node in fleet.nodes]
    job = {"job_name": "gpumemd", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    start(stack, "prometheus", *flags, f"--web.listen-address={address}", cwd=folder)

    def result(query):
        query = re.sub(r"\$(instance|tenant)", ".*", query.replace("$__rate_interval", "1m"))
        reply = fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}")
        return json.loads(reply)["data"]["result"]

    def has_scraped_twice():
        try:
            return len(result("count_over_time(gpumemd_info[1m]) > 1")) == len(targets)
        except OSError:
            return False

    eventually(has_scraped_twice, 60)
    assert [query for query in dashboard_queries() if not result(query)] == []
