"""What all objects share that hold something of the daemon's."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import Self


class Resource(abc.ABC):
    """Released by `release`, at the end of a `with` block, or when collected."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @abc.abstractmethod
    def release(self) -> None: ...
