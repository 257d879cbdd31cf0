"""Runs images with buildah, which needs no engine. scripts/check-deployment sets it up."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "build/packages"
SOCKET = "gpumemd.sock"
MODEL_BYTES = (4 * 1024 + 2 * 8) * 1024 * 4


def output(*command, timeout=600, **options):
    return subprocess.check_output(list(map(str, command)), text=True, timeout=timeout, **options)


def eventually(condition, seconds=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.2)
    return value


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=60
    ) as reply:
        return reply.read().decode()


def example_of(heading, page=ROOT / "docs/deployment.md"):
    """The first shell example under a heading of the manual."""
    section = page.read_text().split(f"## {heading}\n")[1]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]


def image_config(image):
    return json.loads(output("buildah", "inspect", "--type=image", image))["Docker"]["config"]


def make_model(folder):
    output(sys.executable, "-B", ROOT / "deploy/worker/make_model.py", folder)
    return folder


def peer_of(path, kind=socket.SOCK_STREAM):
    """The process, user and group that serve a socket."""
    with socket.socket(socket.AF_UNIX, kind) as peer:
        peer.connect(str(path))
        return list(
            memoryview(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("i")
        )


def ready(server):
    assert server.stdout.readline().startswith("ready unix:")
    return server


def stop(daemon, folder, how=signal.SIGTERM):
    """Signals the daemon of the socket in `folder`, and returns its exit status."""
    os.kill(peer_of(folder / SOCKET)[0], how)
    return daemon.wait(20)


def stop_keeper(keeper, folder):
    os.kill(peer_of(folder / "keeper.sock", socket.SOCK_SEQPACKET)[0], signal.SIGTERM)
    return keeper.wait(20)


class Container:
    """`volumes` are written as for `docker run -v`."""

    def __init__(self, stack, image, volumes=(), user=None, env=None, confined=True):
        self.stack = stack
        self.name = output("buildah", "from", "--pull-never", image).strip()
        stack.callback(output, "buildah", "rm", self.name)
        self.root = Path(output("buildah", "mount", self.name).strip())
        self.options = [f"--volume={volume}" for volume in volumes]
        self.options += [f"--env={name}={value}" for name, value in (env or {}).items()]
        self.options += [f"--user={user}"] * bool(user) + ["--cap-drop=all"] * confined

    def command(self, arguments, options=()):
        return ["buildah", "run", *self.options, *options, self.name, "--", *map(str, arguments)]

    def run(self, *arguments, options=()):
        return output(*self.command(arguments, options))

    def start(self, *arguments, options=()):
        return start(self.stack, *self.command(arguments, options), stdout=subprocess.PIPE)


def start(stack, *command, **options):
    """Starts a process, which ends with `stack` along with all that it has started."""
    process = subprocess.Popen(list(map(str, command)), text=True, **options)
    stack.enter_context(process)
    stack.callback(lambda: process.poll() is None and kill_tree(process.pid))
    return process


def kill_tree(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        for child in " ".join(path.read_text() for path in lists).split():
            kill_tree(int(child))
        os.kill(pid, signal.SIGKILL)
