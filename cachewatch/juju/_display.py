"""How the page arranges Juju's kinds, and what each entity is tied to."""

from collections.abc import Iterator
from typing import Any

from cachewatch.cache import Display, Tie

from ._columns import FAILED_AGENTS
from .model import Action, Application, Machine, Offer, Relation, Status, Unit, host_of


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
        time=lambda unit: _since(unit.agent_status, unit.workload_status, FAILED_AGENTS),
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
