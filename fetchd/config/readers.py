"""Turns what a flag, a variable or a TOML file holds into a setting's value.

A reader that may be handed a secret never quotes what it was given.
"""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fetchd.config.settings import Credential, Settings, Watch
from fetchd.errors import UsageError
from fetchd.model.request import clean_headers, without_globs
from fetchd.runtime.disk import local_path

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

Reader = Callable[[Any], object]

_MAX_WORKERS = 64
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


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


def read_table(
    table: Mapping[str, object], readers: Mapping[str, Reader], label: Callable[[str], str] = str
) -> dict[str, Any]:
    """Read each value with its key's reader. `label` spells a key for an error message."""
    values = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key not in readers:
            raise UsageError(f"{written!r} {_suggestion(key, readers)}")
        if key in values:
            raise UsageError(f"{label(key)} is set twice. Keep one.")
        try:
            values[key] = readers[key](value)
        except UsageError as error:
            raise UsageError(f"{label(key)}: {error}") from None
    return values


def _suggestion(key: str, readers: Mapping[str, Reader]) -> str:
    import difflib

    if key in Settings.__struct_fields__:
        return "is not part of this table. Move it above the first [[heading]]."
    if close := difflib.get_close_matches(key, readers, n=1):
        return f"is not a setting. Did you mean {close[0]!r}?"
    return f"is not a setting. Here you can set {', '.join(readers)}."


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise UsageError("Expected text in quotes.")
    if re.search(r"[\x00-\x1f\x7f]", value.strip()):
        raise UsageError("The value holds a line break or another control character.")
    return value.strip()


def _optional_text(value: object) -> str | None:
    return _text(value) or None


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list | tuple) else [value]))


def _comma_separated(value: object) -> tuple[str, ...]:
    items = _texts(value.split(",") if isinstance(value, str) else value)
    return tuple(filter(None, items))


def _path(value: object, folder: Path) -> Path:
    text = _text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not text:
        raise UsageError("The path is empty.")
    return Path(os.path.abspath(folder / local_path(text, "It")))


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise UsageError(f"{value!r} is neither true nor false.")
    return word in _TRUE


def _count(value: object, least: int) -> int:
    if not re.fullmatch(r"\d{1,9}", str(value).strip()) or int(str(value)) < least:
        raise UsageError(f"{value!r} is not a whole number of {least} or more.")
    return int(str(value))


def _workers(value: object) -> int | None:
    if str(value).strip().lower() == "auto":
        return None
    if (count := _count(value, least=0)) > _MAX_WORKERS:
        raise UsageError(f"{count} is more than the limit of {_MAX_WORKERS}.")
    return count


def _size(value: object) -> int:
    return parse_size(str(value))


def _rate(value: object) -> int | None:
    """Zero means no limit, as it does to curl and wget."""
    return parse_size(re.sub(r"/[sS]\s*$", "", str(value))) or None


def _seconds(value: object) -> float:
    text = str(value).strip()
    seconds = parse_duration(f"{text}s" if text[-1:].isdigit() else text)
    if not seconds:
        raise UsageError("The time must be longer than zero.")
    return seconds


def _form(value: object) -> str:
    name = _text(value).lower()
    if name not in ("npz", "ann1", "original"):
        raise UsageError(f"{value!r} is none of npz, ann1 and original.")
    return name


def _prefix(value: object) -> str:
    if not re.match(r"(?i)(https?|hf|s3|gs|oci|ollama)://[^/\s]", text := _text(value)):
        raise UsageError(
            "Expected a URL that starts with https://, http://, hf://, s3://, gs://, oci:// "
            "or ollama://."
        )
    return text


def _token_hosts(value: object) -> tuple[str, ...]:
    pairs = _comma_separated(value)
    if not all(re.fullmatch(r"[^\s=/]+ *= *[^\s=/]+", each) for each in pairs):
        raise UsageError("Expected REGISTRY=HOST, as in registry.example.com=auth.example.com.")
    return pairs


def _headers(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise UsageError('Expected a table, such as { Authorization = "Bearer ..." }.')
    return clean_headers({name: _text(text) for name, text in value.items()})


def _tables(
    kind: type[Credential | Watch], readers: Mapping[str, Reader], required: set[str], value: object
) -> tuple[object, ...]:
    tables: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise UsageError("Expected tables in a settings file, each under a [[heading]].")
    found = []
    for number, table in enumerate(tables, 1):
        try:
            fields = read_table(table, readers)
        except UsageError as error:
            raise UsageError(f"table {number}: {error}") from None
        if missing := required - fields.keys():
            raise UsageError(f"table {number} has no {min(missing)!r}.")
        found.append(kind(**fields))
    return tuple(found)


_CREDENTIAL_READERS: dict[str, Reader] = {"prefix": _prefix, "headers": _headers}
_WATCH_READERS: dict[str, Reader] = {
    "url": _text,
    "interval": _seconds,
    "format": _form,
    "include": _texts,
    "exclude": _texts,
    "files": _texts,
    "without": lambda value: without_globs(_texts(value)),
}


def setting_readers(folder: Path) -> dict[str, Reader]:
    """A reader for each setting. Relative paths start from `folder`."""
    path = partial(_path, folder=folder)
    return {
        "cache_dir": path,
        "max_size": _size,
        "check_space": _switch,
        "progress": _switch,
        "lock": path,
        "offline": _switch,
        "connections": partial(_count, least=1),
        "workers": _workers,
        "limit_rate": _rate,
        "retries": partial(_count, least=0),
        "connect_timeout": _seconds,
        "idle_timeout": _seconds,
        "ca_bundle": path,
        "http_registries": _comma_separated,
        "token_hosts": _token_hosts,
        "credentials": partial(_tables, Credential, _CREDENTIAL_READERS, {"prefix"}),
        "shared": _optional_text,
        "share_private": _switch,
        "daemon": _optional_text,
        "token": _optional_text,
        "listen": _optional_text,
        "socket": path,
        "tls_cert": path,
        "tls_key": path,
        "allowed_hosts": _comma_separated,
        "allowed_prefixes": _comma_separated,
        "mirror_ttl": _seconds,
        "mirror_unchecked_range": _size,
        "watch": partial(_tables, Watch, _WATCH_READERS, {"url"}),
    }
