"""Bringing the daemon's memory into this process's address space."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ._blocks import Block
from ._cuda import Gpu
from ._descriptor_socket import DescriptorSocket
from ._errors import DeviceError, NotLocalError
from ._lease import Lease
from ._memory import Bytes, array_at
from ._protocol import Message, message


class _Contents:
    """A reservation's state, which outlives it until the janitor has come by."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.release_ticket: Callable[[], None] | None = None

    def await_kernels(self) -> None:
        for gpu in {block.gpu for block in self.blocks if block.gpu and block.address}:
            # A failed context runs no more kernels, and its owner will hear of the failure.
            with contextlib.suppress(DeviceError):
                gpu.synchronize()

    def replace(self, release_ticket: Callable[[], None]) -> None:
        """Installs what the blocks have received. After a failure, nothing is mapped."""
        release_old, self.release_ticket = self.release_ticket, release_ticket
        try:
            self.await_kernels()
            for block in self.blocks:
                if block.has_received:
                    block.install()
                else:
                    block.unmap()
        except BaseException:
            self.unmap()
            raise
        finally:
            if release_old:
                release_old()

    def discard(self) -> None:
        self._for_each(lambda block: block.discard())

    def unmap(self) -> None:
        release_ticket, self.release_ticket = self.release_ticket, None
        if release_ticket:
            try:
                self.discard()
                self.await_kernels()
                self._for_each(lambda block: block.unmap())
            finally:
                release_ticket()

    def free(self) -> None:
        self.unmap()
        self._for_each(lambda block: block.free())

    def _for_each(self, clean_up: Callable[[Block], None]) -> None:
        for block in self.blocks:
            with contextlib.suppress(DeviceError):
                clean_up(block)


class Reservation:
    """Blocks of address space, which are unmapped and given up once this is collected.

    Not thread-safe.
    """

    def __init__(self, lease: Lease, export: Message, *, writable: bool) -> None:
        self._contents = _Contents()
        self._contents.blocks += (Block.for_export(b, writable=writable) for b in export.blocks)
        self._janitor = lease.janitor
        lease.janitor.watch(self, self._contents.free)

    @property
    def blocks(self) -> list[Block]:
        return self._contents.blocks

    @property
    def mapped(self) -> bool:
        return self._contents.release_ticket is not None

    def await_kernels(self) -> None:
        """Changing the memory waits for them too, but deaf to Ctrl-C."""
        self._janitor.run(self._contents.await_kernels)

    def unmap(self) -> None:
        """Waits for this process's kernels, and lets go of the memory but not the addresses."""
        self.await_kernels()
        self._contents.unmap()


@dataclass(frozen=True, eq=False)
class Region:
    """A handle's range in this process. An empty one has no block, device or GPU."""

    reservation: Reservation
    block: Block | None
    address: int
    size: int
    device: str
    gpu: Gpu | None
    writable: bool

    def as_bytes(self) -> Bytes:
        """Only for host memory."""
        return array_at(self.address, (self.size,), owner=self, writable=self.writable)


class Mapper:
    """Thread-safe. What it maps outlives both it and the lease."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._lock = threading.RLock()
        self._socket: DescriptorSocket | None = None

    def connect(self) -> DescriptorSocket:
        """Raises NotLocalError unless descriptors can pass."""
        self._lease.transport.check_usable()
        address = self._lease.transport.address
        if address.path is None:
            raise NotLocalError(
                f"mapping needs the daemon's local socket, and {address.text} is a TCP address; "
                "connect to unix:PATH on the daemon's host, or download"
            )
        with self._lock:
            if self._socket is None or not self._socket.usable:
                self._socket = DescriptorSocket(address.path, self._lease.options.timeout)
            return self._socket

    def map(self, handles: Sequence[str], *, writable: bool) -> list[Region]:
        """A region for each handle, all in one new reservation."""
        with self._exporting(handles, writable=writable) as export:
            reservation = Reservation(self._lease, export, writable=writable)
            self._fill(reservation._contents, export.ticket, reservation.blocks)

        def region(place: Message) -> Region:
            if place.size_bytes == 0:
                return Region(reservation, None, 0, 0, "", None, writable)
            block = reservation.blocks[place.block]
            address, size = block.address + place.offset_bytes, place.size_bytes
            return Region(reservation, block, address, size, block.device, block.gpu, writable)

        return [region(place) for place in export.ranges]

    def remap(
        self,
        reservation: Reservation,
        handles: Sequence[str],
        match: Callable[[Message], Sequence[Block]],
    ) -> None:
        """Maps `handles` read-only, in place of what is in `reservation`.

        `match` gives the reservation's block for each block of an ExportResponse, or raises.
        """
        with self._exporting(handles, writable=False) as export:
            reservation.await_kernels()
            self._fill(reservation._contents, export.ticket, match(export))

    def close(self) -> None:
        """The socket closes with the last mapping. A later one gets a new socket."""
        self._socket = None

    @contextlib.contextmanager
    def _exporting(self, handles: Sequence[str], *, writable: bool) -> Iterator[Message]:
        """Cancels the ticket if the block fails before `_fill`."""
        socket = self.connect()  # First, so that no ticket is made that cannot be traded.
        export = self._lease.call(message("ExportRequest", handles=handles, writable=writable))
        try:
            yield export
        except BaseException:
            self._lease.janitor.defer(functools.partial(socket.release, export.ticket))
            raise

    def _fill(self, contents: _Contents, ticket: str, blocks: Sequence[Block]) -> None:
        waiting = iter(blocks)
        with self._lock:
            socket = self.connect()  # Again, as another thread's failure may have spoilt it.
            release = functools.partial(socket.release, ticket)
            try:
                socket.trade(ticket, len(blocks), lambda file: next(waiting).receive(file))
            except BaseException:
                contents.discard()
                self._lease.janitor.defer(release)
                raise
        contents.replace(release)
