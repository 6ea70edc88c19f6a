"""Files by path, size and SHA-256. A manifest holds no local fact: it means the same anywhere."""

import bisect
import fnmatch
import re
from collections.abc import Collection, Iterable
from typing import Self
from urllib.parse import unquote

import msgspec

from fetchd.errors import UsageError

_MAX_NAME_BYTES = 255
_MAX_PATH_LENGTH = 4096


class Blob(msgspec.Struct, frozen=True, gc=False):
    """A file as it was published."""

    sha256: str
    size: int


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """One version of a source."""

    source: str  # Redacted.
    files: dict[str, Blob]  # By path in the source's folder.
    main_file: str = ""  # The path of the file that the source leads to.
    commit: str | None = None

    def cleaned(self) -> Self:
        """One that came from outside, in its one spelling. Raises UsageError if it is wrong."""
        commit = self.commit and self.commit.strip().lower()
        if commit is not None and not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit):
            raise UsageError("A commit is 40 or 64 hexadecimal digits.")
        if not self.files:
            raise UsageError("A source has no files.")
        ordered = sorted(self.files)
        for path, blob in self.files.items():
            if not _is_plain(path) or _is_folder(path, ordered):
                shown = path[:_MAX_PATH_LENGTH]
                raise UsageError(f"{shown!r} is not a file's path inside its source's folder.")
            if blob.size < 0:
                raise UsageError(f"The size of {path!r} is negative.")
        files = {
            path: Blob(clean_sha256(blob.sha256), blob.size) for path, blob in self.files.items()
        }
        main_file = self.main_file if self.main_file in files else self.main_file.strip()
        if main_file and not _is_plain(main_file):
            raise UsageError(f"{main_file!r} is not a file's path inside its source's folder.")
        return msgspec.structs.replace(
            self, source=self.source.strip(), files=files, main_file=main_file, commit=commit
        )


class Locked(Manifest, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A manifest, with the globs that chose its files, which an update applies again."""

    more: tuple[str, ...] = msgspec.field(default=(), name="with")
    without: tuple[str, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest, more: Iterable[str], without: Iterable[str]) -> "Locked":
        fields = manifest.source, manifest.files, manifest.main_file, manifest.commit
        return cls(*fields, tuple(more), tuple(without))

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.source, self.files, self.main_file, self.commit)


def clean_sha256(text: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise UsageError("A SHA-256 digest is 64 hexadecimal digits.")
    return digest


def folder_of(reference: str) -> str:
    """The start that a file's reference shares with those beside it."""
    return reference[: reference.partition("?")[0].rfind("/") + 1]


def path_in(folder: str, reference: str) -> str | None:
    """A file's path in a folder, or None if it could lead outside."""
    if not reference.startswith(folder):
        return None
    path = reference.removeprefix(folder)
    if folder.startswith(("http://", "https://")):
        path = unquote(path.partition("?")[0])
    return path if _is_plain(path) else None


def _is_folder(path: str, ordered: list[str]) -> bool:
    """A set of all folders would take memory by the square of a path's length."""
    at = bisect.bisect_left(ordered, f"{path}/")
    return at < len(ordered) and ordered[at].startswith(f"{path}/")


def _is_plain(path: str) -> bool:
    if len(path) > _MAX_PATH_LENGTH:
        return False
    names = path.split("/")
    if not path.isprintable() or "\\" in path or {"", ".", ".."} & {*names}:
        return False
    return all(len(name.encode()) <= _MAX_NAME_BYTES for name in names)


def is_glob(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def split_only(without: Collection[str]) -> tuple[list[str], list[str]]:
    """The globs of `--only`, which are kept among these behind a "!", and then the others."""
    only = [each[1:] for each in without if each.startswith("!")]
    return only, [each for each in without if not each.startswith("!")]


def pick(
    usual: Iterable[str], listing: Collection[str], more: Iterable[str], fewer: Collection[str]
) -> set[str]:
    """The paths that `get` takes. A name that is no glob, or that is listed, stands for itself.
    Globs in `fewer` that start with "!" leave out each path that matches none of them."""

    def matches(path: str, globs: Collection[str]) -> bool:
        return any(path == each or fnmatch.fnmatchcase(path, each) for each in globs)

    only, others = split_only(fewer)
    picked = set(usual)
    for each in more:
        is_name = each in listing or not is_glob(each)
        picked.update([each] if is_name else fnmatch.filter(listing, each))
    return {
        path for path in picked if not matches(path, others) and (not only or matches(path, only))
    }


def looks_like_files(glob: str) -> bool:
    """As opposed to tensors, or a repository."""
    suffixes = (
        "safetensors|bin|gguf|onnx|onnx_data|pth?|ckpt|h5|keras|msgpack|ot|pb|tflite|np[yz]|ann1|"
        "jsonl?|txt|md|py|ya?ml|csv|parquet|tar|gz|zip"
    )
    return (
        re.search(rf"(?i)[.*]({suffixes})\*?\Z|\A(\*|spiece|tokenizer)\.model\Z", glob) is not None
    )
