"""`fetchd ls`, `rm`, `pin`, `unpin` and `prune`, on this machine's cache or a daemon's."""

import functools
import sys
import time
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol

import click
from msgspec.structs import replace
from propcache.api import cached_property

from fetchd.cache import eviction, staging
from fetchd.cache.store import Cache, Pin, report_of
from fetchd.cache.usage import Share, Usage
from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb
from fetchd.config import Settings, parse_duration, parse_size
from fetchd.errors import NotCachedError, UsageError
from fetchd.model.description import checkpoint_report
from fetchd.model.entry import Entry
from fetchd.origins.source import Source, parse_source
from fetchd.pulls.lookup import entries_named

if TYPE_CHECKING:
    from fetchd.pulls.unfinished import Unfinished

HEADINGS = ["NAME", "ID", ">SIZE", "?>TENSORS", "?MODIFIED", "LAST USED", "~NOTES"]
MOST_SPARED = 10  # Listed for each reason. JSON has them all.
REASONS = {
    "pinned": "pinned",
    "loaded": "loaded by a running program",
    "unreadable": "fetchd cannot tell whether it is in use",
    "recent": "used in the last hour",
    "running": "still running",
}
SORT_FIELDS = {"used": "last_used", "modified": "created_at", "size": "size", "name": "source"}

dry_run_option = click.option("--dry-run", is_flag=True, help="List what would go, and stop.")

Report = Mapping[str, Any]  # A CheckpointReport, which a listing extends with its CacheStatus.


class Inventory(Protocol):
    """The checkpoints that these verbs work on: this machine's, or a daemon's."""

    @property
    def limit_bytes(self) -> int: ...

    def reports(self) -> list[Report]: ...

    def shares(self) -> list[Share]: ...

    def named(self, source_or_id: str) -> list[Report]:
        """Raises NotCachedError if there is none."""

    def of_repository(self, source: Source) -> list[Report]: ...

    def remove(self, ids: list[str]) -> None: ...

    def remove_unpinned(self, ids: list[str]) -> list[str]:
        """Spares what was pinned since it was listed, and gives the ids that went."""

    def set_pin(self, ids: list[str], pin: Pin | None) -> list[Report]:
        """None drops every pin that holds them."""


@verb("ls", "fetchd ls --sort size --limit 10", "fetchd ls --json | jq -r '.[].path'")
@options.sources_argument(required=False)
@click.option(
    "--sort",
    type=click.Choice(list(SORT_FIELDS), case_sensitive=False),
    default="used",
    show_default=True,
    help="The latest or the largest come first.",
)
@click.option("--limit", type=click.IntRange(0), metavar="N", help="List only the first N.")
@click.option("--unfinished", is_flag=True, help="List only the pulls that have not finished.")
def ls(
    invocation: Invocation, sources: tuple[str, ...], sort: str, limit: int | None, unfinished: bool
) -> None:
    """List the cached checkpoints, or those of the named sources, and then unfinished pulls.

    SIZE is a whole checkpoint, and the total counts shared files once. A narrow terminal gets fewer
    columns. With --json, or -q for the ids, only finished checkpoints are listed.
    """
    if unfinished:
        if invocation.settings.daemon:
            raise UsageError("A daemon lists its own unfinished pulls. Run `fetchd ps`.")
        _print_unfinished(invocation, _unfinished(invocation.settings, sources)[:limit])
        return
    inventory = _open_inventory(invocation.settings)
    pulls = _unfinished(invocation.settings, sources)
    reports = _named(inventory, sources, pulls) if sources else inventory.reports()
    reports.sort(key=lambda report: report[SORT_FIELDS[sort]], reverse=sort != "name")
    if invocation.json:
        output.print_json(reports[:limit])
    elif invocation.quiet:
        output.print_lines(report["id"] for report in reports[:limit])
    else:
        shares, ids = inventory.shares(), {report["id"] for report in reports}
        shared = _shared_bytes(shares)
        versions = Counter(
            source for source, _ in {(r["source"], r.get("commit")) for r in reports}
        )
        rows = [_row(r, shared[r["id"]], versions[r["source"]]) for r in reports[:limit]]
        output.print_table(HEADINGS, [*rows, *map(_unfinished_row, pulls)][:limit])
        size = output.format_size(sum(each.size for each in shares if ids.intersection(each.ids)))
        limit_size = output.format_size(inventory.limit_bytes)
        invocation.tell(f"{output.counted(len(reports), 'checkpoint')}, {size} of {limit_size}.")
        if stopped := sum(not each.is_running for each in pulls):
            count = output.counted(stopped, "unfinished pull")
            invocation.tell(f"{count}. Pull again to finish, or free the room with `fetchd prune`.")


def _unfinished(settings: Settings, sources: Sequence[str] = ()) -> list["Unfinished"]:
    """Of these sources, or of all. A daemon's are listed by `ps`."""
    cache = Cache(settings.cache_dir)
    if settings.daemon or not staging.all_folders(cache):  # Usually, so the import is saved.
        return []
    from fetchd.pulls.unfinished import unfinished_pulls

    pulls = unfinished_pulls(cache)
    return [each for each in pulls if not sources or any(map(each.is_named_by, sources))]


def _state(pull: "Unfinished") -> str:
    state = "running" if pull.is_running else "unfinished"
    if pull.total_bytes:
        share = 100 * pull.completed_bytes // pull.total_bytes
        state += f", {share}% of {output.format_size(pull.total_bytes)}"
    return state if pull.is_running or pull.will_resume else f"{state}, cannot resume"


def _unfinished_row(pull: "Unfinished") -> list[str]:
    size = output.format_size(pull.completed_bytes)
    age = output.format_age(time.time() - pull.idle_seconds)
    return [pull.source, "-", size, "-", age, age, _state(pull)]


def _print_unfinished(invocation: Invocation, pulls: list["Unfinished"]) -> None:
    if invocation.json:
        output.print_json(list(map(_unfinished_report, pulls)))
    elif invocation.quiet:
        output.print_lines(each.source for each in pulls)
    else:
        output.print_table(HEADINGS, map(_unfinished_row, pulls))


def _unfinished_report(pull: "Unfinished") -> Report:
    return {
        "source": pull.source,
        "running": pull.is_running,
        "resumable": pull.will_resume,
        "completed_bytes": pull.completed_bytes,
        "total_bytes": pull.total_bytes,
    }


def _shared_bytes(shares: list[Share]) -> Counter[str]:
    """By id, the bytes that other checkpoints hold too."""
    shared = Counter[str]()
    for share in shares:
        if len(share.ids) > 1:
            shared.update(dict.fromkeys(share.ids, share.size))
    return shared


def _row(report: Report, shared_bytes: int, commit_count: int) -> list[str]:
    """A source that is cached at several commits has them told apart."""
    commit = report.get("commit") if commit_count > 1 else None
    file_globs = report.get("file_globs", {})  # A daemon of release 0.1.0 has none.
    chosen = [("only", report["include"]), ("without", report["exclude"]), *file_globs.items()]
    notes = [
        *["pinned by id" if "id" in report.get("pinned_by", ()) else "pinned"] * report["pinned"],
        *["old version"] * (not report["current"]),
        *([f"at {commit[:12]}"] if commit else []),
        *[report["format"]] * (report["format"] != "npz"),
        *(_globs_note(flag, globs) for flag, globs in chosen if globs),
        *[f"shares {output.format_size(shared_bytes)}"] * bool(shared_bytes),
    ]
    return [
        report["source"],
        report["id"],
        output.format_size(report["size"]),
        f"{report['tensor_count']:,}",
        output.format_age(datetime.fromisoformat(report["created_at"]).timestamp()),
        output.format_age(datetime.fromisoformat(report["last_used"]).timestamp()),
        ", ".join(notes),
    ]


def _globs_note(flag: str, globs: list[str]) -> str:
    """`diff` selects tensors by name, which may be thousands. --json has them all."""
    more = f" and {len(globs) - 3:,} more" if globs[3:] else ""
    return f"{flag} {' '.join(globs[:3])}{more}"


@verb("rm", "fetchd rm 3f9a1c0be27d", "fetchd rm hf://distilbert/distilgpt2", "fetchd rm --all -y")
@options.sources_argument(required=False)
@click.option("--all", "everything", is_flag=True, help="Remove all that is not pinned.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before --all. A script must give this.")
@dry_run_option
def rm(
    invocation: Invocation, sources: tuple[str, ...], everything: bool, yes: bool, dry_run: bool
) -> None:
    """Remove checkpoints: one version by its id, or every copy of a source, pinned or not.

    A source's unfinished pull goes too. One unknown name removes nothing.
    """
    if everything == bool(sources):
        raise click.UsageError("Name a source or an id, or else give --all.")
    settings = invocation.settings
    inventory = _open_inventory(settings)
    begun = _unfinished(settings, sources)
    pulls = [each for each in begun if not each.is_running]
    if everything:
        doomed = [each for each in inventory.reports() if not each["pinned"]]
    else:
        stopped = [s for s in sources if any(each.is_named_by(s) for each in pulls)]
        doomed = _named(inventory, sources, begun, may_be_absent=stopped)
    if everything and (doomed or pulls) and not (yes or dry_run):
        more = f" and {output.counted(len(pulls), 'unfinished pull')}" if pulls else ""
        _confirm(invocation, f"Remove {output.counted(len(doomed), 'checkpoint')}{more}?")
    ids = [report["id"] for report in doomed]
    shares, gone = inventory.shares(), set(ids)
    if everything and not dry_run:
        gone = set(inventory.remove_unpinned(ids))
        doomed = [report for report in doomed if report["id"] in gone]
    elif not dry_run:
        inventory.remove(ids)
    freed = sum(share.freed_bytes for share in shares if gone.issuperset(share.ids))
    sizes = {each.folder: eviction.unfinished_bytes(each.folder) for each in pulls}
    pulls = [each for each in pulls if dry_run or staging.sweep(each.folder)]
    freed += sum(sizes[each.folder] for each in pulls)
    _print_removed(invocation, doomed, pulls, freed, dry_run)


def _confirm(invocation: Invocation, question: str) -> None:
    if invocation.json or invocation.quiet or not sys.stdin.isatty():
        raise UsageError(f"{question} Give --yes to confirm, or --dry-run to list them.")
    try:
        click.confirm(question, abort=True, err=True)
    except click.Abort:
        raise KeyboardInterrupt from None


@verb("pin", "fetchd pin hf://distilbert/distilgpt2", "fetchd pin 3f9a1c0be27d")
@options.sources_argument(required=True)
def pin(invocation: Invocation, sources: tuple[str, ...]) -> None:
    """Keep cached checkpoints from being evicted or pruned.

    A source's pin moves on to each new version. The pin of an id or a commit keeps that version.
    """
    inventory = _open_inventory(invocation.settings)
    ids = tuple(filter(_is_one_version, sources))
    versions = [report["id"] for report in _named(inventory, ids)]
    followed = [
        each["id"] for name in sources if name not in ids for each in _current(inventory, name)
    ]
    _print_pins(
        invocation,
        "Pinned",
        inventory.set_pin(followed, "source") + inventory.set_pin(versions, "id"),
    )


@verb("unpin", "fetchd unpin hf://distilbert/distilgpt2")
@options.sources_argument(required=True)
def unpin(invocation: Invocation, sources: tuple[str, ...]) -> None:
    """Let pinned checkpoints be evicted again: one version by its id, or all of a source."""
    inventory = _open_inventory(invocation.settings)
    ids = [each["id"] for each in _named(inventory, sources) if each["pinned"] or each["current"]]
    _print_pins(invocation, "Unpinned", inventory.set_pin(ids, None))


def _is_one_version(name: str) -> bool:
    """A commit's entry may be a branch's, whose pin would move on."""
    source = parse_source(name)
    return source.is_id or source.is_pinned or bool(source.digest)


def _print_pins(invocation: Invocation, change: str, reports: list[Report]) -> None:
    reports = list({report["id"]: report for report in reports}.values())
    if invocation.json:
        output.print_json(reports)
    else:
        _print_changes(invocation, change, reports)


def _current(inventory: Inventory, source: str) -> list[Report]:
    named = _meant_by(inventory, source)
    if current := [report for report in named if report["current"]]:
        return current
    raise UsageError(
        f"The cache has only old versions of {named[0]['source']}. Pull it with --pin, or keep "
        f"one of those with `fetchd pin {named[0]['id']}`."
    )


@verb("prune", "fetchd prune --max-size 20GB", "fetchd prune --older-than 30d --dry-run")
@click.option(
    "--max-size",
    "max_bytes",
    metavar="SIZE",
    callback=options.parsed_by(parse_size),
    help="Shrink the cache to this size, such as 20GB.  [default: its limit]",
)
@click.option(
    "--older-than",
    metavar="TIME",
    callback=options.parsed_by(parse_duration),
    help="Remove what has not been used for this long, such as 12h or 30d.",
)
@dry_run_option
@click.option("-y", "--yes", is_flag=True, hidden=True, expose_value=False)  # It never asks.
def prune(
    invocation: Invocation, max_bytes: int | None, older_than: float | None, dry_run: bool
) -> None:
    """Remove old versions, abandoned pulls, and the least recently used checkpoints.

    What is pinned or loaded stays. So does what was used in the last hour, unless --max-size or
    --older-than asks for it. It says what it spared, and why.
    """
    if invocation.settings.daemon:
        invocation.tell("This prunes your own cache. For the daemon's, use `fetchd rm`.")
    pulls = _unfinished(replace(invocation.settings, daemon=None))
    cache = Cache(invocation.settings.cache_dir, invocation.settings.max_size)
    pruned = eviction.prune(
        cache, max_bytes=max_bytes, older_than_seconds=older_than, dry_run=dry_run
    )
    reports = [checkpoint_report(entry, tensors=False) for entry in pruned.entries]
    spared = [
        {"id": entry.id, "source": entry.source, "reason": reason}
        for entry, reason in pruned.spared
    ]
    spared += [
        {"id": "", "source": each.source, "reason": "running"} for each in pulls if each.is_running
    ]
    pulls = [each for each in pulls if each.folder in pruned.leftovers]
    if not (invocation.json or invocation.quiet):
        output.print_wrapped(_spared_lines(spared, "Would spare" if dry_run else "Spared"))
    _print_removed(invocation, reports, pulls, pruned.freed_bytes, dry_run, spared=spared)
    if pruned.over_limit_bytes:
        excess = output.format_size(pruned.over_limit_bytes)
        left = "What is left is pinned or in use"
        if max_bytes is None:
            left += ", or was used in the last hour (--max-size overrides that)"
        message = f"The cache is still {excess} too large. {left}."
        output.warn(message, as_json=invocation.json)


def _spared_lines(spared: Sequence[Report], verb: str) -> Iterator[str]:
    for reason, words in REASONS.items():
        group = [each for each in spared if each["reason"] == reason]
        for each in group[:MOST_SPARED]:
            yield f"{verb} {each['id'] or 'a pull'} ({words})  {each['source']}"
        if group[MOST_SPARED:]:
            yield f"{verb} {len(group) - MOST_SPARED:,} more ({words})."
    if count := sum(each["reason"] == "wanted" for each in spared):
        yield (
            f"{verb} {output.counted(count, 'current checkpoint')}: the cache is within its "
            "limits. --max-size and --older-than set tighter ones."
        )


def _named(
    inventory: Inventory,
    sources: tuple[str, ...],
    pulls: Sequence["Unfinished"] = (),
    may_be_absent: Container[str] = (),
) -> list[Report]:
    """Every name is looked up before anything is changed, so a mistyped one changes nothing."""
    reports: dict[str, Report] = {}
    for source in sources:
        try:
            reports |= {each["id"]: each for each in _meant_by(inventory, source)}
        except NotCachedError as error:
            if source in may_be_absent:
                continue
            for pull in (each for each in pulls if each.is_named_by(source)):
                message = f"{pull.source} is not in the cache. Its pull is {_state(pull)}."
                raise NotCachedError(message, url=error.url) from None
            raise
    return list(reports.values())


def _meant_by(inventory: Inventory, name: str) -> list[Report]:
    """A Hub repository also means the single files that the daemon's mirror has fetched of it."""
    source = parse_source(name)
    related = inventory.of_repository(source) if source.has_revisions else []
    files = [r for r in related if r["format"] == "original" and source.spans(r["source"])]
    try:
        return inventory.named(name) + files
    except NotCachedError as error:
        if files:
            return files
        if source.is_local and "/" not in name and (close := _close_to(inventory, name)):
            message = f"{name!r} is no whole id or source. Did you mean {' or '.join(close[:3])}?"
            raise NotCachedError(message, url=error.url) from None
        raise


def _close_to(inventory: Inventory, name: str) -> list[str]:
    reports, part = inventory.reports(), name.strip().lower()
    ids = [each["id"] for each in reports if each["id"].startswith(part)]
    return ids or sorted({each["source"] for each in reports if part in each["source"].lower()})


def _print_removed(
    invocation: Invocation,
    reports: Sequence[Report],
    pulls: Sequence["Unfinished"],
    freed_bytes: int,
    dry_run: bool,
    **more: object,
) -> None:
    if invocation.json:
        fields = {"removed": reports, "freed_bytes": freed_bytes, "dry_run": dry_run}
        output.print_json(fields | {"unfinished": list(map(_unfinished_report, pulls))} | more)
        return
    change = "Would remove" if dry_run else "Removed"
    _print_changes(invocation, change, reports)
    if not invocation.quiet:
        output.print_wrapped(f"{change} an unfinished pull of {each.source}" for each in pulls)
        freed = output.format_size(freed_bytes)
        output.print_lines([f"Would free {freed}." if dry_run else f"Freed {freed}."])


def _print_changes(invocation: Invocation, change: str, reports: Sequence[Report]) -> None:
    output.print_wrapped(
        each["id"] if invocation.quiet else f"{change} {each['id']}  {each['source']}"
        for each in reports
    )


def _open_inventory(settings: Settings) -> Inventory:
    if settings.daemon:
        from fetchd.remote.cache import DaemonInventory

        return DaemonInventory(settings)
    return _LocalInventory(Cache(settings.cache_dir, settings.max_size))


class _LocalInventory:
    """The checkpoints in this machine's cache."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    @property
    def limit_bytes(self) -> int:
        return self._cache.limit_bytes

    @cached_property
    def _entries(self) -> list[Entry]:
        return self._cache.entries()

    def shares(self) -> list[Share]:
        return Usage(self._cache, self._entries).shares()

    def reports(self) -> list[Report]:
        return [report_of(self._cache, entry) for entry in self._entries]

    def named(self, source_or_id: str) -> list[Report]:
        return [report_of(self._cache, entry) for entry in entries_named(self._cache, source_or_id)]

    def of_repository(self, source: Source) -> list[Report]:
        return [report_of(self._cache, each) for each in self._cache.of_repository(source.display)]

    def remove(self, ids: list[str]) -> None:
        for entry in filter(None, map(self._cache.by_id, ids)):
            self._cache.remove(entry)

    def remove_unpinned(self, ids: list[str]) -> list[str]:
        cache = self._cache
        return [
            entry.id
            for entry in filter(None, map(cache.by_id, ids))
            if cache.remove_unless(entry, functools.partial(cache.is_pinned, entry))
        ]

    def set_pin(self, ids: list[str], pin: Pin | None) -> list[Report]:
        entries = [entry for each in ids for entry in entries_named(self._cache, each)]
        for entry in entries:
            if pin:
                self._cache.pin(entry, pin)
            else:
                self._cache.unpin(entry)
        return [report_of(self._cache, entry) for entry in entries]
