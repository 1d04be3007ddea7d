"""The routes of every server. To add some, list here a function that makes them, and describe them in openapi.yaml."""

from collections.abc import Callable, Iterable

from ._context import Context
from ._entities import entity_routes
from ._health import health_routes
from ._juju import juju_routes
from ._metrics import metrics_routes
from ._openapi import openapi_routes
from ._page import page_routes
from ._router import Route
from ._watch import watch_routes

ROUTES: list[Callable[[Context], Iterable[Route]]] = [
    health_routes,
    metrics_routes,
    entity_routes,
    watch_routes,
    juju_routes,
    openapi_routes,
    page_routes,
]
