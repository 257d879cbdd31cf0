"""Making a bundle from files: the daemon's, or this process's own."""

import contextlib
import math
import queue
import threading
from collections.abc import Iterator
from typing import Any

from . import _core, _publish
from ._buffer import allocate
from ._connection import Connection
from ._errors import Error, TimeoutError
from ._grpc_transfer import Span
from ._info import LoadResult, bundle_info
from ._layout import Dtype, Layout
from ._lease import Lease
from ._protocol import Message, parse
from ._stop import cancelling
from ._stripes import Progress
from ._tensor import Tensor
from ._transport import FilePath, native_text


def load(lease: Lease, request: Message, progress: Progress | None) -> LoadResult:
    """Has the daemon read its files."""

    def receive(stub: Any, **options: object) -> LoadResult:
        call = stub(request.SerializeToString(), **options)
        done = 0
        with cancelling(call):
            for reply in _replies_until_stalled(call, lease.options.timeout):
                finished = reply.HasField("bundle")
                done = max(done, reply.done_bytes)  # The daemon may pass over the files again.
                if progress and (finished or done < reply.total_bytes):
                    progress(reply.total_bytes if finished else done, reply.total_bytes)
                if finished:
                    return LoadResult(bundle=bundle_info(reply.bundle), reused=reply.reused)
        raise Error("the daemon ended the load without a bundle")

    return lease.exchange("Load", receive, timeout=math.inf)


def upload(
    connection: Connection, request: Message, path: FilePath, progress: Progress | None
) -> LoadResult:
    """Does what `request` asks with files that are here."""
    expected = request.expected_version if request.HasField("expected_version") else None
    _publish.expect_version(connection, request.name, expected)
    with (
        contextlib.closing(_core.Checkpoint(native_text("path", path))) as checkpoint,
        staged(connection, checkpoint, request.device, progress) as tensors,
    ):
        bundle = _publish.publish(
            connection,
            request.name,
            tensors,
            metadata=checkpoint.metadata() | dict(request.metadata),
            files=checkpoint.side_files(),
            expected_version=expected,
        )
    return LoadResult(bundle=bundle, reused=False)


@contextlib.contextmanager
def staged(
    connection: Connection,
    checkpoint: _core.Checkpoint,
    device: str | None,
    progress: Progress | None = None,
) -> Iterator[dict[str, Tensor]]:
    """The checkpoint's tensors in one buffer, which is released after the block."""
    total = checkpoint.size
    buffer = allocate(connection, total, device, for_bundle=True)
    try:
        connection.transfers.fill(Span(buffer.handle, 0, total), checkpoint, progress)
        checkpoint.expect_unchanged()
        if progress:
            progress(total, total)
        yield {name: Tensor._trusted(buffer, at) for name, at in layouts_in(checkpoint).items()}
    finally:
        buffer._reference.drop()


def layouts_in(checkpoint: _core.Checkpoint) -> dict[str, Layout]:
    return {
        name: Layout(Dtype(dtype), (*shape,), (*strides,), offset)
        for name, _, dtype, shape, strides, offset in checkpoint.tensors()
    }


def _replies_until_stalled(call: Iterator[bytes], timeout: float) -> Iterator[Message]:
    """The call's signs of life, unless one is overdue. gRPC has only a deadline for the whole."""
    arrivals: queue.SimpleQueue[Message | Exception | None] = queue.SimpleQueue()

    def pump() -> None:
        try:
            last = None
            for encoded in call:
                reply = parse("LoadResponse", encoded)
                # The daemon repeats itself while its disk does not answer.
                if reply.waiting or reply != last:
                    arrivals.put(last := reply)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    threading.Thread(target=pump, name="gpumemd-load", daemon=True).start()
    where = "before the daemon had opened the files"
    try:
        while not isinstance(arrival := arrivals.get(timeout=timeout), Exception | None):
            if arrival.total_bytes:
                where = f"with {arrival.done_bytes} of {arrival.total_bytes} bytes read"
            yield arrival
    except queue.Empty:
        raise TimeoutError(f"the load stood still for {timeout:g} s, {where}") from None
    if arrival is not None:
        raise arrival
