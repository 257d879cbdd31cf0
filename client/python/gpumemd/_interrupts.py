"""Keeps Ctrl-C from striking halfway through a step.

KeyboardInterrupt can be raised between any two bytecodes: after gRPC has taken a lock and before it
is sure to release it, or after a descriptor has arrived and before anything owns it. So during a
call it is raised only where the thread waits, or once the call is over.
"""

# The wrappers in `signal` take longer than the rest of this together.
import _signal  # type: ignore[import-not-found]
import _thread
import functools
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_RESEND_SECONDS = 0.005
_LONGEST_DELAY_SECONDS = 2.0


class _DeferringHandler:
    """Has the signal sent again until that finds the thread where it was, and so waiting."""

    def __init__(self) -> None:
        self.pending_since: float | None = None
        self._position: tuple[FrameType, int] | None = None
        self._lock = _thread.allocate_lock()  # Keeps a resend from following `finish`.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now, position = time.monotonic(), (frame, frame.f_lasti) if frame else None
        self.pending_since = self.pending_since or now
        if position == self._position or now - self.pending_since > _LONGEST_DELAY_SECONDS:
            self.pending_since = self._position = None
            raise KeyboardInterrupt
        self._position = position
        # Not `threading`, whose locks the interrupted code may hold.
        _thread.start_new_thread(self._resend, (_thread.get_ident(),))

    def finish(self) -> None:
        """Puts Python's own handler back, and raises what is pending."""
        with self._lock:
            _signal.signal(signal.SIGINT, signal.default_int_handler)
            pending, self.pending_since, self._position = self.pending_since, None, None
        if pending:
            raise KeyboardInterrupt

    def _resend(self, thread: int) -> None:
        time.sleep(_RESEND_SECONDS)
        with self._lock:
            if self.pending_since and _signal.getsignal(signal.SIGINT) is self:
                signal.pthread_kill(thread, signal.SIGINT)


def defers_ctrl_c(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Like asyncio, it leaves alone a program that has a handler of its own."""

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if (
            _signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            or _thread.get_ident() != threading.main_thread().ident
        ):
            return function(*args, **kwargs)
        handler = _DeferringHandler()
        _signal.signal(signal.SIGINT, handler)
        try:
            return function(*args, **kwargs)
        finally:
            handler.finish()

    return guarded
