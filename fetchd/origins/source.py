"""What a user typed, understood: the kind of source, who asks, and its name in the cache."""

import hashlib
import os
import re
from collections.abc import Callable
from typing import Literal
from urllib.parse import quote, unquote

import msgspec

from fetchd.config import Settings
from fetchd.errors import UsageError
from fetchd.model.request import Request, clean_headers
from fetchd.net import urls
from fetchd.origins.bucket import environment
from fetchd.origins.hub import names
from fetchd.origins.oci import names as oci

# Outside the Hub, what a folder is tried for first, in order. Each shares its folder's key.
MAIN_NAMES = (
    "manifest.json",
    "model.json",
    "weights_manifest.json",
    "model.safetensors",
    "model.safetensors.index.json",
)
_DAEMON_FOLDER = re.compile(r"/v1/(checkpoints/[0-9a-f]{12}|links/[0-9a-f]{12}\.\d+\.\w{32})/?\Z")
_GOOGLE_LINK = re.compile(r"https?://([^/]+\.)?storage\.googleapis\.com/")
_HUB_REPOSITORY = re.compile(r"\Ahf://((datasets|spaces|kernels)/)?[^/@]+(/[^/@]+)?")
_URL_WITH_A_SECRET = re.compile(r"[^/]*:[^/]*@|.*\?")

# The `far_caller` who has no credentials. It is not "", which means that any caller may be served.
ANONYMOUS = "anonymous"


class Source(msgspec.Struct, frozen=True):
    """Where a checkpoint comes from: all that a lookup may know without opening its origin."""

    kind: Literal["web", "hub", "bucket", "oci", "local", "id"]
    url: str  # Normalised. Its query may be secret.
    display: str  # Redacted.
    source_key: str  # Equal for a folder, with or without its slash, and for its MAIN_NAMES.
    main_name: str = ""  # The one of MAIN_NAMES that the source names outright.
    login: tuple[str, str] | None = None  # The user and password that the URL held.
    is_pinned: bool = False  # It names a commit, so it can never change.
    digest: str = ""  # Of the manifest in a registry, if it names that. It cannot change either.
    is_offline: bool = False  # The environment forbids requests to this kind of origin.
    caller: str = ""  # A hash of the credentials that go with it. See `source_for`.
    far_caller: str = ""  # The same with those for every other site, to which it may lead.
    server: environment.Server | None = None  # Of a bucket.
    meant: str = ""  # The hf:// URL that a path to nothing looks like.

    @property
    def doubt(self) -> str:
        """The likely reason that nothing at all is there, if its spelling suggests one."""
        if self.meant:
            return f"On the Hugging Face Hub, it is written {self.meant}."
        return names.parse_uri(self.url).doubt if self.has_revisions else ""

    @property
    def callers(self) -> set[str]:
        """Only the origin's replies show which of the two an entry is stored under."""
        return {self.caller, self.far_caller or self.caller}

    @property
    def has_credentials(self) -> bool:
        return not self.callers <= {"", ANONYMOUS}

    @property
    def is_local(self) -> bool:
        return self.kind == "local"

    @property
    def is_id(self) -> bool:
        return self.kind == "id"

    @property
    def is_google_link(self) -> bool:
        """Google states an hour for every public object, which its owner never promised."""
        return _GOOGLE_LINK.match(self.url) is not None

    @property
    def has_secrets(self) -> bool:
        return self.login is not None or (self.kind == "web" and "?" in self.url)

    @property
    def is_folder(self) -> bool:
        """True if it is spelled as one. Without its last slash it may still be."""
        return self.display.partition("?")[0].endswith("/")

    @property
    def is_surely_folder(self) -> bool:
        """The Hub's listing may show that a path with a last slash is a file all the same."""
        return self.is_folder and not self.has_revisions

    @property
    def may_be_file_and_folder(self) -> bool:
        """A bucket, or a web server in front of one, can hold both a file "x" and a folder "x/"."""
        return self.kind in ("web", "bucket") and not (self.is_folder or self.main_name)

    @property
    def has_revisions(self) -> bool:
        """It lies in a repository, whose other revisions and paths may hold the same files."""
        return self.kind == "hub"

    def shares_repository_with(self, stored: str) -> bool:
        """`stored` is an entry's source. The revisions may differ."""
        if not (self.has_revisions and stored.startswith("hf://")):
            return False
        return names.parse_uri(self.url).prefix.lower() == names.parse_uri(stored).prefix.lower()

    def spans(self, stored: str) -> bool:
        """Is this a whole repository, and `stored` a path in it at a commit? Unless this names that
        commit, it must name no revision."""
        if not self.shares_repository_with(stored):
            return False
        whole, part = names.parse_uri(self.url), names.parse_uri(stored)
        is_inside = bool(part.path) and not whole.path and names.is_commit(part.revision)
        return is_inside and whole.revision in ("main", part.revision)

    def is_under(self, prefix: str) -> bool:
        """A Hub repository's prefix covers all of its revisions."""
        if self.kind == "oci":
            return oci.parse_uri(self.url).is_under(prefix)
        if self.kind != "hub":
            return urls.is_under(self.url, prefix)
        url, prefix = _with_lower_repository(self.url), _with_lower_repository(prefix)
        return urls.is_under(url, prefix) or urls.is_under(url.replace("@", "/@", 1), prefix)

    def __repr__(self) -> str:
        return f"Source({self.display!r})"


def parse_source(text: str) -> Source:
    """This looks for a local file and reads a cloud's profile, so async code needs a thread."""
    if not os.path.lexists(text):
        text = text.removeprefix("\ufeff").strip()
    if not text or "\0" in text:
        raise UsageError("A source is a URL, a path, or an id that `fetchd ls` printed.")
    if re.fullmatch("[0-9a-fA-F]{12}", text) and not os.path.lexists(text):
        return Source("id", text.lower(), text.lower(), "")
    match = re.match("([a-zA-Z][a-zA-Z0-9+.-]*)://", text)
    scheme = match[1].lower() if match else ""
    if scheme in ("http", "https"):
        web = _parse_web(text)
        link = None if web.login else names.maybe_link(web.url)
        return on_the_hub(link) if link else web
    if scheme == "hf":
        return on_the_hub(names.parse_uri(text))
    if scheme in ("s3", "gs"):
        return _in_a_bucket(scheme, text[len("s3://") :])
    if scheme in oci.SCHEMES:
        name = oci.parse_uri(text)
        return Source("oci", name.uri, name.uri, name.uri.removesuffix("/"), digest=name.digest)
    if scheme == "file":
        return _parse_file_url(text)
    if scheme:
        raise UsageError(
            f"{scheme}:// is not supported. Use http(s), hf, s3, gs, oci, ollama, file or a path."
        )
    path = os.path.expanduser(text)
    if _URL_WITH_A_SECRET.match(text) and not os.path.lexists(path):  # So it is not quoted.
        raise UsageError("The source is no file here. If it is a URL, start it with https://.")
    local = _parse_path(path)
    if (bare := names.maybe_bare(text)) and not os.path.lexists(path):
        is_in_a_folder = bare.path and os.path.lexists(text.partition("/")[0])
        return (
            local if is_in_a_folder else msgspec.structs.replace(local, meant=bare.uri(bare.path))
        )
    return local


def source_for(request: Request, settings: Settings) -> Source:
    """A request's source, with a hash of the headers and credentials that its site will get."""
    source = parse_source(request.url)
    if source.kind != "web":  # A commit, an object or a local file is the same for all.
        return source
    site = _site_of(source.url)
    prefixes = [(urls.normal_prefix(each.prefix), each) for each in settings.credentials]

    def caller(is_sent: Callable[[str], bool], *salt: str) -> str:
        configured = [
            (each.prefix, clean_headers(each.headers))
            for prefix, each in prefixes
            if is_sent(prefix)
        ]
        sent = (configured, clean_headers(request.headers), source.login)
        digest = hashlib.sha256(msgspec.json.encode((site, sent, *salt), order="sorted"))
        return digest.hexdigest()[:16] if any(sent) else ""

    return msgspec.structs.replace(
        source,
        caller=caller(lambda prefix: _site_of(prefix) == site),
        far_caller=caller(lambda prefix: prefix.startswith("http"), "far") or ANONYMOUS,
    )


def join_source(folder: Source, folder_url: str, name: str) -> str:
    """The source of a file in a folder, which was typed as `folder_url`."""
    if folder.kind in ("hub", "oci"):  # No name can follow a page's link, or a missing tag.
        return f"{folder.url.rstrip('/')}/{name}"
    if folder.kind != "web":
        return f"{folder_url.strip().rstrip('/')}/{name}"
    address, mark, query = folder_url.strip().partition("#")[0].partition("?")
    return f"{address.rstrip('/')}/{quote(name)}{mark}{query}"


def _with_lower_repository(uri: str) -> str:
    """The Hub ignores case in a repository's name, though not in a revision or a path."""
    return _HUB_REPOSITORY.sub(lambda match: match[0].lower(), uri)


def _parse_web(text: str) -> Source:
    try:
        url = urls.normalise(text)
    except ValueError:
        raise UsageError("The URL has no valid host or port.") from None
    address, mark, query = url.partition("?")
    if _DAEMON_FOLDER.search(address):  # Of the files in a daemon's folder, only this holds all.
        address = f"{address.removesuffix('/')}/model.npz"
        url = address + mark + query
    named = _named("web", address)
    return msgspec.structs.replace(
        named,
        url=url,
        display=urls.redact(url),
        source_key=f"{named.source_key}?{urls.without_signature(query)}",
        login=urls.login_of(text),
    )


def on_the_hub(name: names.HubName) -> Source:
    endpoint, url = names.read_endpoint(), name.uri(name.path)
    folder, _, file = name.path.rpartition("/")
    # The Hub's order is not that of MAIN_NAMES, so a web manifest never stands for its folder.
    main_name = file if file in MAIN_NAMES and "safetensors" in file else ""
    same_case = msgspec.structs.replace(name, repository=name.repository.lower())
    source_key = same_case.uri(folder if main_name else name.path.rstrip("/"))
    if endpoint.url != names.DEFAULT_ENDPOINT:
        source_key = f"{endpoint.name} {source_key}"
    return Source(
        "hub",
        url,
        url,
        source_key,
        main_name,
        login=endpoint.login,
        is_pinned=names.is_commit(name.revision),
        is_offline=names.is_offline(),
    )


def _in_a_bucket(scheme: str, path: str) -> Source:
    """Two servers can each have a bucket of one name, so the server is part of the key.

    Release 0.1.0 stored every server's copy under the usual cloud's key. Its records have no
    caller, which tells them from those whose server is known.
    """
    is_s3 = scheme == "s3"
    server = environment.aws_server() if is_s3 else environment.google_server()
    named = _named("bucket", f"{scheme}://{path}")
    source_key = f"{server.name} {named.source_key}" if server.name else named.source_key
    return msgspec.structs.replace(named, source_key=source_key, server=server, caller=scheme)


def _parse_file_url(text: str) -> Source:
    host, slash, path = text[len("file://") :].partition("/")
    if host.lower() not in ("", "localhost"):
        raise UsageError("A file:// URL needs an absolute path, as in file:///data/model.npz.")
    return _parse_path(unquote(slash + path))


def _parse_path(path: str) -> Source:
    # Links are kept: a file's siblings lie beside the link, as in the Hub's own cache.
    absolute = os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
    if not absolute.isprintable() and re.search("[\ud800-\udfff]", absolute):
        raise UsageError(f"The path {absolute} is not valid UTF-8. Rename it, or link to it.")
    return _named("local", absolute)


def _named(kind: Literal["web", "bucket", "local"], address: str) -> Source:
    folder, _, name = address.rpartition("/")
    if name in MAIN_NAMES:
        return Source(kind, address, address, folder, name)
    return Source(kind, address, address, address.removesuffix("/"))


def _site_of(url: str) -> list[str]:
    return url.split("/")[:3]
