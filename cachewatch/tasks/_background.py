"""What runs in the background: tasks behind an `async with`, their wake-ups, and other programs."""

import contextlib
import math
import os
from collections.abc import AsyncIterator

import trio

from cachewatch.base import leaves


@contextlib.asynccontextmanager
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


class Signal:
    """Holds one wake-up: setting it never blocks, and one that comes while the task is busy is not lost."""

    __slots__ = ("_is_set", "_waiting")

    def __init__(self) -> None:
        self._is_set = False
        self._waiting = trio.lowlevel.ParkingLot()

    def set(self) -> None:
        self._is_set = True
        if self._waiting:
            self._waiting.unpark_all()

    async def wait(self, until: float = math.inf) -> None:
        if self._is_set:
            await trio.lowlevel.checkpoint()
        elif until == math.inf:
            await self._waiting.park()
        else:
            with trio.move_on_at(until):
                await self._waiting.park()
        self._is_set = False


async def keep_tail(stream: trio.abc.ReceiveStream, tail: bytearray, most: int) -> None:
    """Read a stream to its end, so that a full pipe never stops the program, and keep its last bytes."""
    async for chunk in stream:
        tail += chunk
        del tail[:-most]


def signal_group(process: trio.Process, number: int) -> None:
    """Signal a process and those that it started, if any is left."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
