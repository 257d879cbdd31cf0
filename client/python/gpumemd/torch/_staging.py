"""Copying PyTorch's tensors into fresh buffers of the daemon's, in a given layout."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping

import torch

from .._buffer import Buffer, allocate
from .._bundle import Bundle
from .._client import Client
from .._data import identity
from .._layout import ALIGNMENT, Layout
from .._memory import round_up
from .._tensor import Tensor
from ._storage import PLAIN_FLOATS, layout_of, tensor_in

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
        mapped = (torch.from_dlpack(buffer.map(writable=True)) for buffer in buffers)
        _copy(list(mapped), arrangement, tensors)  # Publishing waits for it, and for the unmapping.
        places = arrangement.places
        yield {name: Tensor._trusted(buffers[n], layout) for name, (n, layout) in places.items()}
    finally:
        for buffer in buffers:
            buffer._reference.drop()


@torch.no_grad()  # type: ignore[untyped-decorator]
def _copy(
    buffers: list[torch.Tensor], arrangement: Arrangement, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Tensors that are alike in dtypes and devices go in a few kernels."""
    groups = collections.defaultdict(list)
    for name, number, layout in arrangement.distinct:
        target, source = tensor_in(buffers[number].untyped_storage(), layout), tensors[name]
        if 0 in layout.strides:  # PyTorch does not write to an element twice.
            once = tuple(slice(None) if step else slice(1) for step in layout.strides)
            target, source = target[once], source[once]
        if target.dtype == source.dtype and target.dtype in PLAIN_FLOATS:
            # As floats, a GPU would give every NaN the same bits.
            target, source = (
                t.view(_INTEGERS[t.element_size()]) for t in (target, source.resolve_neg())
            )
        groups[number, target.dtype, source.dtype, source.device].append((target, source))
    for (_, to, of, _), pairs in groups.items():
        if {to, of} <= PLAIN_FLOATS or (to == of and to in _INTEGERS.values()):
            torch._foreach_copy_(*zip(*pairs, strict=True))
        else:
            for target, source in pairs:
                target.copy_(source)
