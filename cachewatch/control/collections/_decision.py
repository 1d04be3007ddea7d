"""One pass over a collection, as a decision: what to report, and what to write. No I/O."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from cachewatch.store import Record
from cachewatch.store._store import same_data

from ._index import Index, child_name, end_of
from ._spec import Spec
from ._watch import Reading

Row = Mapping[str, str]

#: Outcomes that a read which fails for the moment does nothing to disprove.
_OF_THE_RECORD = ("NotFound", "Invalid")


def row(key: str, outcome: str, name: str = "", message: str = "") -> Row:
    """An entry's line in the status."""
    return (
        {"key": key, "outcome": outcome} | ({"name": name} if name else {}) | ({"message": message} if message else {})
    )


@attrs.define
class Decision:
    rows: dict[str, Row] = attrs.Factory(dict)
    #: By key: a new child's name and spec, and a child with the spec that it should have.
    create: dict[str, tuple[str, Mapping[str, Any]]] = attrs.Factory(dict)
    update: dict[str, tuple[Record, Mapping[str, Any]]] = attrs.Factory(dict)
    #: Children whose record has ended, and those whose entry has left the index.
    ended: list[Record] = attrs.Factory(list)
    unlisted: list[Record] = attrs.Factory(list)
    #: The keys of records that have run out since they were read, unless they have been extended meanwhile.
    to_read_again: list[str] = attrs.Factory(list)
    #: The Unix time at which the decision changes by itself.
    expires_at: float = math.inf


class Situation:
    """A collection, its index and every record of the child kind."""

    def __init__(self, collection: Record, spec: Spec, index: Index, children: Iterable[Record]) -> None:
        self._uid = collection.uid
        self._spec = spec
        self._index = index
        self._before = previous_rows(collection, spec)
        self._names: set[str] = set()
        self._bound: dict[str, Record] = {}
        self._owned: list[Record] = []
        for child in children:
            self._names.add(child.name)
            address = self._address_of(child)
            if is_ours := self._owns(child):
                self._owned.append(child)
            if address and (is_ours or address not in self._bound):
                self._bound[address] = child
        for child in self._owned:  # it follows its collection to another source or index, if no other is bound there
            if address := stated_address(child):
                self._bound.setdefault(spec.address(address.rpartition("/")[2]), child)

    def keys_to_read(self) -> list[str]:
        """The live entries whose record has a say."""
        return [key for key in self._index.live if self._needs_record(key)]

    def decide(self, readings: Mapping[str, Reading], now: float) -> Decision:
        """`readings` holds the record of each of `keys_to_read`."""
        decision = Decision(expires_at=self._index.next_expiry)
        taken = set(self._names)
        for key in self._index.live:
            if (child := self._bound.get(self._spec.address(key))) is None:
                decision.rows[key] = self._unbound(key, readings.get(key), now, taken, decision)
            elif self._owns(child):
                decision.rows[key] = self._ours(key, child, readings.get(key), now, decision)
            else:
                decision.rows[key] = row(key, "BoundBy", child.name)
        if self._spec.prune:
            decision.unlisted = [child for child in self._owned if child.deleted_at is None and self._has_left(child)]
        return decision

    def _ours(self, key: str, child: Record, reading: Reading | None, now: float, decision: Decision) -> Row:
        if reading is None:
            return row(key, "Ended") if self._had_ended(key) else row(key, "Deleting", child.name)
        end, problem = self._end(key, reading)
        if problem is not None:  # the child stays as it is
            return row(key, "Bound", child.name, problem.get("message", "its record is missing"))
        if self._spec.prune and now - reading.age < end <= now:
            decision.to_read_again.append(key)
            return row(key, "Bound", child.name)
        if self._spec.prune and end <= now:
            decision.ended.append(child)
            return row(key, "Ended")
        if self._spec.prune:
            decision.expires_at = min(decision.expires_at, end)
        if not same_data(child.spec, spec := {**child.spec, **self._child_spec(key, reading)}):
            decision.update[key] = (child, spec)
        return row(key, "Bound", child.name)

    def _unbound(self, key: str, reading: Reading | None, now: float, taken: set[str], decision: Decision) -> Row:
        name = child_name(key)
        if reading is None:
            return row(key, "NameConflict", name)
        end, problem = self._end(key, reading)
        if self._had_ended(key) and (problem is not None or end <= now):
            return row(key, "Ended")
        if name in taken:
            return row(key, "NameConflict", name)
        if problem is not None:
            stays = reading.failure == "transient" and self._before.get(key, {}).get("outcome") in _OF_THE_RECORD
            return self._before[key] if stays else problem
        if end <= now:
            return row(key, "Ended")
        taken.add(name)
        decision.create[key] = (name, self._child_spec(key, reading))
        if self._spec.prune:
            decision.expires_at = min(decision.expires_at, end)
        return row(key, "Bound", name)

    def _end(self, key: str, reading: Reading) -> tuple[float, Row | None]:
        """When the record ends, or the row that says why it is of no use."""
        if reading.absent:
            return math.inf, row(key, "NotFound")
        if reading.document is None:
            return math.inf, row(key, "Invalid" if reading.failure == "invalid" else "ReadFailed", "", reading.message)
        try:
            return end_of(reading.document.data, ephemeral=self._spec.ephemeral), None
        except ValueError as error:
            return math.inf, row(key, "Invalid", "", str(error))

    def _needs_record(self, key: str) -> bool:
        if (child := self._bound.get(self._spec.address(key))) is not None:
            return self._owns(child) and child.deleted_at is None
        return self._had_ended(key) or child_name(key) not in self._names

    def _has_left(self, child: Record) -> bool:
        """A child that is bound to no record was not made by us, and is left alone."""
        if (address := self._address_of(child)) is None:
            return False
        key = address.rpartition("/")[2]
        here = self._spec.address(key)
        return not self._index.may_list(key) or (address != here and self._bound.get(here) is not child)

    def _had_ended(self, key: str) -> bool:
        return self._before.get(key, {}).get("outcome") == "Ended"

    def _owns(self, child: Record) -> bool:
        return any(owner.uid == self._uid and owner.controller for owner in child.owners)

    def _address_of(self, child: Record) -> str | None:
        if address := stated_address(child):
            return address
        return self._spec.address(child.name) if child.spec.get("source") == self._spec.source else None

    def _child_spec(self, key: str, reading: Reading) -> dict[str, Any]:
        assert reading.document is not None
        return {"source": self._spec.source, "record_address": self._spec.address(key), "record": reading.document.data}


def stated_address(child: Record) -> str | None:
    for part in (child.status, child.spec):
        if isinstance(address := part.get("record_address"), str) and address:
            return address
    return None


def previous_rows(collection: Record, spec: Spec) -> dict[str, Row]:
    """The rows in the status, if they are of this index. They are the memory of what has ended."""
    rows = collection.status.get("entries")
    if collection.status.get("index") != spec.address(spec.index_name) or not isinstance(rows, list):
        return {}
    return {each["key"]: each for each in rows if isinstance(each, Mapping) and isinstance(each.get("key"), str)}
