"""The flags that say which daemon to ask (`--server`, `--token-file`, `--ca-cert-file`), for any command."""

from typing import Annotated, NamedTuple

import typer

from ._flag_groups import Command, with_flag_group


class ServerFlags(NamedTuple):
    """As given on the command line. `DaemonClient` fills in the rest from the environment."""

    server: str | None = None
    token_file: str | None = None
    ca_cert_file: str | None = None


_OPTIONS = {
    "server": ("URL", "The daemon to ask; also unix:PATH.  [env: CACHEWATCH_SERVER; default: 127.0.0.1:9470]"),
    "token_file": ("PATH", "A file with its token.  [env: CACHEWATCH_TOKEN_FILE, or CACHEWATCH_TOKEN]"),
    "ca_cert_file": ("PATH", "The CA that signed its certificate.  [env: CACHEWATCH_CA_CERT_FILE]"),
}


def with_server_flags(command: Command) -> Command:
    """Give a command those flags, in place of its parameter `daemon: ServerFlags`."""
    flags = {
        name: (Annotated[str | None, typer.Option(metavar=metavar, help=help)], None)
        for name, (metavar, help) in _OPTIONS.items()
    }
    return with_flag_group(command, "daemon", flags, ServerFlags)
