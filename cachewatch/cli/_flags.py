"""The source flags (`--juju`, `--file`, ...), for any command that can run a cache."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import typer

from ._sources import SOURCE_TYPES, SourceType

#: The values given, by source type. Types whose flag is absent are left out.
SourceFlags: TypeAlias = Mapping[str, Sequence[str]]


def with_source_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command every source flag, in place of its parameter `sources: SourceFlags`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: arguments.pop(f"source_{name}") for name in SOURCE_TYPES}
        command(**arguments, sources={name: [] if value is True else value for name, value in given.items() if value})

    parameters = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if parameter.name == "sources":
            parameters += [_parameter(name, source_type) for name, source_type in SOURCE_TYPES.items()]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, source_type: SourceType) -> inspect.Parameter:
    repeatable = source_type.metavar is not None
    help = source_type.help + (" Repeatable." if repeatable else "")
    option = typer.Option(source_type.flag, metavar=source_type.metavar, help=help)
    annotation = Annotated[list[str] | None, option] if repeatable else Annotated[bool, option]
    default = None if repeatable else False
    return inspect.Parameter(f"source_{name}", inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
