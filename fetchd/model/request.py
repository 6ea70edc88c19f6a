"""What a caller asks for."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

from fetchd.errors import NotFoundError
from fetchd.model.plan import Wanted

StoredFormat = Literal["npz", "ann1"]


def _matcher(globs: Iterable[str]) -> Wanted:
    pattern = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
    return lambda name: pattern.match(name) is not None


class Selection(msgspec.Struct, frozen=True):
    """Globs over whole tensor names. Exclude wins, and every include must match."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @property
    def is_everything(self) -> bool:
        return not (self.include or self.exclude)

    def matcher(self) -> Wanted:
        included, excluded = _matcher(self.include or ["*"]), _matcher(self.exclude)
        return lambda name: included(name) and not excluded(name)

    def choose(self, names: list[str], url: str) -> list[str]:
        """Select from all of a checkpoint's names."""
        if self.is_everything:
            return names
        examples = f"Its tensors have names like {', '.join(map(repr, names[:3]))}"
        hint = f"{examples}; `fetchd show` lists them." if names else "It holds no tensors."
        for glob in self.include:
            if not any(map(_matcher([glob]), names)):
                raise NotFoundError(
                    f"No tensor in {url} matches {glob!r}. {hint}", url=url, variable=glob
                )
        chosen = list(filter(self.matcher(), names))
        if names and not chosen:
            raise NotFoundError(f"Every tensor in {url} is excluded. {hint}", url=url)
        return chosen


class Request(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One pull. `url` and `headers` may hold secrets, so neither is ever stored or shown."""

    url: str
    format: StoredFormat = "npz"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    sha256: str | None = None
    headers: Mapping[str, str] = {}
    offline: bool = False
    refresh: bool = False
    pin: bool = False

    @property
    def selection(self) -> Selection:
        return Selection(tuple(sorted(set(self.include))), tuple(sorted(set(self.exclude))))

    def __repr__(self) -> str:
        return "Request(...)"
