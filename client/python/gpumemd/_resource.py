"""What all objects share that hold something of the daemon's."""

from __future__ import annotations

import abc
import functools
from typing import TYPE_CHECKING

from ._lease import Kind

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._connection import Connection


class Resource(abc.ABC):
    """Released by `release`, at the end of a `with` block, or when collected."""

    # For those that are mappings too, which would compare their values and have no hash.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @abc.abstractmethod
    def release(self) -> None: ...


class Reference:
    """The name of something that a lease has. If owned, that ends when this is collected."""

    def __init__(self, connection: Connection, kind: Kind, name: str, *, owned: bool = True):
        self.connection = connection
        """Keeps the lease from ending."""
        self.name = name
        self.owned = owned
        self._kind = kind
        self._generation = connection.lease.generation
        self._drop = functools.partial(connection.lease.drop, kind, name, self._generation)
        if owned:
            self._detach = connection.lease.janitor.watch(self, self._drop)

    @property
    def current(self) -> bool:
        """False once the client has another lease than the one that this was made under."""
        return self._generation == self.connection.lease.generation

    def end(self) -> None:
        """Ends it now. Harmless if it, or its lease, has ended."""
        if self.owned and self.current:
            self.connection.lease.end(self._kind, self.name)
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
