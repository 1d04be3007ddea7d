"""Reading one's own writes: a write waits until its feed has brought it, and a feed that is late is not live.

Only the feed changes the cache, in the server's order. So every kind of read sees the write, and none goes back.
"""

import contextlib
import math
import re
from typing import NamedTuple

import attrs
import msgspec
import trio

from cachewatch.base import FeedError
from cachewatch.cache import FeedState
from cachewatch.pipeline import Engine

from ._feed import METADATA_ONLY
from ._object import Object, version_number
from ._source import BEHIND, Shared
from ._wire import Unreadable, read_page
from .api import Resource

#: Seconds for which a write waits for its feed.
PATIENCE = 5.0
#: With more names than this unseen, each `get` from the feed is refused.
_MAX_UNSEEN = 10_000


class _Sight(NamedTuple):
    """Whether the feed's selection has the object, and a version at which that holds. Infinity if there is none."""

    is_there: bool
    version: float


class CatchUp:
    """One write to an object that `feed` may hold."""

    def __init__(self, engine: Engine, shared: Shared, feed: FeedState, resource: Resource, namespace: str) -> None:
        self._engine = engine
        self._shared = shared
        self.feed = feed
        self._resource = resource
        self._namespace = namespace
        self._watched = shared.running[feed.name].watched
        self._is_selective = bool(self._watched.label_selector or self._watched.field_selector)
        #: Until the feed has this version, the object's absence from the cache may only mean that it has yet to come.
        self._arrives_at = 0.0

    def cached(self, name: str) -> Object | None:
        row = self.feed.source.rows(self._resource.name, self._namespace).get(name)
        return None if row is None else row.value

    async def before(self, name: str, *, may_remove: bool) -> None:
        if (may_remove or self._is_selective) and self.cached(name) is None:
            self._arrives_at = math.inf
            with trio.move_on_at(self._deadline()), contextlib.suppress(FeedError, Unreadable):
                sight = await self._look(name)
                self._arrives_at = sight.version if sight.is_there else 0

    async def after(self, name: str, result: Object | None) -> None:
        """`result` is the object as written, if the answer has it."""
        at, sight = trio.current_time(), _Sight(True, math.inf)
        is_plain = result is not None and not self._is_selective and not _is_going(result)
        if result is not None and is_plain:
            sight = _Sight(True, _number(result.resource_version))
        was_shown = False

        def is_shown() -> bool:
            nonlocal was_shown  # the feed may start over before this task runs again
            return (was_shown := self._shows(name, sight, at))

        with trio.move_on_at(self._deadline()):
            if not is_plain:
                with contextlib.suppress(FeedError, Unreadable):
                    sight = await self._look(name)
            await self._engine.until(is_shown)
        if not was_shown and not self._engine.closed:
            _UnseenWrites(self.feed, self._engine, self._shared, sight.version, at).record(self._namespace, name)

    def _deadline(self) -> float:
        """A feed that has been down for long holds up no write."""
        return (trio.current_time() if self.feed.status == "live" else self.feed.not_live_since) + PATIENCE

    def _shows(self, name: str, sight: _Sight, at: float) -> bool:
        if self.feed.retired or has_passed(self.feed, sight.version, at):
            return True
        if (cached := self.cached(name)) is None:
            return not sight.is_there and _reached(self.feed) >= self._arrives_at
        return sight.is_there and version_number(cached.resource_version) == sight.version

    async def _look(self, name: str) -> _Sight:
        """Ask as the feed does: the server then judges the selectors, and the feed's rights are enough."""
        by_name = "metadata.name=" + re.sub(r"([\\,=])", r"\\\1", name)
        params = {
            "labelSelector": self._watched.label_selector or None,
            "fieldSelector": ",".join(filter(None, [by_name, self._watched.field_selector])),
        }
        path, headers = self._resource.path(self._namespace), {"Accept": METADATA_ONLY.format("List")}
        page = read_page((await self._shared.client.fetch(f"find {name}", path, headers, "GET", params)).body)
        for item in page.items:
            metadata = msgspec.json.decode(msgspec.json.encode(item)).get("metadata", {})
            if metadata.get("name") == name:  # an extension server may ignore the selector
                return _Sight(True, _number(metadata.get("resourceVersion")))
        return _Sight(False, _number(page.version))


@attrs.define(unsafe_hash=True)
class _UnseenWrites:
    """Listens for writes that have returned unseen: one for each feed. If that is live without them, it starts over,
    and so is stale until it has reached the version that the server has then.
    """

    feed: FeedState
    engine: Engine = attrs.field(eq=False)
    shared: Shared = attrs.field(eq=False)
    version: float = attrs.field(eq=False)
    at: float = attrs.field(eq=False)
    has_restarted: bool = attrs.field(eq=False, default=False)

    def record(self, namespace: str, name: str) -> None:
        with self.engine.state.lock:
            if (unseen := self.feed.unseen_writes) is not None:
                unseen.setdefault(name, set()).add(namespace)
                self.feed.unseen_writes = unseen if len(unseen) <= _MAX_UNSEEN else None
            known = next((each for each in self.engine.listeners if each == self), self)
            assert isinstance(known, _UnseenWrites)
            known.version, known.at = max(known.version, self.version), max(known.at, self.at)
            known.has_restarted = False
            self.engine.listeners[known] = None
            self.engine.settle(self.feed)

    def __call__(self, _: FeedState | None) -> None:
        feed = self.feed
        if feed.retired or has_passed(feed, self.version, self.at) or (self.has_restarted and feed.status == "live"):
            self.engine.listeners.pop(self, None)
            feed.unseen_writes = {}
        elif feed.status == "live":
            self.has_restarted = True
            self.engine.state.set_status(feed, "stale")
            feed.error = BEHIND
            if (running := self.shared.running.get(feed.name)) is not None:
                running.attempt.cancel()


def has_passed(feed: FeedState, version: float, at: float) -> bool:
    """Whether the feed has brought a write. A list that was asked for after it has, whatever the versions say."""
    return _reached(feed) >= version or feed.observed_at > at


def _reached(feed: FeedState) -> int:
    return version_number(feed.version) or 0


def _number(version: str | None) -> float:
    return version_number(version) or math.inf


def _is_going(value: Object) -> bool:
    """A write that takes its last finalizer also deletes it, and the answer doesn't tell."""
    return b'"deletionTimestamp"' in value.json and value.metadata.deletion_timestamp is not None
