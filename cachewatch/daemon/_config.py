"""The daemon's configuration: the config file with the flags on top, checked as a whole before anything starts."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

import cachewatch
from cachewatch.base import ConfigError, Declared
from cachewatch.server import Credentials, ServerOptions, Settings

from ._juju_apis import api_addresses
from ._logging import set_up_logging
from ._setting import Setting, SettingError, keys_of, read_file
from ._sources import SOURCE_TYPES, ConfiguredSource, SourceFlags, read_source, sources_from_flags
from ._state_dir import STORE_FILE_NAME, default_path

if TYPE_CHECKING:
    from ._control import ConfiguredControl

_SERVER = keys_of(ServerOptions)
_CACHE = keys_of(cachewatch.open_cache, without=["history", "registry", "gauges", "gate", "on_batch", "on_exit"])
_LOG = keys_of(set_up_logging)
_PLAIN_KEYS = _SERVER | _CACHE | _LOG
#: Only a file with one of these pays for importing `cachewatch.control`.
_CONTROL_KEYS = (
    *("store", "jobs", "capacity", "pools", "actions", "triggers"),
    *("plugins", "leader_election", "record_sources", "collections"),
)


@attrs.frozen
class ConfiguredHistory:
    options: Mapping[str, Any]
    directory: Path | None
    """None for the demo's, which lasts for one run."""
    is_demo: bool

    def describe(self) -> str:
        return f"history is kept {f'in {self.directory}' if self.directory else 'until the demo ends'}"

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple["cachewatch.History", "cachewatch.History | None"]]:
        """Gives the history; and second, the same if the demo has yet to record its past in it, or else None."""
        from cachewatch.history import FILE_NAME

        with contextlib.ExitStack() as stack:
            directory = self.directory or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cachewatch-")))
            history = cachewatch.History(**{**self.options, "directory": directory})
            yield history, history if self.is_demo and not (directory / FILE_NAME).exists() else None


@attrs.frozen(kw_only=True)
class Config:
    settings: Mapping[str, Setting]
    """The top-level keys that were given, as they were written."""
    server: Settings
    cache: Mapping[str, Any]
    """The arguments of `open_cache`."""
    log: Mapping[str, Any]
    """The arguments of `set_up_logging`."""
    sources: tuple[ConfiguredSource, ...]
    juju_apis: Mapping[str, Setting]
    """The address of each source that is served as a Juju controller."""
    control: "ConfiguredControl | None"
    history: ConfiguredHistory | None


@contextlib.contextmanager
def blame_origin(settings: Mapping[str, Setting]) -> Iterator[None]:
    """Add to a `ConfigError` about a top-level key the file or flag that it came from."""
    try:
        yield
    except SettingError:
        raise
    except ConfigError as error:
        if error.setting in settings:
            settings[error.setting].fail(error.problem)
        if (table := settings.get(error.setting.partition(".")[0])) is not None:
            dataclasses.replace(table, key=error.setting).fail(error.problem)
        raise SettingError(error.setting, error.problem) from error


def load_config(
    path: Path | None, flags: SourceFlags | None = None, overrides: Mapping[str, object] | None = None
) -> Config:
    """Raises `ConfigError`. `overrides` are top-level keys given as flags; None stands for an absent one."""
    root = read_file(path) if path else Setting({}, "serve", Path.cwd())
    root.refuse_unknown([*_PLAIN_KEYS, "sources", "history", "gauges", *_CONTROL_KEYS])
    settings = root.children()
    overrides = dict(overrides or {})
    wants_history = overrides.pop("history", None)  # it leaves the file's [history] as it is
    for key, raw in overrides.items():
        if raw is not None:
            settings[key] = Setting(raw, "--" + key.replace("_", "-"), Path.cwd())

    with blame_origin(settings):
        server = Settings(**{key: settings[key].read(each.hint) for key, each in _SERVER.items() if key in settings})
        Credentials(server)
        cache, log = _with_defaults(settings, _CACHE), _with_defaults(settings, _LOG)
        if (state_dir := cache["state_dir"]) and state_dir.exists() and not state_dir.is_dir():
            raise ConfigError("state_dir", f"{state_dir} is not a directory")
        sources = _read_sources(settings, flags or {})
        juju_apis = api_addresses(sources, server)
        for source in sources:
            with source.setting.blamed():
                server.check_source(source.built)
        control = _read_control(settings, sources, state_dir, demo="demo" in (flags or {}))
        if "gauges" in settings:
            cache["gauges"] = _read_gauges(settings["gauges"], sources, control)
        history = _read_history(settings.get("history"), wants_history, sources, state_dir, path)
    if not sources and not control:
        flag_names = ", ".join(source_type.flag for source_type in SOURCE_TYPES.values())
        advice = "add a [sources.NAME] table" if path else f"give a config file or one of {flag_names}"
        root.fail(f"there is no source to watch; {advice}")
    return Config(
        settings=settings,
        server=server,
        cache=cache,
        log=log,
        sources=sources,
        juju_apis=juju_apis,
        control=control,
        history=history,
    )


def _with_defaults(settings: Mapping[str, Setting], keys: Mapping[str, Declared]) -> dict[str, Any]:
    return {key: settings[key].read(each.hint) if key in settings else each.default for key, each in keys.items()}


def _read_sources(settings: Mapping[str, Setting], flags: SourceFlags) -> tuple[ConfiguredSource, ...]:
    tables = settings["sources"].named_tables() if "sources" in settings else {}
    for table in tables.values():
        for key, setting in table.children().items():
            if key in _PLAIN_KEYS and key != "token_file":
                setting.fail("this key belongs at the top of the file, above the first [table]")
    from_file = [read_source(name, table) for name, table in tables.items()]
    return (*from_file, *sources_from_flags(flags, taken=tables))


def _read_gauges(
    section: Setting, sources: tuple[ConfiguredSource, ...], control: "ConfiguredControl | None"
) -> list[cachewatch.Gauge]:
    from cachewatch.control import registry_of

    from ._outlook import Outlook

    outlook, gauges = Outlook(sources, registry_of(control.control).kinds.values() if control else ()), []
    for name, table in section.named_tables().items():
        options = table.options(keys_of(cachewatch.Gauge, without=["name"]))
        with table.blamed():
            gauges.append(gauge := cachewatch.Gauge(name, **options))
            outlook.check(gauge.__definition__.query)
            for setting, term in gauge.__definition__.terms.items():
                try:
                    outlook.check(gauge.__definition__.asking(term))
                except ConfigError as error:
                    raise ConfigError(setting, error.problem) from None
    return gauges


def _read_control(
    settings: Mapping[str, Setting], sources: tuple[ConfiguredSource, ...], state_dir: Path | None, *, demo: bool
) -> "ConfiguredControl | None":
    if tables := {key: settings[key] for key in _CONTROL_KEYS if key in settings}:
        from ._control import read_control

        return read_control(tables, sources, state_dir)
    if demo:
        from ._control import ConfiguredControl
        from ._demo import demo_control

        return ConfiguredControl(demo_control(), state_dir and state_dir / STORE_FILE_NAME)
    return None


def _read_history(
    table: Setting | None,
    wanted: object,
    sources: Sequence[ConfiguredSource],
    state_dir: Path | None,
    file: Path | None,
) -> ConfiguredHistory | None:
    """`wanted` is what the flag says, if anything. `file` is the config file."""
    is_demo = [source.type for source in sources] == ["demo"]
    if not (table is not None or (is_demo and file is None) if wanted is None else wanted):
        return None
    # The records of the demo's jobs would drown its story.
    options: dict[str, Any] = {"kinds": ["!job", "!job-history", "!occurrence", "!pool-tree"]} if is_demo else {}
    if table is not None:
        if not isinstance(table.raw, dict):
            table.fail("expected a table, headed [history], which may be empty")
        options = table.options(keys_of(cachewatch.History))
        with table.blamed():
            cachewatch.History(**options)
            if (given := options.get("directory")) and given.exists() and not given.is_dir():
                raise ConfigError("directory", f"{given} is not a directory")
    directory = options.get("directory") or state_dir
    if directory is None and not is_demo:
        # Each config file, or set of source names, has its own, so that a restart finds it and other daemons don't.
        names = "+".join(sorted(source.name for source in sources))
        directory = default_path(file.stem, bytes(file.absolute())) if file else default_path(names, names.encode())
    return ConfiguredHistory(options, directory, is_demo)
