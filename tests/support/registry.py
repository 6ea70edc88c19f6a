"""Registries on 127.0.0.1: Debian's docker-registry, and a stand-in that misbehaves on request."""

import base64
import contextlib
import hashlib
import importlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import time
from urllib.parse import parse_qs

import pytest

from tests.support.origin import Reply

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
USER, PASSWORD, REFRESH_TOKEN = "ada", "made-up-password", "made-up-refresh-token"
LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


@contextlib.contextmanager
def running_registry(folder, *, deletes=True, **config):
    """Gives its host and port."""
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    storage = {
        "filesystem": {"rootdirectory": str(folder / "data")},
        "delete": {"enabled": deletes},
    }
    config |= {"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:0"}}
    (folder / "config.yml").write_text(json.dumps(config))
    command, log = ["docker-registry", "serve", folder / "config.yml"], folder / "log"
    with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out, env={}) as server:
        try:
            while not (found := re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.02)
            yield found[1]
        finally:
            server.kill()


def held_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def tar_of(files, **fields):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            for key, value in {"size": len(data), **fields}.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def zstd_of(data):
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return importlib.import_module(module).compress(data)


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def layer(kind, data, annotations=None):
    """A descriptor and its bytes. `kind` follows "application/vnd."."""
    described = {"mediaType": f"application/vnd.{kind}", "digest": digest_of(data)}
    return described | {"size": len(data), "annotations": annotations or {}}, data


def manifest_of(layers, config="oci.empty.v1+json"):
    document = {"schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": layer(config, b"{}")[0]}
    return json.dumps(document | {"layers": [each for each, _ in layers]}).encode()


def write_layout(folder, layers, config):
    """An artifact on disk, for skopeo to upload."""
    (folder / "blobs/sha256").mkdir(parents=True)
    text = manifest_of(layers, config)
    for data in (text, b"{}", *(data for _, data in layers)):
        (folder / "blobs" / digest_of(data).replace(":", "/")).write_bytes(data)
    listed = [layer("oci.image.manifest.v1+json", text)[0]]
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": listed}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{folder}"


class StandIn:
    """One repository on the test origin, for pulls."""

    def __init__(self, origin, repository="library/tiny"):
        self.origin, self.repository = origin, repository
        self.host = f"127.0.0.1:{origin.port}"
        self.url = f"oci://{self.host}/{repository}"
        self.tokens = []

    def add(self, layers, tag="latest"):
        for described, data in layers:
            self.origin.add(f"v2/{self.repository}/blobs/{described['digest']}", data)
        return self.add_manifest(manifest_of(layers), tag)

    def add_manifest(self, text, tag):
        headers = {"Docker-Content-Digest": digest_of(text)}
        for name in (tag, digest_of(text)):
            self.origin.add(f"v2/{self.repository}/manifests/{name}", text, headers=headers)
        return digest_of(text)

    def require_tokens(self, service, *, host="127.0.0.1", is_public=False):
        """`service` is the origin that grants them."""

        def grant(request):
            has_login = request.headers["Authorization"] == f"Basic {LOGIN}"
            fields = parse_qs(request.body.decode() or request.query)
            assert fields["scope"] == [f"repository:{self.repository}:pull"]
            if not (is_public or has_login or fields.get("refresh_token") == [REFRESH_TOKEN]):
                return Reply(401)
            self.tokens.append(token := f"granted-{time.monotonic_ns()}")
            key = "access_token" if request.body else "token"
            return Reply(body=json.dumps({key: token}).encode())

        def challenge(request):
            if (request.headers["Authorization"] or "").removeprefix("Bearer ") in self.tokens:
                return None
            realm = service.url("token").replace("127.0.0.1", host)
            return Reply(401, {"WWW-Authenticate": f'Bearer realm="{realm}",service="stand-in"'})

        service.hook("token", grant)
        self.origin.hook("v2/*", challenge)
