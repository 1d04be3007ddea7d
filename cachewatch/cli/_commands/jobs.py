from functools import partial
from typing import Annotated

import typer

from .._options import Form, OutputOption, StateDirOption
from .._server_flags import ServerFlags, with_server_flags

jobs = typer.Typer(
    no_args_is_help=True,
    help="""Submit, follow and cancel the jobs of a running daemon.

    \b
    Examples:
      cachewatch jobs list --state working
      cachewatch jobs submit inspect mysql --wait
    """,
)

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="A job's id, or its name.")]
ActionOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only jobs of this action.")]
SubjectOption = Annotated[str | None, typer.Option(metavar="TEXT", help="Only jobs with exactly this subject.")]
LimitOption = Annotated[int, typer.Option(metavar="N", min=1, help="The most jobs to show.")]


@jobs.command()
@with_server_flags
def submit(
    action: Annotated[str, typer.Argument(metavar="ACTION", help="One of the daemon's actions.")],
    subject: Annotated[str, typer.Argument(metavar="SUBJECT", help="What the job is about, such as a unit.")],
    *,
    input: Annotated[str | None, typer.Option(metavar="JSON", help="The job's input; also @FILE, or -.")] = None,
    again: Annotated[bool, typer.Option("--again", help="If it is running, run it once more afterwards.")] = False,
    priority: Annotated[int | None, typer.Option(metavar="N", help="Higher ones start first.")] = None,
    pool: Annotated[str | None, typer.Option(metavar="PATH", help="Another pool than the action's.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for its end, and fail if it does.")] = False,
    output: OutputOption = Form.TABLE,
    state_dir: StateDirOption = None,
    daemon: ServerFlags,
) -> None:
    """Queue a job, and print its id.

    \b
    Examples:
      cachewatch jobs submit inspect mysql --wait
      cachewatch jobs submit page checkout/1 --input '{"severity": "high"}'
    """
    from .. import _asking as asking
    from ..commands import _jobs as doing

    fields = {"action": action, "subject": subject, "again": again, "priority": priority, "pool": pool}
    work = partial(doing.submit, {**fields, "input": doing.read_input(input)}, wait, output)
    asking.ask(asking.as_writer(daemon, state_dir), work, is_verdict=wait)


@jobs.command("list")
@with_server_flags
def list_(
    *,
    action: ActionOption = None,
    subject: SubjectOption = None,
    state: Annotated[str | None, typer.Option(metavar="WORD", help="pending or working.")] = None,
    pool: Annotated[str | None, typer.Option(metavar="PATH", help="Only jobs in or under this pool.")] = None,
    limit: LimitOption = 1000,
    output: OutputOption = Form.TABLE,
    state_dir: StateDirOption = None,
    daemon: ServerFlags,
) -> None:
    """List the jobs that run, then those that wait."""
    from .. import _asking as asking
    from ..commands import _jobs as doing

    filters = {"action": action, "subject": subject, "state": state, "pool": pool, "limit": limit}
    asking.ask(daemon, partial(doing.show_many, "/v1/jobs", filters, output))


@jobs.command()
@with_server_flags
def show(
    job: JobArgument, *, output: OutputOption = Form.TABLE, state_dir: StateDirOption = None, daemon: ServerFlags
) -> None:
    """Show one job, finished or not."""
    from .. import _asking as asking
    from ..commands import _jobs as doing

    asking.ask(daemon, partial(doing.show_one, job, output))


@jobs.command()
@with_server_flags
def cancel(
    job: JobArgument, *, output: OutputOption = Form.TABLE, state_dir: StateDirOption = None, daemon: ServerFlags
) -> None:
    """Cancel a job that waits or runs."""
    from .. import _asking as asking
    from ..commands import _jobs as doing

    asking.ask(asking.as_writer(daemon, state_dir), partial(doing.cancel, job, output))


@jobs.command()
@with_server_flags
def history(
    *,
    action: ActionOption = None,
    subject: SubjectOption = None,
    state: Annotated[str | None, typer.Option(metavar="WORD", help="success, warning, error or cancelled.")] = None,
    limit: LimitOption = 100,
    output: OutputOption = Form.TABLE,
    state_dir: StateDirOption = None,
    daemon: ServerFlags,
) -> None:
    """List finished jobs, latest first."""
    from .. import _asking as asking
    from ..commands import _jobs as doing

    filters = {"action": action, "subject": subject, "state": state, "limit": limit}
    asking.ask(daemon, partial(doing.show_many, "/v1/jobs/history", filters, output))
