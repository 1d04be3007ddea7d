"""One model of a cache, asked in Juju's terms."""

from collections.abc import Callable
from typing import TypeVar

from cachewatch.cache import BadQuery, FrozenDict
from cachewatch.pipeline import Engine, Listing, listing

from ._config import config_of, unit_config
from ._derived import with_container, with_operator
from ._entities import Application, Branch, Charm, Machine, Model, Relation, Unit
from ._model_data import ModelData
from ._model_trackers import ConfigTracker, MachineTracker, UnitConfigTracker
from ._summaries import Summary, annotations_of, summarise
from ._tallies import BY_HOST
from ._values import Config, Status
from ._watcher import Watcher

T = TypeVar("T")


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
        return self._data.source.name

    @property
    def uuid(self) -> str:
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
        return self._read(lambda data: summarise(data, self.stale))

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
        return self._read(lambda data: data.get(Application, name))

    def applications(self) -> Listing[Application]:
        return self._list(lambda data: data.values(Application))

    def application_status(self, name: str) -> Status:
        """The status that the charm set; where it set none, the most severe among its units."""
        return self._read(lambda data: data.application_status(data.need(Application, name)))

    def display_status(self, name: str) -> Status:
        """An application's or a unit's workload status, blended with that of its pod where the source gives it."""

        def read(data: ModelData) -> Status:
            if "/" not in name:
                application = data.need(Application, name)
                return with_operator(application, data.application_status(application))
            unit = data.need(Unit, name)
            owner = data.get(Application, unit.application)
            return with_container(unit, expects_workload=owner is not None and owner.pod_spec is not None)

        return self._read(read)

    def unit(self, name: str) -> Unit | None:
        return self._read(lambda data: data.get(Unit, name))

    def units(self, application: str | None = None, *, machine: str | None = None) -> Listing[Unit]:
        """All units, or those of an application, or those on a machine with their subordinates."""

        def read(data: ModelData) -> list[Unit]:
            names = None if application is None else data.names_under(Unit, "application", application)
            if machine is not None:
                placed = data.names_under(Unit, "machine", machine)
                hosted = set(placed).union(*(data.names_under(Unit, "principal", name) for name in placed))
                names = hosted if names is None else names & hosted
            return data.values(Unit, names)

        return self._list(read)

    def machine(self, id: str) -> Machine | None:
        return self._read(lambda data: data.get(Machine, id))

    def machines(self) -> Listing[Machine]:
        """Containers included."""
        return self._list(lambda data: data.values(Machine))

    def containers(self, machine: str) -> Listing[Machine]:
        """Nested ones included."""
        return self._list(lambda data: data.values(Machine, data.names_in(BY_HOST, machine or None)))

    def relation(self, key: str) -> Relation | None:
        return self._read(lambda data: data.get(Relation, key))

    def relations(self, application: str | None = None) -> Listing[Relation]:
        if application is None:
            return self._list(lambda data: data.values(Relation))
        return self._list(lambda data: data.values(Relation, data.names_under(Relation, "application", application)))

    def charm(self, url: str) -> Charm | None:
        return self._read(lambda data: data.get(Charm, url))

    def branch(self, name: str) -> Branch | None:
        """By its name, not its id."""
        found = self._list(lambda data: data.values(Branch, data.names_under(Branch, "name", name)))
        return found[0] if found else None

    def branches(self) -> Listing[Branch]:
        return self._list(lambda data: data.values(Branch))

    def watch_config(self, *keys: str, application: str | None = None) -> Watcher[Config]:
        """These keys (all, if none is given) of the model's or an application's config, whenever they change."""
        if not all(isinstance(key, str) for key in keys):
            raise BadQuery("keys", f"expected each key as an argument of its own, got {keys!r:.80}")
        return Watcher(self._engine, ConfigTracker(self._state, self._data, application, keys))

    def watch_unit_config(self, unit: str) -> Watcher[str]:
        """A hash of the unit's first charm URL and its application's config with its branch, whenever that changes."""
        return Watcher(self._engine, UnitConfigTracker(self._state, self._data, unit))

    def watch_machines(self) -> Watcher[frozenset[str]]:
        """The ids of the top-level machines, then of those that come or go."""
        return Watcher(self._engine, MachineTracker(self._state, self._data, None))

    def watch_containers(self, machine: str) -> Watcher[frozenset[str]]:
        """The ids of the containers inside a machine, then of those that come or go."""
        return Watcher(self._engine, MachineTracker(self._state, self._data, machine))

    def _read(self, read: Callable[[ModelData], T]) -> T:
        with self._state.lock:
            self._data.freshness(self._state, fresh=self._fresh)
            return read(self._data)

    def _list(self, read: Callable[[ModelData], list[T]]) -> Listing[T]:
        with self._state.lock:
            freshness = self._data.freshness(self._state, fresh=self._fresh)
            values = read(self._data)
            if self._state.witness is not None:
                self._state.witness.rows_read += len(values)
            return listing(values, freshness, self._state.revision)
