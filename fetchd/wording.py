"""Sizes, counts and sources as people read them."""

import itertools
import re
from collections.abc import Collection
from typing import Any


def format_size(byte_count: float) -> str:
    if byte_count < 1000:
        return f"{byte_count:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007
        byte_count /= 1000
        if byte_count < 999.95:
            break
    return f"{byte_count:.1f} {unit}"


def format_number(value: float | None) -> str:
    """An integer in full, and a float to four digits."""
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def masked(text: str) -> str:
    """Text that a user typed, without the password and the query of any URL in it."""
    user, bare_user, query = r"(?<=://)[^/\s]+(?=@)", r"^[^/\s]+:[^/\s]*(?=@)", r"(?<=\?)[^\s')]+"
    return re.sub(f"{user}|{bare_user}|{query}", "***", text)


def clipped(text: str, limit: int = 120) -> str:
    """Without its middle, if it is too long. Both ends tell names apart."""
    half = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def examples(names: Collection[str], limit: int = 3) -> str:
    """Such as: 'a', 'b', 'c' and 40 more."""
    first = ", ".join(clipped(repr(name)) for name in itertools.islice(names, limit))
    return f"{first} and {len(names) - limit:,} more" if len(names) > limit else first


class ShortRepr:
    """For a struct whose `repr` is a summary. rich would list every field regardless."""

    __slots__ = ()

    def __rich_repr__(self) -> Any:
        return None
