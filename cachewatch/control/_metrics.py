"""The metrics of jobs, pools and triggers. A scrape runs on its own thread, so this reads copies."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ._triggers import Firing
from .jobs import Jobs
from .pools import Pools, describe

_Samples = Iterable[tuple[Sequence[str], float]]


def collect(jobs: Jobs, pools: Pools, firings: Sequence[Firing]) -> Iterator[Metric]:
    view, books = jobs._view, jobs._ledger.books
    waiting = Counter[tuple[str, str]]()
    for pool, action, lane in view.queue.each_lane():
        waiting[books.tree.paths.get(pool, pool), action] += len(lane.members)
    running = Counter((books.tree.paths.get(grant.pool, grant.pool),) for grant in books.grants.values())
    yield _gauge("jobs_waiting", "Jobs that wait to start.", ["pool", "action"], waiting.items())
    yield _gauge("jobs_running", "Jobs that hold room in a pool, in any process.", ["pool"], running.items())
    finished = list(jobs._records.archived.items())
    yield _counter("jobs_finished", "Jobs that this process moved to the history.", ["action", "state"], finished)

    described = describe(books, view.queue.demand()).values()
    for field, text in {
        "allocation": "What the running jobs of a pool and those under it hold.",
        "demand": "What the waiting jobs of a pool and those under it need.",
        "entitlement": "What a pool may use for now.",
    }.items():
        amounts = [([pool.path, kind], amount) for pool in described for kind, amount in getattr(pool, field).items()]
        yield _gauge(f"pool_{field}", text, ["pool", "resource"], amounts)
    for name, text, counts in (
        ("pool_operations", "Calls of each operation on pools.", pools._calls),
        ("pool_operation_failures", "Calls that were refused or failed.", pools._failures),
    ):
        yield _counter(name, text, ["operation"], [([operation], count) for operation, count in counts.items()])

    fired = [([firing.trigger.name, firing.trigger.action], firing.fired) for firing in firings]
    yield _counter("trigger_firings", "Occurrences that this process queued a job for.", ["trigger", "action"], fired)


def _gauge(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"cachewatch_{name}", text, labels=labels), samples)


def _counter(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"cachewatch_{name}", text, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: _Samples) -> Metric:
    for values, amount in samples:
        family.add_metric(values, amount)
    return family
