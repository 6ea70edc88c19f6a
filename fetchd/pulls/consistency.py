"""Proves that all that a pull has read is of one version.

Each file's validator is noted before its bytes are read. Once every byte has arrived, every file is
asked about again, and so is every name that was found absent. If none has changed, then at the
moment between the two rounds the origin held exactly what was read.

Dates alone could not show that: a build can be older than the one that it replaces, and a copy in
place changes bytes behind headers that are already sent. A file with no usable validator is read a
second time and compared. A commit is one version already, and needs no second round.
"""

import contextlib
import time
from collections.abc import AsyncIterator

from msgspec.structs import replace

from fetchd.download.stream import RemoteFile, Stream
from fetchd.errors import (
    AuthError,
    FetchdError,
    FormatError,
    IntegrityError,
    NotFoundError,
    means_absent,
)
from fetchd.model.version import ANY_LOCATION, Version
from fetchd.net.retry import OriginChangedError
from fetchd.origins.base import Origin
from fetchd.pulls.source_files import SourceFiles
from fetchd.runtime.threads import run_all

_REPLICA_PROBES = 8


async def require_one_version(files: SourceFiles) -> float:
    """Gives a time at or after which the origin held that version."""
    origin, now = files.origin, time.time()
    remotes = [file.remote for file in files.by_reference.values() if file.remote.version]
    is_lone = len(remotes) == 1 and not files.absent
    if origin.commit or (is_lone and _needs_no_second_look(remotes[0])):
        return now if all(remote.is_identified for remote in remotes) else files.began
    if not all(remote.is_identified for remote in remotes):
        message = "Reading again what the origin states no usable validator for."
        origin.requester.report.status("verifying", message)
    origin.forget_redirects()
    absences = (_require_absent(origin, reference) for reference in files.absent)
    await run_all([*map(_require_unchanged, remotes), *absences])
    return now


@contextlib.asynccontextmanager
async def blaming_changes(files: SourceFiles) -> AsyncIterator[None]:
    """A deploy can rename or resize the shards that a manifest named a moment ago. So before a
    missing or wrong file is reported, see whether what the plan was read from has changed."""
    try:
        yield
    except (NotFoundError, AuthError, IntegrityError, FormatError) as error:
        if not (files.origin.commit or isinstance(error, OriginChangedError)):
            files.origin.forget_redirects()
            read = (file.remote for file in files.by_reference.values() if file.was_read)
            await run_all(_blame(each) for each in read if each.is_identified)
        raise


async def _blame(file: RemoteFile) -> None:
    """Raises OriginChangedError, and no other: the first error says more than one that follows."""
    assert file.version
    try:
        await require_still(file.origin, file.reference, file.version)
    except OriginChangedError:
        raise
    except FetchdError:
        pass


def _needs_no_second_look(lone: RemoteFile) -> bool:
    assert lone.version
    if lone.origin.local_path(lone.reference):  # It may have been opened again after its check.
        return False
    if not lone.version.has_validator:  # It may be made anew for each request, or served once.
        return not lone.is_tied or lone.is_checked
    return lone.version.can_compare and (lone.is_checked or lone.origin.replaces_atomically)


async def _require_unchanged(file: RemoteFile) -> None:
    assert file.version
    try:
        if file.is_identified:
            file.version = await require_still(file.origin, file.reference, file.version)
        else:
            await _read_again(file)
    except FetchdError as error:
        if means_absent(error) or isinstance(error, IntegrityError | FormatError):
            raise OriginChangedError(file.url) from None
        raise


async def _require_absent(origin: Origin, reference: str) -> None:
    """A folder would now lead to this file, which outranks the one that was read."""
    if await _ask(origin, reference):
        raise OriginChangedError(origin.shown(reference))


async def _read_again(file: RemoteFile) -> None:
    """The stream compares the bytes with those that it has seen."""
    async with Stream(file, 0, None if file.seen_bytes == file.size else file.seen_bytes) as stream:
        while await stream.read():
            pass
    if file.version and file.version.is_too_recent:  # It never settled, so it is no use later.
        file.version = replace(file.version, etag=None, last_modified=None)


async def require_still(origin: Origin, reference: str, version: Version) -> Version:
    """Raises OriginChangedError unless the file is still that version. Gives it, to be stored."""
    now = await _ask(origin, reference, version)
    if now and now.same_file(version):
        if now.same_place(version):
            return version
        # Either the redirect has moved to another file, or it never leads to one path twice.
        origin.forget_redirects()
        again = await _ask(origin, reference)
        if again and again.same_file(version) and again.location != now.location:
            return replace(version, location=ANY_LOCATION)
    raise OriginChangedError(origin.shown(reference))


async def has_differing_replicas(files: SourceFiles, changed_url: str | None) -> bool:
    """Does a file that seemed to change have several validators at once?"""
    origin = files.origin
    suspect = files.reference_of(changed_url)
    if origin.commit or not suspect:
        return False
    origin.forget_redirects()
    answers = await run_all(_ask(origin, suspect) for _ in range(_REPLICA_PROBES))
    present = [each for each in answers if each and not each.is_too_recent]
    return not all(each.same_file(present[0]) for each in present)


async def _ask(origin: Origin, reference: str, known: Version | None = None) -> Version | None:
    """The file's version now, or None if it is gone."""
    file = RemoteFile(origin, reference, headers_only=True)
    try:
        async with Stream(file, 0, 1, known):
            return file.version
    except FetchdError as error:
        if not means_absent(error):
            raise
    return None
