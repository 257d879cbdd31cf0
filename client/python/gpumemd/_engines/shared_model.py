"""One model of an engine, from its start through sleep and new weights."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from .._bundle import Bundle
from .._cache import PREFIX, Cache, family_of
from .._client import Client
from .._errors import (
    BadFileError,
    Error,
    LayoutMismatchError,
    UnknownBundleError,
    UnsupportedError,
)
from .._info import ABSENT, BundleInfo, Tier
from .._memory import MIB
from .._publish import current_version
from ..torch._mapped import MappedBundle
from ..torch._meta import meta_parameters, replaced_parameters
from .adapter import Adapter
from .builder import RECORD, Builder
from .caches import Caches, compiler_folders
from .checkpoint import Checkpoint
from .record import Record, skeleton_of
from .restore import restore

IN_PLACE = (
    "with --load-format gpumemd the weights are shared, and cannot be changed in place; "
    "publish new ones under a name, or save them, and have the engine load that"
)
# A driver cannot allocate all that it calls free, and an engine soon needs a little more.
_SPARE_BYTES = 256 * MIB


class SharedModel:
    """All ranks call the same methods in the same order."""

    def __init__(self, client: Client, adapter: Adapter, name: str | None = None) -> None:
        """Maps the processed weights, which it first builds if no engine has.

        Args:
            name: A bundle to take the weights from if it exists, in place of the model's files.
        """
        start = time.perf_counter()
        self._client, self._adapter = client, adapter
        self._builder = Builder(client, adapter)
        self.device = self._builder.device
        self.checkpoint = adapter.ranks.together(adapter.find_checkpoint)
        self._config = self.checkpoint.config
        if name is not None:
            with contextlib.suppress(UnknownBundleError):
                self.checkpoint = self.open_checkpoint(name)
        at_start = (info for info in client.list(PREFIX) if info.tier is Tier.DEVICE)
        self._resident_at_start = {info.version for info in at_start if not info.moved}
        self._staged: tuple[Checkpoint, Bundle] | None = None
        self._map()
        self._seconds = time.perf_counter() - start

    @property
    def device_bytes(self) -> int:
        """What the daemon holds for it on its device."""
        return self._mapped.mapping.info.device_bytes.get(self.device.id, 0)

    @property
    def was_resident(self) -> bool:
        """Whether its weights took their room before it was made."""
        return self._mapped.mapping.info.version in self._resident_at_start

    @property
    def is_mapped(self) -> bool:
        return self._mapped.mapping.mapped

    def caches_in(self, folders: Iterable[str]) -> Caches:
        """The engine's own `folders` and the compilers', for any weights that fit this model."""
        adapter = self._adapter
        stem = f"{family_of(self.checkpoint.identity.label)}{adapter.engine}-caches"
        folders, recipe = [*folders, *compiler_folders()], (adapter.recipe, self.device.name)
        return Caches(folders, stem, adapter.versions, recipe, adapter.logger)

    def attach(self) -> nn.Module:
        """Constructs the model, over the mapped weights."""
        start = time.perf_counter()
        with meta_parameters():
            model = self._adapter.construct()
            originals = replaced_parameters()
        skeleton = skeleton_of(model)
        if any(self._adapter.ranks.gather(skeleton != self._record.skeleton)):
            self._builder.variant = skeleton
            self._mapped.mapping.unmap()
            self._map()
        restore(model, self._record, self._mapped, self._adapter.finish, originals)
        self._adopt(self.checkpoint)
        model.load_weights = refuse_to_write
        seconds = self._seconds + time.perf_counter() - start
        self._adapter.logger.info("Attached %s in %.2f s", self._mapped.mapping.info.name, seconds)
        return model.eval()

    def sleep(self) -> None:
        """Lets go of the weights. Unless another engine uses them, they are demoted."""
        info = self._mapped.mapping.info
        try:
            is_published = current_version(self._client._connection, info.name) == info.version
        except Error:
            is_published = False
        if not is_published:
            self._adapter.logger.warning("Keeping %s mapped, as no daemon has it", info.name)
            return
        self._mapped.mapping.unmap()
        with contextlib.suppress(Error):
            self._client.demote(info.name, expected_version=info.version)

    def hold(self) -> contextlib.AbstractContextManager[object]:
        """Has the daemon wake the weights, and keeps them resident during a `with` block."""
        with contextlib.suppress(UnknownBundleError, BadFileError):  # `wake` loads them again.
            return self._client.open(self._mapped.mapping.info.name)
        return contextlib.nullcontext()

    def make_room(self, size: int) -> None:
        """For memory that the engine allocates by itself. It reports any lack of it."""
        if size > 0:
            with contextlib.suppress(Error):
                self._client.make_room(size + _SPARE_BYTES, device=self.device.id, partial=True)

    def wake(self, *, refresh: bool) -> None:
        """If the weights are gone by now, their source is processed as it is now.

        `refresh` says that this process's own small tensors have lost their values.
        """
        old, ranks = self.checkpoint, self._adapter.ranks
        bundle = ranks.together(lambda: None if self.is_mapped else self._builder.find(old))
        if not all(ranks.gather(self.is_mapped or bundle is not None)):
            self._adapter.logger.warning("Loading %s again, as its weights are gone", old.model)
            self.stage(self._find_again(old))
            assert self._staged is not None
            (checkpoint, bundle), self._staged = self._staged, None
            self._adopt(checkpoint)
        if bundle is not None:
            self._remap(bundle)
        if refresh:
            self._refresh()

    def open_checkpoint(self, name: str) -> Checkpoint:
        """The current version of a bundle, the same on all ranks."""
        ranks = self._adapter.ranks
        while True:
            bundle = ranks.together(lambda: self._client.open(name))
            # Ranks on other hosts ask other daemons, whose versions are not comparable.
            versions = set(ranks.gather((self._client.info.instance, bundle.info.version)))
            if len(versions) == len(dict(versions)):
                break
        checkpoint = ranks.together(lambda: Checkpoint.of_bundle(bundle))
        checkpoint.expect_config(self._config)
        return checkpoint

    def find_checkpoint(self, model: str, revision: str | None = None) -> Checkpoint:
        adapter = self._adapter
        checkpoint = adapter.ranks.together(lambda: adapter.find_checkpoint(model, revision))
        checkpoint.expect_config(self._config)
        return checkpoint

    def stage(self, checkpoint: Checkpoint, timeout: float | None = None) -> None:
        """Has other weights processed, for `commit`. The model stays as it is."""
        self._staged = None
        bundle = self._builder.open(checkpoint, timeout)

        def check() -> None:
            if Record.decode(bundle.read_file(RECORD)) != self._record:
                raise LayoutMismatchError(
                    f"{checkpoint.identity.label!r} changes more than the values of tensors, "
                    "such as a scale that kernels have as a number; start a new engine with it"
                )

        try:
            self._adapter.ranks.together(check)
        except LayoutMismatchError:
            bundle.release()
            self._drop_if_unheld(bundle.info)
            raise
        self._staged = checkpoint, bundle

    def commit(self) -> None:
        """Puts the staged weights at the old ones' addresses, on all ranks or on none."""
        assert self._staged is not None
        (checkpoint, bundle), self._staged = self._staged, None
        previous = self._mapped.mapping.info
        if self.is_mapped:
            try:
                self._adapter.ranks.together(lambda: self._remap(bundle))
            except Error:
                # Another rank failed. If this one cannot go back, it must not serve.
                if self._mapped.mapping.info != previous:
                    self._mapped.mapping.unmap()
                    self._remap(self._client.open(previous.name))
                raise
        self._adopt(checkpoint)
        if previous.name != bundle.info.name:
            self._drop_if_unheld(previous)

    def _adopt(self, checkpoint: Checkpoint) -> None:
        """Without its bundle, which would take memory for as long as the engine runs."""
        self.checkpoint = dataclasses.replace(checkpoint, bundle=None)

    def _find_again(self, old: Checkpoint) -> Checkpoint:
        if old.version == ABSENT:
            return self.find_checkpoint(old.model, old.revision)
        return self.open_checkpoint(old.model)

    def _drop_if_unheld(self, info: BundleInfo) -> None:
        """The last replica to leave a bundle frees it."""
        with contextlib.suppress(Error):
            Cache(self._client).drop_if_unheld(info)

    def _map(self) -> None:
        bundle = self._builder.open(self.checkpoint)
        self._record = Record.decode(bundle.read_file(RECORD))
        self._mapped = MappedBundle(self._at_home(bundle))

    def _remap(self, bundle: Bundle) -> None:
        changes = not self._mapped.shows(bundle)
        self._mapped.mapping.remap(self._at_home(bundle))
        if changes:
            self._refresh()

    def _refresh(self) -> None:
        self._mapped.refresh()
        if self._adapter.device.type == "cuda":
            torch.cuda.synchronize(self._adapter.device)

    def _at_home(self, bundle: Bundle) -> Bundle:
        """Brings back a bundle that an operator has moved to another device."""
        if not bundle.info.moved:
            return bundle
        self._client.move(bundle.info.name, expected_version=bundle.info.version)
        return self._client.open(bundle.info.name)


def refuse_to_write(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(IN_PLACE)
