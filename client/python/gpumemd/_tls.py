"""TLS for gRPC's channels, and finding out why it failed, which gRPC does not tell."""

from __future__ import annotations

import socket
import ssl
from pathlib import Path
from typing import NoReturn

import grpc

from ._address import Address
from ._errors import InvalidArgumentError, UnauthenticatedError

_PROBE_SECONDS = 2.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


class Tls:
    """Reads and checks its PEM files when it is made."""

    def __init__(
        self, *, ca: str | None, cert: str | None, key: str | None, server_name: str | None
    ) -> None:
        if bool(cert) != bool(key):
            raise InvalidArgumentError("a client certificate needs both cert and key")
        self.server_name = server_name
        self._cert = cert
        self._authorities = ca or "the system's authorities"
        # gRPC would otherwise trust the list that it ships with.
        ca = ca or ssl.get_default_verify_paths().cafile
        self.credentials = grpc.ssl_channel_credentials(
            _read("ca", ca), _read("key", key), _read("cert", cert)
        )
        self._context = _context()
        try:
            if ca:
                self._context.load_verify_locations(ca)
        except ssl.SSLError:
            raise InvalidArgumentError(f"the ca file {ca} holds no PEM certificate") from None
        try:
            if cert:
                self._context.load_cert_chain(cert, key, password=_refuse_password)
        except ssl.SSLError as error:
            mismatch = error.reason == "KEY_VALUES_MISMATCH"
            fault = "do not belong together" if mismatch else "are not a PEM certificate and key"
            raise InvalidArgumentError(f"the files {cert} and {key} {fault}") from None

    def diagnose(self, address: Address) -> UnauthenticatedError | None:
        """Tries a handshake. None if it works, or if the daemon is simply away."""
        name = self.server_name or address.host
        try:
            with _handshake(self._context, address, name) as connection:
                if _is_served(connection):
                    return None
            fault = self._refusal()
        except ssl.SSLCertVerificationError as error:
            fault = (
                f"its certificate is not trusted for the name {name!r} by {self._authorities}: "
                f"{error.verify_message}"
            )
        except ssl.SSLError as error:
            if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                fault = "it does not use TLS"
            elif "ALERT" in (error.reason or ""):
                fault = f"{self._refusal()} ({error.reason})"
            else:
                return None
        except OSError:
            return None
        return UnauthenticatedError(f"TLS with gpumemd at {address.text} failed: {fault}")

    def _refusal(self) -> str:
        if self._cert:
            return f"it does not accept the client certificate {self._cert}"
        return "it demands a client certificate; give cert= and key="


def diagnose_plaintext(address: Address) -> UnauthenticatedError | None:
    """For a client without TLS: the error if the daemon expects it."""
    context = _context()
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # Nothing is sent; the question is only whether it answers.
    try:
        _handshake(context, address, address.host).close()
    except OSError:
        return None
    return UnauthenticatedError(f"gpumemd at {address.text} uses TLS; give ca= or tls=True")


def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    return context


def _handshake(context: ssl.SSLContext, address: Address, name: str) -> ssl.SSLSocket:
    with socket.create_connection((address.host, address.port), _PROBE_SECONDS) as connection:
        return context.wrap_socket(connection, server_hostname=name)


def _is_served(connection: ssl.SSLSocket) -> bool:
    """In TLS 1.3 a server judges the client's certificate only after the client's handshake."""
    try:
        connection.sendall(_HTTP2_GREETING)
        return bool(connection.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False


def _read(option: str, path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read the {option} file {path}: {error.strerror}"
        ) from None


def _refuse_password() -> NoReturn:
    raise InvalidArgumentError("the key file is encrypted, which gRPC cannot use")
