"""Links an entry into huggingface_hub's cache, so that programs that know only that cache find it.

A blob is a hard link or a copy, never a symlink: that client deletes what a symlink leads to. So
either side can remove the model, and the other keeps it. Blobs come first, then the snapshot, and
the ref last, so a reader never finds a name without its file.

Text files are copied, since people edit them in place. The source's branch or tag is set to the
entry's commit, and a source that names a commit sets none.
"""

import contextlib
import fcntl
import filecmp
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from fetchd.cache.records import Part, is_damaged
from fetchd.cache.removal import open_entry
from fetchd.errors import FormatError, UsageError
from fetchd.model import contents
from fetchd.model.entry import Entry
from fetchd.model.manifest import path_in
from fetchd.origins import companions
from fetchd.origins.hub.cache import cache_root, folder_name
from fetchd.origins.hub.names import DEFAULT_ENDPOINT, HubName, is_commit, parse_uri
from fetchd.origins.source import parse_source
from fetchd.runtime.disk import is_text, replacing, storage_errors
from fetchd.runtime.spans import DiskSpan, SpanReader
from fetchd.write.copy import copy_checked, damaged

# transformers and its kin ask for these whether or not a model has them.
_OFTEN_ASKED = (
    *companions.USUAL_SIDE_FILES,
    *contents.SAFETENSORS_NAMES,
    "adapter_config.json",
    "chat_template.json",
    "video_preprocessor_config.json",
)
_MAX_SURE_LISTING = 999  # The Hub may cut a longer one short.


def require_hub_source(text: str) -> None:
    source = parse_source(text)
    if not (source.has_revisions or source.is_id):
        raise _not_on_the_hub(source.display)


def link_into_hub_cache(entry: Entry, asked: str, warn: Callable[[str], None]) -> Path:
    """Gives the snapshot's folder. The repository and revision are spelled as in `asked`."""
    name, commit = _hub_name(entry, asked), entry.commit
    if not commit:
        message = f"The endpoint names no commit for {entry.source}, and the Hub's cache needs one."
        raise FormatError(message, url=entry.source)
    root = cache_root()
    repository = root / folder_name(name)
    snapshot = repository / "snapshots" / commit
    with open_entry(entry), storage_errors(root):  # Keeps eviction away.
        blobs, copied = {}, []
        for path, stored in entry.record.files.items():
            blob = blobs[path] = repository / "blobs" / _etag(entry, path)
            with _blob_lock(root / ".locks" / repository.name / f"{blob.name}.lock"):
                if _put(entry, path, blob) and not is_text(path):
                    copied.append(stored.size)
        for path, blob in blobs.items():
            _point(entry, path, snapshot / (entry.folder_reference + path), blob)
        _note_absent(entry, repository / ".no_exist" / commit)
        if not is_commit(name.revision):
            _write_ref(repository / "refs" / name.revision, commit)
    if copied:
        warn(
            f"{sum(copied):,} bytes were copied to {root}, where fetchd's files cannot be linked. "
            "Keep both caches on one volume, and under one user, to store them once."
        )
    return snapshot


def _not_on_the_hub(shown: str) -> UsageError:
    return UsageError(f"--hub-cache takes sources on the Hub, and {shown} is not one.", url=shown)


def _hub_name(entry: Entry, asked: str) -> HubName:
    source = parse_source(asked)
    if source.has_revisions:
        name = parse_uri(source.url)
    elif entry.source.startswith(("hf://", DEFAULT_ENDPOINT)) and entry.commit:
        name = parse_uri(entry.source)
    else:
        raise _not_on_the_hub(entry.source)
    if not path_in("", name.revision):
        raise UsageError(f"The revision {name.revision!r} cannot be a name in the Hub's cache.")
    return name


def _etag(entry: Entry, path: str) -> str:
    """The name that the Hub's client would give the blob, if the endpoint has stated it."""
    stored = entry.record.files[path]
    version = entry.provenance.versions.get(entry.folder_reference + path)
    digest = version.digest if version else None
    return digest.hex if digest and re.fullmatch("[0-9a-f]+", digest.hex) else stored.sha256


@contextlib.contextmanager
def _blob_lock(path: Path) -> Iterator[None]:
    """It only keeps that client from starting a download, so a running one is not awaited."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(open(path, "ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _put(entry: Entry, name: str, target: Path) -> bool:
    """True if it took a copy. A file that is there gives way to a link, which frees its room."""
    ours = entry.stored_files[name]
    if is_there := target.is_file():
        if target.samefile(ours) and not target.is_symlink():
            return False
        _require_sound(entry, name)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A symlink leads into that client's shared store, which keeps its file in any case.
    is_shared = is_there and target.is_symlink() and target.resolve() != ours.resolve()
    if not (is_text(name) or (is_shared and filecmp.cmp(ours, target, shallow=False))):
        with contextlib.suppress(OSError), replacing(target) as temporary:
            os.link(ours, temporary)
        if target.is_file() and target.samefile(ours) and not target.is_symlink():
            return False
    if is_there and (is_shared or not target.is_symlink()) and filecmp.cmp(ours, target, False):
        return False
    with replacing(target) as temporary:
        copy_checked(entry, name, temporary)
    return True


def _require_sound(entry: Entry, name: str) -> None:
    stored = entry.record.files[name]
    whole = Part(name, [DiskSpan(entry.stored_files[name], 0, stored.size)], stored.crc)
    with SpanReader() as reader:
        if is_damaged(reader, whole):
            raise damaged(entry, name)


def _point(entry: Entry, name: str, pointer: Path, blob: Path) -> None:
    """Inside its own cache, that client's layout is a relative symlink, where the disk has them."""
    relative = os.path.relpath(blob, pointer.parent)
    if pointer.is_symlink() and os.readlink(pointer) == relative:
        return
    pointer.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(pointer) as temporary:
            temporary.symlink_to(relative)
    except OSError:
        _put(entry, name, pointer)


def _note_absent(entry: Entry, folder: Path) -> None:
    """Each mark saves that client a request."""
    listing = entry.provenance.listing
    # Only the Hub's own listing is whole, and then every file has an ETag.
    is_sure = all(each.etag or each.absent for each in entry.provenance.versions.values())
    if listing is None or len(listing) > _MAX_SURE_LISTING or not is_sure:
        return
    for name in {*_OFTEN_ASKED} - {*listing, *entry.record.files}:
        mark = folder / (entry.folder_reference + name)
        mark.parent.mkdir(parents=True, exist_ok=True)
        if not mark.exists():
            mark.touch()


def _write_ref(ref: Path, commit: str) -> None:
    if ref.is_file() and ref.read_bytes() == commit.encode():
        return
    ref.parent.mkdir(parents=True, exist_ok=True)
    with replacing(ref) as temporary:
        temporary.write_text(commit)  # Some readers would keep a newline.
