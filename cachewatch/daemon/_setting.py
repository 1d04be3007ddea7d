"""Reading TOML settings, with errors that name the file, the key and what was expected."""

import contextlib
import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import attrs

from cachewatch.base import ConfigError, decode_text, parse_duration, suggest

T = TypeVar("T")
Readers = Mapping[str, Callable[["Setting"], Any]]

_MAX_FILE_SIZE = 4 * 2**20
# tomllib takes time and memory by the square of a key's parts.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,999}+"|'[^'\n]{0,999}+')[ \t]*+){200}""")


class SettingError(ConfigError):
    """A `ConfigError` whose `setting` is the file or flag, and the key in it."""

    def __str__(self) -> str:
        return f"{self.setting}: {self.problem}"


@attrs.frozen
class Setting:
    """A value from the config file or a flag, which knows where it came from.

    Its methods give the value as one type or raise. They also serve as the readers of `fields`::

        options = setting.fields({"user": Setting.text, "ca_cert_file": Setting.file}, required=["user"])
    """

    raw: Any = attrs.field(repr=False)
    origin: str
    """The file's path, or the flag."""
    directory: Path
    """What relative paths start from."""
    key: str = ""

    def fail(self, problem: str) -> NoReturn:
        raise SettingError(f"{self.origin}: {self.key}" if self.key else self.origin, problem)

    def expected(self, what: str) -> NoReturn:
        self.fail(f"expected {what}, got {_describe(self.raw)}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a `ConfigError` from the library as a fault of this setting, or of the key in it that it names."""
        try:
            yield
        except SettingError:
            raise
        except ConfigError as error:
            if isinstance(self.raw, dict) and error.setting in self.raw:
                self.table()[error.setting].fail(error.problem)
            self.fail(f"{error.setting}: {error.problem}" if isinstance(self.raw, dict) else error.problem)

    def scalar(self) -> Any:
        """A string or a number, as it is, for the library to check."""
        if not (type(self.raw) in (str, float) or _is_integer(self.raw)):
            self.expected("a string or a number")
        return self.raw

    def text(self) -> str:
        if not isinstance(self.raw, str):
            self.expected("a string in quotes")
        if not self.raw or "\0" in self.raw:
            self.expected("a string that is not empty and has no NUL")
        return self.raw

    def boolean(self) -> bool:
        if not isinstance(self.raw, bool):
            self.expected("true or false, without quotes")
        return self.raw

    def integer(self) -> int:
        if not _is_integer(self.raw):
            self.expected("a whole number, without quotes")
        return int(self.raw)

    def count(self) -> int:
        if self.integer() < 1:
            self.expected("1 or more")
        return self.integer()

    def duration(self, *, allow_zero: bool = False) -> float:
        """Seconds, from a number or a string such as "1m30s"."""
        if not (type(self.raw) in (str, float) or _is_integer(self.raw)):
            self.expected('a duration such as "30s" or "5m"')
        with self.blamed():
            return parse_duration(self.raw, self.key, allow_zero=allow_zero)

    def choice(self, choices: Collection[str]) -> str:
        if not (isinstance(self.raw, str) and self.raw in choices):
            hint = suggest(self.raw, choices) if isinstance(self.raw, str) else ""
            self.fail(f"expected one of {', '.join(choices)}, got {_describe(self.raw)}{hint}")
        return self.raw

    def path(self) -> Path:
        try:
            path = self.directory / Path(self.text()).expanduser()
            with contextlib.suppress(FileNotFoundError):
                path.stat()  # it raises for a name that is too long, or a directory that we may not look into
        except RuntimeError:
            self.expected("a path whose ~ names a known user")
        except OSError as error:
            self.fail(f"cannot read {self.directory / self.text()!s:.500}: {error.strerror}")
        return path

    def file(self) -> Path:
        """The path of a file that can be read now."""
        path = self.path()
        try:
            if not path.is_fifo():  # Opening a pipe would use it up.
                path.open("rb").close()
        except OSError as error:
            self.fail(f"cannot read {path}: {error.strerror}")
        return path

    def items(self, read: Callable[["Setting"], T]) -> tuple[T, ...]:
        if not isinstance(self.raw, list):
            self.expected("a list in [brackets]")
        return tuple(read(attrs.evolve(self, raw=raw, key=f"{self.key}[{n}]")) for n, raw in enumerate(self.raw))

    def texts(self) -> tuple[str, ...]:
        return self.items(Setting.text)

    def table(self) -> dict[str, "Setting"]:
        """A table whose keys the user chooses."""
        if not isinstance(self.raw, dict):
            self.expected("a table")
        return {name: self._child(name, raw) for name, raw in self.raw.items()}

    def fields(self, readers: Readers, required: Collection[str] = ()) -> dict[str, Any]:
        """Read a table with fixed keys. Absent keys are left out, so that the library's defaults apply."""
        self.refuse_unknown(readers)
        table = self.table()
        for name in required:
            if name not in table:
                self.fail(f'the key "{name}" is missing')
        return {name: readers[name](setting) for name, setting in table.items()}

    def refuse_unknown(self, known: Collection[str]) -> None:
        for name, setting in self.table().items():
            if name not in known:
                hint = suggest(name.lower().replace("-", "_"), known)
                setting.fail(f"unknown key{hint}" if hint else f"unknown key; expected one of {', '.join(known)}")

    def _child(self, name: str, raw: object) -> "Setting":
        spelled = name if re.fullmatch(r"[\w-]+", name) else json.dumps(name)
        return attrs.evolve(self, raw=raw, key=f"{self.key}.{spelled}" if self.key else spelled)


def _is_integer(raw: object) -> bool:
    return type(raw) is int and raw.bit_length() <= 64


def _describe(raw: object) -> str:
    if isinstance(raw, dict):
        return "a table"
    if isinstance(raw, list):
        return "a list"
    if isinstance(raw, int) and raw.bit_length() > 64:
        return "a huge number"
    return json.dumps(raw, ensure_ascii=False)[:80] if isinstance(raw, str | bool) else str(raw)


def read_file(path: Path) -> Setting:
    """Parse a TOML file into the setting at its root."""
    root = Setting({}, str(path), path.absolute().parent)
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_SIZE + 1)
        if len(data) > _MAX_FILE_SIZE:
            root.fail(f"a config file may have at most {_MAX_FILE_SIZE // 2**20} MiB")
        text = decode_text(data)
    except OSError as error:
        root.fail(f"cannot read the config file: {error.strerror}")
    except SettingError:
        raise
    except ValueError as error:
        root.fail(str(error))
    if _ENDLESS_KEY.search(text):
        root.fail("not valid TOML: it is nested too deeply")
    try:
        return attrs.evolve(root, raw=tomllib.loads(text))
    except RecursionError:
        root.fail("not valid TOML: it is nested too deeply")
    except ValueError as error:
        root.fail(f"not valid TOML: {error}{_syntax_hint(path, text, str(error))}")


def _syntax_hint(path: Path, text: str, problem: str) -> str:
    """Name the usual slips. The line itself is not shown, since it may hold a secret."""
    if path.suffix in (".json", ".jsonl", ".yaml", ".yml"):
        return "; the config is TOML, and Juju data is served with --file"
    place = re.search(r"line (\d+)", problem)
    lines = text.split("\n")
    line = lines[int(place[1]) - 1] if place else lines[-1]
    line = line[:1000]
    if line.startswith("```"):
        return "; remove the ``` lines of the Markdown fence"
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "; replace its curly quotes with straight ones"
    if re.search("[\u00a0\u200b\ufeff]", line):
        return "; it has an invisible or no-break space"
    if re.match(r"\s*[\w-]+\s*:", line):
        return "; write key = value"
    if "\\" in line:
        return "; put a value with backslashes in single quotes"
    if "Invalid value" in problem or re.search(r"=\s*\d[^\"']*$", line):
        return '; strings, addresses and durations need quotes, as in "5m"'
    return ""
