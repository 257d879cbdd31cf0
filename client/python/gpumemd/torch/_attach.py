"""Giving a model a bundle's tensors in place of its own."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from .._bundle import Bundle
from .._errors import LayoutMismatchError, some
from ._slots import Slot, slots_of, standing_for
from ._weights import Weights, choose, view

_PLAIN_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def attach(
    model: nn.Module, bundle: Bundle, *, private: Iterable[str] = (), strict: bool = True
) -> Weights:
    """Makes `model`, usually built on the meta device, run on the bundle's memory.

    The model takes the bundle's devices and floating-point precision, is put in evaluation mode,
    and needs no gradients for what is shared. Weights that are tied in it stay tied, and need to be
    in the bundle only once. Names are matched as transformers does, with or without the base
    model's prefix. Non-persistent buffers become the process's own: copied from the bundle if
    `publish` made it, and otherwise computed by the model.

    Args:
        private: As for `state_dict`, by the model's names.
        strict: Without it, a tensor that the bundle lacks keeps its values, if it has any.

    Raises:
        LayoutMismatchError: A tensor is missing, or has another shape or kind of dtype. The model
            is as it was.
    """
    slots = list(slots_of(model))
    sources = _match(model, slots, bundle)
    own = [slot for slot in slots if slot not in sources]
    if missing := [s.name for s in own if s.persistent and (strict or s.tensor.is_meta)]:
        raise LayoutMismatchError(f"{bundle.info.name!r} lacks the model's {some(missing)}")
    chosen = choose(private, {slot.name for slot in slots})
    copied = {source for slot, source in sources.items() if slot.name in chosen}

    mapping = bundle.map()
    tensors = view(mapping, copied)
    _check_fit(bundle, {slot: tensors[source] for slot, source in sources.items()})
    values = _shared_values(sources, tensors, copied)
    values |= _own_values(model, own, _device_finder(values))
    for slot, value in values.items():
        slot.put(value)
    model.eval()

    weights = Weights(mapping, tensors)
    used = set(sources.values())
    weights.unused = tuple(name for name in weights if name not in used)
    return weights


def _match(model: nn.Module, slots: list[Slot], bundle: Bundle) -> dict[Slot, str]:
    """The bundle's name for each slot that it can fill."""
    prefix = getattr(model, "base_model_prefix", "")
    sources = {}
    for slot in slots:
        names = _spellings(slot.name, prefix) if slot.persistent else [slot.published_name]
        if (source := next((name for name in names if name in bundle), None)) is not None:
            sources[slot] = source
    by_tie = {id(slot.tensor): source for slot, source in reversed(sources.items())}
    tied = {slot: by_tie[id(slot.tensor)] for slot in slots if id(slot.tensor) in by_tie}
    return tied | sources


def _spellings(name: str, prefix: str) -> Iterator[str]:
    """The names that transformers has saved such a tensor under, the likeliest first."""
    old = re.sub(r"LayerNorm\.weight$", "LayerNorm.gamma", name)
    for spelling in (name, re.sub(r"LayerNorm\.bias$", "LayerNorm.beta", old)):
        yield spelling
        if prefix:
            yield spelling.removeprefix(f"{prefix}.")
            yield f"{prefix}.{spelling}"


def _check_fit(bundle: Bundle, values: dict[Slot, torch.Tensor]) -> None:
    for slot, new in values.items():
        old = slot.tensor
        if not slot.persistent or nn.parameter.is_lazy(old):
            continue
        same_kind = new.dtype == old.dtype or {new.dtype, old.dtype} <= _PLAIN_FLOATS
        if new.shape != old.shape or not same_kind:
            raise LayoutMismatchError(
                f"the model's {slot.name!r} is {old.dtype} {list(old.shape)}, "
                f"but in {bundle.info.name!r} it is {new.dtype} {list(new.shape)}"
            )


def _shared_values(
    sources: dict[Slot, str], tensors: dict[str, torch.Tensor], copied: set[str]
) -> dict[Slot, torch.Tensor]:
    """Slots that show the same elements get one object, which is what tied means."""
    writable = {tensors[name].untyped_storage() for name in copied}
    made: dict[object, torch.Tensor] = {}
    values = {}
    for slot, source in sources.items():
        old, new = slot.tensor, tensors[source]
        storage = new.untyped_storage()
        key = (type(old), storage, new.storage_offset(), new.dtype, new.shape, new.stride())
        if key not in made:
            trainable = old.requires_grad and storage in writable
            made[key] = standing_for(old, new, requires_grad=trainable)
        values[slot] = made[key]
    return values


def _device_finder(values: dict[Slot, torch.Tensor]) -> Callable[[str], torch.device]:
    """Gives for a slot's name the device of the weights that are nearest to it in the model."""
    devices: dict[str, torch.device] = {}
    for slot, value in values.items():
        for path in _ancestors(slot.name):
            devices.setdefault(path, value.device)
    devices.setdefault("", torch.device("cpu"))
    return lambda name: next(devices[path] for path in _ancestors(name) if path in devices)


def _own_values(
    model: nn.Module, slots: list[Slot], device_for: Callable[[str], torch.device]
) -> dict[Slot, torch.Tensor]:
    """For the slots that the bundle does not fill."""
    lacking = collections.defaultdict(list)
    for slot in slots:
        if slot.tensor.is_meta:
            lacking[slot.module].append(slot)
    computed: dict[Slot, torch.Tensor] = {}
    for group in lacking.values():
        with torch.inference_mode(False):  # It would not count writes to tensors.
            computed |= _compute(model, group)
    made: dict[int, torch.Tensor] = {}
    for slot in slots:
        old = slot.tensor
        if id(old) not in made:
            data = computed.get(slot, old).detach().to(device_for(slot.name))
            made[id(old)] = standing_for(old, data, requires_grad=old.requires_grad)
    return {slot: made[id(slot.tensor)] for slot in slots}


def _compute(model: nn.Module, slots: list[Slot]) -> dict[Slot, torch.Tensor]:
    """Has one module's initializer fill buffers that are on the meta device. Changes nothing."""
    module, path = slots[0].module, slots[0].name.rpartition(".")[0]
    originals = {slot: slot.tensor for slot in slots_of(module)}
    try:
        for slot, tensor in originals.items():  # Or real weights would be initialized too.
            if not tensor.is_meta:
                slot.put(standing_for(tensor, tensor.detach().to("meta"), requires_grad=False))
        for slot in slots:
            slot.put(torch.zeros_like(slot.tensor, device="cpu"))
        blanks = {slot: (slot.tensor, slot.tensor._version) for slot in slots}

        def unfilled() -> list[str]:
            return [
                slot.name
                for slot, (blank, version) in blanks.items()
                if slot.tensor.is_meta or (slot.tensor is blank and blank._version == version)
            ]

        with torch.no_grad(), torch.device("cpu"):
            for initialize in _initializers(model, path):
                initialize(module)
                if not unfilled():
                    return {slot: slot.tensor for slot in slots}
        raise LayoutMismatchError(
            f"the model's {some(unfilled())} is on the meta device, the bundle lacks it, and no "
            "reset_parameters() computes it; build the model under gpumemd.torch.meta_parameters()"
        )
    finally:
        for slot, tensor in originals.items():
            slot.put(tensor)


def _initializers(model: nn.Module, path: str) -> Iterator[Callable[[nn.Module], object]]:
    """What may initialize the module at `path`: transformers' hook, then PyTorch's convention."""
    for ancestor in _ancestors(f"{path}."):
        owner = model.get_submodule(ancestor)
        if hasattr(owner, "base_model_prefix") and (hook := getattr(owner, "_init_weights", None)):
            yield hook
            break
    if reset := getattr(type(model.get_submodule(path)), "reset_parameters", None):
        yield reset


def _ancestors(name: str) -> Iterator[str]:
    """The paths of the modules around a name, from the nearest to the model's, which is empty."""
    while name:
        name = name.rpartition(".")[0]
        yield name
