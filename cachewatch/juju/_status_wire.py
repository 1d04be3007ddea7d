"""Status as `Client.FullStatus` and as `juju status` write it. Where the two differ, a class has both spellings.

Every entity is `Raw` in its parent, so that it is decoded, or found unchanged, or found bad, by itself.
"""

from typing import Any

import msgspec
from msgspec import Raw

from ._wire import ABSENT, Name, Wire

Children = dict[str, Raw] | None


class Fallible(Wire):
    """Juju puts an error in place of what it could not read itself."""

    err: Any = None
    status_error: str | None = None


class Status(Fallible):
    status: str = ""
    current: str = ""
    info: str = ""
    message: str = ""
    since: str | None = None
    version: str = ""
    life: str = ""
    data: Raw = ABSENT


class Base(Wire):
    name: str = ""
    channel: str = ""


class Model(Wire):
    name: Name
    type: str | None = None
    cloud: str | None = None
    cloud_tag: str | None = None
    region: str = ""
    version: str | None = None
    model_status: Status | None = None
    sla: str | None = None


class Machine(Fallible):
    agent_status: Status | None = None
    juju_status: Status | None = None
    instance_status: Status | None = None
    machine_status: Status | None = None
    modification_status: Status | None = None
    instance_id: str = ""
    hostname: str = ""
    dns_name: str = ""
    ip_addresses: tuple[str, ...] | None = None
    base: Base | None = None
    series: str | None = None
    hardware: str = ""
    constraints: str = ""
    jobs: tuple[str, ...] | None = None
    has_vote: bool | None = None
    wants_vote: bool | None = None
    containers: Children = None


class Application(Fallible):
    charm: str = ""
    charm_name: str | None = None
    charm_rev: int | None = None
    charm_channel: str = ""
    can_upgrade_to: str = ""
    base: Base | None = None
    series: str | None = None
    exposed: bool | None = None
    life: str = ""
    status: Status | None = None
    application_status: Status | None = None
    workload_version: str = ""
    version: str = ""
    subordinate_to: tuple[str, ...] | None = None
    scale: int = 0
    api_scale: int = msgspec.field(default=0, name="int")
    public_address: str = ""
    address: str = ""
    relations: Raw = ABSENT
    units: Children = None


class Unit(Fallible):
    agent_status: Status | None = None
    juju_status: Status | None = None
    workload_status: Status | None = None
    workload_version: str | None = None
    machine: str = ""
    public_address: str = ""
    address: str | None = None
    provider_id: str = ""
    opened_ports: tuple[str, ...] | None = None
    open_ports: tuple[str, ...] | None = None
    leader: bool = False
    charm: str = ""
    upgrading_from: str = ""
    subordinates: Children = None


class Parent(Wire):
    """The least of a machine, application or unit: enough to go on to its children when it is bad itself."""

    machine: Any = None
    containers: Children = None
    units: Children = None
    subordinates: Children = None


class RemoteApplication(Fallible):
    offer_url: str = ""
    url: str = ""
    life: str = ""
    status: Status | None = None
    application_status: Status | None = None


class Offer(Fallible):
    application_name: str = ""
    application: str = ""
    charm: str = ""
    total_connected_count: int = 0
    active_connected_count: int = 0


class Endpoint(Wire):
    application: str
    name: str
    role: str | None = None


class Relation(Wire):
    key: Name
    id: int | None = None
    interface: str | None = None
    scope: str | None = None
    endpoints: list[Endpoint] | None = None
    status: Status | None = None


class Related(Wire):
    """The far end of a relation, in the output of Juju 3 and later. Earlier, it is just a name."""

    related_application: str
    interface: str | None = None
    scope: str | None = None


RelatedByEndpoint = dict[str, list[str | Related] | None] | None


class HasRelations(Wire):
    relations: Raw = ABSENT


class Document(Wire):
    """`machines` and `applications` must be there: without them, a stray object would read as an empty model."""

    model: Model
    machines: Children
    applications: Children
    remote_applications: Children = None
    application_endpoints: Children = None
    offers: Children = None
    relations: list[Raw] | None = None


class Decoders(dict[Any, Any]):
    """Lenient ones take numbers and booleans written as text, as they come from YAML."""

    def __init__(self, *, lenient: bool) -> None:
        self._strict = not lenient

    def __missing__(self, shape: Any) -> Any:
        decode = self[shape] = msgspec.json.Decoder(shape, strict=self._strict).decode
        return decode


STRICT, LENIENT = Decoders(lenient=False), Decoders(lenient=True)
