"""`cachewatch kubeconfig`."""

import base64
from typing import Any
from urllib.parse import quote

import click
import msgspec

from cachewatch import net
from cachewatch.kubernetes.api import load_access, read_pem

from .._client import DaemonClient, Refused, ServerFlags, server_flags
from .._errors import BadUsage
from .._flags import PATH
from .._terminal import Output, in_trio, note, warn, yaml_text

#: A client certificate proves who holds it only to the other end of the connection, so it can't be passed on.
_NOT_A_TOKEN = ("client-certificate", "client-key", "username", "password")
_TOKEN_KEYS = {"token", "tokenFile", "exec", "auth-provider"}


@click.command()
@click.argument("source", help="The name of a Kubernetes source.")
@click.option("--kubeconfig", "own_file", type=PATH, help="Where your own credentials are, if the source delegates.")
@click.option("--context", metavar="NAME", help="The context that has them; by default the current one.")
@server_flags
@in_trio
async def kubeconfig(source: str, own_file: str | None, context: str | None, server: ServerFlags) -> None:
    """Print a kubeconfig that reads a cluster from a daemon.

    It holds the daemon's token if that is needed, or your own cluster credentials if the source delegates.

    \b
    Example:
      cachewatch kubeconfig cluster > cached.yaml
      kubectl --kubeconfig cached.yaml get pods
    """
    path = f"/k8s/{quote(source, safe='')}"
    async with DaemonClient(server) as client:
        if client.url.startswith("unix:"):
            raise BadUsage("kubectl cannot reach a Unix socket; have the daemon listen on HOST:PORT")
        await client.await_start()
        challenge = await client.challenge(f"{path}/api")
        delegates = 'realm="cluster"' in challenge
        try:
            if not delegates:
                await client.check(f"{path}/api")
        except Refused as error:
            if error.status != 503:  # the file will work once the source has synced
                raise
            warn(str(error))
    cluster: dict[str, Any] = {"server": client.url.rstrip("/") + path}
    name = f"cachewatch-{source}"
    place = {"cluster": name, "user": name}
    is_tls = net.check_url(client.url).scheme == "https"
    if is_tls and client.ca_cert_file:
        authority = read_pem("", client.ca_cert_file, "certificate-authority")
        cluster["certificate-authority-data"] = base64.b64encode(net.certificates_in(authority).encode()).decode()
    if delegates:
        user, place["namespace"], extensions = _own_credentials(own_file, context)
        cluster["extensions"] = extensions
    elif challenge:
        user = {"token": client.token}
        if not is_tls:
            warn("kubectl sends no token over plain http, so it will be refused; give the daemon a tls_cert_file")
    else:
        user = {"token": "none"} if is_tls else {}  # without one, kubectl asks for a password
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": _without_empty(cluster)}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": place}],
    }
    Output().write(yaml_text(document))


def _own_credentials(file: str | None, context: str | None) -> tuple[dict[str, Any], str, list[dict[str, Any]]]:
    """The user and namespace of the caller's context, and its cluster's extensions, which a plugin may read."""
    access = load_access(file, context)
    given = _without_empty(msgspec.to_builtins(access.user))
    user = {key: value for key, value in given.items() if not key.startswith(_NOT_A_TOKEN)}
    whose = f'the context "{access.context}"' if access.context else "this Pod"
    if _TOKEN_KEYS.isdisjoint(user):
        raise BadUsage(
            f"the source delegates, so it needs your cluster token, and {whose} has none (a client certificate "
            "can't be passed on); name another with --context, or get a token with `kubectl create token`"
        )
    note(f"the source delegates, so this holds the credentials of {whose}")
    return user, access.namespace, access.cluster.extensions


def _without_empty(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_empty(value) if isinstance(value, dict) else value for key, value in settings.items() if value
    }
