"""Histories recorded from real controllers, in every mode, against what `juju status` printed at each step."""

import itertools
from functools import partial

import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.juju.feeds import _status_feed
from cachewatch.juju.model import base_of
from tests.support.juju.fake import source_for
from tests.support.juju.replay import MODES, PACE, Replay, cache_of, replaying
from tests.support.juju.status import differences
from tests.support.waiting import until

WATCHABLE = ["2.9.52", "3.6.26"]
RUNS = [(version, mode) for version in WATCHABLE for mode in MODES] + [("4.0.14", "poll"), ("4.0.14", "command")]


def words(status):
    return (
        (status.current, status.message)
        if isinstance(status, juju.Status)
        else (status["current"], status.get("message", ""))
    )


def nested(entries, children):
    for name, entry in (entries or {}).items():
        yield name, entry
        yield from nested(entry.get(children), children)


def printed_facts(document):
    facts = {("model", "type"): document["model"]["type"], ("model", "version"): document["model"]["version"]}
    for name, each in document["applications"].items():
        base = each.get("base")
        told = {
            "status": words(each["application-status"]),
            "charm_name": each["charm-name"],
            "charm_revision": each["charm-rev"],
            "charm_channel": each.get("charm-channel", ""),
            "base": f"{base['name']}@{base['channel']}" if base else base_of(each["series"]),
            "scale": each.get("scale"),
            "exposed": each["exposed"],
            "workload_version": each.get("version", ""),
            "subordinate_to": tuple(each.get("subordinate-to", ())),
        }
        facts |= {(name, field): value for field, value in told.items()}
        for unit_name, unit in nested(each.get("units"), "subordinates"):
            facts[unit_name, "workload_status"] = words(unit["workload-status"])
            facts[unit_name, "agent_status"] = words(unit["juju-status"])
            facts[unit_name, "leader"] = unit.get("leader", False)
            facts[unit_name, "provider_id"] = unit.get("provider-id", "")
    for name, machine in nested(document["machines"], "containers"):
        facts[name, "agent_status"] = words(machine["juju-status"])
        facts[name, "instance_status"] = words(machine["machine-status"])
        facts[name, "dns_name"] = machine.get("dns-name", "")
    return facts


def differing_facts(cache, uuid, document):
    held = {"model": cache.list(juju.Model, scope=uuid)[0]}
    held |= {each.name: each for cls in (juju.Application, juju.Unit) for each in cache.list(cls, scope=uuid)}
    held |= {machine.id: machine for machine in cache.list(juju.Machine, scope=uuid)}
    printed = printed_facts(document)
    found = [(name, "is in only one") for name in held.keys() ^ {name for name, _ in printed}]
    for (name, field), theirs in printed.items():
        ours = getattr(held.get(name), field, None)
        ours = words(ours) if isinstance(ours, juju.Status) else ours
        if ours == theirs:
            continue
        lent = [
            value for (unit, key), value in printed.items() if unit.startswith(f"{name}/") and key == "workload_status"
        ]
        if not (field == "status" and ours in lent and theirs in lent and ours[0] == theirs[0]):
            found.append((name, field, ours, theirs))
    return found


def all_differences(cache, replay, step):
    found = []
    for name, uuid in replay.models.items():
        if (model := juju.ControllerView(cache).model(uuid)) is None:
            return [(name, "is missing")]
        found += differing_facts(cache, uuid, step["status"][name])
        found += differences(model.juju_status(utc=True, allow_stale=True), step["status"][name])
    return found


@pytest.mark.parametrize(("version", "mode"), RUNS)
async def test_no_fact_differs_from_juju_status(version, mode, tmp_path):
    async with cache_of(version, mode, tmp_path) as (replay, cache):
        for position, step in enumerate(replay.steps):
            replay.go_to(position)
            found = ["never ready"]
            with trio.move_on_after(30):
                while found:
                    await trio.sleep(PACE)
                    try:
                        found = all_differences(cache, replay, step)
                    except cachewatch.NotReady as error:
                        found = [error]
            assert not found, f"{step['what']}: {found}"


@pytest.mark.parametrize("version", WATCHABLE)
async def test_deltas_alone_give_the_applications_of_a_machine_model(version, tmp_path):
    replay, source = Replay(version, tmp_path), juju.PushSource("prod")
    derivable = {"status", "charm_name", "charm_revision", "exposed", "type", "version"}
    async with cachewatch.open_cache(source) as cache:
        for position, step in enumerate(replay.steps):
            await (source.push if position else source.snapshot)(replay.deltas(position))
            found = differing_facts(cache, replay.models["admin/shop"], step["status"]["admin/shop"])
            assert [each for each in found if each[1] in derivable] == [], step["what"]


async def test_a_pod_that_changes_is_read_without_waiting_for_the_interval(tmp_path, monkeypatch):
    monkeypatch.setattr(_status_feed, "_SOON", 0.01)
    async with replaying("3.6.26", tmp_path) as replay:
        start = next(place for place, step in enumerate(replay.steps) if "cannot be scheduled" in step["what"]) - 1
        replay.go_to(start)
        async with cachewatch.open_cache(source_for(replay, status_interval="1h")) as cache:
            await cache.ready(timeout=30)
            await until(lambda: cache.list(juju.Application, name="front", where="scale=2"))
            for position, shown in enumerate(("blocked", "error", "waiting", "error", "active"), start + 1):
                replay.go_to(position)
                await until(partial(cache.list, juju.Application, name="front", where=f"status.current={shown}"))


@pytest.mark.parametrize("version", WATCHABLE)
async def test_a_unit_s_charm_and_base_are_the_same_watched_and_polled_or_unknown(version, tmp_path):
    async with replaying(version, tmp_path) as replay:
        replay.go_to(len(replay.steps) // 2)
        sources = [
            source_for(replay, mode, mode=mode, poll_interval=PACE, poll_share=100) for mode in ("watch", "poll")
        ]
        async with cachewatch.open_cache(*sources) as cache:
            for mode, name in itertools.product(("watch", "poll"), ("front/0", "logs/0")):
                await cache.wait_for(cachewatch.any_of(juju.Unit, source=mode, name=name), timeout=30)
            for name, field in itertools.product(("front/0", "logs/0"), ("charm_url", "base", "series")):
                assert len({getattr(unit, field) for unit in cache.list(juju.Unit, name=name)} - {None}) <= 1
