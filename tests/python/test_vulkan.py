"""The client of a daemon whose GPU is lavapipe, under the validation layers."""

import contextlib
import gc
import os
from pathlib import Path

import numpy as np
import pytest
from fake_gpu import DRIVER, environment_for
from support import MIB, ROOT, open_descriptors, random_bytes, wait_until

import gpumemd
from gpumemd import BusyError, Tier, UnknownHandleError, UnsupportedError
from gpumemd.testing import Daemon

MANIFESTS = Path("/usr/share/vulkan/icd.d")


@contextlib.contextmanager
def vulkan_daemon(**options):
    if not (Path(os.environ["GPUMEMD_BINARY"]).parents[1] / "faulty_vulkan").exists():
        pytest.skip("this build has no Vulkan backend")
    manifests = [MANIFESTS / "lvp_icd.json", MANIFESTS / f"lvp_icd.{os.uname().machine}.json"]
    if (manifest := next(filter(Path.exists, manifests), None)) is None:
        pytest.skip("lavapipe is not installed")
    environment = {
        "VK_DRIVER_FILES": str(manifest),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_SETTINGS_PATH": str(ROOT / "tests/vulkan"),
    }
    with Daemon(backend="vulkan", environment=environment, **options) as daemon:
        yield daemon
        assert daemon.stop() == 0, daemon.log()


@pytest.fixture(scope="module")
def daemon():
    with vulkan_daemon() as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with daemon.connect() as client:
        yield client
        for bundle in client.list():
            client.unpublish(bundle.name)


def can_publish(client, tensor):
    """Not while it has a writable mapping."""
    try:
        client.publish("x", {"t": tensor})
    except BusyError:
        return False
    return True


def test_an_export_says_where_the_buffer_lies(client):
    buffer = client.allocate(4 * MIB)
    with buffer.view(offset=1000, size=MIB).export_to_vulkan() as memory:
        [allocation] = memory.allocations
        assert (allocation.size, allocation.offset, allocation.length) == (4 * MIB, 1000, MIB)
        assert not os.get_inheritable(allocation.descriptor)
        gpu = client.list_devices()[0]
        assert (memory.device.id, memory.device.uuid) == ("vulkan:0", gpu.uuid)
        assert memory.device.driver_uuid == gpu.driver_uuid != ""


@pytest.mark.parametrize("ending", ["release", "with", "collection"])
def test_an_export_that_ends_leaves_no_descriptor_and_no_mapping(client, daemon, ending):
    tensor = client.allocate_tensor(5, np.uint8)
    tensor.buffer.export_to_vulkan().release()  # The connection for descriptors stays.
    gc.collect()
    ours, daemons = open_descriptors(), open_descriptors(daemon.pid)

    memory = tensor.buffer.export_to_vulkan(writable=True)
    assert open_descriptors() > ours
    assert not can_publish(client, tensor)
    if ending == "release":
        memory.release()
    elif ending == "with":
        with memory:
            pass
    else:
        memory.cycle, memory = memory, None
        gc.collect()
    wait_until(lambda: open_descriptors() <= ours and open_descriptors(daemon.pid) <= daemons)
    wait_until(lambda: can_publish(client, tensor))


def test_a_released_export_shows_no_descriptor(client):
    memory = client.upload(b"bytes").export_to_vulkan()
    for _ in range(2):
        memory.release()
        with pytest.raises(UnknownHandleError, match="released"):
            _ = memory.allocations


def test_an_export_holds_the_memory_of_a_released_buffer(client):
    wait_until(lambda: client.usage().used_bytes == 0)
    with client.allocate(4 * MIB) as buffer:
        memory = buffer.export_to_vulkan()
    assert client.usage().used_bytes == 4 * MIB
    memory.release()
    wait_until(lambda: client.usage().used_bytes == 0)


def test_what_cannot_be_exported_is_refused_with_the_cause(client, daemon):
    with pytest.raises(UnsupportedError, match="cpu:0, which is no Vulkan device; map it"):
        client.allocate(8, device="cpu").export_to_vulkan()
    with pytest.raises(gpumemd.ReadOnlyError):
        client.allocate(8).view(read_only=True).export_to_vulkan(writable=True)
    with gpumemd.connect(daemon.tcp_address) as remote, pytest.raises(gpumemd.NotLocalError):
        remote.allocate(8).export_to_vulkan()


def test_only_host_memory_is_mapped(client):
    values = np.arange(1000, dtype=np.float32)
    client.publish("x", {"t": values})
    with client.open("x") as bundle:
        for thing in (bundle, bundle["t"], client.upload(b"bytes")):
            with pytest.raises(UnsupportedError, match=r"vulkan:0 cannot be mapped.*export"):
                thing.map()
    client.move("x", "cpu")
    with client.open("x") as bundle, bundle.map() as mapping:
        assert np.array_equal(mapping["t"].numpy(), values)


def test_pytorch_shares_only_host_memory(client):
    torch = pytest.importorskip("torch")
    shared = pytest.importorskip("gpumemd.torch")
    model = torch.nn.Linear(8, 8)
    expected = model.weight.detach().clone()
    with pytest.raises(UnsupportedError, match="vulkan:0 cannot be mapped"):
        shared.publish(client, "x", model, device="vulkan")
    assert torch.equal(model.weight, expected)
    assert not client.list()

    with pytest.raises(UnsupportedError, match="vulkan:0 cannot be mapped"):
        shared.push(client, "x", model, device="vulkan")
    client.publish("x", {name: value.numpy() for name, value in model.state_dict().items()})
    with client.open("x") as bundle, pytest.raises(UnsupportedError, match="cannot be mapped"):
        shared.attach(torch.nn.Linear(8, 8), bundle)

    shared.publish(client, "y", model, device="cpu").release()
    attached = torch.nn.Linear(8, 8)
    with client.open("y") as bundle, shared.attach(attached, bundle):
        assert torch.equal(attached.weight, expected)


def test_a_state_folder_passes_between_cuda_and_vulkan(tmp_path):
    if not DRIVER.exists():
        pytest.skip("the fake CUDA driver was not built")
    arguments = [f"--state-dir={tmp_path}/state"]
    cuda = {"backend": "cuda", "environment": environment_for(tmp_path / "control", 1)}
    values = np.random.default_rng(0).normal(0, 0.02, MIB // 4).astype(np.float16)
    tensors = {"packs": values, "noise": np.frombuffer(random_bytes(1001), np.uint8)}

    def check(client, name, device):
        assert client.describe_bundle(name).bundle.tier == Tier.DISK
        with client.open(name) as bundle:
            assert {tensor.buffer.device for tensor in bundle.values()} == {device}
            assert all(np.array_equal(bundle[key].numpy(), tensors[key]) for key in tensors)

    with Daemon(arguments=arguments, **cuda) as daemon, daemon.connect() as client:
        client.publish("from cuda", tensors)
    with vulkan_daemon(arguments=arguments) as daemon, daemon.connect() as client:
        check(client, "from cuda", "vulkan:0")
        client.publish("from vulkan", tensors)
        assert client.digest("from vulkan") == client.digest("from cuda")
    with Daemon(arguments=arguments, **cuda) as daemon, daemon.connect() as client:
        check(client, "from vulkan", "cuda:0")
