"""Waiting for a name: for its next version, or for the turn to build it."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator

from ._bundle import Bundle
from ._connection import Connection
from ._errors import InvalidArgumentError, TimeoutError, UnknownBundleError
from ._info import BundleInfo, bundle_info
from ._protocol import Message, message
from ._recovery import recovering
from ._resource import Reference, Resource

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
        self._reference.end()


def claim(connection: Connection, name: str, timeout: float | None) -> Claim:
    connection.lease.tidy()  # A claim that was let go of must not be waited for.
    for reply in _polls(connection, message("ClaimRequest", name=name), timeout):
        if reply.WhichOneof("outcome"):
            return Claim(connection, reply)
    raise TimeoutError(f"another client was still building {name!r} after {timeout:g} s")


def open_or_claim(connection: Connection, name: str, timeout: float | None) -> Bundle | Claim:
    """The bundle, or a granted claim. Opening comes first, as read-only credentials may do it."""
    while True:
        with contextlib.suppress(UnknownBundleError):
            return Bundle._open(connection, name)
        if turn := claim(connection, name, timeout):
            return turn


def wait_for_version(
    connection: Connection, name: str, after_version: int, timeout: float | None
) -> BundleInfo:
    request = message("WaitForVersionRequest", name=name, after_version=after_version)
    for reply in _polls(connection, request, timeout):
        if reply.HasField("bundle"):
            return bundle_info(reply.bundle)
    later = f" later than {after_version}" if after_version else ""
    raise TimeoutError(f"{name!r} had no version{later} after {timeout:g} s")


def _polls(connection: Connection, request: Message, timeout: float | None) -> Iterator[Message]:
    """The replies to `request`, which each come well within a call's deadline. At least one."""
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"timeout must not be negative, but is {timeout}")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    longest = min(connection.lease.options.timeout / 2, _LONGEST_POLL)

    def poll() -> Message:
        request.wait_ms = math.ceil(1000 * min(max(deadline - time.monotonic(), 0), longest))
        return connection.lease.call(request)

    while True:
        yield recovering(connection, poll, deadline)
        if time.monotonic() >= deadline:
            return
