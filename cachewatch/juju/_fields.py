"""What the fields of Juju's entities can hold, and when one is not known."""

from collections.abc import Iterable

from cachewatch.base import suggest
from cachewatch.cache import Sampling, field_names, is_position

from . import model as entities

# From `core/status` of Juju 2.9 to 4.0. On Kubernetes, a container's "running" may stand in for a workload's status.
_WORKLOAD = ("active", "blocked", "maintenance", "waiting", "terminated", "unset", "running")
_STATUSES: dict[tuple[type, str], tuple[str, ...]] = {
    (entities.Model, "status"): ("available", "busy", "destroying", "suspended"),
    (entities.Application, "status"): _WORKLOAD,
    (entities.Application, "own_status"): _WORKLOAD,
    (entities.Application, "operator_status"): (*_WORKLOAD, "allocating"),
    (entities.RemoteApplication, "status"): _WORKLOAD,
    (entities.Unit, "workload_status"): _WORKLOAD,
    (entities.Unit, "container_status"): (*_WORKLOAD, "allocating"),
    (entities.Unit, "agent_status"): ("allocating", "executing", "idle", "rebooting", "failed", "lost"),
    (entities.Machine, "agent_status"): ("pending", "started", "stopped", "down"),
    (entities.Machine, "instance_status"): ("pending", "allocating", "running", "provisioning error", "stopped"),
    (entities.Machine, "modification_status"): ("idle", "applied"),
    (entities.Relation, "status"): ("joining", "joined", "broken", "suspending", "suspended"),
}
_ACTION_STATUSES = ("pending", "running", "completed", "failed", "cancelled", "aborting", "aborted", "error")
_LIVES = ("alive", "dying", "dead")

#: The fields in which None says that there is none. In every other, it says that the source did not tell.
_NONE_IS_NONE: dict[type, Iterable[str]] = {
    entities.Constraints: field_names(entities.Constraints),
    entities.Hardware: field_names(entities.Hardware),
    entities.ConfigChange: ("old", "new"),
    entities.Status: ("since",),
    entities.Machine: ("hardware_characteristics",),
    entities.Charm: ("profile",),
    entities.Branch: ("created", "completed", "completed_by"),
    entities.Action: ("enqueued", "started", "completed", "parameters", "results"),
}

#: Watchers don't tell these, or not as `juju status` shows them.
_FROM_STATUS = {
    entities.Model: "extras",
    entities.Unit: "agent_status workload_status container_status leader provider_id private_address port_ranges",
    entities.Application: "status operator_status scale workload_version charm_channel can_upgrade_to base series"
    " subordinate_to public_address extras",
    entities.Machine: "agent_status modification_status dns_name ip_addresses extras",
    entities.Relation: "status",
}
_STATUS_IS_OFF = (
    "the wait could not check pods, operators, lost agents or leaders, as status is not read on request "
    '(status_interval is "off", or this is a recording or follows an older cachewatch)'
)


def sampling_of(cls: type) -> Sampling | None:
    fields = frozenset(_FROM_STATUS.get(cls, "").split())
    return Sampling(fields, "controller", "the status", _STATUS_IS_OFF) if fields else None


def check_word(cls: type, path: tuple[str, ...], text: str | None) -> str | None:
    """Say why a status or a life is never this text."""
    if path[1:] == ("current",) and (cls, path[0]) in _STATUSES:
        words = (*_STATUSES[cls, path[0]], "error", "unknown")
    else:
        words = (
            _LIVES if path == ("life",) else _ACTION_STATUSES if (cls, path) == (entities.Action, ("status",)) else ()
        )
    if not words or text is None or text in (*words, "", "null"):
        return None
    return f"{'.'.join(path)} is never {text!r:.80}{suggest(text.lower(), words) or '; it is ' + ', '.join(words)}"


def untold_field(value: object, path: tuple[str, ...]) -> str | None:
    """The first field along the path that the source did not tell."""
    if not path:
        return None
    if isinstance(value, tuple):  # a filter reads as a position too, so every item counts
        rest = path[1:] if is_position(path[0]) else path
        return next(filter(None, (untold_field(item, rest) for item in value)), None)
    if path[0] not in field_names(type(value)):
        return None
    if (part := getattr(value, path[0])) is None:
        return None if path[0] in _NONE_IS_NONE.get(type(value), ()) else path[0]
    if isinstance(value, entities.Model) and path[0] == "user_permissions":
        return None if entities.tells_of_user(value, *path[1:2]) else "the rest of user_permissions"
    return untold_field(part, path[1:])
