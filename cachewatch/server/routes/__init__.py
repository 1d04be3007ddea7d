"""The routes of every server. Each is described in `openapi.yaml`."""

from ._documents import openapi_routes, page_routes
from ._entities import entity_routes, watch_routes
from ._health import health_routes, metrics_routes
from ._juju import juju_routes

__all__ = [
    "entity_routes",
    "health_routes",
    "juju_routes",
    "metrics_routes",
    "openapi_routes",
    "page_routes",
    "watch_routes",
]
