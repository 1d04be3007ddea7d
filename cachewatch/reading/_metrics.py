"""Prometheus metrics. The actors only bump plain counters; a scrape reads them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cachewatch.cache import SourceState
from cachewatch.pipeline import Engine

from ._reader import Reader

log = logging.getLogger("cachewatch")


def _count(key: str) -> Callable[[SourceState], float]:
    return lambda source: source.counters[key]


def _has_synced(source: SourceState) -> bool:
    return all(feed.confirmed for feed in source.feeds.values() if feed.required or not feed.parent)


def _last_contact(source: SourceState) -> float:
    return max((feed.last_contact or 0 for feed in source.feeds.values()), default=0)


def _undecodable(source: SourceState) -> int:
    return sum(len(feed.undecodable()) for feed in source.feeds.values())


_BY_SOURCE: list[tuple[type[CounterMetricFamily | GaugeMetricFamily], str, str, Callable[[SourceState], float]]] = [
    (CounterMetricFamily, "watcher_starts", "Attempts to watch a feed.", _count("starts")),
    (CounterMetricFamily, "watcher_errors", "Attempts that failed.", _count("errors")),
    (CounterMetricFamily, "watcher_throttled", "Attempts that the upstream refused with 429.", _count("throttled")),
    (CounterMetricFamily, "deltas_applied", "Deltas applied, whether or not they changed anything.", _count("applied")),
    (CounterMetricFamily, "deltas_ignored", "Deltas of unknown kinds, or of no interest.", _count("ignored")),
    (CounterMetricFamily, "deltas_undecodable", "Deltas that could not be decoded.", _count("undecodable")),
    (CounterMetricFamily, "sweeps", "Complete snapshots.", _count("sweeps")),
    (CounterMetricFamily, "evictions", "Entities removed because a snapshot left them out.", _count("evictions")),
    (CounterMetricFamily, "apply_seconds", "Time spent applying and sweeping.", lambda source: source.apply_seconds),
    (GaugeMetricFamily, "source_ready", "1 once the source has synced.", _has_synced),
    (
        GaugeMetricFamily,
        "last_contact_timestamp_seconds",
        "When the upstream last answered; 0 if never.",
        _last_contact,
    ),
    (GaugeMetricFamily, "undecodable_entities", "Items that are undecodable now.", _undecodable),
]


class CacheCollector(Collector):
    """Every metric of one cache. It may be scraped from any thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def describe(self) -> Iterable[Metric]:
        return [GaugeMetricFamily("cachewatch_ready", "")]  # enough for a registry to refuse a second cache

    def collect(self) -> Iterable[Metric]:
        engine = self._engine
        with engine.state.lock:
            families = list(self._own())
            kinds = {table.kind.name: table.kind for table in engine.state.tables(None, None)}
        extras: list[Callable[[], Iterable[Metric]]] = [partial(k.metrics, Reader(engine)) for k in kinds.values()]
        for extra in extras + engine.collectors:
            try:
                families += extra()
            except Exception:
                log.exception("some metrics could not be collected")
        return families

    def _own(self) -> Iterator[Metric]:
        engine, state = self._engine, self._engine.state
        sources = list(state.sources.values())

        for cls, name, text, read in _BY_SOURCE:
            family = cls(f"cachewatch_{name}", text, labels=["source"])
            for source in sources:
                family.add_metric([source.name], read(source))
            yield family
        yield GaugeMetricFamily("cachewatch_ready", "1 if /readyz passes.", value=engine.is_ready())
        entities = GaugeMetricFamily("cachewatch_entities", "Entities in the cache.", labels=["source", "kind"])
        for table in state.tables(None, None):
            entities.add_metric([table.source.name, table.kind.name], len(table))
        yield entities
        feeds = GaugeMetricFamily("cachewatch_feeds", "Feeds in each state.", labels=["source", "state"])
        for source in sources:
            counts = Counter[str](feed.status for feed in source.feeds.values())
            for status in ("starting", "syncing", "live", "stale"):
                feeds.add_metric([source.name, status], counts[status])
        yield feeds
        yield GaugeMetricFamily(
            "cachewatch_watch_backlog", "Unread changes of the slowest in-process watch.", value=engine.unread()
        )
