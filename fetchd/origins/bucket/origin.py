"""s3:// and gs:// as an origin: the usual downloader, with a signature or a token.

A reference is the object's own s3:// or gs:// URL, whose key is literal.

With no credentials, requests go unsigned. The metadata address is asked for the machine's role only
once the bucket has refused. A login that has lapsed is also followed by an unsigned try.
"""

import asyncio
import contextlib
import functools
from collections.abc import Mapping
from urllib.parse import quote, urlencode

from fetchd.errors import AuthError, FetchdError, FormatError, NotFoundError
from fetchd.model.manifest import path_in
from fetchd.model.version import Version
from fetchd.net import urls
from fetchd.net.connections import Connections
from fetchd.net.requester import Requester
from fetchd.net.response import Response
from fetchd.net.retry import Retrier, TransientError
from fetchd.origins.base import Listed, Reply
from fetchd.origins.bucket import listing
from fetchd.origins.bucket.credentials import Bucket, presign
from fetchd.origins.bucket.links import CHECKSUM_MODE, StoreOrigin, is_for_whole
from fetchd.origins.client import HttpClient
from fetchd.origins.source import MAIN_NAMES, Source
from fetchd.runtime.threads import in_thread, run_all

_MAX_TRIES = 4  # Another region, then the machine's role, then a new signature.
_MAX_PAGES = 1000  # Of a thousand keys each.
_NOT_IMPLEMENTED = 501
_NO_CACHE = {"Cache-Control": "no-cache"}  # Google keeps public objects in a cache of its own.


class BucketOrigin(StoreOrigin):
    """Objects in a bucket. Make one on a thread, since that reads the cloud's profile files."""

    has_exact_validators = replaces_atomically = True

    def __init__(
        self,
        source: Source,
        requester: Requester,
        connections: Connections,
        headers: Mapping[str, str],
    ) -> None:
        client = HttpClient(source, requester, connections, headers, lambda: self.bucket.endpoint)
        super().__init__(client)
        self.bucket: Bucket = Bucket(
            source, connections.settings, may_sign=client.may_use_ambient_credentials()
        )
        if "Authorization" in client.credentials_for(self._home):  # Stores refuse to get both.
            self.bucket.is_signed = self.bucket.may_ask_instance = False
        if self.bucket.is_signed:
            requester.credentials.note()
        self._is_public = False  # Some file was read unsigned.
        self._asking = asyncio.Lock()

    @property
    def _home(self) -> str:
        return f"{self.client.site}/"

    async def main_file(self) -> str | None:
        return await super().main_file() if self.can_locate(self.address) else None

    async def report_credentials(self) -> None:
        if self.bucket.may_ask_instance and (names := await self._main_candidates()):
            with contextlib.suppress(AuthError, NotFoundError):  # Only a refusal calls for a role.
                (await Retrier(self.requester).run(lambda: self.get(names[0], (0, 1)))).close()
        self.client.report_credentials(self._home)

    async def _main_candidates(self) -> list[str]:
        names = MAIN_NAMES if await self.may_be_folder() else ()
        return list(filter(None, [await self.main_file(), *(self.folder + each for each in names)]))

    def join(self, reference: str, path: str, *, literal: bool = False) -> str:
        if "://" in path:
            message = f"{reference} names a file outside its bucket. Pull it by its web URL."
            raise FormatError(message, url=reference)
        folder = self.key_of(reference).rpartition("/")[0]
        parts = filter(None, f"{folder}/{path}".replace("\\", "/").split("/"))
        return self.bucket.root + urls.collapse_dots("/" + "/".join(parts))[1:]

    def key_of(self, reference: str) -> str:
        return reference.removeprefix(self.bucket.root)

    def can_locate(self, reference: str) -> bool:
        return reference.startswith(self.bucket.root)

    async def locate(self, reference: str) -> str:
        # A manifest may name any key, so each file is checked, and not only the source.
        if self.bucket.is_signed and not self.client.may_use_ambient_credentials(reference):
            message = f"{reference} is outside the prefixes that the daemon has credentials for."
            raise AuthError(message, url=reference, status=403)
        return self.bucket.url_for(self.key_of(reference))

    def checksum_method(self, url: str) -> str | None:
        return "HEAD" if self.bucket.is_s3 and self.asks_for_checksums else None

    async def request(
        self, url: str, shown: str, headers: Mapping[str, str] | None = None, method: str = "GET"
    ) -> Response:
        own: Mapping[str, str] = {}
        if urls.site_of(url) == self.client.site and "?" not in url:  # Else a redirect led there.
            if self.checksum_method(url) and is_for_whole(headers):
                own = CHECKSUM_MODE
            url, own = await self._signed(method, url, own)
        return await self.request_with({**own, **_NO_CACHE}, url, shown, headers, method)

    async def _signed(
        self, method: str, url: str, own: Mapping[str, str]
    ) -> tuple[str, Mapping[str, str]]:
        bucket = self.bucket
        if not (keys := await bucket.keys()):
            return url, own
        self.requester.credentials.note(filter(None, (keys.secret_key, keys.token)))
        if bucket.is_s3:
            return presign(method, url, own, keys, bucket.region), own
        return url, {**own, "Authorization": f"Bearer {keys.token}"}

    async def list_files(self, folder: str) -> Listed | None:
        if self.bucket.is_signed and not self.client.may_use_ambient_credentials(folder):
            return None
        prefix, token, sizes = self.key_of(folder), "", Listed()
        for number in range(_MAX_PAGES):
            page = await self._page(folder, listing.query_for(prefix, token))
            if page is None and not number:
                return None
            if page is None or not (page.is_last or page.next_token):
                break  # Half a listing could lead to the wrong weights.
            for key, size in page.sizes.items():
                if path := path_in(folder, self.bucket.root + key):
                    sizes[path] = size
            if page.is_last:
                return sizes
            token = page.next_token
        message = f"The listing of {folder} breaks off, or is too long. Name a folder inside it."
        raise FormatError(message, url=folder)

    async def _page(self, folder: str, query: Mapping[str, str]) -> listing.Page | None:
        """None if the store refuses. Many let a reader have only the keys that it can name."""
        bucket = self.bucket
        for _ in range(_MAX_TRIES):
            before = (bucket.region, bucket.is_signed)
            status, body = await Retrier(self.requester).run(lambda: self._list(folder, query))
            if status == 200:
                return await in_thread(functools.partial(listing.maybe_page, body))
            if status in (401, 403) and (names := await self._main_candidates()):
                await self._look_for_a_role(names[0])
            if (bucket.region, bucket.is_signed) == before:
                break
        return None

    async def _list(self, folder: str, query: Mapping[str, str]) -> tuple[int, bytes]:
        url = f"{self.bucket.url}?{urlencode(query, quote_via=quote)}"
        url, own = await self._signed("GET", url, {})
        try:
            reply = await self.request_with({**own, **_NO_CACHE}, url, folder, None, "GET")
        except TransientError as error:
            if error.final.status != _NOT_IMPLEMENTED:
                raise
            return _NOT_IMPLEMENTED, b""
        with contextlib.closing(reply):
            if reply.status in (301, 400):
                self.bucket.move_to(reply.headers.get("x-amz-bucket-region", ""))
            return reply.status, await reply.read_up_to(listing.MAX_PAGE_BYTES)

    async def get(
        self,
        reference: str,
        span: tuple[int, int | None] | None,
        *,
        known: Version | None = None,
        tied_to: Version | None = None,
    ) -> Reply:
        bucket, tries, may_have_expired = self.bucket, 0, tied_to is not None
        while True:
            tries, before = tries + 1, (bucket.region, bucket.is_signed)
            try:
                return await super().get(reference, span, known=known, tied_to=tied_to)
            except FetchdError as error:
                if error.status not in (301, 400, 401, 403) or tries == _MAX_TRIES:
                    raise
                if isinstance(error, AuthError) and bucket.region == before[0]:
                    await self._look_for_a_role(reference)
                if (bucket.region, bucket.is_signed) == before:
                    if not (bucket.is_signed and may_have_expired):
                        raise
                    may_have_expired = False

    async def refusal(self, reply: Response) -> FetchdError:
        if reply.status in (301, 400):
            self.bucket.move_to(reply.headers.get("x-amz-bucket-region", ""))
        is_anonymous = not (self.bucket.is_signed or self.client.credentials_for(self._home))
        if reply.status not in (401, 403) or not is_anonymous:
            return await super().refusal(reply)
        advice = self.bucket.advice
        if not self.client.may_use_ambient_credentials():
            advice = "The daemon signs only for the prefixes in its `credentials` setting."
        url = reply.shown
        message = f"Access to {url} was refused (HTTP {reply.status}), or it does not exist."
        return AuthError(f"{message} {advice}", url=url, status=reply.status)

    async def _look_for_a_role(self, refused: str) -> None:
        """A public folder refuses the names that it lacks, which calls for no credentials."""
        async with self._asking:
            if not self.bucket.may_ask_instance:
                return
            names = await self._main_candidates()
            if refused in names and not self._is_public:
                await run_all(self._try_unsigned(name) for name in names if name != refused)
            if not (refused in names and self._is_public):
                await self.bucket.ask_instance()

    async def _try_unsigned(self, reference: str) -> None:
        reply = await self.request(await self.locate(reference), reference, method="HEAD")
        reply.close()
        self._is_public |= reply.status == 200
