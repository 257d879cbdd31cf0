"""Moving a model's own tensors into the daemon, a piece at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from .. import _mapping, _publish
from .._buffer import Buffer, allocate
from .._bundle import Bundle
from .._client import Client
from .._layout import ALIGNMENT, Layout
from .._memory import MIB, round_up
from .._tensor import Tensor
from ._devices import daemon_device
from ._guard import run_of, share
from ._mapped import MappedBundle
from ._slots import tensors_of
from ._storage import Run, as_bytes, find_runs, layout_of, repoint
from ._weights import Weights, choose

PIECE_BYTES = 256 * MIB
"""A piece ends with the tensor that takes it past this. Its block then wastes less than 1%."""


def publish(
    client: Client,
    name: str,
    source: nn.Module | Mapping[str, torch.Tensor],
    *,
    device: str | None = None,
    private: Iterable[str] = (),
    metadata: Mapping[str, str] | None = None,
    expected_version: int | None = None,
    durable: _publish.Durable = True,
) -> Weights:
    """Publishes a model's or a state dict's tensors, and leaves them showing the published memory.

    Aliases and strides are kept. The tensors move in pieces, each freed before the next is taken,
    so memory is never needed for two copies. That holds only if nothing else refers to their old
    memory: pass the model, not its `state_dict()`, which is made of further views.

    Sparse tensors, and subclasses that wrap other tensors, are refused: publish their parts. In the
    bundle, the names of a model's non-persistent tensors begin with "non-persistent:".

    Afterwards a model is as `attach` leaves it, so a trainer calls `push` instead. After a failure
    the tensors have their values in ordinary memory again, as far as there is room for that.

    Args:
        device: The daemon's name for where they should go. By default each stays where it is.
        private: As for `state_dict`. They are published too.
        metadata, expected_version, durable: As for `Client.publish`.
    """
    tensors = tensors_of(source, non_persistent=True)
    chosen = choose(private, tensors)
    client._connection.expect_local()
    _publish.expect_version(client._connection, name, expected_version)

    def publish_moved(resident: dict[str, Tensor]) -> Bundle:
        info = client.publish(
            name, resident, metadata=metadata, expected_version=expected_version, durable=durable
        )
        # Not by opening the name, which may by now be another's version.
        return Bundle(client._connection, info, metadata or {}, resident, {})

    mapped = move_in(client, tensors, device, publish_moved, chosen)
    shared = [tensor for tensor in tensors.values() if run_of(tensor) is not None]
    for tensor in shared:
        if tensor.is_leaf:
            tensor.requires_grad_(False).grad = None
    weights = Weights([mapped], mapped.tensors)
    if isinstance(source, nn.Module):
        weights._bind(source.eval() if shared else source)
    return weights


def move_in(
    client: Client,
    tensors: dict[str, torch.Tensor],
    device: str | None,
    publish_moved: Callable[[dict[str, Tensor]], Bundle],
    private: Collection[str] = (),
) -> MappedBundle:
    """Moves the tensors to the daemon, where `publish_moved` publishes them, and guards them."""
    with torch.no_grad(), contextlib.closing(_Mover(client, tensors, device)) as mover:
        try:
            mapped = MappedBundle(publish_moved(mover.move()), private)
        except BaseException:
            mover.restore()
            raise
        for name, tensor in tensors.items():
            share(tensor, mapped.tensors[name])
    return mapped


@dataclass
class _Piece:
    """Runs that share a buffer, each at its offset."""

    device: str
    size: int = 0
    runs: list[tuple[int, _MovingRun]] = field(default_factory=list)


@dataclass(eq=False)
class _MovingRun:
    """A run, and where it is during the move."""

    run: Run[int]
    home: torch.device
    bytes: torch.Tensor
    """Its bytes, wherever they are now."""
    moved: bool = False


class _Mover:
    """Takes the tensors' bytes from place to place, and keeps the tensors pointing at them."""

    def __init__(self, client: Client, tensors: dict[str, torch.Tensor], device: str | None):
        self._client = client
        self._tensors = tensors
        self._buffers: list[Buffer] = []
        self._runs = list(_find_moving_runs(tensors))
        homes = {moving.home for moving in self._runs}
        self._gpus = [home for home in homes if home.type == "cuda"]
        self._targets = {home: device or daemon_device(client, home).id for home in homes}

    def move(self) -> dict[str, Tensor]:
        """Puts all into buffers that are ready to be published."""
        resident: dict[str, Tensor] = {}
        total = sum(moving.run.size for moving in self._runs)
        self._free_unused()
        due = self._reserved()  # What PyTorch should hold, if it gave back all that has moved.
        for piece in self._pieces():
            due -= sum(c.run.size for _, c in piece.runs if _is_pytorchs_gpu_memory(c.bytes))
            resident |= self._fill(piece)
            self._free_unused()
            if self._reserved() - due > max(2 * PIECE_BYTES, total // 20):
                self._evacuate()
                due = self._reserved()
        return {name: resident[name] for name in self._tensors}

    def restore(self) -> None:
        """Copies the tensors back to their own devices. Any that do not fit stay usable."""
        self._drop_buffers()  # Each piece's memory then goes as soon as it is empty.
        for moving in self._runs:
            if moving.moved:
                self._client._lease.flush_releases()
                with contextlib.suppress(RuntimeError):
                    self._point(moving, moving.bytes.to(moving.home, copy=True))

    def close(self) -> None:
        self._runs.clear()
        self._drop_buffers()
        self._client._lease.flush_releases()

    def _pieces(self) -> Iterator[_Piece]:
        """The pieces depend only on the tensors' order and layouts, so versions can be remapped."""
        for device in dict.fromkeys(self._targets[moving.home] for moving in self._runs):
            piece = _Piece(device)
            for moving in self._runs:
                if self._targets[moving.home] != device:
                    continue
                if piece.size >= PIECE_BYTES:
                    yield piece
                    piece = _Piece(device)
                offset = round_up(piece.size, ALIGNMENT)
                piece.runs.append((offset, moving))
                piece.size = offset + moving.run.size
            yield piece

    def _fill(self, piece: _Piece) -> dict[str, Tensor]:
        buffer = allocate(self._client._connection, piece.size, piece.device, for_bundle=True)
        self._buffers.append(buffer)
        with buffer.map(writable=True) as writable:
            _copy(piece, writable)
        # Storage that is mapped for writing cannot be published.
        storage = torch.from_dlpack(buffer.map()).untyped_storage()
        layouts: dict[str, Layout] = {}
        for offset, moving in piece.runs:
            if moving.run.size:
                self._point(moving, as_bytes(storage[offset : offset + moving.run.size]))
            layouts |= moving.run.moved(offset)
        return {name: Tensor._trusted(buffer, layout) for name, layout in layouts.items()}

    def _evacuate(self) -> None:
        """Sends the rest by way of the host.

        PyTorch frees an allocation only as a whole, and a model may lie in a single one, as
        transformers' loader arranges. Moving that within the GPU would need room for it twice.
        """
        for moving in self._runs:
            if not moving.moved and _is_pytorchs_gpu_memory(moving.bytes):
                self._point(moving, moving.bytes.cpu())
        self._free_unused()

    def _point(self, moving: _MovingRun, data: torch.Tensor) -> None:
        moving.bytes, moving.moved = data, True
        for name, tensor in moving.run.tensors(data.untyped_storage()).items():
            repoint(self._tensors[name], tensor)

    def _free_unused(self) -> None:
        """Waits for kernels on any stream, and gives the driver what PyTorch has freed."""
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        if self._gpus:
            torch.cuda.empty_cache()

    def _reserved(self) -> int:
        return sum(map(torch.cuda.memory_reserved, self._gpus))

    def _drop_buffers(self) -> None:
        while self._buffers:
            self._buffers.pop()._reference.drop()


def _find_moving_runs(tensors: dict[str, torch.Tensor]) -> Iterator[_MovingRun]:
    layouts = {name: layout_of(name, tensor) for name, tensor in tensors.items()}
    storages = {name: tensor.untyped_storage() for name, tensor in tensors.items()}
    places = ((name, id(storages[name]), layouts[name]) for name in tensors)
    for run in find_runs(places):
        storage = storages[next(iter(run.layouts))]
        yield _MovingRun(run, storage.device, as_bytes(storage)[run.begin : run.end])


def _copy(piece: _Piece, writable: _mapping.Mapping) -> None:
    target = torch.from_dlpack(writable)
    for offset, moving in piece.runs:
        target[offset : offset + moving.run.size].copy_(moving.bytes)


def _is_pytorchs_gpu_memory(data: torch.Tensor) -> bool:
    return bool(data.is_cuda and data.untyped_storage().resizable())
