"""One push: the blobs that a target lacks, and then the manifest."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import msgspec

from fetchd.errors import UsageError
from fetchd.events import Reporter
from fetchd.model.entry import Entry
from fetchd.model.manifest import Blob
from fetchd.model.publication import (
    LAYOUT,
    MAX_DEPTH,
    Patch,
    Publication,
    PublishedManifest,
    StoredBlob,
    clean_tag,
)
from fetchd.publishing.patches import earlier_paths
from fetchd.publishing.progress import reporting
from fetchd.publishing.target import Content, IncompleteError, Target
from fetchd.runtime.threads import in_thread, run_all

_LARGE_BLOBS_AT_ONCE = 3
_REQUESTS_AT_ONCE = 16
_SMALL_BYTES = 4 << 20  # Round trips are what such a blob costs, and not the link or memory.
_TRIES_BESIDE_A_REMOVAL = 4

Files = Mapping[str, Content]  # By path.
# Given the previous version, the patches that are worth sending, by the path that each makes.
MakePatches = Callable[[Publication, Files], Awaitable[Files]]


class Published(msgspec.Struct, frozen=True):
    """What a push did."""

    url: str  # The source that names it: its tag, or else the latest version.
    sha256: str  # Of its manifest, which pins all of it.
    size: int  # Of its files.
    sent_bytes: int  # Of the files and patches that were not there yet.
    patch_bytes: int  # Of its patches from the version before.
    removed_versions: int


@dataclass(frozen=True)
class PushOptions:
    tag: str | None = None
    keep: int | None = None
    full_every: int = 1

    def checked(self) -> "PushOptions":
        if self.keep is not None and not (type(self.keep) is int and self.keep >= 1):
            raise UsageError("keep is a number of versions, and at least 1.")
        if not (type(self.full_every) is int and 1 <= self.full_every <= MAX_DEPTH):
            raise UsageError(f"full_every is a number of versions, from 1 to {MAX_DEPTH}.")
        tag = None if self.tag is None else clean_tag(self.tag)
        return PushOptions(tag, self.keep, self.full_every)


def contents_of_entry(entry: Entry) -> dict[str, Content]:
    """The files that an entry keeps as they were published."""
    return {
        name: Content(entry.stored_files[name], Blob(file.sha256, file.size), file.crc)
        for name, file in entry.record.files.items()
    }


async def push_files(
    target: Target,
    files: Files,
    main_file: str,
    options: PushOptions,
    make_patches: MakePatches | None = None,
    report: Reporter | None = None,
) -> Published:
    blobs = {path: files[path].blob for path in sorted(files)}
    manifest = PublishedManifest(fetchd_layout=LAYOUT, files=blobs, main_file=main_file)
    previous, patches = await target.latest(), dict[str, Content]()
    if previous and _will_do(previous.manifest, manifest, options.full_every):
        publication = previous
    elif previous:
        patches.update(await make_patches(previous, files) if make_patches else {})
        publication = _following(previous, manifest, patches, options.full_every)
    else:
        publication = Publication.of(manifest)

    contents = {StoredBlob.of(each.blob, path): each for path, each in files.items()}
    contents |= {StoredBlob.of(each.blob): each for each in patches.values()}
    sent: list[int] = []

    async def send(blobs: list[StoredBlob]) -> None:
        are_there = await run_all(map(target.has, blobs), _REQUESTS_AT_ONCE)
        absent = {b: contents[b] for b, there in zip(blobs, are_there, strict=True) if not there}
        async with reporting(absent, report) as uploads:
            small = (target.put(b, each) for b, each in uploads.items() if b.size <= _SMALL_BYTES)
            large = (target.put(b, each) for b, each in uploads.items() if b.size > _SMALL_BYTES)
            await run_all([run_all(small, _REQUESTS_AT_ONCE), run_all(large, _LARGE_BLOBS_AT_ONCE)])
        sent.extend(blob.size for blob in absent)

    async def send_and_commit() -> str:
        # One that readers refuse would also stop every later push.
        if publication is not previous:
            await in_thread(lambda: Publication.parse(publication.text, "The new version"))
        await send(list(publication.manifest.blobs & contents.keys()))
        return await target.commit(publication, options.tag)

    for _ in range(_TRIES_BESIDE_A_REMOVAL):
        with contextlib.suppress(IncompleteError):
            sha256 = await send_and_commit()
            break
        # Whatever is gone, a version that needs no other can be made whole from here.
        own = publication.manifest.patches if patches else {}
        whole = msgspec.structs.replace(publication.manifest, patches=own, unsent=(), depth=0)
        publication = Publication.of(whole)
    else:
        sha256 = await send_and_commit()
    return Published(
        target.url_of(options.tag) if options.tag else target.url,
        sha256,
        sum(blob.size for blob in blobs.values()),
        sum(sent),
        sum(patch.size for patch in publication.manifest.patches.values()),
        await target.prune(options.keep) if options.keep else 0,
    )


def _will_do(old: PublishedManifest, new: PublishedManifest, full_every: int) -> bool:
    """The same files make no new version, unless full weights are due and only patches went."""
    return (old.files, old.main_file) == (new.files, new.main_file) and old.depth < full_every


def _following(
    previous: Publication, new: PublishedManifest, patches: Files, full_every: int
) -> Publication:
    old = previous.manifest
    earlier = earlier_paths(old.files, new.files)
    stated = {
        path: Patch(each.blob.sha256, each.blob.size, old.files[earlier[path]].sha256)
        for path, each in sorted(patches.items())
    }
    still_unsent = (path for path in old.unsent if new.files.get(path) == old.files[path])
    unsent = tuple(sorted({*stated, *still_unsent})) if old.depth + 1 < full_every else ()
    depth = old.depth + 1 if unsent else 0
    return Publication.of(
        msgspec.structs.replace(
            new, previous=previous.sha256, patches=stated, unsent=unsent, depth=depth
        )
    )
