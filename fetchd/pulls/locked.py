"""Takes a source's manifest for a lock file, and holds a pull to the manifest that one has."""

import dataclasses

from msgspec.structs import replace

from fetchd.errors import FormatError, IntegrityError, NotFoundError
from fetchd.model.manifest import Blob, Manifest, is_glob, path_in
from fetchd.model.request import Request
from fetchd.pulls import lookup
from fetchd.pulls.choose import Chosen, choose
from fetchd.pulls.context import PullContext
from fetchd.pulls.source_files import SourceFile, SourceFiles, files_of
from fetchd.runtime.threads import in_thread, run_all

_MAX_FILES_FETCHED_AT_ONCE = 16


async def manifest_at_commit(context: PullContext) -> Manifest | None:
    """Of the files that `get` would take. Only those with no stated SHA-256 are downloaded. None
    if the origin names no commit, since only a pull can then prove that they are one version."""

    async def blob_of(file: SourceFile) -> Blob:
        await file.open()
        if not _stated_sha256(file):
            file.want_sha256()
            if file.awaits_check:
                await file.spool()
        sha256 = file.sha256 or _stated_sha256(file)
        assert sha256
        return Blob(sha256, await file.size())

    async with context.attempt() as files:
        await files.origin.resolve()
        if not files.origin.commit:
            return None
        chosen = await choose(files, context.request, set())
        jobs = (blob_of(files.get(file.reference)) for file in chosen.kept)
        blobs = await run_all(jobs, _MAX_FILES_FETCHED_AT_ONCE)
    by_name = {file.name: blob for file, blob in zip(chosen.kept, blobs, strict=True)}
    main_file = path_in(chosen.folder, chosen.main_file.remote.reference) or ""
    return Manifest(context.source.display, by_name, main_file, files.origin.commit)


async def choose_locked(files: SourceFiles, request: Request, carried: set[str]) -> Chosen:
    """`choose`, among the locked files. Each that is read is held to its digest, in its whole
    length: here if it only shapes the plan, and otherwise in the pass that fills the entry."""
    manifest = request.manifest
    assert manifest
    await files.origin.resolve()
    folder = await in_thread(lambda: lookup.folder_for(files.origin.source, manifest.main_file))
    expected = {
        files.get(files.origin.join(f"{folder}_", path, literal=True)): blob
        for path, blob in manifest.files.items()
    }
    for file, blob in expected.items():
        file.pin(blob.sha256)
    try:
        chosen = await choose(files, _by_name(request), carried & manifest.files.keys())
    except (FormatError, NotFoundError):
        await _rule_out_changes(expected)
        raise
    chosen = _only_locked(files, chosen, request)
    used = {file for tensor in chosen.plan.tensors for file in files_of(tensor)}
    used.update(files.get(file.reference) for file in chosen.kept)
    unused = []
    for reference, file in list(files.by_reference.items()):
        if reference in files.absent or not (file in used or file.remote.version):
            continue
        _hold(file, manifest.files.get(path_in(chosen.folder, reference) or ""))
        if file not in used and file.awaits_check and files.mode.needs_weights:
            unused.append(file)
    await run_all((file.spool() for file in unused), _MAX_FILES_FETCHED_AT_ONCE)
    return chosen


def _by_name(request: Request) -> Request:
    """The lock says which files there are, whatever the origin lists by now."""
    assert request.manifest
    names = request.locked_paths if request.form == "original" else request.files
    return replace(request, files=tuple(name for name in names if not is_glob(name)))


def _only_locked(files: SourceFiles, chosen: Chosen, request: Request) -> Chosen:
    """A side file that the lock left out, or that the origin has gained since, is not taken."""
    assert request.manifest
    locked = request.manifest.files
    others = {file.reference for file in chosen.kept if file.is_side and file.name not in locked}
    for reference in others:
        files.drop(reference)
    kept = [file for file in chosen.kept if file.reference not in others]
    has_companions = chosen.has_companions and not others
    return dataclasses.replace(chosen, kept=kept, has_companions=has_companions)


def _hold(file: SourceFile, blob: Blob | None) -> None:
    if blob is None:
        raise _changed(file, "is not among the locked files")
    if file.remote.size not in (None, blob.size):
        raise _changed(file, f"has {file.remote.size:,} bytes, and {blob.size:,} are locked")
    if (stated := _stated_sha256(file)) not in (None, blob.sha256):
        raise _changed(file, f"has the SHA-256 {stated}, and {blob.sha256} is locked")
    file.expect_size(blob.size)
    file.pin(blob.sha256)


async def _rule_out_changes(expected: dict[SourceFile, Blob]) -> None:
    """If a file makes no sense because it has changed, then the change is the error."""
    for file, blob in expected.items():
        if file.was_read:
            _hold(file, blob)
            if file.awaits_check and not _stated_sha256(file):
                await file.spool()


def _stated_sha256(file: SourceFile) -> str | None:
    digest = file.remote.digest
    return digest.hex if digest and digest.meanings == ["sha256"] else None


def _changed(file: SourceFile, how: str) -> IntegrityError:
    message = f"{file.url} {how}. If you trust the change, run `fetchd lock --update`."
    return IntegrityError(message, url=file.url)
