"""Failed runs are tried again, in virtual time."""

import itertools

import pytest
import trio

from cachewatch.control import Control, JobError, JobFailed
from tests.support.control.jobs import LEASE, moment


class Flaky(Control):
    """Its action "work" raises each of `failures` in turn, and hangs for a None."""

    def __init__(self, *failures, **options):
        super().__init__(capacity={"slots": 1})
        self.failures, self.runs = list(failures), []
        self.handler("work", **options)(self._work)

    async def _work(self, job, context):
        self.runs.append((job.subject, trio.current_time()))
        if self.failures:
            raise self.failures.pop(0) or await trio.sleep_forever()

    @property
    def pauses(self):
        return [later - earlier for (_, earlier), (_, later) in itertools.pairwise(self.runs)]


async def outcome(world, control):
    await world.start(control)
    return await control.jobs.wait(await control.jobs.submit("work", "a", {"n": 1}, priority=7))


async def test_pauses_double_up_to_five_minutes_and_the_last_error_is_kept(autojump_clock, world):
    control = Flaky(*(ValueError(n) for n in range(20)), retries=11)
    job = await outcome(world, control)
    assert (job.state, job.attempts, job.retries, job.retry_at, "11" in job.message) == ("error", 12, 11, None, True)
    for pause, most in zip(control.pauses, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300], strict=True):
        assert 0.79 * most <= pause <= most + 0.1


@pytest.mark.parametrize(
    ("failure", "options", "state"),
    [
        (JobFailed("no"), {}, "error"),
        (JobFailed("no"), {"retries": 1}, "success"),
        (JobFailed("no", final=True), {"retries": 1}, "error"),
        (None, {"retries": 1, "timeout": 5}, "success"),
    ],
)
async def test_what_is_tried_again(autojump_clock, world, failure, options, state):
    assert (await outcome(world, Flaky(failure, **options))).state == state


@pytest.mark.parametrize(("asked", "pause"), [(90, 90), (1e12, 3600), (-5, 1), (float("nan"), 1)])
async def test_a_pause_that_is_asked_for_is_bounded(autojump_clock, world, asked, pause):
    control = Flaky(JobFailed("busy", retry_after=asked), retries=1)
    await outcome(world, control)
    assert control.pauses == [pytest.approx(pause, abs=0.3)]


async def test_a_waiting_job_holds_no_slot_and_keeps_its_wait_and_count_through_a_restart(autojump_clock, world):
    first, second = Flaky(JobFailed("busy", retry_after=600), retries=1), Flaky(JobFailed("still"), retries=1)
    await world.start(first)
    job = await first.jobs.submit("work", "a")
    await first.jobs.wait(await first.jobs.submit("work", "b"), timeout=5)
    waiting = await first.jobs.get(job)
    assert (waiting.state, waiting.retries, waiting.message, bool(waiting.retry_at)) == ("pending", 1, "busy", True)
    await trio.sleep(200)
    await world.stop(first)
    await world.start(second)
    ended = await second.jobs.wait(job)
    assert (ended.state, ended.message) == ("error", "still")
    assert second.runs == [("a", pytest.approx(first.runs[0][1] + 600, abs=1))]


async def test_retries_do_not_use_up_the_attempts_that_are_for_lost_workers(autojump_clock, world):
    first, second = Flaky(ValueError(), ValueError(), None, retries=2, attempts=2), Flaky()
    link = await world.start(first)
    job = await first.jobs.submit("work", "a")
    await trio.sleep(5)
    link.freeze()
    await world.start(second)
    job = await second.jobs.wait(job, timeout=3 * LEASE)
    assert (job.state, job.attempts) == ("success", 4)
    link.thaw()


async def test_a_waiting_job_can_be_made_due_or_cancelled(autojump_clock, world):
    control = Flaky(*[JobFailed("busy", retry_after=600)] * 2, retries=5)
    await world.start(control)
    job = await control.jobs.submit("work", "a")
    await moment()
    assert (await control.jobs.retry(job)).id == job.id
    await moment()
    cancelled = await control.jobs.cancel(job)
    await trio.sleep(1000)
    assert (cancelled.state, cancelled.retry_at, len(control.runs)) == ("cancelled", None, 2)


async def test_only_a_job_that_failed_can_be_submitted_again(autojump_clock, world):
    control = Flaky(JobFailed("no"))
    failed = await outcome(world, control)
    again = await control.jobs.wait(await control.jobs.retry(failed.name))
    assert (again.state, again.input, again.priority, again.id != failed.id) == ("success", {"n": 1}, 7, True)
    for key, code in ((again, "not_failed"), ("absent", "not_found")):
        with pytest.raises(JobError) as refusal:
            await control.jobs.retry(key)
        assert refusal.value.code == code
