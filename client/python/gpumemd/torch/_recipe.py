"""Settings as plain data, which can be compared and hashed."""

import enum
from collections.abc import Mapping
from typing import Any

import torch

HARMLESS_SETTINGS = {
    "__version__",
    "_commit_hash",
    "_diffusers_version",
    "_name_or_path",
    "_use_default_values",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "transformers_version",
    "use_cache",
}
"""Of a config: they change neither weights nor results."""


def plain(value: Any, depth: int = 0) -> object:
    """What cannot be described gives its repr. If that has an address, nothing matches it."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if (
        depth > 12
        or isinstance(value, enum.Enum)
        or (callable(value) and hasattr(value, "__name__"))
    ):
        return repr(value)
    if isinstance(value, Mapping):
        kept = (item for item in value.items() if item[0] not in HARMLESS_SETTINGS)
        return {str(key): plain(item, depth + 1) for key, item in kept}
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):
        # A quantizer refers to all manner of things, and is described by itself.
        members = {key: item for key, item in vars(value).items() if "quantizer" not in key}
        return [plain(type(value)), plain(members, depth + 1)]
    return repr(value)
