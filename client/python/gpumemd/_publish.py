"""Turning what a caller publishes into a manifest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from ._buffer import Buffer, PinnedBuffer, allocate
from ._bundle import Tensor
from ._connection import INLINE_BYTES, Connection
from ._data import Data, Elements
from ._layout import Dtype, Layout
from ._memory import KIB, MIB
from ._protocol import Message, message
from ._stripes import round_up

_ALIGNMENT = 256
_GATHER_BYTES = 16 * MIB  # Small arrays are uploaded together, about this much at a time.
_MESSAGE_BYTES = 256 * KIB  # A manifest's messages are sent once they have grown to this.


@contextlib.contextmanager
def as_tensors(
    connection: Connection, values: Mapping[str, Data], device: str | None
) -> Iterator[dict[str, Tensor]]:
    """Uploads the caller's own data into one buffer, which is released after the block."""
    # By identity, so that an array under two names is stored once.
    placed: dict[int, tuple[Elements, Layout]] = {}
    values = dict(values)  # A mapping may make its values anew each time.
    size = 0
    for value in values.values():
        if not _is_resident(value) and id(value) not in placed:
            elements = Elements.to_read(value)
            layout = elements.layout(round_up(size, _ALIGNMENT))
            placed[id(value)] = elements, layout
            size = layout.offset + layout.nbytes

    tensors = {name: _as_tensor(value) for name, value in values.items() if _is_resident(value)}
    if not placed:
        yield tensors
        return
    buffer = Buffer(connection, allocate(connection, size, device))
    try:
        _fill(buffer, list(placed.values()))
        for name in values.keys() - tensors.keys():
            _, layout = placed[id(values[name])]
            tensors[name] = Tensor(buffer, layout.dtype, layout.shape, offset=layout.offset)
        yield {name: tensors[name] for name in values}
    finally:
        buffer._reference.drop()


def manifest(header: Message, tensors: Mapping[str, Tensor]) -> list[bytes]:
    """The encoded messages of a Publish call."""
    parts = [message("PublishRequest", header=header)]
    size = header.ByteSize()
    for name, tensor in tensors.items():
        if size >= _MESSAGE_BYTES:
            parts.append(message("PublishRequest"))
            size = 0
        layout = {
            "dtype": tensor.dtype.value,
            "shape": tensor.shape,
            "strides": tensor.strides,
            "offset_bytes": tensor.offset,
        }
        entry = message("Tensor", name=name, handle=tensor.buffer.handle, layout=layout)
        parts[-1].tensors.append(entry)
        size += entry.ByteSize()
    return [part.SerializeToString() for part in parts]


def _is_resident(value: Data) -> bool:
    """A pinned buffer counts as its array: being mapped for writing, it cannot be sealed."""
    return isinstance(value, Tensor | Buffer) and not isinstance(value, PinnedBuffer)


def _as_tensor(value: Tensor | Buffer) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value, Dtype.U8, (value.size,))


def _fill(buffer: Buffer, placed: list[tuple[Elements, Layout]]) -> None:
    run: list[tuple[Elements, Layout]] = []

    def upload_run() -> None:
        if run:
            start = run[0][1].offset
            gathered = np.zeros(run[-1][1].span.stop - start, np.uint8)
            for elements, layout in run:
                gathered[layout.offset - start :][: layout.nbytes] = elements.packed()
            buffer.upload(gathered, offset=start)
            run.clear()

    for elements, layout in placed:
        if layout.nbytes > INLINE_BYTES:
            upload_run()
            buffer.upload(elements.packed(), offset=layout.offset)
        else:
            run.append((elements, layout))
            if layout.offset - run[0][1].offset >= _GATHER_BYTES:
                upload_run()
    upload_run()
