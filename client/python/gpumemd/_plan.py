"""Copies that change a tensor's layout, cut it, or spread it over devices."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ._buffer import Buffer
from ._connection import Connection
from ._errors import InvalidArgumentError
from ._info import CopyPlanInfo, from_message
from ._protocol import Message, message
from ._resource import Resource
from ._stream import Stream

Labels: TypeAlias = str | Sequence[int]
Shard: TypeAlias = Buffer | tuple[Buffer, int]
"""A buffer, or one and the byte in it at which all indices are zero."""


@dataclass(frozen=True)
class Mode:
    """One dimension of a `CopyLayout`. Strides count elements.

    Index i lies at `i * stride`. With a block size it is in block `b = i // block_size`, which
    lives on shard `b % shard_count` at `b // shard_count * block_stride + i % block_size * stride`.
    The last block may be short. `block_size` counts indices, and has nothing to do with the blocks
    that memory is made of.
    """

    extent: int
    stride: int
    _: dataclasses.KW_ONLY
    shard_count: int = 1
    block_size: int = 0
    block_stride: int = 0


@dataclass(frozen=True)
class CopyLayout:
    """How a tensor's elements lie in its shards, which form a grid with one axis for each mode."""

    element_bytes: int
    """1, 2, 4, 8 or 16."""
    modes: Sequence[Mode]
    devices: Sequence[str]
    """One for each shard: the grid in row-major order, and again for each further replica."""
    _: dataclasses.KW_ONLY
    replicas: int = 1


class CopyPlan(Resource):
    """A copy between two layouts, checked once and run any number of times. Thread-safe.

    Made by `Client.create_copy_plan`.
    """

    def __init__(self, connection: Connection, created: Message) -> None:
        self._lease = connection.lease
        self._reference = connection.reference("plan", created.plan)
        self._info = from_message(CopyPlanInfo, created)

    def __repr__(self) -> str:
        return f"<gpumemd.CopyPlan on {', '.join(self._info.devices)}>"

    @property
    def info(self) -> CopyPlanInfo:
        return self._info

    def run(
        self,
        destination: Iterable[Shard],
        source: Iterable[Shard],
        *,
        streams: Iterable[Stream] = (),
        wait: bool = False,
    ) -> None:
        """Queues the copy, and with `wait` returns only when it is done.

        Whatever is refused is refused before any byte moves.

        Args:
            destination, source: One shard for each of the layout's devices: a buffer, or a buffer
                and the byte in it at which all indices are zero.
            streams: One on each of `info.devices`, in place of the default streams.
        """
        self._lease.call(run_request(self._reference.name, destination, source, streams, wait))

    def release(self) -> None:
        """Destroys the plan now; its queued runs still finish. Repeating it is harmless."""
        self._reference.end()


def create_request(
    destination: CopyLayout,
    source: CopyLayout,
    destination_labels: Labels | None = None,
    source_labels: Labels | None = None,
) -> Message:
    if isinstance(destination_labels, str) or isinstance(source_labels, str):
        _check_letters(destination_labels, source_labels)
    return message(
        "CreateCopyPlanRequest",
        destination=_layout(destination),
        source=_layout(source),
        destination_labels=_numbers(destination_labels, destination),
        source_labels=_numbers(source_labels, source),
    )


def run_request(
    plan: str,
    destination: Iterable[Any],
    source: Iterable[Any],
    streams: Iterable[Stream],
    wait: bool,
    name: Callable[[Any], str] = lambda buffer: buffer.handle,
) -> Message:
    def shards(given: Iterable[Any]) -> list[Message]:
        pairs = (shard if isinstance(shard, tuple) else (shard, 0) for shard in given)
        return [message("Shard", handle=name(buffer), offset_bytes=at) for buffer, at in pairs]

    return message(
        "RunCopyPlanRequest",
        plan=plan,
        destination=shards(destination),
        source=shards(source),
        streams=[stream.id for stream in streams],
        wait=wait,
    )


def _layout(layout: CopyLayout) -> Message:
    if isinstance(layout.devices, str):
        raise TypeError(f"devices takes one name for each shard: write [{layout.devices!r}]")
    return message(
        "CopyLayout",
        element_bytes=layout.element_bytes,
        modes=[vars(mode) for mode in layout.modes],
        replicas=layout.replicas,
        devices=layout.devices,
    )


def _numbers(labels: Labels | None, layout: CopyLayout) -> Iterable[int]:
    if labels is None:
        return range(len(layout.modes))
    return map(ord, labels) if isinstance(labels, str) else labels


def _check_letters(destination: Labels | None, source: Labels | None) -> None:
    """The daemon would speak of them as numbers."""
    ours, theirs = (sorted(map(str, labels or ())) for labels in (destination, source))
    if ours != theirs or len(set(ours)) < len(ours):
        raise InvalidArgumentError(
            f"the labels {destination!r} and {source!r} do not pair up: "
            "each must be once in the destination's and once in the source's"
        )
