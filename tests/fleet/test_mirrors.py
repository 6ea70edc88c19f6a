"""Daemons that mirror the Hub through one shared bucket."""

import asyncio
import contextlib

from tests.support.daemon import daemon_in_loop
from tests.support.fleet import FILE
from tests.support.hub import GOOD_TOKEN, start_hub
from tests.support.mirror import MirrorCaller, bearer


async def test_three_mirrors_cost_one_download(bucket, make_origin, monkeypatch, tmp_path):
    hub = start_hub(make_origin, monkeypatch)
    files = {"model.safetensors": FILE, "other.bin": FILE[::-1]}
    hub.publish("org/name", files)
    hub.publish("org/gated", files, gated=True)
    hub.cdn.slow("*", 0.1)
    async with contextlib.AsyncExitStack() as stack:
        daemons = (daemon_in_loop(tmp_path / each, shared="s3://bucket/fleet") for each in "abc")
        mirrors = [await MirrorCaller.of(await stack.enter_async_context(d)) for d in daemons]
        await mirrors[0].read("org/gated/resolve/main/model.safetensors", bearer(GOOD_TOKEN))
        await mirrors[0].settled()
        assert not bucket.named("/blobs/")
        hub.reset_logs()
        for path, data in files.items():
            address, token = f"org/name/resolve/main/{path}", bearer(GOOD_TOKEN)
            assert await asyncio.gather(*(m.read(address, token) for m in mirrors)) == [data] * 3
    assert hub.cdn.bytes_sent() == 2 * len(FILE)
