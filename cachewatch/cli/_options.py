"""The arguments and flags that the reading commands share, with their shell completion."""

import contextlib
import enum
from typing import Annotated, Any, TypeAlias

import typer

from ._flag_groups import Command, with_flag_group

JUJU_KINDS = (
    *("action", "annotation", "application", "block", "branch", "charm", "controller", "machine", "model", "offer"),
    *("relation", "remote-application", "unit"),
)
_USUAL_RESOURCES = ("configmaps", "daemonsets", "deployments", "events", "namespaces", "nodes", "pods", "services")


def is_usual_kind(word: str) -> bool:
    return any(word.removesuffix("s") == kind.removesuffix("s") for kind in (*JUJU_KINDS, *_USUAL_RESOURCES))


def complete_kind(incomplete: str) -> list[str]:
    return [kind for kind in (*JUJU_KINDS, *_USUAL_RESOURCES) if kind.startswith(incomplete)]


def complete_model(context: typer.Context, incomplete: str) -> list[str]:
    """The daemon's models, if it answers at once."""
    import trio

    from cachewatch.base import ConfigError

    from ._client import DaemonClient
    from ._errors import CommandError
    from ._server_flags import ServerFlags

    async def fetch() -> list[dict[str, Any]]:
        with contextlib.suppress(CommandError, ConfigError), trio.move_on_after(1):
            async with DaemonClient(ServerFlags(*map(context.params.get, ServerFlags._fields))) as client:
                return list((await client.get("/v1/entities/model"))["items"])
        return []

    names = {model["name"] for model in trio.run(fetch)}
    return sorted(name for name in names if name.startswith(incomplete) and name.isprintable())


KindArgument: TypeAlias = Annotated[
    str,
    typer.Argument(
        metavar="KIND", autocompletion=complete_kind, help="Such as unit, application, machine, model or pods."
    ),
]
NameArgument: TypeAlias = Annotated[str | None, typer.Argument(metavar="NAME", help="Only the entity of this name.")]
ModelOption: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--model", "-m", metavar="MODEL", autocompletion=complete_model, help="A Juju model: [SOURCE:][OWNER/]NAME."
    ),
]
NamespaceOption: TypeAlias = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAMESPACE", help="A Kubernetes namespace.")
]
LabelsOption: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--selector", "-l", metavar="LABELS", help="A label selector, such as app=web,tier!=db."),
]
WhereOption: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--where", metavar="PATH=VALUE", help="Only entities whose field has this value; also !=. Repeatable."
    ),
]
SourceOption: TypeAlias = Annotated[
    str | None, typer.Option("--source", metavar="NAME", help="Only the source of this name.")
]
AllNamespacesOption: TypeAlias = Annotated[
    bool, typer.Option("--all-namespaces", "-A", help="As in kubectl; here it is the default.")
]

#: The keyword arguments of `select`.
FilterFlags: TypeAlias = dict[str, Any]


def with_filter_flags(command: Command) -> Command:
    """Give a command the flags that narrow a selection, in place of its parameter `filters: FilterFlags`."""
    options = {
        "model": ModelOption,
        "namespace": NamespaceOption,
        "labels": LabelsOption,
        "where": WhereOption,
        "source": SourceOption,
    }
    return with_flag_group(command, "filters", {name: (option, None) for name, option in options.items()}, dict)


class Form(enum.StrEnum):
    TABLE = "table"
    JSON = "json"
    YAML = "yaml"


OutputOption = Annotated[Form, typer.Option("--output", "-o", help="How to print the answer.")]
StateDirOption = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        envvar="CACHEWATCH_STATE_DIR",
        help="The daemon's state directory, to find its token in.  [default: ~/.local/state/cachewatch]",
    ),
]
