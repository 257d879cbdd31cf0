"""Clean-up that is safe to ask for from a finalizer."""

from __future__ import annotations

import collections
import functools
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeAlias

from ._interrupts import defers_ctrl_c

Chore: TypeAlias = Callable[[], object]

_Entry: TypeAlias = "Chore | weakref.ref[object]"

_logger = logging.getLogger("gpumemd")
# By the id of a weak reference: its chore, and what must live until that has run.
_watches: dict[int, tuple[Chore, object]] = {}


def on_collection(owner: object, action: Chore) -> None:
    """Calls `action`, which must not block, when `owner` is collected."""
    weakref.finalize(owner, action).atexit = False


class Janitor:
    """Runs chores in order on a thread, which ends when the janitor is collected.

    The garbage collector can run a finalizer on any thread, between any two statements, under any
    lock. So a finalizer only calls `defer`, which takes no lock and never waits.
    """

    def __init__(self) -> None:
        # A chore stays here while it runs, so empty means idle.
        self._chores: collections.deque[_Entry] = collections.deque()
        self._bell: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self._chores, self._bell), name="gpumemd-janitor", daemon=True
        )
        self._thread.start()
        bell = self._bell
        on_collection(self, lambda: bell.put(False))

    def defer(self, chore: Chore) -> None:
        self._chores.append(chore)
        self._bell.put(True)

    def watch(self, owner: object, chore: Chore) -> Chore:
        """Defers `chore` when `owner` is collected. Returns a canceller."""
        # These callbacks are C. Ctrl-C could strike in one that is Python, and lose the chore.
        ringer = weakref.ref(owner, self._bell.put)
        entry = weakref.ref(owner, self._chores.append)  # The later callback is called first.
        _watches[id(entry)] = chore, (self, ringer, entry)
        return functools.partial(_watches.pop, id(entry), None)

    @defers_ctrl_c
    def run(self, chore: Chore) -> None:
        """Runs `chore` after the earlier ones. Ctrl-C ends the wait, even if `chore` is in C."""
        if threading.current_thread() is self._thread:
            chore()
            return
        outcome: Future[object] = Future()

        def report() -> None:
            try:
                outcome.set_result(chore())
            except Exception as error:
                outcome.set_exception(error)

        self.defer(report)
        outcome.result()

    def flush(self) -> None:
        """Waits for the chores deferred so far."""
        if self._chores:
            self.run(lambda: None)


def _chore_of(entry: _Entry) -> Chore:
    return _watches.pop(id(entry))[0] if isinstance(entry, weakref.ref) else entry


def _serve(chores: collections.deque[_Entry], bell: queue.SimpleQueue[object]) -> None:
    go_on = True
    while go_on:
        go_on = bell.get() is not False
        while chores:
            try:
                _chore_of(chores[0])()
            except Exception:
                _logger.exception("clean-up failed")
            chores.popleft()
