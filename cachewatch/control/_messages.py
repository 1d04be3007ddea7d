"""Errors as they stand in a record's status."""

from cachewatch._text import printable
from cachewatch.pipeline import describe_error

_MAX_LENGTH = 300


def brief(error: BaseException) -> str:
    """One short line that any store can hold."""
    return printable(describe_error(error))[:_MAX_LENGTH]
