"""Durations, as settings take them and messages print them."""

import math
import re
from datetime import timedelta
from typing import TypeAlias

from ._errors import ConfigError

Duration: TypeAlias = float | str | timedelta

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"
_PART = re.compile(rf"({_NUMBER}) ?(ms|s|m|h|d) ?")
_WHOLE = re.compile(rf"(?:{_PART.pattern}){{1,5}}")


def parse_duration(value: object, setting: str, *, allow_zero: bool = False) -> float:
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
