import enum
import functools
from typing import Annotated

import typer

from .. import _options as options
from .._flags import SourceFlags, with_source_flags
from .._server_flags import ServerFlags, with_server_flags


class Form(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


@with_source_flags
@with_server_flags
@options.with_filter_flags
def watch(
    kind: Annotated[
        str | None,
        typer.Argument(
            metavar="KIND", autocompletion=options.complete_kind, help="One kind, or KIND,KIND; by default all."
        ),
    ] = None,
    name: options.NameArgument = None,
    *,
    filters: options.FilterFlags,
    all_namespaces: options.AllNamespacesOption = False,
    changes_only: Annotated[bool, typer.Option("--changes-only", help="Leave out what exists at the start.")] = False,
    output: Annotated[Form, typer.Option("--output", "-o", help="Lines of text or of JSON.")] = Form.TEXT,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """Print what exists, then a line per change, until Ctrl-C.

    \b
    Examples:
      cachewatch watch units -m shop
      cachewatch watch units --where workload_status.current=error
      cachewatch watch pods,deployments -n default --changes-only -o json
    """
    from .._selector import select
    from .._target import Target
    from .._terminal import run_command
    from ..commands._watch import watch_changes

    if all_namespaces:
        filters["namespace"] = None
    selector = select(kind, name, **filters)
    follow = functools.partial(watch_changes, as_json=output is Form.JSON, changes_only=changes_only)
    run_command(functools.partial(follow, Target(sources, daemon), selector), endless=True)
