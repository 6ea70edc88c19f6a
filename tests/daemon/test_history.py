from fetchd.config import Watch
from fetchd.daemon import history
from fetchd.remote.messages import MAX_REPORTED_GLOBS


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


async def test_only_the_same_request_mends_a_failure(daemon, origin, source):
    many = [f"absent{number:02}" for number in range(MAX_REPORTED_GLOBS)]
    await daemon.post_pull(source, sha256="0" * 64)
    await daemon.post_pull(source, exclude=[*many, "*"])
    await daemon.pull(source, exclude=[*many, "other"])
    origin.fail("*", 403)
    await daemon.post_pull(f"{source}?version=1")
    origin.clear_faults()
    await daemon.pull(f"{source}?version=2")
    await daemon.pull(source)
    origin.fail("*", 503)
    await daemon.pull(source)
    await daemon.pull(source, offline=True)  # It says nothing of the origin.

    pulls = (await daemon.json("/v1/pulls"))["pulls"]
    wrong = [pull for pull in pulls if pull["error"] or pull["outcome"] == "stale"]
    assert [pull["is_mended"] for pull in wrong] == [False] * 4


async def test_long_globs_are_not_kept(daemon, source):
    await daemon.pull(source, exclude=["x" * 100_000])
    assert len((await daemon.ask("GET", "/v1/pulls")).data) < 2000


async def test_a_watch_whose_copy_was_cut_short_is_not_fresh(make_daemon, source):
    daemon = await make_daemon(watch=(Watch(source),))
    watch = await daemon.until_listed("watches", lambda watch: watch["state"] == "fresh")
    path = daemon.service.cache.by_id(watch["checkpoint"]).path
    path.chmod(0o600)
    path.write_bytes(b"")
    [watch] = (await daemon.json("/v1/pulls"))["watches"]
    assert watch["state"] == "missing"
