"""What loading did to a freshly constructed model, in a form that another process can restore."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._identity import fingerprint
from .._memory import KIB, MIB
from ..torch._slots import NON_PERSISTENT, Slot, slots_of, state_slots
from ..torch._storage import PLAIN_FLOATS, same_bytes
from .attributes import ABSENT, CONTAINER, TENSOR, encode, holders, is_plain, members

# Engines write to scales and counters while they run, so each process gets its own small tensors.
_LARGEST_PRIVATE_PARAMETER = KIB
_LARGEST_PRIVATE_BUFFER = MIB


@dataclasses.dataclass
class Record:
    skeleton: str
    """Of the model as it was constructed."""
    slots: list[tuple[str, str, list[Any], str, str]]
    """For each tensor: its module's path, the attribute, the steps into that, "parameter", "buffer"
    or "attribute", and the tensor's name in the bundle."""
    tensor_attributes: dict[str, dict[str, Any]]
    changes: dict[str, dict[str, Any]]
    """The attributes that loading set or deleted, by the path of their holder."""

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def decode(cls, text: bytes) -> Record:
        return cls(**json.loads(text))


def skeleton_of(model: nn.Module) -> str:
    """Differs if a setting that the recipe lacks has changed the tensors to be loaded."""
    tensors = ((slot.name, slot.tensor) for slot in state_slots(model) if slot.persistent)
    return fingerprint([(name, str(t.dtype), list(t.shape)) for name, t in tensors])


class Recorder:
    """Watches a model being constructed, and is asked after it has been loaded."""

    def watch(self, construct: Callable[[], nn.Module]) -> nn.Module:
        with _nan_for_uninitialized():
            model = construct()
        self._skeleton = skeleton_of(model)
        self._attributes = _attributes_of(model)
        loaded = _storages_of_parameters(model)
        copies: dict[int, _Copy] = {}
        self._copies: dict[str, _Copy] = {}
        for slot in slots_of(model):
            if not slot.persistent and _storage(tensor := slot.tensor) not in loaded:
                if id(tensor) not in copies:
                    copies[id(tensor)] = _Copy(tensor)
                self._copies[slot.name] = copies[id(tensor)]
        return model

    def finish(self, model: nn.Module) -> tuple[Record, dict[str, torch.Tensor]]:
        """The record, and the tensors that go with it."""
        record = Record(self._skeleton, [], {}, self._find_changes(model))
        tensors: dict[str, torch.Tensor] = {}
        names: dict[int, str] = {}
        loaded = _storages_of_parameters(model)
        paths = {id(module): path for path, module in model.named_modules()}
        # Parameters and buffers come first, and so name the tensors that attributes refer to.
        for slot in sorted(slots_of(model), key=lambda slot: not slot.persistent):
            tensor, copy = slot.tensor, self._copies.get(slot.name)
            if tensor.is_meta or (copy and copy.equals(tensor)):
                continue
            if id(tensor) not in names:
                name = names[id(tensor)] = ("" if _is_shared(slot) else NON_PERSISTENT) + slot.name
                # Publishing repoints a tensor. Only weights are certainly this model's alone.
                tensors[name] = tensor if _storage(tensor) in loaded else tensor.detach()
                encoded = {key: encode(value) for key, value in vars(tensor).items()}
                record.tensor_attributes[name] = {k: v for k, v in encoded.items() if is_plain(v)}
            place = paths[id(slot.module)], slot.key, list(map(encode, slot.steps))
            record.slots.append((*place, _kind_of(slot), names[id(tensor)]))
        return record, tensors

    def _find_changes(self, model: nn.Module) -> dict[str, dict[str, Any]]:
        changes: dict[str, dict[str, Any]] = {}
        for path, now in _attributes_of(model).items():
            before = self._attributes.get(path, {})
            for key in sorted(now.keys() | before.keys()):
                value = now.get(key, ABSENT)
                if value not in (before.get(key, ABSENT), TENSOR, CONTAINER):
                    changes.setdefault(path, {})[key] = value
        return changes


class _Copy:
    """Of a tensor that the constructor made. It is published only if loading changes it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._original = weakref.ref(tensor)
        self._version = _version(tensor)
        self._values = tensor.detach().clone()

    def equals(self, tensor: torch.Tensor) -> bool:
        is_untouched = self._original() is tensor and self._version == _version(tensor)
        return is_untouched and same_bytes(self._values, tensor)


@contextlib.contextmanager
def _nan_for_uninitialized() -> Iterator[None]:
    """In deterministic mode, PyTorch fills what `torch.empty` gives."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


def find_unloaded(model: nn.Module) -> list[str]:
    """Parameters of a watched model that are not wholly loaded. Engines check only some."""
    floats = {n: p for n, p in model.named_parameters() if p.dtype in PLAIN_FLOATS and p.numel()}
    return [name for name, p in floats.items() if not p.is_meta and p.detach().amax().isnan()]


def _attributes_of(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {
        path: {key: encode(value) for key, value in members(holder).items()}
        for path, holder in holders(model)
    }


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _storages_of_parameters(model: nn.Module) -> set[int]:
    return set(map(_storage, model.parameters()))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _kind_of(slot: Slot) -> str:
    if slot.key in slot.module._parameters:
        return "parameter"
    return "buffer" if slot.key in slot.module._buffers else "attribute"


def _is_shared(slot: Slot) -> bool:
    is_parameter = _kind_of(slot) == "parameter"
    largest = _LARGEST_PRIVATE_PARAMETER if is_parameter else _LARGEST_PRIVATE_BUFFER
    return slot.persistent and bool(slot.tensor.nbytes > largest)
