"""What the fake controller holds: entities as each release sends them, users, watchers and lasting faults.

Entities are kept encoded: a million fit in memory, and a snapshot is one join.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from operator import itemgetter
from typing import Self

import attrs
import msgspec
import trio

from cachewatch.juju.protocol import ID_FIELDS, AllWatcher, Json, Refusal, Release
from cachewatch.tasks import Signal

NEVER = "0001-01-01T00:00:00Z"

# Revision of the last modification, kind, and the entity as JSON.
Row = tuple[int, str, bytes]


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


class Fault:
    """A lasting fault. It ends with `clear()`, or with its `with` block.

    Attributes:
        hits: How often something has run into it.
    """

    def __init__(self) -> None:
        self.hits = 0
        self._cleared = trio.Event()
        self._was_hit = Signal()

    def clear(self) -> None:
        """End the fault."""
        self._cleared.set()

    async def wait_for_hits(self, count: int = 1) -> None:
        """Wait until `hits` is at least `count`."""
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
        if self.hits == self.times:
            self.clear()
        return True

    async def wait_until_cleared(self) -> None:
        await self._cleared.wait()


@attrs.frozen
class Pod:
    status: Json
    address: str
    ports: list[str]
    # The workload's status, while a crash loop hides it.
    hidden: Json | None


class ModelState:
    def __init__(self, uuid: str, name: str, owner: str, type: str) -> None:
        self.uuid, self.name, self.owner, self.type = uuid, name, owner, type
        self.tables: dict[str, dict[str, Row]] = {kind: {} for kind in ID_FIELDS}
        self.access = {owner: "admin"}
        self.sequences: Counter[str] = Counter()
        self.ties = random.Random(uuid)
        # What only FullStatus tells.
        self.bases: dict[str, str] = {}
        self.channels: dict[str, str] = {}
        self.leaders: dict[str, str] = {}
        self.silent_agents: set[str] = set()
        self.pods: dict[str, Pod] = {}
        self.operators: dict[str, Json] = {}
        self.relation_statuses: dict[str, Json] = {}
        self.workload_versions: dict[str, str] = {}
        # For admins and for others: the pieces of the answer, each a list of what it may be.
        self.rendered_status: dict[bool, list[list[bytes]]] = {}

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
        self.watchers: set[FakeWatcher] = set()
        self.faults: list[ActiveFault] = []
        self.passwords = {"admin": password}
        self.superusers = {"admin"}
        self.cookies: dict[str, str] = {}
        self.calls: Counter[str] = Counter()
        self.calls_by_connection: list[int] = []
        # For each model that has migrated away: the users that it had, and where it went.
        self.migrated: dict[str, tuple[set[str], Json]] = {}
        self.activity = Signal()

    def access(self, user: str, model: ModelState) -> str:
        return "admin" if user in self.superusers else model.access.get(user, "")

    def visible_to(self, user: str) -> list[ModelState]:
        return [model for model in self.models.values() if self.access(user, model)]

    def servers(self) -> list[list[Json]]:
        return [[{"value": "127.0.0.1", "type": "ipv4", "scope": "public", "port": port}] for port in self.ports]

    def whereabouts(self, uuid: str, name: str, ca_cert: str) -> Json:
        """What a redirect to this controller says."""
        names = {"controller-tag": f"controller-{uuid}", "controller-alias": name}
        return {"servers": self.servers(), "ca-cert": ca_cert, **names}

    def snapshot(self, uuid: str | None) -> list[Row]:
        rows: list[Row] = []
        for model in self.models.values():
            if uuid in (None, model.uuid):
                for table in model.tables.values():
                    rows += table.values()
        rows.sort(key=itemgetter(0))
        return rows

    def count(self, method: str) -> None:
        self.calls[method] += 1
        self.activity.set()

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


class FakeWatcher(AllWatcher[bytes]):
    """It is among the state's watchers until it stops, and takes its snapshot at the first `Next`."""

    def __init__(self, state: State, model: str | None, *, offers: bool) -> None:
        super().__init__(model)
        self._state, self._release = state, state.release
        self._adapted = self._release.kinds_to_adapt()
        self._hidden = "" if offers else "applicationOffer"
        self._injected: list[bytes] = []
        state.watchers.add(self)

    @property
    def idle(self) -> bool:
        return self.waiting > 0 and not self.has_news()

    def encode(self, kind: str, entity: bytes) -> bytes:
        if kind in self._adapted:
            return msgspec.json.encode(self._release.adapt(kind, msgspec.json.decode(entity)))
        return entity

    def note(self, model: str, kind: str, name: str, verb: bytes, entity: bytes, existed: bool) -> None:
        if self.started and self.model in (None, model) and kind != self._hidden:
            super().note(model, kind, name, verb, entity, existed)

    def inject(self, deltas: Iterable[bytes]) -> None:
        self._injected.extend(deltas)
        self._wake.set()

    def stop(self, error: Refusal | None = None) -> None:
        super().stop(error)
        self._state.watchers.discard(self)

    def has_news(self) -> bool:
        return not self.started or bool(self._injected) or super().has_news()

    def take(self, extra: Iterable[bytes] = ()) -> Iterator[bytes]:
        if not self.started:
            rows = self._state.snapshot(self.model)
            self.begin((kind, b"change", entity) for _, kind, entity in rows if kind != self._hidden)
        injected, self._injected = self._injected, []
        return super().take([*extra, *injected])
