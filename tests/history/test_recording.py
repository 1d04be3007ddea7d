"""What goes into the history file, and what stays out of it."""

import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, closing, suppress
from datetime import UTC, datetime

import attrs
import pytest
import trio
from prometheus_client import CollectorRegistry

import cachewatch
from cachewatch import ConfigError, History, Kind, Put, Source, juju
from cachewatch.cache import Forget
from cachewatch.history import _file, _recorder
from cachewatch.history._format import FEEDS, GAPS, KINDS, REMOVED, last_change, open_to_read, state_of
from cachewatch.juju import make_kinds
from cachewatch.reading import engine_of
from cachewatch.tasks import WALL_CLOCK, wall_clock
from cachewatch.testing import ScriptedSource
from tests.support.history_file import changes, extent, is_live, news, state
from tests.support.link import MemoryLink, publishing


@attrs.frozen
class Account:
    user: str
    password: str


class Accounts(Kind):
    def redact(self, value, hide):
        return attrs.evolve(value, password=hide("password", value.password))


def scripted(name="shop", **items):
    source = ScriptedSource(name, [Kind("item", dict), Kind("lease", dict), Accounts("account", Account)])
    for key, number in items.items():
        source.put("item", key, {"n": number})
    return source


@asynccontextmanager
async def recording(directory, *sources, warm=False, registry=None, **settings):
    history = History(directory=directory, **settings)
    options = {"state_dir": directory if warm else None, "registry": registry}
    async with cachewatch.open_cache(*sources, history=history, **options) as cache:
        await trio.sleep(1)
        yield cache
        await trio.sleep(1)
    await trio.sleep(10)


async def run(directory, *sources, **settings):
    async with recording(directory, *sources, **settings):
        pass


async def written(cache):
    """A moment at which all that was sent has been applied, once it is on disk."""
    await trio.sleep(1)
    history = engine_of(cache).history
    history.flush(30)
    moment = history.now()
    await trio.sleep(1)
    return moment


async def test_each_change_is_kept_with_its_time(tmp_path, autojump_clock):
    source, now = scripted(a=1, b=1), wall_clock()
    async with cachewatch.open_cache(source, state_dir=tmp_path, history=True):
        await trio.sleep(5)
        then = now()
        source.put("item", "a", {"n": 2})
        source.remove("item", "b")
        source.put("item", "c", {"n": 2**70})
        source.send([Forget("item", "a")])
        await trio.sleep(5)
    assert [(c.type, c.name, c.value, c.after) for c in changes(tmp_path)] == [
        ("added", "a", {"n": 1}, 0),
        ("added", "b", {"n": 1}, 0),
        ("updated", "a", {"n": 2}, None),
        ("removed", "b", None, None),
        ("added", "c", {"n": 2**70}, None),
        ("forgotten", "a", None, None),
    ]
    assert {c.time for c in changes(tmp_path)[2:]} == {then}
    assert state(tmp_path, then - 1, "item") == {"a": {"n": 1}, "b": {"n": 1}}
    assert (tmp_path / "history.db").stat().st_mode & 0o777 == 0o600


async def test_what_a_resync_finds_happened_between_two_times(tmp_path, autojump_clock):
    source, now = scripted(a=1, b=1, c=1), wall_clock()
    async with recording(tmp_path, source):
        lost = now()
        with source.outage():
            source.put("item", "a", {"n": 2})
            source.remove("item", "b")
            await trio.sleep(20)
        await trio.sleep(100)
    assert sorted(news(tmp_path)) == [("removed", "b"), ("updated", "a")]
    assert all(c.after == lost and c.time >= lost + 20 for c in changes(tmp_path)[3:])
    assert [is_live(tmp_path, lost + seconds) for seconds in (-0.5, 10, 119)] == [True, False, True]


@pytest.mark.parametrize("warm", [False, True])
async def test_a_restart_that_finds_nothing_new_records_only_its_gap(tmp_path, autojump_clock, warm):
    def source(value):
        made = scripted()
        made.put("item", "a", value)
        made.put("account", "root", Account("root", "hunter2"))
        return made

    await run(tmp_path, source({"x": 1, "y": 2}), warm=warm)
    stopped = extent(tmp_path)[1]
    await run(tmp_path, source({"y": 2, "x": 1}), warm=warm)
    assert news(tmp_path) == []
    assert [is_live(tmp_path, time) for time in (stopped, stopped + 5, extent(tmp_path)[1])] == [True, False, True]


@pytest.mark.parametrize("warm", [False, True])
async def test_what_vanished_while_down_goes_once_its_feed_has_synced(tmp_path, autojump_clock, warm):
    await run(tmp_path, scripted(a=1, b=1, c=1), warm=warm)
    stopped = extent(tmp_path)[1]
    source = scripted(a=1)
    with source.outage():
        await run(tmp_path, source, warm=warm)
    assert news(tmp_path) == []
    assert state(tmp_path, extent(tmp_path)[1], FEEDS)["main"]["frame"]["readable"]
    source.corrupt("item", "c")
    await run(tmp_path, source, warm=warm)
    assert news(tmp_path) == [("removed", "b")]
    assert changes(tmp_path)[-1].after == stopped
    assert state(tmp_path, extent(tmp_path)[1], FEEDS)["main"]["frame"]["undecodable"] == [["item", "", "c"]]


class Resuming(Source):
    """As an API server does, it replays what came after the version that it is given."""

    kinds = (Kind("item", dict),)

    def __init__(self, latest):
        super().__init__("shop")
        self.latest = latest

    async def watch(self, sink):
        if sink.version is None:
            await sink.snapshot([Put("item", "a", {"n": self.latest})], version=str(self.latest))
        else:
            start = int(sink.version)
            await sink.resume()
            for number in range(start + 1, self.latest + 1):
                await sink.send([Put("item", "a", {"n": number})], version=str(number))
        await trio.sleep_forever()


async def test_a_snapshot_older_than_history_is_no_rollback(tmp_path, autojump_clock):
    await run(tmp_path, Resuming(1), warm=True)
    older = (tmp_path / "shop.snapshot").read_bytes()
    await run(tmp_path, Resuming(3), warm=True)
    (tmp_path / "shop.snapshot").write_bytes(older)
    await run(tmp_path, Resuming(3), warm=True)
    assert [change.value["n"] for change in changes(tmp_path)] == [1, 3]


async def test_what_goes_out_of_sight_is_forgotten_and_not_removed(tmp_path, autojump_clock):
    await run(tmp_path, scripted("one", a=1), scripted("two", b=1))
    narrowed = scripted("one")
    narrowed.identity = lambda: "other settings"
    await run(tmp_path, narrowed)
    assert sorted(news(tmp_path)) == [("forgotten", "a"), ("forgotten", "b")]


async def test_another_object_under_an_old_name_is_no_update(tmp_path, autojump_clock):
    class Identified(Kind):
        def identity(self, value):
            return value["uid"]

    for uid in (1, 2):
        source = ScriptedSource("shop", [Identified("item", dict)])
        source.put("item", "a", {"uid": uid})
        await run(tmp_path, source)
    assert news(tmp_path) == [("removed", "a"), ("added", "a")]


async def test_half_a_batch_is_never_live(tmp_path, autojump_clock):
    source, other, now = scripted(), scripted("other"), wall_clock()

    def others_come_between(changed):
        autojump_clock.jump(0.5)
        other.put("lease", "l", {"at": now()})

    async with recording(tmp_path, source, other) as cache:
        began = now()
        with engine_of(cache).listen(changed=lambda c: c[0].key.kind == "item" and others_come_between(c)):
            source.send([Put("item", str(number), {}) for number in range(12_000)])
            await trio.sleep(10)
    seen = {
        (len(state(tmp_path, began + n / 2 + 0.1, "item")), is_live(tmp_path, began + n / 2 + 0.1)) for n in range(18)
    }
    assert {count for count, live in seen if live} == {12_000}
    assert any(0 < count < 12_000 for count, _ in seen)


@pytest.mark.parametrize(
    ("path", "noise"),
    [
        ("beat", lambda n: {"beat": n}),
        ("item:conditions.at", lambda n: {"conditions": [{"at": n}]}),
        ("conditions[?(@.type=='Beat')]", lambda n: {"conditions": [{"type": "Beat", "at": n}]}),
        ("notes.example.com/beat", lambda n: {"notes": {"example.com/beat": n}}),
    ],
)
async def test_kinds_and_ignore_keep_out_noise(tmp_path, autojump_clock, path, noise):
    source, settings = scripted(), {"kinds": ["!lease"], "ignore": [path]}
    source.put("item", "a", {"n": 1, **noise(0)})
    async with recording(tmp_path, source, **settings):
        for beat, number in enumerate([1, 1, 2, 2]):
            source.put("lease", "l", {"beat": beat})
            source.put("item", "a", {"n": number, **noise(beat)})
            await trio.sleep(1)
    await run(tmp_path, source, **settings)
    assert [(c.name, c.value["n"]) for c in changes(tmp_path)] == [("a", 1), ("a", 2)]
    kinds = state(tmp_path, extent(tmp_path)[1], KINDS)
    assert (kinds["lease"]["kept"], kinds["item"]["ignored"]) == (False, [path.removeprefix("item:")])


async def test_a_secret_is_known_only_to_have_changed(tmp_path, autojump_clock):
    for place in ("here", "there"):
        for password in ("hunter2", "hunter3"):
            source = scripted()
            source.put("account", "root", Account("root", password))
            await run(tmp_path / place, source)
    both = changes(tmp_path / "here") + changes(tmp_path / "there")
    assert [change.value for change in both] == [{"user": "root", "password": "<redacted>"}] * 4
    assert len({change.fingerprints["password"][-12:] for change in both}) == 4
    assert (tmp_path / "here/history.key").read_bytes() not in (tmp_path / "here/history.db").read_bytes()


async def test_an_entity_that_cannot_be_stored_is_unknown_and_stops_nothing(tmp_path, autojump_clock):
    source = scripted(a=1)
    async with recording(tmp_path, source) as cache:
        source.put("item", "\udc80", {})
        source.put("item", "b", {})
        during = await written(cache)
        source.remove("item", "\udc80")
        later = await written(cache)
    assert state(tmp_path, during, "item").keys() == {"a", "b"}
    bad = [[f["frame"].get("undecodable") for f in state(tmp_path, t, FEEDS).values()] for t in (during, later)]
    assert [list(filter(None, each)) for each in bad] == [[[["item", "", "\\udc80"]]], []]


@pytest.mark.parametrize("limit", [{"retention": "30s"}, {"max_size": "1MiB"}])
async def test_limits_hold_and_every_retained_moment_is_right(tmp_path, autojump_clock, limit):
    source, chance, held, saw = scripted(), random.Random(1), {}, {}
    source.put("item", "still", held.setdefault("still", {"text": "never changes"}))
    async with recording(tmp_path, source, **limit) as cache:
        for step in range(60):
            for _ in range(60):
                name = str(chance.randrange(step, step + 60))
                if chance.random() < 0.3:
                    held.pop(name, None)
                    source.remove("item", name, name[:-1])
                else:
                    held[name] = {"text": chance.randbytes(500).hex()}
                    source.put("item", name, held[name], name[:-1])
            saw[await written(cache)] = dict(held)
            size = sum(path.stat().st_size for path in tmp_path.iterdir())
            assert size <= 2**20 or "max_size" not in limit
    begins, seen = extent(tmp_path)
    retained = [moment for moment in saw if moment >= begins]
    assert 5 < len(retained) < 50
    assert all(state(tmp_path, moment, "item") == saw[moment] and is_live(tmp_path, moment) for moment in retained)
    assert changes(tmp_path)[0].time >= begins - 2
    assert "retention" not in limit or begins == pytest.approx(seen - 30, abs=0.01)
    with closing(sqlite3.connect(tmp_path / "history.db")) as db:
        uses = dict(db.execute("SELECT dictionary, count(*) FROM changes WHERE value IS NOT NULL GROUP BY 1"))
        assert uses == dict(db.execute("SELECT id, uses FROM dictionaries WHERE uses"))
        assert not db.execute("SELECT * FROM lives WHERE born NOT IN (SELECT life FROM changes)").fetchall()


async def test_a_full_file_is_a_gap_that_health_and_metrics_tell(tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(_recorder, "RETRY_DELAY", 0)
    source, registry = scripted(a=1, b=1), CollectorRegistry()
    async with recording(tmp_path, source, registry=registry, max_size="1MiB") as cache:
        await written(cache)
        source.put("item", "huge", {"text": random.Random(1).randbytes(1_200_000).hex()})
        source.put("item", "a", {"n": 2})
        during = await written(cache)
        assert cache.get("item", "a") == {"n": 2}
        assert cache.readiness()
        assert "[!]history: not recording: cannot write history.db: the disk is full" in cache.readiness().lines[-1]
        assert registry.get_sample_value("cachewatch_history_recording") == 0
        source.remove("item", "huge")
        source.remove("item", "b")
        await written(cache)
        later = await written(cache)
        assert len(cache.readiness().lines) == registry.get_sample_value("cachewatch_history_recording") == 1
        assert registry.get_sample_value("cachewatch_history_gaps_total") == 1
    assert (is_live(tmp_path, during), is_live(tmp_path, later)) == (False, True)
    assert state(tmp_path, later, "item") == {"a": {"n": 2}}


async def test_a_stuck_disk_holds_up_nothing_and_history_catches_up(tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(_recorder, "MAX_QUEUED", 200_000)
    source, stuck, moving, commit = scripted(a=0, b=0), threading.Event(), threading.Event(), _file.HistoryFile.commit

    def slowly(*arguments):
        stuck.set()
        moving.wait()
        commit(*arguments)

    async with recording(tmp_path, source) as cache:
        history, saw = engine_of(cache).history, {}
        monkeypatch.setattr(_file.HistoryFile, "commit", slowly)
        assert stuck.wait(30)
        for number in range(1, 1000):
            source.put("item", "a", {"n": number})
            await trio.sleep(0.5)
            saw[history.now()] = cache.get("item", "a")
            await trio.sleep(0.5)
        source.remove("item", "b")
        await trio.sleep(1)
        assert "faster than the disk" in cache.readiness().lines[-1]
        assert history._queued < 300_000
        moving.set()
        await written(cache)
        await written(cache)
        later = await written(cache)
    live = [moment for moment in list(saw)[::20] if is_live(tmp_path, moment)]
    assert 0 < len(live) < 25
    assert all(state(tmp_path, moment, "item")["a"] == saw[moment] for moment in live)
    assert is_live(tmp_path, later)
    assert state(tmp_path, later, "item") == {"a": {"n": 999}}
    assert all(live[-1] < change.after < change.time for change in changes(tmp_path)[-2:])


_COUNTER = """
import sys, time, trio, cachewatch
from cachewatch.testing import ScriptedSource

async def main():
    source = ScriptedSource("shop", [cachewatch.Kind("item", dict)])
    async with cachewatch.open_cache(source, history=cachewatch.History(directory=sys.argv[1])) as cache:
        await cache.ready()
        cachewatch.reading.engine_of(cache).history.flush(30)
        print(flush=True)
        for number in range(10**6):
            source.put("item", "a", {"n": number})
            await trio.sleep(0.01)

trio.run(main)
"""


def test_after_sigkill_the_unwritten_rest_is_a_gap(tmp_path):
    with subprocess.Popen([sys.executable, "-c", _COUNTER, tmp_path], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            while len(changes(tmp_path)) < 5:  # no one asks for these to be written
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    killed = time.time()

    async def restart():
        async with cachewatch.open_cache(scripted(a=-1), history=History(directory=tmp_path)) as cache:
            await cache.ready()

    trio.run(restart)
    *before, found = changes(tmp_path)
    assert is_live(tmp_path, before[-1].time)
    assert not is_live(tmp_path, killed)
    assert before[-1].time <= found.after < killed < found.time


async def test_a_clock_that_jumps_back_reorders_nothing(tmp_path, autojump_clock):
    source, now, error = scripted(a=0), wall_clock(), [0]
    WALL_CLOCK.set(lambda: now() + error[0])
    async with recording(tmp_path, source) as cache:
        for number, error[0] in enumerate([0, -3600, -7200], 1):
            source.put("item", "a", {"n": number})
            await trio.sleep(1)
        assert "the clock is" in cache.readiness().lines[-1]
    await run(tmp_path, scripted(a=4))
    times = [change.time for change in changes(tmp_path)]
    assert times == sorted(set(times))
    assert [state(tmp_path, moment, "item")["a"]["n"] for moment in times] == [0, 1, 2, 3, 4]


async def test_a_clock_that_jumps_ahead_is_a_gap_and_wipes_nothing(tmp_path, autojump_clock, monkeypatch):
    now, real, error = wall_clock(), time.time, [0]
    WALL_CLOCK.set(lambda: now() + error[0])
    monkeypatch.setattr(time, "time", lambda: real() + error[0])
    async with recording(tmp_path, scripted(a=0)) as cache:
        before = await written(cache)
        with engine_of(cache).state.lock:
            error[0] = 10**8
        later = await written(cache)
    assert extent(tmp_path)[0] < before
    assert [is_live(tmp_path, moment) for moment in (before, before + 1000, later)] == [True, False, True]
    assert "clock jumped" in state(tmp_path, before + 1000, GAPS)[""]["reason"]


async def test_a_change_to_a_unit_costs_at_most_a_fifth_of_its_json(tmp_path, autojump_clock):
    kinds, chance, json = make_kinds(), random.Random(1), 0
    source, [kind] = ScriptedSource("prod", kinds), [kind for kind in kinds if kind.name == "unit"]
    async with recording(tmp_path, source) as cache:
        for _ in range(20):
            for number in range(500):
                since = datetime.fromtimestamp(1.7e9 + chance.random() * 1e6, UTC)
                status = juju.Status(current=chance.choice(["active", "waiting"]), since=since)
                where = {"model_uuid": "m", "machine_id": str(number), "public_address": f"10.0.{number % 7}.{number}"}
                unit = juju.Unit(name=f"web/{number}", application="web", workload_status=status, **where)
                source.put("unit", unit.name, unit, "m")
                json += len(kind.to_json(unit))
            await written(cache)
    assert len(changes(tmp_path)) == 10_000
    assert (tmp_path / "history.db").stat().st_size <= json / 5


def test_churn_at_other_times_does_not_slow_the_look_up_of_a_moment(tmp_path):
    def steps(count):
        path, taken = tmp_path / str(count), []
        with closing(_file.HistoryFile(path, 2**30, 0)) as file:
            assert not list(file.load())
            part = file.partition(("cluster", "pods", "shop"))
            for number in range(count):
                file.put(part, str(number), b"a Pod", 0, number, None)
                file.remove(part, str(number - 100), REMOVED, number, None)
            file.commit()
        with closing(open_to_read(path)) as db:
            db.set_progress_handler(lambda: taken.append(1), 100)
            found = state_of(db, part.id, last_change(db, count // 2))
        assert sorted(int(name) for name, _, _ in found) == list(range(count // 2 - 99, count // 2 + 1))
        return len(taken)

    assert steps(20_000) <= 1.1 * steps(2_000)


def _newer(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")


def _foreign(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE recipes (name)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_newer, "it has format 2, and this release reads format 1"),
        (_foreign, "it is not a cachewatch history"),
        (lambda path: path.write_text("not a database\n" * 100), "it is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "it is damaged"),
        (lambda path: path.write_bytes((data := path.read_bytes())[:16384] + b"x" * (len(data) - 16384)), "damaged"),
    ],
)
async def test_a_file_that_cannot_be_read_is_refused_and_left_alone(tmp_path, autojump_clock, spoil, cause):
    await run(tmp_path, scripted(a=1))
    spoil(path := tmp_path / "history.db")
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=cause):
        await run(tmp_path, scripted(a=2))
    assert path.read_bytes() == before
    shutil.move(path, tmp_path / "aside")
    await run(tmp_path, scripted(a=2))
    assert len(changes(tmp_path)) == 1


async def test_two_caches_cannot_share_a_file(tmp_path, autojump_clock):
    async with recording(tmp_path, scripted()):
        with pytest.raises(ConfigError, match="another cachewatch"):
            await run(tmp_path, scripted())


@pytest.mark.parametrize(("history", "cause"), [(True, "needs a place"), ("yes", "expected True, False or a History")])
async def test_history_needs_settings_and_a_place(history, cause):
    with pytest.raises(ConfigError, match=cause):
        async with cachewatch.open_cache(scripted(), history=history):
            pass


@pytest.mark.parametrize(
    "settings", [{"retention": "0s"}, {"max_size": "10kB"}, {"kinds": [""]}, {"ignore": ["a["]}, {"ignore": ["..a"]}]
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        History(**settings)


@pytest.mark.parametrize("rows", [1, 2, 3])
async def test_a_first_moment_that_is_half_written_does_not_read_as_empty(tmp_path, autojump_clock, monkeypatch, rows):
    def commit_once(*arguments):
        if not commits:
            raise OSError("no space left")
        commits.pop()(*arguments)

    commits = [_file.HistoryFile.commit]
    monkeypatch.setattr(_file, "_ROWS", rows)
    monkeypatch.setattr(_file, "_MOST_RAW", 1)
    monkeypatch.setattr(_file.HistoryFile, "commit", commit_once)
    async with recording(tmp_path, scripted(a=1), scripted("other")) as cache:
        for source in (None, "shop", "other"):
            with suppress(cachewatch.NotReady, cachewatch.BadQuery):
                found = cache.at("now").list("item", source=source)
                assert found.stale or found.incomplete, (source, found)


async def test_a_replica_knows_the_classes_of_its_past_while_its_upstream_is_down(tmp_path, autojump_clock):
    link = MemoryLink(classes=[Accounts("account", Account)])
    (source := scripted()).put("account", "ann", Account("ann", "hunter2"))
    async with publishing(source, links=[link]), recording(tmp_path, link) as cache:
        then = datetime.fromtimestamp(await written(cache), UTC)
    async with recording(tmp_path, link) as cache:
        assert cache.at(then).list(Account) == [Account("ann", "<redacted>")]


async def test_one_that_was_undecodable_at_a_restart_is_seen_to_go(tmp_path, autojump_clock):
    await run(tmp_path, source := scripted(a=1, b=1))
    source.corrupt("item", "a")
    async with recording(tmp_path, source) as cache:
        spared = await written(cache)
        source.remove("item", "a")
        gone = await written(cache)
    assert (set(state(tmp_path, spared, "item")), set(state(tmp_path, gone, "item"))) == ({"a", "b"}, {"b"})


async def test_a_clock_that_is_far_ahead_at_a_start_wipes_nothing(tmp_path, autojump_clock):
    await run(tmp_path, scripted(a=1))
    begins, now = extent(tmp_path)[0], wall_clock()
    WALL_CLOCK.set(lambda: now() + 10**8)
    await run(tmp_path, scripted(a=2))
    assert (extent(tmp_path)[0], len(changes(tmp_path))) == (begins, 2)


@pytest.mark.parametrize("kept", ["state_dir", "history"])
async def test_a_replica_takes_no_restart_of_its_primary_for_a_change_of_secrets(tmp_path, autojump_clock, kept):
    link, source, place = MemoryLink(), scripted(), tmp_path / "primary"
    options = {kept: History(directory=place) if kept == "history" else place}
    counts = []
    for password in ("hunter2", "hunter2", "hunter3"):
        source.put("account", "ann", Account("ann", password))
        async with publishing(source, links=[link], **options):
            await trio.sleep(1)
            await run(tmp_path, link)
        counts.append(len(changes(tmp_path)))
    assert counts == [1, 1, 2]
