"""A place on the Hugging Face Hub, and huggingface_hub's variables that say how to reach it."""

import contextlib
import math
import os
import re
from urllib.parse import quote, unquote

import msgspec

from fetchd.errors import UsageError
from fetchd.model.manifest import looks_like_files
from fetchd.net import urls

DEFAULT_ENDPOINT = "https://huggingface.co"

_KINDS = "models|datasets|spaces|kernels"
_NAME = r"\w[\w.-]{0,95}"
_PAGES = "api|blog|buckets|collections|docs|organizations|papers|settings"  # These are no owners.
_REF = r"refs/pr/\d+|refs/convert/[^/]+"  # Only these keep their slashes.
_KIND = rf"(?:(?P<kind>(?i:{_KINDS}))/)?+"
_URI = rf"{_KIND}(?P<repository>{_NAME}/{_NAME})(?:@(?P<revision>{_REF}|[^/]+))?(?:/(?P<path>.*))?"
# The oldest repositories also answer to a name with no owner. With no view, that is a user's page.
_LINK = (
    rf"/(?!(?:{_PAGES})/){_KIND}(?P<repository>{_NAME}/{_NAME}|{_NAME}(?=/.))"
    rf"(?:/?|/(?P<view>resolve|blob|raw|tree)/(?P<revision>{_REF}|[^/]+)(?:/(?P<path>.*))?)"
)
_OWN_SITE = r"https?://(?:www\.)?(?:huggingface\.co|hf\.co)(?=/)"


def is_commit(text: str) -> bool:
    """A repository hashes with SHA-1 or with SHA-256."""
    return re.fullmatch("[0-9a-fA-F]{40}|[0-9a-fA-F]{64}", text) is not None


class HubName(msgspec.Struct, frozen=True):
    """A path in one revision of one repository."""

    kind: str  # "models", "datasets", "spaces" or "kernels".
    repository: str  # "org/name", or from a link perhaps "name".
    revision: str
    path: str  # Unescaped. It ends in a slash if it was spelled as a folder.

    @property
    def prefix(self) -> str:
        """The repository as URLs other than the API's spell it."""
        return self.repository if self.kind == "models" else f"{self.kind}/{self.repository}"

    @property
    def doubt(self) -> str:
        """For a 404 that gives no reason, as a mirror's often does."""
        if self.revision == "main":
            return ""
        slash = " A slash in its name is written %2F." * ("/" in self.path)
        return f"The likely cause is that there is no revision {self.revision!r}.{slash}"

    def uri(self, path: str) -> str:
        """The one spelling of a path in this repository and revision."""
        revision = quote(self.revision, safe="/" if re.fullmatch(_REF, self.revision) else "")
        if "/" not in self.repository:  # After hf://, its path would be read as a name.
            view = "resolve" if path else "tree"
            return f"{DEFAULT_ENDPOINT}/{self.prefix}/{view}/{revision}/{quote(path)}"
        at = "" if revision == "main" else f"@{revision}"
        return f"hf://{self.prefix}{at}{'/' if path else ''}{path}"


def parse_uri(text: str) -> HubName:
    """Reads all that `HubName.uri` writes."""
    if text.startswith(DEFAULT_ENDPOINT) and (link := maybe_link(text)):
        return link
    rest = text[len("hf://") :]
    if rest.startswith("buckets/"):
        raise UsageError("hf://buckets/ is not supported. Name a repository, as in hf://org/name.")
    match = re.fullmatch(_URI, rest, re.ASCII)
    if match is None:
        raise UsageError(
            "A Hub source is hf://org/name[@revision][/path], with its owner, "
            "as in hf://openai-community/gpt2."
        )
    return _name(match, match["path"] or "")


def maybe_bare(text: str) -> HubName | None:
    """What huggingface_hub would take this for: "org/name", or a link without its https://."""
    with contextlib.suppress(UsageError):
        if re.match(_OWN_SITE, f"https://{text}"):
            return maybe_link(f"https://{text}")
        # `hf cache ls` prints "model/org/name", and pathlib makes "hf:/" of "hf://".
        name = parse_uri("hf://" + re.sub(r"\A(model/|hf:/?)", "", text))
        is_site = "." in name.repository.partition("/")[0]
        return None if is_site or looks_like_files(name.repository) else name
    return None


def maybe_link(url: str) -> HubName | None:
    """`url` is normalised. A mirror may serve much else, so only its links to files count."""
    address, _, query = url.partition("?")
    if re.search("(?i)sign|token", query):  # It would be lost.
        return None
    if site := re.match(_OWN_SITE, address):
        match = re.fullmatch(_LINK, address[site.end() :], re.ASCII)
    elif re.search("/(resolve|blob)/", address) and re.fullmatch(r"(download=\w*)?", query):
        endpoint = read_endpoint().url
        path = address[len(endpoint) :] if address.startswith(f"{endpoint}/") else ""
        match = re.fullmatch(_LINK, path, re.ASCII)
        match = match if match and match["view"] in ("resolve", "blob") else None
    else:
        return None
    return _name(match, unquote(match["path"] or "")) if match else None


class Endpoint(msgspec.Struct, frozen=True):
    url: str  # Normalised, with any path prefix and no last slash.
    login: tuple[str, str] | None

    @property
    def name(self) -> str:
        """A daemon's mirror is the same one whichever of its keys opens it."""
        return re.sub(r"(?<=/hub)/hub\.\d+\.\w{32}\Z", "", self.url)


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_true(text: str) -> bool:
    return text.upper() in ("1", "ON", "YES", "TRUE")


def is_offline() -> bool:
    return is_true(variable("HF_HUB_OFFLINE") or variable("TRANSFORMERS_OFFLINE"))


def read_endpoint() -> Endpoint:
    text = variable("HF_ENDPOINT") or DEFAULT_ENDPOINT
    try:
        url = urls.normalise(text)
    except ValueError:
        url = ""
    if not url or "?" in url:
        raise UsageError("HF_ENDPOINT must be an http(s):// URL with no query, or be unset.")
    return Endpoint(url.rstrip("/"), urls.login_of(text))


def read_timeout(name: str, default: float) -> float:
    try:
        seconds = float(variable(name) or default)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise UsageError(f"{name} must be a number of seconds above zero, or be unset.")
    return seconds


def _name(match: re.Match[str], path: str) -> HubName:
    revision = unquote(match["revision"] or "main")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or revision in (".", "..") or not (path + revision).isprintable():
        raise UsageError("A Hub source cannot hold '..' or a control character.")
    return HubName(
        (match["kind"] or "models").lower(),
        match["repository"].removesuffix(".git"),
        revision.lower() if is_commit(revision) else revision,
        "/".join(parts) + "/" * (bool(parts) and path.endswith("/")),
    )
