"""The few calls of the CUDA driver that a client needs. It is loaded on first use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from ._errors import DeviceError, OutOfMemoryError, UnknownDeviceError, UnsupportedError

_OUT_OF_MEMORY = 2
_NO_DEVICE = 100
_LEGACY_STREAM = 1
_POSIX_FILE_DESCRIPTOR = 1
_LOCATION_DEVICE = 1
_COMPUTE_MODE = 20
_EXCLUSIVE_PROCESS = 3
_ACCESS_READ, _ACCESS_READ_WRITE = 1, 3

# Each function with the CUDA version of the signature that we call, and its parameters. The version
# matters: newer drivers have other signatures under the same names.
_FUNCTIONS: dict[str, tuple[int, list[Any]]] = {
    "cuInit": (2000, [c_uint]),
    "cuGetErrorName": (6000, [c_int, c_void_p]),
    "cuDeviceGetCount": (2000, [c_void_p]),
    "cuDeviceGet": (2000, [c_void_p, c_int]),
    "cuDeviceGetAttribute": (2000, [c_void_p, c_int, c_int]),
    "cuDeviceGetName": (2000, [c_void_p, c_int, c_int]),
    "cuDeviceGetUuid": (11040, [c_void_p, c_int]),
    "cuDevicePrimaryCtxRetain": (7000, [c_void_p, c_int]),
    "cuCtxPushCurrent": (4000, [c_void_p]),
    "cuCtxPopCurrent": (4000, [c_void_p]),
    "cuCtxSynchronize": (2000, []),
    "cuMemImportFromShareableHandle": (10020, [c_void_p, c_void_p, c_int]),
    "cuMemRelease": (10020, [c_uint64]),
    "cuMemAddressReserve": (10020, [c_void_p, c_size_t, c_size_t, c_uint64, c_uint64]),
    "cuMemAddressFree": (10020, [c_uint64, c_size_t]),
    "cuMemMap": (10020, [c_uint64, c_size_t, c_size_t, c_uint64, c_uint64]),
    "cuMemUnmap": (10020, [c_uint64, c_size_t]),
    "cuMemSetAccess": (10020, [c_uint64, c_size_t, c_void_p, c_size_t]),
    "cuMemcpyAsync": (4000, [c_uint64, c_uint64, c_size_t, c_void_p]),
}


class _Driver:
    def __init__(self) -> None:
        try:
            lookup = ctypes.CDLL("libcuda.so.1").cuGetProcAddress
        except (OSError, AttributeError) as error:
            raise UnsupportedError(
                f"GPU memory cannot be reached without the CUDA driver: {error}"
            ) from None
        lookup.argtypes = [c_char_p, c_void_p, c_int, c_uint64]
        self._functions = {}
        for name, (version, parameters) in _FUNCTIONS.items():
            address = c_void_p()
            # An unknown name gives success and a null pointer.
            if lookup(name.encode(), byref(address), version, _LEGACY_STREAM) or not address.value:
                raise UnsupportedError(f"the CUDA driver is too old: it lacks {name}")
            self._functions[name] = ctypes.CFUNCTYPE(c_int, *parameters)(address.value)

        self.uuids: list[str] = []
        """Of the visible GPUs, by ordinal."""
        if self._functions["cuInit"](0) != _NO_DEVICE:
            self.call("cuInit", 0)
            count = self.get("cuDeviceGetCount", c_int)
            self.uuids = [self._uuid(ordinal) for ordinal in range(count)]

    def call(self, name: str, *arguments: object) -> None:
        if result := self._functions[name](*arguments):
            text = c_char_p()
            self._functions["cuGetErrorName"](result, byref(text))
            cause = text.value.decode() if text.value else f"CUDA error {result}"
            kind = OutOfMemoryError if result == _OUT_OF_MEMORY else DeviceError
            raise kind(f"{name} failed in this process with {cause}")

    def get(self, name: str, kind: Any, *arguments: object) -> int:
        """Calls a function whose first parameter receives a number."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return int(result.value)

    def _uuid(self, ordinal: int) -> str:
        """As nvidia-smi prints it. A GPU that does not answer has none, and hides no other."""
        raw, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
        try:
            device = self.get("cuDeviceGet", c_int, ordinal)
            self.call("cuDeviceGetUuid", raw, device)
            self.call("cuDeviceGetName", name, len(name) - 1, device)
        except DeviceError:
            return ""
        # No attribute tells a MIG instance, but its name does.
        return f"{'MIG' if b' MIG ' in name.value else 'GPU'}-{uuid.UUID(bytes=raw.raw)}"


class Gpu:
    """A GPU's primary context, the one that frameworks use. It is kept until the process ends."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._driver = _driver()
        self.uuid = self._driver.uuids[ordinal]
        self._device = self._driver.get("cuDeviceGet", c_int, ordinal)
        try:
            self._context = self._driver.get("cuDevicePrimaryCtxRetain", c_void_p, self._device)
        except DeviceError as error:
            mode = self._driver.get("cuDeviceGetAttribute", c_int, _COMPUTE_MODE, self._device)
            if mode != _EXCLUSIVE_PROCESS:
                raise
            raise DeviceError(
                f"this process cannot use {self.uuid}: it is in exclusive compute mode, and "
                f"another process, such as the daemon, has its context: {error}; run `nvidia-smi "
                "--compute-mode=DEFAULT` as root, or share the GPU through MPS"
            ) from None

    def synchronize(self) -> None:
        """Waits for this process's work on the GPU."""
        with self._current():
            self._driver.call("cuCtxSynchronize")

    def import_memory(self, descriptor: int) -> int:
        """The driver's handle for an exported block."""
        with self._current():
            return self._driver.get(
                "cuMemImportFromShareableHandle", c_uint64, descriptor, _POSIX_FILE_DESCRIPTOR
            )

    def release_memory(self, memory: int) -> None:
        with self._current():
            self._driver.call("cuMemRelease", memory)

    def reserve(self, size: int) -> int:
        """Addresses with no memory behind them."""
        with self._current():
            return self._driver.get("cuMemAddressReserve", c_uint64, size, 0, 0, 0)

    def free(self, address: int, size: int) -> None:
        with self._current():
            self._driver.call("cuMemAddressFree", address, size)

    def map(self, address: int, size: int, memory: int, *, writable: bool) -> None:
        access = _ACCESS_READ_WRITE if writable else _ACCESS_READ
        with self._current(), contextlib.ExitStack() as undo:
            self._driver.call("cuMemMap", address, size, 0, memory, 0)
            undo.callback(self._driver.call, "cuMemUnmap", address, size)
            grant = (c_int * 3)(_LOCATION_DEVICE, self._device, access)  # A CUmemAccessDesc.
            self._driver.call("cuMemSetAccess", address, size, grant, 1)
            undo.pop_all()

    def unmap(self, address: int, size: int) -> None:
        """No kernel may still use the memory."""
        with self._current():
            self._driver.call("cuMemUnmap", address, size)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copies between any two addresses, after the work of the legacy default stream."""
        with self._current():
            self._driver.call("cuMemcpyAsync", destination, source, size, None)
            self._driver.call("cuCtxSynchronize")

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._driver.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.call("cuCtxPopCurrent", byref(c_void_p()))


_driver = functools.cache(_Driver)
_gpus: dict[int, Gpu] = {}


def gpu_at(ordinal: int) -> Gpu:
    return _gpus.get(ordinal) or _gpus.setdefault(ordinal, Gpu(ordinal))


def same_uuid(name: str, device_uuid: str) -> bool:
    """In either case, and with or without the prefix. "GPU-" and "MIG-" are alike."""
    name, device_uuid = (text.lower().replace("mig-", "gpu-") for text in (name, device_uuid))
    return name in (device_uuid, device_uuid[4:])


def find_gpu(device: str, device_uuid: str) -> Gpu:
    """This process's view of the daemon's `device`, whose ordinal may be another here."""
    visible = _driver().uuids
    for ordinal, found in enumerate(visible):
        if same_uuid(device_uuid, found):
            return gpu_at(ordinal)
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    raise UnknownDeviceError(
        f"the memory is on {device_uuid} (the daemon's {device}), which this process cannot "
        f"see; it sees {', '.join(filter(None, visible)) or 'no GPU'}"
        + ("" if setting is None else f", with CUDA_VISIBLE_DEVICES={setting!r}")
    )


def gpus_in_use() -> list[Gpu]:
    """Those that this library has touched. Never loads the driver."""
    return list(_gpus.values())
