"""What all objects share that hold something of the daemon's."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import Self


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
