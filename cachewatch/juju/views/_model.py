"""One model of a cache, asked in Juju's terms: its entities, its status, its config and their watchers."""

import hashlib
import json
from collections.abc import Callable, Mapping, Set
from functools import cache
from typing import Any, TypeVar

from cachewatch.base import BadQuery, CachewatchError, Stale, some_of
from cachewatch.cache import FeedState, FrozenDict, State, feed_doubt
from cachewatch.juju.model import (
    Application,
    Branch,
    Charm,
    Config,
    Machine,
    Model,
    Relation,
    Status,
    Unit,
    with_operator,
    with_pod,
)
from cachewatch.juju.status import render_status, unread_entities
from cachewatch.pipeline import Engine
from cachewatch.reading import Listing, listing

from ._data import BY_ASSIGNED_UNIT, BY_HOST, ModelData
from ._summaries import Summary, annotations_of, summarise
from ._watcher import Tracker, Watcher

T = TypeVar("T")

_DELETED = 2


def juju_status(state: State, data: ModelData, *, utc: bool, allow_stale: bool) -> dict[str, Any]:
    if not allow_stale and (doubt := status_doubt(state, data)):
        raise Stale(doubt)
    return render_status(data.model, data.controller(), cache(data.values), utc=utc)


def status_doubt(state: State, data: ModelData) -> str | None:
    freshness = data.freshness(state)
    if freshness.stale:
        return f"{data.name} is stale: {some_of(feed.describe() for feed in freshness.lagging)}"
    reasons = list(freshness.incomplete)
    if unread := some_of(unread_entities(data.model, data.values), 3):
        reasons.append(f"Juju's status has not been read for {unread}")
    if (reading := data.source.readings.get(data.uuid)) and reading.problem:
        reasons.append(f"its status could not be read: {reading.problem}")
    return f"{data.name} is partly unknown: {some_of(reasons, 3)}" if reasons else None


class ConfigUnavailable(CachewatchError):
    """Config is unknown, so it can't be read or watched.

    That is so in a saved status, by the `juju` command, until a polled controller has given it, and for a watched unit
    that has no charm yet.
    """


def config_of(data: ModelData, application: str | None) -> Config:
    """An application's own settings, or with None the model's."""
    config = (data.model if application is None else data.need(Application, application)).config
    if config is None:
        whose = f"model {data.name}" if application is None else f"application {application} in {data.name}"
        raise ConfigUnavailable(
            f"source {data.source.name} does not report the config of {whose}: a saved status and the juju "
            "command hold none, and a polled controller may have refused it or not been asked yet"
        )
    return config


def unit_config(data: ModelData, name: str) -> Config:
    unit = data.need(Unit, name)
    settings = with_branch(application_config(data, unit), unit, branch_of(data, unit))
    charm = data.get(Charm, charm_url(unit))
    if charm is None:
        application = data.need(Application, unit.application)
        if application.charm_defaults is not None and application.charm_url == unit.charm_url:
            return FrozenDict({**application.charm_defaults, **settings})
        raise ConfigUnavailable(f"the charm {unit.charm_url} of unit {name} is not in the cache")
    return FrozenDict({**(charm.config or {}), **settings})


def application_config(data: ModelData, unit: Unit) -> Config:
    if data.get(Application, unit.application) is None:
        raise ConfigUnavailable(f"the application of unit {unit.name} is not in the cache")
    return config_of(data, unit.application)


def charm_url(unit: Unit) -> str:
    if not unit.charm_url:
        raise ConfigUnavailable(f"unit {unit.name} has no charm yet")
    return unit.charm_url


def branch_of(data: ModelData, unit: Unit) -> Branch | None:
    """Juju lets a unit track one branch at most."""
    names = data.names_in(BY_ASSIGNED_UNIT, (unit.application, unit.name))
    return data.get(Branch, min(names)) if names else None


def with_branch(config: Config, unit: Unit, branch: Branch | None) -> dict[str, Any]:
    settings = dict(config)
    for change in () if branch is None else branch.charm_config.get(unit.application, ()):
        if change.type == _DELETED:
            settings.pop(change.key, None)
        else:
            settings[change.key] = change.new
    return settings


def config_hash(url: str, settings: Mapping[str, Any]) -> str:
    """Never serve it: a short secret can be guessed from it."""
    # On a replica every secret reads the same, and only its fingerprint tells that it has changed.
    values = {key: [value, getattr(value, "fingerprint", None)] for key, value in settings.items()}
    return hashlib.sha256(json.dumps([url, values], sort_keys=True, default=repr).encode()).hexdigest()


class _ModelTracker(Tracker[T]):
    def __init__(self, state: State, data: ModelData, owner: tuple[type, str] | None) -> None:
        self._state = state
        self._data = data
        self._owner = owner  # the entity that it ends with, besides the model
        self._pending: T | None = None
        self._feeds: list[FeedState] = []
        self._layout = self._revision = -1

    def start(self) -> None:
        self._data.freshness(self._state)
        _ = self._data.model
        if self._owner is not None:
            self._data.need(*self._owner)

    def look(self) -> bool:
        state, data = self._state, self._data
        if self._revision == state.revision:
            return False
        if state.sources.get(data.source.name) is not data.source or data.row is None:
            self.ended = True
        elif not data.row.feed.retired and not any(map(feed_doubt, self._current_feeds())):
            self._revision = state.revision
            self.ended = self._owner is not None and data.get(*self._owner) is None
            if not self.ended:
                self._compare()
        return False

    def has_event(self) -> bool:
        return self._pending is not None

    def take(self) -> T:
        event, self._pending = self._pending, None
        assert event is not None
        return event

    def is_stale(self) -> bool:
        return not self.ended and any(feed.status != "live" for feed in self._current_feeds())

    def _current_feeds(self) -> list[FeedState]:
        if self._layout != self._state.layout:
            self._feeds, self._layout = self._data.feeds(self._state), self._state.layout
        return self._feeds

    def _compare(self) -> None:
        """Set `_pending` if there is something to tell."""
        raise NotImplementedError


class ConfigTracker(_ModelTracker[Config]):
    def __init__(self, state: State, data: ModelData, application: str | None, keys: tuple[str, ...]) -> None:
        super().__init__(state, data, None if application is None else (Application, application))
        self._application = application
        self._keys = keys
        self._seen: Config | None = None

    def start(self) -> None:
        super().start()
        config_of(self._data, self._application)

    def _compare(self) -> None:
        config = config_of(self._data, self._application)
        if self._keys:
            config = FrozenDict({key: config[key] for key in self._keys if key in config})
        if config is not self._seen and config != self._seen:
            self._seen = self._pending = config


class UnitConfigTracker(_ModelTracker[str]):
    def __init__(self, state: State, data: ModelData, unit: str) -> None:
        super().__init__(state, data, (Unit, unit))
        self._unit = unit
        self._charm_url = self._hash = ""
        self._config: Config | None = None
        self._branch: Branch | None = None

    def start(self) -> None:
        super().start()
        unit = self._data.need(Unit, self._unit)
        application_config(self._data, unit)
        self._charm_url = charm_url(unit)

    def _compare(self) -> None:
        data, unit = self._data, self._data.need(Unit, self._unit)
        if data.get(Application, unit.application) is None:
            return  # the unit is about to go too
        config, branch, before = application_config(data, unit), branch_of(data, unit), self._branch
        # A committed branch goes first, and its changes then arrive as the application's config.
        finished = before is not None and branch is None and data.get(Branch, before.id) is None
        unchanged = config == self._config and (finished or branch is before)
        self._config, self._branch = config, branch
        if not unchanged and (new := config_hash(self._charm_url, with_branch(config, unit, branch))) != self._hash:
            self._hash = self._pending = new


class MachineTracker(_ModelTracker[frozenset[str]]):
    """The containers inside a machine, or without one the top-level machines."""

    def __init__(self, state: State, data: ModelData, host: str | None) -> None:
        super().__init__(state, data, None if host is None else (Machine, host))
        self._host = host or ""
        self._seen: Set[str] | None = None
        self._told: Set[str] | None = None

    def take(self) -> frozenset[str]:
        self._told = self._seen
        return super().take()

    def _compare(self) -> None:
        ids = self._data.names_in(BY_HOST, self._host)
        if ids != self._seen:
            self._seen = seen = frozenset(ids)
            # A machine that came and went unread is left out, so that what is pending stays bounded.
            self._pending = seen if self._told is None else frozenset(seen ^ self._told) or None


class ModelView:
    """Made by `ControllerView`. It is live: every call reads the cache as it is then, on any thread.

    A look-up gives None for what is absent. A question about an absent entity, such as its config, raises `BadQuery`.
    """

    def __init__(self, engine: Engine, data: ModelData, fresh: bool) -> None:
        self._engine = engine
        self._state = engine.state
        self._data = data
        self._fresh = fresh

    def __repr__(self) -> str:
        return f"<ModelView {self.source}:{self._data.name}>"

    @property
    def source(self) -> str:
        """The name of the source that holds the model."""
        return self._data.source.name

    @property
    def uuid(self) -> str:
        """The model's UUID; for a saved status, its name."""
        return self._data.uuid

    @property
    def stale(self) -> bool:
        """Whether the model's feed is not live."""
        with self._state.lock:
            return self._data.freshness(self._state).stale

    def get(self) -> Model | None:
        """The model itself, with its name and type; None once it has gone."""
        return self._read(lambda data: None if data.row is None else data.model)

    def summary(self) -> Summary:
        """The model's colour, troubles and counts."""
        return self._read_status(lambda data: summarise(data, self.stale))

    def juju_status(self, *, utc: bool = False, allow_stale: bool = False) -> dict[str, Any]:
        """What `juju status --format=json` prints. Raises `Stale` if the model is stale or partly unknown."""
        return self._read_status(lambda data: juju_status(self._state, data, utc=utc, allow_stale=allow_stale))

    def config(self, application: str | None = None) -> Config:
        """The model's config, or an application's own settings, without its charm's defaults."""
        return self._read(lambda data: config_of(data, application))

    def unit_config(self, unit: str) -> Config:
        """The defaults of the unit's charm, under its application's config, under the changes of its branch."""
        return self._read(lambda data: unit_config(data, unit))

    def annotations(self, entity: Application | Unit | Machine | None = None) -> FrozenDict[str, str] | None:
        """An entity's, or the model's. None if the source can't see annotations."""
        return self._read(lambda data: annotations_of(data, data.model if entity is None else entity))

    def application(self, name: str) -> Application | None:
        """The application of this name."""
        return self._read(lambda data: data.get(Application, name))

    def applications(self) -> Listing[Application]:
        """All applications."""
        return self._list(lambda data: data.values(Application))

    def application_status(self, name: str) -> Status:
        """The application's `status`. For one that was pushed as "unset", that of its most severe unit."""
        return self._read_status(lambda data: data.application_status(data.need(Application, name)))

    def display_status(self, name: str) -> Status:
        """An application's or a unit's workload status, blended with that of its pod where the source gives it."""

        def read(data: ModelData) -> Status:
            if "/" not in name:
                application = data.need(Application, name)
                return with_operator(data.application_status(application), application.operator_status)
            unit = data.need(Unit, name)
            owner = data.get(Application, unit.application)
            return with_pod(
                unit.workload_status,
                unit.container_status,
                expects_workload=owner is not None and owner.pod_spec is not None,
            )

        return self._read_status(read)

    def unit(self, name: str) -> Unit | None:
        """The unit of this name, such as "web/0"."""
        return self._read(lambda data: data.get(Unit, name))

    def units(self, application: str | None = None, *, machine: str | None = None) -> Listing[Unit]:
        """All units, or an application's, or a machine's with their subordinates but not its containers' units."""

        def read(data: ModelData) -> list[Unit]:
            names = None if application is None else data.names_under(Unit, "application", application)
            if machine is not None:
                placed = data.names_under(Unit, "machine", machine)
                hosted = set(placed).union(*(data.names_under(Unit, "principal", name) for name in placed))
                names = hosted if names is None else names & hosted
            return data.values(Unit, names)

        return self._list(read)

    def machine(self, id: str) -> Machine | None:
        """The machine or container with this id."""
        return self._read(lambda data: data.get(Machine, id))

    def machines(self) -> Listing[Machine]:
        """All machines and containers."""
        return self._list(lambda data: data.values(Machine))

    def containers(self, machine: str) -> Listing[Machine]:
        """The containers inside a machine, nested ones included."""
        return self._list(lambda data: data.values(Machine, data.names_in(BY_HOST, machine or None)))

    def relation(self, key: str) -> Relation | None:
        """The relation with this key, such as "wordpress:db mysql:server"."""
        return self._read(lambda data: data.get(Relation, key))

    def relations(self, application: str | None = None) -> Listing[Relation]:
        """All relations, or those of an application."""
        if application is None:
            return self._list(lambda data: data.values(Relation))
        return self._list(lambda data: data.values(Relation, data.names_under(Relation, "application", application)))

    def charm(self, url: str) -> Charm | None:
        """The charm with this URL. Only a watched source sees charms."""
        return self._read(lambda data: data.get(Charm, url))

    def branch(self, name: str) -> Branch | None:
        """The branch of this name, not id. Only a watched source sees branches."""
        found = self._list(lambda data: data.values(Branch, data.names_under(Branch, "name", name)))
        return found[0] if found else None

    def branches(self) -> Listing[Branch]:
        """All branches. Only a watched source sees them."""
        return self._list(lambda data: data.values(Branch))

    def watch_config(self, *keys: str, application: str | None = None) -> Watcher[Config]:
        """These keys (all, if none is given) of the model's or an application's config, whenever they change."""
        if not all(isinstance(key, str) for key in keys):
            raise BadQuery("keys", f"expected each key as an argument of its own, got {keys!r:.80}")
        return Watcher(self._engine, ConfigTracker(self._state, self._data, application, keys))

    def watch_unit_config(self, unit: str) -> Watcher[str]:
        """A SHA-256 of the unit's first charm URL and its application's config with its branch, whenever that changes.

        Charm defaults do not count, nor does the removal of its branch.
        """
        return Watcher(self._engine, UnitConfigTracker(self._state, self._data, unit))

    def watch_machines(self) -> Watcher[frozenset[str]]:
        """The ids of the top-level machines, then of those that have come or gone since the last event."""
        return Watcher(self._engine, MachineTracker(self._state, self._data, None))

    def watch_containers(self, machine: str) -> Watcher[frozenset[str]]:
        """The ids of the containers inside a machine, then of those that come or go."""
        return Watcher(self._engine, MachineTracker(self._state, self._data, machine))

    def _read(self, read: Callable[[ModelData], T]) -> T:
        with self._state.lock:
            self._data.freshness(self._state, fresh=self._fresh)
            return read(self._data)

    def _read_status(self, read: Callable[[ModelData], T]) -> T:
        with self._state.lock:
            self._data.rest_on_status(self._state)
            return self._read(read)

    def _list(self, read: Callable[[ModelData], list[T]]) -> Listing[T]:
        with self._state.lock:
            freshness = self._data.freshness(self._state, fresh=self._fresh)
            values = read(self._data)
            if self._state.read_set is not None:
                self._state.read_set.rows += len(values)
            return listing(values, freshness, self._state.revision)
