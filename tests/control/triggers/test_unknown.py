"""What can't be known neither fires nor resolves a trigger, and one that can't match says so."""

import pytest
import trio

from cachewatch import PushSource, Put
from cachewatch.control import Control, registry_of
from cachewatch.reading import engine_of
from cachewatch.reading._metrics import CacheCollector
from cachewatch.tasks import WALL_CLOCK
from cachewatch.testing import ScriptedSource
from tests.support.control.reconcilers import recording, running
from tests.support.hosts import KINDS, Host, HostKind, Site, feed_of, upstream

UP, DOWN = Host(), Host(role="down")
UNSEEN, EXPLOSIVE = Host(load=1), Host(role="down", load=2)


class Murky(HostKind):
    def unknown_field(self, value, path):
        return "the role is not reported" if value.load == 1 else None

    def view(self, value):
        if value.load == 2:
            raise RecursionError
        return value


def murky(**hosts):
    source = ScriptedSource("lab", [Murky("host", Host)])
    for name, value in hosts.items():
        source.put("host", name, value)
    return source


def paging(kind="host", **trigger):
    control, pages = Control(), []
    control.trigger(kind, action="page", name="pager", **trigger)

    @control.handler("page")
    async def page(job, context):
        pages.append(job.input["name"])

    return control, pages


async def become(source, *values, every=5):
    for value in values:
        source.corrupt("host", "a") if value is None else source.put("host", "a", value)
        await trio.sleep(every)


def cannot_match(cache):
    [family] = [each for each in CacheCollector(engine_of(cache)).collect() if each.name == "cachewatch_cannot_match"]
    return [sample.labels["name"] for sample in family.samples if sample.value]


@pytest.mark.parametrize("unknown", [UNSEEN, EXPLOSIVE, None], ids=["unreported", "raising", "undecodable"])
async def test_an_episode_outlasts_a_spell_of_unknown_and_none_begins_in_one(autojump_clock, unknown):
    control, pages = paging(where="role=down")
    async with running(control, lab := murky(a=UP)):
        await become(lab, unknown)
        assert pages == []
        await become(lab, DOWN, unknown, DOWN)
        assert pages == ["a"]
        await become(lab, unknown, UP, unknown, DOWN)
        assert pages == ["a", "a"]


async def test_a_test_that_raises_costs_that_entity_alone(autojump_clock, caplog):
    control, pages = paging(where="role=down")
    async with running(control, lab := murky(a=EXPLOSIVE, b=DOWN)):
        await trio.sleep(5)
        lab.put("host", "c", DOWN)
        await trio.sleep(5)
    assert pages == ["b", "c"]
    assert any("trigger pager" in line and "lab:host::a" in line for line in caplog.messages)


@pytest.mark.parametrize("unknown", [UNSEEN, None])
async def test_a_delay_starts_again_after_a_spell_of_unknown(autojump_clock, unknown):
    control, pages = paging(where="role=down", for_=60)
    async with running(control, lab := murky(a=UP)):
        await become(lab, DOWN, unknown, DOWN, DOWN, every=20)
        assert pages == []
        await trio.sleep(25)
        assert pages == ["a"]


@pytest.mark.parametrize(
    ("trigger", "reason"),
    [
        ({"kind": "hots"}, 'unknown kind "hots"'),
        ({"where": "rol=down"}, 'did you mean "role"'),
        ({"where": "role=down"}, "the role is not reported"),
    ],
)
async def test_one_that_cannot_match_shows_in_health_and_leaves_the_cache_ready(autojump_clock, trigger, reason):
    async with running(paging(**trigger)[0], murky(a=UNSEEN)) as cache:
        await trio.sleep(5)
        assert cache.readiness()
        [line] = [line for line in cache.readiness().lines if "trigger pager cannot match" in line]
        assert reason in line
        assert reason in feed_of(cache, "store").warning
        assert cannot_match(cache) == ["pager"]


async def test_a_trigger_and_a_reconciler_recover_when_their_scope_comes(autojump_clock):
    control, pages = paging(scope="paris")
    _, calls = recording(control, scope="paris")
    lab = PushSource("lab", KINDS)
    async with running(control, lab) as cache:
        await lab.snapshot([Put("site", "pars", Site("pars"), "1")])
        await trio.sleep(5)
        assert 'there is no site "paris"; did you mean "pars"' in feed_of(cache, "store").warning
        assert cannot_match(cache) == ["pager", "record"]
        await lab.push([Put("site", "paris", Site("paris"), "2"), Put("host", "a", UP, "2")])
        await trio.sleep(5)
        assert (pages, calls, cannot_match(cache), feed_of(cache, "store").warning) == (["a"], ["a"], [], None)


@pytest.mark.parametrize("unknown", [UNSEEN, EXPLOSIVE, None])
async def test_for_a_reconciler_unknown_is_neither_its_own_nor_gone(autojump_clock, unknown):
    control, gone = Control(), []
    reconciler, calls = recording(control, where="role=down")

    @reconciler.on_gone
    async def note(key, last, context):
        gone.append(key.name)

    async with running(control, lab := murky(a=DOWN)):
        assert await calls.taken() == ["a"]
        await become(lab, unknown)
        reconciler.wake("a")
        assert (await calls.taken(), gone) == ([], [])
        await become(lab, DOWN)
        assert (set(await calls.taken()), gone) == ({"a"}, [])


@pytest.mark.parametrize(
    ("read", "unknown"),
    [
        (lambda key, context: context.get("host", "a"), None),
        (lambda key, context: context.get(key._replace(name="a")), None),
        (lambda key, context: context.list("host"), None),
        (lambda key, context: context.list("host", where="role=down"), UNSEEN),
        (lambda key, context: context.list("host", where="role=down"), EXPLOSIVE),
    ],
)
async def test_a_pass_gets_no_answer_with_an_unknown_part(autojump_clock, caplog, read, unknown):
    control, answers = Control(), []

    @control.reconciler("host", labels="boss")
    async def look(key, context):
        answers.append(read(key, context))

    async with running(control, lab := murky(a=UP)):
        await become(lab, unknown)
        lab.put("host", "b", Host(labels={"boss": ""}))
        await trio.sleep(5)
        assert answers == []
        assert any("reconciler look" in line and "incomplete" in line for line in caplog.messages)
        await become(lab, DOWN, every=60)
        assert len(answers) == 1
        assert answers[0]


async def test_an_expression_comes_true_with_time_alone(autojump_clock):
    pytest.importorskip("cel_expr_python")
    WALL_CLOCK.set(trio.current_time)
    expr = "now > timestamp(load) + duration('2m')"
    control, pages = paging(expr=expr)
    _, calls = recording(control, expr=expr)
    async with running(control, upstream(hosts="a")):
        await trio.sleep(110)
        assert (pages, calls) == ([], [])
        await trio.sleep(30)
        assert (pages, calls) == (["a"], ["a"])


def test_triggers_that_differ_in_their_expression_alone_are_two():
    pytest.importorskip("cel_expr_python")
    control = Control()
    for expr in ("load > 1", "load > 2", None):
        control.trigger("host", action="page", expr=expr)
    assert len(registry_of(control).triggers) == 3
