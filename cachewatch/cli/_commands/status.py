import functools
from typing import Annotated

import typer

from .._errors import CommandError, ExitCode
from .._flags import SourceFlags, with_source_flags
from .._options import ModelOption, SourceOption, complete_model
from .._server_flags import ServerFlags, with_server_flags


@with_source_flags
@with_server_flags
def status(
    named: Annotated[
        str | None, typer.Argument(metavar="MODEL", autocompletion=complete_model, help="The same as --model.")
    ] = None,
    *,
    model: ModelOption = None,
    source: SourceOption = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep redrawing it, until Ctrl-C.")] = False,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """Show the feeds and models, worst first, or one model in full.

    \b
    Examples:
      cachewatch status
      cachewatch status shop --watch
      cachewatch status shop --juju prod      (without a daemon)
    """
    from .._selector import MODEL_KINDS, select
    from .._target import Target
    from .._terminal import run_command
    from ..commands._status import show_status

    if named is not None and model is not None:
        raise CommandError("name the model once, with or without --model", ExitCode.BAD_USAGE)
    model = model if named is None else named
    selector = select(None if model is None else ",".join(MODEL_KINDS), model=model, source=source)
    run_command(functools.partial(show_status, Target(sources, daemon), selector, keep_drawing=watch), endless=watch)
