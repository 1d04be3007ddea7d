import inspect
import itertools
import math
import subprocess
import sys
import time

import pytest
import trio

from cachewatch import ConfigError, NotReady, WaitTimeout
from cachewatch.control import Control, JobError
from cachewatch.control.jobs._job import job_name
from cachewatch.store import Unavailable
from cachewatch.tasks import WALL_CLOCK
from tests.support.control.jobs import LEASE, Sleeper, moment


async def refused(call, code):
    with pytest.raises(JobError) as raised:
        await call
    assert raised.value.code == code


def test_a_program_that_only_wants_the_cache_loads_none_of_this():
    script = (
        "import sys, cachewatch, cachewatch.juju, cachewatch.kubernetes, cachewatch.server, cachewatch.daemon._daemon\n"
        "from cachewatch.cli.commands import *; [*map(load_command, COMMANDS)]\n"
        "cachewatch.open_cache; cachewatch.start\n"
        "print([name for name in sys.modules if name.startswith(('cachewatch.control', 'cachewatch.store'))])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_different_subjects_or_actions_never_share_a_name():
    pairs = list(itertools.product(["a", "a-b", "A", "a/b", "é", "x" * 99, "x" * 100], ["c", "b-c", "C"]))
    assert len({job_name(*pair) for pair in pairs}) == len(pairs)
    assert max(len(job_name(*pair)) for pair in pairs) <= 63
    assert job_name("repo", "sync") == "repo-sync"


async def test_a_job_goes_from_the_queue_to_the_history(autojump_clock, world):
    await world.start(control := Sleeper())
    job = await control.jobs.submit("work", "mysql/0", 10)
    assert [each.id for each in await control.jobs.list()] == [job.id]
    with pytest.raises(WaitTimeout):
        await control.jobs.wait(job, timeout=1)
    assert (await control.jobs.get(job.name)).state == "working"
    done = await control.jobs.wait(job.id)
    assert (done.state, done.attempts, done.message, done.pool) == ("success", 1, "slept 10", "/default")
    await moment()
    assert await control.jobs.history(subject="mysql/0") == [done] == [await control.jobs.get(job.name)]
    assert await control.jobs.history(subject="mysql/1") == await control.jobs.list() == []
    assert await world.grants() == {}
    assert len(control.cache.list("job-history")) == 1


async def test_a_namesake_is_refused_and_actions_of_a_group_exclude_each_other(autojump_clock, world):
    control = Sleeper()
    for action in ("sync", "migrate"):
        control.add(action, group="syncmigrate")
    await world.start(control)
    job = await control.jobs.submit("sync", "repo", 10)
    assert job.name == "repo-syncmigrate"
    for _ in ("waiting", "running"):
        for action in ("sync", "migrate"):
            await refused(control.jobs.submit(action, "repo"), "already_exists")
        await moment()
    await control.jobs.submit("work", "repo")
    await control.jobs.wait(job)
    assert (await control.jobs.submit("migrate", "repo")).id != job.id


async def test_a_request_that_comes_during_a_run_gets_one_more_run_with_the_latest_input(autojump_clock, world):
    control = Sleeper()
    control.add("other", group="work")
    await world.start(control)
    first = await control.jobs.submit("work", "a", 10)
    await moment()
    second, third = [await control.jobs.submit("work", "a", seconds, again=True) for seconds in (1, 2)]
    other = await control.jobs.submit("other", "a", 3, again=True)
    assert (second.id, second.after) == (third.id, first.id)
    await control.jobs.wait(other)
    assert [job.input for job in await control.jobs.history()] == [3, 2, 10]
    assert trio.current_time() >= 15


async def test_a_job_that_has_yet_to_start_serves_for_another_request(autojump_clock, world):
    await world.start(control := Sleeper(workers=0))
    first, second = [await control.jobs.submit("work", "a", seconds, again=True) for seconds in (1, 2)]
    assert [(job.id, job.input) for job in await control.jobs.list()] == [(first.id, 2)] == [(second.id, 2)]


async def test_requests_that_follow_never_fill_the_record_that_the_job_needs(autojump_clock, world):
    control = Sleeper(workers=0)
    for action in "abc":
        control.add(action, group="all")
    await world.start(control)
    for action in "ab":
        await control.jobs.submit(action, "s", "x" * 262_100, again=True)
    with pytest.raises(ConfigError, match="too much waits"):
        await control.jobs.submit("c", "s", "x" * 262_100, again=True)


async def test_a_job_of_another_process_can_be_awaited_before_the_watch_shows_it(autojump_clock, world):
    await world.start(first := Sleeper())
    await world.start(second := Sleeper())
    world.store.delay = 2
    assert (await second.jobs.wait(await first.jobs.submit("work", "a"))).state == "success"


async def test_jobs_start_by_priority_then_age_whatever_the_clocks_say(autojump_clock, world, monkeypatch):
    await world.start(submitter := Sleeper(workers=0))
    monkeypatch.setattr(time, "time", itertools.count(2e9, -1000).__next__)
    WALL_CLOCK.set(time.time)
    for subject, priority in [("z", 0), ("y", 5), ("x", 0), ("w", -1), ("v", 5)]:
        await submitter.jobs.submit("work", subject, priority=priority)
    await submitter.jobs.submit("work", "z", 0, again=True)
    assert [job.subject for job in await submitter.jobs.list()] == list("yvzxw")
    await world.start(worker := Sleeper(workers=1))
    await moment()
    assert worker.started == list("yvzxw")


async def test_an_idle_worker_wakes_for_another_processes_job_and_writes_nothing_until_then(autojump_clock, world):
    await world.start(submitter := Sleeper(workers=0))
    await world.start(worker := Sleeper())
    await trio.sleep(10 * LEASE + 1)
    assert world.store.writes == 0
    await submitter.jobs.submit("work", "a")
    await trio.sleep(0.001)
    assert worker.started == ["a"]


async def test_grants_and_releases_share_their_writes(autojump_clock, world):
    await world.start(submitter := Sleeper(workers=0))
    for number in range(160):
        await submitter.jobs.submit("work", f"s{number}")
    link = await world.start(Sleeper())
    await moment()
    assert link.writes.count("job-history") == 160
    assert link.writes.count("pool-tree") < 40


async def test_cancelling_reaches_a_job_wherever_it_is(autojump_clock, world):
    await world.start(here := Sleeper(workers=0))
    await world.start(there := Sleeper(workers=1))
    running, waiting = [await here.jobs.submit("work", subject, 600) for subject in "ab"]
    await moment()
    following = await here.jobs.submit("work", "a", again=True)
    assert (await here.jobs.cancel(waiting.id)).state == "cancelled"
    assert (await here.jobs.cancel(running.name)).cancel_requested
    assert {(await here.jobs.wait(job, timeout=1)).state for job in (running, waiting, following)} == {"cancelled"}
    assert there.started == there.interrupted == ["a"]
    await refused(here.jobs.cancel(running), "finished")
    await refused(here.jobs.cancel("nothing"), "not_found")


async def test_cancelling_by_id_spares_the_namesake(autojump_clock, world):
    await world.start(control := Sleeper())
    first = await control.jobs.submit("work", "a", 600)
    await moment()
    second = await control.jobs.submit("work", "a", again=True)
    await control.jobs.cancel(first.id)
    assert [(await control.jobs.wait(job)).state for job in (first, second)] == ["cancelled", "success"]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"action": "wrok"}, "action"),
        ({"action": []}, "action"),
        *(({"subject": subject}, "subject") for subject in ("", "a\nb", "\ud800", 7, "x" * 1001)),
        *(({"input": input}, "input") for input in (math.nan, {1: 2}, object(), "\ud800", 2**70, "x" * 300_000)),
        ({"priority": "high"}, "priority"),
        ({"priority": True}, "priority"),
        ({"again": "yes"}, "again"),
        ({"pool": 3}, "pool"),
        ({"pool": ""}, "pool"),
    ],
)
async def test_bad_input_names_its_field_and_changes_nothing(autojump_clock, world, fields, field):
    await world.start(control := Sleeper())
    with pytest.raises(ConfigError) as raised:
        await control.jobs.submit(**{"action": "work", "subject": "a", **fields})
    assert (raised.value.setting, world.store.writes) == (field, 0)


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"attempts": 0}, {"needs": {}}, {"group": "a b"}, {"tiemout": 1}, {"max_errors": 0}]
)
def test_a_bad_option_is_refused_when_the_handler_is_registered(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Control().handler("a", **options)(lambda job, context: None)


def test_a_handler_takes_two_arguments_and_an_action_has_one_handler():
    with pytest.raises(ConfigError, match=r"\(job, context\)"):
        Control().handler("a")(lambda job: None)
    with pytest.raises(ConfigError, match="already"):
        Sleeper().add("work")


async def test_the_history_is_kept_by_count_and_by_age(autojump_clock, world):
    await world.start(control := Sleeper(max_history=3, retention="1h"))
    for subject in "abcde":
        await control.jobs.wait(await control.jobs.submit("work", subject))
    await trio.sleep(LEASE)
    assert [job.subject for job in await control.jobs.history()] == list("edc")
    await trio.sleep(3600)
    assert await world.store.list("job-history") == []


async def test_the_times_of_a_job_are_of_one_clock(autojump_clock, world):
    await world.start(control := Sleeper())
    await trio.sleep(100)
    job = await control.jobs.wait(await control.jobs.submit("work", "a", 50))
    assert (job.started_at, job.finished_at) == pytest.approx((job.submitted_at, job.submitted_at + 50), abs=2)


async def test_a_job_waits_for_the_process_that_has_its_handler_and_fails_if_none_does(autojump_clock, world):
    specialist = Sleeper(workers=0)
    specialist.add("rare")
    await world.start(specialist)
    await world.start(other := Sleeper())
    jobs = [await specialist.jobs.submit("rare", subject) for subject in "ab"]
    await other.jobs.wait(await other.jobs.submit("work", "c"), timeout=1)
    await trio.sleep(50 * LEASE)
    assert len(await other.jobs.list(action="rare")) == 2
    await world.stop(specialist)
    for job in jobs:
        assert "no process has a handler" in (await other.jobs.wait(job, timeout=22 * LEASE)).message


async def test_a_damaged_record_stops_no_other_job(autojump_clock, world, caplog):
    await world.start(control := Sleeper())
    await world.store.create("job", "junk", spec={"id": 5})
    assert (await control.jobs.wait(await control.jobs.submit("work", "a"))).state == "success"
    assert '"junk" is damaged' in caplog.text


async def test_a_store_that_is_down_at_the_start_is_not_taken_for_an_empty_one(autojump_clock, world, nursery):
    control, world.store.failure = Sleeper(capacity={"slots": 3}), Unavailable("down")
    nursery.start_soon(world.start, control)
    await moment()
    with pytest.raises(NotReady, match="down"):
        await control.jobs.list()
    world.store.failure = None
    await trio.sleep(LEASE)
    assert (await control.pools.get()).entitlement == {"slots": 3}


async def test_any_number_of_cancelled_requests_may_follow_a_job(autojump_clock, world):
    await world.start(control := Sleeper(workers=0))
    job = await control.jobs.submit("work", "a")
    record = await world.store.get("job", job.name)
    following = [{**record.spec, "id": f"{number:024}", "cancelled": True} for number in range(150)]
    await world.store.update(record, spec={**record.spec, "following": following})
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)  # spares the test a thousand of them
    try:
        await control.jobs.cancel(job.id)
    finally:
        sys.setrecursionlimit(limit)
    assert len(await control.jobs.history()) == 151
