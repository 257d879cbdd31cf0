"""Ranges of this process's address space, and the daemon's blocks of memory behind them."""

from __future__ import annotations

import abc
import ctypes
import mmap
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass

from ._cuda import Gpu, find_gpu
from ._errors import OperatingSystemError
from ._protocol import Message

# Python's mmap would keep a descriptor open for each mapping, and cannot choose an address.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_libc.mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int, c_void_p]
_libc.mmap.restype = _libc.mremap.restype = c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]
_MAP_FAILED = c_void_p(-1).value
_MAP_FIXED = 0x10
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2


@dataclass(eq=False, kw_only=True)
class Block(abc.ABC):
    """A range that keeps its address while memory comes and goes. Not thread-safe.

    Memory is first received, which is what may well fail, and then takes the place of the old.
    No kernel may use the range while it changes.
    """

    device: str
    size: int
    writable: bool
    gpu: Gpu | None = None
    address: int = 0
    """Zero until the first `install`."""
    _received: int | None = None

    @staticmethod
    def for_export(exported: Message, *, writable: bool) -> Block:
        gpu = gpu_of(exported)
        kind = _GpuBlock if gpu else _HostBlock
        return kind(device=exported.device, size=exported.size_bytes, writable=writable, gpu=gpu)

    @property
    def has_received(self) -> bool:
        return self._received is not None

    @abc.abstractmethod
    def receive(self, descriptor: int) -> None:
        """Takes hold of exported memory. The descriptor is not needed afterwards."""

    @abc.abstractmethod
    def install(self) -> None:
        """Puts what was received at the address."""

    @abc.abstractmethod
    def discard(self) -> None:
        """Lets go of what was received and not installed, if anything."""

    @abc.abstractmethod
    def unmap(self) -> None:
        """Lets go of what was installed, if anything. The address stays reserved."""

    @abc.abstractmethod
    def free(self) -> None:
        """Gives up the address, once nothing is mapped there."""


def gpu_of(exported: Message) -> Gpu | None:
    """This process's view of an exported block's device; None for host memory."""
    on_host = exported.device.startswith("cpu")
    return None if on_host else find_gpu(exported.device, exported.device_uuid)


class _HostBlock(Block):
    def receive(self, descriptor: int) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if self.writable else 0)
        found = _libc.mmap(None, self.size, protection, mmap.MAP_SHARED, descriptor, 0)
        self._received = self._checked(found)

    def install(self) -> None:
        assert self._received is not None
        if self.address:
            flags = _MREMAP_MAYMOVE | _MREMAP_FIXED
            self._checked(_libc.mremap(self._received, self.size, self.size, flags, self.address))
        else:
            self.address = self._received
        self._received = None

    def discard(self) -> None:
        if self._received is not None:
            _libc.munmap(self._received, self.size)
            self._received = None

    def unmap(self) -> None:
        if self.address:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            self._checked(_libc.mmap(self.address, self.size, 0, flags, -1, 0))

    def free(self) -> None:
        if self.address:
            _libc.munmap(self.address, self.size)

    def _checked(self, address: int) -> int:
        if address == _MAP_FAILED:
            cause = os.strerror(ctypes.get_errno())
            raise OperatingSystemError(f"cannot map {self.size} bytes: {cause}")
        return address


class _GpuBlock(Block):
    gpu: Gpu
    _mapped = False

    def receive(self, descriptor: int) -> None:
        self._received = self.gpu.import_memory(descriptor)

    def install(self) -> None:
        assert self._received is not None
        self.unmap()
        self.address = self.address or self.gpu.reserve(self.size)
        self.gpu.map(self.address, self.size, self._received, writable=self.writable)
        self._mapped = True
        self.discard()  # The mapping keeps the memory alive.

    def discard(self) -> None:
        memory, self._received = self._received, None
        if memory is not None:
            self.gpu.release_memory(memory)

    def unmap(self) -> None:
        if self._mapped:
            self.gpu.unmap(self.address, self.size)
            self._mapped = False

    def free(self) -> None:
        if self.address:
            self.gpu.free(self.address, self.size)
