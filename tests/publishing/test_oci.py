"""Uploads to a registry that misbehaves."""

import contextlib

import pytest

from fetchd.config import Settings
from fetchd.errors import FetchdError, FormatError, NetworkError, NotFoundError
from fetchd.model.publication import StoredBlob
from fetchd.origins.oci.client import RegistryClient
from fetchd.publishing.oci import OciTarget
from fetchd.publishing.push import PushOptions, push_files
from fetchd.publishing.registry import open_target
from tests.support.origin import Reply


@pytest.fixture
def server(make_origin, quick_retries):
    origin = make_origin(tls=False)
    origin.hook("v2/m/blobs/uploads/", lambda _: Reply(202, {"Location": "/upload?state=1"}))
    origin.hook("upload", lambda _: Reply(201))
    return origin


async def put(server, file):
    async with opened(f"oci://127.0.0.1:{server.port}/m") as target:
        await target.put(StoredBlob.of(file.blob), file)


@pytest.mark.parametrize("fault", ["drop", "fail", "forget", "hang"])
async def test_an_upload_that_breaks_starts_over(server, content, monkeypatch, fault):
    monkeypatch.setattr("fetchd.publishing.oci._STORING_SECONDS", 1 if fault == "hang" else 60)
    status = {"fail": [503], "forget": [404]}.get(fault, [])
    getattr(server, "fail" if status else fault)("upload", *status, times=1)
    await put(server, file := content(data := bytes(range(256)) * 2000))
    *_, last = server.requests("upload")
    assert (last.status, last.body) == (201, data)
    assert last.query == f"state=1&digest=sha256:{file.blob.sha256}"


@pytest.mark.parametrize(
    ("path", "status", "body", "cause"),
    [
        ("v2/*", 404, rb'{"errors":[{"message":"No repository \"m\"."}]}', r'No repository "m"\)'),
        ("v2/*", 400, b"Client sent an HTTP request to an HTTPS server", "http_registries"),
        ("upload", 400, b'{"errors":[{"message":"It has no parts"}]}', "no empty file"),
    ],
)
async def test_a_refused_upload_names_its_cause(server, content, path, status, body, cause):
    server.alter(path, lambda *_: Reply(status, body=body))
    with pytest.raises(FetchdError, match=cause):
        await put(server, content(b""))


async def test_an_upload_follows_no_redirect(server, make_origin, content):
    server.redirect("upload", (other := make_origin(tls=False)).url("x"), status=307)
    with pytest.raises(NetworkError, match="307"):
        await put(server, content(b"weights"))
    assert not other.log


@contextlib.asynccontextmanager
async def opened(url):
    target = open_target(url, Settings(retries=2))
    try:
        yield target
    finally:
        await target.close()


async def test_a_tag_outlasts_a_removal_that_did_not_see_it(oci_destination, content, monkeypatch):
    old, new = {"w.bin": content(b"old")}, {"w.bin": content(b"new")}
    put_texts = OciTarget._put_texts

    async def late(self, text, names):
        """The other publisher lists the tags before this one is written, and deletes after."""
        monkeypatch.setattr(OciTarget, "_put_texts", put_texts)
        await push_files(fast, new, "", PushOptions())
        await put_texts(self, text, names)
        await fast._delete(text)

    async with opened(oci_destination) as slow, opened(oci_destination) as fast:
        await push_files(fast, old, "", PushOptions())
        monkeypatch.setattr(OciTarget, "_put_texts", late)
        done = await push_files(slow, old, "", PushOptions(tag="best"))
    async with opened(done.url) as tagged:
        assert (await tagged.latest()).manifest.files == {"w.bin": old["w.bin"].blob}


async def has_version(target, done):
    with contextlib.suppress(NotFoundError):
        return bool(await target._origin.read_version(done.sha256))
    return False


async def test_keep_spares_what_another_publisher_tags_meanwhile(
    oci_destination, content, monkeypatch
):
    list_tags, tagged = RegistryClient.list_tags, []

    def push(target, data, **options):
        return push_files(target, {"w.bin": content(data)}, "", PushOptions(**options))

    async def be_overtaken(self):
        monkeypatch.setattr(RegistryClient, "list_tags", list_tags)
        tags = await list_tags(self)
        tagged.append(await push(fast, b"best", tag="best"))
        await push(fast, b"later")
        return tags

    async with opened(oci_destination) as slow, opened(oci_destination) as fast:
        await push(slow, b"one")
        monkeypatch.setattr(RegistryClient, "list_tags", be_overtaken)
        await push(slow, b"two", keep=1)
        assert await has_version(fast, tagged[0])


async def test_a_long_removal_looks_at_the_tags_again(oci_destination, content, monkeypatch):
    delete = OciTarget._delete

    async def beside_another_tool(self, text):
        monkeypatch.setattr(OciTarget, "_delete", delete)
        await delete(self, text)
        await other._put_texts((await other._origin.read_version(done[1].sha256)).text, ["prod"])

    async with opened(oci_destination) as target, opened(oci_destination) as other:
        done = [
            await push_files(target, {"w.bin": content(data)}, "", PushOptions(tag="prod"))
            for data in (b"one", b"two", b"three")
        ]
        monkeypatch.setattr("fetchd.publishing.oci._FRESH_TAGS_SECONDS", 0)
        monkeypatch.setattr(OciTarget, "_delete", beside_another_tool)
        await target.prune(1)
        assert [await has_version(other, each) for each in done] == [False, True, True]


async def test_keep_leaves_the_history_of_another_tag_alone(oci_destination, content):
    async def push(name, data, **options):
        async with opened(f"{oci_destination}:{name}") as target:
            return await push_files(target, {"w.bin": content(data)}, "", PushOptions(**options))

    await push("nightly", b"one")
    await push("nightly", b"two", tag="best")
    await push("nightly", b"three")
    assert (await push("trial", b"four", tag="best", keep=5)).removed_versions == 0


async def test_a_slow_publishers_version_follows_those_that_overtook_it(oci_destination, content):
    def push(target, data, make_patches=None, **options):
        files = {"w.bin": content(data)}
        return push_files(target, files, "", PushOptions(**options), make_patches)

    async def be_overtaken(*_):
        await push(fast, b"fast")
        return {}

    async with opened(oci_destination) as slow, opened(oci_destination) as fast:
        await push(slow, b"one")
        assert (await push(slow, b"slow", be_overtaken, keep=1)).removed_versions == 2


@pytest.mark.parametrize("last_page", ["/v2/m/tags/list?last=b", "another site"])
async def test_tags_are_listed_whole_or_not_at_all(server, make_origin, last_page):
    if not last_page.startswith("/"):
        last_page = make_origin(tls=False).url("more")

    def page(request):
        if request.query:
            return Reply(body=b'{"tags": ["c"]}')
        return Reply(200, {"Link": f'<{last_page}>; rel="next"'}, b'{"tags": ["a", "b"]}')

    server.hook("v2/m/tags/list", page)
    async with opened(f"oci://127.0.0.1:{server.port}/m") as target:
        if last_page.startswith("/"):
            assert await target._client.list_tags() == {*"abc"}
        else:
            with pytest.raises(FormatError, match="no whole list"):
                await target._client.list_tags()
