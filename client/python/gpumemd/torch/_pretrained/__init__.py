"""A model by its name: the library builds it, and the daemon holds its weights.

This never imitates a library's loader. It calls the library, and for the length of that call
replaces the one step that reads weights, so the result is exactly the library's own.
"""

import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ..._client import Client
from ..._connect import connect
from ..._errors import InvalidArgumentError, UnsupportedError
from ..._info import DeviceInfo
from .._devices import daemon_device
from .._guard import run_of
from .._slots import state_slots
from .._weights import choose
from .request import Request
from .weights import PretrainedWeights

_ANY_DEVICE = ("auto", "balanced", "balanced_low_0", "sequential")


def from_pretrained(
    source: str | os.PathLike[str],
    cls: Any = None,
    *,
    client: Client | None = None,
    device: str | int | torch.device | None = None,
    private: Iterable[str] = (),
    **options: Any,
) -> Any:
    """What `cls.from_pretrained(source, **options)` gives, on weights that all workers share.

    It works for transformers, diffusers, sentence-transformers, timm and PEFT. `weights_of` gives
    the model's weights, to sleep and wake.

    Args:
        source: A folder, or else a bundle that was loaded from one, or else an id on the hub.
        cls: By default the class that the model's files name. It may be a tokenizer's too.
        client: By default one from `connect()`, which lives as long as the model.
        device: As PyTorch names it. By default a named bundle's, or the daemon's default device. A
            `device_map` of one device means the same.
        private: Names, or patterns such as "lm_head.*", of tensors to take writable copies of,
            which stay as they are when the model wakes to another version.
        options: Go to the library: `dtype`, `revision`, `subfolder`, `variant`, `token` and so on.
    """
    if cls is not None and not hasattr(cls, "__name__"):
        raise TypeError(f"the second argument is a class, such as AutoModel, and not {cls!r}")
    client = client or connect()
    client._connection.expect_local()
    target = _choose_device(client, device, options.pop("device_map", None))
    request = Request(client, os.fspath(source), cls, target, options)
    loaded = request.load()
    try:
        _make_private(loaded.modules, private)
    except BaseException:
        loaded.session.cache.undo()
        raise
    if loaded.session.parts:
        PretrainedWeights(request, loaded)
    if loaded.folders and not isinstance(loaded.model, dict):
        weakref.finalize(loaded.model, loaded.folders.clear)
    return loaded.result


def _choose_device(client: Client, device: Any, device_map: Any) -> DeviceInfo | None:
    mapped = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    wanted = [each for each in (device, *mapped) if each is not None and each not in _ANY_DEVICE]
    if "disk" in wanted:
        raise UnsupportedError("shared weights cannot be offloaded to disk")
    try:
        devices = [
            torch.device("cuda", d) if isinstance(d, int) else torch.device(d) for d in wanted
        ]
    except RuntimeError as error:
        raise InvalidArgumentError(f"the device is not one of PyTorch's: {error}") from None
    found = {known.id: known for known in (daemon_device(client, each) for each in set(devices))}
    if len(found) > 1:
        raise UnsupportedError(
            f"from_pretrained puts a model on one device, not on {' and '.join(sorted(found))}; "
            "for several, use attach_or_build"
        )
    return next(iter(found.values()), None)


def _make_private(modules: dict[str, torch.nn.Module], patterns: Iterable[str]) -> None:
    tensors = {
        prefix + slot.name: slot.tensor
        for prefix, module in (modules if patterns else {}).items()
        for slot in state_slots(module)
    }
    for name in choose(patterns, tensors):
        if (run := run_of(tensors[name])) is not None:
            run.copy()
            run.is_private = True
