"""Steps that all ranks of a model take together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed

from .._errors import Error

_T = TypeVar("_T")


class Ranks:
    """`group` is a process group that works on host memory, or None for a rank by itself."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.count: int = 1 if group is None else group.size()
        self._rank: int = 0 if group is None else group.rank()

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value, group=self._group)
        return values

    def together(self, step: Callable[[], _T]) -> _T:
        """If the step fails on one rank, it raises on all, so that none waits for the others."""
        try:
            result = step()
        except Exception as error:
            self.gather(error if isinstance(error, Error) else Error(repr(error)))
            raise
        failures: list[Error | None] = self.gather(None)
        if failure := next(filter(None, failures), None):
            raise failure
        return result

    def in_turn(self, step: Callable[[], _T]) -> _T:
        """One rank after another. Engines that take claims in this order cannot deadlock."""
        for _ in range(self._rank):
            self.together(lambda: None)
        result = self.together(step)
        for _ in range(self._rank + 1, self.count):
            self.together(lambda: None)
        return result
