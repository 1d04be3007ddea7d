"""The stored objects and their history; and deletion, with the work of the controllers that collect garbage."""

import copy
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import msgspec

from cachewatch.base import format_time
from cachewatch.cache import at
from cachewatch.server.kubernetes import too_old
from cachewatch.tasks import wall_time

from ._rules import IN_USE
from ._types import DEFINITIONS, Json, NotModelled, Type, built_in_types, defined_types

#: The namespace, which may be empty, and the name.
Place: TypeAlias = tuple[str, str]
Found: TypeAlias = tuple[str, Json]

_HISTORY_BYTES = 64 * 2**20
_FOREGROUND, _ORPHAN = "foregroundDeletion", "orphan"
_FINALIZERS = {"Foreground": [_FOREGROUND], "Orphan": [_ORPHAN], "Background": []}


class Change(NamedTuple):
    version: int
    resource: str
    old: Json | None
    new: Json | None
    size: int


def timestamp(later: int = 0) -> str:
    return format_time(int(wall_time()) + later)


def place_of(value: Json) -> Place:
    return value["metadata"].get("namespace", ""), value["metadata"]["name"]


def with_metadata(value: Json, **fields: object) -> Json:
    """A copy with these fields, of which None and an empty list are left out."""
    metadata = {name: item for name, item in (value["metadata"] | fields).items() if item not in (None, [])}
    return value | {"metadata": metadata}


class Storage:
    """A stored object is never changed, so history can share it."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.version = 1
        #: No list or watch can start before this version.
        self.oldest = 1
        self.types = list(built_in_types())
        self.tables: defaultdict[str, dict[Place, Json]] = defaultdict(dict)
        self._changed = changed
        self._history: deque[Change] = deque()
        self._history_size = 0
        self._unsettled: deque[tuple[str, Place]] = deque()

    def changes_since(self, version: int) -> list[Change]:
        if version < self.oldest:
            raise too_old(version, self.oldest)
        return list(itertools.takewhile(lambda each: each.version > version, reversed(self._history)))[::-1]

    def table_at(self, resource: str, version: int) -> dict[Place, Json]:
        table = dict(self.tables[resource])
        for change in reversed(self.changes_since(version)):
            if change.resource == resource and change.old:
                table[place_of(change.old)] = change.old
            elif change.resource == resource and change.new:
                del table[place_of(change.new)]
        return table

    def compact(self) -> None:
        self.oldest = self.version = self.version + 1
        self._history.clear()
        self._history_size = 0

    def put(self, resource: str, new: Json) -> Json:
        """Store it, unless that would change nothing. One that nothing holds back any longer is removed."""
        place, metadata = place_of(new), new["metadata"]
        old = self.tables[resource].get(place)
        is_due = "deletionTimestamp" in metadata and not metadata.get("deletionGracePeriodSeconds")
        if is_due and not self._is_held(resource, new):
            self._record(resource, place, None)
            return new
        if old is not None and msgspec.json.encode(old, order="sorted") == msgspec.json.encode(new, order="sorted"):
            return old
        self._record(resource, place, new := with_metadata(new, resourceVersion=str(self.version + 1)))
        return new

    def delete(
        self, resource: str, old: Json, propagation: str | None = None, grace: int | None = None
    ) -> tuple[Json, bool]:
        """The object as the deletion leaves it, and whether it stays for now."""
        metadata, finalizers = old["metadata"], at(old, "metadata.finalizers", [])
        if propagation is None and resource == "jobs.batch" and _FOREGROUND not in finalizers:
            propagation = "Orphan"
        if propagation is not None:
            finalizers = [each for each in finalizers if each not in (_FOREGROUND, _ORPHAN)] + _FINALIZERS[propagation]
        if resource != "pods" or not at(old, "spec.nodeName") or at(old, "status.phase") in ("Succeeded", "Failed"):
            grace = 0
        grace = at(old, "spec.terminationGracePeriodSeconds") if grace is None else grace
        new = with_metadata(old, finalizers=finalizers)
        if grace < metadata.get("deletionGracePeriodSeconds", grace + 1):
            new = with_metadata(new, deletionTimestamp=timestamp(grace), deletionGracePeriodSeconds=grace)
        if "deletionTimestamp" not in metadata and "generation" in metadata:
            new = with_metadata(new, generation=metadata["generation"] + 1)
        if resource == "namespaces":
            since = metadata.get("deletionTimestamp", timestamp())
            new = with_metadata(new, deletionTimestamp=since, deletionGracePeriodSeconds=None)
            new["status"] = new["status"] | {"phase": "Terminating"}
        new = self.put(resource, new)
        stays = place_of(old) in self.tables[resource]
        return new if stays or resource == "pods" else old, stays

    def collect_garbage(self) -> None:
        """Do at once what the controllers of owners, namespaces, definitions and claims would soon do."""
        while self._unsettled:
            resource, place = self._unsettled.popleft()
            if (value := self.tables[resource].get(place)) is not None:
                (self._finalize if "deletionTimestamp" in value["metadata"] else self._check_owners)(resource, value)

    def _record(self, resource: str, place: Place, new: Json | None) -> None:
        old = self.tables[resource].pop(place, None)
        if new is not None:
            self.tables[resource][place] = new
        self.version += 1
        self._history.append(Change(self.version, resource, old, new, len(msgspec.json.encode(new or old))))
        self._history_size += self._history[-1].size
        while self._history_size > _HISTORY_BYTES:
            dropped = self._history.popleft()
            self.oldest, self._history_size = dropped.version, self._history_size - dropped.size
        if resource == DEFINITIONS:
            defined = (type for each in self.tables[resource].values() for type in defined_types(copy.deepcopy(each)))
            self.types = [*built_in_types(), *defined]
        self._unsettled += [(resource, place), ("namespaces", ("", place[0])), (DEFINITIONS, ("", resource))]
        if old is not None:
            self._unsettled += [("persistentvolumeclaims", each) for each in _claims(old)]
            related = [*filter(None, self._owners(old)), *(self._dependents(old) if new is None else ())]
            self._unsettled += [(name, place_of(each)) for name, each in related]
        self._changed()

    def _is_held(self, resource: str, value: Json) -> bool:
        is_new = "deletionTimestamp" not in self.tables[resource][place_of(value)]["metadata"]
        holds_others = resource in ("namespaces", DEFINITIONS)
        return "finalizers" in value["metadata"] or (holds_others and (is_new or bool(self._contents(resource, value))))

    def _all(self) -> Iterator[Found]:
        return ((resource, each) for resource, table in self.tables.items() for each in table.values())

    def _contents(self, resource: str, value: Json) -> list[Found]:
        name = value["metadata"]["name"]
        if resource == "namespaces":
            return [found for found in self._all() if place_of(found[1])[0] == name]
        return [(name, each) for each in self.tables[name].values()] if resource == DEFINITIONS else []

    def _dependents(self, owner: Json) -> list[Found]:
        uid = owner["metadata"]["uid"]
        return [found for found in self._all() if any(each["uid"] == uid for each in _references(found[1]))]

    def _type_of(self, reference: Json) -> Type | None:
        named = (reference["apiVersion"], reference["kind"])
        return next((each for each in self.types if (each.resource.api_version, each.resource.kind) == named), None)

    def _owners(self, value: Json) -> Iterator[Found | None]:
        """For each reference, the owner if it is there."""
        for reference in _references(value):
            type = self._type_of(reference)
            namespace = place_of(value)[0] if type and type.resource.namespaced else ""
            owner = type and self.tables[type.name].get((namespace, reference["name"]))
            yield (type.name, owner) if type and owner and owner["metadata"]["uid"] == reference["uid"] else None

    def _check_owners(self, resource: str, value: Json) -> None:
        references, owners = _references(value), list(self._owners(value))
        for reference, type in zip(references, map(self._type_of, references), strict=True):
            if type and not type.schema:
                raise NotModelled(f"an owner of kind {reference['kind']}")
            if type is None or (type.resource.namespaced and not place_of(value)[0]):
                return  # the collector can't look this owner up, so the object stays for ever
        solid = [ref for ref, owner in zip(references, owners, strict=True) if owner and not _waits(owner[1])]
        if solid and solid != references:
            self.put(resource, with_metadata(value, ownerReferences=solid))
        elif references and not solid:
            own = {_FOREGROUND, _ORPHAN} & set(at(value, "metadata.finalizers", ()))
            must_wait = any(owners) and self._dependents(value)
            self.delete(resource, value, "Foreground" if must_wait else None if own else "Background")

    def _finalize(self, resource: str, value: Json) -> None:
        finalizers, uid = at(value, "metadata.finalizers", []), value["metadata"]["uid"]
        for name, each in self._contents(resource, value):
            if "deletionTimestamp" not in each["metadata"]:
                self.delete(name, each, "Background")
        for name, each in self._dependents(value) if {_ORPHAN, _FOREGROUND} & set(finalizers) else ():
            if _ORPHAN in finalizers:
                self.put(name, with_metadata(each, ownerReferences=[r for r in _references(each) if r["uid"] != uid]))
            elif "deletionTimestamp" not in each["metadata"]:
                self._check_owners(name, each)
        references = (reference for _, each in self._dependents(value) for reference in _references(each))
        is_blocked = any(each["uid"] == uid and each.get("blockOwnerDeletion") for each in references)
        users = (pod for pod in self.tables["pods"].values() if at(pod, "spec.nodeName"))
        is_used = IN_USE in finalizers and any(place_of(value) in _claims(pod) for pod in users)
        done = (_ORPHAN, None if is_blocked else _FOREGROUND, None if is_used else IN_USE)
        if self.tables[resource].get(place_of(value)) is value:
            self.put(resource, with_metadata(value, finalizers=[each for each in finalizers if each not in done]))


def _references(value: Json) -> list[Json]:
    return value["metadata"].get("ownerReferences", [])  # type: ignore[no-any-return]


def _claims(pod: Json) -> list[Place]:
    volumes = at(pod, "spec.volumes", ()) if pod["kind"] == "Pod" else ()
    return [(place_of(pod)[0], name) for each in volumes if (name := at(each, "persistentVolumeClaim.claimName"))]


def _waits(owner: Json) -> bool:
    return "deletionTimestamp" in owner["metadata"] and _FOREGROUND in at(owner, "metadata.finalizers", ())
