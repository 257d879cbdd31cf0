"""PyTorch, CuPy, JAX and the driver itself, on a real GPU."""

import ctypes
import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from support import MIB, Program, run

import gpumemd
from gpumemd import CopyLayout, Mode

pytestmark = [
    pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs an NVIDIA GPU"),
    pytest.mark.gpumemd(backend="cuda"),
]

SLOW_KERNEL_CYCLES = 400_000_000

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_pytorch_writes_cupy_sees_it_and_tcp_downloads_it(daemon, remote):
    for package in ("torch", "cupy"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    prelude = """
        client = gpumemd.connect()
        values = gpumemd.Tensor(client.retain(sys.argv[1]), np.int32, (1 << 20,))
    """
    writer = f"""{prelude}
        import torch
        tensor = torch.from_dlpack(values.map(writable=True))
        source = torch.arange(1 << 20, dtype=torch.int32, device="cuda")
        input()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep({SLOW_KERNEL_CYCLES})
            tensor.copy_(source)
        client.synchronize()
        print("written")
        input()
    """
    reader = f"""{prelude}
        import cupy
        array = cupy.from_dlpack(values.map())
        print(array.get().max())
        input()
        print((array.get() == np.arange(1 << 20)).all())
    """
    buffer = remote.allocate(4 * MIB)
    with (
        Program(writer, buffer.handle, address=daemon.address) as pytorch,
        Program(reader, buffer.handle, address=daemon.address) as cupy,
    ):
        assert cupy.read() == "0"
        pytorch.tell()
        assert pytorch.read() == "written"
        assert buffer.download() == np.arange(MIB, dtype=np.int32).tobytes()
        for program in (pytorch, cupy):
            program.tell()
        assert (pytorch.finish(), cupy.finish()) == ("", "True")


def test_pytorch_and_cupy_take_the_memory_itself(client, torch, cupy):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    transposed = gpumemd.Tensor(client.upload(values), np.float32, (4, 3), strides=(1, 4))
    writable, read_only = transposed.map(writable=True), transposed.map()
    for take, mapping in [
        (torch.from_dlpack, writable),
        (torch.from_dlpack, read_only),
        (lambda mapping: torch.as_tensor(mapping, device="cuda"), writable),
        (cupy.from_dlpack, read_only),
        (cupy.asarray, read_only),
    ]:
        taken = take(mapping)
        assert taken.__cuda_array_interface__["data"][0] == mapping.data_ptr
        assert taken.tolist() == values.T.tolist()
    assert torch.from_dlpack(client.allocate(0).map()).shape == (0,)


def test_jax_takes_the_memory_itself_and_gives_its_own(client):
    jnp = pytest.importorskip("jax.numpy")
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    client.publish("b", {"x": jnp.asarray(values)})
    mapping = client.open("b")["x"].map()
    client.unpublish("b")
    array = jnp.from_dlpack(mapping)
    assert array.unsafe_buffer_pointer() == mapping.data_ptr
    assert (np.asarray(array) == values).all()


def test_tensors_of_any_kind_are_published_with_their_values(client, torch, cupy):
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = {
        "cpu": grid.T,
        "cuda": grid.cuda()[:, ::2],
        "gradient": grid.cuda().requires_grad_(),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "bfloat16": grid.cuda().bfloat16(),
        "float8": grid.to(torch.float8_e4m3fn),
        "pinned": grid.pin_memory(),
        "0-d": torch.tensor(True),
        "empty": torch.empty(0, 2),
    }
    backwards = cupy.asarray(grid.numpy())[::-1, 1::2]
    client.publish("b", {**tensors, "cupy": backwards})
    bundle = client.open("b")
    client.unpublish("b")
    mappings = bundle.map()
    for name, tensor in tensors.items():
        mapped = torch.from_dlpack(mappings[name])
        assert (mapped.dtype, mapped.shape) == (tensor.dtype, tensor.shape), name
        assert mapped.tolist() == tensor.resolve_conj().tolist(), name
    assert bundle["cupy"].numpy().tolist() == backwards.tolist()
    assert client.upload(grid).download(out=torch.empty(3, 4)).equal(grid)


def test_publish_waits_for_a_slow_kernel(client, remote, torch):
    buffer = client.allocate(MIB)
    tensor = torch.from_dlpack(buffer.map(writable=True))
    tensor.fill_(1)  # Loads the kernel, which could itself wait.
    torch.cuda._sleep(SLOW_KERNEL_CYCLES)
    tensor.fill_(5)
    assert not torch.cuda.current_stream().query()
    client.publish("b", {"x": buffer}, copy=True)
    assert (remote.open("b")["x"].numpy() == 5).all()
    client.unpublish("b")


def test_unmapping_waits_for_a_slow_kernel(client, torch):
    buffer = client.allocate(MIB)
    with buffer.map(writable=True) as mapping:
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        torch.from_dlpack(mapping).fill_(5)
    assert buffer.download() == b"\x05" * MIB


def test_a_mapping_that_is_dropped_during_a_capture_ruins_nothing(client, torch):
    buffer = client.allocate(MIB)
    written = torch.from_dlpack(buffer.map(writable=True))
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        counter += 1
    torch.cuda.synchronize()
    torch.cuda._sleep(SLOW_KERNEL_CYCLES)
    written.fill_(5)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        counter += 1
        del written
        (lease,) = client.list_leases()
        graph.capture_end()
    assert not any(lease.mapped_bytes.values())
    assert buffer.download() == b"\x05" * MIB
    graph.replay()
    assert counter.item() == 2


def test_a_cuda_tensor_is_uploaded_on_the_gpu(client, torch):
    tensor = torch.zeros((4096, 1024), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        tensor.uniform_()
        uploaded = [client.upload_tensor(each) for each in (tensor, tensor.T)]
    assert client.usage().staging_bytes == 0
    assert (uploaded[0].numpy() == tensor.cpu().numpy()).all()
    assert (uploaded[1].numpy() == tensor.cpu().numpy().T).all()


def test_as_tensor_takes_a_default_mapping(client, torch):
    mapping = client.upload_tensor(np.arange(4, dtype=np.float32)).map()
    tensor = torch.as_tensor(mapping, device="cuda")
    assert (tensor.data_ptr(), tensor.tolist()) == (mapping.data_ptr, [0, 1, 2, 3])


def test_a_consumers_stream_comes_after_the_daemons_work(client, torch):
    buffer = client.allocate(1024 * MIB)
    mapping = buffer.map()
    batch = gpumemd.Batch()
    for value in range(256):
        batch.memset(buffer, value)
    with torch.cuda.stream(torch.cuda.Stream()):
        client.run(batch)
        assert torch.from_dlpack(mapping)[-1].item() == 255


def test_a_tensor_outlives_its_buffer_and_client(daemon, torch):
    with gpumemd.connect(daemon.address) as client, client.upload(b"\x01\x02") as buffer:
        tensor = torch.from_dlpack(buffer.map())
    del client, buffer
    assert tensor.tolist() == [1, 2]


@pytest.mark.parametrize("visible", [True, False])
def test_visibility_is_a_matter_of_uuids(daemon, client, visible):
    source = """
        client = gpumemd.connect()
        try:
            print(client.upload(client.upload(b"seen").map()).download().decode())
        except gpumemd.UnknownDeviceError as error:
            print(error)
    """
    uuid = client.list_devices()[0].uuid
    environment = {"CUDA_VISIBLE_DEVICES": uuid if visible else ""}
    output = run(source, address=daemon.address, environment=environment)
    assert output == "seen" if visible else uuid in output


@pytest.mark.gpumemd(environment={"CUDA_CACHE_DISABLE": "1"})
@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_kernels_that_the_driver_has_just_compiled_copy_correctly(client, width):
    values = np.random.default_rng(0).integers(256, size=(512, 768, width), dtype=np.uint8)
    source = client.upload(values)
    for expected, modes in [
        (values.swapaxes(0, 1), [Mode(768, 1), Mode(512, 768)]),
        (values[:, ::2], [Mode(512, 768), Mode(384, 2)]),
    ]:
        rows, columns, _ = expected.shape
        dense = CopyLayout(width, [Mode(rows, columns), Mode(columns, 1)], ["cuda"])
        destination = client.allocate(expected.size)
        with client.create_copy_plan(dense, CopyLayout(width, modes, ["cuda"])) as plan:
            plan.run([destination], [source])
        assert destination.download() == expected.tobytes()


def test_a_mapping_gives_the_dma_buf_that_a_network_card_registers(client, cupy):
    gpu_supports_dma_buf, as_dma_buf = 124, 1
    cuda, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    mapping = client.allocate(4 * MIB).map()
    assert cupy.from_dlpack(mapping).sum() == 0  # Also makes a context current.
    cuda.cuDeviceGetAttribute(ctypes.byref(answer), gpu_supports_dma_buf, mapping.cuda_device)
    if not answer.value:
        pytest.skip("this NVIDIA GPU has no dma-buf")
    pointer, size, flags = (ctypes.c_uint64(n) for n in (mapping.data_ptr, 4 * MIB, 0))
    export = cuda.cuMemGetHandleForAddressRange
    assert export(ctypes.byref(answer), pointer, size, as_dma_buf, flags) == 0
    assert os.lseek(answer.value, 0, os.SEEK_END) == 4 * MIB
    os.close(answer.value)
