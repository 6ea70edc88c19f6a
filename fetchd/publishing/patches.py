"""Makes the patches from one version's files to the next one's.

A patch is kept if it saves at least a third.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath

from fetchd.model.publication import Publication
from fetchd.publishing.target import Content
from fetchd.runtime.spans import DiskSpan, SpanReader, crc_on_disk
from fetchd.runtime.threads import in_thread, run_all, usable_cores

_MIN_FILE_BYTES = 1024  # A patch's lines in the manifest would take most of what it saves.
_MAX_FILES_AT_ONCE = 8


def earlier_paths(old: Collection[str], new: Collection[str]) -> dict[str, str]:
    """The path that each file had. A name may hold the step or the number of shards, so new
    names are paired in order with those of the same suffix that are gone."""
    gone: dict[str, list[str]] = {}
    for path in sorted({*old} - {*new}, reverse=True):
        gone.setdefault(PurePosixPath(path).suffix, []).append(path)
    earlier = {}
    for path in sorted(new):
        if path in old:
            earlier[path] = path
        elif candidates := gone.get(PurePosixPath(path).suffix):
            earlier[path] = candidates.pop()
    return earlier


def patchable(previous: Publication, files: Mapping[str, Content]) -> dict[str, str]:
    """Blocks, to import numpy. The earlier paths of files that changed, and not by much in size."""
    old = previous.manifest.files
    changed = {
        path: was
        for path, was in earlier_paths(old, files).items()
        if old[was] != files[path].blob and files[path].blob.size >= _MIN_FILE_BYTES
    }
    if not changed:
        return {}
    from fetchd.formats.patch import may_patch

    return {p: was for p, was in changed.items() if may_patch(old[was].size, files[p].blob.size)}


async def make_patches(
    pairs: Mapping[str, tuple[Content, Content]], new_path: Callable[[], Path]
) -> dict[str, Content]:
    """From each path's earlier file to its new one, where a patch is worthwhile."""

    def make(base: Content, result: Content) -> Content | None:
        from fetchd.formats.patch import write_patch

        spans = [DiskSpan(each.path, 0, each.blob.size) for each in (base, result)]
        path = new_path()
        try:
            with path.open("wb") as out:
                is_worthwhile = write_patch(spans[0], spans[1], out)
        except (FileNotFoundError, EOFError):  # Another publisher's `keep` removed the base.
            return None
        # It may be all that is sent of a version, so it must come from the stated bytes.
        with SpanReader() as reader:
            crcs = is_worthwhile and [crc_on_disk(reader, [span]) for span in spans]
        return Content.of(path) if crcs == [base.crc, result.crc] else None

    async def maybe_patch(pair: tuple[Content, Content]) -> Content | None:
        return await in_thread(lambda: make(*pair))

    limit = min(_MAX_FILES_AT_ONCE, usable_cores())
    made = await run_all(map(maybe_patch, pairs.values()), limit)
    return {path: patch for path, patch in zip(pairs, made, strict=True) if patch}
