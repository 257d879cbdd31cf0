"""The Open call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ._buffer import Buffer
from ._connection import Connection, Origin
from ._errors import UnsupportedError
from ._info import BundleInfo, bundle_info
from ._layout import Dtype, Layout
from ._protocol import Message, message, parse
from ._stop import cancelling
from ._tensor import Tensor

_T = TypeVar("_T")


class Opened(NamedTuple):
    info: BundleInfo
    metadata: Mapping[str, str]
    tensors: dict[str, Tensor]


def open_tensors(connection: Connection, name: str, adopt: Callable[[Opened], _T]) -> _T:
    """Unless `adopt` returns, the handles are given back."""
    request = message("OpenRequest", name=name).SerializeToString()

    def receive(stub: Any, **options: object) -> list[Message]:
        call = stub(request, **options)
        with cancelling(call):
            return [parse("OpenResponse", part) for part in call]

    return connection.lease.make_by(
        "Open", receive, lambda parts: adopt(_assemble(connection, name, parts))
    )


def _assemble(connection: Connection, name: str, parts: list[Message]) -> Opened:
    info = bundle_info(parts[0].bundle)
    buffers = {each.handle: Buffer(connection, each) for part in parts for each in part.buffers}
    tensors = {
        tensor.name: Tensor._trusted(buffers[tensor.handle], _layout_of(tensor))
        for part in parts
        for tensor in part.tensors
    }
    for buffer, tensor in {tensor.buffer: key for key, tensor in tensors.items()}.items():
        connection.remember(buffer, Origin(name, info.version, tensor))
    return Opened(info, parts[0].metadata, tensors)


def _layout_of(tensor: Message) -> Layout:
    layout = tensor.layout
    try:
        dtype = Dtype(layout.dtype)
    except ValueError:
        raise UnsupportedError(
            f"tensor {tensor.name!r} has the dtype {layout.dtype}, which needs a newer client"
        ) from None
    return Layout.make(dtype, layout.shape, layout.strides or None, layout.offset_bytes)
