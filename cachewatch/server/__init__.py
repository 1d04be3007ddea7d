"""The daemon's HTTP server, for programs that embed a cache."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._long_lists import list_response as list_response
from ._routing import (
    RETRY as RETRY,
    Handler as Handler,
    HTTPError as HTTPError,
    Request as Request,
    Response as Response,
    Route as Route,
    Send as Send,
    json_response as json_response,
)
from ._server import Server, bind as bind, open_server
from ._settings import (
    Credentials as Credentials,
    ServerOptions as ServerOptions,
    Settings as Settings,
    is_loopback as is_loopback,
    juju_address as juju_address,
)

if TYPE_CHECKING:
    from .juju import JujuAPI, open_juju_api, serve_juju_api as serve_juju_api, write_client_files as write_client_files
else:
    __getattr__ = load_on_use(
        __name__,
        juju=["JujuAPI", "open_juju_api", "serve_juju_api", "write_client_files"],
    )

__all__ = ["JujuAPI", "Server", "open_juju_api", "open_server"]
