from collections.abc import Iterator, Sequence
from pathlib import Path

from cachewatch._replicas import RecordingSource
from cachewatch.juju.files import FileSource
from cachewatch.replication import is_recording

from .._setting import Readers, Setting
from .._source_config import source_options

_STANDARD_INPUT = "-"


def build(name: str, setting: Setting) -> FileSource | RecordingSource:
    readers: Readers = {"path": _path, "follow": Setting.boolean, "prefix": Setting.text}
    options = source_options(setting, readers, required=["path"])
    if isinstance(options["path"], Path) and is_recording(options["path"]):
        if options.pop("follow", False):
            setting.table()["follow"].fail("a recording is played once, and can't be followed")
        return RecordingSource(name=name, **options)
    if "prefix" in options:
        setting.table()["prefix"].fail("it applies only to a file that `cachewatch record` wrote")
    return FileSource(name=name, **options)


def from_flag(values: Sequence[str]) -> Iterator[tuple[str, dict[str, object]]]:
    """The sources of two recordings are likely to have one name, so the later ones get a prefix."""
    recordings = 0
    for value in values:
        table: dict[str, object] = {"path": value}
        if value != _STANDARD_INPUT and is_recording(Path(value)) and (recordings := recordings + 1) > 1:
            table["prefix"] = f"recording-{recordings}."
        yield "stdin" if value == _STANDARD_INPUT else Path(value).stem, table


def _path(setting: Setting) -> Path | str:
    if setting.text() == _STANDARD_INPUT:
        return _STANDARD_INPUT
    path = setting.path()
    return path if path.is_dir() else setting.file()
