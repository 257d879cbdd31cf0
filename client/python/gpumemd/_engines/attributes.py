"""A model's state besides its tensors, as JSON."""

import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..torch._slots import MODULE_INTERNALS, SCALARS

TENSOR = {"object": "a tensor"}
ABSENT = {"object": "nothing"}
CONTAINER = {"object": "a container"}

_HELPERS = ("quant_method", "scheme")  # Where engines keep a layer's choice of kernel.


def holders(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules and their helpers, by path."""
    for path, module in model.named_modules(remove_duplicate=False):
        yield path, module
        for key in _HELPERS:
            if hasattr(helper := vars(module).get(key), "__dict__"):
                yield f"{path}:{key}", helper


def members(holder: Any) -> dict[str, Any]:
    if not isinstance(holder, nn.Module):
        return dict(vars(holder))
    own = {key: value for key, value in vars(holder).items() if key not in MODULE_INTERNALS}
    return own | holder._parameters | holder._buffers | holder._modules  # type: ignore[no-any-return]


def encode(value: Any) -> Any:
    """Of what is not plain data, only the kind is kept."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return TENSOR
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if type(value) in (list, tuple, torch.Size):
        items = [encode(item) for item in value]
        if all(map(is_plain, items)):
            return {type(value).__name__: items}
    if isinstance(value, dict | set | frozenset | list | tuple):
        return CONTAINER
    return {"object": str(value) if isinstance(value, enum.Enum) else type(value).__name__}


def is_plain(encoded: Any) -> bool:
    return not isinstance(encoded, dict) or "object" not in encoded


def decode(encoded: Any) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind == "dtype":
        return getattr(torch, content)
    return {"list": list, "tuple": tuple, "Size": torch.Size}[kind](map(decode, content))
