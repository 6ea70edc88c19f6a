"""Makes one form or selection of an entry from another, with no download."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from fetchd.cache.records import find_damage
from fetchd.cache.removal import open_entry
from fetchd.cache.staging import Staging
from fetchd.errors import IntegrityError
from fetchd.formats.local import FolderSource
from fetchd.formats.registry import read_plan
from fetchd.formats.safetensors import tensor_order
from fetchd.model.entry import Entry, Key, Provenance, Record, StoredFile, encoded
from fetchd.model.manifest import path_in
from fetchd.model.plan import Plan
from fetchd.model.request import Form, Request, Selection, only_globs
from fetchd.net.digests import DigestCheck
from fetchd.origins.source import Source
from fetchd.pulls import lookup
from fetchd.pulls.context import PullContext
from fetchd.pulls.workspace import Workspace
from fetchd.runtime.spans import DiskSpan, SpanReader
from fetchd.runtime.threads import check_cancelled, in_thread, thread_exit_stack
from fetchd.write.draft import Draft, KeptFile
from fetchd.write.output import fill_locally


async def convert(context: PullContext, parent: Entry) -> Entry:
    """The new entry inherits all that its parent knows of the origin."""
    cache, source, workspace = context.cache, context.source, context.workspace
    request = _concrete(context, parent)
    form = request.form
    await in_thread(workspace.open)
    async with thread_exit_stack() as opened:
        await in_thread(lambda: opened.enter_context(open_entry(parent)))  # Keeps eviction away.
        kept = await in_thread(lambda: _kept_files(context, parent, request))
        plan = await _plan(context, parent, request, kept)
        draft = await fill_draft(workspace, form, plan, kept)

    def finish() -> Entry:
        files = parent.record.files
        by_name = dict(zip(parent.tensors, parent.provenance.fingerprints, strict=False))
        fingerprints = {slot: by_name.get(slot.tensor.info.name, 0) for slot in draft.tensor_slots}
        contents = draft.contents(fingerprints, {name: files[name].sha256 for name in files})
        for name, file in contents["files"].items():
            if name in files and file.crc != files[name].crc:
                raise _damaged(parent, name)
        key = lookup.key_beside(parent, source, request)
        provenance = _inherited(parent, contents["files"])
        lost, usual = parent.files.keys() - contents["files"].keys(), provenance.usual or files
        more, without = _globs(source, parent.record, request, kept)
        record = replace(
            parent.record,
            key=key,
            source=parent.source if source.is_id else source.display,
            is_folder=not lookup.names_main_file(source, parent),
            format=form,
            selection=request.selection,
            more=more,
            without=without,
            source_format=plan.format,
            has_companions=parent.record.has_companions and not lost & {*usual},
            provenance=encoded(replace(provenance, fingerprints=list(fingerprints.values()))),
            **contents,
        )
        return draft.publish(cache, record, current=_is_latest(context, parent, key))

    return await in_thread(finish)


def _globs(
    source: Source, parent: Record, request: Request, kept: list[KeptFile]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that would choose the kept files from the source. An id's apply to its entry."""
    if not source.is_id or request.form != "original":
        return request.more, request.without
    if not parent.without:
        return tuple(sorted({*parent.more, *request.more})), request.without
    return only_globs([file.name for file in kept])


async def fill_draft(workspace: Workspace, form: Form, plan: Plan, kept: list[KeptFile]) -> Draft:
    """From files that are all on this machine."""

    def begin() -> Draft:
        draft = Draft(workspace.staging, form, plan, kept)
        for file in kept:
            assert isinstance(file.whole, DiskSpan)
            draft.link(file.name, file.whole.path)
        workspace.require_space(draft.size)
        draft.open()
        return draft

    draft = await in_thread(begin)
    await draft.read_linked()
    async with draft.flushing():
        await fill_locally([slot for slot in draft.own_slots if slot.crc is None])
        await draft.read_borrowed()
    return draft


def _inherited(parent: Entry, files: Mapping[str, StoredFile]) -> Provenance:
    """With every digest that either entry knows, and without the side files that were left out."""
    provenance, before = parent.provenance, parent.record.files
    left_out = {before[name].reference for name in parent.files.keys() - files.keys()}
    kept = (*before.values(), *files.values())
    sha256s = provenance.sha256s | {file.reference: file.sha256 for file in kept if file.sha256}
    versions = {ref: each for ref, each in provenance.versions.items() if ref not in left_out}
    return replace(
        provenance,
        versions=versions,
        sha256s={ref: each for ref, each in sha256s.items() if ref in versions},
        headers={ref: each for ref, each in provenance.headers.items() if ref in versions},
    )


async def stored_plan(context: PullContext, entry: Entry, selection: Selection) -> Plan:
    """The plan that takes the selected tensors out of an entry, in whatever form it has."""
    if entry.record.is_mappable:
        return await in_thread(lambda: entry.plan(selection))
    if damaged := await in_thread(lambda: find_damage(entry)):  # Its tensors have no CRCs.
        raise _damaged(entry, damaged[0])
    sizes = {name: file.size for name, file in entry.record.files.items()}
    spans = {name: DiskSpan(path, 0, sizes[name]) for name, path in entry.stored_files.items()}
    staging = await in_thread(context.workspace.open)
    plan = await read_files(staging, entry.main_path, entry.source, spans, selection)
    names = [tensor.info.name for tensor in plan.tensors] + plan.skipped
    await in_thread(lambda: selection.choose(names, entry.source))
    return plan


async def read_files(
    staging: Staging, main_path: str, url: str, spans: Mapping[str, DiskSpan], selection: Selection
) -> Plan:
    """Read a plan from original files."""
    main = FolderSource(spans, main_path, url, staging.scratch_path)
    return await read_plan(main.as_local(), selection.matcher())


def _concrete(context: PullContext, parent: Entry) -> Request:
    """What is to be made. An id means all that it holds, in the form that it has."""
    request, record = context.request, parent.record
    is_usable = request.format == "any" and record.format == "original" and record.is_mappable
    if is_usable and request.manifest and parent.files.keys() - request.manifest.files.keys():
        # Only side files that the lock lacks must go, so the weights can be linked.
        absent = tuple(request.manifest.files.keys() - record.files.keys())
        return replace(request, format="original", include=(), exclude=(), without=absent)
    if not context.source.is_id:
        return replace(request, format=request.form)
    selection = record.selection if request.selection.is_everything else request.selection
    is_as_stored = request.format in (None, "any") and record.format != "original"
    form = record.format if is_as_stored else request.form
    return replace(request, format=form, include=selection.include, exclude=selection.exclude)


def _kept_files(context: PullContext, parent: Entry, request: Request) -> list[KeptFile]:
    stored = {
        name: KeptFile(
            name, DiskSpan(parent.stored_files[name], 0, file.size), file.reference, file.is_side
        )
        for name, file in parent.record.files.items()
    }
    if request.form != "original":
        allowed = request.manifest.files if request.manifest else stored
        return [file for file in stored.values() if file.is_side and file.name in allowed]
    wanted = lookup.paths_wanted(parent, context.source, request)
    rebuilt = _rebuilt(context, parent) if wanted - stored.keys() else ()
    every = {file.name: file for file in rebuilt} | stored
    return [every[name] for name in sorted(wanted)]


async def _plan(
    context: PullContext, parent: Entry, request: Request, kept: list[KeptFile]
) -> Plan:
    if request.form != "original":
        return await stored_plan(context, parent, request.selection)
    spans = {file.name: file.whole for file in kept if isinstance(file.whole, DiskSpan)}
    if not (parent.record.source_format and spans.keys() >= set(parent.weights_paths)):
        return Plan("", None, [])
    staging = context.workspace.staging
    return await read_files(staging, parent.main_path, parent.source, spans, Selection())


def _rebuilt(context: PullContext, entry: Entry) -> Iterator[KeptFile]:
    """A safetensors file is its header and then its tensors, and an entry has both."""
    if damaged := find_damage(entry):
        raise _damaged(entry, damaged[0])
    provenance, record = entry.provenance, entry.record
    context.workspace.require_space(record.size)
    for reference in entry.weights_references:
        version, path = provenance.versions[reference], context.workspace.staging.scratch_path()
        pinned = record.sha256 if reference == record.main_file and not record.destination else None
        pinned = pinned or provenance.sha256s.get(reference)
        check = DigestCheck(entry.source, version.size, version.digest, pinned)
        with path.open("wb") as file:
            for chunk in _contents(entry, dict(provenance.headers[reference])[0], version.size):
                check_cancelled()
                check.update(chunk)
                file.write(chunk)
            size = file.tell()
        check.finish()
        name = path_in(entry.folder_reference, reference)
        assert name
        yield KeptFile(name, DiskSpan(path, 0, size), reference, is_side=False)


def _contents(entry: Entry, head: bytes, size: int | None) -> Iterator[bytes | memoryview]:
    header, names = (head, []) if len(head) == size else tensor_order(head, entry.source)
    yield header
    with SpanReader() as reader:
        for tensor in map(entry.tensors.__getitem__, names):
            yield from reader.chunks(entry.span_of(tensor))


def _damaged(entry: Entry, name: str) -> IntegrityError:
    message = f"The cached {name} is damaged. Run `fetchd verify --repair {entry.id}`."
    return IntegrityError(message, url=entry.source)


def _is_latest(context: PullContext, parent: Entry, key: Key) -> bool:
    """An id or a lock can name an old version, which must not take a newer one's key and pin."""
    cache, made = context.cache, parent.record.created_at
    if not cache.is_current(parent):
        return False
    if not (context.source.is_id or context.request.manifest):
        return True
    records = (entry.record for entry in cache.of_source(key.source_key))
    return not any(each.key == key and each.created_at > made for each in records)
