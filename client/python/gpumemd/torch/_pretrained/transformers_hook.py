"""Stands between transformers' `from_pretrained` and the step of it that loads the weights."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..._errors import UnsupportedError
from . import session
from .job import Job, Report, Tensors


@functools.cache
def install() -> None:
    import transformers
    from transformers import modeling_utils

    if not hasattr(modeling_utils, "LoadStateDictConfig"):
        raise UnsupportedError(
            f"from_pretrained needs transformers 5, and this is {transformers.__version__}"
        )
    base = modeling_utils.PreTrainedModel
    original = base._load_pretrained_model

    @functools.wraps(original)
    def load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **more: Any
    ) -> Any:
        active = session.current.get()
        if active is None or not checkpoint_files or more.get("expected_keys") is not None:
            # The last is an adapter, which stays the worker's own.
            return original(model, state_dict, checkpoint_files, load_config, **more)
        if load_config.device_mesh is not None:
            raise UnsupportedError("a model that is split over processes needs attach_or_build")
        # It is frozen, and the steps after this one must see the device too.
        vars(load_config)["device_map"] = {"": active.device}
        files = [str(file) for file in checkpoint_files]
        loader = _Loader(original, model, state_dict, files, load_config)
        return loader.result(active.fill(loader.job(transformers.__version__))), None

    base._load_pretrained_model = staticmethod(load_pretrained_model)
    modeling_utils.caching_allocator_warmup = session.skipped(
        modeling_utils.caching_allocator_warmup
    )


@dataclasses.dataclass
class _Loader:
    original: Callable[..., Any]
    model: Any
    state_dict: Any
    files: list[str]
    settings: Any
    info: Any = None

    def job(self, version: str) -> Job:
        settings = self.settings
        conversions = [
            [
                type(step),
                step.source_patterns,
                step.target_patterns,
                getattr(step, "operations", ()),
            ]
            for step in settings.weight_mapping or ()
        ]
        return Job(
            self.model,
            self.files,
            settings.dtype,
            [version, self.model.config.to_dict(), settings.dtype_plan, conversions],
            self._load,
            self._serialize,
            self._deserialize,
            settings.hf_quantizer,
        )

    def result(self, report: Report) -> Any:
        """What the original returned, to this worker or to the first."""
        from transformers.modeling_utils import LoadStateDictInfo

        if self.info is not None:
            return self.info
        steps = self.settings.weight_mapping or ()
        self.model._weight_conversions = [steps[index] for index in report["conversions"]]
        empty: dict[str, Any] = {f.name: set() for f in dataclasses.fields(LoadStateDictInfo)}
        known = {
            "missing_keys": set(report["missing"]),
            "unexpected_keys": set(report["unexpected"]),
            "mismatched_keys": {(n, tuple(a), tuple(b)) for n, a, b in report["mismatched"]},
            "error_msgs": [],
            "conversion_errors": {},
        }
        return LoadStateDictInfo(**empty | known)

    def _load(self, tensors: Tensors | None) -> Report:
        state = self.state_dict if tensors is None else tensors
        info = self.info = self.original(self.model, state, self.files, self.settings)[0]
        used = set(map(id, getattr(self.model, "_weight_conversions", None) or ()))
        steps = self.settings.weight_mapping or ()
        refused = info.mismatched_keys and not self.settings.ignore_mismatched_sizes
        return {
            "missing": sorted(info.missing_keys),
            "unexpected": sorted(info.unexpected_keys),
            "mismatched": sorted(info.mismatched_keys),
            "conversions": [index for index, step in enumerate(steps) if id(step) in used],
            "failed": bool(info.conversion_errors or info.error_msgs or refused),
        }

    def _serialize(self) -> tuple[Tensors, dict[str, str]]:
        quantizer = self.settings.hf_quantizer
        state, metadata = (
            quantizer.get_state_dict_and_metadata(self.model) if quantizer else ({}, {})
        )
        unloaded = self.info.missing_and_mismatched()
        state = state or self.model.state_dict()
        return {name: tensor for name, tensor in state.items() if name not in unloaded}, metadata

    def _deserialize(self, tensors: Tensors, metadata: dict[str, str]) -> None:
        steps = []
        if quantizer := copy.copy(self.settings.hf_quantizer):
            quantizer.pre_quantized, quantizer.metadata = True, metadata
            steps = quantizer.get_weight_conversions()
        settings = dataclasses.replace(self.settings, hf_quantizer=quantizer, weight_mapping=steps)
        used = getattr(self.model, "_weight_conversions", None)
        self.original(self.model, tensors, None, settings)
        self.model._weight_conversions = used
