"""`fetchd verify`: reads cached files back, and compares them with their checksums."""

import contextlib
from typing import Any

import click

from fetchd.cache.records import distrust, expose_rotten_record, find_damage
from fetchd.cache.store import Cache
from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb
from fetchd.errors import FetchdError, IntegrityError, StorageError
from fetchd.model.entry import Entry
from fetchd.origins.source import parse_source
from fetchd.pulls.lookup import entries_named

MOST_NAMES = 10  # In a message. JSON has them all.


@verb("verify", "fetchd verify", "fetchd verify hf://distilbert/distilgpt2 --repair")
@options.sources_argument(required=False)
@click.option("--repair", is_flag=True, help="Fetch again what is damaged, and only that.")
@options.header_option
def verify(
    invocation: Invocation, sources: tuple[str, ...], repair: bool, headers: dict[str, str]
) -> int:
    """Check every byte of the named checkpoints, or of all. Damage ends in exit code 6.

    If the origin no longer has the damaged bytes, --repair fails and changes nothing. Name the
    source, and not the id, to take its new version instead.

    The cache keeps no credentials. To repair what needed some, name its source as you pulled it.
    """
    if headers and len(sources) != 1:
        raise click.UsageError("--header goes to one source's host, so name that source.")
    cache = Cache(invocation.settings.cache_dir)
    chosen, reports = _chosen(cache, sources), []
    rotten = {entry.id for entry, _ in chosen if _has_rotten_record(entry)}
    failures = _lost_records(
        invocation, cache, sorted(rotten) if sources else cache.ids(), rotten, repair
    )
    for entry, url in (each for each in chosen if each[0].id not in rotten):
        report: dict[str, Any] = {"id": entry.id, "source": entry.source, "damaged": []}
        try:
            report["damaged"] = damaged = find_damage(entry)
            if damaged:
                distrust(entry, damaged)
            if damaged and not repair:
                raise _damage_error(entry, damaged)
            current = _repaired(invocation, entry, url, headers) if damaged else entry
            status = "ok" if not damaged else "repaired" if current.id == entry.id else "replaced"
            report |= {"id": current.id, "status": status, "path": current.path}
        except FetchdError as error:
            output.report_error(error, as_json=invocation.json)
            failures.append(error)
            report |= {"status": "damaged", "path": entry.path}
        reports.append(report)
        _print(invocation, report)
    if invocation.json:
        output.print_json(reports)
    elif not (reports or failures):
        invocation.tell("The cache is empty.")
    return output.exit_code(failures)


def _has_rotten_record(entry: Entry) -> bool:
    with contextlib.suppress(StorageError):
        return expose_rotten_record(entry.folder)
    return False


def _lost_records(
    invocation: Invocation, cache: Cache, ids: list[str], rotten: set[str], repair: bool
) -> list[FetchdError]:
    """Without its record an entry has no source and no checksums, so it can only be removed."""
    failures: list[FetchdError] = []
    for lost in ids:
        try:
            if not (lost in rotten or cache.has_lost_its_record(lost)):
                continue
            is_removed = repair and cache.remove_unrecorded(lost, lambda: False)
            fate = "It was removed" if is_removed else "`fetchd verify --repair` removes it"
            message = f"The record of {lost} cannot be read. {fate}. Pull its source again."
            failures.append(IntegrityError(message))
        except StorageError as error:
            failures.append(error)
        output.report_error(failures[-1], as_json=invocation.json)
    return failures


def _chosen(cache: Cache, sources: tuple[str, ...]) -> list[tuple[Entry, str | None]]:
    """Each entry, and the URL that named it: that may hold a secret that a repair needs."""
    if not sources:
        return [(entry, None) for entry in cache.entries()]
    named = {
        entry.id: (entry, None if parse_source(source).is_id else source)
        for source in sources
        for entry in entries_named(cache, source)
    }
    return list(named.values())


def _repaired(
    invocation: Invocation, entry: Entry, url: str | None, headers: dict[str, str]
) -> Entry:
    from fetchd.cli.running import run_with_client

    return run_with_client(
        invocation,
        [entry.source],
        lambda client, display: client.repair(entry, url, headers, display.tracker(entry.source)),
    )


def _damage_error(entry: Entry, damaged: list[str]) -> IntegrityError:
    return IntegrityError(
        f"The cached copy of {entry.source} is damaged in {_names(damaged)}. "
        f"Run `fetchd verify --repair {entry.id}`.",
        url=entry.source,
        variable=damaged[0],
    )


def _print(invocation: Invocation, report: dict[str, Any]) -> None:
    if invocation.json:
        return
    if invocation.quiet:
        output.print_lines([report["id"]] if report["status"] == "damaged" else [])
        return
    names = f"  {_names(report['damaged'])}" if report["damaged"] else ""
    output.print_wrapped([f"{report['id']}  {report['status']:8}  {report['source']}{names}"])


def _names(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
    return ", ".join(map(repr, names[:MOST_NAMES])) + more
