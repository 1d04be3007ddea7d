"""`cachewatch wait`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import click
import trio

from cachewatch import juju
from cachewatch.base import BadQuery, format_duration
from cachewatch.cache import Query, Selection
from cachewatch.reading import Reader, WaitFailed, all_of, at_least, gone

from .._errors import BadUsage, CommandError, ExitCode
from .._flags import Flag, duration_flag, flag_group
from .._local import LocalOrigin, open_cached
from .._origin import in_plain_words
from .._selector import (
    MODEL_KINDS,
    Selector,
    filter_flags,
    is_usual_kind,
    kind_argument,
    model_flag,
    name_argument,
    one_kind,
    select,
    source_flag,
    warn_of_joined,
)
from .._target import Target, target_flags
from .._terminal import Output, ProgressDisplay, run_command, warn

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


@attrs.frozen
class _Waiting:
    """The flags that every wait has."""

    timeout: float
    quiet: bool
    target: Target

    def until(self, goal: Goal) -> None:
        run_command(functools.partial(_wait, self.target, goal, self.timeout, self.quiet), is_verdict=True)


def _quiet_for_flag(default: str) -> Flag:
    return duration_flag("--quiet-for", default, "It must hold for this long without a break.")


_waiting_flags = flag_group(
    "waiting",
    _Waiting,
    timeout=duration_flag("--timeout", "10m", "Give up after this long.", allow_zero=False),
    quiet=click.option("--quiet", "-q", is_flag=True, help="Show no progress, and nothing on success."),
    target=target_flags,
)
#: Keyword arguments for `_wait_for_count`.
_counting_flags = flag_group(
    "flags",
    dict,
    kind=kind_argument,
    name=name_argument,
    filters=filter_flags,
    quiet_for=_quiet_for_flag("0s"),
    waiting=_waiting_flags,
)
_for_flag = click.option(
    "--for",
    "tests",
    metavar="PATH=VALUE",
    multiple=True,
    help="The test; also !=. Repeatable. Without it, existing is enough.",
)


class _Waits(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """`juju wait-for` and `kubectl wait` start with the kind, so their users do too."""
        if is_usual_kind(args[0]) and not ctx.resilient_parsing:
            hint = f"`wait all {args[0]}`, or any, at-least or gone; for Juju to finish, `wait settled -m MODEL`"
            raise BadUsage(f"say what to wait for first: {hint}")
        return super().resolve_command(ctx, args)


@click.group(cls=_Waits)
def wait() -> None:
    """Wait until something holds, on live data only.

    Exits with 0 once it holds, 1 on a failed hook or machine, 2 on bad usage, 3 on a timeout and 4 if the daemon or
    upstream is unreachable at the start.

    \b
    Examples:
      cachewatch wait settled -m shop --juju prod
      cachewatch wait all unit checkout/1 -m shop --for workload_status.current=active
      cachewatch wait gone pods -n default -l app=web --timeout 2m
    """


@wait.command("settled")
@click.argument(
    "applications", metavar="[APP[=UNITS]]...", nargs=-1, help="Applications, and how many units; by default all."
)
@model_flag(required=True)
@click.option(
    "--status", metavar="STATUS", multiple=True, help="A workload status to accept. Repeatable.  [default: active]"
)
@click.option(
    "--fail-fast/--no-fail-fast",
    default=True,
    show_default=True,
    help="Whether a failed hook or machine ends the wait.",
)
@source_flag
@_quiet_for_flag("15s")
@_waiting_flags
def _settled(applications: Sequence[str], model: str, status: Sequence[str], waiting: _Waiting, **options: Any) -> None:
    """Applications have their units, the wanted status and idle agents.

    \b
    Examples:
      cachewatch wait settled -m shop --juju prod
      cachewatch wait settled mysql=3 storefront -m shop --status active,blocked
      cachewatch wait settled checkout -m shop --no-fail-fast      (until it recovers)
    """
    selector = select(",".join(MODEL_KINDS), model=model, source=options["source"])
    counts = _read_applications(applications)
    wanted = [word.strip() for given in status or ["active"] for word in given.split(",")]
    condition = juju.settled(model, counts, status=wanted, **options)
    subject = f"{', '.join(counts)} in {model}" if counts else f"model {model}"
    wish = f"{subject} {'have' if len(counts or ()) > 1 else 'has'} settled"
    try:
        waiting.until(Goal(selector=selector, condition=condition, wish=wish))
    except WaitFailed as error:
        raise CommandError(f"{error}; with --no-fail-fast, the wait would go on") from error


@wait.command("all")
@_for_flag
@_counting_flags
def _all(tests: Sequence[str], flags: dict[str, Any]) -> None:
    """Every selected entity passes the test, and there is one at least.

    \b
    Examples:
      cachewatch wait all units -m shop --where application=mysql --for workload_status.current=active
      cachewatch wait all pods -n default -l app=web --for status.phase=Running
    """
    _wait_for_count("all", tests, **flags)


@wait.command("any")
@_for_flag
@_counting_flags
def _any(tests: Sequence[str], flags: dict[str, Any]) -> None:
    """One selected entity passes the test, or exists.

    \b
    Examples:
      cachewatch wait any unit --for workload_status.current=error
      cachewatch wait any model shop
    """
    _wait_for_count(1, tests, **flags)


@wait.command("at-least")
@click.argument("count", type=click.IntRange(min=1), help="How many.")
@_for_flag
@_counting_flags
def _at_least(count: int, tests: Sequence[str], flags: dict[str, Any]) -> None:
    """So many selected entities pass the test, or exist.

    \b
    Example:
      cachewatch wait at-least 3 machines -m shop --for agent_status.current=started
    """
    _wait_for_count(count, tests, **flags)


@wait.command("gone")
@_counting_flags
def _gone(flags: dict[str, Any]) -> None:
    """No entity is selected.

    \b
    Examples:
      cachewatch wait gone application mysql -m shop
      cachewatch wait gone units --where workload_status.current=error
    """
    _wait_for_count("gone", (), **flags)


def _wait_for_count(
    wanted: int | str,
    tests: Sequence[str],
    *,
    kind: str,
    name: str | None,
    filters: dict[str, Any],
    quiet_for: float,
    waiting: _Waiting,
) -> None:
    """`wanted` is "all", "gone" or how many at least."""
    warn_of_joined("--for", tests)
    selector = select(kind, name, **filters)
    kind, narrowing = one_kind(selector), selector.filters()
    if borrowed := [test for test in tests if test.startswith(("condition=", "jsonpath="))]:
        warn(f'"{borrowed[0]}" is read as PATH=VALUE, not as in kubectl; for example, --for status.phase=Running')
    condition: Callable[[Reader], Any]
    with _blaming_for():
        if isinstance(wanted, int):
            condition = at_least(wanted, kind, tests, **narrowing)
        else:
            condition = all_of(kind, tests, **narrowing) if wanted == "all" else gone(kind, **narrowing)
    wish = _wish(wanted, selector, " and ".join(tests))
    waiting.until(Goal(selector=selector, condition=condition, wish=wish, tests=tests, quiet_for=quiet_for))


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


async def _wait(target: Target, goal: Goal, timeout: float, quiet: bool) -> None:
    """The timeout counts from the start, so a slow first sync is part of it."""
    selector, began = goal.selector, trio.current_time()
    progress = ProgressDisplay(f"Waiting until {goal.wish}", quiet=quiet)
    progress.details = ["connecting"]
    absence = None
    with trio.move_on_after(timeout) as deadline:
        async with target.open(selector) as origin, progress.shown(), open_cached(origin, selector, progress) as local:
            await local.synced(selector, progress, every_feed=False)
            with _blaming_for():  # or a misspelt field would show only once there was an entity to test
                Selection(local.state, Query(selector.kinds, selector.source, where=goal.tests))
            if selector.model and not local.has_model(selector.model):
                absence = await local.no_such_model(selector.model)

            def report(blockers: Sequence[str]) -> None:
                progress.details = [*map(in_plain_words, _explained(local, selector, blockers, absence))]

            await local.cache.wait_for(goal.condition, quiet_for=goal.quiet_for, on_progress=report)
            if selector.model and local.has_model(selector.model):
                absence = None
    if deadline.cancelled_caught:
        _report_timeout(goal, timeout, progress.details)
        sys.exit(ExitCode.TIMED_OUT)
    if absence and selector.kinds not in (("model",), ("models",)):
        warn(absence)  # nothing is left in a model that is misspelt, either
    if not quiet:
        took = format_duration(trio.current_time() - began)
        Output(sys.stderr).print([[f"Done after {took}: {goal.wish}"]])


@contextlib.contextmanager
def _blaming_for() -> Iterator[None]:
    """The library reads `--for` as it does `--where`, and its errors say so."""
    try:
        yield
    except BadQuery as error:
        if error.parameter != "where":
            raise
        raise BadQuery("--for", error.problem) from None


def _explained(local: LocalOrigin, selector: Selector, blockers: Sequence[str], absence: str | None) -> Sequence[str]:
    """A model that does not exist is the reason for all else."""
    if not selector.model or local.has_model(selector.model):
        return blockers
    return [absence or f'there is no model "{selector.model}"', *local.described_doubts(selector)]


def _report_timeout(goal: Goal, timeout: float, blockers: Sequence[str]) -> None:
    lines = [f"cachewatch: timed out after {format_duration(timeout)}, waiting until {goal.wish}"]
    lines += [f"  {blocker}" for blocker in blockers[:_MOST_BLOCKERS]]
    if len(blockers) > _MOST_BLOCKERS:
        lines.append(f"  and {len(blockers) - _MOST_BLOCKERS} more")
    Output(sys.stderr).print([line] for line in lines)


def _read_applications(arguments: Sequence[str]) -> dict[str, int | None] | None:
    """From `APP[=UNITS]...`."""
    counts: dict[str, int | None] = {}
    for argument in arguments:
        name, equals, units = argument.partition("=")
        if not name or (equals and not (units.isascii() and units.isdigit() and len(units) < 10)):
            raise BadUsage(f'expected APP or APP=UNITS, as in mysql=3, got "{argument}"')
        counts[name] = int(units) if equals else counts.get(name)
    return counts or None
