"""The keywords that every call shares with `fetchd pull`."""

import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypedDict

from msgspec.structs import asdict, replace

from fetchd.errors import UsageError
from fetchd.events import OnEvent
from fetchd.model.request import Form, Request
from fetchd.runtime.disk import local_path

Location = str | os.PathLike[str]


class SourceKeywords(TypedDict, total=False):
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    files: str | Iterable[str] | None
    sha256: str | None
    lock: Location | None
    headers: Mapping[str, str] | None
    offline: bool
    refresh: bool
    pin: bool
    cache_dir: Location | None
    on_event: OnEvent | None
    progress: bool | None


class PullKeywords(SourceKeywords, total=False):
    format: Form | None


class RequestWithLock(Request, frozen=True):
    """A request whose lock file is yet to be read. A daemon is sent the manifest, and no path."""

    lock: Path | None = None  # It outranks that of the settings, even if it is None.

    def request(self) -> Request:
        return Request(**{name: getattr(self, name) for name in Request.__struct_fields__})


def request_for(url: Location, keywords: PullKeywords) -> Request:
    if unknown := keywords.keys() - PullKeywords.__optional_keys__:
        raise _unexpected(min(unknown))
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"The source must be a URL or a path, not {type(url).__name__}.")
    if inspect.iscoroutinefunction(keywords.get("on_event")):
        raise UsageError("on_event is called and not awaited, so it must be a plain function.")
    if not hasattr(keywords.get("headers") or {}, "keys"):
        raise UsageError('headers is a dict, such as {"Authorization": "Bearer ..."}.')
    request = Request(
        os.fspath(url),
        format=keywords.get("format"),
        include=many(keywords.get("include")),
        exclude=many(keywords.get("exclude")),
        files=many(keywords.get("files")),
        sha256=keywords.get("sha256"),
        headers=dict(keywords.get("headers") or {}),
        offline=keywords.get("offline", False),
        refresh=keywords.get("refresh", False),
        pin=keywords.get("pin", False),
    )
    if (lock := keywords.get("lock")) is None:
        return request
    return RequestWithLock(**asdict(request), lock=Path(os.path.abspath(local_path(lock, "lock"))))


def without_lock(request: Request) -> Request:
    return replace(RequestWithLock(**asdict(request)), lock=None)


def _unexpected(keyword: str) -> TypeError:
    from fetchd.model.hub_keywords import HUB_KEYWORDS

    hint = f". {HUB_KEYWORDS[keyword]}" if keyword in HUB_KEYWORDS else ""
    return TypeError(f"unexpected keyword argument {keyword!r}{hint}")


def many(values: str | Iterable[str] | None) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values or ())
