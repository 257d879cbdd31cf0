"""Certificates, tenants files, and daemons and stubs that use them."""

import contextlib
import hashlib
import json
import subprocess
import urllib.request
from pathlib import Path

import grpc
from programs import CHANNEL_OPTIONS, Daemon, Stub, eventually

HEALTH = "grpc.health.v1.Health"
SERVING = 1


class Identity:
    """A key and its certificate; without an issuer, an authority."""

    def __init__(self, folder, name, issuer=None, names=None, days=2):
        self.cert, self.key = folder / f"{name}.crt", folder / f"{name}.key"
        self.folder = folder
        command = ["req", "-new", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        command += ["-keyout", self.key, "-subj", f"/CN={name}"]
        if names:
            command += ["-addext", f"subjectAltName={names}"]
        if issuer is None:
            openssl(*command, "-x509", "-out", self.cert)
            return
        signing = ["-CA", issuer.cert, "-CAkey", issuer.key, "-copy_extensions", "copy"]
        openssl("x509", "-req", *signing, "-days", days, "-out", self.cert, stdin=openssl(*command))

    def issue(self, name, names=None, **options):
        return Identity(self.folder, name, self, names, **options)

    def serve(self, name="server", **options):
        return self.issue(name, "DNS:localhost,IP:127.0.0.1,IP:::1", **options)

    @property
    def flags(self):
        return [f"--tls-cert={self.cert}", f"--tls-key={self.key}"]


def openssl(*arguments, stdin=b""):
    command = ["openssl", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout


def token(secret, **fields):
    return {"token_sha256": hashlib.sha256(secret.encode()).hexdigest(), **fields}


def tenant(name, **fields):
    """By default its token is its name and "-secret"."""
    return {"name": name, "credentials": [token(f"{name}-secret")], **fields}


def write_tenants(path, *tenants):
    path.write_text(json.dumps({"tenants": tenants}))
    return f"--tenants={path}"


class LoggedDaemon(Daemon):
    """On the CPU, with its log in `folder`."""

    def __init__(self, folder, *arguments, **options):
        self.log_path = Path(folder) / "log"
        with self.log_path.open("w") as log:
            super().__init__("--backend=cpu", *arguments, stderr=log, **options)

    def __exit__(self, kind, *_):
        try:
            assert kind is not None or self.stop() == 0, self.log
        finally:
            super().__exit__()

    @property
    def log(self):
        return self.log_path.read_text()

    @contextlib.contextmanager
    def logs(self, text):
        """Waits, after the block, for `text` to be logged anew."""
        before = self.log.count(text)
        yield
        assert eventually(lambda: self.log.count(text) > before), self.log


def connect(address, *service, trust=None, identity=None, bearer=None, scheme="Bearer"):
    """A stub on a connection of its own."""
    stub = Stub(address, *service)
    if trust:
        pair = (identity.key.read_bytes(), identity.cert.read_bytes()) if identity else ()
        credentials = grpc.ssl_channel_credentials(trust.cert.read_bytes(), *pair)
        stub.channel = grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
    if bearer is not None:
        stub.authorization = f"{scheme} {bearer}"
    return stub


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def fetch(address, path="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}", timeout=20) as reply:
        return reply.read().decode()


def scrape(address):
    """The samples, by their names and labels as written."""
    lines = (line.rsplit(" ", 1) for line in fetch(address).splitlines() if line[0] != "#")
    return {series: float(value) for series, value in lines}
