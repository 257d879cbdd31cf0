"""Where a loader's tensors come from: files, or a bundle that the user named."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import os
from collections.abc import Collection
from typing import Protocol

import torch

from ... import _core, _identity, _load
from ..._bundle import Bundle
from ..._cache import BuildClaim, Cache, Entry
from ..._client import Client
from ..._errors import (
    BusyError,
    InvalidArgumentError,
    OutOfMemoryError,
    PermissionDeniedError,
    UnknownBundleError,
    VersionMismatchError,
)
from ..._identity import Identity
from ..._info import BundleInfo, DeviceInfo
from ..._tensor import Tensor
from .._mapped import MappedBundle
from .._storage import same_bytes, torch_dtype
from .folder import BundleFolder
from .job import PLAN_FORMAT, Job, Tensors
from .plan import Plan

_CANNOT_MOVE = (
    BusyError,
    InvalidArgumentError,
    OutOfMemoryError,
    PermissionDeniedError,
    UnknownBundleError,
    VersionMismatchError,
)


class Source(Protocol):
    """One job's checkpoint."""

    identity: Identity

    def find_plan(self, key: str) -> tuple[MappedBundle, Plan] | None:
        """Its bundle, if an earlier worker's job of that key has taken its tensors as they are."""

    def provide(self, job: Job) -> Tensors | None:
        """Its tensors in the daemon's memory. None if the library had better read the files."""

    def keep(self, plan: Plan | None) -> MappedBundle:
        """The model runs on those tensors, so later workers need them too."""

    def discard(self) -> None:
        """The model runs on what was made of them."""

    def close(self) -> None: ...


class FileSource:
    """Files that this process reads. They are published only once a model has taken them as is."""

    def __init__(self, cache: Cache, device: DeviceInfo, files: list[str]) -> None:
        self.identity = _identity.of_files(files)
        self._cache, self._device, self._files = cache, device, files
        self._entry = Entry.of(
            self.identity, device.id.replace(":", ""), [PLAN_FORMAT, device.uuid]
        )
        self._held = contextlib.ExitStack()
        self._mapped: MappedBundle | None = None
        self._unpublished: tuple[BuildClaim, dict[str, Tensor]] | None = None
        self._discarded: BundleInfo | None = None

    def find_plan(self, key: str) -> tuple[MappedBundle, Plan] | None:
        if (bundle := self._cache.find(self._entry)) is None:
            return None
        with bundle:
            plan = Plan.read(bundle)
            return (MappedBundle(bundle), plan) if plan.key == key else None

    def provide(self, job: Job) -> Tensors | None:
        if not all(file.endswith(".safetensors") for file in self._files):
            return None
        found = self._held.enter_context(self._cache.open_or_claim(self._entry))
        if isinstance(found, Bundle):
            with found:
                self._mapped = MappedBundle(found)
        elif found is not None:
            self._stage(job, found)
        return dict(self._mapped.tensors) if self._mapped else None

    def keep(self, plan: Plan | None) -> MappedBundle:
        assert self._mapped is not None
        if self._unpublished:
            claim, tensors = self._unpublished
            files = plan.as_files() if plan else None
            self._mapped.mapping._set_bundle(claim.publish(tensors, files, format="pt"))
        return self._mapped

    def discard(self) -> None:
        if self._mapped and not self._unpublished:
            self._discarded = self._mapped.mapping.info
        self._mapped = self._unpublished = None
        self._held.close()

    def close(self) -> None:
        self._mapped = self._unpublished = None
        self._held.close()
        if self._discarded:
            with contextlib.suppress(PermissionDeniedError):
                self._cache.drop_if_unheld(self._discarded)

    def _stage(self, job: Job, claim: BuildClaim) -> None:
        connection, device = self._cache.client._connection, self._device
        with contextlib.closing(_core.Checkpoint([*map(os.fsencode, self._files)])) as checkpoint:
            layouts = _load.layouts_in(checkpoint).values()
            converted = guess_converted_bytes(
                job, {(torch_dtype(t.dtype), t.shape) for t in layouts}
            )
            if converted:  # Staging is then only a faster way to the GPU, if there is room for it.
                needed = checkpoint.size + converted * 5 // 4
                make_room = functools.partial(self._cache.client.make_room, device=device.id)
                if device.is_cpu or make_room(converted * 5 // 4, partial=True) < needed:
                    return
            with contextlib.suppress(*([OutOfMemoryError] if converted else [])):
                tensors = self._held.enter_context(_load.staged(connection, checkpoint, device.id))
                self._mapped = MappedBundle(Bundle._unnamed(connection, tensors))
                self._unpublished = claim, tensors


class Origin:
    """A bundle that the user named, which libraries are shown as a folder."""

    def __init__(self, client: Client, bundle: Bundle, folder: BundleFolder) -> None:
        self.bundle, self.folder = bundle, folder
        self._client = client

    @property
    def is_mapped(self) -> bool:
        return "mapped" in vars(self)

    @functools.cached_property
    def mapped(self) -> MappedBundle:
        info = self.bundle.info
        if info.moved:
            with contextlib.suppress(*_CANNOT_MOVE):  # It can be read where it is.
                self._client.move(info.name, expected_version=info.version)
        return MappedBundle(self.bundle)

    def part_at(self, files: list[str]) -> Source | None:
        """None unless `files` are this folder's."""
        prefix = self.folder.prefix_at(files[0])
        return None if prefix is None else _Part(self, prefix)

    def find_equal(self, tensors: Tensors, device: torch.device) -> Tensors:
        """The bundle's tensors on `device` that equal these, and whose names end theirs."""
        by_last_name: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
        for name, tensor in self.mapped.tensors.items():
            by_last_name[name.rpartition("/")[2]] += [tensor] if tensor.device == device else []
        equals = {}
        for name, tensor in tensors.items():
            endings = dict.fromkeys((name, name.partition(".")[2]))
            alike = (
                t for end in endings for t in by_last_name[end] if t.stride() == tensor.stride()
            )
            if len(found := [each for each in alike if same_bytes(each, tensor)]) == 1:
                equals[name] = found[0]  # Of several, the next version may change the wrong one.
        return equals

    def move_off_gpu(self, device: DeviceInfo) -> None:
        """For a model that runs on a conversion of the bundle. Does nothing while it is mapped."""
        del self.mapped
        info = self.bundle.info
        if not device.is_cpu and any(t.device == device.id for t in self.bundle.values()):
            gc.collect()  # The loader's garbage may show the bundle.
            with contextlib.suppress(*_CANNOT_MOVE):
                self._client.move(info.name, "cpu", expected_version=info.version)


class _Part:
    """The tensors of one of an origin's components."""

    def __init__(self, origin: Origin, prefix: str) -> None:
        self.identity = _identity.of_bundle(origin.bundle.info, prefix)
        self._origin, self._prefix = origin, prefix

    def find_plan(self, key: str) -> None:
        return None

    def provide(self, job: Job) -> Tensors:
        tensors = self._origin.mapped.tensors
        return {own: tensors[name] for own, name in self._origin.folder.names[self._prefix].items()}

    def keep(self, plan: Plan | None) -> MappedBundle:
        return self._origin.mapped

    def discard(self) -> None:
        pass

    def close(self) -> None:
        pass


def guess_converted_bytes(job: Job, kinds: Collection[tuple[torch.dtype, tuple[int, ...]]]) -> int:
    """The size of the parameters whose dtype and shape the checkpoint lacks, if over half."""
    parameters = list(job.model.parameters())
    unlike = sum(p.nbytes for p in parameters if (p.dtype, tuple(p.shape)) not in kinds)
    # Fewer may be a new head, or be tied to others.
    return unlike if 2 * unlike > sum(p.nbytes for p in parameters) else 0
