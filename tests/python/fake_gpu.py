"""For programs that run against tests/fake_cuda: its controls, and a kernel that waits."""

import contextlib
import ctypes
import functools
import mmap
import os
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

HELD_VALUE = 0x77
DRIVER = Path(__file__).parents[2] / "build/release/fake_cuda"


class Control:
    """The leading fields of fake_cuda::Control."""

    def __init__(self, path, *, device_count=None):
        """With `device_count`, makes the file."""
        if device_count is not None:
            Path(path).write_bytes(bytes(mmap.PAGESIZE))
        with Path(path).open("r+b") as file:
            self._fields = memoryview(mmap.mmap(file.fileno(), 0)).cast("i")
        if device_count is not None:
            self._fields[0] = device_count
            self.let_go()

    def hold(self):
        """Stops streams at any memset of HELD_VALUE."""
        self._fields[1] = HELD_VALUE

    def let_go(self):
        self._fields[1] = -1


def call(name, *arguments):
    address = c_void_p()
    lookup = ctypes.CDLL("libcuda.so.1").cuGetProcAddress
    assert lookup(name.encode(), byref(address), VERSIONS[name], c_uint64(1)) == 0
    assert ctypes.CFUNCTYPE(ctypes.c_int)(address.value)(*arguments) == 0


VERSIONS = {
    "cuCtxGetCurrent": 4000,
    "cuCtxPushCurrent": 4000,
    "cuDevicePrimaryCtxRetain": 7000,
    "cuInit": 2000,
    "cuMemHostRegister": 6050,
    "cuMemHostUnregister": 4000,
    "cuMemcpyAsync": 4000,
    "cuMemsetD8Async": 3020,
    "cuStreamBeginCapture": 10010,
    "cuStreamCreate": 2000,
    "cuStreamEndCapture": 10000,
    "cuStreamSynchronize": 2000,
}


def get(name, *arguments):
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result


def use_device(ordinal):
    call("cuInit", 0)
    context = get("cuDevicePrimaryCtxRetain", ordinal)
    call("cuCtxPushCurrent", context)
    return context.value


def read(ordinal, address, size):
    use_device(ordinal)
    stream, out = get("cuStreamCreate", 1), ctypes.create_string_buffer(size)
    call("cuMemHostRegister", out, c_size_t(size), 1)
    call("cuMemcpyAsync", out, c_uint64(address), c_size_t(size), stream)
    call("cuStreamSynchronize", stream)
    call("cuMemHostUnregister", out)
    return out.raw


@functools.cache
def control():
    return Control(os.environ["FAKE_CUDA_CONTROL"])


def start_held_kernel(mapping):
    """Fills the mapping with HELD_VALUE once the control lets go."""
    use_device(mapping.cuda_device)
    control().hold()
    stream = get("cuStreamCreate", 1)
    call(
        "cuMemsetD8Async", c_uint64(mapping.data_ptr), HELD_VALUE, c_size_t(mapping.nbytes), stream
    )


@contextlib.contextmanager
def capturing():
    """Fails if the block ruins the capture of a graph."""
    stream = get("cuStreamCreate", 1)
    call("cuStreamBeginCapture", stream, 0)
    yield
    call("cuStreamEndCapture", stream, byref(c_void_p()))


def environment_for(control_path, device_count=3):
    """What makes a program load the fake driver, with new controls."""
    Control(control_path, device_count=device_count)
    return {"LD_LIBRARY_PATH": str(DRIVER), "FAKE_CUDA_CONTROL": str(control_path)}
