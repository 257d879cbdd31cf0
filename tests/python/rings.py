"""What the tests of the ring share."""

import contextlib
from pathlib import Path

import pytest
from fake_gpu import HELD_VALUE

from gpumemd import Batch


@contextlib.contextmanager
def holding(daemon):
    daemon.control.hold()
    try:
        yield
    finally:
        daemon.control.let_go()


@contextlib.contextmanager
def without_grpc(client):
    """Fails if the client makes a gRPC call in the block."""
    made = []

    class Channel:
        def __getattr__(self, kind):
            def make_stub(path):
                def stub(*_, **__):
                    made.append(path)
                    raise AssertionError(f"{path} went over gRPC")

                stub.future = stub
                return stub

            return make_stub

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client._lease.transport, "channel", lambda _: Channel())
        patch.setattr(client._lease.transport, "_stubs", {})
        yield
    assert made == []


def staged(client):
    """Gives it staging, so that even its smallest transfers are not batches."""
    assert client.transfer_path().kind == "shared_memory"
    return client


def rings_in(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("gpumemd-ring")


def outcome(call, *arguments, **options):
    """The class and the message of its failure, if any."""
    try:
        call(*arguments, **options)
    except Exception as error:
        return type(error), str(error)
    return None


def overlong(batch, buffer):
    """Makes the batch too long for a ring."""
    for _ in range(1000):
        batch.memset(buffer, 0, size=0)
    return batch


def held_call(client, buffer, marks, index):
    """Sets one of the marks, which are on the CPU, and then waits for the held GPU."""
    batch = Batch()
    batch.upload(marks, b"\1", offset=index)
    batch.memset(buffer, HELD_VALUE, offset=index, size=1, wait=True)
    client.run(batch)
