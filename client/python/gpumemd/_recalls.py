"""Hearing which of a client's offers the daemon recalls."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from . import _errors as errors
from ._lease import Lease
from ._protocol import message

_LONGEST_POLL = 30.0
_RETRY_PAUSE = 0.25
_thread = threading.local()
_logger = logging.getLogger("gpumemd")


class Recallable(Protocol):
    @property
    def names(self) -> list[str]: ...

    def recall(self) -> None: ...

    def cancel_recall(self) -> None: ...


def entered_offers() -> list[Recallable]:
    """Those whose `use` block this thread has entered. Another may be the one to leave it."""
    offers: list[Recallable] = vars(_thread).setdefault("offers", [])
    return offers


def held_names() -> list[str]:
    return [name for offer in list(entered_offers()) for name in offer.names]


class Recalls:
    """Thread-safe. It has a thread while there are offers, and keeps none of them alive."""

    def __init__(
        self, lease: Lease, reconnect: weakref.WeakMethod[Callable[[float], None]]
    ) -> None:
        self._lease, self._reconnect = lease, reconnect
        self._ids = itertools.count(1)
        self._lock = threading.Lock()  # Guards what follows.
        self._offers: weakref.WeakValueDictionary[int, Recallable] = weakref.WeakValueDictionary()
        self._is_listening = False

    def add(self, offer: Recallable) -> int:
        """Returns its id."""
        with self._lock:
            self._offers[number := next(self._ids)] = offer
            if not self._is_listening:
                threading.Thread(target=self._listen, name="gpumemd-recalls", daemon=True).start()
                self._is_listening = True
        return number

    def withdraw(self, number: int) -> None:
        with self._lock:
            self._offers.pop(number, None)
        self.tell(number, [], in_use=False)

    def tell(self, number: int, names: list[str], *, in_use: bool) -> None:
        """Never fails, and hardly waits: a mapping is good without its daemon."""
        if not self._lease.transport.inherited:
            request = message("OfferRequest", id=number, names=names, in_use=in_use)
            with contextlib.suppress(errors.Error):
                self._lease.call(request, timeout=min(self._lease.options.timeout, 2))

    def _listen(self) -> None:
        lease, known = self._lease, set[int]()
        generation = lease.generation
        while live := self._live_ids():
            known &= live
            try:
                if generation == lease.generation:
                    wait = min(lease.options.timeout / 2, _LONGEST_POLL)
                    request = message("AwaitRecallRequest", known=known, wait_ms=round(1000 * wait))
                    recalled = set(lease.call(request).ids)
                else:  # The new lease has neither the offers nor the mappings.
                    generation, known, recalled = lease.generation, set(), live
            except errors.Error as error:
                self._recover(error)
                continue
            for number in known - recalled:
                self._cancel(number)
            for number in recalled - known:
                self._deliver(number)
            known = recalled

    def _live_ids(self) -> set[int]:
        """Without any, the thread is to end."""
        with self._lock:
            live = set(self._offers) if self._lease.transport.usable else set()
            self._is_listening = bool(live)
        return live

    def _cancel(self, number: int) -> None:
        if (offer := self._offers.get(number)) is not None:
            offer.cancel_recall()

    def _deliver(self, number: int) -> None:
        if (offer := self._offers.get(number)) is None:
            self.withdraw(number)
            return
        try:
            offer.recall()
        except Exception:
            _logger.exception("cannot let go of a bundle that the daemon has recalled")

    def _recover(self, error: errors.Error) -> None:
        """A lease that merely ended stays so, as for other calls."""
        if not isinstance(error, errors.LeaseEndedError) and (reconnect := self._reconnect()):
            generation = self._lease.generation
            with contextlib.suppress(errors.Error):
                reconnect(0)
            del reconnect
            if generation != self._lease.generation:
                return
        time.sleep(_RETRY_PAUSE)
