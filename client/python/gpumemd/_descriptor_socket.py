"""The socket on which Export's tickets are traded for descriptors; see ExportResponse."""

from __future__ import annotations

import array
import contextlib
import fcntl
import io
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterator

from . import _errors as errors
from ._address import connect_unix
from ._janitor import on_collection
from ._protocol import Message

_PACKET_BYTES = 4096
_ANCILLARY_BYTES = socket.CMSG_SPACE(128 * array.array("i").itemsize)
_F_OFD_SETLK = 37  # Not every build of Python has the name.
_FLOCK = struct.Struct("hhqqi4x")


class DescriptorSocket:
    """Thread-safe. Closes when collected, which releases all its tickets.

    For each ticket it holds the lock that tells a restarted daemon of the mapping, so it must live
    as long as its mappings do, even when its own daemon has gone.
    """

    def __init__(self, grpc_path: str, timeout: float) -> None:
        self._path, self._timeout = f"{grpc_path}.fd", timeout
        self._files = contextlib.ExitStack()
        on_collection(self, self._files.close)
        try:
            self._connect()
        except (errors.UnreachableError, errors.InvalidArgumentError) as error:
            raise errors.NotLocalError(
                "mapping needs the daemon's descriptor socket, so share the socket's whole "
                f"directory with containers: {error}"
            ) from None
        self._lock = threading.Lock()  # Guards what follows, and the socket.
        self._accepted = False  # Whether the daemon has traded a ticket on this connection.
        self._lock_file: io.FileIO | None = None
        # By lock offset. The daemon may reuse that of a cancelled ticket before `release` comes.
        self._tickets: dict[int, str] = {}

    def trade(self, export: Message, use: Callable[[int], None]) -> None:
        """Lends `use` the descriptor of each of an ExportResponse's blocks, few open at a time."""
        with self._lock:
            if not self.usable:
                raise errors.UnreachableError("the descriptor socket has stopped answering")
            try:
                self._trade(export, use)
            except errors.UnreachableError:
                if self._accepted:
                    raise
                # The daemon hangs up on a connection that is slow to show its first ticket.
                self._socket.close()
                self._connect()
                self._trade(export, use)

    def release(self, ticket: str, lock_offset: int) -> None:
        """Never fails: a ticket that the daemon does not know is as good as released."""
        with self._lock:
            if self._tickets.get(lock_offset) == ticket:
                del self._tickets[lock_offset]
                with contextlib.suppress(errors.Error):
                    self._set_lock(fcntl.F_UNLCK, lock_offset)
            with contextlib.suppress(errors.Error), self._request(f"release {ticket}"):
                self._socket.recv(_PACKET_BYTES)

    def _connect(self) -> None:
        self._socket = connect_unix(self._path, socket.SOCK_SEQPACKET, self._timeout)
        self._own(self._socket)
        self.usable = True
        """False once a reply was left unread. The socket is then only good for releasing."""

    def _own(self, file: socket.socket | io.FileIO) -> None:
        self._files.callback(file.close)
        _files.add(file)

    def _trade(self, export: Message, use: Callable[[int], None]) -> None:
        if export.lock_offset:
            if self._lock_file is None:
                with self._request(f"locks {export.ticket}"), self._reply() as descriptors:
                    self._lock_file = io.FileIO(descriptors.pop())
                    self._own(self._lock_file)
            self._tickets[export.lock_offset] = export.ticket
            self._set_lock(fcntl.F_RDLCK, export.lock_offset)
        count = len(export.blocks)
        with self._request(f"map {export.ticket}"):
            while True:
                with self._reply() as descriptors:
                    self._accepted = True
                    for descriptor in descriptors:
                        use(descriptor)
                count -= len(descriptors)
                if count <= 0:
                    return

    def _set_lock(self, kind: int, offset: int) -> None:
        assert self._lock_file is not None
        try:
            fcntl.fcntl(self._lock_file, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))
        except OSError as error:
            raise errors.OperatingSystemError(
                f"cannot lock byte {offset} of the daemon's lock file for a mapping: {error}"
            ) from None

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


_files: weakref.WeakSet[socket.socket | io.FileIO] = weakref.WeakSet()


def _close_inherited() -> None:
    """Otherwise a child would keep its parent's mappings charged after the parent has gone.

    The locks are the parent's too, so the child must not unlock them.
    """
    for inherited in _files:
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)
