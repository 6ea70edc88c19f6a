"""`fetchd ls`, `rm`, `pin`, `unpin` and `prune`, on this machine's cache or a daemon's."""

import functools
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol

import click
from propcache.api import cached_property

from fetchd.cache import eviction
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
def ls(invocation: Invocation, sources: tuple[str, ...], sort: str, limit: int | None) -> None:
    """List the cached checkpoints, or those of the named sources."""
    inventory = _open_inventory(invocation.settings)
    reports = _named(inventory, sources) if sources else inventory.reports()
    reports.sort(key=lambda report: report[SORT_FIELDS[sort]], reverse=sort != "name")
    if invocation.json:
        output.print_json(reports[:limit])
    elif invocation.quiet:
        output.print_lines(report["id"] for report in reports[:limit])
    else:
        headings = ["NAME", "ID", ">SIZE", "?>TENSORS", "?MODIFIED", "LAST USED", "NOTES"]
        shares, ids = inventory.shares(), {report["id"] for report in reports}
        shared = _shared_bytes(shares)
        output.print_table(headings, (_row(each, shared[each["id"]]) for each in reports[:limit]))
        size = output.format_size(sum(each.size for each in shares if ids.intersection(each.ids)))
        limit_size = output.format_size(inventory.limit_bytes)
        invocation.tell(f"{output.counted(len(reports), 'checkpoint')}, {size} of {limit_size}.")


def _shared_bytes(shares: list[Share]) -> Counter[str]:
    """By id, the bytes that other checkpoints hold too."""
    shared = Counter[str]()
    for share in shares:
        if len(share.ids) > 1:
            shared.update(dict.fromkeys(share.ids, share.size))
    return shared


def _row(report: Report, shared_bytes: int) -> list[str]:
    notes = [
        *["pinned by id" if "id" in report.get("pinned_by", ()) else "pinned"] * report["pinned"],
        *["old version"] * (not report["current"]),
        *[report["format"]] * (report["format"] != "npz"),
        *[f"shares {output.format_size(shared_bytes)}"] * bool(shared_bytes),
        *(f"only {glob}" for glob in report["include"]),
        *(f"without {glob}" for glob in report["exclude"]),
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


@verb("rm", "fetchd rm 3f9a1c0be27d", "fetchd rm hf://distilbert/distilgpt2", "fetchd rm --all -y")
@options.sources_argument(required=False)
@click.option("--all", "everything", is_flag=True, help="Remove all that is not pinned.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before --all.")
@dry_run_option
def rm(
    invocation: Invocation, sources: tuple[str, ...], everything: bool, yes: bool, dry_run: bool
) -> None:
    """Remove checkpoints: one version by its id, or every copy of a source, pinned or not."""
    if everything == bool(sources):
        raise click.UsageError("Name a source or an id, or else give --all.")
    inventory = _open_inventory(invocation.settings)
    doomed = _named(inventory, sources) or [
        each for each in inventory.reports() if not each["pinned"]
    ]
    if everything and doomed and not (yes or dry_run):
        _confirm(invocation, f"Remove {output.counted(len(doomed), 'checkpoint')}?")
    ids = [report["id"] for report in doomed]
    shares, gone = inventory.shares(), set(ids)
    if everything and not dry_run:
        gone = set(inventory.remove_unpinned(ids))
        doomed = [report for report in doomed if report["id"] in gone]
    elif not dry_run:
        inventory.remove(ids)
    freed = sum(share.freed_bytes for share in shares if gone.issuperset(share.ids))
    _print_removed(invocation, doomed, freed, dry_run)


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

    A source's pin moves on to each new version. An id's pin keeps that version.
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
    help="Shrink the cache to this size.  [default: its limit]",
)
@click.option(
    "--older-than",
    metavar="TIME",
    callback=options.parsed_by(parse_duration),
    help="Remove what has not been used for this long.",
)
@dry_run_option
@click.option("-y", "--yes", is_flag=True, hidden=True, expose_value=False)  # It never asks.
def prune(
    invocation: Invocation, max_bytes: int | None, older_than: float | None, dry_run: bool
) -> None:
    """Remove old versions, abandoned pulls, and the least recently used checkpoints.

    What is pinned or loaded stays.
    """
    cache = Cache(invocation.settings.cache_dir, invocation.settings.max_size)
    pruned = eviction.prune(
        cache, max_bytes=max_bytes, older_than_seconds=older_than, dry_run=dry_run
    )
    reports = [checkpoint_report(entry, tensors=False) for entry in pruned.entries]
    _print_removed(invocation, reports, pruned.freed_bytes, dry_run)
    if pruned.over_limit_bytes:
        excess = output.format_size(pruned.over_limit_bytes)
        left = "What is left is pinned or in use"
        if max_bytes is None:
            left += ", or was used in the last hour (--max-size overrides that)"
        message = f"The cache is still {excess} too large. {left}."
        output.warn(message, as_json=invocation.json)


def _named(inventory: Inventory, sources: tuple[str, ...]) -> list[Report]:
    """Every name is looked up before anything is changed, so a mistyped one changes nothing."""
    return list(
        {each["id"]: each for source in sources for each in _meant_by(inventory, source)}.values()
    )


def _meant_by(inventory: Inventory, name: str) -> list[Report]:
    """A Hub repository also means the single files that the daemon's mirror has fetched of it."""
    source = parse_source(name)
    related = inventory.of_repository(source) if source.has_revisions else []
    files = [r for r in related if r["format"] == "original" and source.spans(r["source"])]
    try:
        return inventory.named(name) + files
    except NotCachedError:
        if not files:
            raise
        return files


def _print_removed(
    invocation: Invocation, reports: Sequence[Report], freed_bytes: int, dry_run: bool
) -> None:
    if invocation.json:
        output.print_json({"removed": reports, "freed_bytes": freed_bytes, "dry_run": dry_run})
        return
    _print_changes(invocation, "Would remove" if dry_run else "Removed", reports)
    if not invocation.quiet:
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
