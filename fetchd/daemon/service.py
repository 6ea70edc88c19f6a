"""All that a running daemon holds, and that its routes work on."""

import asyncio
from collections.abc import Callable

import msgspec

from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.daemon.auth import Access
from fetchd.daemon.jobs import Jobs
from fetchd.daemon.listeners import Listeners
from fetchd.daemon.metrics import Metrics
from fetchd.daemon.mirror.routes import Mirror
from fetchd.daemon.problems import log, report_bug
from fetchd.daemon.puller import Puller
from fetchd.daemon.serve import Sender
from fetchd.daemon.status_page import StatusPage
from fetchd.daemon.views import ServedEntries, Views
from fetchd.daemon.watches import Watches, check_watches
from fetchd.errors import FetchdError

FIXED_UNTIL_RESTART = ("cache_dir", "listen", "socket")


class Service:
    """The daemon's parts, and the settings in force."""

    def __init__(
        self, settings: Settings, listeners: Listeners, access: Access, page: StatusPage
    ) -> None:
        self.settings, self.listeners, self.access, self.page = settings, listeners, access, page
        self.puller = Puller(settings)
        self.entries, self.views, self.sender = ServedEntries(self.cache), Views(), Sender()
        self.metrics = Metrics(lambda: self.sender.sent_bytes, lambda: self.mirror.report)
        self.jobs = Jobs(self.puller, self.metrics)
        self.watches = Watches(self.jobs, self.puller)
        serving = (self.entries, self.views, self.sender)
        self.mirror: Mirror = Mirror(settings, self.cache, self.jobs, serving, lambda: self.access)

    @property
    def cache(self) -> Cache:
        return self.puller.cache

    async def reload(self, read_settings: Callable[[], Settings]) -> None:
        """Take up new settings whole, or not at all."""
        try:
            settings = self._without_fixed(await asyncio.to_thread(read_settings))
            watches = await check_watches(settings)
            access = await Access.load(settings)
            tls = await self.listeners.next_tls(settings)
            self.puller.configure(settings)
        except Exception as error:
            reason = error if isinstance(error, FetchdError) else report_bug(error)
            log.error("Keeping the old settings. %s", reason)
            return
        self.settings, self.access, self.listeners.tls = settings, access, tls
        self.watches.keep(watches)
        await self.mirror.configure(settings)
        log.info("Read the settings again.")
        await self.puller.close_unused()

    def _without_fixed(self, settings: Settings) -> Settings:
        fixed = {name: getattr(self.settings, name) for name in FIXED_UNTIL_RESTART}
        for name, value in fixed.items():
            if getattr(settings, name) != value:
                log.warning("A change of %s takes a restart.", name)
        return msgspec.structs.replace(settings, **fixed)
