"""The permutations that bench/plans.py measures."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Permutation:
    """Row-major to row-major, as `numpy.transpose(axes)`."""

    element_bytes: int
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return self.element_bytes * math.prod(self.shape)

    @property
    def permuted_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    def __str__(self) -> str:
        return f"{self.element_bytes}-byte {self.shape} to {self.axes}"


COMMON = [
    Permutation(4, (16384, 16384), (1, 0)),
    Permutation(2, (16384, 16384), (1, 0)),
    Permutation(1, (16384, 16384), (1, 0)),
    Permutation(2, (64, 256, 112, 112), (0, 2, 3, 1)),
    Permutation(2, (32, 4096, 32, 128), (0, 2, 1, 3)),
    Permutation(1, (256, 720, 1280, 3), (0, 3, 1, 2)),
    Permutation(4, (24,) * 6, (5, 3, 1, 4, 2, 0)),
]


def random_permutation(seed: int, least_bytes: int) -> Permutation:
    """Of rank 2 to 6, never the identity, with extents that are as often odd as even."""
    dice = random.Random(seed)
    element_bytes = dice.choice([1, 2, 4, 8])
    rank = dice.randint(2, 6)
    elements = least_bytes / element_bytes
    weights = [dice.uniform(0.2, 1) for _ in range(rank)]
    shape = sorted(max(2, round(elements ** (weight / sum(weights)))) for weight in weights)
    shape[-1] = math.ceil(elements / math.prod(shape[:-1]))
    dice.shuffle(shape)
    axes = list(range(rank))
    while axes == sorted(axes):
        dice.shuffle(axes)
    return Permutation(element_bytes, tuple(shape), tuple(axes))
