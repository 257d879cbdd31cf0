"""The memory of a Vulkan device, for a process to import into its own."""

import functools
from typing import NamedTuple

from . import _core
from ._connection import Connection
from ._errors import UnknownHandleError
from ._info import DeviceInfo
from ._interrupts import defers_ctrl_c
from ._regions import export
from ._resource import Resource


class VulkanAllocation(NamedTuple):
    """One VkDeviceMemory of `size` bytes, of which the buffer has `length` from `offset`.

    Import it as dedicated to a VkBuffer of that size, whose usages are transfer source, transfer
    destination and storage buffer.
    """

    descriptor: int
    """An opaque file descriptor. Import an `os.dup` of it, as Vulkan takes over what it imports."""
    size: int
    offset: int
    length: int


class VulkanMemory(Resource):
    """A buffer's memory, made by its `export_to_vulkan`.

    Import it into a Vulkan device that has the `uuid` and `driver_uuid` of `device`, with its
    `vulkan_memory_type`. Keep this until the imports are freed: the daemon counts the buffer as
    mapped for so long. This process's Vulkan queues are outside stream order.
    """

    @defers_ctrl_c
    def __init__(self, connection: Connection, handle: str, writable: bool) -> None:
        lease = connection.lease
        lease.transport.check_usable()
        call = functools.partial(export, lease)
        self._native = _core.VulkanExport(lease.session, handle, writable, call)
        lease.cleanup.watch(self, self._native.release)
        device, allocations = self._native.describe()
        self._allocations = tuple(map(VulkanAllocation._make, allocations))
        self.device: DeviceInfo = connection.find_device(device)

    @property
    def allocations(self) -> tuple[VulkanAllocation, ...]:
        """In the order of the buffer's bytes. None has more than 1 GiB."""
        if not self._allocations:
            raise UnknownHandleError("the exported memory was released")
        return self._allocations

    def release(self) -> None:
        """Closes the descriptors, and tells the daemon. Repeating it is harmless."""
        self._allocations = ()
        self._native.release()
