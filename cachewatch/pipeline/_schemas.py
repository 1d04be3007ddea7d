"""Fetches the schemas that queries ask for, each from the source that brought the kind."""

import logging
import math
from collections.abc import Awaitable, Callable

import trio

from cachewatch.base import describe_error
from cachewatch.cache import Schema, State, is_reachable
from cachewatch.tasks import call_soon

from ._source import Source

log = logging.getLogger("cachewatch")

_TIMEOUT = 5.0


class SchemaFetcher:
    def __init__(
        self,
        state: State,
        sources: Callable[[], list[Source]],
        until: Callable[[Callable[[], object]], Awaitable[None]],
        settle: Callable[[None], None],
    ) -> None:
        self._state, self._sources, self._until, self._settle = state, sources, until, settle
        self._send, self._wanted = trio.open_memory_channel[tuple[str, str]](math.inf)  # one for each table at most
        self.token: trio.lowlevel.TrioToken | None = None

    def take_requests(self) -> None:
        token = self.token = trio.lowlevel.current_trio_token()
        self._state.schemas.fetch = lambda source, kind: call_soon(token, self._send.send_nowait, (source, kind))

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            async for source, kind in self._wanted:
                nursery.start_soon(self._renew, source, kind)

    async def _renew(self, source: str, kind: str) -> None:
        state = self._state
        learnt = state.schemas[source, kind]
        await self._until(
            lambda: all(is_reachable(table) for table in state.tables(kind, None) if table.source.name == source)
        )
        schema = learnt.schema
        try:
            with trio.fail_after(_TIMEOUT):
                schema = await self._fetch(source, kind)
        except Exception as error:  # the last one stays
            log.info("cannot fetch the schema of %s/%s: %s", source, kind, describe_error(error))
        with state.lock:
            learnt.schema, learnt.tried_at, learnt.fetching = schema, state.clock(), False
            state.layout += 1
            self._settle(None)

    async def _fetch(self, name: str, kind: str) -> Schema | None:
        held = self._state.sources[name]
        owner = held.carrier.source.name if held.carrier else name
        [source] = [source for source in self._sources() if source.name == owner]
        return await source.fetch_schema(name, held.tables[kind].kind)
