"""Steps: the parts of a reconciler, run in the order of their requirements and undone in reverse.

Levels fix the order, but are no barriers: a step starts as soon as those it depends on are done, so a slow or
waiting step holds back only its own branch. A step that fails or asks for another pass closes the later levels.
The strategy "levels" makes barriers of them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
import trio

from cachewatch.base import (
    ConfigError,
    Count,
    Duration,
    check_choice,
    check_name,
    checked,
    format_duration,
    parse_duration,
    some_of,
    suggest,
)
from cachewatch.cache import FrozenDict
from cachewatch.control.reconcile import Context
from cachewatch.kubernetes import Object, told_type
from cachewatch.store import Record
from cachewatch.tasks import anywhere, call

#: Given the parent and the context. Returns a message if it changed something, else None.
Action = Callable[[Any, Any], Awaitable[str | None] | str | None]
Check = Callable[[Any, Any], Awaitable[bool] | bool]
Hook = Callable[[Any, Any], object]

State = Literal["done", "waiting", "requeued", "failed", "skipped"]


def _requirements(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ConfigError("requires", f"expected a list of step names, got {names!r:.80}")
    return tuple(dict.fromkeys(check_name(name, "requires") for name in names))


def _time_limit(timeout: Duration) -> float:
    return parse_duration(timeout, "timeout")


@attrs.frozen
class Step:
    """One part of bringing a parent up, and of taking it down.

    Each function is optional, and is given the parent and the context. Mark one that uses asyncio with `on_asyncio`,
    and one that blocks with `in_thread`: an unmarked plain one runs on the event loop, so it must be quick.

    Attributes:
        name: Unique within its plan.
        ensure: Makes it so. It runs on every pass, and returns a message only if it changed something.
        requires: The names of the steps that must be done first.
        ready: Whether it has taken effect. Without this, it has.
        post_ready: Runs on every pass in which `ready` is true.
        delete: Undoes it, and returns as `ensure` does. It also runs if `ensure` never did.
        gone: Whether the deletion has taken effect. Without this, it has.
        requeue: With `"always"`, a change by this step makes later levels wait for the next pass.
        timeout: For all its functions in one pass; a minute by default. After this it is cancelled, and has failed.
    """

    name: str
    ensure: Action | None = None
    requires: tuple[str, ...] = attrs.field(default=(), converter=_requirements, kw_only=True)
    ready: Check | None = attrs.field(default=None, kw_only=True)
    post_ready: Hook | None = attrs.field(default=None, kw_only=True)
    delete: Action | None = attrs.field(default=None, kw_only=True)
    gone: Check | None = attrs.field(default=None, kw_only=True)
    requeue: Literal["on-error", "always"] = attrs.field(default="on-error", kw_only=True)
    timeout: float = attrs.field(default=60.0, converter=_time_limit, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_name(self.name, "name")
        check_choice(self.requeue, "requeue", ("on-error", "always"))
        for field in ("ensure", "ready", "post_ready", "delete", "gone"):
            if (value := getattr(self, field)) is not None and not callable(value):
                raise ConfigError(field, f"expected a function, got {value!r:.80}")


def into_levels(steps: Sequence[Step]) -> list[list[Step]]:
    """Put each step one level past its deepest requirement. A level keeps the order of `steps`."""
    _check_names(steps)
    levels: list[list[Step]] = []
    left = {step.name: step for step in steps}
    while left:
        level = [step for step in left.values() if left.keys().isdisjoint(step.requires)]
        if not level:
            raise ConfigError("steps", f"they require each other in a cycle: {' -> '.join(_a_cycle(left))}")
        levels.append(level)
        for step in level:
            del left[step.name]
    return levels


def _check_names(steps: Sequence[Step]) -> None:
    names: set[str] = set()
    for step in steps:
        if not isinstance(step, Step):
            raise ConfigError("steps", f"expected Step objects, got {step!r:.80}")
        if step.name in names:
            raise ConfigError("steps", f'two are named "{step.name}"')
        names.add(step.name)
    for step in steps:
        for name in step.requires:
            if name not in names:
                hint = suggest(name, names) or f"; the steps are {some_of(sorted(names))}"
                raise ConfigError("steps", f'"{step.name}" requires the unknown step "{name}"{hint}')


def _a_cycle(stuck: dict[str, Step]) -> list[str]:
    """Every stuck step requires another stuck one, so a walk along requirements comes round."""
    path: list[str] = []
    name = next(iter(stuck))
    while name not in path:
        path.append(name)
        name = next(required for required in stuck[name].requires if required in stuck)
    return [*path[path.index(name) :], name]


@attrs.frozen
class StepOutcome:
    """What one step did in a pass.

    Attributes:
        state: `done`, `waiting` (its check was false), `requeued` (it changed something, and asks for another pass),
            `failed` or `skipped`.
        change: The message of what it changed, whatever happened afterwards.
        error: What it raised, if it failed.
    """

    state: State
    change: str | None = None
    error: Exception | None = None


@attrs.frozen
class Outcome:
    """What one pass of a plan did.

    Attributes:
        steps: Every step's outcome by name, in the order of the levels.
        suspended: The plan was suspended, so nothing ran.
        requeue_after: Seconds until the next pass, if a step is waiting; 0 if one failed or asks for a pass at once.
    """

    steps: Mapping[str, StepOutcome]
    suspended: bool = False
    requeue_after: float | None = None

    @property
    def done(self) -> bool:
        """Whether every step ran to its end. A suspended pass is not done."""
        return not self.suspended and self.requeue_after is None

    @property
    def errors(self) -> dict[str, Exception]:
        """Every error, by the name of its step."""
        return {name: step.error for name, step in self.steps.items() if step.error is not None}

    def raise_errors(self) -> None:
        """Raise an `ExceptionGroup` of all the errors, if there are any."""
        if errors := self.errors:
            raise ExceptionGroup(f"steps failed: {', '.join(errors)}", list(errors.values()))


_SKIPPED = StepOutcome("skipped")


class Schedule:
    def __init__(self, levels: Sequence[Sequence[Step]], *, reverse: bool, strategy: str, concurrency: int) -> None:
        levels = [level[::-1] for level in levels[::-1]] if reverse else levels
        self._level = {step.name: number for number, level in enumerate(levels) for step in level}
        self._unstarted = [step for level in levels for step in level]
        self._blockers: dict[str, set[str]] = {name: set() for name in self._level}
        for step in self._unstarted:
            for required in step.requires:
                first, then = (step.name, required) if reverse else (required, step.name)
                self._blockers[then].add(first)
        self._serial = strategy == "serial"
        by_levels = strategy == "levels"
        #: The levels in which any step's change counts as that of an "always" step.
        self._requeuing = {self._level[s.name] for s in self._unstarted if by_levels and s.requeue == "always"}
        if by_levels:
            for earlier, later in itertools.pairwise(levels):
                for step in later:
                    self._blockers[step.name].update(each.name for each in earlier)
        self._free_slots = 1 if self._serial else concurrency
        self._last_open_level = len(levels)
        self._done: set[str] = set()
        self.outcomes = dict.fromkeys(self._level, _SKIPPED)

    def start_next(self) -> Step | None:
        """Take the first step that may start now."""
        for position, step in enumerate(self._unstarted):
            if not self._free_slots or self._level[step.name] > self._last_open_level:
                break
            if self._blockers[step.name] <= self._done:
                self._free_slots -= 1
                return self._unstarted.pop(position)
        return None

    def finish(self, step: Step, outcome: StepOutcome) -> None:
        self._free_slots += 1
        if outcome.state == "done" and outcome.change and self._level[step.name] in self._requeuing:
            outcome = attrs.evolve(outcome, state="requeued")
        self.outcomes[step.name] = outcome
        if outcome.state == "done":
            self._done.add(step.name)
        elif self._serial and outcome.state != "requeued":
            self._unstarted.clear()
        elif outcome.state != "waiting":
            self._last_open_level = min(self._last_open_level, self._level[step.name])


class Plan:
    """Steps in the order of their requirements. Cycles and unknown or repeated names raise `ConfigError`.

    A plan keeps nothing between passes, so one serves any number of parents at once. Given a reconciler's
    context, it records each change as an event on the parent.

    Args:
        name: For spans, and the name of its reconciler.
        strategy: In parallel, a step starts as soon as its own requirements are done. In series, one runs at a time.
            With `"levels"`, a level starts once all of the one before is done; and if a level has an `"always"` step,
            a change by any of its steps makes the later ones wait for the next pass.
        concurrency: How many steps of one pass run at once.
        check_interval: The time until the next pass, after a false `ready` or `gone`.
        suspended: A function of `(parent, context)`. While it is true, passes do nothing.
    """

    @checked
    def __init__(
        self,
        steps: Iterable[Step],
        *,
        name: str = "steps",
        strategy: Literal["parallel", "serial", "levels"] = "parallel",
        concurrency: Count = 8,
        check_interval: Duration = 5,
        suspended: Check | None = None,
    ) -> None:
        self.name = check_name(name, "name")
        self._levels = into_levels(list(steps))
        self._strategy = strategy
        self._concurrency = concurrency
        self.__check_interval__ = parse_duration(check_interval, "check_interval")
        self._suspended = suspended

    @property
    def levels(self) -> list[list[str]]:
        """The steps' names. Each stands one level past its deepest requirement."""
        return [[step.name for step in level] for level in self._levels]

    @anywhere
    async def ensure(self, parent: Any, context: Any = None) -> Outcome:
        """One pass of `ensure`, `ready` and `post_ready`. The steps' errors are returned, not raised."""
        return await self._run(parent, context, cleaning=False)

    @anywhere
    async def clean_up(self, parent: Any, context: Any = None) -> Outcome:
        """One pass of `delete` and `gone`, in reverse order."""
        return await self._run(parent, context, cleaning=True)

    async def _run(self, parent: Any, context: Any, *, cleaning: bool) -> Outcome:
        schedule = Schedule(self._levels, reverse=cleaning, strategy=self._strategy, concurrency=self._concurrency)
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
            if self._suspended and await call(self._suspended, parent, context):
                whole.finish("suspended")
                return Outcome(FrozenDict(schedule.outcomes), suspended=True)
            async with trio.open_nursery() as nursery:
                start_what_may()
            states = {step.state for step in schedule.outcomes.values()}
            delay = 0.0 if states & {"failed", "requeued"} else self.__check_interval__ if "waiting" in states else None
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
            if (change := result) and isinstance(context, Context) and _has_events(parent):
                await context.record_event(parent, "Deleted" if cleaning else "Ensured", f"{step.name}: {change}")
            if check and not await call(check, parent, context):
                return StepOutcome("waiting", change)
            if after:
                await call(after, parent, context)
            return StepOutcome("requeued" if change and step.requeue == "always" else "done", change)
        raise TimeoutError(f"it took more than {format_duration(step.timeout)}")
    except Exception as error:
        error.add_note(f'in the step "{step.name}"')
        return StepOutcome("failed", change, error)


def _has_events(parent: Any) -> bool:
    return isinstance(parent, Record | Object) or told_type(parent.__class__) is not None


@functools.cache
def _tracing_api() -> Any:
    try:
        from opentelemetry import trace
    except ImportError:
        return None
    return trace


class Span:
    """Of a pass or a step, if OpenTelemetry is installed. `Span()` stands for whichever span is current."""

    def __init__(self, span: Any = None) -> None:
        self._span = span

    @contextlib.contextmanager
    def child(self, name: str, attributes: Mapping[str, str]) -> Iterator[Span]:
        """A span under this one, whatever task starts it. It is current inside the block."""
        if (trace := _tracing_api()) is None:
            yield self
            return
        under = None if self._span is None else trace.set_span_in_context(self._span)
        with trace.get_tracer("cachewatch").start_as_current_span(name, under, attributes=attributes) as span:
            yield Span(span)

    def finish(self, state: str, *errors: Exception | None) -> None:
        if self._span is None:
            return
        self._span.set_attribute("cachewatch.state", state)
        for error in errors:
            if error is not None:
                self._span.record_exception(error)
                self._span.set_status(_tracing_api().StatusCode.ERROR, type(error).__name__)
