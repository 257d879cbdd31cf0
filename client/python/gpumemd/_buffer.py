"""Handles to the daemon's memory."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, overload

import numpy as np

from . import _core, _requests
from . import _errors as errors
from ._connection import Connection
from ._data import Data, Elements, filling
from ._grpc_transfer import Span
from ._info import BufferInfo, from_message
from ._layout import Dtype, Layout
from ._lease import Lease
from ._mapping import Mapping
from ._memory import MIB
from ._protocol import Message, message
from ._regions import is_mapped, map_tensors
from ._requests import raise_failure
from ._resource import Resource
from ._stream import Stream
from ._stripes import Progress
from ._vulkan import VulkanMemory
from ._write import one_write

_SMALLEST_COPY_ON_GPU = 4 * MIB  # Below this, going through the host is faster than mapping.
_PLAIN_TYPES = (np.ndarray, bytes, bytearray, memoryview)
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
        self._reference = connection.reference("handle", described.handle)
        self._update_info(described)

    def __repr__(self) -> str:
        state = "" if self._reference.owned else ", released"
        return f"<gpumemd.{type(self).__name__} of {self.size} bytes on {self._device}{state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a buffer belongs to its client; send its handle, and retain that")

    @property
    def handle(self) -> str:
        """A secret: any client that is told it can retain the memory while this buffer lives."""
        if self._reference.loss:
            raise errors.UnknownBundleError(self._reference.loss)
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
        reply = self._lease.call(message("DescribeRequest", handle=self.handle))
        return self._update_info(reply.buffer)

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
                Its elements are written in row-major order, little-endian. A large CUDA tensor
                stays on its GPU if the buffer is there too and this client can map it.
            progress: Gets the bytes done and the total, on the calling thread.
        """
        if progress is None and self._transfer_plainly(True, data, offset, stream):
            return
        source = Elements.to_read(data)
        span = self._span("upload", offset, source.nbytes, stream)
        if span.size < _SMALLEST_COPY_ON_GPU or not self._copy_on_gpu(source, span):
            self._connection.transfers.upload(span, source.packed(), progress)
        if progress:
            progress(span.size, span.size)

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
        if out is None:
            span = self._span("download", offset, size, stream)
            out = _core.blank_bytes(span.size)
            self._connection.transfers.download(span, out, progress)
        elif (
            progress is None and size is None and self._transfer_plainly(False, out, offset, stream)
        ):
            return out
        else:
            with filling(out) as target:
                if size is not None and size != target.size:
                    raise errors.InvalidArgumentError(
                        f"size is {size}, but out has {target.size} bytes"
                    )
                span = self._span("download", offset, target.size, stream)
                self._connection.transfers.download(span, target, progress)
        if progress:
            progress(span.size, span.size)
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

    def export_to_vulkan(self, *, writable: bool = False) -> VulkanMemory:
        """Takes the place of `map` for a buffer on a Vulkan device."""
        return VulkanMemory(self._connection, self.handle, writable)

    def release(self) -> None:
        """Releases the handle now. Views and mappings stay valid. Repeating it is harmless."""
        self._reference.end()

    @property
    def _device(self) -> str:
        """As last heard, with no call."""
        return self._info.device

    def _update_info(self, described: Message) -> BufferInfo:
        self._info = from_message(BufferInfo, described)
        self._moves_seen = self._connection.moves
        return self._info

    def _recent_info(self) -> BufferInfo:
        moved = self._moves_seen != self._connection.moves
        alive = self._reference.owned and self._reference.current and self._lease.transport.usable
        return self.describe() if moved and alive else self._info

    def _map(self, layout: Layout, writable: bool) -> Mapping:
        _, regions = map_tensors(self._connection, [("", self, layout)], writable=writable)
        return Mapping(self._lease, regions[self], layout)

    def _transfer_plainly(
        self, is_upload: bool, memory: Data, offset: int, stream: Stream | None
    ) -> bool:
        """The fast path, for contiguous host memory. False if it does not apply."""
        if type(memory) not in _PLAIN_TYPES or self._connection.transfers.pins:
            return False
        stream_id = None if stream is None else stream.id
        try:
            return self._lease.session.transfer_plainly(
                is_upload, self.handle, self._info.size_bytes, offset, stream_id, memory
            )
        except errors.ForkedError:
            return False  # The slow path's message has advice for Python.

    def _span(self, action: str, offset: int, size: int | None, stream: Stream | None) -> Span:
        size = check_range(action, self.size, offset, size)
        return Span(self.handle, operator.index(offset), size, _requests.stream_id(stream))

    def _copy_on_gpu(self, source: Elements, span: Span) -> bool:
        """Uploads through a mapping. False if that cannot be done, and nothing was written."""
        lease = self._lease
        may_map = lease.options.shared_memory and lease.transport.is_unix and lease.info.may_map
        if not may_map or self._device.startswith("cpu") or not (tensor := source.packed_on_gpu()):
            return False
        if is_mapped(tensor.memory.address):  # It might overlap the range.
            return False
        try:
            mapping = self.map(writable=True)
        except (
            errors.NotLocalError,
            errors.UnknownDeviceError,
            errors.UnsupportedError,
            errors.LimitExceededError,
        ):
            return False
        with mapping:
            if (gpu := mapping.cuda_device) is None or gpu != tensor.gpu:
                return False
            with one_write(lease, [(span.handle, range(span.offset, span.offset + span.size))]):
                if span.stream:
                    lease.call(message("SynchronizeRequest", stream=span.stream))
                to = mapping.data_ptr + span.offset
                _core.copy_on_gpu(gpu, to, tensor.memory.address, span.size)
        return True


@contextlib.contextmanager
def releasing_on_failure(buffer: Buffer) -> Iterator[None]:
    """Releases `buffer` if the block raises, as the traceback would keep its memory in use."""
    try:
        yield
    except BaseException:
        buffer._reference.drop()
        raise


def allocate(connection: Connection, size: int, device: str | None, **flags: bool) -> Buffer:
    """`flags` are fields of AllocateRequest."""
    connection.lease.flush_releases()  # What the program has let go of may be what makes room.
    return connection.make(_requests.allocate(size, device, **flags), _adopter(connection))


def retain(
    connection: Connection, handle: str, offset: int, size: int | None, read_only: bool
) -> Buffer:
    request = _requests.retain(handle, offset, size, read_only)
    return connection.make(request, _adopter(connection))


def _adopter(connection: Connection) -> Callable[[Message], Buffer]:
    return lambda reply: Buffer(connection, reply.buffer)


def allocate_filled(
    connection: Connection,
    data: Elements,
    device: str | None,
    progress: Progress | None,
    **flags: bool,
) -> Buffer:
    """Allocates and uploads, in one round trip if `data` is small and the buffer is not pinned."""
    if data.nbytes > _core.INLINE_BYTES or flags.get("pinned"):
        buffer = allocate(connection, data.nbytes, device, **flags)
        with releasing_on_failure(buffer):
            buffer.upload(data, progress=progress)
        return buffer

    def adopt(reply: Message) -> Buffer:
        raise_failure(reply)
        if progress:
            progress(data.nbytes, data.nbytes)
        return Buffer(connection, reply.results[0].allocate.buffer)

    connection.lease.flush_releases()
    request = _requests.batch(
        {"allocate": _requests.allocate(data.nbytes, device, **flags)},
        {"upload": _requests.upload("$0", data.packed().tobytes(), 0, None)},
    )
    return connection.make(request, adopt)


def refresh_devices(lease: Lease, buffers: Sequence[Buffer]) -> None:
    """Describes the buffers in one round trip."""
    distinct = list(dict.fromkeys(buffers))
    operations = [{"describe": {"handle": buffer.handle}} for buffer in distinct]
    reply = lease.call(_requests.batch(*operations))
    raise_failure(reply)
    for buffer, result in zip(distinct, reply.results, strict=True):
        buffer._update_info(result.describe.buffer)


def check_range(action: str, capacity: int, offset: int, size: int | None) -> int:
    """Returns the range's size. The daemon checks too, but sees only one stripe at a time."""
    offset = operator.index(offset)
    length = capacity - offset if size is None else operator.index(size)
    if offset < 0 or not 0 <= length <= capacity - offset:
        amount = "" if size is None else f" of {size} bytes"
        raise errors.OutOfRangeError(
            f"{action}{amount} at offset {offset} exceeds the buffer's {capacity}"
        )
    return length
