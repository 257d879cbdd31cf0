"""Queues of work, and points in them."""

from ._connection import Connection
from ._protocol import Message, message
from ._requests import stream_id
from ._resource import Resource


class Event(Resource):
    """A point in a stream, made by `record_event`. It is dropped when collected."""

    def __init__(self, connection: Connection, name: str, *, owned: bool = True) -> None:
        self._lease = connection.lease
        self._reference = connection.reference("event", name, owned=owned)

    @property
    def id(self) -> str:
        """Another client can wait for the event with `borrow_event(id)` while this one lives."""
        return self._reference.name

    def query(self) -> bool:
        """Whether the work before the event has finished. Raises if that work failed."""
        return bool(self._lease.call(message("QueryEventRequest", event=self.id)).complete)

    def synchronize(self) -> None:
        """Waits for that work."""
        self._lease.call(message("QueryEventRequest", event=self.id, wait=True))

    def release(self) -> None:
        """Drops the event now, unless it is borrowed. Streams that wait for it still do."""
        self._reference.end()


class Stream(Resource):
    """An ordered queue of work on one device, made by `Client.create_stream`.

    Only events order it against other streams, the default ones included. It is destroyed when
    collected; its queued work still finishes.
    """

    def __init__(self, connection: Connection, created: Message) -> None:
        self._connection = connection
        self._reference = connection.reference("stream", created.stream)
        self._device: str = created.device

    def __repr__(self) -> str:
        return f"<gpumemd.Stream on {self.device}>"

    @property
    def id(self) -> str:
        return self._reference.name

    @property
    def device(self) -> str:
        return self._device

    def record_event(self) -> Event:
        """An event that completes when the work queued so far has."""
        return record_event(self._connection, self)

    def wait_event(self, event: Event) -> None:
        """Makes later work wait for `event`. Does not block."""
        self._connection.lease.call(message("WaitEventRequest", event=event.id, stream=self.id))

    def synchronize(self) -> None:
        """Waits for the work queued so far, and raises its first failure."""
        self._connection.await_own_kernels()
        self._connection.lease.call(message("SynchronizeRequest", stream=self.id))

    def release(self) -> None:
        """Destroys the stream now. Repeating it is harmless."""
        self._reference.end()


def record_event(connection: Connection, stream: Stream | None) -> Event:
    request = message("RecordEventRequest", stream=stream_id(stream))
    return connection.lease.make(request, lambda reply: Event(connection, reply.event))
