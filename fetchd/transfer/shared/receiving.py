"""Brings a parcel's object into the cache, by the same ranges, journal and hasher as any file."""

from fetchd.cache.publishing import publish
from fetchd.cache.store import Cache
from fetchd.errors import IntegrityError
from fetchd.model.entry import Entry
from fetchd.model.tasks import in_thread
from fetchd.transfer.output import flushing
from fetchd.transfer.placement import Extent, Placement
from fetchd.transfer.shared.parcel import Parcel, parts
from fetchd.transfer.shared.store import SharedStore
from fetchd.transfer.workspace import Workspace


async def receive(shared: SharedStore, parcel: Parcel, cache: Cache, workspace: Workspace) -> Entry:
    """Raises IntegrityError unless the object has the size and the digest that its label states."""
    record, staging = parcel.entry.record, workspace.staging
    file = shared.file(shared.object_key(record.id))
    file.expected_size, file.pinned_sha256 = parcel.entry.disk_bytes, parcel.sha256
    async with shared.opened(file, 1):  # So that no room is made for a size that is a lie.
        await workspace.require_space(parcel.entry.disk_bytes, staging.folder)

    side_files = {name: staging.side_path(name) for name in record.files}
    extents, start = [], 0
    for name, size in parts(record):
        path = staging.data if name is None else side_files[name]
        with path.open("ab") as target:
            target.truncate(size)
        if size:
            extents.append(Extent(start, start := start + size, path, 0))
    placements = [Placement(file, extents)]
    try:
        await workspace.restore(placements)
        workspace.meter.expect(placements)
        async with flushing(staging.data):
            await workspace.download(placements)
    except IntegrityError:
        await workspace.close()
        workspace.journal.forget(file.reference)
        raise
    return await in_thread(lambda: publish(cache, staging, record, side_files))
