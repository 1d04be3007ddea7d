from pathlib import Path
from typing import Annotated

import typer

from cachewatch.base import printable


def check(config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML config file.")]) -> None:
    """Check a config file and the files that it names.

    Nothing is contacted, and no port is taken.

    \b
    Example:
      cachewatch check /etc/cachewatch/cachewatch.toml
    """
    from cachewatch.daemon import load_config

    loaded = load_config(config)
    sources = ", ".join(f"{source.name} ({source.type})" for source in loaded.sources) or "no source"
    print(printable(f"{config} is valid: it serves {sources} on {loaded.server.listen}"))
