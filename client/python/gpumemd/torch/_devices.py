"""Between PyTorch's devices and the daemon's, whose ordinals may differ."""

import contextlib

import torch

from .. import _core
from .._client import Client
from .._errors import UnknownDeviceError
from .._info import DeviceInfo


def daemon_device(client: Client, device: torch.device) -> DeviceInfo:
    devices = client.list_devices()
    if device.type == "cpu":
        return next(known for known in devices if known.is_cpu)
    if device.type == "cuda" and (gpus := [known for known in devices if not known.is_cpu]):
        index = torch.cuda.current_device() if device.index is None else device.index
        for gpu in gpus:
            with contextlib.suppress(UnknownDeviceError):
                if _core.find_gpu(gpu.id, gpu.uuid) == index:
                    return gpu
    names = ", ".join(known.id for known in devices)
    raise UnknownDeviceError(f"the daemon lacks this process's {device}; it has {names}")


def torch_device(device: DeviceInfo) -> torch.device:
    if device.is_cpu:
        return torch.device("cpu")
    return torch.device("cuda", _core.find_gpu(device.id, device.uuid))
