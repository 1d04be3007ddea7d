"""Conditions in a status, in the form that Kubernetes gives them."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
from attrs import validators

_STATUS_TEXT = {True: "True", False: "False", None: "Unknown"}
_IS_WORD: Any = [validators.instance_of(str), validators.min_len(1)]


@attrs.frozen
class Condition:
    """One aspect of an object's state. A `status` of None is "Unknown"."""

    type: str = attrs.field(validator=_IS_WORD)
    status: bool | None = attrs.field(validator=validators.optional(validators.instance_of(bool)))
    reason: str = attrs.field(validator=_IS_WORD)
    message: str = attrs.field(default="", validator=validators.instance_of(str))


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def next_status(
    old: Mapping[str, Any], fields: Mapping[str, Any], conditions: Iterable[Condition], generation: int
) -> dict[str, Any]:
    """The status with these fields and conditions set. A field given as None is removed."""
    status = {key: value for key, value in {**old, **fields}.items() if value is not None or key not in fields}
    if listed := list(conditions):
        by_type = {each.get("type"): each for each in status.get("conditions") or () if isinstance(each, Mapping)}
        for condition in listed:
            before, text = by_type.get(condition.type, {}), _STATUS_TEXT[condition.status]
            since = before.get("lastTransitionTime") if before.get("status") == text else None
            by_type[condition.type] = {
                "type": condition.type,
                "status": text,
                "reason": condition.reason,
                "message": condition.message,
                "observedGeneration": generation,
                "lastTransitionTime": since or timestamp(),
            }
        status["conditions"] = list(by_type.values())
    return status
