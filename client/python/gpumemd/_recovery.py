"""Going on after the daemon has restarted."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable
from typing import TypeVar

from . import _requests
from ._buffer import Buffer
from ._connection import Connection, Origin
from ._errors import OtherDaemonError, ShuttingDownError, UnknownBundleError, UnreachableError
from ._opening import open_tensors

_T = TypeVar("_T")


def reconnect(connection: Connection, timeout: float) -> None:
    """As documented by `Client.reconnect`. What one call leaves undone, the next does."""
    connection.lease.transport.check_usable()
    with connection.reconnecting:
        connection.replace_ended_lease(timeout)
        by_name = collections.defaultdict(list)
        for buffer, origin in connection.remembered():
            if buffer._reference.owned and not buffer._reference.current and not buffer._loss:
                by_name[origin.name].append((buffer, origin))
        for name, buffers in by_name.items():
            _reopen(connection, name, buffers)


def recovering(connection: Connection, action: Callable[[], _T], deadline: float = math.inf) -> _T:
    """Does `action`, which must be safe to repeat, and again whenever a restart comes in its way.

    The daemon is not waited for past `deadline`. A lease that merely ended stays so: an admin may
    have ended it, and the program should know.
    """
    lease = connection.lease
    repeated = False
    while True:
        generation = lease.generation
        try:
            return action()
        except (OtherDaemonError, ShuttingDownError, UnreachableError) as error:
            if isinstance(error, UnreachableError) and not lease.transport.address.is_unix:
                raise  # The transport has waited already.
            reconnect(connection, min(lease.options.reconnect_timeout, deadline - time.monotonic()))
            if repeated and lease.generation == generation:
                raise  # There was no further restart, so a new lease is no cure.
        repeated = True


def _reopen(connection: Connection, name: str, buffers: list[tuple[Buffer, Origin]]) -> None:
    try:
        current = open_tensors(connection, name, lambda opened: opened)
    except UnknownBundleError:
        current = None
    for buffer, origin in buffers:
        if current and current.info.version == origin.version:
            handle = current.tensors[origin.tensor].buffer.handle
            _rebind(buffer, handle)
        else:
            now = f"is now at version {current.info.version}" if current else "is absent"
            buffer._loss = (
                f"version {origin.version} of {name!r} was lost when the daemon restarted or the "
                f"client's lease ended, and the name {now}"
            )


def _rebind(buffer: Buffer, handle: str) -> None:
    stale = buffer._reference
    try:
        request = _requests.retain(handle, 0, None, True)
        buffer._lease.make(request, lambda reply: buffer._bind(reply.buffer))
    except BaseException:
        buffer._reference = stale  # So that the next reconnection tries again.
        raise
