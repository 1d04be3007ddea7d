"""What a status becomes, reading after reading."""

import json

import pytest

from cachewatch.juju.model import ModelRef, PortRange, ValuePool
from cachewatch.juju.status import StatusReader


def said(word, message, second, **more):
    return {"status": word, "info": message, "since": f"2026-01-01T00:00:{second:02}Z", **more}


def unit(workload, agent="idle", **more):
    return {"workload-status": workload, "agent-status": {"status": agent}, **more}


def reader():
    """Gives a function from a status to the entities that it changes, by name."""
    status_reader = StatusReader(ValuePool(), live=True)

    async def read(applications, **more):
        status = {"model": {"name": "shop", "cloud-tag": "cloud-lxd"}, "machines": {}, "applications": applications}
        found = await status_reader.read(
            json.dumps(status | more).encode(), lambda name: ModelRef("6f1c", name), everything=False
        )
        return {op.name: getattr(op, "value", None) for op in found.ops}

    return read


def database(shown, *units, subordinate=False):
    named = {f"db/{number}": each for number, each in enumerate(units)}
    if not subordinate:
        return {"db": {"status": shown, "units": named}}
    hosts = {f"web/{name[3:]}": unit(ONE, subordinates={name: each}) for name, each in named.items()}
    return {"db": {"status": shown, "subordinate-to": ["web"]}, "web": {"status": ONE, "units": hosts}}


ONE, TWO = said("active", "primary", 1), said("active", "replica", 2)


@pytest.mark.parametrize("subordinate", [False, True])
async def test_a_tie_changes_nothing_until_the_chosen_unit_moves_on(subordinate):
    read, restamped = reader(), said("active", "replica", 9)
    await read(database(ONE, unit(ONE), unit(TWO), subordinate=subordinate))
    for shown, second in ((TWO, TWO), (ONE, TWO), (restamped, restamped), (restamped, restamped)):
        assert await read(database(shown, unit(ONE), unit(second), subordinate=subordinate)) == {}
    changed = await read(
        database(restamped, unit(said("active", "backing up", 10)), unit(restamped), subordinate=subordinate)
    )
    assert changed["db"].status.message == "replica"


async def test_a_lost_unit_may_be_one_of_the_tied():
    read, lost = reader(), unit(said("unknown", "agent lost", 2), "lost")
    await read(database(ONE, unit(ONE), lost))
    assert await read(database(TWO, unit(ONE), lost)) == {}


@pytest.mark.parametrize(
    ("shown", "second"),
    [(said("active", "replica", 7), TWO), (said("active", "new", 2), TWO), (said("active", "new", 7),) * 2],
    ids=["the charm repeats a unit", "the charm has its own words", "a unit has news"],
)
async def test_a_real_change_of_message_shows(shown, second):
    read = reader()
    await read(database(ONE, unit(ONE), unit(TWO)))
    assert (await read(database(shown, unit(ONE), unit(second))))["db"].status.message == shown["info"]


async def test_a_failed_hook_names_its_relation_while_there_is_one():
    read, failed = reader(), said("error", "hook failed", 1, data={"relation-id": 4})
    ends = [{"application": "db", "name": "server"}, {"application": "web", "name": "db"}]
    status, relations = database(failed, unit(failed)), [{"id": 4, "key": "web:db db:server", "endpoints": ends}]
    assert (await read(status, relations=relations))["db/0"].workload_status.message == "hook failed for web:db"
    assert await read(status, relations=relations) == {}
    assert (await read(status))["db/0"].workload_status.message == "hook failed"


async def test_values_are_as_a_watcher_gives_them():
    machine = {"modification-status": {"status": ""}, "hardware": 'tags=a,"b c","d,e" cores=2', "series": "jammy"}
    found = await reader()(database(ONE, unit(ONE, **{"opened-ports": ["80/TCP"]})), machines={"0": machine})
    assert found["db/0"].port_ranges == (PortRange(80, 80, "tcp"),)
    assert (found["0"].modification_status, found["0"].base) == (None, "ubuntu@22.04")
    hardware = found["0"].hardware_characteristics
    assert (hardware.tags, hardware.cpu_cores) == (("a", "b c", "d,e"), 2)
