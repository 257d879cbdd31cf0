"""Daemons with --peers, which share what they load."""

import contextlib
import dataclasses
import http.server
import re
import ssl
import threading

import pytest
from peer_hosts import IMPATIENT, changed, finish, make_network, on_every_backend
from programs import MIB, credential, fails
from secured import Identity, write_tenants
from tiered_host import read, save, weights
from web_server import Hub, WebServer, for_weights

MODEL = weights(1, 20 * MIB)
MOST = 16 * MIB


@pytest.fixture
def network(request, short_path):
    yield from make_network(request, short_path)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        source, file = self.server, self.server.file
        if source.down:
            self.send_error(500)
            return
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        start, end = int(first), min(int(last or len(file)) + 1, len(file))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(file)}")
        self.send_header("Content-Length", end - start)
        self.send_header("ETag", f'"{hash(file)}"')
        self.end_headers()
        for at in range(start, end, MIB):
            piece = file[at : min(at + MIB, end)]
            if at > MOST + MIB:
                source.flowing.wait()
            self.wfile.write(piece)
            source.pieces.append(len(piece))

    def log_message(self, *_):
        pass


class Source(http.server.ThreadingHTTPServer):
    """Serves one checkpoint by HTTPS. Unless it is `flowing`, it holds back what is past MOST."""

    request_queue_size = 128
    down = False

    def __init__(self, folder, identity):
        super().__init__(("127.0.0.1", 0), Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(identity.cert, identity.key)
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.base = f"https://127.0.0.1:{self.server_port}/models"
        self.root, self.url = f"--model-root={self.base}", f"{self.base}/m.safetensors"
        self.folder, self.pieces, self.flowing = folder, [], threading.Event()
        self.flowing.set()
        self.offer(MODEL)

    def offer(self, data):
        save(self.folder / "m.safetensors", data)
        self.file = (self.folder / "m.safetensors").read_bytes()

    def copies(self):
        return sum(self.pieces) / len(self.file)

    def handle_error(self, *_):
        """Daemons are killed while they read."""


@pytest.fixture
def source(network):
    authority = Identity(network.folder, "ca")
    network.environment["SSL_CERT_FILE"] = str(authority.cert)
    with Source(network.folder, authority.serve()) as source:
        threading.Thread(target=source.serve_forever, args=[0.01], daemon=True).start()
        yield source
        source.flowing.set()
        source.shutdown()


def peers(*nodes):
    return [f"--peers={node.address}" for node in nodes]


def start_fleet(network, count, *flags):
    nodes = [network.node() for _ in range(count)]
    return [node.start(*peers(*nodes), *flags) for node in nodes]


def begin_in_order(source, nodes):
    """Returns the loads once each has most of the model, while the source holds back the rest."""
    source.flowing.clear()
    loads = {}
    for node in nodes:
        loads[node] = node.begin(source.url)
        assert any(progress.done_bytes >= len(MODEL) // 2 for progress in loads[node])
    return loads


def finish_all(loads, expected=MODEL):
    for node, load in loads.items():
        finish(load)
        assert node.has(expected)


@on_every_backend
def test_daemons_that_load_at_once_read_the_source_once(network, source):
    source.offer(network.model)
    nodes = start_fleet(network, 6, source.root)
    finish_all({node: node.begin(source.url) for node in nodes}, network.model)
    assert 1 <= source.copies() <= 1.5
    assert len({node.digest() for node in nodes}) == 1
    assert all(node.empties() for node in nodes)


def test_a_daemon_passes_on_what_it_has_while_it_still_receives(network, source):
    nodes = start_fleet(network, 5, source.root)
    loads = begin_in_order(source, nodes)
    assert not any(node.info() for node in nodes)
    source.flowing.set()
    finish_all(loads)
    assert source.copies() < 1.01
    sent = [node.transferred("to_peer") / len(MODEL) for node in nodes]
    assert max(sent) <= 2 * 0.75, "a parent has more than two children"
    assert sum(sent) <= 4 * 0.75


def test_a_late_joiner_copies_from_a_peer_in_any_tier_and_under_any_name(network, source):
    first, second, third = nodes = [network.node() for _ in range(3)]
    first.start(source.root, first.state, *peers(*nodes)).load(source.url)
    second.start(source.root, *peers(*nodes)).load(source.url, "other")
    assert second.has(MODEL, "other")
    second.kill()
    first.stub.Demote(name="m")
    third.start(source.root, *peers(*nodes)).load(source.url)
    assert third.has(MODEL)
    assert source.copies() < 1.01
    assert first.info().wakes == 0
    assert third.load(source.url).reused


def test_a_peers_copy_of_a_source_that_has_changed_is_not_taken(network, source):
    stale, fresh = start_fleet(network, 2, source.root)
    stale.load(source.url)
    source.offer(data := changed(MODEL, 1))
    fresh.load(source.url)
    assert fresh.has(data)
    assert stale.has(MODEL)


def test_a_peers_own_metadata_and_device_stay_with_it(network, source):
    source.offer(weights(1))
    first, second = start_fleet(network, 2, source.root, "--cpu-devices=2")
    first.load(source.url, device="cpu:1", metadata={"by": "first"})
    assert list(second.load(source.url).bundle.resident_bytes) == ["cpu:0"]
    assert not second.stub.DescribeBundle(name="m").metadata
    assert second.has(weights(1))
    assert source.copies() < 1.1


def test_peers_that_are_down_or_silent_are_passed_over(network, source):
    absent, silent = network.node(), network.node().start()
    with silent.daemon.paused():
        nodes = start_fleet(network, 2, source.root, IMPATIENT, *peers(absent, silent))
        finish_all({node: node.begin(source.url) for node in nodes})
    assert source.copies() <= 1.5


@pytest.mark.parametrize("fault", ["killed", "stopped", "cancelled"])
@pytest.mark.parametrize("place", [0, 1], ids=["the first", "a relay"])
def test_the_others_finish_without_one_that_fails_midway(network, source, place, fault):
    patience = "--source-timeout=2" if fault == "stopped" else "--source-timeout=30"
    nodes = start_fleet(network, 4, source.root, patience)
    loads = begin_in_order(source, nodes)
    victim = nodes[place]
    load = loads.pop(victim)
    with victim.daemon.paused() if fault == "stopped" else contextlib.nullcontext():
        if fault == "killed":
            victim.kill()
        elif fault == "cancelled":
            load.cancel()
            assert victim.settles_at(0)
        source.flowing.set()
        finish_all(loads)
        assert source.copies() <= 1.5
    load.cancel()
    assert all(node.empties() for node in loads)


@pytest.mark.parametrize("fault", ["flip", "corrupt"])
def test_wrong_bytes_from_a_peer_are_fetched_again(network, source, fault):
    first = network.node()
    first.start(source.root, *peers(first)).load(source.url)
    proxy = network.proxy(first)
    proxy.arm(fault)
    second = network.node().start(source.root, IMPATIENT, *peers(proxy))
    second.load(source.url)
    assert proxy.struck.is_set()
    assert (second.has(MODEL), second.digest()) == (True, first.digest())
    assert source.copies() <= (1.5 if fault == "flip" else 2.01)


@pytest.mark.parametrize("reason", ["BAD_FILE", "SOURCE_FAILED"])
def test_a_source_that_changes_or_dies_midway_fails_everyone(network, source, reason):
    nodes = start_fleet(network, 3, source.root, "--source-timeout=2")
    loads = begin_in_order(source, nodes)
    source.offer(weights(2, len(MODEL)))
    source.down = reason == "SOURCE_FAILED"
    nodes[0].kill()
    source.flowing.set()
    for node in nodes[1:]:
        with fails(reason):
            finish(loads[node])
        assert node.info() is None
        assert node.settles_at(0)


def test_peers_share_nothing_between_tenants_or_beyond_a_root(network, source):
    source.offer(weights(1))
    tenants = []
    for name, roots in ("p", [source.base]), ("q", [source.base]), ("r", []):
        (network.folder / name).write_text(name)
        own = {"model_roots": roots, "peer_token_file": str(network.folder / name)}
        tenants.append({"name": name, "credentials": [credential(name)], **own})
    nodes = first, second = network.node(), network.node()
    for node in nodes:
        node.start(write_tenants(node.folder / "tenants", *tenants), *peers(*nodes), bearer="p")
    first.load(source.url)
    for name, copies in ("q", 2), ("p", 2):
        finish((stub := second.connect(name)).Load(name="m", path=source.url))
        assert read(stub, "m") == weights(1)
        assert round(source.copies()) == copies
    with fails("PERMISSION_DENIED"):
        finish(second.connect("r").Load(name="m", path=source.url))


@on_every_backend
def test_a_fleet_of_followers_takes_each_difference_from_the_origin_once(network):
    origin, data = network.node().start(), network.model
    origin.publish(data)
    proxy = network.proxy(origin)
    nodes = start_fleet(network, 4, proxy.root)
    finish_all({node: node.begin(proxy.url, follow=True) for node in nodes}, data)
    assert proxy.sent <= 1.5 * 0.75 * network.size
    for step in range(2):
        before = {node: (node.info().version, node.transferred("from_peer")) for node in nodes}
        sent = proxy.sent
        origin.publish(data := changed(data, step))
        for node, (version, received) in before.items():
            node.stub.WaitForVersion(name="m", after_version=version, wait_ms=20_000)
            assert node.has(data)
            assert node.transferred("from_peer") - received <= 0.05 * network.size
        assert proxy.sent - sent <= 1.5 * 0.05 * network.size


def test_bytes_that_only_the_hubs_checksum_shows_wrong_fail_only_the_daemon_that_read_them(network):
    save(network.folder / "m.safetensors", MODEL)
    downloads = network.enter_context(WebServer())
    hub = network.enter_context(Hub(downloads))
    hub.commit({"m.safetensors": (network.folder / "m.safetensors").read_bytes()})
    network.environment["HF_ENDPOINT"] = hub.url
    first, second = start_fleet(network, 2, "--model-root=hf://org")
    joined = threading.Event()

    def blank(_, reply):
        joined.wait()
        return dataclasses.replace(reply, body=bytes(len(reply.body)))

    downloads.inject(
        blank, lambda request: for_weights(request) and request.range.start > MOST, times=1
    )
    loads = []
    for node in (first, second):
        loads.append(node.begin("hf://org/model/m.safetensors"))
        assert any(progress.done_bytes >= len(MODEL) // 2 for progress in loads[-1])
    joined.set()
    with fails("BAD_FILE", "checksum"):
        finish(loads[0])
    finish_all({second: loads[1]})
