"""Keeps PyTorch from writing to the daemon's memory, and from reading it while it is unmapped.

Either would kill the process or its CUDA context. A guarded tensor's class overrides the methods
that write, which first take a private copy, and those that make views, which are guarded in turn.
Operators see an ordinary tensor, so kernels cost what they did.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import nn
from torch._functorch import config as compiler_config
from torch.multiprocessing.reductions import reduce_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._errors import UnknownHandleError
from ._storage import repoint

_DATA = torch.Tensor.data
_forbid_access = torch._C._set_storage_data_ptr_access_error_msg
# None in older releases of PyTorch.
_allow_access = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)
_RUN = "_gpumemd_run"  # Set on storages, since libraries copy a tensor's attributes.


class SharedRun:
    """The tensors that show one storage in the daemon's memory. They are copied together."""

    __slots__ = ("_awake", "_is_asleep", "_storage", "_tensors", "copied", "is_private", "name")

    def __init__(self, name: str, storage: torch.UntypedStorage) -> None:
        self.name = name
        self.copied = False
        self.is_private = False
        """The user asked for the copy, and knows that it does not follow new versions."""
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor]
        self._tensors = weakref.WeakValueDictionary()
        self._storage = weakref.ref(storage)
        self._is_asleep = False
        # While there is a stand-in: the storage, and each tensor's view of it by the tensor's id.
        self._awake: tuple[torch.UntypedStorage, dict[int, torch.Tensor]] | None = None
        setattr(storage, _RUN, self)

    def add(self, tensor: torch.Tensor) -> None:
        self._tensors[id(tensor)] = tensor

    def copy(self) -> None:
        """Puts a writable copy behind the tensors."""
        if self._is_asleep:
            raise UnknownHandleError(self._asleep_message())
        if tensors := self._members():
            _repoint_all(tensors, tensors[0].untyped_storage().clone())
            for tensor in tensors:
                unguard(tensor)
            self.copied = True

    def sleep(self) -> None:
        """Makes the tensors' storage raise when its address is asked for."""
        if self._is_asleep or (storage := self._storage()) is None:
            return
        if not _allow_access:
            storage = self._swap_in_stand_in(storage)
        _forbid_access(storage._cdata, self._asleep_message())
        self._is_asleep = True

    def wake(self) -> None:
        if not self._is_asleep or (storage := self._storage()) is None:
            return
        if _allow_access:
            _allow_access(storage._cdata)
        else:
            self._swap_out_stand_in(storage)
        self._is_asleep = False

    def _swap_in_stand_in(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Moves the tensors to a throwaway storage, where PyTorch cannot allow access again."""
        tensors = self._members()
        delattr(storage, _RUN)  # The two would keep each other alive.
        stand_in = storage[0 : storage.nbytes()]
        setattr(stand_in, _RUN, self)
        self._awake = storage, {id(tensor): _DATA.__get__(tensor) for tensor in tensors}
        _repoint_all(tensors, stand_in)
        return stand_in

    def _swap_out_stand_in(self, storage: torch.UntypedStorage) -> None:
        assert self._awake is not None
        setattr(storage, _RUN, self)
        for tensor in self._members():
            # Making views again would take a tenth of a large model's wake.
            view = self._awake[1].get(id(tensor))
            if view is not None and _geometry(view) == _geometry(tensor):
                _DATA.__set__(tensor, view)
            else:
                repoint(tensor, tensor, storage)
        self._awake = None

    def _members(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._tensors.values() if run_of(tensor) is self]

    def _asleep_message(self) -> str:
        return (
            f"the tensor {self.name!r} is asleep; call wake() on its gpumemd weights, or use() them"
        )


def run_of(tensor: torch.Tensor) -> SharedRun | None:
    """None unless the tensor shows the daemon's memory."""
    if not torch._C._has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), _RUN, None)


def guard(tensor: torch.Tensor) -> torch.Tensor:
    """Guards the tensor itself if it shows the daemon's memory, and returns it."""
    if (run := run_of(tensor)) is not None:
        run.add(tensor)
        if type(tensor) is nn.Parameter:
            tensor._is_param = True  # How PyTorch marks parameters of other classes.
        if not isinstance(tensor, _Guarded):
            tensor.__class__ = _guarded_type(plain_type(tensor))
    return tensor


def share(tensor: torch.Tensor, shared: torch.Tensor) -> None:
    """Makes `tensor` itself show the elements of `shared`, and guards it."""
    repoint(tensor, shared)
    guard(tensor)


def guard_module(module: nn.Module) -> None:
    """Guards against the operators that write to a module's own tensors in its forward pass."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        make_private(module.weight)
    is_shared = (isinstance(buffer, _Guarded) for buffer in module._buffers.values())
    if any(is_shared) and _before_forward not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_before_forward, prepend=True)


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def make_private(tensor: torch.Tensor) -> None:
    if (run := run_of(tensor)) is not None:
        run.add(tensor)  # Compiled code makes views that the run has not seen.
        run.copy()


def plain_type(tensor: torch.Tensor) -> type:
    """The class that the tensor would have if it were not guarded."""
    if isinstance(tensor, SharedTensor):
        return nn.Parameter if "_is_param" in vars(tensor) else torch.Tensor  # type: ignore[no-any-return]
    return type(tensor).__bases__[1] if isinstance(tensor, _Guarded) else type(tensor)


def replacement_for(old: torch.Tensor, data: torch.Tensor, *, requires_grad: bool) -> torch.Tensor:
    """`data` with the class and attributes of `old`: a parameter if that is one."""
    return guard(_plain_stand_in(old, data, requires_grad))


class _Guarded:
    """A mixin for tensor classes. `_add_methods` adds most of its methods."""

    __slots__ = ()

    @property
    def data(self: Any) -> torch.Tensor:
        return self.detach() if torch.compiler.is_compiling() else guard(_DATA.__get__(self))

    @data.setter
    def data(self: Any, value: torch.Tensor) -> None:
        _DATA.__set__(self, value)
        if run_of(guard(self)) is None:
            unguard(self)

    @property
    def T(self: Any) -> torch.Tensor:
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self: Any) -> torch.Tensor:
        return self.transpose(-2, -1)

    def detach(self: Any) -> torch.Tensor:
        detached = super().detach()  # type: ignore[misc]
        # This is how code gets a parameter to write to, so the compiler must see the class too.
        return (
            detached.as_subclass(SharedTensor) if torch.compiler.is_compiling() else guard(detached)
        )

    def numpy(self: Any, *, force: bool = False) -> Any:
        array = torch.Tensor.numpy(self, force=force)
        array.flags.writeable = not self.is_cpu
        return array

    def __deepcopy__(self: Any, memo: dict[int, object]) -> Any:
        return copy.deepcopy(_plain_stand_in(self, self, self.requires_grad), memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _plain_stand_in(self, self, self.requires_grad).__reduce_ex__(protocol)


class SharedTensor(_Guarded, torch.Tensor):  # type: ignore[misc]
    """A tensor or parameter in the daemon's memory. A write makes it an ordinary, private one."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Libraries call a parameter's class to make its replacement."""
        return nn.Parameter(data, requires_grad)


@functools.cache
def _guarded_type(plain: type) -> type:
    guarded: type = SharedTensor
    if plain not in (torch.Tensor, nn.Parameter):
        guarded = type(plain.__name__, (_Guarded, plain), {"__module__": plain.__module__})
    # Sending a tensor to another process would move its storage, for all that show it.
    ForkingPickler.register(guarded, lambda tensor: reduce_tensor(copy.deepcopy(tensor)))
    return guarded


def unguard(tensor: torch.Tensor) -> None:
    """Gives the tensor its own class back. It still sleeps with its run."""
    tensor.__class__ = plain = plain_type(tensor)
    if plain is nn.Parameter:
        vars(tensor).pop("_is_param", None)


def _plain_stand_in(old: torch.Tensor, data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    new = torch.Tensor._make_subclass(plain_type(old), data, requires_grad)
    vars(new).update(vars(old))
    unguard(new)
    return new


def _geometry(tensor: torch.Tensor) -> object:
    return (
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.is_inference(),
    )


def _repoint_all(tensors: list[torch.Tensor], storage: torch.UntypedStorage) -> None:
    for tensor in tensors:
        repoint(tensor, tensor, storage)


def _guard_views(views: Any) -> Any:
    if not torch.compiler.is_compiling():
        for view in views if isinstance(views, tuple | list) else (views,):
            guard(view)
    return views


def _writing(name: str) -> Callable[..., Any]:
    def write(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        make_private(self)
        unguard(self)
        return getattr(self, name)(*args, **kwargs)

    return torch._disable_dynamo(write)  # type: ignore[no-any-return]


def _viewing(name: str) -> Callable[..., Any]:
    def view(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _guard_views(getattr(super(_Guarded, self), name)(*args, **kwargs))

    return view


def _before_forward(module: nn.Module, _: object) -> None:
    """In training, operators such as batch_norm update buffers."""
    if module.training:
        for buffer in module._buffers.values():
            if isinstance(buffer, _Guarded):
                make_private(buffer)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Optimizers write through fused operators."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, _Guarded) and parameter.grad is not None:  # type: ignore[attr-defined]
                make_private(parameter)


def _add_methods() -> None:
    harmless = "as_strided detach rename requires_grad set squeeze swapaxes swapdims t transpose"
    operators = "add and floordiv lshift mod mul or pow rshift sub truediv xor"
    views = """__getitem__ as_strided chunk diagonal expand expand_as flatten movedim narrow
        permute ravel reshape reshape_as select split squeeze swapaxes swapdims t tensor_split
        transpose unbind unflatten unfold unsqueeze view view_as"""
    writes = {name for name in dir(torch.Tensor) if name[0] != "_" and name[-1] == "_"}
    writes -= {f"{name}_" for name in (*harmless.split(), "unsqueeze")}
    for name in (*writes, "__setitem__", *(f"__i{name}__" for name in operators.split())):
        setattr(_Guarded, name, _writing(name))
    for name in views.split():
        setattr(_Guarded, name, _viewing(name))


_add_methods()
register_optimizer_step_pre_hook(_before_step)
if torch.__version__ < (2, 16) and hasattr(compiler_config, "check_custom_op_aliasing"):
    # That check, which only warns, fails there for any subclass of Tensor.
    compiler_config.check_custom_op_aliasing = False
