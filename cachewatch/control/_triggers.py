"""Triggers: a job for each time that an entity starts to match a filter.

An occurrence is a record that exists from when the trigger fires until the entity stops matching. Only the elected
process writes a trigger's records: two caches never agree at the same moment, and the one that lags would end what
the other has just begun.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
import trio

from cachewatch.base import (
    BadQuery,
    ConfigError,
    Duration,
    check_name,
    describe_error,
    parse_duration,
    printable,
)
from cachewatch.cache import (
    Key,
    Query,
    served_entity,
)
from cachewatch.pipeline import Engine
from cachewatch.store import AlreadyExists, NotFound, Record, StoreError
from cachewatch.tasks import Backoff, FailureLog, retry

from ._election import Election
from ._matches import Episode, Matches, Trigger
from .jobs import MAX_SUBJECT_LENGTH, Handler, Receipt, Records, check_input, prepare

log = logging.getLogger("cachewatch.control")


OCCURRENCE_KIND = "occurrence"
#: How long after a start the feeds that only patch are given to tell again what they told before it.
PATCH_GRACE = 120
_AT_ONCE = 32


def make_trigger(kind: type | str, action: str, delay: Duration, name: str | None, **filters: Any) -> Trigger:
    check_name(action, "action")
    if not isinstance(kind, str | type) or kind == "":
        raise ConfigError("kind", f"expected a class or a name, got {kind!r:.80}")
    try:
        query = Query(kind, **filters)
    except BadQuery as error:
        raise ConfigError(error.parameter, error.problem) from None
    seconds = parse_duration(delay, "for", allow_zero=True)
    if name is None:
        clauses = sorted([".".join(each.path), each.negated, each.text] for each in query.where)
        selectors = sorted([each.key, each.operator, sorted(each.values)] for each in query.labels)
        source, scope = filters["source"], filters["scope"]
        meaning = [kind if isinstance(kind, str) else kind.__name__, action, source, scope, clauses, selectors, seconds]
        meaning += sorted(each.source for each in query.expr)
        name = f"{action[:50]}-{hashlib.sha256(ascii(meaning).encode()).hexdigest()[:12]}"
    elif not check_name(name, "name")[-1].isalnum():
        raise ConfigError("name", f"expected it to end with a letter or digit, got {name!r}")
    return Trigger(name, query, action, seconds)


class Firing:
    def __init__(
        self, trigger: Trigger, engine: Engine, records: Records, handlers: Mapping[str, Handler], lease: float
    ) -> None:
        self.trigger = trigger
        self.fired = 0
        self._labels = {"trigger": trigger.name}
        self._prepare = partial(prepare, handlers, records.ledger, trigger.action)
        self._records = records
        self._store = self._records.store
        self._patience = lease / 2
        self._election = Election(
            self._store, f"trigger/{trigger.name}", lease=lease / 2, renew_deadline=lease / 3, retry=lease / 15
        )
        self._matches = Matches(engine, trigger, keeps_ended=lambda: self._election.leading or self._is_alone())
        self._failures = FailureLog(f"trigger {trigger.name}")
        self._first_live_at = math.inf
        self._has_been_live = trio.Event()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._matches.run)
            nursery.start_soon(self._matches.keep_time)
            # Before the election, which takes a while after a crash: the entity may recover and fail again by then.
            nursery.start_soon(self._recall)
            while True:
                await self._until_live()
                await self._election.lead(self._lead)
                self._matches.not_before = -math.inf

    def _is_alone(self) -> bool:
        """Whether no other process can have acted on anything that this one has seen."""
        return self._election.rival_seen_at == -math.inf

    async def _until_live(self) -> None:
        while not self._matches.has_live_feed:
            await self._matches.news.wait(trio.current_time() + min(1, self._patience))
        self._first_live_at = min(self._first_live_at, trio.current_time())
        self._has_been_live.set()

    async def _lead(self) -> None:
        """Act until all feeds have been down for a while, when another process may be better placed."""
        matches, pause = self._matches, Backoff(0.1, 5)
        matches.not_before = self._election.rival_seen_at
        matches.start_over(keep_ended=self._is_alone())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._recall)
            live_at = trio.current_time()
            while trio.current_time() < live_at + 2 * self._patience:
                if await self._write_changes():
                    pause.reset()
                    await matches.news.wait(trio.current_time() + self._patience)
                else:
                    await pause.sleep()
                if matches.changed or matches.has_live_feed:
                    live_at = trio.current_time()
            nursery.cancel_scope.cancel()

    async def _recall(self) -> None:
        read = partial(self._store.list, OCCURRENCE_KIND, labels=self._labels)
        records = await retry(read, StoreError, self._failures)
        later = []
        for record in records:
            with contextlib.suppress(msgspec.ValidationError):
                key = Key(*msgspec.convert(record.spec.get("key"), tuple[str, str, str, str]))
                if record.spec.get("patched"):
                    later.append(key)
                else:
                    self._matches.recall(key)
        if later:
            await self._has_been_live.wait()
            await trio.sleep_until(self._first_live_at + PATCH_GRACE)
        for key in later:
            self._matches.recall(key)

    async def _write_changes(self) -> bool:
        """Whether all were written. The others are left to be tried again."""
        keys, failed = list(self._matches.changed)[::-1], []
        self._matches.changed.clear()

        async def write() -> None:
            while keys:
                key = keys.pop()
                try:
                    await self._write(key)
                except (StoreError, ConfigError) as error:
                    self._failures.record(error)
                    failed.append(key)

        async with trio.open_nursery() as nursery:
            for _ in range(min(len(keys), _AT_ONCE)):
                nursery.start_soon(write)
        self._matches.changed.update(dict.fromkeys(failed))
        return not failed

    async def _write(self, key: Key) -> None:
        name = f"{self.trigger.name}-{_digest(ascii(tuple(key)))}"
        while episodes := self._matches.episodes.get(key):
            episode = episodes[0]
            if episode.due and not episode.fired:
                await self._fire(name, key, episode)
                episode.fired = True
            if not episode.ended:
                return
            if (record := await self._store.get(OCCURRENCE_KIND, name)) is not None:
                await self._forget(record)
            del episodes[0]
            if not episodes and self._matches.episodes.get(key) is episodes:
                del self._matches.episodes[key]

    async def _forget(self, record: Record) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()  # which it is, once the lease has run out
        with contextlib.suppress(NotFound):
            await self._store.delete(record, any_version=True)

    async def _fire(self, name: str, key: Key, episode: Episode) -> None:
        record = await self._occurrence(name, key, episode)
        if record.status.get("delivered"):
            return

        async def is_owed() -> bool:
            current = await self._store.get(OCCURRENCE_KIND, name)
            if not self._election.leading:
                await trio.sleep_forever()  # the term is over, and this task with it
            return current is not None and current.uid == record.uid and not current.status.get("delivered")

        subject = _subject(key, episode)
        job, request = await self._prepare(subject, _entity(key, episode))
        if await self._records.deliver(job, request, Receipt(OCCURRENCE_KIND, name, record.uid), is_owed):
            self.fired += 1
            log.info("trigger %s: %s for %s", self.trigger.name, self.trigger.action, subject)

    async def _occurrence(self, name: str, key: Key, episode: Episode) -> Record:
        spec = {"key": list(key), "identity": episode.identity, "patched": episode.patched}
        while True:
            if (record := await self._store.get(OCCURRENCE_KIND, name)) is None:
                with contextlib.suppress(AlreadyExists):
                    return await self._store.create(OCCURRENCE_KIND, name, spec=spec, labels=self._labels)
            elif record.spec.get("identity") == episode.identity:
                return record
            else:
                await self._forget(record)  # it was of an earlier object of that name


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _subject(key: Key, episode: Episode) -> str:
    subject = printable(str(key._replace(scope=episode.scope_name)))
    return subject if len(subject) <= MAX_SUBJECT_LENGTH else f"{subject[: MAX_SUBJECT_LENGTH - 25]}.{_digest(subject)}"


def _entity(key: Key, episode: Episode) -> object:
    """As `/v1/entities` gives it. A value that a job can't hold is left out, rather than the job."""
    assert episode.row is not None
    table, names = episode.row.partition.table, {**key._asdict(), "scope_name": episode.scope_name}
    try:
        return check_input(served_entity(table, key.scope, key.name, episode.row.value, plain=True) | names)
    except Exception as error:  # a kind's own code, too
        log.warning("the job for %s gets no value: %s", key, describe_error(error))
        return {**names, "value": None}
