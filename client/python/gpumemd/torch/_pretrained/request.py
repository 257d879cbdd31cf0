"""One call of `from_pretrained`, which can be repeated when its bundles are needed again."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import torch

from ..._bundle import Bundle
from ..._client import Client
from ..._errors import InvalidArgumentError, UnknownBundleError, UnknownFileError
from ..._info import DeviceInfo
from .._weights import modules_in
from . import libraries, session
from .folder import BundleFolder
from .location import Location
from .sources import Origin


@dataclasses.dataclass
class Loaded:
    model: Any
    session: session.Session
    origin: Bundle | None
    """The bundle that the user named, or that is an adapter's base. It has been released."""
    folders: list[BundleFolder]
    """They must outlive the model, whose tokenizer may go back to its files."""


@dataclasses.dataclass
class Request:
    client: Client
    source: str
    cls: Any
    device: DeviceInfo | None
    options: dict[str, Any]

    def load(self, origin: Bundle | None = None) -> Loaded:
        """With `origin` in place of the current version of the bundle that the weights are in."""
        with contextlib.ExitStack() as held, torch.inference_mode(False):
            named = self._open(self.source, held, self.options.get("revision"))
            if (
                origin is not None
                and named is not None
                and "adapter_config.json" not in named.files
            ):
                named = origin
            folders = [] if named is None else [BundleFolder(named)]
            if named is not None and not named.files and "config" not in self.options:
                raise UnknownFileError(
                    f"the bundle {self.source!r} has no config.json; load the model's whole "
                    "folder, or give from_pretrained a class and config=, or use attach"
                )
            source = str(folders[0].path) if folders else self.source
            location = Location(source, self.options, self.source)
            cls = self.cls or location.named_class()
            library = libraries.library_of(cls)
            for folder in folders:
                folder.write_weights(is_hooked=library in libraries.HOOKED)

            if (base := self._open_base(location, library, held)) is not None:
                named = base if origin is None else origin
                folders.append(BundleFolder(named))
                folders[-1].write_weights(is_hooked=True)
                location = held.enter_context(libraries.with_base(location, folders[-1].path))
            elif named is not None and "adapter_config.json" in named.files:
                named = None
            shown = None if named is None else Origin(self.client, named, folders[-1])
            self.device = self.device or self._default_device(named)
            active = session.Session(self.client, self.device, shown)
            model = _run(active, cls, location)
            if shown and shown.is_mapped and shown.mapped not in active.parts:
                shown.leave(self.device)
            if named is not None:
                _rename(model, str(folders[-1].path), named.info.name)
            return Loaded(model, active, named, folders)

    def _open(self, name: str, held: contextlib.ExitStack, revision: object) -> Bundle | None:
        """A folder comes before a bundle of that name, and a bundle has no revisions."""
        if revision is not None or Path(name).is_dir():
            return None
        with contextlib.suppress(InvalidArgumentError, UnknownBundleError):
            return held.enter_context(self.client.open(name))
        return None

    def _open_base(
        self, location: Location, library: str, held: contextlib.ExitStack
    ) -> Bundle | None:
        """The bundle that an adapter names as its base, if there is such a one."""
        may_be_adapter = library == "peft" or (library == "transformers" and location.is_folder)
        adapter = location.read("adapter_config.json") if may_be_adapter else None
        if not adapter or location.fetch("config.json"):
            return None
        base = adapter.get("base_model_name_or_path")
        return self._open(base, held, adapter.get("revision")) if base else None

    def _default_device(self, named: Bundle | None) -> DeviceInfo:
        first = None if named is None or named.info.moved else next(iter(named.values()), None)
        return self.client._connection.find_device(first.device if first else "")


def _run(active: session.Session, cls: Any, location: Location) -> Any:
    token = session.current.set(active)
    try:
        model = libraries.build(active, cls, location)
        active.finish()
        return model
    except BaseException:
        active.cache.undo()
        raise
    finally:
        session.current.reset(token)


def _rename(model: Any, folder: str, name: str) -> None:
    """Puts the bundle's name where the temporary folder's would be saved with an adapter."""
    for module in (each for root in modules_in(model).values() for each in root.modules()):
        if vars(module).get("name_or_path") == folder:
            module.name_or_path = module.config.name_or_path = name
        for adapter in vars(module).get("peft_config", {}).values():
            if adapter.base_model_name_or_path == folder:
                adapter.base_model_name_or_path = name
