"""Changes as the reader of a filtered selection sees them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cachewatch.cache import (
    Added,
    Change,
    Freshness,
    Key,
    Removed,
    Selection,
    Table,
    Unknown,
    Updated,
    Verdict,
    describe_key,
    old_value,
    selection_doubts,
)

log = logging.getLogger("cachewatch")

#: Seconds between two looks at a test that uses the time, and how much longer each entity makes that.
RECHECK_INTERVAL = 1.0
_REST_PER_ENTITY = 100e-6


class Sieve:
    """Entering the filter is an addition, and leaving it a removal. On an unknown verdict an entity stays as it was."""

    def __init__(self, *, timed: bool) -> None:
        self._timed = timed
        self._held: set[Key] = set()  # what the reader holds, where a look at the old value would not show it
        self._values: dict[Key, Any] = {}  # of all entities, if time alone can move them
        self._unknown: dict[Key, str] = {}
        self._has_warned = False

    @property
    def interval(self) -> float:
        """How long to rest after `look_again`."""
        return max(RECHECK_INTERVAL, len(self._values) * _REST_PER_ENTITY)

    @property
    def size(self) -> int:
        """About how many bytes its notes take. The keys and values are the cache's own."""
        return 50 * (len(self._values) + len(self._held)) + 250 * len(self._unknown)

    def incomplete(self, selection: Selection, unconverted: Mapping[Key, str] | None = None) -> tuple[str, ...]:
        missing = tuple(feed for feed in selection.feeds() if not feed.readable)
        unknown = (*selection_doubts(selection), *{**(unconverted or {}), **self._unknown}.values())
        return Freshness((), missing, selection.feeds_without_kind(), unknown).incomplete

    def admits(self, selection: Selection, added: Added[Any], is_current: bool = True) -> bool:
        """For the state at the start, which a later change may have overtaken. A test on a secret is refused here."""
        key = added.key
        if (table := selection.table_of(key)) is None:
            return not self._timed  # it has left the selection since, and its removal follows
        if self._timed and not is_current:
            return False
        verdict = selection.verdict(table, added.value, key.scope)
        if isinstance(verdict, Unknown) and verdict.refusal is not None:
            raise verdict.refusal
        if is_current:
            self._remember(table, added, verdict, held=False)
        return verdict is True

    def is_in_doubt(self, selection: Selection, change: Change[Any]) -> bool:
        """Whether a reader that came from another sieve may or may not hold the entity."""
        table = selection.table_of(change.key)
        if table is None or isinstance(change, Added) or change.key in self._unknown:
            return False
        return isinstance(selection.verdict(table, old_value(change), change.key.scope), Unknown)

    def sift(self, selection: Selection, change: Change[Any]) -> Change[Any] | None:
        key = change.key
        if (table := selection.table_of(key)) is None:
            return None
        if not selection.filters_values:
            return change
        held = key in self._held
        if not (held or self._timed or isinstance(change, Added) or key in self._unknown):
            held = selection.verdict(table, old_value(change), key.scope) is True
        self._held.discard(key)
        self._unknown.pop(key, None)
        if not isinstance(change, Added | Updated):
            self._values.pop(key, None)
            return change if held else None
        verdict = selection.verdict(table, change.value, key.scope)
        self._remember(table, change, verdict, held=held)
        if held:
            return Removed(key, old_value(change), change.revision, time=change.time) if verdict is False else change
        return Added(key, change.value, change.revision, time=change.time) if verdict else None

    def _remember(self, table: Table, change: Change[Any], verdict: Verdict, *, held: bool) -> None:
        key = change.key
        if self._timed:
            self._values[key] = change.value
        if isinstance(verdict, Unknown):
            self._unknown[key] = f"{describe_key(table, key.scope, key.name)}: {verdict.reason}"
            if not self._has_warned:
                self._has_warned = True
                log.warning("a watch can't tell whether it selects %s", self._unknown[key])
        if held if isinstance(verdict, Unknown) else verdict and self._timed:
            self._held.add(key)

    def look_again(self, selection: Selection, revision: Callable[[], int]) -> Iterator[Change[Any] | None]:
        """What time alone has changed, with a step for each entity. Changes may be sifted between two steps."""
        for key in list(self._values):
            if key in self._values:
                same = Updated(key, self._values[key], self._values[key], revision())
                yield None if (change := self.sift(selection, same)) is same else change
