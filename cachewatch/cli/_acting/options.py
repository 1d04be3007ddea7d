"""The options that the `jobs` and `pools` commands share. `--help` imports this, so it stays light."""

import enum
from typing import Annotated

import typer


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
