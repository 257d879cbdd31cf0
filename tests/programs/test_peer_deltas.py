"""Only what changed travels between daemons."""

import os

import numpy as np
import pytest
from peer_hosts import CHUNK, changed, make_network, on_every_backend
from programs import MIB
from tiered_host import DISK, hold, weights


@pytest.fixture
def network(request, short_path):
    yield from make_network(request, short_path)


def share_sent(proxy, receiver, expected):
    """Copies the name, checks the result, and returns the bytes on the wire over its size."""
    before = proxy.sent
    receiver.load(proxy.url)
    assert receiver.has(expected)
    return (proxy.sent - before) / len(expected)


def synchronized_pair(network, **options):
    origin, proxy, receiver = network.pair(**options)
    assert 0.6 < share_sent(proxy, receiver, network.model) <= 0.75
    return origin, proxy, receiver


def changed_in_runs(data, length):
    """1% of its values, in evenly spaced runs."""
    values = np.frombuffer(data, np.uint16).copy()
    for start in range(11, len(values) - length, 100 * length):
        values[start : start + length] ^= 0x5A5A
    return values.tobytes()


@on_every_backend
def test_one_percent_of_the_values_costs_a_twentieth_at_most(network):
    origin, proxy, receiver = synchronized_pair(network)
    data = network.model
    for run in None, 64, len(data) // 1000:
        data = changed_in_runs(data, run) if run else changed(data, 1)
        origin.publish(data)
        assert share_sent(proxy, receiver, data) <= 0.05, run
        assert receiver.digest() == origin.digest()
    assert origin.empties()
    assert receiver.empties()


@on_every_backend
def test_changes_of_any_density_and_at_the_edges_arrive_exactly(network):
    origin, proxy, receiver = network.pair()
    whole = min(CHUNK, network.size)
    data = weights(1, whole + 1002)
    origin.publish(data)
    share_sent(proxy, receiver, data)
    edges = bytearray(data)
    for at in 0, whole - 1, whole, -1:
        edges[at] ^= 1
    steps = [(bytes(edges), 0.01), (changed(data, 1, 0.1), 0.4), (weights(2, len(data)), 0.75)]
    steps += [(os.urandom(len(data)), 1.01), (weights(2, whole - 2), 0.75), (data, 0.75)]
    for data, most in steps:
        origin.publish(data)
        assert share_sent(proxy, receiver, data) <= most


def test_other_types_and_small_buffers_travel_as_differences_too(network):
    origin, proxy, receiver = network.pair()
    parts = {f"t{i}": os.urandom(size) for i, size in enumerate([*[40_004] * 20, 16 * MIB])}
    for most in 1.01, 0.05, 0.1:  # The last has its small buffers in two blocks.
        parts = {name: changed(data, 1) for name, data in parts.items()}
        tensors = [
            {
                "name": name,
                "handle": origin.stub.upload(data),
                "layout": {"dtype": "DTYPE_F32", "shape": [len(data) // 4]},
            }
            for name, data in parts.items()
        ]
        header = {"name": "m", "tensor_count": len(tensors)}
        origin.stub.Publish([{"header": header, "tensors": tensors}])
        before = proxy.sent
        receiver.load(proxy.url)
        assert proxy.sent - before <= most * sum(map(len, parts.values()))
        [opened] = receiver.stub.Open(name="m")
        assert {t.name: receiver.stub.read(t.handle) for t in opened.tensors} == parts


@on_every_backend
@pytest.mark.parametrize("between", ["copied", "not copied"])
def test_a_receiver_several_versions_behind_gets_the_differences(network, between):
    origin, proxy, late = synchronized_pair(network)
    prompt, data = network.node().start(origin.root), network.model
    for step in range(3):
        origin.publish(data := changed(data, step))
        if between == "copied":
            prompt.load(origin.url)
    assert share_sent(proxy, late, data) <= 3 * 0.05


def test_a_receiver_too_far_behind_gets_the_whole(network):
    origin, proxy, late = network.pair()
    prompt, data = network.node().start(origin.root), weights(1, MIB)
    origin.publish(data)
    late.load(proxy.url)
    for step in range(20):
        origin.publish(data := changed(data, step, 0.001))
        prompt.load(origin.url)
    assert 0.6 < share_sent(proxy, late, data) <= 0.75


def test_a_return_to_an_earlier_version_arrives_exactly(network):
    origin, proxy, receiver = synchronized_pair(network)
    for data in [changed(network.model, 1), network.model] * 2:
        origin.publish(data)
        assert share_sent(proxy, receiver, data) <= 0.05


@pytest.mark.parametrize("loss", ["a restart", "--delta-limit=0"])
def test_an_origin_without_the_earlier_version_sends_the_chunks_that_differ(network, loss):
    flags = [] if loss == "a restart" else [loss]
    origin, proxy, receiver = synchronized_pair(network, origin_flags=flags, state=not flags)
    data = (
        network.model[:CHUNK]
        + changed(network.model[CHUNK : 2 * CHUNK], 1)
        + network.model[2 * CHUNK :]
    )
    origin.publish(data)
    if loss == "a restart":
        origin.restart()
    assert 0.6 * CHUNK < share_sent(proxy, receiver, data) * network.size <= 0.75 * CHUNK


@on_every_backend
def test_differences_need_neither_side_to_be_resident(network):
    origin, proxy, receiver = synchronized_pair(network, state=True)
    data = network.model
    for step, (node, to_disk) in enumerate([(receiver, False), (receiver, True), (origin, True)]):
        node.stub.Demote(name="m", to_disk=to_disk)
        origin.publish(data := changed(data, step))
        origin.stub.Demote(name="m", to_disk=to_disk)
        assert share_sent(proxy, receiver, data) <= 0.05, step
        assert origin.info().wakes == 0
    assert origin.empties()
    assert receiver.empties()


def test_a_receiver_builds_on_what_it_had_before_a_reboot(network):
    origin, proxy, receiver = synchronized_pair(network, state=True)
    receiver.stub.Demote(name="m", to_disk=True)
    assert receiver.restart().info().tier == DISK
    origin.publish(data := changed(network.model, 1))
    assert share_sent(proxy, receiver, data) <= 0.05


def test_differences_are_not_applied_to_other_content(network):
    origin, proxy, receiver = synchronized_pair(network)
    receiver.publish(changed(network.model, 2))
    origin.publish(data := changed(network.model, 1))
    assert share_sent(proxy, receiver, data) <= 0.75


@on_every_backend
def test_the_earlier_version_stays_as_it_was_for_those_who_hold_it(network):
    origin, proxy, receiver = synchronized_pair(network)
    held = hold(receiver.stub, "m")
    origin.publish(data := changed(network.model, 1))
    assert share_sent(proxy, receiver, data) <= 0.05
    unchanged = receiver.stub.read(held) == network.model
    assert unchanged
    assert origin.settles_at(network.size), "the origin keeps the earlier version on its device"


@on_every_backend
def test_a_damaged_difference_costs_a_retry(network):
    origin, proxy, receiver = synchronized_pair(network)
    origin.publish(data := changed(network.model, 1))
    proxy.arm("flip", after=0.01)
    share_sent(proxy, receiver, data)
    assert proxy.struck.is_set()


def test_a_receiver_passes_differences_on(network):
    origin, first_proxy, middle = synchronized_pair(network)
    proxy = network.proxy(middle)
    last = network.node().start(proxy.root)
    last.load(proxy.url)
    origin.publish(data := changed(network.model, 1))
    middle.load(first_proxy.url)
    assert share_sent(proxy, last, data) <= 0.05
