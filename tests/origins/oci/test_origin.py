"""Artifacts as sources, from a stand-in that can misbehave."""

import gzip
import json
import tarfile

import pytest

import fetchd
from fetchd.errors import FormatError, IntegrityError, NotFoundError, UsageError
from fetchd.origins.source import parse_source
from tests.support.checkpoints import assert_same_tensors, read_npz
from tests.support.gguf_files import write_gguf
from tests.support.origin import Reply
from tests.support.registry import held_in, layer, tar_of, zstd_of

DIGEST = "sha256:" + "ab" * 32
TITLE = "org.opencontainers.image.title"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" OCI://Reg.Example:5000/Team/M/ ", "oci://reg.example:5000/team/m:latest"),
        ("oci://index.docker.io/m:V1", "oci://docker.io/library/m:V1"),
        (f"oci://r.test/m:v1@{DIGEST.upper()}", f"oci://r.test/m@{DIGEST}"),
        ("oci://r.test/a/b:v1/unet/x.gguf", "oci://r.test/a/b:v1/unet/x.gguf"),
        ("ollama://llama3.2:1b", "ollama://llama3.2:1b"),
        ("ollama://llama3.2:1b/LICENSE", "ollama://llama3.2:1b/LICENSE"),
        ("ollama://registry.ollama.ai/library/llama3.2", "ollama://llama3.2:latest"),
        ("ollama://ada/tiny:q4_K_M", "ollama://ada/tiny:q4_K_M"),
        ("ollama://r.test/ada/tiny", "ollama://r.test/ada/tiny:latest"),
    ],
)
def test_a_name_has_one_spelling(typed, meant):
    assert parse_source(typed).url == parse_source(meant).url == meant


@pytest.mark.parametrize(
    "rest", ["r.test", "r.test/m:", "r.test/m@sha256:12", "r.test/m:v/../x", "r.test:99999/m",
             "u:secret@r.test/m", "r.test/m?secret", "r.test/a/../b"]
)  # fmt: skip
def test_a_bad_name_is_refused_and_not_quoted(rest):
    with pytest.raises(UsageError, match="oci://REGISTRY/NAME") as caught:
        parse_source(f"oci://{rest}")
    assert "secret" not in str(caught.value)


async def test_a_tag_is_asked_about_once_and_a_digest_never(stand_in, weights):
    for url, requests in [(stand_in.url, 1), (f"{stand_in.url}@{stand_in.digest}", 0)]:
        assert_same_tensors(read_npz((await fetchd.pull(url)).path), weights)
        stand_in.origin.reset_log()
        await fetchd.pull(url)
        assert len(stand_in.origin.log) == requests


async def test_a_moved_tag_costs_only_its_new_layers(stand_in, layers, files):
    await fetchd.get(stand_in.url)
    stand_in.add([layers[0], layer("x", b"new", {TITLE: "notes.txt"})])
    stand_in.origin.reset_log()
    assert held_in(await fetchd.get(stand_in.url)).keys() == {"model.safetensors", "notes.txt"}
    assert stand_in.origin.bytes_sent("*/blobs/*") == 3
    stand_in.origin.stop()
    assert (await fetchd.pull(stand_in.url)).stale


@pytest.mark.parametrize("keywords", [{}, {"include": "a"}, {"format": "original"}])
async def test_a_wrong_byte_is_refused_even_in_a_selection(stand_in, layers, keywords):
    described, data = layers[0]
    wrong = data[:500_000] + bytes([data[500_000] ^ 1]) + data[500_001:]
    stand_in.origin.add(f"v2/library/tiny/blobs/{described['digest']}", wrong)
    with pytest.raises(IntegrityError):
        await fetchd.load_checkpoint(stand_in.url, **keywords)


async def test_a_manifest_is_held_to_its_digest(stand_in):
    stand_in.origin.add(f"v2/library/tiny/manifests/{DIGEST}", b"{}")
    stand_in.origin.add(
        "v2/library/tiny/manifests/bad", b"{}", headers={"Docker-Content-Digest": DIGEST}
    )
    for version in (f"@{DIGEST}", ":bad"):
        with pytest.raises(IntegrityError, match="manifest"):
            await fetchd.get(stand_in.url + version)
    with pytest.raises(IntegrityError, match="another version"):
        await fetchd.get(stand_in.url, sha256=DIGEST)
    with pytest.raises(NotFoundError, match="the tag"):
        await fetchd.get(f"{stand_in.url}:absent")


async def test_a_path_names_one_file_or_subfolder(stand_in, files, weights):
    data = files["model.safetensors"]
    names = ["a.safetensors", "b.safetensors", "sub/model.safetensors"]
    stand_in.add([layer("x", data, {TITLE: name}) for name in names], "many")
    with pytest.raises(UsageError, match=r":many/a\.safetensors"):
        await fetchd.pull(f"{stand_in.url}:many")
    assert held_in(await fetchd.get(f"{stand_in.url}:many")).keys() == {*names}
    for path in ("b.safetensors", "sub", "sub/"):
        assert_same_tensors(
            dict(await fetchd.load_checkpoint(f"{stand_in.url}:many/{path}")), weights
        )
    assert (await fetchd.get(f"{stand_in.url}:many/a.safetensors")).name == "a.safetensors"
    with pytest.raises(NotFoundError):
        await fetchd.get(f"{stand_in.url}:many/c.safetensors")


async def test_an_index_leads_to_its_only_manifest(stand_in, layers, files):
    other = stand_in.add(layers[:1], "other")
    for tag, digests in [("one", [stand_in.digest]), ("two", [stand_in.digest, other])]:
        listed = [{"mediaType": "x", "digest": each, "size": 1} for each in digests]
        stand_in.add_manifest(json.dumps({"schemaVersion": 2, "manifests": listed}).encode(), tag)
    assert held_in(await fetchd.get(f"{stand_in.url}:one")) == files
    with pytest.raises(FormatError, match=other):
        await fetchd.get(f"{stand_in.url}:two")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
async def test_tar_layers_serve_every_call(stand_in, files, weights, pack, run_cli, tmp_path):
    kind, lock = "cncf.model.weight.v1.tar", tmp_path / "lock"
    stand_in.add([layer(kind, pack(tar_of({name: data}))) for name, data in files.items()])
    assert list((await fetchd.describe(stand_in.url)).tensors) == ["a", "b"]
    assert_same_tensors(read_npz((await fetchd.pull(stand_in.url)).path), weights)
    assert run_cli("lock", stand_in.url, "--lock", lock).returncode == 0
    assert held_in(await fetchd.get(stand_in.url, lock=lock, cache_dir=tmp_path / "new")) == files
    stand_in.origin.reset_log()
    await fetchd.get(stand_in.url)
    assert len(stand_in.origin.log) == 1


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([layer("x", b"a", {TITLE: "../up"})], "not a file's path"),
        ([layer("x", b"a", {TITLE: "a"}), layer("x", b"b", {TITLE: "a"})], "two of its layers"),
        ([layer("oci.image.layer.v1.tar+gzip", b"a")], "container image"),
        ([layer("docker.ai.dir.tar", tar_of({"/abs": b"a"}))], "not a file's path"),
        ([layer("docker.ai.dir.tar", tar_of({"a": b""}, type=tarfile.SYMTYPE))], "plain file"),
        ([layer("docker.ai.dir.tar", tar_of({"a": bytes(9999)})[:2000])], "cannot be unpacked"),
        ([layer("docker.ai.dir.tar", tar_of({"a" * (2 << 20): b""}))], "bytes of headers"),
        ([layer("docker.ai.dir.tar", tar_of({"a": b""})[:512] + b"x" * 1024)], "is damaged"),
        ([layer("docker.ai.dir.tar", tar_of({"\udcff": b""}))], "not a file's path"),
        ([layer("kitops.modelkit.model.v1.raw+gzip", b"a", {TITLE: "a.bin"})], "compressed"),
        ([layer("ollama.image.json", b"{}"), layer("ollama.image.tensor", b"a")], "a GGUF tag"),
        ([], "no layers"),
    ],
)
async def test_a_bad_artifact_is_refused_with_its_cause(stand_in, bad, cause):
    stand_in.add(bad)
    with pytest.raises(FormatError, match=cause):
        await fetchd.get(stand_in.url)


async def test_the_limit_on_unpacking_holds_for_all_layers_together(stand_in, monkeypatch):
    monkeypatch.setattr("fetchd.model.limits.FREE_UNPACKED_BYTES", 3 << 20)
    tars = (tar_of({f"{name}.bin": bytes(2 << 20)}) for name in "abc")
    stand_in.add([layer("docker.ai.dir.tar", zstd_of(each)) for each in tars])
    with pytest.raises(FormatError, match="past the limit"):
        await fetchd.get(stand_in.url)


async def test_modelpacks_first_names_are_known(stand_in, files):
    model = tar_of({"model.safetensors": files["model.safetensors"]})
    named = {"org.cnai.model.filepath": "config.json"}
    config = layer("cnai.model.weight.config.v1.raw", files["config.json"], named)
    stand_in.add([layer("cnai.model.weight.v1.tar", model), config])
    assert held_in(await fetchd.get(stand_in.url)) == files


async def test_a_modelkit_is_unpacked(stand_in, files):
    stand_in.add([layer("kitops.modelkit.model.v1.tar", tar_of(files))])
    assert held_in(await fetchd.get(stand_in.url)) == files


async def test_a_layers_type_says_which_file_is_the_model(stand_in, weights, tmp_path):
    """Docker names a layer after the file that was packaged, which may be one of Ollama's blobs."""
    pytest.importorskip("gguf")
    (model,) = write_gguf(tmp_path / "m.gguf", weights)
    (projector,) = write_gguf(tmp_path / "p.gguf", {"p": weights["a"]})
    parts = [("gguf.v3", model, "sha256-0a1b"), ("mmproj", projector, "vision.gguf")]
    stand_in.add([layer(f"docker.ai.{k}", p.read_bytes(), {TITLE: name}) for k, p, name in parts])
    assert_same_tensors(dict(await fetchd.load_checkpoint(stand_in.url)), weights)


async def test_a_clients_idle_check_spends_none_of_a_quota_of_pulls(stand_in, layers):
    async with fetchd.Client() as client:
        await client.get(stand_in.url)
        stand_in.origin.reset_log()
        await client.get(stand_in.url)
        assert [request.method for request in stand_in.origin.log] == ["HEAD"]
        stand_in.add(layers[:1])
        assert held_in(await client.get(stand_in.url)).keys() == {"model.safetensors"}


async def test_a_rate_limit_is_waited_out(stand_in, files):
    for path in ("*/manifests/*", "*/blobs/*"):
        stand_in.origin.fail(path, 429, headers={"Retry-After": "0"}, times=2)
    assert held_in(await fetchd.get(stand_in.url)) == files


async def test_ollamas_layers_get_names(stand_in, weights, make_origin, tmp_path, monkeypatch):
    pytest.importorskip("gguf")
    (path,) = write_gguf(tmp_path / "m.gguf", weights)
    (projector,) = write_gguf(tmp_path / "p.gguf", {"p": weights["a"]})
    parts = [("projector", projector.read_bytes()), ("model", path.read_bytes())]
    parts += [("template", b"{{ .Prompt }}"), ("license", b"one"), ("license", b"two")]
    parts += [("draft", projector.read_bytes()), ("prompt", b"old"), ("embed", b"[]")]
    layers = [layer(f"ollama.image.{kind}", data) for kind, data in parts]
    stand_in.add(layers, "1b")
    cdn = make_origin(tls=False)
    links = {each["digest"]: cdn.add(each["digest"], data) for each, data in layers}
    stand_in.origin.redirect("*/blobs/*", lambda asked: links[asked.path[-71:]], status=307)
    monkeypatch.setattr("fetchd.origins.oci.names.OLLAMA_REGISTRY", stand_in.host)
    assert_same_tensors(dict(await fetchd.load_checkpoint("ollama://tiny:1b")), weights)
    names = ["mmproj.gguf", "model.gguf", "template", "LICENSE", "LICENSE-2"]
    names += ["draft.gguf", "prompt", "embed.json"]
    expected = {name: data for name, (_, data) in zip(names, parts, strict=True)}
    assert held_in(await fetchd.get("ollama://tiny:1b")) == expected


@pytest.mark.parametrize("pin", ["lock", "sha256"])
async def test_a_pinned_pull_outlasts_a_deleted_tag(stand_in, files, run_cli, tmp_path, pin):
    pins = {"lock": tmp_path / "lock", "sha256": stand_in.digest.removeprefix("sha256:")}
    assert run_cli("lock", stand_in.url, "--lock", pins["lock"]).returncode == 0
    stand_in.origin.hook("v2/*/manifests/latest", lambda _: Reply(404))
    folder = await fetchd.get(stand_in.url, cache_dir=tmp_path / "new", **{pin: pins[pin]})
    assert held_in(folder) == files
    with pytest.raises(NotFoundError):
        await fetchd.get(stand_in.url, cache_dir=tmp_path / "new", refresh=True)


async def test_a_lock_and_a_bundle_outlast_a_moved_tag(stand_in, layers, files, run_cli, tmp_path):
    lock, bundle = tmp_path / "lock", tmp_path / "bundle.tar"
    assert run_cli("lock", stand_in.url, "--lock", lock).returncode == 0
    assert stand_in.digest.removeprefix("sha256:") in lock.read_text()
    stand_in.add(layers[1:])
    assert held_in(await fetchd.get(stand_in.url, lock=lock, cache_dir=tmp_path / "new")) == files
    assert run_cli("bundle", bundle, "--lock", lock).returncode == 0
    imported = run_cli("import", bundle, env={"FETCHD_CACHE_DIR": tmp_path / "far"})
    assert imported.returncode == 0, imported.stderr
    assert (
        held_in(await fetchd.get(stand_in.url, offline=True, cache_dir=tmp_path / "far")) == files
    )
