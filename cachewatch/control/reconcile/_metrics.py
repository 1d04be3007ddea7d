"""Reconcilers only bump plain counters; a scrape reads them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import attrs
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0)
_RESULTS = ("success", "requeue", "conflict", "paused", "error", "terminal", "timeout")


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds


@attrs.define
class Statistics:
    """One reconciler's, across its terms as leader."""

    results: dict[str, int] = attrs.Factory(lambda: dict.fromkeys(_RESULTS, 0))
    writes: int = 0
    waits: Histogram = attrs.Factory(Histogram)
    durations: Histogram = attrs.Factory(Histogram)
    #: While it runs here: gives how many keys are waiting, running and paused.
    keys: Callable[[], tuple[int, int, int]] | None = None


def families(reconcilers: Mapping[str, Statistics]) -> Iterator[Metric]:
    prefix, by = "cachewatch_reconciler", ["reconciler"]
    active = GaugeMetricFamily(f"{prefix}_active", "1 while it runs in this process, 0 on a standby.", labels=by)
    depth = GaugeMetricFamily(f"{prefix}_queue_depth", "Keys that wait for a worker.", labels=by)
    running = GaugeMetricFamily(f"{prefix}_running_keys", "Keys that are being reconciled.", labels=by)
    paused = GaugeMetricFamily(f"{prefix}_paused_keys", "Keys that wait for their data to be live.", labels=by)
    passes = CounterMetricFamily(f"{prefix}_passes", "Passes, by how they ended.", labels=[*by, "result"])
    writes = CounterMetricFamily(f"{prefix}_writes", "Writes that changed something.", labels=by)
    waits = HistogramMetricFamily(f"{prefix}_queue_seconds", "How long keys waited for a worker.", labels=by)
    durations = HistogramMetricFamily(f"{prefix}_pass_seconds", "How long passes took.", labels=by)
    for name, statistics in reconcilers.items():
        keys = statistics.keys
        active.add_metric([name], keys is not None)
        for gauge, count in zip((depth, running, paused), keys() if keys else (0, 0, 0), strict=True):
            gauge.add_metric([name], count)
        for result, count in statistics.results.items():
            passes.add_metric([name, result], count)
        writes.add_metric([name], statistics.writes)
        for family, histogram in ((waits, statistics.waits), (durations, statistics.durations)):
            buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True)
            family.add_metric([name], list(buckets), histogram.total)
    yield from (active, depth, running, paused, passes, writes, waits, durations)
