"""Running all that is registered on a `Control`, from Trio, asyncio or a blocking program."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Unpack

import trio

from cachewatch._open import CacheOptions, open_cache
from cachewatch._start import Handle, opened_from_asyncio, start_opened
from cachewatch.base import ConfigError
from cachewatch.pipeline import Source
from cachewatch.reading import Cache, engine_of
from cachewatch.store import SQLiteStore, Store, StoreError
from cachewatch.tasks import FailureLog, Kept, Patience, in_asyncio, open_background, retry

from ._control import Control, Registry, Running, registry_of
from ._election import STORE_SOURCE
from ._metrics import health_family, job_families, reconciler_families
from ._occurrences import Orphans
from ._rechecks import Rechecks
from ._standing import QueryHealth
from ._triggers import TriggerRunner
from .jobs import (
    Janitor,
    Jobs,
    Outside,
    Records,
    View,
    Workers,
)
from .pools import DeclaredPools, Ledger, Operations, Pools, PoolState

log = logging.getLogger("cachewatch.control")

_FIRST_TRY_TIMEOUT = 5


@contextlib.asynccontextmanager
async def open_control(
    control: Control, *sources: Source, store: Store | str | os.PathLike[str], **options: Unpack[CacheOptions]
) -> AsyncIterator[Cache]:
    """Run a cache of these sources and of the store, and on it all that is registered, for an `async with`.

    `store` is one that is open, or the path of a SQLite file. The options are those of `open_cache`. Jobs that are
    running when the block ends are cancelled and go back to the queue.

    Under asyncio it runs in a thread, and `on_asyncio` functions on the caller's loop. It then opens `store` too.
    """
    if in_asyncio():
        async with opened_from_asyncio(partial(_open_with_store, control, sources, store, options)) as cache:
            yield cache
        return
    if not isinstance(control, Control):
        raise ConfigError("control", f"expected a Control, got {control!r:.80}")
    async with (
        contextlib.nullcontext(store) if isinstance(store, Store) else SQLiteStore(store) as opened,
        open_cache(*sources, store_source(control, opened), **options) as cache,
        run_control(control, cache, opened),
    ):
        yield cache


def start_control(
    control: Control, *sources: Source, store: Store | str | os.PathLike[str], **options: Unpack[CacheOptions]
) -> Handle:
    """As `open_control`, in a thread, for a blocking program. It opens `store`, and runs until the handle is closed.

    Call the async methods of `control.jobs`, `.pools` and `.store` without `await`.
    """
    return start_opened(partial(_open_with_store, control, sources, store, options))


@contextlib.asynccontextmanager
async def _open_with_store(
    control: Control, sources: Iterable[Source], store: Store | str | os.PathLike[str], options: CacheOptions
) -> AsyncIterator[Cache]:
    async with (
        store if isinstance(store, Store) else SQLiteStore(store) as opened,
        open_control(control, *sources, store=opened, **options) as cache,
    ):
        yield cache


def store_source(control: Control, store: Store) -> Source:
    return store.source(registry_of(control).kinds.values(), STORE_SOURCE)


@contextlib.asynccontextmanager
async def run_control(control: Control, cache: Cache, store: Store) -> AsyncIterator[None]:
    """The cache must have the `store_source`. It need not be ready, nor the store reachable."""
    registry = registry_of(control)
    registry.check_idle()
    for trigger in registry.triggers.values():
        registry.check_actions(trigger)
    engine, handlers, lease, ledger = engine_of(cache), registry.handlers, registry.lease, Ledger(store)
    records, operations = Records(store, ledger), Operations()
    view = View(cache, STORE_SOURCE, records)
    workers = Workers(view, handlers, registry.workers, lease)
    janitor = Janitor(view, workers, handlers, lease, registry.retention, registry.max_history)
    runners = [TriggerRunner(trigger, engine, records, handlers, lease) for trigger in registry.triggers.values()]
    rechecks = Rechecks(view, registry.triggers, lease)
    orphans = Orphans(view, rechecks, registry.triggers, handlers, lease, registry.retention)
    health = QueryHealth(engine, STORE_SOURCE, registry.queries())

    def collect() -> list[Any]:
        families = [*job_families(view, operations, runners), health_family(health)]
        statistics = registry.reconcilers.statistics
        return [*families, *reconciler_families(statistics)] if statistics else families

    jobs = Jobs(view, handlers, Outside(view, handlers, workers, lease))
    registry.running = Running(cache, store, jobs, Pools(ledger, view, operations, engine.portal))
    engine.collectors.append(collect)
    chores: list[Callable[[], Awaitable[object]]] = [workers.run, janitor.run, health.run, rechecks.run, orphans.run]
    patience = Patience()
    try:
        with view.following():
            async with _holding(registry.kept), open_background() as nursery:
                await _start_declaring(registry, ledger, nursery)
                for run in (*chores, *(runner.run for runner in runners)):
                    patience.start_soon(nursery, run)
                # Reconcilers are the first to stop, since they use the rest.
                async with registry.collections.running(store), open_background() as reconciling:
                    patience.start_soon(reconciling, partial(registry.reconcilers.run, cache, store))
                    try:
                        yield
                    finally:
                        patience.run_out()
    finally:
        engine.collectors.remove(collect)
        registry.running = None


@contextlib.asynccontextmanager
async def _holding(resources: Iterable[Kept[Any]]) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        for resource in resources:
            await stack.enter_async_context(resource.held())
        yield


async def _start_declaring(registry: Registry, ledger: Ledger, nursery: trio.Nursery) -> None:
    """Put the declared pools into the store: now if it answers, else in the background."""
    with trio.move_on_after(_FIRST_TRY_TIMEOUT), contextlib.suppress(StoreError):
        return await _declare(registry, ledger)
    failures = FailureLog("putting the pools into the store")
    return nursery.start_soon(retry, lambda: _declare(registry, ledger), (StoreError, ConfigError), failures)


async def _declare(registry: Registry, ledger: Ledger) -> None:
    await ledger.read()
    tree = (await ledger.change(lambda state: _with_declared(state, registry.declared))).tree
    for handler in registry.handlers.values():
        try:
            handler.place(tree)
        except ConfigError as error:  # not fatal: the pool may be made while we run
            log.warning('jobs of the action "%s" are refused for now: %s', handler.action, error.problem)


def _with_declared(state: PoolState, declared: DeclaredPools) -> PoolState | None:
    tree = declared.applied_to(state.tree)
    return None if tree.nodes == state.tree.nodes else state._replace(tree=tree)
