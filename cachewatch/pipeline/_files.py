"""For sources that read files: input that doesn't block the event loop, and the wait for a file to change."""

import math
import os
import stat
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeVar

import trio

from ._source import Sink

T = TypeVar("T")

#: How often a followed file is looked at, and how long a pipe may be silent before its snapshot counts as complete.
TICK = 0.25
_MOST_RESTLESS_TICKS = 8
_PIECE_SIZE = 256 * 1024


class Input(AbstractContextManager["Input", None]):
    """A file or pipe, read without blocking the event loop. None is standard input."""

    def __init__(self, path: Path | None) -> None:
        # Opening a named pipe would otherwise wait for its writer.
        self.fd = os.dup(0) if path is None else os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        self.is_regular = stat.S_ISREG(os.fstat(self.fd).st_mode)
        self.ended = False
        self._peeked = b""

    def __exit__(self, *exception: object) -> None:
        os.close(self.fd)

    async def peek(self, size: int, patience: float) -> bytes:
        """Wait for the first bytes, then for `size` of them, the end or a silence. The next `read` gives them again."""
        start = await self.read()
        while len(start) < size and not self.ended and (data := await self.read(patience)):
            start += data
        self._peeked = start
        return start

    async def read(self, patience: float = math.inf) -> bytes:
        """Return nothing at the end, or when a pipe has been silent for `patience`."""
        if self._peeked:
            data, self._peeked = self._peeked, b""
            return data
        if self.is_regular:
            data = await trio.to_thread.run_sync(os.read, self.fd, _PIECE_SIZE)
        else:
            with trio.move_on_after(patience) as silence:
                try:
                    await trio.lowlevel.wait_readable(self.fd)
                except PermissionError:  # a device that is always ready, such as /dev/null
                    await trio.lowlevel.checkpoint()
            if silence.cancelled_caught:
                return b""
            data = os.read(self.fd, _PIECE_SIZE)
        self.ended = not data
        return data


def cannot_read(path: Path | None, error: Exception) -> str:
    return f"cannot read {path or 'standard input'}: {error.strerror if isinstance(error, OSError) else error}"


class Signature(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int


def signature_of(file: Path | int) -> Signature | None:
    try:
        found = os.stat(file)  # noqa: PTH116 (it also takes a descriptor)
    except OSError:
        return None
    return Signature(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


async def until_changed(sink: Sink, look: Callable[[], T], known: T) -> None:
    """Wait until `look()` differs from `known` and holds still, so that a file is not read while it is written."""
    last, ticks = known, 0
    with sink.resting():
        while True:
            await trio.sleep(TICK)
            now = await trio.to_thread.run_sync(look)
            ticks = 0 if now == known else ticks + 1
            if ticks and (now == last or ticks > _MOST_RESTLESS_TICKS):  # a busy log never holds still
                return
            last = now
