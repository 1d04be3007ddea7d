"""The errors that every layer raises, and how any error is put into words."""

from collections.abc import Iterable, Sequence


class CachewatchError(Exception):
    """Base of every error that cachewatch raises on purpose."""


class ConfigError(CachewatchError, ValueError):
    """A setting is not valid.

    Attributes:
        setting: Its name.
        problem: What is wrong with it.
    """

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(setting, problem)
        self.setting = setting
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.setting} is not valid: {self.problem}"


class BadQuery(CachewatchError, ValueError):
    """A read is malformed, ambiguous or names something unknown.

    Attributes:
        parameter: The name of the argument at fault.
        problem: What is wrong with it.
    """

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(parameter, problem)
        self.parameter = parameter
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.parameter}: {self.problem}"


class NotReady(CachewatchError):
    """The read depends on a feed whose first snapshot is not complete.

    Attributes:
        feeds: Those that it waits for, as `SOURCE/FEED`.
    """

    feeds: Sequence[str] = ()


class Stale(CachewatchError):
    """A read with `fresh=True` depends on a feed that is not live, or a `get` would miss the program's own write."""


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


class FeedError(CachewatchError):
    """The feed failed, and is restarted. The message is shown in its health.

    Attributes:
        retry_after: The restart comes no sooner than this many seconds.
    """

    def __init__(self, message: str, *, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NeedsAttention(FeedError):
    """A failure that a person must mend, such as a wrong password. It is retried every 30 s."""

    def __init__(self, message: str) -> None:
        super().__init__(message, retry_after=30.0)


class SourceStopped(CachewatchError):
    """An in-process source stopped on purpose. This ends the cache, with this error."""


class StoreError(CachewatchError):
    """Base of the errors of the store and of Kubernetes. As itself, it needs a person: missing rights, a bad file."""


class NotFound(StoreError):
    """There is no record or object to update or delete."""


class AlreadyExists(StoreError):
    """The name is taken."""


class Conflict(StoreError):
    """It has changed since it was read, or another of its name has replaced it. Nothing was written."""


class Unavailable(StoreError):
    """The store is locked, or it or the cluster did not answer. A write may or may not have happened."""


class InvalidRecord(StoreError, ValueError):
    """Bad input. Nothing was written.

    Attributes:
        field: The part of the record or request at fault.
        problem: What is wrong with it.
    """

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} is not valid: {self.problem}"


def leaves(error: BaseException) -> list[BaseException]:
    """The errors inside any nesting of exception groups."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def most_telling(error: BaseException) -> BaseException:
    """Of errors that a feed's tasks raised together, the one that decides what happens next."""
    order = (SourceStopped, NeedsAttention, FeedError, CachewatchError, BaseException)
    return next(leaf for cls in order for leaf in leaves(error) if isinstance(leaf, cls))


def drop_tracebacks(error: BaseException) -> None:
    """Their frames hold a dead connection and its buffers, often in a cycle that only a full collection would find."""
    pending = [error]
    while pending:
        each = pending.pop()
        if each.__traceback__ is not None:
            each.__traceback__ = None
            pending += filter(None, [each.__cause__, each.__context__])
        if isinstance(each, BaseExceptionGroup):
            pending += each.exceptions


def describe_error(error: BaseException) -> str:
    """One bounded line for logs and health."""
    error = most_telling(error)
    text = " ".join(str(error).split())
    if not isinstance(error, CachewatchError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= 1000 else text[:1000] + "..."
