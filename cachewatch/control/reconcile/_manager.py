"""All reconcilers of a `Control`: when they start, who leads, and how they stop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import cast

import trio

from cachewatch.base import BadQuery, ConfigError, Duration, NotReady, check_name
from cachewatch.cache import Selection
from cachewatch.reading import Cache, WaitTimeout
from cachewatch.store import Store
from cachewatch.tasks import open_background

from .._election import Election
from ._context import World
from ._metrics import Statistics, families
from ._reconciler import Reconciler
from ._runner import Runner

log = logging.getLogger("cachewatch.reconciler")

#: Seconds between two reports that the cache has still not synced.
_SYNC_PATIENCE = 120


class Reconcilers:
    def __init__(self) -> None:
        self._by_name: dict[str, Reconciler] = {}
        self._election: Callable[[Store], Election] | None = None

    def add(self, reconciler: Reconciler) -> Reconciler:
        if reconciler.name in self._by_name:
            raise ConfigError("name", f'two reconcilers are named "{reconciler.name}"; give one a name=')
        self._by_name[reconciler.name] = reconciler
        return reconciler

    def elect_leader(self, name: str, lease: Duration, renew_deadline: Duration, retry: Duration) -> None:
        record_name = f"reconcilers/{check_name(name, 'name')}"
        self._election = lambda store: Election(
            store, record_name, lease=lease, renew_deadline=renew_deadline, retry=retry
        )
        self._election(cast(Store, None))  # refuses bad durations now, not once the cache has synced

    async def run(self, cache: Cache, store: Store) -> None:
        """Until cancelled. Raises `ConfigError` for a kind, source or filter that the cache can never have."""
        if not self._by_name:
            return
        world, statistics = World(cache, store), {name: Statistics() for name in self._by_name}
        collect = partial(families, statistics)
        world.engine.collectors.append(collect)
        try:
            with world.engine.listen(world.own_writes.feed_settled):
                await _wait_for_gate(cache)
                self._check_queries(world)
                await _Leadership(world, [(each, statistics[name]) for name, each in self._by_name.items()]).run(
                    self._election and self._election(store)
                )
        finally:
            world.engine.collectors.remove(collect)

    def _check_queries(self, world: World) -> None:
        may_learn_more = any(not feed.readable for feed in world.state.not_live)
        for reconciler in self._by_name.values():
            for trigger in (reconciler._own, *reconciler._related):
                try:
                    Selection(world.state, trigger.query)
                except NotReady:
                    continue
                except BadQuery as error:
                    if not (may_learn_more and error.parameter == "kind"):
                        raise ConfigError(f"reconciler {reconciler.name}", str(error)) from None


class _Leadership:
    """On shutdown, passes get their grace while the lease is still renewed. If it is lost, they get none."""

    def __init__(self, world: World, reconcilers: list[tuple[Reconciler, Statistics]]) -> None:
        self._world = world
        self._reconcilers = reconcilers
        self._campaign = trio.CancelScope(shield=True)
        self._working: trio.CancelScope | None = None
        self._stopping = False

    async def run(self, election: Election | None) -> None:
        async with open_background() as nursery:
            nursery.start_soon(self._stand, election)
            try:
                await trio.sleep_forever()
            finally:
                self._stopping = True
                (self._working or self._campaign).cancel()

    async def _stand(self, election: Election | None) -> None:
        with self._campaign:
            while not self._stopping:
                await (self._work() if election is None else election.lead(self._work))

    async def _work(self) -> None:
        runners = [Runner(reconciler, self._world, statistics) for reconciler, statistics in self._reconcilers]

        async def end_passes_if_deposed() -> None:
            try:
                await trio.sleep_forever()
            finally:
                for runner in runners:
                    runner.end_passes(0)

        log.info("starting the reconcilers: %s", ", ".join(reconciler.name for reconciler, _ in self._reconcilers))
        try:
            async with open_background() as term:
                term.start_soon(end_passes_if_deposed)
                async with trio.open_nursery() as nursery:
                    self._working = nursery.cancel_scope
                    for runner in runners:
                        nursery.start_soon(runner.run)
        finally:
            self._working = None


async def _wait_for_gate(cache: Cache) -> None:
    while True:
        try:
            return await cache.ready(timeout=_SYNC_PATIENCE)
        except WaitTimeout as error:
            log.error("the reconcilers have not started, since the cache has not synced: %s", error)
