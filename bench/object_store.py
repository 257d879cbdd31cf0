"""A MinIO server with one bucket, and signed requests to it."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import http.client
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from harness import MIB

BUCKET = "models"
REGION = "us-east-1"
USER = "bench"
PROGRAM = shutil.which("minio") or Path(__file__).parents[1] / "build/tools/bin/minio"


@dataclass(frozen=True)
class ObjectStore:
    address: str
    secret: str
    pid: int

    @property
    def environment(self) -> dict[str, str]:
        """What leads an S3 client here, and nowhere else."""
        return {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ENDPOINT_URL_S3": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @contextlib.contextmanager
    def request(
        self, method: str, key: str, headers: Mapping[str, str], body: BinaryIO | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """`key` must need no escaping. An empty one means the bucket."""
        path = f"/{BUCKET}/{key}"
        connection = http.client.HTTPConnection(self.address, timeout=120, blocksize=MIB)
        with contextlib.closing(connection):
            connection.request(method, path, body, {**headers, **self._sign(method, path)})
            if (reply := connection.getresponse()).status >= 300:
                raise ConnectionError(f"{method} {path}: {reply.status} {reply.read()!r}")
            yield reply

    def put(self, key: str, file: Path) -> None:
        length = {"Content-Length": str(file.stat().st_size)}
        with file.open("rb") as body, self.request("PUT", key, length, body):
            pass

    def _sign(self, method: str, path: str) -> dict[str, str]:
        """The headers of AWS Signature Version 4."""
        now, payload = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), "UNSIGNED-PAYLOAD"
        headers = {"host": self.address, "x-amz-content-sha256": payload, "x-amz-date": now}
        names, scope = ";".join(headers), f"{now[:8]}/{REGION}/s3/aws4_request"
        lines = [method, path, "", *(f"{k}:{v}" for k, v in headers.items()), "", names, payload]
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        signature = f"AWS4{self.secret}".encode()
        for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        fields = f"Credential={USER}/{scope},SignedHeaders={names},Signature={signature.hex()}"
        return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def minio(folder: Path, address: str, wrapper: Sequence[str] = ()) -> Iterator[ObjectStore]:
    secret = secrets.token_hex()
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": secret, "BROWSER": "off", "UPDATE": "off"}
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    flags = ["--quiet", f"--address={address}", f"--certs-dir={folder}/certs", f"{folder}/data"]
    command = [*wrapper, str(PROGRAM), "server", *flags]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            store = ObjectStore(address, secret, server.pid)
            deadline = time.monotonic() + 60
            while True:
                try:
                    with store.request("PUT", "", {}):
                        break
                except ConnectionError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
            yield store
        finally:
            server.kill()
