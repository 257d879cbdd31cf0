"""A bundle as PyTorch tensors."""

import collections.abc
import fnmatch
from collections.abc import Collection, Iterable, Iterator

import torch

from .._bundle import Bundle, BundleMapping
from .._errors import InvalidArgumentError
from .._info import BundleInfo
from .._layout import Dtype, Layout
from .._mapping import Mapping
from .._regions import Region
from .._resource import Resource
from ._storage import as_bytes, check_viewable, find_runs

TRANSIENT = "non-persistent:"
"""Begins a bundle's name for a tensor that is part of a model but not of its state dict."""


class Weights(Resource, collections.abc.Mapping[str, torch.Tensor]):
    """A state dict whose tensors are a bundle's own memory.

    PyTorch does not know that they are read-only: a write kills the CUDA context, or the process
    for host memory. They stay valid without this object, which is needed only to sleep and wake.
    """

    unused: tuple[str, ...] = ()
    """After `attach`, the tensors that the model had no place for."""

    def __init__(self, mapping: BundleMapping, tensors: dict[str, torch.Tensor]) -> None:
        self._mapping = mapping
        self._tensors = {
            name: tensor for name, tensor in tensors.items() if not name.startswith(TRANSIENT)
        }

    def __repr__(self) -> str:
        state = ", asleep" if self.asleep else ""
        info = self.info
        return f"<gpumemd.torch.Weights {info.name!r}, version {info.version}{state}>"

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def info(self) -> BundleInfo:
        """Of the version that the tensors show, or showed last."""
        return self._mapping.info

    @property
    def metadata(self) -> collections.abc.Mapping[str, str]:
        return self._mapping.metadata

    @property
    def asleep(self) -> bool:
        return not self._mapping.mapped

    def sleep(self) -> None:
        """Waits for this process's kernels, and lets go of the memory behind the shared tensors.

        This is `BundleMapping.unmap`. Until `wake`, even reading one is as fatal as a write.
        """
        self._mapping.unmap()

    def wake(self, bundle: Bundle | None = None) -> None:
        """Puts the name's current version, or `bundle`, behind the same tensors, asleep or not.

        This is `BundleMapping.remap`, and raises as that does. Views and captured CUDA graphs stay
        valid, and private copies stay as they are. Nothing may use the tensors meanwhile.
        """
        self._mapping.remap(bundle)

    def release(self) -> None:
        """Empties this. The memory goes with the last tensor that shows it."""
        self._tensors = {}
        self._mapping.release()


def state_dict(bundle: Bundle, *, private: Iterable[str] = ()) -> Weights:
    """The bundle's tensors, with no copy. Only those that overlap share a storage.

    F4 appears as `float4_e2m1fn_x2`, with half the last extent.

    Args:
        private: Names, or patterns such as "*.lora_A", of tensors to take writable copies of.
            Their aliases are copied with them, and stay aliases.

    Raises:
        UnsupportedError: A tensor has negative strides, misaligned elements, or a dtype that
            PyTorch lacks.
    """
    chosen = choose(private, bundle)
    mapping = bundle.map()
    return Weights(mapping, view(mapping, chosen))


def choose(patterns: Iterable[str], names: Collection[str]) -> set[str]:
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not found:
            raise InvalidArgumentError(f"no tensor matches the private name {pattern!r}")
        chosen.update(found)
    return chosen


def view(mapping: BundleMapping, private: set[str]) -> dict[str, torch.Tensor]:
    """Every tensor. Transient ones are private too, as models write to such buffers."""
    places = mapping._live_places()
    for name, (region, layout) in places.items():
        check_viewable(name, layout, region.address)
    storages: dict[Region, torch.UntypedStorage] = {}
    tensors: dict[str, torch.Tensor] = {}
    for run in find_runs((name, region, layout) for name, (region, layout) in places.items()):
        region = run.memory
        if region not in storages:
            storages[region] = _storage_of(mapping, region)
        if run.size == 0:
            storage = torch.UntypedStorage(0, device=storages[region].device)
        else:
            # A storage for each run, or saving or copying one tensor would take all with it.
            storage = storages[region][run.begin : run.end]
            names = run.layouts.keys()
            if not private.isdisjoint(names) or all(n.startswith(TRANSIENT) for n in names):
                storage = as_bytes(storage).clone().untyped_storage()
        tensors |= run.tensors(storage)
    return {name: tensors[name] for name in places}


def _storage_of(mapping: BundleMapping, region: Region) -> torch.UntypedStorage:
    whole = Mapping(mapping._connection.lease, region, Layout.make(Dtype.U8, (region.size,)))
    return torch.from_dlpack(whole).untyped_storage()
