"""Copying PyTorch's tensors into fresh buffers of the daemon's, in a given layout."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch

from .._buffer import Buffer, allocate
from .._bundle import Bundle
from .._client import Client
from .._data import identity
from .._layout import ALIGNMENT, Layout
from .._memory import round_up
from .._tensor import Tensor
from ._storage import PLAIN_FLOATS, Geometry, layout_of, torch_dtype

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclasses.dataclass
class Arrangement:
    """Where a bundle's tensors lie. Bundles of one arrangement can take each other's addresses."""

    buffers: list[tuple[str, int]]
    """Each one's device and size."""
    places: dict[str, tuple[int, Layout]]
    """Each tensor's buffer, and its layout there."""

    @functools.cached_property
    def distinct(self) -> list[tuple[str, int, Layout]]:
        """The places, each with the name of one of its tensors."""
        return [(name, *at) for at, name in {at: name for name, at in self.places.items()}.items()]

    @functools.cached_property
    def aliases(self) -> list[tuple[str, str]]:
        """The other tensors, each with the one that stands for it in `distinct`."""
        names = {(number, layout): name for name, number, layout in self.distinct}
        pairs = ((name, names[at]) for name, at in self.places.items() if at[1].nbytes)
        return [(name, other) for name, other in pairs if name != other]

    @functools.cached_property
    def groups(self) -> dict[tuple[int, torch.dtype], list[tuple[str, Geometry]]]:
        """The tensors of `distinct`, by their buffer and dtype."""
        groups = collections.defaultdict(list)
        for name, number, layout in self.distinct:
            groups[number, torch_dtype(layout.dtype)].append((name, Geometry.of(layout)))
        return groups

    @classmethod
    def of(cls, bundle: Bundle) -> Arrangement:
        buffers = dict.fromkeys(tensor.buffer for tensor in bundle.values())
        numbers = {buffer: number for number, buffer in enumerate(buffers)}
        places = {name: (numbers[t.buffer], t._layout) for name, t in bundle.items()}
        return cls([(buffer.device, buffer.size) for buffer in buffers], places)

    @classmethod
    def packing(
        cls, tensors: Mapping[str, torch.Tensor], devices: Mapping[torch.device, str]
    ) -> Arrangement:
        """As a load arranges them: by name, row-major, in one buffer for each of `devices`."""
        targets = list(dict.fromkeys(devices.values()))
        sizes = [0] * len(targets)
        by_identity: dict[Hashable, tuple[int, Layout]] = {}
        places = {}
        for name, tensor in sorted(tensors.items()):
            own = layout_of(name, tensor)
            if (key := identity(tensor)) not in by_identity:
                number = targets.index(devices[tensor.device])
                offset = round_up(sizes[number], ALIGNMENT)
                by_identity[key] = number, Layout.make(own.dtype, own.shape, offset=offset)
                sizes[number] = offset + own.nbytes
            places[name] = by_identity[key]
        return cls(list(zip(targets, sizes, strict=True)), places)


@contextlib.contextmanager
def staged(
    client: Client, arrangement: Arrangement, tensors: Mapping[str, torch.Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Copies that are ready to be published, and whose buffers are released after the block."""
    buffers: list[Buffer] = []
    try:
        for device, size in arrangement.buffers:
            buffers.append(allocate(client._connection, size, device, for_bundle=True))
        _copy(buffers, arrangement, tensors)  # Publishing waits for it, and for the unmapping.
        places = arrangement.places
        yield {name: Tensor._trusted(buffers[n], layout) for name, (n, layout) in places.items()}
    finally:
        for buffer in buffers:
            buffer._reference.drop()


@torch.no_grad()  # type: ignore[untyped-decorator]
def _copy(
    buffers: list[Buffer], arrangement: Arrangement, tensors: Mapping[str, torch.Tensor]
) -> None:
    batches = list(_batches(arrangement, tensors))  # Meanwhile the daemon zeroes the buffers.
    storages = [torch.from_dlpack(each.map(writable=True)).untyped_storage() for each in buffers]
    for number, dtype, places, sources in batches:
        storage = storages[number]
        elements = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        targets = [elements.as_strided(*place) for place in places]
        dtypes = {dtype, sources[0].dtype}
        if dtypes <= PLAIN_FLOATS or (len(dtypes) == 1 and dtype in _INTEGERS.values()):
            torch._foreach_copy_(targets, sources)
        else:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)


class _Batch(NamedTuple):
    """Tensors of one dtype and device that go to one buffer as `dtype`, in a few kernels."""

    buffer: int
    dtype: torch.dtype
    places: list[Geometry]
    sources: list[torch.Tensor]


def _batches(arrangement: Arrangement, tensors: Mapping[str, torch.Tensor]) -> Iterator[_Batch]:
    for (number, dtype), group in arrangement.groups.items():
        alike: dict[Hashable, _Batch] = {}
        for name, place in group:
            source, stored = tensors[name], dtype
            if 0 in place.strides:  # PyTorch does not write to an element twice.
                source = source[tuple(slice(None if step else 1) for step in place.strides)]
                place = place._replace(shape=source.shape)
            if source.dtype == dtype and dtype in PLAIN_FLOATS:
                # As floats, a GPU would give every NaN the same bits.
                stored = _INTEGERS[dtype.itemsize]
                source = source.resolve_neg().view(stored)
            key = stored, source.dtype, source.device
            if (batch := alike.get(key)) is None:
                batch = alike[key] = _Batch(number, stored, [], [])
            batch.places.append(place)
            batch.sources.append(source)
        yield from alike.values()
