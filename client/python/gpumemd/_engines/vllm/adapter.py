"""How vLLM makes a model."""

import copy
import dataclasses
import functools
import os
import time
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.model_loader.weight_tying import _TIE_CHECKED
from vllm.model_executor.utils import weights_already_processed
from vllm.preload.utils import EXPORTED_MODEL_ATTRS, build_weight_cache_key
from vllm.utils.torch_utils import set_default_torch_dtype

from ...torch._recipe import plain
from ..adapter import Adapter, Watch
from ..checkpoint import Checkpoint, NamedTensors, read_shards
from ..daemon import process_client
from ..ranks import Ranks
from ..refusals import refuse_model
from .config import logger

_FOR_RELOADING_IN_PLACE = "_ckpt_modules", "_ckpt_owner", "_ckpt_param_names", "load_weights"


class VllmAdapter(Adapter):
    engine, logger = "vllm", logger

    def __init__(
        self, config: Any, model_config: Any, prefix: str = "", draft_recipe: object = None
    ) -> None:
        """`draft_recipe` is given for a draft model, which only some ranks may load."""
        self.config, self.model_config, self.prefix = config, model_config, prefix
        self._unused = _copy_configs(config, model_config)
        self.device = torch.empty(0, device=config.device_config.device).device
        self.is_draft = is_draft = draft_recipe is not None
        self.ranks = Ranks(None if is_draft else get_world_group().cpu_group)
        self.recipe = draft_recipe if is_draft else _recipe_of(config)
        parallel = config.parallel_config
        self.tag = self._tag_of(model_config, parallel.rank, parallel.world_size)
        # Quantizing while loading takes each tensor's maximum over all ranks.
        is_saved_so = getattr(model_config.hf_config, "quantization_config", None)
        self.loads_collectively = bool(
            model_config.quantization_config or (model_config.quantization and not is_saved_so)
        )

    def find_checkpoint(self, model: str | None = None, revision: str | None = None) -> Checkpoint:
        if model is None:
            model, revision = self.model_config.model, self.model_config.revision
        loader = DefaultModelLoader(_default_load_config(self.config))
        folder, files, *_ = loader._prepare_weights(model, None, revision, True, None)
        return Checkpoint.of_files(model, revision, folder, files)

    def load(self, checkpoint: Checkpoint, watch: Watch) -> nn.Module:
        config, model_config = _copy_configs(*self._unused)
        if checkpoint.bundle is None:
            model_config.model, model_config.revision = checkpoint.model, checkpoint.revision
        loader = _ScratchLoader(config, self.device, checkpoint, watch)
        with set_current_vllm_config(config):
            model = loader.load_model(config, model_config, self.prefix)
        for key in _FOR_RELOADING_IN_PLACE:
            vars(model).pop(key, None)
        for name, module in model.named_modules():
            if hasattr(module, "cpu_linear") and not module.weight.numel():
                refuse_model(f"the CPU kernel of {name} keeps the packed weights to itself")
        return model

    def construct(self) -> nn.Module:
        with set_default_torch_dtype(self.model_config.dtype), self.device:
            return initialize_model(self.config, model_config=self.model_config, prefix=self.prefix)

    def finish(self, model: nn.Module, attributes: Mapping[str, object]) -> None:
        for key in attributes.keys() & {*EXPORTED_MODEL_ATTRS, _TIE_CHECKED}:
            setattr(model, key, attributes[key])
        with set_default_torch_dtype(self.model_config.dtype), weights_already_processed():
            process_weights_after_loading(model, self.model_config, self.device)


class _ScratchLoader(DefaultModelLoader):  # type: ignore[misc]
    """The default loader, with the daemon's way of reading."""

    def __init__(
        self,
        config: Any,
        device: torch.device,
        checkpoint: Checkpoint,
        watch: Watch,
    ) -> None:
        super().__init__(_default_load_config(config))
        self._device, self._checkpoint, self._watch = device, checkpoint, watch

    def create_model(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = self._watch(functools.partial(super().create_model, *args, **kwargs))
        for name, module in model.named_modules():
            method = getattr(module, "quant_method", None)
            if not getattr(method, "supports_pre_processed_weights", True):
                refuse_model(
                    f"{name}'s {type(method).__name__} cannot start from processed weights"
                )
        return model

    def _get_weights_iterator(self, source: Any) -> NamedTensors:
        # For vLLM's "Loading weights took" line, as the method that this replaces does.
        self.counter_before_loading_weights = time.perf_counter()
        if self._checkpoint.bundle is not None and not source.prefix:
            return self._checkpoint.tensors()
        _, files, are_safetensors, _ = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        self._checkpoint.expect_files(files)
        reads_only_some = self.local_expert_ids or self._encoder_only_lm_prefixes
        if not are_safetensors or reads_only_some or source.is_unused_weight:
            return super()._get_weights_iterator(source)  # type: ignore[no-any-return]
        tensors = read_shards(process_client(), self._device, files)
        return ((source.prefix + name, tensor) for name, tensor in tensors)


def draft_recipe_of(config: Any, target_recipe: object) -> object:
    speculation = config.speculative_config
    ignored = ("_config", "model", "num_speculative_tokens", "revision")
    settings = {key: value for key, value in vars(speculation).items() if not key.endswith(ignored)}
    return [target_recipe, plain(settings), _model_recipe(speculation.draft_model_config)]


def _recipe_of(config: Any) -> object:
    """vLLM's own key lacks the files' contents, most of config.json and the kernels' settings."""
    key = dataclasses.asdict(build_weight_cache_key(config, config.model_config))
    del key["checkpoint"], key["revision"]
    parallel = config.parallel_config
    return plain(
        [
            key,
            _model_recipe(config.model_config),
            parallel.all2all_backend,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
            config.attention_config.backend,
            config.lora_config is not None,
            config.speculative_config and config.speculative_config.method,
            {k: v for k, v in envs.compile_factors().items() if k in os.environ},
            transformers.__version__,
        ]
    )


def _model_recipe(model: Any) -> object:
    multimodal = model.multimodal_config
    return plain(
        [
            model.hf_config.to_dict(),
            model.dtype,
            model.head_dtype,
            model.quantization,
            model.model_impl,
            model.runner_type,
            model.convert_type,
            multimodal and multimodal.mm_encoder_tp_mode,
        ]
    )


def _copy_configs(config: Any, model_config: Any) -> tuple[Any, Any]:
    """Constructing a model changes its configs, and enters its layers there."""
    compilation = config.compilation_config
    layers = compilation.static_forward_context, compilation.static_all_moe_layers
    return copy.deepcopy((config, model_config), {id(each): copy.copy(each) for each in layers})


def _default_load_config(config: Any) -> Any:
    return dataclasses.replace(config.load_config, load_format="auto", model_loader_extra_config={})
