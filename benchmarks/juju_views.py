"""Summaries and scrapes with ten times the units per application, and how long they hold up the event loop.

The peer is the same fleet with a tenth of the units. In both, 3% of units are blocked, and before each reading one unit
in every model changes its status. A summary lists each unit in trouble, and the larger fleet has ten times as many:
that list is sorted again after it has changed, and is in the JSON of /v1/summaries. Targets allow a tenth for noise.
"""

import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

import trio
from prometheus_client import CollectorRegistry, generate_latest

import cachewatch
from cachewatch import Put, juju
from cachewatch.juju._kinds import make_kinds
from cachewatch.server import open_server

from ._harness import figure, http_get, ratio

APPLICATIONS = 10
ACTIVE, BUSY, IDLE, STARTED = map(juju.Status, ("active", "maintenance", "idle", "started"))
BLOCKED = juju.Status("blocked", "needs a relation")
CHANGES = {"routine changes": (BUSY, ACTIVE), "changes of trouble": (BUSY, BLOCKED)}


def run(quick: bool) -> None:
    # As in the daemon, whose collector does not walk the entities again and again.
    gc.disable()
    try:
        trio.run(compare, 20 if quick else 200, 5 if quick else 21)
        trio.run(first_readings, 50 if quick else 1000)
    finally:
        gc.enable()


class Fleet:
    def __init__(self, models: int, units: int) -> None:
        self.models, self.units = [f"model-{number}" for number in range(models)], units
        self.source = cachewatch.PushSource("prod", make_kinds())
        self.registry = CollectorRegistry()

    @contextlib.asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        async with (
            cachewatch.open_cache(self.source, registry=self.registry) as cache,
            open_server(cache, listen="127.0.0.1:0", registry=self.registry) as server,
        ):
            await self.source.snapshot(op for uuid in self.models for op in self.model(uuid))
            self.view, self.url, self.entities = juju.ControllerView(cache), server.url, cache.revision
            yield

    def model(self, uuid: str) -> Iterator[Put]:
        yield Put("model", uuid, juju.Model(model_uuid=uuid, name=uuid, owner="admin", life="alive"), uuid)
        for position in range(APPLICATIONS):
            name = f"app{position}"
            yield Put(
                "application", name, juju.Application(model_uuid=uuid, name=name, status=juju.Status("unset")), uuid
            )
            for number in range(self.units):
                serial = position * self.units + number
                # The same three applications have the blocked units at both sizes, so there are as many series.
                yield self.unit(uuid, name, number, BLOCKED if position < 3 and number % 10 == 1 else ACTIVE)
                if serial % 4 == 0:
                    machine = juju.Machine(model_uuid=uuid, id=str(serial), agent_status=STARTED)
                    yield Put("machine", machine.id, machine, uuid)

    def unit(self, uuid: str, application: str, number: int, status: juju.Status) -> Put:
        name = f"{application}/{number}"
        unit = juju.Unit(model_uuid=uuid, name=name, application=application, workload_status=status, agent_status=IDLE)
        return Put("unit", name, unit, uuid)

    async def stir(self, status: juju.Status) -> None:
        await self.source.push([self.unit(uuid, "app0", 0, status) for uuid in self.models])

    async def get(self, path: str) -> None:
        status, _ = await trio.to_thread.run_sync(http_get, self.url + path)
        assert status == 200, path

    async def summaries(self) -> None:
        assert len(self.view.summaries()) == len(self.models)

    async def scrape(self) -> None:
        assert b"cachewatch_juju_application_units{" in generate_latest(self.registry)

    async def first_event(self) -> None:
        async with self.view.watch_summaries() as watcher:
            assert len(await anext(watcher)) == len(self.models)


async def compare(models: int, rounds: int) -> None:
    small, large = Fleet(models, 10), Fleet(models, 100)
    route = partial(Fleet.get, path="/v1/summaries")
    readings = {"summaries": Fleet.summaries, "scrape": Fleet.scrape, "/v1/summaries": route}
    async with small.serve(), large.serve():
        print(f"  {models} models of {APPLICATIONS} applications; 100 units each against 10; median of {rounds}")
        for (change, statuses), (name, read) in itertools.product(CHANGES.items(), readings.items()):
            times: dict[Fleet, list[float]] = {small: [], large: []}
            for turn, fleet in itertools.product(range(rounds + 1), times):
                await fleet.stir(statuses[turn % 2])
                began = time.process_time()
                await read(fleet)
                times[fleet].append((time.process_time() - began) * 1000)
            ours, peer = (statistics.median(times[fleet][1:]) for fleet in (large, small))
            ratio(f"{name} after {change}: CPU", ours, peer, "ms", at_most=None if read is route else 1.1)


async def first_readings(models: int) -> None:
    """The first reading of each kind builds the counts that it needs."""
    fleet = Fleet(models, 80)
    async with fleet.serve():
        print(f"  {fleet.entities:,} entities in {models:,} models; first readings, then second ones")
        for path in ("/v1/summaries", "/metrics", "/v1/summaries", "/metrics", "/v1/report"):
            await watch_the_loop(fleet, path, partial(fleet.get, path))
        await watch_the_loop(fleet, "first summary event", fleet.first_event)


async def watch_the_loop(fleet: Fleet, name: str, read: Callable[[], Awaitable[None]]) -> None:
    longest = 0.0

    async def write() -> None:
        nonlocal longest
        while True:
            began = time.perf_counter()
            try:
                await fleet.source.push([])
                await trio.sleep(0.001)
            finally:
                longest = max(longest, time.perf_counter() - began)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(write)
        began = time.perf_counter()
        await read()
        figure(f"{name}: time", (time.perf_counter() - began) * 1000, "ms")
        nursery.cancel_scope.cancel()
    figure(f"{name}: slowest batch meanwhile", longest * 1000, "ms")
