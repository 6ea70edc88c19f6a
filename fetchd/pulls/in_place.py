"""Lets a load read a local checkpoint where it lies. Nothing is written to the cache.

Each file is stamped before its tensors are read, and again after. If a stamp differs, the load
starts over, so it never gives parts of two versions.
"""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from fetchd.cache.staging import Staging
from fetchd.errors import FetchdError
from fetchd.model.local import NO_CRC, LocalWeights, Stamp, stamp_of
from fetchd.model.plan import Piece, Plan
from fetchd.model.request import Request
from fetchd.model.tensors import StoredTensor
from fetchd.net.retry import OriginChangedError
from fetchd.pulls.choose import choose
from fetchd.pulls.consistency import require_one_version
from fetchd.pulls.context import PullContext
from fetchd.pulls.source_files import SourceFiles, file_of
from fetchd.pulls.workspace import Workspace
from fetchd.runtime.spans import DiskSpan
from fetchd.runtime.threads import in_thread, run_all
from fetchd.write.output import Slot, fill_locally

T = TypeVar("T")

Look = Callable[[SourceFiles, Request], Awaitable[tuple[Plan, dict[str, Path]]]]

_WAITS_FOR_A_WRITER = (0.1, 0.5, 1.5)
_TRANSFORMERS_SUFFIXES = (".bin", ".safetensors", ".gguf", "config.json", ".index.json")


class _Scratch(Workspace):
    """A temporary folder, for the formats that must be unpacked or decoded."""

    def open(self, *, resume: bool = False) -> Staging:
        with self._opening:
            self._staging = self._staging or Staging.temporary()
            return self._staging


async def at_tensors(files: SourceFiles, request: Request) -> tuple[Plan, dict[str, Path]]:
    """The `Look` that gives a checkpoint's plan and its side files."""
    chosen = await choose(files, replace(request, format="npz"), set())
    pieces = (each for tensor in chosen.plan.tensors for each in tensor.pieces)
    firsts = {each.source: each for each in pieces if isinstance(each, Piece)}
    await run_all(file_of(each).open() for each in firsts.values())
    return chosen.plan, {file.name: Path(file.reference) for file in chosen.kept}


async def at_folder(files: SourceFiles, _: Request) -> tuple[Plan, dict[str, Path]]:
    """The `Look` for a model's folder whose weights transformers is to read."""
    folder = Path(files.origin.source.url)
    names = await in_thread(lambda: os.listdir(folder))
    paths = {name: folder / name for name in names if name.endswith(_TRANSFORMERS_SUFFIXES)}
    await run_all(files.get(str(path)).open() for path in paths.values())
    return Plan("", None, []), paths


async def read_in_place(
    context: PullContext, look: Look, use: Callable[[LocalWeights], Awaitable[T]]
) -> T:
    """`use` must copy what it keeps, and is called again if a file changed meanwhile."""
    for wait in _WAITS_FOR_A_WRITER:
        with contextlib.suppress(OriginChangedError):
            return await _attempt(context, look, use)
        await asyncio.sleep(wait)
    return await _attempt(context, look, use)


async def _attempt(
    context: PullContext, look: Look, use: Callable[[LocalWeights], Awaitable[T]]
) -> T:
    url = context.source.display
    scratch = _Scratch(context.settings, context.cache, context.key, url, publishes=False)
    try:
        async with dataclasses.replace(context, workspace=scratch).attempt() as files:
            weights = await _find(files, context.request, look)
        del files  # They hold the headers, which may be large.
        try:
            result = await use(weights)
        except Exception:  # Half a rewritten file can cause any error.
            await _require_unchanged(weights)
            raise
        await _require_unchanged(weights)
        return result
    finally:
        if scratch.is_open:
            await in_thread(lambda: scratch.close(keeps_work=False))


async def _require_unchanged(weights: LocalWeights) -> None:
    if path := await in_thread(weights.changed_file):
        raise OriginChangedError(path)


async def _find(files: SourceFiles, request: Request, look: Look) -> LocalWeights:
    try:
        plan, side_files = await look(files, request)
        references = [ref for ref, file in files.by_reference.items() if file.remote.version]
        stamps = await in_thread(lambda: {path: stamp_of(path) for path in references})
        placed = *_, encoded = await in_thread(lambda: _place(plan, files.workspace))
        await fill_locally(encoded)
        weights = await in_thread(lambda: _weights(files, plan, placed, side_files, stamps))
    except (FetchdError, FileNotFoundError):
        await require_one_version(files)
        raise
    await require_one_version(files)  # So the stamps are of the files that the plan came from.
    return weights


def _place(plan: Plan, workspace: Workspace) -> tuple[list[StoredTensor], list[Path], list[Slot]]:
    """Where each tensor's final bytes are, in which files, and the slots yet to be filled."""
    stored, encoded = [], []
    scratch, size = None, 0
    numbers: dict[Path, int] = {}
    of_sources: dict[object, int] = {}

    def span_of(piece: Piece | DiskSpan) -> DiskSpan:
        if isinstance(piece, DiskSpan):
            return piece
        return DiskSpan(Path(file_of(piece).remote.reference), piece.start, piece.stop)

    for tensor in plan.tensors:
        info, crc = tensor.info, NO_CRC if tensor.crc is None else tensor.crc
        if len(tensor.pieces) == 1 and not tensor.codec:
            piece = tensor.pieces[0]
            source, offset = piece.source if isinstance(piece, Piece) else piece.path, piece.start
            if (file := of_sources.get(source)) is None:
                file = of_sources[source] = numbers.setdefault(span_of(piece).path, len(numbers))
        else:
            scratch = scratch or workspace.open().scratch_path()
            file, offset, size = numbers.setdefault(scratch, len(numbers)), size, size + info.nbytes
            local = replace(tensor, pieces=tuple(map(span_of, tensor.pieces)))
            encoded.append(Slot(local, scratch, offset))
        stored.append(
            StoredTensor(info.name, info.dtype, info.shape, info.nbytes, offset, crc, file)
        )
    if scratch:
        scratch.touch()
    return stored, list(numbers), encoded


def _weights(
    files: SourceFiles,
    plan: Plan,
    placed: tuple[list[StoredTensor], list[Path], list[Slot]],
    side_files: dict[str, Path],
    stamps: dict[str, Stamp],
) -> LocalWeights:
    stored, paths, filled = placed
    if crcs := {slot.tensor.info.name: slot.crc for slot in filled}:
        stored = [replace(t, crc=crcs[t.name]) if t.name in crcs else t for t in stored]
    return LocalWeights(
        source=files.origin.source.display,
        source_format=plan.format,
        stored=stored,
        paths=paths,
        sizes=[path.stat().st_size for path in paths],
        files=side_files,
        annotations=plan.annotations,
        stamps=stamps,
    )
