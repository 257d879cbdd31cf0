"""What happens in vLLM's front end, before any worker starts."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from ..._cache import family_of
from ..._errors import InvalidArgumentError
from ..caches import Caches
from ..daemon import connect_engine
from ..refusals import refuse_settings

logger = logging.getLogger("vllm.gpumemd")


@dataclasses.dataclass(frozen=True)
class Options:
    """From --model-loader-extra-config."""

    follow: str | None = None
    """A bundle with the model's checkpoint, whose every version is to be served."""
    standby: str | None = None
    """A name for the engines of which one is active at a time."""

    @classmethod
    def of(cls, settings: Any) -> "Options":
        for key, value in (settings or {}).items():
            if key not in ("follow", "standby") or not (value and isinstance(value, str)):
                raise InvalidArgumentError(
                    'with --load-format gpumemd, --model-loader-extra-config takes "follow" and '
                    f'"standby", each with a name, but not {key!r}: {value!r}'
                )
        return cls(**(settings or {}))


def create_config(arguments: Any, create: Callable[[], Any]) -> Any:
    """Wraps `EngineArgs.create_engine_config`."""
    options = Options.of(arguments.model_loader_extra_config)
    if options.standby and current_platform.is_cuda():
        arguments.enable_sleep_mode = True  # Or a standby could not give back its KV cache.
    # Without these files, vLLM starts a second Python only to inspect the model's class.
    folder = Path(envs.VLLM_CACHE_ROOT, "modelinfos")
    caches = Caches([folder], family_of("vllm") + "model-info", vllm.__version__, None, logger)
    with connect_engine() as client:  # Closed before vLLM forks.
        caches.restore(client)
        config = create()
        caches.save(client)
    check_config(config, options)
    return config


def check_config(config: Any, options: Options) -> None:
    parallel, offload = config.parallel_config, config.offload_config
    is_controlled = options.follow or options.standby
    refusals = {
        "--enable-eplb, which moves experts in place": parallel.enable_eplb,
        "--enable-elastic-ep, which moves experts in place": parallel.enable_elastic_ep,
        "offloading, which takes the weights out of the shared memory": (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
        ),
        "Engram tables in host memory, which each engine pins for itself": (
            config.engram_config and config.engram_config.cpu_offload
        ),
        '--weight-transfer-config, which writes in place; use "follow"': (
            config.weight_transfer_config
        ),
        "--model-share-config, which exports the engine's own memory": config.model_share_config,
        '"follow" or "standby" and VLLM_ENABLE_V1_MULTIPROCESSING=0': (
            is_controlled and not envs.VLLM_ENABLE_V1_MULTIPROCESSING
        ),
        '"follow" and a data-parallel mixture of experts, whose engines step together': (
            options.follow and parallel.data_parallel_size > 1 and config.model_config.is_moe
        ),
        '"standby" and --data-parallel-size': options.standby and parallel.data_parallel_size > 1,
    }
    refuse_settings(refusals)
