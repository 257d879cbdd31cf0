"""Loads from https:// URLs, and what all sources share: ranges, retries and redirects."""

import contextlib
import json
import signal
import threading

import pytest
from programs import MIB, eventually, fails, run
from secured import Identity, openssl, scrape, tenant, write_tenants
from web_server import (
    FILES,
    FIRST_READ_BYTES,
    MODEL,
    OTHER_MODEL,
    SECRET,
    Namespace,
    Reply,
    WebServer,
    answer,
    checkpoint,
    checkpoints,
    cut,
    for_weights,
    make_source_host,
)

import gpumemd

PUBLIC = ["203.0.113.1", "198.51.100.1"]
PRIVATE = ["127.0.0.1", "10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "169.254.0.1"]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Identity(tmp_path_factory.mktemp("tls"), "authority")


@pytest.fixture(scope="module")
def identity(authority):
    return authority.issue("server", ",IP:".join(["DNS:localhost", *PUBLIC, *PRIVATE]))


@pytest.fixture
def web(identity):
    with WebServer({"m.safetensors": MODEL}, identity) as web:
        web.model = f"{web.url}/m.safetensors?Signature={SECRET}"
        yield web


@pytest.fixture
def idle_host(short_path):
    yield from make_source_host(short_path)


@pytest.fixture
def start(idle_host, web, authority):
    def start(*roots, **options):
        idle_host.start(*roots or [f"{web.url}/"], **{"SSL_CERT_FILE": authority.cert, **options})
        return idle_host

    return start


@pytest.fixture
def host(start):
    return start()


def with_headers(headers):
    return lambda _, reply: Reply(reply.status, reply.headers | headers, reply.body)


def ignore_ranges(web):
    return lambda request, reply: Reply(
        200, {"ETag": reply.headers.get("ETag")}, web.files[request.path[1:]]
    )


@pytest.mark.parametrize("path", FILES)
@pytest.mark.parametrize("backend", ["cpu", "fake_cuda", "gpu"])
def test_a_load_equals_one_from_disk(start, web, backend, path):
    web.files = checkpoint(path)
    host = start(backend=backend)
    assert host.fetch(f"{web.url}/{path}") == host.local(web.files, path)


def test_ranges_are_read_at_once_and_each_byte_once(start, web):
    host = start(timeout=30)
    data = web.files["m.safetensors"] = checkpoints()["large.safetensors"]
    both = threading.Barrier(2, timeout=20)
    web.inject(lambda _, reply: (both.wait(), reply)[1], for_weights, times=2)
    messages = list(host.stub.Load(name="model", path=web.model))
    assert (web.injected, both.broken) == (2, False)
    assert max(len(request.range) for request in web.requests) <= 32 * MIB
    assert len(data) <= host.transferred() <= len(data) + FIRST_READ_BYTES
    done = [message.done_bytes for message in messages]
    assert done == sorted(done)
    assert done[-1] == messages[-1].total_bytes == host.stub.used()


def test_small_tensors_in_any_order_share_requests(host, web):
    web.files = checkpoint("shuffled.safetensors")
    assert host.load(f"{web.url}/shuffled.safetensors").bundle.tensor_count == 900
    assert len(web.requests) < 20


def test_a_url_is_sent_as_it_is_and_its_query_is_never_shown(host, web):
    path, query = "a+b/m:v1,(x).safetensors", f"?z=a%2Fb+c&Signature={SECRET}&a"
    web.files[path] = MODEL
    assert host.load(f"{web.url}/{path}{query}").bundle.source_path.startswith(web.url)
    assert {request.target for request in web.requests} == {f"/{path}{query}"}
    host.refuses(f"{web.url}/absent.safetensors{query}", "UNKNOWN_FILE", "absent.safetensors")
    host.refuses(f"https://{host.closed_address}/m.safetensors{query}", "PERMISSION_DENIED")


def test_a_url_is_never_fetched_again_without_its_query(start, web, tmp_path):
    flags = [f"--state-dir={tmp_path}", "--state-limit=512KiB"]  # Too small for it.
    assert start(flags=flags).load(web.model).bundle.source_path.endswith("/m.safetensors?...")
    host = start(flags=flags)
    with fails("UNKNOWN_BUNDLE"):
        host.image()


def test_odd_names_are_encoded_once(host, web):
    shard = "a b+c%41#?ü.safetensors"
    index = json.dumps({"weight_map": {"w": shard}}).encode()
    web.files = {f"é %/{shard}": MODEL, "é %/m.safetensors.index.json": index}
    assert host.fetch(f"{web.url}/%C3%A9%20%25/m.safetensors.index.json") == host.local()


def test_an_unchanged_file_is_reused_unread_and_a_changed_one_is_not(host, web):
    version = host.load(web.model).bundle.version
    web.requests.clear()
    again = host.load(web.model)
    assert (again.reused, again.bundle.version) == (True, version)
    assert not any(map(for_weights, web.requests))
    web.files["m.safetensors"] = OTHER_MODEL
    assert host.fetch(web.model) == host.local(OTHER_MODEL)


@pytest.mark.parametrize("etag", [None, 'W/"weak"'])
def test_without_a_strong_etag_a_file_is_always_read_again_and_in_one_request(host, web, etag):
    web.inject(with_headers({"ETag": etag}))
    web.files["m.safetensors"] = checkpoints()["large.safetensors"]
    host.load(web.model)
    assert sum(map(for_weights, web.requests)) == 1
    for data in (MODEL, MODEL[:-1] + b"?"):
        web.files["m.safetensors"] = data
        assert host.fetch(web.model) == host.local(data)
    assert host.load(web.model).reused


@pytest.mark.parametrize("path", FILES)
def test_a_server_may_ignore_ranges(host, web, path):
    web.files = checkpoint(path)
    web.inject(ignore_ranges(web))
    assert host.fetch(f"{web.url}/{path}") == host.local(web.files, path)
    assert len(web.requests) <= 5 * len(web.files)


def test_a_whole_file_that_breaks_off_is_read_again(host, web):
    def whole_but_once(request, reply):
        reply = ignore_ranges(web)(request, reply)
        return cut(0.5)(request, reply) if len(web.requests) == 2 else reply

    web.inject(whole_but_once)
    assert host.fetch(web.model) == host.local()
    assert len(web.requests) == 3


@pytest.mark.parametrize("checks_if_match", [True, False])
def test_a_file_that_changes_midway_fails_the_load(host, web, checks_if_match):
    def replace(request):
        if for_weights(request):
            web.files["m.safetensors"] = OTHER_MODEL
            if not checks_if_match:
                del request.headers["If-Match"]

    web.inject(None, replace)
    host.refuses(web.model, "BAD_FILE", "changed")


def test_without_an_etag_a_broken_response_is_not_resumed(host, web):
    def break_off(request, reply):
        reply.headers["ETag"] = None
        return cut(0.5)(request, reply) if for_weights(request) else reply

    web.inject(break_off)
    host.refuses(web.model, "SOURCE_FAILED", "ETag")


@pytest.mark.parametrize("data", [b"", MODEL[:5], MODEL[:-1], b"<html>Sign in</html>"], ids=len)
def test_what_is_no_checkpoint_is_a_bad_file(host, web, data):
    web.files["m.safetensors"] = data
    host.refuses(web.model, "BAD_FILE", "m.safetensors")


@pytest.mark.parametrize(
    ("status", "reason"),
    [(401, "PERMISSION_DENIED"), (403, "PERMISSION_DENIED"), (404, "UNKNOWN_FILE")],
)
def test_a_refusal_is_not_retried(host, web, status, reason):
    web.inject(answer(status))
    host.refuses(web.model, reason, "m.safetensors")
    assert len(web.requests) == 1


@pytest.mark.parametrize(
    "fault",
    [*(answer(status, body=b"later") for status in (408, 429, 500, 502, 503, 504)), cut(0)],
    ids=["408", "429", "500", "502", "503", "504", "no body"],
)
def test_a_passing_fault_costs_a_retry(host, web, fault):
    web.inject(fault, lambda _: len(web.requests) in (1, 3, 4))
    assert host.fetch(web.model) == host.local()
    assert web.injected == 3


def test_retries_pause_ever_longer_are_counted_and_run_out(start, web):
    host = start(flags=["--metrics-listen=127.0.0.1:0"])
    web.inject(answer(503))
    host.refuses(web.model, "SOURCE_FAILED", "503")
    times = [request.time for request in web.requests]
    assert len(times) == 6
    assert times[-1] - times[-2] > 0.1
    assert scrape(host.daemon.addresses[-1])["gpumemd_source_retries_total"] == 5


def test_a_throttled_request_waits_as_told_but_not_for_ever(start, web):
    host = start(timeout=1)
    web.inject(answer(429, {"Retry-After": 1}), times=1)
    host.load(web.model)
    assert web.requests[1].time - web.requests[0].time >= 1
    web.inject(answer(429, {"Retry-After": 3600}))
    host.refuses(web.model, "SOURCE_FAILED", "429")


def test_a_broken_response_is_resumed_for_as_long_as_it_makes_progress(host, web):
    def trickle(_, reply):
        reply.cut_at = 100_000
        return reply

    web.inject(trickle, for_weights)
    assert host.fetch(web.model) == host.local()
    assert web.injected > 6
    assert host.transferred() <= len(MODEL) + FIRST_READ_BYTES


def wrong_start(request, reply):
    reply.headers["Content-Range"] = f"bytes 1-{len(reply.body)}/{len(MODEL)}"
    return Reply(206, reply.headers, MODEL[1 : 1 + len(reply.body)])


@pytest.mark.parametrize(
    "fault",
    [
        wrong_start,
        with_headers({"Content-Range": None}),
        with_headers({"Content-Range": "bytes x-y/z"}),
        lambda _, reply: Reply(206, reply.headers),
        lambda _, reply: Reply(204, reply.headers),
        cut(0),
    ],
    ids=["other range", "no range", "bad range", "empty", "204", "no body"],
)
def test_wrong_replies_fail_the_load(start, web, fault):
    web.inject(fault, for_weights)
    start(timeout=1).refuses(web.model, "SOURCE_FAILED", "m.safetensors")


def test_a_file_whose_size_changes_under_one_etag_fails_the_load(host, web):
    def longer(_, reply):
        reply.headers["Content-Range"] += "0"
        return reply

    web.inject(longer, for_weights)
    host.refuses(web.model, "BAD_FILE", "changed")


def test_a_reply_may_have_less_than_was_asked_for(host, web):
    def at_most_300_kb(request, _):
        request.range = request.range[:300_000]
        return web.reply(request)

    web.inject(at_most_300_kb)
    assert host.fetch(web.model) == host.local()


def test_a_stall_costs_a_retry_and_one_that_lasts_fails_the_load(start, web):
    host = start(timeout=0.25)
    web.inject(cut(0.5, stalls=True), for_weights, times=1)
    assert host.fetch(web.model) == host.local()
    web.inject(cut(0, stalls=True), for_weights)
    host.refuses(web.model, "SOURCE_FAILED", "m.safetensors")
    assert eventually(lambda: not web.stalled)


@pytest.mark.parametrize(
    ("fault", "when"),
    [
        (cut(0, stalls=True), bool),
        (cut(0.5, stalls=True), for_weights),
        (answer(429, {"Retry-After": 500}), for_weights),
    ],
    ids=["header", "weights", "throttled"],
)
def test_neither_a_cancellation_nor_a_stop_waits_for_the_source(start, web, fault, when):
    host = start(timeout=600)
    web.inject(fault, when)
    with host.unchanged():
        call = host.stub.Load(name="model", path=web.model)
        assert eventually(lambda: web.injected)
        call.cancel()
        assert eventually(lambda: not web.stalled)
    web.inject(fault, when)
    call = host.stub.Load(name="model", path=web.model)
    assert eventually(lambda: web.injected)
    assert host.daemon.stop(30) == 0


def test_a_server_that_is_down_is_named(start, idle_host):
    url = f"https://{idle_host.closed_address}/"
    start(url, timeout=1).refuses(url + "m.safetensors", "SOURCE_FAILED", url)


def test_a_certificate_must_be_trusted_and_name_the_host(start, web, authority, tmp_path):
    start(SSL_CERT_FILE=None, timeout=1).refuses(web.model, "SOURCE_FAILED", "certificate")
    with WebServer(web.files, authority.issue("other", "DNS:other.invalid")) as other:
        host = start(f"{other.url}/", timeout=1)
        host.refuses(f"{other.url}/m.safetensors", "SOURCE_FAILED", "certificate")
        assert web.requests == other.requests == []
    (tmp_path / "authority.pem").write_bytes(authority.cert.read_bytes())
    openssl("rehash", tmp_path)
    assert start(SSL_CERT_FILE=None, SSL_CERT_DIR=tmp_path).fetch(web.model) == host.local()


def test_only_what_is_beneath_a_root_is_asked_for(start, web):
    host = start(f"{web.url}/open", "hf://org", "s3://bucket")
    for source, reason in [
        (f"{web.url}/m.safetensors", "PERMISSION_DENIED"),
        (f"{web.url}/open-not/m.safetensors", "PERMISSION_DENIED"),
        (f"{web.url}/m.safetensors?/open/", "PERMISSION_DENIED"),
        (f"https://{host.closed_address}/open/m.safetensors", "PERMISSION_DENIED"),
        (f"https://localhost:{web.server_address[1]}/open/m.safetensors", "PERMISSION_DENIED"),
        (f"{web.url}/open/../m.safetensors", "INVALID_ARGUMENT"),
        (f"{web.url}/open/%2e%2E/m.safetensors", "INVALID_ARGUMENT"),
        (f"{web.url}/open/..%2Fm.safetensors", "INVALID_ARGUMENT"),
        (f"{web.url}/open/./m.safetensors", "INVALID_ARGUMENT"),
        (f"{web.url}/open/m\r\nHeader: value", "INVALID_ARGUMENT"),
        (f"{web.url}/open/m".replace("//", f"//user:{SECRET}@"), "INVALID_ARGUMENT"),
        (f"{web.url}/open/m?{SECRET}".replace("https", "http"), "INVALID_ARGUMENT"),
        ("https://", "INVALID_ARGUMENT"),
    ]:
        host.refuses(source, reason)
    assert web.requests == []
    web.files["open/m.safetensors"] = MODEL
    assert host.fetch(f"{web.url}/open/m.safetensors") == host.local()


@pytest.mark.parametrize(
    ("shard", "reason"),
    [
        ("../m.safetensors", "INVALID_ARGUMENT"),
        ("/m.safetensors", "UNKNOWN_FILE"),
        ("%2e%2e/m.safetensors", "UNKNOWN_FILE"),
    ],
)
def test_an_index_cannot_lead_out_of_a_root(start, web, shard, reason):
    web.files["open/index.json"] = json.dumps({"weight_map": {"w": shard}}).encode()
    start(f"{web.url}/open").refuses(f"{web.url}/open/index.json", reason)
    assert all(r.path.startswith("/open/") and ".." not in r.path for r in web.requests)


def test_a_root_that_is_an_index_does_not_open_its_neighbours(start, web):
    web.files["index.json"] = json.dumps({"weight_map": {"w": "m.safetensors"}}).encode()
    start(f"{web.url}/index.json").refuses(f"{web.url}/index.json", "PERMISSION_DENIED")
    assert {request.path for request in web.requests} == {"/index.json"}


def test_no_url_is_allowed_by_default(idle_host, web):
    idle_host.start()
    for source in (web.model, "hf://org/model", "s3://bucket/model"):
        idle_host.refuses(source, "PERMISSION_DENIED", "root")


def test_each_tenant_has_its_own_roots(start, web, short_path):
    tenants = tenant("a", model_roots=[f"{web.url}/"]), tenant("b", model_roots=[f"{web.url}/b"])
    host = start(flags=[write_tenants(short_path / "tenants", *tenants)], bearer="a-secret")
    assert host.load(web.model).bundle.tensor_count == 1
    host.connect("b-secret")
    host.refuses(web.model, "PERMISSION_DENIED")


@pytest.mark.parametrize("root", ["s3://", "hf://", "https://localhost/a/../b", "ftp://localhost/"])
def test_a_bad_root_keeps_the_daemon_from_starting(idle_host, root):
    flags = ["--backend=cpu", "--listen=127.0.0.1:0", "--keeper=none", f"--model-root={root}"]
    result = run("gpumemd", *flags, text=True, env=idle_host.environment)
    assert result.returncode in (1, 2)
    assert "--model-root: the URL" in result.stderr


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_may_lead_to_another_host(host, web, identity, status):
    with WebServer({"blob": MODEL}, identity) as other:
        web.inject(answer(status, {"Location": f"{other.url}/blob?own={SECRET}"}, b"moved"))
        assert host.fetch(web.model) == host.local()
        assert {request.target for request in other.requests} == {f"/blob?own={SECRET}"}
        assert other.header_values("Referer") == {None}


def test_ten_redirects_are_followed_and_no_more(start, web):
    def count_down(request, _):
        left = int(request.path[1:])
        return Reply(302, {"Location": left - 1 if left > 1 else "m.safetensors"})

    web.inject(count_down, lambda request: request.path[1:].isdigit())
    url = web.url.replace("127.0.0.1", "localhost")
    host = start(url)
    assert host.fetch(f"{url}/10") == host.local()
    host.refuses(f"{url}/11", "SOURCE_FAILED", "redirect")
    web.inject(answer(302, {"Location": web.model}))
    host.refuses(f"{url}/loop", "SOURCE_FAILED", "redirect")
    assert web.injected == 11


def test_a_redirect_stays_with_https(host, web):
    with WebServer(web.files) as plain:
        for location in (
            f"{plain.url}/m.safetensors?{SECRET}",
            f"{plain.url}/m.safetensors".replace("http", "ftp"),
            host.write("m.safetensors", MODEL).as_uri(),
        ):
            web.inject(answer(302, {"Location": location}))
            host.refuses(web.model, "PERMISSION_DENIED", "redirect")
        assert plain.requests == []


def test_a_public_address_may_not_redirect_to_a_private_one(start, identity):
    with Namespace(*PUBLIC, *PRIVATE) as namespace, contextlib.ExitStack() as servers:
        first, second, *private = (
            servers.enter_context(WebServer({"m": MODEL}, identity, listener))
            for listener in namespace.listeners
        )
        loopback = private[0]
        host = start(f"{first.url}/", f"{loopback.url}/", wrapper=namespace.wrapper)
        first.inject(answer(302, {"Location": f"{second.url}/m"}))
        loopback.inject(answer(302, {"Location": f"{private[1].url}/m"}))
        # These are allowed, and leave connections open that the rest could use.
        assert host.fetch(f"{first.url}/m") == host.fetch(f"{loopback.url}/m") == host.local()

        for server in private:
            server.requests.clear()
        aliases = ["localhost", "0.0.0.0", "2130706433", "[::ffff:127.0.0.1]"]
        urls = [loopback.url.replace("127.0.0.1", alias) for alias in aliases]
        for url in urls + [server.url for server in private]:
            second.inject(answer(302, {"Location": f"{url}/m"}))
            host.refuses(f"{first.url}/m", "PERMISSION_DENIED", "private")
        loopback.inject(answer(302, {"Location": f"{second.url}/m"}))
        host.refuses(f"{loopback.url}/m", "PERMISSION_DENIED", "private")
        assert [len(server.requests) for server in private] == [1, 0, 0, 0, 0, 0]


def test_a_declared_url_needs_no_root_and_follows_a_reload(start, idle_host, web):
    def declare(source):
        table = f'[[model]]\nname = "model"\nsource = "{web.url}/{source}?{SECRET}"\n'
        return "--config=" + str(idle_host.write("config", table + 'load = "start"'))

    def failing():
        return scrape(host.daemon.addresses[-1])["gpumemd_failing_models"]

    host = start("s3://bucket", flags=[declare("m.safetensors"), "--metrics-listen=127.0.0.1:0"])
    version = host.stub.WaitForVersion(name="model", wait_ms=20_000).bundle.version
    assert host.image() == host.local()
    with fails("PERMISSION_DENIED"):
        host.load(web.model, name="other")

    declare("absent.safetensors")
    host.daemon.process.send_signal(signal.SIGHUP)
    assert eventually(lambda: failing() == 1)
    assert host.stub.DescribeBundle(name="model").bundle.version == version

    web.files["new.safetensors"] = OTHER_MODEL
    declare("new.safetensors")
    host.daemon.process.send_signal(signal.SIGHUP)
    host.shown.append(host.stub.WaitForVersion(name="model", after_version=version, wait_ms=20_000))
    assert host.image() == host.local(OTHER_MODEL)
    assert eventually(lambda: failing() == 0)


@pytest.mark.parametrize("url", [f"https://user:{SECRET}@{{}}/m", f"http://{{}}/m?{SECRET}"])
def test_a_declared_url_that_is_refused_is_not_shown(idle_host, url):
    table = f'[[model]]\nname = "model"\nsource = "{url.format(idle_host.closed_address)}"\n'
    flags = ["--backend=cpu", "--listen=127.0.0.1:0", f"--config={idle_host.write('c', table)}"]
    result = run("gpumemd", *flags, "--keeper=none", text=True, env=idle_host.environment)
    assert "URL" in result.stderr
    assert SECRET not in result.stderr


def test_the_command_and_the_library_take_urls(start, web):
    host = start(timeout=1)
    assert run("gpumemctl", "-a", host.address, "load", "model", web.model).returncode == 0
    assert host.image() == host.local()
    with gpumemd.connect(host.address) as client:
        client.load("python", web.model)
        assert host.image("python") == host.local()
        web.inject(answer(500))
        with pytest.raises(gpumemd.SourceError, match="500"):
            client.load("python", web.model)
