"""Moving a long range as stripes, on several threads."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ._errors import TimeoutError
from ._stop import Stop

Progress: TypeAlias = Callable[[int, int], object]
"""Gets the bytes done and the total, on the calling thread: now and then, and once at the end."""

_WATCH_INTERVAL = 0.05


@dataclass
class Stripe:
    worker: int
    offset: int
    size: int
    stop: Stop
    done: int = 0
    """The most that any attempt has moved."""
    last_moved: float = 0

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    def moved(self, size: int) -> None:
        """Notes that the current attempt has moved `size` bytes in all."""
        self.done = max(self.done, size)
        self.last_moved = time.monotonic()


def move_stripes(
    move: Callable[[Stripe], None],
    *,
    total: int,
    stripe_size: int,
    workers: int,
    stall_timeout: float,
    progress: Progress | None,
) -> None:
    """Calls `move` for each stripe. However this ends, no worker is still at work afterwards."""
    stop = Stop()
    offsets = range(0, total, stripe_size)
    pending = iter(offsets)
    taking = threading.Lock()
    latest: dict[int, Stripe] = {}  # By worker. Guarded by `taking`, as is `retired_bytes`.
    retired_bytes = 0  # Of the stripes before those.
    failures: list[BaseException] = []
    # Held while at work. A thread whose start or join was ended by Ctrl-C cannot be joined.
    busy = [threading.Lock() for _ in range(min(workers, len(offsets)))]

    def take(worker: int) -> Stripe | None:
        nonlocal retired_bytes
        stop.check()
        with taking:
            if (offset := next(pending, None)) is None:
                return None
            stripe = Stripe(worker, offset, min(stripe_size, total - offset), stop)
            if previous := latest.get(worker):
                retired_bytes += previous.size
                stripe.last_moved = previous.last_moved
            latest[worker] = stripe
            return stripe

    def work(worker: int) -> None:
        try:
            with busy[worker]:
                while stripe := take(worker):
                    move(stripe)
                    stripe.moved(stripe.size)
        except BaseException as error:
            failures.append(error)
            stop.request()

    def watch() -> None:
        with taking:
            done = retired_bytes + sum(stripe.done for stripe in latest.values())
            last_moved = max([start, *(stripe.last_moved for stripe in latest.values())])
        if time.monotonic() - last_moved > stall_timeout:
            raise TimeoutError(
                f"the transfer stood still for {stall_timeout:g} s, at {done} of {total} bytes"
            )
        if progress and done < total and not failures:
            progress(done, total)

    start = time.monotonic()
    threads: list[threading.Thread] = []
    try:
        for worker in range(len(busy)):
            thread = threading.Thread(
                target=work, args=(worker,), name="gpumemd-transfer", daemon=True
            )
            thread.start()
            threads.append(thread)
        for thread in threads:
            thread.join(_WATCH_INTERVAL)
            while thread.is_alive():
                watch()
                thread.join(_WATCH_INTERVAL)
        if failures:
            raise failures[0]
    finally:
        stop.request()
        for lock in busy:
            with lock:
                pass
        for thread in threads:
            thread.join()
        failures.clear()  # They refer to this frame.
