"""Is another machine's copy what this pull would have fetched?"""

import contextlib
import dataclasses
import time

from msgspec.structs import replace

from fetchd.model.entry import Entry, encoded
from fetchd.pulls import lookup
from fetchd.pulls.context import PullContext
from fetchd.pulls.discover import leads_to
from fetchd.pulls.revalidate import Changed, Fresh, may_stand_in, revalidate
from fetchd.pulls.source_files import SourceFiles


async def vouched_for(
    context: PullContext, own: SourceFiles, copy: Entry, *, just_fetched: bool
) -> Entry | None:
    """The copy with a record for this cache, or None unless the origin confirms it or is silent."""
    record, request, source = copy.record, context.request, context.source
    key = lookup.key_for(source, replace(request, format=record.format))
    is_asked_for = (record.key, record.selection) == (key, request.selection)
    if not (is_asked_for and lookup.answers(copy, source, request)):
        return None
    # A commit that is known already settles it, and the Hub limits how often it is asked.
    attempt = context.attempt([copy], has_fallback=may_stand_in(context, copy))
    async with contextlib.nullcontext(own) if own.origin.commit else attempt as files:
        if not await _is_of(files, copy):
            return None
        match await revalidate(context, copy, files, just_fetched=just_fetched):
            case Fresh(renewed):
                record = renewed
            case Changed():
                return None
            case unreachable:
                copy = unreachable.stale(context, copy)
    # These are proved on arrival. Any other digest is only the bucket's word.
    proved = {file.reference: file.sha256 for file in record.files.values() if file.reference}
    pins_all = record.format == "original" and record.is_one_file
    record = replace(
        record,
        shared_as=record.format,
        source=source.display,
        sha256=proved.get(record.main_file) if pins_all else None,
        provenance=encoded(replace(Entry(record, copy.folder).provenance, sha256s=proved)),
        other_commits=(),
        used_credentials=record.used_credentials or context.requester.credentials.were_needed,
        created_at=time.time(),
    )
    return dataclasses.replace(copy, record=record)


async def _is_of(files: SourceFiles, copy: Entry) -> bool:
    """Revalidation proves nothing unless the files that it asks about are this source's."""
    origin, record = files.origin, copy.record
    if origin.has_commits or record.commit:
        return origin.has_commits and origin.commit in (None, record.commit)
    if not all(map(origin.is_reference, copy.provenance.versions)):
        return False
    return await leads_to(files, record.main_file)
