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
from cachewatch.base import BadQuery, NotReady, format_duration
from cachewatch.cache import Expression, Selection, check_covered, narrowing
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


@attrs.frozen
class _Tests:
    clauses: tuple[str, ...] = ()
    expressions: tuple[str, ...] = ()

    @contextlib.contextmanager
    def blamed(self, selector: Selector | None = None) -> Iterator[None]:
        """The library's errors call these `where` and `expr`, as they do the selector's."""
        try:
            yield
        except BadQuery as error:
            flags = {"where": self.clauses and "--for", "expr": self.expressions and "--for-expr"}
            if not (flag := flags.get(error.parameter)):
                raise
            either = f"--{error.parameter} or " if getattr(selector, error.parameter, None) else ""
            raise BadQuery(f"{either}{flag}", error.problem) from None


@attrs.frozen(kw_only=True)
class Goal:
    selector: Selector
    condition: Callable[[Reader], Any]
    #: Completes "Waiting until ...".
    wish: str
    tests: _Tests = _Tests()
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
_test_flags = flag_group(
    "tests",
    _Tests,
    clauses=click.option(
        "--for",
        "clauses",
        metavar="TEST",
        multiple=True,
        help="PATH=VALUE, PATH!=VALUE, condition=NAME[=False] or jsonpath={PATH}[=VALUE]. Repeatable. "
        "Without a test, existing is enough.",
    ),
    expressions=click.option(
        "--for-expr", "expressions", metavar="CEL", multiple=True, help="A test as an expression. Repeatable."
    ),
)


class _Waits(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`juju wait-for` and `kubectl wait` start with the kind or the test, so their users do too."""
        first = args[0] if args and not ctx.resilient_parsing else ""
        if first.startswith("--for") or "/" in first or is_usual_kind(first):
            what = "KIND [NAME]" if first.startswith("-") else first.replace("/", " ", 1)
            hint = f"`wait all {what}`, or any, at-least or gone; for Juju to finish, `wait settled -m MODEL`"
            raise BadUsage(f"say what to wait for first: {hint}")
        return super().parse_args(ctx, args)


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
@_test_flags
@_counting_flags
def _all(tests: _Tests, flags: dict[str, Any]) -> None:
    """Every selected entity passes the test, and there is one at least.

    \b
    Examples:
      cachewatch wait all units -m shop --where application=mysql --for workload_status.current=active
      cachewatch wait all pods -n default -l app=web --for condition=Ready
      cachewatch wait all pods --for-expr 'status.containerStatuses.all(c, c.restartCount == 0)'
    """
    _wait_for_count("all", tests, **flags)


@wait.command("any")
@_test_flags
@_counting_flags
def _any(tests: _Tests, flags: dict[str, Any]) -> None:
    """One selected entity passes the test, or exists.

    \b
    Examples:
      cachewatch wait any unit --for workload_status.current=error
      cachewatch wait any model shop
    """
    _wait_for_count(1, tests, **flags)


@wait.command("at-least")
@click.argument("count", type=click.IntRange(min=1), help="How many.")
@_test_flags
@_counting_flags
def _at_least(count: int, tests: _Tests, flags: dict[str, Any]) -> None:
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
    _wait_for_count("gone", _Tests(), **flags)


def _wait_for_count(
    wanted: int | str,
    tests: _Tests,
    *,
    kind: str,
    name: str | None,
    filters: dict[str, Any],
    quiet_for: float,
    waiting: _Waiting,
) -> None:
    """`wanted` is "all", "gone" or how many at least."""
    warn_of_joined("--for", tests.clauses)
    selector = select(kind, name, **filters)
    kind, chosen = one_kind(selector), selector.filters()
    wanted, tests = _without_kubectl_words(wanted, tests)
    condition: Callable[[Reader], Any]
    with tests.blamed():
        test: list[str | Expression] = [*tests.clauses, *map(Expression, tests.expressions)]
        if isinstance(wanted, int):
            condition = at_least(wanted, kind, test, **chosen)
        else:
            condition = all_of(kind, test, **chosen) if wanted == "all" else gone(kind, **chosen)
    wish = _wish(wanted, selector, " and ".join([*tests.clauses, *tests.expressions]))
    waiting.until(Goal(selector=selector, condition=condition, wish=wish, tests=tests, quiet_for=quiet_for))


def _without_kubectl_words(wanted: int | str, tests: _Tests) -> tuple[int | str, _Tests]:
    """`--for create` asks nothing that a wait doesn't, and `--for delete` is `wait gone`."""
    if "delete" not in map(str.lower, tests.clauses):
        return wanted, attrs.evolve(tests, clauses=tuple(each for each in tests.clauses if each.lower() != "create"))
    if wanted != "all" or len(tests.clauses) > 1 or tests.expressions:
        raise BadUsage("--for delete goes only with `wait all` and no other test; it is the same as `wait gone`")
    return "gone", _Tests()


def _wish(wanted: int | str, selector: Selector, test: str) -> str:
    kind = selector.kinds[0]
    is_model = selector.is_of_models and selector.model
    subject = f"model {selector.model}" if is_model else selector.describe()
    if filters := ", ".join(filter(None, [selector.labels, *selector.where, *selector.expr])):
        subject += f" with {filters}"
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
            if selector.model and not local.has_model(selector.model):
                absence = await local.no_such_model(selector.model)

            def report(blockers: Sequence[str]) -> None:
                progress.details = [*map(in_plain_words, _explained(local, selector, blockers, absence))]

            with goal.tests.blamed(selector):
                await local.cache.wait_for(goal.condition, quiet_for=goal.quiet_for, on_progress=report)
            if selector.model and local.has_model(selector.model):
                absence = None
            for limit in narrowing(Selection(local.state, selector.query())):
                warn(limit)
    if deadline.cancelled_caught:
        _report_timeout(goal, timeout, progress.details)
        sys.exit(ExitCode.TIMED_OUT)
    if absence and not selector.is_of_models:
        warn(absence)  # nothing is left in a model that is misspelt, either
    if not quiet:
        took = format_duration(trio.current_time() - began)
        Output(sys.stderr).print([[f"Done after {took}: {goal.wish}"]])


def _explained(local: LocalOrigin, selector: Selector, blockers: Sequence[str], absence: str | None) -> Sequence[str]:
    """A model that does not exist is the reason for all else."""
    if not selector.model or local.has_model(selector.model):
        return blockers
    with contextlib.suppress(BadQuery, NotReady):
        if unknown := check_covered(Selection(local.state, selector.query())):
            return unknown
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
