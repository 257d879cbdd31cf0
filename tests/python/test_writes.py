"""An upload or copy is one write to those who publish, however many calls carry it."""

import itertools
import threading

import numpy as np
import pytest
from support import KIB, MIB, wait_until

import gpumemd
from gpumemd import ShardedTensor, Tensor, _grpc_transfer, _tensor

pytestmark = pytest.mark.gpumemd(backend="cpu")

ONES = np.ones(9 * MIB, np.uint8)


class Publisher:
    """Another client, which publishes copies of a writer's tensors."""

    def __init__(self, client, tensors):
        self._client = client
        self._tensors = {
            str(number): Tensor(
                client.retain(tensor.buffer.handle),
                tensor.dtype,
                tensor.shape,
                strides=tensor.strides,
                offset=tensor.offset,
            )
            for number, tensor in enumerate(tensors)
        }

    def look(self):
        """Whether a bundle gets zeros, ones or a mixture."""
        try:
            self._client.publish("b", self._tensors, copy=True)
        except gpumemd.BusyError:
            return "busy"
        with self._client.open("b") as bundle:
            self._client.unpublish("b")
            arrays = [tensor.numpy() for tensor in bundle.values()]
        return "new" if all(map(np.all, arrays)) else "torn" if any(map(np.any, arrays)) else "old"


@pytest.fixture
def publisher_of(daemon):
    with daemon.connect() as other:
        yield lambda *tensors: Publisher(other, tensors)


@pytest.fixture
def writer(request, daemon, monkeypatch):
    """A client that takes three stripes for ONES."""
    monkeypatch.setitem(_grpc_transfer._LONGEST_STRIPE, "Upload", 3 * MIB)
    address = daemon.tcp_address if getattr(request, "param", "") == "grpc" else daemon.address
    with gpumemd.connect(address, connections=1) as client:
        yield client


def after_each_call(monkeypatch, client, action):
    """Also makes the client's calls take turns."""
    attempt, turn = client._lease.transport.attempt, threading.RLock()

    def followed(call):
        with turn:
            result = attempt(call)
            action()
            return result

    monkeypatch.setattr(client._lease.transport, "attempt", followed)


def assert_one_write(monkeypatch, writer, publisher, write):
    seen = set()
    with monkeypatch.context() as patch:
        after_each_call(patch, writer, lambda: seen.add(publisher.look()))
        write()
    assert seen - {"old", "new"} == {"busy"}
    assert publisher.look() == "new"


@pytest.mark.parametrize("writer", ["grpc"], indirect=True)
def test_a_striped_upload_is_not_published_in_part(writer, publisher_of, monkeypatch):
    tensor = writer.allocate_tensor(ONES.size + 5, np.uint8)[5:]
    assert_one_write(monkeypatch, writer, publisher_of(tensor), lambda: tensor.copy_from(ONES))


def test_a_staged_upload_is_not_published_in_part(writer, publisher_of, threads):
    tensor = writer.allocate_tensor(48 * MIB, np.uint8)
    publisher, seen = publisher_of(tensor), set()
    versions = itertools.cycle([np.full(tensor.shape, value, np.uint8) for value in (1, 0)])
    while "busy" not in seen:
        upload = threads.submit(tensor.copy_from, next(versions))
        while not upload.done():
            seen.add(publisher.look())
        upload.result()
    assert "torn" not in seen


@pytest.mark.parametrize("writer", ["grpc"], indirect=True)
def test_an_upload_ends_although_its_last_part_was_repeated(writer, publisher_of, monkeypatch):
    tensor, calls = writer.allocate_tensor(ONES.size, np.uint8), itertools.count(1)

    def lose_the_third_reply():
        if next(calls) == 3:
            raise gpumemd.UnreachableError("the connection broke")

    after_each_call(monkeypatch, writer, lose_the_third_reply)
    tensor.copy_from(ONES)
    assert publisher_of(tensor).look() == "new"


@pytest.mark.parametrize("writer", ["grpc"], indirect=True)
def test_an_upload_that_needs_no_repeat_makes_no_call_but_its_parts(writer, monkeypatch):
    buffer, calls = writer.allocate(ONES.size), []
    after_each_call(monkeypatch, writer, lambda: calls.append(1))
    buffer.upload(ONES)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("writer", "step"), [("grpc", 1), ("grpc", 2), ("staging", 2)], indirect=["writer"]
)
def test_a_failed_upload_does_not_stand_in_the_way(writer, publisher_of, monkeypatch, step):
    monkeypatch.setattr(_tensor, "SCRATCH_BYTES", MIB)
    tensor = writer.allocate_tensor(ONES.size, np.uint8)[::step]
    publisher, failures = publisher_of(tensor), [ZeroDivisionError]

    def fail_once_begun():
        if failures and publisher.look() == "busy":
            raise failures.pop()

    after_each_call(monkeypatch, writer, fail_once_begun)
    with pytest.raises(ZeroDivisionError):
        tensor.copy_from(ONES[::step])
    wait_until(lambda: publisher.look() != "busy")


def test_a_strided_upload_is_not_published_in_part(writer, publisher_of, monkeypatch):
    monkeypatch.setattr(_tensor, "SCRATCH_BYTES", KIB)
    tensor = writer.allocate_tensor(6 * KIB, np.uint8)[::-2]
    publisher = publisher_of(tensor)
    assert_one_write(monkeypatch, writer, publisher, lambda: tensor.copy_from(ONES[: 3 * KIB]))


@pytest.mark.parametrize("source", ["array", "tensor"])
def test_a_write_to_shards_is_not_published_in_part(writer, publisher_of, monkeypatch, source):
    shards = [writer.allocate_tensor(extent, np.uint8) for extent in (1, 0, 5, 2)]
    values = ONES[:8] if source == "array" else writer.upload_tensor(ONES[:8])
    sharded, publisher = ShardedTensor(shards, 0), publisher_of(*shards)
    assert_one_write(monkeypatch, writer, publisher, lambda: sharded.copy_from(values, wait=True))
