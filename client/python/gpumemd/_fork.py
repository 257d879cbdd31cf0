"""Keeping a forked child away from the gRPC channels that it shares with its parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import weakref
from pathlib import Path
from typing import Protocol

from ._errors import ForkedError

_libc = ctypes.CDLL(None)


class _Channels(Protocol):
    closed: bool


class ForkGuard:
    """Is told of a fork for as long as `owner`, which has the channels, lives."""

    def __init__(self, owner: _Channels) -> None:
        self._process = os.getpid()
        self._peer_name: bytes | None = None
        _guards[owner] = self

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, even of a fork that Python was not told of."""
        return self._process != os.getpid()

    def watch_peer_of(self, probe: socket.socket) -> None:
        """A child will drop its sockets to that peer, or it would keep a dead parent's lease."""
        # The daemon's own name for its socket, which differs from ours in a container.
        self._peer_name = _peer_name(probe.fileno())

    def check(self) -> None:
        if self.inherited:
            raise ForkedError(
                f"this process was forked from {self._process}, which had a client open, and gRPC "
                "does not survive a fork; use multiprocessing's 'spawn' start method, connect in "
                "the child, and retain the handles that it needs"
            )

    def _drop_sockets(self) -> None:
        if self._peer_name is None:
            return
        with contextlib.suppress(OSError), Path(os.devnull).open("rb") as nothing:
            for entry in list(Path("/proc/self/fd").iterdir()):
                descriptor = int(entry.name)
                # gRPC does not tell which sockets are its own, and still thinks that it owns them.
                if _peer_name(descriptor) == self._peer_name:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


_guards: weakref.WeakKeyDictionary[_Channels, ForkGuard] = weakref.WeakKeyDictionary()
_open_at_fork: list[ForkGuard] = []


def check_no_client_inherited() -> None:
    """Even a new channel is no good in a process that was forked while one was open."""
    for guard in _open_at_fork:
        guard.check()


def _peer_name(descriptor: int) -> bytes | None:
    """Through libc, as wrapping the descriptor in a `socket` could change its blocking mode."""
    name = ctypes.create_string_buffer(128)
    size = ctypes.c_uint(len(name))
    if _libc.getpeername(descriptor, name, ctypes.byref(size)) != 0:
        return None
    return name.raw[: size.value]


def _abandon_inherited() -> None:
    """A child shares its parent's sockets, so gRPC's destructors must never run there."""
    for owner, guard in _guards.items():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # Outlasts even finalization.
        if not owner.closed:
            _open_at_fork.append(guard)
            guard._drop_sockets()


os.register_at_fork(after_in_child=_abandon_inherited)
