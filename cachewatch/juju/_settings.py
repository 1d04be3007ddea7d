"""Checks of the Juju source's settings. Each raises `ConfigError` naming the setting."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from cachewatch._text import decode_text
from cachewatch.cache import ConfigError, suggest

PathLike = str | os.PathLike[str]

MAX_MESSAGE_SIZE = 1 << 30

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,6})?) ?(?:([KMG])(i?))?B?", re.IGNORECASE | re.ASCII)
_MAX_SMALL_FILE = 1 << 20


def choice(setting: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        expected = " or ".join(f'"{each}"' for each in choices)
        raise ConfigError(setting, f"expected {expected}, got {value!r:.80}{suggest(str(value), choices)}")
    return value


def count(setting: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ConfigError(setting, f"expected a whole number of 1 or more, got {value!r:.80}")
    return value


def size(setting: str, value: object) -> int:
    found = _SIZE.fullmatch(str(value).strip()) if type(value) in (int, str) else None
    if found:
        power = "KMG".index(found[2].upper()) + 1 if found[2] else 0
        if (total := int(float(found[1]) * (1024 if found[3] else 1000) ** power)) > 0:
            return total
    raise ConfigError(setting, f'expected a number of bytes or a size such as "64MiB", got {value!r:.80}')


def text(setting: str, value: object) -> str | None:
    """The message never shows the value, which may be a password."""
    if value is None or (isinstance(value, str) and value and "\0" not in value):
        return value
    raise ConfigError(setting, "expected text that is not empty")


def texts(setting: str, value: object) -> tuple[str, ...]:
    listed = None if isinstance(value, str | dict) or not isinstance(value, Iterable) else tuple(value)
    if not listed or not all(isinstance(each, str) and each for each in listed):
        raise ConfigError(setting, f"expected a list of one or more strings, got {value!r:.80}")
    return listed


def path(setting: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ConfigError(setting, f"expected a path, got {value!r:.80}")
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def at_most_one(**given: object) -> None:
    names = [name for name, value in given.items() if value is not None]
    if len(names) > 1:
        raise ConfigError(names[1], f"expected either {names[0]} or {names[1]}, not both")


def read_small_file(setting: str, file: Path) -> str:
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_SMALL_FILE + 1)
        if len(data) > _MAX_SMALL_FILE:
            raise ValueError("it is larger than 1 MiB")
        return decode_text(data)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(setting, f"cannot read {file}: {reason}") from None
