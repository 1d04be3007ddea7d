"""Everything that puts a reconciler's keys on its agenda."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from cachewatch.cache import Added, Change, Forgotten, Key, Removed, Updated
from cachewatch.pipeline import Backoff, FailureLog, Watch

from ._agenda import Agenda
from ._reconciler import Reconciler, Trigger
from ._targets import Targets
from ._world import World

_RESTART_MIN, _RESTART_MAX = 0.1, 30
_SLICE = 1000


class Intake:
    def __init__(self, reconciler: Reconciler, world: World, targets: Targets, agenda: Agenda) -> None:
        #: Last values that `on_gone` has yet to be given.
        self.gone: dict[Key, Any] = {}
        self._reconciler = reconciler
        self._world = world
        self._targets = targets
        self._agenda = agenda
        self._failures = FailureLog(f"waking the reconciler {reconciler.name}")
        self._token = trio.lowlevel.current_trio_token()

    def start(self, nursery: trio.Nursery) -> None:
        reconciler = self._reconciler
        for trigger in (reconciler._own, *reconciler._related):
            nursery.start_soon(self._keep_running, self._follow, trigger)
        for function in reconciler._background:
            nursery.start_soon(self._keep_running, function)
        nursery.start_soon(self._resync)

    def wake_from_any_thread(self, wanted: Key | str, after: float) -> None:
        def wake() -> None:
            for key in self._targets.keys(wanted):
                if after:
                    self._agenda.add_after(key, after)
                else:
                    self._agenda.add(key)

        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(wake)

    async def _keep_running(self, function: Callable[..., Awaitable[object]], *arguments: object) -> None:
        pauses = Backoff(_RESTART_MIN, _RESTART_MAX)
        while True:
            began = trio.current_time()
            try:
                await function(*arguments)
                return
            except Exception as error:  # the user's code, or a kind that an optional source has yet to bring
                self._failures.record(error)
            if trio.current_time() - began > _RESTART_MAX:
                pauses.reset()
            await trio.sleep(pauses.next_delay())

    async def _resync(self) -> None:
        periods = Backoff(self._reconciler._resync, self._reconciler._resync)
        while True:
            await trio.sleep(periods.next_delay())
            for count, key in enumerate(self._targets.everything(), 1):
                self._agenda.add(key, routine=True)
                if not count % _SLICE:
                    await trio.lowlevel.checkpoint()

    async def _follow(self, trigger: Trigger) -> None:
        async with Watch[Any](self._world.engine, trigger.query) as changes:
            is_first_pass = True
            async for change in changes:
                try:
                    self._take_in(trigger, change, routine=is_first_pass and isinstance(change, Added))
                except Exception as error:  # the user's predicate or mapping: it costs this change alone
                    self._failures.record(error)
                is_first_pass = not changes.synced

    def _take_in(self, trigger: Trigger, change: Change[Any], *, routine: bool) -> None:
        is_own = trigger is self._reconciler._own
        if isinstance(change, Forgotten):  # it may well exist still, so no pass may take it for deleted
            if is_own:
                self._agenda.drop(change.key)
                self.gone.pop(change.key, None)
        elif trigger.when is not None and not trigger.when(change):
            pass
        elif is_own:
            if isinstance(change, Removed) and self._reconciler._on_gone and self._is_deletion(change):
                self.gone.setdefault(change.key, change.value)  # of several, only the first was reconciled
            self._agenda.add(change.key, routine=routine)
        else:
            for value in (change.old, change.new) if isinstance(change, Updated) else (change.value,):
                if trigger.keys is not None:
                    keys = self._targets.keys(trigger.keys(change.key, value, self._world.cache), change.key)
                else:
                    keys = self._targets.owners(change.key, value, every=trigger.owners == "all")
                for key in keys:
                    self._agenda.add(key, routine=routine)

    def _is_deletion(self, change: Removed[Any]) -> bool:
        """It may also have merely left the filter."""
        selection = self._targets.selection
        table = None if selection is None else selection.table_of(change.key)
        if selection is None or table is None or not selection.query.looks_at_values:
            return True
        now = self._world.own_writes.at(change.key)
        return now is None or table.kind.identity(now) != table.kind.identity(change.value)
