import itertools
from collections import Counter

import pytest
import trio

import cachewatch
from cachewatch import ConfigError
from cachewatch.cache import Forget, Patch, Put
from cachewatch.control import Control, open_control
from cachewatch.store import Unavailable
from tests.support.control.jobs import LEASE, Link, moment, open_world
from tests.support.hosts import KINDS, Host, upstream

UP, DOWN = Host(role="web"), Host(role="down")


class Pager(Control):
    def __init__(self, pages=None, takes=0, **trigger):
        super().__init__()
        self.pages = [] if pages is None else pages
        self.trigger("host", **{"where": "role=down", "action": "page", **trigger})

        @self.handler("page")
        async def page(job, context):
            self.pages.append(job.input)
            await trio.sleep(takes)


def lab(value=UP, **options):
    source = upstream(**options)
    source.put("host", "a", value)
    return source


async def become(source, *values, every=1):
    for value in values:
        source.put("host", "a", value)
        await trio.sleep(every)


class Fed(cachewatch.Source):
    """Its feeds do what a test tells them through their sinks."""

    kinds = KINDS

    def __init__(self, polled=False):
        super().__init__("lab", idle_timeout="1d")
        self.main, self.overlay = Handed("main", None, polled), Handed("overlay", (), False)

    def feeds(self):
        return [self.main, self.overlay]


class Handed(cachewatch.Feed):
    def __init__(self, name, kinds, polled):
        self.name, self.kinds, self.polled = name, kinds, polled

    async def watch(self, sink):
        self.sink = sink
        await sink.snapshot([] if self.kinds == () else [Put("host", "a", UP)])
        await trio.sleep_forever()


async def test_it_fires_once_for_each_time_that_an_entity_starts_to_match(autojump_clock, world):
    await world.start(pager := Pager(), source := lab())
    await become(source, DOWN, Host(role="down", load=1), UP, Host(role="down", load=2))
    assert [page["value"]["load"] for page in pager.pages] == [0, 2]
    source.remove("host", "a")
    await moment()
    assert await world.store.list("occurrence") == []


async def test_a_job_gets_the_entity_with_its_secrets_redacted(autojump_clock, world):
    source = lab(Host(role="down", config={"password": "hunter2", "colour": "red"}), reveal=["colour"])
    await world.start(pager := Pager(), source)
    await world.start(guesser := Pager(where="config.password=hunter2"), lab(Host(config={"password": "hunter2"})))
    await moment()
    [page] = pager.pages + guesser.pages
    assert page["value"]["config"] == {"password": "<redacted>", "colour": "red"}
    assert {**page, "value": 0} == {
        "source": "lab",
        "kind": "host",
        "scope": "",
        "scope_name": "",
        "name": "a",
        "value": 0,
    }


async def test_an_entity_too_large_for_a_job_still_gets_one(autojump_clock, world):
    await world.start(pager := Pager(), lab(Host(role="down", labels={"a": "x" * 300_000})))
    await moment()
    assert [(page["name"], page["value"]) for page in pager.pages] == [("a", None)]


async def test_a_new_occurrence_during_a_run_is_not_missed(autojump_clock, world):
    await world.start(pager := Pager(takes=60), source := lab())
    await become(source, DOWN, UP, DOWN, UP, DOWN)
    assert len(pager.pages) == 1
    await trio.sleep(300)
    assert len(pager.pages) == 2


async def test_a_match_must_last_without_a_break(autojump_clock, world):
    await world.start(pager := Pager(for_="1m"), source := lab())
    await become(source, DOWN, UP, DOWN, every=59)
    assert pager.pages == []
    await trio.sleep(2)
    assert len(pager.pages) == 1


@pytest.mark.parametrize(("meanwhile", "pages"), [(DOWN, 1), (UP, 0)])
async def test_nothing_fires_on_stale_data(autojump_clock, world, meanwhile, pages):
    await world.start(pager := Pager(for_=10), source := lab(DOWN))
    with source.outage():
        await become(source, meanwhile, every=200)
        assert pager.pages == []
    await trio.sleep(5)
    assert len(pager.pages) == pages


async def test_half_a_batch_or_snapshot_counts_for_nothing(autojump_clock, world):
    await world.start(pager := Pager(), source := Fed())
    await trio.sleep(1)  # until its own first snapshot has returned
    await source.main.sink.send(
        [Put("host", "a", DOWN), *(Put("host", str(n), UP) for n in range(5000)), Put("host", "a", UP)]
    )
    await source.main.sink.begin_snapshot()
    await source.main.sink.send([Put("host", "a", DOWN)])
    await trio.sleep(5)
    assert pager.pages == []
    await source.main.sink.end_snapshot()
    await trio.sleep(5)
    assert len(pager.pages) == 1


async def test_only_a_poll_shows_that_a_match_has_lasted(autojump_clock, world):
    await world.start(pager := Pager(for_=10), source := Fed(polled=True))
    await trio.sleep(1)  # until its own first snapshot has returned
    for pages in (0, 1):
        await source.main.sink.snapshot([Put("host", "a", DOWN)])
        await trio.sleep(20)
        assert len(pager.pages) == pages


async def test_neither_a_resync_nor_a_forgotten_or_undecodable_entity_fires_again(autojump_clock, world):
    await world.start(pager := Pager(), source := lab(DOWN))
    for disturb in (source.fail, lambda: source.send([Forget("host", "a")]), lambda: source.corrupt("host", "a")):
        await trio.sleep(2)
        disturb()
        await trio.sleep(2)
        await become(source, DOWN)
    assert len(pager.pages) == 1


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize(
    ("afterwards", "pages"), [([DOWN], 1), ([None, DOWN], 1), ([UP, DOWN], 2), ([Host(role="down", uid=2)], 2)]
)
async def test_a_restart_fires_only_for_what_is_new(autojump_clock, world, crashes, afterwards, pages):
    link = await world.start(first := Pager(), lab(DOWN))
    await moment()
    link.freeze() if crashes else await world.stop(first)
    source = lab(afterwards[0] or UP)
    if afterwards[0] is None:
        source.corrupt("host", "a")
    await world.start(Pager(first.pages), source)
    await moment()
    await become(source, *afterwards[1:])
    await trio.sleep(3 * LEASE)
    assert len(first.pages) == pages


async def test_a_restart_waits_for_facts_that_come_later_than_the_entities(autojump_clock, world):
    pages = []
    for _ in range(2):
        await world.start(pager := Pager(pages), source := Fed())
        await trio.sleep(20)
        await source.overlay.sink.send([Patch("host", "a", lambda value: DOWN)])
        await trio.sleep(300)
        await world.stop(pager)
    assert len(pages) == 1


async def test_a_second_daemon_that_lags_fires_nothing_again_and_takes_over(autojump_clock, world):
    await world.start(first := Pager(), ahead := lab())
    await moment()
    await world.start(Pager(first.pages), behind := lab())
    for source, value in [(ahead, DOWN), (ahead, UP), (behind, DOWN), (ahead, DOWN), (behind, UP), (behind, DOWN)]:
        await become(source, value, every=5)
    assert len(first.pages) == 2
    with ahead.outage():
        await trio.sleep(3 * LEASE)
        assert len(first.pages) == 2
        await become(behind, UP, DOWN)
        assert len(first.pages) == 3


@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.slow
async def test_a_crash_or_pause_after_any_write_makes_exactly_one_job(autojump_clock, returns):
    for point in itertools.count(1):
        async with open_world() as world:
            link = Link(world.store)
            link.freezes_after = point
            await world.start(Pager(), lab(DOWN), link=link)
            await moment()
            crashed, link.freezes_after = link.frozen.is_set(), None
            await world.start(other := Pager(), lab(DOWN))
            await trio.sleep(4 * LEASE)
            if returns:
                link.thaw()
                await trio.sleep(4 * LEASE)
            assert [job.state for job in await other.jobs.history()] == ["success"], point
            assert await world.store.list("job") == [], point
        if not crashed:
            break
    assert point > 9


async def test_an_occurrence_outlasts_a_store_that_refuses_for_a_moment(autojump_clock, world):
    def refuse_jobs(record):
        if record.kind == "job":
            raise Unavailable("locked")

    link = await world.start(pager := Pager(), source := lab())
    link.before_write = refuse_jobs
    await become(source, DOWN, UP)
    link.before_write = lambda record: None
    await trio.sleep(10)
    assert (len(pager.pages), await world.store.list("occurrence")) == (1, [])


async def test_every_entity_of_a_storm_gets_its_job(autojump_clock, world, monkeypatch):
    monkeypatch.setattr("cachewatch.control._matches.SLICE", 40)
    await world.start(pager := Pager(), source := lab())
    for number in range(150):
        source.put("host", str(number), DOWN)
    await trio.sleep(5)
    assert Counter(page["name"] for page in pager.pages) == Counter(map(str, range(150)))


async def test_a_filter_that_can_never_match_is_reported(autojump_clock, world, caplog):
    await world.start(Pager(where="rol=down"), lab())
    await moment()
    assert 'did you mean "role"' in caplog.text


async def test_a_trigger_needs_a_known_action_and_a_valid_filter(autojump_clock, world):
    with pytest.raises(ConfigError, match="where"):
        Pager(where="role")
    with pytest.raises(ConfigError, match='did you mean "page"'):
        async with open_control(Pager(action="pgae"), store=world.store):
            pass


def test_the_kind_may_be_a_class():
    control = Control()
    control.trigger(Host, action="repair")
    with pytest.raises(ConfigError, match="there is such a trigger already"):
        control.trigger(Host, action="repair")
