"""The daemon: one cache, its HTTP server and the control, until a signal ends them; and what systemd is told."""

import contextlib
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping, MutableMapping, Sequence
from functools import partial

import attrs
import trio
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

import cachewatch
from cachewatch.base import ConfigError, format_duration, parse_duration, printable, some_of
from cachewatch.pipeline import Source
from cachewatch.reading import Cache, engine_of
from cachewatch.server import Route, Settings, bind
from cachewatch.tasks import Signal, open_background

from ._config import Config, blame_origin
from ._juju_apis import JujuAPIs
from ._logging import set_up_logging
from ._memory import MemoryKeeper, count_entities, manual_collection
from ._sources import ConfiguredSource
from ._state_dir import make_state_dir, make_write_token

log = logging.getLogger("cachewatch.daemon")

#: A change to any other top-level key needs a restart.
_RELOADABLE = frozenset({"sources", "max_staleness", "log_level", "log_format"})
_WANTED_DESCRIPTORS = 65536


def run_daemon(load_config: Callable[[], Config]) -> None:
    daemon = Daemon(load_config)
    _raise_descriptor_limit()
    with manual_collection():
        trio.run(daemon.run)


@attrs.frozen
class _Running:
    configured: ConfiguredSource
    source: Source
    scope: trio.CancelScope


class RunningSources:
    """Holds each configured source open. `fixed` are sources that the config file has no say in."""

    def __init__(self, nursery: trio.Nursery, fixed: Sequence[Source]) -> None:
        self._nursery = nursery
        self._fixed = fixed
        self._running: dict[str, _Running] = {}

    async def start(
        self, configured: Sequence[ConfiguredSource], new_history: "cachewatch.History | None"
    ) -> list[Source]:
        self._running = {each.name: await self._open(each, new_history) for each in configured}
        return self._sources(self._running)

    async def replace(self, cache: Cache, configured: Sequence[ConfiguredSource]) -> str:
        """Make the cache run these, leaving alone those whose settings are the same. Says what changed."""
        before = self._running
        after: dict[str, _Running] = {}
        try:
            for each in configured:
                old = before.get(each.name)
                after[each.name] = old if old and old.configured.setting == each.setting else await self._open(each)
            await engine_of(cache).set_sources(self._sources(after))
            self._running = after
        finally:
            for running in (*before.values(), *after.values()):
                if self._running.get(running.configured.name) is not running:
                    running.scope.cancel()
        changes = [f"removed {name}" for name in before if name not in after]
        changes += [f"added {name}" for name in after if name not in before]
        changes += [f"restarted {name}" for name in after if before.get(name, after[name]) is not after[name]]
        return ", ".join(changes) or "no source changed"

    def _sources(self, running: dict[str, _Running]) -> list[Source]:
        return [*(each.source for each in running.values()), *self._fixed]

    async def _open(self, configured: ConfiguredSource, new_history: "cachewatch.History | None" = None) -> _Running:
        async def hold(task_status: trio.TaskStatus[_Running]) -> None:
            with trio.CancelScope() as scope:
                async with configured.open(new_history) as source:
                    task_status.started(_Running(configured, source, scope))
                    await trio.sleep_forever()

        running: _Running = await self._nursery.start(hold)
        return running


class Daemon:
    def __init__(self, load_config: Callable[[], Config]) -> None:
        self._load_config = load_config
        self._config = load_config()
        self._log_handler = set_up_logging(**self._config.log)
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
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            if state_dir := config.cache["state_dir"]:
                make_state_dir(state_dir)
            settings = with_write_token(config)
            sockets = await enter(bind(settings))
            own_sources: list[Source] = []
            if config.control:
                store, source = await enter(config.control.open_store())
                own_sources.append(source)
            sources = RunningSources(await enter(open_background()), own_sources)
            history, for_demo = stack.enter_context(config.history.open()) if config.history else (None, None)
            started = await sources.start(config.sources, for_demo)
            cache = await enter(
                cachewatch.open_cache(*started, registry=self._registry, history=history or False, **config.cache)
            )
            routes: Sequence[Route] = await enter(config.control.run(cache, store)) if config.control else ()
            apis = JujuAPIs(await enter(open_background()), cache, settings, state_dir)
            await apis.serve(config.juju_apis)
            views = partial(_job_views, config)
            server = await enter(sockets.serve(cache, self._registry, [*routes, apis.route], views))
            if config.history:
                log.info("%s", config.history.describe())
            if server.probe_url:
                log.info("probes and metrics are on %s", server.probe_url)
            log.info("cachewatch %s is listening on %s", cachewatch.__version__, server.url)

            nursery = await enter(open_background())
            nursery.start_soon(MemoryKeeper(engine_of(cache).state).run)
            nursery.start_soon(self._report_readiness, cache)
            while True:
                await self._reload_wanted.wait()
                await self._reload(cache, sources, apis)

    async def _report_readiness(self, cache: Cache) -> None:
        engine = engine_of(cache)
        started = time.monotonic()
        was_ready = False
        while True:
            ready = engine.is_ready()
            if ready and not self._has_been_ready:
                self._has_been_ready = True
                took = format_duration(time.monotonic() - started)
                log.info("ready after %s: %d entities", took, count_entities(engine.state))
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

    async def _reload(self, cache: Cache, sources: RunningSources, apis: JujuAPIs) -> None:
        self._log_handler.end_window()  # The answer to a person's request must not be taken for a flood.
        if self._has_been_ready:
            self._systemd.reloading()
        try:
            config = self._load_config()
            async with apis.changing_to(config.juju_apis):
                summary = await sources.replace(cache, config.sources)
        except ConfigError as error:
            log.error("the new config is refused, and the old one stays: %s", error)
        except Exception:
            log.exception("the new config is refused, and the old one stays")
        else:
            engine = engine_of(cache)
            engine.rule = attrs.evolve(engine.rule, max_staleness=parse_duration(config.cache["max_staleness"]))
            set_up_logging(**config.log)
            if config.control is not None:
                config.control.log_mistakes()
            if pending := _changed_keys(self._config, config) - _RELOADABLE:
                log.warning("these changes take effect only after a restart: %s", ", ".join(sorted(pending)))
            log.info("reloaded the config: %s", summary)
        if self._has_been_ready:
            self._systemd.ready()


def with_write_token(config: Config) -> Settings:
    """The server's settings, with a token of our own making if there are writing routes and no token for them."""
    server = config.server
    if not config.control or server.token_file or server.write_token_file:
        return server
    return server.with_write_token(make_write_token(config.cache["state_dir"]))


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


def _job_views(config: Config) -> Mapping[str, object]:
    from ._job_views import job_views  # so that a daemon which no one looks at never loads it

    return job_views(config.control.control if config.control else None)


class Notifier:
    """Tells systemd how the daemon is doing, by the protocol of sd_notify(3). Does nothing outside systemd."""

    def __init__(self, environ: MutableMapping[str, str] = os.environ) -> None:
        # Taken out of the environment, so that the commands we run cannot speak for us.
        address = environ.pop("NOTIFY_SOCKET", "")
        microseconds = environ.pop("WATCHDOG_USEC", "")
        watched = environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog = int(microseconds) / 1e6 if watched and microseconds.isdecimal() else 0
        self._status = ""

    def ready(self) -> None:
        self._send("READY=1")

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._send(f"STATUS={printable(text)[:1000]}")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    async def feed_watchdog(self) -> None:
        """Runs on the loop, so the signs of life stop when the loop hangs, and not when an upstream does."""
        while self._address and self._watchdog:
            self._send("WATCHDOG=1")
            await trio.sleep(self._watchdog / 3)

    def _send(self, message: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.setblocking(False)
                sock.sendto(message.encode(), self._address)
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
