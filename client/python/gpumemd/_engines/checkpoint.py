"""Weights as they were saved: files, or a bundle that an operator or a trainer published."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from .. import _core
from .._bundle import Bundle
from .._client import Client
from .._errors import LayoutMismatchError, LimitExceededError, OutOfMemoryError
from .._identity import Identity, of_bundle, of_files
from .._info import ABSENT
from .._load import staged
from ..torch._configs import find_difference
from ..torch._devices import daemon_device
from ..torch._weights import state_dict
from .refusals import refuse_model

NamedTensors = Iterator[tuple[str, torch.Tensor]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    identity: Identity
    config: bytes
    """Its config.json, or nothing."""
    model: str = ""
    """What the engine calls the files, or the bundle's name."""
    revision: str | None = None
    files: tuple[Path, ...] = ()
    version: int = ABSENT
    bundle: Bundle | None = None

    @classmethod
    def of_files(
        cls, model: str, revision: str | None, folder: str, files: list[str]
    ) -> Checkpoint:
        # Sentence-transformers keep further layers in numbered folders.
        layers = (path for path in Path(folder).glob("[0-9]_*/*") if path.is_file())
        paths = (*sorted(map(Path, files)), *sorted(layers))
        identity = of_files(paths)
        if not identity.place:  # In a hub's cache, the next commit of a branch supersedes it.
            place = f"hub:{identity.label}@{revision or 'main'}"
            identity = dataclasses.replace(identity, place=place, container=identity.key)
        config = Path(folder, "config.json")
        settings = config.read_bytes() if config.exists() else b""
        return cls(identity, settings, model, revision, paths)

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> Checkpoint:
        settings = bundle.read_file("config.json") if "config.json" in bundle.files else b""
        return cls(
            of_bundle(info := bundle.info), settings, info.name, version=info.version, bundle=bundle
        )

    @property
    def size(self) -> int:
        if self.bundle is not None:
            return sum(self.bundle.info.device_bytes.values())
        return sum(path.stat().st_size for path in self.files)

    def expect_config(self, config: bytes) -> None:
        """Raises if these weights are meant for a model with other settings."""
        ignored = "dtype", "torch_dtype"
        if config and self.config and (other := find_difference(config, self.config, ignored)):
            raise LayoutMismatchError(
                f"{self.identity.label!r} has {other} in its config.json than the engine's model; "
                "start an engine with that config"
            )

    def expect_files(self, files: Iterable[str]) -> None:
        """Raises if the engine is about to read weights that the identity does not cover."""
        if others := set(map(Path, files)) - set(self.files):
            refuse_model(f"it also reads {min(others)}, where a change would go unnoticed")

    def tensors(self) -> NamedTensors:
        """Of a bundle."""
        assert self.bundle is not None
        with state_dict(self.bundle) as tensors:
            yield from tensors.items()


def read_shards(client: Client, device: torch.device, files: Iterable[str]) -> NamedTensors:
    """Safetensors files by way of the daemon's memory on `device`, one file at a time."""
    target = daemon_device(client, device).id
    for file in sorted(files):
        with contextlib.ExitStack() as held:
            shard = held.enter_context(contextlib.closing(_core.Checkpoint(os.fsencode(file))))
            try:
                resident = held.enter_context(staged(client._connection, shard, target))
            except (OutOfMemoryError, LimitExceededError):  # The model fits, but not this as well.
                opened = held.enter_context(safe_open(file, "pt"))
                yield from ((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118
            else:
                unnamed = Bundle._unnamed(client._connection, resident)
                yield from held.enter_context(state_dict(unnamed)).items()
        client._lease.flush_releases()
