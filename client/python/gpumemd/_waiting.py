"""Waiting for a name: for another version, or for the turn to build it."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from ._bundle import Bundle, open_bundle
from ._connection import Connection
from ._errors import BadFileError, InvalidArgumentError, TimeoutError, UnknownBundleError
from ._info import BundleInfo, bundle_info
from ._interrupts import defers_ctrl_c
from ._protocol import Message, message
from ._resource import Resource

_T = TypeVar("_T")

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
        self._reference = connection.reference("claim", reply.claim, owned=not exists)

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
    def adopt(reply: Message) -> Claim | None:
        return Claim(connection, reply) if reply.WhichOneof("outcome") else None

    lease = connection.lease
    lease.flush_releases()  # A claim that was let go of must not be waited for.
    request = message("ClaimRequest", name=name)
    if (outcome := _poll(connection, request, timeout, lambda: lease.make(request, adopt))) is None:
        raise TimeoutError(f"another client was still building {name!r} after {timeout:g} s")
    return outcome


def open_or_claim(connection: Connection, name: str, timeout: float | None) -> Bundle | Claim:
    """The bundle, or a granted claim. Opening comes first, as read-only credentials may do it."""
    deadline = _deadline(timeout)
    while True:
        try:
            return connection.recovering(lambda: open_bundle(connection, name), deadline)
        except (UnknownBundleError, BadFileError) as error:
            # A damaged bundle without a source has lost its name, so it is built again.
            damage = error if isinstance(error, BadFileError) else None
        if turn := claim(connection, name, timeout):
            return turn
        if damage:
            raise damage


def wait_for_version(
    connection: Connection, name: str, after_version: int, timeout: float | None
) -> BundleInfo:
    def ask() -> BundleInfo | None:
        reply = connection.lease.call(request)
        return bundle_info(reply.bundle) if reply.HasField("bundle") else None

    request = message("WaitForVersionRequest", name=name, after_version=after_version)
    if (found := _poll(connection, request, timeout, ask)) is None:
        other = f" other than {after_version}" if after_version else ""
        raise TimeoutError(f"{name!r} had no version{other} after {timeout:g} s")
    return found


def _poll(
    connection: Connection, request: Message, timeout: float | None, ask: Callable[[], _T | None]
) -> _T | None:
    """The first answer of `ask`, which sends `request`; None after `timeout`. Asks at least once.

    Each time, `request` is set to be answered well within a call's deadline.
    """
    deadline = _deadline(timeout)
    longest = min(connection.lease.options.timeout / 2, _LONGEST_POLL)

    def poll(most: float) -> _T | None:
        request.wait_ms = math.ceil(1000 * min(max(deadline - time.monotonic(), 0), most))
        return ask()

    @defers_ctrl_c
    def poll_in_turn() -> _T | None:
        """Only so many threads wait in the daemon. The others wait here, and ask now and then."""
        if not connection.long_polls.acquire(timeout=min(deadline - time.monotonic(), 0.25)):
            return poll(0)
        try:
            return poll(longest)
        finally:
            connection.long_polls.release()

    while (answer := connection.recovering(poll_in_turn, deadline)) is None:
        if time.monotonic() >= deadline:
            break
    return answer


def _deadline(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"timeout must not be negative, but is {timeout}")
    return time.monotonic() + (math.inf if timeout is None else timeout)
