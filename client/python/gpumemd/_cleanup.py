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

Task: TypeAlias = Callable[[], object]

_Entry: TypeAlias = "Task | weakref.ref[object]"

_logger = logging.getLogger("gpumemd")
# By the id of a weak reference: its task, and what must live until that has run.
_watches: dict[int, tuple[Task, object]] = {}


class CleanupThread:
    """Runs tasks in order on a thread, which ends when this is collected.

    The garbage collector can run a finalizer on any thread, between any two statements, under any
    lock. So a finalizer only calls `defer`, which takes no lock and never waits.
    """

    def __init__(self) -> None:
        # A task stays here while it runs, so empty means idle.
        self._tasks: collections.deque[_Entry] = collections.deque()
        self._wakeups: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self._tasks, self._wakeups), name="gpumemd-cleanup", daemon=True
        )
        self._thread.start()
        weakref.finalize(self, self._wakeups.put, False).atexit = False

    def defer(self, task: Task) -> None:
        self._tasks.append(task)
        self._wakeups.put(True)

    def watch(self, owner: object, task: Task) -> Task:
        """Defers `task` when `owner` is collected. Returns a canceller."""
        # These callbacks are C. Ctrl-C could strike in one that is Python, and lose the task.
        waker = weakref.ref(owner, self._wakeups.put)
        entry = weakref.ref(owner, self._tasks.append)  # The later callback is called first.
        _watches[id(entry)] = task, (self, waker, entry)
        return functools.partial(_watches.pop, id(entry), None)

    @defers_ctrl_c
    def run(self, task: Task) -> None:
        """Runs `task` after the earlier ones. Ctrl-C ends the wait, even if `task` is in C."""
        if threading.current_thread() is self._thread:
            task()
            return
        outcome: Future[object] = Future()

        def report() -> None:
            try:
                outcome.set_result(task())
            except Exception as error:
                outcome.set_exception(error)

        self.defer(report)
        outcome.result()

    def flush(self) -> None:
        """Waits for the tasks deferred so far."""
        if self._tasks:
            self.run(lambda: None)


def _task_of(entry: _Entry) -> Task:
    return _watches.pop(id(entry))[0] if isinstance(entry, weakref.ref) else entry


def _serve(tasks: collections.deque[_Entry], wakeups: queue.SimpleQueue[object]) -> None:
    is_running = True
    while is_running:
        is_running = wakeups.get() is not False
        while tasks:
            try:
                _task_of(tasks[0])()
            except Exception:
                _logger.exception("clean-up failed")
            tasks.popleft()
