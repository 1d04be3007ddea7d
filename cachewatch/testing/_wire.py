"""Entities as Juju 3.6 sends them, with every key that it never omits."""

from collections.abc import Iterable
from datetime import UTC, datetime

from ._releases import Json

NEVER = "0001-01-01T00:00:00Z"


def timestamp(moment: datetime, nanoseconds: int = 0) -> str:
    """Go's RFC3339Nano: up to nine fraction digits, without trailing zeros."""
    whole = moment.astimezone(UTC).isoformat(timespec="microseconds")[:26]
    return f"{whole}{nanoseconds:03}".rstrip("0").rstrip(".") + "Z"


def status(current: str, message: str, since: str, version: str = "", data: Json | None = None) -> Json:
    found: Json = {"current": current, "message": message, "since": since, "version": version}
    if data:
        found["data"] = data
    return found


def wire_names(fields: Json) -> Json:
    return {name.replace("_", "-"): value for name, value in fields.items()}


def ports(opened: Iterable[str]) -> Json:
    """Both port fields of a unit, from `80/tcp`, `1-9/udp` or `icmp`."""
    ranges: list[Json] = []
    for text in opened:
        numbers, _, protocol = text.rpartition("/")
        first, _, last = numbers.partition("-")
        ranges.append({"from-port": int(first or -1), "to-port": int(last or first or -1), "protocol": protocol})
    single = [
        {"protocol": span["protocol"], "number": number}
        for span in ranges
        for number in range(span["from-port"], span["to-port"] + 1)
    ]
    return {"ports": single or None, "port-ranges": ranges or None}


def endpoint(text: str, role: str, interface: str, scope: str) -> Json:
    application, _, name = text.partition(":")
    relation = {"name": name, "role": role, "interface": interface, "optional": False, "limit": 0, "scope": scope}
    return {"application-name": application, "relation": relation}


def defaults(kind: str, now: str) -> Json:
    """The fields of the kinds that have no `add_` method of their own."""
    by_kind: dict[str, Json] = {
        "charm": {"charm-version": "", "life": "alive", "profile": None},
        "annotation": {"annotations": {}},
        "branch": {
            "name": "",
            "assigned-units": {},
            "charm-config": None,
            "created": int(datetime.fromisoformat(now).timestamp()),
            "created-by": "admin",
            "completed": 0,
            "completed-by": "",
            "generation-id": 0,
        },
        "remoteApplication": {"offer-url": "", "life": "alive", "status": status("active", "", now)},
        "applicationOffer": {
            "offer-uuid": "",
            "application-name": "",
            "charm-name": "",
            "total-connected-count": 0,
            "active-connected-count": 0,
        },
        "action": {
            "receiver": "",
            "name": "",
            "status": "pending",
            "message": "",
            "enqueued": now,
            "started": NEVER,
            "completed": NEVER,
        },
        "block": {"type": "BlockDestroy", "message": "", "tag": ""},
    }
    if kind not in by_kind:
        raise ValueError(f"add() takes {', '.join(by_kind)}; a {kind} has an add_{kind}() method")
    return by_kind[kind]
