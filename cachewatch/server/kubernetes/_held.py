"""What the cache wholly holds of a cluster: the discovery documents, and the objects that a call selects."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping

import attrs
import msgspec

from cachewatch.base import some_of
from cachewatch.cache import (
    FILTERED,
    FeedState,
    Partition,
    Query,
    Requirement,
    Row,
    Selection,
    SourceState,
    State,
    Table,
    reach_of,
    selection_doubts,
)
from cachewatch.kubernetes import Object, ObjectKind, Serving

from ._call import READS, SELECTABLE, Call, FieldTerm, StatusError, Unanswerable, key_fields, parse_fields
from ._forms import Form, describe_resource, discovery_document, has_built_in_group

#: A namespace and a name.
Place = tuple[str, str]


def source_of(state: State, name: str) -> SourceState:
    """Not 404, which a client would take to be about the object."""
    if (source := state.sources.get(name)) is not None:
        return source
    if links := [feed for feed in state.not_live if not feed.readable and not feed.source.tables]:
        raise _not_ready(links)  # a replica learns its sources as it syncs
    raise StatusError(400, f'this cache has no source "{name}"; it has {some_of(sorted(state.sources))}')


def _kinds(source: SourceState) -> Iterator[tuple[ObjectKind, Serving]]:
    for _, table in sorted(source.tables.items()):
        if isinstance(kind := table.kind, ObjectKind) and kind.serving is not None:
            yield kind, kind.serving


def _not_ready(feeds: list[FeedState]) -> Unanswerable:
    return Unanswerable(503, f"the cache is not ready: {some_of(feed.describe() for feed in feeds)}")


def _not_held(why: str) -> Unanswerable:
    return Unanswerable(403, f"the cache cannot answer this: {why}")


def _lacking(source: SourceState, what: str) -> Unanswerable:
    """Until its feeds have been heard from, the source may yet turn out to have it."""
    feeds = [*source.feeds.values(), *filter(None, [source.carrier])]
    if pending := [feed for feed in feeds if not feed.readable and (feed.required or not feed.attempted)]:
        return _not_ready(pending)
    return _not_held(f"{source.name} does not have {what}")


def discover(source: SourceState, call: Call, host: str) -> object:
    """The document at a path that names no resource."""
    kinds = list(_kinds(source))
    refusal = _lacking(source, call.path[:200] if kinds else "a cluster's resources")
    if refusal.code == 503 or not kinds:  # clients keep the list for hours, so it must be whole
        raise refusal
    # Clients take a name for the first group that has it, so the built-in ones lead, as on the server.
    kinds.sort(key=lambda pair: not has_built_in_group(pair[0]))
    match call.segments:
        case ["version"] if known := max(serving.server_version for _, serving in kinds):
            return msgspec.Raw(known)
        case ["api"]:
            addresses = [{"clientCIDR": "0.0.0.0/0", "serverAddress": host}]
            return {"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": addresses}
    listed = (
        (kind.api_version, describe_resource(kind.name.partition(".")[0], kind.api_kind, READS, serving))
        for kind, serving in kinds
    )
    if (document := discovery_document(call, listed)) is None:
        raise refusal
    return document


@attrs.frozen
class Held:
    """The objects that a call selects. One feed reports them all, so they have one order of versions."""

    table: Table
    kind: ObjectKind
    feed: FeedState
    #: None for every namespace, and empty for a resource that has none.
    scope: str | None
    name: str
    labels: tuple[Requirement, ...]
    fields: tuple[FieldTerm, ...]

    @property
    def filters(self) -> bool:
        return bool(self.labels or self.fields)

    @property
    def lagging(self) -> list[FeedState]:
        return [feed for feed in (self.feed, self.table.source.carrier) if feed and feed.status != "live"]

    def selects(self, value: Object) -> bool:
        if self.scope not in (None, value.namespace) or self.name not in ("", value.name):
            return False
        return not self.filters or (
            all(each.matches(value.labels) for each in self.labels)
            and all(term.holds(self.kind.name, self.kind.view(value).along) for term in self.fields)
        )

    def rows(self, after: Place | None, former: Mapping[Place, Object | None]) -> list[Row]:
        """Those that follow a key, unfiltered and in etcd's order. `former` stands in place of what is held now."""
        table = self.table
        rows: list[Row] = []
        undone: dict[str, dict[str, Object | None]] = {}
        for (scope, name), value in former.items():
            undone.setdefault(scope, {})[name] = value
        scopes = table.partitions.keys() | undone.keys() if self.scope is None else {self.scope}
        for scope in sorted(scopes, key="{}/".format):
            if after is not None and f"{scope}/" < f"{after[0]}/":
                continue
            partition = table.partitions.get(scope) or Partition(table, scope)
            found = partition.rows
            if scope in undone:
                found = found | {name: Row(partition, name, old, self.feed, 0) for name, old in undone[scope].items()}
                found = {name: row for name, row in found.items() if row.value is not None}
            if self.name:
                names = [self.name] if self.name in found else []
            else:
                names = sorted(found) if scope in undone else partition.sorted_names()
            start = bisect_right(names, after[1]) if after is not None and after[0] == scope else 0
            rows += map(found.__getitem__, names[start:])
        return rows


def find_held(state: State, call: Call, form: Form) -> Held:
    """Raises `Unanswerable` unless the cache has all that the call selects, and all of each that the form shows."""
    source = source_of(state, call.source)
    table = source.tables.get(call.kind_name)
    if table is None or not isinstance(kind := table.kind, ObjectKind) or (serving := kind.serving) is None:
        raise _lacking(source, call.kind_name)
    if kind.api_version != call.api_version:
        raise _not_held(f"{source.name} has {kind.name} only as {kind.api_version}")
    if call.subresource and not (call.subresource == "status" and call.verb == "get" and has_built_in_group(kind)):
        raise _not_held(f"{source.name} does not have {kind.name}/{call.subresource}")
    _check_whole_objects(source, kind, serving, form)
    if serving.namespaced and call.verb == "get" and not call.namespace:
        raise Unanswerable(400, f"{kind.name} have namespaces, and the path names none")
    if not serving.namespaced and call.namespace and (kind.name, call.name) != ("namespaces", call.namespace):
        raise Unanswerable(400, f"{kind.name} have no namespaces")
    scope = call.namespace or None if serving.namespaced else ""
    fields = parse_fields(call.field_selector)
    held = Held(table, kind, _feed_of(table, scope), scope, call.name, call.labels(), fields)
    _check_fields(kind, serving, fields)
    _check_selection(state, call, held)
    return held


def _check_whole_objects(source: SourceState, kind: ObjectKind, serving: Serving, form: Form) -> None:
    if serving.transformed:
        raise _not_held(f"{source.name} has {kind.name} only as its transform leaves them")
    if kind.metadata_only and form.shape != "metadata":
        raise _not_held(f"{source.name} has only the metadata of {kind.name}")
    is_revealed = "*" in source.reveal and source.carrier is None
    if kind.name == "secrets" and not is_revealed and (form.shape != "table" or form.include == "Object"):
        raise _not_held("it does not give out the data of secrets, only the table that lists them")


def _feed_of(table: Table, scope: str | None) -> FeedState:
    source, name = table.source, table.kind.name
    feeds = [feed for feed in table.reporters(scope) if all(each == scope for each in feed.coverage.within)]
    if not feeds:
        raise _lacking(source, f'{name} in the namespace "{scope}"' if scope else f"{name} of the whole cluster")
    feed = max(feeds, key=lambda each: each.readable)
    if not feed.readable or feed.has_leftovers or (source.carrier and not source.carrier.readable):
        raise _not_ready([feed])
    return feed


def _check_fields(kind: ObjectKind, serving: Serving, fields: tuple[FieldTerm, ...]) -> None:
    built_in = has_built_in_group(kind)
    own = SELECTABLE.get(kind.name, ()) if built_in else serving.selectable
    keys = key_fields(kind.name, namespaced=serving.namespaced, built_in=built_in)
    for field in (term.field for term in fields if term.field not in keys):
        if own is None:
            raise _not_held(f"it could not learn whether {kind.name} can be selected by {field}")
        if field not in own:  # though a later release of the server may take it
            only = f'"{field}" is not a known field selector: only "metadata.name", "metadata.namespace"'
            raise Unanswerable(400, f"field label not supported: {field}" if own or not built_in else only)
        if kind.metadata_only:
            raise _not_held(f"it has only the metadata of {kind.name}, and not {field}")


def _check_selection(state: State, call: Call, held: Held) -> None:
    """A narrowed feed will do for an object that it has, and for selectors that are at least as narrow."""
    table, coverage = held.table, held.feed.coverage
    if table.source.has_bad_items():
        query = Query(table.kind.name, call.source, held.scope, held.name or None)
        if doubts := selection_doubts(Selection(state, query)):
            raise _not_held(some_of(doubts))
    if not (coverage.labels or coverage.where) or (call.verb == "get" and held.rows(None, {})):
        return
    if FILTERED not in coverage.where:
        terms = {term for text in coverage.where for term in parse_fields(text)}
        refusal = reach_of(table).hides(Query(labels=call.label_selector), held.scope)
        if terms <= set(held.fields) and (refusal is None or refusal.parameter != "labels"):
            return
    selectors = ",".join(filter(None, [coverage.labels, *coverage.where]))
    raise _not_held(f"{call.source} has only the {table.kind.name} that pass {selectors}")
