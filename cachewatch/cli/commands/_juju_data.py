"""`cachewatch juju-data`."""

import shlex
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import click
import trio

from cachewatch import server as serving
from cachewatch.base import printable, read_small_file
from cachewatch.net import certificates_in, join_address

from .._client import DaemonClient, ServerFlags, server_flags
from .._flags import PATH

_EVERY_ADDRESS = ("0.0.0.0", "[::]")
#: Seconds for a new daemon to learn of its models. Until then it would refuse the client that comes next.
_MODELS_TIME = 5


@click.command("juju-data")
@click.argument("source", help="A source with api_listen.")
@click.argument("directory", metavar="DIR", type=PATH, help="The directory for JUJU_DATA; it is made if need be.")
@click.option("--user", default="admin", show_default=True, help="Whose models need no OWNER/ before their names.")
@server_flags
def juju_data(source: str, directory: str, user: str, server: ServerFlags) -> None:
    """Write Juju client files that point at a daemon.

    The controller has the source's name, and the password is the daemon's token. Other controllers in DIR are kept.

    \b
    Example:
      cachewatch juju-data prod cached && JUJU_DATA=cached juju status -m shop
    """
    client = DaemonClient(server)
    details = trio.run(_fetch, client, source)
    host, _, port = details["endpoint"].rpartition(":")
    if host in _EVERY_ADDRESS:
        host = "localhost" if client.url.startswith("unix:") else urlsplit(client.url).hostname or ""
        details["endpoint"] = join_address(host, port)
    if client.ca_cert_file:  # it has signed the daemon's certificate, which the controller has too
        details["ca_cert"] += certificates_in(read_small_file(Path(client.ca_cert_file), "--ca-cert-file", mebibytes=4))
    path = Path(directory).expanduser().absolute()
    serving.write_client_files(path, details, client.token, user)
    example = f"JUJU_DATA={shlex.quote(str(path))} juju models -c {source}"
    print(printable(f"{source} is at {details['endpoint']}; try: {example}"))


async def _fetch(client: DaemonClient, source: str) -> Any:
    async with client:
        await client.await_start()
        path, deadline = f"/v1/sources/{quote(source, safe='')}/juju-api", trio.current_time() + _MODELS_TIME
        while True:
            details = await client.get(path)
            if details["models"] or trio.current_time() >= deadline:
                return details
            await trio.sleep(0.1)
