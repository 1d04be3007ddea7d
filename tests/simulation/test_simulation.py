import pytest
import trio

from cachewatch.base._errors import leaves
from cachewatch.cache import SourceState, Writer
from cachewatch.history import _file, _recorder
from cachewatch.history._scribe import Scribe
from cachewatch.pipeline import Sink
from cachewatch.pipeline._gate import Gatekeeper
from cachewatch.reading import _watch
from cachewatch.replication._carried import CarriedSources
from cachewatch.server.juju._source import ServedSource
from cachewatch.server.kubernetes import _history
from cachewatch.tasks import Backoff
from tests.simulation.checks import Broken
from tests.simulation.control import ControlSystem
from tests.simulation.juju import JujuSystem
from tests.simulation.kubernetes import Informer, KubernetesSystem, ShardedSystem
from tests.simulation.seeds import simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(32))
def test_the_promises_hold(seed):
    simulate(seed)


@pytest.mark.parametrize(
    ("seed", "system"),
    [
        (4078, ControlSystem),
        (5430, ControlSystem),
        (2383, ShardedSystem),
        (327, ShardedSystem),
        (731, ShardedSystem),
        (1250, KubernetesSystem),
        (3053, JujuSystem),
        (5413, JujuSystem),
        (4892, ControlSystem),
        (7269, JujuSystem),
        (15419, ShardedSystem),
        (17106, KubernetesSystem),
        (31743, ShardedSystem),
        (20014, KubernetesSystem),
    ],
)
def test_they_hold_in_rare_cases(seed, system):
    simulate(seed, system)


def test_a_replica_lists_truly_when_its_upstream_starts_from_an_older_snapshot():
    class Scripted(KubernetesSystem):
        def add_daemons(self):
            super().add_daemons()
            self.clients, self.processes[0].directory = [], self.directory / "primary"

        async def suffer(self):
            await trio.sleep(4)
            self.world.put(self.world.key("cluster", "shop", "newer"))
            await trio.sleep(0.1)
            with self.network.outage("cluster"):
                self.crash(self.processes[0])
                await trio.sleep(4)
                await Informer(self, None).list_at(self.processes[1], None)

    simulate(0, Scripted)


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


def watch_on_across_a_relist(monkeypatch):
    monkeypatch.setattr(_history.History, "check", lambda self, version: None)
    monkeypatch.setattr(_history.History, "_trim", lambda self: None)


def page_through_the_present(monkeypatch):
    monkeypatch.setattr(_history.History, "former", lambda self, version: {})


def never_warn(monkeypatch):
    monkeypatch.setattr("cachewatch.server.kubernetes._api._caveats", lambda held: [])


def overlook_a_missing_shard(monkeypatch):
    monkeypatch.setattr(CarriedSources, "_mark_missing", lambda self, source, shard: None)


def take_every_namespace(monkeypatch):
    monkeypatch.setattr("cachewatch.kubernetes._source.Shared.takes", lambda self, namespace: True)


def send_half_a_batch(monkeypatch):
    set_aside = ServedSource._set_aside
    monkeypatch.setattr(ServedSource, "is_whole", lambda self, model: True)
    monkeypatch.setattr(ServedSource, "_set_aside", lambda self, some: set_aside(self, some) or self._settle(None))


def watch_on_in_doubt(monkeypatch):
    monkeypatch.setattr(ServedSource, "doubt", lambda self, model, joining=False: None)


def record_no_gaps(monkeypatch):
    monkeypatch.setattr(_recorder, "_gap", lambda reason, gap=_recorder._gap: gap(""))


def call_everything_a_gap(monkeypatch):
    monkeypatch.setattr(_recorder, "_gap", lambda reason, gap=_recorder._gap: gap("in doubt"))


def take_no_note_of_a_resync(monkeypatch):
    monkeypatch.setattr(Scribe, "_write_contents", lambda self, time, contents: None)


def trim_what_still_stands(monkeypatch):
    entities = "SELECT partitions.id FROM partitions JOIN kinds ON kinds.id = kind WHERE record IS NOT NULL"
    monkeypatch.setattr(
        _file, "_TRIM", f"DELETE FROM changes WHERE id BETWEEN :trimmed AND :to AND part IN ({entities})"
    )


def follow_the_clock_back(monkeypatch):
    monkeypatch.setattr(
        _recorder.Recorder, "_stamp", lambda self: setattr(self, "_time", self._microseconds()) or self._time
    )


def date_a_resync_exactly(monkeypatch):
    put = _file.HistoryFile.put
    monkeypatch.setattr(_file.HistoryFile, "put", lambda *arguments: put(*arguments[:-1], None))


def write_secrets_down(monkeypatch):
    monkeypatch.setattr(
        Scribe,
        "_encode",
        lambda self, place, name, value, time: (raw := self._pack((place.table.kind.pack(value), None)), hash(raw)),
    )


#: Where the search for a seed begins, only to save time.
LATE_STARTS = {
    never_sweep: 8,
    miss_a_silent_connection: 37,
    sweep_bad_items: 16,
    page_through_the_present: 45,
    never_warn: 27,
    watch_on_in_doubt: 16,
    record_no_gaps: 7,
    trim_what_still_stands: 4,
    follow_the_clock_back: 35,
    date_a_resync_exactly: 5,
    write_secrets_down: 5,
}


@pytest.mark.parametrize(
    ("plant", "system", "promise"),
    [
        (sweep_half_a_snapshot, ControlSystem, "never evicts on doubt"),
        (open_the_gate_early, ControlSystem, "not ready is not absent"),
        (never_sweep, ControlSystem, "converges"),
        (miss_a_silent_connection, ControlSystem, "stale says so"),
        (retry_at_once, ControlSystem, "never hammers"),
        (sweep_bad_items, ControlSystem, "one bad item is one bad item"),
        (drop_what_a_slow_reader_misses, ControlSystem, "no noise, no gaps"),
        (take_undecodable_for_absent, ControlSystem, "can't know is never no"),
        (reveal_everything, ControlSystem, "secrets stay in"),
        (watch_on_across_a_relist, KubernetesSystem, "a watch has every event once"),
        (page_through_the_present, KubernetesSystem, "a list is the cluster at its version"),
        (never_warn, KubernetesSystem, "stale says so"),
        (overlook_a_missing_shard, ShardedSystem, "not ready is not absent"),
        (take_every_namespace, ShardedSystem, "a shard answers for its share"),
        (send_half_a_batch, JujuSystem, "a watcher gets whole batches"),
        (watch_on_in_doubt, JujuSystem, "a watcher gets no stale data"),
        (record_no_gaps, JujuSystem, "history says when it was not looking"),
        (call_everything_a_gap, JujuSystem, "history keeps what it can"),
        (take_no_note_of_a_resync, KubernetesSystem, "the past is what a reader saw"),
        (trim_what_still_stands, JujuSystem, "the past is what a reader saw"),
        (follow_the_clock_back, JujuSystem, "history is in order"),
        (date_a_resync_exactly, JujuSystem, "history dates a change truly"),
        (write_secrets_down, ControlSystem, "secrets stay in"),
    ],
)
def test_it_catches_a_planted_fault(monkeypatch, plant, system, promise):
    def broken_promises():
        for seed in range(LATE_STARTS.get(plant, 0), 250):
            try:
                simulate(seed, system)
            except* Broken as group:
                found = [str(error).partition(":")[0] for error in leaves(group)]
            else:
                continue
            yield from found

    plant(monkeypatch)
    assert promise in broken_promises()
