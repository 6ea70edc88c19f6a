"""Helpers for tests of the status page. Only the interop tests have playwright, so it is lazy."""

import itertools
import time

from tests.support.bucket import MockBucket
from tests.support.checkpoints import random_tensors, safetensors_bytes
from tests.support.hub import start_hub

PHONE = {"width": 390, "height": 844}


def expect(locator):
    from playwright.async_api import expect

    expect.set_options(timeout=20_000)
    return expect(locator)


def rows(page, section):
    return page.locator(f"#{section} .items > *")


def link_in_list(page, checkpoint):
    return rows(page, "checkpoints").filter(has_text=checkpoint["id"]).get_by_role("link")


async def refreshes(page, route="pulls", count=2):
    """Once a second reply has come, the first has been drawn."""
    for _ in range(count):
        await page.wait_for_event("response", lambda reply: f"/v1/{route}?" in reply.url)


def weights(shapes):
    return safetensors_bytes(random_tensors(shapes))


class Site:
    """A web server, the Hub or a bucket. `server` is the one that a check asks."""

    def __init__(self, kind, make_origin, monkeypatch):
        self._kind, self._times = kind, itertools.count(int(time.time()) - 3600, 10)
        if kind == "hub":
            self._mock = start_hub(make_origin, monkeypatch)
            self.server = self._mock.site
        else:
            self.server = make_origin()
            self._mock = MockBucket(self.server, monkeypatch) if kind == "bucket" else self.server

    def recover(self):
        """A mock is a hook, which goes with the faults."""
        self.server.resume()
        if self._mock is not self.server:
            self.server.hook("*", self._mock._answer)

    def publish(self, name, shapes):
        """Returns the source. The same name again is its next version."""
        if self._kind == "hub":
            self._mock.publish(f"org/{name}", {"model.safetensors": weights(shapes)})
            return f"hf://org/{name}"
        return self._mock.add(f"{name}.safetensors", weights(shapes), modified=next(self._times))
