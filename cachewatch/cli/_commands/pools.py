from functools import partial
from typing import Annotated, Any

import typer

from .._options import Form, OutputOption, StateDirOption
from .._server_flags import ServerFlags, with_server_flags

pools = typer.Typer(
    no_args_is_help=True,
    help="""Show and change the pools that govern a running daemon's jobs.

    \b
    Examples:
      cachewatch pools tree
      cachewatch pools create /backups --limit 2
    """,
)

_AMOUNT = "[KIND=]N"
PathArgument = Annotated[str, typer.Argument(metavar="PATH", help="The pool's path, such as /ops/repairs.")]
ReservationOption = Annotated[list[str] | None, typer.Option(metavar=_AMOUNT, help="What it gets before any sharing.")]
LimitOption = Annotated[list[str] | None, typer.Option(metavar=_AMOUNT, help="The most it gets; or none.")]
ShareOption = Annotated[list[str] | None, typer.Option(metavar=_AMOUNT, help="Its weight among its siblings.")]
StaticOption = Annotated[list[str] | None, typer.Option(metavar="KIND", help="Never lend this reservation out.")]
ControllerOption = Annotated[
    str | None, typer.Option(metavar="PERCENT", help="The part of the reservation for controller jobs; or none.")
]


@pools.command()
@with_server_flags
def tree(*, output: OutputOption = Form.TABLE, state_dir: StateDirOption = None, daemon: ServerFlags) -> None:
    """Show every pool, with its terms and its use."""
    from .. import _asking as asking
    from ..commands import _pools as doing

    asking.ask(daemon, partial(doing.tree, output))


@pools.command()
@with_server_flags
def create(
    path: PathArgument,
    *,
    reservation: ReservationOption = None,
    limit: LimitOption = None,
    share: ShareOption = None,
    static: StaticOption = None,
    controller_limit: ControllerOption = None,
    output: OutputOption = Form.TABLE,
    state_dir: StateDirOption = None,
    daemon: ServerFlags,
) -> None:
    """Add a pool. KIND is slots unless it is given, and each option may be repeated for other kinds.

    \b
    Example:
      cachewatch pools create /backups --reservation 1 --limit 2
    """
    from .. import _asking as asking
    from ..commands import _pools as doing

    terms = doing.read_terms(dict.fromkeys(static or (), True), reservation=reservation, limit=limit, share=share)
    fields = {} if controller_limit is None else {"controller_limit": doing.read_percentage(controller_limit)}
    asking.ask(asking.as_writer(daemon, state_dir), partial(doing.create, path, terms, fields, output))


@pools.command()
@with_server_flags
def update(
    path: PathArgument,
    *,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Rename it.")] = None,
    reservation: ReservationOption = None,
    limit: LimitOption = None,
    share: ShareOption = None,
    static: StaticOption = None,
    elastic: Annotated[list[str] | None, typer.Option(metavar="KIND", help="Lend this reservation out.")] = None,
    without: Annotated[list[str] | None, typer.Option(metavar="KIND", help="Take this kind away.")] = None,
    controller_limit: ControllerOption = None,
    capacity: Annotated[list[str] | None, typer.Option(metavar=_AMOUNT, help="For /: what all pools share.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Allow amounts that don't fit the parent's.")] = False,
    output: OutputOption = Form.TABLE,
    state_dir: StateDirOption = None,
    daemon: ServerFlags,
) -> None:
    """Change a pool. What no option names stays as it is.

    \b
    Examples:
      cachewatch pools update /backups --limit 3
      cachewatch pools update / --capacity slots=32 --capacity memory=64
    """
    from .. import _asking as asking
    from ..commands import _pools as doing

    doing.refuse_both("elastic", elastic or (), static or ())
    statics = dict.fromkeys(static or (), True) | dict.fromkeys(elastic or (), False)
    terms = doing.read_terms(statics, reservation=reservation, limit=limit, share=share)
    fields: dict[str, Any] = {"name": name, "force": force, "without": without or ()}
    if controller_limit is not None:
        fields["controller_limit"] = doing.read_percentage(controller_limit)
    if capacity:
        fields["capacity"] = doing.read_amounts("capacity", capacity)
    asking.ask(asking.as_writer(daemon, state_dir), partial(doing.update, path, terms, fields, output))


@pools.command()
@with_server_flags
def delete(path: PathArgument, *, state_dir: StateDirOption = None, daemon: ServerFlags) -> None:
    """Remove a pool that has no jobs and no pools under it."""
    from .. import _asking as asking
    from ..commands import _pools as doing

    asking.ask(asking.as_writer(daemon, state_dir), partial(doing.delete, path))
