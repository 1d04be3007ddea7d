"""Promise 11: what the cache can't know is never taken for a no."""

import contextlib
import itertools
import random
from types import SimpleNamespace

import pytest
import trio

from cachewatch import BadQuery, Coverage, Expression, Kind, NotReady, WaitTimeout, all_of, any_of, gone, open_cache
from cachewatch.cache import Query, read_page
from cachewatch.reading import Steady, Watch, engine_of
from cachewatch.tasks import WALL_CLOCK
from cachewatch.testing import ScriptedSource
from tests.support.hosts import KINDS, Host, HostKind, drain, names, settle, story, upstream
from tests.support.link import MemoryLink, publishing


class Foggy(HostKind):
    def unknown_field(self, value, path):
        return "its role is not reported" if path == ("role",) and value.role == "?" else None


def foggy(coverage=None):
    source = ScriptedSource("lab", [Foggy("host", Host, indexes={"role": "role"})])
    source.coverage = coverage or Coverage()
    return source


async def passes(cache, condition):
    with contextlib.suppress(WaitTimeout, BadQuery):
        return bool(await cache.wait_for(condition, timeout=0))
    return False


QUESTIONS = [
    (all_of(Host, "role=web"), lambda roles: set(roles) == {"web"}),
    (all_of(Host, "role!=db"), lambda roles: set(roles) == {"web"}),
    (any_of(Host, "role!=web"), lambda roles: "db" in roles),
    (gone(Host), lambda roles: not roles),
    (gone(Host, where="role=db"), lambda roles: "db" not in roles),
    (gone(Host, index={"role": "db"}), lambda roles: "db" not in roles),
    (lambda reader: not reader.list(Host, where="role=db"), lambda roles: "db" not in roles),
    (lambda reader: "db" not in reader.count(Host, by="role"), lambda roles: "db" not in roles),
    (lambda reader: not any_of(Host, "role=db")(reader), lambda roles: "db" not in roles),
]
MAY_BE = {"web": ["web"], "db": ["db"], "?": ["web", "db"], "bad": ["web", "db", None]}


@pytest.mark.parametrize("seed", range(40))
async def test_a_wait_succeeds_only_if_it_holds_however_the_unknown_is_filled_in(seed, autojump_clock):
    chance = random.Random(seed)
    narrowed = chance.random() < 0.2
    source = foggy(Coverage(labels="seen=yes") if narrowed else None)
    hosts = chance.choices(["web", "web", "web", "db", "?", "bad"], k=chance.randrange(4))
    async with open_cache(source) as cache:
        await cache.ready()
        for name, role in zip("abc", hosts, strict=False):
            if role != "bad" or chance.random() < 0.5:
                source.put("host", name, Host(role="web" if role == "bad" else role))
            if role == "bad":
                source.corrupt("host", name)
        await settle()
        parts = [MAY_BE[role] for role in hosts + ["bad"] * narrowed]
        worlds = [list(filter(None, roles)) for roles in itertools.product(*parts)]
        for number, (condition, holds) in enumerate(QUESTIONS):
            passed = await passes(cache, condition)
            assert not passed or all(map(holds, worlds)), (number, hosts)
            assert len(worlds) > 1 or passed == holds(worlds[0]), (number, hosts)


async def test_what_is_left_out_is_refused_or_said(autojump_clock):
    source = foggy(Coverage(scopes=("shop*",), labels="app in (a,b)", fields=("labels", "load")))
    source.put("host", "a", Host(labels={"app": "a"}), "shop")
    source.corrupt("host", "b", "shop")
    async with open_cache(source) as cache:
        await cache.ready()
        with pytest.raises(BadQuery, match=r'"bank" is not watched.*only in shop\*'):
            cache.list(Host, scope="bank", fresh=True)
        with pytest.raises(NotReady, match="could not be decoded"):
            cache.get(Host, "b", scope="shop")
        found = cache.list(Host, scope="shop", where="role=web")
        assert found == [] and "lab has only host with the labels app in (a,b)" in found.narrowed
        assert found.incomplete[1] == "host a in shop: lab keeps only its labels, load"
        assert await passes(cache, gone(Host, scope="shop2", labels="app=b"))
        with pytest.raises(BadQuery, match="nothing is known of the others"):
            await cache.wait_for(gone(Host, scope="shop2"))


@pytest.mark.parametrize("where", ["config.password!=x", "config.password.part=null", "config!={}"])
async def test_a_test_on_a_secret_is_refused_unless_it_is_revealed(where):
    hidden, shown = upstream("hidden"), upstream("shown", reveal=["password"])
    for source in (hidden, shown):
        source.put("host", "a", Host(config={"password": "y"}))
    async with open_cache(hidden, shown) as cache:
        await cache.ready()
        assert cache.list(Host, source="shown", where=where)
        with pytest.raises(BadQuery, match="redacted"):
            cache.list(Host, source="hidden", where=where)


async def test_an_unknown_verdict_moves_nothing_in_or_out_of_a_watch():
    source, told = foggy(), []
    async with open_cache(source) as cache, cache.watch(Host, where="role=web") as changes:
        for role in ("?", "web", "?", "db", "?"):
            source.put("host", "a", Host(role=role))
            told.append(story(await drain(changes)))
    assert told == [[], ["Added a"], ["Updated a"], ["Removed a"], []]


class Between:
    parameter, paths, uses_time = "where", (), True

    def passes(self, view):
        return 10 <= trio.current_time() < 20


async def test_time_alone_moves_a_watch(autojump_clock):
    async with open_cache(upstream(hosts="a")) as cache:
        async with Watch(engine_of(cache), Query(Host, more_tests=(Between(),))) as changes:
            assert (story([await anext(changes)]), trio.current_time()) == (["Added a"], pytest.approx(10, abs=1))
            assert (story([await anext(changes)]), trio.current_time()) == (["Removed a"], pytest.approx(20, abs=1))
        assert changes.incomplete == ()


async def test_combined_conditions_keep_their_quiet_periods(autojump_clock):
    one, other = Steady(any_of(Host), 5), Steady(any_of(Host), 15)
    async with open_cache(upstream(hosts="a")) as cache:
        await cache.wait_for(lambda reader: other(reader) and one(reader))
        assert trio.current_time() >= 15


@pytest.mark.parametrize("condition", [Steady(any_of(Host), 5), gone(Host)])
async def test_an_uncalled_condition_is_true_with_a_warning_and_never_ends_a_wait(condition):
    with pytest.warns(RuntimeWarning, match="until called") as caught:
        assert condition
    assert caught[0].filename == __file__
    async with open_cache(upstream(hosts="a")) as cache:
        with pytest.raises(BadQuery, match="until called"):
            await cache.wait_for(lambda reader: condition)


async def test_time_alone_moves_a_stream(autojump_clock):
    link = MemoryLink(classes=KINDS, query=Query(Host, more_tests=(Between(),)))
    async with publishing(upstream(hosts="a"), links=[link]), open_cache(link) as replica:
        for moment, expected in ((5, []), (15, ["a"]), (25, [])):
            await trio.sleep_until(moment)
            assert names(replica) == expected


async def test_a_replica_knows_only_its_scope(autojump_clock):
    source, link = upstream(), MemoryLink(classes=KINDS, query=Query(scope="shop"))
    source.put("host", "a", Host(), "bank")
    async with publishing(source, links=[link]), open_cache(link) as replica:
        await replica.ready()
        assert await passes(replica, gone(Host, scope="shop"))
        assert await passes(replica, gone(Host))
        assert replica.list(Host).narrowed == ("lab has host only in shop",)
        with pytest.raises(BadQuery, match="in shop"):
            await replica.wait_for(gone(Host, scope="bank"))


async def test_a_replica_with_a_scope_knows_nothing_of_what_is_in_none(autojump_clock):
    source, link = foggy(Coverage(unscoped=True)), MemoryLink(classes=KINDS, query=Query(scope="shop"))
    source.put("host", "a", Host())
    async with publishing(source, upstream("other"), links=[link]), open_cache(link) as replica:
        await replica.ready()
        assert replica.list(Host).narrowed
        with pytest.raises(BadQuery, match="in no scope"):
            await replica.wait_for(gone(Host))


async def test_a_selector_is_named_by_a_miss_and_by_a_refusal(caplog):
    source = foggy(Coverage(labels="app in (a,b)", where=("role!=db",)))
    source.put("host", "a", Host(labels={"app": "a"}), "shop")
    async with open_cache(source) as cache:
        await cache.ready()
        assert [cache.get(Host, name, scope="shop") for name in "bc"] == [None, None]
        (warning,) = caplog.messages
        assert 'no Host "b" in shop, but lab has only host with the labels' in warning
        with pytest.raises(BadQuery, match=r"add -l 'app in \(a,b\)'"):
            await cache.wait_for(gone(Host))
        with pytest.raises(BadQuery, match="add --where 'role!=db'"):
            await cache.wait_for(gone(Host, labels="app=b"))
        assert await passes(cache, gone(Host, labels="app=b", where="role!=db"))


async def test_a_count_says_what_it_could_not_place():
    source = foggy()
    source.put("host", "a", Host(role="?"))
    source.put("host", "b", Host(role="web"))
    async with open_cache(source) as cache:
        await cache.ready()
        counts = cache.count(Host, by="role")
    assert (counts["web"], counts.stale, counts.incomplete) == (1, False, ("host a: its role is not reported",))


@pytest.mark.parametrize(
    ("condition", "meant"),
    [
        (all_of("thing", "status.phse!=Pending"), "phase"),
        (all_of("thing", "status.phsae=null"), "phase"),
        (all_of("thing", Expression("!has(status.Phase)")), "phase"),
        (gone("thing", where="staus.phase=Pending"), "status"),
        (gone("thing", where="status.parts[0].nam=a"), "name"),
        (all_of("thing", "status.paused!=true"), None),
        (gone("thing", where="status.maxReplicas=1"), None),
    ],
)
async def test_without_a_schema_no_wait_passes_on_a_slip_of_the_finger(condition, meant, autojump_clock):
    source = ScriptedSource("lab", [Kind("thing", dict)])
    source.put("thing", "a", {"status": {"phase": "Pending", "minReplicas": 1, "parts": [{"name": "a"}]}})
    async with open_cache(source) as cache:
        await cache.ready()
        with pytest.raises(WaitTimeout, match=f'did you mean "{meant}"') if meant else contextlib.nullcontext():
            await cache.wait_for(condition, timeout=1)


@pytest.mark.parametrize("wait", [all_of, any_of])
async def test_a_filter_and_a_test_do_not_pass_on_different_items(wait, autojump_clock):
    source = ScriptedSource("lab", [Kind("thing", dict)])
    conditions = [{"type": "Ready", "status": "False"}, {"type": "Initialized", "status": "True"}]
    source.put("thing", "a", {"status": {"conditions": conditions}})
    async with open_cache(source) as cache:
        await cache.ready()
        assert await passes(
            cache, wait("thing", "status.conditions.status=False", where="status.conditions.type=Ready")
        )
        with pytest.raises(WaitTimeout, match="write condition=Ready=True"):
            condition = wait("thing", "status.conditions.status=True", where="status.conditions.type=Ready")
            await cache.wait_for(condition, timeout=1)


async def test_time_alone_ends_a_wait(autojump_clock):
    WALL_CLOCK.set(trio.current_time)
    async with open_cache(upstream(hosts="a")) as cache:
        await cache.wait_for(all_of(Host, Expression("now > timestamp('1970-01-01T00:02:00Z')")), timeout=400)
        assert trio.current_time() == pytest.approx(120, abs=2)


async def test_a_costly_scan_yields_before_its_slice_is_full(monkeypatch):
    ticks, asked, seen = itertools.count(), [], set()
    monkeypatch.setattr(
        "cachewatch.cache.queries._selection.time", SimpleNamespace(perf_counter=lambda: next(ticks) / 1000)
    )
    async with open_cache(upstream(hosts="abcdefghijklmnopqrst")) as cache:
        await cache.ready()
        for _ in read_page(engine_of(cache).state, Query(Host, predicate=asked.append), None, 100, False):
            seen.add(len(asked))
    assert len(seen) >= 3
