"""The client. Its methods are the reference; other modules do the work."""

from __future__ import annotations

import builtins
import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import numpy.typing as npt

from . import _info, _load, _plan, _publish, _waiting
from ._batch import Batch, BatchResult
from ._buffer import Buffer, allocate, allocate_filled, retain
from ._bundle import Bundle, open_bundle
from ._connection import Connection
from ._data import Data, Elements
from ._errors import InvalidArgumentError, VersionMismatchError
from ._info import (
    ABSENT,
    BundleDescription,
    BundleInfo,
    DaemonInfo,
    DeviceInfo,
    LeaseInfo,
    LoadResult,
    TransferPath,
    UnpublishResult,
    Usage,
)
from ._layout import Dtype, Layout
from ._pinned import PinnedBuffer, allocate_pinned
from ._plan import CopyLayout, CopyPlan, Labels
from ._protocol import Message, message
from ._stream import Event, Stream, record_event
from ._stripes import Progress
from ._tensor import Tensor, allocate_tensor
from ._waiting import Claim

if TYPE_CHECKING:
    from typing_extensions import Self


class Client:
    """A connection to a daemon, and a lease there that owns what the client allocates.

    Made by `connect`. Thread-safe. The lease ends at `close`, at the end of a `with` block, or when
    the client and all that was made through it have been collected. In a forked child every call
    fails, and nothing touches the parent's memory.

    A device is named by its id, such as "cuda:1" or "cpu", or by its UUID. None means the default.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lease = connection.lease

    def __repr__(self) -> str:
        state = ", closed" if self._lease.transport.closed else ""
        return f"<gpumemd.Client of {self.address}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client belongs to its process; send its address, and connect to that")

    @property
    def address(self) -> str:
        return self._lease.transport.address

    @property
    def info(self) -> DaemonInfo:
        """The daemon's version, backend and limits, and this client's rights when it connected."""
        return self._lease.info

    def list_devices(self) -> builtins.list[DeviceInfo]:
        """The default device comes first."""
        return self._connection.list_devices()

    def usage(self) -> Usage:
        """Of this client's whole tenant, or for an admin of the whole daemon."""
        self._lease.flush_releases()
        return _info.usage(self._connection.call(message("GetUsageRequest")))

    def transfer_path(self) -> TransferPath:
        """The way that a large upload or download would take now, found by trying."""
        return self._connection.transfers.path()

    def list_leases(self) -> builtins.list[LeaseInfo]:
        """The tenant's clients and what they hold, or for an admin everyone's, oldest first."""
        self._lease.flush_releases()
        pages = self._pages("ListLeasesRequest")
        return [_info.lease_info(lease) for page in pages for lease in page.leases]

    def end_lease(self, lease: LeaseInfo | int, /) -> None:
        """Ends any client's lease. Only for admins. Its mappings stay until it drops them."""
        lease_id = lease.id if isinstance(lease, LeaseInfo) else lease
        self._lease.call(message("EndLeaseRequest", id=lease_id))

    def allocate(
        self, size: int, *, device: str | None = None, pinned: bool = False, dedicated: bool = False
    ) -> Buffer:
        """`size` zeroed bytes.

        Args:
            pinned: Host memory that GPUs reach at bus speed.
            dedicated: Start a 2 MiB block of its own, however small it is.
        """
        return allocate(self._connection, size, device, pinned=pinned, dedicated=dedicated)

    def allocate_tensor(
        self,
        shape: int | Iterable[int],
        dtype: Dtype | npt.DTypeLike,
        *,
        device: str | None = None,
        pinned: bool = False,
        dedicated: bool = False,
    ) -> Tensor:
        """A zeroed, row-major tensor in a buffer of its own, made as by `allocate`."""
        layout = _row_major(shape, dtype)
        return allocate_tensor(self._connection, layout, device, pinned=pinned, dedicated=dedicated)

    def allocate_pinned(
        self, shape: int | Iterable[int], dtype: Dtype | npt.DTypeLike = np.uint8
    ) -> PinnedBuffer:
        """Zeroed, pinned memory that this process sees as an array. Needs a Unix socket."""
        return allocate_pinned(self._connection, _row_major(shape, dtype))

    def upload(
        self,
        data: Data,
        *,
        device: str | None = None,
        pinned: bool = False,
        dedicated: bool = False,
        progress: Progress | None = None,
    ) -> Buffer:
        """Allocates a buffer and fills it, as `Buffer.upload` does."""
        source = Elements.to_read(data)
        return allocate_filled(
            self._connection, source, device, progress, pinned=pinned, dedicated=dedicated
        )

    def upload_tensor(
        self,
        data: Data,
        *,
        device: str | None = None,
        pinned: bool = False,
        dedicated: bool = False,
        progress: Progress | None = None,
    ) -> Tensor:
        """As `upload`, keeping the dtype and shape."""
        elements = Elements.to_read(data)
        layout = elements.layout(0)
        buffer = self.upload(
            elements, device=device, pinned=pinned, dedicated=dedicated, progress=progress
        )
        return Tensor._trusted(buffer, layout)

    def retain(
        self, handle: str, *, offset: int = 0, size: int | None = None, read_only: bool = False
    ) -> Buffer:
        """A buffer of this client's own, from the handle of any client's."""
        return retain(self._connection, handle, offset, size, read_only)

    def run(self, batch: Batch, *, check: bool = True) -> BatchResult:
        """Runs a batch in one round trip. It stops at its first failure and undoes nothing.

        That failure is raised. Without `check` it is the result's `error`, and what the earlier
        operations made can be had.
        """
        self._lease.flush_releases()
        if batch._synchronizes:
            self._connection.await_own_kernels()
        if batch._pins:  # The client's own staging may be in the way, and there is no second try.
            self._lease.transport.check_usable()
            self._lease.session.release_staging()
        maker = self._connection if batch._is_self_contained else self._lease
        result = maker.make(batch._request, partial(BatchResult, self._connection, batch))
        if check:
            result._raise_failure()
        return result

    def create_copy_plan(
        self,
        destination: CopyLayout,
        source: CopyLayout,
        *,
        destination_labels: Labels | None = None,
        source_labels: Labels | None = None,
    ) -> CopyPlan:
        """Checks a copy between two layouts once, and chooses its kernels and transfers.

        Each mode has a label, a number or a letter of a string such as "nchw", and modes with equal
        labels pair up. By default they are numbered from zero.
        """
        self._lease.flush_releases()
        request = _plan.create_request(destination, source, destination_labels, source_labels)
        return self._connection.make(request, partial(CopyPlan, self._connection))

    def create_stream(self, *, device: str | None = None) -> Stream:
        """A queue of work that runs beside the default streams."""
        request = message("CreateStreamRequest", device=device)
        return self._connection.make(request, partial(Stream, self._connection))

    def record_event(self) -> Event:
        """An event that completes when the work now in the default streams has."""
        return record_event(self._connection, None)

    def wait_event(self, event: Event) -> None:
        """Makes later work in the default streams wait for `event`. Does not block."""
        self._lease.call(message("WaitEventRequest", event=event.id))

    def borrow_event(self, event_id: str, /) -> Event:
        """Another client's event. It stays that client's to drop."""
        return Event(self._connection, event_id, owned=False)

    def synchronize(self) -> None:
        """Waits for this process's kernels on the GPUs it has mapped, then for the client's work.

        Raises the first failure of that work, on any stream. Afterwards the daemon and other
        processes see all that either wrote, and this process's mappings do too.
        """
        self._connection.await_own_kernels()
        self._lease.call(message("SynchronizeRequest"))

    def publish(
        self,
        name: str,
        tensors: Mapping[str, Tensor | Buffer | Data],
        *,
        metadata: Mapping[str, str] | None = None,
        files: Mapping[str, Tensor | Buffer | Data] | None = None,
        device: str | None = None,
        expected_version: int | None = None,
        copy: bool = False,
        dedicated: bool = False,
        durable: _publish.Durable = True,
    ) -> BundleInfo:
        """Synchronizes, makes the tensors read-only for everyone, and names them, all or nothing.

        The bundle lives until its name is unpublished or published again, and its holders let go.
        While an upload to the tensors is in progress, this raises `BusyError`.

        Args:
            tensors: A `Tensor` is published in place, with its strides, and so is a `Buffer`, as
                bytes. Anything that `upload` takes is uploaded first, row-major, and keeps its
                dtype and shape.
            files: Bytes to keep beside them, by relative paths such as "config.json". What is
                uploaded for these goes to host memory.
            device: Where to upload tensors to.
            expected_version: Raise `VersionMismatchError` unless this is the name's current
                version, which may be `ABSENT`.
            copy: Publish a copy, and leave the originals writable. Without it, a writable mapping
                of them raises `BusyError`.
            dedicated: As for `allocate`, of what is uploaded or copied. Without it, this client's
                small bundles share 2 MiB blocks with each other.
            durable: For a daemon with a state folder. True returns once the bundle is on disk,
                whatever the client's timeout, and "later" has it written in the background. With
                False it is written only if it must leave memory.
        """
        return _publish.publish(
            self._connection,
            name,
            tensors,
            metadata=metadata,
            files=files,
            device=device,
            expected_version=expected_version,
            copy=copy,
            dedicated=dedicated,
            durable=durable,
        )

    def load(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        device: str | None = None,
        metadata: Mapping[str, str] | None = None,
        expected_version: int | None = None,
        force: bool = False,
        upload: bool = False,
        follow: bool = False,
        progress: Progress | None = None,
    ) -> LoadResult:
        """Publishes a checkpoint. After a failure, the name is as it was.

        So it is after Ctrl-C, unless the load was about to finish. `UnknownFileError`,
        `BadFileError` and `PermissionDeniedError` give the file's name and fault, and
        `SourceError` says why a server did not deliver.

        Args:
            path: A model's folder, "org/name[@revision]" in a Hugging Face cache, a safetensors,
                GGUF or .npy file, or a sharded checkpoint's index. Unless it is uploaded, it is
                relative to one of `info.model_roots`, or absolute and inside one. Or a URL beneath
                one: "hf://org/name[@revision]", "s3://bucket/key", "https://host/path", or
                "gpumemd://host:port/name" for another daemon's bundle.
            metadata: Added to what the files have, and preferred to it.
            expected_version: As for `publish`.
            force: Make a new version even if the current one has the bytes of these very files.
                Otherwise that version is reused. Changed files are loaded either way.
            upload: The files are this process's, not the daemon's: read them here, every time,
                holding 8 MiB of them for each thread. The layout is the same either way.
            follow: The daemon copies the other daemon's later versions too, until this name is
                removed or replaced.
        """
        if upload and (follow or re.match(r"[A-Za-z0-9]+://", os.fsdecode(path))):
            raise InvalidArgumentError(
                "only files here can be uploaded; the daemon reads and follows URLs"
            )
        self._lease.flush_releases()
        request = message(
            "LoadRequest",
            name=name,
            path=None if upload else os.fspath(path),
            device=device,
            metadata=dict(metadata or {}),
            expected_version=expected_version,
            force=force,
            follow=follow,
        )
        self._connection.reconnect_if_restarted()
        if upload:
            return _load.upload(self._connection, request, path, progress)
        return _load.load(self._lease, request, progress)

    def open(self, name: str) -> Bundle:
        """The current version of a published name. It stays resident while it is held.

        A demoted bundle is woken first, and a declared model loaded, whatever the client's timeout.
        """
        return self._connection.recovering(lambda: open_bundle(self._connection, name))

    def claim(self, name: str, *, timeout: float | None = None) -> Claim:
        """Waits until the name exists, or until it is this client's turn to build it.

            with client.claim("weights") as claim:
                if claim.granted:
                    client.publish("weights", build())

        Raises `TimeoutError` after `timeout` seconds; by default it waits for ever, for a daemon
        that is away too.
        """
        return _waiting.claim(self._connection, name, timeout)

    def open_or_build(
        self,
        name: str,
        build: Callable[[], Mapping[str, Tensor | Buffer | Data] | BundleInfo | LoadResult],
        *,
        metadata: Mapping[str, str] | None = None,
        device: str | None = None,
        copy: bool = False,
        dedicated: bool = False,
        timeout: float | None = None,
    ) -> Bundle:
        """Opens the name. If it is absent, one of all who ask builds it while the others wait.

        Should that one fail or die, the next takes over.

        Args:
            build: Returns the tensors to publish. Or it publishes or loads the name itself, and
                returns what that does.
            metadata, device, copy, dedicated: As for `publish`, of tensors that `build` returns.
            timeout: As for `claim`.
        """
        outcome = _waiting.open_or_claim(self._connection, name, timeout)
        if isinstance(outcome, Bundle):
            return outcome
        with outcome:
            if not isinstance(built := build(), BundleInfo | LoadResult):
                # A claim keeps nobody from publishing, and what they published will do.
                with contextlib.suppress(VersionMismatchError):
                    self.publish(
                        name,
                        built,
                        metadata=metadata,
                        device=device,
                        expected_version=ABSENT,
                        copy=copy,
                        dedicated=dedicated,
                    )
            return self.open(name)

    def wait_for_version(
        self, name: str, *, after_version: int = ABSENT, timeout: float | None = None
    ) -> BundleInfo:
        """Waits until the name has a version other than `after_version`; by default, any.

        That is a later one, unless a restart lost `after_version`: compare versions for equality.
        Raises `TimeoutError` after `timeout` seconds; by default it waits for ever, for a daemon
        that is away too.
        """
        return _waiting.wait_for_version(self._connection, name, after_version, timeout)

    def move(
        self, name: str, device: str | None = None, *, expected_version: int | None = None
    ) -> BundleInfo:
        """Moves a bundle's memory to `device`, or by default back to where it was published.

        The version stays, and open bundles follow. It takes as long as it takes, whatever the
        client's timeout, and raises `BusyError` while any process has the bundle mapped.
        """
        self._lease.flush_releases()
        request = message(
            "MoveRequest", name=name, device=device, expected_version=expected_version
        )
        self._connection.reconnect_if_restarted(math.inf)
        try:
            return _info.bundle_info(self._lease.call(request, timeout=math.inf).bundle)
        finally:
            self._connection.moves += 1

    def lock(self, name: str) -> BundleInfo:
        """Wakes a bundle, and keeps it and its later versions resident until `unlock`."""
        reply = self._connection.call_without_deadline(message("LockRequest", name=name))
        return _info.bundle_info(reply.bundle)

    def unlock(self, name: str) -> BundleInfo:
        """Lets a bundle be evicted again. Repeating it is harmless."""
        return _info.bundle_info(self._connection.call(message("UnlockRequest", name=name)).bundle)

    def demote(
        self, name: str, *, to_disk: bool = False, expected_version: int | None = None
    ) -> BundleInfo:
        """Evicts a bundle now. Raises `BusyError` while it is locked or in use.

        Args:
            to_disk: Leave host memory too. Otherwise it goes to disk only if that has no room.
        """
        request = message(
            "DemoteRequest", name=name, to_disk=to_disk, expected_version=expected_version
        )
        return _info.bundle_info(self._connection.call_without_deadline(request).bundle)

    def make_room(self, size: int, *, device: str | None = None, partial: bool = False) -> int:
        """Evicts bundles until a device has `size` bytes free, and returns how many it has.

        It is for memory that this process allocates by itself. Nothing keeps others from taking it.

        Args:
            partial: If that cannot be had, evict all that can be. Otherwise this evicts nothing,
                and raises `OutOfMemoryError`.
        """
        request = message("MakeRoomRequest", device=device, size_bytes=size, partial=partial)
        return int(self._connection.call_without_deadline(request).free_bytes)

    def digest(self, name: str) -> str:
        """64 hexadecimal digits, the same on every daemon that has the same content.

        That is its tensors, files, metadata and layout. It wakes nothing.
        """
        reply = self._connection.call_without_deadline(message("GetDigestRequest", name=name))
        return str(reply.digest)

    def describe_bundle(self, name: str) -> BundleDescription:
        """The current version of a name, and who holds it. It wakes nothing."""
        self._lease.flush_releases()
        reply = self._connection.call(message("DescribeBundleRequest", name=name))
        return _info.bundle_description(reply)

    def list(self, prefix: str = "") -> builtins.list[BundleInfo]:
        """The bundles whose names start with `prefix`, sorted by name."""
        pages = self._pages("ListRequest", prefix=prefix)
        return [_info.bundle_info(bundle) for page in pages for bundle in page.bundles]

    def unpublish(self, name: str, *, expected_version: int | None = None) -> UnpublishResult:
        """Removes a name. Those who have the bundle open or mapped keep it."""
        request = message("UnpublishRequest", name=name, expected_version=expected_version)
        self._connection.reconnect_if_restarted()
        return _info.from_message(UnpublishResult, self._lease.call(request))

    def reconnect(self, *, timeout: float | None = None) -> None:
        """Goes on after the daemon has restarted, or the lease has ended. Otherwise does nothing.

        The client gets a new lease, and its open bundles and their tensors work again if their
        version is still published. All else that it had in the daemon is gone; mappings never
        stopped working. After a restart, the calls that name no object of the old lease do this by
        themselves, as do mapping and remapping a bundle; but not `end_lease`, `record_event` or
        `synchronize`.

        Args:
            timeout: How many seconds to wait for the daemon; by default `reconnect_timeout`.
        """
        if timeout is None:
            timeout = self._lease.options.reconnect_timeout
        if not timeout >= 0:
            raise InvalidArgumentError(f"timeout must not be negative, but is {timeout}")
        self._connection.reconnect(timeout)

    def close(self) -> None:
        """Ends the lease now. Mappings stay valid. Never fails, and repeating it is harmless."""
        self._lease.close()

    def _pages(self, request: str, **fields: object) -> Iterator[Message]:
        token = None
        while token != "":
            page = self._connection.call(message(request, page_token=token, **fields))
            yield page
            token = page.next_page_token


def _row_major(shape: int | Iterable[int], dtype: Dtype | npt.DTypeLike) -> Layout:
    return Layout.make(Dtype.of(dtype), shape if isinstance(shape, Iterable) else (shape,))
