"""A client's lease: calls that are safe to repeat, keeping it alive, and ending it."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from . import _errors as errors
from ._credentials import Metadata
from ._info import daemon_info
from ._interrupts import defers_ctrl_c
from ._janitor import Janitor
from ._protocol import Message, message, method_of, parse
from ._sequence import Entry, SequenceNumbers
from ._stop import Stop, cancelling
from ._transport import FOREVER, Transport

_T = TypeVar("_T")
_Reply = TypeVar("_Reply")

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
# These are ended under a sequence number, so that no call that was given up can come after that.
_SEQUENCED_KINDS = frozenset({"write", "call"})
_PASSING_FAILURES = (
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

    def __init__(self, transport: Transport, *, ttl: float | None, label: str | None) -> None:
        self.transport = transport
        self.options = transport.options
        self._sequence = SequenceNumbers()
        self._settled_at = 0
        self._drops: collections.deque[tuple[Kind, str | int, int]] = collections.deque()
        self._overdue = False  # Whether drops may be waiting for a daemon that failed to answer.
        self._sending_drops = threading.RLock()
        self._retry_scheduled = False  # Guarded by `_sending_drops`.
        self._close_lock = threading.RLock()
        self._closing = threading.Event()
        self._token: Metadata = ()
        self.generation = 0
        """Changes when a new lease takes the place of one that has ended."""
        self.write_ids = itertools.count(1)
        self._request = message(
            "OpenLeaseRequest",
            ttl_ms=None if ttl is None else round(ttl * 1000),
            end_on_disconnect=transport.address.is_unix,
            label=label or _default_label(),
        )
        self._open()
        if not transport.address.is_unix:
            # Over TCP, calls prove life better than an open stream does: a vanished client's lease
            # then ends within its TTL, not a ping timeout later.
            threading.Thread(target=self._renew, name="gpumemd-renewer", daemon=True).start()
        self.janitor = Janitor()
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
        with self._sequence.take() as (_, entry):
            return self._send(method, send, entry, deadline, stop)

    def make(self, request: Message, adopt: Callable[[Message], _T]) -> _T:
        """Like `call`, for one that makes things. `adopt` gives those in the reply their owners.

        Unless `adopt` returns, all that the call made is given back, even if no reply came.
        """
        method, encoded = method_of(request), request.SerializeToString()
        return self.make_by(
            method,
            lambda stub, **options: stub(encoded, **options),
            lambda reply: adopt(parse(f"{method}Response", reply)),
        )

    @defers_ctrl_c
    def make_by(
        self, method: str, send: Callable[..., _Reply], adopt: Callable[[_Reply], _T]
    ) -> _T:
        """Like `make`, for any method. `send` is as for `exchange`."""
        deadline, number = self._begin(None), 0
        try:
            with self._sequence.take() as (number, entry):
                reply = self._send(method, send, entry, deadline, None)
            return adopt(reply)
        except BaseException as failure:
            if number and not isinstance(failure, errors.ShuttingDownError):
                self._sequence.finish(number)  # Ctrl-C may have cut short the end of the block.
                self.drop("call", number, self.generation)
            raise

    @defers_ctrl_c
    def transfer(
        self, method: str, channel: int, send: Callable[..., None], stop: Stop | None
    ) -> None:
        """Like `exchange`, for bulk data: it has no deadline, and a retry starts afresh."""

        def attempt() -> None:
            # A new number makes the daemon stop the last attempt, which may hang on a dead socket.
            with self._sequence.take() as (_, entry):
                send(self.transport.stub(method, channel), metadata=(*self._identity, entry))

        self._retry(attempt, channel, stop)

    @defers_ctrl_c
    def replace_if_ended(self, timeout: float) -> bool:
        """Waits for a daemon, and takes a new lease if this one is no good there. One at a time."""
        deadline = time.monotonic() + timeout
        generation = self.generation
        while True:
            try:
                if not self._is_alive():
                    self.transport.forget_bulk_channels()
                    self._open()
                return self.generation != generation
            except _DAEMON_AWAY:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_PAUSE)
            self.transport.await_connection()

    def settle(self) -> None:
        """Waits for the lease's queued work, if it has made any call since the last time."""
        finished = self._sequence.finished
        if finished == self._settled_at or self._closing.is_set() or self.transport.inherited:
            return
        # A mapping is good without its lease, and without its daemon.
        with contextlib.suppress(
            errors.LeaseEndedError,
            errors.OtherDaemonError,
            errors.ShuttingDownError,
            errors.UnreachableError,
        ):
            self.call(message("SynchronizeRequest"))
        self._settled_at = finished + 1

    def end(self, kind: Kind, name: str | int) -> None:
        """Ends something that the lease has. Harmless if the lease has ended."""
        if self.transport.usable:
            with contextlib.suppress(errors.LeaseEndedError, errors.OtherDaemonError):
                self.call(message(_ENDED_BY[kind][0], **{kind: name}))

    def drop(self, kind: Kind, name: str | int, generation: int) -> None:
        """Soon ends something that that generation's lease has. Safe in a finalizer."""
        self._drops.append((kind, name, generation))
        self.janitor.defer(self._send_new_drops)

    @defers_ctrl_c
    def tidy(self) -> None:
        """Waits until what the program has let go of has been given back."""
        if self.transport.inherited:
            return
        self.janitor.flush()
        self.janitor.flush()  # What was collected has only now been dropped.
        if not self.transport.broken:
            self._send_overdue_drops()

    @defers_ctrl_c
    def close(self) -> None:
        """Never fails: a daemon that is out of reach ends the lease by itself."""
        if self.transport.inherited:
            return
        with self._close_lock:  # The interpreter must not exit while the janitor is halfway.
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
        return (*self.transport.credentials.metadata(), *self._token)

    def _begin(self, timeout: float | None) -> float:
        """Raises unless a call can be made now, and returns its deadline."""
        self.transport.check_usable()
        return time.monotonic() + (
            self.options.timeout if timeout is None else min(timeout, FOREVER)
        )

    def _send(
        self, method: str, send: Callable[..., _T], entry: Entry, deadline: float, stop: Stop | None
    ) -> _T:
        stub, metadata = self.transport.stub(method), (*self._identity, entry)

        def attempt() -> _T:
            self._send_overdue_drops()  # They may be what makes room for this call.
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
                f"gpumemd at {self.transport.address.text} is shutting down"
            ) from None

    @defers_ctrl_c
    def _call_once(
        self, request: Message, timeout: float, *entries: Entry, leased: bool = True
    ) -> Message:
        method = method_of(request)
        identity = self._identity if leased else self.transport.credentials.metadata()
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
        if self.transport.address.is_unix:
            self.transport.attempt(lambda: self._attach(token))
        self.info = daemon_info(info)
        self._renewal_interval: float = granted.ttl_ms / 1000 / 4
        self.generation += 1
        self._token = token

    def _is_alive(self) -> bool:
        try:
            self._call_once(message("BatchRequest"), FOREVER)
        except (errors.LeaseEndedError, errors.OtherDaemonError):
            return False
        return True

    def _attach(self, token: Metadata) -> None:
        """Opens KeepLease. Nobody goes on reading it: the daemon only needs to see it end."""
        metadata = (*self.transport.credentials.metadata(), *token)
        call = self.transport.stub("KeepLease")(b"", metadata=metadata)
        self.transport.held_calls[:] = [call]
        next(call)

    def _renew(self) -> None:
        while not self._closing.wait(
            _RETRY_PAUSE if self.transport.broken else self._renewal_interval
        ):
            with contextlib.suppress(errors.LeaseEndedError):
                if self.transport.broken:
                    self.transport.await_connection()
                if self._send_drops():
                    self._send_overdue_drops()

    def _send_new_drops(self) -> None:
        """They do not each wait for a daemon that has just failed to answer."""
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
        if self._drops:  # One came just as the flag still held it back.
            self.janitor.defer(self._send_new_drops)

    def _send_drops(self) -> bool:
        """Sends one batch, which renews the lease even if empty. False if it did not arrive."""
        with self._sending_drops:
            count = min(len(self._drops), self.info.limits.batch_operations)
            taken = (self._drops.popleft() for _ in range(count))
            drops = [drop for drop in taken if drop[2] == self.generation]
            try:
                reply = self._end_all([(kind, name) for kind, name, _ in drops])
            except (*_PASSING_FAILURES, KeyboardInterrupt) as failure:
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
        with self._sequence.take(urgent=True) as (_, entry):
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
