"""Host memory that transfers need not stage."""

import numpy.typing as npt

from . import _requests
from ._buffer import Buffer
from ._connection import Connection
from ._errors import UnknownHandleError
from ._layout import Layout
from ._memory import Array, array_at, convert
from ._protocol import Message
from ._transfers import Pin


class PinnedBuffer(Buffer):
    """Page-locked host memory seen as a NumPy array, made by `Client.allocate_pinned`.

    Pass it, its array or any contiguous part of that to `upload` or as `out`, and the bytes move
    between it and the device directly. Its arrays keep the memory alive.
    """

    def __init__(self, connection: Connection, described: Message, layout: Layout) -> None:
        super().__init__(connection, described)
        dtype = layout.dtype.numpy()
        mapping = self.map(writable=True)
        address = mapping.data_ptr
        pin = Pin(self._reference, range(address, address + self.size), mapping)
        connection.transfers.add_pin(pin)
        self._array: Array | None = array_at(
            address, layout.shape, dtype=dtype, owner=pin, writable=True
        )

    @property
    def array(self) -> Array:
        """The memory itself. Synchronize the client before touching what queued work uses."""
        if (array := self._array) is None:
            raise UnknownHandleError("the pinned buffer was released")
        return array

    def __len__(self) -> int:
        return len(self.array)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return convert(self.array, dtype, copy)

    def release(self) -> None:
        """Releases the handle now. Arrays that are left stay valid, as ordinary memory."""
        self._array = None
        super().release()
        self._lease.flush_releases()


def allocate_pinned(connection: Connection, layout: Layout) -> PinnedBuffer:
    connection.expect_local()
    connection.lease.flush_releases()
    request = _requests.allocate(layout.nbytes, None, pinned=True)
    return connection.make(request, lambda reply: PinnedBuffer(connection, reply.buffer, layout))
