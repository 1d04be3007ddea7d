"""Flags that several commands share. A group of them reaches a command as one value."""

import functools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeAlias

import click

from cachewatch.base import ConfigError, parse_duration, parse_time
from cachewatch.daemon import SOURCE_TYPES, SourceFlags

from ._errors import BadUsage

Flag: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

#: The shell completes it as a file's name. Whoever opens it says what is wrong with it.
PATH = click.Path(readable=False)


def flag_group(name: str, combine: Callable[..., object], /, **flags: Flag) -> Flag:
    """Gives a command the `flags`, each under its parameter's name, and as `name` what `combine` makes of them."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def run(**arguments: Any) -> Any:
            group = combine(**{key: arguments.pop(key) for key in flags})
            return command(**arguments, **{name: group})

        decorated: Callable[..., Any] = run
        for flag in reversed(flags.values()):
            decorated = flag(decorated)
        return decorated

    return decorate


def output_flag(*forms: str, help: str) -> Flag:
    """The first form is the default."""
    choice = click.Choice(forms)
    return click.option("--output", "-o", "form", type=choice, default=forms[0], show_default=True, help=help)


answer_flag = output_flag("table", "json", "yaml", help="How to print the answer.")


def duration_flag(flag: str, default: str | None, help: str, *, allow_zero: bool = True) -> Flag:
    """The command gets seconds."""

    def seconds(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
        try:
            return None if text is None else parse_duration(text, flag, allow_zero=allow_zero)
        except ConfigError as error:
            raise BadUsage(f"{flag}: {error.problem}") from None

    return click.option(flag, metavar="DURATION", default=default, show_default=True, callback=seconds, help=help)


def time_flag(flag: str, help: str, **options: Any) -> Flag:
    """The command gets text for a daemon. A time of day is in the user's zone; an age is left to the daemon's clock."""

    def moment(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
        if text is None:
            return None
        seconds = parse_time(text, time.time(), flag.removeprefix("--"))
        return datetime.fromtimestamp(seconds, UTC).isoformat() if ":" in text else text

    help += ": 03:00, an age such as 90m, or RFC 3339."
    return click.option(flag, metavar="TIME", callback=moment, help=help, **options)


def _source_flag(name: str) -> Flag:
    it = SOURCE_TYPES[name]
    if it.metavar is None:
        return click.option(it.flag, name, is_flag=True, help=it.help)
    kind = PATH if it.metavar == "PATH" else None
    return click.option(it.flag, name, type=kind, metavar=it.metavar, multiple=True, help=f"{it.help} Repeatable.")


def _given_sources(**given: Any) -> SourceFlags:
    return {name: [] if values is True else list(values) for name, values in given.items() if values}


source_flags = flag_group(
    "sources",
    _given_sources,
    **{name: _source_flag(name) for name in SOURCE_TYPES},
    via=click.option(
        "--via",
        type=click.Choice(["api", "cli"]),
        multiple=True,
        help="How --juju reads: by its API, or by the juju command.",
    ),
    kubeconfig=click.option("--kubeconfig", type=PATH, multiple=True, help="The kubeconfig file for --kube."),
    context=click.option("--context", metavar="NAME", multiple=True, help="The kubeconfig's context for --kube."),
)
