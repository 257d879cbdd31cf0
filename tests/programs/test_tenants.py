"""What credentials allow, and that tenants are sealed off from each other."""

import json
import os
import types

import grpc
import numpy as np
import pytest
from programs import MIB, Daemon, Stub, credential, eventually, fails, lasting

SECRET = b"the owner's bytes"
SCALAR = {"element_bytes": 1, "devices": ["cpu"]}


@pytest.fixture
def cluster(short_path):
    (short_path / "models").mkdir()
    np.save(short_path / "models/secret.npy", np.frombuffer(SECRET, np.uint8))
    tenants = [
        {
            "name": "owner",
            "credentials": [
                credential("token-owner"),
                credential("token-reader", role="read-only"),
            ],
            "model_roots": [str(short_path / "models")],
        },
        {
            "name": "stranger",
            "credentials": [credential("token-stranger")],
            "quota": {"*": "8MiB", "cpu:1": "2MiB"},
            "pinned_quota": "8MiB",
        },
        {"name": "remote", "credentials": [credential("token-remote")], "may_map": False},
        {"name": "operator", "credentials": [credential("token-operator")], "role": "admin"},
    ]
    file, log = short_path / "tenants.json", short_path / "log"
    file.write_text(json.dumps({"tenants": tenants}))
    address = f"unix:{short_path}/socket"
    flags = ["--backend=cpu", "--cpu-devices=2", f"--listen={address}", f"--tenants={file}"]
    with log.open("w") as stderr, Daemon(*flags, stderr=stderr) as daemon:

        def connect(who):
            return Stub(address, bearer=f"token-{who}").lease(label=f"{who}-label")

        yield types.SimpleNamespace(
            address=address, connect=connect, tenants=tenants, file=file, log=log
        )
        assert daemon.stop() == 0


class Belongings:
    """One of everything that a tenant can have."""

    def __init__(self, stub):
        self.stub = stub
        self.handle = stub.upload(SECRET)
        self.stream = stub.CreateStream().stream
        self.event = stub.RecordEvent().event
        self.plan = stub.CreateCopyPlan(destination=SCALAR, source=SCALAR).plan
        self.claim = stub.Claim(name="owners-claim").claim
        self.ticket = stub.Export(handles=[self.handle]).ticket
        self.bundle = stub.publish("owners-bundle", SECRET)
        self.lease = stub.ListLeases().leases[0].id

    def check(self):
        stub = self.stub
        assert stub.read(self.handle) == SECRET
        assert list(map(lasting, stub.List().bundles)) == [lasting(self.bundle)]
        assert stub.contents("owners-bundle") == {"t": SECRET}
        assert not stub.Claim(name="owners-claim").claim
        stub.QueryEvent(event=self.event)
        shard = {"handle": stub.allocate(1)}
        source = [{"handle": self.handle}]
        stub.RunCopyPlan(plan=self.plan, destination=[shard], source=source, streams=[self.stream])


def attempts(theirs, own_handle):
    """For each RPC: a request aimed at `theirs`, and what another tenant gets. None is success."""
    handle, name = {"handle": theirs.handle}, {"name": "owners-bundle"}
    stream, event = {"stream": theirs.stream}, {"event": theirs.event}
    tensor = {"name": "t", "layout": {"dtype": "DTYPE_U8", "shape": [1]}, **handle}
    return {
        "GetInfo": ({}, None),
        "ListDevices": ({}, None),
        "GetUsage": ({}, None),
        "OpenLease": ({}, None),
        "KeepLease": ({}, None),
        "CloseLease": ({}, None),
        "Abandon": ({"call": 1}, None),
        "ListLeases": ({}, None),
        "EndLease": ({"id": theirs.lease}, "PERMISSION_DENIED"),
        "Allocate": ({"size_bytes": 1}, None),
        "Retain": (handle, "UNKNOWN_HANDLE"),
        "Release": (handle, "OTHER_LEASE"),
        "Describe": (handle, "UNKNOWN_HANDLE"),
        "Upload": ({"header": {"size_bytes": 1, **handle}, "data": b"!"}, "OTHER_LEASE"),
        "BeginWrite": ({"write": {"id": 1, "size_bytes": 1}, **handle}, "OTHER_LEASE"),
        "EndWrite": ({"write": 1}, None),
        "Download": (handle, "OTHER_LEASE"),
        "Memset": (handle, "OTHER_LEASE"),
        "Copy": ({"destination": own_handle, "source": theirs.handle}, "OTHER_LEASE"),
        "Synchronize": (stream, "OTHER_LEASE"),
        "Batch": ({"operations": [{"retain": handle}, {"download": {"handle": "$0"}}]}, None),
        "Export": ({"handles": [theirs.handle]}, "OTHER_LEASE"),
        "CreateStream": ({}, None),
        "DestroyStream": (stream, "OTHER_LEASE"),
        "RecordEvent": (stream, "OTHER_LEASE"),
        "WaitEvent": (event, "UNKNOWN_HANDLE"),
        "QueryEvent": (event, "UNKNOWN_HANDLE"),
        "DropEvent": (event, "OTHER_LEASE"),
        "CreateCopyPlan": ({"destination": SCALAR, "source": SCALAR}, None),
        "RunCopyPlan": (
            {"plan": theirs.plan, "destination": [{"handle": own_handle}], "source": [handle]},
            "OTHER_LEASE",
        ),
        "DestroyCopyPlan": ({"plan": theirs.plan}, "OTHER_LEASE"),
        "Publish": ({"header": {"tensor_count": 1, **name}, "tensors": [tensor]}, "OTHER_LEASE"),
        "Open": (name, "UNKNOWN_BUNDLE"),
        "List": ({}, None),
        "Unpublish": (name, "UNKNOWN_BUNDLE"),
        "DescribeBundle": (name, "UNKNOWN_BUNDLE"),
        "Load": ({"path": "secret.npy", **name}, "PERMISSION_DENIED"),
        "Claim": ({"name": "owners-claim"}, None),
        "DropClaim": ({"claim": theirs.claim}, "OTHER_LEASE"),
        "WaitForVersion": (name, None),
        "Move": ({"device": "cpu:1", **name}, "UNKNOWN_BUNDLE"),
        "GetDigest": (name, "UNKNOWN_BUNDLE"),
        "Lock": (name, "UNKNOWN_BUNDLE"),
        "Unlock": (name, "UNKNOWN_BUNDLE"),
        "Demote": (name, "UNKNOWN_BUNDLE"),
        "MakeRoom": ({"size_bytes": 1 << 60}, "OUT_OF_MEMORY"),
        "Offer": ({"names": ["owners-bundle"]}, None),
        "AwaitRecall": ({}, None),
    }


def attempt(stub, method, fields):
    """The reason for the call's failure or None, and all that came back."""
    call = getattr(stub, method.name)
    try:
        reply = call([fields]) if method.client_streaming else call(**fields)
        return None, (next(reply) if method.server_streaming else reply).SerializeToString()
    except grpc.RpcError as error:
        return dict(error.trailing_metadata())["gpumemd-reason"], error.details().encode()


def test_every_rpc_with_no_wrong_and_another_tenants_credentials(cluster):
    theirs = Belongings(cluster.connect("owner"))
    methods = theirs.stub.service.methods
    assert {method.name for method in methods} == set(attempts(theirs, ""))

    for method in methods:
        stranger = cluster.connect("stranger")
        fields, expected = attempts(theirs, stranger.allocate(len(SECRET)))[method.name]
        reason, reply = attempt(stranger, method, fields)
        assert reason == expected, method.name
        assert SECRET not in reply
        assert b"owner" not in reply.replace(b'"owners-bundle"', b"")
        stranger.CloseLease()

        # Not even with the owner's own lease token.
        for bearer, expected in [
            (None, "UNAUTHENTICATED"),
            ("token-wrong", "UNAUTHENTICATED"),
            (credential("token-owner")["token_sha256"], "UNAUTHENTICATED"),
            ("token-stranger", {"CloseLease": None, "EndLease": "PERMISSION_DENIED"}),
        ]:
            thief = Stub(cluster.address, bearer=bearer)
            thief.token = theirs.stub.token
            if isinstance(expected, dict):
                expected = expected.get(method.name, "LEASE_ENDED")
            assert attempt(thief, method, fields)[0] == expected, (method.name, bearer)

    theirs.check()
    theirs.stub.CloseLease()
    log = cluster.log.read_text()
    assert "owner-label" in log
    for secret in ["token-", theirs.stub.token[-32:], theirs.handle[-32:], theirs.ticket[-32:]]:
        assert secret not in log


def test_every_rpc_with_read_only_credentials_changes_nothing(cluster):
    theirs = Belongings(cluster.connect("owner"))
    denied = set()
    for method in theirs.stub.service.methods:
        reader = cluster.connect("reader")
        own = reader.Allocate(size_bytes=len(SECRET), staging=True).buffer.handle
        if attempt(reader, method, attempts(theirs, own)[method.name][0])[0] == "PERMISSION_DENIED":
            denied.add(method.name)
        reader.CloseLease()
    changes = {"Allocate", "Publish", "Unpublish", "Load", "Claim", "Move", "EndLease"}
    assert denied == changes | {"Lock", "Unlock", "Demote"}

    reader = cluster.connect("reader")
    assert reader.contents("owners-bundle") == {"t": SECRET}
    retained = reader.Retain(handle=theirs.handle).buffer.handle
    with fails("READ_ONLY"):
        reader.Memset(handle=reader.Retain(handle=retained).buffer.handle)
    with fails("READ_ONLY"):
        reader.Export(handles=[retained], writable=True)
    with fails("OUT_OF_MEMORY", "read-only"):
        reader.Allocate(size_bytes=1025 * MIB, staging=True)
    reader.token = theirs.stub.token
    with fails("PERMISSION_DENIED", "read-only"):
        reader.Memset(handle=theirs.handle)
    theirs.check()


def test_read_only_credentials_leave_half_of_a_quota_however_small_their_staging(cluster):
    cluster.tenants[0]["quota"] = {"*": "16MiB"}
    cluster.file.write_text(json.dumps({"tenants": cluster.tenants}))
    owner = cluster.connect("owner")
    assert eventually(lambda: owner.GetUsage().tenants[0].devices[0].limit_bytes == 16 * MIB)
    readers = [cluster.connect("reader") for _ in range(16)]
    calls = [r.Allocate(size_bytes=1, staging=True, dedicated=True, future=True) for r in readers]
    assert sum(call.exception() is None for call in calls) == 4
    owner.allocate(8 * MIB)


def test_another_tenants_handle_looks_like_one_that_never_was(cluster):
    owner, stranger = cluster.connect("owner"), cluster.connect("stranger")
    live = owner.allocate(1)
    gone = cluster.connect("owner")
    handles = [live, live[:-8] + "0" * 8, gone.allocate(1)]
    gone.CloseLease()
    for name in ("Describe", "Memset"):
        method = owner.service.methods_by_name[name]
        assert len({attempt(stranger, method, {"handle": handle}) for handle in handles}) == 1


def test_names_are_each_tenants_own(cluster):
    owner, stranger = cluster.connect("owner"), cluster.connect("stranger")
    owner.Claim(name="x")
    assert stranger.Claim(name="x").claim
    owner.publish("x", b"one")
    stranger.publish("x", b"two")
    assert [stub.contents("x")["t"] for stub in (owner, stranger)] == [b"one", b"two"]


@pytest.mark.parametrize("size", [1000, 2 * MIB])
def test_freed_memory_reaches_another_tenant_as_zeros(cluster, size):
    owner, stranger = cluster.connect("owner"), cluster.connect("stranger")
    owner.Release(handle=owner.upload(b"\xa5" * 2 * MIB))
    with stranger.mapping(stranger.allocate(size)) as [block]:
        assert os.pread(block, 4 * MIB, 0) == bytes(2 * MIB)


def test_only_an_admin_sees_and_ends_other_tenants_leases(cluster):
    owner, stranger, admin = map(cluster.connect, ["owner", "stranger", "operator"])
    owner.publish("x", SECRET)
    owner.allocate(1000)
    usage = stranger.GetUsage()
    assert [tenant.tenant for tenant in usage.tenants] == ["stranger"]
    assert (usage.total.reserved_bytes, usage.leases, usage.handles, usage.bundles) == (0, 1, 0, 0)

    seen = {tenant.tenant: tenant for tenant in admin.GetUsage().tenants}["owner"]
    assert (seen.memory.used_bytes, seen.bundle_bytes) == (1000 + len(SECRET), len(SECRET))
    assert seen.transferred_bytes["upload"] == len(SECRET)
    assert not admin.List().bundles

    first = admin.ListLeases(page_size=2)
    rest = admin.ListLeases(page_token=first.next_page_token)
    leases = [*first.leases, *rest.leases]
    assert [lease.tenant for lease in leases] == ["owner", "stranger", "operator"]
    assert dict(leases[0].held_bytes) == {"cpu:0": 1000}
    admin.EndLease(id=leases[0].id)
    with fails("LEASE_ENDED"):
        owner.allocate(1)
    with fails("LEASE_ENDED"):
        admin.EndLease(id=leases[0].id)


def test_a_quota_counts_all_of_a_tenant_and_nobody_else(cluster):
    first, second, owner = map(cluster.connect, ["stranger", "stranger", "owner"])
    first.publish("x", bytes(3 * MIB))
    held = second.allocate(4 * MIB)
    with fails("OUT_OF_MEMORY", 'tenant "stranger" is out of its quota of memory on cpu:0'):
        first.allocate(1)
    with fails("OUT_OF_MEMORY", "on cpu:1"):
        first.Move(name="x", device="cpu:1")
    first.Allocate(size_bytes=4 * MIB, pinned=True)
    with fails("OUT_OF_MEMORY", "pinned memory"):
        first.Allocate(size_bytes=1, pinned=True, staging=True)
    owner.allocate(64 * MIB)
    second.Release(handle=held)
    first.allocate(4 * MIB)

    cluster.tenants[1]["quota"] = {first.ListDevices().devices[0].uuid.upper(): "16MiB"}
    cluster.file.write_text(json.dumps({"tenants": cluster.tenants}))
    assert eventually(lambda: first.GetUsage().tenants[0].devices[0].limit_bytes == 16 * MIB)
    first.allocate(8 * MIB)


def test_mapping_is_a_permission(cluster):
    stub = cluster.connect("remote")
    assert not stub.GetInfo().may_map
    with fails("PERMISSION_DENIED", "may not map"):
        stub.Export(handles=[stub.allocate(1)])
