"""Crashes, pauses and lost answers, in virtual time."""

import itertools
import time

import pytest
import trio

from cachewatch.control.jobs._job import read
from cachewatch.control.jobs._records import Claim, LeaseLost
from cachewatch.control.pools._ledger import Grant
from cachewatch.store import Unavailable
from cachewatch.tasks import WALL_CLOCK
from tests.support.control.jobs import LEASE, Link, Sleeper, moment, open_world


def is_claim(record):
    return record.kind == "job" and record.status["state"] == "working"


async def test_a_crash_after_any_write_loses_nothing_and_leaks_nothing(autojump_clock):
    for point in itertools.count(1):
        async with open_world() as world:
            await world.start(submitter := Sleeper(workers=0))
            link = Link(world.store)
            link.freezes_after = point
            await world.start(Sleeper(), link=link)
            first = await submitter.jobs.submit("work", "a", 10)
            await moment()
            second = await submitter.jobs.submit("work", "a", 10, again=True)
            await trio.sleep(25)
            await world.start(Sleeper())
            await trio.sleep(5 * LEASE)
            history = await submitter.jobs.history()
            assert sorted((job.id, job.state) for job in history) == [
                (id, "success") for id in sorted({first.id, second.id})
            ]
            assert (await world.store.list("job"), await world.grants()) == ([], {}), point
        if not link.frozen.is_set():
            break
    assert point > 12


@pytest.mark.parametrize("point", range(7))
async def test_a_lost_answer_to_any_write_loses_nothing_and_runs_nothing_twice(autojump_clock, world, point):
    def lose_one(record):
        link.loses_answers = len(link.writes) == point

    await world.start(submitter := Sleeper(workers=0))
    link = await world.start(worker := Sleeper())
    link.before_write = lose_one
    await submitter.jobs.submit("work", "a", 10)
    await trio.sleep(5 * LEASE)
    assert ([job.state for job in await submitter.jobs.history()], worker.started) == (["success"], ["a"])
    assert (await world.store.list("job"), await world.grants()) == ([], {})


async def test_a_long_job_keeps_its_claim_whatever_the_clocks_say(autojump_clock, world, monkeypatch):
    monkeypatch.setattr(time, "time", itertools.cycle([1e9, 2e9]).__next__)
    WALL_CLOCK.set(time.time)
    await world.start(slow := Sleeper(lease=LEASE * 4))
    job = await slow.jobs.submit("work", "a", 1000)
    await moment()
    await world.start(hasty := Sleeper(lease=LEASE / 4))
    job = await slow.jobs.wait(job)
    assert (job.state, job.attempts, hasty.started) == ("success", 1, [])


async def test_a_claimant_that_is_cut_off_stops_before_its_job_starts_elsewhere(autojump_clock, world):
    link = await world.start(cut_off := Sleeper())
    job = await cut_off.jobs.submit("work", "a", 100)
    await moment()
    await world.start(other := Sleeper())
    link.freeze()
    while not other.started:
        await trio.sleep(0.1)
        assert not (cut_off.running and other.running)
    link.thaw()
    job = await other.jobs.wait(job)
    assert (job.state, job.attempts, cut_off.interrupted) == ("success", 2, ["a"])


async def test_three_failed_renewals_in_a_row_stop_the_handler(autojump_clock, world):
    def fail(record):
        raise Unavailable("locked")

    link = await world.start(control := Sleeper())
    await control.jobs.submit("work", "a", 1000)
    for failures, interrupted in [(2, []), (0, []), (2, []), (0, []), (3, ["a"])]:
        await moment()
        link.before_write = fail if failures else lambda record: None
        await trio.sleep(LEASE / 4 * (failures or 1) - 0.5 + 0.01)
        assert control.interrupted == interrupted


@pytest.mark.parametrize("successor", ["attempt", "namesake"])
async def test_a_late_completion_cannot_touch_a_later_claim(autojump_clock, world, successor):
    link = await world.start(paused := Sleeper(workers=1))
    link.before_write = lambda record: record.status.get("state") == "success" and link.freeze()
    job = await paused.jobs.submit("work", "a", 2)
    await moment()
    await world.start(other := Sleeper())
    await other.jobs.submit("work", "a", 500, again=True)
    while len(other.started) < (2 if successor == "namesake" else 1):
        await trio.sleep(0.25)
    current, written = await other.jobs.get(job.name), len(link.writes)
    assert (current.state, current.id == job.id) == ("working", successor == "attempt")
    link.before_write = lambda record: None
    link.thaw()
    await trio.sleep(0.01)
    assert "job" not in link.writes[written:]
    assert await other.jobs.get(job.name) == current


async def test_a_late_rollback_cannot_touch_a_later_claim(autojump_clock, world):
    await world.start(control := Sleeper())
    job = await control.jobs.submit("work", "a", 100)
    await moment()
    [grant] = (await world.grants()).values()
    claim = Claim(world.store, await read(world.store, job.name), Grant(**grant))
    await world.stop(control)
    await world.start(other := Sleeper())
    await moment()
    with pytest.raises(LeaseLost):
        await claim.roll_back()
    assert (await other.jobs.get(job)).state == "working"


async def test_a_process_that_pauses_between_grant_and_claim_is_fenced_before_its_room_is_reused(autojump_clock, world):
    link = await world.start(paused := Sleeper(capacity={"slots": 1}))
    link.before_write = lambda record: is_claim(record) and link.freeze()
    job = await paused.jobs.submit("work", "a", 10)
    await moment()
    await world.start(other := Sleeper())
    await other.jobs.submit("work", "urgent", 2 * LEASE, priority=1)
    await trio.sleep(2 * LEASE)
    assert other.running == {"urgent"}
    link.before_write = lambda record: None
    link.thaw()
    await moment()
    assert paused.started == []
    assert (await other.jobs.wait(job)).attempts == 1


async def test_a_job_that_kills_its_workers_fails_at_its_attempt_limit(autojump_clock, world):
    await world.start(watcher := Sleeper({"attempts": 2}, workers=0))
    job = await watcher.jobs.submit("work", "a", 1000)
    for _ in range(2):
        link = await world.start(victim := Sleeper())
        await moment()
        assert victim.running == {"a"}
        link.freeze()
        await trio.sleep(2 * LEASE)
    job = await watcher.jobs.get(job)
    assert (job.state, job.attempts, await world.grants()) == ("error", 2, {})
    assert "was lost in attempt 2 of 2" in job.message


async def test_a_cancel_outlives_the_worker_and_does_not_pass_for_a_renewal(autojump_clock, world):
    link = await world.start(Sleeper())
    await world.start(other := Sleeper(workers=0))
    job = await other.jobs.submit("work", "a", 1000)
    await moment()
    link.freeze()
    await trio.sleep(LEASE)
    await other.jobs.cancel(job)
    assert (await other.jobs.wait(job, timeout=LEASE * 0.6)).state == "cancelled"


async def test_a_shutdown_hands_jobs_back_at_once_and_uses_up_no_attempt(autojump_clock, world):
    await world.start(leaving := Sleeper({"attempts": 1}))
    job = await leaving.jobs.submit("work", "a", 100)
    await moment()
    await world.start(other := Sleeper())
    await world.stop(leaving)
    await moment()
    assert (leaving.interrupted, other.running) == (["a"], {"a"})
    assert (await other.jobs.wait(job)).attempts == 1


async def test_a_shutdown_does_not_hang_on_a_store_that_does(autojump_clock, world, caplog):
    link = await world.start(control := Sleeper())
    await control.jobs.submit("work", "a", 100)
    await moment()
    link.freeze()
    with trio.fail_after(16):
        await world.stop(control)
    assert "did not take job a-work back" in caplog.text


async def test_a_late_watch_neither_repeats_a_job_nor_expires_a_healthy_one(autojump_clock, world):
    controls = [Sleeper(workers=2) for _ in range(3)]
    for control in controls:
        await world.start(control)
    world.store.delay = 3
    for number in range(30):
        await controls[0].jobs.submit("work", f"s{number}", number % 4 * 20)
    await trio.sleep(1000)
    assert sorted(s for control in controls for s in control.started) == sorted(f"s{n}" for n in range(30))
    assert await world.grants() == {}


@pytest.mark.parametrize("was_written", [False, True])
async def test_a_claim_that_meets_a_hiccup_of_the_store_costs_neither_an_attempt_nor_a_lease(
    autojump_clock, world, was_written
):
    def fail_once(record):
        if is_claim(record):
            link.before_write, link.loses_answers = lambda record: None, was_written
            if not was_written:
                raise Unavailable("down")

    link = await world.start(worker := Sleeper({"attempts": 1}))
    link.before_write = fail_once
    job = await worker.jobs.wait(await worker.jobs.submit("work", "a"), timeout=5 * LEASE)
    assert (job.state, job.attempts, worker.started) == ("success", 1, ["a"])
    assert trio.current_time() < LEASE / 4


async def test_an_outage_of_the_store_is_not_taken_for_the_lack_of_a_handler(autojump_clock, world):
    def refuse(record):
        raise Unavailable("down")

    specialist = Sleeper(workers=0)
    specialist.add("rare")
    late = await world.start(specialist)
    early = await world.start(other := Sleeper())
    job = await specialist.jobs.submit("rare", "a")
    late.before_write = refuse
    await trio.sleep(LEASE / 2)
    early.before_write = refuse
    await trio.sleep(30 * LEASE)
    early.before_write = lambda record: None
    await trio.sleep(LEASE)
    assert (await other.jobs.get(job)).state == "pending"
