"""Handles to the daemon's memory."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, overload

from . import _requests
from ._connection import Connection
from ._data import Data, Elements
from ._errors import (
    InvalidArgumentError,
    OutOfRangeError,
    UnknownBundleError,
)
from ._info import BufferInfo, from_message
from ._layout import Dtype, Layout
from ._lease import Lease
from ._mapping import Mapping, map_buffers
from ._memory import Bytes, blank_bytes
from ._place import Place
from ._protocol import Message, message
from ._requests import raise_failure
from ._resource import Reference, Resource
from ._stream import Stream
from ._stripes import Progress
from ._transfers import INLINE_BYTES

_Out = TypeVar("_Out")


class Buffer(Resource):
    """A handle to a range of memory that the daemon owns, made by a `Client`. Thread-safe.

    The handle is released by `release`, at the end of a `with` block, or when the buffer is
    collected. The memory goes when nothing refers to it any more.

    Offsets and sizes count bytes, no size means "to the end", and no stream means the client's
    default streams.
    """

    def __init__(self, connection: Connection, described: Message) -> None:
        self._connection = connection
        self._lease = connection.lease
        self._loss = ""
        """Why it could not be opened again after a restart, if so."""
        self._bind(described)

    def __repr__(self) -> str:
        state = "" if self._reference.owned else ", released"
        return f"<gpumemd.{type(self).__name__} of {self.size} bytes on {self._device}{state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a buffer belongs to its client; send its handle, and retain that")

    @property
    def handle(self) -> str:
        """A secret: any client that is told it can retain the memory while this buffer lives."""
        if self._loss:
            raise UnknownBundleError(self._loss)
        return self._reference.name

    @property
    def device(self) -> str:
        """Stale from another client's `move` until `describe`; operations are right anyway."""
        return self._recent_info().device

    @property
    def size(self) -> int:
        """In bytes."""
        return self._info.size_bytes

    @property
    def pinned(self) -> bool:
        return self._recent_info().pinned

    def describe(self) -> BufferInfo:
        """Asks the daemon, as any client can publish or move the memory at any time."""
        return self._learn(self._lease.call(message("DescribeRequest", handle=self.handle)).buffer)

    def upload(
        self,
        data: Data,
        *,
        offset: int = 0,
        stream: Stream | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Writes `data`, after the work queued in `stream`, and returns when that is complete.

        Until then, publishing the range raises `BusyError`. After a failure, its bytes are
        unspecified.

        Args:
            data: A bytes-like object, a NumPy array, or a CPU or CUDA tensor that speaks DLPack.
                Its elements are written in row-major order, little-endian. A CUDA tensor passes
                through host memory; to avoid that, map the buffer and copy into the mapping.
            progress: Gets the bytes done and the total, on the calling thread.
        """
        source = Elements.to_read(data).packed()
        check_range("upload", self.size, offset, source.size)
        if source.size <= INLINE_BYTES:
            self._run_inline(upload=_requests.upload(self.handle, source.tobytes(), offset, stream))
        else:
            place = self._place(offset, stream)
            self._connection.transfers.upload(place, source, progress)
        if progress:
            progress(source.size, source.size)

    @overload
    def download(
        self,
        *,
        offset: int = 0,
        size: int | None = None,
        out: None = None,
        stream: Stream | None = None,
        progress: Progress | None = None,
    ) -> bytes: ...

    @overload
    def download(
        self,
        *,
        offset: int = 0,
        size: int | None = None,
        out: _Out,
        stream: Stream | None = None,
        progress: Progress | None = None,
    ) -> _Out: ...

    def download(
        self,
        *,
        offset: int = 0,
        size: int | None = None,
        out: Data = None,
        stream: Stream | None = None,
        progress: Progress | None = None,
    ) -> Any:
        """Reads a range, after the work queued in `stream`.

        Returns `bytes`, or fills all of `out` and returns that. `out` is anything writable in host
        memory that `upload` takes.
        """
        if out is not None:
            elements = Elements.to_fill(out)
            if size is not None and size != elements.nbytes:
                raise InvalidArgumentError(f"size is {size}, but out has {elements.nbytes} bytes")
            size = check_range("download", self.size, offset, elements.nbytes)
            with elements.filling() as target:
                self._download_into(target, offset, stream, progress)
        elif (size := check_range("download", self.size, offset, size)) <= INLINE_BYTES:
            out = self._download_inline(offset, size, stream)
        else:
            out, target = blank_bytes(size)
            self._download_into(target, offset, stream, progress)
        if progress:
            progress(size, size)
        return out

    def memset(
        self,
        value: int,
        *,
        offset: int = 0,
        size: int | None = None,
        value_bytes: int = 1,
        stream: Stream | None = None,
        wait: bool = False,
    ) -> None:
        """Queues the filling of a range, and with `wait` returns only when it is done.

        `value_bytes` is the width of `value`: 1, 2 or 4. It must divide the offset and the size.
        """
        request = _requests.memset(self.handle, value, offset, size, value_bytes, stream, wait)
        self._lease.call(request)

    def copy_from(
        self,
        source: Buffer,
        *,
        offset: int = 0,
        source_offset: int = 0,
        size: int | None = None,
        stream: Stream | None = None,
        wait: bool = False,
    ) -> None:
        """Queues a copy between any two devices, and with `wait` returns only when it is done.

        No size means to the end of `source`. The ranges may overlap.
        """
        self._lease.call(
            _requests.copy(self.handle, source.handle, offset, source_offset, size, stream, wait)
        )

    def view(self, offset: int = 0, size: int | None = None, *, read_only: bool = False) -> Buffer:
        """A new handle to the same memory, or to a part of it."""
        return retain(self._connection, self.handle, offset, size, read_only)

    def to(self, device: str) -> Buffer:
        """A new handle to the same memory if that is on `device`, and otherwise a copy there."""
        target = self._connection.find_device(device).id
        if target == self.describe().device:
            return self.view()
        copy = allocate(self._connection, self.size, target)
        with releasing_on_failure(copy):
            copy.copy_from(self)
        return copy

    def map(self, *, writable: bool = False) -> Mapping:
        """The memory itself, as bytes, after the work of the default streams.

        Needs a Unix socket. To map it with a dtype and shape, make a `Tensor` of it.
        """
        return self._map(Layout.make(Dtype.U8, (self.size,)), writable)

    def release(self) -> None:
        """Releases the handle now. Views and mappings stay valid. Repeating it is harmless."""
        self._reference.end()

    @property
    def _device(self) -> str:
        """As last heard, with no call."""
        return self._info.device

    def _bind(self, described: Message) -> None:
        self._reference = Reference(self._connection, "handle", described.handle)
        self._learn(described)

    def _learn(self, described: Message) -> BufferInfo:
        self._info = from_message(BufferInfo, described)
        self._moves_seen = self._connection.moves
        return self._info

    def _recent_info(self) -> BufferInfo:
        moved = self._moves_seen != self._connection.moves
        alive = self._reference.owned and self._reference.current and self._lease.transport.usable
        return self.describe() if moved and alive else self._info

    def _map(self, layout: Layout, writable: bool) -> Mapping:
        regions = map_buffers(self._connection, [self], writable=writable)
        return Mapping(self._lease, regions[self], layout)

    def _download_inline(self, offset: int, size: int, stream: Stream | None) -> bytes:
        request = _requests.download(self.handle, offset, size, stream)
        data: bytes = self._run_inline(download=request).download.data
        return data

    def _download_into(
        self, target: Bytes, offset: int, stream: Stream | None, progress: Progress | None
    ) -> None:
        if target.size <= INLINE_BYTES:
            target.data[:] = self._download_inline(offset, target.size, stream)
        else:
            place = self._place(offset, stream)
            self._connection.transfers.download(place, target, progress)

    def _place(self, offset: int, stream: Stream | None) -> Place:
        return Place(self.handle, operator.index(offset), _requests.stream_id(stream))

    def _run_inline(self, **operation: Message) -> Message:
        reply = self._lease.call(_requests.batch(operation))
        raise_failure(reply)
        return reply.results[0]


@contextlib.contextmanager
def releasing_on_failure(buffer: Buffer) -> Iterator[None]:
    """Otherwise the exception's traceback would keep a half-made buffer's memory in use."""
    try:
        yield
    except BaseException:
        buffer._reference.drop()
        raise


def allocate(connection: Connection, size: int, device: str | None, **flags: bool) -> Buffer:
    """`flags` are fields of AllocateRequest."""
    connection.lease.tidy()  # What the program has let go of may be what makes room.
    return connection.lease.make(_requests.allocate(size, device, **flags), _adopter(connection))


def retain(
    connection: Connection, handle: str, offset: int, size: int | None, read_only: bool
) -> Buffer:
    request = _requests.retain(handle, offset, size, read_only)
    return connection.lease.make(request, _adopter(connection))


def _adopter(connection: Connection) -> Callable[[Message], Buffer]:
    return lambda reply: Buffer(connection, reply.buffer)


def allocate_filled(
    connection: Connection,
    data: Bytes,
    device: str | None,
    progress: Progress | None,
    **flags: bool,
) -> Buffer:
    """In one round trip, if `data` is small."""
    if data.size > INLINE_BYTES:
        buffer = allocate(connection, data.size, device, **flags)
        with releasing_on_failure(buffer):
            buffer.upload(data, progress=progress)
        return buffer

    def adopt(reply: Message) -> Buffer:
        raise_failure(reply)
        if progress:
            progress(data.size, data.size)
        return Buffer(connection, reply.results[0].allocate.buffer)

    connection.lease.tidy()
    request = _requests.batch(
        {"allocate": _requests.allocate(data.size, device, **flags)},
        {"upload": _requests.upload("$0", data.tobytes(), 0, None)},
    )
    return connection.lease.make(request, adopt)


def refresh_devices(lease: Lease, buffers: Sequence[Buffer]) -> None:
    """Describes the buffers in one round trip."""
    distinct = list(dict.fromkeys(buffers))
    operations = [{"describe": {"handle": buffer.handle}} for buffer in distinct]
    reply = lease.call(_requests.batch(*operations))
    raise_failure(reply)
    for buffer, result in zip(distinct, reply.results, strict=True):
        buffer._learn(result.describe.buffer)


def check_range(action: str, capacity: int, offset: int, size: int | None) -> int:
    """Returns the range's size. The daemon checks too, but sees only one stripe at a time."""
    offset = operator.index(offset)
    length = capacity - offset if size is None else operator.index(size)
    if offset < 0 or not 0 <= length <= capacity - offset:
        amount = "" if size is None else f" of {size} bytes"
        raise OutOfRangeError(
            f"{action}{amount} at offset {offset} exceeds the buffer's {capacity}"
        )
    return length
