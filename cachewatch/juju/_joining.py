"""Makes entities from deltas read as they do in status, by joining each with its neighbours and with its past.

It all runs inside the cache's writer, so an application changes in the same batch as its units.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import attrs

from cachewatch.cache import Put, Remove, Row, SourceState

from .model import (
    CONTROLLER_NAME,
    Application,
    Machine,
    Model,
    Offer,
    Relation,
    RemoteApplication,
    Status,
    Unit,
    derived_status,
    finish,
    redrafter_of,
    with_failed_relation,
    with_operator,
    with_pod,
)

T = TypeVar("T")

OF_POD = ("private_address", "port_ranges", "ports")
_OF_CHARM = ("charm_channel", "can_upgrade_to", "base", "series", "extras")
_OF_NETWORK = ("dns_name", "ip_addresses", "extras")
#: The fields that deltas leave None, or may, and that status tells.
TOLD_BY_STATUS: dict[type, tuple[str, ...]] = {
    Model: ("type", "cloud", "cloud_region", "version", "extras"),
    Application: (*_OF_CHARM, "scale", "subordinate_to", "public_address", "workload_version"),
    Unit: ("leader", "workload_version", "provider_id"),
    Machine: (*_OF_NETWORK, "constraints", "modification_status"),
    Relation: ("status",),
    Offer: ("extras",),
    RemoteApplication: ("extras",),
}
_REDRAFT = {cls: redrafter_of(cls) for cls in TOLD_BY_STATUS}


def changed(entity: T, fields: Mapping[str, Any]) -> T:
    """Like `attrs.evolve`, but cheaper, and it gives back the same object if nothing differs."""
    draft = None
    for name, value in fields.items():
        if getattr(entity, name) != value:
            draft = draft or _REDRAFT[type(entity)](entity)
            setattr(draft, name, value)
    return entity if draft is None else finish(draft, type(entity))


def joiner_of(source: SourceState) -> "Joiner":
    assert isinstance(source.deriver, Joiner)
    return source.deriver


def held_model(source: SourceState, uuid: str) -> Model | None:
    return next((row.value for row in source.rows("model", uuid).values()), None)


@attrs.define
class Notes:
    """What is kept of a model beside its entities."""

    #: For a unit that shows another workload status than its charm set: the one shown, and the one beneath it.
    covers: dict[str, tuple[Status, Status]] = attrs.Factory(dict)
    #: Hashes of the entries of the last status that are in the cache.
    applied: Sequence[int] = ()
    #: Called when a delta hints that a pod or an operator has changed.
    on_doubt: Callable[[], None] = lambda: None


class Joiner:
    """One for each source of deltas. It is `overlaid` if status is read beside them."""

    def __init__(self, *, overlaid: bool = False) -> None:
        self._overlaid = overlaid
        self.notes: defaultdict[str, Notes] = defaultdict(Notes)

    def beneath(self, unit: Unit) -> Status:
        """The workload status as the watcher sent it."""
        shown, sent = self.notes[unit.model_uuid].covers.get(unit.name, (None, unit.workload_status))
        return sent if shown is unit.workload_status else unit.workload_status

    def cover(self, unit: Unit, sent: Status) -> Unit:
        """Note what is beneath the unit's workload status."""
        covers = self.notes[unit.model_uuid].covers
        if unit.workload_status == sent:
            covers.pop(unit.name, None)
        else:
            covers[unit.name] = unit.workload_status, sent
        return unit

    def merge(self, old: Any, new: Any) -> Any:
        """Keep what deltas don't tell, unless this one puts it in doubt."""
        cls = type(new)
        if new is old or cls not in TOLD_BY_STATUS or _is_from_status(new):
            return new
        names = TOLD_BY_STATUS[cls] if self._overlaid else ()
        kept = {name: getattr(old, name) for name in names if getattr(new, name) is None}
        if cls is Unit:
            merged = changed(new, kept | self._kept_of_unit(old, new))
            merged = self.cover(old if merged == old else merged, new.workload_status)
        elif cls is Application:
            kept |= {"operator_status": old.operator_status} if self._overlaid else {}
            merged = changed(new, _kept_of_application(old, new, kept))
        else:
            merged = changed(new, _kept_of_machine(old, new, kept) if cls is Machine and self._overlaid else kept)
        if self._overlaid and _hints_at_pods(old, merged):
            self.notes[new.model_uuid].on_doubt()
        return merged

    def _kept_of_unit(self, old: Unit, new: Unit) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        sent, shown = new.workload_status, old.workload_status
        if sent.current == "error" and sent.since == shown.since and shown.message.startswith(f"{sent.message} for "):
            kept["workload_status"] = shown
        if not self._overlaid:
            return kept
        silent = old.agent_status.since == new.agent_status.since
        if (pod := old.container_status) and _outlives(pod, sent, silent=silent):
            kept |= {"container_status": pod, "workload_status": with_pod(sent, pod)}
        if old.agent_status.current == "lost" and silent and sent.since == self.beneath(old).since:
            kept |= {"agent_status": old.agent_status, "workload_status": shown}
        if old.provider_id:  # a pod
            kept |= {name: getattr(old, name) for name in OF_POD if not getattr(new, name)}
        return kept

    def after(self, source: SourceState, ops: Sequence[object]) -> Iterator[tuple[Row, Any]]:
        """New values for the rows that follow from these changes."""
        touched: dict[tuple[str, str], None] = {}
        for op in ops:
            if not isinstance(op, Put | Remove):
                continue
            if op.kind == "unit" or op.kind == "application":
                touched[op.scope, op.name.partition("/")[0]] = None
            if isinstance(op, Remove):
                self._forget(op)
            elif op.kind == "unit" and op.value.workload_status.current == "error":
                yield from self._name_relations(source, op.scope, [source.rows("unit", op.scope).get(op.name)])
        for scope, name in touched:
            if (row := source.rows("application", scope).get(name)) and not _is_from_status(row.value):
                yield row, self.derived(source, row.value)

    def after_snapshot(self, source: SourceState, scope: str) -> Iterator[tuple[Row, Any]]:
        """New values for all the rows of a model. It builds no index, as most models stay as they are."""
        rows = source.rows("unit", scope)
        if len(self.notes) > len(models := source.tables["model"].partitions):
            for gone in self.notes.keys() - models.keys():
                del self.notes[gone]
        notes = self.notes[scope]
        notes.covers = {name: cover for name, cover in notes.covers.items() if name in rows}
        units: defaultdict[str, list[Unit]] = defaultdict(list)
        failed = []
        for row in rows.values():
            units[(unit := row.value).application].append(unit)
            if unit.workload_status.current == "error":
                failed.append(row)
        yield from self._name_relations(source, scope, failed)
        for row in list(source.rows("application", scope).values()):
            if not _is_from_status(row.value):
                yield row, self.derived(source, row.value, sorted(units[row.name], key=attrgetter("name")))

    def derived(self, source: SourceState, application: Application, units: list[Unit] | None = None) -> Application:
        """The application with all that follows from its units and its operator."""
        own = application.own_status
        assert own is not None
        units = _units_of(source, application) if units is None else units
        legacy = _is_legacy(source, units)
        status, before = own, application.status
        if own.current == "unset":
            found = derived_status(self._workloads(application, units), legacy=legacy)
            status = found or Status("unknown", since=own.since)
            if status.since is None and (status.current, status.message) == (before.current, before.message):
                status = before  # with the time that status told
        fields: dict[str, Any] = {"status": with_operator(status, application.operator_status, legacy=legacy)}
        if application.extras is None:
            fields |= {name: getattr(units[0], name) if units else None for name in ("base", "series")}
        return changed(application, fields)

    def _workloads(self, application: Application, units: list[Unit]) -> list[Status]:
        """What an application's status is derived from: a silent agent doesn't count, and a pod does."""
        covers, expects = self.notes[application.model_uuid].covers, application.pod_spec is not None
        return [
            with_pod(self.beneath(unit), unit.container_status, expects_workload=expects)
            if unit.container_status or (covers and unit.name in covers)
            else unit.workload_status
            for unit in units
        ]

    def _name_relations(
        self, source: SourceState, scope: str, failed: Iterable[Row | None]
    ) -> Iterator[tuple[Row, Any]]:
        relations: dict[Any, Relation] = {}
        for row in filter(None, failed):
            relations = relations or {each.value.id: each.value for each in source.rows("relation", scope).values()}
            sent = self.beneath(row.value)
            yield row, self.cover(with_failed_relation(row.value, relations), sent)

    def _forget(self, op: Remove) -> None:
        if op.kind == "model":
            self.notes.pop(op.scope, None)
        elif op.kind == "unit" and op.scope in self.notes:
            self.notes[op.scope].covers.pop(op.name, None)


def _is_from_status(entity: Any) -> bool:
    """Or from a program, which gives its entities as it wants them."""
    if type(entity) is Unit:
        return entity.leader is not None
    if type(entity) is Application:
        return entity.own_status is None
    return type(entity) is Machine and entity.dns_name is not None


def _units_of(source: SourceState, application: Application) -> list[Unit]:
    if (partition := source.tables["unit"].partitions.get(application.model_uuid)) is None:
        return []
    names = partition.members("application").get(application.name, ())
    return [partition.rows[name].value for name in sorted(names)]


def _is_legacy(source: SourceState, units: list[Unit]) -> bool:
    """The controller's release decides, not the model's. Where it is not told, only Juju 2 sends a series."""
    controller = source.rows("controller", "").get(CONTROLLER_NAME)
    version = controller and controller.value.version
    return version.startswith("2.") if version else bool(units and units[0].series)


def _hints_at_pods(old: Any, new: Any) -> bool:
    """A watcher doesn't tell their statuses, but does send the entity again when one changes."""
    if type(old) is Unit:
        return not old.machine_id and (old.container_status is not None or new is old)
    return type(old) is Application and old.scale is not None and (old.operator_status is not None or new == old)


def _outlives(pod: Status, sent: Status, *, silent: bool) -> bool:
    """Not if it was the charm's status, read ahead of the watcher; nor, if it never ran, once its agent speaks."""
    return sent.current != "error" and sent.since != pod.since and (silent or pod.current in ("waiting", "running"))


def _kept_of_application(old: Application, new: Application, kept: dict[str, Any]) -> dict[str, Any]:
    assert new.own_status is not None
    kept |= {"base": old.base, "series": old.series}
    if old.charm_url != new.charm_url:
        kept = {name: value for name, value in kept.items() if name not in _OF_CHARM}
    if old.operator_status and old.operator_status.since == new.own_status.since:
        kept.pop("operator_status", None)
    if old.status.current != "unset" and (new.own_status.current == "unset" or kept.get("operator_status")):
        kept["status"] = old.status  # until it is derived again, at the end of the batch
    return kept


def _kept_of_machine(old: Machine, new: Machine, kept: dict[str, Any]) -> dict[str, Any]:
    if old.addresses is not None and (old.addresses, old.instance_id) != (new.addresses, new.instance_id):
        kept = {name: value for name, value in kept.items() if name not in _OF_NETWORK}
    if old.agent_status.current == "down" and old.agent_status.since == new.agent_status.since:
        kept["agent_status"] = old.agent_status
    return kept
