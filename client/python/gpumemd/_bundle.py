"""Named sets of tensors that outlive their maker."""

from __future__ import annotations

import collections.abc
import types
from collections.abc import Iterator

from ._bundle_mapping import BundleMapping
from ._connection import Connection
from ._info import BundleInfo
from ._opening import Opened, open_tensors
from ._recovery import recovering
from ._resource import Resource
from ._tensor import Tensor


class Bundle(Resource, collections.abc.Mapping[str, Tensor]):
    """One version of a published name, made by `Client.open`: its tensors by name, read-only.

    It stays as it is, whatever happens to the name.
    """

    def __init__(
        self,
        connection: Connection,
        info: BundleInfo,
        metadata: collections.abc.Mapping[str, str],
        tensors: dict[str, Tensor],
    ) -> None:
        self._connection = connection
        self._info = info
        self._metadata = types.MappingProxyType(dict(metadata))
        self._tensors = tensors
        self._buffers = list(dict.fromkeys(tensor.buffer for tensor in tensors.values()))

    def __repr__(self) -> str:
        info = self._info
        return f"<gpumemd.Bundle {info.name!r}, version {info.version}, {len(self)} tensors>"

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def info(self) -> BundleInfo:
        """As it was when opened."""
        return self._info

    @property
    def metadata(self) -> collections.abc.Mapping[str, str]:
        return self._metadata

    def map(self) -> BundleMapping:
        """Maps all tensors at once."""
        return recovering(self._connection, lambda: BundleMapping(self))

    def release(self) -> None:
        """Releases the tensors' buffers now. Mappings stay valid. Repeating it is harmless."""
        for buffer in self._buffers:
            buffer._reference.drop()
        self._connection.lease.tidy()

    @classmethod
    def _open(cls, connection: Connection, name: str) -> Bundle:
        def adopt(opened: Opened) -> Bundle:
            return cls(connection, *opened)

        return recovering(connection, lambda: open_tensors(connection, name, adopt))
