"""Who may ask what. The Unix socket relies on its file mode; TCP needs the token or a link.

A link's grant is "SCOPE.EXPIRY.SIGNATURE", so nothing is stored for it. It outlasts a restart
and dies with the token. There are no cookies: browsers share those among all ports of a host.
"""

import enum
import hmac
import math
import socket
import time
from typing import Self

from aiohttp import web

from fetchd.config import Settings
from fetchd.daemon import paths
from fetchd.daemon.listeners import host_of, is_loopback
from fetchd.daemon.problems import ForbiddenError, UnauthorizedError

STATUS_SCOPE, HUB_SCOPE = "status", "hub"  # Any other scope is a checkpoint's id.
DEFAULT_LINK_SECONDS = 24 * 3600
CORS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "*"}  # Links only.


class Needs(enum.Enum):
    """What a route asks of a caller over TCP."""

    NOTHING = enum.auto()
    TOKEN = enum.auto()
    TOKEN_OR_STATUS_KEY = enum.auto()
    LINK = enum.auto()


class Access:
    """Checks a request's host, token or link, and signs new links."""

    def __init__(self, settings: Settings, token: str, link_key: str) -> None:
        self._token = token.encode()
        # With the token alone as the key, a link would let its holder test guesses of it.
        self._key = hmac.digest(link_key.encode(), self._token, "sha256")
        names = ("localhost", settings.listen or "", *settings.allowed_hosts)
        self._hosts = set(filter(None, map(host_of, names)))
        if settings.tls_cert:
            self._hosts.add(host_of(socket.gethostname()))
        self._last_good_host: tuple[object, str] | None = None

    @classmethod
    async def load(cls, settings: Settings) -> Self:
        """Secrets that the settings lack are read from the state folder, or made there."""
        token = settings.token or await paths.lasting_secret("token")
        return cls(settings, token, await paths.lasting_secret("link-key"))

    def grant(self, scope: str, seconds: float) -> tuple[str, int]:
        """A grant, and when it expires."""
        expiry = math.ceil(time.time() + seconds)
        return f"{scope}.{expiry}.{self._signature(f'{scope}.{expiry}')}", expiry

    def scope_of(self, grant: str, argument: str = "SOURCE") -> str:
        """`argument` is what `fetchd url` takes to make the kind of link that is expected."""
        claim, _, signature = grant.rpartition(".")
        advice = f"Get a new one with `fetchd url {argument}`."
        if not (grant.isascii() and hmac.compare_digest(signature, self._signature(claim))):
            raise UnauthorizedError(f"This link is not valid. {advice}")
        scope, _, expiry = claim.partition(".")
        if int(expiry) <= time.time():
            raise UnauthorizedError(f"This link has expired. {advice}")
        return scope

    def check(self, request: web.Request, needs: Needs) -> None:
        """Refuse what may not pass. A link's own routes read its scope, and so check it."""
        address = request.get_extra_info("sockname")
        if isinstance(address, (str, bytes)):  # A Unix socket's.
            return
        self._check_host(address, request.headers.get("Host", "localhost"))
        if needs is Needs.NOTHING or needs is Needs.LINK or self.has_token(request):
            return
        if needs is Needs.TOKEN_OR_STATUS_KEY and (key := request.query.get("key")):
            if self.scope_of(key, "--status") == STATUS_SCOPE:
                return
            raise ForbiddenError(
                "This key opens one checkpoint or the mirror, and nothing else. "
                "For the status page, run `fetchd url --status`."
            )
        raise UnauthorizedError(
            "The daemon's token is missing or wrong. Set FETCHD_TOKEN, or send it as "
            "'Authorization: Bearer TOKEN'. For the status page, run `fetchd url --status`."
        )

    def has_token(self, request: web.Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip().encode(errors="replace")
        return hmac.compare_digest(given, self._token) and scheme.lower() == "bearer"

    def _check_host(self, address: tuple[object, ...] | None, header: str) -> None:
        """Stops a web page whose own name was made to resolve to this machine."""
        if (address, header) == self._last_good_host:  # Parsing costs a tenth of a small request.
            return
        host = host_of(header)
        if not (host in self._hosts or is_loopback(host) or (address and host == address[0])):
            raise ForbiddenError("The daemon does not go by this name. Add it to allowed_hosts.")
        self._last_good_host = address, header

    def _signature(self, claim: str) -> str:
        return hmac.digest(self._key, claim.encode(), "sha256")[:16].hex()
