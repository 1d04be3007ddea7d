"""The commands, one module each, listed in `COMMANDS`.

A module defines a function of its own name, or a `typer.Typer` for a group. `--help` imports them all, so they
import the engine, and Rich, inside their functions. To fail, raise `CommandError` or a `CachewatchError`.
"""

COMMANDS = [
    "serve",
    "check",
    "status",
    "get",
    "watch",
    "wait",
    "record",
    "jobs",
    "pools",
]
