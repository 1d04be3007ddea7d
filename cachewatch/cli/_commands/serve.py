import functools
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from .._flags import SourceFlags, with_source_flags


@with_source_flags
def serve(
    config: Annotated[Path | None, typer.Argument(metavar="CONFIG", help="A TOML config file.")] = None,
    *,
    sources: SourceFlags,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to serve; also unix:PATH.  [default: 127.0.0.1:9470]")
    ] = None,
    token_file: Annotated[
        str | None, typer.Option(metavar="PATH", help="Require one of the bearer tokens in this file.")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve a non-loopback address without a token.")
    ] = False,
    state_dir: Annotated[str | None, typer.Option(metavar="DIR", help="Where to keep state between runs.")] = None,
    log_level: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="trace, debug, info, warning or error.  [default: info]")
    ] = None,
    log_format: Annotated[str | None, typer.Option(metavar="FORMAT", help="text or json.  [default: text]")] = None,
) -> None:
    """Run the daemon: watch the sources and serve them over HTTP.

    Flags override the config file, and source flags add to its sources. SIGHUP reloads the file.

    \b
    Examples:
      cachewatch serve --demo
      cachewatch serve --juju prod --listen 127.0.0.1:9471
      cachewatch serve /etc/cachewatch/cachewatch.toml
    """
    # Until the daemon takes the signals over.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda *_: None)

    from cachewatch.daemon import load_config, run_daemon

    overrides = {
        "listen": listen,
        "token_file": token_file,
        "allow_anonymous": allow_anonymous or None,
        "state_dir": state_dir,
        "log_level": log_level,
        "log_format": log_format,
    }
    run_daemon(functools.partial(load_config, config, sources, overrides))
