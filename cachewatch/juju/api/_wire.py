"""Deltas as Juju writes them. `Raw` fields are those whose decoded value is shared between entities."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Raw

Time = Annotated[datetime, msgspec.Meta(tz=True)]
Name = Annotated[str, msgspec.Meta(min_length=1)]
ABSENT = Raw()


class Wire(msgspec.Struct, rename="kebab", gc=False):
    pass


class Status(Wire):
    current: str = ""
    message: str = ""
    since: Time | None = None
    version: str = ""
    data: Raw = ABSENT


class PortRange(Wire):
    from_port: int
    to_port: int
    protocol: str


class Address(Wire):
    value: str
    type: str = ""
    scope: str = ""
    space_name: str = ""
    space_id: str = ""


class Endpoint(Wire):
    application_name: str
    relation: Raw


class Profile(Wire):
    config: dict[str, Any] | None = None
    description: str = ""
    devices: dict[str, Any] | None = None


class ConfigChange(Wire):
    type: int
    key: str
    old: Any = None
    new: Any = None


class InModel(Wire):
    model_uuid: Name


class Model(InModel):
    name: Name
    life: str | None = None
    owner: str | None = None
    controller_uuid: str | None = None
    is_controller: bool | None = None
    config: Raw = ABSENT
    status: Status | None = None
    constraints: Raw = ABSENT
    sla: Raw = ABSENT
    type: str | None = None
    cloud: str | None = None
    cloud_region: str | None = None
    version: str | None = None
    cloud_credential: str | None = None
    user_permissions: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class Application(InModel):
    name: Name
    exposed: bool | None = None
    charm_url: str | None = None
    owner_tag: str | None = None
    life: str | None = None
    min_units: int | None = None
    constraints: Raw = ABSENT
    config: Raw = ABSENT
    subordinate: bool | None = None
    status: Status | None = None
    workload_version: str | None = None
    operator_status: Status | None = None
    pod_spec: dict[str, Any] | None = None
    annotations: dict[str, str] | None = None


class Unit(InModel):
    name: Name
    application: str = ""
    series: str | None = None
    base: str | None = None
    charm_url: str | None = None
    life: str | None = None
    public_address: str | None = None
    private_address: str | None = None
    machine_id: str | None = None
    ports: Raw = ABSENT
    port_ranges: Raw = ABSENT
    principal: str | None = None
    subordinate: bool | None = None
    workload_status: Status | None = None
    agent_status: Status | None = None
    container_status: Status | None = None
    open_port_ranges_by_endpoint: dict[str, list[PortRange]] | None = None
    annotations: dict[str, str] | None = None


class Machine(InModel):
    id: Name
    instance_id: str | None = None
    agent_status: Status | None = None
    instance_status: Status | None = None
    life: str | None = None
    config: Raw = ABSENT
    series: str | None = None
    base: str | None = None
    container_type: str | None = None
    supported_containers: tuple[str, ...] | None = None
    supported_containers_known: bool | None = None
    hardware_characteristics: Raw = ABSENT
    charm_profiles: tuple[str, ...] | None = None
    jobs: tuple[str, ...] | None = None
    addresses: list[Address] | None = None
    has_vote: bool | None = None
    wants_vote: bool | None = None
    hostname: str = ""
    is_manual: bool | None = None
    annotations: dict[str, str] | None = None


class Relation(InModel):
    key: Name
    id: int | None = None
    endpoints: list[Endpoint] | None = None


class Charm(InModel):
    charm_url: Name
    charm_version: str | None = None
    life: str | None = None
    profile: Profile | None = None
    config: Raw = ABSENT


class Branch(InModel):
    id: Name
    name: str = ""
    assigned_units: dict[str, tuple[str, ...] | None] | None = None
    charm_config: dict[str, list[ConfigChange] | None] | None = None
    created: int = 0
    created_by: str | None = None
    completed: int = 0
    completed_by: str | None = None
    generation_id: int | None = None


class Annotation(InModel):
    tag: Name
    annotations: dict[str, str] | None = None


class Action(InModel):
    id: Name
    receiver: str | None = None
    name: str | None = None
    status: str | None = None
    message: str | None = None
    enqueued: Time | None = None
    started: Time | None = None
    completed: Time | None = None
    parameters: dict[str, Any] | None = None
    results: dict[str, Any] | None = None


class Block(InModel):
    id: Name
    type: str | None = None
    message: str | None = None
    tag: str | None = None


class Offer(InModel):
    offer_name: Name
    offer_uuid: str | None = None
    application_name: str | None = None
    charm_name: str | None = None
    total_connected_count: int | None = None
    active_connected_count: int | None = None


class RemoteApplication(InModel):
    name: Name
    offer_url: str | None = None
    offer_uuid: str | None = None
    life: str | None = None
    status: Status | None = None


# The wire's name for each kind: its body, our name for it, and the key that names an entity.
KINDS: dict[str, tuple[type[Wire], str, str]] = {
    "model": (Model, "model", "name"),
    "application": (Application, "application", "name"),
    "unit": (Unit, "unit", "name"),
    "machine": (Machine, "machine", "id"),
    "relation": (Relation, "relation", "key"),
    "charm": (Charm, "charm", "charm-url"),
    "branch": (Branch, "branch", "id"),
    "annotation": (Annotation, "annotation", "tag"),
    "remoteApplication": (RemoteApplication, "remote-application", "name"),
    "applicationOffer": (Offer, "offer", "offer-name"),
    "action": (Action, "action", "id"),
    "block": (Block, "block", "id"),
}


def _any_change() -> Any:
    union: Any = None
    for tag, (body, _, _) in KINDS.items():
        fields = [("verb", Literal["change"]), ("body", body)]
        change = msgspec.defstruct(f"{body.__name__}Change", fields, tag=tag, array_like=True, gc=False)
        union = change if union is None else union | change
    return union


# Decodes `[kind, "change", entity]` in one pass, and fails on anything else.
decode_change = msgspec.json.Decoder(_any_change()).decode
