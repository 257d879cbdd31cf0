"""Large transfers over gRPC, striped across connections."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ._errors import Error
from ._lease import Lease
from ._memory import MIB, Bytes, blank_bytes, round_up
from ._place import Place
from ._protocol import download_payload, message, payload_prefix
from ._stop import cancelling
from ._stripes import Progress, Stripe, move_stripes
from ._write import Write

_MESSAGE_BYTES = 2 * MIB
# A stripe is one call: the unit in which work is shared between connections, and retried.
_SHORTEST_STRIPE = 4 * MIB
_LONGEST_STRIPE = 128 * MIB
_UPLOAD_DATA_FIELD = 2


def upload(lease: Lease, write: Write, data: Bytes, progress: Progress | None) -> None:
    def send(stripe: Stripe, stub: Any, **options: object) -> None:
        header = write.place.after(stripe.offset).fields(stripe.size)
        header["part_of"] = write.part(stripe.size)
        call = stub.future(_upload_messages(header, stripe, data[stripe.span]), **options)
        with cancelling(call, stripe.stop):
            call.result()

    _move(lease, "Upload", send, data.size, progress)


def download(lease: Lease, place: Place, out: Bytes, progress: Progress | None) -> None:
    def receive(stripe: Stripe, stub: Any, **options: object) -> None:
        request = message("DownloadRequest", **place.after(stripe.offset).fields(stripe.size))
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


def _upload_messages(header: dict[str, object], stripe: Stripe, data: Bytes) -> Iterator[bytes]:
    """Encodes UploadRequests by hand: protobuf would copy the data thrice, holding the GIL."""
    fields = message("UploadRequest", header=header).SerializeToString()
    for start in range(0, data.size, _MESSAGE_BYTES):
        part = data[start : start + _MESSAGE_BYTES]
        prefix = fields + payload_prefix(_UPLOAD_DATA_FIELD, part.size)
        encoded, contents = blank_bytes(len(prefix) + part.size)
        contents.data[: len(prefix)] = prefix
        contents[len(prefix) :] = part
        yield encoded
        stripe.moved(start + part.size)
        fields = b""


def _move(
    lease: Lease, method: str, send: Callable[..., None], total: int, progress: Progress | None
) -> None:
    def move(stripe: Stripe) -> None:
        def attempt(stub: Any, **options: object) -> None:
            send(stripe, stub, **options)

        lease.transfer(method, 1 + stripe.worker, attempt, stripe.stop)

    connections = lease.options.connections
    stripes = round_up(total, connections * _LONGEST_STRIPE) // _LONGEST_STRIPE
    move_stripes(
        move,
        total=total,
        stripe_size=max(_SHORTEST_STRIPE, round_up(total // stripes, _MESSAGE_BYTES)),
        workers=connections,
        stall_timeout=lease.options.timeout,
        progress=progress,
    )
