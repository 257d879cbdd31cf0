"""What TLS costs, and what metrics and authentication cost together, over loopback TCP.

Daemons with and without them run side by side and take turns. A second plain daemon shows how far
two that are the same differ.
"""

from __future__ import annotations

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

from figures import Baseline, report
from harness import MIB, Daemon, bench, gpu_daemon, rate

PLAIN, CONTROL, GUARDED, TLS = "plain", "plain again", "metrics and tokens", "TLS"
SIZE = 256 * MIB
SECONDS = 14  # For the calls, and again for the transfers.

# By daemon: its address with the flags that gpumemctl needs, and the figures of each of its turns.
Clients = dict[str, tuple[str, list[str]]]
Turns = dict[str, list[Any]]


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
def daemons() -> Iterator[Clients]:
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

        def start(*flags: str) -> Daemon:
            return stack.enter_context(gpu_daemon(*flags))

        guarded = start(f"--tenants={tenants}", "--metrics-listen=127.0.0.1:0")
        stack.enter_context(scraping(*guarded.other_addresses))
        yield {
            PLAIN: (start().tcp, []),
            CONTROL: (start().tcp, []),
            GUARDED: (guarded.tcp, [f"--token={token}"]),
            TLS: (start(f"--tls-cert={cert}", f"--tls-key={key}").tcp, [f"--ca={cert}"]),
        }


def take_turns(clients: Clients, size: int, part: str, runs: int) -> Turns:
    """Runs rounds of `gpumemctl bench`, each starting with another daemon, while one more fits."""
    turns: Turns = {name: [] for name in clients}
    order, start, rounds = list(clients), time.monotonic(), 0
    while rounds < 3 or (time.monotonic() - start) * (rounds + 1) / rounds < SECONDS:
        for name in order:
            address, flags = clients[name]
            turns[name].append(bench(address, size, part, runs, flags))
        order.append(order.pop(0))
        rounds += 1
    return turns


def compare(work: str, unit: str, turns: Turns, figure: Callable[[Any], float]) -> None:
    medians = {name: statistics.median(map(figure, results)) for name, results in turns.items()}
    within_5_percent = 0.95 if unit == "GB/s" else 1.05
    for name in (CONTROL, GUARDED, TLS):
        plain = Baseline(PLAIN, medians[PLAIN], within_5_percent if name == GUARDED else None)
        report(f"{work}, {name}", medians[name], unit, plain)


if __name__ == "__main__":
    with daemons() as running:
        calls = take_turns(running, MIB, "calls", runs=1)
        transfers = take_turns(running, SIZE, "transfers", runs=3)
    compare("Allocate", "µs", calls, lambda turn: float(turn["allocate_us"]["median"]))
    compare("Upload 256 MiB", "GB/s", transfers, lambda turn: rate(turn, "upload", SIZE))
    compare("Download 256 MiB", "GB/s", transfers, lambda turn: rate(turn, "download", SIZE))
