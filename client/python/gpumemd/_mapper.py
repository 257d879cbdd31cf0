"""Bringing the daemon's memory into this process's address space."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from ._blocks import Block
from ._cuda import Gpu
from ._descriptor_socket import DescriptorSocket
from ._errors import DeviceError, NotLocalError
from ._interrupts import defers_ctrl_c
from ._lease import Lease
from ._memory import Bytes, array_at
from ._protocol import Message, message

_T = TypeVar("_T")

Targets: TypeAlias = Sequence[Sequence[Block]]
"""For each block of an ExportResponse, the blocks of address space that are to show it."""

# Bounds the address space and time that a mapping spends on showing blocks more than once.
_MAX_REPEATED_BLOCKS = 32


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

    def __init__(self, lease: Lease, blocks: Sequence[Block]) -> None:
        self._contents = _Contents()
        self._contents.blocks += blocks
        self._janitor = lease.janitor
        lease.janitor.watch(self, self._contents.free)

    @property
    def mapped(self) -> bool:
        return self._contents.release_ticket is not None

    def await_kernels(self) -> None:
        """Changing the memory waits for them too, but deaf to Ctrl-C."""
        self._janitor.run(self._contents.await_kernels)

    @defers_ctrl_c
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

    @defers_ctrl_c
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

        def adopt(export: Message) -> list[Region]:
            targets, homes = _lay_out(export, writable=writable)
            reservation = Reservation(self._lease, [block for each in targets for block in each])
            self._fill(reservation._contents, export, targets)

            def region(place: Message, block: Block | None) -> Region:
                if block is None:
                    return Region(reservation, None, 0, 0, "", None, writable)
                address, size = block.address + place.offset_bytes, place.size_bytes
                return Region(reservation, block, address, size, block.device, block.gpu, writable)

            return list(map(region, export.ranges, homes))

        return self._export(adopt, handles=handles, writable=writable)

    def remap(
        self,
        reservation: Reservation,
        handles: Sequence[str],
        wanted_offsets: Mapping[int, int],
        match: Callable[[Message], Targets],
    ) -> None:
        """Maps `handles` read-only, in place of what is in `reservation`.

        `match` gives the reservation's blocks for those of an ExportResponse, or raises.
        """

        def adopt(export: Message) -> None:
            reservation.await_kernels()
            self._fill(reservation._contents, export, match(export))

        self._export(adopt, handles=handles, wanted_offsets=wanted_offsets)

    def close(self) -> None:
        """The socket closes with the last mapping. A later one gets a new socket."""
        self._socket = None

    def _export(self, adopt: Callable[[Message], _T], **fields: object) -> _T:
        self.connect()  # First, so that no ticket is made that cannot be traded.
        return self._lease.make(message("ExportRequest", **fields), adopt)

    def _fill(self, contents: _Contents, export: Message, targets: Targets) -> None:
        waiting = iter(targets)

        def receive(descriptor: int) -> None:
            for block in next(waiting):
                block.receive(descriptor)

        release = None
        try:
            with self._lock:
                socket = self.connect()  # Again, as another thread's failure may have spoilt it.
                release = functools.partial(socket.release, export.ticket, export.lock_offset)
                socket.trade(export, receive)
            contents.replace(release)
        except BaseException:
            if release and contents.release_ticket is not release:
                contents.discard()
                self._lease.janitor.defer(release)
            raise


def _lay_out(export: Message, *, writable: bool) -> tuple[Targets, list[Block | None]]:
    """New blocks of address space for an ExportResponse, and the one that has each of its ranges.

    If only a few ranges share blocks, each gets its own view of its block. Their next versions can
    then take their places wherever those lie.
    """
    repeats = sum(place.size_bytes > 0 for place in export.ranges) - len(export.blocks)
    targets: list[list[Block]] = [[] for _ in export.blocks]

    def home(place: Message) -> Block:
        views: list[Block] = targets[place.block]
        if not views or repeats <= _MAX_REPEATED_BLOCKS:
            views.append(Block.for_export(export.blocks[place.block], writable=writable))
        return views[-1]

    return targets, [home(place) if place.size_bytes else None for place in export.ranges]
