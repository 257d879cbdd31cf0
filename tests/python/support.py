"""What the tests of the Python client share."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

KIB = 1 << 10
MIB = 1 << 20
ROOT = Path(__file__).parents[2]
PATIENCE = 30


def random_bytes(size):
    return np.random.default_rng(size).bytes(size)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def open_descriptors(pid="self"):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


@contextlib.contextmanager
def paused(daemon):
    def stopped(task):
        return (task / "stat").read_text().rpartition(")")[2].split()[0] == "T"

    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: all(map(stopped, Path(f"/proc/{daemon.pid}/task").iterdir())))
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


class Program:
    """Python source in a process of its own, with `gpumemd`, `np`, `os` and `sys` imported."""

    def __init__(self, source, *arguments, address="", environment=None, launcher=()):
        prelude = "import os, sys, gpumemd, numpy as np\n"
        command = [*launcher, sys.executable, "-uc", prelude + textwrap.dedent(source)]
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "GPUMEMD_ADDRESS": address, **(environment or {})},
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.__exit__(*exception)

    def read(self):
        return self.process.stdout.readline().strip()

    def tell(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def finish(self):
        """What it goes on to print. It must succeed."""
        self.process.stdin.close()
        output = self.process.stdout.read()
        assert self.process.wait() == 0, output
        return output.strip()


def run(source, *arguments, **options):
    with Program(source, *arguments, **options) as program:
        return program.finish()


class Relay:
    """Passes connections on to a daemon of the test's own, and breaks them on request."""

    def __init__(self, target, path=None):
        if path is None:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        else:
            self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
            self.address = f"unix:{path}"
        self.redirect(target)
        self._triggers = {}
        self._lock = threading.Lock()
        self.connections = 0
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def redirect(self, target):
        """For later connections."""
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))

    def cut_once(self, direction, when):
        """Swallows the first data "up" or "down" that `when` accepts, and breaks its connection."""
        self._triggers[direction] = when

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._pass_on, args=(client,), daemon=True).start()

    def _pass_on(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as daemon:
            routes = {client: ("up", daemon), daemon: ("down", client)}
            while True:
                for source in select.select(routes, [], [])[0]:
                    direction, sink = routes[source]
                    data = source.recv(MIB)
                    if not data or self._cuts(direction, data):
                        return
                    sink.sendall(data)

    def _cuts(self, direction, data):
        with self._lock:
            if direction in self._triggers and self._triggers[direction](data):
                del self._triggers[direction]
                self.cuts += 1
                return True
        return False
