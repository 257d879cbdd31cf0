"""Publishing copies of a model that is being trained."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import weakref
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import nn

from .. import _publish
from .._bundle import Bundle
from .._client import Client
from .._data import identity
from .._errors import InvalidArgumentError, LayoutMismatchError, UnknownBundleError, some
from .._info import ABSENT, BundleInfo
from .._publish import Durable
from . import _checkpoints
from ._devices import daemon_device
from ._slots import NON_PERSISTENT, tensors_of
from ._staging import Arrangement, staged
from ._storage import PLAIN_FLOATS, check_viewable, layout_of, tensor_in, torch_dtype

_Model: TypeAlias = nn.Module | Mapping[str, torch.Tensor]
_ORDINARY = (torch.Tensor, nn.Parameter)

_templates: weakref.WeakKeyDictionary[Client, dict[str, _Template]] = weakref.WeakKeyDictionary()


def push(
    client: Client,
    name: str,
    model: nn.Module | Mapping[str, torch.Tensor],
    *,
    device: str | None = None,
    metadata: Mapping[str, str] | None = None,
    durable: Durable = True,
) -> BundleInfo:
    """Publishes a copy of a model or state dict, and leaves it, its gradients and its mode alone.

    The copy has the names, dtypes, layout, files and metadata of the name's current version, so
    that followers can `wake` into it. Tensors of that version that the model lacks are carried
    over. A restart of the daemon is waited for, up to the client's `reconnect_timeout`; if it loses
    the name, the copy is laid out as this client's last.

    Args:
        device: The daemon's name for where a new name goes. By default the model's device.
        metadata: Added to the current version's.
        durable: As for `Client.publish`. A trainer that pushes often passes False.

    Raises:
        LayoutMismatchError: The current version has another config, or no place for one of the
            model's tensors.
        InvalidArgumentError: The name follows another daemon's.
    """
    while isinstance(model, nn.Module) and (inner := _wrapped(model)) is not None:
        model = inner
    if not isinstance(model, nn.Module | Mapping):
        raise TypeError(f"push takes a module or a state dict, not a {type(model).__name__}")
    connection = client._connection
    connection.expect_local()
    templates = _templates.setdefault(client, {})

    def attempt() -> BundleInfo:
        template = _choose_template(client, name, model, device, templates.get(name))
        tensors = template.fill(name, model)
        for gpu in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(gpu)  # An optimizer may have stepped on another stream.
        merged = {**template.metadata, **(metadata or {})}
        with staged(client, template.arrangement, tensors) as copies:
            info = client.publish(
                name, copies, metadata=merged, files=template.files, durable=durable
            )
        template.version, template.metadata = info.version, merged
        template.model_key, template.daemon = _key_of(model), client.info.instance
        templates[name] = template
        return info

    return connection.recovering(attempt)


@dataclasses.dataclass
class _Template:
    """What a push keeps from the version before: everything but the model's values."""

    arrangement: Arrangement
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    version: int = ABSENT
    daemon: str = ""
    """The instance that has `version`."""
    model_key: object = None
    """Identifies the model that was last pushed, without keeping it alive."""
    unsaved: frozenset[str] = frozenset()
    """Tensors of the model that checkpoints of the same class and config leave out."""
    trace: _checkpoints.Trace | None = None
    """How transformers loads it, if it is a checkpoint for the model."""
    carried: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    """Tensors of the version that the model lacks."""

    def tensors_of(self, model: _Model) -> dict[str, torch.Tensor]:
        """The model's tensors, by the names that they have in such a version."""
        places = self.arrangement.places
        if self.trace is None or not _checkpoints.is_transformers_model(model):
            has_extras = any(name.startswith(NON_PERSISTENT) for name in places)
            return tensors_of(model, non_persistent=has_extras)
        assert isinstance(model, nn.Module)
        if not self.trace.converted:
            return {self.trace.sources.get(name, name): t for name, t in tensors_of(model).items()}
        saved, prefix = _checkpoints.as_saved(model, self.trace), f"{model.base_model_prefix}."

        def stored(name: str) -> str:
            spellings = (name, name.removeprefix(prefix), prefix + name)
            return next((each for each in spellings if each in places), name)

        return {stored(name): tensor for name, tensor in saved.items()}

    def fill(self, name: str, model: _Model) -> dict[str, torch.Tensor]:
        """A tensor for each place. Raises unless the model fits."""
        offered, places = self.tensors_of(model), self.arrangement.places
        tensors = self.carried | offered
        if not offered:
            raise InvalidArgumentError("the model has no tensors")
        if unplaced := [key for key in offered if key not in places and key not in self.unsaved]:
            tied = {identity(tensor) for key, tensor in offered.items() if key in places}
            needed = (key for key in unplaced if not key.startswith(NON_PERSISTENT))
            if faults := [key for key in needed if identity(offered[key]) not in tied]:
                raise _mismatch(name, f"it has no {some(faults)}")
        if lacking := [key for key in places if key not in tensors]:
            raise _mismatch(name, f"the model has no {some(lacking)}")
        for key, (_, wanted) in places.items():
            tensor, dtype = tensors[key], torch_dtype(wanted.dtype)
            if type(tensor) in _ORDINARY and (tensor.dtype, tensor.shape) == (dtype, wanted.shape):
                continue
            own = layout_of(key, tensor)
            if own.shape != wanted.shape or not (
                tensor.dtype == dtype or {tensor.dtype, dtype} <= PLAIN_FLOATS
            ):
                raise _mismatch(name, f"its {key!r} is {wanted}, and the model's is {own}")
        for key, other in self.arrangement.aliases:
            if key in offered and other not in offered:
                tensors[other] = offered[key]
            elif key in offered and not _are_equal(offered[key], offered[other]):
                raise _mismatch(name, f"it ties {key!r} to {other!r}, and the model does not")
        return tensors


def _choose_template(
    client: Client, name: str, model: _Model, device: str | None, last: _Template | None
) -> _Template:
    version = _publish.current_version(client._connection, name)
    if last and version == last.version and last.model_key == _key_of(model):
        return last
    if last and version == ABSENT and last.daemon != client.info.instance:  # A restart lost it.
        with contextlib.suppress(LayoutMismatchError):
            last.fill(name, model)
            return last
    with contextlib.suppress(UnknownBundleError), client.open(name) as current:
        return _template_like(client, current, model, device)
    return _first_template(client, model, device)


def _template_like(client: Client, current: Bundle, model: _Model, device: str | None) -> _Template:
    if current.info.follows:
        raise InvalidArgumentError(
            f"{current.info.name!r} follows {current.info.source_path}, and a push would end that; "
            "push to that daemon, or unpublish the name first"
        )
    for name, tensor in current.items():
        check_viewable(name, tensor._layout, 0)
    template = _Template(
        Arrangement.of(current),
        {key: value for key, value in current.metadata.items() if not key.startswith("gpumemd.")},
        {path: current.read_file(path) for path in current.files},
    )
    if _checkpoints.is_transformers_model(model) and _checkpoints.is_checkpoint(current):
        stored = _checkpoints.meta_tensors(current)
        template.trace = _checkpoints.trace_loading(model, stored, casts=False)
    offered = template.tensors_of(model)
    if _checkpoints.is_transformers_model(model) and (config := template.files.get("config.json")):
        if setting := _checkpoints.find_other_setting(model, config):
            raise _mismatch(current.info.name, f"its config has another {setting!r}")
        is_same_class = json.loads(config).get("architectures") == [type(model).__name__]
        if is_same_class and (lacking := frozenset(offered.keys() - current.keys())):
            template.unsaved = lacking & _checkpoints.own_names(model)
    for name in current.keys() - offered.keys():
        layout = current[name]._layout
        span = torch.empty(len(layout.span), dtype=torch.uint8)
        current[name].buffer.download(offset=layout.span.start, out=span.numpy())
        template.carried[name] = tensor_in(span.untyped_storage(), layout, layout.span.start)
    if current.info.moved and offered:  # Followers map it on its original device.
        home = device or daemon_device(client, next(iter(offered.values())).device).id
        template.arrangement.buffers = [(home, size) for _, size in template.arrangement.buffers]
    return template


def _first_template(client: Client, model: _Model, device: str | None) -> _Template:
    """A transformers model becomes what loading its saved folder would give."""
    is_whole = _checkpoints.is_transformers_model(model)
    tensors = _checkpoints.as_saved(model) if is_whole else tensors_of(model, non_persistent=True)
    for name, tensor in tensors.items():
        layout_of(name, tensor)
    homes = {tensor.device for tensor in tensors.values()}
    devices = {home: device or daemon_device(client, home).id for home in homes}
    template = _Template(Arrangement.packing(tensors, devices))
    if is_whole:
        stored = {name: torch.empty_like(t, device="meta") for name, t in tensors.items()}
        template.trace = _checkpoints.trace_loading(model, stored, casts=False)
        template.files, template.metadata = _checkpoints.config_files(model), {"format": "pt"}
    return template


def _key_of(model: _Model) -> object:
    return weakref.ref(model) if isinstance(model, nn.Module) else tuple(model)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return identity(first) == identity(second) or first.equal(second)


def _wrapped(model: nn.Module) -> nn.Module | None:
    """The model inside a wrapper of PyTorch's, if this is one."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return model.module
    return model._modules.get("_orig_mod")  # Of torch.compile.


def _mismatch(name: str, fault: str) -> LayoutMismatchError:
    return LayoutMismatchError(
        f"the model does not fit the current version of {name!r}: {fault}. For a model of another "
        "structure, unpublish the name first, or push to another"
    )
