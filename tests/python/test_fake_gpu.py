"""GPU mappings, against a driver that needs no GPU and ends any process that misuses it."""

import os
import textwrap
from pathlib import Path

import pytest
from fake_gpu import DRIVER, HELD_VALUE, environment_for
from support import MIB, run

import gpumemd
from gpumemd.testing import Daemon

pytestmark = pytest.mark.skipif(not DRIVER.exists(), reason="the fake CUDA driver was not built")


@pytest.fixture
def daemon(tmp_path):
    """Has only the third of three GPUs."""
    environment = environment_for(tmp_path / "daemon")
    with Daemon(backend="cuda", arguments=["--devices=2"], environment=environment) as daemon:
        yield daemon
        daemon.assert_nothing_in_use()


@pytest.fixture
def run_on_gpu(daemon, tmp_path):
    def run_on_gpu(source, *arguments, device_count=3):
        environment = environment_for(tmp_path / "client", device_count)
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        )
        prelude = "import fake_gpu, threading, concurrent.futures\nclient = gpumemd.connect()\n"
        # The fake would take the contexts that a client keeps to its end for leaks.
        program = prelude + textwrap.dedent(source) + "\nos._exit(0)"
        return run(program, *arguments, address=daemon.address, environment=environment)

    return run_on_gpu


def test_the_gpu_is_found_by_uuid_and_described_to_consumers(run_on_gpu):
    source = """
        from gpumemd._dlpack import borrow
        buffer = client.allocate(64)
        mapping = gpumemd.Tensor(buffer, "int16", (2, 3), strides=(1, 2), offset=4).map()
        assert (mapping.cuda_device, mapping.__dlpack_device__()) == (2, (2, 2))
        assert mapping.__cuda_array_interface__ == {
            "version": 3, "data": (mapping.data_ptr, False), "typestr": "<i2",
            "shape": (2, 3), "strides": (2, 4), "stream": None,
        }
        bfloat = gpumemd.Tensor(buffer, gpumemd.Dtype.BF16, (4,)).map(writable=True)
        for exported in (mapping, bfloat, client.allocate(0).map()):
            seen = borrow(exported)
            assert (seen.memory.address, seen.layout.shape) == (exported.data_ptr, exported.shape)
            print(seen.gpu, seen.layout.dtype.name)
    """
    assert run_on_gpu(source).splitlines() == ["2 I16", "2 BF16", "2 U8"]


@pytest.mark.parametrize("device_count", [0, 2])
def test_a_gpu_that_the_client_cannot_see_is_named(run_on_gpu, device_count):
    source = """
        with client.allocate(1) as buffer:
            try:
                buffer.map()
            except gpumemd.UnknownDeviceError as error:
                print(client.list_devices()[0].uuid in str(error))
        print(client.usage().used_bytes)
    """
    assert run_on_gpu(source, device_count=device_count).split() == ["True", "0"]


def test_the_callers_context_stays_as_it_was(run_on_gpu):
    source = """
        buffer = client.allocate(1)
        buffer.map().release()
        print(fake_gpu.get("cuCtxGetCurrent").value)
        own = fake_gpu.use_device(0)
        with buffer.map():
            client.synchronize()
        print(fake_gpu.get("cuCtxGetCurrent").value == own)
    """
    assert run_on_gpu(source).split() == ["None", "True"]


@pytest.mark.parametrize(
    "call", ["client.synchronize()", "mapping.release()", "client.publish('b', {})"]
)
def test_the_processes_own_kernels_are_waited_for(daemon, run_on_gpu, call):
    source = """
        mapping = client.retain(sys.argv[1]).map(writable=True)
        fake_gpu.start_held_kernel(mapping)
        waiting = concurrent.futures.ThreadPoolExecutor().submit(lambda: eval(sys.argv[2]))
        assert concurrent.futures.wait([waiting], timeout=0.2).not_done
        fake_gpu.control().let_go()
        waiting.result()
    """
    with gpumemd.connect(daemon.tcp_address) as remote, remote.allocate(MIB) as buffer:
        run_on_gpu(source, buffer.handle, call)
        assert buffer.download() == bytes([HELD_VALUE]) * MIB


def test_ctrl_c_interrupts_the_wait_for_a_kernel(run_on_gpu):
    source = """
        import signal
        mapping = client.allocate(1).map(writable=True)
        fake_gpu.start_held_kernel(mapping)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            client.synchronize()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_on_gpu(source) == "interrupted"


def test_an_export_waits_for_the_daemons_work_unless_told_not_to(run_on_gpu, tmp_path):
    source = """
        daemon = fake_gpu.Control(sys.argv[1])
        buffer = client.allocate(1)
        mapping = buffer.map()
        exports = lambda: mapping.__dlpack__(stream=5), lambda: mapping.__cuda_array_interface__
        for export in exports:
            daemon.hold()
            buffer.memset(fake_gpu.HELD_VALUE)
            mapping.__dlpack__(stream=-1)
            waiting = concurrent.futures.ThreadPoolExecutor().submit(export)
            print(bool(concurrent.futures.wait([waiting], timeout=0.2).not_done))
            daemon.let_go()
            waiting.result()
    """
    assert run_on_gpu(source, tmp_path / "daemon").split() == ["True", "True"]


def test_gpu_mappings_leave_no_descriptors_behind(run_on_gpu):
    source = """
        buffer = client.allocate(1)
        buffer.map().release()
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(500):
            buffer.map().release()
        print(len(os.listdir("/proc/self/fd")) - before)
    """
    assert run_on_gpu(source) == "0"


def test_a_bundle_sleeps_on_the_host_and_wakes_at_its_addresses(run_on_gpu):
    source = """
        client.publish("b", {"pad": bytes(5), "x": b"one"})
        mapping = client.open("b").map()
        address = mapping["x"].data_ptr
        mapping.unmap()
        client.move("b", "cpu")
        print(client.usage().devices["cuda:2"].used_bytes)
        try:
            mapping.remap()
        except gpumemd.LayoutMismatchError as error:
            print("move it back" in str(error))
        client.move("b")
        mapping.remap()
        print(fake_gpu.read(2, address, 3).decode())
        client.publish("b", {"pad": bytes(5), "x": b"two"})
        mapping.remap()
        print(fake_gpu.read(2, address, 3).decode())
        client.unpublish("b")
        mapping.release()
        print(client.usage().used_bytes)
    """
    assert run_on_gpu(source).split() == ["0", "True", "one", "two", "0"]


@pytest.mark.parametrize("drop", ["mapping.release()", "del mapping; client.usage()"])
def test_a_mapping_that_goes_during_a_capture_waits_for_kernels_and_ruins_nothing(run_on_gpu, drop):
    source = f"""
        mapping = client.allocate(1).map(writable=True)
        fake_gpu.start_held_kernel(mapping)
        threading.Timer(0.2, fake_gpu.control().let_go).start()
        with fake_gpu.capturing():
            {drop}
            client.allocate(1).map().release()
        print(client.usage().used_bytes)
    """
    assert run_on_gpu(source) == "0"


def test_a_tensor_on_the_gpu_is_uploaded_without_passing_through_the_host(run_on_gpu):
    source = """
        from gpumemd import _regions
        values = np.arange(2 << 20, dtype=np.int32)
        with gpumemd.connect(shared_memory=False) as other:
            tensor = other.upload_tensor(values).map()
        transferred = lambda: client.usage().tenants["default"].transferred_bytes["shared_upload"]
        buffer = client.allocate(values.nbytes + 4)
        for _ in range(2):
            buffer.upload(tensor, offset=4)
            print(buffer.download() == bytes(4) + values.tobytes(), transferred() // values.nbytes)
            buffer.memset(0)
            # What is mapped might overlap its target. Now it passes for another library's memory.
            _regions._regions.clear()
        client.publish("b", {"x": tensor})
        print((client.open("b")["x"].numpy() == values).all(), transferred() // values.nbytes)
        client.unpublish("b")
    """
    assert run_on_gpu(source).splitlines() == ["True 1"] * 3
