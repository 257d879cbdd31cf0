"""A real MinIO that contacts nothing, and as much of an S3 client as it takes to fill it.

The tests use this too.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

ACCESS_KEY = "gpumemd-access"
SECRET_KEY = "gpumemd/secret+key"
UNSIGNED = "UNSIGNED-PAYLOAD"

Body = bytes | BinaryIO
Headers = Mapping[str, str] | None


def find_minio() -> str | None:
    """The program from build/tools/bin or the PATH, or None."""
    tools = Path(__file__).parents[1] / "build/tools/bin"
    return shutil.which("minio", path=tools) or shutil.which("minio")


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Minio:
    """Serves from `folder` until the end of its `with` block. `wrapper` starts its command."""

    def __init__(
        self,
        folder: Path,
        address: str = "",
        region: str = "us-east-1",
        wrapper: Sequence[str] = (),
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.region, self.address = region, address or free_address()
        self.url = f"http://{self.address}"
        environment = {
            "HOME": str(folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_SITE_REGION": region,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_CI_CD": "on",  # Lets it use the root file system, and sets less memory aside.
        }
        arguments = ["server", "--address", self.address, f"{folder}/data"]
        command = [*wrapper, find_minio() or "minio", *arguments]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError("MinIO did not start:\n" + (folder / "log").read_text())
            time.sleep(0.02)

    def __enter__(self) -> Minio:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that lead an AWS client here, with every permission."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": self.region,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def make_bucket(self, bucket: str, public: bool = False) -> None:
        self.request("PUT", f"/{bucket}")
        if public:
            rules = policy("s3:GetObject", "s3:ListBucket", bucket=bucket, Principal={"AWS": "*"})
            self.request("PUT", f"/{bucket}", rules.encode(), query="policy=")

    def put(self, bucket: str, key: str, data: bytes | Path, headers: Headers = None) -> None:
        """Stores bytes, or the file at a Path."""
        if not isinstance(data, Path):
            self.request("PUT", f"/{bucket}/{key}", data, headers)
            return
        with data.open("rb") as file:
            length = {"content-length": str(data.stat().st_size)}
            self.request("PUT", f"/{bucket}/{key}", file, {**length, **(headers or {})})

    def put_folder(self, bucket: str, prefix: str, folder: Path) -> None:
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(bucket, f"{prefix}/{path.relative_to(folder)}", path)

    def assume_role(self, *actions: str) -> dict[str, str]:
        """Temporary credentials that allow only `actions`, under the names that STS gives them."""
        form = {"Action": "AssumeRole", "Version": "2011-06-15", "Policy": policy(*actions)}
        headers = {"content-type": "application/x-www-form-urlencoded"}
        reply = self.request("POST", "/", urlencode(form).encode(), headers, service="sts")
        fields = ElementTree.fromstring(reply).findall(".//{*}Credentials/*")
        return {field.tag.partition("}")[2]: field.text or "" for field in fields}

    def request(
        self, method: str, path: str, body: Body = b"", headers: Headers = None, **more: str
    ) -> bytes:
        with self.send(method, path, body, headers, **more) as reply:
            return reply.read()

    @contextlib.contextmanager
    def send(
        self,
        method: str,
        path: str,
        body: Body,
        headers: Headers,
        query: str = "",
        service: str = "s3",
    ) -> Iterator[http.client.HTTPResponse]:
        """Signs with Signature Version 4. `query` is canonical, and headers are in lower case."""
        path, now = quote(path), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        payload = hashlib.sha256(body).hexdigest() if isinstance(body, bytes) else UNSIGNED
        own = {"host": self.address, "x-amz-content-sha256": payload, "x-amz-date": now}
        headers = dict(sorted({**own, **(headers or {})}.items()))
        names = ";".join(headers)
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        canonical = "\n".join([method, path, query, lines, names, payload])
        scope = f"{now[:8]}/{self.region}/{service}/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        signature = f"AWS4{SECRET_KEY}".encode()
        for part in [*scope.split("/"), text]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        connection = http.client.HTTPConnection(self.address, timeout=300, blocksize=1 << 20)
        with contextlib.closing(connection):
            connection.request(method, f"{path}?{query}" if query else path, body, headers)
            if (reply := connection.getresponse()).status >= 300:
                raise OSError(f"{method} {path}: {reply.status} {reply.read().decode()}")
            yield reply

    def _answers(self) -> bool:
        try:
            self.request("GET", "/")
        except OSError:
            return False
        return True


def policy(*actions: str, bucket: str = "*", **more: object) -> str:
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    statement = {"Effect": "Allow", "Action": actions, "Resource": resources, **more}
    return json.dumps({"Version": "2012-10-17", "Statement": [statement]})
