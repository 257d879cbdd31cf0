"""The gRPC channels to one daemon: deadlines, retries, and errors in the library's terms."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from . import _errors as errors
from ._address import Address, connect_unix
from ._credentials import CredentialOptions, Credentials
from ._fork import ForkGuard, check_no_client_inherited
from ._protocol import SERVICE
from ._stop import Stop
from ._tls import diagnose_plaintext

_T = TypeVar("_T")

_MAX_CONNECTIONS = 64
FOREVER = 3650 * 86400.0  # Longer waits overflow clocks.
_RECONNECT_STEP = 0.1
_STREAMS_IN = {"Upload", "Publish"}
_STREAMS_OUT = {"Download", "Open", "Load", "KeepLease"}

_CHANNEL_ARGUMENTS = {
    "grpc.http2.max_frame_size": 4 << 20,
    "grpc.http2.lookahead_bytes": 4 << 20,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.experimental.tcp_max_read_chunk_size": 4 << 20,
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,  # A connection for each channel.
    "grpc.enable_retries": 0,  # gRPC's own would buffer uploads.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
}
# On a Unix socket the kernel reports a daemon's death, and to drop one that is merely paused would
# end the lease.
_TCP_ARGUMENTS = {"grpc.keepalive_time_ms": 10_000, "grpc.keepalive_timeout_ms": 20_000}


@dataclass(frozen=True, kw_only=True)
class Options:
    """As documented by `connect`."""

    timeout: float
    reconnect_timeout: float = 0
    connections: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.connections <= _MAX_CONNECTIONS:
            raise errors.InvalidArgumentError(
                f"connections must be from 1 to {_MAX_CONNECTIONS}, not {self.connections}"
            )
        if not self.timeout > 0:
            raise errors.InvalidArgumentError(f"timeout must be positive, not {self.timeout}")
        if not self.reconnect_timeout >= 0:
            raise errors.InvalidArgumentError(
                f"reconnect_timeout must not be negative, but is {self.reconnect_timeout}"
            )
        object.__setattr__(self, "timeout", min(self.timeout, FOREVER))


class Transport:
    """Thread-safe. Channel 0 is for calls; the others are for bulk data and open on first use."""

    def __init__(self, address: Address, options: Options, credentials: CredentialOptions) -> None:
        check_no_client_inherited()
        self.address = address
        self.options = options
        self.credentials = Credentials(address, credentials)
        self.closed = True  # Until the probe has connected: a failure leaves nothing to inherit.
        self.held_calls: list[grpc.RpcContext] = []
        """Calls that stay open until `close`."""
        self._lock = threading.RLock()
        self._channels: dict[int, grpc.Channel] = {}
        self._stubs: dict[tuple[str, int], Any] = {}
        # Shared by all calls, so that they do not each wait out the reconnect timeout.
        self._broken_since: float | None = None
        self._reached = False
        self.fork_guard = ForkGuard(self)
        if address.path is not None:
            with connect_unix(address.path, socket.SOCK_STREAM, options.timeout) as probe:
                self.fork_guard.watch_peer_of(probe)
        self.closed = False

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy."""
        return self.fork_guard.inherited

    @property
    def usable(self) -> bool:
        return not (self.closed or self.inherited)

    @property
    def broken(self) -> bool:
        """Whether the last call failed to reach the daemon."""
        return self._broken_since is not None

    def check_usable(self) -> None:
        self.fork_guard.check()
        if self.closed:
            raise errors.LeaseEndedError("the client was closed")

    def channel(self, index: int) -> grpc.Channel:
        with self._lock:
            self.check_usable()
            if index not in self._channels:
                self._channels[index] = self._open_channel()
            return self._channels[index]

    def stub(self, method: str, channel: int = 0) -> Any:
        """What calls `method` with encoded messages."""
        if (stub := self._stubs.get((method, channel))) is None:
            sends = "stream" if method in _STREAMS_IN else "unary"
            receives = "stream" if method in _STREAMS_OUT else "unary"
            make = getattr(self.channel(channel), f"{sends}_{receives}")
            stub = self._stubs[method, channel] = make(f"/{SERVICE.full_name}/{method}")
        return stub

    def forget_bulk_channels(self) -> None:
        """One that has failed to connect would go on failing calls until its next attempt."""
        with self._lock:
            self._channels = {index: each for index, each in self._channels.items() if not index}
            self._stubs = {}

    def attempt(self, call: Callable[[], _T]) -> _T:
        """Makes `call` once, and translates what gRPC raises."""
        self.check_usable()
        try:
            result = call()
        except (grpc.RpcError, ValueError) as failure:
            self.check_usable()  # How gRPC fails once another thread has closed the channel.
            if not isinstance(failure, grpc.RpcError):
                raise
            # gRPC's exception is in a cycle with its frames, which would keep the caller's
            # buffers alive until the next collection.
            error = self._interpret(failure.with_traceback(None))
        else:
            self._broken_since = None
            self._reached = True
            return result
        if not isinstance(error, errors.UnreachableError):
            self._broken_since = None
        elif self._broken_since is None:
            self._broken_since = time.monotonic()
        try:
            raise error
        finally:
            del error

    def retry(self, call: Callable[[], _T], *, channel: int = 0, stop: Stop | None = None) -> _T:
        """Makes `call`, and again while a broken TCP connection may yet come back."""
        while True:
            if stop:
                stop.check()
            try:
                return self.attempt(call)
            except errors.UnreachableError:
                now = time.monotonic()
                waited = now - (self._broken_since or now)
                # A Unix socket breaks only when the daemon has gone, and the lease with it.
                if self.address.is_unix or waited >= self.options.reconnect_timeout:
                    raise
            time.sleep(_RECONNECT_STEP / 10)
            self.await_connection(channel)

    def await_connection(self, channel: int = 0) -> None:
        """Waits a moment: a channel makes no progress on connecting unless a call waits for it."""
        with contextlib.suppress(grpc.RpcError, ValueError):
            self.stub("GetInfo", channel)(
                b"",
                metadata=self.credentials.metadata(),
                timeout=_RECONNECT_STEP,
                wait_for_ready=True,
            )

    def close(self) -> None:
        with self._lock:
            self.closed = True
        # Their finalizers must run now. Each takes a lock that gRPC's thread may be holding when
        # the exiting interpreter stops it.
        while self.held_calls:
            self.held_calls.pop().cancel()
        for channel in self._channels.values():
            channel.close()

    def _open_channel(self) -> grpc.Channel:
        target = self.address.grpc_target
        arguments: list[tuple[str, object]] = [*_CHANNEL_ARGUMENTS.items()]
        if not self.address.is_unix:
            arguments += _TCP_ARGUMENTS.items()
        if not (tls := self.credentials.tls):
            return grpc.insecure_channel(target, arguments)
        if tls.server_name:
            arguments.append(("grpc.ssl_target_name_override", tls.server_name))
        return grpc.secure_channel(target, tls.credentials, arguments)

    def _interpret(self, failure: Any) -> errors.Error:
        details = failure.details() or ""
        if reason := dict(failure.trailing_metadata() or ()).get("gpumemd-reason"):
            return errors.error_for(reason, details)
        daemon = f"gpumemd at {self.address.text}"
        match failure.code():
            case grpc.StatusCode.UNAVAILABLE:
                return self._diagnose() or errors.UnreachableError(
                    f"cannot reach {daemon}: {details}"
                )
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return errors.TimeoutError(f"{daemon} did not answer within the client's timeout")
            case grpc.StatusCode.CANCELLED:
                return errors.CancelledError(f"the call to {daemon} was cancelled")
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return errors.LimitExceededError(details)
            case grpc.StatusCode.UNIMPLEMENTED:
                return errors.UnsupportedError(
                    f"the server at {self.address.text} does not know the call: "
                    "it is an older gpumemd, or none"
                )
        return errors.Error(f"{daemon} failed with {failure.code().name}: {details}")

    def _diagnose(self) -> errors.Error | None:
        """gRPC does not say what is wrong with a socket or a handshake; trying it does."""
        if self.credentials.tls:
            return self.credentials.tls.diagnose(self.address)
        if self.address.path is None:
            return None if self._reached else diagnose_plaintext(self.address)
        try:
            connect_unix(self.address.path, socket.SOCK_STREAM, timeout=1).close()
        except errors.UnreachableError as error:
            return error.with_traceback(None)
        return None
