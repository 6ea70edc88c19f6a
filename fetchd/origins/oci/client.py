"""Requests to one repository of a registry, which log in when it asks.

A token goes only to the registry's own site. A login goes there too, or to a token service that is
on the same host or that the settings name for it. Neither follows a redirect to anywhere else.
"""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlencode, urljoin, urlsplit

import msgspec

from fetchd.errors import AuthError, FetchdError, FormatError, NetworkError, NotFoundError
from fetchd.net import urls
from fetchd.net.connections import Body, Connections
from fetchd.net.requester import Requester
from fetchd.net.response import Response, send
from fetchd.net.retry import Retrier
from fetchd.origins.client import HttpClient
from fetchd.origins.oci import names
from fetchd.origins.oci.logins import Login, find_login
from fetchd.origins.source import Source

_KNOWN_TOKEN_HOSTS = ("docker.io=auth.docker.io", "registry.gitlab.com=gitlab.com")
_PARAMETER = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|([^\s,]*))')
_CHALLENGE = re.compile(r'(?:^|,)\s*(\w+)((?:[\s,]+\w+\s*=\s*(?:"[^"]*"|[^\s,]*))*)')
_NEXT_PAGE = re.compile(r'<([^>]*)>[^,]*\brel\s*=\s*"?next', re.IGNORECASE)
_MESSAGE = re.compile(r'"message":\s*"((?:[^"\\]|\\.)*)')
_MAX_TAG_PAGE_BYTES = 32 << 20
_MAX_RENEWALS = 4
FRESH_TOKEN_SECONDS = 30  # Half of the least that the protocol lets a token last.
_MAX_TOKEN_REPLY_BYTES = 1 << 20
_LAPSED_STATUSES = (400, 403)  # ECR's answers to an expired token or login, with no challenge.


@dataclass(repr=False)
class Access:
    """What a repository's last challenge led to. It outlasts a pull, which spares the next two
    requests, and is kept in memory only."""

    actions: set[str] = field(default_factory=lambda: {"pull"})  # What a token is asked for.
    challenges: list[str] = field(default_factory=list)
    authorization: str = ""
    is_personal: bool = False  # It took a login.
    obstacle: str = ""  # Why a login that the user may have was not used.
    tagged: bytes = b""  # The manifest that the source's tag last named.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class _Granted(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


class _Tags(msgspec.Struct):
    tags: list[str] | None


class RegistryClient(HttpClient):
    def __init__(
        self,
        source: Source,
        requester: Requester,
        connections: Connections,
        headers: Mapping[str, str],
        access: Access,
    ) -> None:
        self.name = names.parse_uri(source.url)
        site = names.site_of(self.name.registry, connections.settings.http_registries)
        super().__init__(source, requester, connections, headers, lambda: site)
        self.api = f"{site}/v2/{self.name.repository}/"
        self.access = access

    def report_credentials(self, url: str) -> dict[str, str]:
        given, access = super().report_credentials(url), self.access
        if not access.authorization or urls.site_of(url) != self.site:
            return given
        self.requester.credentials.note_token([access.authorization.partition(" ")[2]])
        self.requester.credentials.note_access(is_public=not access.is_personal)
        others = {name: value for name, value in given.items() if name.lower() != "authorization"}
        return others | {"Authorization": access.authorization}

    async def authorized(
        self,
        url: str,
        shown: str,
        headers: Mapping[str, str] | None = None,
        method: str = "GET",
        *,
        body: Body | None = None,
        timeout_seconds: float | None = None,
    ) -> Response:
        """One try, and more after a challenge, or after what may mean an expired token.

        A request may wait for its turn for longer than a token lasts. So a refusal is final only
        if it comes at once, to a token that was fetched for this request."""
        access, renewals, renewed_at = self.access, 0, -math.inf
        while True:
            sent = access.authorization
            reply = await self.request(
                url, shown, headers, method, body=body, timeout_seconds=timeout_seconds
            )
            # An upload is not sent twice on a guess. The request before it renewed the token.
            may_have_lapsed = reply.status in _LAPSED_STATUSES and sent and not (body or renewals)
            is_ours = urls.site_of(reply.url) == self.site
            is_fresh = time.monotonic() - renewed_at < FRESH_TOKEN_SECONDS
            may_pass = is_ours and (reply.status == 401 or may_have_lapsed)
            if not may_pass or is_fresh or renewals == _MAX_RENEWALS:
                return reply
            reply.close()
            renewals += 1
            async with access.lock:
                if access.authorization == sent:  # Or another request has renewed it since.
                    stated = reply.headers.getall("WWW-Authenticate", [])
                    access.challenges = stated or access.challenges
                    await self._answer()
                    renewed_at = time.monotonic()

    async def list_tags(self) -> set[str]:
        """All of them or an error, since a removal relies on it."""
        tags, url, shown = set[str](), f"{self.api}tags/list", self.source.display

        async def read_page() -> tuple[bytes, str]:
            with contextlib.closing(await self.authorized(url, shown)) as reply:
                if reply.status != 200:
                    raise await self.refusal(reply)
                links = ",".join(reply.headers.getall("Link", []))
                return await reply.read_up_to(_MAX_TAG_PAGE_BYTES), links

        with contextlib.suppress(ValueError, RecursionError):
            while True:
                text, links = await Retrier(self.requester).run(read_page)
                count = len(tags)
                tags.update(msgspec.json.decode(text, type=_Tags).tags or ())
                if not (link := _NEXT_PAGE.search(links)):
                    return tags
                url = urls.normalise(urljoin(url, link[1]))
                if len(tags) == count or urls.site_of(url) != self.site:
                    break
        raise FormatError(f"The registry of {shown} gave no whole list of its tags.", url=shown)

    async def refusal(self, reply: Response) -> FetchdError:
        url, status = reply.shown, reply.status
        reason = await reply.reason()
        if stated := _MESSAGE.search(reason):  # The JSON may be cut short.
            reason = stated[1].replace('\\"', '"').rstrip(".")
        answer = f"HTTP {status}: {reason}".removesuffix(": ")
        if status in (404, 410):
            message = f"{url} was not found ({answer}). Check the name and the tag."
            return NotFoundError(message, url=url, status=status)
        if status not in (401, 403):
            message = f"The registry refused {url} ({answer})."
            if status == 400 and not stated and reply.url.startswith("http:"):
                message += " If it serves HTTPS, take it out of the setting http_registries."
            return NetworkError(message, url=url, status=status)
        return AuthError(
            f"Access to {url} was refused ({answer}). {self._advice()}", url=url, status=status
        )

    def _advice(self) -> str:
        if self.access.obstacle:
            return self.access.obstacle
        if self.requester.credentials.were_needed:
            return "Check the name, and that your login is right and has this permission."
        if not self.may_use_ambient_credentials():
            return "The daemon uses its own logins only under the prefixes of its [[credentials]]."
        return f"Check the name, or run `docker login {self.name.registry}`."

    async def _answer(self) -> None:
        access, challenges = self.access, self.access.challenges
        by_scheme = {a.lower(): b for each in challenges for a, b in _CHALLENGE.findall(each)}
        try:
            login, obstacle = await self._login(), ""
        except AuthError as error:  # A public model needs none.
            login, obstacle = None, str(error)
            self.requester.report.notice(f"Going on without a login. {error}")
        if login:
            self._note([login.secret, login.basic.partition(" ")[2]])
        access.authorization, access.obstacle = "", obstacle
        if challenge := by_scheme.get("bearer"):
            stated = {name.lower(): a or b for name, a, b in _PARAMETER.findall(challenge)}
            realm = self._checked_realm(stated.get("realm", ""))
            if login and not self._may_log_in_at(realm):
                login, pair = None, f"{self.name.registry}={urlsplit(realm).hostname}"
                access.obstacle = (
                    "Its tokens come from another host, which was not sent your login. If you "
                    f'trust that host, add "{pair}" to the setting token_hosts.'
                )
            access.actions |= self._actions_in(stated.get("scope", ""))
            token = await self._fetch_token(realm, stated.get("service"), login)
            access.authorization = f"Bearer {token}"
        elif login and "basic" in by_scheme:
            access.authorization = login.basic
        access.is_personal = login is not None

    async def _login(self) -> Login | None:
        """One that the caller or the settings give as a header comes before Docker's."""
        given = {name.lower(): value for name, value in self.credentials_for(self.api).items()}
        if "authorization" in given:
            scheme, _, encoded = given["authorization"].partition(" ")
            with contextlib.suppress(ValueError):
                return Login.decode(encoded) if scheme.lower() == "basic" else None
            return None
        return await find_login(self.name.registry) if self.may_use_ambient_credentials() else None

    def _actions_in(self, scopes: str) -> set[str]:
        """Registries differ: ACR lists tags for "metadata_read", and Quay knows no "delete"."""
        named = (scope.rpartition(":") for scope in scopes.split())
        own = f"repository:{self.name.repository}"
        return {each for name, _, asked in named if name == own for each in asked.split(",")}

    def _checked_realm(self, stated: str) -> str:
        url = self.source.display
        with contextlib.suppress(ValueError):
            realm = urls.normalise(stated)
            if realm.startswith(("https:", self.site.partition("/")[0])):
                return realm
        raise FormatError(f"The registry of {url} names no HTTPS address for tokens.", url=url)

    def _may_log_in_at(self, realm: str) -> bool:
        host, named = urlsplit(realm).hostname, self._connections.settings.token_hosts
        trusted = {each.lower().replace(" ", "") for each in (*_KNOWN_TOKEN_HOSTS, *named)}
        return host == urlsplit(self.site).hostname or f"{self.name.registry}={host}" in trusted

    async def _fetch_token(self, realm: str, service: str | None, login: Login | None) -> str:
        """Whatever the challenge names, the token is good for this repository alone."""
        fields = {"service": service} if service else {}
        actions = ",".join(sorted(self.access.actions))
        fields["scope"] = f"repository:{self.name.repository}:{actions}"
        url, body, headers = realm, None, {}
        if login and login.is_identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret}
            body = urlencode(fields | grant | {"client_id": "fetchd"}).encode()
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        else:
            url += ("&" if "?" in realm else "?") + urlencode(fields)
            headers |= {"Authorization": login.basic} if login else {}
        shown = self.source.display
        reply = await send(
            self._connections,
            self.requester,
            url,
            lambda hop: headers if urls.site_of(hop) == urls.site_of(realm) else {},
            shown=shown,
            timeout_seconds=self._timeout_seconds,
            cookies={},
            method="POST" if body else "GET",
            body=body,
        )
        with contextlib.closing(reply):
            if reply.status != 200:
                message = f"No token was granted for {shown} (HTTP {reply.status})."
                raise AuthError(f"{message} {self._advice()}", url=shown, status=401)
            text = await reply.read_up_to(_MAX_TOKEN_REPLY_BYTES)
        with contextlib.suppress(ValueError, RecursionError):
            granted = msgspec.json.decode(text, type=_Granted)
            if re.fullmatch("[!-~]+", token := granted.token or granted.access_token or ""):
                return token
        raise FormatError(f"The token service of {shown} gave no usable token.", url=shown)
