"""How SGLang makes a model."""

import copy
import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.model_loader import loader as stock
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_parallel, get_server_args
from torch import nn

from ...torch._recipe import plain
from ..adapter import Adapter, Watch
from ..checkpoint import Checkpoint, NamedTensors, read_shards
from ..daemon import process_client
from ..ranks import Ranks
from ..refusals import refuse_settings

# SGLang has hundreds of settings, and no list of those that shape weights. These take in too many
# rather than too few, which costs only a second copy.
_SHAPING_ARGUMENTS = re.compile(
    r"backend|quant|dtype|^(tp|pp|dp|ep)_|parallel_size|_(tp|dp|cp|ep)_|moe|expert|fus(e|ion)"
    r"|lm_head|enable_lora|model_impl|speculative_algorithm|deterministic|torchao|multimodal"
)
_HARMLESS_ARGUMENTS = re.compile(r"grammar|sampling|storage|transfer|loader|port|record")
_HARMLESS_VARIABLES = re.compile(r"_(DIR|HOST|ID|IP|KEY|LOG\w*|PATH|PORT|RANK|TIMEOUT)(_|$)")


class SglangAdapter(Adapter):
    engine, logger = "sglang", logging.getLogger("sglang.gpumemd")

    def __init__(self, load_config: Any, model_config: Any, device_config: Any) -> None:
        _check_arguments(model_config)
        self._load_config = dataclasses.replace(load_config, load_format=LoadFormat.AUTO)
        self._model_config, self._unused = model_config, copy.deepcopy(model_config)
        self.device = torch.empty(0, device=device_config.device).device
        world, self.is_draft = get_parallel().world_group, model_config.is_draft_model
        # Pipeline stages handle a request one after another, and so cannot wait for each other.
        self.ranks = Ranks(None if self.is_draft else get_parallel().tp_group.cpu_group)
        self.tag = self._tag_of(model_config, world.rank_in_group, world.world_size)
        arguments = get_server_args()
        names = filter(_SHAPING_ARGUMENTS.search, arguments.__struct_fields__)
        variables = (name for name in os.environ if name.startswith(("SGLANG_", "SGL_")))
        self.recipe = plain(
            [
                self.tag,
                model_config.hf_config.to_dict(),
                load_config.draft_model_idx,
                (get_parallel().tp_rank, get_parallel().pp_rank),
                {n: getattr(arguments, n) for n in names if not _HARMLESS_ARGUMENTS.search(n)},
                {n: os.environ[n] for n in variables if not _HARMLESS_VARIABLES.search(n)},
                transformers.__version__,
            ]
        )

    def find_checkpoint(self, model: str | None = None, revision: str | None = None) -> Checkpoint:
        if model is None:
            model, revision = self._unused.model_path, self._unused.revision
        loader = stock.DefaultModelLoader(self._load_config)
        folder, files, _ = loader._prepare_weights(model, revision, True)
        hf_config = self._unused.hf_config
        files = stock.maybe_add_mtp_safetensors(
            files, folder, stock.SAFE_WEIGHTS_INDEX_NAME, hf_config
        )
        return Checkpoint.of_files(model, revision, folder, files)

    def load(self, checkpoint: Checkpoint, watch: Watch) -> nn.Module:
        config = copy.deepcopy(self._unused)
        if checkpoint.bundle is None:
            config.model_path, config.revision = checkpoint.model, checkpoint.revision
        model = watch(lambda: self._construct(config))
        loader = _ScratchLoader(self._load_config, self.device, checkpoint)
        with set_default_torch_dtype(config.dtype):
            tensors = loader._get_all_weights(config, model)
            loader.load_weights_and_postprocess(model, tensors, self.device)
        return model.eval()

    def construct(self) -> nn.Module:
        return self._construct(self._model_config)

    def finish(self, model: nn.Module, attributes: Mapping[str, object]) -> None:
        """SGLang cannot process weights twice. A layer that needs it to is refused afterwards."""

    def _construct(self, config: Any) -> nn.Module:
        quantization = stock._get_quantization_config(config, self._load_config)
        with set_default_torch_dtype(config.dtype), self.device:
            return stock._initialize_model(config, self._load_config, quantization)


class _ScratchLoader(stock.DefaultModelLoader):  # type: ignore[misc]
    """The default loader, with the daemon's way of reading."""

    def __init__(self, load_config: Any, device: torch.device, checkpoint: Checkpoint) -> None:
        super().__init__(load_config)
        self._device, self._checkpoint = device, checkpoint

    def _get_weights_iterator(self, source: Any, **options: Any) -> NamedTensors:
        if self._checkpoint.bundle is not None and not source.prefix:
            return self._checkpoint.tensors()
        _, files, are_safetensors = self._prepare_weights(
            source.model_or_path,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        self._checkpoint.expect_files(files)
        if not are_safetensors or source.model_config is None or source.model_config.is_draft_model:
            return super()._get_weights_iterator(source, **options)  # type: ignore[no-any-return]
        tensors = read_shards(process_client(), self._device, files)
        return ((source.prefix + name, tensor) for name, tensor in tensors)


def _check_arguments(model_config: Any) -> None:
    arguments = get_server_args()
    refusals = {
        "--enable-eplb, which moves experts in place": arguments.enable_eplb,
        "--elastic-ep-backend, which moves experts in place": arguments.elastic_ep_backend,
        "offloading, which takes the weights out of the shared memory": (
            arguments.cpu_offload_gb or arguments.offload_group_size > 0
        ),
        "--modelopt-quant, which calibrates a model of transformers": (
            getattr(model_config, "modelopt_quant", None)
        ),
    }
    refuse_settings(refusals)
