"""Each limit refuses at once and by name, and others are served meanwhile."""

import queue

import pytest
from programs import GIB, MIB, ROOT, SANITIZED, Daemon, Stub, eventually, fails, peak_memory

SCALAR = {"element_bytes": 1, "devices": ["cpu"]}

# How to make one more of what a limit counts, and the words of its refusal.
MAKERS = {
    "leases": (lambda stub, n: stub.OpenLease(), "leases"),
    "bundles": (lambda stub, n: stub.publish(f"name{n}", b""), "bundles"),
    "handles": (lambda stub, n: stub.allocate(0), "handles"),
    "streams": (lambda stub, n: stub.CreateStream(), "streams"),
    "events": (lambda stub, n: stub.RecordEvent(), "events"),
    "plans": (lambda stub, n: stub.CreateCopyPlan(destination=SCALAR, source=SCALAR), "plans"),
    "claims": (lambda stub, n: stub.Claim(name=f"name{n}"), "claims"),
    "exports": (lambda stub, n: stub.Export(), "tickets and mappings"),
}


CAPPED = [] if SANITIZED else ["prlimit", f"--data={6 * GIB}"]


@pytest.fixture
def limited(short_path):
    daemons = []

    def start(*flags, **limits):
        flags += tuple(f"--limit={name}={value}" for name, value in limits.items())
        address = f"unix:{short_path}/socket"
        daemons.append(Daemon("--backend=cpu", f"--listen={address}", *flags, wrapper=CAPPED))
        stub = Stub(address, timeout=30).lease()
        stub.pid = daemons[-1].process.pid
        return stub

    yield start
    for daemon in daemons:
        with daemon:
            assert daemon.stop() == 0


@pytest.mark.parametrize("limit", MAKERS)
def test_a_count_is_limited(limited, limit):
    stub = limited(**{limit: 3})
    make, words = MAKERS[limit]
    assert getattr(stub.GetInfo().limits, limit) == 3
    for n in range(1 if limit == "leases" else 0, 3):
        make(stub, n)
    with fails("LIMIT_EXCEEDED", f"already has 3 {words}"):
        make(stub, 3)
    if limit == "bundles":
        make(stub, 0)  # A new version is no new name.
        stub.Unpublish(name="name0")
    else:
        stub.CloseLease()
    make(stub.lease() if limit != "leases" else Stub(stub.address), 3)


def test_an_open_that_does_not_fit_leaves_no_handles(limited):
    stub = limited(handles=3)
    stub.publish("x", a=b"1", b=b"2", c=b"3")
    stub.allocate(0)
    with fails("LIMIT_EXCEEDED"):
        list(stub.Open(name="x"))
    assert stub.GetUsage().handles == 1


def test_a_manifest_is_refused_while_it_arrives(limited):
    stub = limited(manifest_bytes=MIB, bundle_tensors=5000)
    with fails("LIMIT_EXCEEDED", "5001 tensors"):
        stub.Publish([{"header": {"name": "x", "tensor_count": 5001}}])

    def endless():
        yield {"header": {"name": "x", "tensor_count": 5000}}
        while True:
            yield {"tensors": [{"name": "n" * 4000, "layout": {"dtype": "DTYPE_U8"}}]}

    with fails("LIMIT_EXCEEDED", f"at most {MIB}"):
        stub.Publish(endless())


def test_a_client_with_stalled_transfers_stops_no_other(limited):
    greedy = limited(calls_in_flight=32)
    handle = greedy.allocate(8)
    messages = queue.Queue()
    stalled = [greedy.Upload(iter(messages.get, None), future=True) for _ in range(8)]
    try:
        assert eventually(lambda: sum(call.done() for call in stalled) == 4)
        with fails("LIMIT_EXCEEDED", "lease already has 4 calls in flight"):
            greedy.Describe(handle=handle)
        other = Stub(greedy.address).lease()
        assert other.read(other.upload(b"served")) == b"served"
        greedy.CloseLease()
    finally:
        for _ in stalled:
            messages.put(None)
    assert eventually(lambda: all(call.done() for call in stalled))


def test_a_tenants_calls_in_flight_are_limited(limited):
    stub = limited(calls_in_flight=8)
    waiters = [Stub(stub.address).lease() for _ in range(9)]
    waiting = [waiter.WaitForVersion(name="x", wait_ms=20_000, future=True) for waiter in waiters]
    assert eventually(lambda: any(call.done() for call in waiting))
    with fails("LIMIT_EXCEEDED", "tenant already has 8 calls in flight"):
        next(call for call in waiting if call.done()).result()
    for call in waiting:
        call.cancel()
    assert eventually(lambda: stub.Synchronize(future=True).exception() is None)


def test_a_lease_has_few_keep_lease_calls(limited):
    stub = limited()
    attached = [stub.KeepLease() for _ in range(17)]
    with fails("LIMIT_EXCEEDED", "16 KeepLease calls"):
        list(map(next, attached))


def fill(stub, operation):
    """Repeats an operation until it is refused, and returns that failure."""
    batch = stub.request("Batch", operations=[operation] * stub.GetInfo().limits.batch_operations)
    while not (reply := stub.Batch(batch)).HasField("failure"):
        pass
    assert reply.failure.reason == "LIMIT_EXCEEDED"
    return reply.failure


@pytest.mark.skipif(SANITIZED, reason="the sanitizers need more memory and time than the caps")
@pytest.mark.parametrize(
    "operation",
    [
        {"allocate": {}},
        {"record_event": {}},
        {"create_stream": {}},
        {"create_copy_plan": {"destination": SCALAR, "source": SCALAR}},
    ],
    ids=lambda operation: next(iter(operation)),
)
def test_the_default_limits_bound_the_daemons_own_memory(limited, operation):
    stub = limited()
    fill(stub, operation)
    assert peak_memory(stub.pid) < stub.GetInfo().limits.bookkeeping_bytes + 128 * MIB


def test_one_budget_covers_all_leases_and_leaves_a_second_one_room(limited):
    first = limited(bookkeeping_bytes=4 * MIB)
    second = Stub(first.address).lease()
    assert "the lease" in fill(first, {"allocate": {}}).message
    assert second.read(second.upload(b"served")) == b"served"
    assert "the tenant" in fill(second, {"record_event": {}}).message
    first.CloseLease()
    assert eventually(lambda: second.RecordEvent(future=True).exception() is None)


def test_metadata_counts_towards_the_budget_until_its_bundle_goes(limited):
    stub = limited(bookkeeping_bytes=8 * MIB)

    def publish(name):
        stub.Publish([{"header": {"name": name, "metadata": {"key": "v" * 1_000_000}}}])

    for name in "abcabc":
        publish(name)
    with fails("LIMIT_EXCEEDED", "bookkeeping_bytes"):
        publish("d")
    stub.Unpublish(name="a")
    publish("d")


def test_bundles_of_ended_leases_leave_readers_a_share_of_the_budget(limited):
    stub = limited(bookkeeping_bytes=4 * MIB)

    def fill_with_bundles():
        for n in range(1000):
            stub.CloseLease()
            made = stub.lease().Batch(operations=[{"allocate": {}}] * 200).results
            tensors = {str(i): (each.allocate.buffer.handle, 0) for i, each in enumerate(made)}
            stub.publish_handles(f"name{n}", **tensors)

    with fails("LIMIT_EXCEEDED", "the tenant's bundles"):
        fill_with_bundles()
    stub.CloseLease()
    assert sum(len(part.tensors) for part in stub.lease().Open(name="name0")) == 200


def test_a_tenants_connections_for_mapping_are_limited(limited):
    stub = limited(leases=1)
    handle = stub.allocate(1)
    with stub.mapping(handle), stub.mapping(handle), stub.descriptor_socket() as ask:
        refusal = ask(f"map {stub.Export(handles=[handle]).ticket}")
        assert refusal.startswith("error LIMIT_EXCEEDED the tenant already has 2 connections")


def test_the_manual_states_every_limit(limited):
    manual = (ROOT / "docs/limits.md").read_text().splitlines()
    # Two are lower where the host has little memory, or the keeper few descriptors.
    stub = limited("--keeper=none")
    if stub.GetInfo().limits.bookkeeping_bytes < GIB:
        pytest.skip("this host has too little memory for the default budget")
    for field, value in stub.GetInfo().limits.ListFields():
        [row] = [line for line in manual if line.startswith(f"| `{field.name}` |")]
        assert f"| {value:,} |" in row or f"| {value // MIB:,} MiB |" in row
