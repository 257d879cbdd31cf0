"""Clean-up that is safe to ask for from a finalizer."""

from __future__ import annotations

import collections
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeAlias

Chore: TypeAlias = Callable[[], object]

_logger = logging.getLogger("gpumemd")


def on_collection(owner: object, action: Chore) -> Chore:
    """Calls `action`, which must not block, when `owner` is collected. Returns a canceller."""
    finalizer = weakref.finalize(owner, action)
    finalizer.atexit = False
    return finalizer.detach


class Janitor:
    """Runs chores in order on a thread, which ends when the janitor is collected.

    The garbage collector can run a finalizer on any thread, between any two statements, under any
    lock. So a finalizer only calls `defer`, which takes no lock and never waits.
    """

    def __init__(self) -> None:
        # A chore stays here while it runs, so empty means idle.
        self._chores: collections.deque[Chore] = collections.deque()
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self._chores, self._bell), name="gpumemd-janitor", daemon=True
        )
        self._thread.start()
        bell = self._bell
        on_collection(self, lambda: bell.put(False))

    def defer(self, chore: Chore) -> None:
        self._chores.append(chore)
        self._bell.put(True)

    def watch(self, owner: object, chore: Chore) -> None:
        """Defers `chore` when `owner` is collected."""
        on_collection(owner, lambda: self.defer(chore))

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


def _serve(chores: collections.deque[Chore], bell: queue.SimpleQueue[bool]) -> None:
    go_on = True
    while go_on:
        go_on = bell.get()
        while chores:
            try:
                chores[0]()
            except Exception:
                _logger.exception("clean-up failed")
            chores.popleft()
