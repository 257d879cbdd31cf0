"""The numbers that make calls safe to repeat; see `gpumemd-sequence` in service.proto."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

_MAX_IN_FLIGHT = 256  # Bounds the size of the metadata.


class SequenceNumbers:
    """Thread-safe."""

    def __init__(self) -> None:
        # Reentrant, as a user's finalizer may call the client while its thread is in here.
        self._returned = threading.Condition(threading.RLock())
        self._last = 0
        self._awaited: set[int] = set()
        self.finished = 0
        """How many calls have returned."""

    @contextlib.contextmanager
    def take(self) -> Iterator[tuple[str, str]]:
        """The entry of one call's metadata. The call counts as awaited during the block."""
        number = 0
        try:
            with self._returned:
                while len(self._awaited) >= _MAX_IN_FLIGHT:
                    self._returned.wait()
                number = self._last = self._last + 1
                self._awaited.add(number)
                text = " ".join(map(str, sorted(self._awaited, reverse=True)))
            yield "gpumemd-sequence", text
        finally:
            with self._returned:
                self._awaited.discard(number)
                self.finished += 1
                self._returned.notify()
