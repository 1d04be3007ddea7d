"""Ways to look at a cache of Juju, and deltas to feed one."""

import contextlib

import cachewatch
from tests.support.juju.fake import source_for
from tests.support.waiting import until

UUID = "11111111-2222-4333-8444-555555555555"


@contextlib.asynccontextmanager
async def synced(fake, **options):
    """A cache of a fake controller in which every feed is live. Status is not read beside watchers unless asked."""
    defaults = {"status_interval": "off", "poll_interval": 0.05, "watch_interval": 0, "restart_max": 0.05}
    async with cachewatch.open_cache(source_for(fake, **defaults | options)) as cache:
        await cache.ready(timeout=60)
        await until(lambda: all(feed.state == "live" for feed in feeds(cache).values()))
        yield cache


def feeds(cache):
    return {feed.name: feed for feed in cache.health()[0].feeds}


def status(current, since="2025-06-01T00:00:00Z"):
    return {"current": current, "message": "", "since": since, "version": ""}


def unit_delta(name, verb="change", uuid=UUID, **fields):
    body = {"model-uuid": uuid, "name": name, "application": name.partition("/")[0], "life": "alive"}
    return ["unit", verb, body | {"workload-status": status("active"), "agent-status": status("idle")} | fields]


def model_delta(verb="change", uuid=UUID, **fields):
    body = {"model-uuid": uuid, "name": "shop", "owner": "admin", "life": "alive", "status": status("available")}
    return ["model", verb, body | fields]
