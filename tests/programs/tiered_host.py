"""A daemon with little memory, and models that pack."""

import contextlib
import functools
import struct

import numpy as np
from programs import MIB, Daemon, Stub, backend_options

DEVICE, HOST, DISK, SOURCE = range(1, 5)
BF16 = 11
MODEL_BYTES = 4 * MIB


@functools.cache
def weights(seed, size=MODEL_BYTES):
    """Normal BF16. Most of it repeats, as drawing it would take longer than any test."""
    values = np.random.default_rng(seed).normal(0, 0.02, 100_003).astype(np.float32)
    return np.resize((values.view(np.uint32) >> 16).astype(np.uint16), size // 2).tobytes()


def publish(stub, name, data, dtype=BF16, device="", **header):
    handle = stub.upload(data, device=device)
    layout = {"dtype": dtype, "shape": [len(data) // 2]}
    tensors = [{"name": "w", "handle": handle, "layout": layout}]
    try:
        request = {"header": {"name": name, "tensor_count": 1, **header}, "tensors": tensors}
        return stub.Publish([request]).bundle
    finally:
        stub.Release(handle=handle)


def save(path, data):
    header = f'{{"w":{{"dtype":"BF16","shape":[{len(data) // 2}],"data_offsets":[0,{len(data)}]}}}}'
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + data)


def info(stub, name):
    return stub.DescribeBundle(name=name).bundle


def tiers(stub):
    return {bundle.name: bundle.tier for bundle in stub.List().bundles}


def read(stub, name):
    return stub.contents(name)["w"]


def hold(stub, name):
    return next(stub.Open(name=name)).buffers[0].handle


class TieredHost(contextlib.ExitStack):
    """Its device has room for three models."""

    def __init__(self, directory, backend):
        super().__init__()
        self.directory, self.backend = directory, backend
        self.address = f"unix:{directory}/socket"
        self.state = directory / "state"
        self.flag, self.environment = backend_options(backend)
        self.daemon, self.keeper = None, "none"
        self._log = self.enter_context((directory / "log").open("a"))

    def start_keeper(self):
        self.keeper = self.directory / "keeper"
        self.enter_context(Daemon("--listen", self.keeper, program="gpumemd-keeper"))

    def start(self, *flags, state=True, limit=3 * MODEL_BYTES, bearer=None):
        """Kills the daemon if there is one. Without a keeper, that is as good as a reboot."""
        if self.daemon:
            self.daemon.kill()
        own = [self.flag, f"--listen={self.address}", f"--keeper={self.keeper}"]
        own += [f"--model-root={self.directory}", f"--memory-limit={limit}"]
        own += [f"--state-dir={self.state}"] if state else []
        self.daemon = self.enter_context(
            Daemon(*own, *flags, env=self.environment, stderr=self._log)
        )
        return self.connect(bearer)

    def connect(self, bearer=None, **lease):
        return Stub(self.address, bearer=bearer, timeout=60).lease(**lease)

    def files(self, pattern="*"):
        return sorted((self.state / "bundles").glob(pattern))

    def log(self):
        return (self.directory / "log").read_text()


def make_tiered_host(directory, backend):
    with TieredHost(directory, backend) as host:
        yield host
        if host.daemon and host.daemon.process.poll() is None:
            assert host.daemon.stop() == 0, host.log()[-3000:]
