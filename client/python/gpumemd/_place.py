"""The daemon's end of a transfer."""

from __future__ import annotations

from typing import NamedTuple

from ._protocol import Message, message


class Place(NamedTuple):
    """A byte in a buffer, and the stream whose work comes first."""

    handle: str
    offset: int = 0
    stream: str | None = None

    def after(self, size: int) -> Place:
        return Place(self.handle, self.offset + size, self.stream)

    def fields(self, size: int) -> dict[str, object]:
        """The range that begins here, as UploadHeader and DownloadRequest give one."""
        return {
            "handle": self.handle,
            "offset_bytes": self.offset,
            "size_bytes": size,
            "stream": self.stream,
        }


def copy_request(destination: Place, source: Place, size: int, part_of: Message = None) -> Message:
    """The Copy that stands for a transfer, of which one end is memory that is mapped here."""
    return message(
        "CopyRequest",
        destination=destination.handle,
        destination_offset_bytes=destination.offset,
        source=source.handle,
        source_offset_bytes=source.offset,
        size_bytes=size,
        stream=destination.stream or source.stream,
        wait=True,
        part_of=part_of,
    )
