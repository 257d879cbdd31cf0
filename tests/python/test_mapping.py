"""Mapping host memory, and what mappings of any memory have in common."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import MIB, open_descriptors, paused, run, wait_until

import gpumemd
from gpumemd import _regions


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_writes_pass_both_ways(client, remote):
    buffer = client.upload(b"abcdef", device="cpu")
    array = buffer.view(2, 3).map(writable=True).numpy()
    array[0] = ord("X")
    remote.retain(buffer.handle).upload(b"Y", offset=4)
    assert (array.tobytes(), buffer.download()) == (b"XdY", b"abXdYf")


def test_a_mapping_is_read_only_unless_asked_and_allowed(client):
    buffer = client.allocate(8, device="cpu")
    mapping = buffer.map()
    for array in (mapping.numpy(), np.asarray(mapping), np.from_dlpack(mapping)):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(gpumemd.ReadOnlyError):
        buffer.view(read_only=True).map(writable=True)


def test_dlpack_gives_the_memory_itself_with_its_layout(client):
    values = np.arange(12, dtype=np.float32)
    buffer = client.upload(values, device="cpu")
    mapping = gpumemd.Tensor(buffer, np.float32, (2, 5), strides=(1, 2), offset=4).map()
    array = np.from_dlpack(mapping)
    np.testing.assert_array_equal(array, values[1:11].reshape(5, 2).T, strict=True)
    assert (mapping.data_ptr, mapping.cuda_device) == (array.ctypes.data, None)
    assert not hasattr(mapping, "__cuda_array_interface__")
    for request in ({"copy": True}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            mapping.__dlpack__(**request)


def test_an_empty_buffer_maps(client):
    mapping = client.allocate(0, device="cpu").map()
    assert mapping.numpy().shape == np.from_dlpack(mapping).shape == (0,)


def test_mapping_over_tcp_says_what_it_needs(remote):
    with pytest.raises(gpumemd.NotLocalError, match="local socket"):
        remote.allocate(1).map()


def test_an_array_keeps_its_memory_after_mapping_buffer_and_client(daemon, client):
    with (
        gpumemd.connect(daemon.address) as other,
        other.upload(b"kept", device="cpu") as buffer,
        buffer.map() as mapping,
    ):
        array = np.from_dlpack(mapping)
    with pytest.raises(gpumemd.UnknownHandleError):
        mapping.numpy()
    del other, buffer, mapping
    assert (array.tobytes(), client.usage().used_bytes) == (b"kept", 4)
    del array
    wait_until(lambda: client.usage().used_bytes == 0)


@pytest.mark.gpumemd(allow_leaks=True)
def test_a_mapping_outlives_the_daemon(daemon, client):
    mapping = client.upload(b"kept", device="cpu").map()
    daemon.stop(signal.SIGKILL)
    assert mapping.numpy().tobytes() == b"kept"
    mapping.release()


def test_a_writable_mapping_stands_in_the_way_of_publishing(client):
    buffer = client.allocate(4, device="cpu")
    array = buffer.map(writable=True).numpy()
    with pytest.raises(gpumemd.BusyError):
        client.publish("b", {"x": buffer})
    client.publish("b", {"x": buffer}, copy=True)
    array[:] = 1
    del array
    client.publish("b", {"x": buffer})
    assert client.open("b")["x"].numpy().tolist() == [1] * 4
    client.unpublish("b")


def test_a_late_reply_on_the_descriptor_socket_is_not_taken_for_another(daemon, monkeypatch):
    with gpumemd.connect(daemon.address, timeout=1) as client:
        first, second = (client.upload(bytes([n]) * 4 * MIB, device="cpu") for n in (1, 2))
        export = _regions.export

        def export_and_pause(*arguments):
            reply = export(*arguments)
            stack.enter_context(paused(daemon))
            return reply

        with contextlib.ExitStack() as stack, monkeypatch.context() as patch:
            patch.setattr(_regions, "export", export_and_pause)
            with pytest.raises(gpumemd.TimeoutError):
                first.map()
        assert second.map().numpy()[0] == 2


def test_a_descriptor_socket_that_hung_up_before_its_first_ticket_is_replaced(client):
    def sockets():
        return {int(entry.name) for entry in Path("/proc/self/fd").iterdir() if entry.is_socket()}

    before = sockets()
    client._lease.session.expect_local()
    (descriptor,) = sockets() - before
    with socket.socket(fileno=os.dup(descriptor)) as same:
        same.shutdown(socket.SHUT_RDWR)
    assert client.upload(b"seen", device="cpu").map().numpy().tobytes() == b"seen"


def test_small_buffers_that_are_mapped_in_turn_share_a_block(client):
    arrays = [client.allocate(4096, device="cpu").map(writable=True).numpy() for _ in range(100)]
    for number, array in enumerate(arrays):
        array += number
    assert [set(array) for array in arrays] == [{number} for number in range(100)]
    assert client.usage().reserved_bytes == 2 * MIB


def test_ten_thousand_mappings_leave_nothing_behind(daemon, client):
    buffer = client.allocate(4096)
    buffer.map().release()
    free_bytes = client.list_devices()[0].free_bytes
    before = open_descriptors(), open_descriptors(daemon.pid), client.usage()
    for _ in range(10_000):
        buffer.map().release()
    # A ring has one on each side until it has been idle for a while.
    wait_until(lambda: open_descriptors() <= before[0])
    wait_until(lambda: open_descriptors(daemon.pid) <= before[1])
    assert client.usage() == before[2]
    assert Path("/proc/self/maps").read_text().count("memfd:") < 100
    # What is free depends on all processes, so it says nothing beside other tests.
    if not client.list_devices()[0].is_cpu and "PYTEST_XDIST_WORKER" not in os.environ:
        assert client.list_devices()[0].free_bytes >= free_bytes


def test_a_hundred_thousand_dlpack_exports_leave_memory_flat(client):
    mapping = client.allocate(4096, device="cpu").map()

    def export(count):
        for _ in range(count // 2):
            np.from_dlpack(mapping)
            mapping.__dlpack__()  # Never consumed.

    export(2000)
    before = resident_bytes()
    export(100_000)
    assert resident_bytes() - before < MIB


def test_more_blocks_map_than_the_process_may_open_files(daemon):
    source = """
        import resource
        client = gpumemd.connect()
        buffers = {str(i): client.allocate(2 << 20, device="cpu") for i in range(200)}
        for name, buffer in buffers.items():
            buffer.memset(int(name), size=1)
        client.publish("b", buffers)
        resource.setrlimit(resource.RLIMIT_NOFILE, (190, 190))
        print([m.numpy()[0] for m in client.open("b").map().values()] == list(range(200)))
        client.unpublish("b")
    """
    assert run(source, address=daemon.address) == "True"


def test_host_memory_needs_no_cuda(daemon):
    source = """
        client = gpumemd.connect()
        client.upload(bytes(1 << 20), device="cpu").map().numpy()
        client.synchronize()
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert run(source, address=daemon.address) == "False"


@pytest.mark.gpumemd(arguments=["--socket-mode=666"])
def test_another_user_maps_from_other_namespaces(daemon, client):
    launcher = ["unshare", "--pid", "--ipc", "--mount", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("needs root and unshare, to make namespaces and become another user")
    if (trial := subprocess.run([*launcher, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(trial.stderr)
    Path(daemon.address.removeprefix("unix:")).parent.chmod(0o755)
    buffers = [client.upload(b"a" * MIB, device=device) for device in ("cpu", None)]
    source = """
        with gpumemd.connect() as first:  # Imports all, as the files may be root's alone.
            first.upload(first.upload(bytes(1 << 20), device="cpu").map())
        os.setgroups([])
        os.setgid(65534)
        os.setuid(65534)
        client = gpumemd.connect()
        host, default = (client.retain(handle).map(writable=True) for handle in sys.argv[1:])
        seen = client.upload(default).download(size=1)
        host.numpy()[0] += 1
        print(os.getpid(), seen.decode(), client.transfer_path().kind)
    """
    handles = [buffer.handle for buffer in buffers]
    assert run(source, *handles, address=daemon.address, launcher=launcher) == "1 a shared_memory"
    assert buffers[0].download(size=2) == b"ba"
