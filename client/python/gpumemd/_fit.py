"""Whether a bundle can take the addresses of one that is mapped."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from ._blocks import Block, gpu_of
from ._errors import LayoutMismatchError
from ._layout import ALIGNMENT, Layout
from ._mapper import Region, Targets
from ._memory import MIB
from ._protocol import Message

if TYPE_CHECKING:
    from ._bundle import Bundle

Places: TypeAlias = dict[str, tuple[Region, Layout]]
"""Where each of a mapped bundle's tensors lies."""

_SHARED_BLOCK_BYTES = 2 * MIB
_ADVICE = "versions fit each other if they were loaded from like files, or published alike"


def check_tensors(places: Places, bundle: Bundle) -> None:
    for name, (_, old) in places.items():
        if name not in bundle:
            _refuse(bundle, f"it lacks the tensor {name!r}")
        new = bundle[name]._layout
        if (new.dtype, new.shape, new.strides) != (old.dtype, old.shape, old.strides):
            _refuse(bundle, f"its tensor {name!r} is {new}, not {old}")
    for name in bundle.keys() - places.keys():
        _refuse(bundle, f"it has the further tensor {name!r}")


def wanted_offsets(places: Places, bundle: Bundle, handles: list[str]) -> dict[int, int]:
    """ExportRequest's field: for each handle that is to have a small block to itself, its place."""
    occupants: dict[Block, set[str]] = collections.defaultdict(set)
    offsets: dict[str, set[int]] = collections.defaultdict(set)
    unfit: set[str] = set()
    for name, (region, layout) in places.items():
        if (block := region.block) and block.size == _SHARED_BLOCK_BYTES and layout.nbytes:
            tensor = bundle[name]
            handle = tensor.buffer.handle
            offset = region.address - block.address + layout.offset - tensor.offset
            occupants[block].add(handle)
            offsets[handle].add(offset)
            if offset % ALIGNMENT or not 0 <= offset <= block.size - tensor.buffer.size:
                unfit.add(handle)
    unfit.update(*(together for together in occupants.values() if len(together) > 1))
    return {
        index: offsets[handle].pop()
        for index, handle in enumerate(handles)
        if len(offsets[handle]) == 1 and handle not in unfit
    }


def match_blocks(places: Places, bundle: Bundle, handles: list[str], export: Message) -> Targets:
    """The blocks of the mapping that each exported one must become."""
    ranges = dict(zip(handles, export.ranges, strict=True))
    sources: dict[Block, int] = {}
    for name, (region, layout) in places.items():
        if region.block is None or layout.nbytes == 0:
            continue
        tensor, block = bundle[name], region.block
        place = ranges[tensor.buffer.handle]
        if block not in sources:
            _check_block(bundle, name, export.blocks[place.block], block)
        old = region.address - block.address + layout.offset
        new = place.offset_bytes + tensor.offset
        if sources.setdefault(block, place.block) != place.block or new != old:
            _refuse(bundle, f"its tensor {name!r} lies elsewhere in memory; {_ADVICE}")
    targets: list[list[Block]] = [[] for _ in export.blocks]
    for block, index in sources.items():
        targets[index].append(block)
    return targets


def _check_block(bundle: Bundle, name: str, exported: Message, block: Block) -> None:
    if gpu_of(exported) is not block.gpu:
        advice = "; move it back first" if bundle.info.moved else ""
        _refuse(bundle, f"its tensor {name!r} is on {exported.device}, not {block.device}{advice}")
    if exported.size_bytes != block.size:
        _refuse(
            bundle,
            f"its tensor {name!r} is in a block of {exported.size_bytes} bytes, not {block.size}; "
            f"{_ADVICE}",
        )


def _refuse(bundle: Bundle, cause: str) -> NoReturn:
    raise LayoutMismatchError(
        f"version {bundle.info.version} of {bundle.info.name!r} cannot take this mapping's "
        f"addresses: {cause}"
    )
