"""One count of bytes that never passes its total, and a word on why it stands still."""

import threading

import pytest

from fetchd.events import Finished, Progress, Status
from fetchd.net.digests import DigestCheck
from tests.support.pulls import MIB, Served, repr_digest


@pytest.fixture
def events(monkeypatch, cache_dir):
    monkeypatch.setattr("fetchd.download.writer._TICK_SECONDS", 0.005)
    return []


def of_kind(kind, events):
    return [event for event in events if isinstance(event, kind)]


@pytest.mark.parametrize("kind", ["shards", "deflated", "scanned"])
@pytest.mark.parametrize("habits", [{}, {"ranges": False}, {"gzip": True}], ids=str)
async def test_a_retry_is_told_and_its_bytes_are_counted_once(make_origin, events, kind, habits):
    origin = make_origin(total_rate=20e6, **habits)
    served = Served(origin, kind, size=300_000)
    origin.cut(served.last, at=200_000, times=1)
    await served.arrives(on_event=events.append)
    progress = of_kind(Progress, events)
    counts = [event.completed_bytes for event in progress]
    assert counts == sorted(counts)
    assert all(each.completed_bytes <= (each.total_bytes or served.size) for each in progress)
    assert progress[-1].completed_bytes == progress[-1].total_bytes
    assert "retrying" in [event.state for event in of_kind(Status, events)]
    assert isinstance(events[-1], Finished)


@pytest.mark.parametrize("kind", ["shards", "scanned"])
async def test_a_small_file_without_ranges_shows_progress_as_it_comes(make_origin, events, kind):
    # A worker reports four times a second.
    served = Served(make_origin(ranges=False, rate=6e5), kind, count=1, size=MIB)
    await served.arrives(on_event=events.append)
    progress = of_kind(Progress, events)
    assert len([each for each in progress if 0 < each.completed_bytes < MIB]) >= 3
    assert progress[-1].completed_bytes == progress[-1].total_bytes


async def test_an_unknown_length_has_no_total_until_its_end(make_origin, events):
    served = Served(make_origin(ranges=False, chunked=True, rate=4e6), "scanned", size=200_000)
    await served.arrives(on_event=events.append)
    assert {event.total_bytes for event in of_kind(Progress, events)} == {None, served.size}


async def test_a_slow_hash_is_told_and_does_not_block_the_loop(origin, events, monkeypatch):
    """The hasher waits for the loop to hear of it, which it never would if they shared a thread."""
    served = Served(origin, count=1, size=2 * MIB, headers=repr_digest)
    update = DigestCheck.update

    def update_once_told(check, chunk):
        if len(chunk) > 1000:
            assert threading.current_thread() is not threading.main_thread()
            origin.wait_until(lambda: of_kind(Status, events), 10)
        update(check, chunk)

    monkeypatch.setattr(DigestCheck, "update", update_once_told)
    await served.arrives(on_event=events.append)
    assert [event.state for event in of_kind(Status, events)] == ["verifying"]
