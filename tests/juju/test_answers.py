"""Recorded histories into a cache, in every mode, and out again, against what a real Juju 3.6 sent."""

import json
from datetime import datetime

import msgspec
import pytest

import cachewatch
from cachewatch import juju
from cachewatch.juju.answers import DELTA_KINDS, delta_entity, prepare_status
from cachewatch.juju.api import KINDS, DeltaTranslator
from cachewatch.juju.model import ValuePool
from cachewatch.juju.views import ModelData
from cachewatch.reading import engine_of
from cachewatch.testing import FakeJuju
from tests.support.data import capture
from tests.support.juju.fake import source_for
from tests.support.juju.replay import MODES, PACE, Replay, cache_of, misshapen, recorded_calls
from tests.support.waiting import PATIENCE, until

NOT_KEPT = {"controller-timestamp", "exposed-endpoints"}
NOT_IN_STATUS = {"config", "constraints", "offer-uuid", "private-address", "charm-url"}
NOT_PRINTED = {"relations", "charm", "data", "workload-version", "controller-uuid"}


def sent(value):
    return json.loads(msgspec.json.encode(value))


def differences(ours, theirs, ignored=(), path=()):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in (ours.keys() | theirs.keys()).difference(ignored):
            yield from differences(ours.get(key, "absent"), theirs.get(key, "absent"), ignored, (*path, key))
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for place, pair in enumerate(zip(*(sorted(each, key=order) for each in (ours, theirs)), strict=True)):
            yield from differences(*pair, ignored, (*path, place))
    elif ours != theirs and not is_as_good(path[-1], ours, theirs, ignored):
        yield path, ours, theirs


def order(item):
    return str(item.get("id", item.get("application", ""))) if isinstance(item, dict) else ""


def is_as_good(key, ours, theirs, ignored):
    if key == "since" and not {None, "absent"} & {ours, theirs}:
        return abs((datetime.fromisoformat(ours) - datetime.fromisoformat(theirs)).total_seconds()) <= 1
    if key in ("info", "message") and "data" in ignored:  # the command prints a failed relation hook's other end
        return ours.startswith(f"{theirs} for ")
    return (ours, theirs) in (({}, None), (None, []))  # the same to Go


async def agree(compare):
    await until(lambda: not any(compare()), lambda: "\n".join(map(str, compare())), every=PACE)


def model_of(cache, uuid):
    return cache.list(juju.Model, scope=uuid)[0]


def status_of(cache, uuid, *patterns):
    data = ModelData(engine_of(cache).state.sources["prod"], uuid)
    return sent(prepare_status(data, model_of(cache, uuid), patterns)())


def without_ties(found, document):
    """Juju lends an application the status of any one of its tied units."""
    for path, ours, theirs in found:
        lent = path[0] == "applications" and path[2:] in (("status", "since"), ("status", "info"))
        if not (lent and json.dumps(ours)[:17] in json.dumps(document)):
            yield path, ours, theirs


@pytest.mark.parametrize("mode", MODES)
async def test_full_status_is_what_the_controller_sent(mode, tmp_path):
    ignored = NOT_KEPT | (NOT_PRINTED if mode == "command" else set())

    def compare():
        for name, uuid in replay.models.items():
            theirs = replay.steps[replay.position]["fullstatus"][name]
            yield from without_ties(differences(status_of(cache, uuid), theirs, ignored), theirs)

    async with cache_of("3.6.26", mode, tmp_path) as (replay, cache):
        for position in range(len(replay.steps)):
            replay.go_to(position)
            await agree(compare)


def key_of(kind, entity):
    return kind, entity[KINDS[kind][2]], entity["model-uuid"]


def deltas_of(cache, uuids, kinds):
    held = [(kind, each) for cls, kind in DELTA_KINDS.items() if kind in kinds for each in cache.list(cls)]
    found = [(kind, sent(delta_entity(each))) for kind, each in held if each.model_uuid in uuids]
    return {key_of(kind, entity): entity for kind, entity in found}


def watched(replay, uuids, kinds):
    """What a client of the real controller holds by now."""
    held = {}
    for kind, verb, entity in (delta for at in range(replay.position + 1) for delta in replay.deltas(at)):
        held[key_of(kind, entity)] = entity if verb == "change" else None
    return {key: entity for key, entity in held.items() if entity and key[0] in kinds and key[2] in uuids}


@pytest.mark.parametrize("mode", ["all", "each"])
async def test_deltas_that_were_watched_go_out_as_they_came(mode, tmp_path):
    async with cache_of("3.6.26", mode, tmp_path, status_interval="off") as (replay, cache):
        among = (replay.models.values(), KINDS)
        for position in range(len(replay.steps)):
            replay.go_to(position)
            await agree(lambda: differences(deltas_of(cache, *among), watched(replay, *among)))


@pytest.mark.parametrize("mode", ["poll", "command"])
async def test_deltas_made_from_status_are_the_watchers(mode, tmp_path):
    """But for pods and for the status of an application, of which status tells more than a watcher."""
    ignored = NOT_IN_STATUS | {"status"} | (NOT_PRINTED if mode == "command" else set())
    kinds = {"model", "application", "unit", "machine", "applicationOffer", *(["relation"] if mode == "poll" else [])}
    async with cache_of("3.6.26", mode, tmp_path, at_end=True) as (replay, cache):
        among = ([replay.models["admin/shop"]], kinds)
        await agree(lambda: differences(deltas_of(cache, *among), watched(replay, *among), ignored))


@pytest.mark.parametrize("version", ["2.9.52", "4.0.14"])
async def test_other_releases_are_given_the_forms_of_3_6(version, tmp_path):
    real = Replay("3.6.26", tmp_path)
    real.position = len(real.steps) - 1
    async with cache_of(version, "all", tmp_path, at_end=True) as (replay, cache):
        uuid, kinds = (
            replay.models.get("admin/shop") or replay.models["prod/test"],
            {"model", "application", "unit", "machine", "relation"},
        )
        theirs = {key[0]: entity for key, entity in watched(real, [real.models["admin/shop"]], kinds).items()}

        def compare():
            ours = deltas_of(cache, [uuid], kinds)
            assert {key[0] for key in ours} == kinds
            for key, entity in ours.items():
                yield from misshapen(entity, theirs[key[0]], key)
            yield from misshapen(status_of(cache, uuid), real.steps[-1]["fullstatus"]["admin/shop"])

        await agree(compare)


async def test_a_filtered_status_is_what_the_controller_sent(tmp_path):
    *_, (_, _, request, reply) = recorded_calls("juju-status-filtered")
    async with cache_of("3.6.26", "poll", tmp_path, at_end=True) as (replay, cache):
        ours = status_of(cache, replay.models["admin/shop"], *request["params"]["patterns"])
        assert list(without_ties(differences(ours, reply["response"], NOT_KEPT), reply["response"])) == []


@pytest.mark.parametrize(
    ("patterns", "shown"),
    [
        ("db", "0 db db/0"),
        ("DB", "db"),
        ("d*", "0 db db/0"),
        ("web/1", "3 logs logs/1 web web/1"),
        ("web/leader", "3 logs logs/1 web web/1"),
        ("logs/0", "2 logs logs/0 web web/0"),
        ("0", "0 db db/0"),
        ("10.0.0.4", "3 logs logs/1 web web/1"),
        ("10.0.0.0/31", "0 db db/0"),
        ("70-90/tcp", "2 logs logs/0 web web/0"),
        ("80/udp", ""),
        ("exposed", "2 3 logs logs/0 logs/1 web web/0 web/1"),
        ("blocked", ""),
        ("idle", "0 2 3 db db/0 logs logs/0 logs/1 web web/0 web/1"),
        ("[", ""),
    ],
)
async def test_patterns_choose_as_juju_does(patterns, shown, tmp_path):
    async with cache_of("3.6.26", "poll", tmp_path, at_end=True) as (replay, cache):
        status = status_of(cache, replay.models["admin/shop"], *patterns.split())
    units = {name: unit for each in status["applications"].values() for name, unit in (each["units"] or {}).items()}
    subordinates = [name for unit in units.values() for name in unit["subordinates"] or ()]
    assert sorted([*status["machines"], *status["applications"], *units, *subordinates]) == shown.split()


async def test_a_container_brings_its_host_but_not_its_neighbours():
    async with FakeJuju() as fake, cachewatch.open_cache(source_for(fake)) as cache:
        shop = fake.add_model("shop")
        host = shop.add_machine()
        wanted, _ = (shop.add_machine(host=host) for _ in range(2))
        await until(lambda: len(cache.list(juju.Machine)) == 3)
        machines = status_of(cache, shop.uuid, wanted)["machines"]
        assert {name: list(each["containers"]) for name, each in machines.items()} == {host: [wanted]}
        with pytest.raises(ValueError, match="at most 100 patterns"):
            status_of(cache, shop.uuid, *["a"] * 101)


RARE_DELTAS = {
    "action": '"id":"7","receiver":"db/0","name":"backup","status":"running","message":"",'
    '"enqueued":"2025-06-01T00:00:00Z","started":"2025-06-01T00:00:01Z","completed":"0001-01-01T00:00:00Z"',
    "annotation": '"tag":"unit-db-0","annotations":{"team":"data"}',
    "block": '"id":"1","type":"BlockChange","message":"frozen","tag":"model-m"',
    "branch": '"id":"2","name":"trial","assigned-units":{"db":["db/0"]},"created":1748736000,"created-by":"admin",'
    '"charm-config":{"db":[{"type":1,"key":"size","old":0,"new":2}]},"completed":0,"completed-by":"","generation-id":0',
    "charm": '"charm-url":"ch:db-1","charm-version":"","life":"alive",'
    '"profile":{"config":{"a":"b"},"description":"d","devices":{}}',
    "remoteApplication": '"name":"far","offer-url":"admin/other.db","life":"alive",'
    '"status":{"current":"active","message":"","version":""}',
}


@pytest.mark.parametrize("kind", RARE_DELTAS)
def test_the_rarer_kinds_go_out_as_they_came(kind):
    entity = f'{{"model-uuid":"m",{RARE_DELTAS[kind]}}}'
    value = DeltaTranslator(ValuePool()).translate(f'["{kind}","change",{entity}]'.encode()).value
    assert (DELTA_KINDS[type(value)], sent(delta_entity(value))) == (kind, json.loads(entity))


@pytest.mark.parametrize("name", ["k8s-3.5.1", "subordinates-3.6.0"])
async def test_a_full_status_from_a_real_cloud_goes_out_as_it_came(name):
    path = capture(f"fullstatus/{name}.json")
    async with cachewatch.open_cache(juju.FileSource(path, name="prod")) as cache:
        await cache.ready(timeout=PATIENCE)
        ours = status_of(cache, cache.list(juju.Model)[0].model_uuid)
    theirs = json.loads(path.read_text())
    assert not (found := list(differences(ours, theirs.get("response", theirs), {*NOT_KEPT, "charm-rev"}))), str(found)
