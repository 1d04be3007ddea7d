"""Checks of single fields, whose errors name the field."""

import math
import re
from collections.abc import Mapping

from cachewatch.cache import ConfigError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
#: Far above any real quantity, and far below where floats stop counting in ones.
MAX_AMOUNT = 1e15


def check_name(value: object, field: str) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        expected = "1 to 63 letters, digits, '.', '_' or '-', starting with a letter or digit"
        raise ConfigError(field, f"expected {expected}, got {value!r:.80}")
    return value


def check_amount(value: object, field: str, most: float = MAX_AMOUNT) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
        raise ConfigError(field, f"expected a number from 0 to {most:g}, got {value!r:.80}")
    return float(value)


def check_amounts(value: object, field: str) -> dict[str, float]:
    """An amount for each kind of resource."""
    if not isinstance(value, Mapping):
        raise ConfigError(field, f"expected an amount for each kind of resource, got {value!r:.80}")
    return {check_name(kind, field): check_amount(amount, f"{field}.{kind}") for kind, amount in value.items()}


def check_integer(value: object, field: str, least: int, most: float = math.inf) -> int:
    if type(value) is not int or not least <= value <= most:
        bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise ConfigError(field, f"expected a whole number {bounds}, got {value!r:.80}")
    return value


def check_flag(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(field, f"expected true or false, got {value!r:.80}")
    return value
