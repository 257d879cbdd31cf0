"""All that a client and the objects made through it share."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from . import _grpc_transfer
from ._cuda import gpus_in_use
from ._errors import LeaseEndedError, OtherDaemonError, UnknownDeviceError
from ._grpc_transfer import Place
from ._info import DeviceInfo, TransferPath, from_message
from ._janitor import on_collection
from ._lease import Kind, Lease
from ._mapper import Mapper, Region
from ._memory import KIB, Bytes, address_of
from ._protocol import Message, message
from ._staging import NoSlotError, Staging, copy_in, copy_out
from ._stripes import Progress

if TYPE_CHECKING:
    from ._buffer import Buffer

INLINE_BYTES = 128 * KIB
"""Transfers up to this size travel inside one unary call."""


class Reference:
    """The name of something that a lease has. If owned, that ends when this is collected."""

    def __init__(self, connection: Connection, kind: Kind, name: str, *, owned: bool = True):
        self.connection = connection
        self.name = name
        self.owned = owned
        self._generation = connection.lease.generation
        self._drop = functools.partial(connection.lease.drop, kind, name, self._generation)
        if owned:
            self._detach = on_collection(self, self._drop)

    @property
    def current(self) -> bool:
        """False once the client has another lease than the one that this was made under."""
        return self._generation == self.connection.lease.generation

    def end(self, request: Message) -> None:
        """Ends it now, by `request`. Harmless if it, or its lease, has ended."""
        transport = self.connection.lease.transport
        if self.owned and self.current and not (transport.closed or transport.inherited):
            with contextlib.suppress(LeaseEndedError, OtherDaemonError):
                self.connection.lease.call(request)
        self.disown()

    def drop(self) -> None:
        """Ends it soon, without waiting."""
        if self.owned:
            self.disown()
            self._drop()

    def disown(self) -> None:
        if self.owned:
            self.owned = False
            self._detach()


@dataclass(frozen=True, eq=False)
class Pin:
    """A mapped pinned buffer. Its arrays keep this alive, and so its handle."""

    reference: Reference
    region: Region


class Origin(NamedTuple):
    """Where a buffer was opened from: it is the one that holds this tensor."""

    name: str
    version: int
    tensor: str


class Connection:
    """Thread-safe. The lease ends at `close`, or when this is collected."""

    def __init__(self, lease: Lease, *, shared_memory: bool) -> None:
        self.lease = lease
        self.mapper = Mapper(lease)
        self.moves = 0
        """Changes when this client moves a bundle, which its buffers may have followed."""
        self._staging = Staging(lease, self.mapper) if shared_memory else None
        self._pins: weakref.WeakSet[Pin] = weakref.WeakSet()
        self._origins: weakref.WeakKeyDictionary[Buffer, Origin] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()  # Guards those two.
        self.reconnecting = threading.RLock()
        self.close = functools.partial(_close, lease, self.mapper, self._staging)
        lease.janitor.watch(self, self.close)

    def list_devices(self) -> list[DeviceInfo]:
        reply = self.lease.call(message("ListDevicesRequest"))
        return [from_message(DeviceInfo, device) for device in reply.devices]

    def await_own_kernels(self) -> None:
        """Waits for this process's work on each GPU that it has mapped."""
        self.lease.transport.check_usable()
        for gpu in gpus_in_use():
            self.lease.janitor.run(gpu.synchronize)

    def find_device(self, name: str) -> DeviceInfo:
        """By the daemon's rules, which Device in daemon.proto gives."""
        devices = self.list_devices()
        for device in devices:
            uuid = device.uuid.lower()
            if name in ("", device.id, device.id.split(":")[0]) or name.lower() in (uuid, uuid[4:]):
                return device
        known = ", ".join(device.id for device in devices)
        raise UnknownDeviceError(f"there is no device {name!r}; the devices are {known}")

    def add_pin(self, pin: Pin) -> None:
        with self._lock:
            self._pins.add(pin)

    def remember(self, buffer: Buffer, origin: Origin) -> None:
        with self._lock:
            self._origins[buffer] = origin

    def remembered(self) -> list[tuple[Buffer, Origin]]:
        with self._lock:
            return list(self._origins.items())

    def replace_ended_lease(self, timeout: float) -> None:
        """Waits for a daemon. If the lease is no good there, takes a new one."""
        if self.lease.replace_if_ended(timeout):
            self.mapper.close()
            if self._staging:
                self._staging.give_back()

    def transfer_path(self) -> TransferPath:
        self.lease.transport.check_usable()
        obstacle = self._staging.obstacle() if self._staging else "shared_memory is off"
        if obstacle:
            return TransferPath(kind="grpc", cause=obstacle)
        return TransferPath(
            kind="shared_memory", cause="the daemon is local and lends pinned memory"
        )

    def upload(self, place: Place, data: Bytes, progress: Progress | None, *, copy: bool) -> None:
        """Moves more than INLINE_BYTES the fastest way. `copy` tells whether Copy may be used."""
        self.lease.transport.check_usable()
        if copy and (pinned := self._find_pinned(data)):
            self.lease.call(copy_in(place, 0, *pinned, data.size))
            return
        if copy and self._staging:
            with contextlib.suppress(NoSlotError):
                self._staging.upload(place, data, progress)
                return
        _grpc_transfer.upload(self.lease, place, data, progress)

    def download(self, place: Place, out: Bytes, progress: Progress | None, *, copy: bool) -> None:
        """The reverse of `upload`."""
        self.lease.transport.check_usable()
        if copy and (pinned := self._find_pinned(out)):
            self.lease.call(copy_out(place, 0, *pinned, out.size))
            return
        if copy and self._staging:
            with contextlib.suppress(NoSlotError):
                self._staging.download(place, out, progress)
                return
        _grpc_transfer.download(self.lease, place, out, progress)

    def _find_pinned(self, memory: Bytes) -> tuple[str, int] | None:
        """The handle and offset of `memory`, if it lies in a pinned buffer."""
        address = address_of(memory)
        with self._lock:
            for pin in self._pins:
                offset = address - pin.region.address
                usable = pin.reference.owned and pin.reference.current
                if usable and 0 <= offset <= pin.region.size - memory.size:
                    return pin.reference.name, offset
        return None


def _close(lease: Lease, mapper: Mapper, staging: Staging | None) -> None:
    if lease.transport.inherited:
        return
    lease.close()
    if staging:
        staging.give_back()
    mapper.close()
