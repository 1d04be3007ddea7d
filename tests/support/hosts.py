"""Small kinds of a user's own, and ways to look at a cache of them."""

import attrs
import trio
import trio.testing

from cachewatch import Added, Kind, Updated
from cachewatch.cache import freeze
from cachewatch.testing import ScriptedSource


@attrs.frozen
class Site:
    title: str


@attrs.frozen
class Disk:
    size: int


@attrs.frozen
class Host:
    load: int = 0
    role: str = "web"
    labels: dict[str, str] = attrs.Factory(dict)
    disks: list[Disk] = attrs.Factory(list)
    config: dict[str, str] = attrs.Factory(dict)
    uid: int = 0


class SiteKind(Kind):
    owns_scope = True

    def scope_name(self, value):
        return value.title


class HostKind(Kind):
    def identity(self, value):
        return value.uid

    def redact(self, value, hide):
        return attrs.evolve(value, config=freeze({key: hide(key, text) for key, text in value.config.items()}))


KINDS = (SiteKind("site", Site), HostKind("host", Host, parent="site", indexes={"role": "role"}, aliases=["hosts"]))


def upstream(name="lab", hosts=(), **options):
    source = ScriptedSource(name, KINDS, **options)
    for host in hosts:
        source.put("host", host, Host())
    return source


async def settle():
    """Let every task run until it blocks. Virtual time stands still."""
    await trio.testing.wait_all_tasks_blocked()


async def drain(watch):
    """Every change that a watch has to give right now."""
    changes = []

    async def read():
        async for change in watch:
            changes.append(change)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read)
        await settle()
        nursery.cancel_scope.cancel()
    return changes


def story(changes):
    return [f"{type(change).__name__} {change.key.name}" for change in changes]


def names(cache, kind=Host, **filters):
    return [key.name for key, _ in cache.items(kind, **filters)]


def feed_of(cache, source=None, feed=None):
    health = next(item for item in cache.health() if source in (None, item.name))
    return next(item for item in health.feeds if feed in (None, item.name))


def follow(mirror, change):
    """Apply a change to a reader's copy, checking that it follows from what the reader has been told."""
    if isinstance(change, Added):
        assert change.key not in mirror, change
        mirror[change.key] = change.value
    elif isinstance(change, Updated):
        assert mirror[change.key] == change.old != change.new, change
        mirror[change.key] = change.new
    else:
        del mirror[change.key]
