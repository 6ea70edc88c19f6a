from fetchd.config import Watch
from fetchd.daemon import history


async def test_a_watch_leaves_its_last_failure_and_says_when_that_is_over(
    make_daemon, origin, source
):
    await (await make_daemon()).pull(source)
    origin.fail("*", 500)
    daemon = await make_daemon(watch=(Watch(source, interval=0.01),))
    await daemon.post_pull(source, include=["absent"])
    await daemon.until_listed("watches", lambda watch: watch["failures"] > 3)
    origin.clear_faults()
    await daemon.until_listed("watches", lambda watch: watch["state"] == "fresh")

    ended = [pull for pull in (await daemon.json("/v1/pulls"))["pulls"] if pull["ended_at"]]
    seen = [(p["state"], p["is_check"], p["is_mended"], p["choice"]["include"]) for p in ended]
    assert sorted(seen) == [("failed", False, False, ["absent"]), ("failed", True, True, [])]


async def test_failed_and_stale_pulls_outlast_the_rest(daemon, origin, source, monkeypatch):
    monkeypatch.setattr(history, "MAX_RECENT", 2)
    monkeypatch.setattr(history, "MAX_OLDER_FAILURES", 2)
    for name in ("forgotten.npz", "absent.npz"):
        await daemon.post_pull(origin.url(name))
    checkpoint = (await daemon.pull(source))["id"]
    origin.fail("*", 503)
    await daemon.pull(source)
    for _ in range(4):
        await daemon.pull(checkpoint)

    *recent, stale, failed = (await daemon.json("/v1/pulls"))["pulls"]
    assert [pull["outcome"] for pull in recent] == ["up to date"] * 2
    assert stale["outcome"] == "stale"
    assert "503" in stale["warnings"][-1]
    assert (failed["state"], failed["url"]) == ("failed", origin.url("absent.npz"))
    assert failed["submitted_at"] <= failed["ended_at"] <= stale["ended_at"]
