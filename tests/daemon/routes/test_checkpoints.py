import os
import shutil

from fetchd.cache.store import report_of
from fetchd.cache.usage import total_bytes
from tests.cache.write_stored_cache import STORED


async def test_checkpoints_are_listed_pinned_and_removed(daemon, source):
    pulled = await daemon.pull(source)
    path = f"/v1/checkpoints/{pulled['id']}"
    listing = await daemon.json("/v1/checkpoints")
    assert [each["id"] for each in listing["checkpoints"]] == [pulled["id"]]
    assert listing["total_bytes"] == pulled["size"]
    assert (await daemon.json(path))["tensors"] == pulled["tensors"]
    assert "tensors" not in await daemon.json(f"{path}?tensors=false")

    for pinned in (True, False):
        await daemon.ask("PATCH", path, json={"pinned": pinned})
        assert (await daemon.json(path))["pinned"] is pinned

    assert (await daemon.get(f"{path}/tensors/step")).status == 200
    assert (await daemon.ask("DELETE", path)).status == 204
    for gone in (path, f"{path}/tensors/step", f"{path}/model.npz"):
        assert (await daemon.get(gone)).status == 404
    assert (await daemon.json("/v1/checkpoints"))["checkpoints"] == []


async def test_an_unknown_route_or_method_is_a_problem_too(daemon):
    unknown, wrong = await daemon.get("/v2/pulls"), await daemon.ask("PUT", "/v1/pulls")
    assert (unknown.status, (await unknown.json())["code"]) == (404, "not-found")
    assert (wrong.status, wrong.headers["Allow"]) == (405, "GET,HEAD,POST")


async def test_a_pin_holds_the_id_unless_it_is_to_follow_the_source(daemon, source):
    pulled = await daemon.pull(source)
    path = f"/v1/checkpoints/{pulled['id']}"
    for query, pinned, pins in [
        ("", True, ["id"]),
        ("", False, []),
        ("?follow=true", True, ["source"]),
    ]:
        await daemon.ask("PATCH", path + query, json={"pinned": pinned})
        assert (await daemon.json(path))["pinned_by"] == pins
    await daemon.pull(pulled["id"], pin=True)
    assert (await daemon.json(path))["pinned_by"] == ["source", "id"]


async def test_a_listing_of_both_formats_tells_what_each_entry_does(daemon, source):
    cache = daemon.service.cache
    shutil.copytree(STORED / "0.1.0/cache/v1", cache.format_1.base)
    adopted, followed, _ = cache.entries()
    cache.pin(adopted, "id")
    cache.pin(followed, "source")
    await daemon.pull(source, pin=True)
    listing, entries = await daemon.json("/v1/checkpoints"), cache.entries()
    listed = sorted(listing["checkpoints"], key=lambda each: each["id"])
    assert listed == [report_of(cache, entry) for entry in entries]
    assert listing["total_bytes"] == total_bytes(cache, entries)


async def test_a_listing_looks_for_no_absent_pin_or_folder(daemon, source, monkeypatch):
    checkpoint, asked, stat = await daemon.pull(source), [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **more: asked.append(path) or stat(path, **more))
    await daemon.json("/v1/checkpoints")
    about_it = [path for path in asked if checkpoint["id"] in str(path)]
    assert about_it
    assert all(map(os.path.exists, about_it))
