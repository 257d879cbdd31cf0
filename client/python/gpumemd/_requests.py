"""The requests that are made both alone and in batches, and the library's own batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ._errors import error_for
from ._protocol import Message, message

if TYPE_CHECKING:
    from ._stream import Stream


def stream_id(stream: Stream | None) -> str | None:
    return None if stream is None else stream.id


def allocate(size: int, device: str | None, **flags: bool) -> Message:
    return message("AllocateRequest", size_bytes=size, device=device, **flags)


def retain(handle: str, offset: int, size: int | None, read_only: bool) -> Message:
    return message(
        "RetainRequest", handle=handle, offset_bytes=offset, size_bytes=size, read_only=read_only
    )


def upload(handle: str, data: bytes, offset: int, stream: Stream | None) -> Message:
    header = message(
        "UploadHeader",
        handle=handle,
        offset_bytes=offset,
        size_bytes=len(data),
        stream=stream_id(stream),
    )
    return message("UploadRequest", header=header, data=data)


def download(handle: str, offset: int, size: int | None, stream: Stream | None) -> Message:
    return message(
        "DownloadRequest",
        handle=handle,
        offset_bytes=offset,
        size_bytes=size,
        stream=stream_id(stream),
    )


def memset(
    handle: str,
    value: int,
    offset: int,
    size: int | None,
    value_bytes: int,
    stream: Stream | None,
    wait: bool,
) -> Message:
    return message(
        "MemsetRequest",
        handle=handle,
        offset_bytes=offset,
        size_bytes=size,
        value=value,
        value_bytes=value_bytes,
        stream=stream_id(stream),
        wait=wait,
    )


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
