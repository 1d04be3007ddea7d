"""Running a `Control`."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, Unpack

import trio

from cachewatch._open import CacheOptions, open_cache
from cachewatch.base import ConfigError
from cachewatch.pipeline import Engine, Source
from cachewatch.reading import Cache, engine_of
from cachewatch.store import SQLiteStore, Store, StoreError
from cachewatch.tasks import FailureLog, open_background, retry

from ._control import STORE_SOURCE, Control, Running
from ._triggers import Firing
from .jobs import Janitor, Jobs, Records, View, Workers, Workload
from .pools import Books, Declared, Ledger, Pools

log = logging.getLogger("cachewatch.control")

_FIRST_TRY_TIMEOUT = 5


@contextlib.asynccontextmanager
async def open_control(
    control: Control, *sources: Source, store: Store | str | os.PathLike[str], **options: Unpack[CacheOptions]
) -> AsyncIterator[Cache]:
    """Run a cache of these sources and of the store, and on it all that is registered, for an `async with`.

    `store` is one that is open, or the path of a SQLite file. The options are those of `open_cache`. Jobs that are
    running when the block ends are cancelled and go back to the queue.
    """
    if not isinstance(control, Control):
        raise ConfigError("control", f"expected a Control, got {control!r:.80}")
    async with (
        contextlib.nullcontext(store) if isinstance(store, Store) else SQLiteStore(store) as opened,
        open_cache(*sources, store_source(control, opened), **options) as cache,
        run_control(control, cache, opened),
    ):
        yield cache


def store_source(control: Control, store: Store) -> Source:
    return store.source(control._kinds.values(), STORE_SOURCE)


@contextlib.asynccontextmanager
async def run_control(control: Control, cache: Cache, store: Store) -> AsyncIterator[None]:
    """The cache must have the `store_source`. It need not be ready, nor the store reachable."""
    control._check_idle()
    for trigger in control._triggers.values():
        control._check_action(trigger.action)
    engine, handlers, lease, ledger = engine_of(cache), control._handlers, control._lease, Ledger(store)
    records, view = Records(store, ledger), View(engine, STORE_SOURCE, ledger)
    jobs, pools = Jobs(cache, records, ledger, view, handlers), Pools(ledger, Workload(cache, records, view))
    workers = Workers(cache, records, ledger, view, handlers, count=control._workers, lease=lease)
    retention: dict[str, Any] = {"retention": control._retention, "max_history": control._max_history}
    janitor = Janitor(records, ledger, view, workers, handlers, lease=lease, **retention)
    firings = [Firing(trigger, engine, jobs, lease) for trigger in control._triggers.values()]

    control._running = Running(cache, store, jobs, pools)
    try:
        with view.following(), _measured(engine, jobs, pools, firings):
            async with open_background() as nursery, contextlib.AsyncExitStack() as parts:
                if not await _try_to_declare(control, ledger, _FIRST_TRY_TIMEOUT):
                    failures = FailureLog("putting the pools into the store")
                    nursery.start_soon(retry, lambda: _declare(control, ledger), (StoreError, ConfigError), failures)
                for run in (workers.run, janitor.run, *(firing.run for firing in firings)):
                    nursery.start_soon(run)
                for part in control._parts:
                    await parts.enter_async_context(part())
                reconciling = await parts.enter_async_context(open_background())  # the first to stop: it uses the rest
                reconciling.start_soon(control._reconcilers.run, cache, store, name="cachewatch reconcilers")
                yield
    finally:
        control._running = None


async def _try_to_declare(control: Control, ledger: Ledger, timeout: float) -> bool:
    with trio.move_on_after(timeout), contextlib.suppress(StoreError):
        await _declare(control, ledger)
        return True
    return False


async def _declare(control: Control, ledger: Ledger) -> None:
    await ledger.read()
    tree = (await ledger.change(lambda books: _with_declared(books, control._declared))).tree
    for handler in control._handlers.values():
        try:
            handler.place(tree)
        except ConfigError as error:  # not fatal: the pool may be made while we run
            log.warning('jobs of the action "%s" are refused for now: %s', handler.action, error.problem)


def _with_declared(books: Books, declared: Declared) -> Books | None:
    tree = declared.applied_to(books.tree)
    return None if tree.nodes == books.tree.nodes else books._replace(tree=tree)


@contextlib.contextmanager
def _measured(engine: Engine, jobs: Jobs, pools: Pools, firings: list[Firing]) -> Iterator[None]:
    def collector() -> Iterable[Any]:
        from ._metrics import collect  # only those who want metrics pay for the import

        return list(collect(jobs, pools, firings))

    engine.collectors.append(collector)
    try:
        yield
    finally:
        engine.collectors.remove(collector)
