"""One watch: the objects that there are, if they are wanted, and then a feed's history."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

import attrs
import trio

from cachewatch.cache import Change, Removed, Row, Updated, old_value
from cachewatch.kubernetes import Object
from cachewatch.replication import Encodings
from cachewatch.tasks import open_background

from .._long_lists import refuse_to_hoard
from .._routing import Send, Served
from ._call import Call, StatusError
from ._forms import Form, at_version, error_event
from ._held import Held, find_held
from ._history import History

#: Is called about once a second while a watch runs, and ends it by raising `StatusError`.
Recheck: TypeAlias = Callable[[], Awaitable[None]]

_DEFAULT_TIMEOUT = 3600
_BOOKMARK_INTERVAL = 60
RECHECK_INTERVAL = 1
#: Seconds after which a watch whose data has gone stale is ended, as only a new answer can carry the warning.
_STALE_GRACE = 10
_BYTES_PER_WRITE = 256 * 1024
_CHANGES_PER_TURN = 1000


@attrs.define(eq=False)
class Watch:
    served: Served
    encodings: Encodings
    call: Call
    form: Form
    held: Held
    history: History
    recheck: Recheck
    #: The client has, or is about to have, all up to this version.
    version: int
    #: The objects to begin with.
    initial: list[Row] | None
    seconds: int
    _headings_due: bool = True
    _recheck_at: float = 0.0
    _layout: int = -1

    async def run(self, send: Send) -> None:
        self._recheck_at = trio.current_time() + RECHECK_INTERVAL
        ends_at = trio.current_time() + (self.seconds if self.seconds > 0 else _DEFAULT_TIMEOUT)
        try:
            if self.initial is not None:
                await self._send_initial(self.initial, send)
            await self._follow(send, ends_at)
        except StatusError as error:
            await send(error_event(error))

    async def _send_initial(self, rows: list[Row], send: Send) -> None:
        is_streaming_list = self.call.flag("sendInitialEvents")
        if not is_streaming_list:  # oldest first, so that a client which is cut off can go on from the last it got
            rows.sort(key=lambda row: (len(row.value.resource_version), row.value.resource_version))
        rows.reverse()
        async with open_background() as nursery:
            nursery.start_soon(refuse_to_hoard, self.served, rows)
            while rows:
                await self.served.engine.turns.take()
                await self._recheck_if_due()
                piece = bytearray()
                while rows and len(piece) < _BYTES_PER_WRITE:
                    piece += self._encode("ADDED", rows.pop().value)
                await send(bytes(piece))
        if is_streaming_list and self.call.flag("allowWatchBookmarks"):
            await send(self.form.bookmark(self.held.kind, self.version, ends_initial=True))

    async def _follow(self, send: Send, ends_at: float) -> None:
        history, wants_bookmarks = self.history, self.call.flag("allowWatchBookmarks")
        bookmark_at = min(trio.current_time() + _BOOKMARK_INTERVAL, ends_at)
        was_live = not self.held.lagging
        while True:
            if await self._recheck_if_due() and self._has_gone_stale(was_live):
                return
            self._check_held()
            was_live = was_live or not self.held.lagging
            # During a relist, a client that was sent back to list would only get what is part old and part new.
            piece = b"" if history.is_broken and self.held.lagging else self._next_events()
            now = trio.current_time()
            if now >= bookmark_at:
                bookmark_at = min(now + _BOOKMARK_INTERVAL, ends_at)
                if wants_bookmarks and self.version == history.head and not (history.is_broken or self.held.lagging):
                    piece += self.form.bookmark(self.held.kind, self.version)
            if piece:
                await send(piece)
            if now >= ends_at:
                return
            if history.is_broken or self.version >= history.head:
                with trio.move_on_at(min(self._recheck_at, bookmark_at)):
                    await history.waiting.park()
            await self.served.engine.turns.take()

    async def _recheck_if_due(self) -> bool:
        if is_due := trio.current_time() >= self._recheck_at:
            await self.recheck()
            self._recheck_at = trio.current_time() + RECHECK_INTERVAL
        return is_due

    def _has_gone_stale(self, was_live: bool) -> bool:
        now = self.served.engine.state.clock()
        return was_live and any(now - feed.not_live_since > _STALE_GRACE for feed in self.held.lagging)

    def _check_held(self) -> None:
        """What has gone out of sight is not deleted, so all that can be said is to list again."""
        state = self.served.engine.state
        if self._layout == state.layout and not self.held.table.source.has_bad_items():
            return
        try:
            with state.lock:
                held = find_held(state, self.call, self.form)
        except StatusError as error:
            raise StatusError(410, str(error)) from None
        if held.feed is not self.held.feed:
            raise StatusError(410, f"{self.held.feed} has been replaced")
        self.held, self._layout = held, state.layout

    def _next_events(self) -> bytes:
        lines, size, variant = [], 0, self.form.variant()
        for count, (version, position, change) in enumerate(self.history.since(self.version)):
            if size >= _BYTES_PER_WRITE or count >= _CHANGES_PER_TURN:
                break
            self.version = version
            if type := self._type_of(change):
                key = position, type, variant, self._headings_due
                if known := self.encodings.get(key):
                    line, self._headings_due = known[1], False
                else:
                    old = old_value(change)
                    line = self._encode(type, at_version(old, version) if old and type == "DELETED" else change.value)
                    self.encodings.keep(key, 1, line)
                lines.append(line)
                size += len(line)
        else:
            self.version = max(self.version, self.history.head)
        return b"".join(lines)

    def _type_of(self, change: Change[Object]) -> str | None:
        selects = self.held.selects
        if isinstance(change, Updated):
            if selects(change.new):
                return "MODIFIED" if not self.held.filters or selects(change.old) else "ADDED"
            return "DELETED" if selects(change.old) else None
        return ("DELETED" if isinstance(change, Removed) else "ADDED") if selects(change.value) else None

    def _encode(self, type: str, value: Object) -> bytes:
        """Only the first event of a Table has its headings."""
        headings, self._headings_due = self._headings_due, False
        return self.form.event(self.held.kind, type, self.held.table.redacted(value), headings=headings)
