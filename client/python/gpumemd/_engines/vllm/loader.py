"""The model loader of `--load-format gpumemd`."""

import contextlib
import functools
import math
from typing import Any

from torch import nn
from vllm.device_allocator import DEFERRABLE_TAGS
from vllm.model_executor.model_loader import BaseModelLoader, bind_model_loader
from vllm.model_executor.model_loader.reload import inplace
from vllm.v1.worker import gpu_worker

from ..shared_model import refuse_to_write
from .worker import Rank


class Loader(BaseModelLoader):  # type: ignore[misc]
    _has_discarded = False

    def get_external_weight_memory(self, vllm_config: Any) -> int:
        """Asked on a GPU before vLLM measures the free memory, and outside its memory pools.

        So this is where the weights are built. The first start then counts memory as later ones do.
        """
        rank = Rank.of(vllm_config)
        resident = rank.count_resident_bytes()
        share = vllm_config.cache_config.resolved_gpu_memory_utilization
        rank.target.make_room(math.ceil(share * rank.target.device.total_bytes) - resident)
        return resident

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        self._rank, self._path = Rank.of(vllm_config), model_config.model
        self._shared, model = self._rank.attach(vllm_config, model_config, prefix)
        bind_model_loader(model, self)
        # These write without `load_weights`, or take the model apart before they come to it.
        inplace.reload_weights_from_iterator = gpu_worker.zero_weights = refuse_to_write
        _hook_wake_up()
        return model

    def reload_model(self, vllm_config: Any, model_config: Any, *_: Any, **__: Any) -> None:
        """For `reload_weights`, which has put any new path in `model_config`."""
        shared, followed = self._shared, self._rank.followed
        if followed and shared is self._rank.target and model_config.model == self._path:
            shared.stage(shared.open_checkpoint(followed))
        else:
            shared.stage(shared.find_checkpoint(model_config.model, model_config.revision))
        shared.commit()

    def on_sleep(self, level: int) -> None:
        self._has_discarded = level == 2
        for shared in self._rank.attached:  # vLLM tells only the target's loader.
            shared.sleep()

    def on_wake_up(self, tags: list[str] | None) -> None:
        for shared in self._rank.attached if tags is None or "weights" in tags else ():
            shared.wake(refresh=self._has_discarded)

    def download_model(self, model_config: Any) -> None:
        """Left to `load_model`."""

    load_weights = refuse_to_write


@functools.cache
def _hook_wake_up() -> None:
    """vLLM maps its KV cache again before it tells the loader, which is too late to make room."""
    wake_up = gpu_worker.Worker.wake_up

    @functools.wraps(wake_up)
    def make_room_and_wake_up(worker: Any, tags: list[str] | None = None) -> None:
        with contextlib.ExitStack() as held:
            if worker.vllm_config.load_config.load_format == "gpumemd":
                rank = Rank.of(worker.vllm_config)
                for shared in rank.attached if tags is None or "weights" in tags else ():
                    held.enter_context(shared.hold())  # Or they might be what makes the room.
                rank.target.make_room(_sleeping_bytes(worker, tags))
            wake_up(worker, tags)

    gpu_worker.Worker.wake_up = make_room_and_wake_up


def _sleeping_bytes(worker: Any, tags: list[str] | None) -> int:
    """What waking `tags` will allocate."""
    from vllm.device_allocator.cumem import CuMemAllocator  # It loads NVIDIA's driver.

    allocations = getattr(CuMemAllocator.instance, "pointer_to_data", {}).values()
    deferred = set(DEFERRABLE_TAGS) - set(DEFERRABLE_TAGS if tags is None else tags)
    size = sum(a.handle[1] for a in allocations if a.is_asleep and a.tag not in deferred)
    cache = getattr(worker.model_runner, "extensible_kv_cache", None)
    if cache is not None and "kv_cache" not in deferred:
        size += cache.physical_bytes_for(cache.num_committed_blocks) - cache.physical_bytes
    return int(size)
