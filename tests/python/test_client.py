"""Connecting, buffers, streams, batches and errors."""

import gc
import math
import pickle
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, ROOT, Relay, paused, random_bytes, wait_until

import gpumemd
from gpumemd._errors import error_for


def test_the_daemon_describes_itself(any_client):
    assert any_client.info.version == gpumemd.__version__
    assert any_client.info.limits.batch_operations > 0
    assert "cpu:0" in [device.id for device in any_client.list_devices() if device.is_cpu]
    assert gpumemd.check_health(any_client.address)


def test_the_address_comes_from_the_environment(daemon, monkeypatch):
    monkeypatch.setenv("GPUMEMD_ADDRESS", daemon.tcp_address)
    monkeypatch.setenv("http_proxy", daemon.tcp_address)  # Which is no proxy.
    with gpumemd.connect() as client:
        assert client.address == daemon.tcp_address


@pytest.mark.parametrize("address", ["unix:", "nowhere", "a:b", "127.0.0.1:65536", "/" + "x" * 200])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(gpumemd.InvalidArgumentError):
        gpumemd.connect(address)


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"connections": 0}, {"ttl": -1}, {"reconnect_timeout": math.nan}]
)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(gpumemd.InvalidArgumentError, match=next(iter(options))):
        gpumemd.connect(tmp_path / "s", **options)


def test_a_missing_a_stale_and_a_false_socket_are_told_apart(tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(tmp_path / "a"))
    (tmp_path / "b").touch()
    for name, text in [("a", "is stale"), ("b", "is not a socket"), ("c", "there is no socket")]:
        with pytest.raises(gpumemd.UnreachableError, match=text):
            gpumemd.connect(tmp_path / name)


def test_memory_is_zeroed_counted_and_released(any_client):
    with any_client.allocate(1000) as buffer:
        assert buffer.download() == bytes(1000)
        usage = any_client.usage()
        assert usage.used_bytes == usage.devices[buffer.device].used_bytes == 1000
        assert usage.tenants["default"].used_bytes == 1000
    assert any_client.usage().used_bytes == 0
    buffer.release()
    with pytest.raises(gpumemd.UnknownHandleError):
        buffer.download()


def test_memset_and_copy_touch_only_their_ranges(any_client):
    buffer = any_client.upload(b"." * 12)
    buffer.memset(0x6261, offset=2, size=4, value_bytes=2)
    buffer.copy_from(any_client.upload(b"wxyz"), offset=8, source_offset=1, size=2)
    assert buffer.download() == b"..abab..xy.."


def test_views_share_memory_and_can_give_up_writing(client, remote):
    buffer = client.upload(b"abcdef")
    remote.retain(buffer.handle, offset=1, size=2).upload(b"XY")
    view = buffer.view(1, 3, read_only=True)
    buffer.release()
    assert view.download() == b"XYd"
    assert view.describe().read_only
    with pytest.raises(gpumemd.ReadOnlyError):
        view.upload(b"!")


@pytest.mark.gpumemd(arguments=["--cpu-devices=2"])
def test_to_copies_only_to_another_device(client):
    buffer = client.upload(b"abc", device="cpu:0")
    uuid = next(device.uuid for device in client.list_devices() if device.id == "cpu:1")
    same, copy = buffer.to("cpu"), buffer.to(uuid)
    buffer.memset(0)
    assert (same.download(), copy.download(), copy.device) == (bytes(3), b"abc", "cpu:1")
    with pytest.raises(gpumemd.UnknownDeviceError, match="cpu:1"):
        buffer.to("cpu:2")


@pytest.mark.parametrize(("offset", "size"), [(9, None), (4, 5), (-1, 1), (0, -1), (1 << 64, 1)])
def test_a_range_outside_the_buffer_is_refused(client, offset, size):
    buffer = client.allocate(8)
    with pytest.raises(gpumemd.OutOfRangeError, match="exceeds the buffer's 8"):
        buffer.download(offset=offset, size=size)
    with pytest.raises((gpumemd.OutOfRangeError, gpumemd.InvalidArgumentError)):
        buffer.memset(1, offset=offset, size=size)


@pytest.mark.gpumemd(memory_limit=64 * MIB)
def test_a_collected_buffer_makes_room_at_once(any_client):
    for _ in range(20):
        any_client.allocate(48 * MIB)
    with pytest.raises(gpumemd.OutOfMemoryError):
        any_client.allocate(65 * MIB)


def test_collection_does_not_wait_for_the_daemon(daemon, client):
    cycle = [client.allocate(1), client.create_stream(), client.allocate(1, device="cpu").map()]
    cycle.append(cycle)
    collected = threading.Event()

    def collect():
        # As when the collector strikes in the middle of a call.
        with client._lease._sending_drops:
            gc.collect()
        collected.set()

    with paused(daemon):
        del cycle
        threading.Thread(target=collect).start()
        assert collected.wait(10)
    wait_until(lambda: client.usage().used_bytes == 0)


def test_the_lease_and_its_threads_end_with_the_last_object(daemon, client):
    threads = set(threading.enumerate())
    buffer = gpumemd.connect(daemon.tcp_address).upload(b"kept")
    assert buffer.download() == b"kept"
    del buffer
    wait_until(lambda: client.usage().leases == 1)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_a_closed_client_has_freed_its_memory_and_says_so(daemon, client):
    with gpumemd.connect(daemon.address) as other:
        buffer = other.allocate(100)
    wait_until(lambda: client.usage().used_bytes == 0)
    other.close()
    buffer.release()
    with pytest.raises(gpumemd.LeaseEndedError, match="closed"):
        buffer.download()


def test_threads_share_a_client(any_client):
    def round_trip(size):
        data = random_bytes(size)
        return any_client.upload(data).download() == data

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, [1, 1000, MIB, 9 * MIB] * 6))


def test_an_idle_tcp_client_outlives_its_ttl(daemon, client):
    with (
        gpumemd.connect(daemon.tcp_address, ttl=1) as idle,
        gpumemd.connect(daemon.tcp_address, ttl=2) as silent,
    ):
        buffer = idle.upload(b"kept")
        silent._lease.transport.close()
        wait_until(lambda: client.usage().leases == 2)
        assert buffer.download() == b"kept"


def test_a_call_whose_reply_is_lost_takes_effect_once(daemon):
    with Relay(daemon.tcp_address) as relay, gpumemd.connect(relay.address) as client:
        relay.cut_once("down", lambda data: b"cpu:0" in data)
        buffer = client.allocate(100, device="cpu")
        assert relay.cuts == 1
        assert client.usage().used_bytes == buffer.size


def test_a_silent_daemon_times_out(daemon):
    with gpumemd.connect(daemon.address, timeout=1) as client:
        with paused(daemon), pytest.raises(gpumemd.TimeoutError):
            client.synchronize()
        assert client.upload(b"again").download() == b"again"


@pytest.mark.timeout(120)
def test_dropped_objects_do_not_each_wait_for_a_silent_daemon(daemon):
    with gpumemd.connect(daemon.address, timeout=1) as client:
        buffers = [client.allocate(1) for _ in range(500)]
        with paused(daemon):
            del buffers
            with pytest.raises(gpumemd.TimeoutError):
                client.usage()
        assert client.usage().used_bytes == 0


@pytest.mark.gpumemd(allow_leaks=True)
def test_a_dead_daemon_is_unreachable(daemon, client):
    with gpumemd.connect(daemon.tcp_address, reconnect_timeout=0.2) as remote:
        assert daemon.stop(signal.SIGKILL) == 128 + signal.SIGKILL
        for caller in (client, remote):
            with pytest.raises(gpumemd.UnreachableError):
                caller.allocate(1)


def test_events_order_streams_across_clients(client, remote):
    buffer = client.allocate(32 * MIB)
    theirs = remote.retain(buffer.handle)
    with client.create_stream() as stream:
        buffer.memset(7, stream=stream)
        event = stream.record_event()
    with remote.borrow_event(event.id) as borrowed:
        remote.wait_event(borrowed)
    assert theirs.download(offset=buffer.size - 1) == b"\x07"
    assert event.query()
    event.release()
    with pytest.raises(gpumemd.UnknownHandleError):
        event.synchronize()


def test_a_stream_waits_for_the_default_streams(client):
    buffer, stream = client.allocate(32 * MIB), client.create_stream()
    buffer.memset(1)
    stream.wait_event(client.record_event())
    buffer.memset(2, offset=buffer.size - 1, stream=stream)
    stream.synchronize()
    assert buffer.download(offset=buffer.size - 2) == b"\x01\x02"


def test_a_batch_uses_what_it_makes_and_can_run_again(any_client):
    batch = gpumemd.Batch()
    scratch, kept = batch.allocate(4), batch.allocate(2)
    batch.upload(scratch, b"abcd")
    batch.memset(scratch, ord("x"), size=1)
    view = batch.view(scratch, 0, 2)
    batch.copy(kept, view)
    event = batch.record_event()
    batch.wait_event(event)
    batch.synchronize()
    contents = batch.download(scratch)
    batch.release(view)
    batch.release(scratch)
    for _ in range(2):
        result = any_client.run(batch)
        assert (result[contents], result[kept].download()) == (b"xbcd", b"xb")
        assert result[event].query()
        assert any_client.usage().used_bytes == 2
    with pytest.raises(gpumemd.UnknownHandleError, match="released"):
        result[scratch]
    with pytest.raises(gpumemd.InvalidArgumentError, match="another batch"):
        gpumemd.Batch().release(kept)


def test_a_batch_stops_at_its_first_failure(client):
    batch = gpumemd.Batch()
    first = batch.allocate(4)
    batch.memset(first, 1, size=5)
    batch.allocate(8)
    with pytest.raises(gpumemd.OutOfRangeError, match="operation 1"):
        client.run(batch)
    assert client.usage().used_bytes == 0
    result = client.run(batch, check=False)
    assert (result.completed, result.error.reason) == (1, "OUT_OF_RANGE")
    assert result[first].size == client.usage().used_bytes == 4


def test_each_reason_that_a_caller_can_meet_has_an_exception():
    reasons = set(
        re.findall(r'Reason::k\w+, "(\w+)"', (ROOT / "common/base/status.cc").read_text())
    )
    plain = {reason for reason in reasons if type(error_for(reason, "")) is gpumemd.Error}
    assert plain == {"UNKNOWN", "LEASE_REQUIRED", "ABANDONED"}


@pytest.mark.parametrize("reason", ["TIMEOUT", "BUSY", "FROM_A_NEWER_DAEMON"])
def test_errors_survive_pickling(reason):
    error = pickle.loads(pickle.dumps(error_for(reason, "why")))
    assert (error.reason, str(error)) == (reason, "why")
