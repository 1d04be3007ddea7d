"""The daemon: one cache, its HTTP server and the extensions, until a signal ends them."""

import contextlib
import logging
import os
import resource
import signal
import time
from collections.abc import AsyncIterator, Callable

import attrs
import trio
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

import cachewatch
from cachewatch.base import ConfigError, format_duration, some_of
from cachewatch.pipeline import Source
from cachewatch.reading import Cache, engine_of
from cachewatch.server import Route, bind
from cachewatch.tasks import Signal, open_background

from ._config import Config, blame_origin
from ._logging import set_up_logging
from ._memory import MemoryKeeper, count_entities, manual_collection
from ._running_sources import RunningSources
from ._state_dir import make_state_dir, with_write_token
from ._systemd import Notifier

log = logging.getLogger("cachewatch.daemon")

#: A change to any other top-level key needs a restart.
_RELOADABLE = frozenset({"sources", "max_staleness", "log_level", "log_format"})
_WANTED_DESCRIPTORS = 65536


def run_daemon(load_config: Callable[[], Config]) -> None:
    daemon = Daemon(load_config)
    _raise_descriptor_limit()
    with manual_collection():
        trio.run(daemon.run)


class Daemon:
    def __init__(self, load_config: Callable[[], Config]) -> None:
        self._load_config = load_config
        self._config = load_config()
        self._log_handler = set_up_logging(self._config.log_level, self._config.log_format)
        self._systemd = Notifier()
        self._registry = _process_registry()
        self._reload_wanted = Signal()
        self._serving = trio.CancelScope()
        self._has_been_ready = False

    async def run(self) -> None:
        try:
            with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
                async with open_background() as nursery:
                    nursery.start_soon(self._obey, signals)
                    nursery.start_soon(self._systemd.feed_watchdog)
                    with self._serving, blame_origin(self._config.settings):
                        await self._serve()
        finally:
            self._log_handler.end_window()

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                self._reload_wanted.set()
            elif not self._serving.cancel_called:
                log.info("stopping on %s", signal.Signals(number).name)
                self._systemd.stopping()
                self._serving.cancel()
            elif number == signal.SIGINT:
                os._exit(1)  # Ctrl-C again: don't wait for a clean end.

    async def _serve(self) -> None:
        config = self._config
        make_state_dir(config)
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            sockets = await enter(bind(with_write_token(config)))
            own_sources: list[Source] = []
            for extension in config.extensions:
                own_sources += await enter(extension.sources())
            sources = RunningSources(await enter(open_background()), own_sources)
            cache = await enter(self._open_cache(await sources.start(config.sources)))
            routes: list[Route] = []
            for extension in config.extensions:
                routes += await enter(extension.run(cache, self._registry))
            server = await enter(sockets.serve(cache, self._registry, routes))
            if server.probe_url:
                log.info("probes and metrics are on %s", server.probe_url)
            log.info("cachewatch %s is listening on %s", cachewatch.__version__, server.url)

            nursery = await enter(open_background())
            nursery.start_soon(MemoryKeeper(engine_of(cache).state).run)
            nursery.start_soon(self._report_readiness, cache)
            while True:
                await self._reload_wanted.wait()
                await self._reload(cache, sources)

    def _open_cache(self, sources: list[Source]) -> contextlib.AbstractAsyncContextManager[Cache]:
        config = self._config
        return cachewatch.open_cache(
            *sources,
            max_staleness=config.max_staleness,
            state_dir=config.state_dir,
            save_interval=config.save_interval,
            ready_when_restored=config.ready_when_restored,
            registry=self._registry,
        )

    async def _report_readiness(self, cache: Cache) -> None:
        engine = engine_of(cache)
        started = time.monotonic()
        was_ready = False
        while True:
            ready = engine.is_ready()
            if ready and not self._has_been_ready:
                self._has_been_ready = True
                log.info(
                    "ready after %s: %d entities",
                    format_duration(time.monotonic() - started),
                    count_entities(engine.state),
                )
                self._systemd.ready()
            elif ready and not was_ready:
                log.info("ready again")
            elif was_ready and not ready:
                log.warning("not ready: %s", _reasons(cache))
            self._systemd.status("ready" if ready else f"not ready: {_reasons(cache)}")
            was_ready = ready
            self._log_handler.end_window_if_due()
            with trio.move_on_after(1):
                await (trio.Event() if engine.gate.opened.is_set() else engine.gate.opened).wait()

    async def _reload(self, cache: Cache, sources: RunningSources) -> None:
        self._log_handler.end_window()  # The answer to a person's request must not be taken for a flood.
        if self._has_been_ready:
            self._systemd.reloading()
        try:
            config = self._load_config()
            summary = await sources.replace(cache, config.sources)
        except ConfigError as error:
            log.error("the new config is refused, and the old one stays: %s", error)
        except Exception:
            log.exception("the new config is refused, and the old one stays")
        else:
            engine = engine_of(cache)
            engine.rule = attrs.evolve(engine.rule, max_staleness=config.max_staleness)
            set_up_logging(config.log_level, config.log_format)
            if pending := _changed_keys(self._config, config) - _RELOADABLE:
                log.warning("these changes take effect only after a restart: %s", ", ".join(sorted(pending)))
            log.info("reloaded the config: %s", summary)
        if self._has_been_ready:
            self._systemd.ready()


def _changed_keys(old: Config, new: Config) -> set[str]:
    return {key for key in {*old.settings, *new.settings} if old.settings.get(key) != new.settings.get(key)}


def _reasons(cache: Cache) -> str:
    return some_of(line.removeprefix("[-]") for line in cache.readiness().lines if line.startswith("[-]")) or "syncing"


def _process_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    build = Gauge("cachewatch_build_info", "The version that runs.", ["version"], registry=registry)
    build.labels(cachewatch.__version__).set(1)
    return registry


def _raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 would let clients use up the descriptors that feeds need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
