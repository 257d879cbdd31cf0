"""Starts the built programs, and speaks the protocol with nothing but grpcio's defaults."""

import contextlib
import os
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


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def peak_memory(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def run(program, *arguments, **options):
    command = [BIN / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=120, check=False, **options)


class Daemon:
    def __init__(self, *arguments, wrapper=(), **options):
        command = [*wrapper, BIN / "gpumemd", *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        ready, *self.addresses = self.process.stdout.readline().split() or ["nothing"]
        assert ready == "ready"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def stop(self, seconds=60):
        self.process.terminate()
        return self.process.wait(seconds)


class Stub:
    """`stub.Allocate(size_bytes=1)`; a client stream takes an iterable of dicts."""

    def __init__(self, address, service="gpumemd.v1.DaemonService", options=()):
        pool = descriptor_pool.DescriptorPool()
        for name in ("service", "health"):
            files = (BIN.parent / f"{name}.protoset").read_bytes()
            for file in descriptor_pb2.FileDescriptorSet.FromString(files).file:
                pool.Add(file)
        self.service = pool.FindServiceByName(service)
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])
        self.token = None

    def lease(self, **fields):
        self.token = None
        self.token = self.OpenLease(**fields).token
        return self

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
            argument = request(**fields) if messages is None else (request(**m) for m in messages)
            return (invoke.future if future else invoke)(
                argument, metadata=[(k, str(v)) for k, v in metadata.items() if v], timeout=300
            )

        return call

    def allocate(self, size):
        return self.Allocate(size_bytes=size).buffer.handle

    def read(self, handle):
        return b"".join(message.data for message in self.Download(handle=handle))

    def used(self):
        return self.GetUsage().total.used_bytes


@contextlib.contextmanager
def fails(reason, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert dict(caught.value.trailing_metadata()).get("gpumemd-reason") == reason, caught.value
    assert text in caught.value.details()
