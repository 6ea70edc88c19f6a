"""s3:// and gs:// sources against a mock. Every address that could be asked is on loopback."""

import base64
import hashlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.session import Session
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from msgspec.structs import replace

import fetchd
from fetchd.cache.store import Cache
from fetchd.config import load_settings
from fetchd.config.settings import Credential
from fetchd.daemon.guard import OriginGuard
from fetchd.errors import (
    AuthError,
    FormatError,
    IntegrityError,
    NetworkError,
    NotCachedError,
    NotFoundError,
    UsageError,
)
from fetchd.origins.bucket import environment, links
from fetchd.origins.source import parse_source
from tests.support.bucket import (
    ACCESS_KEY,
    SECRET_KEY,
    MockBucket,
    encoded_checksum,
    error,
    signer_of,
)
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    random_tensors,
    read_npz,
    safetensors_bytes,
)
from tests.support.children import run_forked
from tests.support.origin import Reply

pytestmark = pytest.mark.usefixtures("quick_retries")

TENSORS = random_tensors()
FILE = safetensors_bytes(TENSORS)
LARGE = random_tensors({"w": (1 << 19,)})
LARGE_FILE = safetensors_bytes(LARGE)
ROLE_KEY = "MADEUPROLEKEY"
KEYS = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"


@pytest.fixture(autouse=True)
def metadata(make_origin, monkeypatch, cache_dir):
    """Stands in for a cloud's metadata service, in every test, and hands out a role's keys."""
    server = make_origin()
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url())
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url().rstrip("/"))
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED", raising=False)
    monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{server.port}")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for service in ("STS", "SSO", "SSO_OIDC"):
        monkeypatch.setenv(f"AWS_ENDPOINT_URL_{service}", server.url(service))
    keys = {"AccessKeyId": ROLE_KEY, "SecretAccessKey": SECRET_KEY, "Token": "made-up-token"}
    answer = json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}).encode()
    server.hook("*/role", lambda _: Reply(200, {}, answer))
    server.hook("latest/*", lambda _: Reply(200, {}, b"role"))
    return server


@pytest.fixture
def bucket(origin, monkeypatch):
    return MockBucket(origin, monkeypatch)


@pytest.fixture
def no_keys(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def amazon(bucket, monkeypatch):
    """The mock takes the place of Amazon's own address, rather than being a custom endpoint."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr(environment, "AWS_ENDPOINT", bucket.server.url().rstrip("/"))


@pytest.fixture
def container(no_keys, metadata, monkeypatch, tmp_path):
    """The role of a pod, as EKS hands it out."""
    (tmp_path / "token").write_text("made-up-token")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", metadata.url("pod/role"))
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))


@pytest.fixture
def google(bucket, monkeypatch):
    """The URL of a private object, on a private endpoint."""
    monkeypatch.setenv("GOOGLE_BASE_URL", bucket.server.url())
    return bucket.add("m.safetensors", FILE).replace("s3:", "gs:")


def write_at_home(path, text):
    path = Path.home() / path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def json_reply(**fields):
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(fields).encode())


async def pulled(url, expected=TENSORS, **keywords):
    entry = await fetchd.pull(url, **keywords)
    assert_same_tensors(read_npz(entry.path), expected)
    return entry


def signers(bucket):
    return {signer_of(request) for request in bucket.server.log}


@pytest.mark.parametrize("source", ["net/", "net", "net/manifest.json"])
async def test_a_folder_is_pulled_with_signed_urls(bucket, source):
    bucket.add_all("net", deeplearn_files(TENSORS))
    entry = await pulled(f"s3://bucket/{source}")
    assert entry.record.used_credentials
    assert signers(bucket) == {ACCESS_KEY}
    assert ACCESS_KEY.encode() not in (entry.folder / "record").read_bytes()


@pytest.mark.parametrize("source", ["s3://bucket", "S3://bucket/"])
async def test_the_top_of_a_bucket_is_a_folder(bucket, source):
    for name, data in deeplearn_files(TENSORS).items():
        bucket.add(name, data)
    await pulled(source)


async def test_keys_are_literal_signed_or_not(bucket, monkeypatch):
    url = bucket.add("a b/100%25 #1?+é.safetensors", FILE)
    await pulled(url)
    bucket.is_public = True
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    await pulled(url)
    assert signers(bucket) == {ACCESS_KEY, None}


async def test_a_second_pull_revalidates_and_sees_retraining(bucket):
    url = bucket.add("m.safetensors", FILE)
    await pulled(url)
    bucket.server.reset_log()
    await pulled(url)
    assert [request.status for request in bucket.server.log] == [304]
    bucket.add("m.safetensors", safetensors_bytes(retrained := random_tensors(seed=1)))
    await pulled(url, retrained)


async def test_an_expired_url_is_signed_again(bucket):
    tensors = random_tensors({"w": (1 << 20,)})
    url = bucket.add("m.safetensors", safetensors_bytes(tensors))
    refusals = bucket.server.fail("*", 403, when=lambda each: each.headers["If-Range"], times=1)
    await pulled(url, tensors)
    assert refusals.hits


async def test_errors_name_the_object_and_no_secret(bucket):
    with pytest.raises(NotFoundError, match=r"s3://bucket/gone\.npz"):
        await fetchd.pull("s3://bucket/gone.npz")
    bucket.server.alter("*", lambda request, _: error(403, request.query.rpartition("=")[2]))
    with pytest.raises(AuthError, match=r"s3://bucket/m\.npz") as caught:
        await fetchd.pull("s3://bucket/m.npz")
    assert bucket.server.log[-1].query.rpartition("=")[2] not in str(caught.value)


@pytest.mark.parametrize("url", ["s3://", "s3:///key", "s3://a b/c", "s3://bucket//m.npz"])
async def test_a_malformed_source_is_bad_usage(bucket, url):
    with pytest.raises(UsageError):
        await fetchd.pull(url)


async def test_a_manifest_cannot_lead_out_of_its_bucket(bucket):
    manifest = {"w": {"filename": "s3://other/w", "shape": [1]}}
    with pytest.raises(FormatError, match="outside its bucket"):
        await fetchd.pull(bucket.add("manifest.json", json.dumps(manifest)))


@pytest.mark.parametrize("status", [301, 400])
async def test_a_bucket_in_another_region_is_followed(bucket, amazon, status):
    moved = error(status, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-3"})
    bucket.server.alter("*", lambda request, _: None if "eu-west-3" in request.query else moved)
    await pulled(bucket.add_all("net", deeplearn_files(TENSORS)))
    assert [each.method for each in bucket.server.log if each.status == status] == ["HEAD", "GET"]


async def test_a_public_folder_needs_no_credentials(bucket, amazon, no_keys, metadata):
    bucket.is_public = True
    url = bucket.add_all("net", {"model.safetensors": FILE})
    assert not (await pulled(url)).record.used_credentials
    await pulled(url)
    assert (signers(bucket), metadata.log) == ({None}, [])


@pytest.mark.parametrize("source", ["net/", "net/model.safetensors"])
async def test_a_refusal_brings_in_the_machines_role(bucket, amazon, no_keys, source):
    bucket.signers = {ROLE_KEY}
    bucket.add("net/model.safetensors", FILE)
    assert (await pulled(f"s3://bucket/{source}")).record.used_credentials
    assert signer_of(bucket.server.log[0]) is None


async def test_a_silent_metadata_service_costs_a_moment(bucket, amazon, no_keys, metadata):
    metadata.hang()
    began = time.monotonic()
    with pytest.raises(AuthError, match="AWS_ACCESS_KEY_ID"):
        await fetchd.pull(bucket.add_all("net", {"model.safetensors": FILE}))
    assert len(metadata.log) <= 2  # With a session token, and without.
    assert time.monotonic() - began < 10


async def test_a_custom_endpoint_never_leads_to_the_metadata_service(bucket, no_keys, metadata):
    with pytest.raises(AuthError, match="AWS_ACCESS_KEY_ID"):
        await fetchd.pull(bucket.add("m.safetensors", FILE))
    assert metadata.log == []


async def test_the_metadata_service_can_be_barred(bucket, amazon, no_keys, metadata, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "True")
    with pytest.raises(AuthError):
        await fetchd.pull(bucket.add("m.safetensors", FILE))
    assert metadata.log == []


@pytest.mark.parametrize("role", ["machine", "container"])
def test_a_forked_child_gets_its_role(bucket, no_keys, metadata, monkeypatch, request, role):
    url, endpoint = bucket.add("m.safetensors", FILE), bucket.server.url().rstrip("/")
    bucket.signers = {ROLE_KEY}
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if role == "container":
        request.getfixturevalue("container")
    run_forked(
        parent=f"""
            import obstore.store, fetchd.origins.bucket.environment as environment
            environment.AWS_ENDPOINT = {endpoint!r}
            obstore.store.MemoryStore().put("key", b"")
        """,
        child=f"fetchd.pull_sync({url!r})",
    )
    assert ROLE_KEY in signers(bucket)


async def test_a_containers_role_signs(bucket, container, metadata):
    bucket.signers = {ROLE_KEY}
    await pulled(bucket.add("m.safetensors", FILE))
    assert [request.path for request in metadata.log] == ["pod/role"]


async def test_profiles_give_keys_and_endpoints(bucket, no_keys, monkeypatch):
    url, folder = bucket.add("m.safetensors", FILE), Path.home() / ".aws"
    folder.mkdir()
    keys = f"aws_access_key_id = {ACCESS_KEY}\r\naws_secret_access_key={SECRET_KEY} \r\n"
    (folder / "credentials").write_text(f"\ufeff[work]\r\n{keys}")
    (folder / "config").write_text(f"[profile work]\nendpoint_url = {bucket.server.url()}\n")
    monkeypatch.setenv("AWS_PROFILE", "wrok")
    with pytest.raises(UsageError, match="wrok"):
        await fetchd.pull(url)
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setattr(environment, "AWS_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    await pulled(url)


async def test_a_daemon_lends_its_keys_only_under_a_configured_prefix(bucket):
    escape = json.dumps({"w": {"filename": "../secret/w", "shape": [1]}})
    bucket.add("secret/w", bytes(4))
    lent = (Credential("s3://bucket/lent/", {}),)
    settings = replace(load_settings(), credentials=lent)
    async with fetchd.Client(settings=settings, guard=OriginGuard()) as client:
        with pytest.raises(AuthError, match="daemon"):
            await client.pull(bucket.add("secret/m.safetensors", FILE))
        assert signers(bucket) == {None}
        await client.pull(bucket.add("lent/m.safetensors", FILE))
        with pytest.raises(AuthError, match="daemon"):
            await client.pull(bucket.add("lent/manifest.json", escape))


async def test_a_callers_own_authorization_replaces_the_signature(bucket):
    bucket.signers = {"sesame"}
    await pulled(bucket.add("m.safetensors", FILE), headers={"authorization": "Bearer sesame"})
    sent = {(request.headers["Authorization"], request.query) for request in bucket.server.log}
    assert sent == {("Bearer sesame", "")}


# Servers


@pytest.mark.parametrize("named_by", ["AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "profile"])
async def test_one_servers_copy_is_never_anothers(make_origin, monkeypatch, named_by):
    """The two agree on the name, the size and the date, and one goes down."""
    servers = [make_origin(etag=None) for _ in range(2)]
    weights = [TENSORS, random_tensors(seed=1)]
    url = f"{'gs' if 'GOOGLE' in named_by else 's3'}://models/m.safetensors"

    def use(server):
        if named_by == "profile":
            write_at_home(".aws/config", f"[default]\nendpoint_url = {server.url()}\n")
        else:
            monkeypatch.setenv(named_by, server.url())

    for server, tensors in zip(servers, weights, strict=True):
        server.add("models/m.safetensors", safetensors_bytes(tensors), modified=1e9)
    use(servers[0])
    await pulled(url)
    use(servers[1])
    with pytest.raises(NotCachedError):
        await fetchd.pull(url, offline=True)
    await pulled(url, weights[1])
    use(servers[0])
    servers[0].stop()
    assert (await pulled(url)).stale


async def test_the_shared_bucket_tells_servers_apart(bucket, make_origin, monkeypatch, tmp_path):
    monkeypatch.setenv("FETCHD_SHARED", "s3://bucket/fleet")
    for seed in range(2):
        server, tensors = make_origin(etag=None), random_tensors(seed=seed)
        server.add("models/m.safetensors", safetensors_bytes(tensors), modified=1e9)
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url())
        await pulled("gs://models/m.safetensors", tensors, cache_dir=tmp_path / str(seed))
    assert len(bucket.named("/tags/")) == 2


async def test_an_unknown_servers_copy_needs_confirming(bucket, amazon, cache_dir, monkeypatch):
    """Release 0.1.0 stored such records, under the usual cloud's key."""
    monkeypatch.setenv("FETCHD_RETRIES", "0")
    url = bucket.add("m.safetensors", FILE)
    entry = await pulled(url, pin=True)
    Cache(cache_dir).rewrite(replace(entry.record, callers=("",), fresh_until=time.time() + 3600))
    bucket.server.stop()
    await pulled(entry.id)
    with pytest.raises(NotCachedError):
        await fetchd.pull(url, offline=True)
    with pytest.raises(NetworkError):
        await fetchd.pull(url)
    bucket.server.start()
    bucket.server.reset_log()
    assert Cache(cache_dir).is_pinned(await pulled(url))
    assert [request.status for request in bucket.server.log] == [304]
    await pulled(url, offline=True)


async def test_an_hour_that_was_stored_for_a_google_link_is_not_trusted(origin, monkeypatch):
    assert parse_source("https://storage.googleapis.com/b/m.npz").is_google_link
    origin.cache_control = "public, max-age=3600"
    await pulled(url := origin.add("m.safetensors", FILE))
    monkeypatch.setattr("fetchd.origins.source._GOOGLE_LINK", re.compile(re.escape(url)))
    origin.add("m.safetensors", safetensors_bytes(retrained := random_tensors(seed=1)))
    await pulled(url, retrained)


def test_the_usual_clouds_keep_their_keys(monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", "https://storage.googleapis.com/")
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    assert [parse_source(url).source_key for url in ("s3://b/k", "gs://b/k")] == [
        "s3://b/k",
        "gs://b/k",
    ]
    monkeypatch.setenv("AWS_REGION", "cn-north-1")
    assert parse_source("s3://b/k").source_key != "s3://b/k"


@pytest.mark.parametrize("variable", [None, "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
@pytest.mark.parametrize(
    "profile",
    [
        "",
        "endpoint_url = http://127.0.0.1:1",
        "services = minio",
        "services = minio\nendpoint_url = http://127.0.0.1:1",
        "services = other\nendpoint_url = http://127.0.0.1:1",
        "services = minio\nignore_configured_endpoint_urls = true",
    ],
)
def test_the_endpoint_is_the_one_that_botocore_finds(monkeypatch, profile, variable):
    write_at_home(
        ".aws/config",
        f"[profile 'my work']\n{KEYS}{profile}\n"
        "[services minio]\ns3 =\n  addressing_style = path\n  endpoint_url = http://127.0.0.1:2\n"
        "[services other]\nsts =\n  endpoint_url = http://127.0.0.1:3\n",
    )
    monkeypatch.setenv("AWS_PROFILE", "my work")
    if variable:
        monkeypatch.setenv(variable, "http://127.0.0.1:4")
    found = parse_source("s3://b/k").server.endpoint or "https://s3.amazonaws.com"
    assert found == Session().create_client("s3").meta.endpoint_url


def test_plain_keys_need_no_clouds_library(bucket):
    url = bucket.add("m.safetensors", FILE)
    script = f"""
import sys, fetchd
for _ in range(2):
    fetchd.pull_sync({url!r})
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"botocore", "obstore", "awscrt", "google.auth"} & set(loaded)


# Logins


def role_profile(metadata):
    def assume(request):
        assert signer_of(request) == ACCESS_KEY
        answer = f"""<AssumeRoleResponse><AssumeRoleResult><Credentials>
            <AccessKeyId>{ROLE_KEY}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>
            <SessionToken>made+up/token=</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>
            </Credentials></AssumeRoleResult></AssumeRoleResponse>"""
        return Reply(200, {}, answer.encode())

    metadata.hook("STS*", assume)
    return f"{KEYS}role_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = default\n"


def sso_profile(metadata):
    start = metadata.url("start")
    token = json.dumps({"accessToken": "made-up", "expiresAt": "2999-01-01T00:00:00Z"})
    write_at_home(f".aws/sso/cache/{hashlib.sha1(start.encode()).hexdigest()}.json", token)
    keys = {"accessKeyId": ROLE_KEY, "secretAccessKey": SECRET_KEY, "sessionToken": "made-up"}
    metadata.hook("SSO/*", lambda _: json_reply(roleCredentials=keys | {"expiration": 32e12}))
    return f"sso_start_url={start}\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=reader\n"


def process_profile(_):
    keys = {"Version": 1, "AccessKeyId": ROLE_KEY, "SecretAccessKey": SECRET_KEY}
    return f"credential_process = cat {write_at_home('keys.json', json.dumps(keys))}\n"


@pytest.mark.parametrize("profile", [role_profile, sso_profile, process_profile])
def test_a_profiles_login_reads_and_writes(bucket, no_keys, metadata, run_cli, profile):
    """In a process of its own, as botocore fixes its folders when it is imported."""
    write_at_home(".aws/config", f"[default]\n{profile(metadata)}")
    bucket.signers = {ROLE_KEY}
    sharing = {"FETCHD_SHARED": "s3://bucket/fleet", "FETCHD_SHARE_PRIVATE": 1}
    result = run_cli("pull", bucket.add("m.safetensors", FILE), env=sharing)
    assert result.returncode == 0, result.stderr
    assert (signers(bucket), len(bucket.named("/tags/"))) == ({ROLE_KEY}, 1)


async def test_a_failed_login_matters_only_to_a_private_bucket(bucket, amazon, no_keys, metadata):
    helper = write_at_home("helper", "echo sesame >&2; exit 1")
    write_at_home(".aws/config", f"[default]\ncredential_process = sh {helper}\n")
    url = bucket.add("m.safetensors", FILE)
    with pytest.raises(AuthError, match="CredentialRetrievalError") as caught:
        await fetchd.pull(url)
    assert "sesame" not in str(caught.value)
    bucket.is_public = True
    await pulled(url)
    assert metadata.log == []


async def test_a_profile_with_mfa_prompts_for_nothing(bucket, no_keys, metadata):
    write_at_home(".aws/config", f"[default]\n{role_profile(metadata)}mfa_serial = 1\n")
    with pytest.raises(AuthError, match="export-credentials"):
        await fetchd.pull(bucket.add("m.safetensors", FILE))


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        ("ExpiredToken", "The provided token has expired.", AuthError),
        ("InvalidToken", "The provided token is malformed or otherwise invalid.", AuthError),
        ("TokenRefreshRequired", "The provided token must be refreshed.", AuthError),
        ("InvalidBucketName", "The specified bucket is not valid.", NetworkError),
    ],
)
async def test_a_bad_token_is_a_refusal(bucket, code, message, kind):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    bucket.server.fail("*", 400, body=body.encode())
    for url in ("s3://bucket/m.npz", presigned_link(bucket, "m.npz")):
        with pytest.raises(kind, match=message[:-1]):
            await fetchd.pull(url)


# Google


async def test_a_service_account_signs_its_own_token(bucket, google, monkeypatch):
    with pytest.raises(AuthError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        await fetchd.pull(google)
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"private_key": pem.decode(), "private_key_id": "1", "client_email": "a@example.test"}
    path = write_at_home("key.json", json.dumps(account | {"type": "service_account"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    bucket.signers = {"a@example.test"}
    assert (await pulled(google)).record.used_credentials
    token = bucket.server.log[-1].headers["Authorization"].removeprefix("Bearer ")
    signed, _, signature = token.encode().rpartition(b".")
    signature = base64.urlsafe_b64decode(signature + b"==")
    key.public_key().verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
    run_forked(parent="import obstore", child=f"fetchd.pull_sync({google!r}, refresh=True)")


@pytest.fixture
def person(metadata):
    login = {"type": "authorized_user", "token_uri": metadata.url("token")}
    login |= dict.fromkeys(("client_id", "client_secret", "refresh_token"), "made-up")
    write_at_home(".config/gcloud/application_default_credentials.json", json.dumps(login))
    metadata.hook("token", lambda _: json_reply(access_token="sesame", expires_in=3600))


async def test_a_persons_token_goes_to_the_store_alone(bucket, google, person, make_origin):
    bucket.signers, elsewhere = {"sesame"}, make_origin()
    bucket.server.redirect("*", elsewhere.add("m.safetensors", FILE))
    entry = await pulled(google)
    assert signers(bucket) == {"sesame"}
    assert {each.headers["Authorization"] for each in elsewhere.log} == {None}
    assert b"sesame" not in (entry.folder / "record").read_bytes()


async def test_an_emulator_gets_no_token(bucket, google, person, monkeypatch):
    monkeypatch.delenv("GOOGLE_BASE_URL")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.server.url())
    bucket.is_public = True
    await pulled(google)
    assert signers(bucket) == {None}


async def test_a_refusal_brings_in_googles_role(bucket, google, metadata, monkeypatch):
    metadata.hook(
        "computeMetadata/v1/instance/service-accounts/default/token",
        lambda _: json_reply(access_token="sesame", expires_in=3600, token_type="Bearer"),
        when=lambda request: request.headers["Metadata-Flavor"] == "Google",
    )
    bucket.signers = {"sesame"}
    with pytest.raises(AuthError):
        await fetchd.pull(google)
    monkeypatch.delenv("NO_GCE_CHECK")
    assert (await pulled(google)).record.used_credentials
    assert len(metadata.log) == 1


async def test_googles_store_is_written_with_the_token(bucket, google, person, monkeypatch):
    bucket.signers = {"sesame"}
    monkeypatch.setenv("FETCHD_SHARED", "gs://bucket/fleet")
    monkeypatch.setenv("FETCHD_SHARE_PRIVATE", "1")
    await pulled(google)
    assert {signer_of(each) for each in bucket.server.log if each.method == "PUT"} == {"sesame"}


@pytest.mark.parametrize("as_link", [False, True])
async def test_a_bucket_is_asked_whatever_its_max_age(bucket, google, as_link):
    bucket.is_public, bucket.server.cache_control = True, "public, max-age=3600"
    if as_link:
        bucket.server.headers = {"x-goog-generation": "1"}
    url = bucket.server.url("bucket/m.safetensors") if as_link else google
    await pulled(url)
    bucket.add("m.safetensors", safetensors_bytes(retrained := random_tensors(seed=1)))
    await pulled(url, retrained)


# Checksums


def presigned_link(bucket, key, headers=None):
    request = AWSRequest("GET", bucket.server.url(f"bucket/{key}"), headers)
    S3SigV4QueryAuth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
    return request.url


def add_with_checksum(bucket, key, data, algorithm="crc64nvme"):
    bucket.checksums[key] = {
        f"x-amz-checksum-{algorithm}": encoded_checksum(data, algorithm),
        "x-amz-checksum-type": "FULL_OBJECT",
    }
    return bucket.add(key, data)


async def assert_is_checked(bucket, url, key, expected=LARGE):
    sound = bytes(bucket[key])
    bucket.add(key, sound[:-1] + bytes([sound[-1] ^ 1]), modified=1e9)
    with pytest.raises(IntegrityError, match="digest"):
        await fetchd.pull(url)
    bucket.add(key, sound, modified=1e9)
    assert (await pulled(url, expected)).record.digests_checked


@pytest.mark.parametrize("algorithm", ["sha256", "sha1", "crc32", "crc32c", "crc64nvme"])
async def test_s3s_checksum_is_asked_for_and_checked(bucket, monkeypatch, algorithm):
    monkeypatch.setenv("FETCHD_CONNECTIONS", "1")
    url = add_with_checksum(bucket, "m.safetensors", LARGE_FILE, algorithm)
    await assert_is_checked(bucket, url, "m.safetensors")


async def test_a_new_version_is_checked_too(bucket):
    await pulled(add_with_checksum(bucket, "m.safetensors", FILE))
    url = add_with_checksum(bucket, "m.safetensors", LARGE_FILE)
    await assert_is_checked(bucket, url, "m.safetensors")


async def test_a_shard_that_comes_whole_costs_no_further_request(bucket):
    for name, data in (files := deeplearn_files(TENSORS)).items():
        add_with_checksum(bucket, name, data)
    shard = max(files.keys() - {"manifest.json"}, key=lambda name: len(files[name]))
    await assert_is_checked(bucket, "s3://bucket/manifest.json", shard, TENSORS)
    assert {each.method for each in bucket.server.requests(f"bucket/{shard}")} == {"GET"}


async def test_an_old_versions_checksum_is_not_held_against_the_new(bucket):
    url = add_with_checksum(bucket, "m.safetensors", FILE)

    def overwrite(_):
        add_with_checksum(bucket, "m.safetensors", LARGE_FILE)

    bucket.server.hook("*", overwrite, when=lambda request: request.method == "GET", times=1)
    assert (await pulled(url, LARGE)).record.digests_checked


async def test_a_checksum_of_parts_is_passed_over(bucket):
    url = add_with_checksum(bucket, "m.safetensors", LARGE_FILE, "crc32")
    bucket.checksums["m.safetensors"] = {"x-amz-checksum-crc32": "AAAAAA==-7"}
    assert not (await pulled(url, LARGE)).record.digests_checked


async def test_a_link_is_asked_for_a_checksum_only_as_it_was_signed(bucket):
    add_with_checksum(bucket, "a.safetensors", LARGE_FILE)
    assert not (await pulled(presigned_link(bucket, "a.safetensors"), LARGE)).record.digests_checked
    add_with_checksum(bucket, "b.safetensors", LARGE_FILE)
    url = presigned_link(bucket, "b.safetensors", {"x-amz-checksum-mode": "ENABLED"})
    await assert_is_checked(bucket, url, "b.safetensors")


async def test_a_public_link_is_asked_for_a_checksum(bucket, monkeypatch):
    assert links.is_link("https://models.s3.eu-west-3.amazonaws.com/m.npz")
    monkeypatch.setattr(links, "_AMAZON_SITE", re.compile(r"127\.0\.0\.1"))
    bucket.is_public = True
    add_with_checksum(bucket, "m.safetensors", LARGE_FILE)
    await assert_is_checked(bucket, bucket.server.url("bucket/m.safetensors"), "m.safetensors")


@pytest.mark.parametrize(("library", "status"), [("botocore", 4), ("obstore", 0)])
def test_without_the_extra_the_message_gives_the_command(bucket, container, library, status):
    bucket.signers = {ROLE_KEY}
    script = (
        f"import sys; sys.modules[{library!r}] = None; from fetchd.cli.main import main; main()"
    )
    shared = "import os; os.environ['FETCHD_SHARED'] = 's3://bucket/fleet'; "
    command = [sys.executable, "-c", shared + script, "pull", bucket.add("m.safetensors", FILE)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert 'pip install ".[cloud]"' in result.stderr
