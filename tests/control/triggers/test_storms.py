"""Seeded flapping, outages and stalls, as a receiver that drops repeated ids sees them."""

import random

import pytest
import trio

from cachewatch.control import Control, JobFailed
from tests.support.control.jobs import LEASE
from tests.support.hosts import Host, upstream

UP, DOWN = Host(role="web"), Host(role="down")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
async def test_pages_and_recoveries_alternate_and_end_with_the_truth(autojump_clock, world, seed):
    chance, told, is_reachable = random.Random(seed), {}, True
    settings = {"recheck": chance.random() < 0.5, "cooldown": chance.choice([0, 0, 40])}
    sources, links = [upstream(), upstream()], []

    async def tell(job, context):
        told.setdefault(job.id, job.action)
        await trio.sleep(chance.choice([0, 0, 5]))
        if not is_reachable:
            raise JobFailed("its answer was lost")

    for source in sources:
        control = Control()
        control.trigger("host", where="role=down", action="page", resolved="calm", **settings)
        for action in ("page", "calm"):
            control.handler(action, retries=100, attempts=100)(tell)
        source.put("host", "a", value := UP)
        links.append(await world.start(control, source))
    for _ in range(30):
        match chance.choice(["flap", "flap", "flap", "receiver", "stall", "lose", "thaw"]):
            case "flap":
                value = DOWN if value is UP else UP
                for source in sources:
                    source.put("host", "a", value)
            case "receiver":
                is_reachable = not is_reachable
            case "stall":
                link = chance.choice(links)
                link.freezes_after = len(link.writes) + chance.randint(1, 8)
            case "lose":
                chance.choice(links).loses_answers = 2
            case "thaw":
                chance.choice(links).thaw()
        await trio.sleep(chance.choice([0.01, 1, 5, LEASE]))
    is_reachable = True
    for link in links:
        link.freezes_after = None
        link.thaw()
    await trio.sleep(400)
    actions = list(told.values())
    assert actions == ["page", "calm"] * (len(actions) // 2) + ["page"] * (value is DOWN)
    assert actions
    assert await world.store.list("job") == []
