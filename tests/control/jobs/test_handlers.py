import asyncio
import sys
import threading

import pytest
import trio

from cachewatch.control import Control, JobFailed, open_control
from tests.support.control.jobs import LEASE, Sleeper, moment


async def outcome_of(world, function, **options):
    control = Control()
    control.handler("act", **options)(function)
    link = await world.start(control)
    return await control.jobs.wait(await control.jobs.submit("act", "a")), link


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (JobFailed("no such unit"), "no such unit"),
        (KeyError("x"), "KeyError: 'x'"),
        (SystemExit(3), "SystemExit: 3"),
        (asyncio.CancelledError("inner"), "CancelledError: inner"),
        (ExceptionGroup("", [ValueError("\ud800")]), "ValueError: ?"),
    ],
)
async def test_an_error_ends_the_job_without_a_retry(autojump_clock, world, error, message):
    async def act(job, context):
        raise error

    job, _ = await outcome_of(world, act)
    assert (job.state, job.message, job.attempts) == ("error", message, 1)


async def test_a_job_is_stopped_at_its_time_limit(autojump_clock, world):
    await world.start(control := Sleeper({"timeout": "2m"}))
    job = await control.jobs.wait(await control.jobs.submit("work", "a", 600), timeout=121)
    assert (job.state, job.message, control.interrupted) == ("error", "timed out after 2m", ["a"])


@pytest.mark.parametrize(
    ("item", "options", "state", "kept", "progress"),
    [
        ({}, {}, "success", (0, 0), 50),
        ({"warning": "slow"}, {}, "warning", (0, 20), 50),
        ({"warning": "slow", "error": OSError("full")}, {}, "error", (20, 20), 50),
        ({"error": "full"}, {"max_errors": 3}, "error", (3, 0), 3),
    ],
)
async def test_items_decide_how_a_job_ends(autojump_clock, world, item, options, state, kept, progress):
    async def act(job, context):
        context.report(total=100)
        for _ in range(50):
            context.item_done(**item)

    job, _ = await outcome_of(world, act, **options)
    assert (job.state, (len(job.errors), len(job.warnings)), job.progress) == (state, kept, progress)


@pytest.mark.parametrize(("tell", "writes"), [("report", 21), ("item_done", 2)])
async def test_progress_is_written_at_a_bounded_rate(autojump_clock, world, tell, writes):
    async def act(job, context):
        for _ in range(1070):
            getattr(context, tell)()
            await trio.sleep(0.01)

    job, link = await outcome_of(world, act)
    await moment()
    assert link.writes.count("job") - len(["insert", "claim", "finish", "delete"]) == writes
    assert job.progress == 0


async def test_progress_shows_in_other_processes_while_the_job_runs(autojump_clock, world):
    worker = Control()

    @worker.handler("work")
    async def work(job, context):
        context.report("copying", total=4)
        context.item_done()
        await trio.sleep(LEASE)

    await world.start(worker)
    await world.start(other := Sleeper(workers=0))
    job = await other.jobs.submit("work", "a")
    await trio.sleep(0.6)
    job = await other.jobs.get(job)
    assert (job.message, job.progress) == ("copying", 25)


async def test_a_plain_function_runs_in_a_thread_and_learns_of_a_cancel(store):
    control, started, stopped = Control(), threading.Event(), []

    @control.handler("quick")
    def quick(job, context):
        return f"{job.input['n']} off the loop: {threading.current_thread() is not threading.main_thread()}"

    @control.handler("endless")
    def endless(job, context):
        started.set()
        try:
            while True:
                context.report("still here")
                threading.Event().wait(0.01)
        finally:
            stopped.append(context.cancelled)

    control.handler("exits")(lambda job, context: sys.exit(2))
    async with open_control(control, store=store):
        jobs = control.jobs
        assert (await jobs.wait(await jobs.submit("quick", "a", {"n": 1}))).message == "1 off the loop: True"
        assert (await jobs.wait(await jobs.submit("exits", "a"))).state == "error"
        job = await jobs.submit("endless", "a")
        await trio.to_thread.run_sync(started.wait)
        await jobs.cancel(job)
        assert ((await jobs.wait(job)).state, stopped) == ("cancelled", [True])


async def test_a_handler_that_returns_because_it_was_told_to_stop_has_not_succeeded(autojump_clock, world):
    async def act(job, context):
        while not context.cancelled:
            autojump_clock.jump(1)  # work that never waits

    job, _ = await outcome_of(world, act, timeout=5)
    assert (job.state, job.message) == ("error", "timed out after 5s")
