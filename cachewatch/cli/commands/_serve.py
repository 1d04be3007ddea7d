"""`cachewatch serve`."""

import functools
import signal
import sys
from pathlib import Path
from typing import Any

import click

from cachewatch import daemon

from .._flags import PATH, source_flags


@click.command()
@click.argument("config", type=PATH, required=False, help="A TOML config file.")
@source_flags
@click.option("--listen", metavar="HOST:PORT", help="Where to serve; also unix:PATH.  [default: 127.0.0.1:9470]")
@click.option("--token-file", type=PATH, help="Require one of the bearer tokens in this file.")
@click.option("--allow-anonymous", is_flag=True, default=None, help="Serve a non-loopback address without a token.")
@click.option("--state-dir", type=PATH, metavar="DIR", help="Where to keep state between runs.")
@click.option(
    "--history/--no-history",
    default=None,
    help="Keep every change, in the state directory or else under ~/.local/state/cachewatch. The demo does so unasked.",
)
@click.option("--log-level", metavar="LEVEL", help="trace, debug, info, warning or error.  [default: info]")
@click.option("--log-format", metavar="FORMAT", help="text or json.  [default: text]")
def serve(config: str | None, sources: daemon.SourceFlags, **overrides: Any) -> None:
    """Run the daemon: watch the sources and serve them over HTTP.

    Flags override the config file, and source flags add to its sources. SIGHUP reloads the file.

    \b
    Examples:
      cachewatch serve --demo
      cachewatch serve --juju prod --listen 127.0.0.1:9471
      cachewatch serve /etc/cachewatch/cachewatch.toml
    """
    # Until the daemon, which loads on use, takes the signals over.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda *_: None)
    path = None if config is None else Path(config)
    daemon.run_daemon(functools.partial(daemon.load_config, path, sources, overrides))
