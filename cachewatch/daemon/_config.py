"""The daemon's configuration: the config file with the flags on top, checked as a whole before anything starts."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from cachewatch.base import ConfigError
from cachewatch.server import UNIX_PREFIX, Credentials, Settings

from ._extensions import EXTENSIONS, Extension
from ._logging import FORMATS, LEVELS
from ._setting import Readers, Setting, SettingError, read_file
from ._source_config import ConfiguredSource, read_source, sources_from_flags
from ._sources import SOURCE_TYPES, SourceFlags


def _address(setting: Setting) -> str:
    if not isinstance(setting.raw, str):
        setting.expected('an address in quotes, such as "127.0.0.1:9470"')
    path = setting.raw.removeprefix(UNIX_PREFIX)
    if path and path != setting.raw:
        return f"{UNIX_PREFIX}{attrs.evolve(setting, raw=path).path()}"
    return setting.raw


def _directory(setting: Setting) -> Path:
    path = setting.path()
    if path.exists() and not path.is_dir():
        setting.fail(f"{path} is not a directory")
    return path


_SERVER_READERS: Readers = {
    "listen": _address,
    "probe_listen": _address,
    "token_file": Setting.file,
    "write_token_file": Setting.file,
    "tls_cert_file": Setting.file,
    "tls_key_file": Setting.file,
    "allow_anonymous": Setting.boolean,
    "anonymous_metrics": Setting.boolean,
    "allowed_hosts": Setting.texts,
    "max_connections": Setting.count,
}
_DAEMON_READERS: Readers = {
    "max_staleness": Setting.duration,
    "state_dir": _directory,
    "save_interval": Setting.duration,
    "ready_when_restored": Setting.boolean,
    "log_level": lambda setting: setting.choice(LEVELS),
    "log_format": lambda setting: setting.choice(FORMATS),
}


@attrs.frozen(kw_only=True)
class Config:
    settings: Mapping[str, Setting]
    """The top-level keys that were given, as they were written."""
    server: Settings
    sources: tuple[ConfiguredSource, ...]
    extensions: tuple[Extension, ...] = ()
    max_staleness: float = 300
    state_dir: Path | None = None
    save_interval: float = 60
    ready_when_restored: bool = False
    log_level: str = "info"
    log_format: str = "text"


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
            attrs.evolve(table, key=error.setting).fail(error.problem)
        raise SettingError(error.setting, error.problem) from error


def load_config(
    path: Path | None, flags: SourceFlags | None = None, overrides: Mapping[str, object] | None = None
) -> Config:
    """Raises `ConfigError`. `overrides` are top-level keys given as flags; None stands for an absent one."""
    root = read_file(path) if path else Setting({}, "serve", Path.cwd())
    readers = {**_SERVER_READERS, **_DAEMON_READERS}
    root.refuse_unknown([*readers, "sources", *(key for keys in EXTENSIONS.values() for key in keys)])
    settings = root.table()
    for key, raw in (overrides or {}).items():
        if raw is not None:
            settings[key] = Setting(raw, "--" + key.replace("_", "-"), Path.cwd())

    with blame_origin(settings):
        server = Settings(**_read(settings, _SERVER_READERS))
        Credentials(server)
    options = _read(settings, _DAEMON_READERS)
    config = Config(settings=settings, server=server, sources=_read_sources(settings, flags or {}), **options)
    config = attrs.evolve(config, extensions=tuple(_read_extensions(config)))
    if "demo" in (flags or {}) and not config.extensions:
        from ._demo_jobs import demo_extension

        config = attrs.evolve(config, extensions=(demo_extension(config),))
    if not config.sources and not config.extensions:
        flag_names = ", ".join(source_type.flag for source_type in SOURCE_TYPES.values())
        advice = "add a [sources.NAME] table" if path else f"give a config file or one of {flag_names}"
        root.fail(f"there is no source to watch; {advice}")
    return config


def _read(settings: Mapping[str, Setting], readers: Readers) -> dict[str, Any]:
    return {key: read(settings[key]) for key, read in readers.items() if key in settings}


def _read_sources(settings: Mapping[str, Setting], flags: SourceFlags) -> tuple[ConfiguredSource, ...]:
    tables = {}
    if (section := settings.get("sources")) is not None:
        if not isinstance(section.raw, dict) or isinstance(section.raw.get("type"), str):
            section.fail("expected a table per source, each headed [sources.NAME]")
        tables = section.table()
    for table in tables.values():
        for key, setting in table.table().items():
            if key in _SERVER_READERS.keys() - {"token_file"} or key in _DAEMON_READERS:
                setting.fail("this key belongs at the top of the file, above the first [table]")
    from_file = [read_source(name, table) for name, table in tables.items()]
    return (*from_file, *sources_from_flags(flags, taken=tables))


def _read_extensions(config: Config) -> Iterator[Extension]:
    for module, keys in EXTENSIONS.items():
        if present := {key: config.settings[key] for key in keys if key in config.settings}:
            with blame_origin(present):
                extension = importlib.import_module(f"{__package__}.{module}").configure(present, config)
            yield extension
