"""Waiting until a cache shows a write.

A feed's version says how far it has read, so a write is shown once that reaches the write's own. Kubernetes doesn't
tell the version of a deletion: that is shown once the feed has passed a version that the object had, and it is absent.
"""

from collections.abc import Sequence
from typing import NamedTuple

import trio

from cachewatch.cache import Closed, FeedState, Key, State
from cachewatch.pipeline import Cache, WaitTimeout, engine_of


class Written(NamedTuple):
    key: Key
    feed: str
    uid: str
    version: int
    gone: bool = False


def is_shown(state: State, written: Written) -> bool:
    key = written.key
    source = state.sources.get(key.source)
    if source is None or (feed := source.feeds.get(written.feed)) is None:
        return True  # it has left the cache, so nothing older can be read either
    if feed.version is None or not feed.version.isdecimal() or int(feed.version) < written.version:
        return False
    if not written.gone:
        return True
    table = source.tables.get(key.kind)
    partition = None if table is None else table.partitions.get(key.scope)
    row = None if partition is None else partition.rows.get(key.name)
    return row is None or row.value.uid != written.uid


async def wait_until_shown(cache: Cache, writes: Sequence[Written], timeout: float) -> None:
    engine, unseen = engine_of(cache), list(writes)
    with trio.move_on_after(timeout) as waiting:

        def look(feed: FeedState | None) -> None:
            while unseen and is_shown(engine.state, unseen[-1]):
                unseen.pop()
            if not unseen or engine.closed:
                waiting.cancel()

        look(None)
        engine.listeners[look] = None
        try:
            await trio.sleep_forever()
        finally:
            del engine.listeners[look]
    if unseen and engine.closed:
        raise Closed("the cache is closed")
    if unseen:
        raise WaitTimeout(timeout, [f"the cache does not show the write to {each.key} yet" for each in unseen])
