"""How each library is asked for a model."""

import contextlib
import importlib.util
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..._errors import UnknownFileError
from .._weights import modules_in
from . import diffusers_hook, transformers_hook
from .location import HUB_OPTIONS, Location
from .session import Session

HOOKED = ("sentence_transformers", "diffusers", "peft", "transformers")
"""The libraries whose models are filled by the loaders of transformers and diffusers."""


def library_of(cls: Any) -> str:
    """Also for a user's subclass. Empty if it is none that is known."""
    owners = getattr(cls, "__mro__", [cls])
    packages = {getattr(owner, "__module__", owner.__name__).partition(".")[0] for owner in owners}
    return next((library for library in (*HOOKED, "timm") if library in packages), "")


def build(session: Session, cls: Any, location: Location) -> Any:
    library, options = library_of(cls), dict(location.options)
    if library in HOOKED and importlib.util.find_spec("transformers"):
        transformers_hook.install()
    unloaded: list[str] = []
    if library == "diffusers":
        diffusers_hook.install()
        model = cls.from_pretrained(location.source, **_with_torch_dtype(options))
    elif library == "sentence_transformers":
        model = _sentence_transformer(cls, location.source, session.device, options)
    elif library == "timm":
        model, unloaded = _timm_model(location, options)
    else:
        model = cls.from_pretrained(location.source, **options)
    if library not in ("peft", "transformers"):  # An adapter stays the worker's own.
        place = ascii(str(Path(location.source).absolute())) if location.is_folder else ""
        for module in modules_in(model).values():
            session.share_rest(module, location.label, place, unloaded)
            if library not in HOOKED:
                module.to(session.device)
    return model


@contextlib.contextmanager
def with_base(adapter: Location, base: Path) -> Iterator[Location]:
    """A folder like the adapter's, but for a base model that is found at `base`."""
    config = adapter.read("adapter_config.json") | {"base_model_name_or_path": str(base)}
    names = ["adapter_model.safetensors", "adapter_model.bin"]
    if (weights := next(filter(None, map(adapter.fetch, names)), None)) is None:
        raise UnknownFileError(f"{adapter.label!r} has no {names[0]}")
    with tempfile.TemporaryDirectory(prefix="gpumemd-") as folder:
        Path(folder, "adapter_config.json").write_text(json.dumps(config))
        for path in weights.absolute().parent.iterdir():
            if path.name != "adapter_config.json":
                Path(folder, path.name).symlink_to(path)
        left_out = (*HUB_OPTIONS, "subfolder")
        options = {key: value for key, value in adapter.options.items() if key not in left_out}
        yield Location(folder, options, adapter.label)


def _sentence_transformer(
    cls: Callable[..., Any], source: str, device: torch.device, options: dict[str, Any]
) -> Any:
    moved = {key: options.pop(key) for key in ("dtype", "torch_dtype", "variant") if key in options}
    options["model_kwargs"] = moved | (options.get("model_kwargs") or {}) or None
    if "cache_dir" in options:
        options["cache_folder"] = options.pop("cache_dir")
    if subfolder := options.pop("subfolder", None):
        source = f"{source}/{subfolder}"
    return cls(source, device=str(device), **options)


def _timm_model(location: Location, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """Also returns the names of a head that was not loaded, and so is this worker's own."""
    import timm

    config = location.fetch("config.json")
    if config is None:
        raise UnknownFileError(f"{location.label!r} has no config.json")
    if not location.fetch("model.safetensors"):
        location.fetch("pytorch_model.bin")
    own = {key: value for key, value in options.items() if key not in (*HUB_OPTIONS, "subfolder")}
    own = _with_torch_dtype(own)
    dtype = own.pop("dtype", None)
    model = timm.create_model(f"local-dir:{config.parent}", pretrained=True, **own)
    described = model.pretrained_cfg
    heads = described.get("classifier") or ()
    is_new = getattr(model, "num_classes", None) != described.get("num_classes")
    prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    unloaded = [name for name in model.state_dict() if is_new and name.startswith(prefixes)]
    return model.to(dtype=dtype).eval(), unloaded


def _with_torch_dtype(options: dict[str, Any]) -> dict[str, Any]:
    """These libraries take no dtype's name, and diffusers would silently load float32."""
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    if dtype in (None, "auto"):
        return options
    return options | {"dtype": getattr(torch, dtype) if isinstance(dtype, str) else dtype}
