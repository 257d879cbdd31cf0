"""Values for the tensors of a model that a bundle does not have."""

import collections
from collections.abc import Callable, Iterator

import torch
from torch import nn

from .._errors import LayoutMismatchError, some
from ._guard import replacement_for
from ._slots import Slot, slots_of


def own_values(
    model: nn.Module, slots: list[Slot], shared: dict[Slot, torch.Tensor]
) -> dict[Slot, torch.Tensor]:
    """For `slots`, each on the device of the `shared` values around it."""
    device_for = _device_finder(shared)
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
            made[id(old)] = replacement_for(old, data, requires_grad=old.requires_grad)
    return {slot: made[id(slot.tensor)] for slot in slots}


def _device_finder(values: dict[Slot, torch.Tensor]) -> Callable[[str], torch.device]:
    """Gives for a slot's name the device of the weights that are nearest to it in the model."""
    devices: dict[str, torch.device] = {}
    for slot, value in values.items():
        for path in _ancestors(slot.name):
            devices.setdefault(path, value.device)
    devices.setdefault("", torch.device("cpu"))
    return lambda name: next(devices[path] for path in _ancestors(name) if path in devices)


def _compute(model: nn.Module, slots: list[Slot]) -> dict[Slot, torch.Tensor]:
    """Has one module's initializer fill buffers that are on the meta device. Changes nothing."""
    module, path = slots[0].module, slots[0].name.partition("[")[0].rpartition(".")[0]
    originals = {slot: slot.tensor for slot in slots_of(module)}
    try:
        for slot, tensor in originals.items():  # Or real weights would be initialized too.
            if not tensor.is_meta:
                slot.put(replacement_for(tensor, tensor.detach().to("meta"), requires_grad=False))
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
