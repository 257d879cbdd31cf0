"""The places where a model keeps tensors."""

import types
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import nn

from .._errors import InvalidArgumentError

NON_PERSISTENT = "non-persistent:"
"""Begins a bundle's name for a tensor that is part of a model but not of its state dict."""

MODULE_INTERNALS = frozenset(vars(nn.Module()))
SCALARS = frozenset({type(None), bool, int, float, str})

_Steps: TypeAlias = tuple[Hashable, ...]
_MAX_DEPTH = 4  # Of nested containers. What lies deeper is taken not to be the model's.
_OPAQUE = (nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType)


@dataclass(eq=False, slots=True)
class Slot:
    """A parameter, a buffer, or a tensor that a module keeps in an attribute."""

    name: str
    """As in a state dict. Each step into a container adds "[key]"."""
    module: nn.Module
    key: str
    persistent: bool
    steps: _Steps = ()

    @property
    def published_name(self) -> str:
        return self.name if self.persistent else NON_PERSISTENT + self.name

    @property
    def tensor(self) -> torch.Tensor:
        found = self.module._parameters.get(self.key)  # Ten times as fast as getattr.
        found = getattr(self.module, self.key) if found is None else found
        for step in self.steps:
            found = _contents(found)[step]
        return found

    def put(self, tensor: torch.Tensor) -> None:
        setattr(self.module, self.key, _with(getattr(self.module, self.key), self.steps, tensor))


def state_slots(model: nn.Module) -> Iterator[Slot]:
    """Parameters and buffers. A module that the model has in two places gives both names."""
    for path, module in model.named_modules(remove_duplicate=False):
        if module._parameters or module._buffers:
            yield from _registered(path, module)


def slots_of(model: nn.Module) -> Iterator[Slot]:
    """As `state_slots`, and the tensors in attributes, also within containers and objects."""
    tensorless: set[int] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        yield from _registered(path, module)
        for key, value in vars(module).items():
            if key in MODULE_INTERNALS or type(value) in SCALARS:
                continue
            for steps in _find(value, (), tensorless):
                name = _join(path, key) + "".join(f"[{step}]" for step in steps)
                yield Slot(name, module, key, False, steps)


def tensors_of(
    source: nn.Module | Mapping[str, torch.Tensor], *, non_persistent: bool = False
) -> dict[str, torch.Tensor]:
    """A model's or a state dict's, by the names that a bundle has for them."""
    if isinstance(source, nn.Module):
        slots = slots_of(source) if non_persistent else state_slots(source)
        return {s.published_name: s.tensor for s in slots if s.persistent or non_persistent}
    tensors = dict(source)
    for key, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise InvalidArgumentError(f"{key!r} is a {type(tensor).__name__}, not a tensor")
    return tensors


def _registered(path: str, module: nn.Module) -> Iterator[Slot]:
    for members in (module._parameters, module._buffers):
        for key, value in members.items():
            if value is not None:
                persistent = key not in module._non_persistent_buffers_set
                yield Slot(_join(path, key), module, key, persistent)


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _find(value: Any, steps: _Steps, tensorless: set[int]) -> list[_Steps]:
    """The paths to the tensors in `value`, each beginning with `steps`.

    `tensorless` has the ids of objects that were searched in vain, such as a config that all layers
    share.
    """
    if isinstance(value, torch.Tensor):
        return [steps]
    if len(steps) == _MAX_DEPTH or id(value) in tensorless or not (contents := _contents(value)):
        return []
    found: list[_Steps] = []
    for step, item in contents.items() if isinstance(contents, dict) else enumerate(contents):
        if type(item) not in SCALARS:
            found += _find(item, (*steps, step), tensorless)
    if not found and not steps:
        tensorless.add(id(value))
    return found


def _contents(value: Any) -> Any:
    if isinstance(value, (dict, list, tuple)):
        return value
    has_attributes = type(value).__dictoffset__ and not isinstance(value, _OPAQUE)
    return vars(value) if has_attributes else None


def _with(container: Any, steps: tuple[Any, ...], tensor: torch.Tensor) -> Any:
    """The container with `tensor` at the end of `steps`. A tuple is made anew."""
    if not steps:
        return tensor
    contents = list(container) if isinstance(container, tuple) else _contents(container)
    contents[steps[0]] = _with(contents[steps[0]], steps[1:], tensor)
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(contents)
    return container
