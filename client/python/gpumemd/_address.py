"""Where a daemon listens."""

from __future__ import annotations

import os
import re
import socket
import stat
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

from ._errors import InvalidArgumentError, UnreachableError

_SYSTEM_DIRECTORY = Path("/run/gpumemd")
_SOCKET_NAME = "gpumemd.sock"
_MAX_PATH_BYTES = 107
_HOST_AND_PORT = re.compile(r"(\[[^\]]+\]|[^:/ ]+):([0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    text: str
    path: str | None
    """Of the Unix socket; None for TCP."""

    @classmethod
    def parse(cls, address: str | os.PathLike[str] | None) -> Address:
        if isinstance(address, os.PathLike):
            address = f"unix:{os.fspath(address)}"
        text = address or os.environ.get("GPUMEMD_ADDRESS") or f"unix:{_default_socket()}"
        if text.startswith(("unix:", "/")):
            if path := text.removeprefix("unix:"):
                path = str(Path(path).absolute())
                _check_length(path)
                return cls(f"unix:{path}", path)
        elif (match := _HOST_AND_PORT.fullmatch(text)) and int(match[2]) < 1 << 16:
            return cls(text, None)
        raise InvalidArgumentError(f"{text!r} is not an address; write unix:PATH or HOST:PORT")

    @property
    def is_unix(self) -> bool:
        return self.path is not None

    @property
    def host(self) -> str:
        """Only for TCP, as is `port`."""
        return self.text.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.text.rpartition(":")[2])

    @property
    def grpc_target(self) -> str:
        if self.path is None:
            return f"dns:///{self.text}"
        return f"unix:{urllib.parse.quote(os.fsencode(self.path))}"


def connect_unix(path: str, kind: socket.SocketKind, timeout: float) -> socket.socket:
    """Connects, or says what is wrong with the socket."""
    _check_length(path)
    connection = socket.socket(socket.AF_UNIX, kind)
    connection.settimeout(timeout)
    try:
        connection.connect(path)
    except OSError as error:
        connection.close()
        raise UnreachableError(_explain(path, error)) from None
    return connection


def _explain(path: str, error: OSError) -> str:
    match error:
        case FileNotFoundError():
            return f"there is no socket at {path}; is gpumemd running?"
        case PermissionError():
            return f"user {os.geteuid()} has no permission to use the socket {path}"
        case ConnectionRefusedError() if Path(path).is_socket():
            return f"the socket {path} is stale: its daemon has gone"
        case ConnectionRefusedError():
            return f"{path} is not a socket"
    return f"cannot connect to {path}: {error}"


def _check_length(path: str) -> None:
    if (size := len(os.fsencode(path))) > _MAX_PATH_BYTES:
        raise InvalidArgumentError(
            f"the socket path {path!r} is too long: it has {size} bytes, "
            f"and at most {_MAX_PATH_BYTES} fit"
        )


def _default_socket() -> Path:
    user = os.geteuid()
    own = _SYSTEM_DIRECTORY if user == 0 else Path(f"/tmp/gpumemd-{user}")
    # Anyone can make a directory in /tmp, so one that is not the user's own is never trusted.
    trusted = not own.exists() or _is_own_directory(own)
    if trusted and ((own / _SOCKET_NAME).exists() or not _SYSTEM_DIRECTORY.exists()):
        return own / _SOCKET_NAME
    return _SYSTEM_DIRECTORY / _SOCKET_NAME


def _is_own_directory(path: Path) -> bool:
    info = path.lstat()
    shared = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid() and not shared
