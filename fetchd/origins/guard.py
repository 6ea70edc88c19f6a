"""How a daemon restricts where its callers can make it connect."""

from typing import Protocol

from aiohttp.abc import AbstractResolver


class Guard(Protocol):
    """Both methods refuse by raising a FetchdError."""

    def check_url(self, url: str) -> None:
        """Called before every request, redirects included."""

    def resolver(self) -> AbstractResolver:
        """Gives the addresses that connections are made to."""
