"""The socket on which Export's tickets are traded for descriptors; see ExportResponse."""

from __future__ import annotations

import array
import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Callable, Iterator

from . import _errors as errors
from ._address import connect_unix
from ._janitor import on_collection

_PACKET_BYTES = 4096
_ANCILLARY_BYTES = socket.CMSG_SPACE(128 * array.array("i").itemsize)


class DescriptorSocket:
    """Thread-safe. Closes when collected, which releases all its tickets."""

    def __init__(self, grpc_path: str, timeout: float) -> None:
        try:
            self._socket = connect_unix(f"{grpc_path}.fd", socket.SOCK_SEQPACKET, timeout)
        except (errors.UnreachableError, errors.InvalidArgumentError) as error:
            raise errors.NotLocalError(
                "mapping needs the daemon's descriptor socket, so share the socket's whole "
                f"directory with containers: {error}"
            ) from None
        self._lock = threading.Lock()
        self.usable = True
        """False once a reply was left unread. The socket is then only good for releasing."""
        on_collection(self, self._socket.close)
        _sockets.add(self._socket)

    def trade(self, ticket: str, count: int, use: Callable[[int], None]) -> None:
        """Lends `use` each of the ticket's `count` descriptors, with few open at a time."""
        with self._lock:
            if not self.usable:
                raise errors.UnreachableError("the descriptor socket has stopped answering")
            with self._request(f"map {ticket}"):
                while True:
                    with self._reply() as descriptors:
                        for descriptor in descriptors:
                            use(descriptor)
                    count -= len(descriptors)
                    if count <= 0:
                        return

    def release(self, ticket: str) -> None:
        """Never fails: a ticket that the daemon does not know is as good as released."""
        with contextlib.suppress(errors.Error), self._lock, self._request(f"release {ticket}"):
            self._socket.recv(_PACKET_BYTES)

    @contextlib.contextmanager
    def _request(self, text: str) -> Iterator[None]:
        """Sends `text`. The block reads the reply."""
        try:
            with _translating():
                self._socket.send(text.encode(), socket.MSG_NOSIGNAL)
                yield
        except BaseException:
            self.usable = False
            raise

    @contextlib.contextmanager
    def _reply(self) -> Iterator[list[int]]:
        packet, ancillary, flags, _ = self._socket.recvmsg(
            _PACKET_BYTES, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC
        )
        descriptors = [
            descriptor
            for level, kind, data in ancillary
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS)
            for descriptor in array.array("i", data)
        ]
        try:
            match packet.decode(errors="replace").split(" ", 2):
                case ["ok"] if flags & socket.MSG_CTRUNC:
                    raise errors.OperatingSystemError(
                        "the daemon's descriptors did not arrive: this process has too many files "
                        "open, or may not receive any"
                    )
                case ["ok"]:
                    yield descriptors
                case ["error", reason, text]:
                    raise errors.error_for(reason, text)
                case _:
                    raise errors.UnreachableError("the daemon closed its descriptor socket")
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except errors.Error:
        raise
    except TimeoutError as error:
        text = "the descriptor socket did not answer within the client's timeout"
        raise errors.in_place_of(error, errors.TimeoutError(text)) from None
    except OSError as error:
        text = f"the descriptor socket failed: {error}"
        raise errors.in_place_of(error, errors.UnreachableError(text)) from None


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """Otherwise a child would keep its parent's mappings charged after the parent has gone."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)
