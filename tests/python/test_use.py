"""Workers that share a device which has room for only some of their models."""

import contextlib
import gc
import threading

import numpy as np
import pytest
from support import MIB, PATIENCE, Program, run, wait_until

import gpumemd
from gpumemd import Tier

SIZE = 4 * MIB
pytestmark = pytest.mark.gpumemd(backend="cpu", memory_limit=2 * SIZE, state=True, allow_leaks=True)


@pytest.fixture(autouse=True)
def _models(client):
    for name in "abcd":
        client.publish(name, {"w": np.full(SIZE, ord(name), np.uint8)})


def worker(client, name):
    """A mapping that the daemon may recall, and an array over it."""
    with client.open(name) as bundle:
        mapping = bundle.map()
    with mapping.use():
        return mapping, mapping["w"].numpy()


def test_an_idle_worker_lets_go_and_comes_back_at_its_addresses(daemon, client):
    (a, values), (b, _) = (worker(daemon.connect(), name) for name in "ab")
    with a.use():
        pass
    with client.open("c"):
        assert (a.mapped, b.mapped) == (True, False)
        with client.open("d"):
            assert not a.mapped
            with pytest.raises(gpumemd.OutOfMemoryError, match=r'"c" \(4 MiB, open by'), a.use():
                pass
        with a.use():
            assert (values == ord("a")).all()
    assert client.demote("a").tier is Tier.DISK
    assert not a.mapped


def test_a_model_in_use_stays_until_its_last_user_leaves(client, threads):
    (a, values), (b, _) = (worker(client, name) for name in "ab")
    client.lock("c")
    entered = []

    def enter(mapping, timeout=PATIENCE):
        with mapping.use(timeout=timeout):
            entered.append(mapping.info.name)

    with a.use():
        with pytest.raises(gpumemd.OutOfMemoryError, match=r'"a" \(4 MiB, in use by lease'):
            threads.submit(enter, b, 0.05).result()
        first = threads.submit(enter, b)
        wait_until(lambda: a._offer._is_recalled)
        second = threads.submit(enter, a)
        with a.use():
            assert (values == ord("a")).all()
        assert not entered
    first.result(), second.result()
    assert entered[-1] == "a"


def test_a_thread_never_waits_for_itself(client):
    (a, _), (b, _), (c, _) = (worker(client, name) for name in "abc")
    with a.use(), b.use(), pytest.raises(gpumemd.OutOfMemoryError, match="by the caller"), c.use():
        pass


def test_two_that_would_wait_for_each_other_are_told(daemon, threads):
    pairs = [[worker(daemon.connect(), name)[0]] for name in "ab"]
    for pair, name in zip(pairs, "cd", strict=True):
        pair.append(worker(gpumemd.Client(pair[0]._connection), name)[0])
    both_inside = threading.Barrier(2)

    def nest(pair):
        with contextlib.suppress(gpumemd.BusyError), pair[0].use(timeout=PATIENCE):
            both_inside.wait()
            with pair[1].use(timeout=PATIENCE):
                return "entered"
        return "told"

    assert "told" in list(threads.map(nest, pairs))


WORKER = """
    import threading
    client, name = gpumemd.connect(), sys.argv[1]
    with client.open(name) as bundle:
        mapping = bundle.map()
    with mapping.use():
        values = mapping["w"].numpy()
    print("ready"), input()
    counts, stop = [0, 0], threading.Event()
    def serve(thread):
        while not stop.is_set():
            with mapping.use():
                assert values[::4096].sum() == ord(name) * 1024
            counts[thread] += 1
    threads = [threading.Thread(target=serve, args=(i,)) for i in range(2)]
    [thread.start() for thread in threads]
    while min(counts) < 20 and all(thread.is_alive() for thread in threads):
        stop.wait(0.01)
    print(min(counts) >= 20), input()
    stop.set()
    [thread.join() for thread in threads]
"""


def test_busy_workers_all_get_their_turns_even_if_one_is_killed(daemon, client):
    with contextlib.ExitStack() as running:
        programs = []
        for name in "abcda":
            programs.append(running.enter_context(Program(WORKER, name, address=daemon.address)))
            assert programs[-1].read() == "ready"
        for program in programs:
            program.tell()
        wait_until(lambda: client.usage().tenants["default"].wakes > 12)
        programs.pop(1).process.kill()
        # Each goes on competing until all have been served.
        assert [program.read() for program in programs] == ["True"] * 4
        for program in programs:
            program.tell()
            program.finish()


def test_nobody_is_refused_room_that_another_is_just_taking(client, threads):
    mappings = [worker(client, name)[0] for name in "abcd"]

    def take_turns(first):
        for turn in range(50):
            mapping = mappings[(first + turn * (1 + first % 3)) % 4]
            with mapping.use():
                assert mapping["w"].numpy()[-1] == ord(mapping.info.name)

    with client.allocate(SIZE):  # Leaves room for one.
        list(threads.map(take_turns, range(6)))
    assert client.usage().tenants["default"].wakes > 20


def test_a_version_that_only_a_worker_has_is_never_let_go_of(daemon, client):
    mapping, values = worker(client, "a")
    client.publish("a", {"w": np.zeros(SIZE, np.uint8)})
    with client.open("b"), pytest.raises(gpumemd.OutOfMemoryError):
        client.open("c")
    daemon.restart()
    with mapping.use():
        pass
    client.reconnect()
    with mapping.use():
        assert (values == ord("a")).all()


def test_workers_go_on_cooperating_after_a_restart(daemon, client):
    mapping, values = worker(client, "a")
    daemon.stop()
    with mapping.use():
        assert (values == ord("a")).all()
    daemon.start()
    wait_until(lambda: not mapping.mapped)
    with mapping.use():
        assert (values == ord("a")).all()
    assert daemon.connect().demote("a").tier is Tier.DISK


def test_an_offer_keeps_neither_its_mapping_nor_its_client(daemon, client):
    worker(daemon.connect(), "a")
    gc.collect()
    wait_until(lambda: len(client.list_leases()) == 1)


def test_a_damaged_bundle_is_built_again(daemon, client):
    client.demote("d")
    next(daemon.state_dir.glob("bundles/*@d-*.data")).write_bytes(b"")
    assert list(client.open_or_build("d", lambda: {"new": np.zeros(1)})) == ["new"]


@pytest.mark.parametrize(("durable", "at_once"), [(True, True), ("later", False), (False, False)])
def test_a_publisher_chooses_when_it_is_durable(client, durable, at_once):
    assert client.publish("e", {"w": np.zeros(9)}, durable=durable).durable is at_once
    if durable:
        wait_until(lambda: client.describe_bundle("e").bundle.durable)
    with pytest.raises(gpumemd.InvalidArgumentError, match="durable must be"):
        client.publish("e", {}, durable="soon")


def test_a_waiter_holds_up_no_other_and_its_recall_ends_with_it(daemon, client, threads):
    client.publish("small", {"w": np.zeros(MIB * 2, np.uint8)})
    client.publish("large", {"w": np.zeros(MIB * 6, np.uint8)})
    (small, _), (theirs, _) = (worker(daemon.connect(), name) for name in ("small", "large"))
    (mine, _), (a, _) = (worker(client, name) for name in ("large", "a"))
    client.demote("small")

    def enter(mapping, timeout):
        with mapping.use(timeout=timeout):
            return True

    with a.use():
        waiter = threads.submit(enter, theirs, 2)
        wait_until(lambda: a._offer._is_recalled)
        with pytest.raises(gpumemd.OutOfMemoryError, match="by the caller"):
            enter(mine, PATIENCE)
        with pytest.raises(gpumemd.OutOfMemoryError, match="by the caller"):
            client.open("large")
        assert threads.submit(enter, small, PATIENCE).result()
        assert not waiter.done()
        assert isinstance(waiter.exception(), gpumemd.OutOfMemoryError)
        assert threads.submit(enter, a, PATIENCE).result()
    assert a.mapped


def test_ctrl_c_leaves_a_mapping_usable(daemon):
    source = """
        import random, signal, threading
        client = gpumemd.connect()
        mapping = client.open("a").map()
        for _ in range(100):
            timer = threading.Timer(random.uniform(0, 0.01), os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                while True:
                    with mapping.use(timeout=5):
                        mapping._offer.recall()
            except KeyboardInterrupt:
                timer.join()
        client.demote("a")
    """
    run(source, address=daemon.address)
