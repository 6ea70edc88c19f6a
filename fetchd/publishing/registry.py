"""The target for a destination. Each kind's libraries are imported only when it is met."""

import os
import re
from pathlib import Path

from fetchd.config import Settings
from fetchd.errors import UsageError
from fetchd.events import OnEvent
from fetchd.origins.source import parse_source
from fetchd.publishing.folder import FolderTarget
from fetchd.publishing.target import Target
from fetchd.runtime.disk import local_path


def open_target(destination: str, settings: Settings, emit: OnEvent = lambda _: None) -> Target:
    """Blocks, and opens no connection."""
    text = destination if os.path.lexists(destination) else destination.strip("\ufeff \t\r\n")
    match = re.match("([a-zA-Z][a-zA-Z0-9+.-]*)://", text)
    scheme = match[1].lower() if match else "file"
    if scheme == "file" and text and "\0" not in text:
        return FolderTarget(Path(os.path.abspath(local_path(text, "The destination"))))
    if scheme in ("s3", "gs"):
        from fetchd.publishing.bucket import BucketTarget

        return BucketTarget(parse_source(text), settings)
    if scheme == "oci":
        from fetchd.publishing.oci import OciTarget

        return OciTarget(parse_source(text), settings, emit)
    raise UsageError(
        "A destination is a folder, s3://bucket/prefix/, gs://bucket/prefix/ or oci://registry/name."
    )
