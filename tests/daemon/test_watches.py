import asyncio
import logging
import time

import safetensors.numpy

import fetchd
from fetchd.config import Watch
from fetchd.runtime.pauses import pause_seconds
from tests.support.checkpoints import random_tensors


async def test_a_watch_is_pulled_pinned_and_follows_its_origin(make_daemon, origin, source):
    daemon = await make_daemon(watch=(Watch(source, interval=0.05),))
    first = (await daemon.until_listed("watches", lambda watch: watch["checkpoint"]))["checkpoint"]
    assert (await daemon.json(f"/v1/checkpoints/{first}"))["pinned"]

    retrained = random_tensors({"bias": (8,)}, seed=1)["bias"].tobytes()
    origin.add("ckpt/dense_bias", retrained, modified=time.time() - 60)
    watch = await daemon.until_listed("watches", lambda watch: watch["checkpoint"] != first)
    path = f"/v1/checkpoints/{watch['checkpoint']}"
    assert (await daemon.get(f"{path}/tensors/dense%2Fbias")).data == retrained
    assert (await daemon.json(path))["pinned"]


async def test_a_failing_watch_shows_and_keeps_the_last_good_copy(make_daemon, origin, source):
    cached = await (await make_daemon()).pull(source)
    origin.fail("*", 500)
    daemon = await make_daemon(watch=(Watch(source, interval=0.05),))
    watch = await daemon.until_listed("watches", lambda watch: watch["failures"] > 1)
    assert (watch["error"]["code"], watch["checkpoint"]) == ("network", cached["id"])
    assert b"fetchd_watches_failing 1.0" in (await daemon.get("/metrics")).data
    served = await daemon.pull(source)
    assert (served["id"], served["stale"], served["pinned"]) == (cached["id"], True, True)

    origin.clear_faults()
    watch = await daemon.until_listed("watches", lambda watch: not watch["failures"])
    assert watch["error"] is None


async def test_a_watch_is_not_fresh_while_its_origin_hangs(
    make_daemon, origin, source, monkeypatch
):
    monkeypatch.setattr("fetchd.daemon.jobs.SILENCE_SECONDS", 0.5)
    daemon = await make_daemon(watch=(Watch(source, interval=0.05),))
    await daemon.until_listed("watches", lambda watch: watch["state"] == "fresh")
    origin.hang()
    watch = await daemon.until_listed("watches", lambda watch: watch["state"] == "waiting")
    assert "Nothing has come from the origin" in watch["message"]
    origin.resume()
    watch = await daemon.until_listed("watches", lambda watch: watch["state"] == "fresh")
    assert watch["message"] is None


async def test_a_watch_whose_copy_was_removed_says_so(make_daemon, source, run_cli):
    daemon = await make_daemon(watch=(Watch(source),))
    fresh = await daemon.until_listed("watches", lambda watch: watch["state"] == "fresh")
    await daemon.ask("DELETE", f"/v1/checkpoints/{fresh['checkpoint']}")
    [watch] = (await daemon.json("/v1/pulls"))["watches"]
    assert (watch["state"], watch["checkpoint"]) == ("missing", None)
    listed = (await asyncio.to_thread(run_cli, "ps", "--socket", daemon.socket)).stdout
    assert "missing" in listed
    assert "removed" in listed


def test_pauses_have_jitter_and_back_off_to_a_bound():
    for interval, failures, usual in [(60, 0, 60), (60, 1, 10), (60, 3, 40), (60, 9999, 900)]:
        pauses = {pause_seconds(interval, failures) for _ in range(20)}
        assert len(pauses) > 1
        assert all(0.9 * usual <= pause <= 1.1 * usual for pause in pauses)


async def test_a_watch_of_a_published_source_takes_patches(make_daemon, origin, tmp_path):
    weights, folder = random_tensors({"w": (100_000,)}), tmp_path / "published"
    await fetchd.publish(weights, folder, cache_dir=tmp_path / "own")
    daemon = await make_daemon(watch=(Watch(origin.add_all("run", folder), interval=0.05),))
    first = (await daemon.until_listed("watches", lambda watch: watch["checkpoint"]))["checkpoint"]

    weights["w"][7] += 1
    await fetchd.publish(weights, folder, cache_dir=tmp_path / "own")
    origin.reset_log()
    origin.add_all("run/blobs", folder / "blobs")
    origin.add("run/manifest.json", folder / "manifest.json")
    watch = await daemon.until_listed("watches", lambda watch: watch["checkpoint"] != first)
    served = await daemon.get(f"/v1/checkpoints/{watch['checkpoint']}/tensors/w")
    assert served.data == weights["w"].tobytes()
    assert origin.bytes_sent("run/blobs/*") < 1000


async def test_a_watch_keeps_three_versions_and_its_idle_checks_leave_no_trace(
    make_daemon, origin, caplog
):
    def deploy(seed):
        data = safetensors.numpy.save(random_tensors({"w": (8,)}, seed=seed))
        return origin.add("w.safetensors", data, modified=time.time() - 60 + seed)

    caplog.set_level(logging.INFO)
    daemon, seen = await make_daemon(watch=(Watch(deploy(0), interval=0.02),)), [None]
    for seed in range(6):
        deploy(seed)
        watch = await daemon.until_listed("watches", lambda watch: watch["checkpoint"] not in seen)
        seen.append(watch["checkpoint"])
    for _ in range(3):
        last = watch["checked_at"]
        watch = await daemon.until_listed("watches", lambda w, last=last: w["checked_at"] != last)
    kept = [(await daemon.get(f"/v1/checkpoints/{each}")).status == 200 for each in seen[1:]]
    assert kept == [False] * 3 + [True] * 3
    jobs = (await daemon.json("/v1/pulls"))["pulls"]
    assert [job["outcome"] for job in jobs if job["state"] == "done"] == ["downloaded"] * 6
    assert (caplog.text.count(": downloaded after"), caplog.text.count("up to date")) == (6, 0)
