"""The Juju models of a cache, and the report of what each holds."""

from collections.abc import Callable
from typing import Any

import attrs

from cachewatch.base import BadQuery, Duration
from cachewatch.cache import Row
from cachewatch.juju import model as entities
from cachewatch.juju.model import CONTROLLER_NAME, Controller
from cachewatch.juju.status import hardware_text
from cachewatch.reading import Blocked, Cache, Listing, Reader, engine_of, listing

from ._data import ModelData, assess_models, find_model, models_in, select_models, staleness, walk
from ._model import ModelView
from ._summaries import Summary, SummaryTracker, read_summaries
from ._watcher import Watcher

Entry = dict[str, Any]


class Report(dict[str, Entry]):
    """Entries by model UUID, flagged like a `Listing`."""

    stale: bool
    incomplete: tuple[str, ...]
    revision: int


def _constraints_text(constraints: entities.Constraints) -> str:
    """As Juju writes them: "arch=amd64 cores=2 mem=4096M"."""
    words = []
    for name, setting in attrs.asdict(constraints, recurse=False).items():
        if isinstance(setting, tuple):
            setting = ",".join(setting)
        elif isinstance(setting, bool):
            setting = str(setting).lower()
        if setting is not None:
            words.append(f"{name.replace('_', '-')}={setting}{'M' if name in ('mem', 'root_disk') else ''}")
    return " ".join(words)


def _application(application: entities.Application) -> Entry:
    return {
        "exposed": application.exposed,
        "charm-url": application.charm_url,
        "min-units": application.min_units,
        "constraints": application.constraints and _constraints_text(application.constraints),
        "config": application.config,
        "subordinate": application.subordinate,
        "workload-version": application.workload_version,
    }


def _unit(unit: entities.Unit) -> Entry:
    return {
        "name": unit.name,
        "base": unit.base,
        "charm-url": unit.charm_url,
        "public-address": unit.public_address,
        "private-address": unit.private_address,
        "subordinate": unit.subordinate,
    }


def _machine(machine: entities.Machine) -> Entry:
    return {
        "instance-id": machine.instance_id,
        "config": machine.config,
        "base": machine.base,
        "is-manual": machine.is_manual,
        "hw-characteristics": machine.hardware_characteristics and hardware_text(machine.hardware_characteristics),
        "charm-profiles": None if machine.charm_profiles is None else list(machine.charm_profiles),
        "addresses": None if machine.addresses is None else [address.value for address in machine.addresses],
    }


def _relation(relation: entities.Relation) -> Entry:
    ends = [f"{end.application_name}:{end.relation.name or ''}" for end in relation.endpoints]
    return {"key": relation.key, "endpoints": ends}


_SECTIONS: dict[str, tuple[type, Callable[[Any], Entry]]] = {
    "applications": (entities.Application, _application),
    "units": (entities.Unit, _unit),
    "machines": (entities.Machine, _machine),
    "relations": (entities.Relation, _relation),
    "charms": (entities.Charm, lambda charm: {}),
}


@attrs.frozen
class PreparedEntry:
    """A model as it was at one moment. Rows never change, so it can be written out without the lock."""

    uuid: str
    head: Entry
    sections: dict[str, list[Row]]

    def key(self, taken: Callable[[str], bool]) -> str:
        """Two sources can hold one model, as during a migration."""
        return f"{self.head['source']}:{self.uuid}" if taken(self.uuid) else self.uuid

    def whole(self) -> Entry:
        return self.head | {section: entries(section, rows) for section, rows in self.sections.items()}


def prepare_entry(data: ModelData, stale: bool) -> PreparedEntry:
    """The caller holds the lock."""
    head = {
        "source": data.source.name,
        "name": data.name,
        "life": data.model.life,
        "stale": stale,
        "branch-count": len(data.rows(entities.Branch)),
    }
    return PreparedEntry(
        data.uuid, head, {name: list(data.rows(kind).values()) for name, (kind, _) in _SECTIONS.items()}
    )


def entries(section: str, rows: list[Row]) -> dict[str, Entry]:
    describe = _SECTIONS[section][1]
    return {row.name: describe(row.partition.table.redacted(row.value)) for row in rows}


class ControllerView:
    """The models of one source, or of all. It is live: every call reads the cache as it is then, on any thread.

    Args:
        reader: A cache, a handle or a replica.
        source: The one source to cover. With several controllers, `get` and `name` need it.
        fresh: Its reads and those of its models raise `Stale` rather than give stale or incomplete data.
    """

    def __init__(self, reader: Reader, source: str | None = None, *, fresh: bool = False) -> None:
        if not isinstance(reader, Reader):
            raise BadQuery("reader", f"expected a cache or a handle, got {reader!r:.80}")
        self._reader = reader
        self._engine = engine_of(reader)
        self._state = self._engine.state
        self._source = source
        self._fresh = fresh

    def get(self) -> Controller | None:
        """The controller itself, with its config. None if the source does not report it."""
        return self._reader.get(Controller, CONTROLLER_NAME, source=self._source, fresh=self._fresh)

    @property
    def name(self) -> str:
        """The controller's name, or "" if it is not known."""
        controller = self.get()
        return "" if controller is None else controller.name

    def models(self) -> Listing[ModelView]:
        """In order of source and UUID."""
        state = self._state
        with state.lock:
            freshness = assess_models(state, self._source, fresh=self._fresh)
            models = models_in(select_models(state, self._source))
            if freshness.missing:
                models = [data for data in models if staleness(state, data) is not None]
            return listing((ModelView(self._engine, data, self._fresh) for data in models), freshness, state.revision)

    def model(self, name: str) -> ModelView | None:
        """By UUID or `[SOURCE:][OWNER/]NAME`. The view stays with that model, even if another takes its name."""
        with self._state.lock:
            data = find_model(self._state, name, self._source, fresh=self._fresh)
        return None if data is None else ModelView(self._engine, data, self._fresh)

    async def wait_for_model(self, name: str, *, timeout: Duration | None = 5) -> ModelView:
        """The model, as soon as a live feed has it; else `WaitTimeout`.

        On a handle, await it in asyncio. In blocking code, use `handle.wait_for(lambda _: controller.model(name))`.
        """

        def arrived(reader: Reader) -> ModelView | Blocked:
            return self.model(name) or Blocked(f'there is no model "{name}"')

        if isinstance(self._reader, Cache):
            return await self._reader.wait_for(arrived, timeout=timeout)
        if (wait_for := getattr(self._reader, "wait_for_async", None)) is None:
            raise BadQuery("reader", "only a cache or a handle can wait")
        view: ModelView = await wait_for(arrived, timeout=timeout)
        return view

    def summaries(self, *, user: str | None = None) -> Listing[Summary]:
        """A summary of every model, or of those that `user` has any permission on, whatever the case of the name.

        Models whose users are unknown are named in `incomplete`; if all are, it raises `BadQuery`. It is a filter, not
        access control.
        """
        return self._state.in_slices(read_summaries(self._state, self._source, None, user, self._fresh))

    def watch_summaries(self, *, user: str | None = None) -> Watcher[Listing[Summary]]:
        """All summaries, then those that change. A model that goes, or that the user loses, is told as `removed`.

        A failing model does not hold up the first event. It is there as `stale`, and comes again once it is live.
        """
        return Watcher(self._engine, SummaryTracker(self._state, self._source, user))

    def report(self) -> Report:
        """What each model holds, as plain data that is always redacted, with `stale` and `incomplete` attributes.

        It is a dictionary by model UUID; where two sources hold one model, the second key is `SOURCE:UUID`. An entry
        has `source`, `name`, `life`, `stale`, `branch-count`, and these maps, whose values have these keys:

        - `applications`: `exposed`, `charm-url`, `min-units`, `constraints`, `config`, `subordinate`,
          `workload-version`
        - `units`: `name`, `base`, `charm-url`, `public-address`, `private-address`, `subordinate`
        - `machines`: `instance-id`, `config`, `base`, `is-manual`, `hw-characteristics`, `charm-profiles`, `addresses`
        - `relations`: `key`, `endpoints`
        - `charms`: none
        """
        state, report = self._state, Report()
        with state.lock:
            freshness, report.revision = assess_models(state, self._source, fresh=self._fresh), state.revision
            models = models_in(select_models(state, self._source))
        prepared: list[PreparedEntry] = []
        state.in_slices(walk(state, models, lambda data, stale: prepared.append(prepare_entry(data, stale))))
        for each in prepared:
            report[each.key(report.__contains__)] = each.whole()
        report.stale = freshness.stale or any(each.head["stale"] for each in prepared)
        report.incomplete = freshness.incomplete
        return report
