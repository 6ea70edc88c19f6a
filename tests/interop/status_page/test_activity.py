"""What the page says of pulls, watches, the mirror and the cache's use."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from fetchd.config import Watch
from tests.support.browser import PHONE, expect, refreshes, rows, weights
from tests.support.daemon import eventually
from tests.support.hub import start_hub
from tests.support.mirror import MirrorCaller

pytestmark = pytest.mark.interop

# The elements that reach past the window's sides, or past their own box.
CUT_OFF = """() => [...document.querySelectorAll("body *")]
    .filter(each => each.checkVisibility())
    .filter(each => {
        const {left, right} = each.getBoundingClientRect();
        return left < 0 || right > innerWidth || each.scrollWidth > each.clientWidth + 1;
    })
    .map(each => each.outerHTML.slice(0, 80))"""


async def test_a_pull_is_followed_to_its_end(page, make_daemon, origin):
    daemon, asked = await make_daemon(max_size=5_000_000, retries=20), []
    page.on("request", lambda request: asked.append(request.url))
    await page.clock.set_system_time(datetime.now(UTC) + timedelta(days=3))  # It is not believed.
    await page.goto(await daemon.link(None))
    await expect(page.locator("#use")).to_have_text("0 checkpoints, 0 B of 5.0 MB")

    origin.stall("m.safetensors", at=6_000_000)
    await daemon.pull(origin.add("m.safetensors", weights({"w": (2_000_000,)})), wait=False)
    pull = rows(page, "pulls")
    await expect(pull).to_contain_text(re.compile(r"\d MB of 8.0 MB"))
    assert 0 < await pull.get_by_role("progressbar").evaluate("bar => bar.position") < 1
    await expect(pull.locator(".state")).to_have_text("waiting")
    await expect(pull.locator(".reason")).to_contain_text(re.compile("Nothing has come|timed out"))

    origin.resume()
    await expect(pull).to_contain_text(re.compile(r"Ended just now · took \d+ seconds · downl"))
    [report] = (await daemon.json("/v1/pulls"))["pulls"]
    await expect(pull.locator("time")).to_have_attribute("datetime", report["ended_at"])
    await expect(page.locator("#use")).to_have_text(
        "1 checkpoint, 8.0 MB of 5.0 MB, over the limit"
    )
    await pull.get_by_role("link").click()
    await expect(page.locator("#tensors td")).to_have_text(["w", "float32", "[2000000]"])
    assert all(url.startswith(daemon.url) for url in asked)


async def test_on_a_phone_progress_reasons_and_shapes_are_in_view(page, make_daemon, origin):
    daemon, long = await make_daemon(retries=20), "unbroken" * 20
    source = origin.add(f"{long}.safetensors", weights({long: (1, 2, 3, 4, 5, 6, 7), "b": (2,)}))
    await daemon.pull(source, include=[long])
    await daemon.post_pull(origin.url(f"{long}.npz"))
    origin.stall("m.safetensors", at=6_000_000)
    await daemon.pull(origin.add("m.safetensors", weights({"w": (2_000_000,)})), wait=False)
    await page.set_viewport_size(PHONE)
    await page.goto(await daemon.link(None))
    await expect(page.get_by_text("MB of 8.0 MB")).to_be_in_viewport(ratio=1)
    await expect(page.locator("#pulls .bad .reason")).to_be_in_viewport(ratio=1)
    link = rows(page, "checkpoints").get_by_role("link")
    await expect(link).to_be_visible()
    assert await page.evaluate(CUT_OFF) == []

    await link.click()
    await expect(page.locator("#details-title")).to_be_in_viewport()
    await page.get_by_role("cell", name="[1, 2, 3, 4, 5, 6, 7]").scroll_into_view_if_needed()
    assert await page.evaluate(CUT_OFF) == []
    await expect(page.get_by_role("button", name="Back to the list")).to_be_in_viewport(ratio=1)
    await page.go_back()
    await expect(link).to_be_in_viewport()
    origin.resume()


async def test_a_failure_stays_through_checks_and_other_pulls(page, site, make_daemon):
    source = site.publish("watched", {"w": (2,)})
    daemon = await make_daemon(watch=(Watch(source, interval=0.05),))
    await page.goto(await daemon.link(None))
    detail = (await (await daemon.post_pull(source, include=["absent"])).json())["detail"]
    for _ in range(8):
        await daemon.pull(source)
    requests = len(site.server.log)

    async def has_checked_often():
        return len(site.server.log) > requests + 20

    await eventually(has_checked_often)
    await refreshes(page)
    await expect(rows(page, "pulls").first).to_contain_text(detail.replace("`", ""))
    await expect(page.locator("#pulls .summary")).to_have_text("1 failed")


async def test_a_watch_whose_origin_hangs_or_fails(page, site, make_daemon):
    daemon = await make_daemon(watch=(Watch(site.publish("m", {"w": (2,)}), interval=0.1),))
    await page.goto(await daemon.link(None))
    state, reason = page.locator("#watches .state"), page.locator("#watches .reason")
    await expect(state).to_have_text("fresh")
    site.server.hang()
    await expect(state).to_have_text("waiting")
    await expect(reason).to_contain_text("Nothing has come from the origin for")
    site.recover()
    await expect(state).to_have_text("fresh")
    site.server.fail("*", 500)
    await expect(state).to_have_text("failing")
    await expect(reason).to_contain_text("500")


async def test_a_stale_pull_and_a_watch_whose_copy_was_removed(page, site, make_daemon):
    source = site.publish("m", {"w": (2,)})
    daemon = await make_daemon(watch=(Watch(source),))
    await page.goto(await daemon.link(None))
    await expect(page.locator("#watches .good .state")).to_have_text("fresh")

    site.server.fail("*", 503)
    stale = await daemon.pull(source)
    await expect(page.locator("#pulls .warn .state")).to_have_text("stale")
    await expect(page.locator("#pulls .warn .reason")).to_contain_text("503")
    site.recover()
    await daemon.pull(source)
    await expect(page.locator("#pulls .warn")).to_contain_text("a later pull succeeded")

    await daemon.ask("DELETE", f"/v1/checkpoints/{stale['id']}")
    await expect(page.locator("#watches .warn .state")).to_have_text("missing")
    await expect(page.locator("#watches .reason")).to_contain_text("Its copy was removed")


async def test_selections_of_one_source_are_told_apart(page, site, make_daemon):
    source = site.publish("m", {"encoder.w": (2,), "decoder.w": (2,)})
    choices = {
        "only encoder.*": {"include": ("encoder.*",)},
        "except encoder.*": {"exclude": ("encoder.*",)},
        "ann1": {"format": "ann1"},
    }
    daemon = await make_daemon(watch=tuple(Watch(source, **each) for each in choices.values()))
    await page.goto(await daemon.link(None))
    await expect(page.locator("#watches .summary")).to_have_text("3 fresh")
    for choice in choices.values():
        await daemon.pull(source, **choice)
    await expect(rows(page, "pulls").filter(has_text="by a watch")).to_have_count(0)
    for section in ("pulls", "watches", "checkpoints"):
        for label in choices:
            await expect(rows(page, section).get_by_text(label, exact=True)).to_have_count(1)


async def test_parts_of_one_repository_are_told_apart(page, make_origin, monkeypatch, make_daemon):
    start_hub(make_origin, monkeypatch).publish("org/name", {"a.json": b"{}", "b.txt": b"b"})
    daemon = await make_daemon()
    await daemon.pull("hf://org/name", format="original", files=["*.json"], without=["!*.json"])
    await daemon.pull("hf://org/name", format="original", without=["*.json"])
    await page.goto(await daemon.link(None))
    for section in ("pulls", "checkpoints"):
        for label in ("only *.json", "without *.json"):
            await expect(rows(page, section).get_by_text(label, exact=True)).to_have_count(1)


async def test_the_mirror_has_counts_and_entries_of_files(
    page, make_origin, monkeypatch, make_daemon
):
    start_hub(make_origin, monkeypatch).publish("org/name", {"a.bin": bytes(1500)})
    daemon = await make_daemon()
    mirror = await MirrorCaller.of(daemon)
    await page.goto(await daemon.link(None))
    await refreshes(page)
    await expect(page.locator("#mirror")).to_be_hidden()
    for _ in range(3):
        await mirror.read("org/name/resolve/main/a.bin")
    await expect(page.locator("#mirror")).to_contain_text("2 hits, 1 miss, 3.0 kB saved")

    entry = rows(page, "checkpoints")
    await expect(entry).to_contain_text(re.compile("original files.*no tensors"))
    await entry.get_by_role("link").click()
    await expect(page.locator("#files td")).to_have_text(["a.bin", "1.5 kB"])
    await expect(page.locator("#tensors")).to_be_hidden()
