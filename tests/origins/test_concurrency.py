"""An origin gets as many requests at once as do it good, over connections that are kept."""

import asyncio
import contextlib
import functools
import http.server
import itertools
import subprocess
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import fetchd
from fetchd import NetworkError
from fetchd.origins.gate import HIGH_START, LOW_START, Gate
from tests.support import origin_server
from tests.support.checkpoints import assert_same_tensors, read_npz, write_files
from tests.support.origin import Reply
from tests.support.pulls import MIB, Served, repr_digest


async def test_connections_are_reused_within_and_between_pulls(origin, monkeypatch):
    monkeypatch.setenv("FETCHD_CONNECTIONS", "4")
    served = Served(origin, count=100)
    async with fetchd.Client() as client:
        await client.pull(served.url)
        await client.pull(served.url)
    assert len(origin.log) > 200
    assert origin.connections <= 4


async def test_concurrency_starts_high_and_grows_while_it_pays(origin):
    served = Served(origin, count=700)
    origin.delay = 0.15
    await served.arrives()
    assert HIGH_START < origin.peak_concurrency <= 128


@pytest.mark.parametrize(
    "refusal", [Reply(429), Reply(503), Reply(stop_after=-1)], ids=["429", "503", "reset"]
)
async def test_an_origin_that_refuses_more_than_four_at_once(origin, monkeypatch, refusal):
    monkeypatch.setattr("fetchd.origins.retrying._FIRST_WAIT_SECONDS", 0.02)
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
    now, gate, limits = [0.0], Gate(128), []
    clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=float, process_time=float)
    monkeypatch.setattr("fetchd.origins.gate.time", clock)
    gate.answered(0.05)

    async def simulate():
        places = asyncio.Queue()

        async def request():
            while True:
                await gate.enter()
                await places.put(done := asyncio.Event())
                await done.wait()
                gate.leave()

        requests = [asyncio.create_task(request()) for _ in range(200)]
        for _ in range(4000):
            done = await places.get()
            await asyncio.sleep(0)
            now[0] += 1 / throughput_at(places.qsize() + 1)
            gate.answered(0.01)
            limits.append(gate.limit)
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
    monkeypatch.setattr("fetchd.origins.retrying._FIRST_WAIT_SECONDS", 8)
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
    monkeypatch.setattr("fetchd.origins.pacing._ACCEPTED_AFTER_SECONDS", 10)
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
    monkeypatch.setattr("fetchd.origins.gate.time", clock)
    gate = Gate(128)
    gate.answered(0.001)
    entering = [asyncio.create_task(gate.enter()) for _ in range(128)]
    entered, waiting = await asyncio.wait(entering, timeout=0.1 if busy else 5)
    for task in waiting:
        task.cancel()
    assert len(entered) == (LOW_START if busy else 128)


@pytest.mark.parametrize(("is_tls", "start"), [(False, HIGH_START), (True, LOW_START)])
def test_a_far_host_starts_high_unless_connections_are_costly(is_tls, start):
    gate = Gate(128, is_tls=is_tls)
    gate.answered(0.05)
    assert gate.limit == start
