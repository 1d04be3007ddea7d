"""`cachewatch check`."""

from pathlib import Path

import click

from cachewatch import daemon
from cachewatch.base import printable

from .._flags import PATH


@click.command()
@click.argument("config", type=PATH, help="A TOML config file.")
def check(config: str) -> None:
    """Check a config file and the files that it names.

    Nothing is contacted, and no port is taken.

    \b
    Example:
      cachewatch check /etc/cachewatch/cachewatch.toml
    """
    loaded = daemon.load_config(Path(config))
    if loaded.control is not None:
        loaded.control.check(loaded.settings)
    sources = ", ".join(f"{source.name} ({source.type})" for source in loaded.sources) or "no source"
    print(printable(f"{config} is valid: it serves {sources} on {loaded.server.listen}"))
    if loaded.history is not None:
        print(printable(loaded.history.describe()))
    for name, address in loaded.juju_apis.items():
        print(printable(f"{name} is a read-only Juju controller on {address.raw}"))
