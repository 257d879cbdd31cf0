"""Starts the built programs, and speaks the protocol with nothing but grpcio's defaults."""

import contextlib
import fcntl
import functools
import hashlib
import math
import os
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("GPUMEMD_BIN", ROOT / "build/release/bin"))
SANITIZED = BIN.parent.name == "asan"
MIB = 1 << 20
GIB = 1 << 30
# The --backend of each. "vulkan_gpu" is an NVIDIA GPU through Vulkan.
BACKENDS = {
    "cpu": "cpu",
    "fake_cuda": "cuda",
    "gpu": "cuda",
    "lavapipe": "vulkan",
    "vulkan_gpu": "vulkan",
}
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def credential(token, **more):
    return {"token_sha256": hashlib.sha256(token.encode()).hexdigest(), **more}


def lasting(bundle):
    """A BundleInfo without what its use changes."""
    copy = type(bundle)()
    copy.CopyFrom(bundle)
    for field in ("last_used_unix_ms", "hits"):
        copy.ClearField(field)
    return copy


def peak_memory(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def count_of(pid, what):
    """How many of "fd" or "task" a process has."""
    return len(list(Path(f"/proc/{pid}/{what}").iterdir()))


def keepers():
    """The parent of each running keeper, by its own id."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, rest = stat.read_text().rpartition(") ")
            state, parent, *_ = rest.split()
            if name.endswith("(gpumemd-keeper") and state != "Z":
                parents[int(stat.parent.name)] = int(parent)
    return parents


def run(program, *arguments, wrapper=(), **options):
    command = [*wrapper, BIN / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=120, check=False, **options)


def vulkan_drivers(pattern):
    """The manifests of the installed drivers."""
    folders = (Path(prefix, "vulkan/icd.d") for prefix in ("/etc", "/usr/share"))
    return [path for folder in folders for path in sorted(folder.glob(pattern))]


def lavapipe_environment():
    """Mesa's software renderer, under validation layers whose first message ends the process."""
    if SANITIZED:
        pytest.skip("sanitizers would report on lavapipe")
    if not (BIN.parent / "faulty_vulkan").exists():
        pytest.skip("this build has no Vulkan backend")
    drivers = vulkan_drivers("lvp_icd.json") + vulkan_drivers(f"lvp_icd.{os.uname().machine}.json")
    if not drivers:
        pytest.skip("lavapipe is not installed")
    return {
        "VK_DRIVER_FILES": str(drivers[0]),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_SETTINGS_PATH": str(ROOT / "tests/vulkan"),
    }


def backend_options(backend):
    """The flag and the environment for a daemon on one of BACKENDS."""
    environment = dict(os.environ)
    if backend in ("gpu", "vulkan_gpu") and not Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has no NVIDIA GPU")
    if backend == "fake_cuda":
        if not (BIN.parent / backend).exists():
            pytest.skip("this build has no fake CUDA driver")
        environment["LD_LIBRARY_PATH"] = str(BIN.parent / backend)
    if backend == "lavapipe":
        environment |= lavapipe_environment()
    return f"--backend={BACKENDS[backend]}", environment


class Daemon:
    def __init__(self, *arguments, program="gpumemd", wrapper=(), **options):
        command = [*wrapper, BIN / program, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        ready, *self.addresses = self.process.stdout.readline().split() or ["nothing"]
        assert ready == "ready"
        self.own_keeper = self.started_keeper()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        started = {self.own_keeper, self.started_keeper() if self.process.poll() is None else None}
        self.kill()
        for keeper in started & keepers().keys():
            with contextlib.suppress(ProcessLookupError):
                os.kill(keeper, signal.SIGKILL)

    def started_keeper(self):
        return next((pid for pid, parent in keepers().items() if parent == self.process.pid), None)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self, seconds=60):
        self.process.terminate()
        return self.process.wait(seconds)


@functools.cache
def descriptors():
    pool = descriptor_pool.DescriptorPool()
    for name in ("service", "health"):
        files = (BIN.parent / f"{name}.protoset").read_bytes()
        for file in descriptor_pb2.FileDescriptorSet.FromString(files).file:
            pool.Add(file)
    return pool


class Stub:
    """`stub.Allocate(size_bytes=1)`; a client stream takes an iterable of dicts."""

    def __init__(
        self, address, service="gpumemd.v1.DaemonService", options=(), bearer=None, timeout=300
    ):
        self.address, self.timeout = address, timeout
        self.authorization = bearer and f"Bearer {bearer}"
        self.service = descriptors().FindServiceByName(service)
        self.channel = grpc.insecure_channel(address, [*CHANNEL_OPTIONS, *options])
        self.token = None

    def lease(self, **fields):
        self.token = None
        self.token = self.OpenLease(**fields).token
        return self

    def request(self, name, **fields):
        """A message that can be given to a unary call in place of fields."""
        method = self.service.methods_by_name[name]
        return message_factory.GetMessageClass(method.input_type)(**fields)

    def __getattr__(self, name):
        method = self.service.methods_by_name[name]
        request = message_factory.GetMessageClass(method.input_type)
        response = message_factory.GetMessageClass(method.output_type)
        sides = (method.client_streaming, method.server_streaming)
        kind = "_".join("stream" if streaming else "unary" for streaming in sides)
        path = f"/{self.service.full_name}/{name}"
        invoke = getattr(self.channel, kind)(path, request.SerializeToString, response.FromString)

        def call(messages=None, *, sequence=None, future=False, **fields):
            metadata = {"gpumemd-lease": self.token, "gpumemd-sequence": sequence}
            metadata["authorization"] = self.authorization
            if method.client_streaming:
                argument = (request(**message) for message in messages)
            else:
                argument = messages or request(**fields)
            return (invoke.future if future else invoke)(
                argument,
                metadata=[(k, str(v)) for k, v in metadata.items() if v],
                timeout=self.timeout,
            )

        return call

    def allocate(self, size):
        return self.Allocate(size_bytes=size).buffer.handle

    def read(self, handle):
        return b"".join(message.data for message in self.Download(handle=handle))

    def upload(self, data, **fields):
        handle = self.Allocate(size_bytes=len(data), **fields).buffer.handle
        chunks = ({"data": data[at : at + MIB]} for at in range(0, len(data), MIB))
        self.Upload([{"header": {"handle": handle, "size_bytes": len(data)}}, *chunks])
        return handle

    def publish_handles(self, name, **tensors):
        """Publishes bytes. Each tensor is a handle and a size."""
        entries = [
            {"name": key, "handle": handle, "layout": {"dtype": "DTYPE_U8", "shape": [size]}}
            for key, (handle, size) in tensors.items()
        ]
        header = {"name": name, "tensor_count": len(entries)}
        return self.Publish([{"header": header, "tensors": entries}]).bundle

    def publish(self, name, data=None, **tensors):
        """Publishes bytes, each in a storage of its own, and keeps no handle."""
        tensors = tensors or {"t": data}
        uploaded = {key: (self.upload(value), len(value)) for key, value in tensors.items()}
        try:
            return self.publish_handles(name, **uploaded)
        finally:
            for handle, _ in uploaded.values():
                self.Release(handle=handle)

    def contents(self, name):
        """The bytes of a bundle's tensors, which must be contiguous."""
        messages = list(self.Open(name=name))
        buffers = {b.handle: self.read(b.handle) for message in messages for b in message.buffers}
        for handle in buffers:
            self.Release(handle=handle)
        dtypes = descriptors().FindEnumTypeByName("gpumemd.v1.Dtype").values_by_number

        def bytes_of(tensor):
            bits = int(dtypes[tensor.layout.dtype].name.lstrip("DTYPE_UIFB"))
            size = math.prod(tensor.layout.shape) * bits // 8
            return buffers[tensor.handle][tensor.layout.offset_bytes :][:size]

        return {tensor.name: bytes_of(tensor) for message in messages for tensor in message.tensors}

    @contextlib.contextmanager
    def descriptor_socket(self):
        """Yields a function that sends a request and returns the reply's text."""
        with packet_socket(self.address.removeprefix("unix:") + ".fd") as ask:
            yield ask

    @contextlib.contextmanager
    def mapping(self, handle):
        """Yields the descriptors of a handle's blocks, while the daemon counts them as mapped."""
        ticket = self.Export(handles=[handle]).ticket
        with self.descriptor_socket() as ask:
            assert ask(f"map {ticket}") == "ok"
            yield list(ask.descriptors)
            assert ask(f"release {ticket}") == "ok"

    def used(self):
        return self.GetUsage().total.used_bytes


def lock_byte(file, offset):
    """As a client does for each mapping."""
    lock = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0)
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)


@contextlib.contextmanager
def packet_socket(path):
    """Yields `ask(text, descriptors)`. Those that come back gather in `ask.descriptors`."""

    def ask(text, descriptors=()):
        socket.send_fds(connection, [text.encode()], descriptors)
        reply, received, _, _ = socket.recv_fds(connection, 4096, 128)
        ask.descriptors += received
        return reply.decode()

    ask.descriptors = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(str(path))
        try:
            yield ask
        finally:
            for descriptor in ask.descriptors:
                os.close(descriptor)


@contextlib.contextmanager
def fails(reason, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert dict(caught.value.trailing_metadata()).get("gpumemd-reason") == reason, caught.value
    assert text in caught.value.details()
