import asyncio
import json
import logging
import time

import pytest
from msgspec.structs import replace

from fetchd.config import Credential
from fetchd.daemon import jobs
from fetchd.events import Notice, Status
from tests.support.caching import retrain, serve, version
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    read_npz,
    safetensors_bytes,
)
from tests.support.daemon import AUTHORIZED, eventually
from tests.support.pulls import MIB, Served

STREAMING = AUTHORIZED | {"Accept": "application/x-ndjson"}


async def followers(daemon, count):
    async def probe():
        unfinished = daemon.service.jobs._unfinished.values()
        return sum(len(each.followers) for each in unfinished) == count

    await eventually(probe)


async def test_a_pull_answers_with_the_checkpoint(daemon, source, tensors):
    checkpoint = await daemon.pull(source)
    assert checkpoint["tensors"]["z/big"] == {"dtype": "float32", "shape": [300, 500]}
    assert_same_tensors(read_npz(checkpoint["path"]), tensors)
    assert (await daemon.pull(checkpoint["id"]))["path"] == checkpoint["path"]


async def test_32_callers_cost_one_download_and_one_may_hang_up(daemon, origin, source, tensors):
    origin.hang("ckpt/z_big")
    first = asyncio.create_task(daemon.pull(source))
    await followers(daemon, 1)
    others = asyncio.gather(*(daemon.pull(source) for _ in range(31)))
    await followers(daemon, 32)
    first.cancel()
    await asyncio.wait([first])
    origin.resume()
    assert len({checkpoint["id"] for checkpoint in await others}) == 1
    assert origin.bytes_sent("ckpt/z_big") == tensors["z/big"].nbytes
    outcomes = [pull["outcome"] for pull in (await daemon.json("/v1/pulls"))["pulls"]]
    assert outcomes == ["up to date", "downloaded"]


async def test_a_caller_without_headers_does_not_join_one_with_them(daemon, origin, source):
    origin.hang("ckpt/z_big")
    origin.required_headers = {"X-Key": "made-up"}
    await daemon.pull(source, headers={"X-Key": "made-up"}, wait=False)

    async def is_downloading():
        return origin.requests("ckpt/z_big")

    await eventually(is_downloading)  # Or the other may be refused before it is seen to wait.
    anonymous = asyncio.create_task(daemon.post_pull(source))
    await followers(daemon, 1)
    origin.resume()
    assert (await (await anonymous).json())["code"] == "auth"


@pytest.mark.parametrize(
    ("fault", "status", "code"),
    [(404, 404, "not-found"), (403, 502, "auth"), (500, 502, "network")],
)
async def test_an_origins_failure_is_a_problem(daemon, origin, source, fault, status, code):
    origin.fail("ckpt/dense_bias", fault)
    response = await daemon.post_pull(source)
    problem = await response.json()
    assert (response.status, response.content_type) == (status, "application/problem+json")
    assert (problem["status"], problem["code"], problem["origin_status"]) == (status, code, fault)
    assert problem["variable"] == "dense/bias"


async def test_progress_streams_and_ends_with_the_checkpoint(daemon, source):
    response = await daemon.ask("POST", "/v1/pulls", json={"url": source}, headers=STREAMING)
    *events, finished, checkpoint = map(json.loads, response.data.splitlines())
    assert "progress" in {event["event"] for event in events}
    assert (finished["event"], finished["outcome"]) == ("finished", "downloaded")
    assert (checkpoint["event"], checkpoint["id"]) == ("checkpoint", finished["id"])


async def test_a_silent_pull_beats_and_a_late_failure_is_the_last_line(
    daemon, origin, source, monkeypatch
):
    monkeypatch.setattr(jobs, "HEARTBEAT_SECONDS", 0.01)
    origin.hang("*")
    async with daemon.open("POST", "/v1/pulls", json={"url": source}, headers=STREAMING) as reply:
        assert json.loads(await reply.content.readline())["event"] == "progress"
        origin.stop()
        last = json.loads((await reply.content.read()).splitlines()[-1])
    assert (reply.status, last["event"], last["code"]) == (200, "error", "network")


async def test_a_background_pull_is_listed_and_can_be_cancelled(daemon, origin, source):
    origin.hang("ckpt/z_big")
    accepted = await daemon.post_pull(source, wait=False)
    name = (await accepted.json())["id"]
    waiter = asyncio.create_task(daemon.post_pull(source))
    await followers(daemon, 1)
    await daemon.until_listed("pulls", lambda pull: pull["state"] == "running")
    cancelled = await daemon.ask("DELETE", f"/v1/pulls/{name}")
    assert (accepted.status, cancelled.status, (await waiter).status) == (202, 204, 409)
    assert (await daemon.json("/v1/pulls"))["pulls"][0]["state"] == "cancelled"
    assert (await daemon.ask("DELETE", "/v1/pulls/other")).status == 404


async def test_pulls_queue_up_to_a_limit_and_hits_go_first(
    make_daemon, origin, source, tensors, monkeypatch
):
    monkeypatch.setattr(jobs, "MAX_RUNNING", 1)
    monkeypatch.setattr(jobs, "MAX_UNFINISHED", 3)
    daemon = await make_daemon()
    cached = await daemon.pull(source)
    slow = [origin.add_all(f"slow{n}", deeplearn_files(tensors)) for n in range(4)]
    origin.hang("slow*")
    for url in slow[:2]:
        await daemon.pull(url, wait=False)
    assert (await daemon.pull(cached["id"]))["id"] == cached["id"]
    await daemon.pull(slow[2], wait=False)
    refused = await daemon.post_pull(slow[3])
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    states = [pull["state"] for pull in (await daemon.json("/v1/pulls"))["pulls"]]
    assert states[:3] == ["running", "queued", "queued"]
    origin.resume()
    assert (await daemon.pull(slow[2]))["tensor_count"] == 4


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b"", 400, "JSON"),
        (b'{"url": 1}', 400, "$.url"),
        (b'{"url": "\xff"}', 400, "JSON"),
        (b'{"url": "000000000000", "inclde": []}', 400, "inclde"),
        (b'{"url": "000000000000", "sha256": "x"}', 400, "64 hexadecimal"),
        (b'\xef\xbb\xbf{"url": "000000000000"}', 404, "not in the cache"),
        pytest.param(b" " * (2**20 + 1), 413, "1,048,576", id="large"),
    ],
)
async def test_a_bad_body_is_refused_plainly(daemon, body, status, said):
    async def chunks():
        yield body

    response = await daemon.ask("POST", "/v1/pulls", data=chunks())
    assert response.status == status
    assert said in (await response.json())["detail"]


async def test_a_pull_is_one_log_line_and_a_metric_without_secrets(daemon, origin, source, caplog):
    caplog.set_level(logging.INFO, "fetchd.daemon")
    secrets = {"headers": {"X-Key": "made-up-secret"}}
    await daemon.pull(f"{source}manifest.json?token=made-up-secret", **secrets)
    failed = await daemon.post_pull(origin.url("absent.npz") + "?token=made-up-secret", **secrets)
    lines = [record.message for record in caplog.records if record.name == "fetchd.daemon"]
    assert len(lines) == 2
    assert ": downloaded after" in lines[0]
    assert ": not-found after" in lines[1]
    pages = [(await daemon.get(path)).data for path in ("/metrics", "/v1/pulls", "/v1/checkpoints")]
    assert b"made-up-secret" not in b"".join([*pages, failed.data, caplog.text.encode()])
    for sample in (
        'pulls_total{outcome="downloaded"} 1.0',
        'pulls_total{outcome="not-found"} 1.0',
        "pull_duration_seconds_count 2.0",
        "checkpoints 1.0",
        'http_responses_total{status="404"} 1.0',
    ):
        assert f"fetchd_{sample}\n" in pages[0].decode()


async def test_a_call_made_after_a_change_gets_the_new_version(daemon, origin):
    await daemon.pull(url := origin.add("m.safetensors", safetensors_bytes(version(1))))
    not_modified, new = origin.hang(times=1), version(2)
    await daemon.pull(url, wait=False)
    await asyncio.to_thread(origin.wait_until, lambda: not_modified.hits)
    origin.add("m.safetensors", safetensors_bytes(new), modified=time.time() - 60)
    detached = await daemon.pull(url, wait=False)
    late = asyncio.create_task(daemon.pull(url))
    await followers(daemon, 1)
    origin.resume()
    assert_same_tensors(read_npz((await late)["path"]), new)
    listed = await daemon.until_listed("pulls", lambda pull: pull["id"] == detached["id"])
    assert listed["checkpoint"] == (await late)["id"]


async def test_a_call_made_after_a_reload_goes_by_the_new_settings(daemon, origin, source):
    origin.required_headers = {"X-Key": "made-up"}
    plain, credentials = daemon.service.settings, (Credential(source, origin.required_headers),)
    await daemon.service.reload(lambda: replace(plain, credentials=credentials))
    origin.hang("ckpt/z_big")
    await daemon.pull(source, wait=False)
    await asyncio.to_thread(origin.wait_until, lambda: origin.requests("ckpt/z_big"))
    await daemon.service.reload(lambda: plain)
    late = asyncio.create_task(daemon.post_pull(source))
    await followers(daemon, 1)
    origin.resume()
    assert (await (await late).json())["code"] == "auth"


def test_a_follower_who_falls_behind_loses_no_warning():
    follower, warning = jobs.Follower(), Notice("url", "Mind this.")
    for event in [warning, *(Status("url", "retrying", str(n)) for n in range(1000))]:
        follower.on_event(event)
    assert (follower.unread[0], len(follower.unread)) == (warning, jobs.MAX_UNREAD_EVENTS)


async def test_a_revalidation_and_a_small_pull_need_no_turn(make_daemon, origin, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_RUNNING", 1)
    monkeypatch.setattr(jobs, "MAX_TRIALS", 1)
    monkeypatch.setattr(jobs, "TRIAL_SECONDS", 0.05)
    daemon = await make_daemon()
    await daemon.pull(url := serve(origin, version(1)))
    origin.hang("slow*")
    for name in ("slow0", "slow1", "slow2"):
        await daemon.pull(serve(origin, version(1), name), wait=False)
    await asyncio.to_thread(origin.wait_until, lambda: origin.requests("slow2/*"))
    new = retrain(origin, version(1))
    async with asyncio.timeout(10):
        assert_same_tensors(read_npz((await daemon.pull(url))["path"]), new)
        await daemon.pull(serve(origin, new, "small"))


async def test_a_large_pull_waits_for_its_turn(make_daemon, origin, make_origin, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_RUNNING", 1)
    monkeypatch.setattr(jobs, "SMALL_BYTES", MIB)
    daemon, other = await make_daemon(), make_origin()
    origin.hang()
    await daemon.pull(serve(origin, version(1)), wait=False)
    large = Served(other, count=1, size=2 * MIB)
    other.drip(large.last, MIB)
    waiter = asyncio.create_task(daemon.pull(large.url))
    await asyncio.to_thread(other.wait_until, lambda: other.requests(large.last))
    await asyncio.to_thread(other.wait_until, lambda: not other.concurrency)
    assert other.bytes_sent() < large.size
    other.resume()
    origin.resume()
    assert_same_tensors(read_npz((await waiter)["path"]), large.tensors)
