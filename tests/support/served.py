"""A cache of plain items behind a real server, in the test's own Trio loop."""

import contextlib

import attrs

import cachewatch
from cachewatch.server._server import bind
from cachewatch.server._settings import Settings
from tests.support.daemon import fetch_async


@attrs.frozen
class Item:
    colour: str
    labels: dict = attrs.Factory(dict)
    secret: str = "hunter2"


class ItemKind(cachewatch.Kind):
    def redact(self, value, hide):
        return attrs.evolve(value, secret=hide("secret", value.secret))


def item_source(name="shelf", **options):
    return cachewatch.PushSource(name, [ItemKind("item", Item)], **options)


def put(name, colour="red", scope="top", **labels):
    return cachewatch.Put("item", name, Item(colour, labels), scope)


@attrs.frozen
class Served:
    cache: cachewatch.Cache
    source: cachewatch.PushSource
    url: str
    probe_url: str | None

    async def get(self, path, **options):
        return await fetch_async(self.url, path, **options)


@contextlib.asynccontextmanager
async def served(items=None, *, others=(), routes=(), max_staleness="5m", **settings):
    """With `items=None` the source has yet to sync. `others` are more sources."""
    source = item_source()
    async with (
        cachewatch.open_cache(source, *others, max_staleness=max_staleness) as cache,
        bind(Settings(**{"listen": "127.0.0.1:0", **settings})) as sockets,
        sockets.serve(cache, None, routes) as server,
    ):
        if items is not None:
            await source.snapshot(items)
        yield Served(cache, source, server.url, server.probe_url)
