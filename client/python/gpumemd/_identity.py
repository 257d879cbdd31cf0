"""Cache keys for checkpoints, which change whenever the bytes do."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import _core
from ._errors import BadFileError
from ._info import BundleInfo
from ._memory import KIB, MIB

_SAMPLES, _SAMPLE_BYTES = 16, 4 * KIB
_CHUNK_BYTES = 8 * MIB


@dataclass(frozen=True)
class Identity:
    """Of the files or the bundle that something is made from."""

    label: str
    """For people."""
    key: str
    """Differs for other bytes, if `is_conclusive`."""
    place: str = ""
    """Where other bytes would replace these. Empty if they never do, as in a hub's cache."""
    container: str = ""
    """Tells apart places that are called alike in different containers."""
    is_conclusive: bool = True
    digest: Callable[[], str] = lambda: ""
    """Hashes all the bytes. It is needed only where a key is or was not conclusive."""
    check: Callable[[], object] = lambda: None
    """Raises if the bytes have changed since this was made."""


def fingerprint(*parts: object) -> str:
    """The SHA-256 of data that JSON can encode."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def of_bundle(info: BundleInfo, part: str = "") -> Identity:
    """`part` is the folder of a component."""
    label = f"{info.name}/{part}".rstrip("/")
    return Identity(label, fingerprint(info.name, info.version, part), f"bundle:{label}", "daemon")


def of_files(files: Sequence[str | os.PathLike[str]]) -> Identity:
    """Reads only a sample of each, unless their file system cannot vouch for them."""
    paths = [Path(file).absolute() for file in files]
    stamps = [_stamp(path) for path in paths]

    def check() -> None:
        for path, stamp in zip(paths, stamps, strict=True):
            if _stamp(path) != stamp:
                raise BadFileError(f"{path} changed while it was loaded")

    folder, blobs = paths[0].parent, [_blob_hash(path) for path in paths]
    in_cache = re.search("/models--([^/]+)/snapshots/[^/]+(.*)", str(folder))
    label = in_cache[1].replace("--", "/") + in_cache[2] if in_cache else folder.name
    if all(blobs):
        return Identity(label, fingerprint(blobs), check=check)
    # Without the device's number, which differs between containers of one image.
    key = fingerprint(stamps, [_sample(path) for path in paths])
    # Shards may be renumbered. Variants, such as model.fp16-00001-of-00002.safetensors, are others.
    stem = re.sub(r"-\d+-of-\d+", "", paths[0].name)
    return Identity(
        label,
        key,
        place=ascii(str(folder / stem)),
        container=str(folder.stat().st_ino),
        is_conclusive=all(map(_is_stamped, paths)),
        digest=functools.cache(lambda: _digest(paths)),
        check=check,
    )


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_stamped(path: Path) -> bool:
    """Images for read-only file systems give all files the same whole second."""
    return bool(path.stat().st_ctime_ns % 10**9) and _core.is_stamped(os.fsencode(path))


def _blob_hash(path: Path) -> str | None:
    """The hub's hash of a file in its cache, unless that was written to after it was linked."""
    if not path.is_symlink() or path.stat().st_ctime_ns > path.lstat().st_ctime_ns:
        return None
    blob = re.fullmatch(r"(?:\.\./)+blobs/([0-9a-f]{40}|[0-9a-f]{64})", str(path.readlink()))
    return blob[1] if blob else None


def _sample(path: Path) -> str:
    with path.open("rb") as file:
        step = os.fstat(file.fileno()).st_size // _SAMPLES
        pieces = (os.pread(file.fileno(), _SAMPLE_BYTES, i * step) for i in range(_SAMPLES))
        return hashlib.sha256(b"".join(pieces)).hexdigest()


def _digest(paths: list[Path]) -> str:
    def hash_chunk(chunk: tuple[Path, int]) -> str:
        with chunk[0].open("rb") as file:
            return hashlib.sha256(os.pread(file.fileno(), _CHUNK_BYTES, chunk[1])).hexdigest()

    chunks = [(path, at) for path in paths for at in range(0, path.stat().st_size, _CHUNK_BYTES)]
    with ThreadPoolExecutor() as threads:
        return fingerprint(list(threads.map(hash_chunk, chunks)))
