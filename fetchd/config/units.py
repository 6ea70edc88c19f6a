"""Sizes and durations as people type them."""

import re

from fetchd.errors import UsageError

_NUMBER = r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_SECONDS_IN = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
    }.items()
    for name in names.split()
}


def parse_size(text: str) -> int:
    """Bytes from "20GB", "20GiB" or "1.5gb". GB is decimal and GiB binary."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtp])(i)?)?b?", text.strip().lower())
    if match is None or ("." in match[1] and not match[2]):  # No fraction of a byte.
        raise UsageError(f"{text!r} is not a size. Write it like 500MB, 1.5GB or 20GiB.")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** " kmgtp".index(prefix or " ")
    return round(float(number) * unit)


def parse_duration(text: str) -> float:
    """Seconds from "30s", "12h", "7d" or "1h30m". A bare "30" could mean any of them."""
    term = rf"{_NUMBER}\s*([a-z]+)\s*"
    cleaned = text.strip().lower()
    terms = re.findall(term, cleaned) if re.fullmatch(f"(?:{term})+", cleaned) else []
    if not terms or any(unit not in _SECONDS_IN for _, unit in terms):
        raise UsageError(f"{text!r} is not a duration. Write it like 30s, 15m, 12h or 7d.")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in terms)
