"""The operations on jobs."""

from __future__ import annotations

import builtins
import contextlib
import heapq
import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from cachewatch.base import (
    ConfigError,
    Delay,
    Duration,
    check_choice,
    check_flag,
    check_integer,
    parse_duration,
    some_of,
    suggest,
)
from cachewatch.cache import SLICE, Packed, unpacked
from cachewatch.control.pools import Ledger
from cachewatch.reading import WaitTimeout
from cachewatch.store import Conflict, NotFound, StoreError, held_spec
from cachewatch.tasks import anywhere

from ._handlers import Handler
from ._job import (
    FINAL_STATES,
    HISTORY_KIND,
    JOB_KIND,
    Entry,
    Job,
    JobError,
    Origin,
    Submission,
    archived,
    history_name,
    read,
    update,
)
from ._outside import JobClaim, Outside
from ._queue import View, order


class Jobs:
    """The jobs of a running `Control`. A `job` argument is a `Job`, an id, or a name, which stands for its latest job.

    Bad input raises `ConfigError`, a refusal `JobError` and a failed read or write `StoreError`.
    """

    def __init__(self, view: View, handlers: Mapping[str, Handler], outside: Outside) -> None:
        self._outside = outside
        self._records = view.records
        self._ledger = view.records.ledger
        self._view = view
        self._handlers = handlers
        self._lists_packed = False
        self.__portal__ = view.cache.__portal__

    def __for_json__(self) -> Jobs:
        """The same jobs, with large inputs left packed in lists: `msgspec.json` writes them as they are."""
        jobs = Jobs(self._view, self._handlers, self._outside)
        jobs._lists_packed = True
        return jobs

    @anywhere
    async def submit(
        self,
        action: str,
        subject: str,
        input: Any = None,
        *,
        again: bool = False,
        priority: int | None = None,
        pool: str | None = None,
    ) -> Job:
        """Queue a job; it is durable when this returns. `input` is anything that JSON can hold.

        It is refused while a namesake waits or runs. With `again` it runs once more afterwards instead; a run of the
        same action that has yet to start serves for that, and takes this input.
        """
        check_flag(again, "again")
        name, request = await prepare(self._handlers, self._ledger, action, subject, input, priority, pool)
        return self._job_in(*await self._records.insert(name, request, again))

    @anywhere
    async def get(self, job: Job | str) -> Job | None:
        """The job as it is now, finished or not."""
        key = _key(job)
        await self._view.catch_up()
        view = self._view
        if (entry := view.entries.get(view.names.get(key, key))) is not None and key not in view.history:
            for found in entry.jobs(self._ledger.state.tree):
                if key in (found.id, found.name):
                    return unpacked(found)
        ended = [archived(view.history[key])] if key in view.history else await self.history(name=key, limit=1)
        return unpacked(ended[0]) if ended else None

    @anywhere
    async def list(
        self,
        *,
        action: str | None = None,
        subject: str | None = None,
        state: str | None = None,
        pool: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[Job]:
        """The unfinished jobs: those that run, then those that wait, by priority and age."""
        _check_filters(state, ("pending", "working"), limit)
        await self._view.catch_up()
        tree = self._ledger.state.tree
        paths = None if pool is None else {tree.paths[node.id] for node in tree.walk(tree.find(pool).id)}
        entries = [
            entry
            for entry in self._view.entries.values()
            if subject in (None, entry.spec.subject) and (action in (None, entry.spec.action) or entry.spec.following)
        ]
        entries.sort(key=lambda entry: (entry.status.state != "working", *order(entry)))
        found: builtins.list[Job] = []
        for count, entry in enumerate(entries, 1):
            for job in entry.jobs(tree):
                wanted = action in (None, job.action) and state in (None, job.state)
                if wanted and not job.finished and (paths is None or job.pool in paths):
                    found.append(job)
                    if len(found) == limit:
                        return await self._listed(found)
            if count % SLICE == 0:
                await trio.lowlevel.checkpoint()
        return await self._listed(found)

    @anywhere
    async def history(
        self,
        *,
        action: str | None = None,
        subject: str | None = None,
        state: str | None = None,
        name: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[Job]:
        """The finished jobs, latest first. Decoded inputs can take thirty times their JSON, so give a `limit`."""
        _check_filters(state, FINAL_STATES, limit)
        await self._view.catch_up()
        records = builtins.list(self._view.history.values())
        for field, wanted in {"action": action, "subject": subject, "state": state, "name": name}.items():
            if wanted is not None:
                records = [record for record in records if held_spec(record).get(field) == wanted]
        jobs = []
        for record in heapq.nlargest(limit or len(records), records, key=lambda record: record.version):
            with contextlib.suppress(StoreError):
                jobs.append(archived(record))
        return await self._listed(jobs)

    async def _listed(self, jobs: builtins.list[Job]) -> builtins.list[Job]:
        for place, job in enumerate(() if self._lists_packed else jobs):
            if isinstance(job, Packed):
                jobs[place] = unpacked(job)
                await trio.lowlevel.checkpoint()
        return jobs

    @anywhere
    async def cancel(self, job: Job | str) -> Job:
        """End a waiting job, or have a running one stopped. Given a name, it cancels those that follow too."""
        key = _key(job)
        await self._view.catch_up()
        name = self._view.names.get(key, job.name if isinstance(job, Job) else key)
        while (entry := await read(self._records.store, name)) is not None:
            jobs = [each for each in entry.jobs(self._ledger.state.tree) if key in (each.id, each.name)]
            if not jobs:
                break
            if entry.finished:
                await self._records.archive(entry)
                continue
            with contextlib.suppress(Conflict, NotFound):
                return self._job_in(await self._cancel(entry, {each.id for each in jobs}), jobs[0].id)
        if (known := await self.get(key)) is None:
            raise not_found(key)
        raise JobError("finished", f'the job "{known.name}" has already finished')

    @anywhere
    async def retry(self, job: Job | str) -> Job:
        """Submit a failed or cancelled job again, under a new id. One that waits for a retry is due at once.

        A trigger's job keeps its `recheck`. With `resolved`, a firing is refused once its entity has recovered, and a
        recovery while the entity has fired again. `submit` runs the action regardless.
        """
        if (known := await self.get(job)) is None:
            raise not_found(_key(job))
        if known.state in ("error", "cancelled"):
            asked = known.action, known.subject, known.input, known.priority, known.pool
            _, request = await prepare(self._handlers, self._ledger, *asked)
            await self.wait(known)
            if (record := self._view.history.get(known.id)) is not None and "origin" in record.status:
                origin = msgspec.convert(record.status["origin"], Origin)
                request = replace(request, origin=await self._origin_of_retry(origin))
            return self._job_in(*await self._records.insert(known.name, request, again=False))
        while (waiting := await read(self._records.store, known.name)) is not None and waiting.spec.id == known.id:
            if waiting.status.state != "pending" or not waiting.status.retries:
                break
            with contextlib.suppress(Conflict, NotFound):
                entry = self._records.noted(await update(self._records.store, waiting, retry_at=None))
                return unpacked(entry.job(self._ledger.state.tree))
        raise JobError("not_failed", f'the job "{known.name}" has not failed, or is being tried again already')

    @anywhere
    async def wait(self, job: Job | str, *, timeout: Duration | None = None) -> Job:
        """Wait until the job is in the history, and give it as it ended."""
        seconds = math.inf if timeout is None else parse_duration(timeout, "timeout", allow_zero=True)
        if (known := await self.get(job)) is None and isinstance(job, Job):
            # Another process may have submitted it a moment ago.
            for kind, name in ((JOB_KIND, job.name), (HISTORY_KIND, history_name(job))):
                if (record := await self._records.store.get(kind, name)) is not None:
                    self._records.wrote(record)
            known = await self.get(job)
        if known is None:
            raise not_found(_key(job))
        history, awaited, finished = self._view.history, self._view.awaited, trio.Event()
        if known.id not in history:
            awaited.setdefault(known.id, []).append(finished)
            try:
                with trio.move_on_after(seconds):
                    await finished.wait()
            finally:
                awaited[known.id].remove(finished)
                if not awaited[known.id]:
                    del awaited[known.id]
        if known.id not in history:
            raise WaitTimeout(seconds, [f'the job "{known.name}" has not finished'])
        return unpacked(archived(history[known.id]))

    @anywhere
    async def claim(
        self, actions: str | Iterable[str], *, worker: str, wait: Delay = 0, lease: Duration | None = None
    ) -> JobClaim | None:
        """Take the next job of these external actions for which its pool has room. None if there is none.

        Args:
            actions: One action or several.
            worker: Your name, which the job will show.
            wait: How long to wait for a job.
            lease: How long the claim lasts without a renewal, from a second to a day. By default, the control's.
        """
        return await self._outside.claim(self._outside.asker(actions, worker, lease), wait)

    async def __claim_by_token__(self, job: str, token: object) -> JobClaim:
        if not isinstance(token, str) or not token:
            raise ConfigError("token", f"expected the one that came with the claim, got {token!r:.80}")
        if (known := await self.get(job)) is None:
            raise not_found(job)
        self._outside.check_external({known.action}, "job")
        return JobClaim(self._outside, known, token, 0)

    def _job_in(self, entry: Entry, id: str) -> Job:
        return next(unpacked(job) for job in entry.jobs(self._ledger.state.tree) if job.id == id)

    async def _origin_of_retry(self, origin: Origin) -> Origin:
        """A retry must not leave a receiver with the opposite of what is so."""
        if (occurrence := origin.occurrence) is None:
            return origin
        record = await self._records.store.get(occurrence.kind, occurrence.name)
        if origin.resolves:
            if record is not None and record.uid != occurrence.uid and not record.status.get("ended"):
                raise JobError("outdated", "its entity has fired again since, so this recovery would be false")
            return origin
        occurrence = replace(occurrence, flag="retried")
        if occurrence.stands(record):
            await self._records.acknowledge(occurrence)
        elif origin.has_recovery and origin.recheck is None:
            raise JobError("outdated", "its entity has recovered since, so no recovery would follow this job")
        return replace(origin, occurrence=occurrence)

    async def _cancel(self, entry: Entry, ids: set[str]) -> Entry:
        following = (replace(each, cancelled=True) if each.id in ids else each for each in entry.spec.following)
        spec, store = replace(entry.spec, following=tuple(following)), self._records.store
        if entry.spec.id not in ids:
            return self._records.noted(await update(store, entry, spec))
        if entry.status.state == "working":
            return self._records.noted(await update(store, entry, spec, cancel_requested=True))
        message = "cancelled" if entry.has_started else "cancelled before it started"
        return await self._records.end(entry, "cancelled", message, spec)


async def prepare(
    handlers: Mapping[str, Handler],
    ledger: Ledger,
    action: str,
    subject: str,
    input: object,
    priority: int | None = None,
    pool: str | None = None,
) -> tuple[str, Submission]:
    """A new job and its name, not yet queued."""
    if not isinstance(action, str) or action not in handlers:
        hint = suggest(str(action), handlers) or f"; there are: {some_of(sorted(handlers)) or 'none'}"
        raise ConfigError("action", f"no action is named {action!r:.80}{hint}")
    handler = handlers[action]
    try:
        place = handler.place(ledger.state.tree, pool)
    except ConfigError:
        place = handler.place((await ledger.read()).tree, pool)  # never refuse on an old picture
    return handler.request(subject, input, place, priority)


def not_found(key: str) -> JobError:
    return JobError("not_found", f"no job has the id or name {key!r:.80}")


def _key(job: Job | str) -> str:
    key = job.id if isinstance(job, Job) else job
    if not isinstance(key, str) or not 0 < len(key) <= 200 or not key.isprintable():
        raise ConfigError("job", f"expected a job's id or name, got {job!r:.80}")
    return key


def _check_filters(state: str | None, states: tuple[str, ...], limit: int | None) -> None:
    if state is not None:
        check_choice(state, "state", states)
    if limit is not None:
        check_integer(limit, "limit", 1)
