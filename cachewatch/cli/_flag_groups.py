"""Flags that several commands share, each group handed to a command as one value."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Command: TypeAlias = Callable[..., None]


def with_flag_group(
    command: Command, name: str, flags: Mapping[str, tuple[object, object]], combine: Callable[..., object]
) -> Command:
    """Show Typer `flags`, each an annotation and a default, in place of the parameter `name`.

    That parameter gets what `combine` makes of their values, which it takes by keyword.
    """

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        group = combine(**{flag: arguments.pop(flag) for flag in flags})
        command(**arguments, **{name: group})

    parameters = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if parameter.name == name:
            parameters += [
                inspect.Parameter(flag, parameter.KEYWORD_ONLY, default=default, annotation=annotation)
                for flag, (annotation, default) in flags.items()
            ]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
