"""Between layouts in memory and PyTorch's tensors."""

import dataclasses
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from .._errors import UnsupportedError
from .._layout import Dtype, Layout

_Memory = TypeVar("_Memory", bound=Hashable)

# PyTorch names them as NumPy does. Its F4 counts pairs along the last axis.
_NAMES = {dtype: dtype._numpy_name for dtype in Dtype} | {Dtype.F4: "float4_e2m1fn_x2"}
_TO_TORCH: dict[Dtype, torch.dtype] = {
    dtype: getattr(torch, name) for dtype, name in _NAMES.items() if hasattr(torch, name)
}
PLAIN_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
"""The floating-point dtypes that a tensor may be cast between."""
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


@dataclass
class Run(Generic[_Memory]):
    """Tensors that overlap in some memory, and so must stay together, and the bytes they lie in."""

    memory: _Memory
    begin: int
    end: int
    layouts: dict[str, Layout]
    """With offsets in the memory."""

    @property
    def size(self) -> int:
        return self.end - self.begin

    def moved(self, begin: int) -> dict[str, Layout]:
        """The layouts if the run began at `begin`."""
        shift = begin - self.begin
        return {
            name: dataclasses.replace(layout, offset=layout.offset + shift)
            for name, layout in self.layouts.items()
        }

    def tensors(self, storage: torch.UntypedStorage) -> dict[str, torch.Tensor]:
        """Views of `storage`, which holds just this run."""
        return {name: tensor_in(storage, at, self.begin) for name, at in self.layouts.items()}


class Geometry(NamedTuple):
    """A layout as PyTorch gives it: all in elements, and in the order that `as_strided` takes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_offset: int

    @classmethod
    def of(cls, layout: Layout, begin: int = 0) -> "Geometry":
        """In a storage that holds the layout's memory from byte `begin` on."""
        shape, strides = layout.shape, layout.strides
        if layout.dtype is Dtype.F4:
            shape = (*shape[:-1], shape[-1] // 2)
            strides = Layout.make(Dtype.U8, shape).strides
        return cls(shape, strides, (layout.offset - begin) // max(layout.dtype.bits // 8, 1))


def tensor_in(storage: torch.UntypedStorage, layout: Layout, begin: int = 0) -> torch.Tensor:
    """A view of `storage`, which holds the layout's memory from byte `begin` on."""
    shape, strides, offset = Geometry.of(layout, begin)
    empty = torch.empty(0, dtype=_TO_TORCH[layout.dtype], device=storage.device)
    return empty.set_(storage, offset, shape, strides)


def find_runs(places: Iterable[tuple[str, _Memory, Layout]]) -> list[Run[_Memory]]:
    """In the order of their first tensors, whatever the addresses. An empty tensor is a run."""
    order: dict[str, int] = {}
    by_memory: dict[_Memory, list[tuple[range, str, Layout]]] = {}
    runs: list[Run[_Memory]] = []
    for name, memory, layout in places:
        order[name] = len(order)
        if span := layout.span:
            by_memory.setdefault(memory, []).append((span, name, layout))
        else:
            runs.append(Run(memory, layout.offset, layout.offset, {name: layout}))
    for memory, entries in by_memory.items():
        run = None
        for span, name, layout in sorted(entries, key=lambda entry: entry[0].start):
            if run is None or run.end <= span.start:
                runs.append(run := Run(memory, span.start, span.stop, {}))
            run.end = max(run.end, span.stop)
            run.layouts[name] = layout
            # An offset in a storage counts elements, so the widest must be whole.
            run.begin -= run.begin % max(layout.dtype.bits // 8, 1)
    return sorted(runs, key=lambda run: min(map(order.__getitem__, run.layouts)))


def check_viewable(name: str, layout: Layout, address: int) -> None:
    """Raises unless PyTorch can have such a tensor, in memory that begins at `address`."""
    if layout.dtype not in _TO_TORCH:
        fault = f"this PyTorch has no {layout.dtype.name}"
    elif layout.dtype is Dtype.F4 and layout.shape[-1] % 2:
        fault = "PyTorch needs an even last extent for F4"
    elif min(layout.strides, default=0) < 0:
        fault = "PyTorch has no negative strides; publish its contiguous()"
    elif layout.nbytes and (address + layout.offset) % _TO_TORCH[layout.dtype].itemsize:
        fault = "its elements are not aligned; publish its clone()"
    else:
        return
    raise UnsupportedError(f"tensor {name!r} cannot be seen in place: {fault}")


def layout_of(name: str, tensor: torch.Tensor) -> Layout:
    """With its offset in the tensor's storage."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.device.type not in ("cpu", "cuda"):
        fault = f"it is on the {tensor.device.type} device"
    elif wraps or tensor.is_nested or tensor.layout is not torch.strided:
        fault = "it is not plain, strided memory; publish the tensors that it is made of"
    elif tensor.is_conj() or tensor.is_neg():
        fault = "it is a lazy conjugate or negative; resolve it first"
    elif (dtype := _FROM_TORCH.get(tensor.dtype)) is None:
        fault = f"there is no dtype for {tensor.dtype}"
    elif dtype is Dtype.F4 and not (tensor.ndim and tensor.is_contiguous()):
        fault = "F4 must be row-major, with at least one axis"
    else:
        offset = int(tensor.storage_offset()) * tensor.element_size()
        if dtype is Dtype.F4:
            return Layout.make(dtype, (*tensor.shape[:-1], tensor.shape[-1] * 2), offset=offset)
        return Layout.make(dtype, tensor.shape, tensor.stride(), offset)
    raise UnsupportedError(f"tensor {name!r} cannot be published: {fault}")


def torch_dtype(dtype: Dtype) -> torch.dtype | None:
    return _TO_TORCH.get(dtype)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def repoint(
    tensor: torch.Tensor, data: torch.Tensor, storage: torch.UntypedStorage | None = None
) -> None:
    """Makes `tensor` itself show the elements of `data`, or those at their place in `storage`."""
    storage = data.untyped_storage() if storage is None else storage
    # A tensor that was made in inference mode and one that was not cannot be mixed.
    with torch.inference_mode(tensor.is_inference()):
        like = torch.empty(0, dtype=data.dtype, device=data.device)
        tensor.data = like.set_(storage, data.storage_offset(), data.shape, data.stride())


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return bool(packed_bytes(first).equal(packed_bytes(second).to(first.device)))


def packed_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)
