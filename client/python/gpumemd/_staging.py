"""Large transfers on the daemon's host: threads fill mapped, pinned slots and the daemon copies."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import _errors as errors
from ._host import available_cpus
from ._lease import Lease
from ._mapper import Mapper
from ._memory import MIB, Bytes, round_up
from ._place import Place, copy_request
from ._protocol import Message, message
from ._stop import Stop
from ._stripes import Progress, Stripe, move_stripes
from ._write import Write

# A call costs Python far more than it costs C++, so slots are few and large.
SLOT_BYTES = 20 * MIB
_MAX_SLOTS = 12
_MAX_SHORT_STRIPES = 8  # Only stripes that fill their slots pay for more threads.
_SHORTEST_STRIPE = 4 * MIB
_IDLE_SECONDS = 2.0
_POLL_SECONDS = 0.05

# What keeps a client from staging, but not from using gRPC.
_REFUSALS = (
    errors.NotLocalError,
    errors.OperatingSystemError,
    errors.OutOfMemoryError,
    errors.PermissionDeniedError,
    errors.PinningRefusedError,
    errors.LimitExceededError,
    errors.UnsupportedError,
)


class NoSlotError(Exception):
    """Not one slot can be had. The message says why."""


@dataclass(frozen=True)
class _Slot:
    handle: str
    memory: Bytes
    generation: int


class Staging:
    """A client's slots, made as transfers need them and given back when idle. Thread-safe.

    A transfer that raises NoSlotError can be made again over gRPC.
    """

    def __init__(self, lease: Lease, mapper: Mapper) -> None:
        self._lease = lease
        self._mapper = mapper
        # With one CPU, a second thread still fills its slot while the first one's is on the bus.
        self._workers = max(2, min(available_cpus(), _MAX_SLOTS))

        self._changed = threading.Condition()  # Guards what follows.
        self._free: list[_Slot] = []
        self._count = 0  # Free, lent or being made.
        self._last_used = 0.0
        self._refusal = ""
        self._refused_until = 0.0
        self._reaper: threading.Thread | None = None

    def obstacle(self) -> str | None:
        """Why staging cannot be used now, if it cannot."""
        try:
            with self._borrow():
                return None
        except NoSlotError as error:
            return str(error)

    def upload(self, write: Write, data: Bytes, progress: Progress | None) -> None:
        def move(stripe: Stripe) -> None:
            with self._borrow(stripe.stop) as slot:
                slot.memory[: stripe.size] = data[stripe.span]
                to = write.place.after(stripe.offset)
                copy = copy_request(to, Place(slot.handle), stripe.size, write.part(stripe.size))
                self._lease.call(copy, stripe.stop)

        self._move(move, data.size, progress)

    def download(self, place: Place, out: Bytes, progress: Progress | None) -> None:
        def move(stripe: Stripe) -> None:
            with self._borrow(stripe.stop) as slot:
                copy = copy_request(Place(slot.handle), place.after(stripe.offset), stripe.size)
                self._lease.call(copy, stripe.stop)
                out[stripe.span] = slot.memory[: stripe.size]

        self._move(move, out.size, progress)

    def give_back(self) -> None:
        """Releases the slots that are not in use."""
        with self._changed:
            while self._free:
                self._discard(self._free.pop())

    def _move(self, move: Callable[[Stripe], None], total: int, progress: Progress | None) -> None:
        if total <= _SHORTEST_STRIPE:
            move(Stripe(worker=0, offset=0, size=total))  # Not worth a thread.
            return
        with self._borrow():
            pass  # Fails, if it must, before any thread has started.
        even_share = round_up(total // min(self._workers, _MAX_SHORT_STRIPES), MIB)
        move_stripes(
            move,
            total=total,
            stripe_size=min(max(even_share, _SHORTEST_STRIPE), SLOT_BYTES),
            workers=self._workers,
            stall_timeout=self._lease.options.timeout,
            progress=progress,
        )

    @contextlib.contextmanager
    def _borrow(self, stop: Stop | None = None) -> Iterator[_Slot]:
        slot = None
        while slot is None:
            slot = self._take(stop) or self._make()
        try:
            yield slot
        except BaseException:
            # The daemon may yet read or write the slot, so it is never used again.
            self._discard(slot)
            raise
        with self._changed:
            if slot.generation != self._lease.generation:
                self._discard(slot)
                return
            self._free.append(slot)
            self._last_used = time.monotonic()
            self._changed.notify()
            if self._reaper is None:
                self._reaper = threading.Thread(
                    target=self._reap, name="gpumemd-staging", daemon=True
                )
                self._reaper.start()

    def _take(self, stop: Stop | None) -> _Slot | None:
        """A free slot, or None and the duty to call `_make`."""
        with self._changed:
            while not self._free:
                refused = time.monotonic() < self._refused_until
                if refused and self._count == 0:
                    raise NoSlotError(self._refusal)
                if not refused and self._count < self._workers:
                    self._count += 1
                    return None
                if stop:
                    stop.check()
                self._changed.wait(_POLL_SECONDS)
            return self._free.pop()

    def _make(self) -> _Slot | None:
        """A new slot, or None if it is refused. No other is then asked for, for a while."""
        try:
            return self._allocate()
        except BaseException as error:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()
                if not isinstance(error, _REFUSALS):
                    raise
                self._refusal = str(error)
                self._refused_until = time.monotonic() + _IDLE_SECONDS
            return None

    def _allocate(self) -> _Slot:
        self._mapper.connect()
        if not self._lease.info.may_map:
            raise errors.PermissionDeniedError("the client's credentials may not map memory")
        request = message("AllocateRequest", size_bytes=SLOT_BYTES, pinned=True, staging=True)
        generation = self._lease.generation

        def adopt(reply: Message) -> _Slot:
            (region,) = self._mapper.map([reply.buffer.handle], writable=True)
            return _Slot(reply.buffer.handle, region.as_bytes(), generation)

        return self._lease.make(request, adopt)

    def _discard(self, slot: _Slot) -> None:
        self._lease.drop("handle", slot.handle, slot.generation)
        with self._changed:
            self._count -= 1
            self._changed.notify()

    def _reap(self) -> None:
        while True:
            time.sleep(_IDLE_SECONDS / 4)
            with self._changed:
                if time.monotonic() - self._last_used >= _IDLE_SECONDS:
                    self.give_back()
                if self._count == 0:
                    self._reaper = None
                    return
