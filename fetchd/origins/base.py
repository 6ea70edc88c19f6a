"""What a pull asks of any origin.

A *reference* names one file of an origin. It holds no secret and no commit, so it can be stored,
and it stays the same from one version of a checkpoint to the next.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from fetchd.model.version import Version
from fetchd.net.requester import Requester
from fetchd.net.workers.messages import Portion, Written
from fetchd.origins.source import Source

# A name that ends like this is never tried as a folder.
_FILE_SUFFIXES = (
    ".json",
    ".safetensors",
    ".npz",
    ".npy",
    ".ann1",
    ".bin",
    ".zip",
    ".gz",
    ".xz",
    ".har",
    ".hn",
    "-ubyte",
)

Listed = dict[str, int | None]  # Sizes, where they are known, by path in a folder.


class Pourer(Protocol):
    @property
    def pour_bytes(self) -> int:
        """The most that one `pour` should be given places for."""

    async def pour(self, portions: Sequence[Portion]) -> list[Written] | None:
        """Fill the portions in turn with the bytes that come in a moment. None at the end."""


class Reply(Protocol):
    """An origin's answer for one file. It may start before the bytes that were asked for."""

    version: Version
    start: int
    is_range: bool
    is_unchanged: bool  # The file is the known one, and there is no body.
    packed_sha256: str | None  # Of a body that came compressed, once it has been read.
    pourer: Pourer | None  # If its bytes can go to files without passing through the event loop.

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""

    def expect_speed(self, stalls: int) -> None:
        """The reader can resume, so a connection that crawls had better be replaced."""

    def close(self) -> None: ...


class Unchanged:
    """The answer for a file whose digest is the known one. It took no request."""

    start = 0
    is_range = False
    is_unchanged = True
    packed_sha256: str | None = None
    pourer: Pourer | None = None

    def __init__(self, version: Version) -> None:
        self.version = version

    async def read(self) -> bytes:
        return b""

    def expect_speed(self, stalls: int) -> None:
        """There is no connection."""

    def close(self) -> None:
        """Nor anything to release."""


class Origin(ABC):
    """The files of one source, for the length of one pull."""

    commit: str | None = None  # If set, it names the version of every file at once.
    states_digests = False  # If set, the user is told when none could be checked.
    requires_digests = False  # If set, even a selection fetches its files whole, to check them.
    asks_for_checksums = True  # Even where that takes another request for each file.
    has_commits = False  # Once resolved it has a `commit`, unless a mirror withholds that.
    stated_main_file = ""  # The path that its folder means, where a manifest says so.
    stated_files: Collection[str] = ()  # With it, the paths that `get` takes.
    has_local_copies = False  # If set, `local_copy` is worth asking.
    may_be_model = True  # If not, a folder's weights are no more to it than its other files.
    has_exact_validators = False  # Every write changes them. A date stays for a whole second.
    replaces_atomically = False  # A reply's body is always of the version that its headers state.

    def __init__(self, source: Source, requester: Requester) -> None:
        self.source = source
        self.requester = requester
        self.caller = source.caller  # Whichever of `source.callers` its replies were for.
        self.settling_since: float | None = None  # When a file's date was first waited out.
        self.settled_dates: set[float | None] = set()  # No write from now on can get one of these.

    def forget_redirects(self) -> None:  # noqa: B027
        """Follow each file's redirects afresh, since they may lead elsewhere by now."""

    async def resolve(self) -> None:  # noqa: B027
        """Learn `commit`, if this origin has such a thing. Only the first call may cost."""

    async def takes_credentials(self) -> bool:
        """As far as that shows before a pull. Those for a shard show later, in the log."""
        await self.report_credentials()
        return self.requester.credentials.were_needed

    async def report_credentials(self) -> None:  # noqa: B027
        """Tell the requester's log what a pull would send, even if finding out takes a request."""

    def is_reference(self, text: str) -> bool:
        """Is a reference that another machine stored one that this origin could have made?"""
        return True

    async def list_files(self, folder: str) -> Listed | None:
        """Every file in a folder and below it, or None if this origin cannot tell. `folder` is the
        start that their references share: it is empty or ends in a slash."""
        return None

    async def names_on_page(self, folder: str) -> list[str]:
        """Where there is no listing, the files that a server's page about a folder shows. They are
        a hint: it leaves out subfolders and hidden files."""
        return []

    async def main_file(self) -> str | None:
        """The file that the source names, if it may name one."""
        return None if self.source.is_folder else self.address

    async def may_be_folder(self) -> bool:
        return not self.address.lower().endswith(_FILE_SUFFIXES)

    async def default_side_files(self, main_file: str) -> list[str]:
        """Paths beside the main file that come unasked, where they exist."""
        return []

    def is_usual_choice(self, reference: str) -> bool:
        """Has a listing shown that the file's folder means it, unless a config names another?"""
        return False

    @property
    def address(self) -> str:
        return self.source.url

    @property
    def folder(self) -> str:
        """The source as a folder: the start that the references of its files would share."""
        return f"{self.address.removesuffix('/')}/"

    @abstractmethod
    def join(self, reference: str, path: str, *, literal: bool = False) -> str:
        """The file that `reference` names by `path`. A literal path has no URL syntax."""

    def can_locate(self, reference: str) -> bool:
        """Can a stored reference be requested without reading its manifest again?"""
        return True

    def stated_size(self, reference: str) -> int | None:
        """A file's size, if a listing has told it. That saves a request."""
        return None

    def least_range_bytes(self, reference: str) -> int:
        """A shorter range of the file would cost too much work that others repeat."""
        return 0

    def shown(self, reference: str) -> str:
        return reference

    def name(self, reference: str) -> str:
        return reference.rpartition("/")[2]

    async def local_copy(self, reference: str) -> tuple[Path, Version] | None:
        """A file of another program's that should be this one, and the version that the origin
        states, with its size and digest. It is used only if it passes that digest."""
        return None

    def has_checked_copy(self, reference: str) -> bool:
        """Has what `local_copy` gave just passed its digest?"""
        return False

    def local_path(self, reference: str) -> Path | None:
        return None

    @abstractmethod
    async def get(
        self,
        reference: str,
        span: tuple[int, int | None] | None,
        *,
        known: Version | None = None,
        tied_to: Version | None = None,
    ) -> Reply:
        """Ask once for a span, or for the whole file, unless it is still `known`.

        Raises TransientError for what may pass, and a FetchdError for the rest.
        """
