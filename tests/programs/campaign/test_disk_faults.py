"""A kill, a failure or a short write at each step of each change to the state folder."""

import itertools

import grpc
import pytest
from programs import BIN, eventually
from tiered_host import make_tiered_host, publish, read, tiers, weights

SIZE = 50_000
OLD, NEW = weights(1, SIZE), weights(2, SIZE)


def demote(stub):
    stub.Demote(name="x", to_disk=True)


def publish_transient(stub):
    publish(stub, "x", NEW, durability="DURABILITY_NONE")


# What comes first, the change, and what the name has before and after that.
CHANGES = {
    "commit": (None, lambda stub: publish(stub, "x", NEW), OLD, NEW),
    "removal": (None, lambda stub: stub.Unpublish(name="x"), OLD, None),
    "demotion": (publish_transient, demote, NEW, NEW),
    "promotion": (demote, lambda stub: read(stub, "x"), OLD, OLD),
}


def failure_of(change, stub):
    try:
        change(stub)
    except grpc.RpcError as error:
        return error.details()
    return None


def contents(stub):
    return read(stub, "x") if "x" in tiers(stub) else None


@pytest.mark.parametrize("fault", ["kill", "fail", "short"])
@pytest.mark.parametrize(
    ("change", "keeper"), [*itertools.product(CHANGES, [False, True])], ids=str
)
def test_a_fault_at_any_step_loses_and_leaks_nothing(short_path, request, change, keeper, fault):
    prepare, make, before, after = CHANGES[change]
    orders = short_path / "orders"
    for host in make_tiered_host(short_path, request.config.getoption("campaign_backend")):
        host.environment |= {
            "LD_PRELOAD": str(BIN.parent / "libfaulty_disk.so"),
            "FAULTY_DISK": str(orders),
        }
        if keeper:
            host.start_keeper()
        stub = host.start()
        for step in itertools.count():
            publish(stub, "x", OLD)
            if prepare:
                prepare(stub)
            orders.write_text(f"{fault} {step}")
            possible = [after]
            if error := failure_of(make, stub):
                assert fault == "kill" or (fault == "fail" and "No space left" in error)
                possible = [before, after] if fault == "kill" else [before]
                if prepare is publish_transient and not keeper:
                    possible.append(OLD)  # Its publisher had opted out.
            if orders.exists():
                orders.unlink()
                break
            if fault != "kill":
                assert contents(stub) == possible[0], step
                used = stub.GetUsage().total.used_bytes
                assert used <= 2 * SIZE, step
            stub = host.start()
            assert contents(stub) in possible, step
            if "x" in tiers(stub):
                stub.Unpublish(name="x")
            assert not host.files(), step
            assert eventually(lambda stub=stub: stub.GetUsage().total.reserved_bytes == 0), step
        assert step >= 2
