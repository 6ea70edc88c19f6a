"""Against Debian's docker-registry, with skopeo as the other client."""

import base64
import contextlib
import json
import shutil
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import parse_qs

import aiohttp
import pytest
import safetensors.numpy
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

import fetchd
from fetchd.errors import AuthError, UsageError
from tests.support.checkpoints import assert_same_tensors, read_npz
from tests.support.origin import Reply
from tests.support.registry import (
    LOGIN,
    OCI_MANIFEST,
    PASSWORD,
    USER,
    digest_of,
    held_in,
    layer,
    manifest_of,
    running_registry,
    tar_of,
    write_layout,
    zstd_of,
)

pytestmark = pytest.mark.usefixtures("quick_retries")
PATH, TITLE = "org.cncf.model.filepath", "org.opencontainers.image.title"
HTPASSWD = (
    f"{USER}:$2b$04$bIeaFRNKwEK3wmy7QI6Diex7hsmr1rIGBDulNSvkljwrV6rf06wGC\n"  # PASSWORD, by bcrypt.
)


def skopeo(*arguments):
    if not shutil.which("skopeo"):
        pytest.skip("skopeo is not installed")
    command = ["skopeo", "--insecure-policy", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("maker", ["modelpack", "docker", "oras"])
async def test_what_skopeo_uploads_is_a_source(registry, files, weights, tmp_path, maker):
    model, config, extra = files["model.safetensors"], files["config.json"], {"docs/a.txt": b"a"}
    folder = {TITLE: "docs", "io.deis.oras.content.unpack": "true"}
    layers = {
        "modelpack": [
            layer("cncf.model.weight.v1.tar+zstd", zstd_of(tar_of({"model.safetensors": model}))),
            layer("cncf.model.weight.config.v1.raw", config, {PATH: "config.json"}),
            layer("cncf.model.doc.v1.tar", tar_of(extra), {PATH: "docs/a.txt"}),
        ],
        "docker": [
            layer("docker.ai.safetensors", model),
            layer("docker.ai.model.file", config, {PATH: "config.json"}),
            layer("docker.ai.dir.tar", tar_of(extra)),
        ],
        "oras": [
            layer("oci.image.layer.v1.tar", model, {TITLE: "model.safetensors"}),
            layer("oci.image.layer.v1.tar", config, {TITLE: "./config.json"}),
            layer("oci.image.layer.v1.tar", tar_of(extra), folder),
        ],
    }[maker]
    layout = write_layout(tmp_path / "layout", layers, "cncf.model.config.v1+json")
    skopeo(
        "copy", "--preserve-digests", "--dest-tls-verify=false", layout, f"docker://{registry}:v1"
    )
    assert_same_tensors(read_npz((await fetchd.pull(f"oci://{registry}:v1")).path), weights)
    assert held_in(await fetchd.get(f"oci://{registry}:v1")) == files | extra


async def test_skopeo_takes_a_push_as_a_modelpack(registry, files, tmp_path, run_cli):
    (source := tmp_path / "model").mkdir()
    for name, data in files.items():
        (source / name).write_bytes(data)
    pushed = json.loads(
        run_cli("push", source, f"oci://{registry}", "--tag", "v1", "--json").stdout
    )
    assert pushed["url"] == f"oci://{registry}:v1"
    out = tmp_path / "out"
    skopeo("copy", "--src-tls-verify=false", f"docker://{registry}:v1", f"dir:{out}")
    manifest = json.loads(text := (out / "manifest.json").read_bytes())
    assert digest_of(text) == f"sha256:{pushed['sha256']}"
    assert manifest["artifactType"] == "application/vnd.cncf.model.manifest.v1+json"
    layers = {each["annotations"][PATH]: each for each in manifest["layers"]}
    assert {name: (out / each["digest"][7:]).read_bytes() for name, each in layers.items()} == files
    assert [
        each["mediaType"].removeprefix("application/vnd.cncf.model.") for each in layers.values()
    ] == ["weight.config.v1.raw", "weight.v1.raw"]
    config = json.loads((out / manifest["config"]["digest"][7:]).read_bytes())
    assert config["config"] == {"format": "safetensors"}
    assert config["modelfs"]["diffIds"] == [digest_of(files[name]) for name in layers]
    assert held_in(await fetchd.get(f"oci://{registry}@{digest_of(text)}")) == files


@pytest.mark.parametrize("form", ["npz", "original"])
async def test_a_follower_downloads_only_patches(registry, weights, tmp_path, form):
    async def follow(url):
        events = []
        loaded = await fetchd.load_checkpoint(url, format=form, on_event=events.append)
        assert_same_tensors(dict(loaded), weights)
        return sum(getattr(each, "downloaded_bytes", 0) for each in events)

    url, own = f"oci://{registry}:prod", tmp_path / "own"
    await fetchd.publish(weights, url, cache_dir=own)
    size = await follow(url)
    for steps in (1, 3):
        for step in range(steps):
            weights["a"][step::1000] += 1
            await fetchd.publish(weights, url, cache_dir=own)
        assert 0 < await follow(url) < size / 50
    skopeo("copy", "--src-tls-verify=false", f"docker://{registry}:prod", f"dir:{tmp_path / 'out'}")
    (largest,) = (p for p in (tmp_path / "out").iterdir() if p.stat().st_size > 1000)
    assert_same_tensors(safetensors.numpy.load_file(largest), weights)


async def test_a_digest_is_no_destination(registry, weights):
    with pytest.raises(UsageError):
        await fetchd.publish(weights, f"oci://{registry}@sha256:{'0' * 64}")


async def test_a_registry_that_forbids_deletes_says_so(weights, tmp_path):
    with running_registry(tmp_path, deletes=False) as host:
        await fetchd.publish(weights, url := f"oci://{host}/m", keep=1)
        weights["a"][0] += 1
        with pytest.raises(AuthError, match=r"new version is at .* refuses to delete.*405"):
            await fetchd.publish(weights, url, keep=1)
        assert_same_tensors(dict(await fetchd.load_checkpoint(url)), weights)


async def test_a_version_of_patches_outlasts_a_clean_up_and_a_copy(weights, tmp_path):
    with running_registry(tmp_path) as host:
        for step in range(3):
            weights["a"][step] += 1
            await fetchd.publish(weights, f"oci://{host}/m", full_every=9, keep=1)
        collect = ["docker-registry", "garbage-collect", "-m", tmp_path / "config.yml"]
        subprocess.run(collect, check=True, capture_output=True, env={})
        insecure = ["--src-tls-verify=false", "--dest-tls-verify=false", "--preserve-digests"]
        skopeo("copy", *insecure, f"docker://{host}/m", f"docker://{host}/copy")
        for name in ("m", "copy"):
            loaded = await fetchd.load_checkpoint(f"oci://{host}/{name}", cache_dir=tmp_path / name)
            assert_same_tensors(dict(loaded), weights)


async def test_a_chain_that_lost_its_base_starts_anew(registry, weights, tmp_path):
    url, (host, name) = f"oci://{registry}", registry.split("/", 1)
    await fetchd.publish(weights, url, full_every=9)
    base = digest_of((await fetchd.get(url) / "model.safetensors").read_bytes())
    weights["a"][0] += 1
    await fetchd.publish(weights, url, full_every=9)
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await http.delete(f"http://{host}/v2/{name}/blobs/{base}")
    weights["a"][1] += 1
    await fetchd.publish(weights, url, full_every=9)
    assert_same_tensors(
        dict(await fetchd.load_checkpoint(url, cache_dir=tmp_path / "new")), weights
    )


async def test_keep_spares_what_others_wrote_or_tagged(registry, weights, layers, tmp_path):
    url, layout = f"oci://{registry}", write_layout(tmp_path / "in", layers, "oci.empty.v1+json")
    skopeo("copy", "--preserve-digests", "--dest-tls-verify=false", layout, f"docker://{registry}")
    digests = [digest_of(manifest_of(layers))]
    for step in range(3):
        weights["a"][step] += 1
        digests.append(f"sha256:{(await fetchd.publish(weights, url)).sha256}")
    host, name = registry.split("/", 1)
    async with aiohttp.ClientSession(f"http://{host}", raise_for_status=True) as http:
        path, kind = f"/v2/{name}/manifests/", "application/vnd.oci.image.index.v1+json"
        reply = await http.get(path + digests[1], headers={"Accept": OCI_MANIFEST})
        listed = [layer("oci.image.manifest.v1+json", await reply.read())[0]]
        index = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": listed})
        await http.put(path + "all", data=index, headers={"Content-Type": kind})
    assert (await fetchd.publish(weights, url, keep=1)).removed_versions == 1
    for digest in (digests[0], digests[1], digests[3]):
        await fetchd.describe(f"{url}@{digest}", cache_dir=tmp_path / "new")


def token_auth(origin, folder):
    """The registry's settings for tokens that `origin` signs."""
    signer = trustme.CA(key_type=trustme.KeyType.RSA)
    signer.cert_pem.write_to_path(folder / "signer.pem")
    key = serialization.load_pem_private_key(signer.private_key_pem.bytes(), None)
    der = x509.load_pem_x509_certificate(signer.cert_pem.bytes()).public_bytes(
        serialization.Encoding.DER
    )

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def grant(request):
        asked, access = parse_qs(request.query), []
        for scope in asked.get("scope", []) * (
            request.headers["Authorization"] == f"Basic {LOGIN}"
        ):
            kind, name, actions = scope.split(":")
            access.append({"type": kind, "name": name, "actions": actions.split(",")})
        claims = {"iss": "test", "aud": asked["service"][0], "exp": int(time.time()) + 600}
        parts = (
            {"alg": "RS256", "x5c": [base64.b64encode(der).decode()]},
            claims | {"access": access},
        )
        signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        signature = encoded(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))
        return Reply(body=b'{"token": "%b.%b"}' % (signed, signature))

    origin.hook("token", grant)
    names = {"realm": origin.url("token"), "service": "registry", "issuer": "test"}
    return {"token": names | {"rootcertbundle": str(folder / "signer.pem")}}


@pytest.mark.parametrize("scheme", ["basic", "token"])
async def test_skopeos_login_lets_fetchd_push_and_pull(make_origin, weights, tmp_path, scheme):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}
    if scheme == "token":
        auth = token_auth(make_origin(tls=False), tmp_path)
    with running_registry(tmp_path, auth=auth) as host:
        url, config = f"oci://{host}/team/private", Path.home() / ".docker/config.json"
        with pytest.raises(AuthError, match="docker login"):
            await fetchd.publish(weights, url)
        skopeo(
            "login", "--tls-verify=false", "--authfile", config, "-u", USER, "-p", PASSWORD, host
        )
        await fetchd.publish(weights, url, cache_dir=tmp_path / "own")
        weights["a"][0] += 1
        done = await fetchd.publish(weights, url, cache_dir=tmp_path / "own", keep=1)
        assert done.removed_versions == 1
        assert_same_tensors(read_npz((await fetchd.pull(url)).path), weights)
        config.unlink()
        with pytest.raises(AuthError):
            await fetchd.pull(url)


def forwarded(request, host):
    """The real registry's reply, for a front that adds a hosted one's habits."""
    with contextlib.closing(HTTPConnection(host)) as behind:
        target = f"/{request.path.lstrip('/')}?{request.query}"
        behind.request(request.method, target, request.body, dict(request.headers))
        reply = behind.getresponse()
        return Reply(reply.status, {"Location": reply.getheader("Location", "/")}, reply.read())


async def test_full_weights_replace_a_step_that_is_refused_as_on_ecr(
    make_origin, registry, weights, tmp_path
):
    (host, name), front = registry.split("/", 1), make_origin(tls=False)
    front.hook("*/manifests/*", lambda asked: Reply(405) if b"fetchd.step" in asked.body else None)
    front.hook("v2/*", lambda asked: forwarded(asked, host))
    for step in range(2):
        weights["a"][step] += 1
        await fetchd.publish(weights, f"oci://127.0.0.1:{front.port}/{name}", full_every=9)
    assert 405 in {request.status for request in front.log}
    loaded = await fetchd.load_checkpoint(f"oci://{registry}", cache_dir=tmp_path / "new")
    assert_same_tensors(dict(loaded), weights)


@pytest.mark.parametrize(
    ("listing", "deleting"), [("metadata_read", "delete"), ("pull", "push")], ids=["acr", "quay"]
)
async def test_keep_asks_for_the_rights_that_the_registry_names(
    make_origin, registry, weights, listing, deleting
):
    (host, name), front = registry.split("/", 1), make_origin(tls=False)

    def grant(request):
        actions = parse_qs(request.query)["scope"][0].removeprefix(f"repository:{name}:")
        is_known = {*actions.split(",")} <= {"pull", "push", listing, deleting}
        return Reply(body=json.dumps({"token": actions}).encode()) if is_known else Reply(400)

    def forward(request):
        need = {"DELETE": deleting, "POST": "push", "PUT": "push"}.get(request.method, "pull")
        need = listing if request.path.endswith("tags/list") else need
        if need not in (request.headers["Authorization"] or "").removeprefix("Bearer ").split(","):
            scopes = f"repository:{name}:{need} repository:other:admin"
            challenge = f'Bearer realm="{front.url("token")}",scope="{scopes}"'
            return Reply(401, {"WWW-Authenticate": challenge})
        return forwarded(request, host)

    front.hook("token", grant)
    front.hook("v2/*", forward)
    await fetchd.publish(weights, url := f"oci://127.0.0.1:{front.port}/{name}")
    weights["a"][0] += 1
    assert (await fetchd.publish(weights, url, keep=1)).removed_versions == 1


async def test_a_watch_follows_a_tag(registry, weights, tmp_path):
    url, seen = f"oci://{registry}", 0
    await fetchd.publish(weights, url, cache_dir=tmp_path / "own")
    async with contextlib.aclosing(aiter(fetchd.watch(url, interval=0.1))) as versions:
        async for version in versions:
            assert_same_tensors(dict(version), weights)
            if (seen := seen + 1) == 3:
                break
            weights["b"][seen] += 1
            await fetchd.publish(weights, url, cache_dir=tmp_path / "own")
    assert seen == 3
