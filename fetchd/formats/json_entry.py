"""Tells from its content which format a JSON entry file belongs to."""

from typing import Any

from fetchd.errors import FormatError
from fetchd.formats import deeplearn
from fetchd.model.plan import Plan, Wanted
from fetchd.model.source import ByteSource


async def read_json_entry(source: ByteSource, document: Any, wanted: Wanted) -> Plan:
    if isinstance(document, dict) and any(map(deeplearn.is_variable, document.values())):
        return deeplearn.read_deeplearn(source, document, wanted)
    raise FormatError(f"{source.url} is JSON, but not a checkpoint's manifest.", url=source.url)
