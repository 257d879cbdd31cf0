"""Writes that take several calls, of which no bundle may have a part; see Write in memory.proto."""

import contextlib
from collections.abc import Iterator, Sequence

from ._lease import Lease
from ._protocol import Message, message
from ._requests import batch, raise_failure


@contextlib.contextmanager
def declared(lease: Lease, spans: Sequence[range]) -> Iterator[list[Message]]:
    """A Write for each span, not yet open. If the block fails, they are ended in the background."""
    writes = [
        message("Write", id=next(lease.write_ids), offset_bytes=span.start, size_bytes=len(span))
        for span in spans
    ]
    try:
        yield writes
    except BaseException:
        for write in writes:
            lease.drop("write", write.id, lease.generation)
        raise


@contextlib.contextmanager
def one_write(lease: Lease, spans: Sequence[tuple[str, range]]) -> Iterator[None]:
    """Keeps the bytes that each handle is paired with from being published during the block."""
    spans = [(handle, span) for handle, span in spans if span]
    with declared(lease, [span for _, span in spans]) as writes:
        pairs = zip(spans, writes, strict=True)
        _run(lease, [{"begin_write": {"handle": to, "write": write}} for (to, _), write in pairs])
        yield
        _run(lease, [{"end_write": {"write": write.id}} for write in writes])


def _run(lease: Lease, operations: Sequence[dict[str, object]]) -> None:
    most = lease.info.limits.batch_operations
    for start in range(0, len(operations), most):
        raise_failure(lease.call(batch(*operations[start : start + most])))
