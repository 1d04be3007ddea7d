"""`open_cache`: the life of a cache, with a warm start if there is a state directory."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, TypedDict

import trio

from cachewatch.base import ConfigError, Duration, PathLike, Rule, checked, is_async, parse_duration
from cachewatch.pipeline import AppliedBatch, Engine, Gate, ReadinessRule, Source
from cachewatch.reading import Cache, Gauge, Meters
from cachewatch.tasks import open_background

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from cachewatch.history import History

log = logging.getLogger("cachewatch")

_Directory = Annotated[PathLike | None, Rule(from_python=lambda path: "." if path == "" else path)]


class CacheOptions(TypedDict, total=False):
    """The keyword arguments of `open_cache`, for functions that pass them on."""

    max_staleness: Duration
    state_dir: PathLike | None
    save_interval: Duration
    ready_when_restored: bool
    history: History | bool
    registry: CollectorRegistry | None
    gauges: Iterable[Gauge]
    gate: Gate | None
    on_batch: Callable[[AppliedBatch], object] | None
    on_exit: Callable[[BaseException | None], object] | None


@checked
@asynccontextmanager
async def open_cache(
    *sources: Source,
    max_staleness: Duration = "5m",
    state_dir: _Directory = None,
    save_interval: Duration = "1m",
    ready_when_restored: bool = False,
    history: History | bool = False,
    registry: CollectorRegistry | None = None,
    gauges: Iterable[Gauge] = (),
    gate: Gate | None = None,
    on_batch: Callable[[AppliedBatch], object] | None = None,
    on_exit: Callable[[BaseException | None], object] | None = None,
) -> AsyncIterator[Cache]:
    """Run a cache of these sources for the length of an `async with`. `await cache.ready()` waits for the data.

    Every setting is checked before anything starts.

    Args:
        max_staleness: Readiness fails once a required feed has not been live for this long.
        state_dir: Where state is kept between runs; it is made with mode 0700. The cache is saved there, and starts
            with what was saved, flagged stale.
        save_interval: How often a changed cache is saved in `state_dir`. It is also saved on exit.
        ready_when_restored: Restored data counts as ready, before its feeds have confirmed it.
        history: Keep every change, for `at` and `history`. `True` takes the defaults of `History`.
        registry: A Prometheus registry, which has the cache's metrics for as long as it runs.
        gauges: Metrics of your own, to be served with the cache's.
        gate: An object whose `set()` is called when the gate opens, such as a `threading.Event`.
        on_batch: Called after each whole batch.
        on_exit: Called with the error that ended the cache, or None, once nothing runs any more.
    """
    _check_hooks(gate, on_batch=on_batch, on_exit=on_exit)
    engine = Engine(ReadinessRule(parse_duration(max_staleness), ready_when_restored), gate, on_batch)
    plan = engine.plan(sources)
    if gauges := list(gauges):
        engine.collectors.append(Meters(engine.state, gauges).collect)
    kept: AbstractAsyncContextManager[None] = nullcontext()
    if state_dir is not None:
        from cachewatch.replication import WarmStart  # only those who save pay for the import

        kept = WarmStart(state_dir, parse_duration(save_interval)).keep(engine, sources)
    recorded = nullcontext() if history is False or history is None else _recording(engine, history, state_dir, sources)
    with nullcontext() if registry is None else _registered(engine, registry), _reporting_exit(engine, on_exit):
        async with kept, recorded, open_background() as nursery:
            engine.start(nursery, plan)
            yield Cache(engine)


def _recording(
    engine: Engine, history: object, state_dir: PathLike | None, sources: Iterable[Source]
) -> AbstractAsyncContextManager[None]:
    from cachewatch._replicas import UpstreamSource  # only those who keep history pay for the imports
    from cachewatch.history import History, Recorder
    from cachewatch.replication import Catalog

    if not isinstance(settings := History() if history is True else history, History):
        raise ConfigError("history", f"expected True, False or a History, got {history!r:.80}")
    classes = [kind for source in sources for kind in getattr(source, "__classes__", ())]
    return Recorder(engine, settings, state_dir, Catalog(UpstreamSource.origins, classes)).keep()


def _check_hooks(gate: Gate | None, **callbacks: object) -> None:
    if gate is not None and not callable(getattr(gate, "set", None)):
        raise ConfigError("gate", f"expected an object with a set() method, got {gate!r:.80}")
    for name, callback in callbacks.items():
        if callback is not None and (not callable(callback) or is_async(callback)):
            raise ConfigError(name, f"expected a plain function, got {callback!r:.80}")


@contextmanager
def _registered(engine: Engine, registry: CollectorRegistry) -> Iterator[None]:
    from cachewatch.reading import CacheCollector  # only those who want metrics pay for the import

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
