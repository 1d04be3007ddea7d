"""The Kubernetes source: a feed per resource and namespace, and the finder of those that its patterns stand for."""

import contextlib
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Unpack

import attrs
import msgspec
import trio

from cachewatch import pipeline
from cachewatch.base import (
    ConfigError,
    Count,
    Duration,
    FeedError,
    NeedsAttention,
    checked,
    is_chosen,
    some_of,
    split_patterns,
)
from cachewatch.cache import Coverage, Kind, Op, Put, Remove, Schema, Shard, ShardSetting, parse_labels, parse_shard
from cachewatch.pipeline import Feed, Sink, SourceOptions, attempt_of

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
from ._kind import ObjectKind, Serving, restore_kind
from ._schema import Definition, fetch_schema, learn_definition
from ._wire import Transform
from .api import Client, Paths, Resource, find_resource, own_spellings

#: Seconds between two looks at what the server serves. Since 1.30, each is one request, answered with 304.
_SURVEY_INTERVAL = 2.0
#: Seconds for which the server's version is taken as known, and for which a feed waits for it.
_VERSION_INTERVAL, _VERSION_PATIENCE = 60, 2
BEHIND = "it has not brought a write of this process in time"
#: Resources that serve the objects of another a second time.
_SAME_OBJECTS = {"events.events.k8s.io": "events"}


class Shared:
    """What the feeds of one source have in common. Writes go through its client."""

    def __init__(
        self, client: Client, watched: Sequence[Watched], restart_delays: tuple[float, float], shard: Shard | None
    ) -> None:
        self.client = client
        self.shard = shard
        self.configured = watched
        #: The entries whose feeds are known from the settings alone.
        self.fixed = [each for each in watched if not (each.is_pattern or each.follows_namespaces or shard is not None)]
        self.watched = watched  # with an entry for each resource that a pattern has matched
        self.spellings: dict[str, set[str]] = {}  # of those resources
        self.restart_delays = restart_delays
        self.kinds: dict[str, ObjectKind] = {}
        self.claims: dict[str, dict[str | None, str]] = {}  # the feed of each resource and namespace
        self.running: dict[str, _Feed] = {}  # the feeds that have claims, by name
        self._version, self._version_asked_at, self._asking = "", -math.inf, trio.Lock()

    def entries_named(self, names: Container[str]) -> list[Watched]:
        return [each for each in self.watched if each.name in names]

    def follows_namespaces(self, entry: Watched) -> bool:
        """A shard never watches a resource across the cluster, so it must learn which namespaces there are."""
        return entry.follows_namespaces or (self.shard is not None and not entry.namespaces)

    def takes(self, namespace: str | None) -> bool:
        return self.shard is None or self.shard.takes(namespace or "")

    async def learn_version(self) -> None:
        """It is only passed on, so doing without it is no failure."""
        async with self._asking:
            if trio.current_time() >= self._version_asked_at + _VERSION_INTERVAL:
                with contextlib.suppress(FeedError, ValueError):
                    answer = await self.client.fetch("read the version", "/version", {}, timeout=_VERSION_PATIENCE)
                    self._version = msgspec.json.encode(msgspec.json.decode(answer.body, type=dict[str, str])).decode()
                self._version_asked_at = trio.current_time()

    def kind_for(self, resource: Resource, configured_name: str, learnt: Definition | None = None) -> ObjectKind:
        """The one kind that all of a resource's feeds share."""
        known = self.kinds.get(resource.name)
        names = {
            configured_name,
            *self.spellings.get(resource.name, resource.spellings()),
            *(known.names if known else ()),
        }
        entries = self.entries_named(names)
        before = (known and known.serving) or Serving()
        if learnt is None or not learnt.columns:
            learnt = Definition(known.printer_columns if known else (), before.selectable)
        serving = Serving(
            namespaced=resource.namespaced,
            singular=resource.singular,
            short_names=resource.short_names,
            categories=resource.categories,
            selectable=learnt.selectable,
            transformed=any(each.transform for each in entries),
            has_managed_fields=all(each.keep_managed_fields for each in entries),
            server_version=self._version or before.server_version,
        )
        kind = ObjectKind(
            resource.name,
            resource.api_version,
            resource.kind,
            names,
            metadata_only=any(each.metadata_only for each in entries),
            printer_columns=learnt.columns,
            serving=serving,
        )
        if known is None or known.details() != kind.details():
            self.kinds[resource.name] = kind
        return self.kinds[resource.name]

    def claim(self, resource: Resource, feed: "_Feed") -> None:
        """Refuse a second feed of the same objects, as with "po" and "pods": the slower would undo the other."""
        claims = self.claims.setdefault(resource.name, {})
        for namespace, name in claims.items():
            if name != feed.name and (None in (namespace, feed.scope) or namespace == feed.scope):
                raise NeedsAttention(f'"{feed.name}" and "{name}" both stand for {resource.name}; list it once')
        claims[feed.scope], self.running[feed.name] = feed.name, feed


class Source(pipeline.Source):
    """Resources of one cluster, built-in or custom. Settings and files are checked here, and nothing is contacted.

    Args:
        name: The source's name, in keys and in health.
        resources: Names as kubectl takes them (`pods`, `po`, `deployments.apps`, `deployments.v1.apps`), or patterns
            (`*.apps`, `!secrets`, `all`). An entry may be a table with a `name`, `required`, and any of the settings
            from `namespaces` to `poll_interval`, each in place of the source's. A resource can be listed twice only for
            different namespaces.
        kubeconfig: A file, or several to merge: the first that defines a name wins. Only a file's first YAML document
            is read, and a user that no file defines is anonymous. By default `$KUBECONFIG`, then `~/.kube/config`, then
            the Pod's service account.
        context: The context to use, in place of the current one.
        namespaces: Names or patterns, with a feed for each namespace; a read of any other is refused. By default all,
            whatever the context says. Resources without namespaces ignore it.
        namespace_selector: Watch only the namespaces whose labels pass this selector.
        label_selector: Has the server send only objects whose labels pass it. One that leaves the selection is removed.
        field_selector: The same, for fields.
        metadata_only: Ask for `metadata` alone.
        keep_managed_fields: Keep `metadata.managedFields`, often half of an object.
        page_size: The most objects to ask for in one request of a list. Pages are kept to about 16 MiB, and one that
            passes 64 MiB is asked for again, shorter.
        transform: A function from the object, as a dict, to the dict to keep. In a config file it is
            `"package.module:function"`, looked for beside that file first. It can't change the name, namespace, uid or
            version. If it raises, the object is undecodable and keeps its previous value.
        poll_interval: The time between lists of a resource that can't be watched.
        shard: Watch only this share of the namespaces, such as `"2/4"`.
        delegate: Callers of `/k8s/SOURCE/` bring their own cluster token, and the cluster's RBAC decides each read.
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
        namespace_selector: LabelSelector = "",
        label_selector: LabelSelector = "",
        field_selector: FieldSelector = "",
        metadata_only: bool = False,
        keep_managed_fields: bool = False,
        page_size: Count = 500,
        transform: Transform | None = None,
        poll_interval: Duration = 10,
        shard: ShardSetting = None,
        delegate: bool = False,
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
            "namespace_selector": namespace_selector,
            "poll_interval": poll_interval,
        }
        watched = read_resources(resources, defaults)
        self.shared = Shared(
            Client(kubeconfig, context), watched, (self.restart_min, self.restart_max), parse_shard(shard)
        )
        self.delegate = delegate
        if delegate and not self.shared.client.session.access.cluster.is_tls:
            # Such as `kubectl proxy`, which would add its own credentials to the callers' requests.
            raise ConfigError(
                "delegate", "callers' tokens go only to an https:// server, and the kubeconfig's is not one"
            )

    def feeds(self) -> Sequence[Feed]:
        fixed = self.shared.fixed
        feeds = [_Feed(self.shared, each, namespace) for each in fixed for namespace in each.namespaces or (None,)]
        return [*feeds, _Finder(self.shared)] if len(fixed) < len(self.shared.configured) else feeds

    def identity(self) -> str:
        resources = sorted(msgspec.json.encode(each.identity()).decode() for each in self.shared.configured)
        shard = [f"shard {self.shared.shard}"] if self.shared.shard else []
        return " ".join(["kubernetes", self.shared.client.session.cluster_id, *resources, *shard])

    def restore_kind(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any] | None:
        if origin != ObjectKind.origin:
            return None
        kind = self.shared.kinds[name] = restore_kind(name, details)
        return kind

    async def fetch_schema(self, source: str, kind: Kind[Any]) -> Schema | None:
        transformed = any(each.transform for each in self.shared.entries_named(kind.names))
        if transformed or not isinstance(kind, ObjectKind):  # a transform may add any field
            return None
        return await fetch_schema(self.shared.client, kind.api_version, kind.api_kind)

    async def aclose(self) -> None:
        await self.shared.client.aclose()


class _Feed(ListWatchFeed):
    def __init__(self, shared: Shared, watched: Watched, namespace: str | None) -> None:
        super().__init__(shared.client, watched, namespace)
        self.shared = shared
        self.coverage = watched.coverage(shared.shard)
        self.restart_delays = shared.restart_delays
        self.attempt = trio.CancelScope()  # cancelled by a write that it is late with

    async def watch(self, sink: Sink) -> None:
        with trio.CancelScope() as self.attempt:
            await super().watch(sink)
        raise FeedError(BEHIND)

    async def declare(self, sink: Sink, resource: Resource) -> ObjectKind:
        await sink.cover(self.watched.coverage(self.shared.shard, unscoped=not resource.namespaced))
        if self.scope is not None and not resource.namespaced:
            await self._stand_aside(sink)
        self.shared.claim(resource, self)
        with sink.resting():
            await self.shared.learn_version()
            learnt = await learn_definition(self.client, resource, self.scope)
        kind = self.shared.kind_for(resource, self.watched.name, learnt)
        await sink.declare(kind)
        return kind

    async def _stand_aside(self, sink: Sink) -> None:
        """The resource turns out to have no namespaces: one feed for the whole cluster does the work of these."""
        if self.scope in self.watched.namespaces[:1]:
            await sink.discovered([_Feed(self.shared, self.watched, None)])
        await sink.snapshot([])
        with sink.resting():
            await trio.sleep_forever()


def _reach(entries: Sequence[Watched], shard: Shard | None) -> Coverage:
    """Where names alone choose the namespaces, one that matches and has no feed is absent. Any other is unknown."""
    choices = {(each.namespaces, each.namespace_selector) for each in entries if not each.name.startswith("!")}
    (patterns, selector), *others = choices
    growing = any(each.follows_namespaces for each in entries)
    if others or selector or any(pattern.startswith("!") for pattern in patterns):
        rules = [" ".join([*names, *(["labelled", labels] if labels else [])]) for names, labels in choices]
        return Coverage(
            scopes=(), rule=f"namespaces {'; '.join(sorted(filter(None, rules)))}", growing=growing, shard=shard
        )
    return Coverage(scopes=None if shard and not patterns else patterns, shard=shard)


class _Finder(ListWatchFeed):
    """Keeps a feed for all that the patterns stand for. It surveys resources, and watches namespaces if need be."""

    discovers = True

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared.client, Watched("namespaces", metadata_only=True))
        self._shared = shared
        self._entries = [
            each for each in shared.configured if each not in shared.fixed and not each.name.startswith("!")
        ]
        self.name, self.restart_delays = "discovery", shared.restart_delays
        self.kinds = ("*",)  # never declared, so until this feed has synced any kind is "not ready", not unknown
        self.required = any(each.required for each in self._entries)
        self.coverage = self._reach = _reach(shared.configured, shared.shard)
        self._served: list[Resource] = []
        self._chosen: list[tuple[Watched, Resource]] = []
        self._namespaces: dict[str, Mapping[str, str]] | None = None  # with their labels
        self._listing: dict[str, Mapping[str, str]] | None = None
        self._feeds: dict[str, _Feed] = {}

    async def watch(self, sink: Sink) -> None:
        await self.sign_in(sink)
        await self._survey(sink)
        if any(map(self._shared.follows_namespaces, self._entries)):
            if self._namespaces is None:
                sink.version = None  # a warm start restores no namespaces
            await self._publish(sink)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_surveying, sink)
                await super().watch(sink)
        else:
            self._namespaces = {}
            await self._publish(sink)
            await sink.snapshot([])
            with sink.resting():
                await self._keep_surveying(sink)

    async def _keep_surveying(self, sink: Sink) -> None:
        took = 0.0
        while True:
            await trio.sleep(max(_SURVEY_INTERVAL, 20 * took))  # an older server needs a request for each group
            began = trio.current_time()
            if await self._survey(sink):
                await self._publish(sink)
            took = min(trio.current_time() - began, 3)

    async def _survey(self, sink: Sink) -> bool:
        """Return whether the resources have changed."""
        with trio.move_on_after(sink.idle_timeout) as patience:
            served, silent = await self.client.discovery.served()
        if patience.cancelled_caught:
            raise FeedError("cannot discover the resources: no answer within idle_timeout")
        # A group that doesn't answer has not gone.
        served += [each for each in self._served if each.group in silent and each not in served]
        if changed := served != self._served:
            chosen = _choose_resources(self._shared.configured, served)
            fixed = self._shared.fixed
            self._served, self._chosen = served, [pair for pair in chosen if pair[0] not in fixed]
            self._shared.spellings = own_spellings(served)
            self._shared.watched = [*fixed, *(entry for entry, _ in self._chosen)]
        found = {entry.name for entry, _ in self._chosen}
        absent = [each.name for each in self._entries if not each.is_pattern and each.name not in found]
        problems = [f'the server has no resource "{name}"' for name in absent]
        sink.warn(some_of([*problems, *(f"no answer from {group}" for group in sorted(silent))]) or None)
        return changed

    async def _publish(self, sink: Sink) -> None:
        if (namespaces := self._namespaces) is None:
            return
        shared, before, self._feeds = self._shared, self._feeds, {}
        for entry, resource in self._chosen:
            follows = shared.follows_namespaces(entry)
            places = _choose_namespaces(entry, namespaces) if follows else entry.namespaces or [None]
            for namespace in filter(shared.takes, places if resource.namespaced else [None]):
                feed = _Feed(shared, attrs.evolve(entry, required=False, namespaces=()), namespace)
                self._feeds[feed.name] = before.get(feed.name, feed)
        gone = before.keys() - self._feeds.keys()
        for name, claims in shared.claims.items():
            shared.claims[name] = {scope: feed for scope, feed in claims.items() if feed not in gone}
        shared.running = {name: feed for name, feed in shared.running.items() if name not in gone}
        kinds = [shared.kind_for(resource, entry.name) for entry, resource in self._chosen]
        if not shared.takes(None):
            unscoped = tuple(resource.name for _, resource in self._chosen if not resource.namespaced)
            await sink.cover(msgspec.structs.replace(self._reach, left_to_first=unscoped))
        # Where no namespace is followed, none is known, and so none is known to be deleted.
        deleted = {scope for name in gone if (scope := before[name].scope) and namespaces and scope not in namespaces}
        await attempt_of(sink).sighted(list(self._feeds.values()), kinds, deleted)

    async def declare(self, sink: Sink, resource: Resource) -> ObjectKind:
        return ObjectKind(resource.name, resource.api_version, resource.kind)  # none of them is cached

    async def before_list(self, sink: Sink) -> None:
        self._listing = {}

    async def deliver(self, sink: Sink, ops: Iterable[Op], version: str | None = None) -> None:
        namespaces = self._namespaces if self._listing is None else self._listing
        assert namespaces is not None
        for op in (ops := list(ops)):
            if isinstance(op, Put):
                namespaces[op.name] = op.value.labels
            elif isinstance(op, Remove):
                namespaces.pop(op.name, None)
        if ops and self._listing is None:
            await self._publish(sink)
        await sink.send([op for op in ops if not isinstance(op, Put | Remove)], version=version)

    async def after_list(self, sink: Sink) -> None:
        self._namespaces, self._listing = self._listing, None
        await self._publish(sink)


def _choose_resources(entries: Sequence[Watched], served: Sequence[Resource]) -> Iterator[tuple[Watched, Resource]]:
    """The resource of each entry that names one, and an entry for each other resource that a pattern matches."""
    named = [(each, find_resource(each.name.removeprefix("!"), served)) for each in entries if "*" not in each.name]
    yield from ((entry, resource) for entry, resource in named if resource and not entry.is_pattern)
    taken = {_SAME_OBJECTS.get(resource.name, resource.name) for _, resource in named if resource}
    patterns = [entry for entry in entries if entry.is_pattern]
    _, excluded = split_patterns([entry.name.lower() for entry in patterns])
    for resource in served:  # its preferred version comes first
        objects = _SAME_OBJECTS.get(resource.name, resource.name)
        if objects in taken or (resource.verbs and "list" not in resource.verbs):
            continue
        entry = next((each for each in patterns if _matches(resource, each.name.lower())), None)
        if entry and not any(_matches(resource, pattern) for pattern in excluded):
            taken.add(objects)
            yield attrs.evolve(entry, name=resource.name), resource


def _matches(resource: Resource, pattern: str) -> bool:
    return fnmatchcase(resource.name, pattern) or pattern in resource.categories


def _choose_namespaces(entry: Watched, namespaces: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Of these names with their labels."""
    requirements = parse_labels(entry.namespace_selector)
    return [
        name
        for name, labels in namespaces.items()
        if is_chosen(name, entry.namespaces) and all(requirement.matches(labels) for requirement in requirements)
    ]
