"""Reading and reloading the tenants file. test_tenants.py has what tenants may and may not do."""

import json
import signal

import pytest
from programs import MIB, eventually, fails, run
from secured import (
    HEALTH,
    SERVING,
    LoggedDaemon,
    code_of,
    connect,
    tenant,
    token,
    write_tenants,
)

LOOPBACK = "--listen=127.0.0.1:0"
READ_ONLY, READ_WRITE, ADMIN = 1, 2, 3


def test_every_listener_needs_a_known_token_except_for_health(short_path):
    flags = [LOOPBACK, f"--listen={short_path}/s", write_tenants(short_path / "t", tenant("a"))]
    with LoggedDaemon(short_path, *flags) as daemon:
        for address in daemon.addresses:
            assert connect(address, bearer="a-secret").GetInfo().tenant == "a"
            assert connect(address, bearer="a-secret", scheme="bearer").GetInfo().tenant == "a"
            assert connect(address, HEALTH).Check().status == SERVING
            with fails("UNAUTHENTICATED", "needs a token"):
                connect(address).GetInfo()
            with fails("UNAUTHENTICATED", "Bearer TOKEN"):
                connect(address, bearer="a-secret", scheme="Basic").GetInfo()
            for wrong in ("a-secre", "a-secret2", "", token("a-secret")["token_sha256"]):
                with fails("UNAUTHENTICATED"):
                    connect(address, bearer=wrong).GetInfo()


def test_each_key_takes_effect(short_path):
    credentials = [token("boss"), token("reader", role="read-only")]
    tenants = [
        tenant("plain"),
        tenant("bare", model_roots=[], may_map=False, quota={"*": 4 * MIB}, pinned_quota="2MiB"),
        tenant("staff", credentials=credentials, role="admin", model_roots=["/x", "/y"]),
    ]
    flags = [LOOPBACK, write_tenants(short_path / "t", *tenants), f"--model-root={short_path}"]
    with LoggedDaemon(short_path, *flags) as daemon:

        def rights(bearer):
            info = connect(daemon.addresses[0], bearer=bearer).GetInfo()
            return info.tenant, info.role, info.may_map, list(info.model_roots)

        assert rights("plain-secret") == ("plain", READ_WRITE, True, [str(short_path)])
        assert rights("bare-secret") == ("bare", READ_WRITE, False, [])
        assert rights("boss") == ("staff", ADMIN, True, ["/x", "/y"])
        assert rights("reader") == ("staff", READ_ONLY, True, ["/x", "/y"])
        stub = connect(daemon.addresses[0], bearer="bare-secret").lease()
        for size, pinned in ((4 * MIB, False), (2 * MIB, True)):
            stub.Allocate(size_bytes=size, pinned=pinned)
            with fails("OUT_OF_MEMORY"):
                stub.Allocate(size_bytes=MIB, pinned=pinned)


def test_a_swap_of_links_as_kubernetes_makes_is_noticed(short_path):
    for version, quota in (("1", "2MiB"), ("2", "8MiB")):
        (short_path / version).mkdir()
        tenants = tenant("a", quota={"cpu": quota}), tenant(version)
        write_tenants(short_path / version / "tenants.json", *tenants)
    (short_path / "..data").symlink_to("1")
    (short_path / "tenants.json").symlink_to("..data/tenants.json")
    with LoggedDaemon(short_path, LOOPBACK, f"--tenants={short_path}/tenants.json") as daemon:
        a, first, second = (connect(*daemon.addresses, bearer=f"{name}-secret") for name in "a12")
        a.lease(ttl_ms=600_000), first.lease()
        with fails("OUT_OF_MEMORY"):
            a.allocate(8 * MIB)
        (short_path / "..new").symlink_to("2")
        (short_path / "..new").rename(short_path / "..data")
        assert eventually(lambda: code_of(second.GetInfo) == "OK")
        assert a.allocate(8 * MIB)
        with fails("UNAUTHENTICATED"):
            first.allocate(1)


def document(*tenants):
    return json.dumps({"tenants": tenants})


MISTAKES = [
    ("", "ends too soon"),
    (document(tenant("a"))[:-9], "ends too soon"),
    ('{"tenants":\n [hunter2]}', "line 2, column 3"),
    ("[]", "must be an object"),
    ("{}", "an array named tenants"),
    ('{"tenant": []}', 'unknown key "tenant"; did you mean "tenants"?'),
    ('{"tenants": [], "tenants": []}', 'the key "tenants" is repeated'),
    ('{"tenants": [1e999]}', "too large"),
    (document(tenant("a"), 7), "tenant 2: it must be an object"),
    (document({"credentials": []}), "tenant 1: it has no name"),
    (document(tenant("")), "name: it must be a string that is not empty"),
    (document(tenant("n" * 257)), "name: it has 257 bytes, and at most 256"),
    (document({"name": "a"}), 'tenant "a": it must have an array named credentials'),
    (document(tenant("a"), tenant("a")), 'tenant "a": it is listed twice'),
    (document(tenant("a", qouta={})), 'tenant "a": unknown key "qouta"; did you mean "quota"?'),
    (document(tenant("a", role="root")), 'role: it must be "read-only"'),
    (document(tenant("a", may_map="no")), "may_map: it must be true or false"),
    (document(tenant("a", quota="1GiB")), "quota: it must be an object"),
    (document(tenant("a", quota={"cpu": "lots"})), 'quota: "cpu": "lots" is not a size'),
    (document(tenant("a", quota={"cdua:0": 1})), "cdua:0"),
    (document(tenant("a", pinned_quota=-1)), "pinned_quota: it must be a size"),
    (document(tenant("a", model_roots=["models"])), "absolute paths"),
    (document(tenant("a", credentials=[{"token": "hunter2"}])), 'unknown key "token"'),
    (document(tenant("a", credentials=[{"token_sha256": "hunter2"}])), "64 hexadecimal digits"),
    (document(tenant("a", credentials=[token("")])), "an empty token"),
    (document(tenant("a", credentials=[{}])), "either token_sha256 or certificate"),
    (document(tenant("a", credentials=[token("x", certificate="x")])), "either"),
    (
        document(tenant("a"), tenant("b", credentials=[token("b"), token("a-secret")])),
        'tenant "b": credential 2: it is listed twice',
    ),
]


def test_a_bad_file_is_explained_and_keeps_the_old_one(short_path):
    path = short_path / "t"
    with LoggedDaemon(short_path, LOOPBACK, write_tenants(path, tenant("old"))) as daemon:
        stub = connect(*daemon.addresses, bearer="old-secret")
        for text, message in MISTAKES:
            with daemon.logs(message):
                path.write_text(text)
                daemon.process.send_signal(signal.SIGHUP)
            assert f"keeping the previous tenants: {path}: " in daemon.log.splitlines()[-1]
            assert stub.GetInfo().tenant == "old"
        assert "hunter2" not in daemon.log
        with daemon.logs("reloaded the tenants"):
            write_tenants(path)
            daemon.process.send_signal(signal.SIGHUP)
        assert code_of(stub.GetInfo) == "UNAUTHENTICATED"


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "No such file"), (".", "not a regular"), ("bad", "not JSON")]
)
def test_it_does_not_start_with_a_bad_file(tmp_path, name, message):
    (tmp_path / "bad").write_text("tenants:")
    result = run("gpumemd", "--backend=cpu", LOOPBACK, f"--tenants={tmp_path / name}", text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
