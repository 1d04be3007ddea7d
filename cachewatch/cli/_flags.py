"""The source flags (`--juju`, `--file`, ...), for any command that can run a cache."""

from typing import Annotated, Any

import typer

from cachewatch.daemon import SOURCE_TYPES, SourceFlags as SourceFlags, SourceType

from ._flag_groups import Command, with_flag_group


def with_source_flags(command: Command) -> Command:
    """Give a command every source flag, in place of its parameter `sources: SourceFlags`."""
    flags = {f"source_{name}": _flag(source_type) for name, source_type in SOURCE_TYPES.items()}
    return with_flag_group(command, "sources", flags, _by_type)


def _by_type(**given: Any) -> SourceFlags:
    return {flag.removeprefix("source_"): [] if value is True else value for flag, value in given.items() if value}


def _flag(source_type: SourceType) -> tuple[object, object]:
    repeatable = source_type.metavar is not None
    help = source_type.help + (" Repeatable." if repeatable else "")
    option = typer.Option(source_type.flag, metavar=source_type.metavar, help=help)
    return (Annotated[list[str] | None, option], None) if repeatable else (Annotated[bool, option], False)
