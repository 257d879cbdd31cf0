"""One bundle's memory as PyTorch tensors."""

from collections.abc import Collection, Hashable

import torch

from .._bundle import Bundle, BundleMapping
from .._cache import CONTENT
from .._layout import Dtype, Layout
from .._mapping import Mapping
from .._regions import Region
from ._guard import SharedRun, guard
from ._slots import NON_PERSISTENT
from ._storage import as_bytes, check_viewable, find_runs


class MappedBundle:
    """Every tensor of a bundle, guarded, except for writable copies of some.

    Non-persistent tensors are copied too, as models write to them. Unlike the `private` ones, they
    take the values of each new version.
    """

    def __init__(self, bundle: Bundle, private: Collection[str] = ()) -> None:
        self.mapping = bundle.map()
        self.runs: list[SharedRun] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # Each with its original.
        places = self.mapping._live_places()
        for name, (region, layout) in places.items():
            check_viewable(name, layout, region.address)
        storages: dict[Region, torch.UntypedStorage] = {}
        tensors: dict[str, torch.Tensor] = {}
        for run in find_runs((name, region, layout) for name, (region, layout) in places.items()):
            if (whole := storages.get(run.memory)) is None:
                whole = storages[run.memory] = self._storage_of(run.memory)
            if run.size == 0:
                storage = torch.UntypedStorage(0, device=whole.device)
            else:
                # A storage for each run, or saving or copying one tensor would take all with it.
                storage = self._share_or_copy(whole[run.begin : run.end], run.layouts, private)
            tensors |= run.tensors(storage)
        self.tensors = {name: guard(tensors[name]) for name in places}

    def shows(self, bundle: Bundle) -> bool:
        """Whether `bundle` has the values that are mapped, or were last."""
        return _content(self.mapping) == _content(bundle)

    def sleep(self) -> None:
        for run in self.runs:
            run.sleep()
        self.mapping.unmap()

    def wake(self, bundle: Bundle) -> None:
        changes = not self.shows(bundle)
        try:
            self.mapping.remap(bundle)
        finally:
            for run in self.runs:
                (run.wake if self.mapping.mapped else run.sleep)()
        if changes:
            self.refresh()

    def refresh(self) -> None:
        """Gives the non-persistent tensors the values that are mapped."""
        with torch.inference_mode():  # They may have been made in it.
            for copy, original in self._copies:
                copy.copy_(original)

    def _share_or_copy(
        self, storage: torch.UntypedStorage, names: Collection[str], private: Collection[str]
    ) -> torch.UntypedStorage:
        if any(name in private for name in names):
            return storage.clone()
        if state := [name for name in names if not name.startswith(NON_PERSISTENT)]:
            self.runs.append(SharedRun(state[0], storage))
            return storage
        copy = storage.clone()
        self._copies.append((as_bytes(copy), as_bytes(storage)))
        return copy

    def _storage_of(self, region: Region) -> torch.UntypedStorage:
        layout = Layout.make(Dtype.U8, (region.size,))
        whole = Mapping(self.mapping._connection.lease, region, layout)
        return torch.from_dlpack(whole).untyped_storage()


def _content(bundle: Bundle | BundleMapping) -> Hashable:
    info = bundle.info
    return bundle.metadata.get(CONTENT) or (info.name, info.version)
