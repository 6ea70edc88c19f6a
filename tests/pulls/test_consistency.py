"""Whatever happens at the origin during a pull, its result is one whole version."""

import contextlib
import gzip
import hashlib
import itertools
import threading
import time
from dataclasses import replace

import pytest

import fetchd
from fetchd.download.downloader import Downloader
from fetchd.events import Status
from tests.support.caching import DAY, HOUR, bodies_sent, outcome_of, pull_expecting, serve, version
from tests.support.checkpoints import deeplearn_files, safetensors_bytes
from tests.support.origin import Reply

pytestmark = pytest.mark.usefixtures("cache_dir")

V1, V2 = version(1), version(2)
LARGE_V1, LARGE_V2 = version(1, elements=300_000), version(2, elements=300_000)


def once_the_others_are_sent(origin, deploy, last="*/c", others=("*/a", "*/b")):
    def hook(_):
        origin.wait_until(lambda: all(any(r.sent for r in origin.requests(g)) for g in others))
        deploy()

    return origin.hook(last, hook, times=1)


@pytest.mark.parametrize(
    "habits",
    [{}, {"etag": None}, {"etag": None, "last_modified": False}],
    ids=["etag", "date", "no validator"],
)
def test_a_deploy_of_an_older_build_is_noticed(make_origin, habits):
    origin = make_origin(**habits)
    url = serve(origin, V1)
    once_the_others_are_sent(origin, lambda: serve(origin, V2, modified=time.time() - DAY))
    pull_expecting(url, V2)


def test_so_it_is_where_neither_a_304_nor_head_states_the_date(make_origin):
    origin = make_origin(etag=None)
    origin.alter("*", lambda _, reply: Reply(304) if reply.status == 304 else None)
    origin.fail("*", 403, when=lambda request: request.method == "HEAD")
    url = serve(origin, V1)
    once_the_others_are_sent(origin, lambda: serve(origin, V2, modified=time.time() - DAY))
    pull_expecting(url, V2)


@pytest.mark.parametrize("new", [version(2, elements=99), {"x": V2["a"]}], ids=["sizes", "names"])
def test_a_deploy_that_leaves_the_old_manifest_wrong_starts_the_pull_over(origin, new):
    def deploy():
        origin.remove("ckpt/c")
        serve(origin, new, modified=time.time() - DAY)

    url = serve(origin, V1)
    once_the_others_are_sent(origin, deploy)
    pull_expecting(url, new)


def test_a_deploy_that_adds_a_main_file_of_higher_rank_is_noticed(origin):
    def deploy(_):
        serve(origin, V2)
        origin.add("ckpt/model.safetensors", safetensors_bytes(version(3)), modified=1e9)

    origin.add("ckpt/model.safetensors", safetensors_bytes(V1))
    origin.hook("ckpt/model.safetensors", deploy, times=1)
    pull_expecting(origin.url("ckpt/"), V2)


def test_a_local_file_that_is_swapped_after_its_digest_passed_is_not_taken(tmp_path, monkeypatch):
    """A packed file is hashed first, and opened again to be unpacked."""
    (path := tmp_path / "m.gz").write_bytes(old := gzip.compress(safetensors_bytes(V1), 0))
    (tmp_path / "new").write_bytes(gzip.compress(safetensors_bytes(V2), 0))
    check_in_place = Downloader.check_in_place

    async def check_then_swap(*arguments):
        span = await check_in_place(*arguments)
        with contextlib.suppress(FileNotFoundError):
            (tmp_path / "new").replace(path)
        return span

    monkeypatch.setattr(Downloader, "check_in_place", check_then_swap)
    with pytest.raises(fetchd.IntegrityError, match="sha256"):
        fetchd.pull_sync(path, sha256=hashlib.sha256(old).hexdigest())


def test_a_deploy_that_only_moves_a_redirect_between_equal_dates_is_noticed(make_origin):
    origin, date, live = make_origin(etag=None), time.time() - HOUR, ["v1"]
    serve(origin, V1, "v1", modified=date)
    serve(origin, V2, "v2", modified=date)
    origin.redirect("latest/*", lambda request: origin.url(request.path.replace("latest", live[0])))
    once_the_others_are_sent(origin, lambda: live.insert(0, "v2"), others=("v1/a", "v1/b"))
    pull_expecting(origin.url("latest/manifest.json"), V2)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_copy_over_a_file_that_is_being_sent_is_noticed(make_origin, ranges):
    origin = make_origin(ranges=ranges)
    old, new = safetensors_bytes(V1), safetensors_bytes(V2)
    url = origin.add("m.safetensors", old)

    def tear(_, reply):
        origin.add("m.safetensors", new, modified=time.time() - DAY)
        return replace(reply, body=old[:1500] + new[1500:])

    origin.alter("*", tear, times=1)
    pull_expecting(url, V2)


def test_a_second_save_under_the_same_date_is_waited_for(make_origin):
    origin, now, events = make_origin(etag=None), time.time(), []
    url = origin.add("m.safetensors", safetensors_bytes(LARGE_V1), modified=now)

    def save_again(_, reply):
        origin.add("m.safetensors", safetensors_bytes(LARGE_V2), modified=now)
        return reply

    origin.alter("*", save_again, times=1)
    pull_expecting(url, LARGE_V2, on_event=events.append)
    assert any(isinstance(each, Status) and "just now" in each.message for each in events)
    assert origin.bytes_sent() < 1.1 * len(origin["m.safetensors"])


def test_a_server_that_dates_every_reply_now_can_be_pulled(make_origin):
    origin = make_origin(etag=None)
    url, data = origin.url("m.safetensors"), safetensors_bytes(LARGE_V1)
    origin.hook("*", lambda _: origin.add("m.safetensors", data, modified=time.time()))
    pull_expecting(url, LARGE_V1)


def as_replicas(origin, count, spoil=lambda _, reply: reply):
    """Each request meets the next replica, and each has its own ETags."""
    origin.conditional, turns, lock = False, itertools.cycle(range(count)), threading.Lock()

    def answer(_, reply):
        with lock:
            replica = next(turns)
        return spoil(replica, replace(reply, headers=reply.headers | {"ETag": f'"r{replica}"'}))

    origin.alter("*", answer)


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("files", [deeplearn_files, lambda each: {"m": safetensors_bytes(each)}])
def test_replicas_with_equal_bytes_and_their_own_etags_can_be_pulled(origin, count, files):
    url = origin.add_all("ckpt", served := files(LARGE_V1)) + next(iter(served))
    as_replicas(origin, count)
    pull_expecting(url, LARGE_V1)
    pull_expecting(url, LARGE_V1)


def test_replicas_with_other_bytes_are_never_mixed(origin, monkeypatch):
    monkeypatch.setattr("fetchd.pulls.build._WAITS_FOR_A_CHANGING_ORIGIN", (0, 0))
    url, other = origin.add("m", safetensors_bytes(LARGE_V1)), safetensors_bytes(LARGE_V2)

    def spoil(replica, reply):
        body = other[reply.offset : reply.offset + len(reply.body)]
        return replace(reply, body=body) if replica else reply

    as_replicas(origin, 2, spoil)
    with pytest.raises(fetchd.IntegrityError, match="keeps changing"):
        fetchd.pull_sync(url)


def test_the_check_costs_one_request_for_each_file_and_no_body(origin):
    pull_expecting(serve(origin, V1), V1)
    assert sorted(request.status for request in origin.log) == [200] * 3 + [206] + [304] * 4


def test_links_that_work_once_are_not_taken_for_new_files(origin, make_origin):
    storage, numbers, used = make_origin(last_modified=False), itertools.count(), set()
    data = safetensors_bytes(LARGE_V1)

    def serve_once(request):
        if request.path in used:
            return Reply(403)
        used.add(request.path)
        return storage.add(request.path, data)

    storage.hook("*", serve_once)
    origin.redirect("m", lambda _: storage.url(f"once/{next(numbers)}"))
    pull_expecting(origin.url("m"), LARGE_V1)
    assert len({request.path for request in storage.log if request.status == 403}) == 1
    storage.reset_log()
    assert outcome_of(origin.url("m")) == "up to date"
    assert not bodies_sent(storage)
