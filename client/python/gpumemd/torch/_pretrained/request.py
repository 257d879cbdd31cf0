"""One call of `from_pretrained`, which can be repeated when its bundles are needed again."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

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
    """The outcome of a request. Its bundles have been released, and serve only for their info."""

    result: Any
    modules: dict[str, nn.Module]
    """Those that the library has made, as `modules_in` gives them."""
    session: session.Session
    origin: Bundle | None
    """The bundle that the user named, or that is an adapter's base."""
    adapter: Bundle | None
    folders: list[BundleFolder]
    """They must outlive the model, whose tokenizer may go back to its files."""

    @property
    def model(self) -> Any:
        return _model_in(self.result)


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
            adapter = named if named is not None and "adapter_config.json" in named.files else None
            if named is not None and adapter is None and origin is not None:
                named = origin
            folders = [] if named is None else [self._as_folder(named)]
            source = str(folders[0].path) if folders else self.source
            location = Location(source, self.options, self.source)
            cls = self.cls or location.named_class()
            library = libraries.library_of(cls)
            if (base := self._open_base(location, library, held)) is not None:
                named = base if origin is None else origin
                folders.append(BundleFolder(named))
            elif adapter is not None:
                named = None
            for folder in folders:
                held.callback(folder.remove_weights)
                folder.write_weights(is_hooked=library in libraries.HOOKED)
            if base is not None:
                location = held.enter_context(libraries.with_base(location, folders[-1].path))
            shown = None if named is None else Origin(self.client, named, folders[-1])
            result, modules, active = self._build(cls, location, shown)
            if not folders and location.is_folder:  # The process may change its directory.
                self.source = str(Path(self.source).absolute())
            return Loaded(result, modules, active, named, adapter, folders)

    def _build(
        self, cls: Any, location: Location, origin: Origin | None
    ) -> tuple[Any, dict[str, nn.Module], session.Session]:
        self.device = self.device or self._default_device(origin.bundle if origin else None)
        foreign = [value for value in self.options.values() if isinstance(value, nn.Module)]
        active = session.Session(self.client, self.device, origin, foreign)
        token = session.current.set(active)
        try:
            result = libraries.build(active, cls, location)
            active.finish()
        except BaseException:
            active.cache.undo()
            raise
        finally:
            session.current.reset(token)
        modules = {k: m for k, m in modules_in(_model_in(result)).items() if m not in foreign}
        if origin is not None:
            if origin.is_mapped and origin.mapped not in active.parts:
                origin.move_off_gpu(self.device)
            _rename(modules.values(), str(origin.folder.path), origin.bundle.info.name)
        return result, modules, active

    def _as_folder(self, bundle: Bundle) -> BundleFolder:
        folder = BundleFolder(bundle)
        if not any(folder.path.glob("*.json")):
            if not hasattr(self.options.get("config"), "save_pretrained"):
                raise UnknownFileError(
                    f"the bundle {self.source!r} has no config.json; load the model's whole "
                    "folder, or give from_pretrained a class and config=, or use attach"
                )
            self.options["config"].save_pretrained(folder.path)
        return folder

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


def _model_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result  # With output_loading_info.


def _rename(roots: Iterable[nn.Module], folder: str, name: str) -> None:
    """Puts the bundle's name where the temporary folder's would be saved with an adapter."""
    for module in (each for root in roots for each in root.modules()):
        if vars(module).get("name_or_path") == folder:
            module.name_or_path = module.config.name_or_path = name
        for adapter in vars(module).get("peft_config", {}).values():
            if adapter.base_model_name_or_path == folder:
                adapter.base_model_name_or_path = name
