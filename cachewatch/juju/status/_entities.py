"""Turns each part of a status into an entity. What status does not tell stays None."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import msgspec

from cachewatch.cache import FrozenDict
from cachewatch.juju import model as entities
from cachewatch.juju.api import Wire
from cachewatch.juju.model import (
    CharmRelation,
    Endpoint,
    ModelRef,
    Relation,
    Sla,
    Status,
    ValuePool,
    base_of,
    draft_of,
    finish,
)

from . import _wire as wire
from ._wire import Related, RelatedByEndpoint, parse_time

_StatusDraft, _UnitDraft = draft_of(Status), draft_of(entities.Unit)
_NO_STATUS = wire.Status()
_redraft_application = entities.redrafter_of(entities.Application)
_BLANK_APPLICATION = entities.Application(model_uuid="", name="")
_Halves = dict[str, Related]  # by endpoint
#: What only status tells: `modification_status`, `constraints`, `dns_name`, `ip_addresses` and `extras`.
MachineDetails = tuple[Status | None, entities.Constraints, str, tuple[str, ...], str]


class _MachineExtras(Wire, omit_defaults=True):
    display_name: str = ""
    network_interfaces: dict[str, wire.NetworkInterface] | None = None
    constraints: str = ""
    controller_cluster_role: str | None = None
    controller_member_status: str = ""
    ha_primary: bool | None = None
    lxd_profiles: dict[str, wire.LxdProfile] | None = None


class CharmFacts(NamedTuple):
    """What status tells of an application, and a watcher of each of its units."""

    charm_url: str | None = None
    base: str | None = None
    series: str | None = None


def error_in(found: wire.Fallible) -> str | None:
    error = found.status_error or found.err
    if error is None:
        return None
    return str((isinstance(error, dict) and error.get("message")) or error or "no reason given")[:500]


def _endpoints(found: list[wire.RemoteEndpoint] | dict[str, wire.RemoteEndpoint] | None) -> dict[str, object]:
    named = found if isinstance(found, dict) else {end.name: end for end in found or ()}
    return {name: {"interface": end.interface, "role": end.role} for name, end in named.items()}


@attrs.frozen
class Builder:
    """With `live`, a status that Juju could not read raises `ValueError`, so that the last good value stays."""

    pool: ValuePool
    ref: ModelRef
    is_kubernetes: bool
    live: bool

    def status(self, found: wire.Status | None) -> Status:
        found = found or _NO_STATUS
        if (found.err is not None or found.status_error) and (error := error_in(found)):
            return self.failed(error)
        share = self.pool.intern
        status = _StatusDraft()
        status.current = share(text := found.status or found.current or "unknown", text)
        status.message = share(text := found.info or found.message, text)
        status.version = share(text := found.version, text)
        status.since = parse_time(found.since) if found.since else None
        # Juju filters what it passes on, so nothing here does not mean that there is none.
        status.data = self.pool.config(found.data) or None if len(found.data) > len(b"null") else None
        if found.reason:
            status.data = FrozenDict({"reason": found.reason})
        return finish(status, Status)

    def extras(self, **keys: object) -> str:
        """Under the names that the command prints."""
        kept = {key.replace("_", "-"): value for key, value in keys.items() if value or value is False}
        return self.pool.share(msgspec.json.encode(kept).decode())

    def failed(self, error: str) -> Status:
        if self.live:
            raise ValueError(f"Juju could not read it: {error}")
        return Status("unknown", error, data=None)

    def model(self, found: wire.Model) -> entities.Model:
        return entities.Model(
            model_uuid=self.ref.uuid,
            name=self.ref.name,
            owner=self.ref.owner,
            life=self.ref.life,
            controller_uuid=self.ref.controller_uuid,
            is_controller=self.ref.is_controller,
            status=self.status(found.model_status),
            type=found.type,
            cloud=found.cloud_tag.removeprefix("cloud-") if found.cloud_tag else found.cloud,
            cloud_region=found.region,
            version=found.version,
            sla=Sla(found.sla) if found.sla else None,
            extras=self.extras(
                controller=found.controller, upgrade_available=found.available_version or found.upgrade_available
            ),
        )

    def machine(self, name: str, found: wire.Machine) -> entities.Machine:
        share = self.pool.share
        if error := error_in(found):
            status = self.failed(error)
            return entities.Machine(
                model_uuid=self.ref.uuid,
                id=name,
                agent_status=status,
                instance_status=status,
                extras=self.extras(status_error=error),
            )
        agent = found.agent_status or found.juju_status or _NO_STATUS
        modification, constraints, dns_name, ip_addresses, extras = self.machine_details(found)
        return entities.Machine(
            model_uuid=self.ref.uuid,
            id=share(name),
            agent_status=self.status(agent),
            instance_status=self.status(found.instance_status or found.machine_status),
            life=share(agent.life or "alive"),
            instance_id="" if found.instance_id == "pending" else found.instance_id,
            hostname=found.hostname,
            base=self._base(found),
            series=share(found.series or None),
            container_type=share(name.split("/")[-2] if "/" in name else ""),
            hardware_characteristics=self.pool.made(wire.parse_hardware, found.hardware) if found.hardware else None,
            jobs=share(found.jobs),
            has_vote=found.has_vote,
            wants_vote=found.wants_vote,
            modification_status=modification,
            constraints=constraints,
            dns_name=dns_name,
            ip_addresses=ip_addresses,
            extras=extras,
        )

    def machine_details(self, found: wire.Machine) -> MachineDetails:
        modification = found.modification_status or _NO_STATUS  # Juju 4 sends an empty one
        extras = _MachineExtras(
            found.display_name,
            found.network_interfaces or None,
            found.constraints,
            found.cluster_role or found.controller_cluster_role or None,
            found.controller_member_status,
            found.primary_controller_machine if found.ha_primary is None else found.ha_primary,
            found.lxd_profiles or None,
        )
        return (
            self.status(modification) if modification.status or modification.current else None,
            self.pool.made(wire.parse_constraints, found.constraints),
            found.dns_name,
            found.ip_addresses or (),
            self.pool.intern(text := msgspec.json.encode(extras).decode(), text),
        )

    def application(self, name: str, found: wire.Application) -> entities.Application:
        share = self.pool.share
        if error := error_in(found):
            return entities.Application(
                model_uuid=self.ref.uuid, name=name, status=self.failed(error), extras=self.extras(status_error=error)
            )
        url = self._charm_url(found.charm)
        charm_name, revision = self.pool.made(entities.parse_charm_url, url) if url else (found.charm or None, None)
        application = _redraft_application(_BLANK_APPLICATION)
        application.model_uuid = self.ref.uuid
        application.name = share(name)
        application.charm_url = url
        application.charm_name = share(found.charm_name or charm_name)
        application.charm_revision = revision if found.charm_rev is None else found.charm_rev
        application.charm_channel = share(found.charm_channel)
        application.can_upgrade_to = share(found.can_upgrade_to)
        application.life = share(found.life or "alive")
        application.status = self.status(found.status or found.application_status)
        application.exposed = found.exposed
        # Without units or principals, nothing in a status tells.
        application.subordinate = True if found.subordinate_to else False if found.units else None
        application.subordinate_to = share(found.subordinate_to or ())
        application.workload_version = share(found.workload_version or found.version)
        application.base = self._base(found)
        application.series = share(found.series or None)
        application.scale = found.scale or found.api_scale if self.is_kubernetes else None
        application.public_address = found.public_address or found.address
        application.extras = self.extras(
            os=found.os,
            charm_origin=found.charm_origin,
            charm_version=found.charm_version,
            charm_profile=found.charm_profile,
            provider_id=found.provider_id,
            # Only the command prints an origin. Its lists say more than the relations that are joined from them.
            relations=wire.STRICT.or_none(RelatedByEndpoint, found.relations) if found.charm_origin else None,
            endpoint_bindings=found.endpoint_bindings,
        )
        return finish(application, entities.Application)

    def unit(self, name: str, found: wire.Unit, facts: CharmFacts, principal: str, machine_id: str) -> entities.Unit:
        share = self.pool.share
        application = share(name.partition("/")[0])
        if error := error_in(found):
            status = self.failed(error)
            return entities.Unit(
                model_uuid=self.ref.uuid,
                name=name,
                application=application,
                workload_status=status,
                agent_status=status,
                principal=principal,
                subordinate=bool(principal),
            )
        agent = found.agent_status or found.juju_status or _NO_STATUS
        own_charm = found.charm or found.upgrading_from
        unit = _UnitDraft()
        unit.model_uuid = self.ref.uuid
        unit.name = name
        unit.application = application
        unit.workload_status = self.status(found.workload_status)
        unit.agent_status = self.status(agent)
        unit.life = share(agent.life or "alive")
        unit.charm_url = self._charm_url(own_charm) if own_charm else facts.charm_url
        # Juju 2.9 shows "kubernetes" in place of what a pod runs on.
        unit.base, unit.series = (None, None) if facts.series == "kubernetes" else (facts.base, facts.series)
        unit.machine_id = share(machine_id)
        unit.principal = principal
        unit.subordinate = bool(principal)
        unit.public_address = share(found.public_address)
        unit.private_address = found.address or "" if self.is_kubernetes else None
        unit.port_ranges, unit.ports = self.pool.made(wire.parse_ports, found.opened_ports or found.open_ports or ())
        unit.leader = found.leader
        unit.workload_version = share(found.workload_version)
        unit.provider_id = found.provider_id
        unit.container_status = unit.open_port_ranges_by_endpoint = unit.annotations = None
        return finish(unit, entities.Unit)

    def relation(self, found: wire.Relation) -> entities.Relation:
        # In the order of the key: status lists them in no fixed one.
        first = found.key.partition(" ")[0]
        ends = sorted(found.endpoints or (), key=lambda end: f"{end.application}:{end.name}" != first)
        return entities.Relation(
            model_uuid=self.ref.uuid,
            key=found.key,
            id=found.id,
            endpoints=tuple(self.endpoint(end.application, end.name, end.role, found) for end in ends),
            status=self.status(found.status) if found.status else None,
        )

    def endpoint(
        self, application: str, name: str | None, role: str | None, link: wire.Relation | wire.Related
    ) -> Endpoint:
        share = self.pool.share
        return Endpoint(share(application), share(CharmRelation(name, role, link.interface, link.scope)))

    def remote_application(self, name: str, found: wire.RemoteApplication) -> entities.RemoteApplication:
        if error := error_in(found):
            return entities.RemoteApplication(
                model_uuid=self.ref.uuid, name=name, status=self.failed(error), extras=self.extras(status_error=error)
            )
        return entities.RemoteApplication(
            model_uuid=self.ref.uuid,
            name=name,
            offer_url=found.offer_url or found.url,
            life=found.life or "alive",
            status=self.status(found.status or found.application_status),
            extras=self.extras(endpoints=_endpoints(found.endpoints), relations=found.relations if found.url else None),
        )

    def offer(self, name: str, found: wire.Offer) -> entities.Offer:
        if error := error_in(found):
            self.failed(error)
            return entities.Offer(model_uuid=self.ref.uuid, offer_name=name, extras=self.extras(status_error=error))
        return entities.Offer(
            model_uuid=self.ref.uuid,
            offer_name=name,
            application_name=found.application_name or found.application,
            charm_name=entities.parse_charm_url(found.charm)[0] or None,
            total_connected_count=found.total_connected_count,
            active_connected_count=found.active_connected_count,
            extras=self.extras(charm=found.charm, endpoints=_endpoints(found.endpoints)),
        )

    def _base(self, found: wire.Application | wire.Machine) -> str | None:
        if (base := found.base) and base.name:
            return self.pool.share(f"{base.name}@{base.channel.removesuffix('/stable')}")
        return base_of(found.series or "")

    def _charm_url(self, charm: str) -> str | None:
        """The command shortens a Charmhub URL to the charm's name."""
        return self.pool.share(charm) if ":" in charm else None


def join_relations(builder: Builder, related: dict[str, RelatedByEndpoint]) -> Iterator[Relation]:
    """Make relations from the halves that the `juju` command lists under each application and remote application.

    A half has no key, id or role, and no endpoint at the far end. Two are joined where that leaves no doubt; otherwise
    the far endpoint's name is None, and the key reads "wordpress:db mysql".
    """
    halves: dict[tuple[str, str], _Halves] = defaultdict(dict)
    for application, endpoints in related.items():
        for endpoint, others in (endpoints or {}).items():
            for other in others or ():
                link = Related(other) if isinstance(other, str) else other
                halves[application, link.related_application][endpoint] = link
    for first, second in sorted({tuple(sorted(pair)) for pair in halves}):
        if first == second:
            for endpoint, link in halves[first, second].items():
                yield _relation(builder, link, [(first, endpoint)], "peer")
            continue
        near, far = halves.get((first, second), {}), halves.get((second, first), {})
        for near_name, far_name in _match(near, far):
            link = near[near_name] if near_name is not None else far[far_name or ""]
            if link.interface is None and far_name is not None:
                link = far[far_name]
            yield _relation(builder, link, [(first, near_name), (second, far_name)], None)


def _match(near: _Halves, far: _Halves) -> Iterator[tuple[str | None, str | None]]:
    # Remote applications list no interfaces, even where the others do.
    by_interface = all(link.interface for link in (*near.values(), *far.values()))
    groups: dict[str | None, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, halves in enumerate((near, far)):
        for name, link in halves.items():
            groups[link.interface if by_interface else None][side].append(name)
    for near_names, far_names in groups.values():
        if min(len(near_names), len(far_names)) == 1:
            yield from ((one, other) for one in near_names for other in far_names)
        elif len(near_names) >= len(far_names):
            yield from ((name, None) for name in near_names)
        else:
            yield from ((None, name) for name in far_names)


def _relation(builder: Builder, link: Related, ends: list[tuple[str, str | None]], role: str | None) -> Relation:
    ends.sort(key=lambda end: end[1] is None)
    return Relation(
        model_uuid=builder.ref.uuid,
        key=" ".join(application if name is None else f"{application}:{name}" for application, name in ends),
        endpoints=tuple(builder.endpoint(application, name, role, link) for application, name in ends),
    )
