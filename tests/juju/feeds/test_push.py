"""Deltas and entities from an embedder, which also shows how deltas are translated."""

import contextlib
import json
from datetime import UTC, datetime

import attrs
import msgpack
import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.juju._kinds import make_kinds
from cachewatch.juju.api._deltas import MAX_TOMBSTONES, DeltaTranslator
from cachewatch.juju.model._compact import ValuePool
from tests.support.hosts import drain, names, story
from tests.support.juju.cache import UUID, feeds, model_delta, status, unit_delta

KINDS = {kind.cls: kind for kind in make_kinds()}
BRANCH = {
    "model-uuid": UUID,
    "id": "1",
    "name": "trial",
    "assigned-units": {"web": ["web/0"]},
    "charm-config": {"web": [{"type": 1, "key": "token", "old": "s3cret", "new": ["s3cret"]}]},
    "created": 1700000000,
}
RICH_UNIT = juju.Unit(
    model_uuid=UUID,
    name="web/0",
    application="web",
    container_status=juju.Status("running", since=datetime(2025, 1, 2, 3, 4, 5, 678901, UTC), data={"a": [1]}),
    open_port_ranges_by_endpoint={"http": (juju.PortRange(80, 81, "tcp"),)},
    annotations={"team": "blue"},
)


@contextlib.asynccontextmanager
async def pushed(*batch):
    source = juju.PushSource("mine")
    async with cachewatch.open_cache(source) as cache:
        await source.snapshot(batch)
        yield source, cache


def through_the_wire(value, edit=lambda packed: packed):
    kind = KINDS[type(value)]
    return kind.unpack(msgpack.unpackb(msgpack.packb(edit(kind.pack(value))), use_list=False))


async def test_a_child_that_comes_before_its_model_is_kept_and_goes_with_it():
    async with pushed(unit_delta("web/0")) as (source, cache), cache.watch() as watch:
        assert cache.list(juju.Model) == []
        await source.push([json.dumps(model_delta())])
        assert names(cache, juju.Unit, scope="admin/shop") == ["web/0"]
        await drain(watch)
        await source.push([model_delta("remove"), unit_delta("web/1"), model_delta()])
        assert story(await drain(watch)) == ["Removed web/0", "Removed shop"]


async def test_a_removed_model_returns_with_a_newer_status_or_a_snapshot():
    async with pushed(model_delta(), model_delta("remove")) as (source, cache):
        await source.push([model_delta(status=status("available", "2026-01-01T00:00:00Z")), unit_delta("web/0")])
        assert names(cache, juju.Unit) == ["web/0"]
        await source.remove(*cache.list(juju.Model))
        assert names(cache, juju.Unit) == []
        await source.snapshot([unit_delta("web/1"), model_delta()])
        assert names(cache, juju.Unit, scope="shop") == ["web/1"]


def test_neither_tombstones_nor_the_pool_grow_with_uptime():
    translator = DeltaTranslator(pool := ValuePool())
    for number in range(2 * MAX_TOMBSTONES + 5000):
        ports = [{"protocol": "tcp", "number": number}]
        for delta in (unit_delta(f"a{number}/0", uuid=f"m{number}", ports=ports), model_delta("remove", f"m{number}")):
            translator.translate(json.dumps(delta).encode())
    assert len(translator._tombstones) == MAX_TOMBSTONES
    assert len(pool.strings) < 17_000
    assert len(pool.values) <= 2048


async def test_a_completed_branch_is_a_removal():
    async with pushed(["branch", "change", BRANCH]) as (source, cache):
        branch = cache.get(juju.Branch, "1")
        assert branch.charm_config == {"web": (juju.ConfigChange(1, "token", "s3cret", ["s3cret"]),)}
        assert branch.created == datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC)
        assert through_the_wire(branch) == branch
        await source.push([["branch", "change", BRANCH | {"completed": 1700000001}]])
        assert cache.list(juju.Branch) == []


async def test_an_actions_unset_time_is_none():
    times = {"enqueued": "2025-01-01T00:00:00Z", "started": "0001-01-01T00:00:00Z"}
    async with pushed(["action", "change", {"model-uuid": UUID, "id": "1"} | times]) as (_, cache):
        action = cache.get(juju.Action, "1")
        assert (action.enqueued.year, action.started) == (2025, None)


async def test_every_config_is_redacted():
    secret = {"model-uuid": UUID, "config": {"token": "s3cret"}}
    batch = [
        model_delta(**secret),
        ["application", "change", secret | {"name": "web", "pod-spec": {"env": "s3cret"}}],
        ["charm", "change", secret | {"charm-url": "ch:web-1"}],
        ["branch", "change", BRANCH],
        ["action", "change", {"model-uuid": UUID, "id": "1", "results": {"password": "s3cret"}}],
    ]
    async with pushed(*batch) as (_, cache):
        for kind, _, _ in batch:
            (value,) = cache.list(kind)
            described = KINDS[type(value)]
            assert b"s3cret" in described.to_json(value)
            assert b"s3cret" not in described.to_json(described.redact(value, lambda key, secret: "<redacted>"))


async def test_an_embedders_entities_keep_internal_fields_and_cannot_be_changed_afterwards():
    permissions = {"bob": "read"}
    async with pushed(RICH_UNIT, juju.Model(model_uuid=UUID, name="shop", user_permissions=permissions)) as (_, cache):
        permissions["eve"] = "admin"
        assert cache.get(juju.Model, "shop").user_permissions == {"bob": "read"}
        unit = cache.get(juju.Unit, "web/0")
        assert unit == RICH_UNIT == through_the_wire(unit)
        with pytest.raises(TypeError):
            unit.container_status.data["a"].append(2)


async def test_decoded_entities_are_frozen_and_share_what_is_equal():
    ports = {"ports": [{"protocol": "tcp", "number": 80}]}
    async with pushed(unit_delta("web/0", **ports), unit_delta("web/1", **ports)) as (_, cache):
        first, second = cache.list(juju.Unit)
        assert first.ports is second.ports
        assert first.model_uuid is second.model_uuid
        assert first == attrs.evolve(second, name="web/0")
        for value in (first, first.agent_status):
            with pytest.raises(attrs.exceptions.FrozenInstanceError):
                setattr(value, attrs.fields(type(value))[0].name, "x")


@pytest.mark.parametrize(
    ("item", "key", "reason"),
    [
        (attrs.evolve(RICH_UNIT, leader="yes"), f"unit web/0 in {UUID}", "leader"),
        (unit_delta("web/0", "add"), f"unit web/0 in {UUID}", '"change" or "remove"'),
        (unit_delta("web/0", **{"agent-status": status("idle", "noon")}), f"unit web/0 in {UUID}", "since"),
        (model_delta(config={"a": json.loads("[" * 65 + "]" * 65)}), f"model shop in {UUID}", "64 levels"),
        (["branch", "change", BRANCH | {"created": 10**30}], f"branch 1 in {UUID}", "out of range"),
        (["unit", "remove", {"model-uuid": UUID}], f"unit in {UUID}", "needs"),
        (["unit", "change"], "an item", "[kind, verb, entity]"),
        (42, "an item", "got a int"),
    ],
)
async def test_a_bad_item_is_reported_by_key_and_the_rest_applies(item, key, reason):
    async with pushed(item, unit_delta("web/1")) as (_, cache):
        assert names(cache, juju.Unit) == ["web/1"]
        assert reason in feeds(cache)["main"].undecodable[key]


async def test_a_removal_needs_only_its_key():
    async with pushed(unit_delta("web/0"), unit_delta("web/0", "remove", life=5)) as (_, cache):
        assert cache.list(juju.Unit) == []


@pytest.mark.parametrize("turns", range(12))
async def test_no_controller_config_is_lost_around_the_first_snapshot(turns):
    source = juju.PushSource("mine", controller_config={"controller-name": "first"})
    async with cachewatch.open_cache(source) as cache:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(source.snapshot, [model_delta()])
            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            await source.set_controller_config({"controller-name": "second"})
        assert cache.get(juju.Controller, "controller").name == "second"
        await source.snapshot([])
        assert cache.get(juju.Controller, "controller").name == "second"


def test_the_packed_form_tolerates_later_and_earlier_releases():
    unit = juju.Unit(model_uuid=UUID, name="web/0", application="web", agent_status=juju.Status("idle"))
    assert through_the_wire(unit, lambda packed: (*packed, "a later field")) == unit
    assert through_the_wire(unit, lambda packed: (*packed[:4], packed[4][:1])) == unit
    with pytest.raises(ValueError, match="too few"):
        through_the_wire(unit, lambda packed: packed[:1])


def test_a_number_too_large_for_msgpack_survives_packing():
    charm = juju.Charm(model_uuid=UUID, charm_url="ch:web-1", config={"big": 10**20})
    assert through_the_wire(charm) == charm
