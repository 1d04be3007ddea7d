"""Statuses that follow from others: what counts as trouble, and what Juju shows for an application."""

from collections.abc import Collection

import attrs

from ._entities import Application, Machine, Unit
from ._values import Status

_SEVERITY = ("error", "blocked", "maintenance", "waiting", "active", "terminated", "unknown")
_RANK = {word: rank for rank, word in enumerate(_SEVERITY)}


def most_severe(words: Collection[str]) -> str:
    """The workload status that stands for an application's units. A word that Juju does not rank comes last."""
    return min(words, key=lambda word: (_RANK.get(word, len(_RANK)), word), default="unknown")


def unit_failure(unit: Unit) -> Status | None:
    """A failed hook shows in the workload status, with an idle agent."""
    if unit.agent_status.current == "error":
        return unit.agent_status
    return unit.workload_status if unit.workload_status.current == "error" else None


def machine_failure(machine: Machine) -> Status | None:
    """Status shows the agent of a machine that could not be provisioned as down, so the instance is asked first."""
    if machine.instance_status.current == "provisioning error":
        return machine.instance_status
    return machine.agent_status if machine.agent_status.current == "error" else None


def unit_trouble(unit: Unit) -> Status | None:
    if unit.agent_status.current == "lost":
        return unit.agent_status
    return unit_failure(unit) or (unit.workload_status if unit.workload_status.current == "blocked" else None)


def machine_trouble(machine: Machine) -> Status | None:
    return machine_failure(machine) or (machine.agent_status if machine.agent_status.current == "down" else None)


def hosts_of(machine_id: str) -> list[str]:
    """The machines that a container is inside of: "0" and "0/lxd/1" for "0/lxd/1/kvm/0"."""
    parts = machine_id.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts), 2)]


def with_operator(application: Application, status: Status) -> Status:
    """An operator pod that is not running matters more than what its charm last said."""
    operator = application.operator_status
    if operator is None or operator.current in ("", "running", "active") or status.current == "terminated":
        return status
    return operator


def with_container(unit: Unit, *, expects_workload: bool) -> Status:
    """A charm can't see its pod, so it is believed to be active only once the pod runs."""
    workload, container = unit.workload_status, unit.container_status
    if container is None or workload.current == "terminated":
        return workload
    if container.current == "terminated":
        return container
    if workload.current not in ("active", "waiting", "running"):
        return workload
    if container.current in ("error", "blocked", "allocating"):
        return container
    if workload.current == "active" and container.current == "waiting":
        return container
    if workload.current == "active" and not container.current and expects_workload:
        return attrs.evolve(container, current="waiting", message="waiting for container")
    return workload
