"""What the C++ and the Python client each implement for themselves: sessions, retries, layouts.

Each scenario runs against both, through the programs in tests/scenarios.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import MIB, ROOT, Relay, paused, wait_until

COMMANDS = {
    "c++": [Path(os.environ["GPUMEMD_BINARY"]).with_name("scenario_client")],
    "python": [sys.executable, ROOT / "tests/scenarios/client.py"],
}

pytestmark = pytest.mark.gpumemd(keeper=True, allow_leaks=True)


class Subject:
    def __init__(self, process):
        self.process = process

    def connect(self, address, timeout=30, reconnect_timeout=30, ttl=30):
        times = (round(1000 * seconds) for seconds in (timeout, reconnect_timeout, ttl))
        self("connect", address, *times)

    def send(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def receive(self):
        return self.process.stdout.readline().strip()

    def outcome(self, *words):
        self.send(*words)
        return self.receive()

    def __call__(self, *words):
        """The result of a command that must succeed."""
        status, _, result = self.outcome(*words).partition(" ")
        assert status == "ok", words
        return result


@pytest.fixture(params=COMMANDS)
def subject(request, daemon):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(COMMANDS[request.param], text=True, **pipes) as process:
        yield Subject(process)
        process.kill()


@pytest.fixture(params=["address", "tcp_address"])
def address(request, daemon):
    return getattr(daemon, request.param)


def counting(*shape):
    return (np.arange(np.prod(shape)) % 251).astype("u1").reshape(shape)


def hex_of(array):
    return array.tobytes().hex()


@contextlib.contextmanager
def outage(daemon):
    daemon.stop(signal.SIGKILL)
    yield
    daemon.start()


def test_calls_that_hold_no_old_handle_reconnect_by_themselves(daemon, subject, address):
    np.save(daemon.model_root / "a.npy", np.ones(1))
    subject.connect(address)
    subject("make t 4")
    subject("publish kept t")
    for command, result in [
        ("list", "kept"),
        ("load loaded a.npy", ""),
        ("unpublish loaded", ""),
        ("make t 4", "4"),
        ("open t kept", "4"),
        ("claim other 5000", ""),
        ("wait kept 5000", ""),
    ]:
        daemon.restart()
        assert subject(command) == result


def test_old_handles_are_refused_after_a_restart_and_harmless_to_release(daemon, subject, address):
    subject.connect(address)
    for name in "abc":
        subject("make", name, 4)
    subject("publish kept c")
    subject("open opened kept")
    daemon.restart()
    subject("release a")
    assert subject.outcome("read b") == subject.outcome("synchronize") == "OTHER_DAEMON"
    subject("reconnect")
    assert subject.outcome("read b") == "OTHER_DAEMON"
    subject("release b")
    assert subject("read opened") == hex_of(counting(4))


def test_a_call_waits_for_a_daemon_that_is_restarting(daemon, subject, address):
    subject.connect(address)
    with outage(daemon):
        subject.send("make t 4")
        time.sleep(0.3)
    assert subject.receive() == "ok 4"


def test_a_follower_outlasts_an_outage_that_other_calls_do_not(daemon, subject, address):
    subject.connect(address, reconnect_timeout=0.2)
    subject("follow late 1")
    with outage(daemon):
        for _ in range(3):
            assert subject.outcome("list") == "UNREACHABLE"
    daemon.connect().publish("late", {"t": b"1"})
    assert subject("join") == "1"


def test_waiting_threads_leave_room_for_other_calls(daemon, client, subject):
    subject.connect(daemon.address, timeout=10)
    subject("follow late 300")
    for _ in range(20):
        subject("make t 4")
    client.publish("late", {"t": b"1"})
    assert subject("join") == "300"


def test_a_lease_that_an_admin_ended_stays_so_until_reconnect(client, subject, address):
    subject.connect(address)
    client.end_lease(client.list_leases()[-1])
    assert subject.outcome("make t 4") == "LEASE_ENDED"
    subject("reconnect")
    subject("make t 4")
    subject("close")
    assert subject.outcome("make t 4") == subject.outcome("reconnect") == "LEASE_ENDED"
    subject("release t")


def test_a_call_whose_reply_is_lost_takes_effect_once(daemon, client, subject):
    client.publish("gone", {"t": b"1"})
    with Relay(daemon.tcp_address) as relay:
        subject.connect(relay.address)
        relay.cut_once("down", lambda _: not client.list())
        subject("unpublish gone")
        relay.cut_once("down", lambda _: client.usage().handles)
        subject("make t 4")
        assert (relay.cuts, client.usage().handles) == (2, 1)


def test_a_transfer_survives_a_broken_connection(daemon, subject):
    with Relay(daemon.tcp_address) as relay:
        subject.connect(relay.address)
        for direction in ("up", "down"):
            relay.cut_once(direction, lambda data: len(data) > 10_000)
        subject("make t", 3 * MIB)
        assert subject("read t") == hex_of(counting(3 * MIB))
        assert relay.cuts == 2


def test_what_a_call_made_after_its_timeout_is_given_back(daemon, client, subject, address):
    subject.connect(address, timeout=1)
    with paused(daemon):
        assert subject.outcome("make t 4") == "TIMEOUT"
    subject("synchronize")
    wait_until(lambda: client.usage().used_bytes == 0)


def test_waits_end_at_their_timeouts(daemon, client, subject):
    subject.connect(daemon.address)
    with client.claim("taken"):
        assert subject.outcome("claim taken 50") == subject.outcome("wait taken 0") == "TIMEOUT"


def test_a_forked_child_keeps_neither_staging_nor_the_lease(daemon, client, subject):
    subject.connect(daemon.address)
    subject("make t", 9 * MIB)
    assert client.usage().staging_bytes > 0
    child = subject("fork")
    assert "memfd:" not in Path(f"/proc/{child}/maps").read_text()
    subject.process.kill()
    wait_until(lambda: client.usage().leases == 1 and client.usage().used_bytes == 0)
    assert Path(f"/proc/{child}").exists()


def test_views_follow_numpy(daemon, subject):
    subject.connect(daemon.address)
    rng = random.Random(0)
    subject("make whole 5 4 6")
    for _ in range(100):
        name, array = "whole", counting(5, 4, 6)
        for _ in range(3):
            axis = rng.randrange(-array.ndim, array.ndim)
            verb = rng.choice(["slice", "permute", "select"][: 2 + (array.shape[axis] > 0)])
            if verb == "permute":
                words = rng.sample(range(array.ndim), array.ndim)
                array = array.transpose(words)
            elif verb == "select":
                words = [axis, rng.randrange(-array.shape[axis], array.shape[axis])]
                array = array.take(words[1], axis)
            else:
                bounds = [rng.choice([None, rng.randint(-8, 8)]) for _ in range(2)]
                words = [axis, *bounds, rng.choice([1, 2, -1, -3])]
                array = array.take(np.arange(array.shape[axis])[slice(*words[1:])], axis)
            assert subject(verb, "view", name, *words) == " ".join(map(str, array.shape))
            name = "view"
        assert subject("read view") == hex_of(array)


def test_shards_have_equal_extents_but_for_the_last(daemon, subject):
    subject.connect(daemon.address)
    subject("make t 2 5")
    expected = [hex_of(counting(2, 5)[:, start : start + 2]) for start in range(0, 8, 2)]
    assert subject("shard t -1 4").split(",") == expected


def test_only_contiguous_tensors_may_overlap_in_a_copy(daemon, subject):
    subject.connect(daemon.address)
    subject("make t 4 4")
    subject("slice early t 0 None 3 1")
    subject("slice late t 0 1 None 1")
    subject("copy late early")
    assert subject("read t") == hex_of(counting(4, 4)[[0, 0, 1, 2]])
    subject("permute turned t 1 0")
    assert subject.outcome("copy t turned") == subject.outcome("copy t late") == "INVALID_ARGUMENT"
