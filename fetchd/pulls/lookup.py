"""Which cached entry answers a request. This reads the disk, and never opens a socket."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Iterable
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from fetchd.cache.records import is_whole
from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.errors import NotCachedError, NotFoundError, UsageError
from fetchd.model.entry import Entry, JustRemovedError, Key
from fetchd.model.manifest import Manifest, is_glob, path_in, pick
from fetchd.model.request import Request, Selection, sha256_pins_nothing
from fetchd.net.urls import MASK
from fetchd.origins.hub.names import parse_uri
from fetchd.origins.source import ANONYMOUS, MAIN_NAMES, Source, parse_source, source_for
from fetchd.pulls.lockfile import LockFile, at_commit
from fetchd.runtime.disk import storage_errors


def _short_hash(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]


def source_of(request: Request, settings: Settings) -> Source:
    """A request's source, at the commit that its lock names."""
    commit = request.manifest.commit if request.manifest else None
    return at_commit(source_for(request, settings), commit)


def under_lock(request: Request, settings: Settings) -> Request:
    """The request, bound to the settings' lock file if there is one and it is not bound yet."""
    if request.manifest or not settings.lock:
        return request
    return LockFile(settings.lock).hold(request)


def commit_of(source: Source) -> str | None:
    return parse_uri(source.url).revision if source.is_pinned else None


def has_query(source: Source) -> bool:
    """One that may choose the content, and whose values are never stored."""
    return source.kind == "web" and MASK in source.display.partition("?")[2]


def _address(source: Source) -> str:
    """The source as a reference."""
    if source.has_revisions:
        return parse_uri(source.url).path
    return source.url.partition("?")[0] if source.kind == "web" else source.url


def is_file_named(source: Source, main_path: str) -> bool:
    """Does the source name its main file, and not that file's folder?"""
    name = _address(source).rpartition("/")[2]
    return bool(name) and main_path == (unquote(name) if source.kind == "web" else name)


def folder_for(source: Source, main_path: str) -> str:
    """The reference of the folder in which a source's main file has this path."""
    address = _address(source)
    if is_file_named(source, main_path):
        return address[: address.rfind("/") + 1]
    return f"{address.rstrip('/')}/" if address else ""


def hashed(source: Source) -> str:
    """A source's name in the cache."""
    return _short_hash(source.source_key)


def imported_name(display: str, original: str) -> str:
    """The name of a bundle's entry whose source has a query. A bundle holds no query's values, only
    the `original` name, which alone would let it claim the place of any other source."""
    return _short_hash((display, original))


def _names_of(source: Source) -> list[str]:
    own = hashed(source)
    return [own, imported_name(source.display, own)] if has_query(source) else [own]


def _key(source_key: str, main_name: str, request: Request) -> Key:
    """Side files add to an npz, and stay through its later versions. For originals they choose."""
    is_original = request.form == "original"
    chosen: object = (request.files, request.without) if is_original else request.selection
    if is_original and request.manifest:
        chosen = request.locked_paths
    if request.alone:
        chosen = "alone"
    return Key(source_key, _short_hash((main_name, request.form, chosen)), main_name)


def key_for(source: Source, request: Request, caller: str = "") -> Key:
    """Where each caller gets files of their own, one's pull must not replace another's entry."""
    key = _key(hashed(source), source.main_name, request)
    if caller not in ("", ANONYMOUS):
        return Key(key.source_key, _short_hash((key.variant, caller)), key.main_name)
    return key


def keys_for(source: Source, request: Request) -> set[Key]:
    """Every key that this caller's answer may have."""
    return {key_for(source, request, caller) for caller in ("", *source.callers)}


def key_beside(parent: Entry, source: Source, request: Request) -> Key:
    """For an entry that is made from another."""
    if source.is_id:
        own = parent.record.key
        key = _key(own.source_key, own.main_name, request)
        # Globs choose among the entry's files, and would choose others among the source's.
        is_chosen = request.form == "original"
        return replace(key, variant=_short_hash((own.variant, key.variant))) if is_chosen else key
    caller = source.far_caller if source.far_caller in parent.record.callers else source.caller
    return key_for(source, request, caller if parent.record.is_personal else "")


def work_key(source: Source, request: Request) -> Key:
    """Names a download's lock and its unfinished work. Forms share one, as each supplies others."""
    return key_for(source, replace(request, format=None))


def _has_audience(entry: Entry) -> bool:
    return entry.record.is_personal and any(v.audience for v in entry.provenance.versions.values())


def is_for(entry: Entry, source: Source) -> bool:
    """Could the origin confirm this entry for this caller?"""
    return bool(source.callers & {*entry.record.callers}) or not _has_audience(entry)


def is_own(entry: Entry, source: Source) -> bool:
    """May this caller be given the entry without asking the origin?"""
    callers = entry.record.callers
    # Release 0.1.0 stored no caller, and did not record which server a bucket was on.
    is_anyones = "" in callers and not entry.record.is_personal and source.server is None
    return bool(source.callers & {*callers}) or is_anyones


def relatives(cache: Cache, source: Source) -> list[Entry]:
    """The current entries of a source in any format and selection, newest first."""
    entries = (entry for name in _names_of(source) for entry in cache.of_source(name))
    return _newest_first(entry for entry in entries if _came_from(entry, source))


def _newest_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.record.created_at, reverse=True)


def other_revisions(cache: Cache, source: Source) -> list[Entry]:
    """Entries from elsewhere in the repository, with checked digests."""
    source_key = hashed(source)
    return [
        entry
        for entry in (cache.of_repository(source.display) if source.has_revisions else ())
        if entry.record.commit
        and entry.record.digests_checked
        and not (entry.record.key.source_key == source_key and _came_from(entry, source))
        and source.shares_repository_with(entry.source)
        and cache.is_current(entry)
    ]


def _came_from(entry: Entry, source: Source) -> bool:
    record = entry.record
    if source.main_name:
        return record.main_name == source.main_name
    if record.key.main_name:  # Pulled by name. A folder is sure to choose only the first name.
        return record.key.main_name == MAIN_NAMES[0]
    return bool(record.main_name) or record.is_folder or not source.is_surely_folder


def entries_named(cache: Cache, source_or_id: str) -> list[Entry]:
    """The entry of an id, or every entry of a source, old versions included."""
    source = parse_source(source_or_id)
    if source.is_id:
        entries = list(filter(None, [cache.by_id(source.url)]))
    else:
        entries = [entry for entry in _versions(cache, source) if _came_from(entry, source)]
        if source.is_pinned:
            entries = entries or _of_commit(cache, source)
        # What `ls` printed may be redacted. It does not name a bucket's server, though.
        entries = entries or [
            each
            for each in cache.entries()
            if each.source == source_or_id and not (source.server and any(each.record.callers))
        ]
    if not entries:
        raise not_cached(source)
    return entries


def _versions(cache: Cache, source: Source) -> list[Entry]:
    return [entry for name in _names_of(source) for entry in cache.versions_of(name)]


def not_cached(source: Source, hint: str = "`fetchd ls` lists what is.") -> NotCachedError:
    hint = source.doubt if source.meant else hint
    return NotCachedError(f"{source.display} is not in the cache. {hint}", url=source.display)


def find_copy(cache: Cache, source: Source, request: Request) -> Entry | None:
    """The best entry that holds all that was asked for, fresh or not."""
    if source.is_id:
        return _find_id(cache, source, request)
    if request.manifest:
        return _find_locked(cache, source, request, request.manifest)
    copy = _best_of(relatives(cache, source), source, request)
    if source.is_pinned and not request.alone and not (copy and is_exact(copy, request, source)):
        return _best_of(_of_commit(cache, source), source, request) or copy
    return copy


def _of_commit(cache: Cache, source: Source) -> list[Entry]:
    from fetchd.pulls.commits import copies_of_commit

    return copies_of_commit(cache.of_repository(source.display), source, hashed)


def _find_locked(
    cache: Cache, source: Source, request: Request, manifest: Manifest
) -> Entry | None:
    """Digests say which version an entry is, so an old one or another revision's will do too."""
    entries = _versions(cache, source)
    if source.has_revisions:
        folder = folder_for(source, manifest.main_file)
        entries += [
            each
            for each in cache.of_repository(source.display)
            if source.shares_repository_with(each.source)
            and each.folder_reference == folder
            # Only its key tells which endpoint an entry came from.
            and each.record.key.source_key == hashed(parse_source(each.source))
        ]
    copies = [
        each
        for each in _newest_first({entry.id: entry for entry in entries}.values())
        if _serves_offline(each, source)
        and _agrees(each, manifest)
        and _covers(each, source, request)
    ]
    # Every form is the same version, so the choice must not depend on which was made last.
    copies.sort(
        key=lambda each: (not is_exact(each, request, source), each.record.format != "original")
    )
    return next(filter(is_whole, copies), None)


def _agrees(entry: Entry, manifest: Manifest) -> bool:
    """Is it known to be made from the locked files? Side files that they lack do not count."""
    if entry.main_path != manifest.main_file or entry.record.is_on_trust:
        return False
    known = {path: blob.sha256 for path, blob in entry.manifest.files.items()}
    versions, headers = entry.provenance.versions, entry.provenance.headers
    for reference, spans in headers.items():  # An index is not hashed unasked, but it is stored.
        head, path = dict(spans).get(0), path_in(entry.folder_reference, reference)
        if path and path not in known and head and len(head) == versions[reference].size:
            known[path] = hashlib.sha256(head).hexdigest()
    blobs, stored = manifest.files, entry.record.files
    paths = {*entry.weights_paths, *(stored.keys() & blobs.keys())}
    if entry.record.format == "original":
        paths = {path for path in stored if path in blobs or not stored[path].is_side}
    sizes = {path_in(entry.folder_reference, ref): each.size for ref, each in versions.items()}
    return all(
        path in blobs
        and known.get(path) == blobs[path].sha256
        and sizes.get(path) in (None, blobs[path].size)
        for path in paths
    )


def _best_of(entries: list[Entry], source: Source, request: Request) -> Entry | None:
    for entry in entries:
        _refuse_idle_sha256(entry, source, request)
    is_usable = _serves_offline if request.offline else is_for
    copies = [
        each
        for each in entries
        if is_usable(each, source) and _covers(each, source, request) and is_whole(each)
    ]
    if any(is_own(each, source) and each.record.is_personal for each in copies):
        copies = [each for each in copies if is_own(each, source)]
    key = key_for(source, request)
    exact = [entry for entry in copies if is_exact(entry, request, source)]
    exact.sort(key=lambda entry: entry.record.key != key)
    if exact and (exact[0] is copies[0] or is_same_version(exact[0], copies[0])):
        return exact[0]
    return copies[0] if copies else None


def _refuse_idle_sha256(entry: Entry, source: Source, request: Request) -> None:
    """With another digest, the origin may have one file by now, so it is asked if it can be."""
    record = entry.record
    is_settled = request.offline or source.is_id or request.sha256 == record.sha256
    if request.sha256 and is_settled and record.source_format and not record.is_one_file:
        raise sha256_pins_nothing(source.display)


def _serves_offline(entry: Entry, source: Source) -> bool:
    """An image is often built with a token, and run with none."""
    return is_own(entry, source) or not (source.has_credentials or entry.record.is_personal)


def _find_id(cache: Cache, source: Source, request: Request) -> Entry:
    entry = cache.whole_by_id(source.url)
    if entry is None and cache.by_id(source.url):
        hint = f"Its files are damaged. Run `fetchd verify --repair {source.url}`."
        raise not_cached(source, hint)
    if entry is None:
        raise not_cached(source)
    _refuse_idle_sha256(entry, source, request)
    # Of an id, no selection means all that it holds.
    held = entry.record.selection if request.selection.is_everything else request.selection
    asked = replace(request, include=held.include, exclude=held.exclude, companions=False)
    if not _covers(entry, source, asked):
        if asked.form != "original" and not entry.record.source_format:
            message = f"{entry.id} holds files that were not read as tensors"
            raise UsageError(f"{message}. Name their source instead: {entry.source}")
        raise UsageError(f"{entry.id} does not hold all that was asked for. Pull {entry.source}.")
    return entry


def answers(entry: Entry, source: Source, request: Request) -> bool:
    """Would `find_copy` consider this entry, which has the source's key?"""
    return _came_from(entry, source) and _covers(entry, source, request)


def _covers(entry: Entry, source: Source, request: Request) -> bool:
    """Does it hold all that was asked for, in this form or one that this can be made from?"""
    record = entry.record
    if request.alone:
        return _was_made_for(entry, source, request)
    proved = None if record.is_on_trust else record.sha256
    if request.sha256 not in (None, proved) or _lacks_companions(entry, source, request):
        return False
    if request.form == "original":
        return _has_originals(entry, source, request)
    has_files = record.files.keys() >= set(request.files)
    return has_files and bool(record.source_format) and _has_tensors(entry, request)


def _lacks_companions(entry: Entry, source: Source, request: Request) -> bool:
    record = entry.record
    if request.manifest:
        return _lacks_locked_companions(entry, source, request, request.manifest)
    if record.has_companions or source.is_id:
        return False
    if record.commit and record.format != "original" and entry.provenance.usual is None:
        return False  # On the Hub they come with every pull, which release 0.1.0 did not record.
    if request.form != "original":
        return request.companions or source.has_revisions
    left_them_out = request.without and _was_made_for(entry, source, request)
    return not (left_them_out or names_main_file(source, entry))


def _lacks_locked_companions(
    entry: Entry, source: Source, request: Request, manifest: Manifest
) -> bool:
    """A lock may also name files that only `get` takes, and only the origin tells those apart."""
    if request.form == "original" or not (request.companions or source.has_revisions):
        return False
    record = entry.record
    has_looked = record.has_companions or (record.commit and record.format != "original")
    if has_looked and manifest.commit in (record.commit, *record.other_commits):
        return False
    return not manifest.files.keys() <= {*entry.weights_paths, *record.files}


def _was_made_for(entry: Entry, source: Source, request: Request) -> bool:
    """For these very globs, so that its files are the ones that they mean."""
    key = entry.record.key
    return (
        not request.manifest
        and key.variant in {each.variant for each in keys_for(source, request)}
        and key.source_key in _names_of(source)
    )


def _has_originals(entry: Entry, source: Source, request: Request) -> bool:
    record = entry.record
    if _was_made_for(entry, source, request):
        return True
    if (
        any(map(is_glob, request.files))
        and not request.manifest
        and entry.provenance.listing is None
    ):
        return False
    if not (wanted := paths_wanted(entry, source, request)):
        return False  # The origin's answer says which glob is at fault.
    missing = wanted - record.files.keys()
    return not missing or (missing <= set(entry.weights_paths) and can_rebuild(entry))


def can_rebuild(entry: Entry) -> bool:
    """Are the source's own safetensors files all there, as headers and tensors?"""
    record, provenance = entry.record, entry.provenance
    if record.format == "original" or record.source_format != "safetensors" or entry.skipped:
        return False
    from fetchd.formats.safetensors import whole_header

    data_bytes = 0
    for reference in entry.weights_references:
        head = dict(provenance.headers.get(reference, [])).get(0, b"")
        size = provenance.versions[reference].size
        if size and (header := whole_header(head)):
            data_bytes += size - len(header)
        elif not (head and len(head) == size):
            return False
    # Shards may hold tensors that their index leaves out, or takes from another shard.
    return data_bytes == sum(entry.table.sizes) and all(entry.weights_paths)


def paths_wanted(entry: Entry, source: Source, request: Request) -> set[str]:
    """The files that a request for originals means, in this entry's version of the source."""
    if request.manifest:
        return set(request.locked_paths)
    usual, listing = entry.provenance.usual, entry.provenance.listing
    if source.is_id and entry.record.without:
        usual = list(entry.record.files)
    elif usual is None or source.is_id:
        usual = [*entry.weights_paths, *entry.record.files]
    return pick(usual, listing or (), request.files, request.without)


def _has_tensors(entry: Entry, request: Request) -> bool:
    if entry.record.selection in (request.selection, Selection()):
        return True
    return not any(map(request.selection.matcher(), entry.skipped))


def names_main_file(source: Source, entry: Entry) -> bool:
    record = entry.record
    if source.is_id or source.display == record.source:
        return not (record.is_folder or (record.main_name and not record.key.main_name))
    address = source.url.partition("?")[0] if source.kind == "web" else source.url
    return address.endswith("/" + record.main_file.partition("?")[0].rpartition("/")[2])


def as_named(entry: Entry, source: Source) -> Entry:
    """One entry of originals answers for a folder and for its main file, with either as `path`."""
    record = entry.record
    if record.format == "original":
        record = replace(record, is_folder=not names_main_file(source, entry))
    if commit := commit_of(source):  # It may have been fetched at another, with the same files.
        record = replace(record, commit=commit)
    return entry if record is entry.record else dataclasses.replace(entry, record=record)


def manifest_of(entry: Entry, source: Source) -> Manifest:
    """Of the files that an entry of originals holds, under the name that it was asked for by."""
    known = entry.manifest
    files = {path: known.files[path] for path in sorted(entry.record.files)}
    return replace(known, source=entry.source if source.is_id else source.display, files=files)


def is_exact(entry: Entry, request: Request, source: Source) -> bool:
    """Can a copy be handed out as it is? If not, the answer must be converted from it."""
    record = entry.record
    if request.manifest and not record.files.keys() <= request.manifest.files.keys():
        return False
    if request.format == "any":
        takes_all = request.selection in (record.selection, Selection())
        return record.is_mappable and (takes_all or _chosen(entry, request) is not None)
    is_as_stored = source.is_id and not request.format and record.format != "original"
    if not (is_as_stored or record.format == request.form):
        return False
    if record.format == "original":
        is_made_for_it = _was_made_for(entry, source, request)
        return is_made_for_it or paths_wanted(entry, source, request) == record.files.keys()
    if request.selection in (record.selection, Selection()):
        return True
    chosen = _chosen(entry, request)
    return chosen is not None and len(chosen) == record.tensor_count


def _chosen(entry: Entry, request: Request) -> list[str] | None:
    """None if a glob matches nothing. The origin may have such a tensor by now."""
    with contextlib.suppress(NotFoundError):
        return request.selection.choose([*entry.tensors, *entry.skipped], entry.source)
    return None


def is_same_version(older: Entry, newer: Entry) -> bool:
    if older.record.created_at == newer.record.created_at:  # One was converted from the other.
        return True
    ours, theirs = older.provenance.versions, newer.provenance.versions
    return all(theirs[ref].unchanged_since(ours[ref]) for ref in ours.keys() & theirs.keys())


def is_out_of_reach(source: Source, request: Request) -> bool:
    """Is the caller offline? Local files take no connection, so they can be read even then."""
    return (request.offline or source.is_offline) and not source.is_local


def needs_no_origin(entry: Entry, source: Source, request: Request) -> bool:
    """Is a copy good without asking?"""
    if source.is_id or request.manifest or is_out_of_reach(source, request):
        return True
    if request.refresh:
        return False
    if source.is_pinned:
        from fetchd.pulls.commits import is_provisional

        return not is_provisional(entry)
    if source.digest or (request.sha256 and entry.record.is_one_file and not request.files):
        return True
    return trusts_max_age(entry, source) and time.time() < entry.record.fresh_until


def trusts_max_age(entry: Entry, source: Source) -> bool:
    """A max-age holds only among callers who send no credentials but those in the URL's query."""
    if source.caller or (entry.record.used_credentials and not source.has_secrets):
        return False
    return not (source.is_google_link or may_name_another_file(source, entry))


def may_name_another_file(source: Source, entry: Entry) -> bool:
    """Only the origin can say that "x" means the folder "x/" that an entry was pulled from."""
    record = entry.record
    is_from_folder = (bool(record.main_name) or record.is_folder) and entry.source != source.display
    return source.may_be_file_and_folder and is_from_folder


def peek(cache: Cache, request: Request, settings: Settings) -> Entry | None:
    """The answer to a request, if it is ready as it stands."""
    request = under_lock(request, settings).cleaned()
    source = source_of(request, settings)
    entry = find_copy(cache, source, request)
    if entry and needs_no_origin(entry, source, request) and is_exact(entry, request, source):
        return as_named(entry, source)
    return None


def use(cache: Cache, entry: Entry, request: Request, settings: Settings) -> None:
    """Raises JustRemovedError if an evictor was quicker."""
    if not request.pin:
        return cache.use(entry)
    source = source_for(request, settings)
    if request.manifest or settings.lock:  # A source's pin would move on from the locked version.
        return cache.use(entry, "id")
    # A commit may be answered by a branch's entry, whose key would move on from it.
    is_own_key = (
        not source.is_id and key_for(source, request).source_key == entry.record.key.source_key
    )
    return cache.use(entry, "source" if is_own_key else "id")


def take_hit(cache: Cache, request: Request, settings: Settings) -> Entry | None:
    """`peek` and `use`. None also if an evictor came between them."""
    with contextlib.suppress(JustRemovedError), storage_errors(cache.root):
        if entry := peek(cache, request, settings):
            use(cache, entry, request, settings)
        return entry
    return None
