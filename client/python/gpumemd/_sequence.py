"""The numbers that make calls safe to repeat; see `gpumemd-sequence` in service.proto."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TypeAlias

_MAX_IN_FLIGHT = 256  # Bounds the size of the metadata.

Entry: TypeAlias = tuple[str, str]


class SequenceNumbers:
    """Thread-safe."""

    def __init__(self) -> None:
        # Reentrant, as a user's finalizer may call the client while its thread is in here.
        # Taken directly: Ctrl-C can strike in a Condition's `__enter__`, and leave its lock held.
        self._lock = threading.RLock()
        self._returned = threading.Condition(self._lock)
        self._last = 0
        self._awaited: set[int] = set()
        self.finished = 0
        """How many calls have returned."""

    @contextlib.contextmanager
    def take(self, *, urgent: bool = False) -> Iterator[tuple[int, Entry]]:
        """One call's number and its entry of metadata. The call is awaited during the block.

        An urgent one does not wait for others to return, however many are in flight.
        """
        number = 0
        try:
            with self._lock:
                while len(self._awaited) >= _MAX_IN_FLIGHT and not urgent:
                    self._returned.wait()
                number = self._last = self._last + 1
                self._awaited.add(number)
                text = " ".join(map(str, sorted(self._awaited, reverse=True)))
            yield number, ("gpumemd-sequence", text)
        finally:
            self.finish(number)

    def finish(self, number: int) -> None:
        """Later calls no longer list this one. Repeating it is harmless."""
        with self._lock:
            self._awaited.discard(number)
            self.finished += 1
            self._returned.notify()
