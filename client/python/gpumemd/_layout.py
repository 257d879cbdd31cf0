"""Element types, and how a tensor's elements lie in memory."""

from __future__ import annotations

import enum
import functools
import importlib
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ._errors import InvalidArgumentError, UnsupportedError


class Dtype(enum.Enum):
    """Little-endian element types, named as safetensors names them. Values are the protocol's."""

    bits: int
    """The width of an element."""
    _numpy_name: str
    _dlpack_code: int

    def __new__(cls, value: int, bits: int = 0, numpy_name: str = "", dlpack: int = 0) -> Dtype:
        member = object.__new__(cls)
        member._value_ = value
        member.bits, member._numpy_name, member._dlpack_code = bits, numpy_name, dlpack
        return member

    BOOL = 1, 8, "bool", 6
    U8 = 2, 8, "uint8", 1
    U16 = 3, 16, "uint16", 1
    U32 = 4, 32, "uint32", 1
    U64 = 5, 64, "uint64", 1
    I8 = 6, 8, "int8", 0
    I16 = 7, 16, "int16", 0
    I32 = 8, 32, "int32", 0
    I64 = 9, 64, "int64", 0
    F16 = 10, 16, "float16", 2
    BF16 = 11, 16, "bfloat16", 4
    F32 = 12, 32, "float32", 2
    F64 = 13, 64, "float64", 2
    C64 = 14, 64, "complex64", 5
    C128 = 15, 128, "complex128", 5
    F8_E4M3 = 16, 8, "float8_e4m3fn", 10
    F8_E5M2 = 17, 8, "float8_e5m2", 12
    F8_E4M3FNUZ = 18, 8, "float8_e4m3fnuz", 11
    F8_E5M2FNUZ = 19, 8, "float8_e5m2fnuz", 13
    F8_E8M0 = 20, 8, "float8_e8m0fnu", 14
    F6_E2M3 = 21, 6, "", 15
    F6_E3M2 = 22, 6, "", 16
    F4 = 23, 4, "", 17

    def __repr__(self) -> str:
        return f"Dtype.{self.name}"

    @classmethod
    def of(cls, dtype: Dtype | npt.DTypeLike) -> Dtype:
        """The member that stands for a NumPy dtype, whatever its byte order."""
        if isinstance(dtype, Dtype):
            return dtype
        name = np.dtype(dtype).name
        if name not in _BY_NUMPY_NAME:
            raise InvalidArgumentError(f"tensors cannot have the dtype {np.dtype(dtype)}")
        return _BY_NUMPY_NAME[name]

    def numpy(self) -> np.dtype[Any]:
        """NumPy's equal. BF16 and the 8-bit floats need the package ml-dtypes."""
        if self.bits % 8:
            raise UnsupportedError(f"NumPy has no packed {self.name}; use the tensor's buffer")
        if not self._numpy_name.startswith(("bfloat", "float8")):
            return np.dtype(self._numpy_name)
        try:
            found: type = getattr(importlib.import_module("ml_dtypes"), self._numpy_name)
        except (ImportError, AttributeError):
            raise UnsupportedError(
                f"NumPy has no {self.name} of its own; install gpumemd[ml-dtypes]"
            ) from None
        return np.dtype(found)


_BY_NUMPY_NAME = {dtype._numpy_name: dtype for dtype in Dtype if dtype._numpy_name}


ALIGNMENT = 256
"""Of storage, and of the tensors that are packed into it."""


@dataclass(frozen=True, slots=True)
class Layout:
    """Strides count elements. `offset` is the byte at which all indices are zero."""

    dtype: Dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def make(
        cls,
        dtype: Dtype,
        shape: Iterable[int],
        strides: Iterable[int] | None = None,
        offset: int = 0,
    ) -> Layout:
        """No strides mean row-major."""
        shape = tuple(map(operator.index, shape))
        row_major = _row_major(shape)
        strides = row_major if strides is None else tuple(map(operator.index, strides))
        if len(strides) != len(shape):
            raise InvalidArgumentError(f"the strides {strides} do not match the shape {shape}")
        layout = cls(dtype, shape, strides, operator.index(offset))
        if dtype.bits % 8 and (not layout.contiguous or math.prod(shape) * dtype.bits % 8):
            raise InvalidArgumentError(
                f"a tensor of {dtype.name} must be row-major and fill whole bytes"
            )
        return layout

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)} with strides {list(self.strides)}"

    @property
    def contiguous(self) -> bool:
        """Whether the elements are packed in row-major order."""
        axes = zip(self.shape, self.strides, _row_major(self.shape), strict=True)
        return 0 in self.shape or all(n == 1 or step == packed for n, step, packed in axes)

    @property
    def nbytes(self) -> int:
        """The size of the elements if they were packed."""
        return math.prod(self.shape) * self.dtype.bits // 8

    @property
    def span(self) -> range:
        """The bytes that the elements lie in."""
        if self.nbytes == 0:
            return range(self.offset, self.offset)
        if self.strides == _row_major(self.shape):
            return range(self.offset, self.offset + self.nbytes)
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        first = sum(reach for reach in reaches if reach < 0)
        end = sum(reach for reach in reaches if reach > 0) + 1
        bits = self.dtype.bits
        return range(self.offset + first * bits // 8, self.offset + end * bits // 8)


class LaidOut:
    """What tensors and their mappings tell of their elements."""

    _layout: Layout

    @property
    def dtype(self) -> Dtype:
        return self._layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._layout.strides

    @property
    def nbytes(self) -> int:
        """The size of the elements if they were packed."""
        return self._layout.nbytes


@functools.lru_cache(maxsize=1024)  # A model has many tensors and few shapes.
def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    if any(extent < 0 for extent in shape):
        raise InvalidArgumentError(f"the shape {shape} is negative")
    return tuple(
        math.prod(max(extent, 1) for extent in shape[axis + 1 :]) for axis in range(len(shape))
    )
