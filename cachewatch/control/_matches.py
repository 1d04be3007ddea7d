"""Which entities match a trigger, and since when.

A change only marks its key. The entity is judged when the controller reaches a batch boundary and every feed behind
it is live. Until then, and while the verdict on it is unknown, no occurrence begins or ends.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable
from itertools import product
from typing import Any

import attrs
import trio

from cachewatch.base import (
    BadQuery,
    CachewatchError,
    NotReady,
)
from cachewatch.cache import (
    SLICE,
    FeedState,
    Forgotten,
    Key,
    Query,
    Row,
    Selection,
    State,
    Unknown,
    check_covered,
    feed_doubt,
    is_seen_since,
    key_doubt,
    unseen,
)
from cachewatch.pipeline import Engine
from cachewatch.reading import Subscription
from cachewatch.tasks import FailureLog, Signal

from ._standing import StandingQuery

log = logging.getLogger("cachewatch.control")


_Place = tuple[str, str, str]  # source, kind and scope


@attrs.frozen
class Trigger:
    #: Its occurrences are remembered under this.
    name: str
    query: Query
    action: str
    #: How long an entity must have matched.
    delay: float
    #: The filters on a value as data, for processes that lack the trigger.
    tests: dict[str, Any]
    recheck: bool = False
    cooldown: float = 0
    resolved: str | None = None
    max_per_scope: int | None = None


@attrs.define(eq=False)
class Episode:
    """One stretch of time for which an entity has matched."""

    #: None while it is not yet due, and not known to match still.
    since: float | None
    #: Its last state that matched. None if only the store remembers the episode.
    row: Row | None = None
    scope_name: str = ""
    identity: str = ""
    #: It began with a fact from a feed that only patches, which comes some time after a start.
    patched: bool = False
    #: It is not due before then, as its trigger is cooling down.
    not_before: float = -math.inf
    due: bool = False
    fired: bool = False
    ended: bool = False


def _interrupt(episode: Episode | None) -> None:
    """It may not have matched all along, so a delay that has yet to run out starts again."""
    if episode is not None and not episode.due:
        episode.since = None


def absence_doubt(state: State, key: Key) -> str | None:
    """Why an entity that the cache lacks may exist all the same: what is no longer watched has not recovered."""
    try:
        selection = Selection(state, Query(key.kind, source=key.source, scope=key.scope))
        return next(iter(check_covered(selection) + unseen(selection.feeds_without_kind())), None)
    except (BadQuery, NotReady) as error:
        return str(error)


class Matches:
    def __init__(self, engine: Engine, trigger: Trigger, keeps_ended: Callable[[], bool]) -> None:
        self._engine = engine
        self._state = engine.state
        self._trigger = trigger
        self._keeps_ended = keeps_ended
        self._standing = StandingQuery(engine.state, query := trigger.query)
        # Without the tests, so that an entity is marked whatever verdict it goes from and to.
        self._candidates = Query(query.kinds, query.source, query.scope)
        self._subscription = Subscription(engine.state, self._candidates)
        self._layout = -1
        self._unknowns = FailureLog(f"the test of the trigger {trigger.name}")
        self._feeds: dict[_Place, list[FeedState]] = {}
        self._marked: dict[_Place, dict[Key, None]] = {}
        self._forgotten: set[Key] = set()
        #: With the name that the scope had, if that was stored.
        self._remembered: dict[Key, str | None] = {}
        self._timers: deque[tuple[float, Key]] = deque()
        self._unfinished = Signal()
        #: Oldest first. All but the last have ended.
        self.episodes: dict[Key, list[Episode]] = {}
        #: The keys whose episodes call for a write to the store.
        self.changed: dict[Key, None] = {}
        self.news = Signal()
        #: A polled feed counts only with a poll from this time or later.
        self.not_before = -math.inf

    @property
    def has_live_feed(self) -> bool:
        selection = self._standing.selection if self._subscription.selection else None
        return selection is not None and any(feed.status == "live" for feed in selection.feeds())

    async def run(self) -> None:
        """Do what a boundary had no time for, and what the passing of time calls for."""
        with self._engine.listen(self._look, changed=lambda changes: self._subscription.offer(changes)):
            while True:
                while self._timers and self._timers[0][0] <= trio.current_time():
                    self._mark(self._timers.popleft()[1])
                with self._state.lock:
                    self._look(None)
                await self._unfinished.wait(self._timers[0][0] if self._timers else math.inf)

    async def keep_time(self) -> None:
        await self._standing.visit_as_time_passes(lambda row: self.look_again(row.key))

    def recall(self, key: Key, scope_name: str | None) -> None:
        """The store remembers an occurrence: find out whether it has ended."""
        self._remembered[key] = scope_name
        self.look_again(key)

    def look_again(self, key: Key) -> None:
        self._mark(key)
        self._unfinished.set()

    def start_over(self, keep_ended: bool) -> None:
        """Others may have acted meanwhile, so judge everything again."""
        self.changed.clear()
        for key, episodes in list(self.episodes.items()):
            episodes[:] = [episode for episode in episodes if keep_ended or not episode.ended]
            if not episodes:
                del self.episodes[key]
                continue
            if episodes[0].ended:
                self.changed[key] = None
            if not episodes[-1].ended:
                episodes[-1].due = episodes[-1].fired = False
                episodes[-1].not_before = -math.inf
                self._mark(key)
        self._unfinished.set()

    def _mark(self, key: Key) -> None:
        self._marked.setdefault(key[:3], {})[key] = None

    def _look(self, boundary_of: FeedState | None) -> None:
        if (selection := self._refresh()) is None:
            return
        patched = boundary_of is not None and boundary_of.only_patches
        if self._timers and boundary_of is not None:  # no change tells that an entity can't be decoded any more
            for (_, scope, name), table in product(boundary_of.bad, selection.tables):
                if (key := Key(table.source.name, table.kind.name, scope or "", name or "")) in self.episodes:
                    self._mark(key)
        try:
            # Which entities are forgotten rather than gone is known only once all changes are taken.
            if not (self._take_changes() and self._judge_marked(selection, patched)):
                self._unfinished.set()
        except Exception:  # a kind's own code; it must not end the cache's controller
            log.exception("trigger %s failed", self._trigger.name)

    def _refresh(self) -> Selection | None:
        if self._layout != self._state.layout:
            self._layout, self._feeds = self._state.layout, {}
            if self._subscription.error is not None:
                self._subscription = Subscription(self._state, self._candidates)
        self._subscription.refresh()
        return self._standing.selection if self._subscription.selection else None

    def _take_changes(self) -> bool:
        for _ in range(SLICE):
            if (change := self._subscription.take()) is None:
                break
            if isinstance(change, Forgotten) and (change.key in self.episodes or change.key in self._remembered):
                self._forgotten.add(change.key)
            self._mark(change.key)
        return not self._subscription.has_news

    def _judge_marked(self, selection: Selection, patched: bool) -> bool:
        budget = SLICE
        for place, keys in list(self._marked.items()):
            feeds = self._feeds_behind(place)
            if not feeds or any(feed_doubt(feed, self.not_before) for feed in feeds):
                continue
            for key in list(keys):
                del keys[key]
                if self._judge(selection, key, feeds, patched):
                    if (budget := budget - 1) == 0:
                        return False
                else:
                    keys[key] = None
            if not keys:
                del self._marked[place]
        return True

    def _feeds_behind(self, place: _Place) -> list[FeedState]:
        if place not in self._feeds:
            if len(self._feeds) > 10 * SLICE:
                self._feeds.clear()  # namespaces come and go without a change of layout
            try:
                feeds = Selection(self._state, Query(place[1], source=place[0], scope=place[2])).feeds()
            except (BadQuery, NotReady):
                feeds = []
            self._feeds[place] = feeds
        return self._feeds[place]

    def _judge(self, selection: Selection, key: Key, feeds: list[FeedState], patched: bool) -> bool:
        """False if it takes another look."""
        table = self._state.table(key.source, key.kind)
        row = table.source.rows(key.kind, key.scope).get(key.name)
        episodes = self.episodes.get(key, [])
        current = episodes[-1] if episodes and not episodes[-1].ended else None
        if (row is None and self._is_out_of_sight(key, current)) or key_doubt(table, key.scope, key.name, feeds):
            _interrupt(current)
            return False
        self._forgotten.discard(key)
        verdict = (
            row is not None and selection.table_of(key) is not None and selection.verdict(table, row.value, key.scope)
        )
        if isinstance(verdict, Unknown):
            self._unknowns.record(CachewatchError(f"{key}: {verdict.reason}"))
            _interrupt(current)
            return True
        if row is None or not verdict:
            if current is not None or key in self._remembered:
                self._end(key, current)
            return True
        return self._matched(key, row, current, feeds, patched)

    def _is_out_of_sight(self, key: Key, current: Episode | None) -> bool:
        if key in self._forgotten:
            return True
        # One that only the store remembers was not seen to go. Sources choose their scopes by name.
        named = self._remembered.get(key) if current is None else None
        return named is not None and absence_doubt(self._state, key._replace(scope=named)) is not None

    def _matched(self, key: Key, row: Row, current: Episode | None, feeds: list[FeedState], patched: bool) -> bool:
        table = row.partition.table
        self._remembered.pop(key, None)
        now, identity = trio.current_time(), table.kind.identity(row.value)
        identity = "" if identity is None else str(identity)
        if current is not None and current.identity != identity:
            self._end(key, current)
            current = None
        if current is None:
            current = Episode(None, identity=identity, patched=patched)
            self.episodes.setdefault(key, []).append(current)
        if current.since is None:
            current.since = now
            if self._trigger.delay:
                self._timers.append((now + self._trigger.delay, key))
                self._unfinished.set()
        current.row, current.scope_name = row, table.source.name_or_id(key.scope)
        due_at = max(current.since + self._trigger.delay, current.not_before)
        if current.due or now < due_at:
            return True
        is_timed = self._trigger.delay or self._trigger.query.uses_time or current.not_before > -math.inf
        if is_timed and not all(is_seen_since(feed, due_at) for feed in feeds):
            return False
        current.due = True
        self.announce(key)
        return True

    def _end(self, key: Key, episode: Episode | None) -> None:
        self._remembered.pop(key, None)
        if not self._keeps_ended():
            self.episodes.pop(key, None)
            self.changed.pop(key, None)
            return
        episodes = self.episodes.setdefault(key, [])
        if episode is None:
            episodes.append(episode := Episode(trio.current_time()))
        episode.ended = True
        if len(episodes) > 2:  # it flaps faster than the store is written: one run stands for all of those
            episodes.remove(episodes[1] if episode.due else episode)
        self.announce(key)

    def announce(self, key: Key) -> None:
        self.changed[key] = None
        self.news.set()
