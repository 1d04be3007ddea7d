"""Red, yellow or green for each model, and the watcher of that."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Generator
from typing import Any, Literal

import attrs
import msgspec

from cachewatch.base import BadQuery, NotReady, encode_json, some_of
from cachewatch.cache import Change, FeedState, Freshness, FrozenDict, State, feed_doubt
from cachewatch.juju.model import EMPTY, Annotation, Application, Machine, Model, Relation, Unit, tells_of_user
from cachewatch.reading import Listing, listing

from ._data import (
    CONTAINER_COUNT,
    SLICE_SECONDS,
    ModelData,
    SummaryMessage,
    assess_models,
    is_juju,
    models_in,
    select_models,
    walk,
)
from ._watcher import Tracker

_NOT_HASHED = ("source", "controller", "stale")


@attrs.frozen(kw_only=True)
class Summary:
    """A model at a glance.

    Attributes:
        removed: The model, or the user's access to it, has gone. Only `source` and `uuid` are set.
        stale: Its feed is not live.
        admins: `None` where the source does not tell, as are `annotations`, `cloud`, `region` and `credential`.
        status: `red` if an application, workload or agent is in `error`, an agent is `lost` or has `failed`, or a
            machine is in `error`, `down` or has a `provisioning error`. Otherwise `yellow` if an application or
            workload is `blocked`, and otherwise `green`. Juju's own summaries are red only for an agent in `error`.
        messages: One for each such application, unit or machine, sorted by `agent`. An application whose unit has the
            same status is left out.
        machine_count: Without containers.
        source: The name of the model's source.
        uuid: The model's UUID.
        controller: The name of its controller.
        owner: The model's owner.
        name: The model's name.
        annotations: The model's annotations.
        cloud: The name of its cloud.
        region: Its region there.
        credential: The name of its cloud credential.
        container_count: How many containers it has.
        application_count: How many applications it has.
        unit_count: How many units it has.
        relation_count: How many relations it has.
    """

    source: str
    uuid: str
    removed: bool = False
    stale: bool = False
    controller: str = ""
    owner: str | None = None
    name: str = ""
    admins: tuple[str, ...] | None = None
    status: Literal["red", "yellow", "green"] | None = None
    messages: tuple[SummaryMessage, ...] = ()
    annotations: FrozenDict[str, str] | None = None
    cloud: str | None = None
    region: str | None = None
    credential: str | None = None
    machine_count: int = 0
    container_count: int = 0
    application_count: int = 0
    unit_count: int = 0
    relation_count: int = 0

    @property
    def hash(self) -> str:
        """SHA-256, in hex, of all but `source`, `controller` and `stale`."""
        fields = attrs.asdict(self, recurse=False, filter=lambda field, _: field.name not in _NOT_HASHED)
        return hashlib.sha256(encode_json(msgspec.to_builtins(fields, order="sorted"))).hexdigest()


def summarise(data: ModelData, stale: bool) -> Summary:
    model, troubles = data.model, data.troubles()
    containers, permissions = data.tally(CONTAINER_COUNT), model.user_permissions if tells_of_user(model) else None
    return Summary(
        source=data.source.name,
        uuid=data.uuid,
        stale=stale,
        controller=data.controller().name,
        owner=model.owner,
        name=model.name,
        admins=None if permissions is None else tuple(sorted(u for u, may in permissions.items() if may == "admin")),
        status=troubles.colour(),
        messages=troubles.messages(),
        annotations=annotations_of(data, model),
        cloud=model.cloud,
        region=model.cloud_region,
        credential=model.cloud_credential,
        machine_count=len(data.rows(Machine)) - containers,
        container_count=containers,
        application_count=len(data.rows(Application)),
        unit_count=len(data.rows(Unit)),
        relation_count=len(data.rows(Relation)),
    )


def annotations_of(data: ModelData, entity: Model | Application | Unit | Machine) -> FrozenDict[str, str] | None:
    match entity:
        case Model():
            tag = f"model-{entity.model_uuid}"
        case Application():
            tag = f"application-{entity.name}"
        case Unit():
            tag = f"unit-{entity.name}"
        case Machine():
            tag = f"machine-{entity.id}"
        case _:
            raise BadQuery("entity", f"expected a model, application, unit or machine, got {entity!r:.80}")
    if "annotation" in data.source.tables and (found := data.get(Annotation, tag.replace("/", "-"))):
        return found.annotations
    if entity.annotations is not None:
        return entity.annotations
    # Status has no annotations. That of a file has no config either.
    polled = any(not feed.has_kind({"annotation"}) for feed in data.source.feeds_of_scope(data.uuid))
    return None if polled or data.model.config is None else EMPTY


def may_see(user: str | None, model: Model) -> bool:
    return user is None or any(name.lower() == user.lower() for name in model.user_permissions or ())


def check_user(user: str | None, models: list[ModelData]) -> None:
    """Refuse to say that a user has no models, when no one's are known."""
    if user is not None and models and not any(tells_of_user(data.model, user) for data in models):
        raise BadQuery("user", "no source tells who may see a model; Juju tells only its admins about others")


def read_summaries(
    state: State, source: str | None, scope: str | None, user: str | None, fresh: bool
) -> Generator[None, None, Listing[Summary]]:
    """In order of source and UUID. It yields between slices of work."""
    freshness, revision = assess_models(state, source, scope, fresh=fresh), state.revision
    models = models_in(select_models(state, source, scope))
    check_user(user, models)
    summaries: list[Summary] = []
    unknown: list[str] = []

    def read(data: ModelData, stale: bool) -> None:
        if may_see(user, data.model):
            data.rest_on_status(state)
            summaries.append(summarise(data, stale))
        elif not tells_of_user(data.model, user):
            unknown.append(data.name)

    yield from walk(state, models, read)
    late = assess_models(state, source, scope, fresh=fresh)  # a feed may have failed between two slices
    found = listing(summaries, freshness, revision)
    if unknown:
        found.incomplete += (f"it is not known whether {user} may see {some_of(unknown)}",)
    found.stale |= late.stale or any(summary.stale for summary in summaries)
    return found


_KINDS = frozenset({"model", "application", "unit", "machine", "relation", "annotation"})

Place = tuple[str, str]  # source and model UUID


class SummaryTracker(Tracker[Listing[Summary]]):
    def __init__(self, state: State, source: str | None, user: str | None) -> None:
        self.note = self._note
        self._state = state
        self._source = source
        self._user = user
        self._marked: OrderedDict[Place, None] = OrderedDict()
        self._parked: dict[FeedState, dict[Place, None]] = {}  # marked, but waiting for this feed
        self._layout = state.layout
        self._owed: set[Place] | None = None  # what the first event still lacks; None until the cache is ready
        self._has_told = False
        self._told: dict[Place, Summary] = {}
        self._pending: dict[Place, Summary] = {}

    def start(self) -> None:
        self._begin()

    def look(self) -> bool:
        if self._owed is not None and self._source is not None and self._source not in self._state.sources:
            self._pending = {place: _removal(place) for place in self._told}
            self.ended = True
            return False
        if self._owed is None and not self._begin():
            return False
        self._unpark()
        deadline = time.perf_counter() + SLICE_SECONDS
        while self._marked and time.perf_counter() < deadline:
            self._visit(self._marked.popitem(last=False)[0])
        return bool(self._marked)

    def has_event(self) -> bool:
        return bool(self._pending) if self._has_told else self._owed is not None and not self._owed

    def take(self) -> Listing[Summary]:
        pending, self._pending, self._has_told = self._pending, {}, True
        for place, summary in pending.items():
            if summary.removed:
                del self._told[place]
            else:
                self._told[place] = summary
        freshness = self._freshness()
        event = listing(pending.values(), freshness or Freshness(), self._state.revision)
        event.stale |= freshness is None
        return event

    def is_stale(self) -> bool:
        freshness = self._freshness()
        return freshness is None or freshness.stale or bool(freshness.missing)

    def _freshness(self) -> Freshness | None:
        try:
            return Freshness() if self.ended else assess_models(self._state, self._source)
        except NotReady:
            return None

    def _begin(self) -> bool:
        freshness = self._freshness()
        if freshness is None or any(feed.required for feed in freshness.lagging):
            return False
        models = models_in(select_models(self._state, self._source))
        check_user(self._user, models)
        self._marked = OrderedDict.fromkeys((data.source.name, data.uuid) for data in models)
        self._owed = set(self._marked)
        return True

    def _note(self, changes: list[Change[Any]]) -> None:
        if self._owed is not None:
            for change in changes:
                source, kind, scope, _ = change.key
                if kind in _KINDS:
                    self._marked[source, scope] = None

    def _unpark(self) -> None:
        moved, self._layout = self._layout != self._state.layout, self._state.layout
        for feed in list(self._parked):
            owed = _has_failed_alone(feed) and self._owed and not self._owed.isdisjoint(self._parked[feed])
            if moved or owed or not feed_doubt(feed):
                self._marked.update(self._parked.pop(feed))

    def _visit(self, place: Place) -> None:
        assert self._owed is not None
        source = self._state.sources.get(place[0])
        if self._source is not None and source not in self._state.sources_named(self._source):
            source = None
        data = ModelData(source, place[1]) if source is not None and is_juju(source) else None
        if data is None or (row := data.row) is None:
            return self._record(place, None)
        waiting = [feed for feed in data.feeds(self._state) if feed_doubt(feed)]
        if row.feed.retired:
            waiting.append(row.feed)  # the model is on its way out, or to another feed
        if not waiting:
            return self._record(place, data)
        self._parked.setdefault(waiting[0], {})[place] = None
        # One failing model must not hold up the first event: it is told as stale now, and again when it is live.
        if place in self._owed and not all(feed.readable for feed in waiting):
            self._owed.remove(place)
        elif place in self._owed and all(map(_has_failed_alone, waiting)):
            self._record(place, data, stale=True)
        return None

    def _record(self, place: Place, data: ModelData | None, *, stale: bool = False) -> None:
        if self._owed:
            self._owed.discard(place)
        told = self._told.get(place)
        summary = summarise(data, stale) if data is not None and may_see(self._user, data.model) else None
        if summary is None and told is not None:
            self._pending[place] = _removal(place)
        elif summary is None or (told is not None and attrs.evolve(summary, controller=told.controller) == told):
            self._pending.pop(place, None)
        else:
            self._pending[place] = summary


def _has_failed_alone(feed: FeedState) -> bool:
    return feed.status == "stale" and not feed.required and not feed.retired


def _removal(place: Place) -> Summary:
    return Summary(source=place[0], uuid=place[1], removed=True)
