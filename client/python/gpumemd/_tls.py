"""TLS for gRPC's channels, and finding out why it failed, which gRPC does not tell."""

import socket
import ssl
from pathlib import Path
from typing import NoReturn

import grpc

from ._core import Session
from ._errors import InvalidArgumentError, UnauthenticatedError

_PROBE_SECONDS = 2.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


class Tls:
    """Reads and checks the session's PEM files when it is made."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._contents: tuple[bytes | None, ...] = ()
        self._load()

    def reload(self) -> bool:
        """Whether the files have changed. While they are unfit, as when half replaced, not yet."""
        try:
            return self._load()
        except InvalidArgumentError:
            return False

    def _load(self) -> bool:
        cert, key = self._session.cert, self._session.key
        # gRPC would otherwise trust the list that it ships with.
        ca = self._session.ca or ssl.get_default_verify_paths().cafile
        contents = _read("ca", ca), _read("key", key), _read("cert", cert)
        if contents == self._contents:
            return False
        context = _context()
        try:
            if ca:
                context.load_verify_locations(ca)
        except ssl.SSLError:
            raise InvalidArgumentError(f"the ca file {ca} holds no PEM certificate") from None
        try:
            if cert:
                context.load_cert_chain(cert, key, password=_refuse_password)
        except ssl.SSLError as error:
            mismatch = error.reason == "KEY_VALUES_MISMATCH"
            fault = "do not belong together" if mismatch else "are not a PEM certificate and key"
            raise InvalidArgumentError(f"the files {cert} and {key} {fault}") from None
        self.credentials = grpc.ssl_channel_credentials(*contents)
        self._context, self._contents = context, contents
        return True

    def diagnose(self) -> UnauthenticatedError | None:
        """Tries a handshake. None if it works, or if the daemon is simply away."""
        session, name = self._session, self._session.server_name
        authorities = session.ca or "the system's authorities"
        try:
            with _handshake(self._context, session, name) as connection:
                if _is_served(connection):
                    return None
            fault = self._refusal()
        except ssl.SSLCertVerificationError as error:
            fault = (
                f"its certificate is not trusted for the name {name!r} by {authorities}: "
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
        return UnauthenticatedError(f"TLS with gpumemd at {session.address} failed: {fault}")

    def _refusal(self) -> str:
        if self._session.cert:
            return f"it does not accept the client certificate {self._session.cert}"
        return "it demands a client certificate; give cert= and key="


def diagnose_plaintext(session: Session) -> UnauthenticatedError | None:
    """For a client without TLS: the error if the daemon expects it."""
    context = _context()
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # Nothing is sent; the question is only whether it answers.
    try:
        _handshake(context, session, session.host).close()
    except OSError:
        return None
    return UnauthenticatedError(f"gpumemd at {session.address} uses TLS; give ca= or tls=True")


def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    return context


def _handshake(context: ssl.SSLContext, session: Session, name: str) -> ssl.SSLSocket:
    with socket.create_connection((session.host, session.port), _PROBE_SECONDS) as connection:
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
