"""The target for a destination. Each kind's libraries are imported only when it is met."""

import os
import re
from pathlib import Path

from fetchd.config import Settings
from fetchd.errors import UsageError
from fetchd.events import OnEvent
from fetchd.model.publication import LATEST, names_one_version, root_of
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
        _require_plain(path := os.path.abspath(local_path(text, "The destination")))
        return FolderTarget(Path(path))
    if scheme in ("s3", "gs"):
        from fetchd.publishing.bucket import BucketTarget

        source = parse_source(text)
        _require_plain(source.url.removesuffix("/"))
        return BucketTarget(source, settings)
    if scheme == "oci":
        from fetchd.publishing.oci import OciTarget

        return OciTarget(parse_source(text), settings, emit)
    raise UsageError(
        "A destination is a folder, s3://bucket/prefix/, gs://bucket/prefix/ or oci://registry/name."
    )


def _require_plain(folder: str) -> None:
    """Readers find a destination by its manifest's path, so it must not look like part of one."""
    if folder.endswith(f"/{LATEST}") or names_one_version(folder):
        raise UsageError(f"{folder} names a version. Push to {root_of(folder)}, with a tag or not.")
    if folder.endswith("/tags"):
        raise UsageError(f"{folder} cannot be a destination: 'tags' is reserved. Use another name.")
    if {"", ".", ".."} & {*folder.partition("://")[2].split("/")[1:]}:
        raise UsageError(f"{folder} has '//', '.' or '..' in its path. Leave that out.")
