"""What a library's loader is about to do, in terms that are the same for all libraries."""

import dataclasses
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from .._guard import plain_type
from .._recipe import plain
from .._slots import state_slots

Tensors: TypeAlias = dict[str, torch.Tensor]
Report: TypeAlias = dict[str, Any]
"""What the loader tells its library, such as which keys were missing. It can be kept as JSON."""

PLAN_FORMAT = 1
"""Part of each job's key, so that no release follows a plan that it would misread."""
_FLAGS = {"_is_param", "_is_hf_initialized", "_weight_conversions"}
_QUANTIZING_PACKAGES = ("bitsandbytes", "compressed_tensors", "gguf", "hqq", "torchao", "triton")


@dataclasses.dataclass
class Job:
    """Filling one model from its checkpoint."""

    model: nn.Module
    files: list[str]
    dtype: torch.dtype | None
    recipe: object
    """The loader's options, and whatever else shapes the result."""
    load: Callable[[Tensors | None], Report]
    """Runs the loader on the checkpoint's tensors, or has it read the files."""
    serialize: Callable[[], tuple[Tensors, dict[str, str]]]
    """The loaded model's state, as the library would save it but for conversions, and metadata."""
    deserialize: Callable[[Tensors, dict[str, str]], object]
    quantizer: Any = None

    @property
    def tag(self) -> str:
        method = self.quantizer and self.quantizer.quantization_config.quant_method
        return str(getattr(method, "value", method) or self.dtype or "float32").rpartition(".")[2]

    def describe(self) -> object:
        """Plain data that is equal only where the results are."""
        slots = [(s.name, (t := s.tensor).dtype, *t.shape) for s in state_slots(self.model)]
        quantizing = self.quantizer and (
            type(self.quantizer),
            self.quantizer.pre_quantized,
            self.quantizer.quantization_config.to_dict(),
            [importlib.metadata.version(p) for p in _QUANTIZING_PACKAGES if p in sys.modules],
        )
        return [
            repr(slots),
            plain((PLAN_FORMAT, type(self.model), self.dtype, self.recipe, quantizing)),
        ]


class Snapshot:
    """A model before its loader runs, to tell afterwards what that did."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tensors = {s.name: (s.tensor, s.tensor._version) for s in state_slots(model)}
        self._attributes = [set(vars(module)) for module in model.modules()]

    def loaded(self) -> Tensors:
        def is_loaded(name: str, tensor: torch.Tensor) -> bool:
            old, version = self._tensors.get(name, (None, 0))
            return tensor is not old or tensor._version != version

        now = ((slot.name, slot.tensor) for slot in state_slots(self._model))
        return {name: tensor for name, tensor in now if is_loaded(name, tensor)}

    def has_same_slots(self) -> bool:
        return {slot.name for slot in state_slots(self._model)} == self._tensors.keys()

    def is_plain(self, loaded: Tensors) -> bool:
        """Whether all that the loader did was to put ordinary tensors in their slots."""
        modules = list(self._model.modules())
        return (
            all(plain_type(tensor) in (torch.Tensor, nn.Parameter) for tensor in loaded.values())
            and all(vars(tensor).keys() <= _FLAGS for tensor in loaded.values())
            and all(type(m).set_extra_state is nn.Module.set_extra_state for m in modules)
            and [vars(m).keys() - _FLAGS for m in modules] == [a - _FLAGS for a in self._attributes]
        )
