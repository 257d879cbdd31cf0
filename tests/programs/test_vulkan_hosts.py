"""Hosts whose GPUs Vulkan shows. tests/vulkan/faulty_loader.cc makes them out of lavapipe."""

import contextlib
import os
import re
import shutil

import pytest
from control import Control
from peer_hosts import changed, make_network
from programs import BIN, GIB, MIB, Daemon, Stub, eventually, fails, lavapipe_environment
from secured import HEALTH, SERVING, tenant, write_tenants
from test_gpu_hosts import DRIVER_MISMATCH, NO_GPU, GpuHost, device_ids, with_mounts
from test_peer_deltas import share_sent
from test_plans import counting, layout, request, shards
from tiered_host import DEVICE, DISK, HOST, publish, read, save, tiers, weights

import gpumemd

OUT_OF_DEVICE_MEMORY, INITIALIZATION_FAILED, DEVICE_LOST = -2, -3, -4
SKIP_THE_WORK = 5
NO_EXPORT = "discrete-VK_KHR_external_memory_fd"


class VulkanHost(GpuHost):
    """CUDA shows no GPU until a test gives its driver some."""

    def __init__(self, folder, stack):
        super().__init__(folder, stack)
        self.daemon, self.keeper, self.driver.device_count = None, "none", 0
        self.orders = folder / "orders"
        self.env |= lavapipe_environment() | {"FAULTY_VULKAN": str(self.orders)}
        self.env["LD_LIBRARY_PATH"] += f":{BIN.parent}/faulty_vulkan"
        self._manifest = self.env["VK_DRIVER_FILES"]

    def install(self, *gpus):
        """Each is a word of $FAULTY_VULKAN_GPUS, and a copy of lavapipe's manifest."""
        manifests = [f"{self.folder}/driver{index}.json" for index in range(len(gpus))]
        for manifest in manifests:
            shutil.copy(self._manifest, manifest)
        self.env["VK_DRIVER_FILES"] = ":".join(manifests) or f"{self.folder}/absent.json"
        self.env["FAULTY_VULKAN_GPUS"] = " ".join(gpus)
        return self

    def start(self, *flags, **options):
        self.stop()
        return super().start(f"--keeper={self.keeper}", *flags, **options)

    def serve(self, *flags, **options):
        return self.start("--backend=vulkan", *flags, **options)

    def stop(self):
        """A message of the validation layers would have made the status another."""
        if daemon := self.daemon:
            self.daemon = None
            assert daemon.stop() == 0, self.log

    def start_keeper(self):
        self.keeper = self.folder / "keeper"
        self.stack.enter_context(Daemon("--listen", self.keeper, program="gpumemd-keeper"))

    def fail(self, function, result, spared=0, times=1):
        (self.folder / "next").write_text(f"{function} {spared} {times} {result}")
        (self.folder / "next").rename(self.orders)


@pytest.fixture
def host(short_path):
    with contextlib.ExitStack() as stack:
        host = VulkanHost(short_path, stack)
        yield host
        host.stop()


@pytest.fixture
def network(request, short_path):
    yield from make_network(request, short_path)


def with_device_files(*names):
    """The validation layers write to /dev/stderr."""
    more = "".join(f"; touch /dev/{name}" for name in names)
    return with_mounts(f"{NO_GPU}; ln -s /proc/self/fd/2 /dev/stderr{more}")


def gpus(stub):
    devices = stub.ListDevices().devices
    return {device.id: device.name for device in devices if not device.id.startswith("cpu")}


def choice(stub):
    info = stub.GetInfo()
    return f"{info.backend}: {info.backend_reason}"


def transpose(stub, array, source_device, device):
    """The bytes that a plan leaves on `device`. "pinned" stands for pinned host memory."""

    def place(name):
        return {"device": "cpu", "pinned": True} if name == "pinned" else {"device": name}

    rows, columns = array.shape
    to = layout([(columns, rows), (rows, 1)], [place(device)["device"]])
    source = layout([(rows, columns), (columns, 1)], [place(source_device)["device"]])
    target = stub.Allocate(size_bytes=array.nbytes, **place(device)).buffer.handle
    stub.RunCopyPlan(
        plan=stub.CreateCopyPlan(**request(to, source, [1, 0])).plan,
        destination=shards(target),
        source=shards(stub.upload(array.tobytes(), **place(source_device))),
    )
    return stub.read(target)


def test_auto_prefers_cuda_and_then_vulkan_and_says_why(host):
    host.install("software", "integrated").driver.device_count = 1
    assert choice(host.start()) == "cuda: the CUDA driver shows 1 GPU(s)"
    host.stop()
    host.driver.device_count = 0
    stub = host.start(wrapper=with_device_files())
    assert gpus(stub) == {"vulkan:0": "integrated"}
    assert choice(stub).startswith("vulkan: Vulkan shows 1 GPU(s), and CUDA none: ")
    assert stub.GetInfo().backend_reason in host.log


@pytest.mark.parametrize(
    ("installed", "cause"),
    [
        ([], "Vulkan's loader finds no driver"),
        (["software"], "Vulkan shows only a software renderer"),
        (["discrete-old", "software"], "vulkan:0: the driver of discrete-old lacks Vulkan 1.2"),
    ],
    ids=["no driver", "software", "unusable"],
)
def test_auto_serves_host_memory_if_vulkan_has_no_usable_gpu(host, installed, cause):
    stub = host.install(*installed).start(wrapper=with_device_files())
    assert device_ids(stub) == ["cpu:0"]
    assert re.match(f"cpu: no GPU: .*CUDA.*; {cause}", choice(stub)), choice(stub)


def test_hiding_all_gpus_from_cuda_hides_them_from_auto_only(host):
    host.install("discrete").env["CUDA_VISIBLE_DEVICES"] = ""
    assert re.match("cpu: .*CUDA_VISIBLE_DEVICES hides all GPUs", choice(host.start()))
    assert choice(host.serve()) == "vulkan: asked for with --backend vulkan"


def test_it_does_not_start_without_the_vulkan_gpu_that_was_asked_for(host):
    assert "Vulkan's loader finds no driver" in host.install().refusal("--backend=vulkan")
    assert "lacks Vulkan 1.2" in host.install("discrete-old").refusal("--backend=vulkan")
    host.install("discrete", "discrete-old")
    assert "vulkan:1: the driver of" in host.refusal("--backend=vulkan", "--devices=1,0")
    assert "vulkan:2" in host.refusal("--backend=vulkan", "--devices=2")
    refusal = host.install("software").refusal("--devices=0", wrapper=with_device_files())
    assert "only a software renderer" in refusal


def test_a_host_without_the_loader_is_served_and_told(host):
    (host.folder / "libvulkan.so.1").touch()  # It hides the real one, and cannot be loaded.
    host.env["LD_LIBRARY_PATH"] = f"{host.folder}:{host.env['LD_LIBRARY_PATH']}"
    assert "cannot load Vulkan's loader" in host.refusal("--backend=vulkan")
    stub = host.start(wrapper=with_device_files())
    assert re.match("cpu: .*cannot load Vulkan's loader: .*libvulkan.so.1", choice(stub))


def test_an_nvidia_gpu_that_cuda_cannot_use_is_served_through_vulkan_or_not_at_all(host):
    given_one = with_device_files("nvidia0")
    refusal = host.install("integrated").refusal(wrapper=given_one)
    assert re.search("there is a GPU at /dev/nvidia0.*other makers.*--backend vulkan", refusal)
    host.install("discrete-nvidia")
    stub = host.start(wrapper=given_one)
    assert gpus(stub) == {"vulkan:0": "discrete-nvidia"}
    assert re.match("vulkan: .*CUDA_ERROR_NO_DEVICE", choice(stub))
    assert "cannot be mapped" in host.log
    host.stop()
    host.env["CUDA_VISIBLE_DEVICES"] = "7"
    assert "would not keep to CUDA_VISIBLE_DEVICES" in host.refusal(wrapper=given_one)
    del host.env["CUDA_VISIBLE_DEVICES"]
    host.driver.device_count, host.driver.init_error = 1, DRIVER_MISMATCH
    assert f"error {DRIVER_MISMATCH}" in host.refusal(wrapper=given_one)


def test_discrete_gpus_come_first_and_a_software_renderer_only_by_name(host):
    stub = host.install("software", "integrated", "discrete").serve()
    assert gpus(stub) == {"vulkan:0": "discrete", "vulkan:1": "integrated"}
    uuid = stub.ListDevices().devices[1].uuid
    stub = host.serve(f"--devices=2,{uuid}", "--cpu-memory=64MiB")
    assert list(gpus(stub).items()) == [("vulkan:2", "software"), ("vulkan:1", "integrated")]
    assert stub.ListDevices().devices[0].total_bytes == 64 * MIB
    assert stub.Allocate(size_bytes=1).buffer.device == "vulkan:2"


@pytest.mark.parametrize(
    ("first", "taken"),
    [("discrete", "discrete"), ("discrete-VK_KHR_push_descriptor", "discrete-twin")],
)
def test_a_gpu_with_two_drivers_is_served_once_by_the_first_that_can(host, first, taken):
    stub = host.install(first, "discrete-twin").serve()
    assert gpus(stub) == {"vulkan:0": taken}
    assert "left out" not in host.log


def test_unusable_gpus_are_left_out_and_named(host):
    host.install("discrete", "discrete-old", "discrete-VK_EXT_external_memory_host", "integrated")
    host.fail("vkCreateDevice", INITIALIZATION_FAILED)
    assert gpus(host.serve()) == {"vulkan:3": "integrated"}
    for report in (host.log, Control(host.address)("status").decode(), host.doctor("warning")):
        for index, cause in enumerate(["INITIALIZATION_FAILED", "Vulkan 1.2", "memory_host"]):
            assert re.search(f"left out vulkan:{index}: [^;\n]*{cause}", report), report


def test_doctor_finds_no_problem_with_a_sound_vulkan_gpu(host):
    host.install("discrete").serve()
    assert "kernels: vulkan:0 runs copy plans" in host.doctor("ok")
    assert host.doctor("problem") == ""


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_a_lost_gpu_fails_all_calls_and_ends_the_daemon_but_not_its_bundles(host, function):
    host.start_keeper()
    stub = host.install("discrete").serve()
    assert stub.publish("model", b"weights").kept
    handle = stub.upload(b"bytes")
    stub.Synchronize()
    host.fail(function, DEVICE_LOST)
    with fails("DEVICE_LOST", "VK_ERROR_DEVICE_LOST"):
        stub.Memset(handle=handle, wait=True)
    assert Stub(host.address, HEALTH).Check().status != SERVING
    with fails("DEVICE_LOST", "vulkan:0 is lost"):
        stub.Allocate(size_bytes=8, device="cpu")
    lost, host.daemon = host.daemon, None
    assert lost.process.wait(60) == 3
    assert "VK_ERROR_DEVICE_LOST" in host.log
    assert host.serve().contents("model") == {"t": b"weights"}


def test_work_that_a_reset_has_cancelled_gives_no_stale_bytes(host):
    stub = host.install("discrete").serve()
    handle = stub.upload(b"mine")
    stub.upload(b"left in staging")
    stub.Synchronize()
    host.fail("vkQueueSubmit", SKIP_THE_WORK)
    with fails("DEVICE_LOST", "without having run"):
        stub.read(handle)
    lost, host.daemon = host.daemon, None
    assert lost.process.wait(60) == 3


def test_an_idle_daemon_notices_a_lost_gpu(host):
    host.install("discrete").serve()
    host.fail("vkWaitForFences", DEVICE_LOST)
    lost, host.daemon = host.daemon, None
    assert lost.process.wait(60) == 3
    assert "vulkan:0 is lost" in host.log


def test_kept_memory_is_given_only_to_the_driver_that_made_it(host):
    host.start_keeper()
    assert host.install("discrete").serve().publish("model", b"weights").kept
    (stranded,) = host.install("discrete-upgraded").serve().GetUsage().stranded_bundles
    assert "a Vulkan driver that is not in use" in stranded.cause
    assert host.install("discrete").serve().contents("model") == {"t": b"weights"}


def test_a_state_folder_carries_a_bundle_over_to_another_driver(host):
    host.start_keeper()
    state = f"--state-dir={host.folder}/state"
    assert publish(host.install("discrete").serve(state), "model", weights(1)).kept
    stub = host.install("discrete-upgraded").serve(state)
    assert read(stub, "model") == weights(1)


def test_work_that_the_driver_has_no_memory_for_fails_alone(host):
    stub = host.install("discrete").serve()
    data = os.urandom(3 * MIB)
    source, target = stub.upload(data), stub.allocate(len(data))
    for size in (8, len(data)):  # The one is gathered, and the other submitted at once.
        stub.Synchronize()
        host.fail("vkQueueSubmit", OUT_OF_DEVICE_MEMORY)
        with fails("OUT_OF_MEMORY", "submitting work: VK_ERROR_OUT_OF_DEVICE_MEMORY"):
            stub.Copy(destination=target, source=source, size_bytes=size)
            stub.Synchronize()
        stub.Copy(destination=target, source=source, size_bytes=size, wait=True)
        assert stub.read(target) == data[:size].ljust(len(data), b"\0")


def test_memory_that_could_not_be_zeroed_is_never_read(host):
    stub = host.install("discrete").serve()
    stub.upload(b"keeps the block of small buffers")
    used = stub.used()
    for size in (1000, 4 * MIB):
        stub.Release(handle=stub.upload(b"\xff" * size))
    assert eventually(lambda: stub.used() == used)
    host.fail("vkQueueSubmit", OUT_OF_DEVICE_MEMORY, times=1000)
    small = stub.allocate(1000)  # Its zeroing is gathered, and so fails later.
    for action in (stub.Synchronize, lambda: stub.allocate(4 * MIB)):
        with fails("OUT_OF_MEMORY", "submitting work"):
            action()
    host.orders.unlink()
    with fails("OUT_OF_MEMORY", "submitting work"):
        stub.read(small)
    stub.Release(handle=small)
    for size in (1000, 4 * MIB):
        assert stub.read(stub.allocate(size)) == bytes(size)


def test_memory_that_the_driver_refuses_leaves_nothing_behind(host):
    stub = host.install("discrete").serve()
    before = stub.ListDevices().devices[0].free_bytes
    for segment in (0, 1):
        host.fail("vkAllocateMemory", OUT_OF_DEVICE_MEMORY, spared=segment, times=1000)
        for text in ("vulkan:0 is out of memory", "; vkAllocateMemory: VK_ERROR_OUT_OF_DEVICE"):
            with fails("OUT_OF_MEMORY", text):
                stub.allocate(GIB + 2 * MIB)
        assert stub.GetUsage().total.reserved_bytes == 0
        assert stub.ListDevices().devices[0].free_bytes == before
    host.fail("vkAllocateMemory", OUT_OF_DEVICE_MEMORY)  # One refusal costs only another try.
    assert stub.read(stub.allocate(8)) == bytes(8)


def test_the_drivers_budget_limits_allocations_and_makes_bundles_give_way(host):
    stub = host.install("discrete-budget").serve()
    assert stub.ListDevices().devices[0].free_bytes == 30 * MIB  # The shaders have one block.
    with fails("OUT_OF_MEMORY", "(34 MiB), free 31457280 (30 MiB)"):
        stub.allocate(34 * MIB)
    models = {name: weights(ord(name), 12 * MIB) for name in "abc"}
    for name, data in models.items():
        publish(stub, name, data)
    assert tiers(stub) == {"a": HOST, "b": DEVICE, "c": DEVICE}
    assert stub.ListDevices().devices[0].free_bytes == 6 * MIB
    assert read(stub, "a") == models["a"]
    assert tiers(stub) == {"a": DEVICE, "b": HOST, "c": DEVICE}


def test_a_gpu_that_cannot_export_says_so_wherever_that_matters(host):
    state = f"--state-dir={host.folder}/state"
    stub = host.install(NO_EXPORT).serve(state)
    assert not stub.ListDevices().devices[0].vmm_export
    assert re.search("cannot export the memory of vulkan:0.*--state-dir", host.doctor("warning"))
    with (
        gpumemd.connect(host.address) as client,
        pytest.raises(gpumemd.UnsupportedError, match="cannot export the memory of vulkan:0"),
    ):
        client.upload(b"bytes").export_to_vulkan()

    assert publish(stub, "model", weights(1)).durable
    assert read(host.serve(state), "model") == weights(1)


def test_a_state_folder_keeps_what_the_keeper_cannot_be_given(host):
    host.start_keeper()
    state = f"--state-dir={host.folder}/state"
    stub = host.install(NO_EXPORT).serve(state)
    assert publish(stub, "on the host", weights(2), device="cpu").kept
    assert publish(stub, "model", weights(3), device="cpu").kept
    assert "only with --state-dir" in host.log
    bundle = publish(stub, "model", weights(1))
    assert (bundle.kept, bundle.durable) == (False, True)
    stub = host.serve(state)
    assert tiers(stub) == {"model": DISK, "on the host": DEVICE}
    assert read(stub, "model") == weights(1)


def test_a_driver_that_cannot_pin_shared_memory_warns_and_moves_the_right_bytes(host):
    stub = host.install("discrete-amd").serve(f"--model-root={host.folder}")
    assert not stub.ListDevices().devices[0].pins_shared_memory
    assert "the driver of vulkan:0 cannot pin memory that processes share" in host.log
    assert "cannot pin shared memory for vulkan:0" in host.doctor("warning")

    data = os.urandom(9 * MIB + 3)
    assert stub.read(stub.upload(data)) == data
    with gpumemd.connect(host.address) as client:
        buffer = client.upload(data)
        assert buffer.download() == data
    pinned, on_gpu = stub.upload(data, pinned=True), stub.allocate(len(data))
    stub.Copy(destination=on_gpu, source=pinned, source_offset_bytes=3)
    stub.Copy(destination=pinned, source=on_gpu, size_bytes=len(data) - 3)
    assert stub.read(pinned) == data[3:] + data[-3:]
    array = counting(300, 500)
    for route in ("pinned", "vulkan"), ("vulkan", "pinned"), ("cpu", "vulkan"), ("vulkan", "cpu"):
        assert transpose(stub, array, *route) == array.T.tobytes(), route

    save(host.folder / "model.safetensors", weights(1))
    list(stub.Load(name="loaded", path="model.safetensors"))
    assert read(stub, "loaded") == weights(1)
    for model in (weights(2), data[:-1]):  # Only the first packs.
        publish(stub, "model", model)
        assert stub.Demote(name="model").bundle.tier == HOST
        assert read(stub, "model") == model


@pytest.mark.parametrize(
    "installed", [("discrete", "integrated-amd"), ("discrete-amd", "integrated")], ids="+".join
)
def test_copies_plans_and_bundles_go_between_two_gpus(host, installed):
    stub = host.install(*installed).serve()
    data, array = os.urandom(5 * MIB + 1), counting(300, 500)
    pinned = stub.upload(data, pinned=True)
    for source, target in ("vulkan:0", "vulkan:1"), ("vulkan:1", "vulkan:0"):
        first, second = (
            stub.Allocate(size_bytes=len(data), device=device).buffer.handle
            for device in (source, target)
        )
        stub.Copy(destination=first, source=pinned)
        stub.Copy(destination=second, source=first, source_offset_bytes=1)
        assert stub.read(second) == data[1:] + b"\0"
        assert transpose(stub, array, source, target) == array.T.tobytes()
        publish(stub, "model", weights(1), device=source)
        assert list(stub.Move(name="model", device=target).bundle.resident_bytes) == [target]
        assert read(stub, "model") == weights(1)


def test_the_keepers_bundles_find_their_gpu_by_uuid(host):
    host.start_keeper()
    stub = host.install("discrete", "integrated").serve()
    publish(stub, "model", weights(1), device="vulkan:1")
    uuid = stub.ListDevices().devices[1].uuid
    assert uuid in host.serve("--devices=0").GetUsage().stranded_bundles[0].cause
    stub = host.install("software", "integrated").serve()
    assert list(stub.List().bundles[0].resident_bytes) == ["vulkan:0"]
    assert read(stub, "model") == weights(1)


@pytest.mark.parametrize("network", ["lavapipe", "vulkan_gpu"], indirect=True)
def test_a_bundle_and_its_differences_travel_between_vulkan_hosts_and_on_to_others(network):
    origin, proxy, receiver = network.pair()
    assert 0.6 < share_sent(proxy, receiver, network.model) <= 0.75
    origin.publish(data := changed(network.model, 1))
    assert share_sent(proxy, receiver, data) <= 0.05
    assert list(receiver.info().resident_bytes) == ["vulkan:0"]
    last = network.node().start(receiver.root, backend="cpu")
    last.load(receiver.url)
    assert last.has(data)
    assert origin.digest() == receiver.digest() == last.digest()


def test_quotas_name_a_vulkan_gpu_by_its_kind_or_its_id(host):
    quota = {"vulkan": "2MiB", "vulkan:0": "6MiB", "cuda": "0"}
    tenants = write_tenants(host.folder / "tenants", tenant("a", quota=quota))
    stub = host.install("discrete", "integrated").serve(tenants, bearer="a-secret")
    for device, most in ("vulkan:0", 6 * MIB), ("vulkan:1", 2 * MIB):
        stub.Allocate(size_bytes=most, device=device)
        with fails("OUT_OF_MEMORY", "quota"):
            stub.Allocate(size_bytes=1, device=device)
    assert stub.Allocate(size_bytes=8 * MIB, device="cpu").buffer.device == "cpu:0"
