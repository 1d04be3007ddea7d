"""The first sync of a command that works on a cache."""

import contextlib
from collections.abc import AsyncIterator

from .._terminal import Progress
from .local import LocalReading
from .reading import Reading
from .selector import Selector


@contextlib.asynccontextmanager
async def open_synced(
    reading: Reading, selector: Selector, *, before_replay: bool = False
) -> AsyncIterator[LocalReading]:
    """A cache that holds the selection, with progress shown until it does. A recording has been played to its end,
    unless the cache is wanted `before_replay`.
    """
    if before_replay and isinstance(reading, LocalReading) and reading.replays:
        yield reading
        return
    progress = Progress("Syncing")
    async with progress.shown(), reading.cached(selector, progress) as local:
        await local.synced(selector, progress)
        await progress.hide()
        yield local
