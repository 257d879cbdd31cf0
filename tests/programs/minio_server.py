"""A real MinIO that contacts nothing, and as much of an S3 client as it takes to fill it.

Benchmarks use this too, so it needs only the standard library.
"""

import contextlib
import hashlib
import hmac
import http.client
import json
import shutil
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

ACCESS_KEY = "gpumemd-access"
SECRET_KEY = "gpumemd/secret+key"
UNSIGNED = "UNSIGNED-PAYLOAD"


def find_minio():
    """The program from build/tools/bin or the PATH, or None."""
    tools = Path(__file__).parents[2] / "build/tools/bin"
    return shutil.which("minio", path=tools) or shutil.which("minio")


def free_port(host):
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


class Minio:
    """Serves from `folder` until the end of its `with` block. `host` is a local address."""

    def __init__(self, folder, host="127.0.0.1", region="us-east-1", program=None):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.region, self.address = region, f"{host}:{free_port(host)}"
        self.url = f"http://{self.address}"
        environment = {
            "HOME": str(folder),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_SITE_REGION": region,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_CI_CD": "on",  # Lets it use the root file system, and sets less memory aside.
        }
        command = [program or find_minio(), "server", "--address", self.address, folder / "data"]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError("MinIO did not start:\n" + (folder / "log").read_text())
            time.sleep(0.02)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()

    @property
    def environment(self):
        """The variables that lead an AWS client here, with every permission."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": self.region,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def make_bucket(self, bucket, public=False):
        self.request("PUT", f"/{bucket}")
        if public:
            rules = policy("s3:GetObject", "s3:ListBucket", bucket=bucket, Principal={"AWS": "*"})
            self.request("PUT", f"/{bucket}", rules.encode(), query="policy=")

    def put(self, bucket, key, data, headers=None):
        """Stores bytes, or the file at a Path."""
        if not isinstance(data, Path):
            self.request("PUT", f"/{bucket}/{key}", data, headers)
            return
        with data.open("rb") as file:
            length = {"content-length": str(data.stat().st_size)}
            self.request("PUT", f"/{bucket}/{key}", file, length | (headers or {}))

    def put_folder(self, bucket, prefix, folder):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(bucket, f"{prefix}/{path.relative_to(folder)}", path)

    def assume_role(self, *actions):
        """Temporary credentials that allow only `actions`, under the names that STS gives them."""
        form = {"Action": "AssumeRole", "Version": "2011-06-15", "Policy": policy(*actions)}
        headers = {"content-type": "application/x-www-form-urlencoded"}
        reply = self.request("POST", "/", urlencode(form).encode(), headers, service="sts")
        credentials = ElementTree.fromstring(reply).find(".//{*}Credentials")
        return {field.tag.partition("}")[2]: field.text for field in credentials}

    def request(self, method, path, body=b"", headers=None, query="", service="s3"):
        """Signs with Signature Version 4, and returns the reply's body. `query` is canonical."""
        path, now = quote(path), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        payload = hashlib.sha256(body).hexdigest() if isinstance(body, bytes) else UNSIGNED
        own = {"host": self.address, "x-amz-content-sha256": payload, "x-amz-date": now}
        headers = dict(sorted((own | (headers or {})).items()))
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
            reply = connection.getresponse()
            answer = reply.read()
        if reply.status >= 300:
            raise OSError(f"{method} {path}: {reply.status} {answer.decode()}")
        return answer

    def _answers(self):
        try:
            self.request("GET", "/")
        except OSError:
            return False
        return True


def policy(*actions, bucket="*", **more):
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    statement = {"Effect": "Allow", "Action": actions, "Resource": resources, **more}
    return json.dumps({"Version": "2012-10-17", "Statement": [statement]})
