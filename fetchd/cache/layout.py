"""Where things lie in a cache folder.

    CACHEDIR.TAG
    v2/checkpoints/ID/       model.npz or model.ann1, files/, record, record.mtimes
    v2/keys/SOURCE/VARIANT   the id of a key's current version
    v2/pins/KEY, v2/pins/ID  present if the key, or that one version, is pinned
    v2/staging/, v2/locks/   unfinished pulls and removals
    v2/blobs/SHA256          a hard link to a kept file
    v2/index/, v2/ledger     what spares a pull from reading every record
    v2/mirror/               what the daemon's Hub mirror remembers, besides files
    v1/                      the first five of those, as release 0.1.0 keeps them

No path is stored, so the folder can be moved.
"""

import os
from pathlib import Path

from fetchd.model.entry import Key
from fetchd.runtime.disk import contents_of, storage_errors

FORMAT_1, FORMAT_2 = "v1", "v2"
ID_NAME = "[0-9a-f]{12}"
HASH_NAME = "[0-9a-f]{24}"
KEY_NAME = f"{HASH_NAME}-{HASH_NAME}"
_CACHEDIR_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# fetchd can fetch all this again.\n"


class Rooms:
    """The folders that each format has."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self.checkpoints = base / "checkpoints"
        self.keys = base / "keys"
        self.pins = base / "pins"
        self.staging = base / "staging"
        self.locks = base / "locks"

    def pointer(self, key: Key) -> Path:
        return self.keys.joinpath(key.source_key, key.variant)

    def id_named_by(self, key: Key) -> str:
        return (contents_of(self.pointer(key)) or b"").decode(errors="replace")


class Layout(Rooms):
    """The rooms of format 2, where all that is new goes, and those of format 1 beside them."""

    def __init__(self, root: Path) -> None:
        super().__init__(root / FORMAT_2)
        self.root = root
        self.format_1 = Rooms(root / FORMAT_1)

    @property
    def formats(self) -> tuple[Rooms, Rooms]:
        """An id in the first hides the same id in the second."""
        return self, self.format_1

    def create(self) -> None:
        """A new root is private. Inside it the umask rules, so opening the root shares it all."""
        with storage_errors(self.root):
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.listdir(self.root):  # Never tell backups to skip a folder of the user's.
                (self.root / "CACHEDIR.TAG").write_text(_CACHEDIR_TAG)
            for folder in (self.checkpoints, self.keys, self.pins, self.staging, self.locks):
                folder.mkdir(parents=True, exist_ok=True)


def is_format_1(folder: Path) -> bool:
    """Of an entry's folder."""
    return folder.parts[-3:-1] == (FORMAT_1, "checkpoints")
