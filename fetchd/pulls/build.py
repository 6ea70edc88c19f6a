"""A download, from the source to a published entry. It starts over if the origin changes."""

import asyncio
import contextlib
import itertools
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from fetchd.cache.records import find_damage, is_whole
from fetchd.cache.store import Cache
from fetchd.errors import IntegrityError, StorageError
from fetchd.formats.safetensors import whole_header
from fetchd.model.entry import Entry, Key, Provenance, Record, encoded
from fetchd.model.request import Request
from fetchd.net.digests import DigestMismatchError
from fetchd.net.retry import OriginChangedError
from fetchd.origins.source import MAIN_NAMES, Source
from fetchd.pulls import lookup, reuse
from fetchd.pulls.assemble import Assembly
from fetchd.pulls.choose import Chosen, choose
from fetchd.pulls.consistency import blaming_changes, has_differing_replicas, require_one_version
from fetchd.pulls.context import PullContext
from fetchd.pulls.locked import choose_locked
from fetchd.pulls.published import (
    blaming_patches,
    if_published,
    published_facts,
    require_patches_checked,
)
from fetchd.pulls.revalidate import fresh_until
from fetchd.pulls.source_files import (
    MAX_STORED_HEADER_BYTES,
    DamagedCopyError,
    SourceFile,
    SourceFiles,
    files_of,
)
from fetchd.runtime.threads import in_thread, run_all, task_group
from fetchd.write.draft import Draft

_WAITS_FOR_A_CHANGING_ORIGIN = (0.1, 0.5, 1.5)
_MAX_FILES_FETCHED_AGAIN = 8
_MAX_FILES_CHECKED_AT_ONCE = 8

Publish = Callable[[Draft, Cache, Record], Entry]  # Given the finished files, on a thread.


@dataclass(frozen=True)
class _Wanted:
    """What the origin has now of all that was asked for, and the entry that is to hold it."""

    context: PullContext
    files: SourceFiles
    chosen: Chosen
    draft: Draft
    fingerprints: Sequence[int]  # Of `draft.slots`, which start with the tensors.

    @property
    def kept(self) -> dict[str, SourceFile]:
        return {file.name: self.files.get(file.reference) for file in self.chosen.kept}

    @property
    def tensor_fingerprints(self) -> list[int]:
        return list(self.fingerprints[: len(self.draft.tensor_slots)])


async def download(
    context: PullContext, files: SourceFiles, publish: Publish = Draft.publish
) -> Entry:
    """Each new attempt keeps what is still good of the one before."""
    waits, damaged = list(_WAITS_FOR_A_CHANGING_ORIGIN), set[str | None]()
    cached, has_replicas = await reuse.reusable_entries(context), False
    async with contextlib.AsyncExitStack() as attempts:
        while True:
            try:
                async with blaming_changes(files), blaming_patches(files):
                    entry = await _attempt(context, files, cached, publish)
            except OriginChangedError as error:
                if not waits:
                    raise
                wait, cause = waits.pop(0), f"{error.url} changed"
                await files.close()
                if not (has_replicas or files.origin.has_exact_validators):
                    # The probe can miss a rare replica, so the last try goes by bytes anyway.
                    has_replicas = not waits or await has_differing_replicas(files, error.url)
            except DigestMismatchError as error:
                if error.url in damaged or len(damaged) >= _MAX_FILES_FETCHED_AGAIN:
                    raise
                damaged.add(error.url)
                wait, cause = 0, f"{error.url} arrived damaged"
                await (await files.downloader()).forget(files.reference_of(error.url) or "")
                # The damage may lie in what was reused from an entry that no digest covered.
                if not isinstance(error, DamagedCopyError):
                    cached = [each for each in cached if each.record.digests_checked]
            else:
                await _report_doubts(context, files, entry, met_damage=bool(damaged))
                return entry
            context.report.status("retrying", f"{cause}. Fetching it again.")
            await asyncio.sleep(wait)
            attempt = context.attempt(trusts_validators=not has_replicas, damaged=set(damaged))
            files = await attempts.enter_async_context(attempt)


async def _attempt(
    context: PullContext, files: SourceFiles, cached: list[Entry], publish: Publish
) -> Entry:
    cache, source = context.cache, context.source
    kin = await in_thread(lambda: cache.of_source(context.key.source_key))
    kin = [entry for entry in kin if lookup.is_for(entry, source)]
    request, carried = _continuing(context, kin)
    files.build_on(cached)
    await files.downloader()  # Its journal says which files to ask for conditionally.

    def choose_for(held: Request) -> Awaitable[Chosen]:
        return (choose_locked if held.manifest else choose)(files, held, carried)

    is_likely = any(entry.record.destination for entry in kin)
    chosen = await if_published(context, files, request, choose_for, is_likely=is_likely)
    request = replace(request, format=chosen.form)
    await files.find_on_disk()
    wanted = await in_thread(lambda: _lay_out(context, files, chosen))
    tensors = [slot.tensor for slot in wanted.draft.slots]
    reusable = await reuse.find_reusable(tensors, wanted.fingerprints, cached, files)
    earlier = _earlier(kin, source, request)
    may_keep = earlier and any(each.id == earlier.id for each in cached)
    if earlier and may_keep and (kept := await _keep_if_unchanged(wanted, earlier)):
        return kept
    await _link(wanted, cached)
    await _fill(wanted, reusable)
    require_patches_checked(files)
    as_of = await require_one_version(files)
    is_personal = any(version.is_personal for version in files.versions().values())
    key = lookup.key_for(source, request, files.origin.caller if is_personal else "")

    def finish() -> Entry:
        record = replace(_new_record(wanted, key, as_of), shared_as=reuse.shared_as(reusable))
        entry = publish(wanted.draft, cache, record)
        if not earlier or earlier.record.key != key:
            own = [each for each in kin if not is_personal or lookup.is_own(each, source)]
            _inherit_pin(cache, entry, own)
        return entry

    return await in_thread(finish)


def _earlier(kin: list[Entry], source: Source, request: Request) -> Entry | None:
    """The version that the new entry takes the place of."""
    keys = lookup.keys_for(source, request)
    return next((entry for entry in kin if entry.record.key in keys), None)


def _continuing(context: PullContext, kin: list[Entry]) -> tuple[Request, set[str]]:
    """A new version has the form and the side files of the one before, and so its pin too."""
    request, source = context.request, context.source
    earlier = _earlier(kin, source, request)
    if request.format == "any" and earlier:
        request = replace(request, format=earlier.record.format)
    elif request.format == "any" and request.selection.is_everything:
        earlier = _earlier(kin, source, replace(request, format="original"))
    if earlier and earlier.record.has_companions:
        request = replace(request, companions=True)
    return request, set(earlier.files if earlier and earlier.record.format != "original" else ())


def _lay_out(context: PullContext, files: SourceFiles, chosen: Chosen) -> _Wanted:
    draft = Draft(context.workspace.staging, chosen.form, chosen.plan, chosen.kept)
    fingerprints = array("Q", (reuse.fingerprint_of(slot.tensor) for slot in draft.slots))
    return _Wanted(context, files, chosen, draft, fingerprints)


async def _keep_if_unchanged(wanted: _Wanted, earlier: Entry) -> Entry | None:
    """After a commit that touched only a README, say, the record is all that has to change."""
    context = wanted.context

    def is_unchanged() -> bool:
        if not (_has_same_files(earlier, wanted) and _has_same_tensors(earlier, wanted)):
            return False
        return is_whole(earlier) and not (context.request.refresh and find_damage(earlier))

    if not await in_thread(is_unchanged):
        return None
    as_of = await require_one_version(wanted.files)
    reuse.inherit_checks((slot.tensor, earlier) for slot in wanted.draft.slots)
    with contextlib.suppress(FileNotFoundError):  # It was removed meanwhile.
        return await in_thread(
            lambda: context.cache.rewrite(replace(earlier.record, **_origin_facts(wanted, as_of)))
        )
    return None


def _has_same_files(entry: Entry, wanted: _Wanted) -> bool:
    versions, kept = entry.provenance.versions, wanted.kept
    return entry.record.files.keys() == kept.keys() and all(
        file.remote.is_same_as(versions.get(file.remote.reference)) for file in kept.values()
    )


def _has_same_tensors(entry: Entry, wanted: _Wanted) -> bool:
    """In the same form and order, so that its file is the one that would be written."""
    record, plan, fingerprints = entry.record, wanted.chosen.plan, wanted.tensor_fingerprints
    slots = wanted.draft.tensor_slots
    awaits_pin = (
        file.remote.pinned_sha256 and file.remote.awaits_check
        for file in wanted.files.by_reference.values()
    )
    return (
        record.format == wanted.chosen.form
        and not any(awaits_pin)
        and all(fingerprints)
        and fingerprints == entry.provenance.fingerprints
        and entry.table.names == [slot.tensor.info.name for slot in slots]
        and entry.skipped == plan.skipped
        and record.annotations == encoded(plan.annotations)
        and all(reuse.is_current(entry, slot.tensor) for slot in slots)
    )


async def _link(wanted: _Wanted, cached: list[Entry]) -> None:
    """Share the files that this machine has already, and see that they are sound."""
    draft, kept, is_original = wanted.draft, wanted.kept, wanted.chosen.form == "original"

    def link() -> None:
        for name, file in kept.items():
            file.want_sha256()
            if file.linkable:
                draft.link(name, file.linkable)
        twins = (each for each in cached if not is_original and _has_same_tensors(each, wanted))
        twin = next((each for each in twins if not find_damage(each)), None)
        if twin and draft.link_output(twin):
            reuse.inherit_checks((slot.tensor, twin) for slot in draft.tensor_slots)

    await in_thread(link)
    on_disk = [file for file in wanted.files.by_reference.values() if file.on_disk]
    checks = run_all((file.check_on_disk() for file in on_disk), _MAX_FILES_CHECKED_AT_ONCE)
    async with task_group() as group:
        # A file that is cut short fails its check too, which names the cause and earns a retry.
        reading = group.create_task(_read_linked(draft))
        await checks
    if error := reading.result():
        raise error


async def _read_linked(draft: Draft) -> IntegrityError | None:
    try:
        await draft.read_linked()
    except IntegrityError as error:
        return error
    return None


async def _fill(wanted: _Wanted, reusable: list[reuse.ReusableSpan | None]) -> None:
    """Room is made once the spool's size is known too, so a pull that cannot fit evicts nothing."""
    workspace, draft, chosen = wanted.context.workspace, wanted.draft, wanted.chosen
    slots = draft.own_slots

    def place() -> Assembly:
        assembly = Assembly(workspace.staging, slots, chosen.main_file, not chosen.plan.skipped)
        workspace.require_space(draft.size + assembly.spool_bytes)
        workspace.expect(assembly.planned_bytes)
        draft.open()
        return assembly

    async def assemble() -> Assembly:
        try:
            return await in_thread(place)
        except StorageError:
            # A wrong shape in a manifest can ask for absurd space. If that is the cause, the
            # size of the largest tensor's file will contradict it, with a better error.
            tensors = (slot.tensor for slot in slots)
            if largest := max(tensors, key=lambda each: each.info.nbytes, default=None):
                for file in files_of(largest):
                    await file.open_for(largest.variable)
            raise

    unfilled = [slot for slot in slots if slot.crc is None]
    pairs = zip(draft.slots, reusable, strict=True)
    reused = {
        slot: span
        for slot, span in pairs
        if span and slot.crc is None and slot not in draft.borrowed
    }
    for slot, span in reused.items():
        slot.crc = span.crc
    assembly = await assemble()
    async with draft.flushing():
        if reused:
            await reuse.copy_reusable(reused)
            reuse.inherit_checks(
                (slot.tensor, reused[slot].entry if slot.crc is not None else None)
                for slot in unfilled
            )
            assembly = await assemble()  # A copy may have failed, or spared a file its digest.
        await assembly.run(await wanted.files.downloader())
        await draft.read_borrowed()


async def _report_doubts(
    context: PullContext, files: SourceFiles, entry: Entry, *, met_damage: bool
) -> None:
    if met_damage and entry.record.digests_checked:
        for removed, name in await in_thread(lambda: _remove_contradicted(context, entry)):
            context.report.notice(
                f"The cached selection {removed} had wrong values in {name!r}, and is "
                "removed. Load again whatever came from it."
            )
    # A selection leaves digests unchecked too. Warn only if a file came with none.
    remotes = [file.remote for file in files.by_reference.values()]
    lacks_one = any(each.version and not (each.digest or each.is_checked) for each in remotes)
    if files.origin.states_digests and lacks_one and not entry.record.digests_checked:
        url = context.report.url
        context.report.notice(f"{url} came with no digest, so only its size was checked.")


def _remove_contradicted(context: PullContext, sound: Entry) -> list[tuple[str, str]]:
    """A selection cannot be held to its file's digest, so damage to one shows only when a whole,
    checked copy differs from it. Gives the id of each such entry, and a tensor that was wrong."""
    removed = []
    for entry in lookup.relatives(context.cache, context.source):
        if entry.record.digests_checked or not lookup.is_same_version(entry, sound):
            continue
        if name := reuse.first_difference(entry, sound):
            context.cache.remove_folder(entry.folder)  # Its key keeps its pin.
            removed.append((entry.id, name))
    return removed


def _inherit_pin(cache: Cache, entry: Entry, kin: list[Entry]) -> None:
    """A folder and its main file have different keys, and one's entry answers for the other until
    a new version is fetched. If that entry was pinned, its successor under the other key is too."""

    def identity(each: Entry) -> object:
        return each.record.main_file, each.record.format, set(each.table.names)

    if any("source" in cache.pins_of(each) and identity(each) == identity(entry) for each in kin):
        cache.pin(entry)


def _new_record(wanted: _Wanted, key: Key, as_of: float) -> Record:
    sha256s = {name: file.sha256 for name, file in wanted.kept.items()}
    draft = wanted.draft
    pairs, whole_files = zip(draft.slots, wanted.fingerprints, strict=True), draft.whole_files
    contents = draft.contents({slot: each for slot, each in pairs if slot in whole_files}, sha256s)
    request = wanted.context.request
    return Record(
        id="",
        key=key,
        format=wanted.chosen.form,
        selection=request.selection,
        more=request.more,
        without=request.without,
        **_origin_facts(wanted, as_of),
        **contents,
    )


def _origin_facts(wanted: _Wanted, as_of: float) -> dict[str, Any]:
    """The fields of a record that say where its contents came from."""
    files, chosen, pinned = wanted.files, wanted.chosen, wanted.context.request.sha256
    origin, main_file, versions = files.origin, chosen.main_file, files.versions()
    reference, sides = main_file.remote.reference, {f.reference for f in chosen.kept if f.is_side}
    read = (each for each, version in versions.items() if not (version.absent or each in sides))
    weights = [file.remote for tensor in chosen.plan.tensors for file in files_of(tensor)]
    used = itertools.chain(read, (file.reference for file in weights))
    name, is_by_name = origin.name(reference), chosen.is_folder or origin.source.main_name
    requester, kept = origin.requester, {file.name for file in chosen.kept}
    listed = (chosen.listing or {}) if origin.commit else {}
    provenance = Provenance(
        versions,
        wanted.tensor_fingerprints,
        _headers(files),
        {each: file.sha256 for each, file in files.by_reference.items() if file.sha256},
        chosen.usual,
        None if chosen.listing is None else sorted(chosen.listing),
        {path: size for path, size in listed.items() if size is not None and path not in kept},
        bool(origin.commit) and requester.stats.answered and not requester.credentials.were_needed,
    )
    facts = {
        "source": origin.source.display,
        "used_credentials": requester.credentials.were_needed,
        "callers": (origin.caller,),
        "is_personal": any(version.is_personal for version in versions.values()),
        "main_file": reference,
        "main_name": name if name in MAIN_NAMES and is_by_name else "",
        "folder": chosen.folder,
        "is_folder": chosen.is_folder,
        "has_companions": chosen.has_companions,
        "is_usual_choice": origin.is_usual_choice(reference),
        "commit": origin.commit,
        "source_format": chosen.plan.format,
        "sha256": (pinned if main_file.remote.is_checked else None) or main_file.sha256,
        "is_one_file": all(each == reference for each in used),
        "digests_checked": all(file.is_checked for file in weights or [main_file.remote]),
        "created_at": as_of,
        "fresh_until": fresh_until(versions),
        "provenance": encoded(provenance),
    }
    return facts | published_facts(origin, is_checked=bool(facts["digests_checked"]))


def _headers(files: SourceFiles) -> dict[str, list[tuple[int, bytes]]]:
    """What the plan was read from, so that an unchanged manifest need not be fetched again."""
    read = {reference: file for reference, file in files.by_reference.items() if file.was_read}
    headers, room = {}, MAX_STORED_HEADER_BYTES
    is_crowded = sum(len(span) for file in read.values() for span in file.held.values()) > room
    for reference, file in read.items():
        # The bytes after a header only spare a request. Without the header, there is no patching.
        header = is_crowded and whole_header(file.held.get(0, b""))
        held = {0: header} if header else file.held
        spans = held.values()
        may_hold_secrets = file.is_manifest and any(b"?" in each or b"@" in each for each in spans)
        size = sum(map(len, spans))
        if not may_hold_secrets and 0 < size <= room:
            headers[reference], room = list(held.items()), room - size
    return headers
