"""Juju's entities, and what makes them cheap. No I/O."""

from ._compact import (
    TOO_DEEP as TOO_DEEP,
    Packing as Packing,
    ValuePool as ValuePool,
    draft_of as draft_of,
    finish as finish,
    frozen_config as frozen_config,
    frozen_json as frozen_json,
    reason_of as reason_of,
    redrafter_of as redrafter_of,
)
from ._entities import (
    CONTROLLER_NAME as CONTROLLER_NAME,
    NAMING as NAMING,
    Action as Action,
    Annotation as Annotation,
    Application as Application,
    Block as Block,
    Branch as Branch,
    Charm as Charm,
    Controller as Controller,
    Machine as Machine,
    Model as Model,
    ModelEntity as ModelEntity,
    ModelRef as ModelRef,
    Offer as Offer,
    Relation as Relation,
    RemoteApplication as RemoteApplication,
    Unit as Unit,
    tells_of_user as tells_of_user,
)
from ._parts import (
    EMPTY as EMPTY,
    UNKNOWN as UNKNOWN,
    Address as Address,
    CharmRelation as CharmRelation,
    Config as Config,
    ConfigChange as ConfigChange,
    Constraints as Constraints,
    Endpoint as Endpoint,
    Hardware as Hardware,
    LxdProfile as LxdProfile,
    Port as Port,
    PortRange as PortRange,
    Sla as Sla,
    Status as Status,
)
from ._rules import (
    base_of as base_of,
    host_of as host_of,
    hosts_of as hosts_of,
    parse_charm_url as parse_charm_url,
    port_text as port_text,
    series_of as series_of,
    with_failed_relation as with_failed_relation,
)
from ._statuses import derived_status as derived_status, with_operator as with_operator, with_pod as with_pod
