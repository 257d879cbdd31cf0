"""A client's lease: calls that are safe to repeat, keeping it alive, and ending it."""

import atexit
import collections
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from . import _errors as errors
from ._cleanup import CleanupThread
from ._info import daemon_info
from ._interrupts import defers_ctrl_c
from ._protocol import Message, message, method_of, parse
from ._stop import Stop, cancelling
from ._transport import FOREVER, Metadata, Transport

_T = TypeVar("_T")
_Reply = TypeVar("_Reply")
_Entry: TypeAlias = tuple[str, str]

Kind: TypeAlias = Literal["handle", "stream", "event", "plan", "claim", "write", "call"]

_BRIEF_TIMEOUT = 2.0  # The most that clean-up waits for the daemon.
_RETRY_PAUSE = 0.01
_DROP_RETRY_PAUSE = 0.25
# The request that ends each kind, and that request's field in a batch's operation.
_ENDED_BY = {
    "handle": ("ReleaseRequest", "release"),
    "stream": ("DestroyStreamRequest", "destroy_stream"),
    "event": ("DropEventRequest", "drop_event"),
    "plan": ("DestroyCopyPlanRequest", "destroy_copy_plan"),
    "claim": ("DropClaimRequest", "drop_claim"),
    "write": ("EndWriteRequest", "end_write"),
    "call": ("AbandonRequest", "abandon"),
}
# Ending these takes a sequence number, so that the daemon refuses a late, abandoned call.
_SEQUENCED_KINDS = frozenset({"write", "call"})
_LEASE_GONE = (errors.LeaseEndedError, errors.OtherDaemonError, errors.ShuttingDownError)
_TRANSIENT_ERRORS = (
    errors.UnreachableError,
    errors.TimeoutError,
    errors.LimitExceededError,
    errors.UnauthenticatedError,
)
_DAEMON_AWAY = (
    errors.UnreachableError,
    errors.ShuttingDownError,
    errors.DeviceLostError,
    errors.CancelledError,
    errors.TimeoutError,
)


class Lease:
    """Thread-safe. Owns its transport."""

    def __init__(self, transport: Transport, label: str | None) -> None:
        self.transport = transport
        self.options = transport.options
        self.session = transport.session
        self._finished = 0  # How many calls have returned.
        self._awaited_at = 0
        self._drops: collections.deque[tuple[Kind, str | int, int]] = collections.deque()
        self._overdue = False  # Whether drops may be waiting for a daemon that failed to answer.
        self._sending_drops = threading.RLock()
        self._retry_scheduled = False  # Guarded by `_sending_drops`.
        self._replacing = threading.RLock()
        self._close_lock = threading.RLock()
        self._closing = threading.Event()
        self._token: Metadata = ()
        self.generation = 0
        """Changes when a new lease takes the place of one that has ended."""
        self.write_ids = itertools.count(1)
        self._request = message(
            "OpenLeaseRequest",
            ttl_ms=round(1000 * (self.options.ttl or 0)),
            end_on_disconnect=transport.is_unix,
            label=label or _default_label(),
        )
        self._open()
        if not transport.is_unix:
            threading.Thread(target=self._renew, name="gpumemd-renewer", daemon=True).start()
        self.cleanup = CleanupThread()
        atexit.register(self.close)

    def call(
        self, request: Message, stop: Stop | None = None, *, timeout: float | None = None
    ) -> Message:
        """Makes a unary call. It takes effect once, however often it is retried.

        `timeout` takes the place of the client's, and may be infinite.
        """
        method, encoded = method_of(request), request.SerializeToString()

        def send(stub: Any, **options: object) -> Any:
            if stop is None:
                return stub(encoded, **options)
            call = stub.future(encoded, **options)
            with cancelling(call, stop):
                return call.result()

        return parse(f"{method}Response", self.exchange(method, send, stop, timeout=timeout))

    @defers_ctrl_c
    def exchange(
        self,
        method: str,
        send: Callable[..., _T],
        stop: Stop | None = None,
        *,
        timeout: float | None = None,
    ) -> _T:
        """Like `call`, for any method. `send` gets the stub, and the keywords to call it with."""
        deadline = self._begin(timeout)
        with self._numbered(deadline) as (_, entry):
            return self._send(method, send, entry, deadline, stop)

    def make(self, request: Message, adopt: Callable[[Message], _T]) -> _T:
        """Like `call`, for a request that creates objects. `adopt` wraps those in the reply.

        Unless `adopt` returns, all that the call created is released, even if no reply came.
        """
        method, encoded = method_of(request), request.SerializeToString()
        return self.make_by(
            method,
            lambda stub, **options: stub(encoded, **options),
            lambda reply: adopt(parse(f"{method}Response", reply)),
        )

    @defers_ctrl_c
    def make_by(
        self,
        method: str,
        send: Callable[..., _Reply],
        adopt: Callable[[_Reply], _T],
        *,
        timeout: float | None = None,
    ) -> _T:
        """Like `make`, for any method. `send` is as for `exchange`."""
        deadline, number = self._begin(timeout), 0
        try:
            with self._numbered(deadline) as (number, entry):
                reply = self._send(method, send, entry, deadline, None)
            return adopt(reply)
        except BaseException as failure:
            if number and not isinstance(failure, errors.ShuttingDownError):
                self.session.end_call(number)  # Ctrl-C may have cut short the end of the block.
                self.drop("call", number, self.generation)
            raise

    @defers_ctrl_c
    def transfer(
        self, method: str, channel: int, send: Callable[..., None], stop: Stop | None
    ) -> None:
        """Like `exchange`, for bulk data: it has no deadline, and a retry starts afresh."""

        def attempt() -> None:
            # A new number makes the daemon stop the last attempt, which may hang on a dead socket.
            with self._numbered(self._begin(None)) as (_, entry):
                send(self.transport.stub(method, channel), metadata=(*self._identity, entry))

        self._retry(attempt, channel, stop)

    @defers_ctrl_c
    def replace_if_ended(self, timeout: float) -> None:
        """Waits for a daemon, and takes a new lease if this one is no good there."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                with self._replacing:  # For one try, as other threads have timeouts of their own.
                    if not self._is_alive():
                        self.transport.forget_bulk_channels()
                        self._open()
                return
            except _DAEMON_AWAY:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_PAUSE)
            self.transport.await_connection()

    def await_queued_work(self) -> None:
        """Waits for the lease's queued work, if it has made any call since the last time."""
        finished = self._finished
        if finished == self._awaited_at or self._closing.is_set() or self.transport.inherited:
            return
        # A mapping is good without its lease, and without its daemon.
        with contextlib.suppress(*_LEASE_GONE, errors.UnreachableError):
            self.call(message("SynchronizeRequest"))
        self._awaited_at = finished + 1

    def end(self, kind: Kind, name: str | int) -> None:
        """Ends one of the lease's objects now. Harmless if the lease has ended."""
        # A lease on a Unix socket ends with the connection.
        away = (errors.UnreachableError,) if self.transport.is_unix else ()
        if self.transport.usable:
            with contextlib.suppress(*_LEASE_GONE, *away):
                self.call(message(_ENDED_BY[kind][0], **{kind: name}))

    def drop(self, kind: Kind, name: str | int, generation: int) -> None:
        """Ends an object in the background, unless its lease was replaced. Safe in a finalizer."""
        self._drops.append((kind, name, generation))
        self.cleanup.defer(self._send_new_drops)

    @defers_ctrl_c
    def flush_releases(self) -> None:
        """Waits until the objects that the program has dropped have been released in the daemon."""
        if self.transport.inherited:
            return
        self.cleanup.flush()
        self.cleanup.flush()  # The finalizers that just ran have queued their drops.
        if not self.transport.broken:
            self._send_overdue_drops()

    @defers_ctrl_c
    def close(self) -> None:
        """Never fails: a daemon that is out of reach ends the lease by itself."""
        if self.transport.inherited:
            return
        with self._close_lock:  # The interpreter must not exit while clean-up is halfway.
            if self._closing.is_set():
                return
            self._closing.set()
            try:
                with contextlib.suppress(errors.Error):
                    self._call_once(message("CloseLeaseRequest"), _BRIEF_TIMEOUT)
            finally:
                self.transport.close()
                atexit.unregister(self.close)

    @property
    def _identity(self) -> Metadata:
        return (*self.transport.credentials(), *self._token)

    def _begin(self, timeout: float | None) -> float:
        """Raises unless a call can be made now, and returns its deadline."""
        self.transport.check_usable()
        return time.monotonic() + (
            self.options.timeout if timeout is None else min(timeout, FOREVER)
        )

    @contextlib.contextmanager
    def _numbered(self, deadline: float | None) -> Iterator[tuple[int, _Entry]]:
        """A call's sequence number and its metadata entry. The call is in flight during the block.

        Without a deadline it is urgent, and does not wait for room among the calls in flight.
        """
        number = 0
        try:
            while not number:
                number, text = self.session.begin_call(50, deadline is None)
                if not number and time.monotonic() >= (deadline or 0):
                    raise errors.TimeoutError("the client had too many calls in flight")
            yield number, ("gpumemd-sequence", text)
        finally:
            self.session.end_call(number)
            self._finished += 1

    def _send(
        self,
        method: str,
        send: Callable[..., _T],
        entry: _Entry,
        deadline: float,
        stop: Stop | None,
    ) -> _T:
        metadata = (*self._identity, entry)

        def attempt() -> _T:
            self._send_overdue_drops()  # They may be what makes room for this call.
            stub = self.transport.stub(method)
            return send(stub, metadata=metadata, timeout=deadline - time.monotonic())

        return self._retry(attempt, 0, stop)

    def _retry(self, send: Callable[[], _T], channel: int, stop: Stop | None) -> _T:
        try:
            return self.transport.retry(send, channel=channel, stop=stop)
        except errors.CancelledError:
            if stop is None or not stop.requested:
                self._raise_cause_of_cancellation(stop)
            raise

    def _raise_cause_of_cancellation(self, stop: Stop | None) -> None:
        """The daemon cannot say why it cancels a call, but the next one tells."""
        stub, timeout = self.transport.stub("Batch"), self.options.timeout
        try:
            self.transport.retry(
                lambda: stub(b"", metadata=self._identity, timeout=timeout), stop=stop
            )
        except errors.CancelledError:
            # gRPC cancels the calls that arrive while its server shuts down.
            raise errors.ShuttingDownError(
                f"gpumemd at {self.transport.address} is shutting down"
            ) from None

    @defers_ctrl_c
    def _call_once(
        self, request: Message, timeout: float, *entries: _Entry, leased: bool = True
    ) -> Message:
        method = method_of(request)
        identity = self._identity if leased else self.transport.credentials()
        send = functools.partial(
            self.transport.stub(method),
            request.SerializeToString(),
            metadata=(*identity, *entries),
            timeout=min(timeout, self.options.timeout),
        )
        return parse(f"{method}Response", self.transport.attempt(send))

    @defers_ctrl_c
    def _open(self) -> None:
        info = self._call_once(message("GetInfoRequest"), FOREVER, leased=False)
        granted = self._call_once(self._request, FOREVER, leased=False)
        token = (("gpumemd-lease", granted.token),)
        self.transport.attempt(lambda: self._attach(token))
        self.info = daemon_info(info)
        self._renewal_interval: float = granted.ttl_ms / 1000 / 4
        self.session.set_lease(granted.token, self.info.may_map)
        self.generation += 1
        self._token = token

    def _is_alive(self) -> bool:
        try:
            try:
                self._call_once(message("BatchRequest"), FOREVER)
            except errors.CancelledError:
                self._raise_cause_of_cancellation(None)
        except (errors.LeaseEndedError, errors.OtherDaemonError):
            return False
        return True

    def _attach(self, token: Metadata) -> None:
        """Opens KeepLease. Nobody goes on reading it.

        On a Unix socket, the daemon only needs to see it end. Over TCP it makes gRPC's pings renew
        the lease, for when a thread keeps the GIL from the renewer.
        """
        request = message("KeepLeaseRequest", renew_on_traffic=not self.transport.is_unix)
        metadata = (*self.transport.credentials(), *token)
        call = self.transport.stub("KeepLease")(request.SerializeToString(), metadata=metadata)
        self.transport.held_calls[:] = [call]
        next(call)

    def _renew(self) -> None:
        while not self._closing.wait(
            _RETRY_PAUSE if self.transport.broken else self._renewal_interval
        ):
            with contextlib.suppress(errors.Error):
                if self.transport.broken:
                    self.transport.await_connection()
                if self._send_drops():
                    self._send_overdue_drops()
                    if not any(call.is_active() for call in self.transport.held_calls):
                        self.transport.attempt(lambda: self._attach(self._token))

    def _send_new_drops(self) -> None:
        """Sends the queued drops, unless the daemon has just failed to answer."""
        if self.transport.broken:
            self._overdue = True
        while self._drops and not self._overdue:
            self._send_drops()

    def _send_overdue_drops(self) -> None:
        if not self._overdue:
            return
        with self._sending_drops:  # Also waits for those that another thread is sending.
            while self._drops:
                if not self._send_drops():
                    return
            self._overdue = False
        if self._drops:  # One was queued while `_overdue` still held it back.
            self.cleanup.defer(self._send_new_drops)

    def _send_drops(self) -> bool:
        """Sends one batch, which renews the lease even if empty. False if it did not arrive."""
        with self._sending_drops:
            count = min(len(self._drops), self.info.limits.batch_operations)
            taken = (self._drops.popleft() for _ in range(count))
            drops = [drop for drop in taken if drop[2] == self.generation]
            try:
                reply = self._end_all([(kind, name) for kind, name, _ in drops])
            except (*_TRANSIENT_ERRORS, KeyboardInterrupt) as failure:
                self._drops.extend(drops)
                self._overdue = True
                self._schedule_retry()
                if isinstance(failure, KeyboardInterrupt):
                    raise
                return False
            except errors.Error:
                return True  # The lease has ended, and all that it owned with it.
            self._drops.extend(drops[len(reply.results) + 1 :])  # Those after a failure.
            return True

    def _end_all(self, things: list[tuple[Kind, str | int]]) -> Message:
        operations = [{_ENDED_BY[kind][1]: {kind: name}} for kind, name in things]
        request = message("BatchRequest", operations=operations)
        if _SEQUENCED_KINDS.isdisjoint(kind for kind, _ in things):
            return self._call_once(request, _BRIEF_TIMEOUT)
        with self._numbered(None) as (_, entry):
            return self._call_once(request, _BRIEF_TIMEOUT, entry)

    def _schedule_retry(self) -> None:
        """Sends the overdue drops again soon, as the program may make no further call."""

        def retry() -> None:
            with self._sending_drops:
                self._retry_scheduled = False
                self._send_overdue_drops()

        # The renewer waits for a broken TCP connection, and a Unix socket's lease ends with it.
        if not self._retry_scheduled and not self.transport.broken:
            timer = threading.Timer(_DROP_RETRY_PAUSE, retry)
            timer.name, timer.daemon = "gpumemd-drops", True
            timer.start()
            self._retry_scheduled = True


def _default_label() -> str:
    program = Path(sys.argv[0] if sys.argv else "").name or "python"
    return f"{program.encode('ascii', 'replace').decode():.200}[{os.getpid()}]"
