"""Parts of the daemon that run only when the config file asks for them.

To add one, write a module in this package and list it in `EXTENSIONS` with its top-level keys. It is imported
only if one of them is present, and defines `configure(settings, config)`: given those of its keys that are
present and the rest of the config, it validates them and returns an `Extension`, without starting anything.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence

from prometheus_client import CollectorRegistry

from cachewatch.pipeline import Source
from cachewatch.reading import Cache
from cachewatch.server import Route

EXTENSIONS: dict[str, tuple[str, ...]] = {
    "_control": (
        "store",
        "jobs",
        "capacity",
        "pools",
        "actions",
        "triggers",
        "plugins",
        "leader_election",
        "record_sources",
        "collections",
    ),
}


class Extension:
    """The daemon enters `sources` before it opens the cache, and `run` before it starts to serve."""

    #: If so, and no token is configured, the daemon makes one in the state directory.
    has_writing_routes = False

    @contextlib.asynccontextmanager
    async def sources(self) -> AsyncIterator[Sequence[Source]]:
        """Open what must exist before the cache does, and give the sources to add to it."""
        yield ()

    @contextlib.asynccontextmanager
    async def run(self, cache: Cache, registry: CollectorRegistry) -> AsyncIterator[Sequence[Route]]:
        """Start the work, and give the routes to add. The cache may not be ready yet: don't wait for it here."""
        yield ()
