"""TLS, certificates, tokens, and what each kind of credentials may do."""

import datetime
import ipaddress
import traceback

import numpy as np
import pytest
from support import MIB, Relay, random_bytes, wait_until

import gpumemd
from gpumemd import InvalidArgumentError, PermissionDeniedError, Role, UnauthenticatedError
from gpumemd._transport import Options, Transport
from gpumemd.testing import Daemon

x509 = pytest.importorskip("cryptography.x509")
from cryptography.hazmat.primitives import hashes, serialization  # noqa: E402
from cryptography.hazmat.primitives.asymmetric import ec  # noqa: E402

SECRET = "writers-secret"
TENANTS = [
    {
        "name": "a",
        "credentials": [
            {"token": SECRET},
            {"token": "reader", "role": "read-only"},
            {"certificate": "worker"},
        ],
    },
    {"name": "b", "credentials": [{"token": "unmapped"}], "may_map": False},
]
with_tenants = pytest.mark.gpumemd(tenants=TENANTS)


def certify(folder, name, issuer=None):
    """Writes NAME.pem and NAME.key. Without an issuer, it is an authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = issuer or (subject, key)
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    names = [x509.DNSName(name), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    certificate = (
        x509.CertificateBuilder(
            issuer_name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - day,
            now + day,
        )
        .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    locked = serialization.BestAvailableEncryption(b"password")
    (folder / f"{name}.locked").write_bytes(key.private_bytes(pem, form, locked))
    return subject, key


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    ours, theirs = certify(folder, "ca"), certify(folder, "other-ca")
    for name, issuer in [("daemon", ours), ("worker", ours), ("stranger", theirs)]:
        certify(folder, name, issuer)
    return folder


def identity(pki, name):
    return {"ca": pki / "ca.pem", "cert": pki / f"{name}.pem", "key": pki / f"{name}.key"}


def tls_daemon(pki, *, mutual=False):
    flags = [f"--tls-cert={pki}/daemon.pem", f"--tls-key={pki}/daemon.key"]
    flags += [f"--tls-client-ca={pki}/ca.pem"] * mutual
    return Daemon(backend="cpu", tenants=TENANTS, arguments=flags)


def round_trip(client):
    data = random_bytes(12 * MIB)  # Enough for several connections.
    return client.upload(data).download() == data


def test_tls_and_a_token_cover_every_channel_and_renew_the_lease(pki):
    with tls_daemon(pki) as daemon, Relay(daemon.tcp_address) as relay:
        with gpumemd.connect(relay.address, ca=pki / "ca.pem", token=SECRET, ttl=1) as client:
            assert (client.info.tenant, client.info.role) == ("a", Role.READ_WRITE)
            assert round_trip(client)
            assert relay.connections > 2
            relay.cut_once("up", lambda data: len(data) > 10_000)
            assert (round_trip(client), relay.cuts) == (True, 1)
            with pytest.raises(gpumemd.TimeoutError):
                daemon.connect().wait_for_version("never", timeout=1.5)
            client.synchronize()
        assert gpumemd.check_health(daemon.tcp_address, ca=pki / "ca.pem", server_name="daemon")


def test_a_certificate_from_the_environment_names_the_tenant(pki, monkeypatch):
    for option, path in identity(pki, "worker").items():
        monkeypatch.setenv(f"GPUMEMD_{option.upper()}", str(path))
    with tls_daemon(pki, mutual=True) as daemon:
        with gpumemd.connect(daemon.tcp_address) as client:
            assert (client.info.tenant, round_trip(client)) == ("a", True)
        assert daemon.connect().info.role == Role.ADMIN  # A Unix socket has no TLS.


def test_tls_turned_off_outranks_the_environment(pki, daemon, monkeypatch):
    monkeypatch.setenv("GPUMEMD_CA", str(pki / "ca.pem"))
    assert gpumemd.check_health(daemon.tcp_address, tls=False)


def test_tls_alone_trusts_the_systems_authorities(pki, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(pki / "ca.pem"))
    with tls_daemon(pki) as daemon:
        assert gpumemd.check_health(daemon.tcp_address, tls=True)


def test_each_failure_of_tls_is_named(pki, daemon):
    worker = identity(pki, "worker")
    with tls_daemon(pki, mutual=True) as secure:
        for fault, address, options in [
            ("uses TLS; give ca=", secure.tcp_address, {}),
            ("does not use TLS", daemon.tcp_address, worker),
            (
                "not trusted.*other-ca.pem",
                secure.tcp_address,
                worker | {"ca": pki / "other-ca.pem"},
            ),
            ("not trusted.*the system's", secure.tcp_address, {"tls": True}),
            ("for the name 'elsewhere'", secure.tcp_address, worker | {"server_name": "elsewhere"}),
            ("demands a client certificate", secure.tcp_address, {"ca": pki / "ca.pem"}),
            ("not accept.*stranger.pem", secure.tcp_address, identity(pki, "stranger")),
        ]:
            with pytest.raises(UnauthenticatedError, match=fault):
                gpumemd.connect(address, **options)
        secure.stop()
        with pytest.raises(gpumemd.UnreachableError):
            gpumemd.connect(secure.tcp_address, **worker)


@pytest.mark.timeout(120)
def test_a_certificate_that_stops_being_trusted_is_not_waited_out(pki, tmp_path):
    for ending in ("pem", "key"):
        (tmp_path / f"daemon.{ending}").write_bytes((pki / f"stranger.{ending}").read_bytes())
    with tls_daemon(pki) as good, tls_daemon(tmp_path) as bad, Relay(good.tcp_address) as relay:
        options = {"ca": pki / "ca.pem", "token": SECRET, "reconnect_timeout": 600}
        with gpumemd.connect(relay.address, **options) as client:
            relay.redirect(bad.tcp_address)
            relay.cut_once("up", bool)
            with pytest.raises(UnauthenticatedError, match="not trusted"):
                client.synchronize()


def test_a_rotated_client_certificate_is_read_when_a_connection_fails(pki, tmp_path):
    def install(name):
        for ending in ("pem", "key"):
            (tmp_path / f"own.{ending}").write_bytes((pki / f"{name}.{ending}").read_bytes())

    install("worker")
    authorities = tmp_path / "ca.pem"
    authorities.write_bytes((pki / "ca.pem").read_bytes())
    flags = [f"--tls-cert={pki}/daemon.pem", f"--tls-key={pki}/daemon.key"]
    flags.append(f"--tls-client-ca={authorities}")
    with Daemon(backend="cpu", tenants=TENANTS, arguments=flags) as daemon:
        options = identity(tmp_path, "own") | {"ca": pki / "ca.pem", "token": SECRET}
        with gpumemd.connect(daemon.tcp_address, **options) as client:
            authorities.write_bytes((pki / "other-ca.pem").read_bytes())
            daemon.restart()
            with pytest.raises(UnauthenticatedError, match="does not accept"):
                client.list()
            install("stranger")
            assert round_trip(client)


def test_bad_options_are_named_and_secrets_are_not(pki, daemon, monkeypatch):
    worker = identity(pki, "worker")
    for fault, options in [
        ("both cert and key", {"cert": worker["cert"]}),
        ("need TLS, which is turned off", {"tls": False, "ca": pki / "ca.pem"}),
        ("cannot read the ca file", {"ca": pki / "missing"}),
        ("holds no PEM certificate", {"ca": worker["key"]}),
        ("do not belong together", worker | {"key": pki / "daemon.key"}),
        ("not a PEM certificate and key", worker | {"key": worker["cert"]}),
        ("encrypted", worker | {"key": pki / "worker.locked"}),
        ("cannot read the token file", {"token_file": pki / "missing"}),
        ("choose one", {"token": SECRET, "token_file": worker["key"]}),
        ("ASCII", {"token": f"{SECRET}\n{SECRET}"}),
        ("ASCII", {"token_file": worker["key"]}),
    ]:
        with pytest.raises(InvalidArgumentError, match=fault) as raised:
            gpumemd.connect(daemon.tcp_address, **options)
        told = "".join(traceback.format_exception(raised.value))
        assert SECRET not in told
        assert "PRIVATE KEY" not in told
    with pytest.raises(TypeError, match="tokn"):
        gpumemd.connect(daemon.address, tokn=SECRET)
    monkeypatch.setenv("GPUMEMD_TLS", "perhaps")
    with pytest.raises(InvalidArgumentError, match="GPUMEMD_TLS"):
        gpumemd.connect(daemon.tcp_address)


def test_a_token_does_not_leave_the_host_in_the_clear_unless_allowed():
    far = "gpumemd.invalid:1"  # A transport opens no connection until its first call.
    with pytest.raises(InvalidArgumentError, match="unencrypted"):
        Transport(far, Options(timeout=1), {"token": SECRET})
    for address, options in [
        (far, {"plaintext_token": True}),
        (far, {"tls": True}),
        ("[::1]:1", {}),
        ("localhost:1", {}),
    ]:
        assert Transport(address, Options(timeout=1), {"token": SECRET, **options}).credentials()


@with_tenants
def test_a_missing_or_unknown_token_is_refused_on_either_socket(daemon, monkeypatch):
    for address in (daemon.address, daemon.tcp_address):
        assert gpumemd.check_health(address)
        for token in (None, f"{SECRET}?"):
            with pytest.raises(UnauthenticatedError) as raised:
                gpumemd.connect(address, token=token)
            assert SECRET not in str(raised.value)
    monkeypatch.setenv("GPUMEMD_TOKEN", SECRET)
    with gpumemd.connect(daemon.address) as client:
        assert SECRET not in f"{client} {client.info} {client.list_leases()} {daemon.log()}"


@with_tenants
def test_a_token_file_outranks_the_environment_and_is_read_again(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUMEMD_TOKEN", "unknown")
    (file := tmp_path / "token").write_text("reader\n")

    def tenants_seen():
        return list(client.usage().tenants)

    with daemon.connect(token_file=file) as client:
        assert tenants_seen() == ["a"]
        file.write_text("revoked")
        with pytest.raises(UnauthenticatedError):
            wait_until(lambda: not tenants_seen())


@with_tenants
def test_read_only_credentials_read_in_every_way(daemon):
    array = np.frombuffer(random_bytes(8 * MIB), np.int32).reshape(1024, -1)
    with daemon.connect(token=SECRET) as writer:
        writer.publish("b", {"x": array}, device="cpu")
        for address in (daemon.tcp_address, daemon.address):
            with gpumemd.connect(address, token="reader") as reader:
                tensor = reader.open("b")["x"]
                assert (tensor.numpy() == array).all()
                assert (tensor[::-1, 1::2].numpy() == array[::-1, 1::2]).all()
                for change in (tensor.clone, lambda: reader.unpublish("b")):
                    with pytest.raises(PermissionDeniedError):
                        change()
        with daemon.connect(token="reader") as reader:
            assert reader.transfer_path().kind == "shared_memory"
            assert (reader.open("b").map()["x"].numpy() == array).all()
        writer.unpublish("b")


@with_tenants
def test_credentials_that_may_not_map_transfer_over_grpc(daemon):
    with daemon.connect(token="unmapped") as client:
        assert round_trip(client)
        path = client.transfer_path()
        assert (path.kind, "may not map" in path.cause) == ("grpc", True)
        with pytest.raises(PermissionDeniedError):
            client.allocate(1).map()


@with_tenants
def test_an_admin_sees_every_lease_and_ends_one(daemon, client):
    with daemon.connect(token=SECRET, label="greedy") as greedy:
        buffer = greedy.allocate(1000, device="cpu")
        (lease,) = greedy.list_leases()
        assert (lease.tenant, lease.label, lease.held_bytes) == ("a", "greedy", {"cpu:0": 1000})
        assert [each.tenant for each in client.list_leases()] == ["testing", "a"]
        with pytest.raises(PermissionDeniedError):
            greedy.end_lease(lease)
        client.end_lease(lease)
        with pytest.raises(gpumemd.LeaseEndedError):
            buffer.download()
        with pytest.raises(gpumemd.LeaseEndedError):
            client.end_lease(lease.id)
