"""Waiting for a name: for its next version, or for the turn to build it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator

from ._connection import Connection, Reference
from ._errors import InvalidArgumentError, TimeoutError
from ._info import BundleInfo, bundle_info
from ._lease import Lease
from ._protocol import Message, message
from ._recovery import recovering
from ._resource import Resource

_LONGEST_POLL = 30.0


class Claim(Resource):
    """The outcome of `Client.claim`: the name exists, or it is this client's turn to build it.

    The turn ends when the name is published or the claim released. If the name is then still
    absent, the turn of the next client begins.
    """

    bundle: BundleInfo | None
    """The name's current version, if it exists."""

    def __init__(self, connection: Connection, reply: Message) -> None:
        exists = reply.HasField("bundle")
        self.bundle = bundle_info(reply.bundle) if exists else None
        self._reference = Reference(connection, "claim", reply.claim, owned=not exists)

    def __repr__(self) -> str:
        return f"<gpumemd.Claim, {'granted' if self.granted else 'not needed'}>"

    def __bool__(self) -> bool:
        return self.granted

    @property
    def granted(self) -> bool:
        """Whether this client was given the turn. It is also the claim's truth value."""
        return self.bundle is None

    def release(self) -> None:
        """Ends the turn now. Repeating it is harmless."""
        self._reference.end(message("DropClaimRequest", claim=self._reference.name))


def claim(connection: Connection, name: str, timeout: float | None) -> Claim:
    connection.lease.tidy()  # A claim that was let go of must not be waited for.
    for wait_ms in _polls(connection.lease, timeout):
        reply = _ask(connection, message("ClaimRequest", name=name, wait_ms=wait_ms))
        if reply.WhichOneof("outcome"):
            return Claim(connection, reply)
    raise TimeoutError(f"another client was still building {name!r} after {timeout:g} s")


def wait_for_version(
    connection: Connection, name: str, after_version: int, timeout: float | None
) -> BundleInfo:
    for wait_ms in _polls(connection.lease, timeout):
        request = message(
            "WaitForVersionRequest", name=name, after_version=after_version, wait_ms=wait_ms
        )
        if (reply := _ask(connection, request)).HasField("bundle"):
            return bundle_info(reply.bundle)
    later = f" later than {after_version}" if after_version else ""
    raise TimeoutError(f"{name!r} had no version{later} after {timeout:g} s")


def _ask(connection: Connection, request: Message) -> Message:
    return recovering(connection, functools.partial(connection.lease.call, request))


def _polls(lease: Lease, timeout: float | None) -> Iterator[int]:
    """How many milliseconds each call may wait, well within its deadline. There is at least one."""
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"timeout must not be negative, but is {timeout}")
    left = math.inf if timeout is None else timeout
    deadline = time.monotonic() + left
    while True:
        yield math.ceil(1000 * min(left, lease.options.timeout / 2, _LONGEST_POLL))
        if (left := deadline - time.monotonic()) <= 0:
            return
