"""The layouts of a tensor's slices and permutations, by NumPy's rules."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from types import EllipsisType
from typing import SupportsIndex, TypeAlias

import numpy as np

from ._errors import InvalidArgumentError
from ._layout import Layout

_Entry: TypeAlias = SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = _Entry | tuple[_Entry, ...]


def index(layout: Layout, key: Index) -> Layout:
    """Basic indexing: integers, slices, one Ellipsis, and None for a new axis."""
    axes = enumerate(zip(layout.shape, layout.strides, strict=True))
    shape, strides, first = [], [], 0
    for entry in _spelled_out(key, len(layout.shape)):
        if entry is None:
            shape.append(1)
            strides.append(0)
            continue
        axis, (extent, stride) = next(axes)
        if isinstance(entry, slice):
            kept = range(extent)[entry]
            shape.append(len(kept))
            strides.append(stride * kept.step if len(kept) > 1 else stride)
            first += kept.start * stride
        elif -extent <= entry < extent:
            first += entry % extent * stride
        else:
            raise IndexError(f"index {entry} is out of range for axis {axis}, of extent {extent}")
    if 0 in shape:
        return Layout.make(layout.dtype, shape, offset=layout.offset)
    if first * layout.dtype.bits % 8:
        raise InvalidArgumentError(f"a view of {layout.dtype.name} must begin at a whole byte")
    offset = layout.offset + first * layout.dtype.bits // 8
    return Layout.make(layout.dtype, shape, strides, offset)


def permute(layout: Layout, axes: Iterable[int]) -> Layout:
    axes, rank = tuple(axes), len(layout.shape)
    order = [find_axis(axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise InvalidArgumentError(f"{axes} does not name each of {rank} axes once")
    shape, strides = ([sizes[axis] for axis in order] for sizes in (layout.shape, layout.strides))
    return Layout.make(layout.dtype, shape, strides, layout.offset)


def find_axis(axis: int, rank: int) -> int:
    """A negative one counts from the end."""
    if not -rank <= operator.index(axis) < rank:
        raise InvalidArgumentError(f"a tensor of rank {rank} has no axis {axis}")
    return operator.index(axis) % rank


def pieces(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts a shape into runs of its row-major order, each of at most `most` elements."""
    axis, inner = len(shape), 1
    while axis and inner * shape[axis - 1] <= most:
        axis -= 1
        inner *= shape[axis]
    if axis == 0:
        yield ()
        return
    step = most // inner
    for outer in itertools.product(*map(range, shape[: axis - 1])):
        for start in range(0, shape[axis - 1], step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, start + step))


def _spelled_out(key: Index, rank: int) -> list[int | slice | None]:
    """With an entry for each axis."""
    given = key if isinstance(key, tuple) else (key,)
    ellipses = [place for place, entry in enumerate(given) if entry is Ellipsis]
    entries = [_checked(entry) for entry in given if not isinstance(entry, EllipsisType)]
    count = sum(entry is not None for entry in entries)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one Ellipsis")
    if count > rank:
        raise IndexError(f"{count} indices are too many for a tensor of rank {rank}")
    place = ellipses[0] if ellipses else len(entries)
    entries[place:place] = [slice(None)] * (rank - count)
    return entries


def _checked(entry: SupportsIndex | slice | None) -> int | slice | None:
    if entry is None or isinstance(entry, slice):
        return entry
    is_mask_or_array = isinstance(entry, bool | np.bool_) or getattr(entry, "ndim", 0) > 0
    if is_mask_or_array or not hasattr(entry, "__index__"):
        raise TypeError(
            f"an index is an integer, a slice, Ellipsis or None, not {type(entry).__name__}"
        )
    return operator.index(entry)
