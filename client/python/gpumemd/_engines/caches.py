"""An engine's compile and autotune caches, kept in the daemon for the next container.

Such caches name their files by what is in them, so those of several starts can be merged.
"""

import contextlib
import io
import logging
import os
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .._client import Client
from .._errors import Error, UnknownBundleError
from .._identity import fingerprint
from .._info import Role
from .._memory import GIB

VERSIONS = "gpumemd.versions"
LARGEST_BYTES = 2 * GIB


class Caches:
    """A bundle with a tar archive for each folder. A failure costs only time, and is logged."""

    def __init__(
        self,
        folders: Iterable[str | os.PathLike[str]],
        stem: str,
        versions: str,
        recipe: object,
        logger: logging.Logger,
    ) -> None:
        """`stem` begins the bundle's name. The rest depends on all else but the logger."""
        paths = {Path(folder).expanduser().absolute() for folder in folders}
        # With the folders' paths, since cached files refer to each other by theirs.
        self._folders = sorted(path for path in paths if paths.isdisjoint(path.parents))
        key = fingerprint(versions, recipe, list(map(str, self._folders)))
        self._stem, self._name = f"{stem}:", f"{stem}:{key[:16]}"
        self._versions, self._logger = versions, logger
        self._known: set[Path] = set()
        self._kept: set[Path] = set()

    def restore(self, client: Client) -> None:
        """Adds the files that the folders lack."""
        try:
            with contextlib.suppress(UnknownBundleError), client.open(self._name) as bundle:
                for number, folder in enumerate(self._folders):
                    self._kept |= _extract(bundle[str(number)].buffer.download(), folder)
                self._logger.info("Restored %d cached files from %s", len(self._kept), self._name)
        except (Error, OSError, LookupError, tarfile.TarError) as error:
            self._logger.warning("Could not restore the caches in %s: %s", self._name, error)
        self._known = self._list()

    def save(self, client: Client) -> None:
        """Publishes the files that were restored or made since, if any were made."""
        present = self._list()
        if not (new := present - self._known) or client.info.role is Role.READ_ONLY:
            return
        self._known, self._kept = present, (self._kept | new) & present
        try:
            if (size := sum(path.stat().st_size for path in self._kept)) > LARGEST_BYTES:
                raise Error(f"they have {size} bytes, and the limit is {LARGEST_BYTES}")
            with contextlib.ExitStack() as held:
                archives = {
                    str(number): held.enter_context(client.upload(self._pack(folder), device="cpu"))
                    for number, folder in enumerate(self._folders)
                }
                client.publish(
                    self._name, archives, metadata={VERSIONS: self._versions}, durable="later"
                )
            self._logger.info("Kept %d cached files in %s", len(self._kept), self._name)
            self._drop_other_versions(client)
        except (Error, OSError) as error:
            self._logger.warning("Could not keep the caches in %s: %s", self._name, error)

    def _list(self) -> set[Path]:
        """Regular files, without locks and without those that are still being written."""
        paths = (
            Path(parent, name)
            for folder in self._folders
            for parent, _, names in os.walk(folder)
            for name in names
            if not name.endswith((".lock", ".tmp")) and "/tmp.pid" not in parent
        )
        return {path for path in paths if path.is_file() and not path.is_symlink()}

    def _pack(self, folder: Path) -> memoryview:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
            for path in sorted(self._kept):
                if path.is_relative_to(folder):
                    archive.add(path, str(path.relative_to(folder)))
        return packed.getbuffer()

    def _drop_other_versions(self, client: Client) -> None:
        for info in client.list(self._stem):
            with contextlib.suppress(UnknownBundleError):
                if client.describe_bundle(info.name).metadata.get(VERSIONS) != self._versions:
                    client.unpublish(info.name)


def _extract(packed: bytes, folder: Path) -> set[Path]:
    """Each file appears whole, since another engine may be reading the folder."""
    paths = set()
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
        for entry in archive:
            paths.add(path := folder / entry.name.lstrip("/"))
            if path.exists():
                continue
            # Not by tarfile.data_filter, which Debian 12's Python lacks.
            if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
                raise tarfile.TarError(f"{entry.name!r} leads out of {folder}")
            if not entry.isfile() or (content := archive.extractfile(entry)) is None:
                raise tarfile.TarError(f"{entry.name!r} is not a regular file")
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(".tmp", dir=path.parent)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content.read())
                os.fchmod(descriptor, entry.mode & 0o755 | 0o600)
            os.utime(draft, (entry.mtime, entry.mtime))  # Build tools compare them.
            Path(draft).replace(path)
    return paths


def compiler_folders() -> list[str]:
    """Where Triton, Inductor, FlashInfer and the CUDA driver keep what they have compiled."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    setting = os.environ.get
    return [
        setting("TRITON_CACHE_DIR") or f"{setting('TRITON_HOME', '~')}/.triton/cache",
        setting("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir(),
        f"{setting('FLASHINFER_WORKSPACE_BASE', '~')}/.cache/flashinfer",
        setting("CUDA_CACHE_PATH") or "~/.nv/ComputeCache",
    ]
