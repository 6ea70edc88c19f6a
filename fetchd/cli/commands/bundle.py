"""`fetchd bundle` and `fetchd import`: sources across an air gap, as one tar file."""

import os
from pathlib import Path
from typing import Any

import click

from fetchd.cache.store import is_inside_a_cache
from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb
from fetchd.errors import FetchdError, UsageError
from fetchd.model.description import checkpoint_report
from fetchd.model.request import Request
from fetchd.origins.source import parse_source
from fetchd.pulls.lockfile import LockFile
from fetchd.runtime.disk import local_path


@verb(
    "bundle",
    "fetchd bundle models.tar hf://distilbert/distilgpt2",
    "fetchd bundle models.tar --lock fetchd.lock",
)
@click.argument("out", metavar="OUT.tar", type=click.Path(dir_okay=False, readable=False))
@options.sources_argument(required=False)
@options.file_options
@options.origin_options
@options.transfer_options
def bundle(invocation: Invocation, out: str, sources: tuple[str, ...], **asked: Any) -> int:
    """Write sources' files to an ordinary tar, which `fetchd import` takes, and print its path.

    With no SOURCE, it holds all that the file of --lock names. The files are those that `get`
    takes, and any that are not cached are fetched. If a source fails, nothing is written.

    The tar is not compressed. It has a folder for each source, and a SHA256SUMS for `sha256sum -c`.
    It holds no password or token, but for a URL with a query it holds a hash of that URL.
    """
    from fetchd.api.locking import fetch_originals
    from fetchd.cli.running import run_each, run_with_client
    from fetchd.pulls.bundles import bundled
    from fetchd.runtime.threads import in_thread
    from fetchd.write.bundle import write_bundle

    path = _destination(out)
    lock = LockFile(invocation.settings.lock) if invocation.settings.lock else None
    urls = sources or [each.source for each in (lock.sources if lock else ())]
    if not urls:
        raise UsageError(
            "Name the sources to bundle, or a lock file that has some, as in --lock fetchd.lock."
        )
    distinct = {parse_source(url).url: url for url in urls}.values()
    requests = [Request(url, "original", **asked).cleaned() for url in distinct]
    results = run_each(invocation, requests, fetch_originals)
    if exit_code := output.exit_code(results):
        return exit_code
    contents = [
        (bundled(entry, request, lock), entry)
        for request, entry in zip(requests, results, strict=True)
        if not isinstance(entry, FetchdError)
    ]
    run_with_client(invocation, (), lambda *_: in_thread(lambda: write_bundle(path, contents)))
    if invocation.json:
        manifests = [each.manifest.manifest for each, _ in contents]
        output.print_json({"path": path, "size": path.stat().st_size, "sources": manifests})
    else:
        output.print_path(path)
    return 0


@verb("import", "fetchd import models.tar --pin", "fetchd import models.tar --lock fetchd.lock")
@click.argument("path", metavar="BUNDLE", type=click.Path(dir_okay=False, readable=False))
@options.lock_option
@click.option("--pin", is_flag=True, help="Keep its sources from being evicted.")
def import_(invocation: Invocation, path: str, pin: bool) -> None:
    """Check every byte of a bundle, add its sources to the cache, and print each one's path.

    The same URLs then load offline. A bad bundle adds nothing. Once online, a source is fetched
    again unless its origin states the same commit or SHA-256.

    A bundle says for itself which URLs its files came from. To check that, give --lock a file that
    you trust. It goes into this machine's cache, even if FETCHD_DAEMON is set.
    """
    from fetchd.cli.running import run_with_client
    from fetchd.pulls.bundles import import_bundle

    bundle_path, settings = Path(local_path(path, "BUNDLE")), invocation.settings
    for entry in run_with_client(
        invocation, (), lambda *_: import_bundle(bundle_path, settings, pin=pin)
    ):
        invocation.tell(f"{entry.source}: imported")
        if invocation.json:
            output.print_json(checkpoint_report(entry, tensors=False))
        else:
            output.print_path(entry.path)


def _destination(out: str) -> Path:
    """Refused before anything is downloaded. The suffix guards a source that was named first."""
    path = Path(os.path.realpath(local_path(out, "OUT.tar")))
    if not out.lower().endswith(".tar"):
        raise UsageError("The bundle's path comes first, and ends in .tar. It is not compressed.")
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise UsageError(f"{path} must be a plain file in a folder that exists.")
    if is_inside_a_cache(path):
        raise UsageError(f"{path} is inside a cache. Choose another place.")
    return path
