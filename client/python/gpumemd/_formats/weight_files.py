"""Which of a folder's files hold its model, judged by their names. Lists of names are sorted."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from .._errors import BadFileError, UnknownFileError, some

_SAFETENSORS = ".safetensors"
_INDEX = ".safetensors.index.json"
_PICKLES = (".bin", ".bin.index.json", ".pt", ".pth", ".ckpt", ".pkl")
_SHARD = re.compile(r"(?:-[^-]*)?-of-([0-9]+)(?=\.)")

# What each library looks for, in its order.
_TRANSFORMERS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DIFFUSERS = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
)
_PEFT = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class ModelConfig:
    """What a model's config.json says about which files hold its weights."""

    for_transformers: bool = False
    for_diffusers: bool = False
    transformers_weights: str | None = None


def choose_weights(names: list[str], config: ModelConfig) -> str:
    """The default of transformers, diffusers or PEFT, or without one, the only checkpoint."""
    if config.transformers_weights is not None:
        _check_transformers_weights(config.transformers_weights)
    choices = _library_choices(names, config)
    if len(choices) > 1:
        raise _several_checkpoints(choices)
    if _ending(choices, _SAFETENSORS, _INDEX):
        return choices[0]
    if choices and (others := _safetensors_checkpoints(names)):
        raise BadFileError(
            f"its model is in {choices[0]!r}, and pickles can run code and never load; convert it "
            f"to safetensors, or name another checkpoint: {some(others)}"
        )
    return _only_checkpoint(names)


def has_weights(names: list[str]) -> bool:
    """Whether any of the files holds tensors, in a format that loads or in a pickle."""
    return bool(_ending(names, _SAFETENSORS, _INDEX, ".npy", *_PICKLES))


def has_several_checkpoints(names: list[str]) -> bool:
    """Whether a config.json has more than one safetensors checkpoint to choose from."""
    return sum(not _SHARD.search(name) for name in _ending(names, _SAFETENSORS, _INDEX)) > 1


def _ending(names: list[str], *endings: str) -> list[str]:
    return [name for name in names if name.endswith(endings)]


def _first_present(names: list[str], *wanted: str) -> str | None:
    return next((name for name in wanted if name in names), None)


def _is_one_of_several(name: str) -> bool:
    shard = _SHARD.search(name)
    return shard is not None and int(shard[1]) > 1


def _variant_index(name: str, names: list[str]) -> str | None:
    """The index that `name` belongs to, if it is a shard of a variant such as fp16."""
    if not _SHARD.search(name):
        return None
    stem, _, variant = _SHARD.sub("", name).removesuffix(_SAFETENSORS).rpartition(".")
    # The second is how diffusers used to name it.
    indexes = f"{stem}.safetensors.index.{variant}.json", f"{stem}.safetensors.{variant}.index.json"
    return _first_present(names, *indexes)


def _safetensors_checkpoints(names: list[str]) -> list[str]:
    """With indexes in place of their shards."""
    return _ending(names, _INDEX) or sorted(
        {_variant_index(name, names) or name for name in _ending(names, _SAFETENSORS)}
    )


def _check_transformers_weights(name: str) -> None:
    """An index must be in the folder itself, as transformers seeks its shards there."""
    path = os.path.normpath(name)
    is_file = name.endswith(_SAFETENSORS) and not path.startswith(("/", "../"))
    if not is_file and not (name.endswith(_INDEX) and "/" not in path):
        raise BadFileError(
            f"transformers_weights in its config.json is {name!r}, not a .safetensors file beneath "
            "the folder or a .safetensors.index.json in it"
        )


def _library_choices(names: list[str], config: ModelConfig) -> list[str]:
    """The file that each library takes, of those that the folder may be meant for."""
    transformers = config.transformers_weights or _first_present(names, *_TRANSFORMERS)
    diffusers = _first_present(names, *_DIFFUSERS)
    choices = [transformers, diffusers]
    if transformers and diffusers and config.for_transformers != config.for_diffusers:
        choices = [transformers if config.for_transformers else diffusers]
    # transformers applies an adapter to the model beside it only where PEFT is installed.
    if "adapter_config.json" in names:
        choices.append(_first_present(names, *_PEFT))
    return list(dict.fromkeys(filter(None, choices)))


def _several_checkpoints(candidates: list[str]) -> BadFileError:
    return BadFileError(f"it holds several checkpoints, so name one: {some(candidates)}")


def _only_checkpoint(names: list[str]) -> str:
    """For a folder in which no library finds safetensors."""
    pickles = _ending(names, *_PICKLES)
    candidates = _safetensors_checkpoints(names) or ([] if pickles else _ending(names, ".npy"))
    if candidates and "model_index.json" in names:
        raise BadFileError(
            "its model_index.json makes it a diffusers pipeline, whose models are in subfolders, "
            f"so name one of those or a file: {some(candidates)}"
        )
    if any(map(_is_one_of_several, candidates)):
        raise UnknownFileError(
            f"it holds shards ({some(candidates)}), but not their .safetensors.index.json"
        )
    if len(candidates) > 1:
        raise _several_checkpoints(candidates)
    if candidates:
        return candidates[0]
    if pickles:
        raise BadFileError(
            f"it holds only pickles ({some(pickles)}), which can run code and never load; "
            "convert them to safetensors"
        )
    others = f", only {some(names)}" if names else ""
    raise UnknownFileError(f"it holds no .safetensors or .npy file{others}")
