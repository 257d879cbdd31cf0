"""Eight daemons load one model from MinIO at once. It needs iproute2, and no GPU.

Each daemon and the source have a network namespace, on a link to one bridge. The links are slow,
as all nine share this machine's CPUs. The kernel counts what the source sends, with its headers.
Everything lives in namespaces of this program's own, and ends with it.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from figures import Baseline, report
from harness import MIB, Bytes, same, sent_bytes, serving, verify
from minio_server import Minio
from safetensors import TensorSpec, serialize_file

import gpumemd

BUCKET = "models"
NODES = 8
TENSORS, TENSOR_BYTES = 64, 4 * MIB
SIZE = TENSORS * TENSOR_BYTES
LINK = "400mbit"
RUNS = 3
SERVICE, PORT = "gpumemd.fleet.test", 7447
SOURCE = "10.0.0.100"
ISOLATE = "unshare --map-root-user --net --mount --pid --mount-proc --kill-child"


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def inside(host: str) -> list[str]:
    return ["ip", "netns", "exec", host]


def build_network(folder: Path) -> None:
    nodes = {f"node{i}": f"10.0.0.{i + 1}" for i in range(NODES)}
    entries = ["127.0.0.1 localhost", *(f"{address} {SERVICE}" for address in nodes.values())]
    (folder / "hosts").write_text("\n".join(entries) + "\n")
    shell(f"""
        mount -t tmpfs tmpfs /run
        mount --bind {folder}/hosts /etc/hosts
        ip link add name switch up type bridge
        ip address add 10.0.0.200/24 dev switch""")
    for host, address in {**nodes, "source": SOURCE}.items():
        shell(f"""
            ip netns add {host}
            ip link add name {host} up master switch type veth peer name eth0 netns {host}
            ip -n {host} address add {address}/24 dev eth0
            ip -n {host} link set eth0 up
            ip -n {host} link set lo up""")


def limit_links() -> None:
    queue = f"root tbf rate {LINK} burst 1mb limit 16mb"
    for host in [*(f"node{i}" for i in range(NODES)), "source"]:
        shell(f"tc qdisc add dev {host} {queue}; tc -n {host} qdisc add dev eth0 {queue}")


def write_model(file: Path) -> dict[str, Bytes]:
    """Normal BF16."""
    values = 0.02 * np.random.default_rng().standard_normal(SIZE // 2, np.float32)
    data = (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    tensors = {f"layer.{i}.weight": part for i, part in enumerate(np.split(data, TENSORS))}
    specs = {
        name: TensorSpec(
            dtype="bfloat16", shape=[len(part) // 2], data_ptr=part.ctypes.data, data_len=len(part)
        )
        for name, part in tensors.items()
    }
    serialize_file(specs, file)
    return tensors


@dataclass(frozen=True)
class Node:
    process: subprocess.Popen[str]
    client: gpumemd.Client

    def transferred(self, kind: str) -> int:
        return self.client.usage().tenants["default"].transferred_bytes.get(kind, 0)


def first(nodes: Sequence[Node]) -> Node:
    """The one that reads the source."""
    return max(nodes, key=lambda node: node.transferred("from_source"))


def relay(nodes: Sequence[Node]) -> Node:
    """Of the others, the one that has passed on the most."""
    root = first(nodes)
    return max((n for n in nodes if n is not root), key=lambda node: node.transferred("to_peer"))


@dataclass(frozen=True)
class Outcome:
    copies: float
    seconds: float


@dataclass(frozen=True)
class Fleet:
    folder: Path
    tensors: dict[str, Bytes]
    source_pid: int

    def load(
        self,
        count: int = NODES,
        *,
        peers: bool = True,
        victim: Callable[[Sequence[Node]], Node] | None = None,
    ) -> Outcome:
        """On new daemons. The victim is killed when the source has sent half of the model."""
        with ThreadPoolExecutor(count) as pool, contextlib.ExitStack() as stack:
            nodes = [self._start(stack, f"node{i}", peers) for i in range(count)]
            before, start = self._served(), time.perf_counter()
            url = f"s3://{BUCKET}/model.safetensors"
            loads = {node: pool.submit(node.client.load, "model", url) for node in nodes}
            if victim:
                while self._served() - before < SIZE // 2:
                    for load in loads.values():
                        if load.done():
                            raise RuntimeError("a load ended before the kill") from load.exception()
                    time.sleep(0.01)
                killed = victim(nodes)
                killed.process.kill()
                del loads[killed]
            for load in loads.values():
                load.result(timeout=300)
            outcome = Outcome((self._served() - before) / SIZE, time.perf_counter() - start)
            for node in loads:
                self._check(node)
            return outcome

    def _start(self, stack: contextlib.ExitStack, host: str, peers: bool) -> Node:
        socket = f"unix:{self.folder}/{host}.sock"
        flags = ["--backend=cpu", "--keeper=none", "--log-level=warning", "--insecure"]
        flags += [f"--listen={socket}", f"--listen=0.0.0.0:{PORT}", f"--model-root=s3://{BUCKET}"]
        flags += [f"--peers={SERVICE}:{PORT}"] if peers else []
        process, _ = stack.enter_context(serving("gpumemd", *flags, wrapper=inside(host)))
        return Node(process, stack.enter_context(gpumemd.connect(socket, reconnect_timeout=0)))

    def _served(self) -> int:
        return sent_bytes("eth0", self.source_pid)

    def _check(self, node: Node) -> None:
        with node.client.open("model") as bundle:
            for name, expected in self.tensors.items():
                found = bundle[name].numpy().view(np.uint8)
                verify(same(found, expected), "a load")


def measure(fleet: Fleet) -> None:
    alone, apart = fleet.load(1, peers=False), fleet.load(peers=False)
    for case, victim in ("", None), (", a relay killed", relay), (", the first killed", first):
        outcomes = [fleet.load(victim=victim) for _ in range(RUNS)]
        report(
            f"The source serves{case}",
            max(outcome.copies for outcome in outcomes),
            "copies",
            *([] if victim else [Baseline("without peers", apart.copies)]),
            target=1.5,
        )
        report(
            f"The last has the model{case}",
            statistics.median(outcome.seconds for outcome in outcomes),
            "s",
            *([] if victim else [Baseline("without peers", apart.seconds)]),
            Baseline("one daemon alone", alone.seconds, ceiling=True),
        )


def main(folder: Path) -> None:
    build_network(folder)
    tensors = write_model(folder / "model.safetensors")
    with Minio(folder, f"{SOURCE}:9000", wrapper=inside("source")) as store:
        store.make_bucket(BUCKET)
        store.put(BUCKET, "model.safetensors", folder / "model.safetensors")
        os.environ.update(store.environment)
        limit_links()
        measure(Fleet(folder, tensors, store.process.pid))


if __name__ == "__main__":
    if sys.argv[1:] != ["--isolated"] or os.getpid() != 1:
        sys.exit(subprocess.call([*ISOLATE.split(), sys.executable, __file__, "--isolated"]))
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
