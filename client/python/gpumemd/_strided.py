"""Copies between strided tensors, whole or cut along one axis, as plans that are run once."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import _views
from ._buffer import Buffer, refresh_devices
from ._errors import InvalidArgumentError
from ._layout import Dtype, Layout
from ._plan import CopyLayout, Mode, create_request, run_request
from ._protocol import message
from ._requests import batch, raise_failure
from ._stream import Stream
from ._write import one_write


@dataclass(frozen=True)
class Shards:
    """A tensor as consecutive parts along `axis`, which means nothing if there is one part."""

    parts: Sequence[tuple[Buffer, Layout]]
    axis: int = 0

    @property
    def contiguous(self) -> bool:
        return len(self.parts) == 1 and self.parts[0][1].contiguous

    @property
    def regular(self) -> bool:
        """Whether one CopyLayout describes it: the parts lie alike, and only the last is short."""
        *others, (_, last) = self.parts
        if not others:
            return True
        first = others[0][1]
        return (
            all((each.shape, each.strides) == (first.shape, first.strides) for _, each in others)
            and last.strides == first.strides
            and 0 < last.shape[self.axis] <= first.shape[self.axis]
        )

    def boxes(self) -> Iterator[tuple[Buffer, Layout, list[range]]]:
        """Each part, with the indices of the whole that it holds."""
        start = 0
        for buffer, layout in self.parts:
            box = [range(extent) for extent in layout.shape]
            box[self.axis] = range(start, start + layout.shape[self.axis])
            start = box[self.axis].stop
            yield buffer, layout, box

    def copy_layout(self) -> CopyLayout:
        """It must be regular."""
        first = self.parts[0][1]
        if first.dtype.bits % 8:
            first = Layout.make(Dtype.U8, (first.nbytes,))
        modes = [Mode(*mode) for mode in zip(first.shape, first.strides, strict=True)]
        if len(self.parts) > 1:
            modes[self.axis] = Mode(
                sum(layout.shape[self.axis] for _, layout in self.parts),
                first.strides[self.axis],
                shard_count=len(self.parts),
                block_size=first.shape[self.axis],
            )
        where = [buffer._device for buffer, _ in self.parts]
        return CopyLayout(first.dtype.bits // 8, modes, where)

    def shards(self) -> list[tuple[Buffer, int]]:
        return [(buffer, layout.offset) for buffer, layout in self.parts]

    def as_one_write(self, calls: int) -> contextlib.AbstractContextManager[None]:
        """Keeps it from being published during a block that writes it in that many calls."""
        if calls <= 1:
            return contextlib.nullcontext()
        spans = [(buffer.handle, layout.span) for buffer, layout in self.parts]
        return one_write(self.parts[0][0]._lease, spans)


def copy(
    destination: Shards, source: Shards, *, streams: Sequence[Stream] = (), wait: bool = False
) -> None:
    """Both have the same dtype and shape."""
    lease = destination.parts[0][0]._lease
    refresh_devices(lease, [buffer for buffer, _ in source.parts])  # A bundle may have been moved.
    on_device = _by_device(streams, [buffer for buffer, _ in (*destination.parts, *source.parts)])
    if len(streams) <= 1 and destination.contiguous and source.contiguous:
        (buffer, layout), (origin_buffer, origin_layout) = *destination.parts, *source.parts
        buffer.copy_from(  # Unlike a plan, it lets them overlap.
            origin_buffer,
            offset=layout.offset,
            source_offset=origin_layout.offset,
            size=layout.nbytes,
            stream=next(iter(streams), None),
            wait=wait,
        )
        return
    whole = destination.regular and source.regular
    pairs = [(destination, source)] if whole else list(_pairs(destination, source))
    with destination.as_one_write(len(pairs)):
        for to, origin in pairs:
            layouts = to.copy_layout(), origin.copy_layout()
            devices = dict.fromkeys(device for layout in layouts for device in layout.devices)
            ordered = [on_device[device] for device in devices] if streams else []
            request = batch(
                {"create_copy_plan": create_request(*layouts)},
                {"run_copy_plan": run_request("$0", to.shards(), origin.shards(), ordered, wait)},
                {"destroy_copy_plan": message("DestroyCopyPlanRequest", plan="$0")},
            )
            lease.make(request, raise_failure)


def _by_device(streams: Sequence[Stream], buffers: Sequence[Buffer]) -> dict[str, Stream]:
    given = sorted(stream.device for stream in streams)
    needed = sorted({buffer._device for buffer in buffers})
    if given and given != needed:
        raise InvalidArgumentError(
            f"the copy takes no streams or one on each of {needed}, but they are on {given}"
        )
    return {stream.device: stream for stream in streams}


def _pairs(destination: Shards, source: Shards) -> Iterator[tuple[Shards, Shards]]:
    """What each part of the one has in common with each part of the other."""

    def cut(buffer: Buffer, layout: Layout, box: list[range], wanted: list[range]) -> Shards:
        key = tuple(
            slice(part.start - held.start, part.stop - held.start)
            for part, held in zip(wanted, box, strict=True)
        )
        return Shards([(buffer, _views.index(layout, key))])

    for to, origin in itertools.product(destination.boxes(), source.boxes()):
        common = [
            range(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(to[2], origin[2], strict=True)
        ]
        if all(common):
            yield cut(*to, common), cut(*origin, common)
