"""Bringing the daemon's memory into this process's address space."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import threading
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass

from ._cuda import Gpu, find_gpu
from ._descriptor_socket import DescriptorSocket
from ._errors import DeviceError, NotLocalError, OperatingSystemError
from ._lease import Lease
from ._memory import Bytes, array_at
from ._protocol import Message, message

# Python's mmap would keep a descriptor open for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]
_MAP_FAILED = c_void_p(-1).value


@dataclass(frozen=True)
class Region:
    """A handle's range in this process. It is mapped for as long as `owner` lives."""

    owner: object
    address: int
    size: int
    gpu: Gpu | None
    writable: bool

    def as_bytes(self) -> Bytes:
        """Only for host memory."""
        return array_at(self.address, (self.size,), owner=self, writable=self.writable)


@dataclass(frozen=True)
class _Block:
    address: int
    size: int
    gpu: Gpu | None

    @classmethod
    def map(cls, exported: Message, descriptor: int, *, writable: bool) -> _Block:
        size = exported.size_bytes
        if not exported.device.startswith("cpu"):
            gpu = find_gpu(exported.device, exported.device_uuid)
            return cls(gpu.map(descriptor, size, writable=writable), size, gpu)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        address = _libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
        if address == _MAP_FAILED:
            cause = os.strerror(ctypes.get_errno())
            raise OperatingSystemError(f"cannot map {size} bytes: {cause}")
        return cls(address, size, None)

    def unmap(self) -> None:
        if self.gpu:
            self.gpu.unmap(self.address, self.size)
        else:
            _libc.munmap(self.address, self.size)


class _Owner:
    """Stands for one ticket's blocks, which are unmapped once it is collected."""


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
        """A region for each handle. An empty one has no address and no GPU."""
        self.connect()  # First, so that no ticket is made that cannot be traded.
        request = message("ExportRequest", handles=handles, writable=writable)
        export = self._lease.call(request)
        blocks: list[_Block] = []

        def map_next(descriptor: int) -> None:
            blocks.append(_Block.map(export.blocks[len(blocks)], descriptor, writable=writable))

        owner = _Owner()
        with self._lock:
            socket = self.connect()  # Again, as another thread's failure may have spoilt it.
            unmap = functools.partial(_unmap, blocks, socket, export.ticket)
            try:
                socket.trade(export.ticket, len(export.blocks), map_next)
            except BaseException:
                self._lease.janitor.defer(unmap)
                raise
            self._lease.janitor.watch(owner, unmap)

        def region(place: Message) -> Region:
            if place.size_bytes == 0:
                return Region(owner, 0, 0, None, writable)
            block = blocks[place.block]
            address = block.address + place.offset_bytes
            return Region(owner, address, place.size_bytes, block.gpu, writable)

        return [region(place) for place in export.ranges]

    def close(self) -> None:
        """The socket closes with the last mapping."""
        self._socket = None


def _unmap(blocks: list[_Block], socket: DescriptorSocket, ticket: str) -> None:
    try:
        for gpu in {block.gpu for block in blocks if block.gpu}:
            # A failed context runs no more kernels, and its owner will hear of the failure.
            with contextlib.suppress(DeviceError):
                gpu.synchronize()
        for block in blocks:
            with contextlib.suppress(DeviceError):
                block.unmap()
    finally:
        socket.release(ticket)
