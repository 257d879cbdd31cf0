"""Loads from s3:// URLs on a real MinIO, behind a relay that can add faults."""

import contextlib
import http.client
import io
import re
import tarfile
import time
from urllib.parse import parse_qsl

import pytest
from minio_server import ACCESS_KEY, SECRET_KEY, Minio, find_minio
from secured import Identity
from web_server import (
    FILES,
    FOLDERS,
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

URL = "s3://models/m.safetensors"
REGION = "eu-west-1"
ROLE = "arn:aws:iam::123456789012:role/models"
NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
KEYS = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n"
WRONG_KEYS = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET}\n"


class Relay(WebServer):
    """Passes requests on as they are, so that MinIO checks their signatures."""

    def __init__(self, minio, **options):
        self.minio = minio
        super().__init__(**options)

    def reply(self, request):
        with contextlib.closing(http.client.HTTPConnection(self.minio.address)) as connection:
            connection.request(request.method, request.target, headers=request.headers)
            reply = connection.getresponse()
            return Reply(reply.status, dict(reply.headers), reply.read())


class Sts(WebServer):
    """Gives MinIO's temporary credentials for any web identity."""

    def __init__(self, credentials):
        self.credentials = credentials
        super().__init__()

    def reply(self, _):
        expiration = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
        fields = self.credentials | {"Expiration": expiration}
        text = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        body = f"""<AssumeRoleWithWebIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
          <AssumeRoleWithWebIdentityResult><Credentials>{text}</Credentials>
          </AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""
        return Reply(200, body=body.encode())

    def forms(self):
        return [dict(parse_qsl(request.body.decode())) for request in self.requests]


def s3_error(status, code):
    return answer(status, body=f"<Error><Code>{code}</Code></Error>".encode())


def sts_error(status, code):
    text = f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>"
    return answer(status, body=text.encode())


def for_listing(request):
    return "list-type" in request.query


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    if not find_minio():
        pytest.skip("needs minio, which scripts/setup installs")
    with Minio(tmp_path_factory.mktemp("minio"), region=REGION) as minio:
        minio.make_bucket("models")
        for key, data in {"m.safetensors": MODEL, **checkpoints()}.items():
            minio.put("models", key, data)
        yield minio


@pytest.fixture
def relay(minio):
    with Relay(minio) as relay:
        yield relay


@pytest.fixture
def idle_host(short_path):
    yield from make_source_host(short_path)


@pytest.fixture
def start(idle_host, minio, relay):
    def start(root="s3://models", **options):
        idle_host.secrets += [SECRET_KEY, "Signature="]
        idle_host.start(root, **{**minio.environment, "AWS_ENDPOINT_URL": relay.url, **options})
        return idle_host

    return start


@pytest.fixture
def host(start):
    return start()


@pytest.fixture
def assume_role(idle_host, minio):
    def assume_role(*actions):
        credentials = minio.assume_role(*actions)
        idle_host.secrets += [credentials["SecretAccessKey"], credentials["SessionToken"]]
        return credentials

    return assume_role


def variables(credentials):
    return {
        "AWS_ACCESS_KEY_ID": credentials["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": credentials["SecretAccessKey"],
        "AWS_SESSION_TOKEN": credentials["SessionToken"],
    }


@pytest.mark.parametrize(
    ("backend", "path"),
    [*(("cpu", path) for path in [*FILES, *FOLDERS, "sharded/"]), ("fake_cuda", "sharded")],
)
def test_a_load_equals_one_from_disk(start, minio, backend, path):
    host = start(backend=backend, AWS_ENDPOINT_URL=minio.url)
    assert host.fetch(f"s3://models/{path}") == host.local(checkpoint(path), path)


@pytest.mark.parametrize(
    "odd", ["a b", "a+b", "100%", "%41", "模型é", "a=b&c;d", "~!$'(*),:@", "#?"]
)
def test_odd_keys_are_signed_and_listed(host, minio, odd):
    files = {f"{odd}/config.json": b"{}", f"{odd}/{odd}.txt": b"notes"}
    files[f"{odd}/model.safetensors"] = MODEL
    for key, data in files.items():
        minio.put("models", key, data)
    assert host.fetch(f"s3://models/{odd}") == host.local(files, odd)
    assert host.fetch(f"s3://models/{odd}/model.safetensors") == host.local()


def test_a_listing_is_read_to_its_last_page(host, minio, relay):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for number in range(1001):
            tar.addfile(tarfile.TarInfo(f"crowded/{number}.log"))
    minio.put("models", "a.tar", archive.getvalue(), {"x-amz-meta-snowball-auto-extract": "true"})
    minio.put("models", "crowded/z.safetensors", MODEL)
    assert host.fetch("s3://models/crowded") == host.local()
    assert any("continuation-token" in request.query for request in relay.requests)


def test_a_folder_is_not_confused_with_its_marker_or_with_keys_that_start_alike(host, minio):
    for key in ("v1-old/m.safetensors", "v1.safetensors", "v10/m.safetensors"):
        minio.put("models", key, OTHER_MODEL)
    minio.put("models", "v1/", b"")
    minio.put("models", "v1/m.safetensors", MODEL)
    assert host.fetch("s3://models/v1") == host.local()


def test_what_is_absent_is_unknown(start):
    start().refuses("s3://models/absent", "UNKNOWN_FILE", "absent")
    start("s3://absent").refuses("s3://absent/m.safetensors", "UNKNOWN_FILE", "absent")


def test_unchanged_objects_are_reused_unread_and_any_change_is_noticed(host, minio, relay):
    files = {"reused/config.json": b"{}", "reused/model.safetensors": MODEL}
    for key, data in files.items():
        minio.put("models", key, data)
    version = host.load("s3://models/reused").bundle.version
    relay.requests.clear()
    again = host.load("s3://models/reused")
    assert (again.reused, again.bundle.version) == (True, version)
    assert not any(map(for_weights, relay.requests))
    for key, data in [
        ("reused/model.safetensors", OTHER_MODEL),
        ("reused/config.json", b"{ }"),
        ("reused/new.txt", b"new"),
    ]:
        minio.put("models", key, data)
        files[key] = data
        assert host.fetch("s3://models/reused") == host.local(files, "reused")


@pytest.mark.parametrize(
    ("source", "moment"),
    [
        ("replaced/m.safetensors", for_weights),
        ("replaced", for_weights),
        ("replaced", lambda request: request.path.endswith(".safetensors")),
    ],
    ids=["object", "folder", "after the listing"],
)
def test_an_object_that_is_replaced_midway_fails_the_load(host, minio, relay, source, moment):
    def replace(request, _):
        minio.put("models", "replaced/m.safetensors", OTHER_MODEL)
        return relay.reply(request)

    minio.put("models", "replaced/m.safetensors", MODEL)
    relay.inject(replace, moment)
    host.refuses(f"s3://models/{source}", "BAD_FILE", "changed")


@pytest.mark.parametrize("when", [for_listing, for_weights])
@pytest.mark.parametrize(
    "fault",
    [s3_error(503, "SlowDown"), s3_error(400, "RequestTimeout"), cut(0.5)],
    ids=["SlowDown", "RequestTimeout", "cut"],
)
def test_a_passing_fault_costs_a_retry(host, relay, fault, when):
    relay.inject(fault, when, times=2)
    assert host.fetch("s3://models/sharded") == host.local(checkpoint("sharded"), "sharded")
    assert relay.injected == 2


def test_a_proxy_may_rewrite_the_encodings_that_are_accepted(host, relay):
    def rewrite(request, _):
        del request.headers["Accept-Encoding"]
        request.headers["Accept-Encoding"] = "identity,gzip(gfe)"  # As Google's front end does.
        return relay.reply(request)

    relay.inject(rewrite)
    assert host.fetch(URL) == host.local()


def test_a_lasting_fault_is_named(start, relay):
    host = start(timeout=1)
    relay.inject(s3_error(503, "SlowDown"), for_weights)
    host.refuses(URL, "SOURCE_FAILED", "SlowDown")
    relay.inject(answer(200, body=b"<html>Sign in</html>"), for_listing)
    host.refuses("s3://models/sharded", "SOURCE_FAILED")


def test_a_wrong_secret_is_named_but_not_shown(start):
    start(AWS_SECRET_ACCESS_KEY=SECRET).refuses(URL, "PERMISSION_DENIED", "SignatureDoesNotMatch")


def test_an_error_that_quotes_the_request_does_not_show_its_token(start, relay):
    body = f"""<Error><Code>SignatureDoesNotMatch</Code><Message>No match.</Message>
      <CanonicalRequest>x-amz-security-token:{SECRET}</CanonicalRequest></Error>"""
    relay.inject(answer(403, body=body.encode()))
    start(AWS_SESSION_TOKEN=SECRET).refuses(URL, "PERMISSION_DENIED", "SignatureDoesNotMatch")


def test_an_expired_token_is_a_refusal(host, relay):
    relay.inject(s3_error(400, "ExpiredToken"))
    host.refuses(URL, "PERMISSION_DENIED", "ExpiredToken")


def test_without_credentials_only_a_public_bucket_loads(start, minio, relay):
    minio.make_bucket("public", public=True)
    minio.put("public", "m.safetensors", MODEL)
    start(**NO_KEYS).refuses(URL, "PERMISSION_DENIED")
    host = start("s3://public", **NO_KEYS)
    assert host.fetch("s3://public") == host.local()
    assert relay.header_values("Authorization") == {None}


def test_a_session_that_may_not_list_loads_objects_and_shards_but_no_folder(start, assume_role):
    host = start(**variables(assume_role("s3:GetObject")))
    assert host.fetch(URL) == host.local()
    index = "sharded/model.safetensors.index.json"
    assert host.fetch(f"s3://models/{index}") == host.local(checkpoint(index), index)
    host.refuses("s3://models/sharded", "PERMISSION_DENIED")


@pytest.mark.parametrize(
    ("files", "environment"),
    [
        ({".aws/credentials": f"# A note\n[other]\n{WRONG_KEYS}\n[default]\n{KEYS}"}, {}),
        ({".aws/credentials": f"[default]\n{KEYS}".replace("\n", "\r\n")}, {}),
        ({".aws/credentials": f"[default]\n{KEYS}", ".aws/config": f"[default]\n{WRONG_KEYS}"}, {}),
        ({".aws/credentials": f"[default]\n{WRONG_KEYS}[b]\n{KEYS}"}, {"AWS_PROFILE": "b"}),
        ({".aws/config": f"[default]\n{WRONG_KEYS}[profile b]\n{KEYS}"}, {"AWS_PROFILE": "b"}),
        ({"keys": f"[default]\n{KEYS}"}, {"AWS_SHARED_CREDENTIALS_FILE": "{}/keys"}),
        ({"settings": f"[default]\n{KEYS}"}, {"AWS_CONFIG_FILE": "{}/settings"}),
        (
            {".aws/credentials": f"[default]\n{WRONG_KEYS}"},
            {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY},
        ),
    ],
    ids=["default", "CRLF", "both", "profile", "config", "moved keys", "moved config", "variables"],
)
def test_keys_are_found_as_aws_finds_them(start, idle_host, files, environment):
    for path, text in files.items():
        idle_host.write(path, text)
    environment = {name: value.format(idle_host.directory) for name, value in environment.items()}
    assert start(**NO_KEYS | environment).load(URL).bundle.tensor_count == 1


def test_a_profile_can_have_a_session_a_region_and_an_endpoint(
    start, idle_host, minio, assume_role
):
    # With no endpoint in its environment, only a namespace is sure to keep the daemon from AWS.
    with (
        Namespace("127.0.0.1") as namespace,
        Relay(minio, listener=namespace.listeners[0]) as relay,
    ):
        settings = variables(assume_role("s3:*")) | {"region": REGION, "endpoint_url": relay.url}
        lines = [f"{name.lower()} = {value}\n" for name, value in settings.items()]
        idle_host.write(".aws/config", "[default]\n" + "".join(lines))
        host = start(wrapper=namespace.wrapper, **dict.fromkeys(minio.environment))
        assert host.fetch(URL) == host.local()
        assert signed_regions(relay)[0] == REGION


def signed_regions(relay):
    return [re.search(r"/([\w-]+)/s3/", r.headers["Authorization"])[1] for r in relay.requests]


@pytest.mark.parametrize(
    ("regions", "first"),
    [
        ({"AWS_REGION": "us-west-2", "AWS_DEFAULT_REGION": REGION}, "us-west-2"),
        ({"AWS_REGION": None, "AWS_DEFAULT_REGION": REGION}, REGION),
        ({"AWS_REGION": None}, "us-east-1"),
    ],
)
def test_a_bucket_in_another_region_is_found(start, relay, regions, first):
    host = start(**regions)
    assert host.fetch(URL) == host.local()
    assert signed_regions(relay)[0] == first
    assert set(signed_regions(relay)[1:]) == {REGION}


def test_an_endpoint_for_s3_comes_first_and_may_have_its_own_authority(start, minio, tmp_path):
    authority = Identity(tmp_path, "authority")
    with Relay(minio, identity=authority.serve()) as secure:
        host = start(AWS_ENDPOINT_URL_S3=f"{secure.url}/", AWS_CA_BUNDLE=authority.cert)
        assert host.fetch(URL) == host.local()
        assert secure.requests


def test_a_redirect_carries_neither_signature_nor_token(start, relay, assume_role):
    with WebServer() as other:
        relay.inject(answer(307, {"Location": f"{other.url}/m"}))
        other.inject(answer(403))
        start(**variables(assume_role("s3:*"))).refuses(URL, "PERMISSION_DENIED")
        assert other.header_values("Authorization") == {None}
        assert other.header_values("X-Amz-Security-Token") == {None}


@pytest.fixture
def sts(assume_role):
    with Sts(assume_role("s3:*")) as sts:
        yield sts


@pytest.fixture
def web_host(start, idle_host, sts):
    token = idle_host.write("token", f"first+{SECRET}=")
    identity = {"AWS_WEB_IDENTITY_TOKEN_FILE": token, "AWS_ROLE_ARN": ROLE}
    return start(AWS_ENDPOINT_URL_STS=sts.url, **NO_KEYS, **identity)


def test_a_web_identity_is_exchanged_once_for_a_load(web_host, sts):
    assert web_host.load("s3://models/sharded").bundle.tensor_count == 3
    [form] = sts.forms()
    assert re.fullmatch(r"[\w+=,.@-]{2,64}", form.pop("RoleSessionName"))
    assert form == {
        "Action": "AssumeRoleWithWebIdentity",
        "Version": "2011-06-15",
        "RoleArn": ROLE,
        "WebIdentityToken": f"first+{SECRET}=",
    }
    assert (sts.requests[0].method, sts.header_values("Authorization")) == ("POST", {None})


def test_each_load_presents_the_current_web_identity(web_host, sts):
    web_host.load(URL)
    web_host.write("token", f"second-{SECRET}")
    web_host.load("s3://models/sharded")
    assert sts.forms()[-1]["WebIdentityToken"] == f"second-{SECRET}"


@pytest.mark.parametrize(
    ("status", "code"),
    [(500, "InternalFailure"), (400, "Throttling"), (400, "IDPCommunicationError")],
)
def test_a_passing_fault_of_sts_costs_a_retry(web_host, sts, status, code):
    sts.inject(sts_error(status, code), times=2)
    assert web_host.load(URL).bundle.tensor_count == 1
    assert len(sts.requests) == 3


def test_a_web_identity_that_fails_does_not_become_anonymous(web_host, sts, relay):
    sts.inject(sts_error(400, "InvalidIdentityToken"))
    web_host.refuses(URL, "PERMISSION_DENIED", "InvalidIdentityToken")
    (web_host.directory / "token").unlink()
    web_host.refuses(URL, "INVALID_ARGUMENT", "web identity's token")
    assert relay.requests == []


def test_a_web_identity_does_not_follow_a_redirect(web_host, sts):
    with WebServer() as other:
        sts.inject(answer(307, {"Location": f"{other.url}/"}))
        web_host.refuses(URL, "PERMISSION_DENIED")
        assert not any(request.body for request in other.requests)


def test_only_what_is_beneath_a_root_is_asked_for(start, relay):
    host = start("s3://models/shard")
    for source in (
        URL,
        "s3://models",
        "s3://models/sharded",
        "s3://models-2/shard",
        "hf://models/shard",
    ):
        host.refuses(source, "PERMISSION_DENIED")
    for source in ("s3://models/shard/../m.safetensors", "s3://models/shard/./m", "s3:///shard"):
        host.refuses(source, "INVALID_ARGUMENT")
    assert relay.requests == []
    host = start("s3://models/sharded")
    assert host.load("s3://models/sharded").bundle.tensor_count == 3
    assert all(r.query["prefix"].startswith("sharded/") for r in relay.requests if for_listing(r))


def test_a_declared_folder_needs_no_root(start, idle_host):
    config = idle_host.write("config", '[[model]]\nname = "model"\nsource = "s3://models/sharded"')
    host = start("s3://other", flags=[f"--config={config}"])
    assert host.image() == host.local(checkpoint("sharded"), "sharded")
