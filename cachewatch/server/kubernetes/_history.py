"""Where the upstream's versions stand in the change log, so that a watch or a list can start from any of them.

A feed's changes come in the order of their versions for as long as it watches. A relist, an undecodable object or a
change of any other origin breaks that run, and no version from before the break is ever gone on from.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from operator import itemgetter
from typing import Any

import trio

from cachewatch.cache import Change, FeedState, Forgotten, PartialKey, Removed, Table, old_value
from cachewatch.kubernetes import Object, version_number
from cachewatch.reading import ChangeLog
from cachewatch.tasks import Signal, wake_in_passes

from .._routing import Served
from ._call import too_old

#: The version of a list that is part old and part new. It is older than any that a watch can start from.
_NO_VERSION = 1
# The more watchers there are, the longer changes gather between two rounds of writes, as for the daemon's own streams.
_REST_PER_WATCHER = 0.0005
_LONGEST_REST = 0.1


class History:
    """One feed's run of changes. Unless it is broken, the log has every one after `floor`, up to `head`."""

    def __init__(self, table: Table, feed: FeedState, log: ChangeLog) -> None:
        self.feed = feed
        self.head = _NO_VERSION
        self.is_broken = True
        self.waiting = trio.lowlevel.ParkingLot()
        self._log = log
        self._floor = self._highest = 0
        self._marks: list[tuple[int, int]] = []  # the version and position of each change
        self._bad: set[PartialKey] = set()
        self.settle()
        if not self.is_broken:
            self._recall(table)

    def _recall(self, table: Table) -> None:
        """Take up what the log already has of the run. Each break is there too, as news of the feed's health."""
        log, began = self._log, None
        marks: list[tuple[int, int]] = []
        for position, entry in enumerate(log.read(log.first, log.end - log.first), log.first):
            if entry.health is not None and entry.feed is self.feed:
                marks, began = [], None if entry.health.in_batch else version_number(entry.health.version)
            elif (
                entry.change is not None and entry.table is table and self.feed.scope in (None, entry.change.key.scope)
            ):
                marks.append((_version_of(entry.change), position))
        versions = [*filter(None, [began]), *(version for version, _ in marks)]
        if versions and all(low < high for low, high in pairwise([0, *versions, self.head + 1])):
            self._floor, self._marks = versions[0], marks

    def settle(self) -> None:
        feed, version = self.feed, version_number(self.feed.version)
        if version is None or feed.bad.keys() != self._bad:
            self.is_broken, self._bad = True, set(feed.bad)
        if version is not None and not feed.in_batch:
            if self.is_broken:
                self.is_broken, self._floor, self.head, self._marks = False, version, version, []
            self.head = max(self.head, version)
        self._highest = max(self._highest, self.head)
        self._trim()

    def note(self, change: Change[Object], position: int) -> None:
        version = _version_of(change)
        if self.is_broken or self.feed.version is None or version <= self.head:
            self.is_broken, self.head = True, _NO_VERSION
        else:
            self.head = version
            self._marks.append((version, position))

    def _trim(self) -> None:
        if self._marks and self._marks[0][1] < self._log.first:
            count = bisect_left(self._marks, self._log.first, key=itemgetter(1))
            self._floor = self._marks[count - 1][0]
            del self._marks[:count]

    def check(self, version: int) -> None:
        """Refuse a version that can't be gone on from. One that the feed has yet to reach can be."""
        self._trim()
        # The versions that a server gave before it went back, as after a restore, may yet be given to other changes.
        if self.is_broken or version < self._floor or self.head < version <= self._highest:
            raise too_old(version, max(self._floor, version + 1))

    def since(self, version: int) -> Iterator[tuple[int, int, Change[Object]]]:
        """The version, position and change of all that followed. Use it up before the next checkpoint."""
        self.check(version)
        for place in range(bisect_right(self._marks, version, key=itemgetter(0)), len(self._marks)):
            later, position = self._marks[place]
            (entry,) = self._log.read(position, 1)
            assert entry.change is not None
            yield later, position, entry.change

    def former(self, version: int) -> dict[tuple[str, str], Object | None]:
        """The objects that have changed since a version, as they were then."""
        values: dict[tuple[str, str], Object | None] = {}
        for _, _, change in self.since(version):
            values.setdefault((change.key.scope, change.key.name), old_value(change))
        return values


def _version_of(change: Change[Object]) -> int:
    """Zero if the upstream gave none."""
    if isinstance(change, Forgotten):
        return 0
    return version_number(change.version if isinstance(change, Removed) else change.value.resource_version) or 0


class Histories:
    """Keeps a history for each feed from when it is first asked about, and wakes those who wait for one."""

    def __init__(self, served: Served) -> None:
        self._log = served.publisher.log
        self._by_place: dict[tuple[str, str, str | None], History] = {}  # source, kind and the feed's scope
        self._by_feed: dict[FeedState, History] = {}
        self._stirred: set[History] = set()
        self._news = Signal()
        self._state, self._layout = served.engine.state, -1
        self._engine = served.engine

    def of(self, table: Table, feed: FeedState) -> History:
        if (history := self._by_feed.get(feed)) is None:
            history = self._by_feed[feed] = History(table, feed, self._log)
            self._by_place[table.source.name, table.kind.name, feed.scope] = history
        return history

    async def run(self, started: Callable[[], None]) -> None:
        self._log.join()  # first, so that it has each change before we hear of it
        try:
            with self._engine.listen(self._settled, changed=self._changed):
                started()
                while True:
                    await self._news.wait()
                    await self._wake()
        finally:
            self._log.leave()

    async def _wake(self) -> None:
        stirred, self._stirred, woken = self._stirred, set(), 0
        for history in stirred:
            woken += await wake_in_passes(history.waiting)
            await trio.lowlevel.checkpoint()
        if woken > 1:
            await trio.sleep(min(woken * _REST_PER_WATCHER, _LONGEST_REST))

    def _changed(self, changes: list[Change[Any]]) -> None:
        find = self._by_place.get
        for position, change in enumerate(changes, self._log.end - len(changes)):
            source, kind, scope, _ = change.key
            if history := find((source, kind, scope)) or find((source, kind, None)):
                history.note(change, position)
                self._stir(history)

    def _settled(self, feed: FeedState | None) -> None:
        if self._layout != self._state.layout:
            self._layout = self._state.layout
            self._drop_gone()
        for each in list(self._by_feed) if feed is None else [feed]:
            if history := self._by_feed.get(each):
                history.settle()
                self._stir(history)

    def _drop_gone(self) -> None:
        for place, history in list(self._by_place.items()):
            if history.feed.source.feeds.get(history.feed.name) is not history.feed:
                del self._by_place[place]
        for feed in self._by_feed.keys() - {history.feed for history in self._by_place.values()}:
            history = self._by_feed.pop(feed)
            history.is_broken = True
            self._stir(history)

    def _stir(self, history: History) -> None:
        if history.waiting:
            self._stirred.add(history)
            self._news.set()
