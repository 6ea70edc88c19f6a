"""Tells, before the bucket hears of a pull, whether that pull takes credentials."""

import contextlib
import re

from fetchd.errors import AuthError, NotFoundError
from fetchd.origins.bucket import BucketOrigin
from fetchd.origins.http import HttpOrigin
from fetchd.origins.hub_session import HubSession
from fetchd.origins.origin import Origin
from fetchd.transfer.stream import RemoteFile, Stream

_DAEMON_LINK = re.compile(r"/v1/links/\w+\.\d+\.\w+")  # Its signature is in the path.


async def takes_credentials(origin: Origin) -> bool:
    """Credentials for a file that only the manifest names show later, in the pull's Contact."""
    assert isinstance(origin, HttpOrigin)
    if isinstance(origin, HubSession):
        await origin.resolve()
        if origin.has_token and origin.is_restricted is None:
            await origin.ask_revision()  # Only this tells whether the token is needed.
        return origin.needs_credentials
    url = origin.source.url
    if _DAEMON_LINK.search(url):
        return True
    if isinstance(origin, BucketOrigin):
        url = f"{origin.site}/"
        await _learn_if_role_is_needed(origin)
    return origin.contact.used_credentials or bool(origin.credentials_for(url))


async def _learn_if_role_is_needed(origin: BucketOrigin) -> None:
    """Only a refusal shows that."""
    if origin.bucket.may_ask_instance and (names := await origin.entry_candidates()):
        with contextlib.suppress(AuthError, NotFoundError):
            async with Stream(RemoteFile(origin, names[0]), 0, 1):
                pass
