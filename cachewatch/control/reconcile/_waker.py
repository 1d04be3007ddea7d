"""Puts the keys of a reconciler into its queue: on changes, on resyncs, and when the program asks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import attrs
import trio

from cachewatch.cache import (
    Added,
    Change,
    Forgotten,
    Key,
    Query,
    Removed,
    Updated,
)
from cachewatch.reading import Watch
from cachewatch.tasks import FailureLog, call_soon, jittered, retry

from ._context import Shared
from ._own_writes import Unknowable
from ._queue import Scheduler
from ._reconciler import Definition, Interest, MapKeys, Targets, Unconverted
from ._report import Observer

#: The name of the tasks that run `background` functions.
BACKGROUND_TASK = "cachewatch reconciler's background"


class _WakingFailures(FailureLog):
    def __init__(self, name: str, observe: Observer) -> None:
        super().__init__(f"waking the reconciler {name}")
        self._observe = partial(observe, name, None)

    def record(self, error: BaseException) -> None:
        super().record(error)
        self._observe(error)


class Waker:
    """Turns changes, resyncs and outside events into keys to run."""

    def __init__(
        self, reconciler: Definition, shared: Shared, targets: Targets, scheduler: Scheduler, observe: Observer
    ) -> None:
        #: Last values that `on_gone` has yet to be given.
        self.gone: dict[Key, Any] = {}
        self._reconciler = reconciler
        self._shared = shared
        self._targets = targets
        self._scheduler = scheduler
        self._failures = _WakingFailures(reconciler.name, observe)
        self._token = trio.lowlevel.current_trio_token()

    def start(self, nursery: trio.Nursery) -> None:
        """What fails is the user's code, or a kind that an optional source has yet to bring."""
        reconciler = self._reconciler
        for interest in (reconciler.own, *reconciler.related):
            nursery.start_soon(retry, partial(self._follow, interest), Exception, self._failures)
        for function in reconciler.background:
            nursery.start_soon(retry, function, Exception, self._failures, name=BACKGROUND_TASK)
        nursery.start_soon(self._resync)

    def wake_from_any_thread(self, wanted: Key | str, after: float) -> None:
        def wake() -> None:
            for key in self._targets.keys(wanted):
                if after:
                    self._scheduler.add_after(key, after)
                else:
                    self._scheduler.add(key)

        call_soon(self._token, wake)

    async def _resync(self) -> None:
        while True:
            await trio.sleep(jittered(self._reconciler.resync))
            await self._targets.own.visit(lambda row: self._scheduler.add(row.key, routine=True))

    async def _follow(self, interest: Interest) -> None:
        async with Watch[Any](self._shared.engine, interest.query, converts=False) as changes:
            is_first_pass = True
            async for change in changes:
                try:
                    self._take_in(interest, change, routine=is_first_pass and isinstance(change, Added))
                except Exception as error:  # the user's predicate or mapping: it costs this change alone
                    self._failures.record(error)
                is_first_pass = not changes.synced

    def _take_in(self, interest: Interest, change: Change[Any], *, routine: bool) -> None:
        is_own = interest is self._reconciler.own
        if is_own and isinstance(change, Removed):
            self._scheduler.failures.clear_terminal(change.key)
        if isinstance(change, Forgotten):  # it may well exist still, so no pass may take it for deleted
            if is_own:
                self._scheduler.drop(change.key)
                self.gone.pop(change.key, None)
        elif not self._matters(interest, change):
            pass
        elif is_own:
            if isinstance(change, Removed) and self._reconciler.on_gone and self._is_deletion(change):
                self.gone.setdefault(change.key, change.value)  # of several, only the first was reconciled
            self._scheduler.add(change.key, routine=routine)
        else:
            for value in (change.old, change.new) if isinstance(change, Updated) else (change.value,):
                if interest.keys is not None:
                    keys = self._mapped(interest.query, interest.keys, change.key, value)
                else:
                    keys = self._targets.owners(change.key, value, every=interest.owners == "all")
                for key in keys:
                    self._scheduler.add(key, routine=routine)

    def _matters(self, interest: Interest, change: Change[Any]) -> object:
        if interest.when is None or isinstance(interest.when, Unconverted):
            return interest.when is None or interest.when(change)
        convert = partial(self._shared.own_writes.as_asked, interest.query, change.key)
        try:
            if isinstance(change, Updated):
                return interest.when(attrs.evolve(change, old=convert(change.old), new=convert(change.new)))
            return interest.when(attrs.evolve(change, value=convert(change.value)))
        except Unknowable:
            return True

    def _mapped(self, query: Query, keys: MapKeys, key: Key, value: Any) -> Iterable[Key]:
        try:
            value = self._shared.own_writes.as_asked(query, key, value)
        except Unknowable as error:  # it may concern any of them
            self._failures.record(error)
            return [row.key for row in self._targets.own.rows()]
        return self._targets.keys(keys(key, value, self._shared.cache), key)

    def _is_deletion(self, change: Removed[Any]) -> bool:
        """It may also have merely left the filter."""
        selection = self._targets.selection
        table = None if selection is None else selection.table_of(change.key)
        if selection is None or table is None or not selection.query.looks_at_values:
            return True
        now = self._shared.own_writes.at(change.key)
        return now is None or table.kind.identity(now) != table.kind.identity(change.value)
