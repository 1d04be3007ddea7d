"""`[history]` and `--history`: whether the daemon keeps history, and where."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import cachewatch

from ._setting import Setting, keys_of
from ._sources import ConfiguredSource
from ._state_dir import default_path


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


def read_history(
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
                raise cachewatch.ConfigError("directory", f"{given} is not a directory")
    directory = options.get("directory") or state_dir
    if directory is None and not is_demo:
        # Each config file, or set of source names, has its own, so that a restart finds it and other daemons don't.
        names = "+".join(sorted(source.name for source in sources))
        directory = default_path(file.stem, bytes(file.absolute())) if file else default_path(names, names.encode())
    return ConfiguredHistory(options, directory, is_demo)
