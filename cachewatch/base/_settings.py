"""Durations, sizes, paths and lists of patterns, and checks of single values.

A check gives the value back, or raises a `ConfigError` that names the setting.
"""

import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ._errors import ConfigError, suggest

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"
_PART = re.compile(rf"({_NUMBER}) ?(ms|s|m|h|d) ?")
_WHOLE = re.compile(rf"(?:{_PART.pattern}){{1,5}}")


def parse_duration(value: object, setting: str = "duration", *, allow_zero: bool = False) -> float:
    """Return the seconds in a number, a `timedelta` or text such as `250ms` and `1h30m`."""
    seconds = _seconds(value)
    if seconds is None:
        raise ConfigError(setting, f'expected a duration such as "500ms", "30s" or "1h30m", got {value!r:.80}')
    if seconds < 0 or (seconds == 0 and not allow_zero):
        bound = "zero or more" if allow_zero else "more than zero"
        raise ConfigError(setting, f"expected a duration of {bound}, got {value!r:.80}")
    return seconds


def _seconds(value: object) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if (isinstance(value, float) or type(value) is int) and (abs(value) < 10**15 or value == math.inf):
        return float(value)
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if _WHOLE.fullmatch(text):
            return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    return None


def format_duration(seconds: float) -> str:
    """Print a duration to the precision that a person cares about."""
    if math.isinf(seconds):
        return "ever"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h")] if days else [(hours, "h"), (minutes, "m"), (0 if hours else rest, "s")]
    return "".join(f"{count}{unit}" for count, unit in parts if count)


_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,6})?) ?(?:([KMG])(i?))?B?", re.IGNORECASE | re.ASCII)


def check_flag(value: object, setting: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(setting, f"expected true or false, got {value!r:.80}")
    return value


def check_integer(value: object, setting: str, least: int, most: float = math.inf) -> int:
    if type(value) is not int or not least <= value <= most:
        bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise ConfigError(setting, f"expected a whole number {bounds}, got {value!r:.80}")
    return value


def check_size(value: object, setting: str = "size") -> int:
    """The bytes in a number, or in text such as `64MiB`."""
    found = _SIZE.fullmatch(str(value).strip()) if type(value) in (int, str) else None
    if found:
        power = "KMG".index(found[2].upper()) + 1 if found[2] else 0
        if (total := int(float(found[1]) * (1024 if found[3] else 1000) ** power)) > 0:
            return total
    raise ConfigError(setting, f'expected a number of bytes or a size such as "64MiB", got {value!r:.80}')


def check_choice(value: object, setting: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        hint = suggest(value, choices) if isinstance(value, str) else ""
        raise ConfigError(setting, f"expected {one_of(choices)}, got {value!r:.80}{hint}")
    return value


def one_of(choices: Sequence[str]) -> str:
    return f'"{choices[0]}" or "{choices[1]}"' if len(choices) == 2 else f"one of {', '.join(choices)}"


def check_name(value: object, setting: str) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        expected = "1 to 63 letters, digits, '.', '_' or '-', starting with a letter or digit"
        raise ConfigError(setting, f"expected {expected}, got {value!r:.80}")
    return value


def check_path(value: object, setting: str = "path") -> Path:
    """The absolute path, with `~` expanded."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ConfigError(setting, f"expected a path, got {value!r:.80}")
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def check_takes(function: Callable[..., Any], setting: str, *parameters: str) -> Callable[..., Any]:
    """A function that can be called with so many arguments."""
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise ConfigError(setting, f"expected a function of ({', '.join(parameters)}), got {function!r:.80}") from None
    except ValueError:
        pass  # it has no signature to check
    return function


def one_or_several(given: Any) -> list[Any]:
    """The items of an argument that takes either. Text is one item."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def is_async(function: object) -> bool:
    """Also for a partial, and for an object whose `__call__` is async."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def check_at_most_one(**given: object) -> None:
    names = [name for name, value in given.items() if value is not None]
    if len(names) > 1:
        raise ConfigError(names[1], f"expected either {names[0]} or {names[1]}, not both")


def split_patterns(patterns: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that choose, and those that exclude with "!". Without any of the first, all the rest are chosen."""
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
    return wanted or ["*"], [pattern[1:].strip() for pattern in patterns if pattern.startswith("!")]


def is_chosen(name: str, patterns: Sequence[str]) -> bool:
    is_wanted, is_excluded = (any(fnmatchcase(name, each) for each in some) for some in split_patterns(patterns))
    return is_wanted and not is_excluded
