"""One machine fetches, and the others wait for as long as that is of use."""

import asyncio
import sys

from fetchd.errors import NotFoundError
from fetchd.fleet import lease
from tests.support.fleet import FILE, is_upload, together, until


async def test_machines_that_start_together_fetch_once(origin, bucket, pull, url):
    results = await together(origin, bucket, [pull(url) for _ in range(5)])
    assert origin.bytes_sent() == len(FILE)
    assert sum(each.waited for each in results) == 4
    assert [each.warnings for each in results] == [[]] * 5
    assert len({each.entry.id for each in results}) == 1
    assert bucket.named("/lease") == []


async def test_a_dead_holder_is_taken_over_once(origin, bucket, pull, url, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.8)
    await pull(url)
    (key,) = bucket.named("/tags/")
    bucket.remove(key)
    lease_key = key.replace("tags/npz.json", "lease")
    bucket.add(lease_key, b"process 1 on \x1b[2Jgone\nabc\n7")
    origin.reset_log()
    results = await asyncio.gather(*(pull(url) for _ in range(3)))
    assert origin.bytes_sent() == len(FILE)
    assert all(each.waited and "\x1b" not in each.events[0].message for each in results)


async def test_a_slow_holder_keeps_its_lease(origin, pull, url, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.8)
    origin.slow("*", 1.6, times=1)
    await asyncio.gather(pull(url), pull(url))
    assert origin.bytes_sent() == len(FILE)


async def test_a_cancelled_holder_gives_up_its_lease(origin, bucket, pull, url):
    stalled = origin.hang(times=1)
    holder = asyncio.ensure_future(pull(url))
    await until(lambda: stalled.hits)
    assert bucket.named("/lease")
    holder.cancel()
    await asyncio.wait([holder])
    assert bucket.keys == set()


async def test_so_does_one_that_is_cancelled_as_it_takes_the_lease(bucket, pull, url):
    bucket.server.slow("*/lease", 0.3, when=lambda each: each.method == "PUT", times=1)
    holder = asyncio.ensure_future(pull(url))
    await until(lambda: bucket.named("/lease"))
    holder.cancel()
    await asyncio.wait([holder])
    assert bucket.keys == set()


async def test_machines_do_not_queue_up_to_fail(origin, pull):
    origin.delay = 0.3
    pulls = [pull(origin.url("gone.npz")) for _ in range(10)]
    errors = await asyncio.gather(*pulls, return_exceptions=True)
    assert {type(each) for each in errors} == {NotFoundError}
    assert origin.peak_concurrency > 1


async def test_a_holder_that_is_cancelled_as_it_uploads_gives_way(bucket, pull, url):
    stalled = bucket.server.hang(when=is_upload)
    holder = asyncio.ensure_future(pull(url))
    await until(lambda: stalled.hits)
    holder.cancel()
    assert (await asyncio.wait([holder], timeout=3))[0]
    assert bucket.named("/lease") + bucket.named("/tags/") == []


async def test_one_that_is_killed_as_it_uploads_is_taken_over(
    origin, bucket, pull, url, monkeypatch
):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.8)
    stalled = bucket.server.hang(when=is_upload, times=1)
    code = f"import fetchd; fetchd.pull_sync({url!r})"
    holder = await asyncio.create_subprocess_exec(sys.executable, "-c", code)
    try:
        await until(lambda: stalled.hits)
    finally:
        holder.kill()
        await holder.wait()
    origin.reset_log()
    results = await asyncio.gather(pull(url), pull(url))
    assert (origin.bytes_sent(), [each.warnings for each in results]) == (len(FILE), [[], []])
