"""Starts of vLLM with each load format, each in a new process, and its decoding afterwards."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import vllm_failover
from figures import Baseline, report
from harness import BACKEND, BIN, verify
from vllm_model import ON_GPU, SETTINGS, SMALL_KV_CACHE, environment, save_model

from gpumemd.testing import Daemon

STOCK = ("instanttensor", "fastsafetensors") if ON_GPU else ()
SIZED_BY_VLLM = {"gpu_memory_utilization": 0.4} if ON_GPU else SMALL_KV_CACHE


class Engine:
    def __init__(self, model: Path, variables: dict[str, str], **settings: Any) -> None:
        self._began = time.monotonic()
        self._process = subprocess.Popen(
            [
                sys.executable,
                Path(__file__).with_name("vllm_engine.py"),
                model,
                json.dumps(settings),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
            text=True,
        )

    def await_start(self) -> dict[str, Any]:
        start: dict[str, Any] = json.loads(self._read())
        return start | {"seconds": start["first_token_at"] - self._began}

    def decode(self) -> float:
        print(file=self._process.stdin, flush=True)
        return float(self._read())

    def close(self) -> None:
        self._process.communicate()

    def _read(self) -> str:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise ChildProcessError("the engine failed")
        return str(line)


@contextlib.contextmanager
def vllms_daemon(model: Path, variables: dict[str, str]) -> Iterator[None]:
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "preload", f"--model={model}"]
    with subprocess.Popen(
        [*command, *vllm_failover.flags(SETTINGS)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=variables,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout is not None
            for line in process.stdout:
                print(line, end="", file=sys.stderr)
                if "READY" in line:
                    break
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def measure_starts(model: Path, daemon: Daemon, caches: Path) -> list[int]:
    """Returns the default loader's tokens."""
    variables = environment(daemon.address, caches)

    def start(load_format: str, **settings: Any) -> dict[str, Any]:
        engine = Engine(model, variables, load_format=load_format, **SIZED_BY_VLLM, **settings)
        with contextlib.closing(engine):
            return engine.await_start()

    cold = start("gpumemd")
    restart = start("gpumemd")
    shutil.rmtree(caches)
    new_container = start("gpumemd")
    with daemon.connect() as client:
        for bundle in client.list():
            if "cuda" in bundle.name or not ON_GPU:
                client.unpublish(bundle.name)
    peers = {"default loader": start("auto")}
    # The peers that are installed, and run on this host.
    for name in STOCK:
        with contextlib.suppress(ChildProcessError):
            peers[name] = start(name)
    if ON_GPU:
        with contextlib.suppress(ChildProcessError), vllms_daemon(model, variables):
            peers["ipc_cache"] = start("ipc_cache", model_loader_extra_config={"fallback": False})
    first = start("gpumemd")

    default = peers["default loader"]
    for each in (cold, restart, new_container, first):
        verify(each["tokens"] == default["tokens"], "vLLM on gpumemd")

    def beside(key: str, targets: dict[str, float]) -> list[Baseline]:
        return [Baseline(name, peer[key], targets.get(name)) for name, peer in peers.items()]

    weights, targets = "weights_seconds", {"default loader": 0.1, "ipc_cache": 1.0}
    report("Restart: weights in place", restart[weights], "s", *beside(weights, targets))
    report("Restart: first token", restart["seconds"], "s", *beside("seconds", {}))
    report("First start: weights in place", first[weights], "s", *beside(weights, {})[:1])
    report("First start: first token", first["seconds"], "s", *beside("seconds", {})[:1])
    report(
        "Empty local caches: first token",
        new_container["seconds"],
        "s",
        Baseline("warm caches", restart["seconds"], 1.5),
        Baseline("none in the daemon either", cold["seconds"]),
    )
    for name, each in (("First start", first), ("Restart", restart)):
        report(f"{name}: KV cache", each["kv_blocks"], "blocks", *beside("kv_blocks", {})[:1])
    return list(default["tokens"])


def measure_decoding(model: Path, variables: dict[str, str]) -> None:
    """Two engines take turns."""
    engines = [
        Engine(model, variables, load_format=f, **SMALL_KV_CACHE) for f in ("gpumemd", "auto")
    ]
    for engine in engines:
        engine.await_start()
    rates = [[engine.decode() for engine in engines] for _ in range(4)]
    for engine in engines:
        engine.close()
    ours, theirs = (statistics.median(each) for each in zip(*rates[1:], strict=True))
    report("Decoding", ours, "tokens/s", Baseline("default loader", theirs, 0.99))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        Daemon(backend=BACKEND, keeper=True, binary=BIN / "gpumemd") as daemon,
    ):
        model, caches = Path(scratch, "qwen3"), Path(scratch, "caches")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as maker:
            size = maker.submit(save_model, model).result()
        tokens = measure_starts(model, daemon, caches)
        variables = environment(daemon.address, caches)
        measure_decoding(model, variables)
        vllm_failover.measure(model, size, daemon, variables, tokens)


if __name__ == "__main__":
    main()
