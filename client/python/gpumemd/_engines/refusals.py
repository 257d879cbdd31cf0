"""Saying why an engine cannot run on shared weights."""

from collections.abc import Mapping
from typing import NoReturn

from .._errors import UnsupportedError


def refuse_model(reason: str) -> NoReturn:
    raise UnsupportedError(
        f"this model cannot be shared: {reason}; use the engine's default load format"
    )


def refuse_settings(is_set: Mapping[str, object]) -> None:
    """Raises for the first of these that is set. Each is named with its reason."""
    for setting, applies in is_set.items():
        if applies:
            raise UnsupportedError(f"--load-format gpumemd does not work with {setting}")
