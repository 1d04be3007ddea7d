from collections.abc import Iterator, Sequence
from pathlib import Path

from cachewatch.juju import FileSource

from .._setting import Setting
from .._source_config import source_options

_STANDARD_INPUT = "-"


def build(name: str, setting: Setting) -> FileSource:
    options = source_options(setting, {"path": _path, "follow": Setting.boolean}, required=["path"])
    return FileSource(name=name, **options)


def from_flag(values: Sequence[str]) -> Iterator[tuple[str, dict[str, object]]]:
    for value in values:
        yield "stdin" if value == _STANDARD_INPUT else Path(value).stem, {"path": value}


def _path(setting: Setting) -> Path | str:
    if setting.text() == _STANDARD_INPUT:
        return _STANDARD_INPUT
    path = setting.path()
    return path if path.is_dir() else setting.file()
