import functools
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer
from typer.core import TyperGroup

from .. import _options as options
from .._errors import CommandError, ExitCode
from .._flags import SourceFlags, with_source_flags
from .._server_flags import ServerFlags, with_server_flags

if TYPE_CHECKING:
    from ..commands._wait import Goal


class _Waits(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """`juju wait-for` and `kubectl wait` start with the kind, so their users do too."""
        if options.is_usual_kind(args[0]) and not ctx.resilient_parsing:
            hint = f"`wait all {args[0]}`, or any, at-least or gone; for Juju to finish, `wait settled -m MODEL`"
            raise CommandError(f"say what to wait for first: {hint}", ExitCode.BAD_USAGE)
        return super().resolve_command(ctx, args)


wait = typer.Typer(
    cls=_Waits,
    no_args_is_help=True,
    rich_markup_mode=None,
    help="""Wait until something holds, on live data only.

    Exits with 0 once it holds, 1 on a failed hook or machine, 2 on bad usage, 3 on a timeout and 4 if the daemon or
    upstream is unreachable at the start.

    \b
    Examples:
      cachewatch wait settled -m shop --juju prod
      cachewatch wait all unit checkout/1 -m shop --for workload_status.current=active
      cachewatch wait gone pods -n default -l app=web --timeout 2m
    """,
)

_For: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--for", metavar="PATH=VALUE", help="The test; also !=. Repeatable. Without it, existing is enough."),
]
_Timeout: TypeAlias = Annotated[str, typer.Option("--timeout", metavar="DURATION", help="Give up after this long.")]
_QuietFor: TypeAlias = Annotated[
    str, typer.Option("--quiet-for", metavar="DURATION", help="It must hold for this long without a break.")
]
_Quiet: TypeAlias = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress, and nothing on success.")]

_TIMEOUT = "10m"


@wait.command()
@with_source_flags
@with_server_flags
def settled(
    applications: Annotated[
        list[str] | None,
        typer.Argument(metavar="APP[=UNITS]", help="Applications, and how many units; by default all."),
    ] = None,
    *,
    model: Annotated[
        str,
        typer.Option(
            "--model", "-m", metavar="MODEL", autocompletion=options.complete_model, help="[SOURCE:][OWNER/]NAME."
        ),
    ],
    status: Annotated[
        list[str] | None,
        typer.Option("--status", metavar="STATUS", help="A workload status to accept. Repeatable.  [default: active]"),
    ] = None,
    fail_fast: Annotated[
        bool, typer.Option("--fail-fast/--no-fail-fast", help="Whether a failed hook or machine ends the wait.")
    ] = True,
    source: options.SourceOption = None,
    quiet_for: _QuietFor = "15s",
    timeout: _Timeout = _TIMEOUT,
    quiet: _Quiet = False,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """Applications have their units, the wanted status and idle agents.

    \b
    Examples:
      cachewatch wait settled -m shop --juju prod
      cachewatch wait settled mysql=3 storefront -m shop --status active,blocked
      cachewatch wait settled checkout -m shop --no-fail-fast      (until it recovers)
    """
    from cachewatch import juju
    from cachewatch.reading import WaitFailed

    from .._selector import MODEL_KINDS, seconds, select
    from ..commands._wait import Goal, read_applications

    selector = select(",".join(MODEL_KINDS), model=model, source=source)
    counts = read_applications(applications or ())
    condition = juju.settled(
        model,
        counts,
        status=[word.strip() for given in status or ["active"] for word in given.split(",")],
        quiet_for=seconds(quiet_for, "--quiet-for", allow_zero=True),
        fail_fast=fail_fast,
        source=source,
    )
    subject = f"{', '.join(counts)} in {model}" if counts else f"model {model}"
    wish = f"{subject} {'have' if len(counts or ()) > 1 else 'has'} settled"
    try:
        _wait(Goal(selector=selector, condition=condition, wish=wish), timeout, quiet, daemon, sources)
    except WaitFailed as error:
        raise CommandError(f"{error}; with --no-fail-fast, the wait would go on") from error


@wait.command("all")
@with_source_flags
@with_server_flags
@options.with_filter_flags
def all_of(
    kind: options.KindArgument,
    name: options.NameArgument = None,
    *,
    tests: _For = None,
    filters: options.FilterFlags,
    quiet_for: _QuietFor = "0s",
    timeout: _Timeout = _TIMEOUT,
    quiet: _Quiet = False,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """Every selected entity passes the test, and there is one at least.

    \b
    Examples:
      cachewatch wait all units -m shop --where application=mysql --for workload_status.current=active
      cachewatch wait all pods -n default -l app=web --for status.phase=Running
    """
    _wait(_goal("all", kind, name, filters, tests, quiet_for), timeout, quiet, daemon, sources)


@wait.command("any")
@with_source_flags
@with_server_flags
@options.with_filter_flags
def any_of(
    kind: options.KindArgument,
    name: options.NameArgument = None,
    *,
    tests: _For = None,
    filters: options.FilterFlags,
    quiet_for: _QuietFor = "0s",
    timeout: _Timeout = _TIMEOUT,
    quiet: _Quiet = False,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """One selected entity passes the test, or exists.

    \b
    Examples:
      cachewatch wait any unit --for workload_status.current=error
      cachewatch wait any model shop
    """
    _wait(_goal(1, kind, name, filters, tests, quiet_for), timeout, quiet, daemon, sources)


@wait.command("at-least")
@with_source_flags
@with_server_flags
@options.with_filter_flags
def at_least(
    count: Annotated[int, typer.Argument(metavar="COUNT", min=1, help="How many.")],
    kind: options.KindArgument,
    name: options.NameArgument = None,
    *,
    tests: _For = None,
    filters: options.FilterFlags,
    quiet_for: _QuietFor = "0s",
    timeout: _Timeout = _TIMEOUT,
    quiet: _Quiet = False,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """So many selected entities pass the test, or exist.

    \b
    Example:
      cachewatch wait at-least 3 machines -m shop --for agent_status.current=started
    """
    _wait(_goal(count, kind, name, filters, tests, quiet_for), timeout, quiet, daemon, sources)


@wait.command()
@with_source_flags
@with_server_flags
@options.with_filter_flags
def gone(
    kind: options.KindArgument,
    name: options.NameArgument = None,
    *,
    filters: options.FilterFlags,
    quiet_for: _QuietFor = "0s",
    timeout: _Timeout = _TIMEOUT,
    quiet: _Quiet = False,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """No entity is selected.

    \b
    Examples:
      cachewatch wait gone application mysql -m shop
      cachewatch wait gone units --where workload_status.current=error
    """
    _wait(_goal("gone", kind, name, filters, None, quiet_for), timeout, quiet, daemon, sources)


def _goal(
    wanted: int | str,
    kind: str,
    name: str | None,
    filters: options.FilterFlags,
    tests: list[str] | None,
    quiet_for: str,
) -> "Goal":
    from .._selector import seconds, select, warn_of_joined
    from ..commands._wait import counting_goal

    warn_of_joined("--for", tests)
    quiet_seconds = seconds(quiet_for, "--quiet-for", allow_zero=True)
    return counting_goal(wanted, select(kind, name, **filters), tests or (), quiet_seconds)


def _wait(goal: "Goal", timeout: str, quiet: bool, daemon: ServerFlags, sources: SourceFlags) -> None:
    from .._selector import seconds
    from .._target import Target
    from .._terminal import run_command
    from ..commands._wait import wait_for_goal

    limit = seconds(timeout, "--timeout")
    run = functools.partial(wait_for_goal, Target(sources, daemon), goal, timeout=limit, quiet=quiet)
    run_command(run, is_verdict=True)
