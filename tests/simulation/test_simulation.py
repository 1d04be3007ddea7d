import pytest

from cachewatch.base._errors import leaves
from cachewatch.cache import SourceState, Writer
from cachewatch.pipeline import Sink
from cachewatch.pipeline._gate import Gatekeeper
from cachewatch.reading import _watch
from cachewatch.tasks import Backoff
from tests.simulation.checks import Broken
from tests.simulation.system import simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [*range(30), 4078, 5430])
def test_the_promises_hold(seed):
    simulate(seed)


def sweep_half_a_snapshot(monkeypatch):
    interrupt = Writer.interrupt

    def sweep_and_interrupt(self, feed):
        if feed.in_snapshot:
            list(self.sweep(feed))
        interrupt(self, feed)

    monkeypatch.setattr(Writer, "interrupt", sweep_and_interrupt)


def open_the_gate_early(monkeypatch):
    monkeypatch.setattr(Gatekeeper, "holders", lambda self: [])


def never_sweep(monkeypatch):
    monkeypatch.setattr(Writer, "sweep", lambda self, feed, partitions=None: self.unmark(feed) or ())


def miss_a_silent_connection(monkeypatch):
    monkeypatch.setattr(Sink, "_arm", lambda self: None)


def retry_at_once(monkeypatch):
    monkeypatch.setattr(Backoff, "next_delay", lambda self: 0.005)


def sweep_bad_items(monkeypatch):
    monkeypatch.setattr("cachewatch.cache.FeedState.may_be_bad", lambda self, row: False)


def drop_what_a_slow_reader_misses(monkeypatch):
    add = _watch.Backlog.add
    monkeypatch.setattr(_watch.Backlog, "add", lambda self, change: len(self) < 3 and add(self, change))


def take_undecodable_for_absent(monkeypatch):
    monkeypatch.setattr(SourceState, "has_bad_items", lambda self: False)


def reveal_everything(monkeypatch):
    monkeypatch.setattr(SourceState, "hide", lambda self, name, secret: str(secret))


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (sweep_half_a_snapshot, "never evicts on doubt"),
        (open_the_gate_early, "not ready is not absent"),
        (never_sweep, "converges"),
        (miss_a_silent_connection, "stale says so"),
        (retry_at_once, "never hammers"),
        (sweep_bad_items, "one bad item is one bad item"),
        (drop_what_a_slow_reader_misses, "no noise, no gaps"),
        (take_undecodable_for_absent, "can't know is never no"),
        (reveal_everything, "secrets stay in"),
    ],
)
def test_it_catches_a_planted_fault(monkeypatch, plant, promise):
    def broken_promises():
        for seed in range(200):
            try:
                simulate(seed)
            except* Broken as group:
                found = [str(error).partition(":")[0] for error in leaves(group)]
            else:
                continue
            yield from found

    plant(monkeypatch)
    assert promise in broken_promises()
