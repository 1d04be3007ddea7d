"""The page's views of jobs, pools and reconcilers. The first two read cached records, as replicas and the past have."""

import json
from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple

import attrs
import msgspec

from cachewatch.base import BadQuery
from cachewatch.cache import Key, Query, Row, Selection, assess, level_of
from cachewatch.control import STORE_SOURCE, Control, registry_of
from cachewatch.control.jobs import HISTORY_KIND, JOB_KIND, Entry, Job, archived, decode
from cachewatch.control.pools import (
    LEDGER_KIND,
    Admission,
    PerPool,
    Pool,
    PoolState,
    describe,
    first_tree,
    state_in,
    why_never,
)
from cachewatch.control.reconcile import MAX_ERRORS, Report
from cachewatch.server.views import (
    JOB_WORDS,
    Data,
    Look,
    Steps,
    View,
    clip,
    full_name,
    job_title,
    last_line,
    page_of,
    scope_label,
    shown_rows,
)
from cachewatch.store import Record, StoreError, held_spec, plain

_FILTERS = ("action", "trigger", "pool", "subject")
_UNDER_WAY_PER_PAGE = 20
_OTHER_RUNS = 10
_REASONS_SHOWN = 3
_LONGEST_OUTPUT = 20_000
_NEXT_TRY = {
    "running": "running now",
    "waiting": "as soon as a worker is free",
    "held": "once its data is live",
    "terminal": "when it changes",
}


def _record(row: Row) -> Record:
    """A replica holds records as plain data."""
    value = row.value
    return value if isinstance(value, Record) else msgspec.convert(row.partition.table.kind.encode(value), Record)


def _records(look: Look, kind: str, problems: list[str]) -> Steps[list[Record]]:
    selection = Selection(look.state, Query(kind, STORE_SOURCE))
    problems += assess(look.state, selection).incomplete
    records = []
    for row in [row for partition in selection.partitions() for row in shown_rows(partition)]:
        records.append(_record(row))
        if look.is_due():
            yield
    return records


def _amount(number: float) -> str:
    return f"{round(number, 2):g}"


class _Run(NamedTuple):
    job: Job
    #: Why it has not started.
    waits: str = ""


@attrs.define
class _Work:
    """The jobs under way, with the pools that they share."""

    state: PoolState
    pools: dict[str, Pool]
    runs: list[_Run]


def _work(look: Look, problems: list[str]) -> Steps[_Work]:
    ledgers = yield from _records(look, LEDGER_KIND, problems)
    state = state_in(ledgers[0]) if ledgers else PoolState(first_tree(), {})
    entries: list[Entry] = []
    demand: PerPool = {}
    for record in (yield from _records(look, JOB_KIND, problems)):
        try:
            entries.append(entry := decode(record))
        except StoreError as error:
            problems.append(str(error))
            continue
        is_queued = entry.status.state == "pending" and entry.spec.id not in state.grants
        if is_queued and (entry.status.retry_at or 0) <= look.now:
            wanted = demand.setdefault(entry.spec.pool, {})
            wanted.update({kind: wanted.get(kind, 0.0) + amount for kind, amount in entry.spec.needs.items()})
        if look.is_due():
            yield
    entries.sort(key=lambda entry: (entry.status.state != "working", -entry.spec.priority, entry.sequence))
    work = _Work(state, describe(state, demand), [])
    admission = Admission(state.tree, state.grants.values(), demand)
    shares = Counter(grant.share for grant in state.grants.values())
    lacking: dict[tuple[object, ...], str] = {}
    for entry in entries:
        spec, origin = entry.spec, entry.spec.origin
        for job in entry.jobs(state.tree):
            if job.state != "pending":
                waits = ""
            elif job.after:
                waits = "the job before it, on the same subject, has not finished"
            elif (job.retry_at or 0) > look.now:
                waits = "it failed, and rests before the next try"
            elif job.id in state.grants:
                waits = "it is about to start"
            elif origin and origin.max_per_scope and shares[origin.share] >= origin.max_per_scope:
                waits = f"its trigger runs only {origin.max_per_scope} at a time in one model or namespace"
            elif not (waits := lacking.get(shape := (spec.pool, spec.controller, *spec.needs.items()), "")):
                waits = lacking[shape] = _what_it_lacks(work, admission, entry)
            work.runs.append(_Run(job, waits))
        if look.is_due():
            yield
    return work


def _what_it_lacks(work: _Work, admission: Admission, entry: Entry) -> str:
    spec, tree = entry.spec, work.state.tree
    if never := why_never(tree, spec.pool, spec.needs, spec.controller):
        return never
    if spec.controller and not admission.within_controller_limit(spec.pool, spec.needs):
        return "controller jobs have all that they may of its pool"
    for node in tree.lineage(spec.pool):
        pool = work.pools[node.id]
        for kind, needed in spec.needs.items():
            used, limit = pool.allocation.get(kind, 0.0), tree.limits[node.id].get(kind, 0.0)
            if needed and used + needed > limit:
                full = f"{pool.path} has no room" if node.parent else "all pools together have no room"
                return f"{full}: {_amount(used)} of {_amount(limit)} {kind} in use"
    if not admission.admits(spec.pool, spec.needs):
        return "what is free is kept for other pools"
    unless = ", or its subject's data is not live" if spec.origin and spec.origin.recheck is not None else ""
    return f'no worker for "{spec.action}" is free{unless}'


def _entity(look: Look, key: Key) -> Data:
    source = look.state.sources.get(key.source)
    return key._asdict() | {"in": scope_label(source, key.scope) if source else key.scope}


def _line(look: Look, run: _Run) -> Data:
    job = run.job
    word = "stopping" if job.cancel_requested and not job.finished else JOB_WORDS[job.state]
    is_retry = job.state == "pending" and job.retries > 0
    notes = job.errors if job.state == "error" and not job.message else job.warnings if job.state == "warning" else ()
    return {
        "id": job.id,
        "title": job_title(job.action, job.subject, job.entity),
        "level": "yellow" if is_retry else level_of(job.state),
        "status": "will be retried" if is_retry else word,
        "summary": last_line(notes[-1] if notes else job.message),
        "waits": run.waits,
        "entity": job.entity and _entity(look, job.entity),
        **{name: getattr(job, name) for name in ("action", "trigger", "pool", "progress", "retries", "retry_at")},
        **{name: getattr(job, name) for name in ("submitted_at", "started_at", "finished_at")},
    }


def _ended(look: Look, record: Record) -> Data:
    try:
        return _line(look, _Run(archived(record)))
    except StoreError as error:
        return {
            "id": record.name,
            "title": record.name,
            "level": "unknown",
            "status": "unreadable",
            "summary": str(error),
        }


def _history(look: Look, problems: list[str]) -> Steps[list[Record]]:
    """Latest first."""
    records = yield from _records(look, HISTORY_KIND, problems)
    return sorted(records, key=lambda record: -record.version)


def _problems(problems: list[str]) -> list[str]:
    return [clip(each) for each in list(dict.fromkeys(problems))[:5]]


def jobs(look: Look) -> Steps[Data]:
    wanted = [(name, text) for name in _FILTERS if (text := look.text(name))]
    problems: list[str] = []
    work = yield from _work(look, problems)
    runs = [run for run in work.runs if all(getattr(run.job, name) == text for name, text in wanted)]
    ended, counts, state = [], Counter[str](), look.text("state")
    for record in (yield from _history(look, problems)):
        spec = held_spec(record)
        if all(spec.get(name) == text for name, text in wanted):
            counts[str(spec.get("state"))] += 1
            ended += [record] if state in (None, spec.get("state")) else []
        if look.is_due():
            yield
    states = [each for each in ("error", "warning", "cancelled", "success") if counts[each] or each == state]
    return {
        "under_way": page_of(look, runs, lambda run: _line(look, run), _UNDER_WAY_PER_PAGE, "queue"),
        "finished": page_of(look, ended, lambda record: _ended(look, record)),
        "states": [{"state": s, "word": JOB_WORDS[s], "level": level_of(s), "count": counts[s]} for s in states],
        "problems": _problems(problems),
    }


def job(look: Look) -> Steps[Data]:
    """By its id or its record's name. A name stands for its latest job, so a link outlasts the move to the history."""
    key, problems = look.text("id"), list[str]()
    work = yield from _work(look, problems)
    history = yield from _history(look, problems)
    ended = [
        record for record in history if key in (record.name, held_spec(record).get("id"), record.labels.get("job"))
    ]
    run = next((run for run in work.runs if key in (run.job.id, run.job.name)), None)
    if run is None and not ended:
        return {"job": None, "problems": _problems(problems)}
    record = {"kind": JOB_KIND, "name": run.job.name} if run else {"kind": HISTORY_KIND, "name": ended[0].name}
    run = run or _Run(archived(ended[0]))
    found = run.job
    others = [each for each in history if each.labels.get("job") == found.name and not each.name.endswith(found.id)]
    given = "" if found.input is None else json.dumps(plain(found.input), indent=2, ensure_ascii=False)
    details = {
        **{name: getattr(found, name) for name in ("subject", "worker", "errors", "warnings")},
        "message": clip(found.message, _LONGEST_OUTPUT),
        "input": clip(given, _LONGEST_OUTPUT),
        "needs": ", ".join(f"{kind}: {_amount(amount)}" for kind, amount in found.needs.items()),
        "record": {"source": STORE_SOURCE, **record},
    }
    return {"job": _line(look, run) | details, "others": [_ended(look, each) for each in others[:_OTHER_RUNS]]}


def pools(look: Look) -> Steps[Data]:
    problems: list[str] = []
    work = yield from _work(look, problems)
    tree, running, reasons = work.state.tree, Counter[str](), defaultdict[str, Counter[str]](Counter)
    for run in work.runs:
        running[run.job.pool] += run.job.state == "working"
        reasons[run.job.pool].update([run.waits] if run.waits else [])
        if look.is_due():
            yield

    def draw(pool: Pool) -> Data:
        paths = [tree.paths[node.id] for node in tree.walk(pool.id)]
        return {
            "path": pool.path,
            "is_leaf": not pool.children,
            "running": sum(running[path] for path in paths),
            "waiting": sum(reasons[path].total() for path in paths),
            "reasons": reasons[pool.path].most_common(_REASONS_SHOWN),
            "resources": [
                {
                    "kind": kind,
                    "used": round(pool.allocation.get(kind, 0.0), 2),
                    "limit": tree.limits[pool.id].get(kind, 0.0),
                    "reserved": terms.reservation if pool.parent else 0,
                    "is_static": terms.static,
                }
                for kind, terms in pool.resources.items()
            ],
        }

    return page_of(look, list(work.pools.values()), draw) | {"problems": _problems(problems)}


def reconcilers(control: Control | None, look: Look) -> Steps[Data]:
    if look.is_past:
        raise BadQuery("at", "history does not keep what reconcilers were doing")
    reports = [] if control is None else registry_of(control).reconcilers.reports(control.cache, MAX_ERRORS)
    yield
    failing = sorted(
        ((key, each.name) for each in reports for key in each.failing_keys), key=lambda pair: pair[0].since
    )

    def draw(pair: tuple[Any, str]) -> Data:
        key, name = pair
        return _entity(look, Key(key.source, key.kind, key.scope, key.name)) | {
            "title": full_name(key.kind, key.name),
            "reconciler": name,
            "error": clip(key.error, 1000),
            "failures": key.failures,
            "since": key.since.timestamp(),
            "next_try": _NEXT_TRY.get(key.state) or (key.next_try and round(key.next_try.timestamp(), 1)),
        }

    return {
        "runs_here": control is not None,
        "reconcilers": [_reconciler(each) for each in reports],
        "failing": page_of(look, failing, draw),
        "unlisted": sum(each.failing or 0 for each in reports) - len(failing),
    }


def _reconciler(report: Report) -> Data:
    level, status = "green", "running"
    if report.state != "running":
        level, status = ("busy", "starting") if report.state == "starting" else ("plain", "standing by")
    elif report.failing or report.held:
        level, status = ("red", "failing") if report.failing else ("yellow", "paused in part")
    why = report.reason or "; ".join(f"it waits for live data: {each}" for each in report.held_for)
    fields = ("name", "kind", "running", "waiting", "scheduled", "held", "failing")
    return {"level": level, "status": status, "why": clip(why), **{name: getattr(report, name) for name in fields}}


def job_views(control: Control | None) -> dict[str, View]:
    """`control` is the one that runs in this process, if any does."""
    return {"jobs": jobs, "job": job, "pools": pools, "reconcilers": partial(reconcilers, control)}
