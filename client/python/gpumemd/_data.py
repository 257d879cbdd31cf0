"""The caller's data, in whatever form it comes, as row-major little-endian bytes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _dlpack
from ._cuda import gpu_at
from ._errors import InvalidArgumentError
from ._layout import Dtype, Layout
from ._memory import Array, Bytes, address_of, array_at

Data: TypeAlias = Any
"""A bytes-like object, a NumPy array, or a CPU or CUDA tensor that speaks DLPack."""


class Elements(NamedTuple):
    """The caller's data as an array on the host."""

    array: Array
    foreign_dtype: Dtype | None = None
    """If set, the true type, of which the array only has the width."""

    @classmethod
    def to_read(cls, data: Data) -> Elements:
        """Copies `data` only if it is on a GPU."""
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(data, torch.Tensor):
            # PyTorch exports nothing that has a gradient, a lazy sign or another current device.
            data = data.detach().resolve_conj().resolve_neg().cpu()
        return cls._of(data, writing=False)

    @classmethod
    def to_fill(cls, out: Data) -> Elements:
        elements = cls._of(out, writing=True)
        if not elements.array.flags.writeable:
            raise InvalidArgumentError(f"out is a read-only {type(out).__name__}")
        return elements

    @classmethod
    def _of(cls, data: Data, *, writing: bool) -> Elements:
        if (array := _as_array(data)) is not None:
            if array.dtype.hasobject:
                raise InvalidArgumentError("an array of Python objects has no bytes to transfer")
            return cls(array)
        if not hasattr(data, "__dlpack__"):
            raise TypeError(
                f"expected a bytes-like object, an array or a tensor, not {type(data).__name__}"
            )
        tensor = _dlpack.borrow(data)
        layout, address = tensor.layout, tensor.address
        owner: object = tensor
        if tensor.gpu is not None:
            if writing:
                raise InvalidArgumentError("out is on a GPU; map the buffer and copy from that")
            span = layout.span
            owner = copy = np.empty(len(span), np.uint8)
            if span:
                gpu_at(tensor.gpu).copy(address_of(copy), address + span.start, len(span))
            address = address_of(copy) - span.start
        array = array_at(
            address,
            layout.shape,
            strides=layout.strides,
            dtype=_dlpack.opaque_dtype(layout.dtype),
            owner=owner,
            writable=tensor.writable,
        )
        return cls(array, layout.dtype)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def layout(self, offset: int) -> Layout:
        """Of `packed()`, if placed at `offset`."""
        dtype = self.foreign_dtype or Dtype.of(self.array.dtype)
        return Layout.make(dtype, self.array.shape, offset=offset)

    def packed(self) -> Bytes:
        """Copies only what is scattered or big-endian."""
        return _bytes_of(np.ascontiguousarray(self.array, self._packed_dtype))

    @contextlib.contextmanager
    def filling(self) -> Iterator[Bytes]:
        """Bytes that are the elements once the block has filled them."""
        if self.array.flags.c_contiguous and self.array.dtype == self._packed_dtype:
            yield _bytes_of(self.array)
        else:
            scratch = np.empty(self.array.shape, self._packed_dtype)
            yield _bytes_of(scratch)
            self.array[...] = scratch

    @property
    def _packed_dtype(self) -> np.dtype[Any]:
        dtype = self.array.dtype
        return dtype if dtype.isnative and not dtype.names else dtype.newbyteorder("<")


def identity(data: Data) -> Hashable:
    """Equal for living objects that show the same memory in the same way, as tied weights do."""
    torch = sys.modules.get("torch")
    if isinstance(data, np.ndarray):
        return address_of(data), data.dtype, data.shape, data.strides
    if torch is not None and type(data) in (torch.Tensor, torch.nn.Parameter):
        signs = data.is_conj(), data.is_neg()
        return data.device, data.data_ptr(), data.dtype, data.shape, data.stride(), signs
    return id(data)


def _as_array(data: Data) -> Array | None:
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    if isinstance(data, np.generic):
        return np.broadcast_to(data, ())
    try:
        return np.asarray(memoryview(data))
    except (TypeError, BufferError, ValueError):
        # DLPack comes first, as it never copies and knows more types.
        is_array = hasattr(data, "__array__") and not hasattr(data, "__dlpack__")
        return np.asarray(data) if is_array else None


def _bytes_of(contiguous: Array) -> Bytes:
    if contiguous.nbytes == 0:  # Its items may have no width, which a view cannot divide.
        return np.empty(0, np.uint8)
    return contiguous.reshape(-1).view(np.uint8)
