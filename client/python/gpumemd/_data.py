"""The caller's data, in whatever form it comes, as row-major little-endian bytes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ._dlpack import Borrowed, borrow
from ._errors import InvalidArgumentError
from ._layout import Dtype, Layout
from ._memory import Array, Bytes, address_of, bytes_of

Data: TypeAlias = Any
"""A bytes-like object, a NumPy array, or a CPU or CUDA tensor that speaks DLPack."""


class Elements:
    """The caller's data. Nothing is copied until it is needed."""

    def __init__(self, data: Data) -> None:
        self._torch_tensor: Any = None
        self._source: Array | Borrowed
        if (array := _as_array(data)) is not None:
            if array.dtype.hasobject:
                raise InvalidArgumentError("an array of Python objects has no bytes to transfer")
            self._source = array
        elif hasattr(data, "__dlpack__"):
            self._source = borrow(data)
        else:
            raise TypeError(
                f"expected a bytes-like object, an array or a tensor, not {type(data).__name__}"
            )

    @classmethod
    def to_read(cls, data: Data) -> Elements:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(data, torch.Tensor):
            return data if isinstance(data, Elements) else cls(data)
        # PyTorch exports nothing that has a gradient, a lazy sign or another current device.
        data = data.detach().resolve_conj().resolve_neg()
        if not data.is_cuda:
            return cls(data.cpu())
        with torch.cuda.device(data.device):
            elements = cls(data)
        elements._torch_tensor = data
        return elements

    @property
    def nbytes(self) -> int:
        source = self._source
        return source.layout.nbytes if isinstance(source, Borrowed) else source.nbytes

    def layout(self, offset: int) -> Layout:
        """Of `packed()`, if placed at `offset`."""
        source = self._source.layout if isinstance(self._source, Borrowed) else self._source
        return Layout.make(Dtype.of(source.dtype), source.shape, offset=offset)

    def packed_on_gpu(self) -> Borrowed | None:
        """None unless they are on a GPU, and either packed or PyTorch's."""
        source = self._source
        if not isinstance(source, Borrowed) or source.gpu is None:
            return None
        if source.layout.contiguous:
            return source
        tensor = self._torch_tensor
        return None if tensor is None else self.to_read(tensor.contiguous()).packed_on_gpu()

    def array(self) -> Array:
        """On the host. If they came through DLPack, its type only has their width."""
        source = self.packed_on_gpu() or self._source
        return source.on_host() if isinstance(source, Borrowed) else source

    def packed(self) -> Bytes:
        """Copies only what is on a GPU, scattered or big-endian."""
        array = self.array()
        return bytes_of(np.ascontiguousarray(array, _packed_dtype(array)))


@contextlib.contextmanager
def filling(out: Data) -> Iterator[Bytes]:
    """Bytes that are the elements of `out` once the block has filled them."""
    elements = Elements(out)
    if getattr(elements._source, "gpu", None) is not None:
        raise InvalidArgumentError("out is on a GPU; map the buffer and copy from that")
    array = elements.array()
    if not array.flags.writeable:
        raise InvalidArgumentError(f"out is a read-only {type(out).__name__}")
    if array.flags.c_contiguous and array.dtype == _packed_dtype(array):
        yield bytes_of(array)
    else:
        scratch = np.empty(array.shape, _packed_dtype(array))
        yield bytes_of(scratch)
        array[...] = scratch


def identity(data: Data) -> Hashable:
    """Equal for living objects that show the same memory in the same way, as tied weights do."""
    torch = sys.modules.get("torch")
    if isinstance(data, np.ndarray):
        return address_of(data), data.dtype, data.shape, data.strides
    if torch and isinstance(data, torch.Tensor) and torch._C._has_storage(data) and data.data_ptr():
        signs = data.is_conj(), data.is_neg()
        return data.device, data.data_ptr(), data.dtype, data.shape, data.stride(), signs
    return id(data)


def _packed_dtype(array: Array) -> np.dtype[Any]:
    dtype = array.dtype
    return dtype if dtype.isnative and not dtype.names else dtype.newbyteorder("<")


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
