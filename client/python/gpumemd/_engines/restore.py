"""Replaying a `Record` on a freshly constructed model."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .._errors import some
from ..torch._guard import guard, unguard
from ..torch._mapped import MappedBundle
from ..torch._slots import Slot, slots_of
from ..torch._storage import repoint
from .attributes import ABSENT, decode, encode, holders, is_plain, members
from .record import Record
from .refusals import refuse_model


def restore(
    model: nn.Module,
    record: Record,
    mapped: MappedBundle,
    finish: Callable[[nn.Module, Mapping[str, object]], None],
    originals: Iterable[tuple[torch.Tensor, torch.Tensor]],
) -> None:
    """Gives the model the recorded tensors and attributes. Raises if any cannot be restored.

    Args:
        finish: As `Adapter.finish`.
        originals: Uninitialized parameters that something refers to, with their meta stand-ins.
    """
    placer = _Placer(model, record, mapped)
    placer.place()
    for original, stand_in in originals:
        if (name := placer.replaced.get(id(stand_in))) is not None:
            repoint(original.requires_grad_(False), placer.values[name])
    own = record.changes.get("", {})
    finish(model, {key: decode(value) for key, value in own.items() if is_plain(value)})
    # That may have made tensors of its own, or written to some, which then became copies.
    placer.reclaim()
    mapped.refresh()
    _apply_changes(model, record)
    if empty := [slot.name for slot in slots_of(model) if slot.tensor.is_meta]:
        refuse_model(f"{some(empty)} would be left without values")


class _Placer:
    def __init__(self, model: nn.Module, record: Record, mapped: MappedBundle) -> None:
        self._record = record
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._parameters = {name for *_, kind, name in record.slots if kind == "parameter"}
        self._placed: dict[str, torch.Tensor] = {}
        self.values = {name: torch.Tensor.detach(t) for name, t in mapped.tensors.items()}
        """Unguarded, so that they show the bundle whatever is written to the others."""
        self.replaced: dict[int, str] = {}
        """By the id of each tensor that the constructor made, the name of its replacement."""

    def place(self) -> None:
        """Fills the slots that exist so far, with tensors that are safe to write to."""
        for path, key, steps, kind, name in self._record.slots:
            if slot := self._find_slot(path, key, steps):
                if (old := _tensor_in(slot)) is not None:
                    self.replaced[id(old)] = name
                if old is not None or not steps:
                    _put(slot, kind, guard(self._tensor(name)))

    def reclaim(self) -> None:
        """Makes every slot show the bundle. Tensors stay the objects that kernels know by now."""
        owners = {id(tensor): name for name, tensor in self._placed.items()}
        for path, key, steps, kind, name in self._record.slots:
            slot = self._find_slot(path, key, steps)
            tensor = _tensor_in(slot) if slot else None
            if tensor is None and steps and name in self._parameters:
                continue  # Loading only kept an index of the parameters.
            if slot is None or (tensor is None and steps):
                refuse_model(f"loading makes a tensor within {path}.{key}")
            value = self.values[name]
            fits = tensor is not None and tensor.device == value.device
            if tensor is None or not fits or owners.setdefault(id(tensor), name) != name:
                _put(slot, kind, tensor := self._tensor(name))
            unguard(tensor)  # Compilers and kernels get plain tensors.
            if not tensor.is_set_to(value) or tensor.dtype != value.dtype:
                repoint(tensor.requires_grad_(False), value)
            attributes = self._record.tensor_attributes[name]
            vars(tensor).update({key: decode(value) for key, value in attributes.items()})

    def _find_slot(self, path: str, key: str, steps: list[Any]) -> Slot | None:
        module = self._modules.get(path)
        if module is None or not all(map(is_plain, steps)):
            return None
        return Slot("", module, key, False, tuple(map(decode, steps)))

    def _tensor(self, name: str) -> torch.Tensor:
        if name not in self._placed:
            tensor = self.values[name].detach()
            is_parameter = name in self._parameters
            self._placed[name] = nn.Parameter(tensor, False) if is_parameter else tensor
        return self._placed[name]


def _tensor_in(slot: Slot) -> torch.Tensor | None:
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        if isinstance(tensor := slot.tensor, torch.Tensor):
            return tensor
    return None


def _put(slot: Slot, kind: str, tensor: torch.Tensor) -> None:
    if slot.steps:
        slot.put(tensor)
        return
    module = slot.module
    tables = {"parameter": module._parameters, "buffer": module._buffers, "attribute": vars(module)}
    for each, table in tables.items():
        if each == kind:
            table[slot.key] = tensor
        else:
            table.pop(slot.key, None)


def _apply_changes(model: nn.Module, record: Record) -> None:
    found = dict(holders(model))
    for path, changes in record.changes.items():
        if (holder := found.get(path)) is None:
            refuse_model(f"loading adds {path}")
        present = members(holder)
        for key, value in changes.items():
            now = encode(present[key]) if key in present else ABSENT
            if now == value:
                continue
            if value != ABSENT and not is_plain(value):
                refuse_model(f"loading sets {path}.{key} to {value['object']}")
            if key in present:
                delattr(holder, key)
            if value != ABSENT:
                setattr(holder, key, decode(value))
