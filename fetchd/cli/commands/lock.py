"""`fetchd lock` and `fetchd sync`, the two verbs that look for ./fetchd.lock unasked."""

from collections.abc import Iterable
from pathlib import Path

import click
from msgspec.structs import replace

from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb
from fetchd.errors import FetchdError, UsageError
from fetchd.model.description import checkpoint_report
from fetchd.model.manifest import Locked
from fetchd.model.request import Request
from fetchd.origins.source import parse_source
from fetchd.pulls.lockfile import DEFAULT_NAME, LockFile

Globs = tuple[str, ...]

_lock_option = click.option(
    "--lock",
    type=click.Path(readable=False),
    metavar="FILE",
    help=f"The lock file.  [default: ./{DEFAULT_NAME}; env: FETCHD_LOCK]",
)


@verb(
    "lock",
    "fetchd lock hf://distilbert/distilgpt2 https://example.com/models/charrnn/",
    "fetchd lock hf://distilbert/distilgpt2 --update --with README.md",
    "fetchd lock --update",
)
@options.sources_argument(required=False)
@click.option("--update", is_flag=True, help="Take what the origins have now. With no SOURCE, all.")
@options.file_options
@_lock_option
@options.header_option
@options.offline_option
@options.transfer_options
def lock(
    invocation: Invocation,
    sources: tuple[str, ...],
    update: bool,
    files: Globs,
    without: Globs,
    headers: dict[str, str],
) -> int:
    """Add sources to ./fetchd.lock: each one's commit, and every file's size and SHA-256.

    The files are those that `get` takes. Of a Hub model, no weights are downloaded. Other sources
    are downloaded and hashed. If a source fails, nothing is written.

    A source that is locked already stays as it is, unless --update is given. An update keeps the
    earlier --with and --without, unless you give new ones, which replace them all.

    Commit the file with your code. It holds no password, header or query value, and a path below
    its folder is stored relative to it. Run `fetchd sync` to fetch what it names. Other commands
    follow it only if they are given --lock or FETCHD_LOCK.
    """
    if not (sources or update):
        raise UsageError("Name the sources to lock, or give --update to renew all that are.")
    lock_file = LockFile(_path(invocation), may_be_absent=bool(sources))
    invocation.settings = replace(invocation.settings, lock=None)
    urls = list(dict.fromkeys(sources or (each.source for each in lock_file.sources)))
    before = {url: lock_file.find_same(parse_source(url)) for url in urls}
    requests = [
        _as_before(Request(url, "original", files=files, without=without, headers=headers), earlier)
        for url, earlier in before.items()
        if update or not earlier
    ]
    results = _take_manifests(invocation, requests) if requests else []
    if exit_code := output.exit_code(results):
        return exit_code
    taken = {
        r.url: each for r, each in zip(requests, results, strict=True) if isinstance(each, Locked)
    }
    _refuse_lookalikes(taken.values())
    if changed := [each for url, each in taken.items() if each != before[url]]:
        lock_file.save(changed)
    for url, earlier in before.items():
        _report(invocation, earlier, taken.get(url))
    return 0


@verb("sync", "fetchd sync", "fetchd sync --lock deploy/models.lock --cache-dir /opt/models")
@options.sources_argument(required=False)
@_lock_option
@options.header_option
@options.offline_option
@options.transfer_options
def sync(invocation: Invocation, sources: tuple[str, ...], headers: dict[str, str]) -> int:
    """Fetch and pin all that ./fetchd.lock names, and print each one's path.

    What is cached already needs no network. A file that differs from the lock fails with exit
    code 6, and does not stop the other sources. Versions from before `lock --update` stay pinned
    until you run `fetchd unpin ID`.

    A lock file keeps no password and no query. If a source needs one, give it as a SOURCE too.
    Through a daemon whose files you cannot read, this pins the daemon's copy and not your own.
    """
    from fetchd.api.locking import fetch_originals
    from fetchd.cli.running import run_each

    lock_file = LockFile(_path(invocation))
    urls = {each.source: each.source for each in lock_file.sources}
    urls |= {lock_file.require(parse_source(url)).source: url for url in sources}
    requests = [
        lock_file.hold(Request(url, "original", headers=headers, pin=True)) for url in urls.values()
    ]
    results = run_each(invocation, requests, fetch_originals)
    for entry in results:
        if isinstance(entry, FetchdError):
            continue
        if invocation.json:
            output.print_json(checkpoint_report(entry, tensors=False))
        else:
            output.print_path(entry.path)
    return output.exit_code(results)


def _path(invocation: Invocation) -> Path:
    return invocation.settings.lock or Path(DEFAULT_NAME).absolute()


def _as_before(asked: Request, earlier: Locked | None) -> Request:
    """An update chooses files as before, unless it is given globs."""
    if earlier and not (asked.files or asked.without):
        asked = replace(asked, files=earlier.more, without=earlier.without)
    return asked.cleaned()


def _take_manifests(invocation: Invocation, requests: list[Request]) -> list[Locked | FetchdError]:
    from fetchd.api.locking import take_manifest
    from fetchd.cli.running import run_each

    results = run_each(invocation, requests, take_manifest)
    return [
        each if isinstance(each, FetchdError) else Locked.of(each, asked.files, asked.without)
        for asked, each in zip(requests, results, strict=True)
    ]


def _refuse_lookalikes(taken: Iterable[Locked]) -> None:
    """The last would silently take the others' row."""
    by_source: dict[str, Locked] = {}
    for each in taken:
        if by_source.setdefault(each.source, each) != each:
            raise UsageError(
                f"A lock file keeps no query's values, so it has room for one {each.source}. "
                "Lock each of these URLs in a file of its own, with --lock.",
                url=each.source,
            )


def _report(invocation: Invocation, earlier: Locked | None, taken: Locked | None) -> None:
    locked = taken or earlier
    assert locked
    outcome = "added" if not earlier else "unchanged" if locked == earlier else "updated"
    if invocation.json:
        fields = {"source": locked.source, "commit": locked.commit, "digests": locked.files}
        output.print_json(fields | {"outcome": outcome})
        return
    size = output.format_size(sum(blob.size for blob in locked.files.values()))
    at = f" at {locked.commit[:12]}" if locked.commit else ""
    outcome = outcome if taken else "locked already; --update renews it"
    invocation.tell(
        f"{locked.source}{at}: {output.counted(len(locked.files), 'file')}, {size}, {outcome}"
    )
