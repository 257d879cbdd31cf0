"""The requests that are made both alone and in batches, and the library's own batches."""

from collections.abc import Mapping
from typing import Protocol

from ._errors import error_for
from ._protocol import Message, message


class Stream(Protocol):
    @property
    def id(self) -> str: ...


def stream_id(stream: Stream | None) -> str | None:
    return None if stream is None else stream.id


def allocate(size: int, device: str | None, **flags: bool) -> Message:
    return message("AllocateRequest", size_bytes=size, device=device, **flags)


def retain(handle: str, offset: int, size: int | None, read_only: bool) -> Message:
    return message(
        "RetainRequest", handle=handle, offset_bytes=offset, size_bytes=size, read_only=read_only
    )


def upload(handle: str, data: bytes, offset: int, stream: str | None) -> Message:
    header = span(handle, offset, len(data), stream)
    return message("UploadRequest", header=header, data=data)


def span(handle: str, offset: int, size: int | None, stream: str | None) -> dict[str, object]:
    """The fields that UploadHeader, DownloadRequest and MemsetRequest share."""
    return {"handle": handle, "offset_bytes": offset, "size_bytes": size, "stream": stream}


def memset(
    handle: str,
    value: int,
    offset: int,
    size: int | None,
    value_bytes: int,
    stream: Stream | None,
    wait: bool,
) -> Message:
    fields = span(handle, offset, size, stream_id(stream))
    return message("MemsetRequest", **fields, value=value, value_bytes=value_bytes, wait=wait)


def copy(
    destination: str,
    source: str,
    offset: int,
    source_offset: int,
    size: int | None,
    stream: Stream | None,
    wait: bool,
) -> Message:
    return message(
        "CopyRequest",
        destination=destination,
        destination_offset_bytes=offset,
        source=source,
        source_offset_bytes=source_offset,
        size_bytes=size,
        stream=stream_id(stream),
        wait=wait,
    )


def batch(*operations: Mapping[str, object]) -> Message:
    """Each operation is its kind with its request. "$N" in one is what operation N makes."""
    return message("BatchRequest", operations=operations)


def raise_failure(batch_reply: Message) -> None:
    if batch_reply.HasField("failure"):
        raise error_for(batch_reply.failure.reason, batch_reply.failure.message)
