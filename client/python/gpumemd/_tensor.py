"""Typed, strided views of buffers, and copies between them that stay on the daemon's devices."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from . import _strided, _views
from ._buffer import Buffer, allocate, check_range, releasing_on_failure
from ._connection import Connection
from ._data import Data, Elements
from ._errors import InvalidArgumentError, OutOfMemoryError
from ._layout import Dtype, LaidOut, Layout
from ._mapping import Mapping
from ._memory import MIB, Array, address_of, array_at
from ._stream import Stream
from ._strided import Shards
from ._stripes import Progress

SCRATCH_BYTES = 64 * MIB
"""The most that a scattered tensor takes in the daemon on its way to or from this process."""


class Tensor(LaidOut):
    """A buffer seen as elements.

    Strides count elements and may be zero or negative; none means row-major. `offset` is the byte
    at which all indices are zero.

    Indexing, as NumPy's with integers, slices, Ellipsis and None, gives a view and makes no call.
    Copies go on the default streams and return once queued. A scattered tensor travels to or from
    this process through at most 64 MiB of scratch memory in the daemon.
    """

    def __init__(
        self,
        buffer: Buffer,
        dtype: Dtype | npt.DTypeLike,
        shape: Iterable[int],
        *,
        strides: Iterable[int] | None = None,
        offset: int = 0,
    ) -> None:
        self._buffer = buffer
        self._layout = Layout.make(Dtype.of(dtype), shape, strides, offset)
        span = self._layout.span
        check_range("a tensor", buffer.size, span.start, span.stop - span.start)

    def __repr__(self) -> str:
        return f"<gpumemd.Tensor {self.dtype.name}{list(self.shape)} on {self._buffer._device}>"

    def __getitem__(self, key: _views.Index) -> Tensor:
        return Tensor._trusted(self._buffer, _views.index(self._layout, key))

    def __setitem__(self, key: _views.Index, source: Tensor | ShardedTensor | Data) -> None:
        self[key].copy_from(source)

    @property
    def buffer(self) -> Buffer:
        """Views share one, and so may the tensors of a bundle."""
        return self._buffer

    @property
    def device(self) -> str:
        """As `Buffer.device`."""
        return self._buffer.device

    @property
    def offset(self) -> int:
        return self._layout.offset

    def is_contiguous(self) -> bool:
        """Whether the elements are packed in row-major order."""
        return self._layout.contiguous

    def permute(self, *axes: int | Iterable[int]) -> Tensor:
        """A view whose axis i is this tensor's `axes[i]`. They may also come as one sequence."""
        order = [i for axis in axes for i in (axis if isinstance(axis, Iterable) else [axis])]
        return Tensor._trusted(self._buffer, _views.permute(self._layout, order))

    def contiguous(self) -> Tensor:
        """This tensor if it is row-major, and otherwise a `clone`."""
        return self if self.is_contiguous() else self.clone()

    def clone(self, device: str | None = None) -> Tensor:
        """A row-major, writable copy, by default on the same device."""
        return _gather(self, self._buffer, device)

    def shard(self, axis: int, devices: Sequence[str]) -> ShardedTensor:
        """A copy, cut along `axis` into one row-major part on each of `devices`.

        The parts have equal extents, rounded up, so the last ones may be short or empty.
        """
        return _shard(self, self._buffer._connection, axis, devices)

    def copy_from(
        self,
        source: Tensor | ShardedTensor | Data,
        *,
        streams: Sequence[Stream] = (),
        wait: bool = False,
    ) -> None:
        """Writes the elements of `source`, which has the same dtype and shape.

        The two may overlap only if both are contiguous.

        Args:
            source: A tensor on any of the daemon's devices, or anything that `Buffer.upload` takes.
                That is uploaded, and complete on return.
            streams: One on each device of either tensor, in any order, in place of the default
                streams. Not for an upload.
            wait: Return when the copy is done, not when it is queued.
        """
        _copy(self, source, streams, wait)

    def numpy(self, *, progress: Progress | None = None) -> Array:
        """Downloads the elements, and nothing between them, into a new row-major array."""
        span = self._layout.span
        if self.is_contiguous() or len(span) <= min(self.nbytes, MIB):
            return self._download_span(progress)
        out = np.empty(self.shape, self.dtype.numpy())
        done = 0
        with self._pieces() as pieces:
            for key, scratch in pieces:
                scratch.copy_from(self[key])
                scratch.buffer.download(out=out[key])
                done += scratch.nbytes
                if progress:
                    progress(done, self.nbytes)
        return out

    def map(self, *, writable: bool = False) -> Mapping:
        """The elements themselves, as `Buffer.map` gives bytes."""
        return self._buffer._map(self._layout, writable)

    @classmethod
    def _trusted(cls, buffer: Buffer, layout: Layout) -> Tensor:
        """For a layout that is known to fit."""
        tensor = cls.__new__(cls)
        tensor._buffer, tensor._layout = buffer, layout
        return tensor

    def _as_shards(self) -> Shards:
        return Shards([(self._buffer, self._layout)])

    def _download_span(self, progress: Progress | None) -> Array:
        dtype, span = self.dtype.numpy(), self._layout.span
        raw = np.empty(len(span), np.uint8)
        self._buffer.download(offset=span.start, out=raw, progress=progress)
        elements = array_at(
            address_of(raw) + self.offset - span.start,
            self.shape,
            strides=self.strides,
            dtype=dtype,
            owner=raw,
            writable=True,
        )
        return np.asarray(elements, order="C")

    def _upload(self, array: Array) -> None:
        if self.is_contiguous():
            self._buffer.upload(array, offset=self.offset)
            return
        calls = -(-self.nbytes // SCRATCH_BYTES)
        with self._pieces() as pieces, self._as_shards().as_one_write(calls):
            for key, scratch in pieces:
                scratch.buffer.upload(array[key])
                self[key].copy_from(scratch, wait=True)

    @contextlib.contextmanager
    def _pieces(self) -> Iterator[Iterator[tuple[tuple[slice, ...], Tensor]]]:
        """The index of each piece, and a row-major tensor of its shape in one scratch buffer."""
        connection, size = self._buffer._connection, min(self.nbytes, SCRATCH_BYTES)
        try:
            scratch = allocate(connection, size, self._buffer.describe().device, staging=True)
        except OutOfMemoryError:
            scratch = allocate(connection, size, "cpu", staging=True)
        keys = _views.pieces(self.shape, SCRATCH_BYTES * 8 // self.dtype.bits)
        with scratch:
            yield ((key, Tensor(scratch, self.dtype, self[key].shape)) for key in keys)


@dataclasses.dataclass(frozen=True, repr=False)
class ShardedTensor:
    """One tensor as consecutive parts along an axis, each on a device of its own choosing.

    Made by `Tensor.shard`, or from tensors of one client that agree in dtype and in all extents but
    that of `axis`. Copies go on the default streams and return once queued.
    """

    shards: Sequence[Tensor]
    axis: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "shards", tuple(self.shards))
        if not self.shards:
            raise InvalidArgumentError("a sharded tensor needs at least one shard")
        first = self.shards[0]
        axis = _views.find_axis(self.axis, first.ndim)
        object.__setattr__(self, "axis", axis)
        _check_whole_bytes(first.dtype)

        def rest(tensor: Tensor) -> object:
            return tensor.dtype, tensor.ndim, tensor.shape[:axis], tensor.shape[axis + 1 :]

        for number, shard in enumerate(self.shards):
            if rest(shard) != rest(first):
                raise InvalidArgumentError(
                    f"shard {number} is {shard.dtype.name}{list(shard.shape)} and shard 0 is "
                    f"{first.dtype.name}{list(first.shape)}; they may differ only along axis {axis}"
                )

    def __repr__(self) -> str:
        return (
            f"<gpumemd.ShardedTensor {self.dtype.name}{list(self.shape)}, "
            f"in {len(self.shards)} shards along axis {self.axis}>"
        )

    @property
    def dtype(self) -> Dtype:
        return self.shards[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole."""
        extent = sum(shard.shape[self.axis] for shard in self.shards)
        return _with_extent(self.shards[0].shape, self.axis, extent)

    @property
    def devices(self) -> list[str]:
        return [shard.device for shard in self.shards]

    def gather(self, device: str | None = None) -> Tensor:
        """The whole as a row-major copy, by default on the first shard's device."""
        return _gather(self, self.shards[0].buffer, device)

    def reshard(self, axis: int, devices: Sequence[str] | None = None) -> ShardedTensor:
        """A copy that is cut anew, as by `Tensor.shard`, without being gathered on the way.

        By default it is on the same devices.
        """
        if devices is None:
            devices = [shard.buffer.describe().device for shard in self.shards]
        return _shard(self, self.shards[0].buffer._connection, axis, devices)

    def copy_from(
        self,
        source: Tensor | ShardedTensor | Data,
        *,
        streams: Sequence[Stream] = (),
        wait: bool = False,
    ) -> None:
        """As `Tensor.copy_from`."""
        _copy(self, source, streams, wait)

    def numpy(self) -> Array:
        """Downloads the whole into a new row-major array."""
        out = np.empty(self.shape, self.dtype.numpy())
        for shard, key in self._keyed():
            out[key] = shard.numpy()
        return out

    def _as_shards(self) -> Shards:
        return Shards([(shard.buffer, shard._layout) for shard in self.shards], self.axis)

    def _upload(self, array: Array) -> None:
        with self._as_shards().as_one_write(len(self.shards)):
            for shard, key in self._keyed():
                shard._upload(array[key])

    def _keyed(self) -> Iterator[tuple[Tensor, tuple[slice, ...]]]:
        """Each shard, with its index in the whole."""
        for shard, (_, _, box) in zip(self.shards, self._as_shards().boxes(), strict=True):
            yield shard, tuple(slice(held.start, held.stop) for held in box)


def allocate_tensor(
    connection: Connection, layout: Layout, device: str | None, **flags: bool
) -> Tensor:
    return Tensor._trusted(allocate(connection, layout.nbytes, device, **flags), layout)


def _copy(
    to: Tensor | ShardedTensor,
    source: Tensor | ShardedTensor | Data,
    streams: Sequence[Stream],
    wait: bool,
) -> None:
    if isinstance(source, Tensor | ShardedTensor):
        _check_alike(to, source.dtype, source.shape)
        _strided.copy(to._as_shards(), source._as_shards(), streams=streams, wait=wait)
        return
    if streams:
        raise InvalidArgumentError("an array is copied on the default streams; give no others")
    elements = Elements.to_read(source)
    layout = elements.layout(0)
    _check_alike(to, layout.dtype, layout.shape)
    if isinstance(to, Tensor) and to.is_contiguous():
        to.buffer.upload(elements, offset=to.offset)
    else:
        to._upload(elements.array())


def _gather(source: Tensor | ShardedTensor, beside: Buffer, device: str | None) -> Tensor:
    device = beside.describe().device if device is None else device
    whole = allocate_tensor(beside._connection, Layout.make(source.dtype, source.shape), device)
    with releasing_on_failure(whole.buffer):
        whole.copy_from(source)
    return whole


def _shard(
    source: Tensor | ShardedTensor, connection: Connection, axis: int, devices: Sequence[str]
) -> ShardedTensor:
    if isinstance(devices, str) or not devices:
        raise InvalidArgumentError(f"devices takes one name for each shard, not {devices!r}")
    _check_whole_bytes(source.dtype)
    axis = _views.find_axis(axis, len(source.shape))
    indices = range(source.shape[axis])
    block = -(-len(indices) // len(devices))
    with contextlib.ExitStack() as stack:
        shards = []
        for number, device in enumerate(devices):
            shape = _with_extent(source.shape, axis, len(indices[number * block :][:block]))
            shards.append(allocate_tensor(connection, Layout.make(source.dtype, shape), device))
            stack.enter_context(releasing_on_failure(shards[-1].buffer))
        sharded = ShardedTensor(shards, axis)
        sharded.copy_from(source)
    return sharded


def _with_extent(shape: tuple[int, ...], axis: int, extent: int) -> tuple[int, ...]:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _check_whole_bytes(dtype: Dtype) -> None:
    if dtype.bits % 8:
        raise InvalidArgumentError(f"packed {dtype.name} cannot be sharded; see its bytes as U8")


def _check_alike(to: Tensor | ShardedTensor, dtype: Dtype, shape: tuple[int, ...]) -> None:
    if (to.dtype, to.shape) != (dtype, shape):
        raise InvalidArgumentError(
            f"cannot copy {dtype.name}{list(shape)} into {to.dtype.name}{list(to.shape)}: "
            "dtype and shape must be the same"
        )
