"""Ownership of objects in the daemon."""

from __future__ import annotations

import abc
import functools
from typing import TYPE_CHECKING

from ._lease import Kind, Lease

if TYPE_CHECKING:
    from typing_extensions import Self


class Resource(abc.ABC):
    """Released by `release`, at the end of a `with` block, or when collected."""

    # Subclasses that are also a collections.abc.Mapping would compare by value and have no hash.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @abc.abstractmethod
    def release(self) -> None: ...


class Reference:
    """The id of one of a lease's objects. An owned object is ended when this is collected."""

    def __init__(self, owner: object, lease: Lease, kind: Kind, name: str, *, owned: bool = True):
        self._owner = owner  # Keeps the lease from ending.
        self._lease, self._kind = lease, kind
        self.owned = False
        self.loss = ""
        """Why it could not be opened again after a restart, if so."""
        self.bind(name, owned=owned)

    @property
    def current(self) -> bool:
        """False once the client has another lease than the one that this was made under."""
        return self._generation == self._lease.generation

    def bind(self, name: str, *, owned: bool = True) -> None:
        """Makes it refer to something of the current lease. What it was before is forgotten."""
        self.disown()
        self.name, self.owned = name, owned
        self._generation = self._lease.generation
        self._drop = functools.partial(self._lease.drop, self._kind, name, self._generation)
        if owned:
            self._detach = self._lease.cleanup.watch(self, self._drop)

    def end(self) -> None:
        """Ends it now. Harmless if it, or its lease, has ended."""
        if self.owned and self.current:
            self._lease.end(self._kind, self.name)
        self.disown()

    def drop(self) -> None:
        """Ends it soon, without waiting."""
        if self.owned:
            self._drop()
            self.disown()

    def disown(self) -> None:
        if self.owned:
            self.owned = False
            self._detach()
