"""A model's shared tensors, which sleep and wake together."""

from __future__ import annotations

import collections.abc
import contextlib
import fnmatch
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._bundle import Bundle, BundleMapping, open_bundle
from .._errors import InvalidArgumentError, LayoutMismatchError, UnknownHandleError, some
from .._info import BundleInfo
from .._offer import DEFAULT_TIMEOUT, Offer
from .._resource import Resource
from ._guard import guard_module, run_of
from ._mapped import MappedBundle
from ._slots import NON_PERSISTENT, Slot, state_slots

_by_model = WeakIdKeyDictionary()


class Weights(Resource, collections.abc.Mapping[str, torch.Tensor]):
    """A state dict whose tensors are the daemon's memory.

    A method that writes to one, such as `copy_`, first gives it and its views a private copy.
    They stay valid without this object, which is needed only to sleep and wake.
    """

    unused: tuple[str, ...] = ()
    """After `attach`, the tensors that the model had no place for."""

    def __init__(self, parts: Sequence[MappedBundle], tensors: dict[str, torch.Tensor]) -> None:
        self._parts = list(parts)
        self._mappings = [part.mapping for part in parts]
        self._tensors = {
            name: tensor for name, tensor in tensors.items() if not name.startswith(NON_PERSISTENT)
        }
        self._watched: list[SlotWatch] = []
        self._offer = Offer(self, open_bundle)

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
        return self._mappings[0].info

    @property
    def metadata(self) -> collections.abc.Mapping[str, str]:
        return self._mappings[0].metadata

    @property
    def asleep(self) -> bool:
        return not all(mapping.mapped for mapping in self._mappings)

    def use(
        self, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> contextlib.AbstractContextManager[None]:
        """Keeps the weights awake in a `with` block. Afterwards the daemon may put them to sleep.

        If they are asleep, this first does as `wake`. From the first block on, use the tensors only
        inside one. Any number of threads may be. The rest is as for `BundleMapping.use`.
        """
        return self._offer.use(timeout)

    def sleep(self) -> None:
        """Waits for this process's kernels, and lets go of the memory behind the shared tensors.

        Until `wake`, using one raises. Replaying a CUDA graph that uses one kills the context.
        """
        with self._offer.undisturbed():
            for part in self._parts:
                part.sleep()

    def wake(self, bundle: Bundle | None = None) -> None:
        """Puts the name's current version, or `bundle`, behind the same tensors, asleep or not.

        Views and captured CUDA graphs stay valid, and tensors that were named as private stay as
        they are. Nothing may use the tensors meanwhile.

        Raises:
            LayoutMismatchError: As `BundleMapping.remap` does. Or the version has other values,
                and a tensor was written to or replaced, so that it would keep the old ones.
        """
        if not self._parts:
            raise UnknownHandleError("the weights were released")
        with self._offer.undisturbed(), contextlib.ExitStack() as held:
            successors = self._open_successors(bundle, held)
            changes = not all(map(MappedBundle.shows, self._parts, successors))
            if changes and (stale := self._find_stale()):
                raise LayoutMismatchError(
                    f"the model would mix two versions: this process has written to or replaced "
                    f"{some(stale)}, as half() or load_state_dict() do. Load the model again, with "
                    "the dtype that it needs and with private= for what it writes to"
                )
            for number, (part, successor) in enumerate(zip(self._parts, successors, strict=True)):
                try:
                    part.wake(successor)
                except BaseException:
                    if changes and number:  # Some parts have changed already.
                        self.sleep()
                    raise

    def release(self) -> None:
        """Empties this. The memory goes with the last tensor that shows it."""
        self._tensors, self._parts = {}, []
        for mapping in self._mappings:
            mapping.release()

    def _open_successors(self, bundle: Bundle | None, held: contextlib.ExitStack) -> list[Bundle]:
        """What each part is to show."""
        return [held.enter_context(self._open(self.info.name)) if bundle is None else bundle]

    def _open(self, name: str) -> Bundle:
        return self._offer.open(name)

    def _offered(self) -> list[BundleMapping]:
        return self._mappings if self._parts else []

    def _unmap_for_recall(self) -> None:
        self.sleep()

    def _remap_for_use(self) -> None:
        self.wake()

    def _bind(self, model: nn.Module) -> None:
        """For a model that has just been given these tensors."""
        self._bind_modules(model, [model], [SlotWatch(model, shared_slots(model))])

    def _bind_modules(
        self, owner: object, roots: Iterable[nn.Module], watches: list[SlotWatch]
    ) -> None:
        """`owner` is one of `roots`, or a pipeline of them."""
        self._watched = watches
        _by_model[owner] = self
        for root in roots:
            _by_model[root] = self
            for module in root.modules():
                guard_module(module)

    def _find_stale(self) -> list[str]:
        replaced = [name for watch in self._watched for name in watch.find_replaced()]
        runs = (run for part in self._parts for run in part.runs)
        copied = [run.name for run in runs if run.copied and not run.is_private]
        return list(dict.fromkeys(replaced or copied))


class SlotWatch:
    """Knows which of a model's slots had shared tensors, without keeping the model alive."""

    def __init__(self, model: nn.Module, slots: list[Slot]) -> None:
        self._model = weakref.ref(model)
        self._slots = [(s.name, weakref.ref(s.module), s.key, run_of(s.tensor)) for s in slots]

    def find_replaced(self) -> Iterator[str]:
        for name, weak_module, key, run in self._slots:
            if run is None or run.is_private:
                continue
            module = weak_module()  # It may have moved, as when PEFT wraps it.
            if module is None and (model := self._model()) is not None:
                with contextlib.suppress(AttributeError):
                    model.get_submodule(name.rpartition(".")[0])
                    yield name
            elif (tensor := getattr(module, key, None)) is not None and run_of(tensor) is None:
                yield name


def shared_slots(model: nn.Module) -> list[Slot]:
    return [slot for slot in state_slots(model) if run_of(slot.tensor) is not None]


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
    mapped = MappedBundle(bundle, choose(private, bundle))
    return Weights([mapped], mapped.tensors)


def weights_of(model: object) -> Weights:
    """The weights that `from_pretrained`, `attach` or `publish` gave a model or pipeline.

    It may since have been wrapped, as by `torch.compile` or PEFT.
    """
    modules = (module for root in modules_in(model).values() for module in root.modules())
    for each in itertools.chain([model] if hasattr(model, "__weakref__") else [], modules):
        if (weights := _by_model.get(each)) is not None:
            return weights  # type: ignore[no-any-return]
    raise InvalidArgumentError(f"this {type(model).__name__} does not run on gpumemd's weights")


def modules_in(model: object) -> dict[str, nn.Module]:
    """A module itself, or those of a pipeline, each by what goes before its tensors' names."""
    if isinstance(model, nn.Module):
        return {"": model}
    members = getattr(model, "__dict__", {})
    return {f"{key}.": value for key, value in members.items() if isinstance(value, nn.Module)}


def choose(patterns: Iterable[str], names: Collection[str]) -> set[str]:
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not found:
            raise InvalidArgumentError(f"no tensor matches the private name {pattern!r}")
        chosen.update(found)
    return chosen
