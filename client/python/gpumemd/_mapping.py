"""The daemon's memory as other libraries take it, with no copy."""

from typing import Any

import numpy.typing as npt

from . import _core, _dlpack
from ._errors import UnknownHandleError, UnsupportedError
from ._layout import LaidOut, Layout
from ._lease import Lease
from ._memory import Array, array_at, convert
from ._regions import Region
from ._resource import Resource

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
        self._cuda_device = region.gpu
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
        if region.gpu is not None:
            raise UnsupportedError(
                f"NumPy cannot reach memory on {self.device}; use DLPack, or download"
            )
        self._lease.await_queued_work()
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
        self._lease.flush_releases()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return convert(self.numpy(), dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._live_region().gpu
        return (_dlpack.CPU, 0) if gpu is None else (_dlpack.CUDA, gpu)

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
            self._lease.await_queued_work()
        dtype, address = self.dtype, self._address_in(region)
        if dtype.bits % 8:
            raise BufferError(f"packed {dtype.name} cannot be exported; map the tensor's buffer")
        elements = address, self.shape, self.strides, dtype._dlpack_code, dtype.bits
        exported = _core.export(*elements, device, self.writable, region)
        return exported.__dlpack__(max_version=max_version and tuple(max_version))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        region = self._live_region()
        if region.gpu is None:
            raise AttributeError("host memory has no __cuda_array_interface__")
        try:
            dtype = self.dtype.numpy()
        except UnsupportedError as error:
            raise AttributeError(str(error)) from None
        self._lease.await_queued_work()
        return {
            "version": 3,
            # PyTorch refuses what is marked read-only, and CuPy and Numba ignore the mark.
            "data": (self._address_in(region), False),
            "typestr": dtype.str,
            "shape": self.shape,
            "strides": tuple(step * dtype.itemsize for step in self.strides),
            "stream": None,
        }

    def _live_region(self) -> Region:
        if (region := self._region) is None:
            raise UnknownHandleError("the mapping was released")
        if not region.reservation.native.mapped:
            raise UnknownHandleError("the bundle is unmapped; remap it first")
        return region

    def _address_in(self, region: Region) -> int:
        return region.address + self._layout.offset if self.nbytes else 0
