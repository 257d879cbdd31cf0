"""Named sets of tensors that outlive their maker."""

from __future__ import annotations

import collections.abc
import threading
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager

from ._buffer import Buffer
from ._connection import Connection
from ._errors import LayoutMismatchError, UnknownFileError, UnknownHandleError, UnsupportedError
from ._info import BundleInfo, bundle_info
from ._interrupts import defers_ctrl_c
from ._layout import Dtype, Layout
from ._mapping import Mapping
from ._offer import DEFAULT_TIMEOUT, Offer
from ._protocol import Message, message
from ._regions import Region, Reservation, Tensors, map_tensors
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
        files: dict[str, Tensor],
    ) -> None:
        self._connection = connection
        self._info = info
        self._metadata = types.MappingProxyType(dict(metadata))
        self._tensors = tensors
        self._files = types.MappingProxyType(files)
        self._buffers = list(dict.fromkeys(t.buffer for t in (*tensors.values(), *files.values())))

    @classmethod
    def _unnamed(cls, connection: Connection, tensors: dict[str, Tensor]) -> Bundle:
        """A bundle of tensors that are not published yet, so that they can be mapped."""
        return cls(connection, bundle_info(message("BundleInfo")), {}, tensors, {})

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

    @property
    def files(self) -> collections.abc.Mapping[str, Tensor]:
        """What is kept beside the tensors, such as a model's "config.json", as bytes by path."""
        return self._files

    def read_file(self, path: str) -> bytes:
        """Downloads one of `files`."""
        if (file := self._files.get(path)) is None:
            raise UnknownFileError(f"{self._info.name!r} has no file {path!r}")
        return file.buffer.download(offset=file.offset, size=file.nbytes)

    def map(self) -> BundleMapping:
        """Maps all tensors at once."""
        return self._connection.recovering(lambda: BundleMapping(self))

    def release(self) -> None:
        """Releases the tensors' buffers now. Mappings stay valid. Repeating it is harmless."""
        for buffer in self._buffers:
            buffer._reference.drop()
        self._connection.lease.flush_releases()

    def _described(self) -> Tensors[Buffer]:
        return [(name, tensor.buffer, tensor._layout) for name, tensor in self._tensors.items()]


class BundleMapping(Resource, collections.abc.Mapping[str, Mapping]):
    """The mappings of a bundle's tensors by name, read-only, made by `Bundle.map`. Thread-safe.

    Arrays, tensors and captured CUDA graphs that were made from them stay valid across `unmap` and
    `remap`. It does not need the `Bundle`.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._lock = threading.RLock()
        self._offer = Offer(self, open_bundle)
        self._set_bundle(bundle)
        tensors = bundle._described()
        reservation, regions = map_tensors(bundle._connection, tensors, writable=False)
        self._places = {name: (regions[buffer], layout) for name, buffer, layout in tensors}
        self._reservation: Reservation | None = reservation
        self._on_gpu = any(region.gpu is not None for region in regions.values())

    def __repr__(self) -> str:
        state = "mapped" if self.mapped else "unmapped" if self._reservation else "released"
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
        return reservation is not None and reservation.native.mapped

    def use(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> AbstractContextManager[None]:
        """Keeps it mapped during a `with` block, and lets the daemon have it unmapped afterwards.

        If it is unmapped, this first does as `remap`, and so takes the name's current version. From
        the first block on, use the memory only inside one. It is never evicted while its `Bundle`
        is held. Give each concurrent block a thread: those of one thread count as nested.

        Args:
            timeout: How many seconds to wait for room that other workers have in use.

        Raises:
            OutOfMemoryError: There is no room, or was none in time.
            BusyError: In a block within another: two workers would have waited for each other.
        """
        return self._offer.use(timeout)

    def unmap(self) -> None:
        """Waits for this process's kernels, and lets go of the memory but not of its addresses.

        Until `remap`, touching them kills the CUDA context, or the process for host memory.
        Repeating it is harmless.
        """
        self._await_kernels()
        if reservation := self._reservation:
            reservation.native.unmap()
        self._connection.lease.flush_releases()  # A dropped Bundle may still hold the memory.

    @defers_ctrl_c
    def remap(self, bundle: Bundle | None = None) -> None:
        """Puts `bundle` at the same addresses, in place of what is there, if anything.

        By default that is the name's current version; it may be any bundle of any client. Nothing
        may use the addresses meanwhile. A failure changes nothing, except that of the driver to
        map what it has imported, which leaves them unmapped.

        Raises:
            LayoutMismatchError: Its tensors differ in name, dtype, shape, strides, device or place
                in memory.
        """
        if bundle is None:
            with self._offer.undisturbed(), self._offer.open(self._info.name) as current:
                self.remap(current)
            return
        self._await_kernels()
        with self._offer.undisturbed(), self._lock:
            reservation, connection = self._live_reservation(), bundle._connection
            try:
                connection.recovering(lambda: reservation.remap(connection, bundle._described()))
            except LayoutMismatchError as error:
                version = f"version {bundle.info.version} of {bundle.info.name!r}"
                raise LayoutMismatchError(f"{version} does not fit the mapping: {error}") from None
            self._set_bundle(bundle)

    def release(self) -> None:
        """Lets go of memory and addresses, as `Mapping.release` does."""
        with self._lock:
            self._places, self._reservation = {}, None
        self._connection.lease.flush_releases()

    def _offered(self) -> list[BundleMapping]:
        return [self] if self._reservation else []

    def _unmap_for_recall(self) -> None:
        self.unmap()

    def _remap_for_use(self) -> None:
        self.remap()

    def _await_kernels(self) -> None:
        """The core waits for them too, but Ctrl-C cannot interrupt that."""
        self._connection.lease.transport.check_not_inherited()
        if self.mapped and self._on_gpu:
            self._connection.await_own_kernels()

    def _set_bundle(self, bundle: Bundle) -> None:
        self._connection = bundle._connection
        self._generation = self._connection.lease.generation
        self._info, self._metadata = bundle.info, bundle.metadata

    def _live_reservation(self) -> Reservation:
        if (reservation := self._reservation) is None:
            raise UnknownHandleError("the mapping was released")
        return reservation

    def _live_places(self) -> dict[str, tuple[Region, Layout]]:
        self._live_reservation()
        return self._places


def open_bundle(connection: Connection, name: str, **waiting: object) -> Bundle:
    """`waiting` is as for `Connection.open`."""

    def adopt(parts: list[Message]) -> Bundle:
        info = bundle_info(parts[0].bundle)
        buffers = {each.handle: Buffer(connection, each) for part in parts for each in part.buffers}
        tensors = {
            tensor.name: Tensor._trusted(buffers[tensor.handle], _layout_of(tensor))
            for part in parts
            for tensor in part.tensors
        }
        files = {
            file.path: Tensor(
                buffers[file.handle], Dtype.U8, (file.size_bytes,), offset=file.offset_bytes
            )
            for part in parts
            for file in part.files
        }
        connection.remember(name, info.version, [each._reference for each in buffers.values()])
        return Bundle(connection, info, parts[0].metadata, tensors, files)

    return connection.open(name, adopt, **waiting)


def _layout_of(tensor: Message) -> Layout:
    layout = tensor.layout
    try:
        dtype = Dtype(layout.dtype)
    except ValueError:
        raise UnsupportedError(
            f"tensor {tensor.name!r} has the dtype {layout.dtype}, which needs a newer client"
        ) from None
    return Layout.make(dtype, layout.shape, layout.strides or None, layout.offset_bytes)
