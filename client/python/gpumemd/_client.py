"""The way in: `connect` and the client that it returns."""

from __future__ import annotations

import builtins
import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import numpy.typing as npt

from . import _info, _publish, _requests
from ._address import Address
from ._batch import Batch, BatchResult
from ._buffer import Buffer, PinnedBuffer, allocate, raise_failure, releasing_on_failure
from ._bundle import Bundle, Tensor
from ._connection import INLINE_BYTES, Connection
from ._data import Data, Elements
from ._errors import InvalidArgumentError
from ._info import BundleInfo, DaemonInfo, DeviceInfo, TransferPath, Usage
from ._layout import Dtype, Layout
from ._lease import Lease
from ._protocol import message, parse
from ._stop import Stop
from ._stream import Event, Stream
from ._stripes import Progress
from ._transport import Options, Transport

if TYPE_CHECKING:
    from typing_extensions import Self

_SERVING = b"\x08\x01"  # An encoded grpc.health.v1.HealthCheckResponse.


def connect(
    address: str | os.PathLike[str] | None = None,
    *,
    timeout: float = 60,
    reconnect_timeout: float = 10,
    ttl: float | None = None,
    connections: int = 8,
    shared_memory: bool = True,
    label: str | None = None,
) -> Client:
    """Connects to a daemon. Times are in seconds.

    Args:
        address: "unix:PATH" or "HOST:PORT". By default $GPUMEMD_ADDRESS, or the default socket.
        timeout: The deadline of each call. A transfer has none, but fails if it stands still for
            this long.
        reconnect_timeout: How long calls are retried when a TCP connection breaks. No retried call
            takes effect twice.
        ttl: How long the daemon keeps a silent TCP client's memory; by default it decides. Over a
            Unix socket, it keeps it exactly as long as the client's process lives.
        connections: The most connections that a large transfer over gRPC is spread over.
        shared_memory: Whether large transfers may pass through memory shared with a local daemon.
        label: Names the client in the daemon's log. By default the program's name and process id.
    """
    if ttl is not None and not 0 < ttl < math.inf:
        raise InvalidArgumentError(f"ttl must be positive and finite, not {ttl}")
    options = Options(timeout=timeout, reconnect_timeout=reconnect_timeout, connections=connections)
    transport = Transport(Address.parse(address), options)
    try:
        lease = Lease(transport, ttl=ttl, label=label)
    except BaseException:
        transport.close()
        raise
    return Client(Connection(lease, shared_memory=shared_memory))


def check_health(address: str | os.PathLike[str] | None = None, *, timeout: float = 60) -> bool:
    """Whether the daemon is fit to serve, by gRPC's health protocol. Raises if none answers."""
    options = Options(timeout=timeout)
    with contextlib.closing(Transport(Address.parse(address), options)) as transport:
        check: Any = transport.channel(0).unary_unary("/grpc.health.v1.Health/Check")
        return transport.attempt(lambda: bool(check(b"", timeout=options.timeout) == _SERVING))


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
        return self._lease.transport.address.text

    def info(self) -> DaemonInfo:
        """The daemon's version, backend and limits."""
        return self._lease.info

    def devices(self) -> builtins.list[DeviceInfo]:
        """The default device comes first."""
        return self._connection.devices()

    def usage(self) -> Usage:
        """Of the whole daemon, not only of this client."""
        self._lease.tidy()
        return _info.usage(self._lease.call(message("GetUsageRequest")))

    def transfer_path(self) -> TransferPath:
        """The way that a large upload or download would take now, found by trying."""
        return self._connection.transfer_path()

    def allocate(self, size: int, *, device: str | None = None, pinned: bool = False) -> Buffer:
        """`size` zeroed bytes. With `pinned`, host memory that GPUs reach at bus speed."""
        return Buffer(self._connection, allocate(self._connection, size, device, pinned=pinned))

    def allocate_pinned(
        self, shape: int | Iterable[int], dtype: Dtype | npt.DTypeLike = np.uint8
    ) -> PinnedBuffer:
        """Zeroed, pinned memory that this process sees as an array. Needs a Unix socket."""
        layout = Layout.make(Dtype.of(dtype), shape if isinstance(shape, Iterable) else (shape,))
        self._connection.mapper.connect()
        described = allocate(self._connection, layout.nbytes, None, pinned=True)
        return PinnedBuffer(self._connection, described, layout)

    def upload(
        self,
        data: Data,
        *,
        device: str | None = None,
        pinned: bool = False,
        progress: Progress | None = None,
    ) -> Buffer:
        """Allocates a buffer and fills it, as `Buffer.upload` does."""
        source = Elements.to_read(data).packed()
        if source.size > INLINE_BYTES:
            buffer = self.allocate(source.size, device=device, pinned=pinned)
            with releasing_on_failure(buffer):
                buffer.upload(source, progress=progress)
            return buffer
        operations = [
            {"allocate": _requests.allocate(source.size, device, pinned)},
            {"upload": _requests.upload("$0", source.tobytes(), 0, None)},
        ]
        self._lease.tidy()
        reply = self._lease.call(message("BatchRequest", operations=operations))
        if not reply.results:
            raise_failure(reply)
        buffer = Buffer(self._connection, reply.results[0].allocate.buffer)
        with releasing_on_failure(buffer):
            raise_failure(reply)
            if progress:
                progress(source.size, source.size)
        return buffer

    def retain(
        self, handle: str, *, offset: int = 0, size: int | None = None, read_only: bool = False
    ) -> Buffer:
        """A buffer of this client's own, from the handle of any client's."""
        reply = self._lease.call(_requests.retain(handle, offset, size, read_only))
        return Buffer(self._connection, reply.buffer)

    def run(self, batch: Batch, *, check: bool = True) -> BatchResult:
        """Runs a batch in one round trip. It stops at its first failure and undoes nothing.

        That failure is raised. Without `check` it is the result's `error`, and what the earlier
        operations made can be had.
        """
        self._lease.tidy()
        if batch._synchronizes:
            self._connection.await_own_kernels()
        result = BatchResult(self._connection, batch, self._lease.call(batch._request))
        if check:
            result._raise_failure()
        return result

    def create_stream(self, *, device: str | None = None) -> Stream:
        """A queue of work that runs beside the default streams."""
        reply = self._lease.call(message("CreateStreamRequest", device=device))
        return Stream(self._connection, reply.stream, reply.device)

    def record_event(self) -> Event:
        """An event that completes when the work now in the default streams has."""
        return Event(self._connection, self._lease.call(message("RecordEventRequest")).event)

    def wait_event(self, event: Event) -> None:
        """Makes later work in the default streams wait for `event`. Does not block."""
        self._lease.call(message("WaitEventRequest", event=event.id))

    def borrow_event(self, event_id: str) -> Event:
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
        device: str | None = None,
        expected_version: int | None = None,
        copy: bool = False,
    ) -> BundleInfo:
        """Synchronizes, makes the tensors read-only for everyone, and names them, all or nothing.

        The bundle lives until its name is unpublished or published again, and its holders let go.

        Args:
            tensors: A `Tensor` is published in place, and so is a `Buffer`, as bytes. Anything
                that `upload` takes is uploaded first, and keeps its dtype and shape.
            device: Where to upload those to.
            expected_version: Raise `VersionMismatchError` unless this is the name's current
                version, which may be `ABSENT`.
            copy: Publish a copy, and leave the originals writable. Without it, a writable mapping
                of them raises `BusyError`.
        """
        header = message(
            "PublishHeader",
            name=name,
            tensor_count=len(tensors),
            metadata=dict(metadata or {}),
            expected_version=expected_version,
            copy=copy,
        )
        self._connection.await_own_kernels()
        self._lease.tidy()  # A writable mapping that was let go of must not stand in the way.
        with _publish.as_tensors(self._connection, tensors, device) as resident:
            parts = _publish.manifest(header, resident)
            reply = self._lease.exchange(
                "Publish", lambda stub, **options: stub(iter(parts), **options)
            )
        return _info.bundle_info(parse("PublishResponse", reply).bundle)

    def open(self, name: str) -> Bundle:
        """The current version of a published name."""
        request = message("OpenRequest", name=name).SerializeToString()

        def receive(stub: Any, **options: object) -> builtins.list[Any]:
            call = stub(request, **options)
            with Stop().covering(call):
                return [parse("OpenResponse", part) for part in call]

        return Bundle(self._connection, self._lease.exchange("Open", receive))

    def list(self, prefix: str = "") -> builtins.list[BundleInfo]:
        """The bundles whose names start with `prefix`, sorted by name."""
        bundles: builtins.list[BundleInfo] = []
        token = None
        while token != "":
            page = self._lease.call(message("ListRequest", prefix=prefix, page_token=token))
            bundles += map(_info.bundle_info, page.bundles)
            token = page.next_page_token
        return bundles

    def unpublish(self, name: str, *, expected_version: int | None = None) -> None:
        """Removes a name. Those who have the bundle open or mapped keep it."""
        self._lease.call(message("UnpublishRequest", name=name, expected_version=expected_version))

    def close(self) -> None:
        """Ends the lease now. Mappings stay valid. Never fails, and repeating it is harmless."""
        self._connection.close()
