"""The watchers of one model: config and machines. Each looks at its entity again after every batch."""

from collections.abc import Set
from typing import TypeVar

from cachewatch.cache import FeedState, FrozenDict, State

from ._config import application_config, branch_of, charm_url, config_hash, config_of, with_branch
from ._entities import Application, Branch, Machine, Unit
from ._model_data import ModelData
from ._tallies import BY_HOST
from ._values import Config
from ._watcher import Tracker, is_steady

T = TypeVar("T")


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
        elif not data.row.feed.retired and all(map(is_steady, self._current_feeds())):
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
