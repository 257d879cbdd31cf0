"""A whole bundle in this process, at addresses that outlast its memory."""

from __future__ import annotations

import collections.abc
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ._errors import UnknownHandleError
from ._fit import Places, check_tensors, match_blocks, wanted_offsets
from ._info import BundleInfo
from ._mapping import Mapping, map_buffers
from ._recovery import recovering
from ._resource import Resource

if TYPE_CHECKING:
    from ._bundle import Bundle


class BundleMapping(Resource, collections.abc.Mapping[str, Mapping]):
    """The mappings of a bundle's tensors by name, read-only, made by `Bundle.map`. Thread-safe.

    Arrays, tensors and captured CUDA graphs that were made from them stay valid across `unmap` and
    `remap`. It does not need the `Bundle`.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._lock = threading.RLock()
        self._describe(bundle)
        regions = map_buffers(bundle._connection, bundle._buffers, writable=False)
        self._places: Places | None = {
            name: (regions[tensor.buffer], tensor._layout) for name, tensor in bundle.items()
        }
        self._reservation = next((region.reservation for region in regions.values()), None)
        self._mapped_if_empty = True

    def __repr__(self) -> str:
        state = "released" if self._places is None else "mapped" if self.mapped else "unmapped"
        return f"<gpumemd.BundleMapping {self.info.name!r}, version {self.info.version}, {state}>"

    def __getitem__(self, name: str) -> Mapping:
        return Mapping(self._connection.lease, *self._live_places()[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._live_places())

    def __len__(self) -> int:
        return len(self._live_places())

    @property
    def info(self) -> BundleInfo:
        """Of the version that is mapped, or was last."""
        return self._info

    @property
    def metadata(self) -> collections.abc.Mapping[str, str]:
        """Of that version."""
        return self._metadata

    @property
    def mapped(self) -> bool:
        reservation = self._reservation
        return reservation.mapped if reservation else self._mapped_if_empty

    def unmap(self) -> None:
        """Waits for this process's kernels, and lets go of the memory but not of its addresses.

        Until `remap`, touching them kills the CUDA context, or the process for host memory.
        Repeating it is harmless.
        """
        self._connection.lease.transport.fork_guard.check()
        with self._lock:
            if self._reservation:
                self._reservation.unmap()
            self._mapped_if_empty = False
        self._connection.lease.tidy()  # A Bundle that was let go of would still hold the memory.

    def remap(self, bundle: Bundle | None = None) -> None:
        """Puts `bundle` at the same addresses, in place of what is there, if anything.

        By default that is the name's current version; it may be any bundle of any client. Nothing
        may use the addresses meanwhile. A failure of the driver may leave them unmapped.

        Raises:
            LayoutMismatchError: Its tensors differ in name, dtype, shape, strides, device or place
                in memory. Nothing has changed.
        """
        if bundle is None:
            with self._open_current() as current:
                self.remap(current)
            return
        with self._lock:
            check_tensors(self._live_places(), bundle)
            recovering(bundle._connection, lambda: self._replace(bundle))
            self._mapped_if_empty = True
            self._describe(bundle)

    def release(self) -> None:
        """Lets go of memory and addresses, as `Mapping.release` does."""
        with self._lock:
            self._places = self._reservation = None
            self._mapped_if_empty = False
        self._connection.lease.tidy()

    def _replace(self, bundle: Bundle) -> None:
        if self._reservation:
            needed = dict.fromkeys(tensor.buffer for tensor in bundle.values() if tensor.nbytes)
            handles = [buffer.handle for buffer in needed]
            places = self._live_places()
            bundle._connection.mapper.remap(
                self._reservation,
                handles,
                wanted_offsets(places, bundle, handles),
                functools.partial(match_blocks, places, bundle, handles),
            )

    def _describe(self, bundle: Bundle) -> None:
        self._connection = bundle._connection
        self._info, self._metadata = bundle.info, bundle.metadata
        self._open_current = functools.partial(bundle._open, self._connection, self._info.name)

    def _live_places(self) -> Places:
        if (places := self._places) is None:
            raise UnknownHandleError("the mapping was released")
        return places
