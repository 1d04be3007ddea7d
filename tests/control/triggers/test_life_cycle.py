"""Recoveries, rechecks, cooldowns and limits for each scope."""

import itertools

import pytest
import trio

from cachewatch import ConfigError, Key
from cachewatch.cache import Forget
from cachewatch.control import Control, JobError, JobFailed, open_control
from cachewatch.store import Unavailable
from tests.support.control.jobs import LEASE, Link, moment, open_world
from tests.support.hosts import Host, upstream

UP, DOWN = Host(role="web"), Host(role="down")


class OnCall(Control):
    def __init__(self, told=None, *, takes=0, workers=16, fails=False, has_trigger=True, **trigger):
        super().__init__(workers=workers, retention="7d" if has_trigger else 200)
        self.told, self.jobs_run = [] if told is None else told, []
        if has_trigger:
            self.trigger("host", where="role=down", action="page", name="down", **{"resolved": "calm", **trigger})

        async def tell(job, context):
            self.jobs_run.append(job)
            await trio.sleep(takes if job.action == "page" else 0)
            self.told.append(job.action)
            if fails:
                raise JobFailed("no answer")

        async def block(job, context):
            await trio.sleep(job.input)

        self.handler("page")(tell), self.handler("calm")(tell), self.handler("block")(block)


def lab(value=UP):
    source = upstream()
    if value is not None:
        source.put("host", "a", value)
    return source


async def become(source, *values, every=1):
    for value in values:
        source.remove("host", "a") if value is None else source.put("host", "a", value)
        await trio.sleep(every)


async def is_tidy(world):
    return await world.store.list("occurrence") == await world.store.list("job") == []


async def occupy(control, seconds):
    await control.jobs.submit("block", "x", seconds)
    await moment()


@pytest.mark.parametrize("end", [UP, None])
@pytest.mark.parametrize("fails", [False, True])
async def test_a_recovery_follows_each_page_and_both_name_trigger_and_entity(autojump_clock, world, end, fails):
    await world.start(control := OnCall(fails=fails), source := lab())
    await become(source, DOWN, end, DOWN, end)
    assert control.told == ["page", "calm"] * 2
    page, calm = control.jobs_run[:2]
    assert (calm.input, calm.subject) == (page.input, page.subject)
    named = {(job.trigger, job.entity) for job in (page, calm, *await control.jobs.history())}
    assert named == {("down", Key("lab", "host", "", "a"))}
    assert await is_tidy(world)


@pytest.mark.parametrize(("last", "told"), [(UP, ["page", "calm"] * 2), (DOWN, ["page", "calm", "page"])])
async def test_flapping_behind_a_slow_page_keeps_the_order_and_stays_bounded(autojump_clock, world, last, told):
    await world.start(control := OnCall(takes=100), source := lab())
    await become(source, *[DOWN, UP] * 10, DOWN, last)
    assert len(await control.jobs.list()) == 4
    await trio.sleep(300)
    assert control.told == told


@pytest.mark.parametrize("recovers_first", [False, True])
async def test_a_page_that_never_started_has_no_recovery(autojump_clock, world, recovers_first):
    await world.start(control := OnCall(workers=1), source := lab())
    await occupy(control, 20)
    await become(source, DOWN, UP if recovers_first else DOWN)
    await control.jobs.cancel((await control.jobs.list(action="page"))[0])
    await become(source, UP, every=60)
    assert control.told == []
    assert await is_tidy(world)


async def test_what_is_unknown_has_not_recovered(autojump_clock, world):
    await world.start(control := OnCall(), source := lab(DOWN))
    for disturb in (source.fail, lambda: source.send([Forget("host", "a")]), lambda: source.corrupt("host", "a")):
        await trio.sleep(2)
        disturb()
        await trio.sleep(200)
        await become(source, DOWN)
    assert control.told == ["page"]


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize(
    ("meanwhile", "told"),
    [(UP, ["calm"]), (None, ["calm"]), (DOWN, []), (Host(role="down", uid=2), ["calm", "page"])],
)
async def test_a_recovery_while_no_daemon_ran_is_told(autojump_clock, world, crashes, meanwhile, told):
    link = await world.start(first := OnCall(), lab(DOWN))
    await moment()
    link.freeze() if crashes else await world.stop(first)
    await world.start(second := OnCall(), lab(meanwhile))
    await trio.sleep(3 * LEASE)
    assert second.told == told
    assert all(job.input == first.jobs_run[0].input for job in second.jobs_run[:1])


@pytest.mark.slow
@pytest.mark.parametrize("relapses", [False, True])
async def test_a_pause_after_any_write_of_a_recovery_loses_and_repeats_nothing(autojump_clock, relapses):
    for point in itertools.count(1):
        async with open_world() as world:
            link = await world.start(OnCall(), source := lab(DOWN), link=Link(world.store))
            await moment()
            link.freezes_after = len(link.writes) + point
            await become(source, UP)
            crashed, link.freezes_after = link.frozen.is_set(), None
            await become(source, DOWN if relapses else UP)
            await world.start(other := OnCall(), lab(DOWN if relapses else UP))
            await trio.sleep(3 * LEASE)
            link.thaw()
            await trio.sleep(2 * LEASE)
            ran = [job.action for job in reversed(await other.jobs.history(state="success"))]
            assert ran == ["page", "calm", "page"][: 2 + relapses], point
        if not crashed:
            break
    assert point > 9


@pytest.mark.parametrize(("end", "why"), [(UP, "no longer matches"), (None, "is gone")])
async def test_a_rechecked_job_ends_without_running_and_says_why(autojump_clock, world, end, why):
    await world.start(control := OnCall(workers=1, recheck=True), source := lab())
    await occupy(control, 20)
    await become(source, DOWN, end, every=2)
    [page] = await control.jobs.history(action="page")
    assert (page.state, page.attempts, page.message) == ("cancelled", 0, f"not run: its entity {why}")
    await trio.sleep(60)
    assert control.told == []
    assert await is_tidy(world)


@pytest.mark.parametrize(("then", "told"), [(DOWN, ["page"]), (UP, [])])
@pytest.mark.parametrize("doubt", ["stale", "undecodable", "forgotten"])
async def test_a_rechecked_job_waits_out_a_doubt_and_holds_up_no_other(autojump_clock, world, doubt, then, told):
    await world.start(control := OnCall(workers=1, recheck=True), source := lab())
    await occupy(control, 20)
    await become(source, DOWN)

    async def wait():
        other = await control.jobs.submit("block", "y", 0)
        await trio.sleep(200)
        assert (await control.jobs.get(other)).state == "success"
        [page] = await control.jobs.list()
        assert (page.state, page.attempts) == ("pending", 0)
        assert doubt == "forgotten" or page.message.startswith("waiting for a recheck: ")
        await become(source, then)

    if doubt == "stale":
        with source.outage():
            await wait()
    else:
        source.corrupt("host", "a") if doubt == "undecodable" else source.send([Forget("host", "a")])
        await wait()
    await trio.sleep(60)
    assert (control.told, await control.jobs.list()) == (told, [])


async def test_a_recovery_during_a_slow_claim_is_noticed(autojump_clock, world):
    def refuse_claims(record):
        if record.status.get("state") == "working":
            raise Unavailable("locked")

    link = await world.start(control := OnCall(recheck=True), source := lab())
    link.before_write = refuse_claims
    await become(source, DOWN)
    with source.outage():
        await become(source, UP)
        link.before_write = lambda record: None
        await trio.sleep(20)
    await trio.sleep(60)
    assert control.told == []
    assert await is_tidy(world)


async def test_a_daemon_that_lags_does_not_take_a_failure_for_a_recovery(autojump_clock, world):
    await world.start(leader := OnCall(workers=0, recheck=True), ahead := lab())
    await moment()
    await world.start(OnCall(leader.told, recheck=True), behind := lab())
    await become(ahead, DOWN, every=300)
    assert leader.told == []
    await become(behind, DOWN, every=2)
    assert leader.told == ["page"]


@pytest.mark.parametrize("has_trigger", [False, True])
@pytest.mark.parametrize(("meanwhile", "told"), [(UP, []), (DOWN, ["page"])])
async def test_a_recheck_outlasts_a_restart_and_its_trigger(autojump_clock, world, has_trigger, meanwhile, told):
    link = await world.start(OnCall(workers=0, recheck=True), lab(DOWN))
    await moment()
    link.freeze()
    await world.start(control := OnCall(recheck=True, has_trigger=has_trigger), lab(meanwhile))
    await trio.sleep(5 * LEASE)
    assert (control.told, await control.jobs.list()) == (told, [])


@pytest.mark.parametrize(("last", "later"), [(UP, []), (DOWN, ["page"])])
async def test_a_flapping_entity_fires_once_and_again_if_it_fails_when_the_cooldown_ends(
    autojump_clock, world, last, later
):
    await world.start(control := OnCall(cooldown=200), source := lab())
    await become(source, *[DOWN, UP] * 9, last, every=10)
    await trio.sleep(8)
    assert control.told == ["page", "calm"]
    await trio.sleep(5)
    assert control.told[2:] == later
    assert await is_tidy(world) == (last is UP)


async def test_a_cooldown_does_not_end_in_a_page_on_stale_data(autojump_clock, world):
    await world.start(control := OnCall(cooldown=20), source := lab())
    await become(source, DOWN, UP, DOWN)
    with source.outage():
        await become(source, UP, every=100)
    await trio.sleep(100)
    assert control.told == ["page", "calm"]
    assert await is_tidy(world)


async def test_a_cooldown_goes_on_through_a_crash(autojump_clock, world):
    link = await world.start(first := OnCall(cooldown=200), source := lab())
    await become(source, DOWN, UP, every=50)
    link.freeze()
    await world.start(second := OnCall(cooldown=200), lab(DOWN))
    await trio.sleep(95)
    assert (first.told, second.told) == (["page", "calm"], [])
    await trio.sleep(10)
    assert second.told == ["page"]


async def test_a_job_that_never_ran_starts_no_cooldown(autojump_clock, world):
    await world.start(control := OnCall(workers=1, recheck=True, cooldown="1h"), source := lab())
    await occupy(control, 20)
    await become(source, DOWN, UP, DOWN, every=10)
    assert control.told == ["page"]


async def test_one_scopes_storm_holds_up_no_other_in_any_daemon(autojump_clock, world):
    controls = [OnCall(takes=100, max_per_scope=2) for _ in range(2)]
    await world.start(controls[0], source := lab())
    await moment()
    await world.start(controls[1], lab())
    for scope, count in (("storm", 30), ("quiet", 1)):
        for number in range(count):
            source.put("host", str(number), DOWN, scope=scope)
        await trio.sleep(2)
    assert sorted(job.entity.scope for each in controls for job in each.jobs_run) == ["quiet", "storm", "storm"]
    await trio.sleep(100)
    assert len(await controls[0].jobs.list(state="working")) == 2


async def test_what_a_removed_trigger_remembered_is_dropped_in_the_end(autojump_clock, world):
    await world.start(owner := OnCall(resolved=None), lab(DOWN))
    await world.start(OnCall(has_trigger=False), lab(DOWN))
    await trio.sleep(400)
    await world.stop(owner)
    await trio.sleep(150)
    assert len(await world.store.list("occurrence")) == 1
    await trio.sleep(150)
    assert await is_tidy(world)


@pytest.mark.parametrize("end", [UP, None])
async def test_a_removed_or_edited_trigger_still_sends_the_recoveries_that_it_owes(autojump_clock, world, end):
    await world.start(owner := OnCall(), lab(DOWN))
    await world.start(OnCall(owner.told, has_trigger=False), lagging := lab())
    await become(lagging, end, every=400)
    assert owner.told == ["page"]  # the trigger's own process is the judge
    await become(lagging, DOWN)
    await world.stop(owner)
    await world.start(OnCall(owner.told, has_trigger=False), source := lab(DOWN))
    await trio.sleep(400)  # past the retention
    with source.outage(), lagging.outage():
        await become(lagging, end)
        await become(source, end, every=100)
        assert owner.told == ["page"]
    await trio.sleep(5 * LEASE)
    assert owner.told == ["page", "calm"]
    assert await is_tidy(world)


async def test_a_trigger_that_gains_a_recovery_sends_it_for_what_it_has_fired(autojump_clock, world):
    await world.start(first := OnCall(resolved=None), lab(DOWN))
    await moment()
    await world.stop(first)
    await world.start(OnCall(first.told), source := lab(DOWN))
    await become(source, DOWN, UP)
    assert first.told == ["page", "calm"]


async def test_a_page_that_never_started_and_is_retried_by_hand_has_its_recovery(autojump_clock, world):
    await world.start(control := OnCall(workers=1), source := lab())
    await occupy(control, 20)
    await become(source, DOWN)
    page = await control.jobs.cancel((await control.jobs.list(action="page"))[0])
    await control.jobs.wait(await control.jobs.retry(page))
    await become(source, UP)
    assert control.told == ["page", "calm"]
    assert await is_tidy(world)


async def test_a_retry_by_hand_never_tells_the_opposite_of_what_is_so(autojump_clock, world):
    await world.start(control := OnCall(fails=True), source := lab())
    await become(source, DOWN, UP)
    calm, page = await control.jobs.history()
    with pytest.raises(JobError, match="has recovered since"):
        await control.jobs.retry(page)
    again = await control.jobs.wait(await control.jobs.retry(calm))
    await become(source, DOWN)
    with pytest.raises(JobError, match="has fired again"):
        await control.jobs.retry(again)
    assert control.told == ["page", "calm", "calm", "page"]


async def test_the_settings_are_checked(autojump_clock, world):
    for setting in ({"cooldown": -1}, {"max_per_scope": 0}, {"recheck": "yes"}, {"resolved": ""}):
        with pytest.raises(ConfigError, match=next(iter(setting))):
            OnCall(**setting)
    with pytest.raises(ConfigError, match=r'resolved.*did you mean "calm"'):
        async with open_control(OnCall(resolved="clam"), store=world.store):
            pass


async def test_a_job_that_is_retried_by_hand_is_rechecked_too(autojump_clock, world):
    await world.start(control := OnCall(fails=True, recheck=True), source := lab())
    await become(source, DOWN)
    [failed] = await control.jobs.history(action="page")
    again = await control.jobs.wait(await control.jobs.retry(failed))
    assert (again.state, again.trigger, again.entity) == ("error", "down", failed.entity)
    await become(source, UP)
    late = await control.jobs.wait(await control.jobs.retry(failed))
    assert (late.state, control.told) == ("cancelled", ["page", "page", "calm"])
    await moment()
    assert await is_tidy(world)
