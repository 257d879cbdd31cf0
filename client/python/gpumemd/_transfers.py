"""Uploads and downloads, by the fastest way that is open: the core's, one call, or stripes."""

import weakref
from dataclasses import dataclass

import numpy as np

from . import _core, _grpc_transfer, _requests
from ._core import INLINE_BYTES
from ._errors import UnsupportedError
from ._grpc_transfer import Span
from ._info import TransferPath
from ._lease import Lease
from ._memory import Array, Bytes, address_of, bytes_of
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
        self._pins: set[weakref.ref[Pin]] = set()

    def add_pin(self, pin: Pin) -> None:
        self._pins.add(weakref.ref(pin, self._pins.discard))

    def path(self) -> TransferPath:
        self._lease.transport.check_usable()
        try:
            self._lease.cleanup.run(self._lease.session.expect_staging)  # For Ctrl-C.
        except UnsupportedError as obstacle:
            return TransferPath(kind="grpc", cause=str(obstacle))
        return TransferPath(
            kind="shared_memory", cause="the daemon is local and lends pinned memory"
        )

    def upload(self, span: Span, data: Array, progress: Progress | None) -> None:
        if self._move_locally(span, data, progress, is_upload=True):
            return
        if span.size > INLINE_BYTES:
            _grpc_transfer.upload(self._lease, span, bytes_of(data).__getitem__, progress)
        else:
            request = _requests.upload(span.handle, data.tobytes(), span.offset, span.stream)
            self._run_inline(upload=request)

    def download(self, span: Span, out: Array, progress: Progress | None) -> None:
        if self._move_locally(span, out, progress, is_upload=False):
            return
        if span.size > INLINE_BYTES:
            _grpc_transfer.download(self._lease, span, bytes_of(out), progress)
        else:
            bytes_of(out).data[:] = self._run_inline(download=_requests.span(*span)).download.data

    def fill(self, span: Span, checkpoint: _core.Checkpoint, progress: Progress | None) -> None:
        """Uploads a checkpoint's image, of which little is in memory at any time."""

        def read(part: slice) -> Bytes:
            data = np.empty(part.stop - part.start, np.uint8)
            checkpoint.read(part.start, address_of(data), data.size)
            return data

        if not self._move_locally(span, checkpoint, progress, is_upload=True):
            _grpc_transfer.upload(self._lease, span, read, progress)

    def _move_locally(
        self,
        span: Span,
        local: Array | _core.Checkpoint,
        progress: Progress | None,
        *,
        is_upload: bool,
    ) -> bool:
        if span.size < _core.SMALLEST_STAGED_BYTES and not self._pins:
            return False  # Asking the core would slow a small call.
        lease = self._lease
        lease.transport.check_usable()
        write = next(lease.write_ids)
        transfer = lease.session.transfer
        try:
            if isinstance(local, _core.Checkpoint):
                return transfer(is_upload, *span, write, progress, checkpoint=local)
            address = _core.Imported(local).address  # With cold caches, faster than address_of.
            pinned = self._find_pinned(address, span.size) if self._pins else None
            return transfer(is_upload, *span, write, progress, address, pinned)
        except BaseException:
            if is_upload:
                lease.drop("write", write, lease.generation)
            raise

    def _find_pinned(self, address: int, size: int) -> tuple[str, int] | None:
        for weak in self._pins.copy():
            if (pin := weak()) and pin.reference.owned and pin.reference.current:
                start, stop = pin.addresses.start, pin.addresses.stop
                if start <= address <= stop - size:
                    return pin.reference.name, address - start
        return None

    def _run_inline(self, **operation: Message) -> Message:
        reply = self._lease.call(_requests.batch(operation))
        _requests.raise_failure(reply)
        return reply.results[0]
