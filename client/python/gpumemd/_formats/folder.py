"""Which file in a folder is its checkpoint."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from .._errors import BadFileError, UnknownFileError, some
from .file import File, about

_USUAL = ("model.safetensors.index.json", "model.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_ONE_OF_SEVERAL = re.compile(r"-of-0*([2-9]|[1-9][0-9]+)\.safetensors$")


def find_checkpoint(folder: Path) -> Path:
    """In a model's folder, or in its models--* folder of a Hugging Face cache."""
    try:
        return _choose(folder)
    except (BadFileError, UnknownFileError):
        if not os.path.lexists(folder / "snapshots"):
            raise
    return _choose(folder / "snapshots" / _revision(folder))


def _names(folder: Path) -> list[str]:
    with about(folder):
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def _choose(folder: Path) -> Path:
    names = _names(folder)

    def ending(*endings: str) -> list[str]:
        return [name for name in names if name.endswith(endings)]

    pickles = ending(*_PICKLES)
    candidates = (
        [name for name in _USUAL if name in names][:1]
        or ending(".safetensors.index.json")
        or ending(".safetensors")
        or ([] if pickles else ending(".npy"))
    )
    with about(folder):
        if any(map(_ONE_OF_SEVERAL.search, candidates)):
            raise UnknownFileError(
                f"it holds shards ({some(candidates)}), but not their .safetensors.index.json"
            )
        if len(candidates) > 1:
            raise BadFileError(f"it holds several checkpoints, so name one: {some(candidates)}")
        if candidates:
            return folder / candidates[0]
        if pickles:
            raise BadFileError(
                f"it holds only pickles ({some(pickles)}), which can run code and never load; "
                "convert them to safetensors"
            )
        others = f", only {some(names)}" if names else ""
        raise UnknownFileError(f"it holds no .safetensors or .npy file{others}")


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
