"""A class for each kind of Juju entity, the same whichever way the data came in.

A field that the source cannot know is `None`. Releases may add fields, at the end of a class: stored and
replicated entities list their fields in this order.

`extras` holds the keys that `juju status` prints for an entity and that have no field, as a JSON object. It is text
because that takes a quarter of the memory, and None until status has been read.
"""

from datetime import datetime
from fnmatch import fnmatchcase

import attrs

from cachewatch.cache import FrozenDict

from ._parts import (
    EMPTY,
    UNKNOWN,
    Address,
    Config,
    ConfigChange,
    Constraints,
    Endpoint,
    Hardware,
    LxdProfile,
    Port,
    PortRange,
    Sla,
    Status,
)

CONTROLLER_NAME = "controller"


@attrs.frozen(kw_only=True, weakref_slot=False)
class Controller:
    """The controller and its config: kind `controller`, with the name "controller" and no scope.

    Config keys that hold credentials are redacted outside the process. `version` comes only over the API.
    """

    name: str = ""
    uuid: str | None = None
    version: str | None = None
    config: Config | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Model:
    """A model: kind `model`, named by `name`. Its UUID is the scope of all that it holds.

    These are `None` where the source can't know them:

    - From deltas, until status is read: `extras`; before Juju 3.2 `cloud`, `cloud_region`.
    - From status: over the API `life`, `is_controller`; from a file `owner`, `controller_uuid`.
    - Without the API or deltas: `config`, `constraints`, `user_permissions`.
    - Unless a program pushes them: `cloud_credential`, `annotations`.

    Attributes:
        config: When polled, it lacks `authorized-keys` and, but for the model's admins, secrets.
        user_permissions: Access by user. Juju shows a user who is not the model's admin only its own.
        extras: The other keys that `juju status` prints, as JSON text.
    """

    model_uuid: str
    name: str
    owner: str | None = None
    life: str | None = None
    status: Status = UNKNOWN
    type: str | None = None
    cloud: str | None = None
    cloud_region: str | None = None
    version: str | None = None
    controller_uuid: str | None = None
    is_controller: bool | None = None
    config: Config | None = None
    constraints: Constraints | None = None
    sla: Sla | None = None
    cloud_credential: str | None = None
    user_permissions: FrozenDict[str, str] | None = None
    annotations: FrozenDict[str, str] | None = None
    extras: str | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Application:
    """An application: kind `application`, named by `name`, with the index `status`.

    These are `None` where the source can't know them:

    - From deltas, until status is read: `charm_channel`, `can_upgrade_to`, `scale`, `subordinate_to`, `public_address`,
      `extras`, an empty `workload_version`; `base` without units.
    - From status: `own_status`, `min_units`, `owner_tag`; `subordinate` without units or principals.
    - From the `juju` command, also the `charm_url` of a Charmhub charm.
    - Without the API or deltas: `config`, `constraints`.
    - Unless a program pushes them: `pod_spec`, `annotations`.

    Attributes:
        status: What `juju status` shows. If the charm set none, that of the most severe unit: error, blocked,
            maintenance, waiting (2.9 swaps those two), active, terminated. Of tied units, the first by name lends its
            message. On Kubernetes, a Pod's or an operator's trouble shows in its place.
        config: What users set. A poll can't see that an option was set to its default.
        series: Only before Juju 3.
        scale: Only on Kubernetes.
        operator_status: When watched, it is known only while it is what `juju status` shows.
        pod_spec: Redacted outside the process, as config is.
        own_status: What the charm set, or "unset".
        extras: The other keys that `juju status` prints, as JSON text.
        charm_defaults: The options that `config` lacks. Only a poll tells; a watcher has them in `Charm.config`.
    """

    model_uuid: str
    name: str
    charm_url: str | None = None
    life: str | None = None
    status: Status = UNKNOWN
    exposed: bool | None = None
    subordinate: bool | None = None
    workload_version: str | None = None
    owner_tag: str | None = None
    min_units: int | None = None
    constraints: Constraints | None = None
    config: Config | None = None
    base: str | None = None
    series: str | None = None
    charm_name: str | None = None
    charm_revision: int | None = None
    charm_channel: str | None = None
    can_upgrade_to: str | None = None
    scale: int | None = None
    subordinate_to: tuple[str, ...] | None = None
    public_address: str | None = None
    operator_status: Status | None = None
    pod_spec: Config | None = None
    annotations: FrozenDict[str, str] | None = None
    own_status: Status | None = None
    extras: str | None = None
    charm_defaults: Config | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Unit:
    """A unit: kind `unit`, named by `name`.

    Its indexes are `application`, `machine`, `principal`, `workload_status` and `agent_status`. These are `None` where
    the source can't know them:

    - From deltas, until status is read: `leader`, `workload_version`, `provider_id`; `charm_url` until its agent has a
      charm.
    - From status: `private_address` outside Kubernetes; on 2.9 a Pod's `base` and `series`.
    - From the `juju` command, also `workload_version` and the `charm_url` of a Charmhub charm.
    - Unless a program pushes them: `open_port_ranges_by_endpoint`, `annotations`.

    Attributes:
        workload_status: A failed hook shows here as "error", with the agent "idle".
        charm_url: From status, this, `base` and `series` are the application's, unless the unit is being upgraded.
        series: Only before Juju 3.
        machine_id: "" if there is none, as is `principal`.
        container_status: The Pod's. When watched, it is known only while it is what `juju status` shows.
    """

    model_uuid: str
    name: str
    application: str
    workload_status: Status = UNKNOWN
    agent_status: Status = UNKNOWN
    life: str | None = None
    charm_url: str | None = None
    base: str | None = None
    series: str | None = None
    machine_id: str | None = None
    principal: str | None = None
    subordinate: bool | None = None
    public_address: str | None = None
    private_address: str | None = None
    port_ranges: tuple[PortRange, ...] | None = None
    ports: tuple[Port, ...] | None = None
    leader: bool | None = None
    workload_version: str | None = None
    provider_id: str | None = None
    container_status: Status | None = None
    open_port_ranges_by_endpoint: FrozenDict[str, tuple[PortRange, ...]] | None = None
    annotations: FrozenDict[str, str] | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Machine:
    """A machine ("0") or container ("0/lxd/1"): kind `machine`, named by `id`.

    Its indexes are `agent_status` and `instance_status`. These are `None` where the source can't know them:

    - From deltas, until status is read: `dns_name`, `ip_addresses`, `constraints`, `modification_status`, `extras`.
    - From status: `addresses`, `supported_containers`, `supported_containers_known`, `charm_profiles`.
    - From the `juju` command, also `jobs`, `has_vote`, `wants_vote`.
    - Unless a program pushes them: `is_manual`, `config`, `annotations`.

    Attributes:
        instance_id: "" until it is provisioned.
        series: Only before Juju 3.
        modification_status: Juju does not always have one.
        extras: The other keys that `juju status` prints, as JSON text.
    """

    model_uuid: str
    id: str
    agent_status: Status = UNKNOWN
    instance_status: Status = UNKNOWN
    life: str | None = None
    instance_id: str | None = None
    hostname: str | None = None
    base: str | None = None
    series: str | None = None
    container_type: str | None = None
    supported_containers: tuple[str, ...] | None = None
    supported_containers_known: bool | None = None
    hardware_characteristics: Hardware | None = None
    charm_profiles: tuple[str, ...] | None = None
    jobs: tuple[str, ...] | None = None
    addresses: tuple[Address, ...] | None = None
    has_vote: bool | None = None
    wants_vote: bool | None = None
    config: Config | None = None
    dns_name: str | None = None
    ip_addresses: tuple[str, ...] | None = None
    constraints: Constraints | None = None
    modification_status: Status | None = None
    is_manual: bool | None = None
    annotations: FrozenDict[str, str] | None = None
    extras: str | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Relation:
    """A relation: kind `relation`, named by `key`, with the index `application`.

    These are `None` where the source can't know them:

    - From deltas, until status is read: `status`.
    - From status: an endpoint's `optional` and `limit`.
    - From the `juju` command, also `id`, `status`, an endpoint's `role`; on 2.9 its `interface` and `scope`.

    Attributes:
        key: Such as "wordpress:db mysql:server", or "mysql:cluster" for peers. From the `juju` command the ends are in
            alphabetical order; one that can't be told has no `name`, as in "wordpress:db mysql".
    """

    model_uuid: str
    key: str
    id: int | None = None
    endpoints: tuple[Endpoint, ...] = ()
    status: Status | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Charm:
    """Kind `charm`, named by `charm_url`; not in status. `config` maps each option to its default."""

    model_uuid: str
    charm_url: str
    charm_version: str | None = None
    life: str | None = None
    config: Config | None = None
    profile: LxdProfile | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Branch:
    """Config changes on trial with some units, until the branch is completed.

    Its kind is `branch`, named by `id`, with the index `name`. It is not in status.
    """

    model_uuid: str
    id: str
    name: str = ""
    assigned_units: FrozenDict[str, tuple[str, ...]] = EMPTY
    charm_config: FrozenDict[str, tuple[ConfigChange, ...]] = EMPTY
    created: datetime | None = None
    created_by: str | None = None
    completed: datetime | None = None
    completed_by: str | None = None
    generation_id: int | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Annotation:
    """Kind `annotation`, named by its entity's `tag`, such as "unit-mysql-0"; not in status."""

    model_uuid: str
    tag: str
    annotations: FrozenDict[str, str] = EMPTY


@attrs.frozen(kw_only=True, weakref_slot=False)
class Action:
    """Kind `action`, named by `id`; not in status. `parameters` and `results` are redacted outside the process."""

    model_uuid: str
    id: str
    receiver: str | None = None
    name: str | None = None
    status: str | None = None
    message: str | None = None
    enqueued: datetime | None = None
    started: datetime | None = None
    completed: datetime | None = None
    parameters: Config | None = None
    results: Config | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Block:
    """A set of commands that is disabled in a model: kind `block`, named by `id`; not in status."""

    model_uuid: str
    id: str
    type: str | None = None
    message: str | None = None
    tag: str | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class Offer:
    """Kind `offer`, named by `offer_name`. Only a model's admins see offers, and status lacks `offer_uuid`."""

    model_uuid: str
    offer_name: str
    offer_uuid: str | None = None
    application_name: str | None = None
    charm_name: str | None = None
    total_connected_count: int | None = None
    active_connected_count: int | None = None
    extras: str | None = None


@attrs.frozen(kw_only=True, weakref_slot=False)
class RemoteApplication:
    """An offer that the model consumes: kind `remote-application`, named by `name`."""

    model_uuid: str
    name: str
    offer_url: str | None = None
    offer_uuid: str | None = None
    life: str | None = None
    status: Status = UNKNOWN
    extras: str | None = None


ModelEntity = (
    Model
    | Application
    | Unit
    | Machine
    | Relation
    | Charm
    | Branch
    | Annotation
    | Action
    | Block
    | Offer
    | RemoteApplication
)


@attrs.frozen
class ModelRef:
    """A model as a listing gives it."""

    uuid: str
    name: str
    owner: str | None = None
    life: str | None = None
    controller_uuid: str | None = None
    is_controller: bool | None = None

    @property
    def full_name(self) -> str:
        return f"{self.owner}/{self.name}" if self.owner else self.name

    def matches(self, pattern: str) -> bool:
        return pattern == self.uuid or fnmatchcase(self.full_name if "/" in pattern else self.name, pattern)


# The name of each class's kind, and the field that holds an entity's name.
NAMING: dict[type, tuple[str, str]] = {
    Model: ("model", "name"),
    Application: ("application", "name"),
    Unit: ("unit", "name"),
    Machine: ("machine", "id"),
    Relation: ("relation", "key"),
    Charm: ("charm", "charm_url"),
    Branch: ("branch", "id"),
    Annotation: ("annotation", "tag"),
    Action: ("action", "id"),
    Block: ("block", "id"),
    Offer: ("offer", "offer_name"),
    RemoteApplication: ("remote-application", "name"),
}


def tells_of_user(model: Model, user: str | None = None) -> bool:
    """Whether `user_permissions` is right about a user, or about all. Juju shows only admins who else has access."""
    permissions = model.user_permissions
    if permissions is None:
        return False
    if model.controller_uuid is None or len(permissions) != 1 or "admin" in permissions.values():
        return True
    return user is not None and user.lower() in map(str.lower, permissions)
