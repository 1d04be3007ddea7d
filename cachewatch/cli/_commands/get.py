import enum
import functools
from typing import Annotated

import typer

from .. import _options as options
from .._flags import SourceFlags, with_source_flags
from .._server_flags import ServerFlags, with_server_flags


class Form(enum.StrEnum):
    TABLE = "table"
    JSON = "json"
    YAML = "yaml"
    NAME = "name"


@with_source_flags
@with_server_flags
@options.with_filter_flags
def get(
    kind: options.KindArgument,
    name: options.NameArgument = None,
    *,
    filters: options.FilterFlags,
    all_namespaces: options.AllNamespacesOption = False,
    output: Annotated[Form, typer.Option("--output", "-o", help="How to print them.")] = Form.TABLE,
    daemon: ServerFlags,
    sources: SourceFlags,
) -> None:
    """List the entities of a kind, or show one.

    \b
    Examples:
      cachewatch get units --where workload_status.current=error
      cachewatch get unit mysql/0 -m shop -o yaml
      cachewatch get pods -n default -l app=web --kube pods      (without a daemon)
    """
    from .._selector import select
    from .._target import Target
    from .._terminal import run_command
    from ..commands._get import get_entities

    if all_namespaces:
        filters["namespace"] = None
    selector = select(kind, name, **filters)
    run_command(functools.partial(get_entities, Target(sources, daemon), selector, output.value))
