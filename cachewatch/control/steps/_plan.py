"""Running steps in order, forwards or backwards."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal

import trio

from cachewatch._checks import check_choice, check_integer, check_name
from cachewatch.cache import ConfigError, Duration, FrozenDict, format_duration, parse_duration
from cachewatch.kubernetes import Object
from cachewatch.store import Record

from .._reconcile import Context
from ._outcome import Outcome, State, StepOutcome
from ._schedule import Schedule
from ._step import Check, Step, check_function, into_levels
from ._tracing import Span


class Plan:
    """Steps in the order of their requirements. Cycles and unknown or repeated names raise `ConfigError`.

    A plan keeps nothing between passes, so one serves any number of parents at once. Given a reconciler's
    context, it records each change as an event on the parent.
    """

    def __init__(
        self,
        steps: Iterable[Step],
        *,
        name: str = "steps",
        strategy: Literal["parallel", "serial"] = "parallel",
        concurrency: int = 8,
        check_interval: Duration = 5,
        suspended: Check | None = None,
    ) -> None:
        if not isinstance(steps, Iterable):
            raise ConfigError("steps", f"expected a list of Step objects, got {steps!r:.80}")
        check_choice(strategy, "strategy", ("parallel", "serial"))
        check_function(suspended, "suspended")
        self.name = check_name(name, "name")
        self._levels = into_levels(list(steps))
        self._serial = strategy == "serial"
        self._concurrency = check_integer(concurrency, "concurrency", 1)
        self._check_interval = parse_duration(check_interval, "check_interval")
        self._suspended = suspended

    @property
    def levels(self) -> list[list[str]]:
        """The steps' names. Each stands one level past its deepest requirement."""
        return [[step.name for step in level] for level in self._levels]

    async def ensure(self, parent: Any, context: Any = None) -> Outcome:
        """One pass of `ensure`, `ready` and `post_ready`. The steps' errors are returned, not raised."""
        return await self._run(parent, context, cleaning=False)

    async def clean_up(self, parent: Any, context: Any = None) -> Outcome:
        """One pass of `delete` and `gone`, in reverse order."""
        return await self._run(parent, context, cleaning=True)

    async def _run(self, parent: Any, context: Any, *, cleaning: bool) -> Outcome:
        schedule = Schedule(self._levels, reverse=cleaning, serial=self._serial, concurrency=self._concurrency)
        attributes = {"cachewatch.plan": self.name, "cachewatch.parent": str(getattr(parent, "name", ""))}

        def start_what_may() -> None:
            while step := schedule.start_next():
                nursery.start_soon(run_step, step, name=f"step {step.name}")

        async def run_step(step: Step) -> None:
            with whole.child(f"step {step.name}", {**attributes, "cachewatch.step": step.name}) as traced:
                outcome = await _attempt(step, parent, context, cleaning)
                traced.finish(outcome.state, outcome.error)
            schedule.finish(step, outcome)
            start_what_may()

        with Span().child(f"{'clean up' if cleaning else 'ensure'} {self.name}", attributes) as whole:
            if self._suspended and await _holds(self._suspended, parent, context):
                whole.finish("suspended")
                return Outcome(FrozenDict(schedule.outcomes), suspended=True)
            async with trio.open_nursery() as nursery:
                start_what_may()
            states = {step.state for step in schedule.outcomes.values()}
            delay = 0.0 if states & {"failed", "requeued"} else self._check_interval if "waiting" in states else None
            outcome = Outcome(FrozenDict(schedule.outcomes), requeue_after=delay)
            worst = next((state for state in ("failed", "requeued", "waiting") if state in states), "done")
            whole.finish(worst, *outcome.errors.values())
            return outcome


async def _attempt(step: Step, parent: Any, context: Any, cleaning: bool) -> StepOutcome:
    act, check, after = (step.delete, step.gone, None) if cleaning else (step.ensure, step.ready, step.post_ready)
    change = None
    try:
        with trio.move_on_after(step.timeout):
            result = await call(act, parent, context) if act else None
            if not (result is None or (isinstance(result, str) and result)):
                raise TypeError(f"expected it to return a message or None, got {result!r:.80}")
            if (change := result) and isinstance(context, Context) and isinstance(parent, Record | Object):
                await context.record_event(parent, "Deleted" if cleaning else "Ensured", f"{step.name}: {change}")
            if check and not await _holds(check, parent, context):
                return StepOutcome("waiting", change)
            if after:
                await call(after, parent, context)
            state: State = "requeued" if change and step.requeue == "always" else "done"
            return StepOutcome(state, change)
        raise TimeoutError(f"it took more than {format_duration(step.timeout)}")
    except Exception as error:
        error.add_note(f'in the step "{step.name}"')
        return StepOutcome("failed", change, error)


async def _holds(check: Check, parent: Any, context: Any) -> bool:
    return bool(await call(check, parent, context))


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call an async or a plain function."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result
