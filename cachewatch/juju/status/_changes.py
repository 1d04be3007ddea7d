"""Reads one model's status, time after time, and works out what has changed.

A status is cut into pieces (a machine with its containers, a unit with its subordinates, ...) and a piece whose bytes
are as before is not decoded again, so a poll costs little more than a scan of the reply.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import attrs
import msgspec
import trio

from cachewatch.cache import Bad, Op, Put, Remove, field_names
from cachewatch.juju.model import (
    TOO_DEEP,
    Application,
    ModelRef,
    Status,
    Unit,
    ValuePool,
    reason_of,
    with_failed_relation,
)

from . import _wire as wire
from ._entities import Builder, CharmFacts, error_in, join_relations

Ops = tuple[Put | Bad, ...]

# Children before parents, as they are removed.
_KINDS = ("relation", "unit", "machine", "offer", "remote-application", "application", "model")
_MAX_GENERATIONS = 8
_PAUSE_EVERY = 500  # entities decoded
_gist = attrgetter("current", "message", "version", "data")
_NO_FACTS = CharmFacts()


class StatusChanges(NamedTuple):
    ops: list[Op]
    #: The ops are the whole model, rather than what differs from the last reading.
    complete: bool


@attrs.define
class _ApplicationPiece:
    ops: Ops
    facts: CharmFacts
    relations: bytes
    #: The facts of every application when `units` were read: subordinates depend on those of another.
    context: Hashable = None
    units: dict[int, Ops] = attrs.Factory(dict)


class StatusReader:
    def __init__(self, pool: ValuePool, *, live: bool) -> None:
        self._pool = pool
        self._live = live
        self._setting: Hashable = None
        self._pieces: dict[Hashable, Ops] = {}
        self._applications: dict[str, tuple[int, _ApplicationPiece]] = {}
        self._puts: dict[str, dict[str, Put]] = {kind: {} for kind in _KINDS}
        self._had_bad = False

    async def read(
        self,
        status: bytes | msgspec.Raw,
        name_model: Callable[[str], ModelRef],
        *,
        everything: bool,
        from_yaml: bool = False,
    ) -> StatusChanges:
        """Raises `ValueError` if it is no status at all. `name_model` is given the model's name as status has it."""
        decoders = wire.LENIENT if from_yaml else wire.STRICT
        try:
            document: wire.Document = decoders[wire.Document](status)
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        self._pool.trim()
        ref = name_model(document.model.name)
        builder = Builder(self._pool, ref, document.model.type == "caas", self._live)
        if (setting := (ref.uuid, builder.is_kubernetes)) != self._setting:
            self._setting, self._pieces, self._applications = setting, {}, {}
        reading = _Pass(builder, decoders, self._puts, self._pieces)
        applications = await reading.run(document, self._applications)
        self._pieces, self._applications = reading.pieces, applications
        return self._compare(reading.found, ref.uuid, everything)

    def _compare(self, found: list[Put | Bad], scope: str, everything: bool) -> StatusChanges:
        before, self._puts = self._puts, {kind: {} for kind in _KINDS}
        now = self._puts
        has_bad = False
        for op in found:
            if isinstance(op, Put):
                now[op.kind][op.name] = op
            else:
                has_bad = True
        # Only a sweep knows what to spare for a bad item, and when to stop.
        complete = everything or has_bad or self._had_bad
        self._had_bad = has_bad
        if complete:
            return StatusChanges([*found], True)
        ops: list[Op] = []
        for kind in reversed(_KINDS):
            old = before[kind]
            ops += [op for name, op in now[kind].items() if old.get(name) is not op]
        for kind in _KINDS:
            ops += [Remove(kind, name, scope) for name in before[kind] if name not in now[kind]]
        return StatusChanges(ops, False)


class _Pass:
    """One reading. `found` gets an op for every entity; one that has not changed gets the very op it had before."""

    def __init__(
        self, builder: Builder, decoders: wire.Decoders, puts: dict[str, dict[str, Put]], pieces: dict[Hashable, Ops]
    ) -> None:
        self.found: list[Put | Bad] = []
        self.pieces: dict[Hashable, Ops] = {}
        self._builder = builder
        self._scope = builder.ref.uuid
        self._decoders = decoders
        self._old_puts = puts
        self._old_pieces = pieces
        self._facts: dict[str, CharmFacts] = {}
        self._decoded = 0

    async def run(
        self, document: wire.Document, applications: dict[str, tuple[int, _ApplicationPiece]]
    ) -> dict[str, tuple[int, _ApplicationPiece]]:
        builder = self._builder
        self.found.append(self._op("model", builder.ref.name, partial(builder.model, document.model)))
        applications = await self._read_applications(document.applications or {}, applications)
        remotes = document.remote_applications or document.application_endpoints or {}
        sections: list[tuple[Iterable[tuple[str, msgspec.Raw]], Callable[[str, msgspec.Raw], Iterable[Put | Bad]]]] = [
            (remotes.items(), self._remote_application),
            ((document.offers or {}).items(), self._offer),
            ((document.machines or {}).items(), self._machine),
            ((("", raw) for raw in document.relations or ()), self._relation),
        ]
        for section, (entries, read) in enumerate(sections):
            for name, raw in entries:
                self._add_piece(hash((section, name, bytes(raw))), read, name, raw)
                if self._decoded > _PAUSE_EVERY:
                    await self._pause()
        if document.model.cloud_tag is None and document.relations is None:
            listed = {name: piece.relations for name, (_, piece) in applications.items()}
            listed |= {name: self._relations_of(raw) for name, raw in remotes.items()}
            self._add_piece(hash(tuple(listed.items())), self._joined_relations, listed)
        self._look_across(document.applications or {})
        return applications

    def _look_across(self, applications: dict[str, msgspec.Raw]) -> None:
        """Mend what depends on more than an entity's own piece, and so can't be kept with it."""
        puts = [(position, op) for position, op in enumerate(self.found) if type(op) is Put and _looks_across(op)]
        relations = {op.value.id: op.value for _, op in puts if op.kind == "relation"}
        for position, op in puts:
            value, old = op.value, self._old_puts[op.kind].get(op.name)
            if op.kind == "unit":
                value = with_failed_relation(value, relations)
            elif op.kind == "application" and old and self._is_tie(old.value.status, value, applications):
                value = attrs.evolve(value, status=old.value.status)
            if value is not op.value:
                self.found[position] = self._put(op.kind, op.name, value)

    def _is_tie(self, old: Status, application: Application, raws: dict[str, msgspec.Raw]) -> bool:
        """Whether Juju has only picked another unit to speak for the application, and the last one still could."""
        new = application.status
        if old.current != new.current or _gist(old) == _gist(new):
            return False
        old_stands = new_is_lent = False
        for unit in self._units_of(application, raws):
            shown, held = unit.workload_status, self._old_puts["unit"].get(unit.name)
            if unit.agent_status.current == "lost" and shown.current == "unknown":
                # What it last said is hidden, but for the time, and still counts.
                old_stands |= shown.since == old.since
                new_is_lent |= shown.since == new.since
            elif held is not None and _says(held.value.workload_status, shown):
                old_stands |= _says(shown, old)
                new_is_lent |= _says(shown, new) and shown.since == new.since
        return old_stands and new_is_lent

    def _units_of(self, application: Application, raws: dict[str, msgspec.Raw]) -> Iterator[Unit]:
        """As this status has them: a held unit may have an older `since`."""
        principals = application.subordinate_to or (application.name,)
        levels = [self._units_in(raws[name]) for name in principals if name in raws]
        for units in levels:
            for name, raw in (units or {}).items():
                with contextlib.suppress(ValueError, RecursionError):  # it is reported elsewhere
                    unit: wire.Unit = self._decoders[wire.Unit](raw)
                    if name.startswith(f"{application.name}/"):
                        yield self._builder.unit(name, unit, _NO_FACTS, "", "")
                    else:
                        levels.append(unit.subordinates)

    async def _pause(self) -> None:
        self._decoded = 0
        self._builder.pool.trim()
        await trio.lowlevel.checkpoint()

    def _add_piece(self, key: int, read: Callable[..., Iterable[Put | Bad]], *arguments: object) -> None:
        ops = self.pieces[key] = self._old_pieces.get(key) or tuple(read(*arguments))
        self.found += ops

    async def _read_applications(
        self, raws: dict[str, msgspec.Raw], before: dict[str, tuple[int, _ApplicationPiece]]
    ) -> dict[str, tuple[int, _ApplicationPiece]]:
        pieces: dict[str, tuple[int, _ApplicationPiece]] = {}
        unit_raws: dict[str, wire.Children] = {}
        for name, raw in raws.items():
            digest, (old_digest, old) = hash(bytes(raw)), before.get(name, (None, None))
            if old is None or digest != old_digest:
                old, unit_raws[name] = self._application(name, raw, old)
            pieces[name] = digest, old
            self._facts[name] = old.facts
            self.found += old.ops
        context = hash(tuple(self._facts.items()))
        for name, (digest, piece) in pieces.items():
            if name in unit_raws or piece.context != context:
                units = unit_raws[name] if name in unit_raws else self._units_in(raws[name])
                read = await self._read_units(units or {}, piece.units if piece.context == context else {})
                pieces[name] = digest, (piece := attrs.evolve(piece, context=context, units=read))
            for ops in piece.units.values():
                self.found += ops
        return pieces

    async def _read_units(self, raws: dict[str, msgspec.Raw], before: dict[int, Ops]) -> dict[int, Ops]:
        units = {}
        for name, raw in raws.items():
            key = hash((name, bytes(raw)))
            units[key] = before.get(key) or tuple(self._unit(name, raw))
            if self._decoded > _PAUSE_EVERY:
                await self._pause()
        return units

    def _application(
        self, name: str, raw: msgspec.Raw, old: _ApplicationPiece | None
    ) -> tuple[_ApplicationPiece, wire.Children]:
        op, found = self._entity("application", name, raw, wire.Application, self._builder.application)
        facts, relations = (old.facts, old.relations) if old else (_NO_FACTS, b"")
        if isinstance(op, Put):
            value: Application = op.value
            facts, relations = CharmFacts(value.charm_url, value.base, value.series), bytes(found.relations)
        piece = _ApplicationPiece((op, *self._unseen(op, found, "unit")), facts, relations)
        if old is not None:
            piece.context, piece.units = old.context, old.units
        return piece, found and found.units

    def _unit(
        self, name: str, raw: msgspec.Raw, principal: str = "", machine: str = "", generation: int = 0
    ) -> Iterator[Put | Bad]:
        def build(name: str, found: wire.Unit) -> object:
            facts = self._facts.get(name.partition("/")[0], _NO_FACTS)
            return self._builder.unit(name, found, facts, principal, found.machine or machine)

        op, found = self._entity("unit", name, raw, wire.Unit, build, generation)
        yield op
        yield from self._unseen(op, found, "unit")
        for child, inner in ((found and found.subordinates) or {}).items():
            yield from self._unit(child, inner, name, str(found.machine or machine), generation + 1)

    def _machine(self, name: str, raw: msgspec.Raw, generation: int = 0) -> Iterator[Put | Bad]:
        op, found = self._entity("machine", name, raw, wire.Machine, self._builder.machine, generation)
        yield op
        yield from self._unseen(op, found, "machine")
        for child, inner in ((found and found.containers) or {}).items():
            yield from self._machine(child, inner, generation + 1)

    def _remote_application(self, name: str, raw: msgspec.Raw) -> Ops:
        build = self._builder.remote_application
        return self._entity("remote-application", name, raw, wire.RemoteApplication, build)[:1]

    def _offer(self, name: str, raw: msgspec.Raw) -> Ops:
        return self._entity("offer", name, raw, wire.Offer, self._builder.offer)[:1]

    def _relation(self, _: str, raw: msgspec.Raw) -> Ops:
        try:
            found = self._decoders[wire.Relation](raw)
        except (ValueError, RecursionError) as error:
            return (Bad(reason_of(error), "relation", None, self._scope),)
        return (self._op("relation", found.key, partial(self._builder.relation, found)),)

    def _relations_of(self, raw: msgspec.Raw) -> bytes:
        found = self._decoders.or_none(wire.HasRelations, raw)
        return bytes(found.relations) if found else b""

    def _joined_relations(self, listed: dict[str, bytes]) -> Iterator[Put | Bad]:
        related = {}
        for name, text in listed.items():
            try:
                related[name] = self._decoders[wire.RelatedByEndpoint](text or b"null")
            except (ValueError, RecursionError) as error:
                yield Bad(f"the relations of {name}: {reason_of(error)}", "relation", None, self._scope)
        for relation in join_relations(self._builder, related):
            yield self._put("relation", relation.key, relation)

    def _entity(
        self, kind: str, name: str, raw: msgspec.Raw, shape: type, build: Callable[[str, Any], object], depth: int = 0
    ) -> tuple[Put | Bad, Any]:
        """Return the op, and as much of the entry as can be read (or None) for the sake of its children."""
        if depth > _MAX_GENERATIONS:
            return Bad(f"nested more than {_MAX_GENERATIONS} deep", kind, name, self._scope), None
        try:
            found = self._decoders[shape](raw)
        except (ValueError, RecursionError) as error:
            return Bad(reason_of(error), kind, name, self._scope), self._decoders.or_none(wire.Parent, raw)
        return self._op(kind, name, partial(build, name, found)), found

    def _units_in(self, application: msgspec.Raw) -> wire.Children:
        found: wire.Parent | None = self._decoders.or_none(wire.Parent, application)
        return found.units if found else None

    def _unseen(self, op: Put | Bad, found: Any, child_kind: str) -> Ops:
        """Children that are missing because their parent is unreadable have not been deleted."""
        if isinstance(op, Bad) and (found is None or (isinstance(found, wire.Fallible) and error_in(found))):
            return (Bad("it may be listed under an entry that is unreadable", child_kind, None, self._scope),)
        return ()

    def _op(self, kind: str, name: str, build: Callable[[], object]) -> Put | Bad:
        try:
            return self._put(kind, name, build())
        except (ValueError, RecursionError) as error:
            return Bad(reason_of(error), kind, name, self._scope)

    def _put(self, kind: str, name: str, value: object) -> Put:
        self._decoded += 1
        old = self._old_puts[kind].get(name)
        return old if old is not None and _same_but_for_times(old.value, value) else Put(kind, name, value, self._scope)


def _looks_across(op: Put) -> bool:
    return op.value.workload_status.current == "error" if op.kind == "unit" else op.kind in ("application", "relation")


def _says(unit: Status, other: Status) -> bool:
    """An application's message lacks the relation that a unit's failed hook names."""
    return unit.current == other.current and (
        unit.message == other.message or (unit.current == "error" and unit.message.startswith(f"{other.message} for "))
    )


def _same_but_for_times(old: object, new: object) -> bool:
    """Juju stamps some statuses with the time of asking, and others again at each `update-status` hook."""
    for field in field_names(type(new)):
        before, after = getattr(old, field), getattr(new, field)
        if isinstance(before, Status) and isinstance(after, Status):
            if _gist(before) != _gist(after):
                return False
        elif before != after:
            return False
    return True
