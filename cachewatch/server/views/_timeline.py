"""Health over time: the lanes of a scope's units or Pods, and the failures of a scope or of the fleet."""

from collections import defaultdict
from typing import Any, NamedTuple

import attrs

from cachewatch.base import BadQuery
from cachewatch.cache import Health, Key, Query, Selection, Table, at, differences, natural_order
from cachewatch.reading import PastChange, engine_of

from ._answers import Data, Look, Steps
from ._changes import entry, identify, is_about_status
from ._lists import in_order
from ._rows import WORST_FIRST, clip, full_name, health_of, page_of, scope_label, shown_rows
from ._trail import Trail, healths, is_chatter, last_value, walk

_LANE_KINDS = ("unit", "pods")
#: Each has a timeline of its own units or Pods.
_WORKLOADS = (
    "application",
    "deployments.apps",
    "statefulsets.apps",
    "daemonsets.apps",
    "replicasets.apps",
    "jobs.batch",
)
#: Their health only sums up that of others.
_SUMS = ("model", "application", "replicasets")
_LANES_PER_PAGE = 30
_MOST_SEGMENTS = 100
_MOST_MARKS = 200
_MOST_EXAMINED = 5000
_LONGEST_SPAN = 366 * 86400
_DAY = 86400
_MARGIN = 30
#: Failures in one scope with no longer between them are one incident.
_PAUSE = 300
#: Feeds may bring a cause a moment after its effect.
_SLACK = 2
_JUST_BEFORE = 3600
_INCIDENTS_SHOWN, _FAILURES_SHOWN, _CAUSES_SHOWN = 4, 4, 3


class _Shift(NamedTuple):
    """A change to an entity's health. None stands for not being there."""

    time: float
    before: Health | None
    after: Health | None
    how: str


@attrs.define
class _Findings:
    """What a walk finds. It keeps no entity's value."""

    look: Look
    application: str | None = None
    with_edits: bool = False
    #: All newest first.
    shifts: defaultdict[Key, list[_Shift]] = attrs.Factory(lambda: defaultdict(list))
    failures: list[Data] = attrs.Factory(list)
    edits: list[Data] = attrs.Factory(list)

    def visit(self, change: PastChange) -> bool:
        table, key = change.__table__, change.key
        if is_chatter(table):
            return True
        if self.with_edits and _is_edit(change):
            if len(self.edits) == _MOST_MARKS:
                return False
            self.edits.append(entry(self.look, change))
        if key.kind.partition(".")[0] in _SUMS or not _belongs(table, key.name, last_value(change), self.application):
            return True
        before, after = healths(change)
        if before == after:
            return True
        later = self.shifts[key]
        if after is not None and change.type != "found" and _severity(after) > _severity(before):
            end = next((shift for shift in reversed(later) if not _severity(shift.after)), None)
            outcome = end and {"time": end.time, "how": end.how}
            self.failures.append(identify(self.look, change) | after._asdict() | {"end": outcome})
        later.append(_Shift(change.time.timestamp(), before, after, change.type))
        return True

    def incidents(self) -> list[Data]:
        """Failures come before warnings, and then the latest first. Each lists its entities as they began to fail."""
        groups: list[list[Data]] = []
        latest: dict[tuple[str, str], list[Data]] = {}
        for failure in reversed(self.failures):
            group = latest.get(place := (failure["source"], failure["scope"]))
            if group is None or failure["time"] - group[-1]["time"] > _PAUSE:
                groups.append(group := [])
                latest[place] = group
            group.append(failure)
        groups.sort(key=lambda group: (all(map(_is_mild, group)), -group[0]["time"]))
        return [self._incident(group) for group in groups]

    def _incident(self, group: list[Data]) -> Data:
        """An entity that failed several times is told by the first of its worst, and by how the last ended."""
        each: defaultdict[tuple[str, str], list[Data]] = defaultdict(list)
        for failure in group:
            each[failure["kind"], failure["name"]].append(failure)
        failures = [min(own, key=_is_mild) | {"times": len(own), "end": own[-1]["end"]} for own in each.values()]
        began = group[0]["time"]
        causes = [edit for edit in self.edits if began - _JUST_BEFORE <= edit["time"] <= began + _SLACK]
        return {
            "id": str(int(began)),
            "time": began,
            "causes_since": began - _JUST_BEFORE,
            "failures": sorted(failures, key=_is_mild),
            "causes": causes[:_CAUSES_SHOWN],
        }


def _is_mild(failure: Data) -> bool:
    return bool(failure["level"] != "red")


def _severity(health: Health | None) -> int:
    return {"red": 2, "yellow": 1}.get(health.level, 0) if health else 0


def _is_edit(change: PastChange) -> bool:
    """Whether someone may have done it, as with config, a charm or an image; not a report of how things stand."""
    table = change.__table__
    if change.type == "found" or table.kind.name == "unit":
        return False
    if table.kind.name == "pods":
        return change.type == "updated" and _images(table, change.old) != _images(table, change.new)
    if change.type != "updated":
        return True
    return any(not (each.noise or is_about_status(each)) for each in differences(table, change.old, change.new))


def _images(table: Table, pod: object) -> list[Any]:
    containers = at(table.kind.encode(pod), "spec.containers")
    return [at(each, "image") for each in containers] if isinstance(containers, list | tuple) else []


def _belongs(table: Table, name: str, value: object, application: str | None) -> bool:
    """A Pod belongs to the workload that made it."""
    if application is None:
        return True
    if table.kind.name != "pods":
        return table.kind.name == "unit" and name.rpartition("/")[0] == application
    owners = at(table.kind.encode(value), "metadata.ownerReferences")
    names = application, f"{application}-{table.kind.labels(value).get('pod-template-hash')}"
    return isinstance(owners, list | tuple) and any(at(owner, "name") in names for owner in owners)


async def _follow(findings: _Findings, query: Query, since: float) -> Trail:
    """Kinds that only chatter would use up the walk, so they are not asked for."""
    look = findings.look
    with look.state.lock:
        tables = look.state.tables(None, query.source)
    if any(map(is_chatter, tables)) and (kinds := {table.kind.name for table in tables if not is_chatter(table)}):
        try:
            narrow = Query(sorted(kinds), query.source, query.scope)
            return await walk(look, narrow, findings.visit, most=_MOST_EXAMINED, since=since)
        except BadQuery as error:
            if error.parameter != "kind":  # history leaves one of them out
                raise
    return await walk(look, query, findings.visit, most=_MOST_EXAMINED, since=since)


def _brief(look: Look, incidents: list[Data], size: int) -> Data:
    """The one that is asked for as `first` leads."""

    def draw(incident: Data) -> Data:
        failures = incident["failures"]
        return incident | {"failures": failures[:size], "more": max(0, len(failures) - size)}

    incidents.sort(key=lambda incident: incident["id"] != look.text("first"))
    return page_of(look, incidents, draw, _INCIDENTS_SHOWN, "incidents")


def timeline_of(key: Key) -> Data | None:
    """The parameters of the timeline that has the entity, or what belongs to it."""
    if not key.scope or key.kind not in (*_WORKLOADS, *_LANE_KINDS, "model"):
        return None
    return {"source": key.source, "scope": key.scope, "application": key.name if key.kind in _WORKLOADS else None}


async def incidents(look: Look) -> Data:
    """What began to fail in the last day, in any scope."""
    findings = _Findings(look)
    trail = await _follow(findings, Query(), look.now - _DAY)
    reach = {"since": trail.since // 60 * 60 + 60 if trail.since < look.now - 60 else int(trail.since)}
    return _brief(look, findings.incidents(), 2) | reach | {"history": trail.is_history, "has_gaps": bool(trail.gaps())}


async def timeline(look: Look) -> Data:
    """The `span` of seconds up to the moment shown. Lanes are worked out backwards, from how things then stood."""
    text = look.text("span") or "3600"
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 0 < int(text) <= _LONGEST_SPAN):
        raise BadQuery("span", f"expected a number of seconds up to a year, got {text!r:.80}")
    until = look.now
    query = Query(None, look.text("source"), look.text("scope") or "")
    if not (query.source or query.scope):
        raise BadQuery("scope", "the address names no model or namespace")
    findings = _Findings(look, look.text("application"), with_edits=True)
    standing = look
    if look.engine.history is not None and not look.is_past and any(f.readable for f in look.state.not_live):
        # A warm start may have restored something older than history has.
        standing = attrs.evolve(look, engine=engine_of(await look.served.past.open("now")))
    label, rows = await standing.read(_standing(standing, query, findings.application))
    if look.engine.history is not None:
        # What history leaves out would seem never to have changed.
        unkept = [kind for kind in {key.kind for key in rows} if not await _is_kept(look, kind, query)]
        rows = {key: health for key, health in rows.items() if key.kind not in unkept} if unkept else rows
    trail = await _follow(findings, query, until - int(text))
    order = await look.read(_lane_order(look, rows, findings))

    def lane(key: Key) -> Data:
        shifts = findings.shifts.get(key, [])
        last = shifts[0].after if shifts else rows[key]
        gone = {"gone": shifts[0].how, "time": shifts[0].time} if last is None else {}
        title = full_name(key.kind, clip(key.name, 300))
        return {**key._asdict(), "title": title, "segments": _segments(shifts, last, trail, until), **gone}

    named = (each["in"] for each in (*findings.edits, *findings.failures))
    return {
        "in": label or next(named, query.scope or query.source),
        # A short record would be a sliver at the end of an empty span.
        "since": max(until - int(text), trail.since - max(_MARGIN, (until - trail.since) / 10)),
        "until": until,
        "known_since": trail.since,
        "is_cut": trail.older is not None,
        "history": trail.is_history,
        "lanes": page_of(look, order, lane, _LANES_PER_PAGE),
        "gaps": trail.gaps(),
        "doubts": trail.doubts,
        "edits": list(map(_mark, findings.edits)),
        "incidents": _brief(look, findings.incidents(), _FAILURES_SHOWN),
    }


async def _is_kept(look: Look, kind: str, query: Query) -> bool:
    try:
        await walk(look, Query(kind, query.source, query.scope), lambda _: False, most=1, since=look.now - 1)
    except BadQuery as error:
        if error.parameter != "kind":
            raise
        return False
    return True


def _mark(edit: Data) -> Data:
    text = ", ".join(each["path"] for each in edit["differences"][:2]) or edit["type"]
    return {name: edit[name] for name in ("source", "scope", "title", "time")} | {"text": clip(text, 200)}


def _standing(look: Look, query: Query, application: str | None) -> Steps[tuple[str, dict[Key, Health]]]:
    """The scope's name, and the health of those that get a lane even if nothing happened to them."""
    selection, found = Selection(look.state, query), dict[Key, Health]()
    has_lanes = any(table.kind.name in _LANE_KINDS for table in selection.tables) and bool(query.scope)
    for partition in selection.partitions():
        table = partition.table
        is_wanted = table.kind.name in _LANE_KINDS if has_lanes else not is_chatter(table)
        for row in shown_rows(partition) if is_wanted else ():
            if _belongs(table, row.name, row.value, application):
                found[row.key] = health_of(row)
            if look.is_due():
                yield
    scope = selection.scope or ""
    if not scope and any(any(table.partitions) for table in selection.tables):
        return f"{query.source}, outside its models or namespaces", found
    return next((scope_label(each, scope) for each in selection.sources if each.scope_name(scope)), ""), found


def _lane_order(look: Look, rows: dict[Key, Health], findings: _Findings) -> Steps[list[Key]]:
    """By the worst health of the span. An entity of another kind gets a lane if it was troubled."""
    ranked = []
    for key in rows.keys() | findings.shifts.keys():
        shifts = findings.shifts.get(key, ())
        seen = [each for shift in shifts for each in (shift.before, shift.after) if each] or [rows[key]]
        if key in rows or key.kind in _LANE_KINDS or any(map(_severity, seen)):
            ranked.append((min(WORST_FIRST.index(each.level) for each in seen), natural_order(key.name), key))
        if look.is_due():
            yield
    return [key for *_, key in (yield from in_order(look, ranked, tuple))]


def _segments(shifts: list[_Shift], last: Health | None, trail: Trail, until: float) -> list[Data]:
    """Where there are too many to tell apart, each slot of time shows its worst."""
    spans: list[tuple[float, float, Health]] = []
    end, health = until, last
    for start, before in [*((shift.time, shift.before) for shift in shifts), (trail.since, None)]:
        if health is not None and start <= end:
            spans.append((start, end, health))
        end, health = min(start, end), before
    slot = (until - trail.since) / _MOST_SEGMENTS if len(spans) > _MOST_SEGMENTS else 0
    merged: list[tuple[float, float, Health]] = []
    for start, end, each in reversed(spans):
        if merged and end - merged[-1][0] < slot:
            began, _, other = merged.pop()
            start, each = began, min(other, each, key=lambda health: WORST_FIRST.index(health.level))
        merged.append((start, end, each))
    return [{"start": a, "end": b, **each._replace(reason=clip(each.reason, 160))._asdict()} for a, b, each in merged]
