"""Reaching the page: with a bad link, a daemon that is away, or from another site."""

import asyncio
import signal

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.browser import expect, link_in_list, rows, weights
from tests.support.checkpoints import deeplearn_files, random_tensors
from tests.support.daemon import Caller, DaemonProcess

pytestmark = pytest.mark.interop


async def test_without_a_key_the_page_names_a_command_that_works(page, daemon, run_cli):
    assert (await page.goto(daemon.url)).status == 401
    await expect(page.locator("pre")).to_have_text("fetchd url --status")
    _, *arguments = (await page.locator("pre").inner_text()).split()
    printed = await asyncio.to_thread(run_cli, *arguments, env={"FETCHD_SOCKET": daemon.socket})
    assert printed.stdout.startswith("https://")
    await page.goto(printed.stdout.strip())
    await expect(page.locator("#checkpoints")).to_contain_text("Nothing is cached yet")


async def test_a_key_that_expires_is_noticed_and_so_is_one_that_has(page, daemon):
    await page.goto(daemon.url)  # The browser's start does not count against the key's life.
    await page.goto(await daemon.link(None, expires_in=3))
    advice = "This link has expired. Get a new one with fetchd url --status."
    await expect(page.get_by_role("alert")).to_contain_text(advice)
    await page.reload()
    await expect(page.locator(".refusal")).to_contain_text(advice)


async def outlasts_an_outage(page, daemon, address, origin, *, begin, end, said):
    """The list is longer than the window, and a link is clicked during the outage."""
    source = origin.add("m.safetensors", weights({f"w{n}": (n,) for n in range(6)}))
    checkpoints = [await daemon.pull(source, include=[f"w{n}"]) for n in range(6)]
    await page.set_viewport_size({"width": 1280, "height": 400})
    await page.goto(address + (await daemon.link(None)).removeprefix(daemon.url))
    await expect(rows(page, "checkpoints")).to_have_count(6)
    notice, state = page.get_by_role("alert"), page.locator("#pulls .state").first
    green = await state.evaluate("state => getComputedStyle(state).color")

    await asyncio.to_thread(begin)
    await expect(notice).to_contain_text(said)
    await expect(state).not_to_have_css("color", green)
    for top in (0, 300, 9999):
        await page.evaluate("top => scrollTo(0, top)", top)
        await expect(notice).to_be_in_viewport(ratio=1)
    await link_in_list(page, checkpoints[2]).click()

    await asyncio.to_thread(end)
    await expect(notice).to_be_empty()
    await expect(page.locator("#tensors td")).to_have_text(["w2", "float32", "[2]"])
    await link_in_list(page, checkpoints[3]).click()
    await expect(page.locator("#tensors td")).to_have_text(["w3", "float32", "[3]"])


@pytest.fixture
async def served(tmp_path):
    with DaemonProcess(tmp_path / "served") as served:
        served.listen = served.start().url.removeprefix("http://")
        async with aiohttp.ClientSession() as session:
            served.caller = Caller(session, served.url)
            yield served


async def test_a_daemon_that_stops_and_starts(page, served, origin):
    def stop():
        served.process.terminate()
        served.process.wait()

    steps = {"begin": stop, "end": served.start, "said": "The daemon does not answer."}
    await outlasts_an_outage(page, served.caller, served.url, origin, **steps)


async def test_a_daemon_that_is_suspended(page, served, origin):
    steps = {
        "begin": lambda: served.process.send_signal(signal.SIGSTOP),
        "end": lambda: served.process.send_signal(signal.SIGCONT),
        "said": "The daemon does not answer in time.",
    }
    await outlasts_an_outage(page, served.caller, served.url, origin, **steps)


async def test_a_proxy_that_answers_502(page, daemon, origin):
    outages = []

    async def relay(request):
        if outages:
            return web.Response(status=502, text="<h1>Bad Gateway</h1>", content_type="text/html")
        reply = await daemon.ask("GET", request.path_qs.removeprefix("/models"), headers={})
        return web.Response(status=reply.status, body=reply.data, headers=reply.headers)

    steps = {"begin": lambda: outages.append(1), "end": outages.clear, "said": "replied 502"}
    async with RawTestServer(relay) as proxy:
        await outlasts_an_outage(page, daemon, str(proxy.make_url("/models")), origin, **steps)
        await page.close()


async def test_another_site_reads_a_link_and_nothing_else(page, make_daemon, origin):
    daemon = await make_daemon(tls_cert=None, tls_key=None)
    tensors = random_tensors()
    checkpoint = await daemon.pull(origin.add_all("ckpt", deeplearn_files(tensors)))
    await page.goto(origin.add("app.html", "<p>", headers={"Content-Type": "text/html"}))
    read = """url => fetch(url, {headers: {"If-None-Match": '"other"'}})
        .then(async reply => [...new Float32Array(await reply.arrayBuffer())], () => "blocked")"""
    link = await daemon.link(checkpoint["id"])
    assert await page.evaluate(read, f"{link}tensors/step") == [float(tensors["step"])]
    assert await page.evaluate(read, f"{daemon.url}/healthz") == "blocked"
