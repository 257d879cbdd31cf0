"""The state that a client and its objects share, and recovery after the daemon restarts."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from . import _core
from . import _errors as errors
from ._info import DeviceInfo, from_message
from ._lease import Kind, Lease
from ._protocol import Message, message, parse
from ._recalls import Recalls, held_names
from ._resource import Reference
from ._stop import cancelling
from ._transfers import Transfers

_T = TypeVar("_T")


class Connection:
    """Thread-safe. The lease ends when this is collected."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.transfers = Transfers(lease)
        self.recalls = Recalls(lease, weakref.WeakMethod(self.reconnect))
        self.moves = 0
        """Changes when this client moves or reopens a bundle, whose buffers may be elsewhere."""
        self.long_polls = threading.Semaphore(min(128, lease.info.limits.calls_in_flight // 16))
        """For waiting in the daemon. It leaves room for the client's other calls."""
        # For each buffer of an open bundle: that opening, and the buffer's number in it.
        self._origins: weakref.WeakKeyDictionary[Reference, tuple[_Opening, int]]
        self._origins = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()  # Guards the origins.
        self._reopening = threading.RLock()
        lease.cleanup.watch(self, lease.close)

    def reference(self, kind: Kind, name: str, *, owned: bool = True) -> Reference:
        return Reference(self, self.lease, kind, name, owned=owned)

    def call(self, request: Message) -> Message:
        """Makes a call, and repeats it after a restart. It must name no object of the lease."""
        return self.recovering(lambda: self.lease.call(request))

    def make(self, request: Message, adopt: Callable[[Message], _T]) -> _T:
        """As `Lease.make`, and again after a restart."""
        make = functools.partial(self.lease.make, request, adopt)
        try:
            return self.recovering(make)
        except errors.OutOfMemoryError:
            # This client's own staging may be what has taken the room.
            if not getattr(request, "pinned", False):
                raise
            self.lease.flush_releases()  # Clean-up may be using the ring that has it.
            if not self.lease.session.release_staging():
                raise
        return self.recovering(make)

    def reconnect_if_restarted(self, timeout: float | None = None) -> None:
        """Precedes a call that changes a name, as such a call is not repeated after a restart."""
        self.recovering(lambda: self.lease.call(message("BatchRequest"), timeout=timeout))

    def expect_local(self) -> None:
        """Raises unless this client can map memory, so that callers fail before doing any work."""
        self.lease.transport.check_usable()
        self.recovering(self.lease.session.expect_local)

    def list_devices(self) -> list[DeviceInfo]:
        reply = self.call(message("ListDevicesRequest"))
        return [from_message(DeviceInfo, device) for device in reply.devices]

    def find_device(self, name: str) -> DeviceInfo:
        """Resolves a device's name as the daemon does; see Device in daemon.proto."""
        devices, as_uuid = self.list_devices(), name.lower().replace("mig-", "gpu-")
        for device in devices:
            uuid = device.uuid.lower().replace("mig-", "gpu-")
            if name in ("", device.id, device.id.split(":")[0]) or as_uuid in (uuid, uuid[4:]):
                return device
        known = ", ".join(device.id for device in devices)
        raise errors.UnknownDeviceError(f"there is no device {name!r}; the devices are {known}")

    def await_own_kernels(self) -> None:
        """Waits for this process's work on each GPU that it has mapped."""
        self.lease.transport.check_not_inherited()
        if _core.has_mapped_gpus():
            self.lease.cleanup.run(_core.wait_for_kernels)

    def call_without_deadline(self, request: Message) -> Message:
        """As `call`, for one that may wake or evict bundles, and so has no deadline."""
        self.lease.flush_releases()
        self.reconnect_if_restarted()
        return self.recovering(lambda: self.lease.call(request, timeout=math.inf))

    def open(self, name: str, adopt: Callable[[list[Message]], _T], **waiting: object) -> _T:
        """The Open call. Unless `adopt` returns, the handles are given back.

        `waiting` are the request's fields for a worker that waits for room.
        """

        def receive(request: Message, stub: Any, **options: object) -> list[Message]:
            call = stub(request.SerializeToString(), **options)
            with cancelling(call):
                return [parse("OpenResponse", part) for part in call]

        def send(timeout: float | None, **fields: object) -> _T:
            ask = functools.partial(receive, message("OpenRequest", name=name, **fields))
            return self.lease.make_by("Open", ask, adopt, timeout=timeout)

        if not waiting:
            with contextlib.suppress(errors.BusyError):
                return send(None, resident_only=True)
        self.lease.flush_releases()  # What was let go of may be what has to make room.
        return send(math.inf, **(waiting or {"holding": held_names()}))

    def remember(self, name: str, version: int, buffers: list[Reference]) -> None:
        """Notes a bundle's buffers, in the daemon's order, so that they can be reopened."""
        opening = _Opening(name, version)
        with self._lock:
            self._origins.update({buffer: (opening, i) for i, buffer in enumerate(buffers)})

    def reconnect(self, timeout: float) -> None:
        """As documented by `Client.reconnect`. What one call leaves undone, the next does."""
        self.lease.transport.check_usable()
        self.lease.replace_if_ended(timeout)
        with self._reopening:
            stale: dict[_Opening, dict[int, Reference]] = {}
            with self._lock:
                for buffer, (opening, number) in self._origins.items():
                    if buffer.owned and not buffer.current and not buffer.loss:
                        stale.setdefault(opening, {})[number] = buffer
            for opening, buffers in stale.items():
                self._reopen(opening, buffers)

    def recovering(self, action: Callable[[], _T], deadline: float | None = None) -> _T:
        """Does `action`, which must be safe to repeat, and again whenever a restart is in its way.

        The daemon is waited for until `deadline`, by default for `reconnect_timeout`. A lease that
        merely ended stays so: an admin may have ended it, and the program should know.
        """
        lease, repeated = self.lease, False
        while True:
            generation = lease.generation
            try:
                return action()
            except (
                errors.OtherDaemonError,
                errors.ShuttingDownError,
                errors.UnreachableError,
            ) as e:
                away = isinstance(e, errors.UnreachableError)
                if deadline is not None:
                    self.reconnect(deadline - time.monotonic())
                elif away and not lease.transport.is_unix:
                    raise  # The transport has waited already.
                else:
                    self.reconnect(lease.options.reconnect_timeout)
                if repeated and lease.generation == generation:
                    raise  # There was no further restart, so reconnecting will not help.
            repeated = True

    def _reopen(self, opening: _Opening, buffers: dict[int, Reference]) -> None:
        def adopt(parts: list[Message]) -> int:
            version: int = parts[0].bundle.version
            for number, opened in enumerate(each for part in parts for each in part.buffers):
                if version == opening.version and number in buffers:
                    buffers[number].bind(opened.handle)
                else:
                    self.lease.drop("handle", opened.handle, self.lease.generation)
            return version

        try:
            version = self.open(opening.name, adopt)
        except errors.UnknownBundleError:
            version = None
        self.moves += 1
        for buffer in buffers.values() if version != opening.version else ():
            now = f"is now at version {version}" if version else "is absent"
            buffer.loss = (
                f"version {opening.version} of {opening.name!r} was lost when the daemon restarted "
                f"or the client's lease ended, and the name {now}"
            )


class _Opening:
    """One Open call. It compares by identity, as each call has handles of its own."""

    def __init__(self, name: str, version: int) -> None:
        self.name, self.version = name, version
