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
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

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
from cachewatch.store import AlreadyExists, Conflict, NotFound, Record, StoreError, plain
from cachewatch.tasks import Backoff, FailureLog, retry, wall_time

from ._election import Election, StoreLease, Timing
from ._matches import Episode, Matches, Trigger
from ._occurrences import OCCURRENCE_KIND, PATCH_GRACE, deliver, has_run, key_of, receipt
from .jobs import MAX_SUBJECT_LENGTH, Handler, Origin, Records, check_input, prepare

log = logging.getLogger("cachewatch.control")


_AT_ONCE = 32


def make_trigger(
    kind: type | str,
    action: str,
    delay: Duration,
    name: str | None,
    filters: dict[str, Any],
    *,
    recheck: bool,
    cooldown: Duration,
    resolved: str | None,
    max_per_scope: int | None,
) -> Trigger:
    check_name(action, "action")
    if resolved is not None:
        check_name(resolved, "resolved")
    if isinstance(where := filters["where"], Iterable) and not isinstance(where, str):
        filters["where"] = list(where)  # it is read twice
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
    labels = dict(filters["labels"]) if isinstance(filters["labels"], Mapping) else filters["labels"]
    tests = {"labels": labels, "where": filters["where"], "expr": [each.source for each in query.expr]}
    pause = parse_duration(cooldown, "cooldown", allow_zero=True)
    return Trigger(name, query, action, seconds, tests, recheck, pause, resolved, max_per_scope)


class TriggerRunner:
    def __init__(
        self, trigger: Trigger, engine: Engine, records: Records, handlers: Mapping[str, Handler], lease: float
    ) -> None:
        self.trigger = trigger
        self.fired = 0
        self._labels = {"trigger": trigger.name}
        self._prepare = partial(prepare, handlers, records.ledger)
        self._records = records
        self._store = self._records.store
        self._patience = lease / 2
        self._election = Election(
            StoreLease(self._store, f"trigger/{trigger.name}"), Timing(lease / 2, lease / 3, lease / 15)
        )
        self._matches = Matches(engine, trigger, keeps_ended=lambda: self._election.leading or self._is_alone())
        self._failures = FailureLog(f"trigger {trigger.name}")
        self._first_live_at = math.inf
        self._has_been_live = trio.Event()
        #: The uid of each entity's occurrence, and when its cooldown ends.
        self._cooldowns: dict[Key, tuple[str, float]] = {}
        #: When to look again at those that have ended and are cooling down.
        self._wakes: dict[Key, float] = {}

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
        self._wakes.clear()
        self._cooldowns.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._recall)
            nursery.start_soon(self._wake_as_cooldowns_end)
            live_at = trio.current_time()
            while trio.current_time() < live_at + 2 * self._patience:
                if await self._write_changes():
                    pause.reset()
                    await matches.news.wait(trio.current_time() + self._patience)
                else:
                    await pause.sleep()
                if matches.has_live_feed or matches.changed.keys() & matches.episodes.keys():
                    live_at = trio.current_time()
            nursery.cancel_scope.cancel()

    async def _recall(self) -> None:
        read = partial(self._store.list, OCCURRENCE_KIND, labels=self._labels)
        records = await retry(read, StoreError, self._failures)
        later = []
        for record in records:
            with contextlib.suppress(msgspec.ValidationError):
                key = key_of(record)
                if record.status.get("ended"):
                    self._matches.announce(key)
                elif record.spec.get("patched"):
                    later.append((key, record.spec.get("scope_name")))
                else:
                    self._matches.recall(key, record.spec.get("scope_name"))
        if later:
            await self._has_been_live.wait()
            await trio.sleep_until(self._first_live_at + PATCH_GRACE)
        for key, scope_name in later:
            self._matches.recall(key, scope_name)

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
        if not any(episode.due or episode.ended for episode in self._matches.episodes.get(key, ())):
            record = await self._store.get(OCCURRENCE_KIND, name)
            if record is not None and record.status.get("ended"):
                await self._close(key, record)
        while episodes := self._matches.episodes.get(key):
            episode = episodes[0]
            if episode.due and not episode.fired:
                episode.due = episode.fired = await self._fire(name, key, episode)
            if not episode.ended:
                return
            if (record := await self._store.get(OCCURRENCE_KIND, name)) is not None:
                await self._close(key, record)
            del episodes[0]
            if not episodes and self._matches.episodes.get(key) is episodes:
                del self._matches.episodes[key]

    async def _fire(self, name: str, key: Key, episode: Episode) -> bool:
        """False if it has to wait for a cooldown."""
        subject, entity = _subject(key, episode), _entity(key, episode)
        job, request = await self._prepare(self.trigger.action, subject, entity)
        spec = {"key": list(key), "identity": episode.identity, "patched": episode.patched}
        spec["scope_name"] = episode.scope_name
        if self.trigger.resolved:  # by then the entity may be gone, and this process too
            recovery = {"action": self.trigger.resolved, "tests": self.trigger.tests}
            spec |= {"job": job, "subject": subject, "input": entity, "recovery": plain(recovery)}
        if (record := await self._occurrence(name, key, spec)) is None:
            episode.not_before = self._wakes.get(key, -math.inf)
            return False
        if not record.status.get("delivered"):
            recheck = self.trigger.tests if self.trigger.recheck else None
            origin = self._origin(key, record, recheck=recheck, has_recovery=bool(self.trigger.resolved))
            if await deliver(self._records, job, replace(request, origin=origin), record, self._while_leading):
                self.fired += 1
        return True

    async def _occurrence(self, name: str, key: Key, spec: dict[str, Any]) -> Record | None:
        while True:
            if (record := await self._store.get(OCCURRENCE_KIND, name)) is None:
                with contextlib.suppress(AlreadyExists):
                    record = await self._store.create(OCCURRENCE_KIND, name, spec=spec, labels=self._labels)
                    self._cools_at(key, record)
                    return record
            elif record.spec.get("identity") == spec["identity"] and not record.status.get("ended"):
                if "recovery" not in spec or plain(record.spec.get("recovery")) == spec["recovery"]:
                    return record
                with contextlib.suppress(Conflict, NotFound):  # the trigger has gained `resolved`, or was edited
                    return await self._store.update(record, spec={**spec, **record.spec, "recovery": spec["recovery"]})
            elif not await self._close(key, record):  # it has ended, or was of an earlier object of that name
                return None

    async def _close(self, key: Key, record: Record) -> bool:
        """End an occurrence, and say whether its record is gone. It stays while the trigger is cooling down."""
        await trio.lowlevel.checkpoint_if_cancelled()  # which it is, once the lease has run out
        resolved = self.trigger.resolved if "job" in record.spec and not record.status.get("resolved") else None
        is_cooling = has_run(record) and trio.current_time() < self._cools_at(key, record)
        if (resolved or is_cooling) and not record.status.get("ended"):
            # First, or after a crash a relapse could pass for the occurrence whose recovery has been told.
            await self._records.acknowledge(receipt(record, "ended"))
        if resolved:
            _, request = await self._prepare(resolved, record.spec["subject"], record.spec["input"])
            request = replace(request, origin=self._origin(key, record, resolves=True))
            await deliver(self._records, record.spec["job"], request, record, self._while_leading)
        if is_cooling:
            # A job that turns out never to have run starts no cooldown, so look again before long.
            self._wakes[key] = min(self._cools_at(key, record), trio.current_time() + 4 * self._patience)
            return False
        await trio.lowlevel.checkpoint_if_cancelled()
        with contextlib.suppress(NotFound):
            await self._store.delete(record, any_version=True)
        self._cooldowns.pop(key, None)
        return True

    def _cools_at(self, key: Key, record: Record) -> float:
        """The wall clock is asked once, and a wrong one can't make a cooldown outlast its length from now."""
        if not (cooldown := self.trigger.cooldown):
            return -math.inf
        if key not in self._cooldowns or self._cooldowns[key][0] != record.uid:
            left = min(record.created_at + cooldown - wall_time(), cooldown)
            self._cooldowns[key] = record.uid, trio.current_time() + left
        return self._cooldowns[key][1]

    async def _wake_as_cooldowns_end(self) -> None:
        while self.trigger.cooldown:
            await trio.sleep(1)
            now = trio.current_time()
            for key in [key for key, at in self._wakes.items() if at <= now]:
                del self._wakes[key]
                self._matches.look_again(key)
                self._matches.announce(key)

    def _origin(self, key: Key, record: Record, **role: Any) -> Origin:
        trigger = self.trigger
        is_tracked = trigger.resolved or trigger.cooldown or trigger.recheck
        occurrence = receipt(record, "skipped") if is_tracked else None
        return Origin(
            trigger=trigger.name, entity=key, occurrence=occurrence, max_per_scope=trigger.max_per_scope, **role
        )

    async def _while_leading(self) -> None:
        if not self._election.leading:
            await trio.sleep_forever()  # the term is over, and this task with it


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
