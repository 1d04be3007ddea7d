"""The entry point: assembles the commands, and turns their errors into a line and an exit code."""

import importlib
import os
import sys
from typing import Annotated

import typer

import cachewatch
from cachewatch.base import printable

from ._commands import COMMANDS
from ._errors import CommandError, ExitCode

# An error about a query starts with its parameter, by the library's name for it. Some need no introduction.
_FLAGS = {"where": "--where", "labels": "--selector", "status": "--status", "source": "", "kind": "", "scope": ""}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cachewatch {cachewatch.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Keep a live copy of Juju, Kubernetes or any feed of deltas, and serve it.

    Try it with: cachewatch serve --demo
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in COMMANDS:
        command = getattr(importlib.import_module(f"{__package__}._commands.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def run() -> None:
    _replace_closed_outputs()
    try:
        build_app()(prog_name="cachewatch")
    except Exception as raised:
        error = _first_leaf(raised)
        exit_code = _exit_code(error)
        if exit_code is None:
            raise
        print(f"cachewatch: {printable(_in_terms_of_flags(error))}", file=sys.stderr)
        sys.exit(exit_code)


def _replace_closed_outputs() -> None:
    """After `>&-` or `2>&-`, Python has no stream at all."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115 - open until the process ends


def _in_terms_of_flags(error: Exception) -> str:
    from cachewatch.base import BadQuery

    from ._client import Refused

    parameter, _, problem = str(error).partition(": ")
    is_query = isinstance(error, BadQuery) or (isinstance(error, Refused) and error.code == "bad_query")
    if not is_query or parameter not in _FLAGS:
        return str(error)
    return f"{_FLAGS[parameter]}: {problem}" if _FLAGS[parameter] else problem


def _first_leaf(error: Exception) -> Exception:
    return _first_leaf(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def _exit_code(error: Exception) -> ExitCode | None:
    """None for a bug, which keeps its traceback."""
    from cachewatch.base import BadQuery, CachewatchError, ConfigError

    if isinstance(error, CommandError):
        return error.exit_code
    if isinstance(error, ConfigError | BadQuery):
        return ExitCode.BAD_USAGE
    if isinstance(error, CachewatchError):
        return ExitCode.TIMED_OUT if isinstance(error, TimeoutError) else ExitCode.FAILED
    return None
