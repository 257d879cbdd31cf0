"""The entry points that give vLLM and SGLang `--load-format gpumemd`.

An engine runs these in each of its processes, whatever its load format. So they import nothing, of
gpumemd or of the engine, until that format is asked for.
"""

import functools
import importlib.metadata
import re
from typing import Any

from .imports import when_imported

LOAD_FORMAT = "gpumemd"
SUPPORTED = {"vllm": ((0, 36), (0, 37)), "sglang": ((0, 5, 23), (1, 1))}
"""For each engine, the first release that is supported and the first that is not."""


def is_supported(engine: str) -> bool:
    first, end = SUPPORTED[engine]
    return first <= tuple(map(int, re.findall(r"\d+", importlib.metadata.version(engine)))) < end


def check_version(engine: str) -> None:
    if not is_supported(engine):
        first, end = (".".join(map(str, release)) for release in SUPPORTED[engine])
        raise RuntimeError(
            f"--load-format {LOAD_FORMAT} supports {engine}>={first},<{end}, "
            f"but this is {importlib.metadata.version(engine)}"
        )


def register_with_vllm() -> None:
    when_imported("vllm.engine.arg_utils", _hook_vllms_arguments)
    if is_supported("vllm"):
        when_imported("vllm.model_executor.model_loader", _add_vllm_loader)
        when_imported("vllm.v1.engine.core", _hook_vllms_core)


def register_with_sglang() -> None:
    when_imported("sglang.srt.server_args", lambda m: m.add_load_format_choices([LOAD_FORMAT]))
    when_imported("sglang.srt.configs.load_config", _hook_sglangs_load_config)


def _hook_vllms_arguments(module: Any) -> None:
    create = module.EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if arguments.load_format != LOAD_FORMAT:
            return create(arguments, *args, **kwargs)
        check_version("vllm")
        from gpumemd._engines.vllm.config import create_config

        return create_config(arguments, lambda: create(arguments, *args, **kwargs))

    module.EngineArgs.create_engine_config = create_engine_config


def _add_vllm_loader(module: Any) -> None:
    class LazyLoader(module.BaseModelLoader):  # type: ignore[misc]
        def __new__(cls, load_config: Any) -> Any:
            from gpumemd._engines.vllm.loader import Loader

            # vLLM compares a model's loader with the class that is registered.
            module._LOAD_FORMAT_TO_MODEL_LOADER[LOAD_FORMAT] = Loader
            return Loader(load_config)

    module._LOAD_FORMAT_TO_MODEL_LOADER[LOAD_FORMAT] = LazyLoader


def _hook_vllms_core(module: Any) -> None:
    def hook(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def hooked(core: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, core, *args, **kwargs)
            if core.vllm_config.load_config.load_format != LOAD_FORMAT:
                return run()
            from gpumemd._engines.vllm import core as hooks

            return getattr(hooks, name.lstrip("_"))(core, run)

        setattr(owner, name, hooked)

    hook(module.EngineCore, "_initialize_kv_caches")
    hook(module.EngineCoreProc, "run_busy_loop")


def _hook_sglangs_load_config(module: Any) -> None:
    finish = module.LoadConfig.__post_init__

    @functools.wraps(finish)
    def post_init(config: Any) -> None:
        if config.load_format == LOAD_FORMAT:
            check_version("sglang")
            from gpumemd._engines.sglang.loader import Loader

            config.load_format = Loader  # SGLang takes a class in place of a format.
        finish(config)

    module.LoadConfig.__post_init__ = post_init
