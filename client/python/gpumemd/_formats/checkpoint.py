"""A checkpoint's tensors, laid out for one buffer. That buffer's bytes are the "image"."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from .._errors import BadFileError, UnknownFileError, some
from .._layout import ALIGNMENT, Layout
from .._memory import Bytes, round_up
from . import npy, safetensors
from .file import File, Header, about
from .folder import find_checkpoint

_NEVER = "which can run code and never loads"
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself; run `git lfs pull`",
    (b"PK\x03\x04",): (
        f"a zip archive: a PyTorch pickle (.bin, .pt), {_NEVER}, or a .npz; "
        "convert it to safetensors"
    ),
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        f"a pickle, {_NEVER}; convert it to safetensors"
    ),
    (b"GGUF",): "a GGUF file; only safetensors and .npy load",
    (b"\x89HDF",): "an HDF5 file; only safetensors and .npy load",
    (b"<!", b"<html"): "a web page, perhaps from a download that failed",
    (bytes(8),): "blank at its start, as if a download or a copy did not finish",
}
# White space, and the bytes of byte order marks and wide characters. Text in the wrong encoding
# thus reaches the reader of indexes, which says so.
_BEFORE_INDEX = b" \t\r\n\xef\xbb\xbf\xfe\xff\0"


class _Run(NamedTuple):
    """Bytes that follow each other both in the image and in a file."""

    begin: int
    end: int
    file: File
    file_offset: int
    swap_bytes: int

    @property
    def file_end(self) -> int:
        return self.file_offset + self.end - self.begin


class Checkpoint:
    """A safetensors file, a sharded checkpoint or a .npy file, open and checked."""

    def __init__(self, closing: contextlib.ExitStack) -> None:
        self.tensors: dict[str, Layout] = {}
        """In the order of their bytes, with offsets in the image."""
        self.metadata: dict[str, str] = {}
        self.image_bytes = 0
        self._closing = closing
        self._files: list[File] = []
        self._runs: list[_Run] = []

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator[Checkpoint]:
        """`path` is a file, an index or a folder. Reads only headers."""
        with contextlib.ExitStack() as closing:
            checkpoint = cls(closing)
            is_folder = os.path.isdir(path)  # noqa: PTH112 - Path's own may raise.
            checkpoint._load(find_checkpoint(path) if is_folder else path)
            yield checkpoint

    def read(self, offset: int, out: Bytes) -> None:
        """Fills `out` little-endian, with zeros between tensors. `offset` is aligned."""
        end, done = offset + out.size, offset
        first = bisect.bisect(self._runs, offset, key=lambda run: run.end)
        last = bisect.bisect_left(self._runs, end, key=lambda run: run.begin)
        for run in self._runs[first:last]:
            begin = max(run.begin, offset)
            out[done - offset : begin - offset] = 0
            done = min(run.end, end)
            part = out[begin - offset : done - offset]
            with about(run.file.path):
                run.file.read_into(run.file_offset + begin - run.begin, part.data)
            if run.swap_bytes > 1:
                part.view(f"u{run.swap_bytes}").byteswap(inplace=True)
        out[done - offset :] = 0

    def expect_unchanged(self) -> None:
        for file in self._files:
            with about(file.path):
                file.expect_unchanged()

    def _load(self, path: Path) -> None:
        shards = {}
        with about(path):
            file = self._keep(path)
            match _kind_of(file):
                case "safetensors":
                    self._add(file, safetensors.read_header(file))
                case "npy":
                    self._add(file, npy.read_header(file))
                case "index":
                    shards = safetensors.read_index(file)
        for name, wanted in shards.items():
            self._load_shard(path.parent / name, wanted)

    def _load_shard(self, path: Path, wanted: set[str]) -> None:
        with about(path):
            file = self._keep(path)
            if _kind_of(file) != "safetensors":
                raise BadFileError("it is a shard, but not a safetensors file")
            header = safetensors.read_header(file)
            if missing := wanted - header.tensors.keys():
                raise BadFileError(
                    f"it lacks tensor {some(sorted(missing))}, which the index says it holds"
                )
        tensors = {name: layout for name, layout in header.tensors.items() if name in wanted}
        self._add(file, dataclasses.replace(header, tensors=tensors))

    def _keep(self, path: Path) -> File:
        if "\0" in str(path):
            raise UnknownFileError("no file has such a name")
        self._files.append(self._closing.enter_context(contextlib.closing(File(path))))
        return self._files[-1]

    def _add(self, file: File, header: Header) -> None:
        self.metadata = header.metadata | self.metadata  # Where shards differ, the first counts.
        for name, stored in header.tensors.items():
            begin = round_up(self.image_bytes, ALIGNMENT)
            self.image_bytes = begin + stored.nbytes
            self.tensors[name] = Layout(stored.dtype, stored.shape, stored.strides, begin)
            if stored.nbytes:
                self._append(_Run(begin, self.image_bytes, file, stored.offset, header.swap_bytes))

    def _append(self, run: _Run) -> None:
        last = self._runs[-1] if self._runs else None
        if last and (last.file, last.end, last.file_end) == (run.file, run.begin, run.file_offset):
            run = self._runs.pop()._replace(end=run.end)
        self._runs.append(run)


def _kind_of(file: File) -> Literal["safetensors", "npy", "index"]:
    """By its contents, as a cache's files have no endings."""

    def opens_object(text: bytes, skipped: bytes) -> bool:
        return text.lstrip(skipped)[:1] in (b"", b"{")

    if file.size == 0:
        raise BadFileError("it is empty, as if truncated")
    start = file.read(0, min(file.size, 64))
    has_length = start[4:8] == bytes(4)
    # The low half of a header's length can look like anything, so this comes first.
    if has_length and opens_object(start[8:], b" \t\r\n"):
        return "safetensors"
    if start.startswith(npy.MAGIC):
        return "npy"
    for starts, what in _IMPOSTORS.items():
        if start.startswith(starts):
            raise BadFileError(f"it is {what}")
    # The parser of safetensors says what is wrong with a damaged header or a truncated length.
    if has_length or (len(start) < 8 and not start.startswith(b"{")):
        return "safetensors"
    if opens_object(start, _BEFORE_INDEX):
        return "index"
    raise BadFileError(
        f"it is not a safetensors file, a .npy file or a JSON index: it begins with {start!r}"
    )
