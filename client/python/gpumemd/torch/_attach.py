"""Giving a model a bundle's tensors in place of its own."""

import re
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from .._bundle import Bundle
from .._errors import LayoutMismatchError, some
from . import _checkpoints
from ._buffers import own_values
from ._guard import plain_type, replacement_for, run_of
from ._mapped import MappedBundle
from ._slots import NON_PERSISTENT, Slot, slots_of
from ._storage import PLAIN_FLOATS
from ._weights import Weights, choose


def attach(
    model: nn.Module, bundle: Bundle, *, private: Iterable[str] = (), strict: bool = True
) -> Weights:
    """Makes `model`, usually built on the meta device, run on the bundle's memory.

    The model takes the bundle's devices and floating-point precision, is put in evaluation mode,
    and needs no gradients for what is shared. Weights that are tied in it stay tied, and need to be
    in the bundle only once. For a transformers model, its own loader matches the names, and it gets
    the checkpoint's generation config. Non-persistent buffers become the process's own: copied from
    the bundle if `publish` made it, and otherwise computed by the model.

    Args:
        private: As for `state_dict`, by the model's names.
        strict: Without it, a tensor that the bundle lacks keeps its values, if it has any.

    Raises:
        LayoutMismatchError: A tensor is missing, has another shape or kind of dtype, or would have
            to be converted. The model is as it was.
    """
    slots = list(slots_of(model))
    sources = _match(model, slots, bundle)
    own = [slot for slot in slots if slot not in sources]
    if missing := [s.name for s in own if s.persistent and (strict or s.tensor.is_meta)]:
        raise LayoutMismatchError(f"{bundle.info.name!r} lacks the model's {some(missing)}")
    chosen = choose(private, {slot.name for slot in slots})
    copied = {source for slot, source in sources.items() if slot.name in chosen}

    mapped = MappedBundle(bundle, copied)
    found = {slot: mapped.tensors[source] for slot, source in sources.items()}
    _check_fit(bundle, found)
    added = _added_attributes(model, bundle, set(sources.values()))
    values = _shared_values(found)
    values |= own_values(model, own, values)
    if _checkpoints.is_transformers_model(model):
        _checkpoints.take_generation_config(model, bundle)
    for slot, value in values.items():
        slot.put(value)
    for name, (module, key) in added.items():
        setattr(module, key, mapped.tensors[name])

    weights = Weights([mapped], mapped.tensors)
    used = set(sources.values())
    weights.unused = tuple(name for name in weights if name not in used)
    weights._bind(model.eval())
    return weights


def _match(model: nn.Module, slots: list[Slot], bundle: Bundle) -> dict[Slot, str]:
    """The bundle's name for each slot that it can fill."""
    exact = all(slot.name in bundle for slot in slots if slot.persistent)
    traced: dict[str, str] = {}
    if _checkpoints.is_transformers_model(model) and (
        _checkpoints.is_checkpoint(bundle) or not exact
    ):
        trace = _checkpoints.trace_loading(model, _checkpoints.meta_tensors(bundle), casts=True)
        if trace.converted:
            raise LayoutMismatchError(
                f"transformers converts {some(trace.converted)} as it loads {bundle.info.name!r}, "
                "which attach cannot; use gpumemd.torch.from_pretrained"
            )
        traced = trace.sources
    prefix = getattr(model, "base_model_prefix", "")
    sources = {}
    for slot in slots:
        names = _spellings(slot.name, prefix) if slot.persistent else [slot.published_name]
        if source := traced.get(slot.name) or next((n for n in names if n in bundle), None):
            sources[slot] = source
    if not traced and _checkpoints.is_checkpoint(bundle):
        _check_precision(bundle, sources)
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
        same_kind = new.dtype == old.dtype or {new.dtype, old.dtype} <= PLAIN_FLOATS
        if new.shape != old.shape or not same_kind:
            raise LayoutMismatchError(
                f"the model's {slot.name!r} is {old.dtype} {list(old.shape)}, "
                f"but in {bundle.info.name!r} it is {new.dtype} {list(new.shape)}"
            )


def _check_precision(bundle: Bundle, sources: dict[Slot, str]) -> None:
    """Parameters that the model has in one dtype must get one, as operators do not mix them."""
    first: dict[torch.dtype, str] = {}
    for slot, source in sources.items():
        if isinstance(old := slot.tensor, nn.Parameter) and old.dtype in PLAIN_FLOATS:
            other = first.setdefault(old.dtype, source)
            if bundle[source].dtype != bundle[other].dtype:
                raise LayoutMismatchError(
                    f"in {bundle.info.name!r}, {source!r} is {bundle[source].dtype.name} and "
                    f"{other!r} is {bundle[other].dtype.name}, but the model has both in one "
                    "dtype; build it with those dtypes, or cast them in attach_or_build's build"
                )


def _added_attributes(
    model: nn.Module, bundle: Bundle, used: set[str]
) -> dict[str, tuple[nn.Module, str]]:
    """Where the tensors go that the publisher's model was given after it had been constructed."""
    modules = dict(model.named_modules(remove_duplicate=False))
    added = {}
    for name in bundle:
        attribute, in_container, _ = name.removeprefix(NON_PERSISTENT).partition("[")
        path, _, key = attribute.rpartition(".")
        if name.startswith(NON_PERSISTENT) and name not in used and path in modules:
            if in_container:
                raise LayoutMismatchError(
                    f"the publisher's model had {name.removeprefix(NON_PERSISTENT)!r}, and this "
                    "one does not; give it a tensor there, with any values"
                )
            added[name] = modules[path], key
    return added


def _shared_values(found: dict[Slot, torch.Tensor]) -> dict[Slot, torch.Tensor]:
    """Slots that show the same elements get one object, which is what tied means."""
    made: dict[object, torch.Tensor] = {}
    values = {}
    for slot, new in found.items():
        old = slot.tensor
        storage = new.untyped_storage()
        key = (plain_type(old), storage, new.storage_offset(), new.dtype, new.shape, new.stride())
        if key not in made:
            trainable = old.requires_grad and run_of(new) is None and new.numel() > 0
            made[key] = replacement_for(old, new, requires_grad=trainable)
        values[slot] = made[key]
    return values
