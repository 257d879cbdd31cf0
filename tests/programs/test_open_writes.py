"""A write that takes several calls is never published in part, in the raw protocol."""

import pytest
from programs import Stub, fails

WRITE = {"id": 1, "size_bytes": 8}


@pytest.fixture
def stub(cpu_daemon):
    return Stub(cpu_daemon.tcp).lease()


def publish(stub, handle, size=8, copy=False, offset=0):
    layout = {"dtype": "DTYPE_U8", "shape": [size], "offset_bytes": offset}
    header = {"name": "x", "tensor_count": 1, "copy": copy}
    stub.Publish(
        [{"header": header, "tensors": [{"name": "t", "handle": handle, "layout": layout}]}]
    )
    return stub.contents("x")["t"]


def upload_half(stub, handle, offset):
    header = {"handle": handle, "offset_bytes": offset, "size_bytes": 4, "part_of": WRITE}
    stub.Upload([{"header": header, "data": b"new!"}])


def copy_half(stub, handle, offset):
    source = stub.upload(b"new!")
    stub.Copy(destination=handle, destination_offset_bytes=offset, source=source, part_of=WRITE)


@pytest.mark.parametrize("write_half", [upload_half, copy_half])
@pytest.mark.parametrize("copy", [False, True])
def test_a_publish_between_the_parts_is_refused(stub, write_half, copy):
    handle = stub.upload(b"old?old?")
    other = Stub(stub.address).lease()
    write_half(stub, handle, 4)
    with fails("BUSY"):
        publish(other, other.Retain(handle=handle).buffer.handle, copy=copy)
    write_half(stub, handle, 0)
    assert publish(stub, handle, copy=copy) == b"new!new!"


def test_a_copy_of_other_bytes_is_not_refused(stub):
    handle = stub.upload(b"old?old?the rest")
    stub.BeginWrite(handle=handle, write=WRITE)
    assert publish(stub, handle, copy=True, offset=8) == b"the rest"


@pytest.mark.parametrize("end", [lambda s: s.EndWrite(write=1), lambda s: s.CloseLease()])
def test_a_write_that_was_given_up_stands_in_no_publishs_way(stub, end):
    handle = stub.upload(b"old?old?")
    writer = Stub(stub.address).lease()
    writer.BeginWrite(handle=writer.Retain(handle=handle).buffer.handle, write=WRITE)
    with fails("BUSY"):
        publish(stub, handle)
    end(writer)
    assert publish(stub, handle) == b"old?old?"
