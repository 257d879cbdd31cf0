"""Making a bundle from files: the daemon's, or this process's own."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from . import _publish
from ._buffer import allocate
from ._connection import Connection
from ._errors import Error, TimeoutError
from ._formats import Checkpoint
from ._info import LoadResult, bundle_info
from ._lease import Lease
from ._memory import MIB, Bytes
from ._protocol import Message, parse
from ._stop import cancelling
from ._stripes import Progress
from ._tensor import Tensor

CHUNK_BYTES = 64 * MIB
"""An upload holds two of these: one is read while the other is sent."""


def load(lease: Lease, request: Message, progress: Progress | None) -> LoadResult:
    """Has the daemon read its files."""

    def receive(stub: Any, **options: object) -> LoadResult:
        call = stub(request.SerializeToString(), **options)
        done = 0
        with cancelling(call):
            for reply in _while_moving(call, lease.options.timeout):
                finished = reply.HasField("bundle")
                done = max(done, reply.done_bytes)  # The daemon may pass over the files again.
                if progress and (finished or done < reply.total_bytes):
                    progress(reply.total_bytes if finished else done, reply.total_bytes)
                if finished:
                    return LoadResult(bundle=bundle_info(reply.bundle), reused=reply.reused)
        raise Error("the daemon ended the load without a bundle")

    return lease.exchange("Load", receive, timeout=math.inf)


def upload(
    connection: Connection, request: Message, path: Path, progress: Progress | None
) -> LoadResult:
    """Does what `request` asks with files that are here."""
    expected = request.expected_version if request.HasField("expected_version") else None
    _publish.expect_version(connection, request.name, expected)
    with Checkpoint.open(path) as checkpoint:
        total = checkpoint.image_bytes
        buffer = allocate(connection, total, request.device, for_bundle=True)
        try:
            with contextlib.closing(_chunks(checkpoint)) as chunks:
                for offset, chunk in chunks:
                    if progress:
                        progress(offset, total)
                    buffer.upload(chunk, offset=offset)
            checkpoint.expect_unchanged()
            if progress:
                progress(total, total)
            bundle = _publish.publish(
                connection,
                request.name,
                {name: Tensor._trusted(buffer, at) for name, at in checkpoint.tensors.items()},
                metadata=checkpoint.metadata | dict(request.metadata),
                expected_version=expected,
            )
            return LoadResult(bundle=bundle, reused=False)
        finally:
            buffer._reference.drop()


def _chunks(checkpoint: Checkpoint) -> Generator[tuple[int, Bytes], None, None]:
    """The image, with offsets. Each chunk is valid until the next is asked for."""
    total = checkpoint.image_bytes
    scratch = np.empty((2, min(total, CHUNK_BYTES)), np.uint8)

    def read(offset: int) -> Bytes:
        chunk: Bytes = scratch[offset // CHUNK_BYTES % 2, : max(total - offset, 0)]
        checkpoint.read(offset, chunk)
        return chunk

    with ThreadPoolExecutor(1, "gpumemd-load") as reader:
        ahead = reader.submit(read, 0)
        for offset in range(0, total, CHUNK_BYTES):
            chunk, ahead = ahead.result(), reader.submit(read, offset + CHUNK_BYTES)
            yield offset, chunk


def _while_moving(call: Iterator[bytes], patience: float) -> Iterator[Message]:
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
        while not isinstance(arrival := arrivals.get(timeout=patience), Exception | None):
            if arrival.total_bytes:
                where = f"with {arrival.done_bytes} of {arrival.total_bytes} bytes read"
            yield arrival
    except queue.Empty:
        raise TimeoutError(f"the load stood still for {patience:g} s, {where}") from None
    if arrival is not None:
        raise arrival
