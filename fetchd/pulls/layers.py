"""A registry's artifact whose files lie in tar layers, which only a download can list.

So `show`, a selection and each new version fetch all of those layers, and need room for them beside
their files.
"""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from fetchd.errors import FormatError
from fetchd.model.publication import Publication, StoredBlob
from fetchd.origins.base import Reply
from fetchd.pulls.patches import PatchingOrigin
from fetchd.runtime.threads import in_thread, run_all

_LAYERS_AT_ONCE = 4


class UnpackingOrigin(PatchingOrigin):
    _members: Collection[str] = ()  # By SHA-256. The registry has no blob of any.

    async def unpack(self) -> None:
        """Each archive passes its digest first. Its members are then files like any other."""
        if not (archives := dict.fromkeys(self.publication.archives)):
            return
        from fetchd.origins.oci.unpack import Allowance, unpack

        allowance = Allowance(sum(each.size for each in archives))
        url, workspace = self.source.display, self._files.workspace
        files, seeds = dict(self.publication.manifest.files), dict(self._seeds)

        def create(size: int) -> Path:
            path = workspace.open().scratch_path()
            workspace.create_spool(size, path)
            return path

        async def add(archive: StoredBlob) -> None:
            layer = await self._download(archive)
            for name, blob, path in await in_thread(lambda: unpack(layer, url, create, allowance)):
                if files.setdefault(name, blob) != blob:
                    raise FormatError(f"{url} holds two files named {name!r}.", url=url)
                seeds[blob.sha256] = path

        await run_all((add(StoredBlob.of(each)) for each in archives), _LAYERS_AT_ONCE)
        whole = Publication.of(
            replace(self.publication.manifest, files=dict(sorted(files.items())))
        )
        manifest = (await in_thread(lambda: Publication.parse(whole.text, url))).manifest
        self._seeds, self._members = seeds, seeds.keys() - self._seeds.keys()
        self._take(dataclasses.replace(self.publication, manifest=manifest, archives=()))

    async def open_blob(self, reference: str, span: tuple[int, int | None] | None) -> Reply:
        path = self.paths.get(reference)
        if path and (sha256 := self._blob(path).sha256) in self._members:
            return await self._disk.get(str(self._seeds[sha256]), span)
        return await super().open_blob(reference, span)
