"""What questions about the past are answered with. The answers come from `cachewatch.history`."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

import attrs

from cachewatch.cache import Key, Table


@attrs.frozen(kw_only=True)
class PastChange:
    """One change in history. Its values are as history keeps them, with secrets redacted.

    Attributes:
        key: The entity that changed.
        scope_name: What its scope was called.
        type: What happened. A `found` entity was there when history first looked, and may be of any age. A
            `forgotten` one went out of sight, and may well still exist.
        old: The value before; None if the entity was found or added.
        new: The value after; None if it was removed or forgotten.
        time: When the cache saw the change.
        after: Set if a resync found the change: it happened at some point between this and `time`.
    """

    key: Key
    scope_name: str
    type: Literal["found", "added", "updated", "removed", "forgotten"]
    old: Any
    new: Any
    time: datetime
    after: datetime | None
    __table__: Table = attrs.field(eq=False, repr=False, alias="table")  # for the other packages


@attrs.frozen(kw_only=True)
class Gap:
    """A span in which history was not looking, so that changes may be missing or be dated late.

    Attributes:
        start: When it began.
        end: When it ended; None if it lasted beyond the span that was asked for.
        feed: The feed that was not live, as SOURCE/FEED; the SOURCE alone if none of its feeds covered the selection;
            None if nothing at all was recorded.
        reason: Why.
    """

    start: datetime
    end: datetime | None
    feed: str | None
    reason: str


class PastChanges(list[PastChange]):
    """A page of changes, which also says how far to trust it.

    Attributes:
        since: Where the span begins. That is later than was asked if history begins later.
        until: Where the span ends.
        gaps: The gaps in the whole span that concern the selection, oldest first.
        incomplete: Why changes may be missing that no gap accounts for, as when a filter can't tell.
        narrowed: What history or its sources leave out on purpose.
        next: The `page` argument for the following page; None on the last. A page that is not the last may be short.
    """

    since: datetime
    until: datetime
    gaps: tuple[Gap, ...]
    incomplete: tuple[str, ...]
    narrowed: tuple[str, ...]
    next: str | None
