"""Brings a parcel's object into the cache, by the same ranges, journal and hasher as any file."""

from pathlib import Path

from fetchd.cache.publishing import publish
from fetchd.cache.staging import Staging
from fetchd.cache.store import Cache
from fetchd.errors import FormatError, IntegrityError
from fetchd.model.entry import Entry
from fetchd.model.tasks import in_thread
from fetchd.transfer.files import Files
from fetchd.transfer.output import flushing
from fetchd.transfer.placement import Extent, Placement
from fetchd.transfer.shared.parcel import MAGIC, Parcel, spans
from fetchd.transfer.shared.proving import prove
from fetchd.transfer.shared.store import SharedStore


async def receive(shared: SharedStore, parcel: Parcel, cache: Cache, files: Files) -> Entry:
    """Raises IntegrityError unless the object has the size and digests that its label states."""
    record, workspace, staging = parcel.entry.record, files.workspace, files.workspace.staging
    file = shared.file(shared.object_key(parcel.object_name))
    file.expected_size, file.pinned_sha256 = len(MAGIC) + parcel.entry.disk_bytes, parcel.sha256
    async with shared.opened(file, 1):  # So that no room is made for a size that is a lie.
        await workspace.require_space(parcel.entry.disk_bytes, staging.folder)

    side_files = {name: staging.side_path(name) for name in record.files}
    extents = await in_thread(lambda: _prepare(parcel.entry, staging, side_files))
    placements = [Placement(file, extents)]
    try:
        await workspace.restore(placements)
        workspace.meter.expect(placements)
        async with flushing(staging.data):
            await workspace.download(placements)
        if record.sha256:
            await prove(parcel.entry, record.sha256, staging.data, files.get(record.entry_file))
    except (IntegrityError, FormatError):
        await workspace.close()
        workspace.journal.forget(file.reference)
        raise
    return await in_thread(lambda: publish(cache, staging, record, side_files))


def _prepare(entry: Entry, staging: Staging, side_files: dict[str, Path]) -> list[Extent]:
    """Make the files at their sizes, and say where each byte of the object goes."""
    places = {path: side_files[name] for name, path in entry.files.items()}
    sizes = {side_files[name]: file.size for name, file in entry.record.files.items()}
    places[entry.path], sizes[staging.data] = staging.data, entry.record.size
    for path, size in sizes.items():
        with path.open("ab") as file:
            file.truncate(size)
    extents = [Extent(0, len(MAGIC), staging.scratch_path(), 0)]
    for span in spans(entry):
        start = extents[-1].stop
        extents.append(Extent(start, start + span.size, places[span.path], span.start))
    return extents
