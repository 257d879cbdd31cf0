"""Making and reading DLPack capsules."""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._errors import InvalidArgumentError
from ._layout import Dtype, Layout
from ._memory import array_at

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

_VERSION = (1, 0)
_READ_ONLY = 1
_LEGACY_DEFAULT_STREAM = 1
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_BY_CODE = {(dtype._dlpack_code, dtype.bits): dtype for dtype in Dtype if dtype.bits % 8 == 0}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLTensor, with which DLManagedTensor begins."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def _contents(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), None
    versioned = _Versioned.from_address(address)
    return versioned.tensor, versioned


def opaque_dtype(dtype: Dtype) -> str:
    """A type of the same width that any NumPy has."""
    return "c16" if dtype.bits == 128 else f"u{dtype.bits // 8}"


def export(
    address: int,
    layout: Layout,
    device: tuple[int, int],
    *,
    owner: object,
    writable: bool,
    max_version: tuple[int, int] | None,
) -> object:
    """A capsule for the elements at `address`, which keeps `owner` alive.

    A consumer may call the deleter on any thread, during an exception or while the interpreter
    exits, which a ctypes callback does not survive. So NumPy makes the capsule, from an array that
    is never read, and only its description is corrected here.
    """
    if layout.dtype.bits % 8:
        raise BufferError(f"packed {layout.dtype.name} cannot be exported; map the tensor's buffer")
    carrier = array_at(
        address,
        layout.shape,
        strides=layout.strides,
        dtype=opaque_dtype(layout.dtype),
        owner=owner,
        writable=True,
    )
    if _NUMPY_HAS_VERSIONS and max_version is not None and tuple(max_version) >= _VERSION:
        capsule = carrier.__dlpack__(max_version=_VERSION)
    else:
        capsule = carrier.__dlpack__()
    tensor, versioned = _contents(capsule)
    tensor.data = address
    tensor.device_type, tensor.device_id = device
    tensor.code = layout.dtype._dlpack_code
    if versioned and not writable:
        versioned.flags |= _READ_ONLY
    return capsule


@dataclass(frozen=True)
class Borrowed:
    """Another library's tensor. It is valid while this lives."""

    capsule: object
    address: int
    layout: Layout
    gpu: int | None
    """The ordinal; None for host memory."""
    writable: bool


def borrow(producer: Any) -> Borrowed:
    """On a GPU, the producer's work comes before later work on the legacy default stream."""
    device_type, ordinal = producer.__dlpack_device__()
    if device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise InvalidArgumentError(f"tensors on DLPack device type {device_type} cannot be read")
    on_gpu = device_type in (CUDA, CUDA_MANAGED)
    stream = _LEGACY_DEFAULT_STREAM if on_gpu else None
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:
        capsule = producer.__dlpack__(stream=stream)

    # The capsule keeps its name, so it frees the tensor when it goes.
    tensor, versioned = _contents(capsule)
    dtype = _BY_CODE.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InvalidArgumentError(
            f"DLPack type {tensor.code} with {tensor.lanes} x {tensor.bits} bits is not supported"
        )
    shape = tensor.shape[: tensor.ndim] if tensor.ndim else ()
    strides = None
    if tensor.strides:
        # CuPy 14 divides negative byte strides as if unsigned. Multiplying in 64 bits undoes that.
        width = dtype.bits // 8
        strides = [c_int64(step * width).value // width for step in tensor.strides[: tensor.ndim]]
    return Borrowed(
        capsule,
        (tensor.data or 0) + tensor.byte_offset,
        Layout.make(dtype, shape, strides),
        gpu=ordinal if on_gpu else None,
        writable=not (versioned and versioned.flags & _READ_ONLY),
    )
