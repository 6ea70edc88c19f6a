"""The page's replies. tests/interop/status_page has what it does in a browser."""

import re

import pytest

BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


@pytest.mark.parametrize("path", ["/", "/?key=", "/?key=status.1.00", "/?key=%3Cb%3E"])
async def test_a_refusal_is_a_page_for_browsers_and_json_for_others(daemon, path):
    page, problem = [await daemon.ask("GET", path, headers=each) for each in (BROWSER, {})]
    assert (page.status, page.content_type) == (401, "text/html")
    assert (problem.status, problem.content_type) == (401, "application/problem+json")
    assert page.headers["WWW-Authenticate"] == "Bearer"
    assert b"<code>fetchd url --status</code>" in page.data
    assert "`fetchd url --status`" in (await problem.json())["detail"]


async def test_the_api_refuses_a_browser_in_json(daemon):
    reply = await daemon.ask("GET", "/v1/pulls", headers=BROWSER)
    assert (reply.status, reply.content_type) == (401, "application/problem+json")


async def test_each_reply_lets_only_its_own_scripts_run(daemon):
    nonces = set()
    for reply in [await daemon.get("/"), await daemon.get("/")]:
        policy = reply.headers["Content-Security-Policy"]
        [nonce] = set(re.findall(r'nonce="(\w+)"', reply.data.decode()))
        assert policy.startswith(f"default-src 'none'; script-src 'nonce-{nonce}';")
        assert "unsafe" not in policy
        nonces.add(nonce)
    assert len(nonces) == 2
