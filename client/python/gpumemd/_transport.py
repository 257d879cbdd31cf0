"""The gRPC channels to one daemon: deadlines, retries, and errors in the library's terms."""

import contextlib
import math
import os
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, TypeVar

import grpc

from . import _core
from . import _errors as errors
from ._protocol import SERVICE
from ._stop import Stop
from ._tls import Tls, diagnose_plaintext

Metadata: TypeAlias = tuple[tuple[str, str], ...]
FilePath: TypeAlias = str | os.PathLike[str]
_T = TypeVar("_T")

_MAX_CONNECTIONS = 64
FOREVER = 3650 * 86400.0  # Longer waits overflow clocks.
_RECONNECT_STEP = 0.1
_DEFAULT_TTL, _SHORTEST_TTL = 30.0, 0.2  # The daemon's.
_STREAMS_IN = {"Publish"}
# Upload sends one message. Its reply is read as a stream, as only such a call can be cancelled
# without a thread of its own.
_STREAMS_OUT = {"Upload", "Download", "Open", "Load", "KeepLease"}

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


@dataclass(frozen=True, kw_only=True)
class Options:
    """As documented by `connect`."""

    timeout: float
    reconnect_timeout: float = 0
    connections: int = 1
    ttl: float | None = None
    shared_memory: bool = False

    def __post_init__(self) -> None:
        if self.ttl is not None and not 0 < self.ttl < math.inf:
            raise errors.InvalidArgumentError(f"ttl must be positive and finite, not {self.ttl}")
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


class _RingStub:
    """Stands for a unary method's stub, and takes a ring where it can."""

    def __init__(self, session: _core.Session, method: str, stub: Any) -> None:
        self._session, self._method, self._stub = session, method, stub
        self.future = stub.future

    def __call__(self, request: bytes, *, metadata: Metadata, timeout: float) -> Any:
        sequence = dict(metadata).get("gpumemd-sequence", "")
        reply = self._session.call(self._method, request, sequence, math.ceil(1000 * timeout))
        return self._stub(request, metadata=metadata, timeout=timeout) if reply is None else reply


class Transport:
    """Thread-safe. Channel 0 is for calls; the others are for bulk data and open on first use."""

    def __init__(self, address: FilePath | None, options: Options, credentials: CredentialOptions):
        for inherited in _open_at_fork:  # Even a new channel is no good after such a fork.
            inherited.check_not_inherited()
        self.options = options
        self.session = _open_session(address, options, credentials)
        self.address = self.session.address
        self.is_unix = bool(self.session.socket_path)
        self.closed = False
        self.held_calls: list[grpc.RpcContext] = []
        """Calls that stay open until `close`."""
        self._process = os.getpid()
        self._tls = Tls(self.session) if self.session.tls else None
        self._lock = threading.RLock()
        self._channels: dict[int, grpc.Channel] = {}
        self._retired: list[grpc.Channel] = []
        self._stubs: dict[tuple[str, int], Any] = {}
        # Shared by all calls, so that they do not each wait out the reconnect timeout.
        self._broken_since: float | None = None
        self._reached = False
        if self.is_unix:
            self.session.probe()
        _transports.add(self)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, even of a fork that Python was not told of."""
        return self._process != os.getpid()

    @property
    def usable(self) -> bool:
        return not (self.closed or self.inherited)

    @property
    def broken(self) -> bool:
        """Whether the last call failed to reach the daemon."""
        return self._broken_since is not None

    def credentials(self) -> Metadata:
        """What each call carries."""
        value = self.session.authorization()
        return (("authorization", value),) if value else ()

    def check_not_inherited(self) -> None:
        if self.inherited:
            raise errors.ForkedError(
                f"this process was forked from {self._process}, which had a client open, and gRPC "
                "does not survive a fork; use multiprocessing's 'spawn' start method, connect in "
                "the child, and retain the handles that it needs"
            )

    def check_usable(self) -> None:
        self.check_not_inherited()
        if self.closed:
            raise errors.LeaseEndedError("the client was closed")

    def channel(self, index: int) -> grpc.Channel:
        with self._lock:
            self.check_usable()
            if index not in self._channels:
                self._channels[index] = self._open_channel(bulk=index > 0)
            return self._channels[index]

    def stub(self, method: str, channel: int = 0) -> Any:
        """What calls `method` with encoded messages."""
        if (stub := self._stubs.get((method, channel))) is None:
            sends = "stream" if method in _STREAMS_IN else "unary"
            receives = "stream" if method in _STREAMS_OUT else "unary"
            make = getattr(self.channel(channel), f"{sends}_{receives}")
            stub = make(f"/{SERVICE.full_name}/{method}")
            if self.session.may_call(method):
                stub = _RingStub(self.session, method, stub)
            self._stubs[method, channel] = stub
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
                if self.is_unix or waited >= self.options.reconnect_timeout:
                    raise
            time.sleep(_RECONNECT_STEP / 10)
            self.await_connection(channel)

    def await_connection(self, channel: int = 0) -> None:
        """Waits a moment: a channel makes no progress on connecting unless a call waits for it."""
        with contextlib.suppress(grpc.RpcError, ValueError):
            self.stub("GetInfo", channel)(
                b"",
                metadata=self.credentials(),
                timeout=_RECONNECT_STEP,
                wait_for_ready=True,
            )

    def close(self) -> None:
        with self._lock:
            self.closed = True
        self.session.close()
        # Their finalizers must run now. Each takes a lock that gRPC's thread may be holding when
        # the exiting interpreter stops it.
        while self.held_calls:
            self.held_calls.pop().cancel()
        for channel in (*self._channels.values(), *self._retired):
            channel.close()

    def _open_channel(self, *, bulk: bool) -> grpc.Channel:
        arguments: list[tuple[str, object]] = [*_CHANNEL_ARGUMENTS.items()]
        if bulk:  # The calling thread then reads the reply itself.
            arguments.append(("SingleThreadedUnaryStream", 1))
        if self.is_unix:
            # No pings: the kernel reports a daemon's death, and to drop one that is merely paused
            # would end the lease.
            path = urllib.parse.quote(os.fsencode(self.session.socket_path))
            return grpc.insecure_channel(f"unix:{path}", arguments)
        # These pings renew the lease too, and gRPC sends them even while a thread keeps the GIL.
        ping_seconds = min(max(self.options.ttl or _DEFAULT_TTL, _SHORTEST_TTL) / 4, 10)
        arguments.append(("grpc.keepalive_time_ms", round(1000 * ping_seconds)))
        arguments.append(("grpc.keepalive_timeout_ms", 20_000))
        if not self._tls:
            return grpc.insecure_channel(f"dns:///{self.address}", arguments)
        if self.session.server_name != self.session.host:
            arguments.append(("grpc.ssl_target_name_override", self.session.server_name))
        return grpc.secure_channel(f"dns:///{self.address}", self._tls.credentials, arguments)

    def _interpret(self, failure: Any) -> errors.Error:
        details = failure.details() or ""
        if reason := dict(failure.trailing_metadata() or ()).get("gpumemd-reason"):
            return errors.error_for(reason, details)
        daemon = f"gpumemd at {self.address}"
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
                    f"the server at {self.address} does not know the call: "
                    "it is an older gpumemd, or none"
                )
        return errors.Error(f"{daemon} failed with {failure.code().name}: {details}")

    def _diagnose(self) -> errors.Error | None:
        """gRPC does not say what is wrong with a socket or a handshake; trying it does."""
        if self._tls:
            with self._lock:
                if self._tls.reload():  # A channel would go on showing the old certificate.
                    self._retired += self._channels.values()
                    self._channels, self._stubs = {}, {}
            return self._tls.diagnose()
        if not self.is_unix:
            return None if self._reached else diagnose_plaintext(self.session)
        try:
            self.session.probe()
        except errors.UnreachableError as error:
            return error.with_traceback(None)
        return None


def native_text(name: str, value: FilePath) -> bytes:
    """For the core, whose strings end at a zero byte."""
    if b"\0" in (encoded := os.fsencode(value)):
        raise errors.InvalidArgumentError(f"the {name} holds a zero byte")
    return encoded


def _open_session(
    address: FilePath | None, options: Options, credentials: CredentialOptions
) -> _core.Session:
    for unknown in credentials.keys() - CredentialOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {unknown!r}")
    if isinstance(address, os.PathLike):
        address = f"unix:{os.fspath(address)}"
    given: dict[str, Any] = {"address": address, **credentials}
    native = {
        name: bool(value) if name in ("tls", "plaintext_token") else native_text(name, value)
        for name, value in given.items()
        if value is not None
    }
    timeout_ms = math.ceil(1000 * options.timeout)
    return _core.Session(timeout_ms=timeout_ms, shared_memory=bool(options.shared_memory), **native)


_transports: weakref.WeakSet[Transport] = weakref.WeakSet()
_open_at_fork: list[Transport] = []


def _abandon_inherited() -> None:
    """A child shares its parent's sockets, so gRPC's destructors must never run there."""
    for transport in _transports:
        _core.keep_for_ever(transport)
        if not transport.closed:
            _open_at_fork.append(transport)
            transport.session.drop_inherited_sockets()


os.register_at_fork(after_in_child=_abandon_inherited)
