"""Making modules without memory for their parameters."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ._guard import replacement_for


class _ThreadState(threading.local):
    replacements: WeakIdKeyDictionary | None = None
    """Set within `meta_parameters`, so that a parameter given to two modules ties them."""


_state = _ThreadState()


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules that this thread builds in the block have their parameters on the meta device.

    Unlike under `torch.device("meta")`, their buffers are real, so any module's are right.
    """
    outer = _state.replacements
    if outer is None:
        _state.replacements = WeakIdKeyDictionary()
    try:
        yield
    finally:
        _state.replacements = outer


def replaced_parameters() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """In `meta_parameters`: the originals that something still refers to, with their stand-ins."""
    return list((_state.replacements or {}).items())


def _to_meta(_: nn.Module, __: str, parameter: torch.Tensor) -> torch.Tensor | None:
    replacements = _state.replacements
    if replacements is None or parameter.is_meta:
        return None
    if parameter not in replacements:
        replacements[parameter] = replacement_for(
            parameter, parameter.detach().to("meta"), requires_grad=parameter.requires_grad
        )
    replacement: torch.Tensor = replacements[parameter]
    return replacement


# Never removed: a change to PyTorch's hooks fails any thread that is just then calling them.
nn.modules.module.register_module_parameter_registration_hook(_to_meta)
