"""The daemon's memory as other libraries take it, with no copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from . import _dlpack
from ._connection import Connection
from ._cuda import find_gpu
from ._errors import UnknownHandleError, UnsupportedError
from ._layout import LaidOut, Layout
from ._lease import Lease
from ._mapper import Region
from ._memory import Array, array_at, convert
from ._resource import Resource

if TYPE_CHECKING:
    from ._buffer import Buffer

_NO_SYNCHRONIZATION = -1


class Mapping(LaidOut, Resource):
    """A buffer or tensor in this process's address space, made by their `map`.

    Pass it to `torch.from_dlpack`, `cupy.from_dlpack` or `jax.numpy.from_dlpack`, or call `numpy`
    for host memory. Each of those first waits for the work that the client has queued. The memory
    stays until the mapping and all that was made from it have gone, even if the client is closed.
    """

    def __init__(self, lease: Lease, region: Region, layout: Layout) -> None:
        self._lease = lease
        self._region: Region | None = region
        self._device = region.device
        self._cuda_device = region.gpu.ordinal if region.gpu else None
        self._layout = layout
        self._writable = region.writable

    def __repr__(self) -> str:
        access = "writable" if self.writable else "read-only"
        state = access if self._region else "released"
        return f"<gpumemd.Mapping {self.dtype.name}{list(self.shape)} on {self.device}, {state}>"

    @property
    def device(self) -> str:
        """As the daemon names it."""
        return self._device

    @property
    def cuda_device(self) -> int | None:
        """The GPU's ordinal here, which may differ from the daemon's. None for host memory."""
        return self._cuda_device

    @property
    def writable(self) -> bool:
        return self._writable

    @property
    def data_ptr(self) -> int:
        """The address of the element whose indices are all zero, valid while the mapping lives."""
        return self._address_in(self._live_region())

    def numpy(self) -> Array:
        """An array over the memory, which must be on a CPU device."""
        region = self._live_region()
        if region.gpu:
            raise UnsupportedError(
                f"NumPy cannot reach memory on {self.device}; use DLPack, or download"
            )
        self._lease.settle()
        return array_at(
            self._address_in(region),
            self.shape,
            strides=self.strides,
            dtype=self.dtype.numpy(),
            owner=region,
            writable=self.writable,
        )

    def release(self) -> None:
        """Lets go of the memory. Repeating it is harmless.

        If no array or tensor is left over it, this waits for the process's kernels and unmaps it.
        Otherwise that happens when the last of them goes.
        """
        self._region = None
        self._lease.tidy()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return convert(self.numpy(), dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._live_region().gpu
        return (_dlpack.CUDA, gpu.ordinal) if gpu else (_dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Exports the memory, ready for use on any `stream`. With -1 it waits for nothing."""
        region, device = self._live_region(), self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("a mapping is exported in place; copy the result, or download")
        if stream != _NO_SYNCHRONIZATION:
            # No stream here can wait for one of the daemon's, so the host does.
            self._lease.settle()
        return _dlpack.export(
            self._address_in(region),
            self._layout,
            device,
            owner=region,
            writable=self.writable,
            max_version=max_version,
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        region = self._live_region()
        if not region.gpu:
            raise AttributeError("host memory has no __cuda_array_interface__")
        try:
            dtype = self.dtype.numpy()
        except UnsupportedError as error:
            raise AttributeError(str(error)) from None
        self._lease.settle()
        return {
            "version": 3,
            "data": (self._address_in(region), not self.writable),
            "typestr": dtype.str,
            "shape": self.shape,
            "strides": tuple(step * dtype.itemsize for step in self.strides),
            "stream": None,
        }

    def _live_region(self) -> Region:
        if (region := self._region) is None:
            raise UnknownHandleError("the mapping was released")
        if not region.reservation.mapped:
            raise UnknownHandleError("the bundle is unmapped; remap it first")
        return region

    def _address_in(self, region: Region) -> int:
        return region.address + self._layout.offset if self.nbytes else 0


def map_buffers(
    connection: Connection, buffers: Sequence[Buffer], *, writable: bool
) -> dict[Buffer, Region]:
    """Maps distinct buffers, all by one Export."""
    if not buffers:
        return {}
    mapped = connection.mapper.map([buffer.handle for buffer in buffers], writable=writable)
    regions = dict(zip(buffers, mapped, strict=True))
    for buffer, region in regions.items():
        if region.block is None:  # An export does not tell where an empty range is.
            device = connection.find_device(buffer.describe().device)
            gpu = None if device.is_cpu else find_gpu(device.id, device.uuid)
            regions[buffer] = dataclasses.replace(region, device=device.id, gpu=gpu)
    return regions
