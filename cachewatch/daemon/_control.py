"""The extension that acts: the store, pools, actions, triggers and plugins."""

import contextlib
import functools
import hashlib
import inspect
import logging
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry

from cachewatch.base import ConfigError, describe_error
from cachewatch.control import STORE_SOURCE, Control, run_control, store_source
from cachewatch.control.pools import DeclarationError
from cachewatch.pipeline import Source
from cachewatch.reading import Cache
from cachewatch.server import Route, job_routes, pool_routes
from cachewatch.store import SQLiteStore, Store

from ._collections_config import add_collections
from ._config import Config
from ._control_config import add_actions, add_pools, add_triggers, check_pools, read_control
from ._extensions import Extension
from ._setting import Readers, Setting
from ._state_dir import default_state_dir
from ._user_code import load_function

log = logging.getLogger("cachewatch.daemon")

STORE_FILE_NAME = "store.db"


class ControlExtension(Extension):
    has_writing_routes = True

    def __init__(self, control: Control, store: Store | Path | None) -> None:
        """A path is that of a SQLite file in a state directory. With None, nothing outlasts the daemon."""
        self._control = control
        self._store = store

    @contextlib.asynccontextmanager
    async def sources(self) -> AsyncIterator[Sequence[Source]]:
        with self._choose_store() as store:
            async with store as self._opened:
                yield [store_source(self._control, store)]

    @contextlib.asynccontextmanager
    async def run(self, cache: Cache, registry: CollectorRegistry) -> AsyncIterator[Sequence[Route]]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(run_control(self._control, cache, self._opened))
            except DeclarationError as error:
                raise ConfigError("pools", f"with the pools that the store holds already, {error}") from error
            yield [*job_routes(self._control.jobs), *pool_routes(self._control.pools)]

    @contextlib.contextmanager
    def _choose_store(self) -> Iterator[Store]:
        if isinstance(self._store, Store):
            yield self._store
        elif self._store is None:
            with tempfile.TemporaryDirectory(prefix="cachewatch-") as directory:
                yield SQLiteStore(Path(directory, STORE_FILE_NAME))
        else:
            try:
                self._store.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                problem = f"jobs need a place to be kept, and {self._store.parent} can't be made: {error.strerror}"
                raise ConfigError("state_dir", problem) from error
            log.info("jobs are kept in %s", self._store)
            yield SQLiteStore(self._store)


def configure(settings: Mapping[str, Setting], config: Config) -> Extension:
    if any(source.name == STORE_SOURCE for source in config.sources):
        raise ConfigError("sources", f'"{STORE_SOURCE}" is the name of the store\'s own source; choose another')
    control = read_control(settings)
    add_pools(control, settings)
    add_actions(control, settings)
    if (election := settings.get("leader_election")) is not None:
        durations: Readers = dict.fromkeys(("lease", "renew_deadline", "retry"), Setting.duration)
        with election.blamed():
            control.elect_leader(**election.fields({"name": Setting.text, **durations}))
    if "plugins" in settings:
        settings["plugins"].items(functools.partial(_load_plugin, control))
    add_collections(control, settings)
    is_replica = any(source.type == "upstream" for source in config.sources)
    add_triggers(control, settings, None if is_replica else [*(each.name for each in config.sources), STORE_SOURCE])
    check_pools(control, settings)
    return ControlExtension(control, _read_store(settings, config))


def _read_store(settings: Mapping[str, Setting], config: Config) -> Store | Path:
    if (table := settings.get("store")) is None:
        return _default_store_file(next(iter(settings.values())), config)
    chosen = table.table().get("type")
    with table.blamed():
        if chosen is not None and chosen.choice(("sqlite", "kubernetes")) == "kubernetes":
            from cachewatch.store import KubernetesStore

            texts: Readers = dict.fromkeys(("type", "context", "namespace"), Setting.text)
            options = table.fields({**texts, "kubeconfig": Setting.file, "timeout": Setting.duration})
            del options["type"]
            return KubernetesStore(**options)
        path = table.fields({"type": Setting.text, "path": Setting.path}).get("path")
        return _default_store_file(table, config) if path is None else SQLiteStore(path)


def _default_store_file(setting: Setting, config: Config) -> Path:
    """Without a state directory each config file has a store of its own, so that its triggers still remember."""
    if config.state_dir is not None:
        return config.state_dir / STORE_FILE_NAME
    file = setting.directory / Path(setting.origin).name
    digest = hashlib.sha256(bytes(file)).hexdigest()[:12]
    return default_state_dir() / f"{file.stem[:50]}-{digest}.db"


def _load_plugin(control: Control, setting: Setting) -> None:
    setup = load_function(setting)
    if not callable(setup) or inspect.iscoroutinefunction(setup):
        setting.fail(f"expected {setting.text()} to be a plain function that takes the control")
    try:
        setup(control)
    except Exception as error:
        setting.fail(f"{setting.text()} failed: {describe_error(error)}")
