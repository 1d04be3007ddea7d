"""The cache as a Trio program holds it, and its lifetime."""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack, overload

import trio

from cachewatch.base import ConfigError, Duration, is_async, parse_duration
from cachewatch.cache import Filters, Query, check_function
from cachewatch.pipeline import AppliedBatch, Engine, Gate, ReadinessRule, Source
from cachewatch.tasks import open_background

from ._reader import Reader
from ._wait import Blocked, Wait, WaitTimeout
from ._watch import Watch

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


V = TypeVar("V")
T = TypeVar("T")


log = logging.getLogger("cachewatch")

#: Is entered before the actors start and left after they have stopped, to restore and save the cache.
Keeper: TypeAlias = Callable[[Engine, Sequence[Source]], AbstractAsyncContextManager[None]]


class Cache(Reader):
    """What `open_cache` gives: the synchronous reads, and ways to wait."""

    async def ready(self, *, timeout: Duration | None = None) -> None:
        """Wait for the gate to open. `WaitTimeout` names the feeds that hold it, and their errors."""
        engine, seconds = self._engine, _seconds(timeout)
        with trio.move_on_after(seconds):
            await engine.until(engine.gate.opened.is_set)
        if engine.closed:
            raise engine.closed_error()
        if not engine.gate.opened.is_set():
            raise WaitTimeout(seconds, sorted(f.describe() for f in engine.gate.holders() or engine.gate.untried()))

    @overload
    def watch(self, kind: type[V], **filters: Unpack[Filters]) -> Watch[V]: ...
    @overload
    def watch(self, kind: str | Sequence[type | str] | None = None, **filters: Unpack[Filters]) -> Watch[Any]: ...
    def watch(self, kind: type | str | Sequence[type | str] | None = None, **filters: Unpack[Filters]) -> Watch[Any]:
        """Follow one kind, several or all: the current state, then the changes."""
        return Watch(self._engine, Query(kind, **filters))

    async def wait_for(
        self,
        condition: Callable[[Reader], T | Blocked | None],
        *,
        timeout: Duration | None = None,
        quiet_for: Duration = 0,
        on_progress: Callable[[tuple[str, ...]], object] | None = None,
    ) -> T:
        """Wait until `condition(reader)` gives something true, and has done so for `quiet_for`; return that.

        It is evaluated between whole batches, and counts only while every feed that it reads is live. Keep it quick
        and free of side effects. `on_progress` is told what blocks the wait, whenever that changes.
        """
        check_function("condition", condition)
        if on_progress is not None:
            check_function("on_progress", on_progress)
        quiet = parse_duration(quiet_for, "quiet_for", allow_zero=True)
        result: T = await Wait(self._engine, condition, quiet, on_progress).run(_seconds(timeout))
        return result


def _seconds(timeout: Duration | None) -> float:
    return math.inf if timeout is None else parse_duration(timeout, "timeout", allow_zero=True)


@asynccontextmanager
async def open_pipeline(
    sources: Sequence[Source],
    keeper: Keeper | None = None,
    *,
    max_staleness: Duration = "5m",
    ready_when_restored: bool = False,
    registry: CollectorRegistry | None = None,
    gate: Gate | None = None,
    on_batch: Callable[[AppliedBatch], object] | None = None,
    on_exit: Callable[[BaseException | None], object] | None = None,
) -> AsyncIterator[Cache]:
    """Validate everything, then run the actors for the length of the block."""
    _check_hooks(gate, on_batch=on_batch, on_exit=on_exit)
    rule = ReadinessRule(parse_duration(max_staleness, "max_staleness"), ready_when_restored)
    engine = Engine(rule, gate, on_batch)
    plan = engine.plan(sources)
    with _registered(engine, registry), _reporting_exit(engine, on_exit):
        async with keeper(engine, sources) if keeper else nullcontext(), open_background() as nursery:
            engine.start(nursery, plan)
            yield Cache(engine)


def _check_hooks(gate: Gate | None, **callbacks: object) -> None:
    if gate is not None and not callable(getattr(gate, "set", None)):
        raise ConfigError("gate", f"expected an object with a set() method, got {gate!r:.80}")
    for name, callback in callbacks.items():
        if callback is not None and (not callable(callback) or is_async(callback)):
            raise ConfigError(name, f"expected a plain function, got {callback!r:.80}")


@contextmanager
def _registered(engine: Engine, registry: CollectorRegistry | None) -> Iterator[None]:
    if registry is None:
        yield
        return
    from ._metrics import CacheCollector  # only those who want metrics pay for the import

    collector = CacheCollector(engine)
    try:
        registry.register(collector)
    except (ValueError, AttributeError) as error:
        raise ConfigError("registry", "expected a Prometheus registry that holds no other cache") from error
    try:
        yield
    finally:
        registry.unregister(collector)


@contextmanager
def _reporting_exit(engine: Engine, on_exit: Callable[[BaseException | None], object] | None) -> Iterator[None]:
    ended_by = None
    try:
        yield
    except BaseException as error:
        ended_by = None if isinstance(error, trio.Cancelled) else error
        raise
    finally:
        engine.close(ended_by)
        try:
            if on_exit is not None:
                on_exit(ended_by)
        except Exception:
            log.exception("on_exit failed")
