"""The errors that readers and settings raise."""

from collections.abc import Iterable


class CachewatchError(Exception):
    """Base of every error that cachewatch raises on purpose."""


class ConfigError(CachewatchError, ValueError):
    """A setting is not valid. `setting` names it and `problem` says what was expected."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(setting, problem)
        self.setting = setting
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.setting} is not valid: {self.problem}"


class BadQuery(CachewatchError, ValueError):
    """A read is malformed, ambiguous or names something unknown. `parameter` names the argument."""

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(parameter, problem)
        self.parameter = parameter
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.parameter}: {self.problem}"


class NotReady(CachewatchError):
    """The read depends on a feed whose first snapshot is not complete."""


class Stale(CachewatchError):
    """A read with `fresh=True` depends on a feed that is not live."""


class Closed(CachewatchError):
    """The cache has ended, so what was awaited can no longer happen."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return `; did you mean "x"?` to end a message with, or nothing if no choice is close."""
    import difflib  # only failures pay for it

    close = difflib.get_close_matches(word[:200], list(choices), n=1, cutoff=0.61)  # at 0.6, pods are "models"
    return f'; did you mean "{close[0]}"?' if close else ""


def some_of(items: Iterable[str], most: int = 10) -> str:
    """Join items for a message, without letting a whole fleet into it."""
    listed = list(items)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
