"""Reading a status that is too long to take in one piece."""

import msgspec
import pytest

from cachewatch import juju
from cachewatch.juju.api import _rpc
from cachewatch.juju.feeds._overlay import Comparison
from cachewatch.juju.model import ValuePool
from cachewatch.reading import engine_of
from cachewatch.testing import FakeJuju, generate_fleet
from tests.support.juju.cache import synced
from tests.support.waiting import until

LOST = {"agent-status": {"status": "lost"}, "workload-status": {"status": "unknown"}}
IDLE = {"agent-status": {"status": "idle"}, "workload-status": {"status": "active"}}


async def test_a_long_status_gives_every_leader_and_silent_agent_and_then_no_noise(monkeypatch):
    monkeypatch.setattr(_rpc, "PIECE_SIZE", 1000)
    async with FakeJuju() as fake:
        (model,) = generate_fleet(fake, units=1500)
        lost, down = set(model.names("unit")[::97]), set(model.names("machine")[::53])
        for name in lost | down:
            model.set_lost(name)
        async with synced(fake, status_interval=0.02) as cache:
            await until(lambda: all(unit.leader is not None for unit in cache.list(juju.Unit)))
            await until(lambda: all(relation.status for relation in cache.list(juju.Relation)))  # they come last
            units, machines = cache.list(juju.Unit), cache.list(juju.Machine)
            assert {unit.name for unit in units if unit.leader} == {f"{name}/0" for name in model.names("application")}
            assert {unit.name for unit in units if unit.agent_status.current == "lost"} == lost
            assert {machine.id for machine in machines if machine.agent_status.current == "down"} == down
            revision = cache.revision
            await fake.wait_for_calls("FullStatus", fake.calls["FullStatus"] + 6)
            assert cache.revision == revision


@pytest.mark.parametrize("piece_size", [1, 7, 150, 10_000])
async def test_wherever_a_status_is_cut_each_entry_is_seen_once(piece_size):
    decoy = {"a": {}, "1": {"agent-status": {"status": "down"}}, "b": {"charm": ""}}
    status = {
        "decoy": decoy,
        "machines": {
            "0": {"agent-status": {"status": "down", "data": decoy}},
            "2": {"agent-status": 5},
            "3": {
                "agent-status": {"status": "started"},
                "containers": {"3/lxd/0": {"agent-status": {"status": "down"}}},
            },
        },
        "applications": {
            "web": {"charm": "", "decoy": decoy, "units": {"web/0": IDLE | {"subordinates": {"ntp/0": LOST}}}},
            "db": {"charm": "", "units": {"db/0": {"agent-status": 5}, "db/1": IDLE}},
            "dns": {"charm": "", "units": {"dns/0": IDLE}},
        },
        "offers": decoy,
    }
    text, reply = msgspec.json.encode({"request-id": 1, "response": status}), bytearray()
    async with FakeJuju() as fake, synced(fake, status_interval=60) as cache:
        (source,) = engine_of(cache).state.sources.values()
        comparison = Comparison("uuid", source, ValuePool())
        for start in range(0, len(text), piece_size):
            reply += text[start : start + piece_size]
            comparison.drain(reply)
        comparison.finish(msgspec.json.decode(reply, type=dict[str, msgspec.Raw])["response"])
    edits = {patches.kind: patches.edits for patches in comparison.take_patches()}
    assert sorted([*edits["unit"], *edits["machine"]]) == [
        "0",
        "3",
        "3/lxd/0",
        "db/1",
        "dns/0",
        "ntp/0",
        "web/0",
    ]
    assert sorted(comparison.unreadable) == ["2", "db/0"]
    assert piece_size == 10_000 or len(reply) < len(text) / 2
