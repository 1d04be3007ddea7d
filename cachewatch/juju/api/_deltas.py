"""From a stream of deltas to entities and the cache's ops. No I/O."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import msgspec

from cachewatch.cache import Bad, FrozenDict, Ignored, Op, Put, Remove
from cachewatch.juju import model as entities
from cachewatch.juju.model import EMPTY, UNKNOWN, Status, ValuePool, draft_of, finish, frozen_config

from . import _wire as wire
from ._socket import Item
from ._wire import KINDS, decode_change

T = TypeVar("T")

_StatusDraft, _AddressDraft = draft_of(Status), draft_of(entities.Address)
_UnitDraft, _MachineDraft = draft_of(entities.Unit), draft_of(entities.Machine)
_RelationDraft, _EndpointDraft = draft_of(entities.Relation), draft_of(entities.Endpoint)
_redraft_application = entities.redrafter_of(entities.Application)
_BLANK_APPLICATION = entities.Application(model_uuid="", name="")
_decode_ports = msgspec.json.Decoder(tuple[entities.Port, ...] | None).decode
_decode_port_ranges = msgspec.json.Decoder(list[wire.PortRange] | None).decode
_decode_map = msgspec.json.Decoder(dict[str, Any] | None).decode

# A late delta follows its model's removal closely, so only the latest removals need remembering.
MAX_TOMBSTONES = 4096
_LATE = Ignored("changes to a removed model")
_decode_parts = msgspec.json.Decoder(tuple[str, str, msgspec.Raw]).decode
_KEY = re.compile(
    rb'\s*\[\s*"(\w+)"\s*,\s*"\w+"\s*,\s*\{\s*"model-uuid"\s*:\s*"([\w-]+)"(?:\s*,\s*"([\w-]+)"\s*:\s*"([\w/:@. -]+)")?'
)


def _flat_decoder(cls: type[T]) -> Callable[[bytes], T | None]:
    """For a value whose fields are the wire's keys in snake case."""

    def decode(text: bytes) -> T | None:
        fields = _decode_map(text)
        return None if fields is None else msgspec.convert({k.replace("-", "_"): v for k, v in fields.items()}, cls)

    return decode


decode_constraints, _hardware = _flat_decoder(entities.Constraints), _flat_decoder(entities.Hardware)
_sla, _charm_relation = _flat_decoder(entities.Sla), _flat_decoder(entities.CharmRelation)


def _ports(text: bytes) -> tuple[entities.Port, ...]:
    return _decode_ports(text) or ()


def _port_ranges(ranges: list[wire.PortRange] | None) -> tuple[entities.PortRange, ...]:
    return tuple(entities.PortRange(each.from_port, each.to_port, each.protocol) for each in ranges or ())


def _decoded_port_ranges(text: bytes) -> tuple[entities.PortRange, ...]:
    return _port_ranges(_decode_port_ranges(text))


def _optional_map(found: dict[str, Any] | None) -> entities.Config | None:
    return None if found is None else frozen_config(found)


def _base_of(series: str | None) -> str | None:
    return entities.base_of(series) if series else None


def _if_set(time: datetime | None) -> datetime | None:
    return None if time is None or time.year == 1 else time


def _status(found: wire.Status | None, pool: ValuePool) -> Status:
    if found is None:
        return UNKNOWN
    share = pool.intern
    status = _StatusDraft()
    status.current = share(text := found.current, text)
    status.message = (text := found.message) and share(text, text)
    status.version = (text := found.version) and share(text, text)
    status.since = found.since
    status.data = pool.config(found.data) if found.data is not wire.ABSENT else EMPTY
    return finish(status, Status)


def _unit(found: wire.Unit, pool: ValuePool) -> Put:
    share = pool.intern
    text: str | None
    unit = _UnitDraft()
    unit.model_uuid = scope = share(text := found.model_uuid, text)
    unit.name = name = found.name
    unit.application = share(text := found.application or name.partition("/")[0], text)
    unit.workload_status = _status(found.workload_status, pool)
    unit.agent_status = _status(found.agent_status, pool)
    unit.life = (text := found.life) and share(text, text)
    unit.charm_url = share(text, text) if (text := found.charm_url) else None  # empty until its agent has one
    unit.base = (text := found.base or _base_of(found.series)) and share(text, text)
    unit.series = (text := found.series) and share(text, text)
    unit.machine_id = (text := found.machine_id) and share(text, text)
    unit.principal = (text := found.principal) and share(text, text)
    unit.subordinate = found.subordinate
    unit.public_address = text = (text := found.public_address) and share(text, text)
    unit.private_address = text if found.private_address == text else found.private_address
    key = hash(b" ".join((found.port_ranges, found.ports)))
    unit.port_ranges, unit.ports = pool.values.get(key) or pool.keep(
        key, (pool.decoded(_decoded_port_ranges, found.port_ranges), pool.decoded(_ports, found.ports))
    )
    unit.leader = unit.workload_version = unit.provider_id = None
    unit.container_status = found.container_status and _status(found.container_status, pool)
    if unit.container_status:
        unit.workload_status = entities.with_pod(unit.workload_status, unit.container_status)
    unit.annotations = None if found.annotations is None else FrozenDict(found.annotations)
    unit.open_port_ranges_by_endpoint = None
    if (by_endpoint := found.open_port_ranges_by_endpoint) is not None:
        unit.open_port_ranges_by_endpoint = FrozenDict({end: _port_ranges(each) for end, each in by_endpoint.items()})
    return Put("unit", name, finish(unit, entities.Unit), scope)


def _loopback(fields: tuple[str, ...]) -> entities.Address:
    return entities.Address(*fields)


def _address(found: wire.Address, pool: ValuePool) -> entities.Address:
    if found.scope == "local-machine":  # the same on every machine
        return pool.made(_loopback, msgspec.structs.astuple(found))
    share = pool.intern
    address = _AddressDraft()
    address.value = share(text := found.value, text)
    address.type = share(text := found.type, text)
    address.scope = share(text := found.scope, text)
    address.space_name = (text := found.space_name) and share(text, text)
    address.space_id = (text := found.space_id) and share(text, text)
    return finish(address, entities.Address)


def _machine(found: wire.Machine, pool: ValuePool) -> Put:
    share = pool.intern
    value: Any
    machine = _MachineDraft()
    machine.model_uuid = scope = share(value := found.model_uuid, value)
    machine.id = name = share(value := found.id, value)
    machine.agent_status = _status(found.agent_status, pool)
    machine.instance_status = _status(found.instance_status, pool)
    machine.life = (value := found.life) and share(value, value)
    machine.instance_id = value = found.instance_id
    machine.hostname = value if found.hostname == value else found.hostname
    machine.base = (value := found.base or _base_of(found.series)) and share(value, value)
    machine.series = (value := found.series) and share(value, value)
    machine.container_type = (value := found.container_type) and share(value, value)
    lists = (found.supported_containers or (), found.charm_profiles or (), found.jobs)
    machine.supported_containers, machine.charm_profiles, machine.jobs = pool.share(lists)
    machine.supported_containers_known = found.supported_containers_known
    machine.hardware_characteristics = pool.decoded(_hardware, found.hardware_characteristics)
    machine.addresses = tuple([_address(address, pool) for address in found.addresses or ()])
    machine.has_vote = found.has_vote
    machine.wants_vote = found.wants_vote
    machine.config = pool.config(found.config) if found.config else None
    machine.dns_name = machine.ip_addresses = machine.constraints = machine.modification_status = machine.extras = None
    machine.is_manual = found.is_manual
    machine.annotations = None if found.annotations is None else FrozenDict(found.annotations)
    return Put("machine", name, finish(machine, entities.Machine), scope)


def _put(cls: type, found: wire.InModel, pool: ValuePool, shared: str = "", **converted: Any) -> Put:
    """For the rarer kinds. Fields are the wire's own, but for those `converted`; those named in `shared` are pooled."""
    fields = msgspec.structs.asdict(found) | converted
    for name in ("model_uuid", *shared.split()):
        fields[name] = pool.share(fields[name])
    kind, name_field = entities.NAMING[cls]
    return Put(kind, fields[name_field], cls(**fields), fields["model_uuid"])


def _model(found: wire.Model, pool: ValuePool) -> Put:
    config = pool.config(found.config)
    provider, version = config.get("type"), config.get("agent-version")
    return _put(
        entities.Model,
        found,
        pool,
        shared="owner life type cloud cloud_region version controller_uuid",
        status=_status(found.status, pool),
        type=found.type or ("caas" if provider == "kubernetes" else "iaas" if provider else None),
        version=found.version or (version if isinstance(version, str) else None),
        config=config,
        constraints=pool.decoded(decode_constraints, found.constraints),
        sla=pool.decoded(_sla, found.sla),
        user_permissions=_optional_map(found.user_permissions),
        annotations=_optional_map(found.annotations),
    )


def _application(found: wire.Application, pool: ValuePool) -> Put:
    share = pool.share
    application = _redraft_application(_BLANK_APPLICATION)
    application.model_uuid = scope = share(found.model_uuid)
    application.name = name = share(found.name)
    application.charm_url = share(found.charm_url)
    application.life = share(found.life)
    if found.charm_url:
        application.charm_name, application.charm_revision = pool.made(entities.parse_charm_url, found.charm_url)
    application.own_status = own = _status(found.status, pool)
    application.status = Status("unknown", since=own.since) if own.current == "unset" else own
    application.exposed = found.exposed
    application.subordinate = found.subordinate
    # A controller that has restarted sends none until the version next changes.
    application.workload_version = share(found.workload_version or None)
    application.owner_tag = found.owner_tag
    application.min_units = found.min_units
    application.constraints = pool.decoded(decode_constraints, found.constraints)
    application.config = pool.config(found.config)
    application.operator_status = found.operator_status and _status(found.operator_status, pool)
    application.pod_spec = _optional_map(found.pod_spec)
    application.annotations = _optional_map(found.annotations)
    return Put("application", name, finish(application, entities.Application), scope)


def _endpoint(found: wire.Endpoint, pool: ValuePool) -> entities.Endpoint:
    endpoint = _EndpointDraft()
    endpoint.application_name = pool.share(found.application_name)
    endpoint.relation = pool.decoded(_charm_relation, found.relation) or entities.CharmRelation(None)
    return finish(endpoint, entities.Endpoint)


def _relation(found: wire.Relation, pool: ValuePool) -> Put:
    relation = _RelationDraft()
    relation.model_uuid = scope = pool.share(found.model_uuid)
    relation.key = key = pool.share(found.key)
    relation.id, relation.status = found.id, None
    relation.endpoints = tuple([_endpoint(end, pool) for end in found.endpoints or ()])
    return Put("relation", key, finish(relation, entities.Relation), scope)


def _charm(found: wire.Charm, pool: ValuePool) -> Put:
    lxd, config = found.profile, pool.config(found.config)
    profile = lxd and entities.LxdProfile(frozen_config(lxd.config), lxd.description, frozen_config(lxd.devices))
    return _put(entities.Charm, found, pool, "charm_url charm_version life", config=config, profile=profile)


def _branch(found: wire.Branch, pool: ValuePool) -> Put | Remove:
    if found.completed > 0:
        return Remove("branch", found.id, found.model_uuid)
    changes = {
        application: tuple(
            entities.ConfigChange(each.type, each.key, entities.frozen_json(each.old), entities.frozen_json(each.new))
            for each in changed or ()
        )
        for application, changed in (found.charm_config or {}).items()
    }
    return _put(
        entities.Branch,
        found,
        pool,
        assigned_units=FrozenDict({name: units or () for name, units in (found.assigned_units or {}).items()}),
        charm_config=FrozenDict(changes),
        created=datetime.fromtimestamp(found.created, UTC) if found.created else None,
        completed=None,
    )


def _action(found: wire.Action, pool: ValuePool) -> Put:
    times = {name: _if_set(getattr(found, name)) for name in ("enqueued", "started", "completed")}
    maps = {"parameters": _optional_map(found.parameters), "results": _optional_map(found.results)}
    return _put(entities.Action, found, pool, "receiver name status message", **times, **maps)


def _annotation(found: wire.Annotation, pool: ValuePool) -> Put:
    return _put(entities.Annotation, found, pool, annotations=frozen_config(found.annotations))


def _remote_application(found: wire.RemoteApplication, pool: ValuePool) -> Put:
    return _put(entities.RemoteApplication, found, pool, status=_status(found.status, pool))


BUILDERS: dict[type, Callable[[Any, ValuePool], Put | Remove]] = {
    wire.Unit: _unit,
    wire.Machine: _machine,
    wire.Model: _model,
    wire.Application: _application,
    wire.Relation: _relation,
    wire.Charm: _charm,
    wire.Branch: _branch,
    wire.Annotation: _annotation,
    wire.Action: _action,
    wire.Block: partial(_put, entities.Block),
    wire.Offer: partial(_put, entities.Offer),
    wire.RemoteApplication: _remote_application,
}


def digest(item: Item) -> int:
    # The cheapest way from a buffer to something hashable. An int of 60 bits is a third smaller than one of 64.
    return hash(b"" + item) & (2**60 - 1)


class DeltaTranslator:
    """One for each feed.

    A removed model leaves a tombstone that later changes bounce off. The model may really return, after a migration.
    A feed that can ask again passes `on_return`, and takes a new snapshot when that is called. For any other, the
    model is back once it arrives alive with a status newer than the one it was removed with.
    """

    def __init__(
        self,
        pool: ValuePool,
        on_return: Callable[[str], None] | None = None,
        amend_model: Callable[[entities.Model], entities.Model] = lambda model: model,
    ) -> None:
        self._amend_model = amend_model
        self._pool = pool
        self._on_return = on_return
        self._tombstones: dict[str, datetime | None] = {}
        self.reading_state = False
        """Set while the deltas are the upstream's present state rather than its history."""

    def forget_removals(self) -> None:
        self._tombstones.clear()

    def translate(self, item: Item) -> Op:
        self._pool.trim(self.reading_state)
        try:
            body = decode_change(item).body
            op = BUILDERS[type(body)](body, self._pool)
        except (ValueError, RecursionError, OverflowError, OSError) as error:
            return self._translate_other(item, entities.reason_of(error))
        if op.kind == "model" and isinstance(op, Put):
            op = Put("model", op.name, self._amend_model(op.value), op.scope)
        return self.screen(op) if op.scope in self._tombstones else op

    def screen(self, op: Put | Remove, since: datetime | None = None) -> Op:
        """Apply the tombstones to an op. `since` is that of a removed model's last status."""
        if isinstance(op, Remove):
            if op.kind == "model":
                self._tombstones[op.scope] = since
                if len(self._tombstones) > MAX_TOMBSTONES:
                    del self._tombstones[next(iter(self._tombstones))]
            return op
        if op.scope in self._tombstones:
            if not (self.reading_state or (op.kind == "model" and self._has_returned(op.value))):
                return _LATE
            del self._tombstones[op.scope]
        return op

    def _has_returned(self, model: entities.Model) -> bool:
        if model.life not in ("alive", None):
            return False
        if self._on_return is not None:
            self._on_return(model.name)
            return False
        removed_at, since = self._tombstones[model.model_uuid], model.status.since
        return since is not None and removed_at is not None and since > removed_at

    def _translate_other(self, item: Item, reason: str) -> Op:
        """Whatever is not a well-formed change: a removal, an unknown kind or a bad item."""
        try:
            tag, verb, body = _decode_parts(item)
        except (ValueError, RecursionError) as error:
            shape = isinstance(error, msgspec.ValidationError)
            return _guess_key(item, "expected [kind, verb, entity]" if shape else reason)
        if tag not in KINDS:
            return Ignored(f"deltas of kind {tag[:80]!r}")
        _, kind, name_key = KINDS[tag]
        fields = _lenient(body, dict[str, msgspec.Raw]) or {}
        scope, name = (_lenient(fields.get(key), str) or None for key in ("model-uuid", name_key))
        if verb == "remove" and scope and (name or kind == "model"):
            status = _lenient(fields.get("status"), wire.Status) if kind == "model" else None
            return self.screen(Remove(kind, name or "", scope), status and status.since)
        if scope in self._tombstones and not self.reading_state:
            return _LATE
        if verb == "remove":
            reason = f"a removal needs `model-uuid` and `{name_key}`"
        elif verb != "change":
            reason = f'expected "change" or "remove", got {verb!r:.40}'
        return Bad(reason.replace("$[2]", "$"), kind, name, scope)


def _lenient(raw: msgspec.Raw | None, shape: Any) -> Any:
    try:
        return raw and msgspec.json.decode(raw, type=shape)
    except (ValueError, RecursionError):
        return None


def _guess_key(item: Item, reason: str) -> Bad:
    """Read the key off the start of an item that is not JSON all through. Juju writes it first."""
    found = _KEY.match(bytes(item))
    known = found and KINDS.get(found[1].decode())
    if not found or not known:
        return Bad(reason)
    name = found[4].decode() if found[3] == known[2].encode() else None
    return Bad(reason, known[1], name, found[2].decode())
