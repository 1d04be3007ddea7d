"""The daemon's HTTP server, for programs that embed a cache."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._routing import (
    HTTPError as HTTPError,
    Request as Request,
    Response as Response,
    Route as Route,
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
    from ._job_routes import job_routes as job_routes, pool_routes as pool_routes
    from ._reconciler_routes import reconciler_routes as reconciler_routes
    from .juju import JujuAPI, open_juju_api, serve_juju_api as serve_juju_api, write_client_files as write_client_files
else:  # only a daemon that has jobs loads the control layer
    __getattr__ = load_on_use(
        __name__,
        _job_routes=["job_routes", "pool_routes"],
        _reconciler_routes=["reconciler_routes"],
        juju=["JujuAPI", "open_juju_api", "serve_juju_api", "write_client_files"],
    )

__all__ = ["JujuAPI", "Server", "open_juju_api", "open_server"]
