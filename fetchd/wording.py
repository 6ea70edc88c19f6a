"""Sizes, counts and sources as people read them."""

import re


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
