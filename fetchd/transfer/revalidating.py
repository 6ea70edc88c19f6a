"""What a pull makes of an origin's answers about a copy, or of its silence."""

import dataclasses
import time

from msgspec.structs import replace

from fetchd.errors import NetworkError
from fetchd.events import Notice
from fetchd.model.entry import Entry, Record, encoded
from fetchd.model.request import Request
from fetchd.transfer.files import Files
from fetchd.transfer.freshness import fresh_until, is_fresh
from fetchd.transfer.lookup import may_name_another_file


async def confirmed(
    copy: Entry, files: Files, request: Request, *, just_fetched: bool
) -> Entry | None:
    """The copy if it is still good, or marked stale if the origin gives no answer at all."""
    contact = files.origin.contact
    trust_max_age = not (request.refresh or request.headers or files.origin.source.login)
    contact.has_fallback = not request.refresh
    try:
        fresh = await is_fresh(copy, files, trust_max_age=trust_max_age, just_fetched=just_fetched)
    except NetworkError as error:
        if not (contact.has_fallback and contact.unreachable):
            raise
        contact.emit(Notice(contact.url, f"Using the cached copy, which may be stale. {error}"))
        return dataclasses.replace(copy, stale=True)
    finally:
        contact.has_fallback = False
    return copy if fresh and not may_name_another_file(files.origin.source, copy) else None


def with_new_max_age(copy: Entry, files: Files) -> Record:
    """The copy's own record, unless the answers that confirmed it gave a max-age."""
    answers = files.versions()
    if not any(version.fresh_until > time.time() for version in answers.values()):
        return copy.record
    provenance = copy.provenance
    versions = {ref: answers.get(ref, version) for ref, version in provenance.versions.items()}
    return replace(
        copy.record,
        fresh_until=fresh_until(versions),
        provenance=encoded(replace(provenance, versions=versions)),
    )
