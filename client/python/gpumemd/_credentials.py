"""Who a client is, and whom it trusts."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import time
from pathlib import Path
from typing import TypeAlias, TypedDict

from ._address import Address
from ._errors import InvalidArgumentError
from ._tls import Tls

Metadata: TypeAlias = tuple[tuple[str, str], ...]
FilePath: TypeAlias = str | os.PathLike[str]

_TOKEN = re.compile(r"[!-~]{1,4096}")
_REREAD_SECONDS = 1.0
_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(
    ["", "0", "false", "no", "off"], False
)


class CredentialOptions(TypedDict, total=False):
    """Keywords of `connect`, which documents them."""

    token: str | None
    token_file: FilePath | None
    tls: bool | None
    ca: FilePath | None
    cert: FilePath | None
    key: FilePath | None
    server_name: str | None
    plaintext_token: bool | None


class Credentials:
    """The options, completed from the environment and checked. Thread-safe."""

    def __init__(self, address: Address, options: CredentialOptions) -> None:
        for unknown in options.keys() - CredentialOptions.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {unknown!r}")

        def text(name: str) -> str | None:
            value = options.get(name)
            given = _variable(name) if value is None else os.fspath(value)  # type: ignore[call-overload]
            return given or None

        def switch(name: str) -> bool:
            if (value := options.get(name)) is not None:
                return bool(value)
            if (setting := _variable(name).lower()) not in _SWITCHES:
                raise InvalidArgumentError(f"GPUMEMD_{name.upper()} must be 1 or 0: {setting!r}")
            return _SWITCHES[setting]

        self.tls: Tls | None = None
        ca, cert, key = text("ca"), text("cert"), text("key")
        if options.get("tls") is False:  # It outranks the variables.
            if not address.is_unix and (options.get("ca") or options.get("cert")):
                raise InvalidArgumentError("ca and cert need TLS, which is turned off")
        elif not address.is_unix and (switch("tls") or ca or cert or key):
            self.tls = Tls(ca=ca, cert=cert, key=key, server_name=text("server_name"))

        token, file = options.get("token"), options.get("token_file")
        if token is None and file is None:  # A keyword for either outranks both variables.
            token, file = text("token"), text("token_file")
        if token and file:
            raise InvalidArgumentError("both a token and a token file are given; choose one")
        self._file = Path(file).absolute() if file else None
        self._read_at = time.monotonic()
        self._metadata = self._read_file() if file else _bearer(token, "the token") if token else ()

        private = self.tls or address.is_unix or _is_loopback(address.host)
        if self._metadata and not private and not switch("plaintext_token"):
            raise InvalidArgumentError(
                f"the token would travel to {address.text} unencrypted; use TLS (tls=True or ca=), "
                "or allow it with plaintext_token=True"
            )

    def metadata(self) -> Metadata:
        """What each call carries."""
        if self._file and time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read_at = time.monotonic()
            with contextlib.suppress(InvalidArgumentError):  # It may be halfway replaced.
                self._metadata = self._read_file()
        return self._metadata

    def _read_file(self) -> Metadata:
        assert self._file
        try:
            token = self._file.read_bytes().decode("ascii", "replace")
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot read the token file {self._file}: {error.strerror}"
            ) from None
        return _bearer(token, f"the token in {self._file}")


def _variable(name: str) -> str:
    return os.environ.get(f"GPUMEMD_{name.upper()}", "")


def _bearer(token: str, what: str) -> Metadata:
    # Checked here because gRPC would quote it in its complaint.
    if not _TOKEN.fullmatch(token := token.strip()):
        raise InvalidArgumentError(f"{what} must be 1 to 4096 ASCII characters, without spaces")
    return (("authorization", f"Bearer {token}"),)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
