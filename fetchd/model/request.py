"""What a caller asks for: a source, and a selection of its tensors by globs."""

import fnmatch
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal

import msgspec
from propcache.api import cached_property

from fetchd.errors import NotFoundError, UsageError
from fetchd.model.manifest import Manifest, clean_sha256, is_glob, looks_like_files, pick
from fetchd.model.plan import Wanted

# A set that is never closed takes in the rest, so that each "[" does not search to the end again.
_SET = r"\[!?+\]?+[^\]]*+"
_WILDCARD = re.compile(rf"[*?]|{_SET}\]?")
_FEW_GLOBS = 16  # Trying this many costs less than searching a name for their literals.

_Place = Literal["start", "end", "anywhere"]
_Literal = tuple[_Place, str]
_IN_EVERY_NAME: _Literal = ("start", "")

Form = Literal["npz", "ann1", "original"]  # What an entry keeps its weights as.


class Selection(msgspec.Struct, frozen=True):
    """Globs over whole tensor names. Exclude wins, and every include must match."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, include: Iterable[str], exclude: Iterable[str]) -> "Selection":
        """In the one spelling that keys are made from."""
        return cls(tuple(sorted(set(include))), tuple(sorted(set(exclude))))

    @property
    def is_everything(self) -> bool:
        return not (self.include or self.exclude)

    def matcher(self) -> Wanted:
        if self.is_everything:
            return lambda name: True
        included, excluded = _globs(self.include or ("*",)), _globs(self.exclude)
        return lambda name: included.matches(name) and not excluded.matches(name)

    def choose(self, names: list[str], url: str) -> list[str]:
        """Select from all of a checkpoint's names."""
        if self.is_everything:
            return names
        examples = f"Its tensors have names like {', '.join(map(repr, names[:3]))}"
        hint = f"{examples}; `fetchd show` lists them." if names else "It holds no tensors."
        if (glob := _globs(self.include).first_unmatched(names)) is not None:
            if looks_like_files(glob):
                hint = "`include` selects tensors, and `get` chooses files."
            message = f"No tensor in {url} matches {glob!r}. {hint}"
            raise NotFoundError(message, url=url, variable=glob)
        chosen = list(filter(self.matcher(), names))
        if names and not chosen:
            raise NotFoundError(f"Every tensor in {url} is excluded. {hint}", url=url)
        return chosen


class Request(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One pull. `url` and `headers` may hold secrets, so neither is ever stored or shown."""

    url: str
    # None: npz, or for an id the format that it has. "any": whatever a load can use as it is.
    format: Form | Literal["any"] | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # More files to keep. For the original form, globs too.
    sha256: str | None = None
    headers: Mapping[str, str] = {}
    offline: bool = False
    refresh: bool = False
    pin: bool = False
    without: tuple[str, ...] = ()  # Globs of files that the original form leaves out.
    manifest: Manifest | None = None  # From a lock file: the one version that will do.
    companions: bool = False  # Look for a folder's config and tokenizer, where that costs requests.
    alone: bool = False  # Of originals, the named file without those that it names or lies beside.
    watched: bool = False  # It is asked again and again, so old versions must not pile up.

    @property
    def form(self) -> Form:
        return "npz" if self.format in (None, "any") else self.format

    @property
    def selection(self) -> Selection:
        return Selection.of(self.include, self.exclude)

    @property
    def has_digests(self) -> bool:
        return bool(self.sha256 or self.manifest)

    @property
    def more(self) -> tuple[str, ...]:
        """`files`, where they choose among originals and do not just add to tensors."""
        return self.files if self.form == "original" else ()

    @property
    def unlocked_files(self) -> list[str]:
        """The files that are asked for by name, and that the lock lacks."""
        absent = set(self.files) - self.manifest.files.keys() if self.manifest else ()
        return sorted(each for each in absent if not (is_glob(each) and self.form == "original"))

    @property
    def locked_paths(self) -> list[str]:
        """The files that `get` gives under a lock: all that it names, less those left out."""
        assert self.manifest
        return sorted(pick(self.manifest.files, (), (), self.without))

    def cleaned(self) -> "Request":
        """The same request in its one spelling. Raises UsageError for one that is wrong."""
        form = self.format and self.format.strip().lower()
        if form not in (None, "npz", "ann1", "original", "any"):
            raise UsageError(
                f"The cache stores npz or ann1, not {self.format!r}. `export` writes safetensors."
            )
        if form == "original" and not self.selection.is_everything:
            raise UsageError(
                "Original files are kept whole. To select tensors, pull or load them. To choose "
                "files, use --only, --with and --without (in Python, only=, files= and without=)."
            )
        if self.without and form != "original":
            raise UsageError("Only `get` can leave files out.")
        if self.alone and (form != "original" or self.files or self.without or self.manifest):
            raise UsageError("`alone` takes one original file, with no globs and no lock.")
        if self.offline and self.refresh:
            raise UsageError("offline and refresh exclude each other.")
        clean = file_glob if form == "original" else side_file_name
        cleaned = msgspec.structs.replace(
            self,
            format=form,
            files=tuple(sorted(set(map(clean, self.files)))),
            without=tuple(sorted(set(map(clean, self.without)))),
            sha256=None if self.sha256 is None else clean_sha256(self.sha256),
            manifest=self.manifest and self.manifest.cleaned(),
            headers=clean_headers(self.headers),
        )
        if absent := cleaned.unlocked_files:
            raise UsageError(f"The lock does not name the file {absent[0]!r}.")
        return cleaned

    def __repr__(self) -> str:
        return "Request(...)"


def side_file_name(name: str) -> str:
    """A relative path that stays inside its folder."""
    parts = [part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".")]
    if not parts or ".." in parts or not name.isprintable() or re.match(r"\s*(/|\w+://)", name):
        shown = name.partition("?")[0]
        raise UsageError(f"The file {shown!r} must be a path inside the source's folder.")
    return "/".join(parts)


def file_glob(text: str) -> str:
    """A last slash means all that is in that folder."""
    return side_file_name(text) + "/*" * text.strip().endswith("/")


def only_globs(
    only: Sequence[str], more: Sequence[str] = ()
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The `files` and `without` that take just these. A name must be there, and so must a lone
    glob. Of several globs, some may match nothing."""
    only = list(map(file_glob, only))
    files = (*more, *("*" if is_glob(each) and only[1:] else each for each in only))
    return files, tuple(f"!{file_glob(each)}" for each in (*only, *more) if only)


def without_globs(globs: Iterable[str]) -> tuple[str, ...]:
    """A user's own, which must not pass for those of `only_globs`."""
    cleaned = tuple(map(file_glob, globs))
    if marked := next((each for each in cleaned if each.startswith("!")), None):
        raise UsageError(
            f"A glob of files to leave out cannot start with '!', as {marked!r} does. To take just "
            "some files, use `get --only` (in Python, only=). To match a name's own '!', write '?'."
        )
    return cleaned


def clean_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """No error quotes a header: a mistyped one may hold its secret in either half."""
    if not all(isinstance(text, str) for header in headers.items() for text in header):
        raise UsageError("A header's name and value must be strings. Is a token's variable unset?")
    cleaned = {name.strip().title(): value.strip() for name, value in headers.items()}
    for name, value in cleaned.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise UsageError("A header's name must be one word, such as Authorization.")
        if not value.replace("\t", " ").isprintable():
            raise UsageError("A header's value holds a line break or another control character.")
        if name in ("Range", "If-Range", "If-None-Match", "If-Modified-Since", "Accept-Encoding"):
            raise UsageError(f"fetchd sets the {name} header itself. Leave it out.")
    return cleaned


def sha256_pins_nothing(url: str) -> UsageError:
    return UsageError(
        f"{url} names its weights and states no digests for them, so its SHA-256 pins no weights. "
        "Drop --sha256, run `fetchd lock` on this source once, and give --lock fetchd.lock "
        "(in Python, lock=).",
        url=url,
    )


class Globs:
    """Matches names against many globs at once.

    A glob without wildcards is looked up in a set. Any other is filed under its rarest run of
    literal text, and is tried only on the names that have this text. Nothing is prepared before
    its first use, which is often on another thread.
    """

    def __init__(self, globs: tuple[str, ...]) -> None:
        self._globs = globs
        self._test_of = functools.cache(_compile)

    def matches(self, name: str) -> bool:
        if name in self._exact:
            return True
        for literal in self._literals_in(name):
            for glob in self._filed[literal]:
                if self._test_of(glob)(name):
                    return True
        return False

    def first_unmatched(self, names: list[str]) -> str | None:
        """The first glob that matches none of the names."""
        holders = defaultdict(list)
        for name in names if self._filed else ():
            for literal in self._literals_in(name):
                holders[literal].append(name)
        present = self._exact.intersection(names)
        for glob in self._globs:
            if glob in self._exact:
                if glob not in present:
                    return glob
            elif not any(map(self._test_of(glob), holders[self._literal_of[glob]])):
                return glob
        return None

    @cached_property
    def _exact(self) -> set[str]:
        return {glob for glob in self._globs if not _WILDCARD.search(glob)}

    @cached_property
    def _literal_of(self) -> dict[str, _Literal]:
        wild = [glob for glob in self._globs if glob not in self._exact]
        if len(wild) <= _FEW_GLOBS:
            return dict.fromkeys(wild, _IN_EVERY_NAME)
        literals = {glob: _literals_of(glob) for glob in wild}
        uses = Counter(literal for each in literals.values() for literal in each)
        return {
            glob: min(each, key=lambda one: (uses[one], -len(one[1])), default=_IN_EVERY_NAME)
            for glob, each in literals.items()
        }

    @cached_property
    def _filed(self) -> dict[_Literal, list[str]]:
        filed: dict[_Literal, list[str]] = {}
        for glob, literal in self._literal_of.items():
            filed.setdefault(literal, []).append(glob)
        return filed

    @cached_property
    def _lengths(self) -> set[tuple[_Place, int]]:
        return {(place, len(text)) for place, text in self._filed}

    def _literals_in(self, name: str) -> Iterator[_Literal]:
        for place, length in self._lengths:
            last = len(name) - length
            starts: Iterable[int] = (
                range(last + 1) if place == "anywhere" else (last if place == "end" else 0,)
            )
            for start in starts:
                if (literal := (place, name[start : start + length])) in self._filed:
                    yield literal


def _literals_of(glob: str) -> list[_Literal]:
    first, *inner, last = _WILDCARD.split(glob)
    literals: list[_Literal] = [("start", first), ("end", last)]
    literals += [("anywhere", text) for text in inner]
    return [literal for literal in literals if literal[1]]


def _compile(glob: str) -> Callable[[str], object]:
    if "?" in glob or "[" in glob:
        return re.compile(fnmatch.translate(re.sub(rf"{_SET}(\]?)", _closed, glob))).match
    # Compiling a pattern costs as much as hundreds of matches, and stars alone need none.
    return functools.partial(_has_in_order, glob.split("*"))


def _closed(found: re.Match[str]) -> str:
    """To fnmatch, a "[" that nothing closes stands for itself."""
    return found[0] if found[1] else found[0].replace("[", "[[]")


def _has_in_order(runs: list[str], name: str) -> bool:
    position, stop = len(runs[0]), len(name) - len(runs[-1])
    if position > stop or not (name.startswith(runs[0]) and name.endswith(runs[-1])):
        return False
    for run in runs[1:-1]:
        if (found := name.find(run, position, stop)) < 0:
            return False
        position = found + len(run)
    return True


_globs = functools.lru_cache(maxsize=16)(Globs)  # One pull applies its selection several times.
