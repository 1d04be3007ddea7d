"""How Juju's entities describe themselves to the cache: what fields can hold or leave unknown, indexes, redaction."""

import re
import typing
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import attrs
import msgspec

from cachewatch.base import suggest
from cachewatch.cache import FrozenDict, Hide, IndexFunction, Kind, Sampling, field_names, freeze, is_position

from . import model as entities, views
from ._display import COLUMNS, DISPLAYS
from ._joining import Joiner
from .model import NAMING, Config, ConfigChange, Packing

V = TypeVar("V")

WATCHED_KINDS = frozenset(name for name, _ in NAMING.values())
STATUS_KINDS = WATCHED_KINDS - {"charm", "branch", "annotation", "action", "block"}

_CONTROLLER_SECRET = re.compile(r"secret|password|token|private-key|static-(key|session)|caas-image-repo")
_LISTED_ADDRESSES = re.compile(r'"ip-addresses": ?\["([^]]*)"\]')

# From `core/status` of Juju 2.9 to 4.0. On Kubernetes, a container's "running" may stand in for a workload's status.
_WORKLOAD = ("active", "blocked", "maintenance", "waiting", "terminated", "unset", "running")
_STATUSES: dict[tuple[type, str], tuple[str, ...]] = {
    (entities.Model, "status"): ("available", "busy", "destroying", "suspended"),
    (entities.Application, "status"): _WORKLOAD,
    (entities.Application, "own_status"): _WORKLOAD,
    (entities.Application, "operator_status"): (*_WORKLOAD, "allocating"),
    (entities.RemoteApplication, "status"): _WORKLOAD,
    (entities.Unit, "workload_status"): _WORKLOAD,
    (entities.Unit, "container_status"): (*_WORKLOAD, "allocating"),
    (entities.Unit, "agent_status"): ("allocating", "executing", "idle", "rebooting", "failed", "lost"),
    (entities.Machine, "agent_status"): ("pending", "started", "stopped", "down"),
    (entities.Machine, "instance_status"): ("pending", "allocating", "running", "provisioning error", "stopped"),
    (entities.Machine, "modification_status"): ("idle", "applied"),
    (entities.Relation, "status"): ("joining", "joined", "broken", "suspending", "suspended"),
}
_ACTION_STATUSES = ("pending", "running", "completed", "failed", "cancelled", "aborting", "aborted", "error")
_LIVES = ("alive", "dying", "dead")

#: The fields in which None says that there is none. In every other, it says that the source did not tell.
_NONE_IS_NONE: dict[type, Iterable[str]] = {
    entities.Constraints: field_names(entities.Constraints),
    entities.Hardware: field_names(entities.Hardware),
    entities.ConfigChange: ("old", "new"),
    entities.Status: ("since",),
    entities.Machine: ("hardware_characteristics",),
    entities.Charm: ("profile",),
    entities.Branch: ("created", "completed", "completed_by"),
    entities.Action: ("enqueued", "started", "completed", "parameters", "results"),
}

#: Watchers don't tell these, or not as `juju status` shows them.
_FROM_STATUS = {
    entities.Model: "extras",
    entities.Unit: "agent_status workload_status container_status leader provider_id private_address port_ranges",
    entities.Application: "status operator_status scale workload_version charm_channel can_upgrade_to base series"
    " subordinate_to public_address extras",
    entities.Machine: "agent_status modification_status dns_name ip_addresses extras",
    entities.Relation: "status",
}
_STATUS_IS_OFF = (
    "the wait could not check pods, operators, lost agents or leaders, as status is not read on request "
    '(status_interval is "off", or this is a recording or follows an older cachewatch)'
)


def _sampling_of(cls: type) -> Sampling | None:
    fields = frozenset(_FROM_STATUS.get(cls, "").split())
    return Sampling(fields, "controller", "the status", _STATUS_IS_OFF) if fields else None


def _check_word(cls: type, path: tuple[str, ...], text: str | None) -> str | None:
    """Say why a status or a life is never this text."""
    if path[1:] == ("current",) and (cls, path[0]) in _STATUSES:
        words = (*_STATUSES[cls, path[0]], "error", "unknown")
    else:
        words = (
            _LIVES if path == ("life",) else _ACTION_STATUSES if (cls, path) == (entities.Action, ("status",)) else ()
        )
    if not words or text is None or text in (*words, "", "null"):
        return None
    return f"{'.'.join(path)} is never {text!r:.80}{suggest(text.lower(), words) or '; it is ' + ', '.join(words)}"


def _untold_field(value: object, path: tuple[str, ...]) -> str | None:
    """The first field along the path that the source did not tell."""
    if not path:
        return None
    if isinstance(value, tuple):  # a filter reads as a position too, so every item counts
        rest = path[1:] if is_position(path[0]) else path
        return next(filter(None, (_untold_field(item, rest) for item in value)), None)
    if path[0] not in field_names(type(value)):
        return None
    if (part := getattr(value, path[0])) is None:
        return None if path[0] in _NONE_IS_NONE.get(type(value), ()) else path[0]
    if isinstance(value, entities.Model) and path[0] == "user_permissions":
        return None if entities.tells_of_user(value, *path[1:2]) else "the rest of user_permissions"
    return _untold_field(part, path[1:])


def _hidden(config: Config | None, hide: Hide) -> Config | None:
    return config and FrozenDict({key: hide(key, value) for key, value in config.items()})


def _decode_map(hint: Any, data: Any) -> Any:
    return FrozenDict(msgspec.convert(data, dict[typing.get_args(hint)], dec_hook=_decode_map))  # type: ignore[misc]


class JujuKind(Kind[V]):
    trusted = True
    origin = "juju"
    noise = ("status.since", "*_status.since", "endpoints:order")
    item_keys = ("name", "application_name", "key", "value", "from_port", "number", "id")

    def __init__(
        self, cls: type[V], packing: Packing, indexes: Mapping[str, str | IndexFunction[V]] | None = None
    ) -> None:
        name = NAMING[cls][0] if cls in NAMING else "controller"
        parent = None if name in ("controller", "model") else "model"
        plural = "branches" if name == "branch" else f"{name}s"
        super().__init__(name, cls, indexes=indexes, parent=parent, aliases=[plural])
        self.columns = COLUMNS[name]
        self.__display__ = DISPLAYS[name]
        self.__sampling__ = _sampling_of(cls)
        self._packing = packing

    def merge(self, old: V, new: V) -> V:
        return new if self.__deriver__ is None else self.__deriver__.merge(old, new)

    @cached_property
    def _functions(self) -> tuple[Any, Any]:
        return self._packing.functions(self.cls)

    def pack(self, value: V) -> Any:
        return self._functions[0](value)

    def unpack(self, data: Any) -> V:
        self._packing.pool.trim()
        value: V = self._functions[1](data)
        return value

    def check_path(self, path: tuple[str, ...], text: str | None = None) -> str | None:
        return super().check_path(path, text) or _check_word(self.cls, path, text)

    def unknown_field(self, value: V, path: tuple[str, ...]) -> str | None:
        field = _untold_field(value, path)
        return field and f"{field} is not known: Juju does not report it in this mode or release"

    def to_json(self, value: V) -> bytes:
        return msgspec.json.encode(value, enc_hook=str)

    def decode(self, data: Any) -> V:
        value: V = freeze(msgspec.convert(data, self.cls, dec_hook=_decode_map))
        return value


class ControllerKind(JujuKind[entities.Controller]):
    def redact(self, value: entities.Controller, hide: Hide) -> entities.Controller:
        def hide_secrets(key: str, setting: Any) -> Any:
            return hide(key, setting) if _CONTROLLER_SECRET.search(key) else setting

        return attrs.evolve(value, config=_hidden(value.config, hide_secrets))


class ConfiguredKind(JujuKind[Any]):
    #: The fields that are maps of users' values.
    _secret_fields: tuple[str, ...] = ("config",)

    def redact(self, value: Any, hide: Hide) -> Any:
        hidden = {name: _hidden(config, hide) for name in self._secret_fields if (config := getattr(value, name))}
        return attrs.evolve(value, **hidden) if hidden else value


class ModelKind(ConfiguredKind):
    owns_scope = True

    def scope_name(self, value: entities.Model) -> str:
        return f"{value.owner}/{value.name}" if value.owner else value.name

    def metrics(self, reader: Any) -> Iterable[Any]:
        return views.collect_metrics(reader)


class ApplicationKind(ConfiguredKind):
    _secret_fields = ("config", "charm_defaults", "pod_spec")


class ActionKind(ConfiguredKind):
    _secret_fields = ("parameters", "results")  # charms take and hand out passwords through actions


class BranchKind(JujuKind[entities.Branch]):
    def redact(self, value: entities.Branch, hide: Hide) -> entities.Branch:
        def hidden(change: ConfigChange) -> ConfigChange:
            old, new = (None if each is None else hide(change.key, each) for each in (change.old, change.new))
            return attrs.evolve(change, old=old, new=new)

        changes = {application: tuple(map(hidden, changed)) for application, changed in value.charm_config.items()}
        return attrs.evolve(value, charm_config=FrozenDict(changes))


class RelationKind(JujuKind[entities.Relation]):
    def identity(self, value: entities.Relation) -> Hashable:
        return value.id


class UnitKind(JujuKind[entities.Unit]):
    def __addresses__(self, value: entities.Unit) -> Iterable[str]:
        return () if value.principal else filter(None, (value.public_address, value.private_address))

    def __search_text__(self, unit: entities.Unit) -> str:
        workload, agent = unit.workload_status, unit.agent_status
        return (
            f"{workload.current} {workload.message or ''} {agent.current} {agent.message or ''} {unit.life or ''} "
            f"{unit.public_address or ''} {unit.private_address or ''} {unit.provider_id or ''}"
        )


class MachineKind(ConfiguredKind):
    def __addresses__(self, value: entities.Machine) -> Iterable[str]:
        reported = [address.value for address in value.addresses or ()]
        # Only status has those of a machine's other interfaces.
        others = _LISTED_ADDRESSES.findall(value.extras) if value.extras else ()
        names = value.dns_name, value.hostname, *reported, *(value.ip_addresses or ())
        return filter(None, [*names, *(each for listed in others for each in listed.split('","'))])

    def __search_text__(self, machine: entities.Machine) -> str:
        statuses = filter(None, (machine.agent_status, machine.instance_status, machine.modification_status))
        zone = machine.hardware_characteristics.availability_zone if machine.hardware_characteristics else None
        facts = machine.life, machine.instance_id, machine.base, machine.series, zone
        said = [f"{status.current} {status.message or ''}" for status in statuses]
        return " ".join([*said, *filter(None, facts), *self.__addresses__(machine)])


def _by_status(*fields: str) -> dict[str, str]:
    return {field: f"{field}.current" for field in fields}


def _related_applications(relation: entities.Relation) -> list[str]:
    return [end.application_name for end in relation.endpoints]


def make_kinds(joiner: Joiner | None = None) -> tuple[Kind[Any], ...]:
    """Return every Juju kind, for one source: they hold its pool. Later ones are swept first.

    A source of deltas gives a `joiner`. A replica has none, as it holds what it is sent.
    """
    packing = Packing()
    placement = {"application": "application", "machine": "machine_id", "principal": "principal"}
    kinds: tuple[JujuKind[Any], ...] = (
        ControllerKind(entities.Controller, packing),
        ModelKind(entities.Model, packing),
        ConfiguredKind(entities.Charm, packing),
        ApplicationKind(entities.Application, packing, _by_status("status")),
        JujuKind(entities.RemoteApplication, packing),
        JujuKind(entities.Offer, packing),
        MachineKind(entities.Machine, packing, _by_status("agent_status", "instance_status")),
        UnitKind(entities.Unit, packing, placement | _by_status("workload_status", "agent_status")),
        RelationKind(entities.Relation, packing, {"application": _related_applications}),
        BranchKind(entities.Branch, packing, {"name": "name"}),
        JujuKind(entities.Annotation, packing),
        ActionKind(entities.Action, packing),
        JujuKind(entities.Block, packing),
    )
    for kind in kinds:
        kind.__deriver__ = joiner
    return kinds
