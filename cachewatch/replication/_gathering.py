"""The feeds of a replica over shards: a link to each, and one that stands for them all."""

from __future__ import annotations

import math
from collections.abc import Mapping

import trio

from cachewatch.base import FeedError
from cachewatch.cache import FeedState, Shard
from cachewatch.pipeline import Feed, Sink, attempt_of
from cachewatch.tasks import Signal

from ._carried import LINK_NAME

#: Seconds for which the first answer waits for a shard that has neither answered nor failed.
_GRACE = 3.0
_REFUSAL_PAUSE = 1.0


class Gathering(Feed):
    """The carrier of the sources. It is live while any shard is, so one shard's failure is that shard's alone."""

    name = LINK_NAME
    idle_timeout = math.inf

    def __init__(self, links: int) -> None:
        self._links = links
        self._claims: dict[FeedState, tuple[str, Mapping[str, Shard]]] = {}
        self._live: set[FeedState] = set()
        self._tried: set[FeedState] = set()
        self._news = Signal()

    async def watch(self, sink: Sink) -> None:
        while not self._live:
            await self._news.wait()
        with trio.move_on_after(_GRACE):
            while len(self._tried) < self._links:
                await self._news.wait()
        while self._live and any(link not in self._tried for link in self._claims):  # snapshots are under way
            await self._news.wait()
        await sink.snapshot(())
        while self._live:
            await self._news.wait()
        raise FeedError("no shard answers")

    def begin(self, sink: Sink) -> None:
        """Only now is all that the link's last attempt sent applied, so only now may another take its shard."""
        self._claims.pop(attempt_of(sink).feed, None)

    def admit(self, sink: Sink, url: str, shards: Mapping[str, Shard]) -> None:
        """Of two that don't fit together, the one that connected first stays."""
        if not shards:
            raise FeedError(f"{url} is not a shard: none of its sources has `shard`", retry_after=_REFUSAL_PAUSE)
        for other_url, claimed in self._claims.values():
            for source in shards.keys() & claimed.keys():
                own, other = shards[source], claimed[source]
                if not own.fits_beside(other):
                    why = "they overlap" if own == other else "they disagree on the count"
                    problem = f"{url} has shard {own} of {source}, and {other_url} has {other}: {why}"
                    raise FeedError(problem, retry_after=_REFUSAL_PAUSE)
        self._claims[attempt_of(sink).feed] = url, shards

    def note(self, sink: Sink, *, live: bool) -> None:
        link = attempt_of(sink).feed
        if link in self._tried and live == (link in self._live):
            return
        self._tried.add(link)
        if live:
            self._live.add(link)
        else:
            self._live.discard(link)
        self._news.set()
