"""The daemon's sources across reloads."""

from collections.abc import Sequence

import attrs
import trio

from cachewatch.pipeline import Source
from cachewatch.reading import Cache, engine_of

from ._source_config import ConfiguredSource


@attrs.frozen
class _Running:
    configured: ConfiguredSource
    source: Source
    scope: trio.CancelScope


class RunningSources:
    """Holds each configured source open. `fixed` are sources that the config file has no say in."""

    def __init__(self, nursery: trio.Nursery, fixed: Sequence[Source]) -> None:
        self._nursery = nursery
        self._fixed = fixed
        self._running: dict[str, _Running] = {}

    async def start(self, configured: Sequence[ConfiguredSource]) -> list[Source]:
        self._running = {each.name: await self._open(each) for each in configured}
        return self._sources(self._running)

    async def replace(self, cache: Cache, configured: Sequence[ConfiguredSource]) -> str:
        """Make the cache run these, leaving alone those whose settings are the same. Says what changed."""
        before = self._running
        after: dict[str, _Running] = {}
        try:
            for each in configured:
                old = before.get(each.name)
                after[each.name] = old if old and old.configured.setting == each.setting else await self._open(each)
            await engine_of(cache).set_sources(self._sources(after))
            self._running = after
        finally:
            for running in (*before.values(), *after.values()):
                if self._running.get(running.configured.name) is not running:
                    running.scope.cancel()
        changes = [f"removed {name}" for name in before if name not in after]
        changes += [f"added {name}" for name in after if name not in before]
        changes += [f"restarted {name}" for name in after if before.get(name, after[name]) is not after[name]]
        return ", ".join(changes) or "no source changed"

    def _sources(self, running: dict[str, _Running]) -> list[Source]:
        return [*(each.source for each in running.values()), *self._fixed]

    async def _open(self, configured: ConfiguredSource) -> _Running:
        async def hold(task_status: trio.TaskStatus[_Running]) -> None:
            with trio.CancelScope() as scope:
                async with configured.open() as source:
                    task_status.started(_Running(configured, source, scope))
                    await trio.sleep_forever()

        running: _Running = await self._nursery.start(hold)
        return running
