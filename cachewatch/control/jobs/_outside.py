"""Workers in other programs. Their claims are only in the store, so any process that shares it can serve them."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Annotated

import trio

from cachewatch.base import ConfigError, Delay, Duration, Rule, checked, format_duration, parse_duration, some_of
from cachewatch.cache import unpacked
from cachewatch.control.pools import Grant
from cachewatch.store import StoreError, Unavailable
from cachewatch.tasks import anywhere, wall_time

from ._handlers import MAX_MESSAGE_LENGTH, Handler, clipped
from ._job import HISTORY_KIND, MAX_LEASE, Entry, Job, JobError, archived, history_name, read
from ._queue import View
from ._records import Claim, LeaseLost
from ._workers import Asker, Workers

_MAX_ASKERS = 1000
_STORE_TIMEOUT = 10


class Outside:
    def __init__(self, view: View, handlers: Mapping[str, Handler], workers: Workers, lease: float) -> None:
        self.view = view
        self.handlers = handlers
        self.workers = workers
        self._lease = lease

    def check_external(self, actions: Collection[str], setting: str) -> None:
        external = sorted(action for action, handler in self.handlers.items() if handler.is_external)
        if (others := sorted(set(actions).difference(external))) or not actions:
            got = some_of(f"{action!r:.80}" for action in others) or "none"
            raise ConfigError(
                setting, f"expected an external action ({some_of(external) or 'there is none'}), got {got}"
            )

    @checked
    def asker(self, actions: str | Iterable[str], worker: str, lease: Duration | None) -> Asker:
        wanted = frozenset([actions] if isinstance(actions, str) else actions)
        self.check_external(wanted, "actions")
        if not 0 < len(worker) <= 200 or not worker.isprintable():
            raise ConfigError("worker", f"expected 1 to 200 printable characters, got {worker!r:.80}")
        seconds = self._lease if lease is None else parse_duration(lease, "lease")
        if lease is not None and not 1 <= seconds <= MAX_LEASE:
            raise ConfigError("lease", f"expected from a second to a day, got {lease!r:.80}")
        return Asker(wanted, worker, seconds)

    async def claim(self, asker: Asker, wait: Delay) -> JobClaim | None:
        deadline = trio.current_time() + parse_duration(wait, "wait", allow_zero=True)
        await self.view.catch_up()
        if len(askers := self.workers.takers.askers) >= _MAX_ASKERS:
            raise Unavailable(f"{_MAX_ASKERS} workers are waiting here already")
        askers[asker] = None
        self.view.news.set()
        try:
            with trio.move_on_after(_STORE_TIMEOUT):
                await asker.considered.wait()
            with trio.move_on_at(deadline):
                await asker.served.wait()
        except BaseException:
            askers.pop(asker, None)
            if asker.entry is not None:
                await self._claim_of(asker.entry).__abandon__()
            raise
        askers.pop(asker, None)
        if asker.entry is not None:
            return self._claim_of(asker.entry)
        if not asker.considered.is_set() or not self.view.live:
            raise Unavailable("the store does not answer, so there may be jobs that can't be seen")
        return None

    def _claim_of(self, entry: Entry) -> JobClaim:
        job = unpacked(entry.job(self.view.records.ledger.state.tree))
        return JobClaim(self, job, entry.status.token or "", entry.status.lease)


class JobClaim:
    """One attempt at a job of an external action. `Jobs.claim` gives it.

    Once it has lapsed or ended, each method raises `JobError` with the code `claim_lost`, and changes nothing.
    Each returns the job as it then is.

    Attributes:
        job: The job, as it was claimed.
        token: Tells this attempt from all others.
        lease: Seconds for which it lasts without a renewal.
    """

    def __init__(self, outside: Outside, job: Job, token: str, lease: float) -> None:
        self.job = job
        self.token = token
        self.lease = lease
        self.__portal__ = outside.view.cache.__portal__
        self._outside = outside
        self._records = outside.view.records

    @anywhere
    async def renew(self, message: str | None = None, *, progress: float | None = None) -> Job:
        """Keep the claim, and report on the work. Stop and `release` it if the job has `cancel_requested`.

        Args:
            message: What is going on.
            progress: In percent.
        """
        report, handler = _report(message, progress), self._outside.handlers[self.job.action]

        async def renew(claim: Claim) -> None:
            if wall_time() - (claim.entry.status.started_at or 0) < handler.timeout:
                return await claim.renew(**report)
            return await self._fail(claim, f"timed out after {format_duration(handler.timeout)}", final=False)

        if (job := await self._under_claim(renew)).state != "working":
            raise self._lost(job.message)
        return job

    @anywhere
    async def complete(self, message: str = "") -> Job:
        """End the job as a success. If the answer is lost, call it again."""
        outcome = {"state": "success", **_report(message, None)}
        return await self._end(lambda claim: claim.finish(**outcome), "success")

    @anywhere
    async def fail(self, message: str, *, final: bool = False) -> Job:
        """End the job as an error, or queue it again if its action has `retries` left and this is not `final`."""
        why = str(_report(message, None, final).get("message", ""))
        return await self._end(lambda claim: self._fail(claim, why, final), "error", "cancelled", "pending")

    @anywhere
    async def release(self) -> Job:
        """Give the job back without using up an attempt. If it is being cancelled, this ends it."""
        return await self._end(lambda claim: claim.roll_back("its worker gave it back"), "pending", "cancelled")

    async def __abandon__(self) -> None:
        """For a claim that never reached its worker. If this fails, it lapses."""
        with trio.CancelScope(shield=True, relative_deadline=_STORE_TIMEOUT), contextlib.suppress(StoreError, JobError):
            await self.release()

    async def _fail(self, claim: Claim, message: str, final: bool) -> None:
        pause = self._outside.handlers[self.job.action].pause_before_retry(claim.entry.status.retries)
        if claim.entry.status.cancel_requested:
            await claim.finish(state="cancelled", message="cancelled")
        elif final or pause is None:
            await claim.finish(state="error", message=message)
        else:
            await claim.postpone(pause, message)

    async def _end(self, write: Callable[[Claim], Awaitable[None]], *states: str) -> Job:
        if (job := await self._under_claim(write)).state not in states:
            raise self._lost(f"it has ended as {job.state}")
        return job

    async def _under_claim(self, write: Callable[[Claim], Awaitable[None]]) -> Job:
        """If this very attempt has ended the job, nothing is written."""
        records = self._records
        entry = await read(records.store, self.job.name)
        if entry is None or entry.spec.id != self.job.id:
            past = await records.store.get(HISTORY_KIND, history_name(self.job))
            if past is None or past.status.get("token") != self.token:
                raise self._lost("the job has ended without it")
            return unpacked(archived(past))
        if entry.status.token != self.token:
            raise self._lost("it has lapsed or was given up")
        spec = entry.spec
        claim = Claim(records.store, entry, Grant(entry.name, spec.pool, spec.needs, entry.status.epoch, self.token))
        try:
            if not entry.finished:
                await write(claim)
        except LeaseLost:
            raise self._lost("it has lapsed or was given up") from None
        records.noted(claim.entry)
        if claim.entry.status.state != "working":
            await self._outside.workers.wind_up(claim, is_void=True)
        return unpacked(claim.entry.job(records.ledger.state.tree))

    def _lost(self, why: str) -> JobError:
        return JobError("claim_lost", f'this claim on the job "{self.job.name}" is over: {why}')


@checked
def _report(
    message: Annotated[str, Rule(least=0)] | None, progress: float | None, final: bool = False
) -> dict[str, str | float]:
    if progress is not None and not 0 <= progress <= 100:
        raise ConfigError("progress", f"expected 0 to 100, got {progress}")
    fields = {"message": None if message is None else clipped(message, MAX_MESSAGE_LENGTH), "progress": progress}
    return {field: value for field, value in fields.items() if value is not None}
