"""Going on after the daemon has restarted, or the lease has ended."""

import concurrent.futures
import math
import signal

import grpc
import numpy as np
import pytest
from support import MIB, Program, open_descriptors, paused, random_bytes, wait_until

import gpumemd

pytestmark = pytest.mark.gpumemd(backend="cpu", keeper=True)

VALUES = np.arange(12).reshape(3, 4)


class Cancelled(grpc.RpcError):
    """How gRPC ends a call that arrives while its server shuts down."""

    def code(self):
        return grpc.StatusCode.CANCELLED

    def details(self):
        return "CANCELLED"

    def trailing_metadata(self):
        return ()


def cancel():
    raise Cancelled


def intercept(monkeypatch, client, **steps):
    """Each call of a method first takes the next of that method's steps, while there are any."""
    stub = client._lease.transport.stub

    def intercepted(method, *channel):
        def call(*arguments, **options):
            if steps.get(method):
                steps[method].pop(0)()
            return stub(method, *channel)(*arguments, **options)

        return call

    monkeypatch.setattr(client._lease.transport, "stub", intercepted)


def test_one_call_reopens_bundles_and_the_rest_says_what_happened(daemon, any_client):
    client, data = any_client, random_bytes(12 * MIB)
    assert client.publish("kept", {"x": VALUES, "y": client.upload(b"y")}).kept
    assert client.usage().keeper == gpumemd.KeeperState.ATTACHED
    bundle, column = client.open("kept"), client.open("kept")["x"][:, 1]
    unnamed, stream = client.upload(data), client.create_stream()
    instance = client.info.instance
    daemon.restart()
    client.reconnect()
    assert client.info.instance != instance
    assert (bundle["y"].numpy().tobytes(), column.numpy().tolist()) == (b"y", [1, 5, 9])
    with pytest.raises(gpumemd.OtherDaemonError, match="restarted"):
        unnamed.download()
    unnamed.release()
    stream.release()
    assert client.upload(data).download() == data
    assert client.unpublish("kept").keeper_updated
    del bundle, column
    assert client.usage().used_bytes == 0


def test_a_version_that_has_gone_says_so(daemon, client):
    for name in ("replaced", "removed"):
        client.publish(name, {"x": VALUES})
    replaced, removed = client.open("replaced"), client.open("removed")
    newer = client.publish("replaced", {})
    client.unpublish("removed")
    daemon.restart()
    client.reconnect()
    for bundle, fate in ((replaced, f"now at version {newer.version}"), (removed, "absent")):
        with bundle, pytest.raises(gpumemd.UnknownBundleError, match=f"restarted.*{fate}"):
            bundle["x"].numpy()


def test_mappings_work_throughout_and_remap_by_themselves(daemon, client):
    client.publish("b", {"x": VALUES})
    bundle = client.open("b")
    kept, sleeping, dropped = (bundle.map() for _ in range(3))
    arrays = [mapping["x"].numpy() for mapping in (kept, sleeping)]
    sleeping.unmap()
    daemon.stop(signal.SIGKILL)
    assert (kept["x"].numpy() == VALUES).all()
    daemon.start()
    dropped.release()
    sleeping.remap(bundle)
    assert (arrays[1] == VALUES).all()
    client.publish("b", {"x": -VALUES})
    daemon.restart()
    kept.remap()
    assert (arrays[0] == -VALUES).all()
    client.unpublish("b")


def mapped_bytes(client, name):
    return sum(sum(each.mapped_bytes.values()) for each in client.describe_bundle(name).holders)


@pytest.mark.gpumemd(arguments=["--cpu-devices=2"])
@pytest.mark.parametrize("then", ["reconnect", "close"])
def test_a_restarted_daemon_knows_what_is_mapped(daemon, client, then):
    client.publish("b", {"x": VALUES})
    with daemon.connect() as worker:
        first, second = (worker.open("b").map() for _ in range(2))
        for _ in range(2):
            daemon.restart()
            client.reconnect()
            getattr(worker, then)()
            first.release()
            assert mapped_bytes(client, "b") > 0
            with pytest.raises(gpumemd.BusyError):
                client.move("b", "cpu:1")
        second.unmap()
        wait_until(lambda: mapped_bytes(client, "b") == 0)
        assert client.move("b", "cpu:1").moved
    client.unpublish("b")


def test_a_forked_child_neither_ends_nor_prolongs_its_parents_mapping(daemon, client):
    source = """
        mapping = gpumemd.connect().open("b").map()
        if os.fork() == 0:
            del mapping
            os.write(1, b"forked\\n")
            sys.stdin.read()
            os._exit(0)
        os.wait()
    """
    client.publish("b", {"x": VALUES})
    with Program(source, address=daemon.address) as parent:
        assert parent.read() == "forked"
        daemon.restart()
        client.reconnect()
        assert mapped_bytes(client, "b") > 0
        parent.process.kill()
        wait_until(lambda: mapped_bytes(client, "b") == 0)
    client.unpublish("b")


def test_a_follower_of_a_lost_version_comes_to_the_current_one(client):
    current = client.publish("b", {}).version
    assert client.wait_for_version("b", after_version=current + 1, timeout=0).version == current


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_waiting_and_opening_outlast_a_restart(daemon, any_client, threads, signal_number):
    waiting = threads.submit(any_client.wait_for_version, "b")
    assert concurrent.futures.wait([waiting], timeout=0.1).not_done
    any_client.publish("early", {})
    daemon.stop(signal_number)
    opening = threads.submit(any_client.open, "early")
    assert concurrent.futures.wait([opening], timeout=0.1).not_done
    daemon.start()
    with daemon.connect() as publisher:
        assert publisher.publish("b", {}).version == waiting.result().version
    assert opening.result().info.name == "early"


@pytest.mark.parametrize("method", ["Claim", "WaitForVersion", "Open"])
def test_a_call_that_a_stopping_daemon_cancels_goes_on(daemon, any_client, monkeypatch, method):
    version = any_client.publish("b", {}).version
    intercept(monkeypatch, any_client, Batch=[cancel, cancel, daemon.restart], **{method: [cancel]})
    found = (
        any_client.claim("b").bundle,
        any_client.wait_for_version("b"),
        any_client.open("b").info,
    )
    assert [bundle.version for bundle in found] == [version] * 3


def test_a_cancelled_call_tells_that_its_lease_was_ended(daemon, client, monkeypatch):
    def end_and_cancel():
        client.end_lease(next(each for each in client.list_leases() if each.label == "ended"))
        cancel()

    with daemon.connect(label="ended") as ended:
        intercept(monkeypatch, ended, Open=[end_and_cancel])
        with pytest.raises(gpumemd.LeaseEndedError):
            ended.open("b")


def test_a_wait_outlasts_one_restart_after_another(daemon, any_client, monkeypatch):
    version = any_client.publish("b", {}).version
    intercept(monkeypatch, any_client, WaitForVersion=[daemon.restart] * 3)
    assert any_client.wait_for_version("b").version == version


def test_a_wait_for_a_daemon_that_is_away_ends_with_its_own_timeout(daemon):
    with daemon.connect(reconnect_timeout=math.inf) as patient:
        daemon.stop(signal.SIGKILL)
        with pytest.raises(gpumemd.UnreachableError):
            patient.wait_for_version("b", timeout=0.1)
    daemon.start()


def test_reconnecting_waits_only_so_long_and_can_be_tried_again(daemon, client):
    buffer = client.upload(b"alive")
    client.reconnect()
    assert buffer.download() == b"alive"
    daemon.stop(signal.SIGKILL)
    with pytest.raises(gpumemd.UnreachableError, match="stale"):
        client.reconnect(timeout=0.1)
    daemon.start()
    client.reconnect()
    assert len(client.list_leases()) == 1


def test_reconnecting_outlasts_a_silent_daemon(daemon, threads):
    with daemon.connect(timeout=1) as client:
        with paused(daemon):
            reconnecting = threads.submit(client.reconnect, timeout=60)
            assert not concurrent.futures.wait([reconnecting], timeout=2).done
        reconnecting.result()


def test_restarts_leave_nothing_behind_and_transfers_stay_fast(daemon, client):
    data = random_bytes(MIB)
    counts = []
    for _ in range(8):
        with client.allocate_pinned(MIB) as pinned:
            pinned.array[:] = np.frombuffer(data, np.uint8)
            daemon.restart()
            client.reconnect()
            assert client.upload(pinned).download() == data
        assert client.transfer_path().kind == "shared_memory"
        counts.append(open_descriptors())
    # A count may catch a connection between closing and opening, so one is no measure.
    wait_until(lambda: open_descriptors() <= max(counts[:3]))


def test_a_lease_that_an_admin_ended_is_replaced_only_on_request(daemon, client):
    client.publish("b", {"x": VALUES})
    with daemon.connect(label="ended") as ended:
        tensor = ended.open("b")["x"]
        client.end_lease(next(each for each in client.list_leases() if each.label == "ended"))
        with pytest.raises(gpumemd.LeaseEndedError):
            ended.open("b")
        ended.reconnect()
        assert (tensor.numpy() == VALUES).all()
    client.unpublish("b")
