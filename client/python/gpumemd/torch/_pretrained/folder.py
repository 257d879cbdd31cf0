"""A bundle as a temporary folder, in which a library finds a model's files."""

import functools
import json
import re
import tempfile
from pathlib import Path, PurePosixPath

import torch

from ..._bundle import Bundle
from ..._errors import BadFileError, UnsupportedError
from .._mapped import MappedBundle
from .._slots import NON_PERSISTENT
from .._storage import torch_dtype

_DEFAULT_WEIGHTS = "model.safetensors"


class BundleFolder:
    """Has the bundle's files, and weight files on request. It is removed when this is collected."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._directory = tempfile.TemporaryDirectory(prefix="gpumemd-")
        # transformers calls a model's own code after its folder.
        self.path = Path(self._directory.name, re.sub(r"\W", "_", bundle.info.name)[-100:])
        self.path.mkdir()
        self._weights: dict[str, Path] = {}  # By what their tensors' names begin with.
        for name, file in bundle.files.items():
            relative = PurePosixPath(name)
            if relative.is_absolute() or ".." in relative.parts:
                raise BadFileError(f"the file {name!r} of {bundle.info.name!r} leaves its folder")
            if relative.suffix == ".gguf":
                raise UnsupportedError(
                    f"{bundle.info.name!r} is a GGUF model, which transformers reads only from a "
                    "file; write it out with gpumemctl get, and name that as gguf_file"
                )
            path = self.path / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bundle.read_file(name))
            if relative.suffix == ".safetensors" and not file.nbytes:
                self._weights[name.removesuffix(relative.name)] = path
        self._weights = self._weights or {"": self.path / _DEFAULT_WEIGHTS}
        self.names = self._divide_tensors()
        """For each prefix: the names in its weight file, with the bundle's for them."""

    def prefix_at(self, file: str) -> str | None:
        """None unless it is one of the weight files here."""
        return next(
            (p for p, path in self._weights.items() if Path(file) in _spellings(path)), None
        )

    def write_weights(self, *, is_hooked: bool) -> None:
        """Where a hook will give the loader its tensors, their file has only names and dtypes."""
        from safetensors.torch import save_file

        bundle = self._bundle
        map_once = functools.cache(lambda: MappedBundle(bundle).tensors)
        for prefix, path in self._weights.items():
            names = self.names[prefix]
            if is_hooked and _has_hooked_loader(path):
                dtypes = {own: torch_dtype(bundle[name].dtype) for own, name in names.items()}
                tensors = {own: torch.empty(0, dtype=dtype) for own, dtype in dtypes.items()}
            else:
                shared = map_once()
                tensors = {own: shared[name].to("cpu", copy=True) for own, name in names.items()}
            metadata = {"format": "pt", **bundle.metadata}
            save_file({own: t.contiguous() for own, t in tensors.items()}, path, metadata)
            for other in _spellings(path) - {path}:
                other.symlink_to(path.name)

    def remove_weights(self) -> None:
        for path in self._weights.values():
            path.unlink(missing_ok=True)

    def _divide_tensors(self) -> dict[str, dict[str, str]]:
        longest_first = sorted(self._weights, key=len, reverse=True)
        names: dict[str, dict[str, str]] = {prefix: {} for prefix in longest_first}
        for name in self._bundle:
            prefix = next(filter(name.startswith, longest_first), longest_first[-1])
            if not name.startswith(NON_PERSISTENT):
                names[prefix][name.removeprefix(prefix)] = name
        return names


def _spellings(weights: Path) -> set[Path]:
    """A variant that was loaded is the bundle's only one, and so its default too."""
    return {weights, weights.with_name(f"{weights.name.partition('.')[0]}.safetensors")}


def _has_hooked_loader(weights: Path) -> bool:
    """Whether they are of transformers or diffusers, and not an adapter or another library's."""
    config = weights.with_name("config.json")
    if weights.name.startswith("adapter_") or not config.exists():
        return False
    return not {"model_type", "_class_name"}.isdisjoint(json.loads(config.read_bytes()))
