"""All that a client and the objects made through it share."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import TYPE_CHECKING, NamedTuple

from ._cuda import gpus_in_use, same_uuid
from ._errors import UnknownDeviceError
from ._info import DeviceInfo, from_message
from ._lease import Lease
from ._mapper import Mapper
from ._protocol import message
from ._transfers import Transfers

if TYPE_CHECKING:
    from ._buffer import Buffer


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
        self.transfers = Transfers(lease, self.mapper, shared_memory=shared_memory)
        self.moves = 0
        """Changes when this client moves a bundle, which its buffers may have followed."""
        self._origins: weakref.WeakKeyDictionary[Buffer, Origin] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()  # Guards the origins.
        self.reconnecting = threading.RLock()
        self.close = functools.partial(_close, lease, self.mapper, self.transfers)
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
            if name in ("", device.id, device.id.split(":")[0]) or same_uuid(name, device.uuid):
                return device
        known = ", ".join(device.id for device in devices)
        raise UnknownDeviceError(f"there is no device {name!r}; the devices are {known}")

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
            self.transfers.give_back()


def _close(lease: Lease, mapper: Mapper, transfers: Transfers) -> None:
    if lease.transport.inherited:
        return
    lease.close()
    transfers.give_back()
    mapper.close()
