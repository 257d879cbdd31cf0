"""The places where a model keeps tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from ._weights import TRANSIENT


@dataclass(frozen=True, eq=False)
class Slot:
    """A parameter, a buffer, or a tensor that is merely an attribute."""

    name: str
    """As in a state dict."""
    module: nn.Module
    key: str
    persistent: bool

    @property
    def published_name(self) -> str:
        return self.name if self.persistent else TRANSIENT + self.name

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.module, self.key)
        return tensor

    def put(self, tensor: torch.Tensor) -> None:
        setattr(self.module, self.key, tensor)


def slots_of(model: nn.Module) -> Iterator[Slot]:
    """A module that the model has in two places gives its slots under both names."""
    for path, module in model.named_modules(remove_duplicate=False):
        transient = module._non_persistent_buffers_set
        for members, in_state in (
            (module._parameters, True),
            (module._buffers, True),
            (vars(module), False),
        ):
            for key, value in members.items():
                if isinstance(value, torch.Tensor):
                    name = f"{path}.{key}" if path else key
                    yield Slot(name, module, key, in_state and key not in transient)


def standing_for(old: torch.Tensor, data: torch.Tensor, *, requires_grad: bool) -> torch.Tensor:
    """`data` with the class and attributes of `old`: a parameter if that is one."""
    new: torch.Tensor = data.as_subclass(type(old))
    vars(new).update(vars(old))
    return new.requires_grad_(requires_grad)
