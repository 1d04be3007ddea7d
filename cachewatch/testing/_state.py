"""What the fake controller holds: entities as each release sends them, users, watchers and lasting faults.

Entities are kept encoded: a million fit in memory, and a snapshot is one join.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any, Self

import attrs
import msgspec
import trio

Json = dict[str, Any]

SERIES = {"18.04": "bionic", "20.04": "focal", "22.04": "jammy", "24.04": "noble"}

_LATEST_PATCH = {(2, 9): 52, (3, 5): 7, (3, 6): 8, (4, 0): 1}
_FACADES = ("AllModelWatcher", "AllWatcher", "Controller", "Client", "ModelManager", "ModelConfig")
# The first release of each era, then the lowest and highest version of each facade above.
_ERAS: tuple[tuple[tuple[int, ...], tuple[tuple[int, int] | None, ...]], ...] = (
    ((4, 0, 0), (None, None, (12, 14), (8, 8), (10, 11), (3, 4))),
    ((3, 6, 0), ((4, 4), (3, 3), (11, 12), (6, 8), (9, 10), (3, 3))),
    ((3, 0, 0), ((4, 4), (3, 3), (11, 11), (6, 7), (9, 10), (3, 3))),
    ((2, 9, 35), ((2, 4), (1, 3), (3, 11), (1, 6), (2, 9), (1, 3))),
    ((2, 9, 0), ((2, 2), (1, 1), (3, 9), (1, 3), (2, 9), (1, 2))),
)
NEVER = "0001-01-01T00:00:00Z"
ID_FIELDS = {
    "model": "model-uuid",
    "application": "name",
    "unit": "name",
    "machine": "id",
    "relation": "key",
    "charm": "charm-url",
    "branch": "id",
    "annotation": "tag",
    "remoteApplication": "name",
    "applicationOffer": "offer-name",
    "action": "id",
    "block": "id",
}
_OPENINGS = {
    (kind, verb): b'["%b","%b",' % (kind.encode(), verb) for kind in ID_FIELDS for verb in (b"change", b"remove")
}

# Revision of the last modification, kind, and the entity as JSON.
Row = tuple[int, str, bytes]


@attrs.frozen
class Release:
    number: tuple[int, int, int]

    @classmethod
    def parse(cls, text: str) -> "Release":
        match = re.fullmatch(r"(\d+)\.(\d+)(?:\.(\d+))?", text)
        if not match or (int(match[1]), int(match[2])) < (2, 9):
            raise ValueError(f"version must be 2.9 or later and look like 3.6 or 2.9.22, not {text!r}")
        major, minor = int(match[1]), int(match[2])
        return cls((major, minor, int(match[3] or _LATEST_PATCH.get((major, minor), 0))))

    def __str__(self) -> str:
        return ".".join(map(str, self.number))

    @property
    def major(self) -> int:
        return self.number[0]

    @property
    def facades(self) -> dict[str, list[int]]:
        spans = next(spans for first, spans in _ERAS if self.number >= first)
        found = {name: list(range(span[0], span[1] + 1)) for name, span in zip(_FACADES, spans, strict=True) if span}
        return found | {"Pinger": [1]}

    @property
    def checks_client_version(self) -> bool:
        return self.number < ((2, 9, 47) if self.major == 2 else (3, 1, 8))

    @property
    def has_base(self) -> bool:
        return self.number >= (2, 9, 35)

    def kinds_to_adapt(self, oldest_facade: bool) -> set[str]:
        """Kinds whose stored form is not what this release sends."""
        kinds = set() if oldest_facade else {"action"}
        if self.number < (3, 2, 0):
            kinds |= {"model"}
        if self.major == 2:
            kinds |= {"unit", "machine", "remoteApplication"}
        return kinds

    def adapt(self, kind: str, entity: Json) -> Json:
        dropped: tuple[str, ...] = ()
        if kind == "action":
            dropped = ("parameters", "results")
        elif kind == "model":
            dropped = ("type", "cloud", "cloud-region", "version")
        elif kind == "remoteApplication":
            entity = entity if self.has_base else entity | {"offer-uuid": ""}
        else:
            entity = entity | {"series": series_of(entity["base"])}
            dropped = () if self.has_base else ("base",)
        return {key: value for key, value in entity.items() if key not in dropped}


def series_of(base: str) -> str:
    return SERIES.get(base.partition("@")[2], "")


def timestamp(moment: datetime, nanoseconds: int = 0) -> str:
    """Go's RFC3339Nano: up to nine fraction digits, without trailing zeros."""
    whole = moment.astimezone(UTC).isoformat(timespec="microseconds")[:26]
    return f"{whole}{nanoseconds:03}".rstrip("0").rstrip(".") + "Z"


def wire_status(current: str, message: str, since: str, version: str = "") -> Json:
    return {"current": current, "message": message, "since": since, "version": version}


def wire_ports(opened: Iterable[str]) -> Json:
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


def wire_endpoint(text: str, role: str, interface: str, scope: str) -> Json:
    application, _, name = text.partition(":")
    relation = {"name": name, "role": role, "interface": interface, "optional": False, "limit": 0, "scope": scope}
    return {"application-name": application, "relation": relation}


def default_fields(kind: str, now: str) -> Json:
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
        "remoteApplication": {"offer-url": "", "life": "alive", "status": wire_status("active", "", now)},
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


class Refusal(Exception):
    """A refusal, as the client will see it."""

    def __init__(self, message: str, code: str = "", info: Json | None = None) -> None:
        super().__init__(message)
        self.message, self.code, self.info = message, code, info


class Fault:
    """A lasting fault. It ends with `clear()`, or with its `with` block. `hits` counts what ran into it."""

    def __init__(self) -> None:
        self.hits = 0
        self._cleared = trio.Event()
        self._was_hit = trio.Event()

    def clear(self) -> None:
        self._cleared.set()

    async def wait_for_hits(self, count: int = 1) -> None:
        while self.hits < count:
            await self._was_hit.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()


class ActiveFault(Fault):
    """The controller's side of a fault. `target` is a model's UUID or an endpoint, or None for all."""

    def __init__(
        self, active: list["ActiveFault"], effect: str, at: str, target: str | None, error: Refusal | None = None
    ) -> None:
        super().__init__()
        self.times: int | None = None
        self.error = error or Refusal("")
        self.redirect_info: Json = {}
        self._active, self._place, self._target = active, (effect, at), target
        active.append(self)

    def clear(self) -> None:
        if self in self._active:
            self._active.remove(self)
        super().clear()

    def strikes(self, effect: str, at: str, target: str | None) -> bool:
        """Whether it applies. If so, that counts as a hit."""
        if self._place != (effect, at) or self._target not in (None, target):
            return False
        self.hits += 1
        self._was_hit.set()
        self._was_hit = trio.Event()
        if self.hits == self.times:
            self.clear()
        return True

    async def wait_until_cleared(self) -> None:
        await self._cleared.wait()


class ModelState:
    def __init__(self, uuid: str, name: str, owner: str, type: str) -> None:
        self.uuid, self.name, self.owner, self.type = uuid, name, owner, type
        self.tables: dict[str, dict[str, Row]] = {kind: {} for kind in ID_FIELDS}
        self.access = {owner: "admin"}
        # What only FullStatus tells.
        self.bases: dict[str, str] = {}
        self.channels: dict[str, str] = {}
        self.leaders: dict[str, str] = {}
        self.silent_agents: set[str] = set()
        self.rendered_status: dict[bool, bytes] = {}

    @property
    def entity(self) -> Json:
        return self.all("model")[self.uuid]

    def all(self, kind: str) -> dict[str, Json]:
        return {name: msgspec.json.decode(row[2]) for name, row in self.tables[kind].items()}


class State:
    """What `FakeJuju`, its models and its faults change, and its connections read."""

    def __init__(self, release: Release, clock: Callable[[], datetime], password: str, ports: list[int]) -> None:
        self.release, self.clock, self.ports = release, clock, ports
        self.revision = 0
        self.models: dict[str, ModelState] = {}
        self.watchers: set[AllWatcher] = set()
        self.faults: list[ActiveFault] = []
        self.passwords = {"admin": password}
        self.superusers = {"admin"}
        self.cookies: dict[str, str] = {}
        self.calls: Counter[str] = Counter()
        self.activity = trio.Event()

    def access(self, user: str, model: ModelState) -> str:
        return "admin" if user in self.superusers else model.access.get(user, "")

    def visible_to(self, user: str) -> list[ModelState]:
        return [model for model in self.models.values() if self.access(user, model)]

    def servers(self) -> list[list[Json]]:
        return [[{"value": "127.0.0.1", "type": "ipv4", "scope": "public", "port": port}] for port in self.ports]

    def count(self, method: str) -> None:
        self.calls[method] += 1
        self.notify()

    def notify(self) -> None:
        self.activity.set()
        self.activity = trio.Event()

    def strike(self, effect: str, at: str, target: str | None) -> ActiveFault | None:
        return next((fault for fault in self.faults if fault.strikes(effect, at, target)), None)

    async def wait_out_stalls(self, at: str, model: str | None) -> None:
        while fault := self.strike("stall", at, model):
            await fault.wait_until_cleared()

    def put(self, model: str, kind: str, name: str, entity: Json) -> None:
        self.put_encoded(model, kind, name, msgspec.json.encode(entity))

    def put_encoded(self, model: str, kind: str, name: str, encoded: bytes) -> None:
        table = self.models[model].tables[kind]
        existed = name in table
        self.revision += 1
        table[name] = (self.revision, kind, encoded)
        for watcher in self.watchers:
            watcher.note(model, kind, name, b"change", encoded, existed)

    def remove(self, model: str, kind: str, name: str) -> None:
        _, _, encoded = self.models[model].tables[kind].pop(name)
        self.revision += 1
        for watcher in self.watchers:
            watcher.note(model, kind, name, b"remove", encoded, True)


class AllWatcher:
    """An AllWatcher (one model) or AllModelWatcher (`model` is None)."""

    def __init__(self, state: State, model: str | None, release: Release, *, oldest: bool, offers: bool) -> None:
        self.model = model
        self.started = False
        self.error: Refusal | None = None
        self._state = state
        self._release = release
        self._adapted = release.kinds_to_adapt(oldest)
        self._hidden = "" if offers else "applicationOffer"
        # Per entity: whether the client has seen it, the verb and the latest state.
        self._pending: dict[tuple[str, str, str], tuple[bool, bytes, bytes]] = {}
        self._injected: list[bytes] = []
        self._wake = trio.Event()
        self._waiting = 0
        state.watchers.add(self)

    @property
    def idle(self) -> bool:
        return self._waiting > 0 and not self._has_news()

    def note(self, model: str, kind: str, name: str, verb: bytes, encoded: bytes, existed: bool) -> None:
        if not self.started or self.model not in (None, model) or kind == self._hidden:
            return
        earlier = self._pending.pop((model, kind, name), None)
        seen = earlier[0] if earlier else existed
        if seen or verb == b"change":
            self._pending[model, kind, name] = (seen, verb, encoded)
            self._wake.set()

    def inject(self, deltas: Iterable[bytes]) -> None:
        self._injected.extend(deltas)
        self._wake.set()

    def stop(self, error: Refusal | None = None) -> None:
        self.error = self.error or error or Refusal("watcher was stopped")
        self._state.watchers.discard(self)
        self._wake.set()

    async def wait(self) -> None:
        self._waiting += 1
        try:
            while not self._has_news():
                if self._wake.is_set():
                    self._wake = trio.Event()
                await self._wake.wait()
        finally:
            self._waiting -= 1

    def take(self) -> list[bytes]:
        """The response to a `Next` call, in pieces, so that a snapshot is copied once."""
        if self.error:
            raise self.error
        if self.started:
            deltas = ((key[1], verb, encoded) for key, (_, verb, encoded) in self._pending.items())
        else:
            deltas = ((kind, b"change", encoded) for _, kind, encoded in self._snapshot())
        pieces: list[bytes] = []
        for kind, verb, encoded in deltas:
            pieces += (b",", _OPENINGS[kind, verb], self._adapt(kind, encoded), b"]")
        for delta in self._injected:
            pieces += (b",", delta)
        pieces[:1] = [b'{"deltas":[']
        pieces.append(b"]}")
        self.started, self._pending, self._injected = True, {}, []
        return pieces

    def _has_news(self) -> bool:
        return bool(not self.started or self.error or self._pending or self._injected)

    def _snapshot(self) -> list[Row]:
        rows: list[Row] = []
        for model in self._state.models.values():
            if self.model in (None, model.uuid):
                for kind, table in model.tables.items():
                    if kind != self._hidden:
                        rows += table.values()
        rows.sort(key=itemgetter(0))
        return rows

    def _adapt(self, kind: str, encoded: bytes) -> bytes:
        if kind in self._adapted:
            return msgspec.json.encode(self._release.adapt(kind, msgspec.json.decode(encoded)))
        return encoded
