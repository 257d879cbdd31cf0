"""Loads from hf:// URLs: from a mock hub, and once from the real one."""

import json
import os

import pytest
from web_server import (
    FILES,
    FOLDERS,
    MODEL,
    OTHER_MODEL,
    SECRET,
    Hub,
    Reply,
    WebServer,
    answer,
    checkpoint,
    checkpoints,
    cut,
    file_reply,
    for_weights,
    make_source_host,
)

URL = "hf://org/model"
TOKEN = f"hf_{SECRET}"
REPOSITORY = {"config.json": b'{"model_type": "llama"}', "model.safetensors": MODEL}
OTHER_REPOSITORY = {"config.json": b'{"model_type": "other"}', "model.safetensors": OTHER_MODEL}


@pytest.fixture
def hub():
    with WebServer() as downloads, Hub(downloads) as hub:
        hub.token = TOKEN
        hub.commit(REPOSITORY)
        yield hub


@pytest.fixture
def idle_host(short_path):
    yield from make_source_host(short_path)


@pytest.fixture
def start(idle_host, hub):
    def start(root="hf://org", **options):
        idle_host.start(root, **{"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, **options})
        return idle_host

    return start


@pytest.fixture
def host(start):
    return start()


def asks_for(text):
    return lambda request: text in request.path


@pytest.mark.parametrize(
    ("backend", "path"),
    [*(("cpu", path) for path in FILES + FOLDERS), ("fake_cuda", "large.safetensors")],
)
def test_a_load_equals_one_from_disk(start, hub, backend, path):
    hub.commit(checkpoints())
    host = start(backend=backend)
    assert host.fetch(f"{URL}/{path}") == host.local(checkpoint(path), path)


def test_a_repository_gives_its_default_weights_and_files_and_nothing_else_is_read(host, hub):
    unwanted = {"pytorch_model.bin": b"pickle", "model.fp16.safetensors": OTHER_MODEL}
    files = REPOSITORY | unwanted | {"a b+c%41#ü.txt": b"odd"}
    hub.commit(files)
    assert host.fetch(URL) == host.local(files, "")
    assert not [r.path for r in hub.requests if r.path.endswith(tuple(unwanted))]


def test_a_revision_is_a_branch_or_a_commit(host, hub):
    first = hub.revisions["main"]
    hub.revisions["v1.0"] = hub.commit(OTHER_REPOSITORY, branch="refs/pr/1")
    old, new = host.local(REPOSITORY, ""), host.local(OTHER_REPOSITORY, "")
    assert host.fetch(f"{URL}@v1.0") == new
    assert host.fetch(f"{URL}@refs/pr/1") == host.fetch(f"{URL}@refs%2Fpr%2F1") == new
    assert host.fetch(URL) == host.fetch(f"{URL}@{first}") == old
    assert host.fetch(f"{URL}@v1.0/model.safetensors") == host.local(OTHER_MODEL)


def test_a_load_stays_with_its_commit_when_the_branch_moves(host, hub):
    def move_branch(_, reply):
        hub.commit(OTHER_REPOSITORY)
        return reply

    hub.inject(move_branch, times=1)
    assert host.fetch(URL) == host.local(REPOSITORY, "")
    assert host.fetch(URL) == host.local(OTHER_REPOSITORY, "")


def test_an_unchanged_repository_is_reused_unread(host, hub):
    version = host.load(URL).bundle.version
    hub.downloads.requests.clear()
    again = host.load(URL)
    assert (again.reused, again.bundle.version) == (True, version)
    assert not any(map(for_weights, hub.downloads.requests))


def test_what_the_hub_lacks_is_unknown(host):
    for source in ("hf://org/absent", f"{URL}@absent", f"{URL}/absent.safetensors"):
        host.refuses(source, "UNKNOWN_FILE", "absent")


@pytest.mark.parametrize(
    ("path", "offset"),
    [
        ("2.safetensors", 500_000),
        ("2.safetensors", -1),
        ("2.safetensors", 35),
        ("1.safetensors", -1),
        ("tokenizer.model", 70_000),
        ("config.json", 17),
    ],
    ids=["weights", "last byte", "metadata", "unlisted tensor", "LFS file", "git file"],
)
def test_a_flipped_bit_fails_the_load(host, hub, path, offset):
    files = checkpoint("sharded")
    data = bytearray(files[f"sharded/{path}"])
    data[offset] ^= 1
    hub.commit(files)
    server = hub.downloads if hub.in_lfs(path) else hub
    server.inject(
        lambda request, _: file_reply(request, bytes(data)),
        lambda request: request.path.endswith(path) and "/resolve/" not in request.path,
    )
    host.refuses(f"{URL}/sharded", "BAD_FILE", path)


def test_a_resumed_download_still_has_its_checksum(host, hub):
    hub.downloads.inject(cut(0.3), times=4)
    assert host.fetch(URL) == host.local(REPOSITORY, "")
    assert hub.downloads.injected == 4


@pytest.mark.parametrize(
    ("variables", "path"),
    [
        ({}, ".cache/huggingface/token"),
        ({"HF_TOKEN": ""}, ".cache/huggingface/token"),
        ({"XDG_CACHE_HOME": "cache"}, "cache/huggingface/token"),
        ({"HF_HOME": "hf"}, "hf/token"),
        ({"HF_HOME": "hf", "HF_TOKEN_PATH": "mounted"}, "mounted"),
    ],
)
def test_the_token_is_read_from_its_file_at_each_load(start, idle_host, hub, variables, path):
    paths = {name: value and idle_host.directory / value for name, value in variables.items()}
    host = start(**{"HF_TOKEN": None, **paths})
    host.refuses(URL, "PERMISSION_DENIED", "HF_TOKEN")
    assert hub.header_values("Authorization") == {None}
    host.write(path, f"wrong-{SECRET}\n")
    host.refuses(URL, "PERMISSION_DENIED")
    host.write(path, f" {TOKEN}\r\n")
    assert host.load(URL).bundle.tensor_count == 1


def test_the_token_goes_to_the_hub_alone(host, hub):
    host.write(".cache/huggingface/token", "the variable comes first")
    host.load(URL)
    assert hub.header_values("Authorization") == {f"Bearer {TOKEN}"}
    assert hub.downloads.header_values("Authorization") == {None}


def test_the_token_does_not_follow_a_redirect_to_another_name_of_the_hub(host, hub):
    alias = hub.url.replace("127.0.0.1", "localhost")
    hub.inject(lambda request, _: Reply(307, {"Location": alias + request.target}), times=1)
    host.refuses(URL, "PERMISSION_DENIED")
    assert hub.requests[1].headers["Authorization"] is None


def test_the_pages_of_a_listing_stay_on_a_mirror_that_links_to_another_host(host, hub):
    def link_elsewhere(_, reply):
        reply.headers = {k: v.replace(hub.url, hub.downloads.url) for k, v in reply.headers.items()}
        return reply

    hub.commit(checkpoint("sharded"))
    hub.inject(link_elsewhere, asks_for("/tree/"))
    assert host.load(f"{URL}/sharded").bundle.tensor_count == 3
    assert hub.injected > 1
    assert hub.downloads.header_values("Authorization") == {None}


def test_a_renamed_repository_is_followed(host, hub):
    def rename(request, _):
        return Reply(307, {"Location": request.target.replace("/old/", "/model/")})

    hub.inject(rename, asks_for("/org/old/"))
    assert host.fetch("hf://org/old") == host.local(REPOSITORY, "")


def test_a_gated_repository_is_refused_in_the_words_of_the_hub(host, hub):
    headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted."}
    hub.inject(answer(403, headers), asks_for("/resolve/"))
    host.refuses(URL, "PERMISSION_DENIED", "Access is restricted")


def test_a_signed_url_is_used_until_it_expires(host, hub):
    def resolutions():
        return sum("/resolve/" in request.path for request in hub.requests)

    hub.commit({"m.safetensors": checkpoints()["large.safetensors"]})
    expected = host.fetch(URL)
    assert resolutions() == 1 < len(hub.downloads.requests)

    def has_expired(request):
        return for_weights(request) and request.query == hub.downloads.requests[0].query

    hub.downloads.requests.clear()
    hub.downloads.inject(answer(403), has_expired)
    host.load(URL, force=True)
    assert host.image() == expected
    assert hub.downloads.injected


def test_a_download_host_that_always_refuses_is_not_asked_for_ever(host, hub):
    hub.downloads.inject(answer(403), for_weights)
    host.refuses(URL, "PERMISSION_DENIED", "model.safetensors")
    assert hub.downloads.injected <= 12


def test_a_throttled_request_waits_for_the_end_of_the_window(host, hub):
    headers = {"RateLimit": '"api";r=0;t=1', "RateLimit-Policy": '"fixed window";"api";q=5;w=300'}
    hub.inject(answer(429, headers), times=1)
    host.load(URL)
    assert 1 <= hub.requests[1].time - hub.requests[0].time < 10


@pytest.mark.parametrize("status", [429, 503])
def test_a_window_with_requests_left_does_not_delay_a_retry(host, hub, status):
    hub.inject(answer(status, {"RateLimit": '"api";r=499;t=280'}), times=1)
    assert host.load(URL).bundle.tensor_count == 1


@pytest.mark.parametrize("call", ["/revision/", "/tree/", "/resolve/", "/resolve-cache/"])
@pytest.mark.parametrize("fault", [answer(500), cut(0.5)], ids=["500", "cut"])
def test_each_call_is_retried(host, hub, call, fault):
    hub.inject(fault, asks_for(call), times=2)
    assert host.fetch(URL) == host.local(REPOSITORY, "")
    assert hub.injected == 2


def test_answers_that_are_not_the_hubs_fail_the_load(start, hub):
    host = start(timeout=1)
    for call, body in [
        ("/revision/", b"<html>"),
        ("/revision/", b'{"sha": 1}'),
        ("/revision/", b'{"sha": "../../other"}'),
        ("/tree/", b'{"error": "no list"}'),
        ("/tree/", b'[{"type": "file", "path": 1, "size": "large"}]'),
    ]:
        hub.inject(answer(200, body=body), asks_for(call))
        host.refuses(URL, "SOURCE_FAILED")


def test_a_listing_that_never_ends_fails_the_load(host, hub):
    page = json.dumps([{"type": "directory", "path": "a"}] * 1000).encode()
    link = f'<{hub.url}/page?cursor=0>; rel="next"'
    hub.inject(answer(200, {"Link": link}, page), asks_for("/tree/"), times=200)
    host.refuses(URL, "BAD_FILE", "more than")


@pytest.mark.parametrize("root", ["hf://org", "hf://org/", "hf://org/model"])
def test_only_what_is_beneath_a_root_is_asked_for(start, hub, root):
    host = start(root)
    if root == URL:
        host.refuses(f"{URL}-2", "PERMISSION_DENIED")
    else:
        host.refuses("hf://org", "INVALID_ARGUMENT")
    for source in ("hf://org-2/model", "hf://other/org", "s3://org/model"):
        host.refuses(source, "PERMISSION_DENIED")
    for source in (f"{URL}/../../a/b", f"{URL}@..", f"{URL}@%2e%2e", f"{URL}@"):
        host.refuses(source, "INVALID_ARGUMENT")
    assert hub.requests == []
    assert host.load(f"{URL}@main").bundle.tensor_count == 1


def test_a_declared_repository_loads_at_its_first_open(start, idle_host, hub):
    table = f'[[model]]\nname = "model"\nsource = "{URL}"\nload = "open"\n'
    host = start("hf://other", flags=[f"--config={idle_host.write('config', table)}"])
    assert hub.requests == []
    assert host.image() == host.local(REPOSITORY, "")


def test_a_model_from_the_real_hub_equals_what_its_library_downloads(idle_host):
    library = pytest.importorskip("huggingface_hub")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    patterns = ["*.json", "*.md", "*.py", "*.txt", "model.safetensors"]
    try:
        folder = library.snapshot_download(
            name, allow_patterns=patterns, cache_dir=idle_host.models, token=False
        )
    except library.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"Hugging Face is out of reach: {error}")
    names = ["SSL_CERT_FILE", "SSL_CERT_DIR", "https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"]
    network = {name: os.environ.get(name) for name in names}
    idle_host.start(f"hf://{name}", timeout=30, HF_ENDPOINT=library.constants.ENDPOINT, **network)
    assert idle_host.fetch(f"hf://{name}") == idle_host.local({}, folder)
