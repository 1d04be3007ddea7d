import functools
import math
from typing import Annotated

import typer

from .. import _options as options
from .._flags import SourceFlags, with_source_flags
from .._server_flags import ServerFlags, with_server_flags


@with_source_flags
@with_server_flags
def record(
    path: Annotated[str, typer.Argument(metavar="FILE", help="Where to write it; - is standard output.")],
    *,
    kinds: Annotated[
        list[str] | None,
        typer.Option("--kind", metavar="KIND", autocompletion=options.complete_kind, help="Only these. Repeatable."),
    ] = None,
    model: options.ModelOption = None,
    namespace: options.NamespaceOption = None,
    source: options.SourceOption = None,
    duration: Annotated[
        str | None,
        typer.Option("--duration", metavar="DURATION", help="Stop after this long; 0 records the current state alone."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """Write the state and its changes to a file that --file replays.

    Config values and Secrets are redacted. Names, addresses and status messages are not.

    \b
    Examples:
      cachewatch record shop.jsonl -m shop --duration 5m
      cachewatch status shop --file shop.jsonl
      cachewatch watch units --file shop.jsonl
    """
    from .._selector import seconds, select
    from .._target import Target
    from .._terminal import run_command
    from ..commands._record import STANDARD_OUTPUT, record_stream

    selector = select(",".join(kinds) if kinds else None, model=model, namespace=namespace, source=source)
    length = math.inf if duration is None else seconds(duration, "--duration", allow_zero=True)
    run = functools.partial(record_stream, Target(sources, daemon), selector, path, duration=length, overwrite=force)
    run_command(run, endless=path == STANDARD_OUTPUT)
