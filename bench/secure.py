"""Measures what TLS costs, and what metrics and authentication cost together, over loopback TCP.

Daemons with and without them run side by side and take turns. A second plain daemon shows how far
two that are the same differ.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import secrets
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import BIN, MIB, rate, run_json

PLAIN, CONTROL, GUARDED, TLS = "plain", "plain again", "metrics and tokens", "TLS"

# By daemon: the flags that make gpumemctl use it, and the figures of each of its turns.
Clients = dict[str, list[str]]
Turns = dict[str, list[Any]]


@contextlib.contextmanager
def daemon(*flags: str) -> Iterator[list[str]]:
    """Yields the addresses."""
    command = [str(BIN / "gpumemd"), "--listen=127.0.0.1:0", "--log-level=warning", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().split()[1:]
        finally:
            process.terminate()


@contextlib.contextmanager
def scraping(address: str) -> Iterator[None]:
    """Reads the metrics every second, which is far more often than is usual."""
    done = threading.Event()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape() -> None:
        while not done.wait(1):
            opener.open(f"http://{address}/metrics").read()

    thread = threading.Thread(target=scrape)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def daemons(backend: str) -> Iterator[Clients]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cert, key, tenants = folder / "cert", folder / "key", folder / "tenants"
        request = "req -x509 -newkey rsa:2048 -noenc -subj /CN=bench -addext"
        names = "subjectAltName=IP:127.0.0.1"
        openssl = ["openssl", *request.split(), names, "-out", str(cert), "-keyout", str(key)]
        subprocess.run(openssl, check=True, capture_output=True)
        token = secrets.token_hex(32)
        credential = {"token_sha256": hashlib.sha256(token.encode()).hexdigest()}
        tenant = {"name": "bench", "credentials": [credential], "quota": {"*": "16GiB"}}
        tenants.write_text(json.dumps({"tenants": [tenant]}))

        def start(*flags: str) -> list[str]:
            return stack.enter_context(daemon(f"--backend={backend}", *flags))

        guarded, metrics = start(f"--tenants={tenants}", "--metrics-listen=127.0.0.1:0")
        stack.enter_context(scraping(metrics))
        yield {
            PLAIN: ["--address", *start()],
            CONTROL: ["--address", *start()],
            GUARDED: ["--address", guarded, f"--token={token}"],
            TLS: ["--address", *start(f"--tls-cert={cert}", f"--tls-key={key}"), f"--ca={cert}"],
        }


def take_turns(clients: Clients, seconds: float, *options: str) -> Turns:
    """Runs rounds of `gpumemctl bench`, each starting with another daemon, while one more fits."""
    turns: Turns = {name: [] for name in clients}
    order, start, rounds = list(clients), time.monotonic(), 0
    while rounds == 0 or (time.monotonic() - start) * (rounds + 1) / rounds < seconds:
        for name in order:
            turns[name].append(
                run_json(BIN / "gpumemctl", *clients[name], "--json", "bench", *options)
            )
        order.append(order.pop(0))
        rounds += 1
    return turns


def report(work: str, unit: str, turns: Turns, figure: Callable[[Any], float]) -> None:
    """Each daemon's median, and the median of its ratios to the plain one in the same round."""
    values = {name: [figure(turn) for turn in results] for name, results in turns.items()}
    cells = [f"{statistics.median(values[PLAIN]):,.2f} {unit}"]
    for name in (CONTROL, GUARDED, TLS):
        ratio = statistics.median(a / b for a, b in zip(values[name], values[PLAIN], strict=True))
        cells.append(f"{statistics.median(values[name]):,.2f} {unit}, {ratio:.3f}x")
    print(f"| {work} | {len(values[PLAIN])} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--mebibytes", type=int, default=256, help="of each transfer")
    parser.add_argument("--seconds", type=float, default=28, help="to measure for")
    arguments = parser.parse_args()
    size = arguments.mebibytes * MIB

    with daemons(arguments.backend) as clients:
        half = arguments.seconds / 2
        calls = take_turns(clients, half, "--only=calls", f"--size={MIB}", "--runs=1")
        transfers = take_turns(clients, half, "--only=transfers", f"--size={size}", "--runs=3")

    print(f"On {calls[PLAIN][0]['device']}:\n")
    print(f"| Work | Rounds | {PLAIN} | {CONTROL} | {GUARDED} | {TLS} |\n{'|---' * 6}|")

    def latency(call: str) -> Callable[[Any], float]:
        return lambda turn: float(turn[f"{call}_us"]["median"])

    def speed(work: str) -> Callable[[Any], float]:
        return lambda turn: rate(turn, work, size)

    for call in ("empty", "allocate", "memset", "release"):
        report(f"{call} call", "us", calls, latency(call))
    for work in ("upload", "download"):
        report(f"{work} of {arguments.mebibytes} MiB", "GB/s", transfers, speed(work))


if __name__ == "__main__":
    main()
