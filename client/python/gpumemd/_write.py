"""Writes that take several calls, of which no bundle may have a part; see Write in memory.proto."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ._lease import Lease
from ._place import Place
from ._protocol import Message, message
from ._requests import batch, raise_failure


class Write:
    """An upload whose parts tile its range. Its first part opens it. Thread-safe.

    The daemon ends it once the parts have covered the range, so leaving the `with` block makes a
    call only after a failure or a repeated part. No part may be in flight by then.
    """

    def __init__(self, lease: Lease, place: Place, size: int) -> None:
        self.place = place
        self._lease = lease
        self._whole = _whole(lease, range(place.offset, place.offset + size))
        self._sent: list[int] = []

    def __enter__(self) -> Write:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure:
            if self._sent:
                self._lease.drop("write", self._whole.id, self._lease.generation)
        elif sum(self._sent) > self._whole.size_bytes:
            with _ending_on_failure(self._lease, [self._whole]):
                self._lease.end("write", self._whole.id)

    def part(self, size: int) -> Message:
        """The `part_of` field for one attempt at writing `size` of its bytes."""
        self._sent.append(size)
        return self._whole


@contextlib.contextmanager
def one_write(lease: Lease, spans: Sequence[tuple[str, range]]) -> Iterator[None]:
    """Keeps the bytes that each handle is paired with from being published during the block."""
    writes = [(handle, _whole(lease, span)) for handle, span in spans if span]
    with _ending_on_failure(lease, [write for _, write in writes]):
        _run(lease, [{"begin_write": {"handle": to, "write": write}} for to, write in writes])
        yield
        _run(lease, [{"end_write": {"write": write.id}} for _, write in writes])


def _whole(lease: Lease, span: range) -> Message:
    return message("Write", id=next(lease.write_ids), offset_bytes=span.start, size_bytes=len(span))


@contextlib.contextmanager
def _ending_on_failure(lease: Lease, writes: Sequence[Message]) -> Iterator[None]:
    """Does not wait, as the failure may be that the daemon does not answer."""
    try:
        yield
    except BaseException:
        for write in writes:
            lease.drop("write", write.id, lease.generation)
        raise


def _run(lease: Lease, operations: Sequence[dict[str, object]]) -> None:
    most = lease.info.limits.batch_operations
    for start in range(0, len(operations), most):
        raise_failure(lease.call(batch(*operations[start : start + most])))
