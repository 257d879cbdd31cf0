"""Other libraries' tensors, through DLPack."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _core
from ._errors import InvalidArgumentError
from ._layout import Dtype, Layout
from ._memory import Array, address_of, array_at

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

_LEGACY_DEFAULT_STREAM = 1
_BY_CODE = {(dtype._dlpack_code, dtype.bits, 1): dtype for dtype in Dtype if dtype.bits % 8 == 0}


@dataclass(frozen=True)
class Borrowed:
    """Another library's tensor. It is valid while this lives."""

    memory: _core.Imported
    layout: Layout
    gpu: int | None
    """The ordinal; None for host memory."""

    def on_host(self) -> Array:
        """The elements, copied if they are on a GPU, as a type that only has their width."""
        layout, address = self.layout, self.memory.address
        owner: object = self
        if self.gpu is not None:
            span = layout.span
            owner = copy = np.empty(len(span), np.uint8)
            if span:
                _core.copy_on_gpu(self.gpu, address_of(copy), address + span.start, len(span))
            address = address_of(copy) - span.start
        return array_at(
            address,
            layout.shape,
            strides=layout.strides,
            dtype="c16" if layout.dtype.bits == 128 else f"u{layout.dtype.bits // 8}",
            owner=owner,
            writable=self.memory.writable,
        )


def borrow(producer: Any) -> Borrowed:
    """On a GPU, the producer's work comes before later work on the legacy default stream."""
    device_type, ordinal = producer.__dlpack_device__()
    if device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise InvalidArgumentError(f"tensors on DLPack device type {device_type} cannot be read")
    on_gpu = device_type in (CUDA, CUDA_MANAGED)
    stream = _LEGACY_DEFAULT_STREAM if on_gpu else None
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = producer.__dlpack__(stream=stream)

    memory = _core.Imported(capsule)
    if (dtype := _BY_CODE.get(memory.dtype)) is None:
        code, bits, lanes = memory.dtype
        raise InvalidArgumentError(
            f"DLPack type {code} with {lanes} x {bits} bits is not supported"
        )
    layout = Layout.make(dtype, memory.shape, memory.strides)
    return Borrowed(memory, layout, ordinal if on_gpu else None)
