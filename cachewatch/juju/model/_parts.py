"""The values inside Juju's entities. As there, releases may add fields only at the end of a class."""

from datetime import datetime
from typing import Any

import attrs

from cachewatch.cache import FrozenDict

Config = FrozenDict[str, Any]
EMPTY: Config = FrozenDict()


@attrs.frozen(weakref_slot=False)
class Status:
    """A status word such as "active", its explanation, and when it was set. `juju status` lacks most `data`."""

    current: str
    message: str = ""
    since: datetime | None = None
    version: str = ""
    data: Config | None = EMPTY


UNKNOWN = Status("unknown")


@attrs.frozen(weakref_slot=False)
class Port:
    """One open port."""

    protocol: str
    number: int


@attrs.frozen(weakref_slot=False)
class PortRange:
    """Both ends are included. ICMP has -1 for both."""

    from_port: int
    to_port: int
    protocol: str


@attrs.frozen(weakref_slot=False)
class Address:
    """An address of a machine."""

    value: str
    type: str = ""
    scope: str = ""
    space_name: str = ""
    space_id: str = ""


@attrs.frozen(kw_only=True, weakref_slot=False)
class Constraints:
    """What was asked of a machine. `None` means no constraint; sizes are in MiB."""

    arch: str | None = None
    container: str | None = None
    cores: int | None = None
    cpu_power: int | None = None
    mem: int | None = None
    root_disk: int | None = None
    root_disk_source: str | None = None
    instance_role: str | None = None
    instance_type: str | None = None
    virt_type: str | None = None
    image_id: str | None = None
    tags: tuple[str, ...] | None = None
    spaces: tuple[str, ...] | None = None
    zones: tuple[str, ...] | None = None
    allocate_public_ip: bool | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Hardware:
    """What a machine turned out to have. Sizes are in MiB."""

    arch: str | None = None
    cpu_cores: int | None = None
    cpu_power: int | None = None
    mem: int | None = None
    root_disk: int | None = None
    root_disk_source: str | None = None
    availability_zone: str | None = None
    virt_type: str | None = None
    tags: tuple[str, ...] | None = None


@attrs.frozen(weakref_slot=False)
class Sla:
    """A model's service level. Status does not tell its `owner`."""

    level: str = ""
    owner: str | None = None


@attrs.frozen(weakref_slot=False)
class CharmRelation:
    """An endpoint as its charm declares it."""

    name: str | None
    role: str | None = None
    interface: str | None = None
    scope: str | None = None
    optional: bool | None = None
    limit: int | None = None


@attrs.frozen(weakref_slot=False)
class Endpoint:
    """One end of a relation."""

    application_name: str
    relation: CharmRelation


@attrs.frozen(weakref_slot=False)
class LxdProfile:
    """The LXD profile that a charm asks for."""

    config: Config = EMPTY
    description: str = ""
    devices: Config = EMPTY


@attrs.frozen(weakref_slot=False)
class ConfigChange:
    """One setting changed on a branch. `type` is 0 for added, 1 for modified and 2 for deleted."""

    type: int
    key: str
    old: Any = None
    new: Any = None
