"""The daemon's HTTP server, for programs that embed a cache."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._routing import Route as Route
from ._server import Server, bind as bind, open_server
from ._settings import (
    Credentials as Credentials,
    ServerOptions as ServerOptions,
    Settings as Settings,
    is_loopback as is_loopback,
)

if TYPE_CHECKING:
    from ._job_routes import job_routes as job_routes, pool_routes as pool_routes
else:  # only a daemon that has jobs loads the control layer
    __getattr__ = load_on_use(__name__, _job_routes=["job_routes", "pool_routes"])

__all__ = ["Server", "open_server"]
