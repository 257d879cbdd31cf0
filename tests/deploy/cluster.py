"""A Kubernetes control plane on loopback, with no kubelet."""

import json
import os
import secrets
import socket
import subprocess

from containers import eventually, output, start

CONTROLLERS = (
    "daemonset,deployment,replicaset,serviceaccount,endpointslice,garbagecollector,"
    "persistentvolume-binder,pv-protection,pvc-protection"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    def __init__(self, stack, folder):
        etcd, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
        token, key, config = secrets.token_hex(16), folder / "accounts.key", folder / "kubeconfig"
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        output("openssl", "genrsa", "-out", key)
        self.env = os.environ | {"KUBECONFIG": str(config), "KUBECACHEDIR": str(folder / "cache")}
        self.env |= {f"HELM_{kind}_HOME": str(folder / "helm") for kind in ("CACHE", "CONFIG")}

        def launch(program, **flags):
            arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            start(stack, program, *arguments, stdout=log, stderr=log)

        launch(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=f"http://127.0.0.1:{peer}",
        )
        launch(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            cert_dir=folder,
            token_auth_file=folder / "tokens",
            service_account_issuer="https://localhost",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
            disable_admission_plugins="TaintNodesByCondition",  # No kubelet would lift the taint.
        )
        server = f"--server=https://127.0.0.1:{port}"
        authority = f"--certificate-authority={folder}/apiserver.crt"
        eventually((folder / "apiserver.crt").exists)
        self.kubectl("config", "set-cluster", "test", server, authority)
        self.kubectl("config", "set-credentials", "admin", f"--token={token}")
        self.kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
        self.kubectl("config", "use-context", "test")
        ready = ["kubectl", "get", "--raw=/readyz"]
        eventually(lambda: subprocess.run(ready, env=self.env, capture_output=True).returncode == 0)
        launch(
            "kube-controller-manager",
            kubeconfig=config,
            controllers=CONTROLLERS,
            secure_port=0,
            leader_elect="false",
        )

    def kubectl(self, *arguments, **options):
        return output("kubectl", *arguments, env=self.env, **options)

    def helm(self, *arguments, **options):
        return output("helm", "--namespace=gpumemd", *arguments, env=self.env, **options)

    def create(self, api, kind, metadata, **fields):
        document = {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}
        self.kubectl("create", "-f", "-", input=json.dumps(document))

    def get(self, *what):
        return json.loads(self.kubectl("get", "--namespace=gpumemd", "--output=json", *what))
