"""The flags that say which daemon to ask (`--server`, `--token-file`, `--ca-cert-file`), for any command."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer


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


def with_server_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command those flags, in place of its parameter `daemon: ServerFlags`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = ServerFlags(**{name: arguments.pop(name) for name in _OPTIONS})
        command(**arguments, daemon=given)

    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if parameter.name == "daemon":
            parameters += map(_parameter, _OPTIONS)
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str) -> inspect.Parameter:
    metavar, help = _OPTIONS[name]
    annotation = Annotated[str | None, typer.Option(metavar=metavar, help=help)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
