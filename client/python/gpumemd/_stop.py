"""Stopping the calls of several threads at once."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

import grpc

from ._errors import CancelledError, in_place_of


class Stop:
    """Once requested, cancels the gRPC calls under it and fails those that follow."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.requested = False
        self._calls: set[grpc.RpcContext] = set()

    def request(self) -> None:
        with self._lock:
            self.requested = True
            calls = list(self._calls)
        for call in calls:
            call.cancel()

    def check(self) -> None:
        if self.requested:
            raise CancelledError("the call was stopped")

    @contextlib.contextmanager
    def _covering(self, call: grpc.RpcContext) -> Iterator[None]:
        try:
            with self._lock:
                self.check()
                self._calls.add(call)
            yield
        except grpc.FutureCancelledError as error:
            raise in_place_of(error, CancelledError("the call was stopped")) from None
        finally:
            call.cancel()
            with self._lock:
                self._calls.discard(call)


def cancelling(call: grpc.RpcContext, stop: Stop | None = None) -> AbstractContextManager[None]:
    """Cancels `call` when `stop` is requested, and at the latest when the block is left."""
    return (stop or Stop())._covering(call)
