"""s3:// and gs:// sources against a mock. Every address that could be asked is on loopback."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from msgspec.structs import replace

import fetchd
from fetchd.config import load_settings
from fetchd.config.settings import Credential
from fetchd.daemon.guard import OriginGuard
from fetchd.errors import AuthError, FormatError, NotFoundError, UsageError
from fetchd.origins import bucket_environment
from tests.support.bucket import ACCESS_KEY, SECRET_KEY, MockBucket, error, signer_of
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    random_tensors,
    read_npz,
    safetensors_bytes,
)
from tests.support.children import run_forked
from tests.support.origin import Reply

TENSORS = random_tensors()
FILE = safetensors_bytes(TENSORS)
ROLE_KEY = "MADEUPROLEKEY"


@pytest.fixture(autouse=True)
def metadata(make_origin, monkeypatch, cache_dir):
    """Stands in for a cloud's metadata service, in every test, and hands out a role's keys."""
    server = make_origin()
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url())
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url().rstrip("/"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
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
    monkeypatch.setattr(bucket_environment, "AWS_ENDPOINT", bucket.server.url().rstrip("/"))


@pytest.fixture
def container(no_keys, metadata, monkeypatch, tmp_path):
    """The role of a pod, as EKS hands it out."""
    (tmp_path / "token").write_text("made-up-token")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", metadata.url("pod/role"))
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))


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
    bucket.server.slow("*", 1.1, times=1)  # Signatures differ from one second to the next.
    first = bucket.server.log
    refusals = bucket.server.fail(
        "*", 403, when=lambda each: each is not first[0] and each.query == first[0].query
    )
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
    assert [request.status for request in bucket.server.log].count(status) == 1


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
    assert len(metadata.log) == 1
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
def test_a_forked_child_asks_for_no_role(bucket, no_keys, metadata, monkeypatch, request, role):
    """Here it is the program, and not fetchd, that has started obstore."""
    url, endpoint = bucket.add("m.safetensors", FILE), bucket.server.url().rstrip("/")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    if role == "container":
        request.getfixturevalue("container")
    run_forked(
        parent=f"""
            import obstore.store, pytest, fetchd.origins.bucket_environment as environment
            environment.AWS_ENDPOINT = {endpoint!r}
            obstore.store.MemoryStore().put("key", b"")
        """,
        child=f"pytest.raises(fetchd.AuthError, fetchd.pull_sync, {url!r}).match('spawn')",
    )
    assert metadata.log == []


async def test_a_containers_role_signs(bucket, container, metadata):
    bucket.signers = {ROLE_KEY}
    await pulled(bucket.add("m.safetensors", FILE))
    assert [request.path for request in metadata.log] == ["pod/role"]


async def test_profiles_give_keys_and_endpoints(bucket, no_keys, monkeypatch):
    url, folder = bucket.add("m.safetensors", FILE), Path.home() / ".aws"
    folder.mkdir()
    keys = f"aws_access_key_id = {ACCESS_KEY}\r\naws_secret_access_key={SECRET_KEY} \r\n"
    (folder / "credentials").write_text(f"\ufeff[work]\r\n{keys}")
    (folder / "config").write_text(
        f"[profile work]\nendpoint_url = {bucket.server.url()}\n[profile sso]\nsso_session = x\n"
    )
    monkeypatch.setenv("AWS_PROFILE", "sso")
    with pytest.raises(AuthError, match="export-credentials"):
        await fetchd.pull(url)
    monkeypatch.setenv("AWS_PROFILE", "wrok")
    with pytest.raises(UsageError, match="wrok"):
        await fetchd.pull(url)
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setattr(bucket_environment, "AWS_ENDPOINT", "http://127.0.0.1:1")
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
    bucket.is_public = True
    await pulled(bucket.add("m.safetensors", FILE), headers={"authorization": "Bearer sesame"})
    (request,) = bucket.server.log
    assert (request.headers["Authorization"], request.query) == ("Bearer sesame", "")


async def test_google_is_read_unsigned_or_with_a_service_account(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_BASE_URL", bucket.server.url())
    url = bucket.add("m.safetensors", FILE).replace("s3:", "gs:")
    with pytest.raises(AuthError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        await fetchd.pull(url)
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"private_key": pem.decode(), "private_key_id": "1", "client_email": "a@example.test"}
    (tmp_path / "key.json").write_text(json.dumps(account | {"type": "service_account"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    bucket.signers = {"a@example.test"}
    assert (await pulled(url)).record.used_credentials
    run_forked(parent="import obstore", child=f"fetchd.pull_sync({url!r}, refresh=True)")


def test_without_the_extra_the_message_gives_the_command(bucket):
    script = "import sys; sys.modules['obstore'] = None; from fetchd.cli.main import main; main()"
    command = [sys.executable, "-c", script, "pull", "s3://bucket/m.npz"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert 'pip install ".[cloud]"' in result.stderr
