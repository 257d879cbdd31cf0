"""Raw memory as NumPy arrays, whose copies run without the interpreter's lock."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = npt.NDArray[np.uint8]

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_NOWHERE = 256  # For empty arrays, as NumPy takes a null address to mean "allocate".


class _Window:
    def __init__(self, owner: object, interface: dict[str, object]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def array_at(
    address: int,
    shape: Sequence[int],
    *,
    owner: object,
    writable: bool,
    dtype: npt.DTypeLike = np.uint8,
    strides: Sequence[int] | None = None,
) -> Array:
    """An array over memory that `owner` keeps valid. It holds `owner`. Strides count items."""
    item_size = np.dtype(dtype).itemsize
    interface: dict[str, object] = {
        "version": 3,
        "data": (address or _NOWHERE, not writable),
        "typestr": f"|V{item_size}",
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(step * item_size for step in strides),
    }
    return np.asarray(_Window(owner, interface)).view(dtype)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def bytes_of(contiguous: Array) -> Bytes:
    if contiguous.nbytes == 0:  # Its items may have no width, which a view cannot divide.
        return np.empty(0, np.uint8)
    return contiguous.reshape(-1).view(np.uint8)


def writable(blank: bytes) -> Bytes:
    """An array to fill new `bytes` through, as C would, before anyone else sees them."""
    address = address_of(np.frombuffer(blank, np.uint8))
    return array_at(address, (len(blank),), owner=blank, writable=True)


def convert(array: Array, dtype: npt.DTypeLike | None, copy: bool | None) -> Array:
    """What `__array__` owes its caller."""
    result = array.astype(array.dtype if dtype is None else np.dtype(dtype), copy=bool(copy))
    if copy is False and result is not array:
        raise ValueError(f"{array.dtype} cannot be seen as {result.dtype} without a copy")
    return result


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
