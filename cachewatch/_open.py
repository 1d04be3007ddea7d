"""`open_cache`: the pipeline, with a warm start if there is a state directory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, TypedDict

from cachewatch.base import Duration, PathLike, checked, parse_duration
from cachewatch.pipeline import AppliedBatch, Gate, Source
from cachewatch.reading import Cache, open_pipeline

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

__all__ = ["open_cache"]


class CacheOptions(TypedDict, total=False):
    """The keyword arguments of `open_cache`, for functions that pass them on."""

    max_staleness: Duration
    state_dir: PathLike | None
    save_interval: Duration
    ready_when_restored: bool
    registry: CollectorRegistry | None
    gate: Gate | None
    on_batch: Callable[[AppliedBatch], object] | None
    on_exit: Callable[[BaseException | None], object] | None


@checked
def open_cache(
    *sources: Source,
    max_staleness: Duration = "5m",
    state_dir: PathLike | None = None,
    save_interval: Duration = "1m",
    ready_when_restored: bool = False,
    registry: CollectorRegistry | None = None,
    gate: Gate | None = None,
    on_batch: Callable[[AppliedBatch], object] | None = None,
    on_exit: Callable[[BaseException | None], object] | None = None,
) -> AbstractAsyncContextManager[Cache]:
    """Run a cache of these sources for the length of an `async with`. `await cache.ready()` waits for the data.

    Readiness fails once a required feed has not been live for `max_staleness`.

    With a `state_dir` the cache is saved every `save_interval` and on exit, and starts with what was saved, flagged
    stale. That counts as ready only with `ready_when_restored`.

    Metrics are in `registry` for as long as the cache runs. `gate.set()` is called when the gate opens, `on_batch`
    after each whole batch, and `on_exit` with the error that ended the block, or None, once nothing runs any more.
    """
    keeper = None
    if state_dir is not None:
        from cachewatch.replication import WarmStart  # only those who save pay for the import

        keeper = WarmStart(state_dir, parse_duration(save_interval)).keep
    return open_pipeline(
        sources,
        keeper,
        max_staleness=max_staleness,
        ready_when_restored=ready_when_restored,
        registry=registry,
        gate=gate,
        on_batch=on_batch,
        on_exit=on_exit,
    )
