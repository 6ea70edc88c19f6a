"""Turns a pull to the published layout, once a manifest shows that its source is one."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from fetchd.errors import FormatError, IntegrityError, NotFoundError
from fetchd.model.publication import LATEST, Publication, names_one_version
from fetchd.model.request import Request
from fetchd.net.retry import OriginChangedError
from fetchd.origins.base import Origin
from fetchd.origins.published import (
    ManifestHost,
    PublishedOrigin,
    manifest_reference,
    maybe_manifest,
    maybe_untagged,
)
from fetchd.pulls.context import PullContext
from fetchd.pulls.layers import UnpackingOrigin
from fetchd.pulls.patches import PatchingOrigin
from fetchd.pulls.source_files import DamagedCopyError, PublishedError, SourceFiles

T = TypeVar("T")


async def look_for_manifest(context: PullContext, files: SourceFiles, reference: str = "") -> None:
    """If there is one, `files` come from its version from now on."""
    host, request = files.origin, context.request
    if isinstance(host, PublishedOrigin):
        return
    commit = request.manifest.commit if request.manifest else None
    if isinstance(host, ManifestHost):
        host.pinned = commit or request.sha256
    reference = reference or await manifest_reference(host)
    found = await maybe_manifest(host, reference)
    if commit and not found:
        found = await maybe_untagged(host, reference, commit)
    if found:
        request = _keeping_a_base(request, found.publication)
        form = "original" if request.format == "any" else request.form
        origin = UnpackingOrigin(files, found, context.cache, form, context.seeds)
        if commit:
            await origin.go_to(commit)
        files.move_to(origin)


async def if_published(
    context: PullContext,
    files: SourceFiles,
    request: Request,
    work: Callable[[Request], Awaitable[T]],
    *,
    is_likely: bool = False,
) -> T:
    """Do `work` on any source. Other sources pay nothing, as their search meets the manifest."""
    is_static = context.source.kind in ("web", "bucket", "local")
    is_likely = is_likely or bool(context.seeds) or names_one_version(files.origin.address)
    if (is_static and is_likely) or isinstance(files.origin, ManifestHost):
        await look_for_manifest(context, files)
    if not isinstance(files.origin, PublishedOrigin):
        try:
            return await work(request)
        except PublishedError as met:
            await look_for_manifest(context, files, met.reference)
    if not isinstance(origin := files.origin, UnpackingOrigin):
        raise OriginChangedError(context.source.display)
    await origin.unpack()
    request = _keeping_a_base(request, origin.publication)
    if request.sha256 and not origin.inside:  # The manifest is then a lock file.
        pinned = origin.pinned_by(request.sha256)
        request = replace(request, sha256=None, manifest=request.manifest or pinned)
    return await work(request)


def _keeping_a_base(request: Request, publication: Publication) -> Request:
    """An npz can stand in for safetensors alone. Other files that get patches are kept as a load
    keeps them, and the pull converts those."""
    manifest = publication.manifest
    needs_file = manifest.patches and ".safetensors" not in manifest.main_file
    if needs_file and request.form != "original" and request.selection.is_everything:
        return replace(request, format="any")
    return request


@contextlib.asynccontextmanager
async def blaming_patches(files: SourceFiles) -> AsyncIterator[None]:
    """If a file that was patched on the way makes no sense, the next attempt checks it first."""
    try:
        yield
    except (FormatError, IntegrityError, NotFoundError, FileNotFoundError) as error:
        origin = files.origin
        if not (isinstance(origin, PatchingOrigin) and origin.streamed):
            raise
        for reference in origin.streamed:
            await (await files.downloader()).forget(reference)
        raise DamagedCopyError(str(error), url=origin.source.display) from None


def require_patches_checked(files: SourceFiles) -> None:
    streamed = files.origin.streamed if isinstance(files.origin, PatchingOrigin) else {}
    for reference in streamed.keys() & files.by_reference.keys():
        if not (file := files.get(reference)).remote.is_checked:
            raise IntegrityError(f"{file.url} was patched, and not read whole.", url=file.url)


def published_facts(origin: Origin, *, is_checked: bool) -> dict[str, Any]:
    """The fields of a record in which the manifest stands for the main file."""
    if not isinstance(origin, PublishedOrigin):
        return {"destination": ""}
    if origin.inside:
        return {"destination": origin.root}
    return {
        "destination": origin.root,
        "main_name": LATEST if origin.is_latest else "",
        "sha256": origin.commit if is_checked else None,
        "is_one_file": True,
    }
