"""The entry point. It loads only the command that is run."""

import gc
import os
import sys
from typing import Any

import click

import cachewatch

from ._completion import answer_older_script, completion_flags
from .commands import COMMANDS, load_command


class _Root(click.Group):
    """Its own commands are names and summaries, which is all that its help and the completion of a name need."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, _, rest = super().resolve_command(ctx, args)
        command = name and load_command(name)
        if not gc.isenabled():  # see `main`
            gc.freeze()
            gc.enable()
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would say "Aborted!" and exit with 1
            sys.exit(130)


@click.group(
    cls=_Root,
    commands=[click.Command(name, short_help=summary) for name, summary in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(cachewatch.__version__, message="%(prog)s %(version)s")
@completion_flags
def root() -> None:
    """Keep a live copy of Juju, Kubernetes or any feed of deltas, and serve it.

    Try it with: cachewatch serve --demo
    """


def run() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # after `>&-` or `2>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115 - open until the process ends
    answer_older_script(root)
    try:
        root(prog_name="cachewatch")
    except Exception as error:
        from ._errors import exit_for  # `--help` is quicker without it

        exit_for(error)
        raise
