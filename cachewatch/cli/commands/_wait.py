"""`cachewatch wait`."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import trio
import typer

from cachewatch.base import BadQuery, format_duration, suggest
from cachewatch.cache import Query, Selection
from cachewatch.reading import Reader, all_of, at_least, gone

from .._errors import CommandError, ExitCode
from .._local import LocalReading
from .._origin import in_plain_words
from .._selector import Selector, one_kind
from .._target import Target
from .._terminal import Output, Progress, warn

_MOST_BLOCKERS = 20


@attrs.frozen(kw_only=True)
class Goal:
    selector: Selector
    condition: Callable[[Reader], Any]
    #: Completes "Waiting until ...".
    wish: str
    #: The `--for` clauses.
    tests: Sequence[str] = ()
    quiet_for: float = 0


def counting_goal(wanted: int | str, selector: Selector, tests: Sequence[str], quiet_for: float) -> Goal:
    """`wanted` is "all", "gone" or how many at least."""
    kind, filters = one_kind(selector), selector.filters()
    if borrowed := [test for test in tests if test.startswith(("condition=", "jsonpath="))]:
        warn(f'"{borrowed[0]}" is read as PATH=VALUE, not as in kubectl; for example, --for status.phase=Running')
    condition: Callable[[Reader], Any]
    with _blaming_for():
        if isinstance(wanted, int):
            condition = at_least(wanted, kind, tests, **filters)
        else:
            condition = all_of(kind, tests, **filters) if wanted == "all" else gone(kind, **filters)
    wish = _wish(wanted, selector, " and ".join(tests))
    return Goal(selector=selector, condition=condition, wish=wish, tests=tests, quiet_for=quiet_for)


def _wish(wanted: int | str, selector: Selector, test: str) -> str:
    kind = selector.kinds[0]
    is_model = kind in ("model", "models") and selector.model
    subject = f"model {selector.model}" if is_model else selector.describe()
    if narrowing := ", ".join(filter(None, [selector.labels, *selector.where])):
        subject += f" with {narrowing}"
    single = bool(is_model or selector.name) and wanted in ("all", "gone", 1)
    plural = not single and (kind.endswith("s") or wanted not in ("all", "gone", 1))
    if wanted == "gone":
        return f"{subject} is gone" if single else f"no {subject} {'are' if plural else 'is'} left"
    amount = "" if single else ("all " if plural else "every ") if wanted == "all" else f"at least {wanted} "
    plural &= wanted != 1
    verb = (f"{'have' if plural else 'has'} {test}") if test else "exist" if plural else "exists"
    return f"{amount}{subject} {verb}"


async def wait_for_goal(target: Target, goal: Goal, *, timeout: float, quiet: bool) -> None:
    """The timeout counts from the start, so a slow first sync is part of it."""
    selector, began = goal.selector, trio.current_time()
    progress = Progress(f"Waiting until {goal.wish}", quiet=quiet)
    progress.details = ["connecting"]
    absence = None
    with trio.move_on_after(timeout) as deadline:
        async with target.open(selector) as reading, progress.shown(), reading.cached(selector, progress) as local:
            await local.synced(selector, progress, every_feed=False)
            _check_tests(local, goal)
            if selector.model and not local.has_model(selector.model):
                absence = await local.no_such_model(selector.model)

            def report(blockers: Sequence[str]) -> None:
                progress.details = [*map(in_plain_words, _explained(local, selector, blockers, absence))]

            await local.cache.wait_for(goal.condition, quiet_for=goal.quiet_for, on_progress=report)
            if selector.model and local.has_model(selector.model):
                absence = None
    if deadline.cancelled_caught:
        _report_timeout(goal, timeout, progress.details)
        raise typer.Exit(ExitCode.TIMED_OUT)
    if absence and selector.kinds not in (("model",), ("models",)):
        warn(absence)  # nothing is left in a model that is misspelt, either
    if not quiet:
        took = format_duration(trio.current_time() - began)
        Output(sys.stderr).print([[f"Done after {took}: {goal.wish}"]])


def _check_tests(local: LocalReading, goal: Goal) -> None:
    """Or a misspelt field would show only once there was an entity to test."""
    with _blaming_for():
        Selection(local.state, Query(goal.selector.kinds, goal.selector.source, where=goal.tests))


@contextlib.contextmanager
def _blaming_for() -> Iterator[None]:
    """The library reads `--for` as it does `--where`, and its errors say so."""
    try:
        yield
    except BadQuery as error:
        if error.parameter != "where":
            raise
        raise BadQuery("--for", error.problem) from None


def _explained(local: LocalReading, selector: Selector, blockers: Sequence[str], absence: str | None) -> Sequence[str]:
    """A model that does not exist is the reason for all else. A misspelt application gets its nearest."""
    if not selector.model:
        return blockers
    if not local.has_model(selector.model):
        absence = absence or f'there is no model "{selector.model}"'
        return [absence, *local.described_doubts(selector)]
    return [blocker + _application_hint(local, selector, blocker) for blocker in blockers]


def _application_hint(local: LocalReading, selector: Selector, blocker: str) -> str:
    name = blocker.removeprefix("there is no application ")
    if name == blocker:
        return ""
    selection = Selection(local.state, Query("application", selector.source, selector.model))
    return (
        suggest(name.split('"')[1], [known for each in selection.partitions() for known in each.rows])
        if '"' in name
        else ""
    )


def _report_timeout(goal: Goal, timeout: float, blockers: Sequence[str]) -> None:
    lines = [f"cachewatch: timed out after {format_duration(timeout)}, waiting until {goal.wish}"]
    lines += [f"  {blocker}" for blocker in blockers[:_MOST_BLOCKERS]]
    if len(blockers) > _MOST_BLOCKERS:
        lines.append(f"  and {len(blockers) - _MOST_BLOCKERS} more")
    Output(sys.stderr).print([line] for line in lines)


def read_applications(arguments: Sequence[str]) -> dict[str, int | None] | None:
    """From `APP[=UNITS]...`."""
    counts: dict[str, int | None] = {}
    for argument in arguments:
        name, equals, units = argument.partition("=")
        if not name or (equals and not (units.isascii() and units.isdigit() and len(units) < 10)):
            raise CommandError(f'expected APP or APP=UNITS, as in mysql=3, got "{argument}"', ExitCode.BAD_USAGE)
        counts[name] = int(units) if equals else counts.get(name)
    return counts or None
