"""The daemon, with one more task: it obeys one JSON command a line, to tell what only the process itself can."""

import json
import runpy
import sys
import time
from pathlib import Path

import trio

from cachewatch import Cache, Key, juju
from cachewatch.cache import Query
from cachewatch.daemon import _daemon, _memory
from cachewatch.reading import engine_of


class Commands:
    def __init__(self, cache: Cache) -> None:
        self.cache, self.engine = cache, engine_of(cache)

    async def vitals(self) -> dict[str, float]:
        state = self.engine.state
        return {
            "cpu": time.process_time(),
            "memory": _memory.resident_bytes(),
            "entities": _memory.count_entities(state),
            "changes": state.revision,
            "tasks": trio.lowlevel.current_statistics().tasks_living,
            "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        }

    async def synced(self, times: int) -> dict[str, float]:
        """The vitals, once the watcher has completed this many snapshots."""
        feeds = self.engine.state.sources["fleet"].feeds
        while not ((feed := feeds.get("models")) and feed.status == "live" and feed.generation >= times):
            await trio.sleep(0.05)
        return await self.vitals()

    async def users_read(self) -> dict[str, float]:
        """The vitals, once every model has its users. They come for 100 models at a time, as changes."""
        while any(model.user_permissions is None for model in self.cache.list(juju.Model)):
            await trio.sleep(1)
        return await self.vitals()

    async def collect(self) -> None:
        await _memory.collect_everything(self.engine.state)

    async def time_reads(self) -> dict[str, float]:
        """CPU seconds for one read of each sort, tried in every model. The answers have the same size in any fleet."""
        cache, unit = self.cache, juju.Unit
        scopes = [model.model_uuid for model in cache.list(juju.Model) if not model.is_controller]
        times = {}

        began = time.thread_time()
        assert all(cache.get(unit, f"postgresql/{number}", scope=scope) for scope in scopes for number in range(10))
        times["get"] = (time.thread_time() - began) / (10 * len(scopes))

        began = time.thread_time()
        assert all(len(cache.list(unit, scope=scope, index={"machine": "0"})) == 4 for scope in scopes)
        times["indexed query in a model"] = (time.thread_time() - began) / len(scopes)

        began = time.thread_time()
        assert len(cache.list(unit, index={"machine": "0"})) == 4 * len(scopes)
        times["indexed query of the fleet"] = time.thread_time() - began

        starts, began = sorted(scopes)[:-5:20], time.thread_time()
        for scope in starts:
            page = await self.engine.page(Query(unit), after=Key("fleet", "unit", scope, "postgresql/0"), limit=100)
            assert len(page.rows) == 100
        times["page of 100"] = (time.thread_time() - began) / len(starts)
        return times


class Daemon(_daemon.Daemon):
    async def _report_readiness(self, cache: Cache) -> None:
        commands = Commands(cache)
        print(json.dumps(await commands.vitals()), flush=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(super()._report_readiness, cache)
            while line := await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
                name, *arguments = json.loads(line)
                print(json.dumps(await getattr(commands, name)(*arguments)), flush=True)


if __name__ == "__main__":
    _daemon.Daemon = Daemon
    runpy.run_module("cachewatch", run_name="__main__")
