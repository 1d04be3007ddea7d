"""What each model holds, under the keys of Juju's own report. It is made to be shown, so it is always redacted."""

from collections.abc import Callable
from typing import Any

import attrs

from cachewatch.cache import Row

from ._entities import Application, Branch, Charm, Machine, Relation, Unit
from ._model_data import ModelData
from ._values import Constraints, Hardware

Entry = dict[str, Any]


class Report(dict[str, Entry]):
    """Entries by model UUID, flagged like a `Listing`."""

    stale: bool
    incomplete: tuple[str, ...]
    revision: int


def _text(value: Constraints | Hardware | None) -> str | None:
    """As Juju writes them: "arch=amd64 cores=2 mem=4096M"."""
    if value is None:
        return None
    words = []
    for name, setting in attrs.asdict(value, recurse=False).items():
        if isinstance(setting, tuple):
            setting = ",".join(setting)
        elif isinstance(setting, bool):
            setting = str(setting).lower()
        if setting is not None:
            key = "cores" if name == "cpu_cores" else name.replace("_", "-")
            words.append(f"{key}={setting}{'M' if name in ('mem', 'root_disk') else ''}")
    return " ".join(words)


def _application(application: Application) -> Entry:
    return {
        "exposed": application.exposed,
        "charm-url": application.charm_url,
        "min-units": application.min_units,
        "constraints": _text(application.constraints),
        "config": application.config,
        "subordinate": application.subordinate,
        "workload-version": application.workload_version,
    }


def _unit(unit: Unit) -> Entry:
    return {
        "name": unit.name,
        "base": unit.base,
        "charm-url": unit.charm_url,
        "public-address": unit.public_address,
        "private-address": unit.private_address,
        "subordinate": unit.subordinate,
    }


def _machine(machine: Machine) -> Entry:
    return {
        "instance-id": machine.instance_id,
        "config": machine.config,
        "base": machine.base,
        "is-manual": machine.is_manual,
        "hw-characteristics": _text(machine.hardware_characteristics),
        "charm-profiles": None if machine.charm_profiles is None else list(machine.charm_profiles),
        "addresses": None if machine.addresses is None else [address.value for address in machine.addresses],
    }


def _relation(relation: Relation) -> Entry:
    ends = [f"{end.application_name}:{end.relation.name or ''}" for end in relation.endpoints]
    return {"key": relation.key, "endpoints": ends}


_SECTIONS: dict[str, tuple[type, Callable[[Any], Entry]]] = {
    "applications": (Application, _application),
    "units": (Unit, _unit),
    "machines": (Machine, _machine),
    "relations": (Relation, _relation),
    "charms": (Charm, lambda charm: {}),
}


@attrs.frozen
class Draft:
    """A model as it was at one moment. Rows never change, so it can be written out without the lock."""

    uuid: str
    head: Entry
    sections: dict[str, list[Row]]

    def key(self, taken: Callable[[str], bool]) -> str:
        """Two sources can hold one model, as during a migration."""
        return f"{self.head['source']}:{self.uuid}" if taken(self.uuid) else self.uuid

    def whole(self) -> Entry:
        return self.head | {section: entries(section, rows) for section, rows in self.sections.items()}


def draft(data: ModelData, stale: bool) -> Draft:
    """The caller holds the lock."""
    head = {
        "source": data.source.name,
        "name": data.name,
        "life": data.model.life,
        "stale": stale,
        "branch-count": len(data.rows(Branch)),
    }
    return Draft(data.uuid, head, {name: list(data.rows(kind).values()) for name, (kind, _) in _SECTIONS.items()})


def entries(section: str, rows: list[Row]) -> dict[str, Entry]:
    describe = _SECTIONS[section][1]
    return {row.name: describe(row.partition.table.redacted(row.value)) for row in rows}
