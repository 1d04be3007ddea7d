"""The part of the daemon that acts, and its tables: the store, pools, triggers, collections and plugins.

A table's keys are the parameters of the method of `Control`, or the class, that it stands for.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import attrs

from cachewatch.base import (
    REQUIRED,
    ConfigError,
    Declared,
    PathLike,
    Rule,
    describe_error,
    is_async,
    suggest,
)
from cachewatch.control import STORE_SOURCE, Control, registry_of, run_control, store_source
from cachewatch.control.collections import DirectoryRecords, HTTPRecords
from cachewatch.control.jobs import NeedsTooMuch
from cachewatch.control.pools import DeclarationError, Resource, first_tree
from cachewatch.pipeline import Source
from cachewatch.reading import Cache
from cachewatch.server import Route
from cachewatch.store import SQLiteStore, Store

from ._actions import Actions
from ._control_routes import job_routes, pool_routes, reconciler_routes
from ._outlook import Outlook
from ._setting import Setting, keys_of, noted
from ._sources import ConfiguredSource
from ._state_dir import STORE_FILE_NAME, default_path

log = logging.getLogger("cachewatch.daemon")

#: The top-level keys of the config file.
_TopLevel = Mapping[str, Setting]

_RECORD_SOURCES = {"directory": DirectoryRecords, "http": HTTPRecords}
_Resources = Mapping[str, Annotated[Mapping[str, Any], Rule(keys=Resource)]]


@attrs.frozen
class ConfiguredControl:
    control: Control
    store: Store | Path | None
    """A path is that of a SQLite file in a state directory. With None, nothing outlasts the daemon."""
    mistakes: Sequence[ConfigError] = ()
    """Each stops one action, trigger or reconciler from working. `check` refuses them, and a daemon runs the rest."""

    @contextlib.asynccontextmanager
    async def open_store(self) -> AsyncIterator[tuple[Store, Source]]:
        """The store and its source, which must exist before the cache does."""
        with self._choose_store() as store:
            async with store:
                yield store, store_source(self.control, store)

    @contextlib.asynccontextmanager
    async def run(self, cache: Cache, store: Store) -> AsyncIterator[Sequence[Route]]:
        """Start the work, and give the routes to add."""
        self.log_mistakes()
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(run_control(self.control, cache, store))
            except DeclarationError as error:
                raise ConfigError("pools", f"with the pools that the store holds already, {error}") from error
            reports = reconciler_routes(registry_of(self.control).reconcilers, cache)
            yield [*job_routes(self.control.jobs), *pool_routes(self.control.pools), *reports]

    def log_mistakes(self) -> None:
        for mistake in self.mistakes:
            log.error("a part of the config can't work: %s", mistake)

    def check(self, settings: _TopLevel) -> None:
        """Refuse what a start lets pass: the mistakes, and a pool that a store yet to be made won't have.

        A start is how one gets a daemon to make that pool with.
        """
        if self.mistakes:
            raise self.mistakes[0]
        file = self.store
        if isinstance(file, SQLiteStore):
            file = settings["store"].children()["path"].read(PathLike)
        if isinstance(file, Path) and not os.path.exists(file):  # noqa: PTH110, since Path.exists may raise
            _check_pools(self.control, settings)

    @contextlib.contextmanager
    def _choose_store(self) -> Iterator[Store]:
        if isinstance(self.store, Store):
            yield self.store
        elif self.store is None:
            with tempfile.TemporaryDirectory(prefix="cachewatch-") as directory:
                yield SQLiteStore(Path(directory, STORE_FILE_NAME))
        else:
            try:
                self.store.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                problem = f"jobs need a place to be kept, and {self.store.parent} can't be made: {error.strerror}"
                raise ConfigError("state_dir", problem) from error
            log.info("jobs are kept in %s", self.store)
            yield SQLiteStore(self.store)


def read_control(
    settings: _TopLevel, sources: Collection[ConfiguredSource], state_dir: Path | None
) -> ConfiguredControl:
    """Check the tables, without starting anything."""
    if any(source.name == STORE_SOURCE for source in sources):
        raise ConfigError("sources", f'"{STORE_SOURCE}" is the name of the store\'s own source; choose another')
    control = _new_control(settings)
    mistakes: list[ConfigError] = []
    for name, table in _tables(settings, "pools"):
        keys = keys_of(Control.pool, without=["path"]) | {"resources": Declared(_Resources, REQUIRED, Control.pool)}
        with table.blamed():
            control.pool(_pool_path(name), **table.options(keys))
    actions = Actions(control, mistakes)
    for name, table in _tables(settings, "actions"):
        actions.add(name, table)
    if (election := settings.get("leader_election")) is not None:
        with election.blamed():
            control.elect_leader(**(options := election.options(keys_of(Control.elect_leader))))
            _check_cluster("source", options, sources)
    for plugin in settings["plugins"].items() if "plugins" in settings else ():
        _load_plugin(control, plugin)
    _add_collections(control, settings, sources)
    _add_triggers(control, settings, sources, mistakes)
    actions.check_fields(Outlook(sources, registry_of(control).kinds.values()))
    declared = registry_of(control).declared
    if declared.capacity is not None or declared.pools:  # a file that declares neither leaves them to the store
        _check_pools(control, settings)
    return ConfiguredControl(control, _read_store(settings, state_dir), mistakes)


def _tables(settings: _TopLevel, key: str) -> Collection[tuple[str, Setting]]:
    return settings[key].named_tables().items() if key in settings else ()


def _check_cluster(key: str, options: Mapping[str, Any], sources: Collection[ConfiguredSource]) -> None:
    clusters = [source.name for source in sources if source.type == "kubernetes"]
    if (name := options.get(key, STORE_SOURCE)) not in (STORE_SOURCE, *clusters):
        raise ConfigError(key, f'"{name}" is not a Kubernetes source{suggest(name, clusters)}')


def _pool_path(name: str) -> str:
    return "/" + name.strip("/")


def _new_control(settings: _TopLevel) -> Control:
    keys = keys_of(Control)
    hint = keys.pop("capacity").hint
    capacity = settings["capacity"].read(hint) if "capacity" in settings else None
    control = Control(capacity=capacity)  # first alone, so that a fault in it is not blamed on [jobs]
    if (jobs := settings.get("jobs")) is None:
        return control
    with jobs.blamed():
        return Control(capacity=capacity, **jobs.options(keys))


def _load_plugin(control: Control, setting: Setting) -> None:
    """Call one item of `plugins`.

    Args:
        plugins: Functions, as `"package.module:function"`, looked for beside the config file first. Each is called with
            the `Control` whenever the file is read, so it should only register things.
    """
    setup = setting.read(Callable[[Control], object])
    if not callable(setup) or is_async(setup):
        setting.fail(f"expected {setting.raw} to be a plain function that takes the control")
    try:
        setup(control)
    except Exception as error:
        setting.fail(f"{setting.raw} failed: {describe_error(error)}")


def _add_collections(control: Control, settings: _TopLevel, sources: Collection[ConfiguredSource]) -> None:
    """After the plugins, which may add record sources."""
    common = keys_of(Control.record_source, without=["name"])
    for name, table in _tables(settings, "record_sources"):
        cls = _RECORD_SOURCES[table.type_among(_RECORD_SOURCES)]
        options = table.typed_options(common | keys_of(cls))
        own = {key: options.pop(key) for key in options.keys() - common}
        with table.blamed():
            control.record_source(name, cls(**own), **options)
    for name, table in _tables(settings, "collections"):
        options = table.options(keys_of(Control.collection, without=["name"]))
        with table.blamed():
            control.collection(name, **options)
            _check_cluster("target", options, sources)
            registry_of(control).collections.check_source(options["source"])
    try:
        registry_of(control).collections.check_declared()
    except ConfigError as error:
        settings["plugins"].fail(f"a collection can't run: {error.problem}")


def _add_triggers(
    control: Control, settings: _TopLevel, sources: Collection[ConfiguredSource], mistakes: list[ConfigError]
) -> None:
    section = settings.get("triggers")
    if section is not None and not isinstance(section.raw, list):
        section.fail("expected a table per trigger, each headed [[triggers]]")
    registry = registry_of(control)
    outlook = Outlook(sources, registry.kinds.values())
    for (role, name), queries in registry.queries().items():  # so far, those of plugins
        if role == "trigger":
            with _blamed_on_plugins(settings, role, name):
                registry.check_actions(registry.triggers[name])
        with noted(mistakes), _blamed_on_plugins(settings, role, name):
            for query in queries:
                outlook.check(query)
    for table in section.items() if section else ():
        options = table.options(keys_of(Control.trigger))
        if "for" in options:
            options["for_"] = options.pop("for")
        with table.blamed():
            control.trigger(**options)
            registry.check_actions(trigger := next(reversed(registry.triggers.values())))
            outlook.check_source(query := trigger.query)
        with noted(mistakes), table.blamed():
            outlook.check(query)


@contextlib.contextmanager
def _blamed_on_plugins(settings: _TopLevel, role: str, name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        settings["plugins"].fail(f"the {role} {name} can't work: {error}")


def _check_pools(control: Control, settings: _TopLevel) -> None:
    """As they would be in a new store."""
    declared = registry_of(control).declared
    try:
        tree = declared.applied_to(first_tree())
    except DeclarationError as error:
        for name, table in _tables(settings, "pools"):
            if _pool_path(name) == error.path:
                table.fail(f"{error.field}: {error.problem}")
        raise
    for name, table in _tables(settings, "actions"):
        try:
            registry_of(control).handlers[name].place(tree)
        except ConfigError as error:
            given = table.children()
            given.get("needs" if isinstance(error, NeedsTooMuch) else "pool", table).fail(error.problem)


def _read_store(settings: _TopLevel, state_dir: Path | None) -> Store | Path:
    """The store, or the path of its SQLite file.

    Args:
        path: The SQLite file. By default it is `store.db` in `state_dir`; without that, each config file has one of its
            own in `~/.local/state/cachewatch`.
    """
    if (table := settings.get("store")) is None:
        return _default_store_file(next(iter(settings.values())), state_dir)
    with table.blamed():
        if "type" in table.children() and table.type_among(("sqlite", "kubernetes")) == "kubernetes":
            from cachewatch.store import KubernetesStore

            return KubernetesStore(**table.typed_options(keys_of(KubernetesStore)))
        path = table.typed_options({"path": Declared(PathLike, by=_read_store)}).get("path")
        if path is not None and path.is_dir():
            raise ConfigError("path", f"expected a file, and {path} is a directory")
        return _default_store_file(table, state_dir) if path is None else SQLiteStore(path)


def _default_store_file(setting: Setting, state_dir: Path | None) -> Path:
    """Without a state directory each config file has a store of its own, so that its triggers still remember."""
    if state_dir is not None:
        return state_dir / STORE_FILE_NAME
    file = setting.directory / Path(setting.origin).name
    return default_path(file.stem, bytes(file), ".db")
