"""Finding a model's processed weights, or else making them, once among all engines."""

import contextlib
import dataclasses
import gc
import time

import torch

from .._bundle import Bundle
from .._cache import BuildClaim, Cache, Entry
from .._client import Client
from .._errors import BadFileError, PermissionDeniedError, UnknownBundleError, some
from .._identity import fingerprint
from ..torch._devices import daemon_device
from ..torch._publish import move_in
from .adapter import Adapter
from .caches import VERSIONS
from .checkpoint import Checkpoint
from .record import Recorder, find_unloaded

RECORD = "record.json"
_LINEAGE = "gpumemd.lineage"  # Equal for bundles that only an upgrade of the engine tells apart.


@dataclasses.dataclass
class Builder:
    client: Client
    adapter: Adapter
    variant: str = ""
    """Tells apart models whose recipes are equal, but whose skeletons are not."""

    def __post_init__(self) -> None:
        self.device = daemon_device(self.client, self.adapter.device)

    def find(self, checkpoint: Checkpoint) -> Bundle | None:
        return Cache(self.client).find(self._entry(checkpoint))

    def open(self, checkpoint: Checkpoint, timeout: float | None = None) -> Bundle:
        """Called by all ranks. `timeout` limits the wait for another engine that is building."""
        entry, ranks = self._entry(checkpoint), self.adapter.ranks
        while True:
            with contextlib.ExitStack() as claims:
                lookup = Cache(self.client).open_or_claim(entry, timeout)
                found = ranks.in_turn(lambda: claims.enter_context(lookup))  # noqa: B023
                if all(ranks.gather(isinstance(found, Bundle))):
                    assert isinstance(found, Bundle)
                    return found
                ranks.together(lambda: self._build_if_needed(entry, checkpoint, found))  # noqa: B023

    def _entry(self, checkpoint: Checkpoint) -> Entry:
        adapter = self.adapter
        tag = f"{adapter.engine}-{adapter.tag}-{self.device.id.replace(':', '')}"
        recipe = [adapter.versions, adapter.recipe, self.device.uuid, self.variant]
        return Entry.of(checkpoint.identity, tag, recipe)

    def _build_if_needed(
        self, entry: Entry, checkpoint: Checkpoint, found: Bundle | BuildClaim | None
    ) -> None:
        if found is None:
            raise PermissionDeniedError(
                f"the daemon lacks {entry.family}{entry.tag}, and read-only credentials cannot "
                "publish it; first start one such engine with credentials that can"
            )
        try:
            if isinstance(found, BuildClaim):
                self._build(entry, checkpoint, found)
            elif self.adapter.loads_collectively:
                self.adapter.load(checkpoint, lambda construct: construct())
        finally:
            gc.collect()
            torch.cuda.empty_cache()
            self.client._lease.flush_releases()

    def _build(self, entry: Entry, checkpoint: Checkpoint, claim: BuildClaim) -> None:
        start = time.perf_counter()
        source = checkpoint.identity
        metadata = {
            VERSIONS: self.adapter.versions,
            _LINEAGE: fingerprint(source.place, entry.tag, self.device.uuid),
        }
        self._drop_other_versions(entry, metadata)
        if not self.device.is_cpu:  # The engine loads into memory of its own, with some to spare.
            size = checkpoint.size // self.adapter.ranks.count * 5 // 4
            self.client.make_room(size, device=self.device.id, partial=True)
        recorder = Recorder()
        model = self.adapter.load(checkpoint, recorder.watch)
        if not self.adapter.is_draft and (unloaded := find_unloaded(model)):
            raise BadFileError(
                f"{source.label!r} lacks values for {some(unloaded)}, or has NaN there"
            )
        record, tensors = recorder.finish(model)
        files = {RECORD: record.encode()}
        mapped = move_in(self.client, tensors, None, lambda t: claim.publish(t, files, **metadata))
        # Something in the engine may hold on to the model, and so would to the memory.
        mapped.mapping.unmap()
        name, seconds = mapped.mapping.info.name, time.perf_counter() - start
        self.adapter.logger.info("Published %s in %.2f s", name, seconds)

    def _drop_other_versions(self, entry: Entry, metadata: dict[str, str]) -> None:
        for info in self.client.list(entry.family):
            with contextlib.suppress(UnknownBundleError):
                theirs = self.client.describe_bundle(info.name).metadata
                is_same_lineage = theirs.get(_LINEAGE) == metadata[_LINEAGE]
                if is_same_lineage and theirs[VERSIONS] != metadata[VERSIONS]:
                    Cache(self.client).drop_if_unheld(info)
