"""A part of vllm_starts.py: servers that stand by for each other, while they and the daemon die."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from figures import Baseline, report
from harness import verify
from vllm_model import NEW_TOKENS, ON_GPU, PROMPT, SETTINGS, SMALL_KV_CACHE

from gpumemd.testing import Daemon

KILLS = 10 if ON_GPU else 2
PATIENCE = 300


def flags(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


class Server:
    def __init__(self, model: Path, variables: dict[str, str], port: int) -> None:
        self._url = f"http://127.0.0.1:{port}"
        settings = SETTINGS | SMALL_KV_CACHE | {"host": "127.0.0.1", "port": port}
        settings |= {"load_format": "gpumemd", "model_loader_extra_config": {"standby": "bench"}}
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        self._process = subprocess.Popen(
            [*command, *flags(settings)], stdout=sys.stderr, env=variables, start_new_session=True
        )

    def answers(self, path: str) -> bool:
        if self._process.poll() is not None:
            raise ChildProcessError("a server failed")
        with contextlib.suppress(OSError), urllib.request.urlopen(self._url + path):
            return True
        return False

    def tokens(self, count: int) -> list[int] | None:
        body = {"prompt": PROMPT, "max_tokens": count, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        request = urllib.request.Request(
            f"{self._url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with contextlib.suppress(OSError), urllib.request.urlopen(request) as reply:
            return list(json.load(reply)["choices"][0]["token_ids"])
        return None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def await_active(servers: list[Server]) -> Server:
    """Returns at its first token."""
    deadline = time.monotonic() + PATIENCE
    for server in itertools.cycle(servers):
        if server.answers("/health_generate") and server.tokens(1):
            return server
        if time.monotonic() > deadline:
            break
    raise TimeoutError("no server took over")


def request_until_dead(server: Server) -> list[list[int]]:
    return list(iter(lambda: server.tokens(NEW_TOKENS), None))


def measure(
    model: Path, size: int, daemon: Daemon, variables: dict[str, str], expected: list[int]
) -> None:
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as held:
        servers = [Server(model, variables, port) for port in free_ports(KILLS + 1)]
        for server in servers:
            held.callback(server.close)
        while not all(server.answers("/health") for server in servers):
            time.sleep(0.5)
        with daemon.connect() as client:
            used = client.usage().devices[client.list_devices()[0].id].reserved_bytes
        work = f"The daemon's GPU memory for {len(servers)} engines"
        report(work, used / 1e9, "GB", Baseline("the model", size / 1e9))

        active, pauses, answers = await_active(servers), [], []
        for _ in range(KILLS):
            servers.remove(active)
            requests = threads.submit(request_until_dead, active)
            daemon.restart(signal.SIGKILL)
            time.sleep(2)  # The standbys find the new daemon.
            verify(not any(s.answers("/health_generate") for s in servers), "The election")
            verify(not requests.done(), "Serving without a daemon")
            start = time.perf_counter()
            active.kill()
            active = await_active(servers)
            pauses.append(time.perf_counter() - start)
            answers += requests.result()
        answers.append(active.tokens(NEW_TOKENS) or [])
    verify(all(answer == expected for answer in answers), "A server")
    print(f"{len(answers)} answers were right", file=sys.stderr)
    report("A standby's first token after a kill, median", statistics.median(pauses), "s", target=1)
    report(f"The same, longest of {KILLS}", max(pauses), "s", target=1)
