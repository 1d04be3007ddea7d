"""A nursery for the tasks behind an `async with`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ._errors import leaves


@asynccontextmanager
async def open_background() -> AsyncIterator[trio.Nursery]:
    """Its tasks are cancelled when the block ends.

    A lone error, the block's own or a task's, comes out as itself: callers need no `except*` for tasks of ours.
    """
    error: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                yield nursery
            except Exception as raised:
                error = raised
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        errors = leaves(group)
        if error is not None and all(isinstance(leaf, trio.Cancelled) for leaf in errors):
            pass  # the cancellation is delivered again at the next checkpoint
        elif error is None and len(errors) == 1:
            error = errors[0]
        else:
            raise (
                group if error is None else BaseExceptionGroup("the block and its tasks failed", [error, group])
            ) from None
    except trio.Cancelled:
        if error is None:
            raise
    if error is not None:
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context  # not the group that carried it
