"""The reconciler that runs a plan: its finalizer, defaults, validation and status."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from cachewatch.base import (
    ConfigError,
    NotReady,
    Stale,
    checked,
    some_of,
)
from cachewatch.cache import Change, Key
from cachewatch.control.reconcile import Condition, Context, PassContext, TerminalError, brief, changed
from cachewatch.kubernetes import Object
from cachewatch.store import InvalidRecord, NotFound, Record, StoreError, checked_finalizers
from cachewatch.tasks import call

from ._plan import Outcome, Plan, StepOutcome

_READY = "Ready"
_RECORD_CHANGED = changed("generation", "labels")
_OBJECT_CHANGED = changed("generation", "labels", "annotations")


def asks_for_work(change: Change[Any]) -> object:
    """A pass's own status must not wake it, or an error whose text varies would be retried without backoff."""
    return (_OBJECT_CHANGED if isinstance(getattr(change, "new", None), Object) else _RECORD_CHANGED)(change)


class Driver:
    """The reconciler that `Control.steps` makes of a plan."""

    @checked
    def __init__(
        self,
        plan: Plan,
        finalizer: str | None,
        default: Callable[[Any], Any] | None,
        validate: Callable[[Any], object] | None,
        status: bool,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ConfigError("plan", f"expected a Plan, got {plan!r:.80}")
        try:
            checked_finalizers([] if finalizer is None else [finalizer])
        except InvalidRecord as error:
            raise ConfigError("finalizer", error.problem) from None
        self._plan = plan
        self._finalizer = finalizer
        self._default = default
        self._validate = validate
        self._has_status = status

    async def __call__(self, key: Key, context: Context) -> None:
        assert isinstance(context, PassContext)
        if (parent := context.unconverted(key)) is None:
            return
        if not isinstance(parent, Record | Object):
            raise TerminalError("a parent must be a record or a Kubernetes object; for others, call the plan yourself")
        if isinstance(parent, Record):
            finalizers, is_alive = parent.finalizers, parent.deleted_at is None
        else:
            metadata = (await context.whole(parent)).metadata
            finalizers, is_alive = metadata.finalizers, metadata.deletion_timestamp is None
        if is_alive:
            await self._bring_up(parent, context)
        elif self._finalizer is not None and self._finalizer in finalizers:
            await self._take_down(parent, self._finalizer, context)

    async def _bring_up(self, parent: Any, context: PassContext) -> None:
        try:
            defaulted = await self._with_defaults(parent, context)
            if self._validate:
                await call(self._validate, defaulted)
        except ValueError as error:
            await self._set_status(parent, context, Condition(_READY, False, "Invalid", brief(error)))
            raise TerminalError(f"it is not valid: {brief(error)}") from error
        if self._has_status and not await _has_condition(parent, context):
            await self._set_status(parent, context, Condition(_READY, None, "Pending"))
            if context.writes and await _has_condition(context.newest(parent), context):  # a schema may drop it
                return context.requeue(after=0)
        if self._finalizer is not None:
            await context.add_finalizer(parent, self._finalizer)
        return await self._conclude(parent, context, await self._plan.ensure(defaulted, context), "Waiting")

    async def _take_down(self, parent: Any, finalizer: str, context: PassContext) -> None:
        """Nothing is validated: a parent that has been spoilt must still be able to go."""
        defaulted = parent
        with contextlib.suppress(ValueError):
            defaulted = await self._with_defaults(parent, context)
        outcome = await self._plan.clean_up(defaulted, context)
        if outcome.done:
            with contextlib.suppress(NotFound):
                await context.remove_finalizer(parent, finalizer)
        else:
            await self._conclude(parent, context, outcome, "Deleting")

    async def _with_defaults(self, parent: Any, context: PassContext) -> Any:
        context.newest(parent)  # writes start from what is stored, so defaults never are
        parent = context.as_declared(parent)
        if self._default is None:
            return parent
        defaulted = await call(self._default, parent)
        if type(defaulted) is not type(parent):
            raise TypeError(f"expected default() to return a {type(parent).__name__}, got {defaulted!r:.80}")
        return defaulted

    async def _conclude(self, parent: Any, context: PassContext, outcome: Outcome, unfinished: str) -> None:
        errors = outcome.errors
        if errors and all(isinstance(error, Stale | NotReady) for error in errors.values()):
            outcome.raise_errors()  # it only pauses
        try:
            await self._set_status(parent, context, _condition(outcome, unfinished), outcome)
        except StoreError as error:
            if errors:
                raise ExceptionGroup("steps failed, and so did writing the status", [*errors.values(), error]) from None
            raise
        is_terminal = bool(errors) and all(isinstance(error, TerminalError) for error in errors.values())
        if is_terminal and _awaited(outcome):  # the other branches have work left
            return context.requeue(after=self._plan.__check_interval__)
        outcome.raise_errors()
        if outcome.requeue_after is not None:
            context.requeue(after=outcome.requeue_after or None)
        return None

    async def _set_status(
        self, parent: Any, context: PassContext, ready: Condition, outcome: Outcome | None = None
    ) -> None:
        if self._has_status:
            steps = None if outcome is None else {name: _line(step) for name, step in outcome.steps.items()}
            await context.set_status(parent, {"steps": steps}, conditions=[ready])


async def _has_condition(parent: Record | Object, context: PassContext) -> bool:
    # The cache may hold only part of an object.
    status = parent.status if isinstance(parent, Record) else (await context.whole(parent)).get("status") or {}
    return any(each.get("type") == _READY for each in status.get("conditions") or ())


def _line(step: StepOutcome) -> dict[str, str]:
    return {"state": step.state} | ({} if step.error is None else {"message": brief(step.error)})


def _awaited(outcome: Outcome) -> list[str]:
    return [name for name, step in outcome.steps.items() if step.state in ("waiting", "requeued")]


def _condition(outcome: Outcome, unfinished: str) -> Condition:
    if outcome.suspended:
        return Condition(_READY, None, "Suspended")
    if outcome.errors:
        return Condition(_READY, False, "StepFailed", f"failed: {some_of(outcome.errors)}")
    if outcome.done:
        return Condition(_READY, True, "Ready")
    return Condition(_READY, False, unfinished, f"waiting for: {some_of(_awaited(outcome))}")
