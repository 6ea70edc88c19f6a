"""The status page as one reply, with its style and its modules inside and a policy that lets
nothing else run. So none of its parts needs a route or a key, and it loads whole or not at all.
"""

import base64
import html
import secrets
from pathlib import Path
from string import Template

import msgspec
from aiohttp import web

from fetchd.remote.messages import Problem

_FOLDER = Path(__file__).parent / "page"
_POLICY = (
    "default-src 'none'; script-src 'nonce-{0}'; style-src 'nonce-{0}'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"  # The browser then refuses to parse any string as markup.
)


class StatusPage:
    """Making one reads its files, so that an upgrade on disk leaves it fit for this daemon."""

    def __init__(self) -> None:
        self._page, self._refusal = Template(_read("index.html")), Template(_read("refusal.html"))
        self._style = _read("style.css")
        modules = {f"page/{path.name}": _module_url(path.name) for path in _FOLDER.glob("*.js")}
        self._import_map = msgspec.json.encode({"imports": modules}).decode()

    def reply(self) -> web.Response:
        return self._filled(self._page, 200, import_map=self._import_map)

    def refusal(self, problem: Problem) -> web.Response:
        """For a person whose link does not open the page."""
        parts = html.escape(problem.detail).split("`")
        parts[1::2] = [f"<code>{command}</code>" for command in parts[1::2]]
        return self._filled(self._refusal, problem.status, detail="".join(parts))

    def _filled(self, template: Template, status: int, **parts: str) -> web.Response:
        nonce = secrets.token_hex(16)
        headers = {
            "Content-Security-Policy": _POLICY.format(nonce),
            "Referrer-Policy": "no-referrer",  # The page's URL holds its key.
            "Cache-Control": "no-store",
        }
        text = template.substitute(parts, nonce=nonce, style=self._style)
        return web.Response(status=status, text=text, content_type="text/html", headers=headers)


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def _module_url(name: str) -> str:
    source = f"{_read(name)}//# sourceURL=page/{name}"  # Its name in the browser's debugger.
    return f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
