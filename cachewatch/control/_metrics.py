"""The metrics of jobs, pools, triggers and reconcilers. A scrape runs on its own thread, so this reads copies."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ._standing import QueryHealth
from ._triggers import TriggerRunner
from .jobs import View
from .pools import Operations, describe
from .reconcile import BUCKETS, Statistics

_Class = type[GaugeMetricFamily | CounterMetricFamily]
_Samples = Iterable[tuple[Sequence[str], float]]


def job_families(view: View, operations: Operations, runners: Sequence[TriggerRunner]) -> Iterator[Metric]:
    state = view.records.ledger.state
    waiting = Counter[tuple[str, str]]()
    for pool, action, lane in view.queue.each_lane():
        waiting[state.tree.paths.get(pool, pool), action] += len(lane.members)
    running = Counter((state.tree.paths.get(grant.pool, grant.pool),) for grant in state.grants.values())
    yield _gauge("jobs_waiting", "Jobs that wait to start.", ["pool", "action"], waiting.items())
    yield _gauge("jobs_running", "Jobs that hold room in a pool, in any process.", ["pool"], running.items())
    finished = list(view.records.archived.items())
    yield _counter("jobs_finished", "Jobs that this process moved to the history.", ["action", "state"], finished)

    described = describe(state, view.queue.demand()).values()
    for field, text in {
        "allocation": "What the running jobs of a pool and those under it hold.",
        "demand": "What the waiting jobs of a pool and those under it need.",
        "entitlement": "What a pool may use for now.",
    }.items():
        amounts = [([pool.path, kind], amount) for pool in described for kind, amount in getattr(pool, field).items()]
        yield _gauge(f"pool_{field}", text, ["pool", "resource"], amounts)
    for name, text, counts in (
        ("pool_operations", "Calls of each operation on pools.", operations.calls),
        ("pool_operation_failures", "Calls that were refused or failed.", operations.failures),
    ):
        yield _counter(name, text, ["operation"], [([operation], count) for operation, count in counts.items()])

    fired = [([runner.trigger.name, runner.trigger.action], runner.fired) for runner in runners]
    yield _counter("trigger_firings", "Occurrences that this process queued a job for.", ["trigger", "action"], fired)


def health_family(health: QueryHealth) -> Metric:
    samples = [(who, problem is not None) for who, problem in list(health.problems.items())]
    return _gauge("cannot_match", "1 for a trigger or reconciler whose filters can't match.", ["role", "name"], samples)


def reconciler_families(reconcilers: Mapping[str, Statistics]) -> Iterator[Metric]:
    prefix, by = "cachewatch_reconciler", ["reconciler"]
    active = GaugeMetricFamily(f"{prefix}_active", "1 while it runs in this process, 0 on a standby.", labels=by)
    depth = GaugeMetricFamily(f"{prefix}_queue_depth", "Keys that wait for a worker.", labels=by)
    running = GaugeMetricFamily(f"{prefix}_running_keys", "Keys that are being reconciled.", labels=by)
    paused = GaugeMetricFamily(f"{prefix}_paused_keys", "Keys that wait for their data to be live.", labels=by)
    ends = "Passes, by how they ended: success, requeue, conflict, paused, error, terminal or timeout."
    passes = CounterMetricFamily(f"{prefix}_passes", ends, labels=[*by, "result"])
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
            buckets = zip([*map(str, BUCKETS), "+Inf"], accumulate(histogram.counts), strict=True)
            family.add_metric([name], list(buckets), histogram.total)
    yield from (active, depth, running, paused, passes, writes, waits, durations)


def _family(cls: _Class, name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    family = cls(f"cachewatch_{name}", text, labels=labels)
    for values, amount in samples:
        family.add_metric(values, amount)
    return family


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)
