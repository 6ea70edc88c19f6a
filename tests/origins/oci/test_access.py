"""Tokens and Docker's logins: who gets them, and who never does."""

import os

import pytest

import fetchd
from fetchd.config import Credential
from fetchd.daemon.guard import OriginGuard
from fetchd.daemon.problems import ForbiddenError
from fetchd.errors import AuthError, FormatError
from fetchd.origins.source import parse_source
from tests.support.daemon import daemon_in_loop
from tests.support.loop_watcher import no_file_calls
from tests.support.origin import Reply
from tests.support.registry import LOGIN, PASSWORD, REFRESH_TOKEN, USER, StandIn, layer, tar_of

ANSWER = f'{{"Username": "{USER}", "Secret": "{PASSWORD}"}}'


@pytest.fixture
def service(make_origin):
    return make_origin(tls=False)


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Installs a script as docker-credential-test."""

    def install(script):
        (path := tmp_path / "docker-credential-test").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


def authorizations(origin):
    return {request.headers["Authorization"] for request in origin.log}


async def test_a_public_token_is_kept_and_renewed(stand_in, service):
    stand_in.require_tokens(service, is_public=True)
    async with fetchd.Client() as client:
        assert not (await client.pull(stand_in.url)).record.used_credentials
        stand_in.origin.reset_log()
        await client.pull(stand_in.url)
        assert (len(stand_in.origin.log), len(service.log)) == (1, 1)
        stand_in.tokens.clear()
        await client.pull(stand_in.url)
    assert len(service.log) == 2


@pytest.mark.parametrize("lapses", [1, 2])
async def test_tokens_may_lapse_during_a_pull(stand_in, service, layers, monkeypatch, lapses):
    """The second is one that lapsed while its request waited for a turn."""
    monkeypatch.setattr("fetchd.origins.oci.client.FRESH_TOKEN_SECONDS", 30 * (lapses == 1))
    stand_in.add(layers[:1])
    stand_in.require_tokens(service, is_public=True)
    challenge = {"WWW-Authenticate": f'Bearer realm="{service.url("token")}"'}
    stand_in.origin.fail("*/blobs/*", 401, headers=challenge, times=lapses)
    assert (await fetchd.pull(stand_in.url)).record.digests_checked
    assert len(service.log) == 1 + lapses


async def test_a_token_is_renewed_if_it_lapses_as_on_public_ecr(stand_in, service):
    stand_in.require_tokens(service, is_public=True)
    async with fetchd.Client() as client:
        await client.pull(stand_in.url)
        lapsed = f"Bearer {stand_in.tokens[0]}"
        stand_in.origin.hook(
            "v2/*", lambda asked: Reply(400) if asked.headers["Authorization"] == lapsed else None
        )
        assert not (await client.pull(stand_in.url)).stale
    assert len(service.log) == 2


async def test_a_login_is_read_again_if_it_lapses_as_on_ecr(stand_in, docker_config):
    def check(request):
        if not (sent := request.headers["Authorization"]):
            return Reply(401, {"WWW-Authenticate": 'Basic realm="ecr"'})
        return None if sent == f"Basic {valid}" else Reply(403)

    stand_in.origin.hook("v2/*", check)
    async with fetchd.Client() as client:
        for valid in (LOGIN, "eDp5"):
            docker_config(auths={stand_in.host: {"auth": valid}})
            await client.pull(stand_in.url)
        valid = "none"
        with pytest.raises(AuthError, match="403"):
            await client.pull(stand_in.url)


async def test_a_public_model_needs_no_working_helper(stand_in, service, docker_config):
    stand_in.require_tokens(service, is_public=True)
    docker_config(credsStore="absent")
    events = []
    assert (await fetchd.get(stand_in.url, on_event=events.append)).is_dir()
    assert any("docker-credential-absent" in getattr(each, "message", "") for each in events)


@pytest.mark.parametrize("header", ['Basic realm="a, b", {}', '{}, Basic realm="other"'])
async def test_one_header_may_hold_two_challenges(stand_in, service, header):
    stand_in.require_tokens(service, is_public=True)
    both = header.format(f'Bearer realm="{service.url("token")}", service=s')
    stand_in.origin.fail("*/manifests/*", 401, headers={"WWW-Authenticate": both}, times=1)
    await fetchd.pull(stand_in.url)
    assert service.log[0].query.startswith("service=s&")


@pytest.mark.parametrize("way", ["auth", "identity", "credsStore", "credHelpers", "header"])
async def test_a_login_reaches_only_the_token_service(
    stand_in, service, make_origin, layers, docker_config, helper, run_cli, cache_dir, way
):
    host, cdn = stand_in.host, make_origin(tls=False)
    stand_in.require_tokens(service)
    described, data = layers[0]
    link = cdn.add("blob", data)
    stand_in.origin.redirect(f"*/{described['digest']}", link, status=307)
    helper(f"[ \"$1 $(cat)\" = 'get {host}' ] && echo '{ANSWER}'")
    config = {
        "auth": {"auths": {"other.test": {"auth": "eDp5"}, f"http://{host}/": {"auth": LOGIN}}},
        "identity": {"auths": {host: {"identitytoken": REFRESH_TOKEN}}},
        "credsStore": {"credsStore": "test", "auths": {host: {}}},
        "credHelpers": {"credsStore": "absent", "credHelpers": {host: "test"}},
    }
    docker_config(**config.get(way, {}))
    header = ["--header", f"Authorization: Basic {LOGIN}"] * (way == "header")
    done = run_cli("pull", stand_in.url, "--json", *header)
    assert done.returncode == 0, done.stderr
    assert authorizations(cdn) == {None}
    assert (await fetchd.pull(stand_in.url, offline=True)).record.used_credentials
    kept = b"".join(path.read_bytes() for path in cache_dir.rglob("*") if path.is_file())
    for secret in (PASSWORD, LOGIN, REFRESH_TOKEN, *stand_in.tokens):
        assert secret.encode() not in kept + (done.stdout + done.stderr).encode()


async def test_a_token_service_on_another_host_must_be_named(
    stand_in, service, docker_config, monkeypatch
):
    stand_in.require_tokens(service, host="localhost")
    docker_config(auths={stand_in.host: {"auth": LOGIN}})
    with pytest.raises(AuthError, match=f'"{stand_in.host}=localhost" to the setting token_hosts'):
        await fetchd.get(stand_in.url)
    assert authorizations(service) == {None}
    monkeypatch.setenv("FETCHD_TOKEN_HOSTS", f"{stand_in.host}=localhost")
    assert (await fetchd.get(stand_in.url)).is_dir()


@pytest.mark.parametrize("stored", [{"auth": LOGIN}, {"identitytoken": REFRESH_TOKEN}])
async def test_a_login_follows_no_redirect(stand_in, service, make_origin, docker_config, stored):
    stand_in.require_tokens(service)
    service.redirect("token", (other := make_origin(tls=False)).url("token"), status=307)
    docker_config(auths={stand_in.host: stored})
    with pytest.raises(AuthError):
        await fetchd.get(stand_in.url)
    assert not any(request.body or request.headers["Authorization"] for request in other.log)


async def test_a_cdns_challenge_is_not_answered(stand_in, service, docker_config):
    stand_in.origin.redirect("*/blobs/*", service.url("blob"))
    service.fail("blob", 401, headers={"WWW-Authenticate": f'Bearer realm="{service.url("t")}"'})
    docker_config(auths={stand_in.host: {"auth": LOGIN}})
    with pytest.raises(AuthError):
        await fetchd.get(stand_in.url)
    assert authorizations(service) == {None}


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo credentials not found in native keychain; exit 1", "run `docker login"),
        (f"echo {PASSWORD}; echo {PASSWORD} >&2; exit 1", "gave no login"),
        ("exec sleep 20", "no answer"),
        (None, "cannot be run"),
    ],
)
async def test_a_helpers_failure_is_named_and_not_quoted(
    stand_in, service, docker_config, helper, monkeypatch, script, cause
):
    stand_in.require_tokens(service)
    docker_config(credsStore="test")
    if script:
        helper(script)
    if cause == "no answer":
        monkeypatch.setattr("fetchd.origins.oci.logins.HELPER_SECONDS", 0.1)
    with pytest.raises(AuthError, match=cause) as caught:
        await fetchd.get(stand_in.url)
    assert PASSWORD not in str(caught.value)


async def test_one_callers_token_is_not_lent_to_the_next(stand_in, service):
    stand_in.require_tokens(service)
    async with fetchd.Client() as client:
        await client.pull(stand_in.url, headers={"Authorization": f"Basic {LOGIN}"})
        with pytest.raises(AuthError):
            await client.pull(stand_in.url)


async def test_the_daemon_lends_its_login_only_under_a_prefix(
    stand_in, service, docker_config, tmp_path
):
    stand_in.require_tokens(service)
    docker_config(auths={stand_in.host: {"auth": LOGIN}})
    async with daemon_in_loop(tmp_path / "served") as daemon:
        assert "[[credentials]]" in (await (await daemon.post_pull(stand_in.url)).json())["detail"]
    assert authorizations(service) == {None}
    lent = (Credential(f"oci://{stand_in.host}/library", {}),)
    async with daemon_in_loop(tmp_path / "served", credentials=lent) as daemon:
        assert (await daemon.pull(stand_in.url))["tensor_count"] == 2


@pytest.mark.parametrize("left_out", ["source", "service", "cdn", None])
async def test_allowed_prefixes_hold_for_token_services_and_redirects(
    stand_in, service, make_origin, layers, tmp_path, left_out
):
    servers = {"source": stand_in.origin, "service": service, "cdn": make_origin(tls=False)}
    stand_in.require_tokens(service, is_public=True)
    stand_in.origin.redirect(f"*/{layers[0][0]['digest']}", servers["cdn"].add("b", layers[0][1]))
    prefixes = {name: each.url() for name, each in servers.items()}
    prefixes["source"] = stand_in.url.upper()
    prefixes[left_out] = stand_in.url[:-1]
    async with daemon_in_loop(tmp_path / "d", allowed_prefixes=(*prefixes.values(),)) as daemon:
        assert (await daemon.post_pull(stand_in.url)).status == (403 if left_out else 200)
        as_web = stand_in.origin.url("v2/other/blobs/x.npz")
        assert (await daemon.post_pull(as_web)).status == 403
    assert not (left_out and servers[left_out].log)


@pytest.mark.parametrize(
    ("prefix", "inside", "outside"),
    [
        ("ollama://library/", "ollama://tiny:1b", "ollama://ada/tiny"),
        ("ollama://ada", "ollama://ada/tiny", "ollama://ada"),
        ("oci://r.test/a/m", "oci://r.test/a/m:v1/x", "oci://r.test/a/m2"),
        ("oci://r.test/a/m:V1", "oci://r.test/a/m:V1", "oci://r.test/a/m:v1"),
    ],
)
def test_what_a_prefix_covers(prefix, inside, outside):
    OriginGuard([prefix]).check_source(parse_source(inside))
    with pytest.raises(ForbiddenError):
        OriginGuard([prefix]).check_source(parse_source(outside))


async def test_an_https_registry_sends_no_login_over_http(
    make_origin, service, layers, docker_config, ca_bundle, quick_retries, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_bundle))
    monkeypatch.setenv("FETCHD_HTTP_REGISTRIES", "other.test")
    (registry := StandIn(make_origin(tls=True))).add(layers)
    assert (await fetchd.get(registry.url)).is_dir()
    registry.require_tokens(service)
    docker_config(auths={registry.host: {"auth": LOGIN}})
    with pytest.raises(FormatError, match="no HTTPS address"):
        await fetchd.get(registry.url)
    assert not service.log


async def test_a_login_and_a_tar_layer_leave_the_loop_free(
    stand_in, service, files, docker_config, helper
):
    stand_in.add([layer("cncf.model.weight.v1.tar", tar_of(files))])
    stand_in.require_tokens(service)
    helper(f"echo '{ANSWER}'")
    docker_config(credsStore="test")
    with no_file_calls():
        entry = await fetchd.pull(stand_in.url)
    assert entry.record.tensor_count == 2


async def test_the_shared_bucket_is_left_alone(stand_in, make_origin, monkeypatch):
    pytest.importorskip("obstore")
    from tests.support.bucket import MockBucket

    monkeypatch.setenv("FETCHD_SHARED", "s3://bucket/fleet")
    bucket = MockBucket(make_origin(), monkeypatch)
    assert (await fetchd.pull(stand_in.url)).record.digests_checked
    assert not bucket.server.log
