"""The lifetime of one cache."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeAlias

import trio

from cachewatch._checks import is_async
from cachewatch.cache import ConfigError, Duration, parse_duration

from ._background import open_background
from ._cache import Cache
from ._engine import AppliedBatch, Engine
from ._gate import Gate
from ._health import ReadinessRule
from ._source import Source

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

log = logging.getLogger("cachewatch")

#: Is entered before the actors start and left after they have stopped, to restore and save the cache.
Keeper: TypeAlias = Callable[[Engine, Sequence[Source]], AbstractAsyncContextManager[None]]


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
