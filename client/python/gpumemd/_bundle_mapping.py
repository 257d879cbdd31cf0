"""A whole bundle in this process, at addresses that outlast its memory."""

from __future__ import annotations

import collections.abc
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from ._blocks import Block
from ._cuda import find_gpu
from ._errors import LayoutMismatchError, UnknownHandleError
from ._info import BundleInfo
from ._layout import Layout
from ._mapper import Region
from ._mapping import Mapping, map_buffers
from ._protocol import Message
from ._recovery import recovering
from ._resource import Resource

if TYPE_CHECKING:
    from ._bundle import Bundle

_ADVICE = "versions fit each other if they were loaded from like files, or published alike"


class BundleMapping(Resource, collections.abc.Mapping[str, Mapping]):
    """The mappings of a bundle's tensors by name, read-only, made by `Bundle.map`. Thread-safe.

    Arrays, tensors and captured CUDA graphs that were made from them stay valid across `unmap` and
    `remap`. It does not need the `Bundle`.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._lock = threading.RLock()
        self._describe(bundle)
        regions = map_buffers(bundle._connection, bundle._buffers, writable=False)
        self._places: dict[str, tuple[Region, Layout]] | None = {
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
        self._connection.lease.transport.check_process()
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
            self._check_tensors(bundle)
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
            bundle._connection.mapper.remap(
                self._reservation,
                handles,
                lambda export: self._match_blocks(bundle, handles, export),
            )

    def _describe(self, bundle: Bundle) -> None:
        self._connection = bundle._connection
        self._info, self._metadata = bundle.info, bundle.metadata
        self._open_current = functools.partial(bundle._open, self._connection, self._info.name)

    def _live_places(self) -> dict[str, tuple[Region, Layout]]:
        if (places := self._places) is None:
            raise UnknownHandleError("the mapping was released")
        return places

    def _check_tensors(self, bundle: Bundle) -> None:
        places = self._live_places()
        for name, (_, old) in places.items():
            if name not in bundle:
                _refuse(bundle, f"it lacks the tensor {name!r}")
            new = bundle[name]._layout
            if (new.dtype, new.shape, new.strides) != (old.dtype, old.shape, old.strides):
                _refuse(bundle, f"its tensor {name!r} is {new}, not {old}")
        for name in bundle.keys() - places.keys():
            _refuse(bundle, f"it has the further tensor {name!r}")

    def _match_blocks(self, bundle: Bundle, handles: list[str], export: Message) -> list[Block]:
        """The block of this mapping that each exported one must become."""
        ranges = dict(zip(handles, export.ranges, strict=True))
        matches: dict[int, Block] = {}
        for name, (region, layout) in self._live_places().items():
            if region.block is None or layout.nbytes == 0:
                continue
            tensor, block = bundle[name], region.block
            place = ranges[tensor.buffer.handle]
            if place.block not in matches:
                _check_block(bundle, name, export.blocks[place.block], block)
            old = region.address - block.address + layout.offset
            new = place.offset_bytes + tensor.offset
            if matches.setdefault(place.block, block) is not block or new != old:
                _refuse(bundle, f"its tensor {name!r} lies elsewhere in memory; {_ADVICE}")
        if len(set(matches.values())) < len(matches):
            _refuse(bundle, f"its tensors are spread over blocks in another way; {_ADVICE}")
        return [matches[index] for index in range(len(matches))]


def _check_block(bundle: Bundle, name: str, exported: Message, block: Block) -> None:
    on_host = exported.device.startswith("cpu")
    if (None if on_host else find_gpu(exported.device, exported.device_uuid)) is not block.gpu:
        advice = "; move it back first" if bundle.info.moved else ""
        _refuse(bundle, f"its tensor {name!r} is on {exported.device}, not {block.device}{advice}")
    if exported.size_bytes != block.size:
        _refuse(
            bundle,
            f"its tensor {name!r} is in a block of {exported.size_bytes} bytes, not {block.size}; "
            f"{_ADVICE}",
        )


def _refuse(bundle: Bundle, cause: str) -> NoReturn:
    raise LayoutMismatchError(
        f"version {bundle.info.version} of {bundle.info.name!r} cannot take this mapping's "
        f"addresses: {cause}"
    )
