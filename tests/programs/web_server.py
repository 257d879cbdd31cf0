"""Web servers with faults, a mock hub, and a daemon that loads from them and from nowhere else."""

import contextlib
import dataclasses
import functools
import hashlib
import http.server
import io
import json
import math
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

import gguf
import numpy as np
import pytest
from programs import MIB, Daemon, Stub, backend_options, eventually, fails

SECRET = "hush-hush"  # A part of every token and signed URL.
FIRST_READ_BYTES = 32 * 1024


def safetensors(sizes, seed=0):
    """Random tensors of bytes, stored in the order given."""
    header, end = {"__metadata__": {"seed": str(seed)}}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + np.random.default_rng(seed).bytes(end)


MODEL, OTHER_MODEL = (safetensors({"w": MIB}, seed) for seed in (1, 2))


def gguf_splits():
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(f"{folder}/m.gguf", "llama", split_max_tensors=2)
        writer.add_array("tokenizer.ggml.tokens", [f"token {i}" for i in range(20_000)])
        for seed in range(3):
            writer.add_tensor(f"blk.{seed}", np.random.default_rng(seed).random(30_001, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@functools.cache
def checkpoints():
    """The files of a checkpoint of each kind, by their paths."""
    array = io.BytesIO()
    np.save(array, np.random.default_rng(0).random((301, 403)).astype(">f8").T)
    shuffled = {f"layer.{i}": int(i) * 7 for i in np.random.default_rng(0).permutation(900)}
    index = {"weight_map": {"a": "2.safetensors", "b": "1.safetensors", "c": "2.safetensors"}}
    return {
        "tiny.safetensors": safetensors({"w": 3, "empty": 0}),
        "shuffled.safetensors": safetensors(shuffled),
        "large.safetensors": safetensors({"z": 34 * MIB + 1, "a": 3 * MIB + 5}),
        "array.npy": array.getvalue(),
        **{f"gguf/{name}": data for name, data in gguf_splits().items()},
        "sharded/model.safetensors.index.json": json.dumps(index).encode(),
        "sharded/1.safetensors": safetensors({"b": 100_001, "unlisted": 50_000}, 1),
        "sharded/2.safetensors": safetensors({"c": MIB + 1, "a": 77}, 2),
        "sharded/config.json": b'{"model_type": "llama"}',
        "sharded/tokenizer.model": bytes(range(256)) * 300,
        "sharded/additional_chat_templates/tools.jinja": b"",
        "sharded/optimizer.pt": b"no part of the model",
    }


def checkpoint(path):
    """Only the files that loading `path` can need."""
    top = path.split("/")[0]
    return {name: data for name, data in checkpoints().items() if name.startswith(top)}


FILES = [
    "tiny.safetensors",
    "shuffled.safetensors",
    "large.safetensors",
    "array.npy",
    "gguf/m-00002-of-00002.gguf",
    "sharded/model.safetensors.index.json",
]
FOLDERS = ["gguf", "sharded"]


class Request:
    def __init__(self, handler):
        self.method, self.target, self.headers = handler.command, handler.path, handler.headers
        path, _, query = self.target.partition("?")
        self.path, self.query = unquote(path), dict(parse_qsl(query))
        self.body = handler.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.time = time.monotonic()
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        self.range = asked and range(int(asked[1]), int(asked[2] or 2**62) + 1)


def for_weights(request):
    """Whether a request asks for more of a safetensors file than its first read does."""
    beyond = request.range is None or request.range.stop > FIRST_READ_BYTES
    return request.path.endswith(".safetensors") and beyond


@dataclasses.dataclass
class Reply:
    status: int
    headers: dict = dataclasses.field(default_factory=dict)
    body: bytes = b""
    cut_at: int | None = None  # The connection is closed after this much of the body,
    stalls: bool = False  # or left silent until the client closes it.


def answer(status, headers=None, body=b""):
    """A fault that answers the same to every request."""
    return lambda *_: Reply(status, headers or {}, body)


def cut(fraction, stalls=False):
    """A fault that sends only a part of each body."""
    return lambda _, reply: dataclasses.replace(
        reply, cut_at=int(len(reply.body) * fraction), stalls=stalls
    )


def file_reply(request, data):
    if data is None:
        return Reply(404)
    headers = {"ETag": f'"{hash(data):x}"', "Accept-Ranges": "bytes"}
    if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
        return Reply(412)
    if request.range is None:
        return Reply(200, headers, data)
    start, stop = request.range.start, min(request.range.stop, len(data))
    if start >= stop:
        return Reply(416, {"Content-Range": f"bytes */{len(data)}"})
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
    return Reply(206, headers, memoryview(data)[start:stop])


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        reply = self.server.respond(Request(self))
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: reply.cut_at])
        if reply.stalls:
            self.server.stalled.add(self)
            with contextlib.suppress(OSError):
                self.rfile.read(1)
            self.server.stalled.remove(self)
        self.close_connection |= reply.cut_at is not None

    do_HEAD = do_POST = do_GET


class WebServer(http.server.ThreadingHTTPServer):
    """Serves `files` with ranges and ETags, and keeps `requests`. With an identity, over TLS."""

    def __init__(self, files=(), identity=None, listener=None):
        listener = listener or socket.create_server(("127.0.0.1", 0), backlog=128)
        super().__init__(listener.getsockname(), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        if identity:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(identity.cert, identity.key)
            self.socket = context.wrap_socket(listener, True, do_handshake_on_connect=False)
        self.url = "{}://{}:{}".format("https" if identity else "http", *self.server_address)
        self.files, self.requests, self.stalled = dict(files), [], set()
        self._lock = threading.Lock()
        self.inject(None, times=0)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exc_info()[1], OSError):  # Clients may hang up at any time.
            super().handle_error(*arguments)

    def inject(self, fault, when=lambda _: True, times=math.inf):
        """From now on, `fault(request, reply)` gives the reply. `injected` counts how often."""
        with self._lock:
            self._fault, self._when, self._times, self.injected = fault, when, times, 0

    def respond(self, request):
        with self._lock:
            self.requests.append(request)
            fault = self.injected < self._times and self._when(request) and self._fault
            self.injected += bool(fault)
        reply = self.reply(request)
        return fault(request, reply) if fault else reply

    def reply(self, request):
        return file_reply(request, self.files.get(request.path[1:]))

    def header_values(self, name):
        return {request.headers[name] for request in self.requests}


class Hub(WebServer):
    """Has the repository org/model. Like the real hub, it sends large files to another host."""

    PAGE_ENTRIES = 4

    def __init__(self, downloads):
        super().__init__()
        self.downloads, self.token = downloads, None
        self.commits, self.revisions = {}, {}

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = files
        self.revisions |= {branch: sha, sha: sha}
        self.downloads.files |= {f"{sha}/{path}": data for path, data in files.items()}
        return sha

    def reply(self, request):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        routes = {
            "/api/models/org/model/revision/([^/]+)": self.revision,
            "/api/models/org/model/tree/([^/]+)": self.tree,
            "/org/model/resolve/([^/]+)/(.+)": self.resolve,
            "/api/resolve-cache/models/org/model/([^/]+)/(.+)": self.small_file,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, request.target.partition("?")[0]):
                revision, *path = map(unquote, match.groups())
                if revision not in self.revisions:
                    return Reply(404, {"X-Error-Code": "RevisionNotFound"})
                return route(request, self.revisions[revision], *path)
        return Reply(404, {"X-Error-Code": "RepoNotFound"})

    def revision(self, _, sha):
        return Reply(200, body=json.dumps({"id": "org/model", "sha": sha}).encode())

    def tree(self, request, sha):
        files = self.commits[sha]
        folders = sorted({str(folder) for path in files for folder in Path(path).parents[:-1]})
        entries = [{"type": "directory", "oid": sha, "size": 0, "path": path} for path in folders]
        entries += [self.entry(path, data) for path, data in sorted(files.items())]
        start = int(request.query.get("cursor", 0))
        stop = start + self.PAGE_ENTRIES
        link = f'<{self.url}{request.path}?recursive=true&cursor={stop}>; rel="next"'
        headers = {"Link": link} if stop < len(entries) else {}
        return Reply(200, headers, json.dumps(entries[start:stop]).encode())

    @staticmethod
    def in_lfs(path):
        return path.endswith((".safetensors", ".gguf", ".npy", ".model"))

    @staticmethod
    @functools.cache
    def entry(path, data):
        entry = {"type": "file", "size": len(data), "path": path}
        if Hub.in_lfs(path):
            checksum = hashlib.sha256(data).hexdigest()
            entry["lfs"] = {"oid": checksum, "size": len(data), "pointerSize": 133}
            data = f"a pointer to {checksum}".encode()
        return entry | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()}

    def resolve(self, _, sha, path):
        if not self.in_lfs(path):
            location = f"/api/resolve-cache/models/org/model/{sha}/{quote(path)}"
            return Reply(307, {"Location": location})
        query = f"Signature={SECRET}&Serial={len(self.requests)}"
        return Reply(302, {"Location": f"{self.downloads.url}/{sha}/{quote(path)}?{query}"})

    def small_file(self, request, sha, path):
        return file_reply(request, self.commits[sha].get(path))


class Namespace(contextlib.ExitStack):
    """A network namespace with nothing but a loopback, which has a listener at each address."""

    HOLDER = """
import socket, subprocess, sys
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
for address in set(sys.argv[1:]) - {"127.0.0.1"}:
    subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
listeners = [socket.create_server((address, 0)) for address in sys.argv[1:]]
parent = socket.socket(fileno=0)
socket.send_fds(parent, [b"."], [listener.fileno() for listener in listeners])
parent.recv(1)
"""

    def __init__(self, *addresses):
        super().__init__()
        unshare = ["unshare", "--map-root-user", "--net"]
        if subprocess.run([*unshare, "ip", "link", "set", "lo", "up"], check=False).returncode:
            pytest.skip("this user cannot make a network namespace, or has no ip program")
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*unshare, sys.executable, "-c", self.HOLDER, *addresses]
            holder = self.enter_context(subprocess.Popen(command, stdin=theirs))
        _, descriptors, _, _ = socket.recv_fds(self.enter_context(ours), 1, len(addresses))
        self.listeners = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        self.wrapper = ["nsenter", f"-t{holder.pid}", "--user", "--net", "--preserve-credentials"]


class SourceHost(contextlib.ExitStack):
    """Runs a daemon whose hub and S3 are a closed port, unless a test names others."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.address = directory, f"unix:{directory}/socket"
        self.models = directory / "models"
        self.models.mkdir()
        closed = self.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        self.closed_address = f"127.0.0.1:{closed.getsockname()[1]}"
        self.environment = {"HOME": directory}
        for name in ("HF_ENDPOINT", "AWS_ENDPOINT_URL"):
            self.environment[name] = f"http://{self.closed_address}"
        self.daemon, self.secrets, self.shown = None, [SECRET], []
        self._log = self.enter_context((directory / "log").open("a"))

    def start(self, *roots, flags=(), timeout=2, backend="cpu", wrapper=(), bearer=None, **env):
        """Stops the daemon if there is one. A variable that is None is left unset."""
        self.stop()
        flag, inherited = backend_options(backend)
        needed = r"PATH|LD_LIBRARY_PATH|CUDA_VISIBLE_DEVICES|[A-Z]+SAN_\w+"
        environment = {name: inherited[name] for name in inherited if re.fullmatch(needed, name)}
        environment |= self.environment | env
        environment = {name: value for name, value in environment.items() if value is not None}
        own = [flag, f"--listen={self.address}", "--keeper=none", "--log-level=debug"]
        own += [f"--source-timeout={timeout}"]
        own += [f"--model-root={root}" for root in ([] if bearer else [self.models, *roots])]
        self.daemon = self.enter_context(
            Daemon(*own, *flags, wrapper=wrapper, env=environment, stderr=self._log)
        )
        self.connect(bearer)

    def connect(self, bearer):
        self.stub = Stub(self.address, bearer=bearer, timeout=60).lease()
        self.enter_context(self.stub.channel)

    def stop(self):
        if self.daemon and self.daemon.process.poll() is None:
            self.daemon.stop()
        assert not self.daemon or self.daemon.process.returncode == 0, self.log()[-3000:]

    def log(self):
        return (self.directory / "log").read_text()

    def write(self, path, text):
        """Writes beneath the daemon's home folder."""
        path = self.directory / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def load(self, source, name="model", **fields):
        last = list(self.stub.Load(name=name, path=source, **fields))[-1]
        self.shown += [last, self.stub.List(), self.stub.DescribeBundle(name=name)]
        return last

    def image(self, name="model"):
        """All that a worker can see of a bundle: metadata, tensors, files and every byte."""
        messages = list(self.stub.Open(name=name))
        digests = {}
        for buffer in (buffer for message in messages for buffer in message.buffers):
            digests[buffer.handle] = hashlib.sha256(self.stub.read(buffer.handle)).hexdigest()
            self.stub.Release(handle=buffer.handle)
        parts = [part for message in messages for part in [*message.tensors, *message.files]]
        for part in parts:
            part.handle = digests[part.handle]
        return dict(messages[0].metadata), parts

    def fetch(self, source):
        self.load(source)
        return self.image()

    def local(self, files=MODEL, path="m.safetensors"):
        """The image that these files, or the bytes of one, give when they are loaded from disk."""
        for name, data in (files if isinstance(files, dict) else {path: files}).items():
            self.write(self.models / name, data)
        self.load(str(self.models / path), name="local", force=True)
        return self.image("local")

    def transferred(self):
        [tenant] = self.stub.GetUsage().tenants
        return tenant.transferred_bytes["from_source"]

    @contextlib.contextmanager
    def unchanged(self):
        """Checks that the block leaves the name "model" and the memory in use as they were."""

        def memory():
            total = self.stub.GetUsage().total
            return total.used_bytes, total.reserved_bytes

        version = self.stub.publish("model", b"as it was").version
        before = memory()
        yield
        assert eventually(lambda: memory() == before)
        assert self.stub.DescribeBundle(name="model").bundle.version == version
        assert self.stub.contents("model") == {"t": b"as it was"}

    def refuses(self, source, reason, text=""):
        with self.unchanged(), fails(reason, text):
            try:
                self.load(source)
            except Exception as error:
                self.shown.append(error)
                raise


def make_source_host(directory):
    """Every test also checks that no secret was logged, listed or put in an error."""
    with SourceHost(directory) as host:
        yield host
        host.stop()
        lines = "\n".join([host.log(), *map(str, host.shown)]).splitlines()
        assert not [line for line in lines if any(secret in line for secret in host.secrets)]
