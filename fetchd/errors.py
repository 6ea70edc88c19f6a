"""What can go wrong. The command and the HTTP API render these same objects.

A message names the variable, the cause and the next step, and never holds a secret.
"""

from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """Escape what a terminal or a log would act on rather than show."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class FetchdError(Exception):
    """The root of every error that fetchd raises."""

    code = "error"
    exit_code = 1

    def __init__(
        self,
        message: str,
        *,
        url: str | None = None,
        status: int | None = None,
        variable: str | None = None,
    ) -> None:
        super().__init__(printable(message))
        self.url = url
        self.status = status
        self.variable = variable

    def name_variable(self, variable: str | None) -> None:
        """Say which variable an error about a file has cost, unless it says so already."""
        if variable is not None and self.variable is None:
            self.variable = variable
            self.args = (printable(f"Variable {variable!r}: {self}"),)


class UsageError(FetchdError, ValueError):
    """An argument or a setting is wrong."""

    code = "usage"
    exit_code = 2


class NotFoundError(FetchdError):
    """The origin has no such file, or a selection matches nothing."""

    code = "not-found"
    exit_code = 3


class AuthError(FetchdError):
    """The origin wants other credentials."""

    code = "auth"
    exit_code = 4


class NetworkError(FetchdError):
    """The origin refused, stalled or failed after retries, or its certificate is bad."""

    code = "network"
    exit_code = 5


class IntegrityError(FetchdError):
    """A size or a digest is wrong, or the origin keeps changing."""

    code = "integrity"
    exit_code = 6


class FormatError(FetchdError):
    """The data is malformed, unsupported or past a limit, or the output cannot hold it."""

    code = "format"
    exit_code = 7


class StorageError(FetchdError):
    """The disk is full, or a folder cannot be written."""

    code = "storage"
    exit_code = 8


class NotCachedError(FetchdError):
    """fetchd is offline, and the cache does not hold what was asked for."""

    code = "not-cached"
    exit_code = 9


class DeviceError(FetchdError):
    """A device or a framework is absent, or the device is out of memory."""

    code = "device"


class MismatchError(FetchdError):
    """A checkpoint does not fit the model that it was to be loaded into.

    The message has counts and examples, and the attributes have everything.
    """

    code = "mismatch"

    missing: Sequence[str] = ()  # The target's names that the checkpoint lacks.
    unexpected: Sequence[str] = ()  # The checkpoint's names that the target lacks.
    on_meta: Sequence[str] = ()  # The target's names that would stay on the meta device.
    problems: Sequence[str] = ()  # A sentence for each shape, dtype or tie that differs.
    suggestion: dict[str, Any] | None = None  # Keywords with which `load_into` would succeed.


def means_absent(error: FetchdError) -> bool:
    """Buckets answer 403 for a key that does not exist."""
    return isinstance(error, NotFoundError) or error.status == 403
