"""What a record of ours may hold: amounts of resources, and errors in a status."""

from collections.abc import Mapping

from cachewatch.base import ConfigError, check_name, describe_error, printable

#: Far above any real quantity, and far below where floats stop counting in ones.
MAX_AMOUNT = 1e15


def check_amount(value: object, field: str, most: float = MAX_AMOUNT) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
        raise ConfigError(field, f"expected a number from 0 to {most:g}, got {value!r:.80}")
    return float(value)


def check_amounts(value: object, field: str) -> dict[str, float]:
    """An amount for each kind of resource."""
    if not isinstance(value, Mapping):
        raise ConfigError(field, f"expected an amount for each kind of resource, got {value!r:.80}")
    return {check_name(kind, field): check_amount(amount, f"{field}.{kind}") for kind, amount in value.items()}


_MAX_LENGTH = 300


def brief(error: BaseException) -> str:
    """One short line that any store can hold."""
    return printable(describe_error(error))[:_MAX_LENGTH]
