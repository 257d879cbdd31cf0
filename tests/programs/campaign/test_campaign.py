"""The fault campaign. `--campaign-rounds` makes it long, and `--soak-seconds` runs the soak.

Clients run seeded random operations and check each byte against a model, while they, the daemon and
the keeper are killed and paused and a proxy cuts connections. On a GPU:

    pytest tests/programs/campaign -s --campaign-rounds 11 --campaign-backend gpu
    pytest tests/programs/campaign -s -k soak --soak-seconds 300 --campaign-backend gpu
"""

import os
import time
from pathlib import Path

import pytest
from conductor import Campaign
from history import History
from programs import MIB, eventually

pytestmark = pytest.mark.timeout(0)  # Each step has its own.


def assert_back_to(campaign, start):
    # The tenant's log of mappings is two files, which stay.
    most = {key: count + 2 * key.endswith("descriptors") for key, count in start.items()}
    if "VK_INSTANCE_LAYERS" in campaign.environment:  # The first work starts two of theirs.
        most["daemon's threads"] += 2

    def excess():
        return {k: (most[k], now) for k, now in campaign.resources().items() if now > most[k]}

    assert eventually(lambda: not excess(), 60), excess()


def test_nothing_is_lost_or_wrong_under_faults(request, short_path):
    option = request.config.getoption
    with Campaign(short_path, option("campaign_backend"), option("campaign_seed"), 64, MIB) as c:
        c.start_servers()
        start = c.resources()
        c.start_clients()
        lesser = [c.kill_clients, c.pause_clients, c.cut_connections, c.stall_connections]
        lesser += [c.pause_daemon, c.pause_keeper, c.kill_keeper]
        for _ in range(option("campaign_rounds")):
            c.harm([*lesser, c.kill_daemon, c.kill_daemon, c.kill_daemon_under_paused_keeper])
        c.harm(lesser)  # So that the daemon that is counted at the end has been through them too.
        c.harm([c.time_out_clients])
        c.finish()
        assert_back_to(c, start)
        print(*c.counts.items(), sep="\n")
        for event in ("ack", "fault", "raced", "interrupted", "audited"):
            assert c.counts[event], event
        assert c.daemon.stop() == 0


def test_nothing_is_lost_or_wrong_under_eviction_and_reboots(request, short_path):
    option = request.config.getoption
    flags = [f"--state-dir={short_path}/state", "--pinned-limit=256MiB"]
    with Campaign(
        short_path, option("campaign_backend"), option("campaign_seed"), 8, 4 * MIB, flags
    ) as c:
        c.start_servers()
        start = c.resources()
        c.start_clients()
        for _ in range(option("campaign_rounds")):
            c.harm([c.kill_clients, c.kill_daemon, c.kill_everything, c.evict] * 2)
        c.harm([c.evict, c.evict])
        c.finish()
        assert_back_to(c, start)
        print(*c.counts.items(), sep="\n")
        assert c.counts["woken"]
        assert not list(short_path.glob("state/bundles/*"))
        assert c.daemon.stop() == 0


def heap_mib(process):
    """Resident memory that is not shared, as host storage is."""
    _, resident, shared, *_ = Path(f"/proc/{process.pid}/statm").read_text().split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE") // MIB


def test_a_soak_ends_with_flat_memory(request, short_path):
    seconds = request.config.getoption("soak_seconds")
    if not seconds:
        pytest.skip("a soak takes minutes; ask for one with --soak-seconds")
    with Campaign(short_path, request.config.getoption("campaign_backend"), 1, 8, 32 * MIB) as c:
        c.start_servers()
        start = c.resources()
        c.start_clients()
        samples, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            c.harm([c.kill_clients, c.cut_connections])
            reserved = c.stub.GetUsage().total.reserved_bytes
            samples.append((heap_mib(c.daemon.process), reserved // MIB))
        fifths = [samples[i * len(samples) // 5 : (i + 1) * len(samples) // 5] for i in range(5)]
        heap, blocks = ([max(s[column] for s in fifth) for fifth in fifths] for column in (0, 1))
        print(f"Peak MiB in each fifth: heap {heap}, blocks {blocks}")
        c.finish()
        print(*c.counts.items(), sep="\n")
        assert_back_to(c, start)
        assert heap[4] <= 1.1 * max(heap[1:3])
        assert c.daemon.stop() == 0


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (["try 5 0", "ack 5 100 1 a", "saw 0 0 0 b"], "found 0"),
        (["try 5 0", "ack 5 100 0 a", "saw 0 0 0 a"], "found 0"),
        (["try 5 0", "ack 5 100 1 a", "try 6 100", "ack 6 101 1 a", "saw 5 100 1 b"], "found 5"),
        (["try 5 0", "saw 5 100 1 a", "saw 5 101 1 a"], "published twice"),
        (["try 5 0", "ack 5 100 0 a", "saw 0 0 0 b", "try 6 0", "ack 6 100 1 b"], "repeated"),
    ],
)
def test_the_judge_notices_what_must_not_happen(lines, complaint):
    history = History()
    for line in lines[:-1]:
        history.read(line)
    with pytest.raises(AssertionError, match=complaint):
        history.read(lines[-1])
