"""A vLLM worker's share of gpumemd, and the calls that the engine core makes to it."""

from __future__ import annotations

import enum
import threading
import time
import weakref
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.distributed import get_world_group

from ..._errors import (
    OtherDaemonError,
    PermissionDeniedError,
    ShuttingDownError,
    TimeoutError,
    UnknownBundleError,
    UnreachableError,
)
from ..._info import ABSENT
from ..builder import Builder
from ..caches import Caches
from ..daemon import process_client
from ..shared_model import SharedModel
from .adapter import VllmAdapter, draft_recipe_of
from .config import Options, logger

_OWN_CACHES = "deep_gemm", "dummy_cache", "flashinfer_autotune_cache", "torch_compile_cache"
_LONGEST_MEMORY_WAIT = 30.0
_DAEMON_TROUBLE = OtherDaemonError, ShuttingDownError, TimeoutError, UnreachableError


class Rank:
    """The models of one worker. vLLM makes a new loader for each call, so they cannot hold this."""

    def __init__(self, config: Any) -> None:
        self._config, self._client = config, process_client()
        adapter = VllmAdapter(config, config.model_config)
        if adapter.device.type == "cuda":
            threading.Thread(target=_load_rotary_kernels, args=(adapter.device,)).start()
        self.followed = Options.of(config.load_config.model_loader_extra_config).follow
        self.target = SharedModel(self._client, adapter, self.followed)
        self.attached: list[SharedModel] = []
        self.refused_version = ABSENT
        self.kv_cache_bytes = 0
        self._draft_config = getattr(config.speculative_config, "draft_model_config", None)
        self._draft_recipe = self._draft_config and draft_recipe_of(config, adapter.recipe)
        self.caches: Caches | None = None
        if get_world_group().local_rank == 0:  # The ranks of a host share the folders.
            self.caches = self.target.caches_in(f"{envs.VLLM_CACHE_ROOT}/{n}" for n in _OWN_CACHES)

    @classmethod
    def of(cls, config: Any) -> Rank:
        """Made at the first call. A draft model's config is another, but with the same layers."""
        key = id(config.compilation_config.static_forward_context)
        if (rank := _ranks.get(key)) is None:
            rank = _ranks[key] = cls(config)
            _unattached.add(rank)
        return rank

    def count_resident_bytes(self) -> int:
        """With a draft that is there already. One that is built later shows in vLLM's profile."""
        total = self.target.device_bytes
        if self._draft_config:
            adapter = VllmAdapter(self._config, self._draft_config, "", self._draft_recipe)
            if draft := Builder(self._client, adapter).find(adapter.find_checkpoint()):
                total += draft.info.device_bytes.get(self.target.device.id, 0)
        return total

    def attach(self, config: Any, model_config: Any, prefix: str) -> tuple[SharedModel, nn.Module]:
        """First the target, and then any drafts."""
        _unattached.discard(self)
        shared = self.target
        if self.attached:
            adapter = VllmAdapter(config, model_config, prefix, self._draft_recipe)
            shared = SharedModel(self._client, adapter)
        self.attached.append(shared)
        return shared, shared.attach()


def _load_rotary_kernels(device: torch.device) -> None:
    """Constructing a model computes its rotary table. CUDA loads each kernel at its first use."""
    steps = torch.arange(0, 8, 2, dtype=torch.float, device=device)
    angles = torch.einsum("i,j->ij", steps, 1.0 / 2 ** (steps / 8))
    torch.cat((angles.cos(), angles.sin()), dim=-1).bfloat16()


_ranks: weakref.WeakValueDictionary[int, Rank] = weakref.WeakValueDictionary()
_unattached: set[Rank] = set()  # Afterwards a model's loader keeps its rank alive.


class Staging(enum.Enum):
    READY = enum.auto()
    NOTHING_NEW = enum.auto()
    BUSY = enum.auto()
    """Another engine is processing the version, or the daemon is away."""


def served_version(worker: Any) -> int:
    return Rank.of(worker.vllm_config).target.checkpoint.version


def stage_new_version(worker: Any, timeout: float | None) -> Staging:
    """Never raises: the engine goes on with the weights that it has."""
    rank, version = Rank.of(worker.vllm_config), ABSENT
    assert rank.followed is not None
    try:
        checkpoint = rank.target.open_checkpoint(rank.followed)
        version = checkpoint.version
        if version in (rank.target.checkpoint.version, rank.refused_version):
            return Staging.NOTHING_NEW
        rank.target.stage(checkpoint, timeout)
    except UnknownBundleError:
        return Staging.NOTHING_NEW
    except (PermissionDeniedError, *_DAEMON_TROUBLE):  # Read-only replicas wait for another.
        return Staging.BUSY
    except Exception:
        rank.refused_version = version
        logger.exception("Cannot follow %s, and goes on with the earlier weights", rank.followed)
        return Staging.NOTHING_NEW
    return Staging.READY


def commit_new_version(worker: Any) -> int:
    """Returns the version that is served now."""
    rank = Rank.of(worker.vllm_config)
    try:
        rank.target.commit()
    except Exception:
        if not rank.target.is_mapped:
            raise
        logger.exception("Cannot follow %s, and goes on with the earlier weights", rank.followed)
    worker.model_runner.on_target_weights_replaced()
    return served_version(worker)


def restore_caches(worker: Any) -> None:
    if caches := Rank.of(worker.vllm_config).caches:
        caches.restore(process_client())


def save_caches(worker: Any) -> None:
    if caches := Rank.of(worker.vllm_config).caches:
        caches.save(process_client())


def measure_kv_cache(worker: Any) -> None:
    """Called before and after the cache is given back."""
    rank = Rank.of(worker.vllm_config)
    rank.kv_cache_bytes = torch.cuda.mem_get_info()[0] - rank.kv_cache_bytes


def await_room_for_kv_cache(worker: Any) -> None:
    """The driver frees a dead process's memory a moment after the kernel has closed its sockets."""
    needed = Rank.of(worker.vllm_config).kv_cache_bytes
    deadline = time.monotonic() + _LONGEST_MEMORY_WAIT
    while torch.cuda.mem_get_info()[0] < needed and time.monotonic() < deadline:
        time.sleep(0.002)
