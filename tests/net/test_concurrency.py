"""An origin gets as many requests at once as do it good, over connections that are kept."""

import asyncio
import contextlib
import functools
import http.server
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import fetchd
from fetchd import NetworkError
from fetchd.config import Settings
from fetchd.net.limiter import HIGH_START, LOW_START, HostLimiter, RateLimiter
from tests.support import origin_server
from tests.support.caching import retrain, serve, version
from tests.support.checkpoints import assert_same_tensors, read_npz, write_files
from tests.support.origin import Reply
from tests.support.pulls import MIB, Served, repr_digest

pytestmark = pytest.mark.usefixtures("quick_retries")


async def test_connections_are_reused_within_and_between_pulls(origin, monkeypatch):
    monkeypatch.setenv("FETCHD_CONNECTIONS", "4")
    served = Served(origin, count=100)
    async with fetchd.Client() as client:
        await client.pull(served.url)
        await client.pull(served.url)
    assert len(origin.log) > 200
    assert origin.connections <= 4 * (1 + int(os.getenv("FETCHD_WORKERS", "0")))


async def test_concurrency_starts_high_and_grows_while_it_pays(origin):
    served = Served(origin, count=700)
    origin.delay = 0.15
    await served.arrives()
    assert HIGH_START < origin.peak_concurrency <= 128


@pytest.mark.parametrize(
    "refusal", [Reply(429), Reply(503), Reply(stop_after=-1)], ids=["429", "503", "reset"]
)
async def test_an_origin_that_refuses_more_than_four_at_once(origin, monkeypatch, refusal):
    monkeypatch.setattr("fetchd.net.retry._FIRST_WAIT_SECONDS", 0.02)
    served, refused = Served(origin, count=200), []

    def limited(request, reply):
        if origin.concurrency <= 4:
            return replace(reply, delay=0.01)
        refused.append(request)
        return refusal

    origin.alter("*", limited)
    await served.arrives()
    assert 0 < len(refused) < 600


def limits_under(throughput_at, monkeypatch):
    """The limit after each reply from a simulated host, which always has requests queueing."""
    now, limiter, limits = [0.0], HostLimiter(128), []
    clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=float, process_time=float)
    monkeypatch.setattr("fetchd.net.limiter.time", clock)
    limiter.answered(0.05)

    async def simulate():
        places = asyncio.Queue()

        async def request():
            while True:
                place = await limiter.enter()
                await places.put(done := asyncio.Event())
                await done.wait()
                limiter.leave(place)

        requests = [asyncio.create_task(request()) for _ in range(200)]
        for _ in range(4000):
            done = await places.get()
            await asyncio.sleep(0)
            now[0] += 1 / throughput_at(places.qsize() + 1)
            limiter.answered(0.01)
            limits.append(limiter.limit)
            done.set()
        for task in requests:
            task.cancel()

    asyncio.run(simulate())
    return limits


def test_concurrency_shrinks_where_more_is_slower(monkeypatch):
    limits = limits_under(lambda open_: 100 * min(open_, 16 / open_), monkeypatch)
    assert sorted(limits[2000:])[1000] <= 8


def test_concurrency_grows_again_when_more_has_become_faster(monkeypatch):
    replies = itertools.count()

    def throughput_at(open_):
        return 100 * min(open_, 16 / open_) if next(replies) < 1500 else 20 * open_

    limits = limits_under(throughput_at, monkeypatch)
    assert min(limits[:1500]) <= 8
    assert max(limits[3000:]) >= HIGH_START


def test_concurrency_is_kept_where_it_makes_no_difference(monkeypatch):
    assert min(limits_under(lambda _: 400, monkeypatch)) >= HIGH_START // 2


@pytest.mark.parametrize(
    "headers", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}], ids=["seconds", "RateLimit"]
)
async def test_all_requests_share_one_pause(origin, monkeypatch, headers):
    monkeypatch.setenv("FETCHD_CONNECTIONS", "2")
    served = Served(origin, count=30)
    origin.delay = 0.01
    origin.fail("*", 429, headers=headers, skip=1, times=1)
    await served.arrives()
    (refused,) = [request for request in origin.log if request.status == 429]
    assert sum(0 < request.time - refused.time < 1 for request in origin.log) < 10
    assert origin.log[0].headers["User-Agent"] == f"fetchd/{fetchd.__version__}"


async def test_pulls_that_fail_alike_wait_for_different_times(origin, monkeypatch):
    monkeypatch.setattr("fetchd.net.retry._FIRST_WAIT_SECONDS", 8)
    served = Served(origin)
    origin.fail("*", 500)

    def give_up(status):
        raise RuntimeError(status.message.partition("Retrying in")[2])

    waits = {str(await served.fails(RuntimeError, on_event=give_up)) for _ in range(10)}
    assert len(waits) > 1


async def test_a_pause_of_hours_is_reported_and_not_waited_out(origin):
    served = Served(origin)
    origin.fail("*", 429, headers={"Retry-After": "7200"})
    assert "7200 s" in str(await served.fails(NetworkError))
    assert len(origin.log) == 1


@pytest.mark.parametrize("status", [408, 429, 500, 503])
async def test_a_failure_is_retried_and_then_raised(origin, status):
    served = Served(origin)
    origin.fail(served.last, status)
    error = await served.fails(NetworkError)
    assert (error.status, error.variable) == (status, "layer2/weight")
    origin.clear_faults()
    origin.fail(served.last, status, times=3)
    await served.arrives()


@contextlib.contextmanager
def python_http_server(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


async def test_an_http_1_0_server_gets_no_burst_of_connections(origin, monkeypatch):
    monkeypatch.setattr("fetchd.net.limiter._ACCEPTED_AFTER_SECONDS", 10)
    head, steps = origin_server._head, []

    def old_head(reply):
        steps.append(-1)
        return head(reply).replace(b"/1.1", b"/1.0", 1)

    monkeypatch.setattr(origin_server, "_head", old_head)
    origin.hook("*", lambda _: steps.append(1))
    origin.delay = 0.02
    await Served(origin, count=30).arrives()
    most_unanswered = max(itertools.accumulate(steps))
    assert 1 < most_unanswered <= 4


async def test_pythons_own_server_with_its_backlog_of_five(origin, tmp_path):
    served = Served(origin, count=200)
    write_files(tmp_path / "site/ckpt", served.files)
    with python_http_server(tmp_path / "site") as url:
        await served.arrives(f"{url}/ckpt")


def test_a_low_limit_of_file_descriptors_is_enough(origin, make_origin, cache_dir):
    cdn = make_origin(delay=0.1)
    served = Served(cdn, count=80, size=MIB + 4, headers=repr_digest)
    origin.delay = 0.1
    origin.redirect("*", lambda request: cdn.url(request.path))
    script = 'ulimit -n 128 && FETCHD_RETRIES=0 exec "$0" -m fetchd pull "$1"'
    command = ["sh", "-c", script, sys.executable, origin.url(served.entry)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert_same_tensors(read_npz(result.stdout.strip()), served.tensors)


async def test_a_rate_limit_covers_all_connections_together(origin, monkeypatch):
    monkeypatch.setenv("FETCHD_LIMIT_RATE", "2MB")
    served, began = Served(origin, count=10, size=120_000), time.monotonic()
    await served.arrives()
    assert time.monotonic() - began > 0.5


@pytest.mark.parametrize("busy", ["thread_time", "process_time", None])
async def test_a_near_host_gets_more_only_while_there_is_time_to_spare(monkeypatch, busy):
    clocks = {"monotonic": time.monotonic, "thread_time": float, "process_time": float}
    clock = SimpleNamespace(**clocks | ({busy: time.monotonic} if busy else {}))
    monkeypatch.setattr("fetchd.net.limiter.time", clock)
    limiter = HostLimiter(128)
    limiter.answered(0.001)
    entering = [asyncio.create_task(limiter.enter()) for _ in range(128)]
    entered, waiting = await asyncio.wait(entering, timeout=0.1 if busy else 5)
    for task in waiting:
        task.cancel()
    assert len(entered) == (LOW_START if busy else 128)


@pytest.mark.parametrize(
    ("is_tls", "seconds", "load", "start"),
    [
        (False, 0.02, 0, HIGH_START),
        (True, 0.05, 1, HIGH_START),
        (True, 0.02, 0, LOW_START),
        (True, 0.05, float("inf"), LOW_START),
    ],
)
async def test_a_far_host_starts_high(is_tls, seconds, load, start):
    limiter = HostLimiter(128, lambda: load, is_tls=is_tls)
    limiter.answered(seconds)
    entering = [asyncio.create_task(limiter.enter()) for _ in range(128)]
    await asyncio.sleep(0)
    assert limiter.active == start
    for task in entering:
        task.cancel()


@contextlib.asynccontextmanager
async def changed_beside_a_big_pull(origin, spoil, requests):
    """Gives a call that must get a cached checkpoint's new version from the big pull's host."""
    url, big = serve(origin, version(1), "small"), Served(origin, count=20)
    async with fetchd.Client() as client:
        await client.pull(url)
        new = retrain(origin, version(1), folder="small")
        fault = spoil("ckpt/layer*")
        task = asyncio.create_task(client.pull(big.url))
        await asyncio.to_thread(origin.wait_until, lambda: fault.hits >= requests)

        async def arrives():
            entry = await asyncio.wait_for(client.pull(url), 10)
            assert not entry.stale
            assert_same_tensors(read_npz(entry.path), new)

        try:
            yield arrives
        finally:
            task.cancel()
            await asyncio.wait([task])


@pytest.mark.parametrize("connections", [1, 8])
async def test_a_pull_that_holds_every_connection_holds_up_no_other(
    origin, monkeypatch, connections
):
    monkeypatch.setenv("FETCHD_CONNECTIONS", str(connections))
    async with changed_beside_a_big_pull(origin, origin.hang, connections) as arrives:
        await arrives()


async def test_a_pause_that_one_pull_earned_does_not_hold_up_anothers_hit(origin):
    url, other = serve(origin, version(1), "small"), Served(origin)
    origin.fail("ckpt/*", 429, headers={"Retry-After": "200"})
    async with fetchd.Client() as client:
        await client.pull(url)
        is_paused = asyncio.Event()
        task = asyncio.create_task(client.pull(other.url, on_event=lambda _: is_paused.set()))
        await is_paused.wait()
        assert not (await asyncio.wait_for(client.pull(url), 10)).stale
    await asyncio.wait([task])


async def test_a_host_that_is_full_of_our_own_requests_is_not_silent(origin, monkeypatch):
    monkeypatch.setenv("FETCHD_CONNECTIONS", "2")
    monkeypatch.setattr("fetchd.net.retry.FIRST_ANSWER_SECONDS", 0.3)
    async with changed_beside_a_big_pull(origin, origin.hang, 2) as arrives:
        refusal = origin.fail("small/*", 503)
        waiting = asyncio.create_task(arrives())
        await asyncio.to_thread(origin.wait_until, lambda: refusal.hits)
        await asyncio.sleep(0.6)
        origin.resume()
        await waiting


async def test_a_blocked_event_loop_is_not_the_origins_silence(origin, monkeypatch):
    monkeypatch.setattr("fetchd.net.retry.FIRST_ANSWER_SECONDS", 0.5)
    await fetchd.pull(url := serve(origin, version(1)))
    loop = asyncio.get_running_loop()
    origin.slow("*", 0.8, times=1)
    origin.hook("*", lambda _: loop.call_soon_threadsafe(time.sleep, 0.7), times=1)
    assert not (await fetchd.pull(url)).stale


async def test_a_free_place_goes_to_the_pull_that_holds_fewest():
    limiter = HostLimiter(2)
    held = [await limiter.enter("big") for _ in range(2)]
    pulls = ("big", "big", "small")
    *bigs, small = (asyncio.create_task(limiter.enter(pull, may_borrow=False)) for pull in pulls)
    await asyncio.sleep(0)
    limiter.leave(held[0])
    await asyncio.wait_for(small, 5)
    assert all(task.cancel() for task in bigs)


async def test_pulls_take_turns_at_a_rate_limit():
    pace, big, small = RateLimiter(1000), asyncio.Event(), asyncio.Event()
    backlog = [asyncio.create_task(pace.spend(big, 100_000)) for _ in range(8)]
    await asyncio.sleep(0)
    await asyncio.wait_for(pace.spend(small, 100), 5)
    assert all(task.cancel() for task in backlog)


@pytest.fixture
def large(origin, monkeypatch):
    """One file of 512 ranges."""
    monkeypatch.setattr("fetchd.download.scheduler._MIN_RANGE_BYTES", MIB // 64)
    return lambda **keywords: Served(origin, "safetensors", count=1, size=8 * MIB, **keywords)


@pytest.mark.parametrize(
    ("setting", "value", "requests"),
    [
        ("CONNECTIONS", 1, range(10)),
        ("LIMIT_RATE", "1GB", range(60)),
        ("RETRIES", 5, range(450, 520)),
    ],
)
async def test_ranges_are_long_where_connections_are_few(
    origin, large, monkeypatch, setting, value, requests
):
    monkeypatch.setenv(f"FETCHD_{setting}", str(value))
    await large(headers=repr_digest).arrives()
    assert len(origin.log) in requests


async def test_a_large_file_takes_little_of_a_stated_quota(origin, large):
    def counted(_, reply):
        left = {"X-RateLimit-Limit": 133, "X-RateLimit-Remaining": 133 - len(origin.log)}
        return replace(reply, headers=reply.headers | left)

    origin.alter("*", counted)
    await large().arrives()
    assert len(origin.log) < 133 / 4


async def test_ranges_are_long_once_an_unstated_quota_has_run_out(origin, large):
    served = large()
    origin.fail("*", 429, headers={"Retry-After": "0.1"}, times=1)
    await served.arrives()
    assert len(origin.log) < 60


async def test_ranges_grow_when_a_host_pushes_back(origin, large, monkeypatch):
    monkeypatch.setenv("FETCHD_CONNECTIONS", "32")
    origin.alter(
        "*", lambda _, r: replace(r, delay=0.02) if origin.concurrency <= 2 else Reply(429)
    )
    await large().arrives()
    assert sum(request.status == 206 for request in origin.log) < 100


@pytest.mark.own_scheme
async def test_a_new_host_for_each_request_leaves_few_connections_open(origin, monkeypatch):
    monkeypatch.setattr("fetchd.net.connections._MAX_IDLE_CONNECTIONS", 4)
    monkeypatch.setattr("fetchd.net.connections._MAX_REMEMBERED_HOSTS", 10)
    resolve, served = socket.getaddrinfo, Served(origin, count=100)
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *rest, **kw: resolve("127.0.0.1", *rest, **kw)
    )
    origin.redirect(
        "*",
        lambda request: f"http://h{id(request)}.localhost:{origin.port}/{request.path}",
        when=lambda request: request.headers["Host"].startswith("127."),
    )
    # The checks that end a pull are then all open at once, and no request follows them.
    origin.alter("*", lambda _, reply: replace(reply, delay=0.5) if reply.status == 304 else None)
    settings = Settings(cache_dir=os.environ["FETCHD_CACHE_DIR"], connections=2)
    async with fetchd.Client(settings=settings) as client:
        assert_same_tensors(read_npz((await client.pull(served.url)).path), served.tensors)
        most = 4 * (1 + int(os.getenv("FETCHD_WORKERS", "0")))  # Each process keeps its own.
        await asyncio.to_thread(origin.wait_until, lambda: len(origin._server._sockets) <= most, 5)
        assert len(client._dispatcher._origins.connections._hosts) < 100


async def test_large_shards_arrive_side_by_side_and_each_in_order(origin, monkeypatch):
    monkeypatch.setattr("fetchd.download.scheduler._LARGE_BYTES", MIB)
    monkeypatch.setattr("fetchd.download.scheduler._MAX_WORTHWHILE_BYTES", 0)
    monkeypatch.setenv("FETCHD_CONNECTIONS", "1")
    await Served(origin, count=3, size=4 * MIB).arrives()
    asked = [(each.headers["Range"], each.path) for each in origin.downloads("ckpt/layer*")]
    assert len(asked) > 3
    assert asked == sorted(asked)


async def test_after_the_header_no_range_waits_for_anothers_reply(origin):
    served, company = Served(origin, "safetensors", size=MIB), []

    def hold_the_first_range(request):
        if origin.log[1:] and request is origin.log[1]:
            origin.wait_until(lambda: company.append(len(origin.log)) or company[-1] > 2, 5)

    origin.hook("*", hold_the_first_range)
    await served.arrives()
    assert company[-1] > 2
    assert origin.bytes_sent() < served.size + 10
