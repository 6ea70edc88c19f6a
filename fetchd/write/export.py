"""Writes tensors to files of the user's, in bounded memory. They appear whole or not at all.

A file has no name until it is complete. Where the system has no such files, and in the instant
before one replaces another, it has a hidden name that says who writes it. The next export to that
folder removes those whose writer is provably dead.

A side file that an export replaces is kept under another name, unless an export wrote it and it is
unedited. To tell, the fraction of a second in each one's date is made from its checksum.

In a folder the old weights go first and the new ones come last, so that a loader never finds
weights beside the other version's side files.
"""

import contextlib
import filecmp
import os
import re
import shutil
import time
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from msgspec.structs import replace

from fetchd.cache.records import damaged_side_files
from fetchd.cache.removal import open_entry
from fetchd.cache.staging import is_abandoned, machine_id
from fetchd.cache.store import is_inside_a_cache
from fetchd.errors import FormatError, IntegrityError, UsageError
from fetchd.formats.transformers_config import config_for_export
from fetchd.model.entry import Entry
from fetchd.model.plan import Plan
from fetchd.model.request import Selection
from fetchd.model.tensors import any_dtype_name, check_overflow, float_dtype_named
from fetchd.origins.companions import SIDE_NAMES
from fetchd.runtime.disk import fsync_path, local_path, storage_errors
from fetchd.runtime.spans import DiskSpan, SpanReader, crc_of
from fetchd.runtime.threads import in_thread, thread_exit_stack
from fetchd.wording import examples
from fetchd.write.output import Output, fill_locally, flushing

FORMATS = ("npz", "ann1", "safetensors")
_CONFIG = "config.json"
_KEPT_STEMS = ("adapter_model", "diffusion_pytorch_model")  # PEFT and diffusers ask for these.
_SHARD_TOTALS = ("total_size", "total_parameters")  # Of an index, which one file has no need of.
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]*", re.IGNORECASE)  # "Llama-3.2-1B" has none.
_SECOND = 10**9
_HIDDEN_NAME = re.compile(r"\.(fetchd-export\.[0-9a-f]{8}\.[0-9]{1,9}\.[0-9a-f]{16})")


class Destination:
    """Where an export goes. It is checked before anything is fetched, which reads the disk."""

    def __init__(
        self, out: str, file_format: str | None, dtype: object = None, overflow: str | None = None
    ) -> None:
        self.overflow = check_overflow(overflow)
        self.dtype = None if dtype is None else float_dtype_named(any_dtype_name(dtype))
        if out in ("", "-", "/dev/stdout"):
            raise UsageError("Name a file or a folder to write. The output cannot be a stream.")
        out = local_path(out, "The output")
        path = Path(out)
        is_bare = not (file_format or _EXTENSION.fullmatch(path.suffix) or os.path.lexists(path))
        self.is_folder = out.endswith("/") or os.path.isdir(path) or is_bare
        self._means_inside = out.endswith("/")
        named = None if self.is_folder else path.suffix.lower().removeprefix(".")
        self.format = (file_format or named or "safetensors" * self.is_folder).strip().lower()
        if self.format not in FORMATS:
            raise UsageError(
                f"Cannot tell what to write to {out}. End the name in .npz, .ann1 or .safetensors, "
                "give one of those as the format, or name a folder with a last slash."
            )
        if named in FORMATS and named != self.format:
            raise UsageError(f"{out} would hold {self.format}. Change its suffix or the format.")
        self._path = path.absolute()
        if is_inside_a_cache(self._usual_file()):
            raise UsageError(f"{out} is inside a cache, whose files never change. Write elsewhere.")

    def file_for(self, main_file: str = "") -> Path:
        """In a folder, the name that the checkpoint's own library will look for."""
        stem = os.path.basename(main_file).partition(".")[0]
        file = self._usual_file(stem if stem in _KEPT_STEMS else "model")
        if self.is_folder and os.path.exists(index := f"{file}.index.json"):
            raise UsageError(
                f"{index} lists other weights, which a loader may take in place of {file.name}. "
                "Remove it and its shards, or write to another folder."
            )
        return file

    def result_for(self, file: Path) -> Path:
        """What was named, be it a file or a folder. As with cp, "dir/" names a file inside."""
        return file if self._means_inside else self._path

    def _usual_file(self, stem: str = "model") -> Path:
        file = self._path / f"{stem}.{self.format}" if self.is_folder else self._path
        _require_replaceable(file)
        return file


def require_fitting_metadata(plan: Plan, file_format: str) -> None:
    """Unlike an export, a save has no source to go back to, so it may not leave metadata out."""
    if unfit := _unfit_metadata(plan, file_format):
        key = unfit[0]
        if file_format == "ann1":
            raise FormatError(f"ANN1 cannot hold metadata, such as {key!r}. Use npz, or give none.")
        message = f"safetensors holds only strings as metadata, and {key!r} is not one."
        raise FormatError(f"{message} Use npz, or make it a string.")


async def save_plan(plan: Plan, destination: Destination) -> Path:
    require_fitting_metadata(plan, destination.format)
    path = await in_thread(destination.file_for)
    await _write(plan, destination, path, {})
    return path


async def export_entry(
    entry: Entry,
    selection: Selection,
    destination: Destination,
    warn: Callable[[str], None],
) -> Path:
    path = await in_thread(lambda: destination.file_for(entry.record.main_file))
    side_files = entry.files if destination.is_folder else {}
    if path.name in side_files:
        raise UsageError(
            f"{path} cannot hold both the weights and the side file of that name. "
            "Export the weights to a file, or in another format."
        )
    async with thread_exit_stack() as opened:

        def prepare() -> Plan:
            opened.enter_context(open_entry(entry))  # Keeps eviction away.
            if side_files:
                _require_sound_side_files(entry)
            return entry.plan(selection)

        plan = await in_thread(prepare)
        if _CONFIG in side_files and entry.source_format.startswith("pytorch"):
            plan = _marked_as_torch(plan)
        backups = await _write(plan, destination, path, side_files)
    for backup in backups:
        warn(f"{backup.with_suffix('')} was replaced. Your file is kept as {backup.name}.")
    lost = ["the graph"] * bool(plan.annotations.graph and destination.format != "npz")
    if keys := [k for k in _unfit_metadata(plan, destination.format) if k not in _SHARD_TOTALS]:
        lost.append(f"the metadata {examples(keys, 5)}")
    if lost:
        warn(f"{path.name} lacks {' and '.join(lost)}, which only an npz would hold.")
    if destination.is_folder:
        for notice in await in_thread(lambda: _folder_notices(entry, path)):
            warn(notice)
    return destination.result_for(path)


def _marked_as_torch(plan: Plan) -> Plan:
    """Most releases of transformers 4 refuse safetensors that do not say so."""
    metadata = {**plan.annotations.metadata, "format": "pt"}
    return replace(plan, annotations=replace(plan.annotations, metadata=metadata))


def _folder_notices(entry: Entry, weights: Path) -> list[str]:
    """`from_pretrained` takes whatever config and tokenizer it finds, and safetensors first."""
    others = (weights.parent / name for name in SIDE_NAMES if name not in entry.files)
    notices = [
        f"{path} was there before, and may not fit these weights. The export has none."
        for path in filter(os.path.exists, others)
    ]
    if (rival := weights.with_suffix(".safetensors")) != weights and os.path.exists(rival):
        notices.append(f"{rival} was there before, and a loader takes it before {weights.name}.")
    return notices


def _unfit_metadata(plan: Plan, file_format: str) -> list[str]:
    return [
        key
        for key, value in plan.annotations.metadata.items()
        if file_format == "ann1" or (file_format == "safetensors" and not isinstance(value, str))
    ]


async def _write(
    plan: Plan, destination: Destination, path: Path, side_files: Mapping[str, Path]
) -> list[Path]:
    """Gives the new names of the user's files that made way."""
    if destination.dtype:
        from fetchd.formats.cast import cast_plan

        plan = cast_plan(plan, destination.dtype, destination.overflow)
    with storage_errors(path):
        async with thread_exit_stack() as files:

            def new_file(at: Path) -> NewFile:
                return files.enter_context(contextlib.closing(NewFile(at)))

            def begin() -> tuple[NewFile, Output, list[NewFile]]:
                weights = new_file(path)
                output = Output(weights.temporary, destination.format, plan)
                copies = [new_file(path.parent / name) for name in side_files]
                for (name, source), copy in zip(side_files.items(), copies, strict=True):
                    _copy_side_file(name, source, copy.temporary, destination.dtype)
                return weights, output, copies

            weights, output, copies = await in_thread(begin)
            slots = await in_thread(output.open)
            async with flushing(output.path):
                await fill_locally(slots)
            await in_thread(output.write_frame)
            # This is slow, so it is a step of its own, after which Ctrl-C still changes nothing.
            await in_thread(lambda: fsync_path(weights.temporary))
            return await in_thread(lambda: _publish_together(weights, copies))


def _copy_side_file(name: str, source: Path, target: Path, dtype: str | None) -> None:
    if name == _CONFIG:
        target.write_bytes(config_for_export(source.read_bytes(), dtype))
    else:
        shutil.copyfile(source, target)
    date = (int(time.time()) - 1) * _SECOND + _fraction_for(target)
    with contextlib.suppress(OSError):  # Some mounts keep no dates.
        os.utime(target, ns=(date, date))


def _fraction_for(path: Path) -> int:
    with SpanReader() as reader:
        return crc_of(reader, [DiskSpan(path, 0, path.stat().st_size)]) % _SECOND


def _is_from_export(path: Path) -> bool:
    with contextlib.suppress(OSError, EOFError):
        return path.stat().st_mtime_ns % _SECOND == _fraction_for(path)
    return False


def _require_sound_side_files(entry: Entry) -> None:
    if damaged := damaged_side_files(entry):
        message = f"The cached {damaged[0]} is damaged. Run `fetchd verify --repair {entry.id}`."
        raise IntegrityError(message, url=entry.source)


class NewFile:
    """What is written to `temporary` is to become `path`. Missing folders are made only then."""

    def __init__(self, path: Path) -> None:
        self.path = path
        _require_replaceable(path)
        folder = next(parent for parent in path.parents if os.path.exists(parent))
        _sweep(folder)
        self._hidden = folder / f".fetchd-export.{machine_id()}.{os.getpid()}.{os.urandom(8).hex()}"
        self._unnamed = _maybe_open_unnamed(folder)
        self.temporary = self._hidden if self._unnamed is None else _path_of(self._unnamed)

    def close(self) -> None:
        if self._unnamed is not None:
            os.close(self._unnamed)
        with contextlib.suppress(OSError):
            self._hidden.unlink()

    def is_in_place(self) -> bool:
        with contextlib.suppress(OSError):
            return filecmp.cmp(self.temporary, self.path, shallow=False)
        return False

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # A private file stays private.
            shutil.copymode(self.path, self.temporary)
        fsync_path(self.temporary)

    def publish(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self._unnamed is not None:
            try:
                return self._link(self.path)
            except FileExistsError:  # No system call links over a name.
                self._link(self._hidden)
        return os.replace(self._hidden, self.path)

    def _link(self, path: Path) -> None:
        # An absolute path ignores the descriptor, but without one Python may not follow the link.
        os.link(self.temporary, path, src_dir_fd=self._unnamed, follow_symlinks=True)


def _require_replaceable(path: Path) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} exists and is not a regular file.")


def _publish_together(weights: NewFile, side_files: list[NewFile]) -> list[Path]:
    """The weights are absent while the side files change, so a loader never finds a mixed set."""
    changed = [file for file in side_files if not file.is_in_place()]
    files, backups = [*changed, weights], []
    for file in files:
        with storage_errors(file.path):
            file.flush()
    with storage_errors(weights.path):
        if changed:
            backups = swap(files, [f.path for f in changed if not _is_from_export(f.path)])
        else:
            weights.publish()
        for folder in {file.path.parent for file in files}:
            fsync_path(folder)
    return backups


def swap(files: list[NewFile], precious: Container[Path] = ()) -> list[Path]:
    """A failure puts the old files back. A kill leaves them in sight, under names of their own.

    The `precious` among them stay under such names in any case, which are returned.
    """
    token, old = os.urandom(4).hex(), {}
    with contextlib.ExitStack() as undo:
        for path in (file.path for file in reversed(files) if os.path.lexists(file.path)):
            word = "backup" if path in precious else "replaced"
            old[path] = path.rename(path.with_name(f"{path.name}.{word}-{token}"))
            undo.callback(old[path].rename, path)
        for file in files:
            file.publish()
            undo.callback(file.path.unlink)
        undo.pop_all()
    for path, moved in old.items():
        if path not in precious:
            moved.unlink()
    return [moved for path, moved in old.items() if path in precious]


def _path_of(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


def _maybe_open_unnamed(folder: Path) -> int | None:
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):  # macOS, NFS and FAT. Any other cause comes up again.
        return None
    if os.path.exists(_path_of(descriptor)):
        return descriptor
    os.close(descriptor)
    return None


def _sweep(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for match in filter(None, map(_HIDDEN_NAME.fullmatch, os.listdir(folder))):
            if is_abandoned(Path(match[1])):
                with contextlib.suppress(OSError):  # It may be another user's.
                    (folder / match[0]).unlink()
