"""A cache of bundles, each named by a hash of all its inputs, so that none is ever stale.

A name is "pretrained/LABEL:TAG:KEY". Only the key counts: containers may call a folder differently.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from . import _waiting
from ._bundle import Bundle
from ._client import Client
from ._errors import BadFileError, Error, UnknownBundleError, VersionMismatchError
from ._identity import Identity, fingerprint
from ._info import BundleInfo, Role
from ._tensor import Tensor

PREFIX = "pretrained/"
CONTENT = "gpumemd.content"
"""Metadata that is equal for bundles with equal values, whatever their versions."""
_KEY, _SOURCE, _DIGEST = "gpumemd.key", "gpumemd.source", "gpumemd.source_digest"
_PLACE, _CONTAINER = "gpumemd.place", "gpumemd.container"
_LONGEST_LABEL = 200


def family_of(label: str) -> str:
    """What the names of all bundles from one source begin with."""
    label = re.sub(r"[^\w./@+-]", "_", label, flags=re.ASCII)
    return f"{PREFIX}{label[-_LONGEST_LABEL:]}:"


@dataclass(frozen=True)
class Entry:
    """A bundle that can be made from a source."""

    source: Identity
    tag: str
    """For people: how it was made."""
    key: str

    @classmethod
    def of(cls, source: Identity, tag: str, recipe: object) -> Entry:
        """`recipe` is plain data with all else that shapes the bundle."""
        return cls(source, tag, fingerprint(source.key, recipe))

    @property
    def family(self) -> str:
        return family_of(self.source.label)


class BuildClaim:
    """The right to build an entry, while others who want it wait."""

    def __init__(self, cache: Cache, entry: Entry, name: str) -> None:
        self._cache, self._entry, self._name = cache, entry, name

    def publish(
        self, tensors: dict[str, Tensor], files: Mapping[str, bytes] | None = None, **metadata: str
    ) -> Bundle:
        """Publishes the entry, and returns a bundle of these same `tensors`."""
        client, source = self._cache.client, self._entry.source
        digest = "" if source.is_conclusive else source.digest()
        source.check()
        metadata |= {
            _KEY: self._entry.key,
            CONTENT: fingerprint(self._entry.key, digest),
            _SOURCE: source.key,
            _DIGEST: digest,
            _PLACE: source.place,
            _CONTAINER: source.container,
        }
        metadata = {key: value for key, value in metadata.items() if value}
        info = client.publish(self._name, tensors, metadata=metadata, files=files, durable="later")
        self._cache.published.append(info)
        return Bundle(client._connection, info, metadata, tensors, {})


class Cache:
    """Finds and builds entries for one load of a model, and remembers what that published."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.published: list[BundleInfo] = []

    def find(self, entry: Entry) -> Bundle | None:
        found = self._search(entry)
        return found if isinstance(found, Bundle) else None

    @contextlib.contextmanager
    def open_or_claim(
        self, entry: Entry, timeout: float | None = None
    ) -> Iterator[Bundle | BuildClaim | None]:
        """The bundle, for the caller to release. If absent, a claim; None if read-only."""
        while isinstance(found := self._search(entry), str):
            if self.client.info.role is Role.READ_ONLY:
                yield None
                return
            with _waiting.claim(self.client._connection, found, timeout) as claim:
                if claim.granted:
                    self._drop_superseded(entry)
                    yield BuildClaim(self, entry, found)
                    return
        yield found

    def drop_if_unheld(self, info: BundleInfo) -> None:
        with contextlib.suppress(UnknownBundleError):
            if not self.client.describe_bundle(info.name).holders:
                self._drop(info)

    def undo(self) -> None:
        """Unpublishes what was published."""
        for info in self.published:
            with contextlib.suppress(Error):
                self.client.unpublish(info.name, expected_version=info.version)

    def _search(self, entry: Entry) -> Bundle | str:
        """The entry's bundle, or a free name for it.

        A name that has other bytes, as when a trainer has pushed to it, is left as it is.
        """
        ending = f":{entry.key[:16]}"
        names = [info.name for info in self.client.list(PREFIX)]
        taken = []
        for name in (name for name in names if name.rstrip("+").endswith(ending)):
            with contextlib.suppress(UnknownBundleError, BadFileError):
                described = self.client.describe_bundle(name)  # Opening another's would wake it.
                metadata = described.metadata
                if metadata.get(_KEY) == entry.key and _is_of(metadata, entry.source):
                    bundle = self.client.open(name)
                    if bundle.metadata.get(CONTENT) == metadata.get(CONTENT):
                        return self._drop_needless_digest(bundle, entry.source)
                    bundle.release()
                taken.append(name)
        free = entry.family + entry.tag + ending
        while free in taken:
            free += "+"
        return free

    def _drop_needless_digest(self, bundle: Bundle, source: Identity) -> Bundle:
        """Once the files' timestamps can be trusted, later workers need not hash their bytes."""
        if _DIGEST in bundle.metadata and source.is_conclusive:
            with contextlib.suppress(Error):  # The bundle is right as it is.
                self.client.publish(
                    bundle.info.name,
                    bundle,
                    metadata={k: v for k, v in bundle.metadata.items() if k != _DIGEST},
                    files=bundle.files,
                    expected_version=bundle.info.version,
                    durable="later",
                )
        return bundle

    def _drop_superseded(self, entry: Entry) -> None:
        """Unpublishes what was made from earlier bytes in the same place. Its holders keep it."""
        source = entry.source
        for info in self.client.list(entry.family) if source.place else ():
            with contextlib.suppress(UnknownBundleError):
                metadata = self.client.describe_bundle(info.name).metadata
                same_folder = metadata.get(_CONTAINER) == source.container
                is_here = metadata.get(_PLACE) == source.place
                if (
                    is_here
                    and (same_folder or not info.holder_count)
                    and not _is_of(metadata, source)
                ):
                    self._drop(info)

    def _drop(self, info: BundleInfo) -> None:
        with contextlib.suppress(UnknownBundleError, VersionMismatchError):
            self.client.unpublish(info.name, expected_version=info.version)


def _is_of(metadata: Mapping[str, str], source: Identity) -> bool:
    digest = metadata.get(_DIGEST)
    return metadata.get(_SOURCE) == source.key and (not digest or digest == source.digest())
