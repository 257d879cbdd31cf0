"""Connecting to a daemon."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

from ._client import Client
from ._connection import Connection
from ._lease import Lease
from ._transport import CredentialOptions, Options, Transport

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SERVING = b"\x08\x01"  # An encoded grpc.health.v1.HealthCheckResponse.


def connect(
    address: str | os.PathLike[str] | None = None,
    *,
    timeout: float = 60,
    reconnect_timeout: float = 10,
    ttl: float | None = None,
    connections: int = 12,
    shared_memory: bool = True,
    label: str | None = None,
    **credentials: Unpack[CredentialOptions],
) -> Client:
    """Connects to a daemon. Times are in seconds.

    Args:
        address: "unix:PATH" or "HOST:PORT". By default $GPUMEMD_ADDRESS, or the default socket.
        timeout: The deadline of each call. A transfer has none, but fails if it stands still for
            this long.
        reconnect_timeout: How long calls are retried when a TCP connection breaks, and how long a
            daemon that restarts is waited for, except by waits for a name. No retried call takes
            effect twice.
        ttl: How long the daemon keeps a silent TCP client's memory; by default it decides. Over a
            Unix socket, it keeps it exactly as long as the client's process lives.
        connections: The most connections that a large transfer over gRPC is spread over.
        shared_memory: Whether calls and transfers may use memory shared with a local daemon.
        label: Names the client in logs and `list_leases`. By default the program's name and
            process id.

    Each of these, unless given, comes from the environment variable of its name in capitals after
    GPUMEMD_, such as GPUMEMD_TOKEN_FILE:
        token: A tenant's bearer token.
        token_file: A file that holds it, and is read again when it changes.
        tls: Use TLS over TCP. `ca`, `cert` and `key` imply it, unless this is False. A Unix socket
            never uses it.
        ca: A PEM file of the authorities to trust, in place of the system's.
        cert, key: PEM files with this client's certificate and private key, read again when a
            connection fails.
        server_name: The name that the daemon's certificate must have, if not the address's host.
        plaintext_token: Allow a token over TCP without TLS, even to another host.
    """
    options = Options(
        timeout=timeout,
        reconnect_timeout=reconnect_timeout,
        connections=connections,
        ttl=ttl,
        shared_memory=shared_memory,
    )
    transport = Transport(address, options, credentials)
    try:
        lease = Lease(transport, label)
    except BaseException:
        transport.close()
        raise
    return Client(Connection(lease))


def check_health(
    address: str | os.PathLike[str] | None = None,
    *,
    timeout: float = 60,
    **credentials: Unpack[CredentialOptions],
) -> bool:
    """Whether the daemon is fit to serve, by gRPC's health protocol. Raises if none answers.

    It needs no token, but `connect`'s options for TLS apply.
    """
    options = Options(timeout=timeout)
    with contextlib.closing(Transport(address, options, credentials)) as transport:
        check: Any = transport.channel(0).unary_unary("/grpc.health.v1.Health/Check")
        return transport.attempt(lambda: bool(check(b"", timeout=options.timeout) == _SERVING))
