"""TLS, which addresses need it, and clients that have not authenticated."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess

import pytest
from programs import MIB, eventually, fails, run
from secured import (
    HEALTH,
    SERVING,
    Identity,
    LoggedDaemon,
    code_of,
    connect,
    openssl,
    scrape,
    tenant,
    write_tenants,
)

LOOPBACK = "--listen=127.0.0.1:0"


@pytest.fixture
def authority(short_path):
    return Identity(short_path, "authority")


@pytest.fixture
def server(authority):
    return authority.serve()


def test_tcp_needs_tls_and_the_unix_socket_stays_plain(short_path, authority, server):
    with LoggedDaemon(short_path, LOOPBACK, f"--listen={short_path}/s", *server.flags) as daemon:
        tcp, unix = daemon.addresses
        stub, data = connect(tcp, trust=authority).lease(), os.urandom(3 * MIB)
        handle = stub.allocate(len(data))
        stub.Upload([{"header": {"handle": handle, "size_bytes": len(data)}, "data": data}])
        assert stub.read(handle) == data
        assert connect(unix).used() == len(data)
        assert code_of(connect(tcp).GetInfo) == "UNAVAILABLE"
        assert "gRPC" not in daemon.log


def test_mutual_tls_admits_only_certificates_of_its_authority(short_path, authority, server):
    forged = Identity(short_path, "other").issue("forged")
    mutual = f"--tls-client-ca={authority.cert}"
    with LoggedDaemon(short_path, LOOPBACK, *server.flags, mutual) as daemon:

        def call(identity):
            return connect(daemon.addresses[0], trust=authority, identity=identity).GetInfo

        assert call(authority.issue("client"))().tenant == "default"
        for identity in (None, forged, authority.issue("expired", days=-1)):
            assert code_of(call(identity)) == "UNAVAILABLE"


@pytest.mark.parametrize("optional", [False, True])
def test_a_certificate_names_a_tenant(short_path, authority, server, optional):
    names = {"by-cn": "alpha", "by-dns": "b.example", "by-uri": "spiffe://example/c"}
    tenants = [{"name": k, "credentials": [{"certificate": v}]} for k, v in names.items()]
    flags = [write_tenants(short_path / "t", *tenants, tenant("by-token")), *server.flags]
    flags += [f"--tls-client-ca={authority.cert}"] + ["--tls-client-optional"] * optional
    with LoggedDaemon(short_path, LOOPBACK, *flags) as daemon:

        def call(identity, bearer=None):
            address = daemon.addresses[0]
            return connect(address, trust=authority, identity=identity, bearer=bearer).GetInfo

        alpha = authority.issue("alpha")
        assert call(alpha)().tenant == "by-cn"
        assert call(alpha, "by-token-secret")().tenant == "by-token"
        with fails("UNAUTHENTICATED", "token"):
            call(alpha, "wrong")()
        assert call(authority.issue("alpha", "DNS:x,DNS:b.example"))().tenant == "by-dns"
        assert call(authority.issue("c", "URI:spiffe://example/c"))().tenant == "by-uri"
        with fails("UNAUTHENTICATED", '"unlisted"'):
            call(authority.issue("unlisted"))()
        assert code_of(call(None, "by-token-secret")) == ("OK" if optional else "UNAVAILABLE")
        assert code_of(call(None)) == ("UNAUTHENTICATED" if optional else "UNAVAILABLE")
        assert code_of(call(Identity(short_path, "other").issue("alpha"))) != "OK"


def test_new_certificates_serve_new_connections_and_drop_none(short_path, authority, server):
    clients = shutil.copy(authority.cert, short_path / "clients")
    successor = Identity(short_path, "successor")
    old, new = authority.issue("old"), successor.issue("new")
    with LoggedDaemon(short_path, LOOPBACK, *server.flags, f"--tls-client-ca={clients}") as daemon:
        (address,) = daemon.addresses
        stub = connect(address, trust=authority, identity=old).lease()
        attached = stub.KeepLease()
        next(attached)
        replacement = successor.serve("replacement")
        shutil.copy(successor.cert, clients)
        replacement.cert.rename(server.cert)
        replacement.key.rename(server.key)
        assert eventually(
            lambda: code_of(connect(address, trust=successor, identity=new).GetInfo) == "OK"
        )
        assert code_of(connect(address, trust=successor, identity=old).GetInfo) == "UNAVAILABLE"
        assert stub.read(stub.allocate(8)) == bytes(8)
        assert attached.is_active()


def test_a_broken_replacement_is_named_and_keeps_the_old_one(short_path, authority, server):
    cert, key = server.cert.read_bytes(), server.key.read_bytes()
    other, expired = authority.serve("other"), authority.serve("expired", days=-1)
    encrypted = openssl("pkey", "-aes128", "-passout", "pass:word", stdin=key)
    replacements = [
        (cert[:300], key, "cut short"),
        (cert + cert[:300], key, "cut short"),
        (cert + cert[:10], key, "cut short"),
        (b"", key, "holds no PEM certificate"),
        (key, cert, "holds no PEM certificate"),
        (cert, key[:100], "no whole, unencrypted PEM private key"),
        (cert, encrypted, "no whole, unencrypted PEM private key"),
        (other.cert.read_bytes(), key, "cannot be used with the key"),
        (expired.cert.read_bytes(), expired.key.read_bytes(), "has expired"),
    ]
    with LoggedDaemon(short_path, LOOPBACK, *server.flags) as daemon:
        for new_cert, new_key, message in replacements:
            with daemon.logs(message):
                server.cert.write_bytes(new_cert)
                server.key.write_bytes(new_key)
                daemon.process.send_signal(signal.SIGHUP)
            assert connect(daemon.addresses[0], trust=authority).GetInfo().backend == "cpu"
        with daemon.logs(f"keeping the previous certificates: cannot read {server.key}"):
            server.key.unlink()
        assert key.decode().splitlines()[1] not in daemon.log
    result = run("gpumemd", "--backend=cpu", LOOPBACK, *server.flags, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot read {server.key}" in result.stderr


@pytest.mark.parametrize(
    ("protection", "missing"),
    [
        ([], "TLS (--tls-cert and --tls-key) and authentication"),
        (["tls"], "without authentication"),
        (["tenants"], "without TLS"),
        (["tls", "tenants"], None),
        (["tls", "mutual"], None),
    ],
)
def test_a_public_address_needs_tls_and_authentication(
    short_path, authority, server, protection, missing
):
    wrapper = ["unshare", "--net"]
    if subprocess.run([*wrapper, "true"], check=False).returncode != 0:
        pytest.skip("this user cannot make a network namespace")
    flags_for = {
        "tls": server.flags,
        "tenants": [write_tenants(short_path / "t", tenant("a"))],
        "mutual": [f"--tls-client-ca={authority.cert}"],
    }
    flags = ["--listen=0.0.0.0:0", *(flag for name in protection for flag in flags_for[name])]
    if missing:
        with pytest.raises(AssertionError):
            LoggedDaemon(short_path, *flags, wrapper=wrapper)
        assert missing in (short_path / "log").read_text()
        flags.append("--insecure")
    with LoggedDaemon(short_path, *flags, wrapper=wrapper) as daemon:
        assert daemon.addresses[0].startswith("0.0.0.0:")


def test_the_health_address_is_plain_and_serves_nothing_else(short_path, server):
    with LoggedDaemon(short_path, LOOPBACK, *server.flags, "--health-listen=127.0.0.1:0") as daemon:
        address = daemon.addresses[1]
        assert connect(address, HEALTH).Check().status == SERVING
        stub = connect(address)
        for method in stub.service.methods:
            call = getattr(stub, method.name)
            reply = call(
                [{}] if method.client_streaming else None, future=not method.server_streaming
            )
            assert reply.code().name == "UNIMPLEMENTED", method.name
        assert connect(address, HEALTH).Watch().code().name == "UNIMPLEMENTED"


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_idle_strangers_cannot_keep_tenants_out(short_path, authority, server, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        if ":" in host:
            pytest.skip("this machine has no IPv6")
    flags = [f"--listen={host}:0", *server.flags, write_tenants(short_path / "t", tenant("a"))]
    few_files = ["prlimit", "--nofile=128"]  # Which allows 32 strangers.
    with (
        LoggedDaemon(
            short_path, *flags, "--metrics-listen=127.0.0.1:0", wrapper=few_files
        ) as daemon,
        contextlib.ExitStack() as stack,
    ):
        address, metrics = daemon.addresses
        target = (host.strip("[]"), int(address.rsplit(":", 1)[1]))
        known = connect(address, trust=authority, bearer="a-secret")
        known.GetInfo()
        states = []
        known.channel.subscribe(states.append)
        anonymous = connect(address, HEALTH, trust=authority).Watch()
        next(anonymous)

        idle = [stack.enter_context(socket.create_connection(target)) for _ in range(200)]
        assert eventually(lambda: sum(map(is_closed, idle)) == 200 - 32)
        assert not any(map(is_closed, idle[-32:]))
        assert anonymous.code().name == "UNAVAILABLE"
        assert scrape(metrics)["gpumemd_evicted_connections_total"] == 200 - 32 + 1
        assert connect(address, trust=authority, bearer="a-secret").GetInfo().tenant == "a"
        assert [state.name for state in states] == ["READY"]
        known.channel.unsubscribe(states.append)


def test_many_strangers_of_one_host_do_not_displace_another_hosts(short_path, server):
    few_files = ["prlimit", "--nofile=128"]
    with (
        LoggedDaemon(short_path, LOOPBACK, *server.flags, wrapper=few_files) as daemon,
        contextlib.ExitStack() as stack,
    ):
        target = ("127.0.0.1", int(daemon.addresses[0].split(":")[1]))
        slow = stack.enter_context(socket.create_connection(target, None, ("127.0.0.2", 0)))
        idle = [stack.enter_context(socket.create_connection(target)) for _ in range(100)]
        assert eventually(lambda: sum(map(is_closed, idle)) == 100 - 31)
        assert not is_closed(slow)


def test_calls_that_need_no_credentials_are_bounded(short_path):
    with LoggedDaemon(short_path, LOOPBACK) as daemon:
        health, watches = connect(daemon.addresses[0], HEALTH), []
        for _ in range(130):
            watches.append(health.Watch())
            assert next(watches[-1]).status == SERVING
        assert [watch.code().name for watch in watches[:2]] == ["RESOURCE_EXHAUSTED"] * 2
        assert all(watch.is_active() for watch in watches[2:])
        assert health.Check().status == SERVING
