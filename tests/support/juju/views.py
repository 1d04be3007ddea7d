"""Small Juju entities, and a cache that they are pushed into."""

import contextlib
from datetime import UTC, datetime, timedelta

import trio
import trio.testing
from prometheus_client import CollectorRegistry

import cachewatch
from cachewatch import juju
from cachewatch.reading import engine_of
from cachewatch.reading._metrics import CacheCollector

SHOP = "uuid-shop"
CHARM = "ch:amd64/web-1"


def at(seconds):
    return datetime(2025, 6, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def _status(status):
    return status if isinstance(status, juju.Status) else juju.Status(*status.split(": ", 1))


def model(name="shop", **fields):
    defaults = {"owner": "admin", "life": "alive", "config": {}, "status": juju.Status("available")}
    return juju.Model(model_uuid=f"uuid-{name}", name=name, **defaults | fields)


def application(name="web", status="unset", **fields):
    defaults = {"model_uuid": SHOP, "charm_url": CHARM, "life": "alive", "config": {}, "subordinate": False}
    return juju.Application(name=name, status=_status(status), **defaults | fields)


def unit(name="web/0", status="active", agent="idle", **fields):
    defaults = {"model_uuid": SHOP, "application": name.partition("/")[0], "charm_url": CHARM, "life": "alive"}
    return juju.Unit(name=name, workload_status=_status(status), agent_status=_status(agent), **defaults | fields)


def machine(id="0", agent="started", instance="running", **fields):
    defaults = {"model_uuid": SHOP, "life": "alive"}
    return juju.Machine(id=id, agent_status=_status(agent), instance_status=_status(instance), **defaults | fields)


def charm(**defaults):
    return juju.Charm(model_uuid=SHOP, charm_url=CHARM, config=defaults)


def relation(one="web:db", other="db:server", scope="global"):
    ends = [end.split(":") for end in (one, other)]
    endpoints = tuple(juju.Endpoint(name, juju.CharmRelation(end, scope=scope)) for name, end in ends)
    return juju.Relation(model_uuid=SHOP, key=f"{one} {other}", id=1, endpoints=endpoints)


def branch(id="1", units=("web/0",), **settings):
    """A setting of None is deleted."""
    changes = tuple(juju.ConfigChange(2 if new is None else 1, key, new=new) for key, new in settings.items())
    return juju.Branch(
        model_uuid=SHOP, id=id, name=f"try-{id}", assigned_units={"web": units}, charm_config={"web": changes}
    )


class Pushed:
    def __init__(self, cache, source):
        self.cache, self.source = cache, source
        self.controller = juju.ControllerView(cache)
        self.remove = source.remove

    @property
    def shop(self):
        return self.controller.model("shop")

    async def push(self, *entities):
        await self.source.push(entities)


@contextlib.asynccontextmanager
async def pushed(*entities, **options):
    source = juju.PushSource("prod", **options)
    async with cachewatch.open_cache(source) as cache:
        await source.snapshot(entities)
        yield Pushed(cache, source)


ENDED = "ended"


async def heard(watcher):
    """Every event that a watcher has to give right now, and then ENDED if it has."""
    events = []

    async def read():
        async for event in watcher:
            events.append(event)
        events.append(ENDED)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    return events


def registry_of(cache):
    registry = CollectorRegistry()
    registry.register(CacheCollector(engine_of(cache)))
    return registry


def series(cache, name, *labels):
    """One scrape's values of a metric, summed by these labels."""
    found = {}
    for sample in (sample for family in registry_of(cache).collect() for sample in family.samples):
        if sample.name == name:
            key = " ".join(sample.labels[label] for label in labels)
            found[key] = found.get(key, 0) + sample.value
    return found
