"""Open files, what parsers make of them, and errors that name them."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import _errors as errors
from .._layout import Dtype, Layout

MAX_HEADER_BYTES = 100_000_000

_MAX_RANK = 64


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Layout]
    """In the order of their bytes, with offsets in the file. Each fills its range."""
    metadata: dict[str, str] = field(default_factory=dict)
    swap_bytes: int = 1
    """Above 1, the data is big-endian words of this size."""


class File:
    """A regular file. Use it within `about(path)`."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # Merely opening a device can set it off.
            raise errors.BadFileError("it is not a regular file")
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._identity = self._identify()
        self.size = self._identity[0]

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        out = bytearray(size)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def read_text(self) -> str:
        """All of a UTF-8 file, without its byte order mark."""
        if self.size > MAX_HEADER_BYTES:
            raise errors.BadFileError(
                f"it has {self.size} bytes, and a text file may have {MAX_HEADER_BYTES}"
            )
        encoded = self.read(0, self.size)
        if (zero := encoded.find(0)) >= 0:
            raise errors.BadFileError(
                f"byte {zero} is zero, so it is damaged, or is UTF-16 or UTF-32 and must be saved "
                "as UTF-8"
            )
        try:
            return encoded.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise errors.BadFileError(f"it is not UTF-8: {error}") from None

    def read_into(self, offset: int, out: memoryview) -> None:
        self.expect_size(offset + len(out))
        while out:
            if not (count := os.preadv(self._descriptor, [out], offset)):
                raise errors.BadFileError(f"it changed while it was read: it had {self.size} bytes")
            offset, out = offset + count, out[count:]

    def expect_size(self, size: int) -> None:
        if self.size < size:
            raise errors.BadFileError(
                f"it is truncated: it has {self.size} bytes, and needs at least {size}"
            )

    def expect_end(self, end: int) -> None:
        self.expect_size(end)
        if self.size > end:
            raise errors.BadFileError(f"{self.size - end} trailing bytes belong to no tensor")

    def expect_unchanged(self) -> None:
        if self._identify() != self._identity:
            raise errors.BadFileError(
                "it changed while it was read; load it again once it is complete"
            )

    def _identify(self) -> tuple[int, int, int]:
        info = os.fstat(self._descriptor)
        return info.st_size, info.st_mtime_ns, info.st_ctime_ns


@contextlib.contextmanager
def about(path: Path) -> Iterator[None]:
    """Makes the block's errors name `path`, and be the library's."""
    try:
        yield
    except errors.Error as error:
        raise errors.in_place_of(error, type(error)(f"{str(path)!r}: {error}")) from None
    except OSError as error:
        raise errors.in_place_of(error, _refusal(path, error)) from None


def json_object(text: str | bytes, **hooks: Any) -> dict[str, Any]:
    """Bytes must be UTF-8. `hooks` are those of `json.loads`."""
    try:
        parsed = json.loads(text if isinstance(text, str) else text.decode(), **hooks)
    except (ValueError, RecursionError) as error:
        raise errors.BadFileError(f"its JSON is malformed: {error}") from None
    if not isinstance(parsed, dict):
        raise errors.BadFileError("its JSON is not an object")
    return parsed


def stored_layout(dtype: Dtype, shape: object, offset: int) -> Layout:
    """Row-major, from a shape as a file gives it."""
    extents = counts(shape, "its shape")
    if len(extents) > _MAX_RANK or math.prod(filter(None, extents)) * dtype.bits >= 1 << 63:
        raise errors.BadFileError("its shape is too large")
    try:
        return Layout.make(dtype, extents, offset=offset)
    except errors.InvalidArgumentError as error:
        raise errors.BadFileError(str(error)) from None


def counts(value: object, what: str) -> list[int]:
    if not isinstance(value, list | tuple) or any(type(n) is not int or n < 0 for n in value):
        raise errors.BadFileError(f"{what} must be a list of whole numbers, none negative")
    return list(value)


def _refusal(path: Path, error: OSError) -> errors.Error:
    text = f"{str(path)!r}: {error.strerror}"
    if isinstance(error, PermissionError):
        return errors.PermissionDeniedError(f"{text} for user {os.geteuid()}")
    if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
        return errors.OperatingSystemError(text)
    with contextlib.suppress(OSError):
        target = str(path.readlink())
        text = f"{str(path)!r} is a dangling link to {os.path.realpath(path)!r}"
        if "../blobs/" in target:
            text += (
                "; the files of a Hugging Face model link into blobs/ in its models--* folder and "
                "beside it, so mount or copy the whole cache, or download the model again"
            )
    return errors.UnknownFileError(text)
