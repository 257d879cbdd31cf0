"""One active engine among several, also across a restart of the daemon.

The active one has the daemon's claim to a name that is never published, and the others wait for
it. Since a restart forgets claims, it also holds a lock on the folder of the daemon's socket, which
the kernel keeps exactly as long as the process lives. Whoever gets the claim looks for that lock.
"""

import contextlib
import fcntl
import os
import struct
import threading
import time
from pathlib import Path

from .._client import Client
from .._errors import Error, InvalidArgumentError, TimeoutError
from .._identity import fingerprint
from .._waiting import Claim

_FLOCK = struct.Struct("hhqqi4x")
_POLL_SECONDS = 0.005
_CHECK_SECONDS = 0.2
_EXIT_SECONDS = 2.0  # A dying process may lose its claim this long before its lock.


class Election:
    def __init__(self, client: Client, group: str) -> None:
        self._client, self._name = client, f"active/{group}"
        folder = Path(client.address.removeprefix("unix:")).parent
        self._lock = _FolderLock(folder, int(fingerprint(client.info.tenant, group)[:15], 16))

    def win(self, timeout: float | None) -> bool:
        """Waits until this process is the active one, which it stays for as long as it lives."""
        while True:
            try:
                claim = self._claim(timeout)
            except TimeoutError:
                return False
            deadline = time.monotonic() + (_EXIT_SECONDS if timeout is None else timeout)
            while not (has_lock := self._lock.acquire()) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if has_lock:
                threading.Thread(target=self._defend, args=(claim,), daemon=True).start()
                return True
            with contextlib.suppress(Error):
                claim.release()  # The active one is alive, and wants its claim back.
            if timeout is not None:
                return False

    def _claim(self, timeout: float | None) -> Claim:
        if not (claim := self._client.claim(self._name, timeout=timeout)):
            raise InvalidArgumentError(f"{self._name!r} is needed to elect an engine; unpublish it")
        return claim

    def _defend(self, claim: Claim) -> None:
        """Takes the claim again from each new daemon, and locks each new folder."""
        instance = self._client.info.instance
        while True:
            time.sleep(_CHECK_SECONDS)
            with contextlib.suppress(Error, OSError):
                self._lock.extend()
                self._client.reconnect(timeout=0)
                if self._client.info.instance != instance:
                    claim = self._claim(_CHECK_SECONDS)  # noqa: F841 - it lasts while it is held
                    instance = self._client.info.instance


class _FolderLock:
    """One byte of a folder, which may be mounted read-only and so takes only shared locks.

    It is exclusive all the same: each process locks first and looks for others second.
    """

    def __init__(self, folder: Path, offset: int) -> None:
        self._folder, self._offset = folder, offset
        self._descriptors: dict[tuple[int, int], int] = {}  # Of each folder that has had the path.
        self._open_current()

    def acquire(self) -> bool:
        self.extend()
        if set(self._apply(fcntl.F_OFD_GETLK, fcntl.F_WRLCK)) == {fcntl.F_UNLCK}:
            return True
        self._apply(fcntl.F_OFD_SETLK, fcntl.F_UNLCK)
        return False

    def extend(self) -> None:
        self._open_current()
        self._apply(fcntl.F_OFD_SETLK, fcntl.F_RDLCK)

    def _open_current(self) -> None:
        status = self._folder.stat()
        if (key := (status.st_dev, status.st_ino)) not in self._descriptors:
            self._descriptors[key] = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)

    def _apply(self, command: int, kind: int) -> list[int]:
        request = _FLOCK.pack(kind, os.SEEK_SET, self._offset, 1, 0)
        replies = (fcntl.fcntl(each, command, request) for each in self._descriptors.values())
        return [_FLOCK.unpack(reply)[0] for reply in replies]
