"""Stands between diffusers' `from_pretrained` and the step of it that loads a model's weights."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..._errors import UnsupportedError
from .._slots import state_slots
from . import session
from .job import Job, Report, Tensors


@functools.cache
def install() -> None:
    import diffusers
    from diffusers.models import modeling_utils
    from packaging.version import Version

    if Version(diffusers.__version__).release < (0, 40):  # Older ones ignore dtype=.
        raise UnsupportedError(
            f"from_pretrained needs diffusers 0.40 or later, and this is {diffusers.__version__}"
        )
    base = modeling_utils.ModelMixin
    original = base._load_pretrained_model.__func__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        if (active := session.current.get()) is None:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        if call.arguments.get("tp_config") is not None:
            raise UnsupportedError("a model that is split over processes needs attach_or_build")
        loader = _Loader(original, call.arguments | {"device_map": {"": active.device}})
        report = active.fill(loader.job(diffusers.__version__))
        for slot in state_slots(loader.model):
            if not slot.tensor.is_meta and slot.tensor.device != active.device:
                slot.tensor.data = slot.tensor.to(active.device)
        mismatched = [(n, torch.Size(a), torch.Size(b)) for n, a, b in report["mismatched"]]
        return loader.model, report["missing"], report["unexpected"], mismatched, None, []

    base._load_pretrained_model = classmethod(load_pretrained_model)
    warm_up = modeling_utils._caching_allocator_warmup
    modeling_utils._caching_allocator_warmup = session.skipped(warm_up)


@dataclasses.dataclass
class _Loader:
    original: Callable[..., Any]
    arguments: dict[str, Any]

    @property
    def model(self) -> Any:
        return self.arguments["model"]

    def job(self, version: str) -> Job:
        arguments = self.arguments
        options = [arguments[key] for key in ("keep_in_fp32_modules", "ignore_mismatched_sizes")]
        config = {k: v for k, v in self.model.config.items() if k != "quantization_config"}
        return Job(
            self.model,
            [str(file) for file in arguments["resolved_model_file"]],
            arguments["dtype"],
            [version, config, options],
            self._load,
            lambda: (self.model.state_dict(), {}),
            self._deserialize,
            arguments["hf_quantizer"],
        )

    def _load(self, tensors: Tensors | None) -> Report:
        changes: dict[str, object] = {}
        if tensors is not None:
            own = self.arguments["state_dict"]
            if own is not None:  # The checkpoint is not sharded, and was renamed when it was read.
                self.model._fix_state_dict_keys_on_load(tensors)
                own.clear()
                own.update(tensors)
            changes = {"state_dict": tensors if own is None else own, "loaded_keys": list(tensors)}
        _, missing, unexpected, mismatched, *_ = self.original(**self.arguments | changes)
        if tensors is not None and own is not None:
            own.clear()  # The caller has it too, and would keep the checkpoint's memory.
        return {"missing": missing, "unexpected": unexpected, "mismatched": mismatched}

    def _deserialize(self, tensors: Tensors, _: dict[str, str]) -> None:
        if quantizer := copy.copy(self.arguments["hf_quantizer"]):
            quantizer.pre_quantized = True
        changes = {"state_dict": tensors, "loaded_keys": list(tensors), "hf_quantizer": quantizer}
        self.original(**self.arguments | changes)
