"""The weights of a model from `from_pretrained`, which may lie in several bundles."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import PurePosixPath

from ..._bundle import Bundle
from ..._errors import InvalidArgumentError, LayoutMismatchError, UnknownBundleError
from ..._info import BundleInfo
from .._weights import Weights, modules_in, shared_slots
from .job import HARMLESS_SETTINGS
from .request import Loaded, Request

_CONFIGS = ("config.json", "generation_config.json")


class PretrainedWeights(Weights):
    """To wake, it has the library load the model again where the bundles are gone or outdated."""

    def __init__(self, request: Request, loaded: Loaded) -> None:
        modules = modules_in(loaded.model)
        tensors = {
            prefix + slot.name: slot.tensor.detach()
            for prefix, module in modules.items()
            for slot in shared_slots(module)
        }
        super().__init__(loaded.session.parts, tensors)
        self._request = request
        self._origin = self._next_origin = (
            None if loaded.origin is None else _Version(loaded.origin)
        )
        if loaded.origin is not None:
            root = loaded.folders[-1].path
            self._configs = {p: _settings((root / p).read_bytes()) for p in _configs(loaded.origin)}
        for number, module in enumerate(modules.values()):
            self._bind(module, [] if number else loaded.session.watches)

    @property
    def info(self) -> BundleInfo:
        """Of the bundle that the user named, if any, even where the model runs on a conversion."""
        return self._origin.info if self._origin else super().info

    @property
    def metadata(self) -> Mapping[str, str]:
        return self._origin.metadata if self._origin else super().metadata

    def wake(self, bundle: Bundle | None = None) -> None:
        super().wake(bundle)
        self._origin = self._next_origin

    def _open_successors(self, bundle: Bundle | None, held: contextlib.ExitStack) -> list[Bundle]:
        names = [mapping.info.name for mapping in self._mappings]
        if self._origin is None:
            if bundle is None:
                return self._open_all(names, held) or self._reload_unchanged(held)
            if len(names) > 1:
                raise InvalidArgumentError(f"the model is in {len(names)} bundles, not in one")
            return [bundle]
        known = self._origin.info
        origin = held.enter_context(self._open(known.name)) if bundle is None else bundle
        self._next_origin = _Version(origin)
        is_same = (origin.info.name, origin.info.version) == (known.name, known.version)
        if not is_same:
            self._check_configs(origin)
        if names == [known.name]:
            return [origin]
        return (is_same and self._open_all(names, held, origin)) or self._reload(origin, held)

    def _open_all(
        self, names: list[str], held: contextlib.ExitStack, origin: Bundle | None = None
    ) -> list[Bundle]:
        """None of them if one is absent."""
        given = {} if origin is None else {origin.info.name: origin}
        try:
            return [given.get(name) or held.enter_context(self._open(name)) for name in names]
        except UnknownBundleError:
            return []

    def _reload(self, origin: Bundle | None, held: contextlib.ExitStack) -> list[Bundle]:
        names = [part.mapping.info.name for part in self._request.load(origin).session.parts]
        if len(names) != len(self._parts) or not (bundles := self._open_all(names, held, origin)):
            raise LayoutMismatchError(f"{self._request.source!r} has changed; load it again")
        return bundles

    def _reload_unchanged(self, held: contextlib.ExitStack) -> list[Bundle]:
        bundles = self._reload(None, held)
        if not all(part.shows(bundle) for part, bundle in zip(self._parts, bundles, strict=True)):
            raise LayoutMismatchError(
                f"the files of {self._request.source!r} have changed; load the model again"
            )
        return bundles

    def _check_configs(self, origin: Bundle) -> None:
        for path in _configs(origin):
            old, new = self._configs.get(path), _settings(origin.read_file(path))
            if old is not None and old != new:
                key = min(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
                raise LayoutMismatchError(
                    f"version {origin.info.version} of {origin.info.name!r} has another {key!r} in "
                    f"{path}, which the model would not follow; load the model again"
                )


class _Version:
    """What is known of a bundle, without holding it."""

    def __init__(self, bundle: Bundle) -> None:
        self.info, self.metadata = bundle.info, bundle.metadata


def _configs(bundle: Bundle) -> list[str]:
    return [path for path in bundle.files if PurePosixPath(path).name in _CONFIGS]


def _settings(text: bytes) -> dict[str, object]:
    def telling(items: list[tuple[str, object]]) -> dict[str, object]:
        return {k: v for k, v in items if k not in HARMLESS_SETTINGS and v is not None}

    settings: dict[str, object] = json.loads(text, object_pairs_hook=telling)
    return settings
