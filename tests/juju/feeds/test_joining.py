"""What follows from deltas, and how they and readings of status give way to each other."""

import contextlib
import functools
import json
import types

import msgspec
import pytest

import cachewatch
from cachewatch import juju
from cachewatch.juju._joining import Joiner
from cachewatch.juju._kinds import make_kinds
from cachewatch.juju.api import DeltaTranslator
from cachewatch.juju.feeds._overlay import Comparison
from cachewatch.juju.model import ValuePool
from cachewatch.reading import engine_of
from tests.support.juju.cache import UUID, model_delta, unit_delta

CHARM = "ch:amd64/jammy/nginx-3"


def said(current, message="", at=0):
    """A status under the keys of both a delta and a reading."""
    since = f"2025-06-01T00:00:{at:02}Z"
    return {"current": current, "status": current, "message": message, "info": message, "since": since}


ACTIVE, IDLE, UNSCHEDULABLE = said("active"), said("idle"), said("blocked", "no nodes", 5)


def unit(number, workload=ACTIVE, agent=IDLE, **fields):
    return unit_delta(f"web/{number}", **{"workload-status": workload, "agent-status": agent} | fields)


def application(own=None, **fields):
    body = {"model-uuid": UUID, "name": "web", "charm-url": CHARM, "status": own or {"current": "unset"}}
    return ["application", "change", body | fields]


@contextlib.asynccontextmanager
async def watched(*deltas, type="caas"):
    """A model whose deltas and readings come in the order that the test gives."""
    source, translator = cachewatch.PushSource("prod", make_kinds(Joiner(overlaid=True))), DeltaTranslator(ValuePool())

    def ops(deltas):
        return [translator.translate(json.dumps(delta).encode()) for delta in deltas]

    async def push(*deltas):
        await source.push(ops(deltas))

    async def read(shown, *units, meanwhile=(), **fields):
        comparison = Comparison(UUID, engine_of(cache).state.sources["prod"], ValuePool())
        await push(*meanwhile)
        web = {"charm": CHARM, "status": shown, "units": {each[2]["name"]: each[2] for each in units}} | fields
        status = {"model": {"name": "shop", "type": type}, "applications": {"web": web}}
        comparison.finish(msgspec.Raw(json.dumps(status)))
        await source.push(comparison.take_patches())

    async with cachewatch.open_cache(source) as cache:
        await source.snapshot(ops([model_delta(type=type), application(), *deltas]))
        get = functools.partial(cache.get, scope=UUID)
        yield types.SimpleNamespace(
            push=push,
            read=read,
            cache=cache,
            web=lambda: get(juju.Application, "web"),
            shown=lambda: (
                get(juju.Application, "web").status.current,
                get(juju.Unit, "web/0").workload_status.current,
            ),
        )


@pytest.mark.parametrize(
    ("fields", "worst"), [({"series": "jammy"}, "waiting"), ({"base": "ubuntu@22.04"}, "maintenance")]
)
async def test_each_release_has_its_ranking(fields, worst):
    async with watched(unit(0, said("waiting"), **fields), unit(1, said("maintenance"), **fields)) as model:
        web = model.web()
        assert (web.status.current, web.own_status.current, web.base) == (worst, "unset", "ubuntu@22.04")
        assert (web.charm_name, web.charm_revision, web.charm_channel, web.workload_version) == ("nginx", 3, None, None)


async def test_an_application_follows_its_units_until_its_charm_speaks():
    async with watched(unit(0), unit(1)) as model:
        await model.push(unit(1, said("blocked", "no disk", 1)))
        assert model.web().status.message == "no disk"
        await model.push(unit_delta("web/1", "remove"))
        assert model.web().status.current == "active"
        await model.push(unit_delta("web/0", "remove"))
        assert model.web().status.current == "unknown"
        await model.push(application(said("waiting", at=2)), unit(0, said("error")))
        assert model.web().status.current == "waiting"


async def test_ties_and_repeated_deltas_make_no_noise():
    units = unit(0, said("active", "replica")), unit(1, said("active", "primary"))
    async with watched(units[1]) as model:
        await model.push(units[0])
        await model.read(said("active", "replica"), *units)
        assert model.web().status.message == "replica"
        revision = model.cache.revision
        await model.push(application(), *units)
        for message in ("primary", "replica"):
            await model.read(said("active", message), *units)
        assert model.cache.revision == revision


async def test_a_lost_unit_still_lends_its_last_status():
    lost = unit(0, said("unknown", "agent lost"), said("lost"))
    async with watched(unit(0, said("blocked")), unit(1), type="iaas") as model:
        await model.read(said("blocked"), lost, unit(1))
        await model.push(unit(0, said("blocked")), unit(1, said("waiting", at=1)))
        assert model.shown() == ("blocked", "unknown")
        await model.push(unit(0, said("active", at=2)))
        await model.read(said("blocked"), lost, unit(1))
        assert model.shown() == ("waiting", "active")


@pytest.mark.parametrize(
    ("delta", "shown"),
    [
        (unit(0), "blocked"),
        (unit(0, said("active", "again", 6)), "blocked"),
        (unit(0, said("maintenance", at=6)), "maintenance"),
        (unit(0, agent=said("executing", at=6)), "active"),
        (unit(0, said("error", at=6)), "error"),
    ],
)
async def test_a_pod_shows_until_a_delta_contradicts_it(delta, shown):
    async with watched(unit(0)) as model:
        await model.read(UNSCHEDULABLE, unit(0, UNSCHEDULABLE))
        assert (model.shown(), model.web().operator_status) == (("blocked", "blocked"), None)
        await model.push(delta)
        assert model.shown() == (shown, shown)


async def test_a_charm_that_is_read_ahead_of_the_watcher_is_not_taken_for_a_pod():
    blocked = said("blocked", "no database", 1)
    async with watched(unit(0)) as model:
        await model.read(blocked, unit(0, blocked))
        await model.push(unit(0, blocked))
        await model.push(unit(0, said("active", at=2)))
        assert model.shown() == ("active", "active")


async def test_a_reading_does_not_undo_the_deltas_that_came_while_it_ran():
    blocked, refreshed = said("blocked"), application(**{"charm-url": "ch:nginx-4", "workload-version": "2"})
    async with watched(unit(0, blocked)) as model:
        old = {"charm-channel": "1/stable", "workload-version": "1"}
        await model.read(blocked, unit(0, blocked), **old)
        assert (model.web().charm_channel, model.web().workload_version) == ("1/stable", "1")
        await model.read(blocked, unit(0, blocked), meanwhile=[unit(0, said("active", at=1)), refreshed], **old)
        assert model.shown() == ("active", "active")
        assert (model.web().charm_revision, model.web().charm_channel, model.web().workload_version) == (4, None, "2")


@pytest.mark.parametrize(("fields", "shown"), [({"series": "jammy"}, "waiting"), ({}, "blocked")])
async def test_an_operator_yields_to_a_worse_unit_except_on_2_9(fields, shown):
    async with watched(unit(0, **fields)) as model:
        await model.read(said("waiting", "installing agent", 1), unit(0))
        await model.push(application())
        assert model.shown() == ("waiting", "active")
        await model.push(unit(0, said("blocked", at=2), **fields))
        assert model.shown() == (shown, "blocked")
        await model.read(said("blocked", at=2), unit(0, said("blocked", at=2)))
        assert (model.shown(), model.web().operator_status) == (("blocked", "blocked"), None)


async def test_a_file_of_deltas_has_its_applications_derived(tmp_path):
    (path := tmp_path / "deltas.json").write_text(json.dumps([unit(0, said("blocked")), application(), model_delta()]))
    async with cachewatch.open_cache(juju.FileSource(path)) as cache:
        await cache.ready()
        assert [each.status.current for each in cache.list(juju.Application)] == ["blocked"]
