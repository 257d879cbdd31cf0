"""Tensors, and named sets of them that outlive their maker."""

from __future__ import annotations

import collections.abc
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from ._buffer import Buffer, check_range
from ._connection import Connection
from ._errors import UnsupportedError
from ._info import BundleInfo, bundle_info
from ._layout import Dtype, Layout
from ._mapping import Mapping, map_all
from ._memory import Array, address_of, array_at
from ._protocol import Message
from ._stripes import Progress

if TYPE_CHECKING:
    from typing_extensions import Self


class Tensor:
    """A buffer seen as elements.

    Strides count elements and may be zero or negative; none means row-major. `offset` is the byte
    at which all indices are zero.
    """

    def __init__(
        self,
        buffer: Buffer,
        dtype: Dtype | npt.DTypeLike,
        shape: Iterable[int],
        *,
        strides: Iterable[int] | None = None,
        offset: int = 0,
    ) -> None:
        self._buffer = buffer
        self._layout = Layout.make(Dtype.of(dtype), shape, strides, offset)
        span = self._layout.span
        check_range("a tensor", buffer.size, span.start, span.stop - span.start)

    def __repr__(self) -> str:
        return f"<gpumemd.Tensor {self.dtype.name}{list(self.shape)} on {self.device}>"

    @property
    def buffer(self) -> Buffer:
        """The tensors of a bundle may share one."""
        return self._buffer

    @property
    def device(self) -> str:
        return self._buffer.device

    @property
    def dtype(self) -> Dtype:
        return self._layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self._layout.strides

    @property
    def offset(self) -> int:
        return self._layout.offset

    @property
    def nbytes(self) -> int:
        """The size of the elements if they were packed."""
        return self._layout.nbytes

    def numpy(self, *, progress: Progress | None = None) -> Array:
        """Downloads the elements into a new row-major array."""
        dtype, span = self.dtype.numpy(), self._layout.span
        raw = np.empty(len(span), np.uint8)
        self._buffer.download(offset=span.start, out=raw, progress=progress)
        elements = array_at(
            address_of(raw) + self.offset - span.start,
            self.shape,
            strides=self.strides,
            dtype=dtype,
            owner=raw,
            writable=True,
        )
        return np.asarray(elements, order="C")

    def map(self, *, writable: bool = False) -> Mapping:
        """The elements themselves, as `Buffer.map` gives bytes."""
        return map_all(self._buffer._connection, [self._place()], writable=writable)[0]

    def _place(self) -> tuple[str, str, Layout]:
        return self._buffer.handle, self.device, self._layout


class Bundle(collections.abc.Mapping[str, Tensor]):
    """One version of a published name, made by `Client.open`: its tensors by name, read-only.

    It stays as it is, whatever happens to the name.
    """

    def __init__(self, connection: Connection, parts: list[Message]) -> None:
        self._connection = connection
        self._info = bundle_info(parts[0].bundle)
        self._metadata = types.MappingProxyType(dict(parts[0].metadata))
        self._buffers = {
            buffer.handle: Buffer(connection, buffer) for part in parts for buffer in part.buffers
        }
        self._tensors = {
            tensor.name: self._adopt(tensor) for part in parts for tensor in part.tensors
        }

    def __repr__(self) -> str:
        info = self._info
        return f"<gpumemd.Bundle {info.name!r}, version {info.version}, {len(self)} tensors>"

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def info(self) -> BundleInfo:
        return self._info

    @property
    def metadata(self) -> collections.abc.Mapping[str, str]:
        return self._metadata

    def map(self) -> dict[str, Mapping]:
        """Maps all tensors at once, and each block of memory only once."""
        places = [tensor._place() for tensor in self.values()]
        return dict(zip(self, map_all(self._connection, places, writable=False), strict=True))

    def release(self) -> None:
        """Releases the tensors' buffers now. Mappings stay valid. Repeating it is harmless."""
        for buffer in self._buffers.values():
            buffer._reference.drop()
        self._connection.lease.tidy()

    def _adopt(self, tensor: Message) -> Tensor:
        layout = tensor.layout
        try:
            dtype = Dtype(layout.dtype)
        except ValueError:
            raise UnsupportedError(
                f"tensor {tensor.name!r} has the dtype {layout.dtype}, which needs a newer client"
            ) from None
        return Tensor(
            self._buffers[tensor.handle],
            dtype,
            layout.shape,
            strides=layout.strides or None,
            offset=layout.offset_bytes,
        )
