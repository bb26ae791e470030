"""Prometheus metrics, worked out from what a daemon knows at the moment of the scrape."""

from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tillerman_service.chat import Chat

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_VERSION = version("tillerman")


class Scrape(Collector):
    def __init__(self, daemon: str, chat: Chat) -> None:
        self._families: dict[str, Metric] = {}
        self.add("build_info", "The daemon and its version", 1, daemon=daemon, version=_VERSION)
        for name, target in chat.targets.items():
            self.add("alerts_waiting", "Alerts that the target has yet to take", chat.waiting(name), target=name)
            self.add("alerts_sent_total", "Alerts that the target has taken", target.sent, target=name)
            self.add("alert_failures_total", "Attempts to send that failed", target.failed, target=name)
            self.add("alerts_dropped_total", "Alerts that were given up", target.dropped, target=name)

    def add(self, name: str, meaning: str, value: float | None, /, **labels: str) -> None:
        """Add a sample, unless `value` is None. A name that ends in _total is a counter, and any other a gauge."""
        name = f"tillerman_{name}"
        if name not in self._families:
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = Metric(name.removesuffix("_total"), meaning, kind)
        if value is not None:
            self._families[name].add_sample(name, labels, float(value))

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)
