"""The list of checkpoints, and the details beside it."""

import asyncio
import gzip

import pytest

import fetchd
from fetchd.config import Watch
from tests.support.browser import expect, link_in_list, refreshes, rows, weights
from tests.support.hub import start_hub

pytestmark = pytest.mark.interop

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


async def pull_three(daemon, origin):
    shapes = {"b10": {"w": (9000,)}, "b9": {"w": (1,), "x": (1,)}, "a": {"w": (3000,)}}
    sources = {name: origin.add(f"{name}.safetensors", weights(shapes[name])) for name in shapes}
    return [await daemon.pull(source) for source in sources.values()]


async def test_the_keyboard_keeps_its_place_through_refreshes(page, daemon, origin):
    checkpoints = await pull_three(daemon, origin)
    await page.goto(await daemon.link(None))
    await expect(rows(page, "checkpoints")).to_have_count(3)
    await page.get_by_label("Sort checkpoints").focus()
    for _ in range(3):
        await page.keyboard.press("Tab")
    last_id = await rows(page, "checkpoints").last.locator(".id").inner_text()
    chosen = next(each for each in checkpoints if each["id"] == last_id)
    await expect(link_in_list(page, chosen)).to_be_focused()

    await asyncio.sleep(1.1)  # Times of use count whole seconds.
    await daemon.pull(chosen["source"], pin=True)  # Its row changes, and moves to the top.
    await expect(rows(page, "checkpoints").first).to_contain_text(f"{last_id} pinned")
    await daemon.pull(origin.add("new.safetensors", weights({"w": (1,)})))
    await expect(rows(page, "checkpoints")).to_have_count(4)
    await page.keyboard.press("Enter")
    await expect(page.locator("#facts")).to_contain_text(last_id)
    await expect(page.get_by_role("heading", name=chosen["source"])).to_be_focused()

    await page.keyboard.press("Escape")
    await expect(page.locator("#details")).to_be_hidden()
    await expect(link_in_list(page, chosen)).to_be_focused()


async def test_filter_and_sort(page, daemon, origin):
    b10, b9, a = (each["source"] for each in await pull_three(daemon, origin))
    await page.goto(await daemon.link(None))
    links, order = page.locator("#checkpoints a"), page.get_by_label("Sort checkpoints")
    await order.select_option("Name")
    await expect(links).to_have_text([a, b9, b10])
    await order.select_option("Most tensors")
    await expect(links.first).to_have_text(b9)
    await order.select_option("Largest")
    await expect(links).to_have_text([b10, a, b9])

    await page.get_by_label("Filter checkpoints").fill(" /B  safeTensors ")
    await refreshes(page, "checkpoints")
    await expect(links).to_have_text([b10, b9])
    await expect(page.locator("#checkpoints .summary")).to_have_text("2 of 3")
    await page.get_by_label("Filter checkpoints").fill("nothing")
    await expect(page.get_by_text("No checkpoint matches the filter.")).to_be_visible()


async def test_details_open_beside_the_list_and_there_are_ways_back(page, daemon, origin):
    one, other, _ = await pull_three(daemon, origin)
    await page.goto(await daemon.link(None))
    details, facts = page.locator("#details"), page.locator("#facts")
    for checkpoint in (one, other):
        await link_in_list(page, checkpoint).click()
        await expect(facts).to_contain_text(checkpoint["id"])
    await expect(link_in_list(page, other)).to_have_attribute("aria-current", "true")
    left = await page.locator("#checkpoints").bounding_box()
    assert left["x"] + left["width"] < (await details.bounding_box())["x"]

    await page.go_back()
    await expect(facts).to_contain_text(one["id"])
    await page.go_back()
    await expect(details).to_be_hidden()
    await page.go_forward()
    await page.reload()
    await expect(facts).to_contain_text(one["id"])
    await page.get_by_role("button", name="Back to the list").click()
    await expect(details).to_be_hidden()

    await page.go_back()
    await expect(facts).to_contain_text(one["id"])
    await daemon.ask("DELETE", f"/v1/checkpoints/{one['id']}")
    await expect(details).to_contain_text("This checkpoint has been removed.")
    await page.reload()
    await expect(details).to_contain_text("This checkpoint is not in the cache.")


async def test_each_checkpoint_shows_its_own_current_tensors(page, site, make_daemon):
    source = site.publish("trained", {"head": (2, 3), "body": (4,)})
    daemon = await make_daemon(watch=(Watch(source, interval=0.1),))
    first, other = await daemon.pull(source), await daemon.pull(site.publish("other", {"z": (5,)}))
    await page.goto(await daemon.link(None))
    cells, tensor_filter = page.locator("#tensors td"), page.get_by_label("Filter tensors")
    await link_in_list(page, other).click()
    await tensor_filter.fill("z")
    await link_in_list(page, first).click()
    await expect(rows(page, "tensors")).to_have_count(2)

    await tensor_filter.fill("HEAD")
    await expect(cells).to_have_text(["head", "float32", "[2, 3]"])
    site.publish("trained", {"head": (7, 3), "body": (4,)})
    await expect(cells).to_have_text(["head", "float32", "[7, 3]"])
    await expect(tensor_filter).to_be_focused()
    site.publish("trained", {"renamed": (1,)})
    await expect(cells).to_have_text(["renamed", "float32", "[1]"])

    await link_in_list(page, first).click()  # An old version that is asked for stays.
    await refreshes(page, "checkpoints")
    await expect(page.locator("#facts")).to_contain_text(first["id"])
    await page.get_by_role("link", name="Open the current one").click()
    await expect(cells).to_have_text(["renamed", "float32", "[1]"])


async def test_a_late_reply_does_not_replace_the_open_checkpoint(page, daemon, origin):
    slow, quick, _ = await pull_three(daemon, origin)
    held = asyncio.Queue()
    await page.route(f"**/v1/checkpoints/{slow['id']}?*", lambda route: held.put_nowait(route))
    await page.goto(await daemon.link(None))
    for checkpoint in (slow, quick):
        await link_in_list(page, checkpoint).click()
    await expect(page.locator("#facts")).to_contain_text(quick["id"])
    await (await held.get()).continue_()
    await refreshes(page)
    await expect(page.locator("#facts")).to_contain_text(quick["id"])


async def test_names_stay_text(page, daemon, origin):
    source = origin.add("m.safetensors", weights({MARKUP: (2, 3), "__proto__": ()}))
    await daemon.post_pull(source, include=[f"`{MARKUP}`"])
    checkpoint = await daemon.pull(source, include=[MARKUP, "__*"])
    await page.goto(f"{await daemon.link(None)}#{checkpoint['id']}")
    cells = [MARKUP, "float32", "[2, 3]", "__proto__", "float32", "[]"]
    await expect(page.locator("#tensors td")).to_have_text(cells)
    for section in ("#pulls .reason", "#checkpoints", "#facts"):
        await expect(page.locator(section)).to_contain_text(MARKUP)
    assert await page.locator("img, b").count() == 0


async def test_tensors_keep_the_order_of_their_checkpoint(page, daemon, origin):
    names = ["w", "10", "b", "2"]
    checkpoint = await daemon.pull(origin.add("m.safetensors", weights(dict.fromkeys(names, ()))))
    await page.goto(f"{await daemon.link(None)}#{checkpoint['id']}")
    await expect(page.locator("#tensors td:first-child")).to_have_text(names)


async def test_long_lists_come_in_parts_and_the_filter_sees_all(page, daemon, origin):
    source = origin.add("m.safetensors", weights({f"layer.{n}": (1,) for n in range(450)}))
    checkpoint = await daemon.pull(source)
    await page.goto(f"{await daemon.link(None)}#{checkpoint['id']}")
    await expect(rows(page, "tensors")).to_have_count(200)
    await page.get_by_role("button", name="Show 200 more of 250").click()
    await page.get_by_role("button", name="Show 50 more").click()
    await expect(rows(page, "tensors")).to_have_count(450)
    await page.get_by_label("Filter tensors").fill("449")
    await expect(page.locator("#tensors td")).to_have_text(["layer.449", "float32", "[1]"])
    await expect(page.locator("#tensors .summary")).to_have_text("1 of 450")


async def test_original_files_that_another_process_got(
    page, make_origin, monkeypatch, make_daemon, run_cli
):
    files = {"model.safetensors": weights({"w": (2, 500)}), "config.json": b"{}", "LICENSE": b"."}
    commit = start_hub(make_origin, monkeypatch).publish("org/name", files)
    packed = make_origin().add("packed.safetensors.gz", gzip.compress(weights({"w": (2,)})))
    daemon = await make_daemon()
    await page.goto(await daemon.link(None))
    for source in ("hf://org/name", packed):
        await fetchd.get(source, cache_dir=daemon.service.cache.root)

    await page.get_by_role("link", name="hf://org/name").click()
    cells = ["config.json", "2 B", "model.safetensors", "4.1 kB"]
    await expect(page.locator("#files td")).to_have_text(cells)
    await expect(page.locator("#tensors td")).to_have_text(["w", "float32", "[2, 500]"])
    await expect(page.locator("#facts dd")).to_contain_text([commit, "1,000", "safetensors"])

    await page.get_by_role("link", name=packed).click()
    await expect(page.locator("#files td").first).to_have_text("packed.safetensors.gz")
    await expect(page.locator("#tensors")).to_contain_text("fetchd show")
    _, *arguments = (await page.locator("#tensors code").inner_text()).split()
    shown = await asyncio.to_thread(run_cli, *arguments, "--cache-dir", daemon.service.cache.root)
    assert "float32" in shown.stdout
