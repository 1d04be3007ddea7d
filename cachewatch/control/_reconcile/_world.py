"""What all reconcilers of one cache share."""

from __future__ import annotations

import sys
from typing import Any

from cachewatch.cache import ConfigError, some_of, suggest
from cachewatch.kubernetes import Object
from cachewatch.pipeline import Cache, FailureLog, engine_of
from cachewatch.store import Store

from ._cluster import Cluster
from ._own_writes import OwnWrites


class World:
    def __init__(self, cache: Cache, store: Store) -> None:
        self.cache = cache
        self.store = store
        self.engine = engine_of(cache)
        self.state = self.engine.state
        self.own_writes = OwnWrites(self.state)
        self.event_failures = FailureLog("recording an event")
        self._clusters: dict[str, Cluster] = {}
        self._layout = -1

    def cluster(self, source: str | None, value: Object | None = None) -> Cluster:
        """The Kubernetes source of that name; else the only one, or the one that holds `value`."""
        clusters = self._current_clusters()
        if source is not None:
            if source not in clusters:
                raise ConfigError("source", f'"{source}" is not a Kubernetes source{suggest(source, clusters)}')
            return clusters[source]
        if not clusters:
            raise ConfigError("source", "writing to Kubernetes needs a Kubernetes source in this process's cache")
        if len(clusters) == 1:
            return next(iter(clusters.values()))
        for cluster in clusters.values():
            if value is not None and cluster.holds(value):
                return cluster
        raise ConfigError("source", f"expected it to say which cluster is meant, of {some_of(sorted(clusters))}")

    def _current_clusters(self) -> dict[str, Cluster]:
        if self._layout != self.state.layout:  # a reload may have replaced a source
            self._layout, known = self.state.layout, {each.source: each for each in self._clusters.values()}
            module: Any = sys.modules.get("cachewatch.kubernetes._source")  # not loaded: there is none
            sources = [each for each in self.engine.sources if module and isinstance(each, module.Source)]
            self._clusters = {
                each.name: known.get(each) or Cluster(each, self.state, self.own_writes) for each in sources
            }
        return self._clusters
