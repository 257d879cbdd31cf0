"""What transformers makes of a checkpoint's tensors, found by asking its loader."""

import copy
import dataclasses
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import nn

from .._bundle import Bundle
from ._guard import replacement_for
from ._slots import state_slots
from ._storage import torch_dtype

# Settings that trainers change, and that leave a model's weights meaning the same.
_TRAINING_SETTINGS = re.compile(
    "^_|^output_|architectures|_version|use_cache|return_dict|token_id|drop|dtype|label|_loss|"
    "problem_type|quantization|transformers_weights|gradient_checkpointing"
)


def is_checkpoint(bundle: Bundle) -> bool:
    """Whether its tensors are as files had them, rather than as a running model does."""
    is_folder = any(path.endswith(".safetensors") for path in bundle.files)
    return is_folder or bool(bundle.info.source_path) or "format" in bundle.metadata


def is_transformers_model(model: object) -> bool:
    """Of release 5 or later, whose loader can be run by itself."""
    module = sys.modules.get("transformers.modeling_utils")
    return hasattr(module, "LoadStateDictConfig") and isinstance(model, module.PreTrainedModel)  # type: ignore[union-attr]


def meta_tensors(bundle: Bundle) -> dict[str, torch.Tensor]:
    return {
        name: torch.empty(tensor.shape, dtype=dtype, device="meta")
        for name, tensor in bundle.items()
        if (dtype := torch_dtype(tensor.dtype))
    }


@dataclasses.dataclass
class Trace:
    """How the loader fills a model."""

    sources: dict[str, str]
    """For each of the model's tensors that it takes as it is: the checkpoint's name."""
    converted: list[str]
    """The model's tensors that it casts, fuses, splits or transposes."""
    conversions: list[object]
    """The steps that it took, as `save_pretrained` needs them."""


def trace_loading(model: nn.Module, stored: Mapping[str, torch.Tensor], *, casts: bool) -> Trace:
    """Runs transformers' loader on meta tensors, for a stand-in of the model.

    With `casts` it loads in the checkpoint's main precision, and otherwise it ignores precision.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    dtype = _main_dtype(stored.values()) if casts else torch.float32
    if not casts:
        stored = {name: t.float() if t.is_floating_point() else t for name, t in stored.items()}
    stand_in = _meta_stand_in(model)
    built_in = _main_dtype(model.parameters())
    for slot in state_slots(stand_in):
        old = slot.tensor
        follows = old.dtype == built_in if casts else old.is_floating_point()
        data = torch.empty(old.shape, dtype=dtype if follows else old.dtype, device="meta")
        slot.put(replacement_for(old, data, requires_grad=False))
    blanks = {slot: slot.tensor for slot in state_slots(stand_in)}
    settings = LoadStateDictConfig(
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype) if casts else {},
        device_map={"": "meta"},
        weight_mapping=get_model_conversion_mapping(stand_in),
    )
    report, _ = convert_and_load_state_dict_in_model(stand_in, dict(stored), settings)

    names = {_view_key(tensor): name for name, tensor in stored.items()}
    loaded = {s.name: _view_key(s.tensor) for s, blank in blanks.items() if s.tensor is not blank}
    converted = [name for name, key in loaded.items() if key not in names]
    sources = {name: names[key] for name, key in loaded.items() if key in names}
    return Trace(sources, [*converted, *report.conversion_errors], stand_in._weight_conversions)


def as_saved(model: nn.Module, trace: Trace | None = None) -> dict[str, torch.Tensor]:
    """The model's state as `save_pretrained` would store it, or as the traced checkpoint does."""
    from transformers.core_model_loading import revert_weight_conversion

    stand_in = copy.copy(model)
    if trace is not None:
        stand_in._weight_conversions = trace.conversions
    return revert_weight_conversion(stand_in, model.state_dict())  # type: ignore[no-any-return]


def config_files(model: nn.Module) -> dict[str, bytes]:
    """What `save_pretrained` would write beside the weights, and a placeholder for those."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    vars(config).pop("transformers_weights", None)
    files = {"config.json": config.to_json_string().encode(), "model.safetensors": b""}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    return files


def own_names(model: nn.Module) -> frozenset[str]:
    """Of the tensors that the model has by its class and config, and not by later additions."""
    with torch.device("meta"):
        return frozenset(type(model)(copy.deepcopy(model.config)).state_dict())


def find_other_setting(model: nn.Module, stored: bytes) -> str | None:
    """A setting that shapes the model's results, and that differs in the config.json `stored`."""

    def settings(config: Mapping[str, object], path: str = "") -> Iterator[tuple[str, str]]:
        for key, value in config.items():
            if isinstance(value, Mapping) and not _TRAINING_SETTINGS.search(str(key)):
                yield from settings(value, f"{path}{key}.")
            elif value is not None and not _TRAINING_SETTINGS.search(str(key)):
                yield f"{path}{key}", json.dumps(value, default=str)

    theirs = type(model.config).from_dict(json.loads(stored))
    ours = type(model.config).from_dict(json.loads(model.config.to_json_string()))
    differing = set(settings(ours.to_dict())) ^ set(settings(theirs.to_dict()))
    return min(differing)[0] if differing else None


def take_generation_config(model: nn.Module, bundle: Bundle) -> None:
    """Gives the model the checkpoint's, unless its own has been changed from the default."""
    if "generation_config.json" not in bundle.files or not model.can_generate():
        return
    kind = type(model.generation_config)
    own, default = model.generation_config, kind.from_model_config(model.config)
    if json.loads(own.to_json_string()) == json.loads(default.to_json_string()):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "generation_config.json")
            path.write_bytes(bundle.read_file(path.name))
            model.generation_config = kind.from_pretrained(folder)


def _meta_stand_in(module: nn.Module) -> nn.Module:
    """A module of the same structure, whose tensors can be replaced without touching this one."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(
        vars(module),
        _parameters=dict(module._parameters),
        _buffers=dict(module._buffers),
        _modules={
            key: None if child is None else _meta_stand_in(child)
            for key, child in module._modules.items()
        },
    )
    return stand_in


def _main_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.itemsize > 1:
            counts[tensor.dtype] += tensor.numel()
    return counts.most_common(1)[0][0]


def _view_key(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()
