"""Large transfers over gRPC, striped across connections."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import _core, _requests, _write
from ._errors import Error
from ._interrupts import defers_ctrl_c
from ._lease import Lease
from ._memory import KIB, MIB, Bytes, round_up, writable
from ._protocol import download_payload, message, payload_prefix
from ._stop import cancelling
from ._stripes import Progress, Stripe, move_stripes

# A stripe is one call: the unit in which work is shared between connections, and retried. It is
# short because gRPC widens its window until a slower receiver would buffer all of a long one. An
# upload's is one message, as grpcio would start two threads for a stream of them.
_SHORTEST_STRIPE = 512 * KIB
_LONGEST_STRIPE = {"Upload": 2 * MIB, "Download": 8 * MIB}
_UPLOAD_DATA_FIELD = 2


class Span(NamedTuple):
    """The daemon's end of a transfer, and the stream whose work comes first."""

    handle: str
    offset: int
    size: int
    stream: str | None = None

    def fields(self, stripe: Stripe) -> dict[str, object]:
        return _requests.span(self.handle, self.offset + stripe.offset, stripe.size, self.stream)


@defers_ctrl_c
def upload(
    lease: Lease, span: Span, read: Callable[[slice], Bytes], progress: Progress | None
) -> None:
    """`read` gives a part of the bytes, on any thread."""
    sent: list[int] = []

    def send(stripe: Stripe, stub: Any, **options: object) -> None:
        sent.append(stripe.size)
        header = span.fields(stripe) | {"part_of": write}
        call = stub(_upload_message(header, read(stripe.span)), **options)
        with cancelling(call, stripe.stop):
            list(call)

    with _write.declared(lease, [range(span.offset, span.offset + span.size)]) as (write,):
        _move(lease, "Upload", send, span.size, progress)
        if sum(sent) > span.size:  # A repeated stripe may have opened the write again.
            lease.end("write", write.id)


@defers_ctrl_c
def download(lease: Lease, span: Span, out: Bytes, progress: Progress | None) -> None:
    def receive(stripe: Stripe, stub: Any, **options: object) -> None:
        request = message("DownloadRequest", **span.fields(stripe))
        call = stub(request.SerializeToString(), **options)
        target, received = out[stripe.span], 0
        with cancelling(call, stripe.stop):
            for encoded in call:
                part = np.frombuffer(download_payload(encoded), np.uint8)
                start, received = received, received + part.size
                if received > stripe.size:
                    break
                target[start:received] = part
                stripe.moved(received)
        if received != stripe.size:
            raise Error(f"the daemon sent {received} bytes in place of {stripe.size}")

    _move(lease, "Download", receive, out.size, progress)


def _upload_message(header: dict[str, object], data: Bytes) -> bytes:
    """Encodes an UploadRequest by hand: protobuf would copy the data thrice, holding the GIL."""
    fields = message("UploadRequest", header=header).SerializeToString()
    prefix = fields + payload_prefix(_UPLOAD_DATA_FIELD, data.size)
    encoded = _core.blank_bytes(len(prefix) + data.size)
    contents = writable(encoded)
    contents.data[: len(prefix)] = prefix
    contents[len(prefix) :] = data
    return encoded


@functools.cache
def _keep_freed_messages() -> None:
    """glibc would give the messages' memory back after each stripe, and fault it in again.

    It stops doing that for sizes up to the largest block that it has seen freed.
    """
    np.empty(30 * MIB, np.uint8)


def _move(
    lease: Lease, method: str, send: Callable[..., None], total: int, progress: Progress | None
) -> None:
    def move(stripe: Stripe) -> None:
        def attempt(stub: Any, **options: object) -> None:
            send(stripe, stub, **options)

        lease.transfer(method, 1 + stripe.worker, attempt, stripe.stop)

    _keep_freed_messages()
    connections = lease.options.connections
    share = round_up(total // connections + 1, _SHORTEST_STRIPE)
    move_stripes(
        move,
        total=total,
        stripe_size=min(share, _LONGEST_STRIPE[method]),
        workers=connections,
        stall_timeout=lease.options.timeout,
        progress=progress,
    )
