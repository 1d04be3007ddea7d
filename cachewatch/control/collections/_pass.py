"""One pass over a collection: read, decide, write, report."""

import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from cachewatch.cache import some_of
from cachewatch.store import AlreadyExists, Conflict, InvalidRecord, NotFound, Record, StoreError
from cachewatch.store._checks import checked_labels

from .._messages import brief
from .._reconcile import Condition, Context
from ._decision import Decision, Situation, row
from ._index import Index, hashed_name, parse_index
from ._source import ReadFailed
from ._spec import Spec
from ._watch import IndexWatch, Reading

COLLECTION_LABEL = "cachewatch.dev/collection"

_REASONS = {
    "transient": "RecordReadRetrying",
    "invalid": "IndexInvalid",
    "denied": "RepoUnreadable",
    "gone": "RepoBackendGone",
}
_WRITES_AT_ONCE = 8
_PROBLEMS_SHOWN = 20
#: An expiry is by the wall clock, which may be set while a timer runs.
_LONGEST_TIMER = 600


async def report(
    context: Context, collection: Record, indexed: bool, reason: str, message: str = "", **fields: Any
) -> None:
    """Fields that are not given stay as they are."""
    fields |= {"observed_generation": collection.generation, "message": message or None}
    await context.set_status(collection, fields, conditions=[Condition("Indexed", indexed, reason, message)])


class Pass:
    def __init__(self, context: Context, collection: Record, spec: Spec, watch: IndexWatch) -> None:
        self._context = context
        self._collection = collection
        self._spec = spec
        self._watch = watch
        self._limiter = trio.CapacityLimiter(_WRITES_AT_ONCE)
        self._undeleted: list[str] = []

    async def run(self, list_children: Callable[[Index], list[Record]]) -> None:
        reading = await self._watch.index()
        if (index := await self._parse(reading)) is None:
            return
        spec, situation = self._spec, Situation(self._collection, self._spec, index, list_children(index))
        paths = {spec.path(key): key for key in situation.keys_to_read()}
        records = {paths[path]: found for path, found in (await self._watch.records(paths, reading)).items()}
        decision = situation.decide(records, time.time())
        for key in decision.to_read_again:
            self._watch.read_again(spec.path(key))
        await self._write(decision, prune_unlisted=bool(decision.unlisted) and await self._is_certain(reading, index))
        if decision.expires_at != float("inf"):
            self._context.requeue(after=min(max(decision.expires_at - time.time(), 0), _LONGEST_TIMER))
        await self._report(reading, index, records, decision)

    async def _parse(self, reading: Reading) -> Index | None:
        """The index; else say why there is none, and leave the rows, the count and the children as they are."""
        if reading.failure is not None:
            reason, message = _REASONS.get(reading.failure, "IndexReadFailed"), reading.message
        elif reading.identity is None:
            reason, message = "RepoPending", f'the source "{self._spec.source}" is not there yet'
        elif reading.document is None:
            return Index()
        else:
            try:
                return parse_index(reading.document.data, self._spec.kind, time.time(), self._spec.index_name)
            except ValueError as error:
                reason, message = "IndexInvalid", f"{self._spec.index}: {error}"
        self._watch.drop_records()
        await report(self._context, self._collection, False, reason, message)
        if reason == "IndexReadFailed":
            raise ReadFailed(message)
        return None

    async def _is_certain(self, reading: Reading, index: Index) -> bool:
        """A missing index may be a wrong address, and one that was read only once may have been half written.

        One that was read before an entry expired may have put that off since.
        """
        if reading.document is None:
            return False
        latest = await self._watch.index()
        if not latest.settled:
            self._watch.wake_when_settled()
        elif time.time() - latest.age < index.last_expiry:
            self._watch.read_again(self._spec.index)
            return False
        return latest.settled and latest.same_as(reading)

    async def _write(self, decision: Decision, *, prune_unlisted: bool) -> None:
        async with trio.open_nursery() as nursery:
            for key, (name, spec) in decision.create.items():
                nursery.start_soon(self._create, decision, key, name, spec)
            for key, (child, spec) in decision.update.items():
                nursery.start_soon(self._update, decision, key, child, spec)
            for child in decision.ended + (decision.unlisted if prune_unlisted else []):
                nursery.start_soon(self._delete, child)

    async def _create(self, decision: Decision, key: str, name: str, spec: Mapping[str, Any]) -> None:
        labels, owners = _labels(self._collection.name), [self._collection.as_owner()]
        store, kind = self._context.store, self._spec.kind
        error = await self._try(lambda: store.create(kind, name, spec=spec, labels=labels, owners=owners))
        if isinstance(error, AlreadyExists):
            decision.rows[key] = row(key, "NameConflict", name)
        elif error is not None:
            decision.rows[key] = row(key, "CreateFailed", "", brief(error))

    async def _update(self, decision: Decision, key: str, child: Record, spec: Mapping[str, Any]) -> None:
        if (error := await self._try(lambda: self._context.store.update(child, spec=spec))) is not None:
            decision.rows[key] = row(key, "Bound", child.name, f"not updated: {brief(error)}")

    async def _delete(self, child: Record) -> None:
        """Only the version that was seen to be ours: someone may have taken it over since."""
        if await self._try(lambda: self._context.store.delete(child)) is not None:
            self._undeleted.append(child.name)

    async def _try(self, write: Callable[[], Awaitable[object]]) -> StoreError | None:
        async with self._limiter:
            try:
                await write()
            except (Conflict, NotFound):  # the child has changed meanwhile, which is no fault to report
                self._context.requeue()
            except StoreError as error:
                if not isinstance(error, InvalidRecord):
                    self._context.requeue()
                return error
        return None

    async def _report(self, reading: Reading, index: Index, records: Mapping[str, Reading], decision: Decision) -> None:
        retrying = sorted(key for key, found in records.items() if found.failure == "transient")
        reason = "RecordReadRetrying" if retrying else "Indexed" if index.live else "IndexEmpty"
        has_ending = self._spec.index.endswith((".json", ".yaml", ".yml"))
        notes = {
            "there is no index": reading.document is None,
            "try its name without the file ending": reading.document is None and has_ending,
            f"cannot read for now: {some_of(retrying, 3)}": retrying,
            "malformed entries are dropped": index.problems,
            f"could not delete: {some_of(sorted(self._undeleted), 3)}": self._undeleted,
        }
        await report(
            self._context,
            self._collection,
            not retrying,
            reason,
            "; ".join(note for note, applies in notes.items() if applies),
            source_identity=reading.identity,
            index=self._spec.address(self._spec.index_name),
            live=len(index.live),
            entries=list(decision.rows.values()),
            dropped=index.problems[:_PROBLEMS_SHOWN] or None,
        )


def _labels(collection_name: str) -> Mapping[str, str]:
    try:
        return checked_labels({COLLECTION_LABEL: collection_name})
    except InvalidRecord:
        return {COLLECTION_LABEL: hashed_name(collection_name)}
