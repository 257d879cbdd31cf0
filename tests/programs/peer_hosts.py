"""Daemons that reach each other on loopback, and what can be put between them."""

import contextlib
import itertools
import socket
import threading

import numpy as np
import pytest
from control import Control
from programs import MIB, Daemon, Stub, backend_options, eventually
from tiered_host import publish, read, weights

CHUNK = 4 * MIB
IMPATIENT = "--source-timeout=1"
on_every_backend = pytest.mark.parametrize("network", ["cpu", "fake_cuda", "gpu"], indirect=True)


def changed(data, seed, share=0.01):
    """With that share of its 16-bit values changed, at random places."""
    random, values = np.random.default_rng(seed), np.frombuffer(data, np.uint16).copy()
    places = random.integers(len(values), size=int(share * len(values)))
    values[places] ^= random.integers(1, 1 << 16, len(places), np.uint16)
    return values.tobytes()


def finish(load):
    return list(load)[-1]


def root_and_url(address):
    return f"--model-root=gpumemd://{address}/", f"gpumemd://{address}/m"


class Node:
    """A daemon that keeps its addresses through restarts. Its bundle is "m" by default."""

    def __init__(self, network, address):
        self.network, self.address = network, address
        self.folder = network.folder / address.replace(":", "-")
        self.folder.mkdir()
        self.unix, self.state = f"unix:{self.folder}/socket", f"--state-dir={self.folder}/state"
        self.root, self.url = root_and_url(address)
        self.daemon, self.keeper = None, "none"

    def start_keeper(self):
        self.keeper = self.folder / "keeper"
        self.network.enter_context(Daemon("--listen", self.keeper, program="gpumemd-keeper"))

    def start(self, *flags, bearer=None, backend=None):
        self.flags, self.bearer, self.backend = flags, bearer, backend or self.network.backend
        return self.restart()

    def restart(self):
        self.kill()
        backend, environment = backend_options(self.backend)
        own = [backend, f"--listen={self.unix}", f"--listen={self.address}"]
        with (self.folder / "log").open("a") as log:
            options = {"env": environment | self.network.environment, "stderr": log}
            daemon = Daemon(*own, f"--keeper={self.keeper}", *self.flags, **options)
        self.daemon = self.network.enter_context(daemon)
        self.stub = self.connect(self.bearer)
        return self

    def connect(self, bearer):
        return Stub(self.unix, bearer=bearer, timeout=60).lease()

    def kill(self):
        if self.daemon:
            self.daemon.kill()
            self.daemon = None

    def log(self):
        return (self.folder / "log").read_text()

    def publish(self, data, name="m", **header):
        return publish(self.stub, name, data, **header)

    def begin(self, url, name="m", **fields):
        return self.stub.Load(name=name, path=url, **fields)

    def load(self, url, name="m", **fields):
        return finish(self.begin(url, name, **fields))

    def info(self, name="m"):
        """None if it lacks the name."""
        return next((bundle for bundle in self.stub.List().bundles if bundle.name == name), None)

    def has(self, data, name="m"):
        return self.info(name) is not None and read(self.stub, name) == data

    def digest(self, name="m"):
        return Control(self.unix)("digest", name).decode().strip()

    def transferred(self, kind):
        return sum(tenant.transferred_bytes[kind] for tenant in self.stub.GetUsage().tenants)

    def settles_at(self, used_bytes):
        return eventually(lambda: self.stub.used() == used_bytes)

    def empties(self):
        """Whether removing every name frees all of its memory."""
        for bundle in self.stub.List().bundles:
            self.stub.Unpublish(name=bundle.name)
        return eventually(lambda: self.stub.GetUsage().total.reserved_bytes == 0)


class Proxy:
    """Counts what a daemon sends, and has one fault ready for a certain count.

    "flip" changes a byte, "cut" closes the connection that is sending, and "mute" leaves it open
    and silent. "hold" stops all connections until `release`, and "corrupt" flips again and again.
    """

    def __init__(self, target, size):
        host, port = target.split(":")
        self._target, self._size = (host, int(port)), size
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.root, self.url = root_and_url(self.address)
        self.sent, self._fault, self._at, self._cuts = 0, None, 0, 0
        self.struck, self._flowing = threading.Event(), threading.Event()
        self._flowing.set()
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.release()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def arm(self, fault, after=0.3):
        """It strikes when that share of a model's size has passed."""
        self.struck.clear()
        self._fault, self._at = fault, self.sent + after * self._size

    def release(self, cut=False):
        """With `cut`, the connections so far lose what was on its way."""
        self._fault = None
        self._cuts += cut
        self._flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as daemon:
            for end in client, daemon:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_requests, args=[client, daemon], daemon=True).start()
            try:
                self._pass_replies(daemon, client)
            finally:
                client.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _pass_requests(client, daemon):
        with contextlib.suppress(OSError):
            try:
                while data := client.recv(MIB):
                    daemon.sendall(data)
            finally:
                daemon.shutdown(socket.SHUT_RDWR)

    def _pass_replies(self, daemon, client):
        muted, cuts = False, self._cuts
        while data := bytearray(daemon.recv(MIB // 4)):
            fault = self._count(len(data))
            if fault in ("flip", "corrupt"):
                data[len(data) // 2] ^= 0x10
            muted = muted or fault == "mute"
            self._flowing.wait()
            if fault == "cut" or self._cuts > cuts:
                return
            if not muted:
                client.sendall(data)

    def _count(self, size):
        """Returns the fault, if it strikes these bytes. It spares the protocol's small frames."""
        with self._lock:
            self.sent += size
            if (fault := self._fault) is None or self.sent < self._at or size < 4096:
                return None
            if fault != "corrupt":
                self._fault = None
            if fault == "hold":
                self._flowing.clear()
            self.struck.set()
            return fault


class Network(contextlib.ExitStack):
    """Gives each node an address of 127.0.0.0/8, all with one port that it keeps reserved."""

    def __init__(self, folder, backend):
        super().__init__()
        self.folder, self.backend = folder, backend
        self.nodes, self.environment = [], {}
        self.size = MIB // 2 if backend == "fake_cuda" else 9 * MIB  # Its kernels are slow.
        self.model = weights(1, self.size)
        reservation = self.enter_context(socket.socket())
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        self._addresses = (f"127.0.0.{host}:{port}" for host in itertools.count(2))

    def node(self):
        self.nodes.append(Node(self, next(self._addresses)))
        return self.nodes[-1]

    def proxy(self, node):
        return self.enter_context(contextlib.closing(Proxy(node.address, self.size)))

    def pair(self, *flags, origin_flags=(), state=False):
        """An origin that has the model, a proxy before it, and a receiver."""
        origin, receiver = self.node(), self.node()
        origin.start(*[origin.state] * state, *origin_flags).publish(self.model)
        proxy = self.proxy(origin)
        return origin, proxy, receiver.start(*[receiver.state] * state, proxy.root, *flags)


def make_network(request, folder):
    """On the CPU, unless the test is marked `on_every_backend`."""
    with Network(folder, getattr(request, "param", "cpu")) as network:
        yield network
        for node in network.nodes:
            if (node.folder / "log").exists():
                print(f"{node.address}:\n{node.log()[-3000:]}")
        running = [node.daemon for node in network.nodes if node.daemon]
        for daemon in running:
            daemon.process.terminate()
        assert [daemon.process.wait(60) for daemon in running] == [0] * len(running)
