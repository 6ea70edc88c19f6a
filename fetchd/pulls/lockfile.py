"""The lock file: for each source, the one version that will do. It never holds a secret.

It is sorted TOML with one [[sources]] table for each source. A path below its folder is stored
relative to it. A query's values are left out, so URLs that differ only in those are one source.
"""

import contextlib
import fcntl
import functools
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from fetchd.errors import IntegrityError, UsageError
from fetchd.model.manifest import Locked, pick
from fetchd.model.request import Request
from fetchd.origins.hub.names import parse_uri
from fetchd.origins.source import Source, parse_source
from fetchd.runtime.disk import replacing, storage_errors

DEFAULT_NAME = "fetchd.lock"
_VERSION = 1
_HEADING = "# Written by `fetchd lock`. To take newer versions, run `fetchd lock --update`.\n"


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    sources: list[Locked] = []


class LockFile:
    """A lock file as it was when it was read. Its methods block."""

    def __init__(self, path: Path, *, may_be_absent: bool = False) -> None:
        self.path = path
        is_absent = may_be_absent and not os.path.lexists(path)
        self.sources = [] if is_absent else list(map(self._anchored, _read(path)))

    def find(self, source: Source) -> Locked | None:
        """What the lock has for a source, in this spelling or another."""
        if source.is_id:
            return None
        asked = parse_source(source.display)  # The lock has no query's values to compare.
        matches = [each for each in self.sources if _means(asked, each)]
        return min(matches, key=lambda each: each.source != asked.display, default=None)

    def find_same(self, source: Source) -> Locked | None:
        """The same, except that a branch is not its present commit, nor a folder its main file."""
        name = _name_of(source.display)
        return next((each for each in self.sources if _name_of(each.source) == name), None)

    def require(self, source: Source, more: Iterable[str] = ()) -> Locked:
        if locked := self.find(source):
            return locked
        command = self._command(source.display, more)
        hint = "Give its source instead." if source.is_id else f"Add it with `{command}`."
        raise UsageError(f"{self.path} does not name {source.display}. {hint}", url=source.display)

    def hold(self, request: Request) -> Request:
        """The request, bound to its source's locked version."""
        source = parse_source(request.url)
        cleaned = request.cleaned()
        locked = self.require(source, cleaned.files)
        manifest, sha256 = locked.manifest, cleaned.sha256
        main = manifest.files.get(manifest.main_file)
        if sha256 and not (main and main.sha256 == sha256):
            message = f"{self.path} has another digest for {source.display} than the one given."
            raise IntegrityError(message, url=source.display)
        if absent := replace(cleaned, manifest=manifest).unlocked_files:
            without = [each for each in locked.without if pick(absent, (), (), [each]) == {*absent}]
            command = self._command(locked.source, [*locked.more, *absent], without)
            raise UsageError(
                f"{self.path} does not name {absent[0]!r} for {locked.source}. To add it, and take "
                f"the source's latest version, run `{command} --update`."
            )
        if cleaned.form == "original":  # Weights that it left out would look like a change.
            request = replace(request, without=(*request.without, *locked.without))
        return replace(request, manifest=manifest, sha256=None)

    def _command(self, source: str, more: Iterable[str], without: Iterable[str] = ()) -> str:
        words = ["fetchd", "lock", source, "--lock", str(self.path)]
        words += [word for each in more for word in ("--with", each)]
        return shlex.join(words + [word for each in without for word in ("--without", each)])

    def save(self, changed: Iterable[Locked]) -> None:
        """Add these, or replace their sources' rows. What others added meanwhile stays."""
        import tomli_w

        target = Path(os.path.realpath(self.path))
        with storage_errors(self.path), contextlib.ExitStack() as stack:
            stack.callback(os.close, folder := os.open(target.parent, os.O_RDONLY))
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(folder, fcntl.LOCK_EX)
            present = LockFile(self.path, may_be_absent=True).sources
            latest = {_name_of(each.source): each for each in (*present, *changed)}
            rows = sorted(map(self._row, latest.values()), key=lambda row: row["source"])
            # One table at a time, or the writer would fold a short one into a single line.
            text = _HEADING + tomli_w.dumps({"version": _VERSION})
            text += "".join(f"\n{tomli_w.dumps({'sources': [row]})}" for row in rows)
            with replacing(target) as temporary:
                temporary.write_text(text, encoding="utf-8")

    def _anchored(self, locked: Locked) -> Locked:
        """A relative path starts from the lock file, so that a checkout can be anywhere."""
        is_path = "://" not in locked.source
        text = os.path.join(self.path.parent, locked.source) if is_path else locked.source
        try:
            return replace(locked, source=parse_source(text).display)
        except UsageError as error:
            raise UsageError(f"{self.path}: {error}") from None

    def _row(self, locked: Locked) -> dict[str, Any]:
        source = locked.source
        if Path(source).is_relative_to(self.path.parent):
            source = f"./{os.path.relpath(source, self.path.parent)}"
        files = dict(sorted(locked.files.items()))
        row: dict[str, Any] = msgspec.to_builtins(replace(locked, source=source, files=files))
        return row


def _name_of(display: str) -> tuple[str, str]:
    source = parse_source(display)
    return source.source_key, source.main_name


def _means(asked: Source, locked: Locked) -> bool:
    named = parse_source(locked.source)
    spellings = [named, at_commit(named, locked.commit)]
    if asked.source_key not in (parse_source(each.url).source_key for each in spellings):
        return False
    return asked.main_name in ("", named.main_name, locked.main_file)


def at_commit(source: Source, commit: str | None) -> Source:
    """A Hub source that is fetched at a commit, and keeps its name in the cache."""
    if not (commit and source.has_revisions):
        return source
    name = replace(parse_uri(source.url), revision=commit)
    return replace(source, url=name.uri(name.path), is_pinned=True)


def _read(path: Path) -> list[Locked]:
    try:
        return _parse(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        problem = "There is no such lock file. `fetchd lock SOURCE` writes one."
    except OSError as error:
        problem = f"Cannot read this lock file: {error.strerror}."
    except UnicodeDecodeError:
        problem = "This is not UTF-8 text. Save it as UTF-8."
    except UsageError as error:
        problem = str(error)
    raise UsageError(f"{path}: {problem}")


@functools.lru_cache(maxsize=4)  # Every call under a lock reads it.
def _parse(text: str) -> list[Locked]:
    import tomllib

    try:
        table = tomllib.loads(text)
        if isinstance(version := table.get("version"), int) and version > _VERSION:
            raise UsageError(f"This lock file is of version {version}. Upgrade fetchd.")
        sources = [each.cleaned() for each in msgspec.convert(table, _Document).sources]
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise UsageError(f"This is not a valid lock file: {error}.") from None
    if len({each.source for each in sources}) < len(sources):
        raise UsageError("A source is locked twice, as after a merge. Keep one of the two.")
    return sources
