"""What a cache must still do after any input: run, and answer every route."""

import contextlib

import msgspec
import trio
import trio.testing

from cachewatch import BadQuery, NotReady, PushSource, Put, Stale, juju, open_cache
from cachewatch.kubernetes import ObjectKind
from cachewatch.reading import engine_of
from cachewatch.server._routing import HTTPError, Parameters, Request, Router, Served
from cachewatch.server._server import ROUTES
from cachewatch.server._settings import Settings
from cachewatch.tasks import open_background
from tests.fuzz import samples
from tests.support.hosts import KINDS, Host


def run(function, *arguments):
    """In virtual time, which stands still while a thread works."""
    clock = trio.testing.MockClock()

    async def main():
        async with open_background() as nursery:
            nursery.start_soon(tick)
            return await function(*arguments)

    async def tick():
        while True:
            await trio.testing.wait_all_threads_completed()
            await trio.testing.wait_all_tasks_blocked()
            if not trio.testing.active_thread_count():
                clock.jump(0.25)

    return trio.run(main, clock=clock)


@contextlib.asynccontextmanager
async def open_routes(cache):
    """Gives `get(target)`, which returns the body, or None for a refusal. What would be a 500 is raised."""
    async with open_background() as nursery:
        context = Served(cache, None, Settings(), nursery)
        router = Router(route for make in ROUTES for route in make(context))

        async def get(target, accept=b"*/*"):
            path, _, query = target.partition("?")
            body = bytearray()

            async def send(data):
                body.extend(data)

            try:
                request = Request("GET", path, Parameters(query), [(b"accept", accept)], None, trusted=True)
                route = router.find(request)
                if route.parameters is not None:
                    request.query.allow_only(route.parameters)
                response = await route.handler(request)
            except (HTTPError, BadQuery, NotReady, Stale):
                return None
            if response.stream is not None:
                with trio.move_on_after(1):
                    await response.stream(send)
            return response.body + body

        yield get


async def check_serving(cache):
    tables = [table for source in engine_of(cache).state.sources.values() for table in source.tables.values()]
    kinds = {table.kind.name for table in tables} - {table.kind.name for table in tables if _holds_other_json(table)}
    async with open_routes(cache) as get:
        assert await get("/livez") == b"ok\n"
        for target in ("/readyz?verbose", "/v1/sources", "/metrics", "/v1/summaries", "/v1/report", "/v1/watch"):
            await get(target)
        for kind in sorted(kinds):
            await get(f"/v1/entities/{kind}")
        if "pods" in kinds:
            await get("/v1/entities/pods?where=status.phase=Running&labels=tier>1")


def _holds_other_json(table):
    """A packed Kubernetes object is taken without parsing its JSON, so damage there shows when it is read."""
    rows = [row for partition in table.partitions.values() for row in partition.rows.values()]
    return isinstance(table.kind, ObjectKind) and any(not _is_object(row.value.json) for row in rows)


def _is_object(text):
    try:
        return "metadata" in msgspec.json.decode(text)
    except (ValueError, TypeError, RecursionError):
        return False


def sources():
    cluster = PushSource("cluster", [ObjectKind("pods", "v1", "Pod"), ObjectKind("secrets", "v1", "Secret")])
    return [juju.PushSource("prod"), cluster, PushSource("lab", KINDS)]


@contextlib.asynccontextmanager
async def open_filled(**options):
    """A cache of Juju entities, Kubernetes objects and a user's own kind, with its sources."""
    prod, cluster, lab = sources()
    async with open_cache(prod, cluster, lab, **options) as cache:
        await prod.snapshot(samples.DELTAS)
        objects = zip(cluster.kinds, [samples.POD, samples.SECRET], strict=True)
        await cluster.snapshot([Put(kind.name, "web-0", kind.decode(data), "shop") for kind, data in objects])
        await lab.snapshot([Put("host", "a", Host(config={"password": "hunter2"}))])
        await cache.ready()
        yield cache, prod, lab


async def record(target, accept):
    """The stream of a filled cache, with a few changes and a failure."""

    async def change():
        await trio.sleep(0.25)
        await prod.push([samples.REMOVAL, ["unit", "change", samples.DELTAS[3][2] | {"life": "dying"}]])
        await lab.push([Put("host", "b", Host())])
        await lab.fail("lost")

    async with open_filled() as (cache, prod, lab), open_routes(cache) as get, open_background() as nursery:
        nursery.start_soon(change)
        return bytes(await get(target, accept))
