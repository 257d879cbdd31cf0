"""Bringing the daemon's memory into this process's address space, through the core."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

from . import _core
from ._connection import Connection
from ._info import BufferInfo
from ._interrupts import defers_ctrl_c
from ._layout import Layout
from ._lease import Lease
from ._protocol import Message, message


class _Mappable(Protocol):
    @property
    def handle(self) -> str: ...
    @property
    def size(self) -> int: ...
    def describe(self) -> BufferInfo: ...


_Buffer = TypeVar("_Buffer", bound=_Mappable)
Tensors: TypeAlias = Sequence[tuple[str, _Buffer, Layout]]


class Reservation:
    """Addresses, which are unmapped and given up once this is collected. Thread-safe."""

    @defers_ctrl_c
    def __init__(self, connection: Connection, tensors: Tensors[_Buffer], writable: bool) -> None:
        lease = connection.lease
        lease.transport.check_usable()
        call = functools.partial(export, lease)
        self.native = _core.Mapping(lease.session, _describe(tensors), writable, call)
        lease.cleanup.watch(self, self.native.unmap)

    def remap(self, connection: Connection, tensors: Tensors[_Buffer]) -> None:
        lease = connection.lease
        lease.transport.check_usable()
        self.native.remap(lease.session, _describe(tensors), functools.partial(export, lease))


@dataclass(frozen=True, eq=False)
class Region:
    """Where a buffer lay in this process when it was mapped. If it shows no element, at zero."""

    reservation: Reservation
    address: int
    size: int
    device: str
    gpu: int | None
    writable: bool


def map_tensors(
    connection: Connection, tensors: Tensors[_Buffer], *, writable: bool
) -> tuple[Reservation, dict[_Buffer, Region]]:
    reservation = Reservation(connection, tensors, writable)
    regions: dict[_Buffer, Region] = {}
    for index, (_, buffer, layout) in enumerate(tensors):
        if buffer not in regions and layout.nbytes:
            address, device, gpu = reservation.native.locate(index)
            region = Region(
                reservation, address - layout.offset, buffer.size, device, gpu, writable
            )
            regions[buffer] = _regions[id(region)] = region
    for _, buffer, _ in tensors:
        if buffer not in regions:  # An export does not tell where an empty range is.
            home = connection.find_device(buffer.describe().device)
            gpu = None if home.is_cpu else _core.find_gpu(home.id, home.uuid)
            regions[buffer] = Region(reservation, 0, 0, home.id, gpu, writable)
    return reservation, regions


def is_mapped(address: int) -> bool:
    """Whether it lies in any buffer that this process has mapped."""
    regions = filter(None, (weak() for weak in _regions.valuerefs()))
    return any(0 <= address - region.address < region.size for region in regions)


_regions: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()


def _describe(tensors: Tensors[_Buffer]) -> list[_core._Tensor]:
    return [
        (name, buffer.handle, at.dtype.value, at.shape, at.strides, at.offset)
        for name, buffer, at in tensors
    ]


def export(lease: Lease, handles: list[str], writable: bool, places: object) -> Message:
    """Makes an Export call for the core."""
    request = message("ExportRequest", handles=handles, writable=writable, wanted_places=places)
    return lease.make(request, lambda reply: reply)
