"""Requests to the Hub: the token, the API's routes, and asking about a file without fetching it."""

import re
from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import quote

import msgspec

from fetchd.errors import FetchdError, FormatError
from fetchd.model.limits import MAX_JSON_BYTES
from fetchd.model.version import Version
from fetchd.origins import hub_environment as environment
from fetchd.origins import urls
from fetchd.origins.connections import Connections
from fetchd.origins.exchange import Exchange
from fetchd.origins.headers import Headers
from fetchd.origins.http import HttpOrigin
from fetchd.origins.hub_names import parse_uri
from fetchd.origins.hub_refusals import is_explained, maybe_refusal
from fetchd.origins.hub_statements import Revision, Row
from fetchd.origins.replies import CompressedReply, is_compressed
from fetchd.origins.retrying import Contact, Retrier, TransientError
from fetchd.origins.sources import Source

T = TypeVar("T")

_MAX_PAGES = 1000  # Of a thousand files each.
_NOT_IMPLEMENTED = 501


class HubSession(HttpOrigin):
    """A reference is a path in the repository."""

    def __init__(
        self, source: Source, contact: Contact, connections: Connections, headers: Mapping[str, str]
    ) -> None:
        super().__init__(source, contact, connections, headers)
        self.hub = parse_uri(source.url)
        self.is_restricted: bool | None = None  # Private or gated, if the Hub has said.
        self._endpoint = environment.read_endpoint().url
        usual = self.timeout_seconds
        self.timeout_seconds = environment.read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", usual)
        self._metadata_seconds = environment.read_timeout("HF_HUB_ETAG_TIMEOUT", usual)
        self._given = super().credentials_for(self._file_url(""))
        wants_token = self.may_use_ambient_credentials and "Authorization" not in self._given
        self._token = environment.read_token() if wants_token else None

    @property
    def site(self) -> str:
        return urls.site_of(f"{self._endpoint}/")

    @property
    def needs_credentials(self) -> bool:
        """A token counts unless the Hub has said that the repository is open to all."""
        if self.is_restricted is None:
            return bool(self._given or self._token)
        return self.is_restricted or bool(self._given)

    @property
    def has_token(self) -> bool:
        return self._token is not None

    def credentials_for(self, url: str) -> dict[str, str]:
        headers = super().credentials_for(url)
        if self._token and urls.site_of(url) == self.site:
            return {"Authorization": f"Bearer {self._token.secret}", **headers}
        return headers

    def note_credentials(self) -> None:
        self.contact.used_credentials = self.needs_credentials

    async def locate(self, reference: str) -> str:
        return self._file_url(reference)

    def shown(self, reference: str) -> str:
        return self.hub.uri(reference)

    async def refusal(self, reply: Exchange) -> FetchdError:
        from_the_cdn = urls.site_of(reply.url) != self.site and "X-Error-Code" not in reply.headers
        place = self._token.place if self._token else None
        if "Authorization" in self._given:
            place = "the Authorization header"
        found = (
            None if from_the_cdn else await maybe_refusal(reply, self.hub, self._endpoint, place)
        )
        return found or await super().refusal(reply)

    async def ask_revision(self) -> Revision | None:
        """The commit, its files and who may read it. None if there is no such route."""
        page = await self._page(f"{self._api_url('revision')}?blobs=true", Revision)
        if page is None:
            return None
        self.is_restricted = page[0].is_restricted
        self.note_credentials()
        return page[0]

    async def ask_tree(self, folder: str) -> list[Row] | None:
        url = f"{self._api_url('tree')}/{quote(folder)}".rstrip("/")
        rows: list[Row] = []
        query = "recursive=true"
        for number in range(_MAX_PAGES):
            page = await self._page(f"{url}?{query}", list[Row])
            if page is None:
                if number:  # Half a listing could lead to the wrong weights.
                    break
                return None
            rows += page[0]
            # Only the query is taken, since a mirror's link may name the Hub itself.
            link = re.search(r'<[^>?]*\?([^>]*)>\s*;\s*rel="?next', page[1].get("Link", ""))
            if link is None:
                return rows
            query = urls.escape(link[1])
        shown = self.source.display
        raise FormatError(f"The listing of {shown} breaks off, or never ends.", url=shown)

    async def ask_file(self, reference: str) -> Exchange:
        """One try. The reply is closed, and is the Hub's own if that says enough."""
        url, shown = self._file_url(reference), self.shown(reference)
        reply = await self._maybe_ask(url, shown, "HEAD")
        if reply is None or (reply.status in (400, 403, 405) and not is_explained(reply)):
            if reply:
                reply.close()
            reply = await self.request(url, shown, {"Range": "bytes=0-0"}, stops=self._says_enough)
        try:
            if reply.status >= 400 and reply.status != 416:  # An empty file has no first byte.
                raise await self.refusal(reply)
        finally:
            reply.close()
        return reply

    def _says_enough(self, headers: Headers, next_url: str) -> bool:
        leaves = urls.site_of(next_url) != self.site
        return "X-Linked-Etag" in headers or (leaves and "X-Repo-Commit" in headers)

    async def _maybe_ask(self, url: str, shown: str, method: str) -> Exchange | None:
        stops = self._says_enough if method == "HEAD" else None
        try:
            return await self.request(
                url, shown, method=method, timeout_seconds=self._metadata_seconds, stops=stops
            )
        except TransientError as error:
            if error.final.status != _NOT_IMPLEMENTED:
                raise
        return None

    async def _page(self, url: str, shape: type[T]) -> tuple[T, Headers] | None:
        return await Retrier(self.contact).run(lambda: self._page_once(url, shape))

    async def _page_once(self, url: str, shape: type[T]) -> tuple[T, Headers] | None:
        shown = self.source.display
        reply = await self._maybe_ask(url, shown, "GET")
        if reply is None:
            return None
        try:
            if reply.status != 200:
                if is_explained(reply):
                    raise await self.refusal(reply)
                return None
            body = await self._body(reply)
        finally:
            reply.close()
        try:
            return msgspec.json.decode(body, type=shape), reply.headers
        except (ValueError, RecursionError):  # Some mirrors answer every path with one page.
            return None

    async def _body(self, reply: Exchange) -> bytes:
        kind = CompressedReply(reply, Version(), None) if is_compressed(reply) else reply
        body = bytearray()
        while chunk := await kind.read():
            body += chunk
            if len(body) > MAX_JSON_BYTES:
                message = f"The listing of {reply.shown} is over {MAX_JSON_BYTES:,} bytes."
                raise FormatError(message, url=reply.shown)
        return bytes(body)

    @property
    def _revision(self) -> str:
        return quote(self.commit or self.hub.revision, safe="")

    def _api_url(self, route: str) -> str:
        hub = self.hub
        return f"{self._endpoint}/api/{hub.kind}/{hub.repository}/{route}/{self._revision}"

    def _file_url(self, path: str) -> str:
        return f"{self._endpoint}/{self.hub.prefix}/resolve/{self._revision}/{quote(path)}"
