"""`Checkpoint.path`: an npz of just the tensors that were loaded, made from their entry on need."""

import atexit
import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from fetchd.api.dispatch import Call, Dispatcher
from fetchd.cache.records import is_whole, read_entry
from fetchd.cache.removal import open_entry
from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.errors import FetchdError, IntegrityError
from fetchd.model.entry import Entry
from fetchd.model.local import LocalWeights, Weights
from fetchd.model.request import Request, Selection
from fetchd.runtime.threads import run_blocking


def path_finder(
    settings: Settings, cache: Cache, request: Request, loaded: Weights
) -> Callable[[], Path]:
    """No tensor maps an npz that is made for this, so the finder keeps eviction away from it."""
    held = contextlib.ExitStack()

    def hold(made: Entry) -> Path:
        held.enter_context(open_entry(made))
        return made.path

    def find() -> Path:
        return _npz_path(settings, cache, request, loaded, hold)

    weakref.finalize(find, held.close)
    return find


def _npz_path(
    settings: Settings,
    cache: Cache,
    request: Request,
    loaded: Weights,
    hold: Callable[[Entry], Path],
) -> Path:
    """`request` is the load's. If it asked for ANN1 and got it, that file is the answer."""
    if isinstance(loaded, LocalWeights):
        return hold(_of_local(settings, cache, request, loaded))
    stored = read_entry(loaded.folder) or loaded  # With no tensor hidden, and under its own id.
    is_all = stored.record.tensor_count == loaded.record.tensor_count
    if is_all and stored.record.format == ("ann1" if request.cleaned().format == "ann1" else "npz"):
        return stored.path
    is_ours = loaded.folder.is_relative_to(cache.root)
    selection = stored.record.selection if is_all else loaded.record.selection
    by_id = Request(stored.id, "npz", selection.include, selection.exclude)
    settings = replace(settings, lock=None)  # The load has met it, and a lock names no id.
    try:
        made = _made_before(cache, stored, selection) or run_blocking(
            _fetch(replace(settings, daemon=None) if is_ours else settings, cache, by_id)
        )
        return hold(made)
    except IntegrityError:
        raise
    except FetchdError:  # The cache is read-only, or its daemon has stopped.
        return _temporary_npz(loaded)


def _of_local(settings: Settings, cache: Cache, request: Request, loaded: LocalWeights) -> Entry:
    request = replace(request, url=loaded.source, offline=False, refresh=True)
    if not loaded.changed_file():
        made = run_blocking(_fetch(settings, cache, request))
        if not loaded.changed_file():
            return made
    raise IntegrityError(
        f"{loaded.source} has changed since it was loaded, so no npz can be made of that version. "
        "Load it again, or write the tensors with save_checkpoint.",
        url=loaded.source,
    )


def _made_before(cache: Cache, parent: Entry, selection: Selection) -> Entry | None:
    wanted = ("npz", selection, parent.record.created_at)  # A converted entry inherits its time.
    for entry in cache.of_source(parent.record.key.source_key):
        record = entry.record
        if (record.format, record.selection, record.created_at) == wanted and is_whole(entry):
            with contextlib.suppress(FetchdError):
                cache.use(entry)
                return entry
    return None


async def _fetch(settings: Settings, cache: Cache, request: Request) -> Entry:
    dispatcher = Dispatcher(settings, None)
    try:
        return await dispatcher.fetch(Call(request, cache, lambda _: None))
    finally:
        await dispatcher.close()


def _temporary_npz(entry: Entry) -> Path:
    from fetchd.write.export import Destination, save_plan

    folder, owner = tempfile.mkdtemp(prefix="fetchd-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Not in a forked child.
            shutil.rmtree(folder, ignore_errors=True)

    destination = Destination(os.path.join(folder, "model.npz"), None, None, None)
    return run_blocking(save_plan(entry.plan(Selection()), destination))
