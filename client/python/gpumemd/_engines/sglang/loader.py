"""The model loader of `--load-format gpumemd`, and what it changes in SGLang's scheduler."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES, GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.environ import envs
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader.loader import BaseModelLoader
from sglang.srt.runtime_context import get_parallel
from torch import nn

from ..daemon import process_client
from ..shared_model import IN_PLACE, SharedModel
from .adapter import SglangAdapter

BY_NAME = "gpumemd:"
"""Begins a `model_path` that is a bundle's name."""

# The requests that write to weights. Each has an output of the same stem.
_WRITING = """BeginWeightUpdate CheckWeights PluginWeightUpdate UpdateWeightsFromDistributed
    UpdateWeightsFromIPC UpdateWeightsFromTensor"""
_models: list[SharedModel] = []  # The target, and any drafts.
_released_bytes: list[int] = []  # Of the memory that SGLang allocates by itself.


class Loader(BaseModelLoader):  # type: ignore[misc]
    has_shared_weights = True

    def load_model(self, *, model_config: Any, device_config: Any) -> nn.Module:
        client = process_client()
        adapter = SglangAdapter(self.load_config, model_config, device_config)
        self.shared = SharedModel(client, adapter)
        if self.shared.was_resident:  # Or else SGLang sees the free memory fall.
            self.preloaded_weights_bytes = self.shared.device_bytes
        self.caches = None
        if get_parallel().world_group.local_rank == 0 and not model_config.is_draft_model:
            tvm = os.environ.get("TVM_FFI_CACHE_DIR", "~/.cache/tvm-ffi")
            folders = envs.SGLANG_CACHE_DIR.get(), envs.SGLANG_DG_CACHE_DIR.get(), tvm
            self.caches = self.shared.caches_in(folders)
            self.caches.restore(client)
        _models.append(self.shared)
        _hook_scheduler()
        return self.shared.attach()

    def download_model(self, model_config: Any) -> None:
        """Left to `load_model`."""


@functools.cache
def _hook_scheduler() -> None:
    """A scheduler has a process to itself, and is being constructed just now."""
    report_ready = Scheduler.get_init_info

    def get_init_info(scheduler: Any) -> Any:
        if caches := getattr(scheduler.tp_worker.model_runner.loader, "caches", None):
            caches.save(process_client())
        handlers = scheduler._request_dispatcher._mapping
        for stem in _WRITING.split():
            if (request := getattr(io_struct, f"{stem}ReqInput", None)) in handlers:
                output = getattr(io_struct, f"{stem}ReqOutput")
                handlers[request] = functools.partial(_refuse_writes, handlers[request], output)
        for request, around in (
            (io_struct.ReleaseMemoryOccupationReqInput, _release_memory),
            (io_struct.ResumeMemoryOccupationReqInput, _resume_memory),
        ):
            handlers[request] = functools.partial(around, handlers[request])
        return report_ready(scheduler)

    Scheduler.get_init_info = get_init_info
    WeightUpdater.update_weights_from_disk = _update_weights_from_disk


def _refuse_writes(handle: Callable[[Any], Any], output: Any, request: Any) -> Any:
    if getattr(request, "action", "reset_tensors") != "reset_tensors":  # It only checks.
        return handle(request)
    return output(success=False, message=IN_PLACE)


def _release_memory(handle: Callable[[Any], Any], request: Any) -> Any:
    has_weights = _take_weights_out_of(request)
    free = _free_bytes()
    output = handle(request)
    _released_bytes.append(_free_bytes() - free)
    for model in _models if has_weights and getattr(output, "success", True) else ():
        model.sleep()
    return output


def _resume_memory(handle: Callable[[Any], Any], request: Any) -> Any:
    for model in _models if _take_weights_out_of(request) else ():
        model.wake(refresh=False)
    _models[0].make_room(sum(_released_bytes))
    free = _free_bytes()
    output = handle(request)
    _released_bytes[:] = [max(sum(_released_bytes) - (free - _free_bytes()), 0)]
    return output


def _free_bytes() -> int:
    return 0 if _models[0].device.is_cpu else torch.cuda.mem_get_info()[0]


def _take_weights_out_of(request: Any) -> bool:
    """Renames the tag. SGLang then only checks that it is idle, and notes the tag."""
    tags = request.tags or GPU_MEMORY_ALL_TYPES
    request.tags = ["shared_weights" if tag == GPU_MEMORY_TYPE_WEIGHTS else tag for tag in tags]
    return GPU_MEMORY_TYPE_WEIGHTS in tags


def _update_weights_from_disk(
    updater: Any, model_path: str, *_: Any, **__: Any
) -> tuple[bool, str]:
    """Remaps. The scheduler calls it between steps, and then flushes the prefix cache."""
    runner = updater.get_model_runner()
    if not isinstance(runner.loader, Loader):
        return False, "the draft model has another load format than gpumemd"
    shared = runner.loader.shared
    try:
        if model_path.startswith(BY_NAME):
            shared.stage(shared.open_checkpoint(model_path.removeprefix(BY_NAME)))
        else:
            shared.stage(shared.find_checkpoint(model_path))
        shared.commit()
    except Exception as error:
        if not shared.is_mapped:
            raise
        return False, f"Failed to update weights: {error}"
    return True, "Succeeded to update model weights."
