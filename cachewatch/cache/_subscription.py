"""One reader's view of the changes: the current state first, then what follows, merged per key if it falls behind."""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any

from ._changes import Added, Change, Key, Removed, Updated
from ._errors import BadQuery, NotReady
from ._freshness import assess
from ._selection import Query, Selection
from ._state import State
from ._tables import Row

#: How far a reader may fall behind before its changes are merged.
BUFFER = 1000
_SLICE = 1000


class Backlog:
    """Unread changes. Merging bounds them by the entities that exist, plus those that the reader believes to."""

    def __init__(self) -> None:
        self._exact: deque[Change[Any]] = deque()
        self._merged: OrderedDict[Key, list[Change[Any]]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._exact) + len(self._merged)

    def add(self, change: Change[Any]) -> None:
        if len(self._exact) < BUFFER and not self._merged:
            self._exact.append(change)
            return
        unread = self._merged.setdefault(change.key, [])
        previous = unread.pop() if unread and isinstance(unread[-1], Added | Updated) else None
        if isinstance(previous, Added):
            if isinstance(change, Updated):
                unread.append(Added(change.key, change.new, change.revision))
        elif isinstance(previous, Updated) and isinstance(change, Updated):
            if previous.old != change.new:
                unread.append(Updated(change.key, previous.old, change.new, change.revision))
        else:
            unread.append(change)
        if not unread:
            del self._merged[change.key]

    def pop(self) -> Change[Any] | None:
        if not self._exact and self._merged:
            self._exact.extend(self._merged.popitem(last=False)[1])
        return self._exact.popleft() if self._exact else None


def as_selected(selection: Selection, change: Change[Any]) -> Change[Any] | None:
    """The change as a reader of the selection sees it: entering the filter is an addition, leaving it a removal."""
    table = selection.table_of(change.key)
    if table is None:
        return None
    if not selection.query.looks_at_values:
        return change
    if not isinstance(change, Updated):
        return change if selection.matches(table, change.value) else None
    if selection.matches(table, change.old):
        return change if selection.matches(table, change.new) else Removed(change.key, change.old, change.revision)
    return Added(change.key, change.new, change.revision) if selection.matches(table, change.new) else None


def _only_in(selection: Selection, other: Selection) -> list[Row]:
    if selection.scope == other.scope and selection.tables == other.tables:
        return []  # the usual case, once for each scope that a fleet brings
    name = selection.query.name or ""
    partitions = [partition for partition in selection.partitions() if other.table_of(partition.key(name)) is None]
    return [row for partition in partitions for row in selection.candidates(partition)]


class Subscription:
    """Starts once its selection is ready. The owner calls `refresh` between batches and `offer` with every change."""

    def __init__(self, state: State, query: Query) -> None:
        self._state = state
        self._query = query
        self.selection: Selection | None = None
        self.resolved = False  # whether the query means something in the cache as it stands
        self._layout = -1
        self.backlog = Backlog()
        self.error: Exception | None = None
        self._unsent: list[Row] = []  # the state at the start, last first
        self._initial: deque[Change[Any]] = deque()
        self._start_revision = 0

    @property
    def synced(self) -> bool:
        """Whether the reader has been given all of the state at the start."""
        return self.selection is not None and not self._unsent and not self._initial

    @property
    def has_news(self) -> bool:
        return bool(self._unsent or self._initial or self.backlog or self.error)

    def refresh(self) -> None:
        """Start if that is possible by now, or follow a name that has come to mean something else."""
        state, before = self._state, self.selection
        if before is not None and self._layout == state.layout:
            return
        self._layout = state.layout
        try:
            selection = Selection(state, self._query)
            if before is None:
                assess(state, selection)
        except (NotReady, BadQuery) as error:
            self.resolved = False
            if before is None and isinstance(error, BadQuery):
                self.error = error
            return
        self.resolved = True
        if before is None:
            self.selection, self._start_revision = selection, state.revision
            self._unsent = [row for partition in selection.partitions() for row in selection.candidates(partition)]
            self._unsent.reverse()
        else:
            self.offer([Removed(row.key, row.value, state.revision) for row in _only_in(before, selection)])
            self.selection = selection
            self.offer([Added(row.key, row.value, state.revision) for row in _only_in(selection, before)])

    def offer(self, changes: list[Change[Any]]) -> None:
        if self.selection is None or self.error is not None:
            return
        try:
            for change in changes:
                if (selected := as_selected(self.selection, change)) is not None:
                    self.backlog.add(selected)
        except Exception as error:  # the reader's own predicate: it ends this watch alone
            self.error = error

    def take(self) -> Change[Any] | None:
        """The next change. It gives None after a bounded amount of work, so ask again while `has_news`."""
        if self._unsent and not self._initial and self.selection is not None:
            rows = self.selection.matching(self._unsent[: -_SLICE - 1 : -1])
            del self._unsent[-_SLICE:]
            self._initial.extend(Added(row.key, row.value, self._start_revision) for row in rows)
        if self._initial:
            return self._initial.popleft()
        if self._unsent:
            return None
        change = self.backlog.pop()
        if change is None and self.error is not None:
            raise self.error
        return change
