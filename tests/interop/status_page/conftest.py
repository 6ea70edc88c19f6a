"""The status page in headless Chromium. Unless a test says otherwise, the daemon speaks TLS."""

import contextlib
import shutil
import ssl

import pytest

from fetchd.config import Credential
from tests.support.browser import Site
from tests.support.daemon import daemon_in_loop
from tests.support.origin import certificate_authority


@pytest.fixture
async def page():
    """A script's error, or anything that the page's policy refuses, fails the test."""
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors, logged = await browser.new_page(ignore_https_errors=True), [], []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: logged.append(message.text))
        yield page
        await browser.close()
    assert errors + [each for each in logged if "Content Security Policy" in each] == []


@pytest.fixture
async def make_daemon(tmp_path):
    authority, trust, pem = certificate_authority(), ssl.create_default_context(), tmp_path / "pem"
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    usual = {"tls_cert": pem, "tls_key": pem, "trust": trust}
    usual["credentials"] = (Credential("s3://bucket", {}),)
    async with contextlib.AsyncExitStack() as daemons:
        yield lambda **settings: daemons.enter_async_context(
            daemon_in_loop(tmp_path / "served", **usual | settings)
        )


@pytest.fixture
async def daemon(make_daemon):
    return await make_daemon()


@pytest.fixture(params=["web", "hub", "bucket"])
def site(request, make_origin, monkeypatch):
    """Name it before `daemon`, which reads the variables that this sets."""
    return Site(request.param, make_origin, monkeypatch)
