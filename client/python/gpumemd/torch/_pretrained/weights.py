"""The weights of a model from `from_pretrained`, which may lie in several bundles."""

import contextlib
import re
from collections.abc import Mapping

from ..._bundle import Bundle
from ..._errors import BadFileError, InvalidArgumentError, LayoutMismatchError, UnknownBundleError
from ..._info import ABSENT, BundleInfo
from ..._publish import current_version
from .._configs import find_difference
from .._mapped import MappedBundle
from .._weights import Weights, shared_slots
from .request import Loaded, Request

_CONFIG = re.compile(r"(?!.*(tokenizer|processor)_config).*(config|model_index|modules)\.json")


class PretrainedWeights(Weights):
    """To wake, it has the library load the model again where the bundles are gone or outdated."""

    def __init__(self, request: Request, loaded: Loaded) -> None:
        modules = loaded.modules
        tensors = {
            prefix + slot.name: slot.tensor.detach()
            for prefix, module in modules.items()
            for slot in shared_slots(module)
        }
        super().__init__(loaded.session.parts, tensors)
        self._request, self._ties = request, loaded.session.ties
        self._adapter = None if loaded.adapter is None else _Version(loaded.adapter)
        self._origin = self._next_origin = (
            None if loaded.origin is None else _Version(loaded.origin)
        )
        if loaded.origin is not None:
            root = loaded.folders[-1].path
            self._configs = {p: (root / p).read_bytes() for p in _configs(loaded.origin)}
        self._bind_modules(loaded.model, modules.values(), loaded.session.watches)

    @property
    def info(self) -> BundleInfo:
        """Of the bundle that the user named, if any, even where the model runs on a conversion."""
        return named.info if (named := self._adapter or self._origin) else super().info

    @property
    def metadata(self) -> Mapping[str, str]:
        return named.metadata if (named := self._adapter or self._origin) else super().metadata

    def wake(self, bundle: Bundle | None = None) -> None:
        super().wake(bundle)
        self._origin = self._next_origin

    def _open_successors(self, bundle: Bundle | None, held: contextlib.ExitStack) -> list[Bundle]:
        names = [mapping.info.name for mapping in self._mappings]
        if self._adapter and (name := self._adapter.info.name):
            version = current_version(self._mappings[0]._connection, name)
            if version not in (ABSENT, self._adapter.info.version):
                raise LayoutMismatchError(f"the adapter {name!r} has changed; load the model again")
        if self._origin is None:
            if bundle is None:
                return self._open_all(names, held) or self._reload(None, held)
            if len(names) > 1:
                raise InvalidArgumentError(f"the model is in {len(names)} bundles, not in one")
            return [bundle]
        known = self._origin.info
        if bundle is None and known.name not in names:  # Opening it would wake it for nothing.
            version = current_version(self._mappings[0]._connection, known.name)
            if version == known.version and (converted := self._open_all(names, held)):
                self._next_origin = self._origin
                return converted
        origin = held.enter_context(self._open(known.name)) if bundle is None else bundle
        self._next_origin = _Version(origin)
        is_same = (origin.info.name, origin.info.version) == (known.name, known.version)
        if not is_same:
            self._check_configs(origin)
        if not is_same and known.name in names:
            self._check_ties(origin)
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
        except (UnknownBundleError, BadFileError):
            return []

    def _reload(self, origin: Bundle | None, held: contextlib.ExitStack) -> list[Bundle]:
        """Without an origin, nothing vouches for the config, so the files must be unchanged."""
        session = self._request.load(origin).session
        bundles = self._open_all([part.mapping.info.name for part in session.parts], held, origin)
        is_same = all(map(MappedBundle.shows, self._parts, bundles))
        if len(bundles) != len(self._parts) or (origin is None and not is_same):
            session.cache.undo()
            raise LayoutMismatchError(
                f"the files of {self._request.source!r} have changed; load the model again"
            )
        return bundles

    def _check_configs(self, origin: Bundle) -> None:
        configs = {path: origin.read_file(path) for path in _configs(origin)}
        for path in sorted(configs.keys() | self._configs.keys()) if configs else ():
            if other := find_difference(self._configs.get(path, b"{}"), configs.get(path, b"{}")):
                raise _mismatch(origin, f"has {other} in {path}")

    def _check_ties(self, origin: Bundle) -> None:
        tensors = MappedBundle(origin).tensors if self._ties else {}
        for first, second in self._ties:
            if {first, second} <= tensors.keys() and not tensors[first].equal(tensors[second]):
                raise _mismatch(origin, f"does not tie {first!r} to {second!r}")


def _mismatch(origin: Bundle, fault: str) -> LayoutMismatchError:
    return LayoutMismatchError(
        f"version {origin.info.version} of {origin.info.name!r} {fault}, which the model would not "
        "follow; load the model again"
    )


class _Version:
    """What is known of a bundle, without holding it."""

    def __init__(self, bundle: Bundle) -> None:
        self.info, self.metadata = bundle.info, bundle.metadata


def _configs(bundle: Bundle) -> list[str]:
    return [path for path in bundle.files if _CONFIG.fullmatch(path)]
