"""The Kubernetes source: a feed per resource and namespace."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import msgspec
import trio

from cachewatch import pipeline
from cachewatch.base import Count, NeedsAttention, checked
from cachewatch.cache import Kind
from cachewatch.pipeline import Feed, Sink, SourceOptions

from ._feed import (
    MIN_IDLE_TIMEOUT,
    FieldSelector,
    LabelSelector,
    ListWatchFeed,
    Namespaces,
    Resources,
    Watched,
    read_resources,
)
from ._object import ObjectKind, restore_kind
from ._wire import Transform
from .api import Client, Paths, Resource


class Shared:
    """What the feeds of one source have in common. Reconcilers write through its client."""

    def __init__(self, client: Client, watched: Sequence[Watched], restart_delays: tuple[float, float]) -> None:
        self.client = client
        self.watched = watched
        self.restart_delays = restart_delays
        self.kinds: dict[str, ObjectKind] = {}
        self.claims: dict[str, dict[str | None, str]] = {}  # the feed of each resource and namespace

    def kind_for(self, resource: Resource, configured_name: str) -> ObjectKind:
        """The one kind that all of a resource's feeds share."""
        known = self.kinds.get(resource.name)
        names = {configured_name, *resource.spellings(), *(known.names if known else ())}
        kind = ObjectKind(resource.name, resource.api_version, resource.kind, names)
        if known is None or known.details() != kind.details():
            self.kinds[resource.name] = kind
        return self.kinds[resource.name]

    def claim(self, resource: Resource, feed: Feed) -> None:
        """Refuse a second feed of the same objects, as with "po" and "pods": the slower would undo the other."""
        claims = self.claims.setdefault(resource.name, {})
        for namespace, name in claims.items():
            if name != feed.name and (None in (namespace, feed.scope) or namespace == feed.scope):
                raise NeedsAttention(f'"{feed.name}" and "{name}" both stand for {resource.name}; list it once')
        claims[feed.scope] = feed.name


class Source(pipeline.Source):
    """Resources of one cluster, built-in or custom, each named as kubectl names it.

    Without `kubeconfig`, it is `$KUBECONFIG`, then `~/.kube/config`, then the Pod's service account. Without
    `namespaces`, it is all of them. Settings and files are checked here, and nothing is contacted.
    """

    @checked
    def __init__(
        self,
        name: str = "kubernetes",
        *,
        resources: Resources,
        kubeconfig: Paths | None = None,
        context: str | None = None,
        namespaces: Namespaces = (),
        label_selector: LabelSelector = "",
        field_selector: FieldSelector = "",
        metadata_only: bool = False,
        keep_managed_fields: bool = False,
        page_size: Count = 500,
        transform: Transform | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        super().__init__(name, **options)
        self.idle_timeout = max(self.idle_timeout, MIN_IDLE_TIMEOUT)
        defaults = {
            "namespaces": namespaces,
            "label_selector": label_selector,
            "field_selector": field_selector,
            "metadata_only": metadata_only,
            "keep_managed_fields": keep_managed_fields,
            "page_size": page_size,
            "transform": transform,
        }
        watched = read_resources(resources, defaults)
        self.shared = Shared(Client(kubeconfig, context), watched, (self.restart_min, self.restart_max))

    def feeds(self) -> Sequence[Feed]:
        return [
            _Feed(self.shared, each, namespace)
            for each in self.shared.watched
            for namespace in each.namespaces or (None,)
        ]

    def identity(self) -> str:
        resources = sorted(msgspec.json.encode(each.identity()).decode() for each in self.shared.watched)
        return " ".join(["kubernetes", self.shared.client.session.cluster_id, *resources])

    def restore_kind(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any] | None:
        if origin != ObjectKind.origin:
            return None
        kind = self.shared.kinds[name] = restore_kind(name, details)
        return kind

    async def aclose(self) -> None:
        await self.shared.client.aclose()


class _Feed(ListWatchFeed):
    def __init__(self, shared: Shared, watched: Watched, namespace: str | None) -> None:
        super().__init__(shared.client, watched, namespace)
        self.shared = shared
        self.restart_delays = shared.restart_delays

    async def declare(self, sink: Sink, resource: Resource) -> ObjectKind:
        if self.scope is not None and not resource.namespaced:
            await self._stand_aside(sink)
        self.shared.claim(resource, self)
        kind = self.shared.kind_for(resource, self.watched.name)
        await sink.declare(kind)
        return kind

    async def _stand_aside(self, sink: Sink) -> None:
        """The resource turns out to have no namespaces: one feed for the whole cluster does the work of these."""
        if self.scope == self.watched.namespaces[0]:
            await sink.discovered([_Feed(self.shared, self.watched, None)])
        await sink.snapshot([])
        with sink.resting():
            await trio.sleep_forever()
