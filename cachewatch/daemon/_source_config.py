"""From `[sources.NAME]` tables, or the flags that stand for them, to sources."""

import contextlib
import importlib
import itertools
import re
from collections.abc import AsyncIterator, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from cachewatch.pipeline import Source

from ._setting import Readers, Setting
from ._sources import SOURCE_TYPES, SourceFlags

_COMMON_READERS: Readers = {
    "type": Setting.text,
    "required": Setting.boolean,
    "idle_timeout": Setting.duration,
    "restart_min": Setting.duration,
    "restart_max": Setting.duration,
    "reveal": Setting.texts,
}


@attrs.frozen
class ConfiguredSource:
    name: str
    type: str
    setting: Setting
    built: Source | contextlib.AbstractAsyncContextManager[Source]

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Source]:
        """Give the source, and run whatever it needs while it is in use."""
        if isinstance(self.built, Source):
            yield self.built
        else:
            async with self.built as source:
                yield source


def source_options(setting: Setting, readers: Readers, required: Collection[str] = ()) -> dict[str, Any]:
    """Read a source's table into keyword arguments: those of its type, and those that every source takes."""
    options = setting.fields({**_COMMON_READERS, **readers}, required)
    del options["type"]
    return options


def read_source(name: str, setting: Setting) -> ConfiguredSource:
    table = setting.table()
    if "type" not in table:
        setting.fail(f'the key "type" is missing; expected one of {", ".join(SOURCE_TYPES)}')
    type_name = table["type"].choice(SOURCE_TYPES)
    with setting.blamed():
        return ConfiguredSource(name, type_name, setting, _module(type_name).build(name, setting))


def sources_from_flags(
    flags: SourceFlags, *, taken: Collection[str] = (), extra: Mapping[str, Mapping[str, object]] | None = None
) -> list[ConfiguredSource]:
    """The sources that the flags stand for, under names not yet `taken`. `extra` adds config keys, by source type."""
    sources: list[ConfiguredSource] = []
    for type_name, values in flags.items():
        for wanted, table in _module(type_name).from_flag(list(dict.fromkeys(values))):
            name = _free_name(wanted, {*taken, *(source.name for source in sources)})
            raw = {"type": type_name, **table, **(extra or {}).get(type_name, {})}
            sources.append(read_source(name, Setting(raw, SOURCE_TYPES[type_name].flag, Path.cwd())))
    return sources


def _free_name(wanted: str, taken: Collection[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9._@+-]+", "-", wanted).strip("._@+-")[:100] or "source"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _module(type_name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}._sources.{SOURCE_TYPES[type_name].module}")
