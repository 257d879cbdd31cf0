"""Uploads and downloads, by the fastest path available: shared memory, one call, or stripes."""

import weakref
from dataclasses import dataclass

import numpy as np

from . import _core, _grpc_transfer, _requests
from ._core import INLINE_BYTES
from ._errors import UnsupportedError
from ._grpc_transfer import Span
from ._info import TransferPath
from ._lease import Lease
from ._memory import Array, Bytes, address_of, bytes_of, writable
from ._protocol import Message
from ._resource import Reference
from ._stripes import Progress


@dataclass(frozen=True, eq=False)
class Pin:
    """A mapped pinned buffer. Its arrays keep this alive, and so its handle and its mapping."""

    reference: Reference
    addresses: range
    mapping: object


class Transfers:
    """Thread-safe. Arrays must be contiguous. The caller reports completion to `progress`."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self.pins: set[weakref.ref[Pin]] = set()

    def add_pin(self, pin: Pin) -> None:
        self.pins.add(weakref.ref(pin, self.pins.discard))

    def path(self) -> TransferPath:
        self._lease.transport.check_usable()
        try:
            self._lease.cleanup.run(self._lease.session.expect_staging)  # Interruptibly.
        except UnsupportedError as obstacle:
            return TransferPath(kind="grpc", cause=str(obstacle))
        return TransferPath(
            kind="shared_memory", cause="the daemon is local and lends pinned memory"
        )

    def upload(self, span: Span, data: Array, progress: Progress | None) -> None:
        if self._move_locally(True, span, data, progress):
            return
        if span.size > INLINE_BYTES:
            _grpc_transfer.upload(self._lease, span, bytes_of(data).__getitem__, progress)
        else:
            request = _requests.upload(span.handle, data.tobytes(), span.offset, span.stream)
            self._run_inline(upload=request)

    def download(self, span: Span, out: Array | bytes, progress: Progress | None) -> None:
        """`out` may be new `bytes` that nobody else has seen."""
        if self._move_locally(False, span, out, progress):
            return
        target = writable(out) if isinstance(out, bytes) else bytes_of(out)
        if span.size > INLINE_BYTES:
            _grpc_transfer.download(self._lease, span, target, progress)
        else:
            target.data[:] = self._run_inline(download=_requests.span(*span)).download.data

    def fill(self, span: Span, checkpoint: _core.Checkpoint, progress: Progress | None) -> None:
        """Uploads a checkpoint's image, of which little is in memory at any time."""

        def read(part: slice) -> Bytes:
            data = np.empty(part.stop - part.start, np.uint8)
            checkpoint.read(part.start, address_of(data), data.size)
            return data

        if not self._move_locally(True, span, checkpoint, progress):
            _grpc_transfer.upload(self._lease, span, read, progress)

    def _move_locally(
        self,
        is_upload: bool,
        span: Span,
        local: Array | bytes | _core.Checkpoint,
        progress: Progress | None,
    ) -> bool:
        self._lease.transport.check_usable()
        pinned = None
        if self.pins and isinstance(local, np.ndarray) and span.size:
            pinned = self._find_pinned(_core.Imported(local).address, span.size)
        if self._lease.session.transfer(is_upload, *span, progress, pinned or local):
            return True
        if pinned:
            remote = span.handle, span.offset
            to, source = (remote, pinned) if is_upload else (pinned, remote)
            request = _requests.copy(to[0], source[0], to[1], source[1], span.size, None, True)
            request.stream = span.stream or ""
            self._lease.call(request)
        return pinned is not None

    def _find_pinned(self, address: int, size: int) -> tuple[str, int] | None:
        for weak in self.pins.copy():
            if (pin := weak()) and pin.reference.owned and pin.reference.current:
                start, stop = pin.addresses.start, pin.addresses.stop
                if start <= address <= stop - size:
                    return pin.reference.name, address - start
        return None

    def _run_inline(self, **operation: Message) -> Message:
        reply = self._lease.call(_requests.batch(operation))
        _requests.raise_failure(reply)
        return reply.results[0]
