"""Writes tensors to a file of the user's, in bounded memory. It appears whole or not at all."""

import shutil
from pathlib import Path

from fetchd.cache.disk import fsync_path, replacing, storage_errors
from fetchd.errors import UsageError
from fetchd.model.dtypes import float_dtype_named
from fetchd.model.entry import Entry
from fetchd.model.plan import Plan
from fetchd.model.request import Selection
from fetchd.model.tasks import in_thread
from fetchd.transfer.output import Output

FORMATS = ("npz", "ann1", "safetensors")


class Destination:
    """Where an export goes. It is checked before anything is fetched."""

    def __init__(self, out: str, file_format: str | None, dtype: object = None) -> None:
        self.dtype = (
            None if dtype is None else float_dtype_named(getattr(dtype, "__name__", str(dtype)))
        )
        path = Path(out).expanduser()
        self.is_folder = out.endswith("/") or path.is_dir()
        named = None if self.is_folder else path.suffix.lower().removeprefix(".")
        self.format = (file_format or named or "safetensors" * self.is_folder).strip().lower()
        if self.format not in FORMATS:
            raise UsageError(
                f"Cannot tell what to write to {out}. End the name in .npz, .ann1 or .safetensors, "
                "give one of those as the format, or name a folder with a last slash."
            )
        if named in FORMATS and named != self.format:
            raise UsageError(f"{out} would hold {self.format}. Change its suffix or the format.")
        self.file = (path / f"model.{self.format}" if self.is_folder else path).absolute()


async def write_plan(plan: Plan, destination: Destination) -> Path:
    if destination.dtype:
        from fetchd.formats.cast import cast_plan

        plan = cast_plan(plan, destination.dtype)
    path = destination.file
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} exists and is not a regular file.")
    with storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            output = await in_thread(lambda: Output(temporary, destination.format, plan))
            await output.fill_locally(output.open())
            await in_thread(output.write_frame)
            await in_thread(lambda: fsync_path(temporary))  # The slow part, off the loop.
    return path


async def export_entry(entry: Entry, selection: Selection, destination: Destination) -> Path:
    with entry.open():  # Keeps eviction away.
        path = await write_plan(await in_thread(lambda: entry.plan(selection)), destination)
        if destination.is_folder:
            await in_thread(lambda: _copy_side_files(entry, path))
    return path


def _copy_side_files(entry: Entry, weights: Path) -> None:
    with storage_errors(weights.parent):
        for name, cached in entry.files.items():
            if (target := weights.parent / name) != weights:
                target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as temporary:
                    shutil.copyfile(cached, temporary)
