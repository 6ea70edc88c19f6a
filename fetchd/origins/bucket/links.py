"""What object stores need to be asked, whether as s3:// and gs:// or by a link.

A whole object's checksum is used: S3's SHA or CRC, Google's MD5 or CRC-32C, and Azure's MD5.
A presigned S3 link states one only if it was signed with the header x-amz-checksum-mode.
"""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from fetchd.errors import AuthError, FetchdError
from fetchd.model.version import Version
from fetchd.net import headers as said
from fetchd.net import urls
from fetchd.net.response import Response
from fetchd.net.retry import OriginChangedError, TransientError
from fetchd.origins.base import Reply
from fetchd.origins.http import HttpOrigin
from fetchd.origins.web import WebOrigin

CHECKSUM_MODE = {"x-amz-checksum-mode": "ENABLED"}
# Without it, Azure answers anonymous callers as it did in 2009, with no MD5 on a range.
_AZURE_VERSION = {"x-ms-version": "2020-04-08"}
_AMAZON_SITE = re.compile(r"[./]s3([.-][\w.-]+)?\.amazonaws\.com(\.cn)?\Z")
# S3's words for ExpiredToken, InvalidToken and TokenRefreshRequired, which come with status 400.
_BAD_TOKEN = re.compile(r"provided token|ExpiredToken|InvalidToken|TokenRefreshRequired")


class StoreOrigin(HttpOrigin):
    """An object store, which states a checksum only if it is asked in its own way."""

    def checksum_method(self, url: str) -> str | None:
        """The method by which S3 can be asked for the checksum of the object at this URL."""
        return None

    async def get(
        self,
        reference: str,
        span: tuple[int, int | None] | None,
        *,
        known: Version | None = None,
        tied_to: Version | None = None,
    ) -> Reply:
        """S3 states no checksum on a range, so a file's first one takes another request. That
        goes first: a reply that waited for it could hold the host's only permit."""
        method = span and not tied_to and self.checksum_method(await self.locate(reference))
        if not method:
            return await super().get(reference, span, known=known, tied_to=tied_to)
        if known:
            reply = await super().get(reference, span, known=known)
            if reply.is_unchanged or reply.version.digest:
                return reply
            reply.close()
        whole = await self._whole_version(reference, method)
        reply = await super().get(reference, span)
        if whole and whole.digest and reply.is_range and not reply.version.digest:
            if not whole.same_file(reply.version):
                reply.close()
                raise TransientError(OriginChangedError(self.shown(reference)))
            reply.version = replace(reply.version, digest=whole.digest)
        return reply

    async def refusal(self, reply: Response) -> FetchdError:
        error = await super().refusal(reply)
        if reply.status == 400 and _BAD_TOKEN.search(str(error)):
            message = f"{error} Renew the credentials."
            return AuthError(message, url=reply.shown, status=reply.status)
        return error

    async def _whole_version(self, reference: str, method: str) -> Version | None:
        """A refusal is left to the request for the bytes, whose answer has a body to explain it."""
        url = await self.locate(reference)
        reply = await self.request(url, self.shown(reference), method=method)
        reply.close()
        if reply.status != 200:
            return None
        size = said.whole_number(reply.headers.get("Content-Length"))
        digest = said.stated_digest(reply.headers, is_whole=True)
        return said.read_version(reply.headers, size, digest, None)

    async def request_with(
        self,
        own: Mapping[str, str],
        url: str,
        shown: str,
        headers: Mapping[str, str] | None,
        method: str,
    ) -> Response:
        """`own` headers are for the first hop alone: S3 refuses any that a URL did not sign."""
        ask, first = self.client.request, {**own, **(headers or {})}
        reply = await ask(url, shown, first, method, stops=lambda *_: True)
        if reply.next_url is None:
            return reply
        final = await ask(reply.next_url, shown, headers, method)
        final.redirects.insert(0, reply.headers)
        return final


class LinkOrigin(StoreOrigin, WebOrigin):
    """An object's https:// link, public or presigned."""

    def checksum_method(self, url: str) -> str | None:
        if _signs_checksum_mode(url):
            return "GET"  # The signature covers the method too.
        return "HEAD" if "?" not in url and _AMAZON_SITE.search(urls.site_of(url)) else None

    async def request(
        self, url: str, shown: str, headers: Mapping[str, str] | None = None, method: str = "GET"
    ) -> Response:
        own: Mapping[str, str] = _AZURE_VERSION if _is_azure(url) else {}
        if _signs_checksum_mode(url) or (self.checksum_method(url) and is_for_whole(headers)):
            own = CHECKSUM_MODE
        return await self.request_with(own, url, shown, headers, method)


def is_link(url: str) -> bool:
    is_amazon = _AMAZON_SITE.search(urls.site_of(url)) is not None
    return is_amazon or _is_azure(url) or "x-amz-signature=" in url.lower()


def is_for_whole(headers: Mapping[str, str] | None) -> bool:
    """On a range that is one part of an upload, S3 would state the checksum of that part."""
    return "Range" not in (headers or {})


def _is_azure(url: str) -> bool:
    return urls.site_of(url).endswith(".blob.core.windows.net")


def _signs_checksum_mode(url: str) -> bool:
    return re.search(r"(?i)[?&]X-Amz-SignedHeaders=[^&]*x-amz-checksum-mode", url) is not None
