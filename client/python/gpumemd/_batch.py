"""Many small operations in one round trip."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Generic, TypeAlias, TypeVar, cast

from . import _plan, _requests
from ._buffer import Buffer
from ._connection import Connection
from ._data import Data, Elements
from ._errors import Error, InvalidArgumentError, UnknownHandleError, error_for
from ._plan import CopyLayout, CopyPlan, Labels
from ._protocol import Message, message
from ._requests import stream_id
from ._stream import Event, Stream

_T = TypeVar("_T")


class Planned(Generic[_T]):
    """Stands for what an operation of a batch will make."""

    def __init__(self, batch: Batch, index: int) -> None:
        self._batch = batch
        self._index = index

    def __repr__(self) -> str:
        return f"<gpumemd.Planned result of operation {self._index}>"


_Shard: TypeAlias = Buffer | Planned[Buffer] | tuple[Buffer | Planned[Buffer], int]


class Batch:
    """A list of operations for `Client.run`, which does each as the method of the same name would.

    An operation can use what an earlier one makes. A batch keeps the objects that it names alive,
    and may be run many times. `DaemonInfo.limits` bounds its length, its size and its downloads.
    Not thread-safe.
    """

    def __init__(self) -> None:
        self._request = message("BatchRequest")
        self._synchronizes = False
        self._pins = False
        self._kept: set[object] = set()
        # By the index of the release: what it ends, or the index of the operation that makes that.
        self._releases: dict[int, Buffer | CopyPlan | int] = {}

    def __len__(self) -> int:
        return len(self._request.operations)

    def allocate(
        self, size: int, *, device: str | None = None, pinned: bool = False, dedicated: bool = False
    ) -> Planned[Buffer]:
        self._pins |= bool(pinned)
        return self._add(
            allocate=_requests.allocate(size, device, pinned=pinned, dedicated=dedicated)
        )

    def view(
        self,
        buffer: Buffer | Planned[Buffer],
        offset: int = 0,
        size: int | None = None,
        *,
        read_only: bool = False,
    ) -> Planned[Buffer]:
        return self._add(retain=_requests.retain(self._name(buffer), offset, size, read_only))

    def release(self, what: Buffer | CopyPlan | Planned[Buffer] | Planned[CopyPlan], /) -> None:
        name = self._name(what)
        if isinstance(what, Planned):
            is_plan = self._request.operations[what._index].HasField("create_copy_plan")
        else:
            is_plan = isinstance(what, CopyPlan)
        if is_plan:
            release = self._add(destroy_copy_plan=message("DestroyCopyPlanRequest", plan=name))
        else:
            release = self._add(release=message("ReleaseRequest", handle=name))
        self._releases[release._index] = what._index if isinstance(what, Planned) else what

    def upload(
        self,
        buffer: Buffer | Planned[Buffer],
        data: Data,
        *,
        offset: int = 0,
        stream: Stream | None = None,
    ) -> None:
        """Copies `data` now."""
        copied = Elements.to_read(data).packed().tobytes()
        request = _requests.upload(self._name(buffer), copied, offset, stream_id(stream))
        self._add(stream, upload=request)

    def download(
        self,
        buffer: Buffer | Planned[Buffer],
        *,
        offset: int = 0,
        size: int | None = None,
        stream: Stream | None = None,
    ) -> Planned[bytes]:
        span = _requests.span(self._name(buffer), offset, size, stream_id(stream))
        return self._add(stream, download=message("DownloadRequest", **span))

    def memset(
        self,
        buffer: Buffer | Planned[Buffer],
        value: int,
        *,
        offset: int = 0,
        size: int | None = None,
        value_bytes: int = 1,
        stream: Stream | None = None,
        wait: bool = False,
    ) -> None:
        name = self._name(buffer)
        request = _requests.memset(name, value, offset, size, value_bytes, stream, wait)
        self._add(stream, memset=request)

    def copy(
        self,
        destination: Buffer | Planned[Buffer],
        source: Buffer | Planned[Buffer],
        *,
        offset: int = 0,
        source_offset: int = 0,
        size: int | None = None,
        stream: Stream | None = None,
        wait: bool = False,
    ) -> None:
        """As `destination.copy_from(source)`."""
        to, origin = self._name(destination), self._name(source)
        request = _requests.copy(to, origin, offset, source_offset, size, stream, wait)
        self._add(stream, copy=request)

    def create_copy_plan(
        self,
        destination: CopyLayout,
        source: CopyLayout,
        *,
        destination_labels: Labels | None = None,
        source_labels: Labels | None = None,
    ) -> Planned[CopyPlan]:
        request = _plan.create_request(destination, source, destination_labels, source_labels)
        return self._add(create_copy_plan=request)

    def run_copy_plan(
        self,
        plan: CopyPlan | Planned[CopyPlan],
        destination: Iterable[_Shard],
        source: Iterable[_Shard],
        *,
        streams: Iterable[Stream] = (),
        wait: bool = False,
    ) -> None:
        """As `plan.run(destination, source)`."""
        streams = list(streams)
        self._kept.update(streams)
        name = self._name
        request = _plan.run_request(name(plan), destination, source, streams, wait, name)
        self._add(run_copy_plan=request)

    def record_event(self, *, stream: Stream | None = None) -> Planned[Event]:
        request = message("RecordEventRequest", stream=stream_id(stream))
        return self._add(stream, record_event=request)

    def wait_event(self, event: Event | Planned[Event], *, stream: Stream | None = None) -> None:
        request = message("WaitEventRequest", event=self._name(event), stream=stream_id(stream))
        self._add(stream, wait_event=request)

    def synchronize(self, *, stream: Stream | None = None) -> None:
        """Waits for the work queued so far.

        `Client.run` waits for this process's kernels before it sends a batch that has this.
        """
        self._synchronizes = True
        self._add(stream, synchronize=message("SynchronizeRequest", stream=stream_id(stream)))

    @property
    def _is_self_contained(self) -> bool:
        """Whether it names no object and waits for no earlier work, and so suits any lease."""
        return self._kept <= {None} and not self._synchronizes

    def _add(self, stream: Stream | None = None, /, **operation: Message) -> Planned[Any]:
        self._kept.add(stream)
        self._request.operations.add(**operation)
        return Planned(self, len(self) - 1)

    def _name(self, operand: Buffer | Event | CopyPlan | Planned[Any]) -> str:
        if isinstance(operand, Planned):
            return f"${self._index_of(operand)}"
        self._kept.add(operand)
        return operand.handle if isinstance(operand, Buffer) else operand._reference.name

    def _index_of(self, planned: Planned[Any]) -> int:
        if planned._batch is not self:
            raise InvalidArgumentError(f"{planned} belongs to another batch")
        return planned._index


class BatchResult:
    """What a batch did. Index it with a `Planned` to get the buffer, event, plan or bytes.

    It owns all that was made; what nobody takes goes with it.
    """

    completed: int
    """How many operations succeeded."""
    error: Error | None
    """The failure of the operation after those, if any."""

    def __init__(self, connection: Connection, batch: Batch, reply: Message) -> None:
        self._batch = batch
        self.completed = len(reply.results)
        self.error = None
        if reply.HasField("failure"):
            text = f"operation {self.completed}: {reply.failure.message}"
            self.error = error_for(reply.failure.reason, text)

        released = {what for index, what in batch._releases.items() if index < self.completed}
        for what in released:
            if not isinstance(what, int):
                what._reference.disown()
        self._made: dict[int, object] = {}
        for index, result in enumerate(reply.results):
            match kind := result.WhichOneof("kind"):
                case "allocate" | "retain" if index not in released:
                    self._made[index] = Buffer(connection, getattr(result, kind).buffer)
                case "create_copy_plan" if index not in released:
                    self._made[index] = CopyPlan(connection, result.create_copy_plan)
                case "record_event":
                    self._made[index] = Event(connection, result.record_event.event)
                case "download":
                    self._made[index] = result.download.data

    def __getitem__(self, planned: Planned[_T]) -> _T:
        index = self._batch._index_of(planned)
        if index in self._made:
            return cast(_T, self._made[index])
        fate = "was released in the batch" if index < self.completed else "was never made"
        raise UnknownHandleError(f"the result of operation {index} {fate}")

    def _raise_failure(self) -> None:
        """Lets go of all that was made, as the caller will never see it."""
        if self.error:
            self._made.clear()
            raise error_for(self.error.reason, str(self.error))
