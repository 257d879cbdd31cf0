"""Sharing what a library loads during one call of `from_pretrained`.

The library's loader gets the checkpoint as tensors in the daemon's memory. If it takes them as they
are, that is what all workers share. Otherwise the first publishes what the loader made of them.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import warnings
from collections.abc import Callable, Collection

import torch
from torch import nn

from ..._bundle import Bundle
from ..._cache import BuildClaim, Cache, Entry
from ..._client import Client
from ..._data import identity
from ..._errors import UnsupportedError, some
from ..._identity import Identity, fingerprint
from ..._info import DeviceInfo
from .._devices import torch_device
from .._guard import guard, make_private, run_of, share
from .._mapped import MappedBundle
from .._publish import move_in
from .._slots import Slot, state_slots
from .._staging import Arrangement, staged
from .._storage import packed_bytes, same_bytes
from .._weights import SlotWatch, shared_slots
from .job import Job, Report, Snapshot, Tensors
from .plan import Plan
from .sources import FileSource, Origin, Source, guess_converted_bytes

current: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)
"""The libraries' hooks act only within a call of `from_pretrained`."""


class Session:
    """One call's device, and the bundles that it has put into models so far."""

    def __init__(
        self, client: Client, device: DeviceInfo, origin: Origin | None, foreign: list[nn.Module]
    ) -> None:
        """`foreign` are modules that the user gave the library, and which stay as they are."""
        self.cache = Cache(client)
        self.device = torch_device(device)
        self.parts: list[MappedBundle] = []
        self.watches: list[SlotWatch] = []
        self.ties: list[tuple[str, str]] = []
        """Tensors of a bundle that the library has tied, since they were equal."""
        self._target, self._origin = device, origin
        self._filled = list(foreign)
        self._shared: list[tuple[Slot, torch.Tensor]] = []
        self._hardware = [device.id, device.uuid, torch.__version__]

    def fill(self, job: Job) -> Report:
        """Does the job on shared memory."""
        source: Source | None = self._origin.part_at(job.files) if self._origin else None
        source = source or FileSource(self.cache, self._target, job.files)
        entry = Entry.of(source.identity, job.tag, [self._hardware, job.describe()])
        with contextlib.closing(source):
            if (recorded := source.find_plan(entry.key)) is not None:
                report = self._follow(job, *recorded)
            else:
                with self.cache.open_or_claim(entry) as found:
                    if isinstance(found, Bundle):
                        with found:
                            report = self._follow(job, MappedBundle(found), Plan.read(found))
                    else:
                        report = self._build(job, source, found, entry.key)
        self._filled.append(job.model)
        slots = shared_slots(job.model)
        self.watches.append(SlotWatch(job.model, slots))
        self._shared += [(slot, torch.Tensor.detach(slot.tensor)) for slot in slots]
        return report

    def share_rest(self, model: nn.Module, label: str, place: str, skip: Collection[str]) -> None:
        """Shares by their values the tensors that no job has seen, except for those in `skip`."""
        seen = {module for filled in self._filled for module in filled.modules()}
        slots = (s for s in state_slots(model) if s.persistent and s.module not in seen)
        tensors = {s.name: s.tensor for s in slots if s.name not in skip and s.tensor.numel()}
        if tensors and self._origin and (equals := self._origin.find_equal(tensors, self.device)):
            self._use(self._origin.mapped)
            for name, equal in equals.items():
                share(tensors.pop(name), equal)
        if tensors:
            self._share_by_value(tensors, label, place)
        self.watches.append(SlotWatch(model, shared_slots(model)))

    def finish(self) -> None:
        """Shares again what the library has merely copied since, as it does a tied bias."""
        while self._shared:
            slot, shared = self._shared.pop()
            own = getattr(slot.module, slot.key, None)
            if not isinstance(own, torch.Tensor) or (loaded := run_of(shared)) is None:
                continue
            if (run := run_of(own)) is not None and run is not loaded:
                self.ties.append((loaded.name, run.name))
            elif run is None:
                is_alike = (own.device, own.stride()) == (shared.device, shared.stride())
                if is_alike and same_bytes(own, shared):
                    share(own, shared)

    def _follow(self, job: Job, mapped: MappedBundle, plan: Plan) -> Report:
        plan.apply(job, self._use(mapped).tensors)
        return plan.report

    def _build(self, job: Job, source: Source, claim: BuildClaim | None, key: str) -> Report:
        before = Snapshot(job.model)
        tensors = source.provide(job)
        stored = {identity(tensor): name for name, tensor in (tensors or {}).items()}
        self._make_room_for(job, tensors)
        report = job.load(tensors)
        del tensors
        loaded = before.loaded()
        if report.get("failed"):  # The library raises next.
            return report
        is_plain = before.is_plain(loaded)
        is_shared = [_is_shared(tensor) for tensor in loaded.values() if tensor.numel()]
        if is_shared and all(is_shared) and before.has_same_slots():
            sources = {name: stored.get(identity(t), "") for name, t in loaded.items() if is_plain}
            is_known = is_plain and all(sources.values())
            self._use(source.keep(Plan.placing(key, report, loaded, sources) if is_known else None))
            return report
        source.discard()
        if claim is None or not before.has_same_slots():
            cause = (
                "the client is read-only" if claim is None else "its loader rebuilds its modules"
            )
            warnings.warn(f"{source.identity.label!r} is not shared: {cause}", stacklevel=2)
            for tensor in loaded.values():
                make_private(tensor)
        elif is_plain:
            self._move_in(loaded, claim, Plan.placing(key, report, loaded, {n: n for n in loaded}))
        else:
            del loaded
            self._publish_serialized(job, claim, Plan(key, report))
        return report

    def _make_room_for(self, job: Job, tensors: Tensors | None) -> None:
        """For what the library will allocate by itself, as it cannot take `tensors` as they are."""
        kinds = {(tensor.dtype, tuple(tensor.shape)) for tensor in (tensors or {}).values()}
        if not self._target.is_cpu and (size := guess_converted_bytes(job, kinds)):
            self.cache.client.make_room(size * 5 // 4, device=self._target.id, partial=True)

    def _move_in(self, tensors: Tensors, claim: BuildClaim, plan: Plan | None = None) -> None:
        files = plan.as_files() if plan else None
        client, device = self.cache.client, self._target.id
        self._use(move_in(client, tensors, device, lambda moved: claim.publish(moved, files)))

    def _publish_serialized(self, job: Job, claim: BuildClaim, plan: Plan) -> None:
        """For a quantizer's own classes of tensors, which only it can take apart and put together.

        This worker does as later ones will, and publishes only if that gives the same model.
        """
        state, plan.metadata = job.serialize()
        state = {name: tensor for name, tensor in state.items() if not tensor.is_meta}
        devices = {tensor.device: self._target.id for tensor in state.values()}
        client = self.cache.client
        with staged(client, Arrangement.packing(state, devices), state) as copies:
            mapped = MappedBundle(Bundle._unnamed(client._connection, copies))
            plan.apply(job, mapped.tensors)
            again = job.serialize()[0]
            if faults := [
                n for n, t in state.items() if n not in again or not same_bytes(t, again[n])
            ]:
                raise UnsupportedError(
                    f"{job.tag} weights cannot be shared: the quantizer does not restore "
                    f"{some(faults)} from what it saves"
                )
            mapped.mapping._set_bundle(claim.publish(copies, plan.as_files()))
        self._use(mapped)
        del state, again
        torch.cuda.empty_cache()

    def _share_by_value(self, tensors: Tensors, label: str, place: str) -> None:
        shapes = fingerprint([(n, str(t.dtype), t.shape, t.stride()) for n, t in tensors.items()])
        digest = hashlib.sha256(shapes.encode())
        for tensor in tensors.values():
            digest.update(packed_bytes(tensor).cpu().numpy())
        values = Identity(label, digest.hexdigest(), place and f"{place}:{shapes[:16]}")
        tag = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
        with self.cache.open_or_claim(Entry.of(values, tag, self._hardware[:2])) as found:
            if isinstance(found, BuildClaim):
                self._move_in(tensors, found)
            elif found is None:
                warnings.warn(f"{label!r} is not shared: the client is read-only", stacklevel=2)
            else:
                with found:
                    shared = self._use(MappedBundle(found)).tensors
                for name, tensor in tensors.items():
                    share(tensor, shared[name])

    def _use(self, mapped: MappedBundle) -> MappedBundle:
        if mapped not in self.parts:
            self.parts.append(mapped)
        return mapped


def skipped(function: Callable[..., None]) -> Callable[..., None]:
    """For a library's step that reserves GPU memory for the whole model, which is not needed."""

    @functools.wraps(function)
    def unless_in_session(*args: object, **kwargs: object) -> None:
        if current.get() is None:
            function(*args, **kwargs)

    return unless_in_session


def _is_shared(tensor: torch.Tensor) -> bool:
    """Also guards what a quantizer has wrapped in a class of its own."""
    if hasattr(tensor, "__tensor_flatten__"):
        return all(_is_shared(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return run_of(guard(tensor)) is not None
