"""`use`: mappings that are resident inside a block, and that the daemon may recall outside it."""

from __future__ import annotations

import contextlib
import functools
import math
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from . import _errors as errors
from ._connection import Connection
from ._info import BundleInfo
from ._interrupts import defers_ctrl_c
from ._publish import current_version
from ._recalls import Recallable, entered_offers, held_names
from ._resource import Resource

DEFAULT_TIMEOUT = 300.0
_LONGEST_WAIT = 365 * 86400.0


_Bundle = TypeVar("_Bundle", bound=Resource)


class Mapped(Protocol):
    """A `BundleMapping`."""

    _connection: Connection
    _generation: int

    @property
    def info(self) -> BundleInfo: ...

    @property
    def mapped(self) -> bool: ...


class Owner(Protocol):
    """Mappings that are unmapped and remapped together: a `BundleMapping` or `Weights`."""

    def _offered(self) -> Sequence[Mapped]: ...

    def _unmap_for_recall(self) -> None: ...

    def _remap_for_use(self) -> None:
        """Maps the bundles again, opening them with `Offer.open`."""


class Offer(Generic[_Bundle]):
    """Counts an owner's users, and unmaps it when the daemon recalls its memory. Thread-safe.

    A recall is answered when the last user has left. Until then no new one enters, or a busy model
    would starve the others; except for a thread that is inside another block, which must not wait.
    """

    def __init__(self, owner: Owner, open_bundle: Callable[..., _Bundle]) -> None:
        self._owner, self._open_bundle = weakref.ref(owner), open_bundle
        self._changed = threading.Condition()  # Guards the next three.
        self._users = 0
        self._is_recalled = False
        self._is_changing = False  # One thread has exclusive use of the fields below.
        self._registration: _Registration | None = None
        self._names: set[str] = set()
        self._is_announced = False  # Whether the daemon has been told that it is in use.
        self._thread = threading.local()

    @contextlib.contextmanager
    def use(self, timeout: float | None) -> Iterator[None]:
        if timeout is not None and not timeout >= 0:
            raise errors.InvalidArgumentError(f"timeout must not be negative, but is {timeout}")
        deadline = time.monotonic() + min(math.inf if timeout is None else timeout, _LONGEST_WAIT)
        self._connection.lease.transport.check_not_inherited()
        uses, holding = entered_offers(), held_names()
        with contextlib.ExitStack() as block:
            with contextlib.ExitStack() as pins:
                if holding and self._is_changing and not self._is_mapped:
                    # The thread that is waking it may be in line behind one that waits for ours.
                    for name in self.names:
                        pins.enter_context(self._open_waiting(name, deadline, holding))
                self._enter(block, deadline, holding)
            uses.append(self)
            block.callback(uses.remove, self)
            yield

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Puts off recalls, for a change that the program makes itself."""
        if self._registration is None or self._is_changing_here:
            yield
            return
        with self._changed:
            self._changed.wait_for(lambda: not self._is_changing)
            self._users += 1
        try:
            yield
        finally:
            self._leave()

    def open(self, name: str) -> _Bundle:
        """Within `use`, it waits for room."""
        if (wait := getattr(self._thread, "remapping", None)) is None:
            connection = self._connection
            return connection.recovering(lambda: self._open_bundle(connection, name))
        deadline, holding = wait
        bundle = self._open_waiting(name, deadline, holding, announces=True)
        holding.append(name)
        return bundle

    @property
    def names(self) -> list[str]:
        return [mapping.info.name for mapping in self._mappings]

    def cancel_recall(self) -> None:
        with self._changed:
            self._is_recalled = False
            self._changed.notify_all()

    def recall(self) -> None:
        with self._changed:
            self._is_recalled = True
            if self._users or self._is_changing:
                return
            self._is_changing = True
        self._become_idle()

    @property
    def _mappings(self) -> Sequence[Mapped]:
        return () if (owner := self._owner()) is None else owner._offered()

    @property
    def _connection(self) -> Connection:
        if not (mappings := self._mappings):
            raise errors.UnknownHandleError("the mapping was released")
        return mappings[0]._connection

    @property
    def _is_mapped(self) -> bool:
        return all(mapping.mapped for mapping in self._mappings)

    @property
    def _is_changing_here(self) -> bool:
        """Whether this thread is the one that is changing it."""
        return bool(getattr(self._thread, "is_changing", False))

    @defers_ctrl_c
    def _enter(self, block: contextlib.ExitStack, deadline: float, holding: list[str]) -> None:
        def may_enter() -> bool:
            return not self._is_changing and (bool(holding) or not self._is_recalled)

        with self._changed:
            if not self._changed.wait_for(may_enter, max(deadline - time.monotonic(), 0)):
                raise errors.TimeoutError(
                    f"other threads did not finish with {self.names[0]!r} in time"
                )
            self._users += 1
            block.callback(self._leave)
            if self._is_announced and self._is_mapped:
                return
            self._is_changing = True
        try:
            self._thread.is_changing = True
            self._announce(in_use=True)
            if not self._is_mapped:
                self._remap_for_use(deadline, holding)
        finally:
            self._thread.is_changing = False
            with self._changed:
                self._is_changing = False
                self._changed.notify_all()

    def _remap_for_use(self, deadline: float, holding: list[str]) -> None:
        while owner := self._owner():
            self._thread.remapping = deadline, list(holding)
            try:
                owner._remap_for_use()
                self._announce(in_use=True)  # Its bundles may have other names now.
                return
            except errors.BusyError:
                # A deadlock: two workers each held some of their bundles. Back off and retry.
                if holding or time.monotonic() >= deadline:
                    raise
            finally:
                self._thread.remapping = None
            time.sleep(random.uniform(0.01, 0.1))

    def _open_waiting(
        self, name: str, deadline: float, holding: list[str], *, announces: bool = False
    ) -> _Bundle:
        def attempt() -> _Bundle:
            if announces:
                self._announce(in_use=True, also=name)
            wait_ms = max(math.ceil(1000 * (deadline - time.monotonic())), 1)
            return self._open_bundle(connection, name, wait_ms=wait_ms, holding=holding)

        connection = self._connection
        return connection.recovering(attempt)

    @defers_ctrl_c
    def _leave(self) -> None:
        with self._changed:
            self._users -= 1
            if self._users:
                return
            self._is_changing = True
        self._become_idle()

    def _become_idle(self) -> None:
        """With no user left: tells the daemon so, or answers its recall."""
        self._thread.is_changing = True
        try:
            if not self._is_recalled and self._is_mapped and not self._is_stale:
                self._announce(in_use=False)
                with self._changed:
                    if not self._is_recalled:
                        self._is_changing = self._thread.is_changing = False
                        self._changed.notify_all()
                        return
            if (owner := self._owner()) is not None and self._can_remap():
                owner._unmap_for_recall()
        finally:
            if self._is_changing_here:
                self._thread.is_changing = False
                try:
                    self._withdraw()
                finally:
                    with self._changed:
                        self._is_recalled = self._is_changing = False
                        self._changed.notify_all()

    @property
    def _is_stale(self) -> bool:
        """Whether it was mapped under an earlier lease, which the daemon cannot ask to let go."""
        return not self._mappings or any(
            mapping._generation != mapping._connection.lease.generation
            for mapping in self._mappings
        )

    def _can_remap(self) -> bool:
        """Whether its versions are still published. If not, the mapping is the only copy."""
        try:
            return all(
                current_version(mapping._connection, mapping.info.name) == mapping.info.version
                for mapping in self._mappings
            )
        except errors.Error:
            return False

    def _announce(self, *, in_use: bool, also: str | None = None) -> None:
        connection = self._connection
        if self._registration and self._registration.recalls is not connection.recalls:
            self._withdraw()
        self._registration = registration = self._registration or _Registration(self, connection)
        names = {*self.names} | ({also} if also else set())
        names |= self._names if also else set()
        told = names, in_use, connection.lease.generation
        if registration.told != told:
            registration.told, self._is_announced = None, False  # In case Ctrl-C ends the call.
            registration.recalls.tell(registration.id, sorted(names), in_use=in_use)
        registration.told, self._names, self._is_announced = told, names, in_use

    def _withdraw(self) -> None:
        registration, self._registration, self._is_announced = self._registration, None, False
        if registration is not None:
            registration.forget()
            registration.recalls.withdraw(registration.id)


class _Registration:
    """An offer as one client's daemon knows it. It is withdrawn when the offer is collected."""

    def __init__(self, offer: Recallable, connection: Connection) -> None:
        self.recalls = connection.recalls
        self.id = self.recalls.add(offer)
        self.told: object = None
        withdraw = functools.partial(self.recalls.withdraw, self.id)
        self.forget = connection.lease.cleanup.watch(offer, withdraw)
