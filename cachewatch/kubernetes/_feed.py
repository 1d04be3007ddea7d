"""List, then watch: one resource, in one namespace or in all, and the settings that say which.

A watch from an old version proves nothing by opening: the server answers 200 and only then says 410, and to a version
from the future (after etcd is restored) it says nothing at all. So before a feed resumes, it asks where the server is
now, and it is live only once the watch has reached that version, sent a bookmark, or timed out with nothing to send.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NoReturn, TypeAlias

import attrs
import msgspec
import trio

from cachewatch.base import BadQuery, ConfigError, Count, Duration, FeedError, NeedsAttention, Rule, parse_duration
from cachewatch.cache import Coverage, Op, Shard, parse_labels
from cachewatch.net import StreamedResponse
from cachewatch.pipeline import Feed, Sink, attempt_of
from cachewatch.tasks import Backoff, jittered

from . import api
from ._kind import ObjectKind
from ._object import Object, version_number
from ._wire import Page, Transform, Translation, Unreadable, read_event, read_page
from .api import MAX_ANSWER_SIZE, Client, Params, Resource

_FIELD_TERM = r"[^=!,\s][^=!,]*(?:==|!=|=)(?:[^=,\\]|\\.)*"

_NAME = Rule(
    'one resource as kubectl names it, such as "deployments.apps", or a pattern such as "*.apps" or "!secrets"',
    pattern="!?[A-Za-z0-9*][A-Za-z0-9.*-]{0,317}",
)
_NAMESPACES = 'a list of namespaces or of patterns such as "team-*" and "!team-x", or none for all'
_NAMESPACE = Rule(_NAMESPACES, pattern="!?[a-z0-9*]([a-z0-9*-]{0,61}[a-z0-9*])?")
_FIELDS = Rule('a selector such as "status.phase!=Succeeded"', pattern=rf"(?:{_FIELD_TERM}(?:,\s*{_FIELD_TERM})*)?")
Namespaces: TypeAlias = Annotated[Iterable[Annotated[str, _NAMESPACE]], Rule(_NAMESPACES)]
FieldSelector: TypeAlias = Annotated[str, _FIELDS]
#: The server times a watch out in whole seconds, and must do so within the idle deadline.
MIN_IDLE_TIMEOUT = 2.0
#: Seconds that a watch must last to count, if it brings nothing. The shortest time-out is just over this.
_BRIEF = 0.9
_MAX_FRUITLESS_WATCHES = 3
_SIGN_IN_PATIENCE = 10
#: Pages of large objects are made shorter, to be about this many bytes.
_PAGE_BYTES = 16 * 2**20
_MOVED = "the kubeconfig now names another server for this context; restart to follow it"
METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"


class _PageTooLong(Exception):
    pass


def _check_labels(selector: object, setting: str) -> None:
    if not isinstance(selector, str):
        raise ConfigError(setting, 'expected a selector such as "app=web,tier!=cache"')
    try:
        parse_labels(selector)
    except BadQuery as error:
        raise ConfigError(setting, error.problem) from None


LabelSelector: TypeAlias = Annotated[str, Rule(check=_check_labels)]


def _distinct(namespaces: Namespaces) -> tuple[str, ...]:
    return tuple(dict.fromkeys(namespaces))


@attrs.frozen
class Watched:
    """An entry of `resources`. Given as a table, its settings stand in place of the source's.

    Args:
        name: A resource or a pattern, as in `resources`. The other keys here take the place of the source's.
        required: Whether readiness waits for this resource.
    """

    name: Annotated[str, _NAME]
    required: bool = True
    namespaces: tuple[str, ...] = attrs.field(default=(), converter=_distinct)  # none: all
    label_selector: LabelSelector = ""
    field_selector: FieldSelector = ""
    metadata_only: bool = False
    keep_managed_fields: bool = False
    page_size: Count = 500
    transform: Transform | None = None
    namespace_selector: LabelSelector = ""
    poll_interval: Duration = 10

    @property
    def is_pattern(self) -> bool:
        return _is_pattern(self.name) or self.name.lower() == "all"

    @property
    def follows_namespaces(self) -> bool:
        return bool(self.namespace_selector) or any(map(_is_pattern, self.namespaces))

    def coverage(self, shard: Shard | None = None, *, unscoped: bool = False) -> Coverage:
        terms = tuple(term.strip().replace("==", "=", 1) for term in re.findall(_FIELD_TERM, self.field_selector))
        fields = ("apiVersion", "kind", "metadata") if self.metadata_only else None
        return Coverage(labels=self.label_selector, where=terms, fields=fields, unscoped=unscoped, shard=shard)

    def identity(self) -> list[object]:
        """The settings that decide which data it gives."""
        transform = self.transform and ".".join(getattr(self.transform, key, "") for key in ("__module__", "__name__"))
        selection = [self.name, sorted(self.namespaces), self.label_selector, self.field_selector]
        later = [self.namespace_selector] if self.namespace_selector else []  # snapshots hold identities without it
        return [*selection, self.metadata_only, self.keep_managed_fields, transform, *later]


def _is_pattern(name: str) -> bool:
    return "*" in name or name.startswith("!")


Resources: TypeAlias = Annotated[
    Iterable[Annotated[str, _NAME] | Annotated[Mapping[str, Any], Rule(keys=Watched)]],
    Rule('a list such as ["pods", "deployments.apps"]', least=1),
]


def read_resources(resources: Resources, defaults: Mapping[str, Any]) -> tuple[Watched, ...]:
    watched: list[Watched] = []
    for position, entry in enumerate(resources):
        new = Watched(**{**defaults, **({"name": entry} if isinstance(entry, str) else entry)})
        if any(old.name.lower() == new.name.lower() and _overlap(old, new) for old in watched):
            raise ConfigError(f"resources[{position}]", f'"{new.name}" is listed twice for the same namespace')
        watched.append(new)
    if all(each.name.startswith("!") for each in watched):
        raise ConfigError("resources", 'expected something to exclude from, such as "*"')
    return tuple(watched)


def _overlap(one: Watched, other: Watched) -> bool:
    return not one.namespaces or not other.namespaces or not set(one.namespaces).isdisjoint(other.namespaces)


class _Gap(Exception):
    """The watch can't go on from our version. Only a list will do."""


class ListWatchFeed(Feed):
    """Its deltas are ops on `Object`s. To cache something else, override `declare` and `translate`."""

    #: The shortest and longest pause before a list or watch that follows a fruitless one.
    restart_delays = (0.01, 1.0)

    def __init__(self, client: Client, watched: Watched, namespace: str | None = None) -> None:
        self.name = f"{watched.name}/{namespace}" if namespace else watched.name
        self.kinds = (watched.name,)
        self.scope = self.namespace = namespace
        self.required = watched.required
        self.client = client
        self.watched = watched
        #: The cluster and API version that the cached objects came from, if known.
        self.listed_from: tuple[str, str] | None = None
        self._resource: Resource | None = None  # of the cached objects

    async def declare(self, sink: Sink, resource: Resource) -> ObjectKind:
        """Tell the cache of the resource, at the start of each attempt. Ops carry the name of the kind returned."""
        names = resource.spellings() | {self.watched.name}
        kind = ObjectKind(resource.name, resource.api_version, resource.kind, names)
        await sink.declare(kind)
        return kind

    async def before_list(self, sink: Sink) -> None:
        """For a subclass whose `translate` keeps state: every object is about to be sent again."""

    async def deliver(self, sink: Sink, ops: Iterable[Op], version: str | None = None) -> None:
        """Pass on a page of a list, or a batch of events."""
        await sink.send(ops, version=version)

    async def after_list(self, sink: Sink) -> None:
        """Every page has been delivered, and the feed is about to be live."""

    async def sign_in(self, sink: Sink) -> None:
        """A person may take minutes over it, so the wait is a warning and not a failure."""
        session = self.client.session
        with sink.resting():
            with trio.move_on_after(_SIGN_IN_PATIENCE) as patience:
                await session.current()
            try:
                if patience.cancelled_caught:
                    sink.warn("waiting for credentials: the kubeconfig's plugin or issuer has yet to answer")
                    await session.current()
            finally:
                sink.warn(_MOVED if session.has_moved else None)

    async def watch(self, sink: Sink) -> None:
        await self.sign_in(sink)
        resource = await self._discover(sink)
        watched, kind = self.watched, await self.declare(sink, resource)
        translation = Translation(kind, watched.metadata_only, watched.keep_managed_fields, watched.transform)
        try:
            await _Attempt(self, sink, resource, translation).run()
        except api.NotFound:
            self.client.discovery.forget()
            raise

    async def _discover(self, sink: Sink) -> Resource:
        inherited = None if self._resource else _resource_held_by(sink)
        try:
            resource = await self.client.resource(self.watched.name)
        except api.UnknownResource as error:
            # Both discovery and a 404 must say so, since either alone can be wrong while a server starts.
            held = self._resource or inherited
            if error.certain and held and attempt_of(sink).feed.readable and await self._is_gone(held):
                await sink.snapshot([])
                self._resource = None
            raise
        if inherited and inherited.api_version != resource.api_version:
            self.listed_from = (self.client.session.cluster_id, inherited.api_version)
        self._resource = resource
        if resource.verbs and "list" not in resource.verbs:
            raise NeedsAttention(f"{resource.name} cannot be listed: it has only {', '.join(resource.verbs)}")
        return resource

    async def _is_gone(self, resource: Resource) -> bool:
        try:
            await self.client.call("list", resource, self.namespace, params=_glance(self.watched))
        except api.NotFound:
            return True
        return False


def _resource_held_by(sink: Sink) -> Resource | None:
    """That of the objects which a warm start or a reload has left to the feed."""
    for partition in attempt_of(sink).feed.partitions.values():
        row = next(iter(partition.rows.values()), None)
        if row is not None and isinstance(row.value, Object):
            group, _, version = row.value.api_version.rpartition("/")
            return Resource(group, version, row.key.kind.partition(".")[0], row.value.kind)
    return None


class _Attempt:
    def __init__(self, feed: ListWatchFeed, sink: Sink, resource: Resource, translation: Translation) -> None:
        self._feed = feed
        self._sink = sink
        self._resource = resource
        self._translation = translation
        self._path = resource.path(feed.namespace)
        self._origin = (feed.client.session.cluster_id, resource.api_version)
        self._selectors = {
            "labelSelector": feed.watched.label_selector or None,
            "fieldSelector": feed.watched.field_selector or None,
        }
        self._has_watch = not resource.verbs or "watch" in resource.verbs
        #: While catching up: the version at which the feed is live again.
        self._goal: int | None = None

    async def run(self) -> None:
        feed, sink = self._feed, self._sink
        resuming = sink.version is not None and feed.listed_from in (None, self._origin)
        # What a transform kept before a warm start may not be what it keeps today.
        resuming = resuming and (feed.watched.transform is None or feed.listed_from is not None)
        pauses = Backoff(*feed.restart_delays)
        while True:
            if not resuming:
                await self._list()
            if sink.version is None:
                await self._poll()
            began = trio.current_time()
            try:
                if resuming:
                    self._goal = await self._server_version()
                await self._follow()
            except _Gap:
                await sink.begin_snapshot()  # flags the data at once
            except api.APIError as error:
                if error.code != 405:  # the server lists the verb, but lacks it
                    raise
                self._has_watch = False
            if trio.current_time() - began > sink.idle_timeout:
                pauses.reset()
            with sink.resting():
                await pauses.sleep()
            resuming = False

    async def _poll(self) -> NoReturn:
        """For a resource that has no watch, or whose list gives no version to watch from."""
        while True:
            with self._sink.resting():
                await trio.sleep(parse_duration(self._feed.watched.poll_interval))
            await self._list()

    async def _list(self) -> None:
        sink, token = self._sink, None
        limit = most = self._feed.watched.page_size
        await sink.begin_snapshot()
        await self._feed.before_list(sink)
        while True:
            # No resourceVersion: with one, the answer may come from a server that lags, and go back in time.
            params = {**self._selectors, "limit": limit, "continue": token}
            try:
                page = await self._page(params, self._accept("List"), may_shorten=limit > 1)
            except _PageTooLong:
                limit = max(1, limit // 10)
                continue
            await self._feed.deliver(sink, map(self._translation.put, page.items))
            version, token = page.version, page.token
            if page.items:
                limit = max(1, min(most, len(page.items) * _PAGE_BYTES // page.size))
            del page
            if not token:
                break
        self._feed.listed_from, self._goal = self._origin, None
        await self._feed.after_list(sink)
        if self._feed.polled or not (version and self._has_watch):
            version = None
            await attempt_of(sink).call(self._become_polled)
        await sink.end_snapshot(version=version)

    def _become_polled(self) -> None:
        attempt = attempt_of(self._sink)
        attempt.writer.state.layout += not attempt.feed.polled
        self._feed.polled = attempt.feed.polled = True

    async def _page(self, params: Params, headers: Mapping[str, str], *, may_shorten: bool = False) -> Page:
        action, body = self._action("list"), bytearray()
        async with self._feed.client.stream(action, self._path, headers, params=params) as response:
            while chunk := await response.receive():
                self._sink.alive()
                body += chunk
                if may_shorten and len(body) > 4 * _PAGE_BYTES:
                    raise _PageTooLong
                if len(body) > MAX_ANSWER_SIZE:
                    raise NeedsAttention(f"cannot {action}: a page is over {MAX_ANSWER_SIZE} bytes")
        try:
            return read_page(body)
        except Unreadable as error:
            raise FeedError(f"cannot {action}: the answer is not a list of objects ({error})") from None

    async def _server_version(self) -> int:
        """Where the server is now. Raises `_Gap` unless that is at or after us."""
        page = await self._page(_glance(self._feed.watched), {"Accept": METADATA_ONLY.format("List")})
        ours, theirs = version_number(self._sink.version), version_number(page.version)
        if ours is None or theirs is None or theirs < ours:
            raise _Gap
        return theirs

    async def _follow(self) -> None:
        """Watch again and again, each time from the newest version."""
        sink, fruitless, pauses = self._sink, 0, Backoff(*self._feed.restart_delays)
        while True:
            began, version = trio.current_time(), sink.version
            heard = await self._watch()
            brief = trio.current_time() - began < _BRIEF
            if brief and sink.version == version:
                if (fruitless := 0 if heard else fruitless + 1) >= _MAX_FRUITLESS_WATCHES:
                    raise FeedError(f"cannot {self._action('watch')}: the server ends every watch at once")
                with sink.resting():
                    await pauses.sleep()
                continue
            fruitless = 0
            pauses.reset()
            if not heard and self._goal is not None:
                await self._go_live()
            elif not heard and version_number(version) is not None:
                await self._server_version()

    async def _watch(self) -> bool:
        """One request, to its clean end. Return whether anything came."""
        sink = self._sink
        ours = version_number(sink.version)
        behind = self._goal is not None and ours != self._goal
        longest = min(sink.idle_timeout * 0.7, 600)
        seconds = 1 if behind else max(1, int(jittered(longest)))
        params = {**self._selectors, "watch": "true", "allowWatchBookmarks": "true", "resourceVersion": sink.version}
        request = self._feed.client.stream(
            self._action("watch"), self._path, self._accept(""), params={**params, "timeoutSeconds": seconds}
        )
        try:
            async with request as it:
                sink.alive()
                if self._goal is not None and not behind:
                    await self._go_live()
                heard = await self._relay(it, ours or 0)
        except api.Expired:
            raise _Gap from None
        sink.alive()
        return heard

    async def _relay(self, response: StreamedResponse, start: int) -> bool:
        sink, heard, newest = self._sink, False, start
        while lines := await response.receive_lines():
            heard, version, caught_up = True, sink.version, False
            ops: list[Op] = []
            failure: Exception | None = None
            try:
                for event in map(read_event, lines):
                    if event.type == "ERROR":
                        failure = api.refusal(self._action("watch"), msgspec.json.encode(event.item))
                        break
                    if (number := version_number(event.version)) is not None and number < newest:
                        if event.type == "BOOKMARK" or (number < start and event.type != "DELETED"):
                            continue  # we hold something newer
                        raise Unreadable("it is out of order, so may or may not be news")
                    if event.type != "BOOKMARK":
                        ops.append(self._translation.of_event(event))
                    version, newest = event.version or version, number or newest
                    if self._goal is not None:
                        caught_up = caught_up or event.type == "BOOKMARK" or newest >= self._goal
            except Unreadable:
                failure = _Gap()  # resuming would only bring the same line again
            if ops or failure is None:
                await self._feed.deliver(sink, ops, version)
            if failure is not None:
                raise failure
            if caught_up:
                await self._go_live()
        return heard

    async def _go_live(self) -> None:
        self._feed.listed_from, self._goal = self._origin, None
        await self._sink.resume()

    def _accept(self, suffix: str) -> dict[str, str]:
        return {"Accept": METADATA_ONLY.format(suffix) if self._feed.watched.metadata_only else api.JSON}

    def _action(self, verb: str) -> str:
        return api.describe_action(verb, self._resource, self._feed.namespace)


def _glance(watched: Watched) -> Params:
    """The cheapest list. Rights may depend on the field selector; any other would make the server search."""
    return {"limit": 1, "fieldSelector": watched.field_selector or None}
