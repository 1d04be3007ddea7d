"""What routes are made from."""

import attrs
import trio
from prometheus_client import CollectorRegistry

from cachewatch.pipeline import Engine, Reader, engine_of

from ._settings import Settings


@attrs.frozen
class Context:
    cache: Reader
    registry: CollectorRegistry | None
    settings: Settings
    nursery: trio.Nursery
    """For tasks that live as long as the server."""

    @property
    def engine(self) -> Engine:
        return engine_of(self.cache)
