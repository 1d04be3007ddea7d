"""The config file and its values, read by the declarations that Python callers use. Errors name the file and key."""

import contextlib
import dataclasses
import pkgutil
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn

from cachewatch.base import (
    Checker,
    ConfigError,
    Declared,
    Form,
    declared,
    describe_error,
    join_keys,
    read_small_file,
    syntax_hint,
)

# tomllib takes time and memory by the square of a key's parts.
_ENDLESS_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,999}+"|'[^'\n]{0,999}+')[ \t]*+){200}"""
_SLIPS = {
    r"^\s*[\w-]+\s*:": "write key = value",
    r"\\": "put a value with backslashes in single quotes",
    r"""=\s*(?!true|false)[^\s"'\[{\u2018\u201c][^"']*$""": 'strings, addresses and durations need quotes, as in "5m"',
}


class SettingError(ConfigError):
    """A `ConfigError` whose `setting` is the file or flag, and the key in it."""

    def __str__(self) -> str:
        return f"{self.setting}: {self.problem}"


@contextlib.contextmanager
def noted(mistakes: list[ConfigError]) -> Iterator[None]:
    """Keep an error that stops only one part of the config from working."""
    try:
        yield
    except ConfigError as error:
        mistakes.append(error)


def keys_of(*declarations: Any, without: Collection[str] = ()) -> dict[str, Declared]:
    """Those settings of functions, classes and `TypedDict`s that a file can give. The parameter `for_` is `for`."""
    return {
        name.removesuffix("_"): each
        for declaration in declarations
        for name, each in declared(declaration).items()
        if name not in without and _FileChecker(Path()).forms(each.hint)
    }


@dataclasses.dataclass(frozen=True)
class Setting:
    """A value from the config file or a flag, which knows where it came from."""

    raw: Any = dataclasses.field(repr=False)
    origin: str
    """The file's path, or the flag."""
    directory: Path
    """What relative paths start from."""
    key: str = ""

    def read(self, hint: Any) -> Any:
        """The value as an argument of this type: with paths made whole and functions loaded."""
        with self._checker() as checker:
            return checker.check(hint, self.raw, self.key)

    def options(self, keys: Mapping[str, Declared]) -> dict[str, Any]:
        """A table as keyword arguments."""
        self.children()
        with self._checker() as checker:
            return checker.table(keys, self.raw, self.key)

    def typed_options(self, keys: Mapping[str, Declared]) -> dict[str, Any]:
        """As `options`, for a table whose key `type` has chosen what it stands for."""
        return {key: value for key, value in self.options({"type": Declared(str), **keys}).items() if key != "type"}

    def refuse_unknown(self, keys: Collection[str]) -> None:
        with self._checker() as checker:
            checker.refuse_unknown(keys, self.children(), self.key)

    def type_among(self, types: Collection[str]) -> str:
        if "type" not in self.children():
            self.fail(f'the key "type" is missing; expected one of {", ".join(types)}')
        return str(self.children()["type"].read(Literal[tuple(types)]))

    def children(self) -> dict[str, "Setting"]:
        self.read(Mapping[str, Any])
        return {name: self._at(join_keys(self.key, name), raw) for name, raw in self.raw.items()}

    def items(self) -> list["Setting"]:
        return [self._at(f"{self.key}[{number}]", raw) for number, raw in enumerate(self.read(Collection[Any]))]

    def named_tables(self) -> dict[str, "Setting"]:
        if not isinstance(self.raw, dict) or not all(isinstance(each, dict) for each in self.raw.values()):
            self.fail(f"expected a table for each, headed [{self.key}.NAME]")
        return self.children()

    def fail(self, problem: str) -> NoReturn:
        raise SettingError(f"{self.origin}: {self.key}" if self.key else self.origin, problem)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a `ConfigError` from the library as a fault of this setting, or of the key in it that it names."""
        try:
            yield
        except SettingError:
            raise
        except ConfigError as error:
            if not isinstance(self.raw, dict):
                self.fail(error.problem)
            if error.setting in self.raw:
                self.children()[error.setting].fail(error.problem)
            self.fail(f"{error.setting}: {error.problem}")

    @contextlib.contextmanager
    def _checker(self) -> Iterator[Checker]:
        try:
            yield _FileChecker(self.directory)
        except ConfigError as error:
            self._at(error.setting, None).fail(error.problem)

    def _at(self, key: str, raw: object) -> "Setting":
        return dataclasses.replace(self, raw=raw, key=key)


class _FileChecker(Checker):
    """A file has no objects and no secrets, and spells paths and functions as text."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def forms(self, hint: Any) -> list[Form]:
        return [
            form
            for form in super().forms(hint)
            if not form.rule.secret
            and (form.shape not in ("none", "object") or form.hint is Any)
            and (form.shape != "list" or self.forms(form.hint))
        ]

    def takes_keys_for_list(self, form: Form) -> bool:
        return False

    def item_key(self, key: str, number: int, item: object) -> str:
        return f"{key}[{number}]"

    def read(self, form: Form, value: Any, key: str) -> Any:
        if form.shape == "object":
            return value
        if type(value) is int and value.bit_length() > 64:
            raise ConfigError(key, "the number is too large")
        if isinstance(value, str) and ("\0" in value or (not value and form.rule.least != 0)):
            raise ConfigError(key, "expected a string that is not empty and has no NUL")
        if form.shape == "function":
            return self._function(value, key)
        value = super().read(form, value, key)
        if form.rule.from_file:
            return form.rule.from_file(value, lambda text: self._path(text, key))
        return self._path(value, key) if form.shape == "path" else value

    def _path(self, text: str, key: str) -> Path:
        try:
            path = self._directory / Path(text).expanduser()
        except RuntimeError:
            raise ConfigError(key, f"expected a path whose ~ names a known user, got {text!r:.80}") from None
        try:
            if key.endswith("_file") and not path.is_fifo():  # Opening a pipe would use it up.
                path.open("rb").close()
            with contextlib.suppress(FileNotFoundError):
                path.stat()  # it raises for a name that is too long, or a directory that we may not look into
        except OSError as error:
            raise ConfigError(key, f"cannot read {path!s:.500}: {error.strerror}") from None
        return path

    def _function(self, name: object, key: str) -> Any:
        if not isinstance(name, str) or ":" not in name:
            raise ConfigError(key, 'expected "package.module:function"')
        if str(self._directory) not in sys.path:
            sys.path.insert(0, str(self._directory))  # as for every path in the file
        try:
            return pkgutil.resolve_name(name)
        except Exception as error:  # importing runs the user's code
            raise ConfigError(key, f"cannot load {name}: {describe_error(error)}") from error


def read_file(path: Path) -> Setting:
    """Parse a TOML file into the setting at its root."""
    import tomllib  # `--help` has no need of it

    root = Setting(None, str(path), path.absolute().parent)
    with root.blamed():
        text = read_small_file(path, "config", mebibytes=4, what="the config file")
    too_deep = "not valid TOML: it is nested too deeply"
    if re.search(_ENDLESS_KEY, text):
        root.fail(too_deep)
    try:
        return dataclasses.replace(root, raw=tomllib.loads(text))
    except RecursionError:
        root.fail(too_deep)
    except ValueError as error:
        root.fail(f"not valid TOML: {error}{_syntax_hint(path, text, str(error))}")


def _syntax_hint(path: Path, text: str, problem: str) -> str:
    """Name the usual slips. The line itself is not shown, since it may hold a secret."""
    if path.suffix in (".json", ".jsonl", ".yaml", ".yml"):
        return "; the config is TOML, and Juju data is served with --file"
    place = re.search(r"line (\d+)", problem)  # before Python 3.14, tomllib gives the line in no other way
    line = text.split("\n")[int(place[1]) - 1 if place else -1][:1000]
    return syntax_hint(line, 1, _SLIPS)
