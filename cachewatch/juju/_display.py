"""How Juju's kinds are shown: their columns and health, and on the page their order and what each entity is tied to.

Red and yellow are as in a model's summary.
"""

from collections.abc import Callable, Iterator
from typing import Any

from cachewatch.cache import (
    Column,
    Columns,
    Display,
    Health,
    Level,
    Tie,
    age,
    field,
    health,
    level_of,
    text_of,
    usual_health,
)

from .model import Action, Application, Machine, Offer, Relation, Status, Unit, host_of, parse_charm_url, port_text

_FAILED_AGENTS = ("error", "lost", "failed")


def _told(status: Any, level: Level) -> Health:
    return health(status["current"], status["message"], level)


def _untroubled(status: Any) -> Health:
    level = level_of(status["current"])
    return _told(status, level if level in ("green", "busy") else "plain")


def _workload_health(status: Any) -> Health:
    current = status["current"]
    return _told(status, level_of(current)) if current in ("error", "blocked") else _untroubled(status)


def _unit_health(unit: Any) -> Health:
    agent, workload = unit["agent_status"], unit["workload_status"]
    if agent["current"] in _FAILED_AGENTS:
        return health(agent["current"], agent["message"] or workload["message"], "red")
    return _workload_health(workload)


def _machine_health(machine: Any) -> Health:
    agent, instance = machine["agent_status"], machine["instance_status"]
    if instance["current"] == "provisioning error":
        return _told(instance, "red")
    found = _told(agent, "red") if agent["current"] in ("error", "down") else _untroubled(agent)
    return found._replace(reason=found.reason or text_of(instance["message"]))


def _ports(unit: Any) -> str:
    return ",".join(port_text(it["from_port"], it["to_port"], it["protocol"]) for it in unit["port_ranges"] or ())


def _charm(application: Any) -> str:
    return application["charm_name"] or parse_charm_url(application["charm_url"] or "")[0]


def _revision(application: Any) -> str:
    return text_of(application["charm_revision"]) or text_of(parse_charm_url(application["charm_url"] or "")[1])


def _machine_address(machine: Any) -> str:
    return field("dns_name")(machine) or next((str(address["value"]) for address in machine["addresses"] or ()), "")


def _interface(relation: Any) -> str:
    return field("relation.interface")(next(iter(relation["endpoints"]), None))


def _plain(name: str, *paths: str, wide: bool = False) -> Column:
    return Column(name, field(*paths or [name.lower()]), wide=wide)


def _status(name: str, path: str, *, wide: bool = False) -> Column:
    return Column(name, field(path), wide=wide, is_status=True)


def _columns(*columns: Column, health: Callable[[Any], Health] = usual_health, scope: str = "Model") -> Columns:
    return Columns(columns, health, scope)


_STATUS = _status("Status", "status.current")
_MESSAGE = _plain("Message", "status.message")

COLUMNS = {
    "controller": _columns(_plain("Controller", "name"), _plain("Version"), _plain("UUID")),
    "model": _columns(
        *(_plain("Owner"), _STATUS, _plain("Life"), _plain("Type"), _plain("Cloud")),
        *(_plain("Region", "cloud_region"), _plain("Version"), _plain("UUID", "model_uuid", wide=True)),
        scope="",
    ),
    "application": _columns(
        *(_STATUS, _plain("Version", "workload_version"), Column("Charm", _charm), _plain("Channel", "charm_channel")),
        *(Column("Rev", _revision), _plain("Exposed"), _plain("Life", wide=True), _MESSAGE),
        health=lambda application: _workload_health(application["status"]),
    ),
    "unit": _columns(
        _status("Workload", "workload_status.current"),
        _status("Agent", "agent_status.current"),
        _plain("Machine", "machine_id"),
        _plain("Address", "public_address", "private_address"),
        Column("Ports", _ports),
        Column("Since", age("workload_status.since")),
        *(_plain("Leader", wide=True), _plain("Principal", wide=True), _plain("Life", wide=True)),
        Column("Message", lambda unit: _unit_health(unit).reason or text_of(unit["agent_status"]["message"])),
        health=_unit_health,
    ),
    "machine": _columns(
        _status("State", "agent_status.current"),
        Column("Address", _machine_address),
        _plain("Instance", "instance_id"),
        _plain("Base", "base", "series"),
        _plain("Zone", "hardware_characteristics.availability_zone"),
        _status("Instance-Status", "instance_status.current", wide=True),
        _plain("Life", wide=True),
        Column("Message", lambda machine: _machine_health(machine).reason),
        health=_machine_health,
    ),
    "relation": _columns(_plain("ID"), Column("Interface", _interface), _STATUS),
    "charm": _columns(_plain("Life"), _plain("Version", "charm_version")),
    "branch": _columns(_plain("Branch", "name"), _plain("Creator", "created_by"), Column("Age", age("created"))),
    "annotation": _columns(_plain("Annotations")),
    "action": _columns(
        *(_plain("Action", "name"), _plain("Receiver"), _status("Status", "status")),
        *(Column("Age", age("enqueued")), _plain("Message")),
    ),
    "block": _columns(_plain("Type"), _plain("Message")),
    "offer": _columns(
        *(_plain("Application", "application_name"), _plain("Charm", "charm_name")),
        *(_plain("Connected", "total_connected_count"), _plain("Active", "active_connected_count")),
    ),
    "remote-application": _columns(_STATUS, _plain("URL", "offer_url"), _MESSAGE),
}


def _named(title: str, kind: str, name: str | None) -> list[Tie]:
    return [Tie(title, (kind,), name)] if name else []


def _relations(application: str) -> Tie:
    def joins(relation: Relation) -> bool:
        return any(end.application_name == application for end in relation.endpoints)

    return Tie("Relations", ("relation",), test=joins)


def _of_unit(unit: Unit) -> Iterator[Tie]:
    yield from _named("Application", "application", unit.application)
    yield from _named("Machine", "machine", unit.machine_id)
    yield from _named("Principal", "unit", unit.principal)
    yield Tie("Subordinates", ("unit",), test=lambda other: other.principal == unit.name)
    yield _relations(unit.application)


def _of_machine(machine: Machine) -> Iterator[Tie]:
    yield Tie("Units", ("unit",), test=lambda unit: unit.machine_id == machine.id)
    yield from _named("Host", "machine", host_of(machine))
    yield Tie("Containers", ("machine",), test=lambda other: host_of(other) == machine.id)


def _of_application(application: Application) -> Iterator[Tie]:
    yield Tie("Units", ("unit",), test=lambda unit: unit.application == application.name)
    yield _relations(application.name)
    yield Tie("Offers", ("offer",), test=lambda offer: offer.application_name == application.name)


def _of_relation(relation: Relation) -> Iterator[Tie]:
    for end in relation.endpoints:
        yield Tie("Applications", ("application", "remote-application"), end.application_name)


def _of_offer(offer: Offer) -> list[Tie]:
    return _named("Application", "application", offer.application_name)


def _of_action(action: Action) -> list[Tie]:
    return [Tie("Receiver", ("unit", "machine"), action.receiver)] if action.receiver else []


def _life(entity: Any) -> list[str]:
    return [entity.life] if entity.life in ("dying", "dead") else []


def _since(first: Status, second: Status, troubles: tuple[str, ...]) -> float | None:
    """Of the status that decides the health: the first if it is in trouble."""
    since = (first if first.current in troubles else second).since
    return since.timestamp() if since else None


DISPLAYS = {
    "application": Display(
        title="Applications",
        rank=1,
        ties=_of_application,
        marks=_life,
        time=lambda application: _since(application.status, application.status, ()),
        members=("Units active", "unit", lambda unit: unit.application),
    ),
    "unit": Display(
        title="Units",
        rank=2,
        ties=_of_unit,
        under=lambda unit: unit.principal,
        marks=lambda unit: ["leader"] * bool(unit.leader) + _life(unit),
        time=lambda unit: _since(unit.agent_status, unit.workload_status, _FAILED_AGENTS),
        links={"Machine": ("machine", None)},
    ),
    "machine": Display(
        title="Machines and containers",
        rank=3,
        ties=_of_machine,
        under=host_of,
        marks=_life,
        time=lambda machine: _since(machine.instance_status, machine.agent_status, ("provisioning error",)),
    ),
    "remote-application": Display(
        title="Remote applications", rank=4, ties=lambda remote: [_relations(remote.name)], marks=_life
    ),
    "offer": Display(title="Offers", rank=5, ties=_of_offer, links={"Application": ("application", None)}),
    "relation": Display(title="Relations", rank=6, ties=_of_relation),
    "action": Display(title="Actions", ties=_of_action),
    "annotation": Display(title="Annotations"),
    "block": Display(title="Blocks"),
    "branch": Display(title="Branches"),
    "charm": Display(title="Charms"),
    "controller": Display(title="Controller"),
    "model": Display(title="Models", marks=_life),
}
