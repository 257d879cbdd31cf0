"""Which file in a folder is its checkpoint."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from .._errors import BadFileError, Error, UnknownFileError, some
from .file import File, about, json_object
from .weight_files import ModelConfig, choose_weights, has_several_checkpoints, has_weights


def find_checkpoint(folder: Path) -> Path:
    """In a model's folder, or in its models--* folder of a Hugging Face cache."""
    names = _names(folder)
    if "snapshots" in names and not has_weights(names):
        folder = folder / "snapshots" / _revision(folder)
        names = _names(folder)
    try:
        config = _read_config(folder / "config.json") if "config.json" in names else ModelConfig()
    except Error:
        # Other programs have a config.json too, so its faults matter only where it could decide.
        if has_several_checkpoints(names):
            raise
        config = ModelConfig()
    with about(folder):
        return folder / choose_weights(names, config)


def _names(folder: Path) -> list[str]:
    with about(folder):
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def _read_config(path: Path) -> ModelConfig:
    with about(path), contextlib.closing(File(path)) as file:
        config = json_object(file.read_text())
        weights = config.get("transformers_weights")
        if not isinstance(weights, str | None):
            raise BadFileError("transformers_weights must be a string")
    return ModelConfig(
        for_transformers="model_type" in config,
        for_diffusers="_class_name" in config,
        transformers_weights=weights,
    )


def _revision(model: Path) -> str:
    """The one that refs/main names, or without that file, the only one."""
    main = model / "refs/main"
    try:
        with about(main), contextlib.closing(File(main)) as file:
            revision = file.read_text().strip()
            if not re.fullmatch(r"[0-9A-Za-z]{1,255}", revision):
                raise BadFileError(f"it holds {revision[:200]!r}, not a revision")
            return revision
    except UnknownFileError as error:
        revisions = _names(model / "snapshots")
        if len(revisions) == 1:
            return revisions[0]
        raise UnknownFileError(f"name one of the snapshots ({some(revisions)}): {error}") from None
