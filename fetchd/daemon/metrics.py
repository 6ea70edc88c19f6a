"""What /metrics tells. No label holds a URL or a name."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from fetchd.remote.messages import MirrorReport

PULL_SECONDS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 1200, 3600)
_MIRROR_COUNTS = {
    "hits": "Requests for a file that started no download.",
    "misses": "Requests for a file that started its download.",
    "saved_bytes": "Bytes that the hits asked for.",
    "upstream_questions": "Questions to the Hub about names, listings and access.",
    "stale_answers": "Old answers that stood in for the Hub's.",
}


class Metrics(Collector):
    """The daemon's Prometheus metrics."""

    def __init__(self, sent_bytes: Callable[[], int], mirror: Callable[[], MirrorReport]) -> None:
        self.registry = registry = CollectorRegistry()
        self._sent_bytes, self._mirror = sent_bytes, mirror
        self.responses = Tally[int]()  # A Counter's lock and labels cost too much per request.
        self.pulls = Counter(
            "fetchd_pulls",
            "Pulls that ended, by outcome or error code.",
            ["outcome"],
            registry=registry,
        )
        self.downloaded_bytes = Counter(
            "fetchd_downloaded_bytes", "Bytes that finished pulls fetched.", registry=registry
        )
        self.pull_seconds = Histogram(
            "fetchd_pull_duration_seconds",
            "How long pulls took.",
            buckets=PULL_SECONDS,
            registry=registry,
        )
        self.unfinished_pulls = self._gauge("pulls_unfinished", "Pulls running or queued.")
        self.failing_watches = self._gauge("watches_failing", "Watches whose last pull failed.")
        self.checkpoints = self._gauge("checkpoints", "Checkpoints in the cache.")
        self.cache_bytes = self._gauge("cache_bytes", "The size of all cached checkpoints.")
        self.cache_limit_bytes = self._gauge("cache_limit_bytes", "The cache's size limit.")
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield CounterMetricFamily("fetchd_served_bytes", "Bytes of files sent.", self._sent_bytes())
        responses = CounterMetricFamily("fetchd_http_responses", "Responses.", labels=["status"])
        for status, count in sorted(dict(self.responses).items()):  # The loop may add one.
            responses.add_metric([str(status)], count)
        yield responses
        for name, meaning in _MIRROR_COUNTS.items():
            count = getattr(self._mirror(), name)
            yield CounterMetricFamily(f"fetchd_mirror_{name}", meaning, count)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"fetchd_{name}", meaning, registry=self.registry)
