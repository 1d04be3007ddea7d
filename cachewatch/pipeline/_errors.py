"""How a feed says why it failed."""

from cachewatch.cache import CachewatchError


class FeedError(CachewatchError):
    """The feed failed and is restarted, no sooner than `retry_after` seconds. The message is shown in its health."""

    def __init__(self, message: str, *, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NeedsAttention(FeedError):
    """A failure that a person must mend, such as a wrong password. It is retried every 30 s."""

    def __init__(self, message: str) -> None:
        super().__init__(message, retry_after=30.0)


class SourceStopped(CachewatchError):
    """An in-process source stopped on purpose. This ends the cache, with this error."""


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
