"""Guesses, from names alone, which `prefix` and `rename` map a checkpoint onto a target.

Only differences that keep a tensor's meaning are tried: wrappers, outer modules and old spellings.
Two layers are never paired just because their shapes are equal.
"""

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Edit = tuple[str, str]  # A part of a name, and what replaces it.

_SPELLINGS: list[Edit] = [
    (".gamma", ".weight"),
    (".beta", ".bias"),
    ("Norm.gamma", "Norm.weight"),  # Where the target has other gammas of its own.
    ("Norm.beta", "Norm.bias"),
    ("gamma", "weight"),
    ("beta", "bias"),
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
]
_WRAPPERS: list[Edit] = [
    ("_orig_mod.", ""),
    ("_checkpoint_wrapped_module.", ""),
    ("_fsdp_wrapped_module.", ""),
    (".module.", "."),
]
_SAMPLES, _HEADS_A_SAMPLE, _MAX_HEADS = 8, 3, 8
_MAX_GLOBS = 6


@dataclass(frozen=True)
class Guess:
    prefix: str
    edits: tuple[Edit, ...]

    def rename(self, name: str) -> str:
        for old, new in self.edits:
            name = name.replace(old, new)
        return name


def guesses(offered: Sequence[str], wanted: Sequence[str]) -> Iterator[Guess]:
    """The simplest come first. Whether one fits is for the caller to find out."""
    spellings = _called_for(_SPELLINGS, offered, wanted)
    wrappers = _called_for(_WRAPPERS, offered, wanted)
    for edits in dict.fromkeys([(), spellings, spellings + wrappers]):
        yield (plain := Guess("", edits))
        for old, new in _heads(list(map(plain.rename, offered)), wanted):
            if not (old and new):
                yield Guess(old or new, edits)
            elif not re.search(r"(^|\.)\d+\.", f"{old}.{new}"):  # That would be another layer.
                yield Guess("", (*edits, (old, new)))


def _called_for(
    edits: Iterable[Edit], offered: Sequence[str], wanted: Sequence[str]
) -> tuple[Edit, ...]:
    ours, theirs, found = "\n".join(offered), "\n".join(wanted), []
    for old, new in edits:
        if old in ours and old not in theirs and new in theirs:
            ours = ours.replace(old, new)
            found.append((old, new))
    return tuple(found)


def _heads(offered: Sequence[str], wanted: Sequence[str]) -> list[Edit]:
    """How names start that end alike: ("module.", "") for "module.fc.bias" and "fc.bias"."""
    present = set(offered)
    absent = [name for name in wanted if name not in present]
    found: dict[Edit, None] = {}
    for name in absent[:: len(absent) // _SAMPLES + 1]:
        parts = name.split(".")
        for start in range(len(parts)):
            tail = ".".join(parts[start:])
            if alike := [each for each in offered if each == tail or each.endswith(f".{tail}")]:
                heads = [(each.removesuffix(tail), name.removesuffix(tail)) for each in alike]
                # A last part alone, such as "bias", is no sign that two layers are the same.
                sure = [each for each in heads if "." in tail or not all(each)]
                found |= dict.fromkeys(sure[:_HEADS_A_SAMPLE])
                break
    return list(found)[:_MAX_HEADS]


def globs_for(names: Iterable[str], spared: Iterable[str]) -> list[str] | None:
    """A few globs that match `names` and none of `spared`, or None if it takes many."""
    taken = {head for name in spared for head in _modules_of(name)}
    globs: dict[str, None] = {}
    for name in names:
        head = next((each for each in _modules_of(name) if each not in taken), None)
        globs[f"{glob.escape(head)}*" if head else glob.escape(name)] = None
    return list(globs) if len(globs) <= _MAX_GLOBS else None


def _modules_of(name: str) -> Iterator[str]:
    """The outermost first: "a." and "a.b." for "a.b.weight"."""
    return (name[: dot.end()] for dot in re.finditer(r"\.", name))


def as_code(keywords: dict[str, Any], guess: Guess) -> str:
    """To paste into the call. `repr` keeps a checkpoint's names from becoming code."""
    calls = "".join(f".replace({old!r}, {new!r})" for old, new in guess.edits)
    return ", ".join(
        f"rename=lambda name: name{calls}" if key == "rename" else f"{key}={value!r}"
        for key, value in keywords.items()
    )
