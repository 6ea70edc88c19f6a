"""`diff`, and `describe` with statistics: finds the weights to read, and no more than it must."""

import dataclasses
import glob
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from fetchd.api.dispatch import Call
from fetchd.api.keywords import without_lock
from fetchd.api.loads import Loads
from fetchd.errors import NotFoundError, UsageError
from fetchd.model.description import Description, NeedsDownloadError
from fetchd.model.difference import Difference, difference_of, names_to_read
from fetchd.model.entry import Entry
from fetchd.model.local import Weights
from fetchd.model.request import Selection
from fetchd.origins.source import parse_source, source_for
from fetchd.pulls.describe import describe_weights
from fetchd.pulls.lockfile import LockFile
from fetchd.runtime.threads import in_thread, off_loop, run_all

T = TypeVar("T")

MAX_BINS = 1000
_WORTH_A_SELECTION = 0.9  # If more is needed, take it all: any later call can use that entry.
_MAX_SELECTION_BYTES = 900_000  # A daemon takes requests of up to 1 MiB.


@dataclasses.dataclass(frozen=True)
class _Side:
    """Weights at hand, with the description of all that was asked for, which may be more."""

    weights: Weights
    description: Description


class _MovedOnError(Exception):
    """A source changed between the look at its headers and the download of some of its tensors."""


async def describe_with_stats(loads: Loads, call: Call, bins: int) -> Description:
    if not 0 <= bins <= MAX_BINS:
        raise UsageError(f"bins must be from 0 to {MAX_BINS:,}, not {bins!r}.")

    async def measured(side: _Side) -> Description:
        from fetchd.analysis.stats import measure

        return replace(side.description, stats=await measure(side.weights, bins))

    return await _using(loads, call, None, [], measured)


async def diff(loads: Loads, first: Call, second: Call) -> Difference:
    await off_loop(_check_keywords, loads, first, second)
    first, second = await off_loop(_sparing_own_files, loads, [first, second])
    try:
        return await _diff(loads, (first, second))
    except NotFoundError:
        if first.request.selection.is_everything:
            raise
    return await _diff_of_uneven_selection(loads, (first, second))


async def _diff_of_uneven_selection(loads: Loads, calls: tuple[Call, Call]) -> Difference:
    """A pull refuses a glob that matches nothing. Here it need match in only one of the two."""
    selection = calls[0].request.selection
    a, b = await run_all(loads.dispatcher.describe(_selecting(c, Selection())) for c in calls)

    def sort_out() -> tuple[Difference, Selection | None]:
        names = selection.choose(list(a.tensors | b.tensors), f"{a.source} or {b.source}")
        added, removed = ([name for name in names if name not in x.tensors] for x in (a, b))
        found = Difference(a.source, b.source, added, removed, {}, 0, a.stale or b.stale)
        shared = (name for name in names if name in a.tensors and name in b.tensors)
        include = tuple(map(glob.escape, shared))
        return found, Selection(include) if include else None

    by_names, of_both = await in_thread(sort_out)
    if not of_both:
        return by_names
    found = await _diff(loads, (_selecting(calls[0], of_both), _selecting(calls[1], of_both)))
    return replace(found, added=by_names.added, removed=by_names.removed)


def _selecting(call: Call, selection: Selection) -> Call:
    return call.asking(include=selection.include, exclude=selection.exclude)


async def _diff(loads: Loads, calls: tuple[Call, Call]) -> Difference:
    if all([await loads.maybe_local(call) for call in calls]):
        return await _compare(loads, calls, [None, None], [])
    a, b = looks = await run_all(_maybe_look(loads, call) for call in calls)
    if a and b:
        if not (names := await in_thread(lambda: names_to_read(a, b))):
            return await in_thread(lambda: difference_of(a, b, {}))
        try:
            return await _compare(loads, calls, looks, names)
        except _MovedOnError:
            pass
    return await _compare(loads, calls, [None, None], [])


def _check_keywords(loads: Loads, *calls: Call) -> None:
    if calls[0].request.sha256:
        raise UsageError("sha256 pins one source, and diff takes two. Give a lock file.")
    sources = (source_for(call.request.cleaned(), loads.settings) for call in calls)
    hosts = {
        source.kind if source.has_revisions else urlsplit(source.url)[:2]
        for source in sources
        if not (source.is_local or source.is_id)
    }
    if calls[0].request.headers and len(hosts) > 1:
        raise UsageError(
            "The headers would go to the hosts of both sources. Pull the one that needs them, "
            "and give diff its id."
        )


def _sparing_own_files(loads: Loads, calls: list[Call]) -> list[Call]:
    """A locked model can be compared with a local one, such as its fine-tune, that is not."""
    if not (path := calls[0].lock(loads.settings.lock)):
        return calls
    lock_file, sources = LockFile(path), [parse_source(call.request.url) for call in calls]
    if not any(map(lock_file.find, sources)):
        return calls
    return [
        dataclasses.replace(call, request=without_lock(call.request))
        if source.is_local and not lock_file.find(source)
        else call
        for call, source in zip(calls, sources, strict=True)
    ]


async def _maybe_look(loads: Loads, call: Call) -> Description | None:
    """None if the look would take a download, which is then better kept."""
    try:
        return await loads.dispatcher.describe(call, for_digests=True)
    except NeedsDownloadError:
        return None


async def _compare(
    loads: Loads, calls: tuple[Call, Call], looks: list[Description | None], names: list[str]
) -> Difference:
    """One after the other, so that the second pull can reuse what the first has brought."""

    async def compare_with(a: _Side) -> Difference:
        return await _using(loads, calls[1], looks[1], names, lambda b: _difference(a, b))

    return await _using(loads, calls[0], looks[0], names, compare_with)


async def _difference(a: _Side, b: _Side) -> Difference:
    from fetchd.analysis.compare import compare

    def to_read() -> list[str]:
        ours, theirs = a.weights, b.weights
        if isinstance(ours, Entry) and isinstance(theirs, Entry) and ours.id == theirs.id:
            return []
        names = names_to_read(a.description, b.description)
        parts = (x.weights for x in (a, b) if len(x.weights.stored) < len(x.description.tensors))
        if not all(part.tensors.keys() >= set(names) for part in parts):
            raise _MovedOnError
        return names

    tallies = await compare(a.weights, b.weights, await in_thread(to_read))
    return await in_thread(lambda: difference_of(a.description, b.description, tallies))


async def _using(
    loads: Loads,
    call: Call,
    look: Description | None,
    names: list[str],
    use: Callable[[_Side], Awaitable[T]],
) -> T:
    """After a `look`, only the tensors in `names` need be fetched."""
    narrowed = await in_thread(lambda: _maybe_narrowed(loads, call, look, names)) if look else None

    def side_of(weights: Weights) -> _Side:
        found = describe_weights(weights)
        if not (look and narrowed):
            return _Side(weights, found)
        if not _is_part_of(found, look):
            raise _MovedOnError
        return _Side(weights, replace(look, stale=look.stale or found.stale))

    async def use_weights(weights: Weights) -> T:
        return await use(await in_thread(lambda: side_of(weights)))

    return await loads.copying(narrowed or call, use_weights)


def _maybe_narrowed(loads: Loads, call: Call, look: Description, names: list[str]) -> Call | None:
    """Only a commit, or a digest of each file, can show that a part is of the version looked at."""
    request, needed = call.request, set(names)
    if source_for(request.cleaned(), loads.settings).is_id:  # All of it is here.
        return None
    sizes = {name: tensor.nbytes for name, tensor in look.tensors.items()}
    if sum(map(sizes.__getitem__, needed)) > _WORTH_A_SELECTION * sum(sizes.values()):
        return None
    digests = [file.sha256 for file in look.files.values() if not file.is_side]
    if not (look.commit or (digests and all(digests))):
        return None
    if 2 * len(needed) <= len(sizes):
        request = replace(request, include=tuple(map(glob.escape, names)))
    else:
        others = (glob.escape(name) for name in sizes if name not in needed)
        request = replace(request, exclude=(*request.exclude, *others))
    length = sum(len(each.encode()) + 3 for each in (*request.include, *request.exclude))
    is_too_long = loads.settings.daemon and length > _MAX_SELECTION_BYTES
    return None if is_too_long else dataclasses.replace(call, request=request)


def _is_part_of(part: Description, whole: Description) -> bool:
    if any(whole.tensors.get(name) != tensor for name, tensor in part.tensors.items()):
        return False
    if part.commit and part.commit == whole.commit:
        return True
    files = [(file, whole.files.get(path)) for path, file in part.files.items() if not file.is_side]
    return all(file.sha256 and seen and file.sha256 == seen.sha256 for file, seen in files)
