"""Real daemons for tests: one in the test's own event loop, and one in a process of its own."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from yarl import URL

from fetchd.config import Settings
from fetchd.daemon.server import serving

TOKEN = "made-up-token-for-tests"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


def short_folder():
    """A socket's path may have about 100 bytes, which pytest's own folders can exceed."""
    return tempfile.TemporaryDirectory(prefix="fetchd-", dir="/tmp")


async def eventually(probe, seconds=20):
    """The first true value of an async function."""
    async with asyncio.timeout(seconds):
        while not (value := await probe()):
            await asyncio.sleep(0.01)
    return value


class Caller:
    """Asks a daemon over TCP, with the token unless other headers are given."""

    def __init__(self, session, url):
        self.session, self.url = session, url

    def open(self, method, path, *, headers=AUTHORIZED, **options):
        target = URL(path if "://" in path else self.url + path, encoded=True)
        return self.session.request(method, target, headers=headers, **options)

    async def ask(self, method, path, **options):
        async with self.open(method, path, **options) as response:
            response.data = await response.read()
        return response

    async def get(self, path, **extra_headers):
        headers = {name.replace("_", "-"): value for name, value in extra_headers.items()}
        return await self.ask("GET", path, headers=AUTHORIZED | headers)

    async def json(self, path):
        response = await self.get(path)
        assert response.status == 200, response.data
        return await response.json()

    async def post_pull(self, url, **keywords):
        return await self.ask("POST", "/v1/pulls", json={"url": url, **keywords})

    async def pull(self, url, **keywords):
        response = await self.post_pull(url, **keywords)
        assert response.status in (200, 202), response.data
        return await response.json()

    async def folder(self, url, **keywords):
        return f"/v1/checkpoints/{(await self.pull(url, **keywords))['id']}/"

    async def link(self, checkpoint, **keywords):
        response = await self.ask("POST", "/v1/links", json={"checkpoint": checkpoint, **keywords})
        assert response.status == 201, response.data
        return (await response.json())["url"]

    async def until_listed(self, kind, condition):
        """The first of the "pulls" or "watches" to meet a condition."""

        async def probe():
            return next(filter(condition, (await self.json("/v1/pulls"))[kind]), None)

        return await eventually(probe)


@contextlib.asynccontextmanager
async def daemon_in_loop(cache_dir, *, trust=True, **settings):
    with short_folder() as folder:
        usual = {"token": TOKEN, "listen": "127.0.0.1:0", "socket": Path(folder, "s"), "retries": 0}
        connector = aiohttp.TCPConnector(limit=0, ssl=trust)
        async with (
            serving(Settings(cache_dir=cache_dir, **usual | settings)) as service,
            aiohttp.ClientSession(connector=connector) as session,
        ):
            caller = Caller(session, service.listeners.public_url)
            caller.service, caller.socket = service, service.settings.socket
            yield caller


class DaemonProcess(contextlib.ExitStack):
    """`fetchd serve` on a free port. It can be stopped and started again."""

    def __init__(self, cache_dir, settings=""):
        super().__init__()
        self.folder = Path(self.enter_context(short_folder()))
        self.cache_dir, self.socket = cache_dir, self.folder / "s"
        self.listen = "127.0.0.1:0"
        self.config = self.folder / "daemon.toml"
        self.config.write_text(settings)

    @property
    def command(self):
        places = ["--cache-dir", self.cache_dir, "--config", self.config, "--socket", self.socket]
        return [sys.executable, "-m", "fetchd", "serve", "--listen", self.listen, *places]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def launch(self, launcher=(), token=TOKEN):
        with (self.folder / "log").open("w") as log:
            environment = os.environ | {"FETCHD_TOKEN": token}
            self.process = subprocess.Popen([*launcher, *self.command], stderr=log, env=environment)
        self.callback(self.process.wait)
        self.callback(self.process.kill)

    def start(self, **options):
        self.launch(**options)
        self.url = self.wait_for_log(r"Listening on (http\S+)\n")[1]
        return self

    def wait_for_log(self, pattern):
        deadline = time.monotonic() + 30
        while not (match := re.search(pattern, self.log)):
            assert time.monotonic() < deadline, self.log
            assert self.process.poll() is None or re.search(pattern, self.log), self.log
            time.sleep(0.01)
        return match
