"""Keeps a cache in a state directory: restores it at the start, and saves it periodically and at the end."""

from __future__ import annotations

import fcntl
import logging
import os
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import trio

from cachewatch.cache import ConfigError, SourceState, format_duration
from cachewatch.pipeline import Engine, FailureLog, FeedError, Source, describe_error, open_background

from ._codec import FormatError
from ._restore import Restoration
from ._save import Capture, feeds_to_save

log = logging.getLogger("cachewatch")

_FIRST_SAVE_DELAY = 1.0
_BOUNDARY_PATIENCE = 5.0


class WarmStart:
    def __init__(self, directory: str | os.PathLike[str], interval: float) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise ConfigError("state_dir", f"expected a path, got {directory!r:.80}")
        self._directory = Path(directory)
        self._interval = interval
        self._saved: dict[str, object] = {}  # by source: how it stood when it was last saved
        self._failures = FailureLog("saving the cache")
        self._failed_saves = 0
        self._last_save = 0.0

    @asynccontextmanager
    async def keep(self, engine: Engine, sources: Sequence[Source]) -> AsyncIterator[None]:
        with _exclusive(self._directory):
            for source in sources:
                if source.warm_start:
                    await self._restore(engine, source, [*engine.state.sources, *(other.name for other in sources)])
            engine.collectors.append(self._metrics)
            try:
                async with open_background() as nursery:
                    nursery.start_soon(self._save_periodically, engine)
                    yield
            finally:
                with trio.CancelScope(shield=True):
                    await self._save_all(engine, final=True)

    def _path(self, source: str) -> Path:
        return self._directory / f"{source}.snapshot"

    async def _restore(self, engine: Engine, source: Source, taken_names: list[str]) -> None:
        path, restoration = self._path(source.name), Restoration(source)
        try:
            await restoration.read(path, taken_names)
        except FileNotFoundError:
            return
        except (FormatError, OSError) as error:
            aside = path.with_name(path.name + ".rejected")
            with suppress(OSError):
                path.replace(aside)
            log.warning("%s starts cold, and %s is set aside as %s: %s", source.name, path, aside.name, error)
            return
        await restoration.install(engine.writer)
        age = format_duration(max(0.0, time.time() - restoration.saved_at))
        log.info("%s: restored %d entities, saved %s ago", source.name, restoration.count, age)

    async def _save_periodically(self, engine: Engine) -> None:
        with trio.move_on_after(self._interval):
            await engine.gate.opened.wait()
            await trio.sleep(_FIRST_SAVE_DELAY)  # a crash should not cost the first sync
        while True:
            began = trio.current_time()
            await self._save_all(engine, final=False)
            await trio.sleep(max(self._interval, trio.current_time() - began))

    async def _save_all(self, engine: Engine, *, final: bool) -> None:
        for source in engine.sources:
            state = engine.state.sources.get(source.name)
            if not source.warm_start or state is None:
                continue
            with trio.move_on_after(0 if final else _BOUNDARY_PATIENCE):
                while _is_mid_batch(state):  # noqa: ASYNC110 - by the time an event woke us, the next could be on
                    await trio.sleep(0.01)
            # Until a feed has confirmed something, the file that we have is as good, and knows its own age.
            feeds = feeds_to_save(state)
            if _is_mid_batch(state) or not any(feed.confirmed for feed in feeds):
                continue
            standing = (
                [table.revision for each in (state, *state.hosted()) for table in each.tables.values()],
                [(feed.name, feed.version) for feed in feeds],
            )
            # An unchanged cache is saved at the end too, or the next start would take it to be older than it is.
            if standing != self._saved.get(source.name) or final:
                await self._save(engine, state, standing)

    async def _save(self, engine: Engine, source: SourceState, standing: object) -> None:
        path = self._path(source.name)
        try:
            await Capture(engine.state, source).write(path)
        except Exception as error:  # a full disk, or a hook or version of the source's own
            self._failed_saves += 1
            cause = (isinstance(error, OSError) and error.strerror) or describe_error(error)
            self._failures.record(FeedError(f"cannot write {path}: {cause}; serving goes on"))
        else:
            self._saved[source.name], self._last_save = standing, time.time()

    def _metrics(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        yield CounterMetricFamily("cachewatch_save_errors", "Snapshots that could not be saved.", self._failed_saves)
        yield GaugeMetricFamily("cachewatch_last_save_timestamp_seconds", "When one last was.", self._last_save)


def _is_mid_batch(source: SourceState) -> bool:
    return any(feed.in_batch and feed.readable for feed in source.feeds.values())


@contextmanager
def _exclusive(directory: Path) -> Iterator[None]:
    """The lock goes with the process, however that ends."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigError("state_dir", f"cannot use {directory}: {error.strerror}") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError("state_dir", f"another cachewatch is using {directory}") from None
        yield
    finally:
        os.close(lock)
