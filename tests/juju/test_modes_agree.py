"""Random histories of the fake controller: after a new reading, a watched model prints as a polled one does."""

import random

import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.testing import FakeJuju
from cachewatch.testing._controller import dial_in_memory
from tests.support.juju.fake import source_for, ticking_clock
from tests.support.juju.status import differences

MODES = ("watch", "poll")


def change(chance, model):
    """Units and pods get no messages, among which Juju would pick at random."""
    unit = chance.choice(model.names("unit"))
    application = unit.partition("/")[0]
    word = chance.choice(["active", "blocked", "waiting", "maintenance"])
    changes = [
        *[(model.set_status, unit, word)] * 3,
        (model.set_lost, unit, chance.random() < 0.6),
        (model.set_leader, unit),
        (model.fail_hook, unit),
        (model.set_agent_status, unit, chance.choice(["idle", "executing", "failed"])),
        (model.set_workload_version, application, chance.choice("12")),
        (model.add_unit, application),
        *[(model.set_status, application, word, "own")] * (chance.random() < 0.3),
    ]
    if model.type == "caas":
        trouble = chance.choice(["running", "blocked", "waiting", "error"])
        changes += [
            (model.set_pod_status, unit, trouble),
            (model.set_operator_status, application, trouble, "op"),
        ]
    method, *arguments = chance.choice(changes)
    method(*arguments)
    return method.__name__, *arguments


def timeless(document):
    """A poll keeps the old time of a status that is set again."""
    if not isinstance(document, dict):
        return document
    return {key: timeless(value) for key, value in document.items() if key != "since"}


async def differing(cache):
    views = [juju.ControllerView(cache, mode).model("shop") for mode in MODES]
    documents = await cache.wait_for(lambda _: [view.juju_status() for view in views], timeout=100)
    return differences(*map(timeless, documents))


@pytest.fixture
def fake(request):
    return FakeJuju(request.param, clock=ticking_clock())


def both_modes(fake):
    dial_in_memory(fake)
    return cachewatch.open_cache(*(source_for(fake, mode, mode=mode, models=["shop"]) for mode in MODES))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["iaas", "caas"])
@pytest.mark.parametrize("fake", ["2.9", "3.6"], indirect=True)
async def test_a_random_history(autojump_clock, fake, kind, seed):
    chance, history = random.Random(seed), []
    model = fake.add_model("shop", type=kind)
    model.add_application("web", units=2), model.add_application("db", units=1)
    async with fake, both_modes(fake) as cache:
        await trio.sleep(10)
        for _ in range(25):
            history += [change(chance, model) for _ in range(chance.choice([1, 1, 3]))]
            await trio.sleep(0.5)
            assert await differing(cache) == [], history


@pytest.mark.parametrize("trouble", ["waiting", "error"])
@pytest.mark.parametrize("fake", ["3.6"], indirect=True)
async def test_an_agent_is_lost_though_its_pod_s_status_is_older_than_its_charm_s(autojump_clock, fake, trouble):
    model = fake.add_model("shop", type="caas")
    model.add_application("web", units=1)
    model.set_pod_status("web/0", trouble, "why")
    model.set_status("web/0", "active")
    model.set_lost("web/0")
    async with fake, both_modes(fake) as cache:
        await trio.sleep(10)
        assert await differing(cache) == []
        assert [unit.agent_status.current for unit in cache.list(juju.Unit)] == ["lost", "lost"]
