"""Choosing the way that a large upload or download takes."""

from __future__ import annotations

import contextlib
import threading
import weakref
from dataclasses import dataclass

from . import _grpc_transfer
from ._info import TransferPath
from ._interrupts import defers_ctrl_c
from ._lease import Lease
from ._mapper import Mapper, Region
from ._memory import KIB, Bytes, address_of
from ._place import Place, copy_request
from ._resource import Reference
from ._staging import NoSlotError, Staging
from ._stripes import Progress
from ._write import Write

INLINE_BYTES = 128 * KIB
"""Transfers up to this size travel inside one unary call, and never come here."""


@dataclass(frozen=True, eq=False)
class Pin:
    """A mapped pinned buffer. Its arrays keep this alive, and so its handle."""

    reference: Reference
    region: Region


class Transfers:
    """Takes the first that works: one Copy of pinned memory, staging, and gRPC. Thread-safe."""

    def __init__(self, lease: Lease, mapper: Mapper, *, shared_memory: bool) -> None:
        self._lease = lease
        self._staging = Staging(lease, mapper) if shared_memory else None
        self._lock = threading.RLock()  # Guards the pins.
        self._pins: weakref.WeakSet[Pin] = weakref.WeakSet()

    @defers_ctrl_c
    def path(self) -> TransferPath:
        self._lease.transport.check_usable()
        obstacle = self._staging.obstacle() if self._staging else "shared_memory is off"
        if obstacle:
            return TransferPath(kind="grpc", cause=obstacle)
        return TransferPath(
            kind="shared_memory", cause="the daemon is local and lends pinned memory"
        )

    @defers_ctrl_c
    def upload(self, place: Place, data: Bytes, progress: Progress | None) -> None:
        self._lease.transport.check_usable()
        if pinned := self._find_pinned(data):
            self._lease.call(copy_request(place, pinned, data.size))
            return
        # One write for both ways, or what staging has done could be published in between.
        with Write(self._lease, place, data.size) as write:
            if self._staging:
                with contextlib.suppress(NoSlotError):
                    self._staging.upload(write, data, progress)
                    return
            _grpc_transfer.upload(self._lease, write, data, progress)

    @defers_ctrl_c
    def download(self, place: Place, out: Bytes, progress: Progress | None) -> None:
        self._lease.transport.check_usable()
        if pinned := self._find_pinned(out):
            self._lease.call(copy_request(pinned, place, out.size))
            return
        if self._staging:
            with contextlib.suppress(NoSlotError):
                self._staging.download(place, out, progress)
                return
        _grpc_transfer.download(self._lease, place, out, progress)

    def add_pin(self, pin: Pin) -> None:
        with self._lock:
            self._pins.add(pin)

    @defers_ctrl_c
    def give_back(self) -> None:
        """Releases the staging memory that is not in use."""
        if self._staging:
            self._staging.give_back()

    def _find_pinned(self, memory: Bytes) -> Place | None:
        """Where `memory` is, if it lies in a pinned buffer."""
        if not self._pins:
            return None
        address = address_of(memory)
        with self._lock:
            for pin in self._pins:
                offset = address - pin.region.address
                usable = pin.reference.owned and pin.reference.current
                if usable and 0 <= offset <= pin.region.size - memory.size:
                    return Place(pin.reference.name, offset)
        return None
