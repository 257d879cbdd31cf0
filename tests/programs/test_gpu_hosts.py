"""Hosts with an old driver, little memory, or GPUs that are full, lost, exclusive or under MIG."""

import contextlib
import ctypes
import importlib.metadata
import json
import mmap
import os
import re
import subprocess
import sys

import pytest
from control import Control
from programs import BIN, GIB, MIB, Daemon, Stub, backend_options, eventually, fails, run
from secured import tenant, write_tenants

UUID = "a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"  # Of the fake driver's second GPU.
DRIVER_MISMATCH = 803
NO_GPU = "mount -t tmpfs none /dev; touch /dev/null"


class FakeDriver(ctypes.Structure):
    """The leading fields of fake_cuda::Control."""

    _fields_ = [
        *(
            (name, ctypes.c_int)
            for name in (
                *("device_count", "held_value", "sticky_error", "init_error", "driver_version"),
                *("compute_capability", "lost_mask", "full_mask", "exclusive_mask", "mps_mask"),
                *("mig_mask", "no_rdma_mask", "ptx_target", "rdma_mask"),
            )
        ),
        ("exclusive_owners", ctypes.c_int * 8),
    ]


class GpuHost:
    """All of its processes share three fake GPUs."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.address = folder, stack, f"unix:{folder}/socket"
        self.env = backend_options("fake_cuda")[1] | {"FAKE_CUDA_CONTROL": f"{folder}/control"}
        self.env["CUDA_MPS_PIPE_DIRECTORY"] = f"{folder}/mps"
        self.env.pop("CUDA_VISIBLE_DEVICES", None)
        with (folder / "control").open("w+b") as file:
            file.truncate(mmap.PAGESIZE)
            self.driver = FakeDriver.from_buffer(mmap.mmap(file.fileno(), 0))
        self.driver.device_count, self.driver.held_value = 3, -1

    def start(self, *flags, bearer=None, **options):
        with (self.folder / "log").open("w") as log:
            daemon = Daemon(f"--listen={self.address}", *flags, env=self.env, stderr=log, **options)
        self.daemon = self.stack.enter_context(daemon)
        return Stub(self.address, bearer=bearer).lease()

    def refusal(self, *flags, wrapper=()):
        """What a daemon says that must not start."""
        command = [*wrapper, BIN / "gpumemd", f"--listen={self.address}", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self.env, **pipes) as process:
            try:
                assert process.stdout.readline() == "", "it has started"
                assert process.wait() == 1
            finally:
                process.kill()
            return process.stderr.read()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def doctor(self, level):
        result = run("gpumemctl", "--json", "-a", self.address, "doctor", env=self.env)
        found = (each for each in json.loads(result.stdout) if each["level"] == level)
        return "".join("{check}: {finding} -> {advice}\n".format(**each) for each in found)

    def python(self, source):
        """What a client prints. It ends abruptly, or its contexts would be taken for leaks."""
        program = f"import gpumemd, os\nclient = gpumemd.connect()\n{source}\nos._exit(0)"
        env = self.env | {"GPUMEMD_ADDRESS": self.address}
        command = [sys.executable, "-u", "-c", program]
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        return result.stdout + result.stderr


@pytest.fixture
def host(short_path):
    with contextlib.ExitStack() as stack:
        yield GpuHost(short_path, stack)


def with_mounts(script):
    """A wrapper that runs `script` in a mount namespace, and then the program."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "sh", "-ec", script], check=False).returncode != 0:
        pytest.skip("needs a mount namespace")
    return [*unshare, "sh", "-ec", f'{script}; exec "$@"', "sh"]


def device_ids(stub):
    return [device.id for device in stub.ListDevices().devices]


def create_plan(stub, device):
    layout = {"element_bytes": 1, "devices": [device]}
    return stub.CreateCopyPlan(destination=layout, source=layout)


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("full_mask", "OUT_OF_MEMORY"), ("lost_mask", "error 999"), ("exclusive_mask", "exclusive")],
)
def test_an_unusable_gpu_is_left_out_and_named(host, backend, fault, cause):
    setattr(host.driver, fault, 0b001)
    host.driver.exclusive_owners[0] = os.getpid()
    assert device_ids(host.start(f"--backend={backend}")) == ["cuda:1", "cuda:2", "cpu:0"]
    for report in (host.log, Control(host.address)("status").decode(), host.doctor("warning")):
        assert re.search(f"left out cuda:0: .*{cause}", report), report
    assert host.doctor("problem") == ""


def test_a_lost_gpu_hides_no_other_from_python(host):
    host.driver.lost_mask = 0b001
    host.start()
    assert host.python("print(client.allocate(1).map().cuda_device)") == "1\n"


def test_bundles_are_adopted_beside_a_full_gpu(host):
    keeper = host.folder / "keeper"
    host.stack.enter_context(Daemon("--listen", keeper, program="gpumemd-keeper"))
    host.start(f"--keeper={keeper}").publish("model", b"weights")
    host.daemon.kill()
    host.driver.full_mask = 0b100
    assert host.start(f"--keeper={keeper}").contents("model") == {"t": b"weights"}


def test_it_does_not_start_without_a_named_gpu_or_without_any_that_works(host):
    host.driver.full_mask = 0b001
    assert "cuda:0: creating a context failed" in host.refusal("--devices=1,0")
    host.driver.full_mask = 0b111
    assert re.search("cuda:0: .*cuda:1: .*cuda:2: .*--backend cpu", host.refusal())
    host.driver.init_error = DRIVER_MISMATCH
    assert f"error {DRIVER_MISMATCH}" in host.refusal()


def test_it_serves_host_memory_only_if_it_was_given_no_gpu(host):
    host.driver.device_count = 0
    given_one = with_mounts(f"{NO_GPU}; touch /dev/nvidia0")
    assert "there is a GPU at /dev/nvidia0" in host.refusal(wrapper=given_one)
    assert device_ids(host.start(wrapper=with_mounts(NO_GPU))) == ["cpu:0"]
    host.daemon.kill()
    host.env["CUDA_VISIBLE_DEVICES"] = ""
    assert device_ids(host.start(wrapper=given_one)) == ["cpu:0"]


def test_a_busy_host_refuses_host_memory_and_recovers(host):
    meminfo = host.folder / "meminfo"

    def leave_available(size):
        with meminfo.open("r+" if meminfo.exists() else "w") as file:  # Never empty.
            file.write(f"MemAvailable: {size // 1024:20} kB\n")

    leave_available(GIB)
    flags = ["--cpu-memory=1GiB", "--pinned-limit=1GiB"]
    stub = host.start(*flags, wrapper=with_mounts(f"mount --bind {meminfo} /proc/meminfo"))
    stub.publish_handles("model", t=(stub.allocate(64 * MIB), 64 * MIB))
    leave_available(100 * MIB)
    assert eventually(lambda: stub.ListDevices().devices[-1].free_bytes < 64 * MIB, 5)
    for pinned in (False, True):
        with fails("OUT_OF_MEMORY", "the host is out of memory"):
            stub.Allocate(size_bytes=64 * MIB, device="cpu", pinned=pinned)
    with fails("OUT_OF_MEMORY", "the host is out of memory"):
        stub.Move(name="model", device="cpu")
    assert stub.Allocate(size_bytes=MIB, device="cpu").buffer.device == "cpu:0"
    leave_available(GIB)
    assert stub.Allocate(size_bytes=64 * MIB, device="cpu").buffer.device == "cpu:0"


@pytest.mark.parametrize(("capability", "target"), [(70, 50), (75, 50), (80, 80), (90, 80)])
def test_driver_535_gets_kernels_for_its_gpu_before_the_daemon_is_ready(host, capability, target):
    host.driver.driver_version, host.driver.compute_capability = 12020, capability
    stub = host.start()
    assert host.driver.ptx_target == target
    assert create_plan(stub, "cuda:0").devices == ["cuda:0"]
    assert "kernels: cuda:0 runs copy plans" in host.doctor("ok")


@pytest.mark.parametrize(("target", "gpu"), [(50, 50), (50, 75), (80, 90)])
def test_the_compiler_of_driver_535_assembles_the_kernels(tmp_path, target, gpu):
    backend_options("fake_cuda")  # Skips in a build without CUDA.
    try:
        package = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvcc-cu12")
    assert package.version.startswith("12.2.")
    pattern = rb"\.version [\d.]+\n\.target sm_%d\n[^\0]+" % target
    (ptx,) = re.findall(pattern, (BIN / "gpumemd").read_bytes())
    assert ptx.count(b".entry Copy") == 10
    assert (b"cp.async" in ptx) == (target >= 80)
    (tmp_path / "kernels.ptx").write_bytes(ptx)
    ptxas = package.locate_file("nvidia/cuda_nvcc/bin/ptxas")
    command = [ptxas, f"--gpu-name=sm_{gpu}", "--warning-as-error", "kernels.ptx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_log_and_doctor_say_when_kernels_cannot_run(host):
    host.driver.driver_version = 11080
    stub = host.start()
    for report in (host.log, host.doctor("problem")):
        assert re.search("cuda:0 cannot run copy plans: .*driver 535.* has CUDA 11.8", report)
    with fails("UNSUPPORTED", "driver 535"):
        create_plan(stub, "cuda:0")


def test_memory_is_capable_of_rdma_where_the_gpu_is(host):
    host.driver.no_rdma_mask = 0b010
    stub = host.start()
    for device in ("cuda:0", "cuda:1", "cuda:2"):
        assert stub.read(stub.upload(b"bytes", device=device)) == b"bytes"
    assert host.driver.rdma_mask == 0b101


def test_an_exclusive_gpu_is_left_to_other_processes_unless_it_is_named(host):
    host.driver.exclusive_mask = 0b010
    assert device_ids(host.start()) == ["cuda:0", "cuda:2", "cpu:0"]
    assert host.driver.exclusive_owners[1] == 0
    host.daemon.kill()
    assert device_ids(host.start("--devices=0,1")) == ["cuda:0", "cuda:1", "cpu:0"]


def test_exclusive_mode_is_named_wherever_it_stops_a_worker(host):
    host.driver.exclusive_mask = 0b111
    host.start()
    problems = host.doctor("problem").splitlines()
    for report in (
        host.log,
        next((line for line in problems if line.startswith("gpus: ")), ""),
        next((line for line in problems if line.startswith("mapping: ")), ""),  # The C++ client's.
        host.python("client.allocate(1).map()"),
    ):
        assert re.search("exclusive compute mode.*nvidia-smi --compute-mode=DEFAULT", report)


@pytest.mark.parametrize("version", [12020, 12030])
def test_an_exclusive_gpu_under_mps_is_shared(host, version):
    host.driver.driver_version = version
    host.driver.exclusive_mask = host.driver.mps_mask = 0b001
    if version == 12020:  # It cannot be asked.
        (host.folder / "mps").mkdir()
        (host.folder / "mps/control").touch()
    assert device_ids(host.start())[0] == "cuda:0"
    assert "exclusive" not in host.log
    assert host.doctor("problem") == ""


def test_a_mig_instance_has_its_own_prefix_and_answers_to_both(host):
    host.driver.mig_mask = 0b010
    stub = host.start(f"--devices=MIG-{UUID}")
    assert stub.ListDevices().devices[0].uuid == f"MIG-{UUID}"
    names = [f"MIG-{UUID}", f"GPU-{UUID}", UUID.upper()]
    for name in names:
        buffer = stub.Allocate(size_bytes=1, device=name).buffer
        assert buffer.device == "cuda:1"
    assert stub.Export(handles=[buffer.handle]).blocks[0].device_uuid == f"GPU-{UUID}"
    assert "mapping: mapped memory of cuda:1" in host.doctor("ok")
    source = f"""
print(*(client._connection.find_device(name).id for name in {names}))
print(*(client.allocate(size).map().cuda_device for size in (0, 1)))"""
    assert host.python(source) == "cuda:1 cuda:1 cuda:1\n1 1\n"


def test_a_mig_instance_adopts_what_was_kept_under_the_other_prefix(host):
    keeper = host.folder / "keeper"
    host.stack.enter_context(Daemon("--listen", keeper, program="gpumemd-keeper"))
    host.start(f"--keeper={keeper}").publish("model", b"weights")
    host.daemon.kill()
    host.driver.mig_mask = 0b001
    stub = host.start(f"--keeper={keeper}")
    assert stub.ListDevices().devices[0].uuid.startswith("MIG-")
    assert stub.contents("model") == {"t": b"weights"}


@pytest.mark.parametrize("prefix", ["MIG", "GPU"])
def test_a_mig_instance_has_a_quota_under_either_prefix(host, prefix):
    host.driver.mig_mask = 0b010
    tenants = write_tenants(
        host.folder / "tenants", tenant("a", quota={f"{prefix}-{UUID}": "2MiB"})
    )
    stub = host.start(tenants, bearer="a-secret")
    with fails("OUT_OF_MEMORY", "quota"):
        stub.Allocate(size_bytes=4 * MIB, device="cuda:1")
