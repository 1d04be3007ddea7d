"""Workers in other programs, in Python and over HTTP."""

import json
import subprocess

import pytest
import trio

from cachewatch import ConfigError
from cachewatch.control import Control, JobError, open_control
from cachewatch.store import StoreError
from tests.support.control.jobs import LEASE, Sleeper, moment
from tests.support.daemon import Daemon


async def started(world, control=None, **options):
    control = control or Control(workers=0)
    control.external("render", **options)
    control.link = await world.start(control)
    return control


async def assert_lost(claim):
    for act in (claim.renew, claim.complete, claim.release, lambda: claim.fail("late")):
        with pytest.raises(JobError) as refusal:
            await act()
        assert refusal.value.code == "claim_lost"


async def test_a_claim_is_renewed_and_completed_and_a_repeat_changes_nothing(autojump_clock, world):
    jobs = (control := await started(world)).jobs
    assert await jobs.claim("render", worker="w") is None
    await jobs.submit("render", "a", {"n": 1})
    claim = await jobs.claim("render", worker="w")
    assert (claim.job.input, claim.job.worker, claim.job.attempts, claim.lease) == ({"n": 1}, "w", 1, LEASE)
    for _ in range(10):
        await trio.sleep(LEASE / 2)
        assert (await claim.renew("half", progress=50)).progress == 50
    control.link.loses_answers = 1
    with pytest.raises(StoreError):
        await claim.complete("done")
    done = await claim.complete("done")
    await jobs.submit("render", "a")
    assert await claim.complete("other words") == done == await jobs.wait(claim.job)
    await moment()
    assert (done.state, done.message, await world.grants()) == ("success", "done", {})
    assert [job.state for job in await jobs.list()] == ["pending"]
    with pytest.raises(JobError, match="has ended as success"):
        await claim.release()


async def test_each_store_remembers_which_attempt_completed(store):
    (control := Control()).external("render")
    async with open_control(control, store=store):
        await control.jobs.submit("render", "a")
        claim = await control.jobs.claim("render", worker="w", wait=60)
        assert await claim.complete() == await claim.complete() == await control.jobs.wait(claim.job)


async def test_a_late_worker_cannot_touch_the_next_attempt(autojump_clock, world):
    jobs = (await started(world)).jobs
    await jobs.submit("render", "a")
    late, began = await jobs.claim("render", worker="late"), trio.current_time()
    second = await jobs.claim("render", worker="second", wait="5m")
    assert trio.current_time() - began > LEASE
    assert (second.job.id, second.job.attempts) == (late.job.id, 2)
    await assert_lost(late)
    assert (await second.complete()).worker == "second"
    await assert_lost(late)


async def test_release_retries_cancel_and_timeout(autojump_clock, world):
    jobs = (await started(world, retries=1, timeout=20)).jobs

    async def claim():
        return await jobs.claim("render", worker="w", wait=10)

    await jobs.submit("render", "a")
    assert (await (await claim()).release()).attempts == 0
    assert (await (await claim()).fail("once")).state == "pending"
    assert (await (await claim()).fail("twice")).state == "error"
    job = await jobs.submit("render", "b")
    held = await claim()
    await jobs.cancel(job)
    assert (await held.renew()).cancel_requested
    assert (await held.release()).state == "cancelled"
    job = await jobs.submit("render", "c")
    held = await claim()
    await trio.sleep(21)
    with pytest.raises(JobError, match="timed out after 20s"):
        await held.renew()
    assert (await (await claim()).fail("no", final=True)).state == "error"


async def test_one_order_holds_for_workers_here_and_elsewhere(autojump_clock, world):
    control = await started(world, Sleeper(capacity={"slots": 1}))
    jobs = control.jobs
    for action, subject, priority in [("work", "a", 9), ("work", "c", 1), ("render", "d", 0), ("render", "b", 5)]:
        await jobs.submit(action, subject, 10, priority=priority)
    assert await jobs.claim("render", worker="w") is None  # the pool is full
    claim = await jobs.claim("render", worker="w", wait=60)
    await trio.sleep(5)
    assert (claim.job.subject, control.started) == ("b", ["a"])
    await claim.complete()
    assert (await jobs.claim("render", worker="w", wait=60)).job.subject == "d"
    assert control.started == ["a", "c"]


async def test_workers_of_two_processes_never_share_a_job(autojump_clock, world):
    controls, taken = [await started(world), await started(world)], []

    async def work(control):
        while claim := await control.jobs.claim("render", worker="w", wait=10):
            taken.append((await claim.complete()).subject)

    async with trio.open_nursery() as nursery:
        for control in controls * 3:
            nursery.start_soon(work, control)
        for number in range(30):
            await controls[0].jobs.submit("render", f"{number:02}")
    assert sorted(taken) == [f"{number:02}" for number in range(30)]


async def test_a_job_goes_back_if_its_worker_leaves_while_it_is_claimed(autojump_clock, world):
    control = await started(world)
    job = await control.jobs.submit("render", "a")
    control.link.freezes_after = len(control.link.writes) + 2  # the grant, then the claim
    with trio.move_on_after(1):
        await control.jobs.claim("render", worker="w")
    control.link.thaw()
    await moment()
    job = await control.jobs.get(job)
    assert (job.state, job.attempts, await world.grants()) == ("pending", 0, {})


async def test_a_store_that_does_not_answer_is_not_an_empty_queue(autojump_clock, world):
    control = await started(world)
    await control.jobs.submit("render", "a")
    control.link.freeze()
    with pytest.raises(StoreError, match="does not answer"):
        await control.jobs.claim("render", worker="w")
    control.link.thaw()


@pytest.mark.parametrize(
    "bad", [{"actions": "work"}, {"actions": []}, {"actions": [{}]}, {"worker": "a\nb"}, {"lease": 0.1}, {"wait": -1}]
)
async def test_a_bad_claim_is_refused(autojump_clock, world, bad):
    control = await started(world, Sleeper())
    with pytest.raises(ConfigError, match=next(iter(bad))):
        await control.jobs.claim(**{"actions": "render", "worker": "w", **bad})


def test_curl_is_a_worker_and_its_claim_outlasts_a_restart(tmp_path):
    (config := tmp_path / "config.toml").write_text('state_dir = "state"\n[actions.render]\nexternal = true\n')

    def begin(path, body, bearer=None):
        """Returns once the head of the answer has come."""
        header = f"Authorization: Bearer {bearer or (tmp_path / 'state/token').read_text().strip()}"
        command = ["curl", "-sSN", "-D", "-", "--noproxy", "*", "-H", header, "-d", json.dumps(body)]
        curl = subprocess.Popen([*command, f"{daemon.url}/v1/jobs{path}"], stdout=subprocess.PIPE, text=True)
        return curl, int(curl.stdout.readline().split()[1])

    def answer(curl):
        with curl:
            return json.loads(curl.stdout.read().splitlines()[-1])

    def post(path, body, expected=200, bearer=None):
        curl, status = begin(path, body, bearer)
        said = answer(curl)
        assert status == expected, said
        return said

    ask = {"actions": ["render"], "worker": "curl", "lease": "10m"}
    with Daemon(config) as daemon:
        daemon.wait_ready()
        post("/claim", ask, 401, bearer="wrong")
        post("/claim", ask | {"wait": "1h"}, 400)
        assert post("/claim", ask | {"wait": 0.05}) == {"job": None}
        with begin("/claim", ask | {"worker": "leaves", "wait": 60})[0] as leaves:
            leaves.kill()
        waiting, _ = begin("/claim", ask | {"wait": 60})
        id = post("", {"action": "render", "subject": "a"}, 201)["id"]
        claim = answer(waiting)
        assert (claim["job"]["id"], claim["job"]["worker"], claim["lease"]) == (id, "curl", 600)
    token = {"token": claim["token"]}
    with Daemon(config) as daemon:
        daemon.wait_ready()
        assert post(f"/{id}/renew", token | {"progress": 50})["progress"] == 50
        for bad in ({"progress": 101}, {"progress": "half"}, {"message": 1}, {"token": None}):
            post(f"/{id}/renew", token | bad, 400)
        post(f"/{id}/complete", token, 401, bearer="wrong")
        assert post(f"/{id}/complete", {"token": "another"}, 409)["error"]["code"] == "claim_lost"
        done = post(f"/{id}/complete", token | {"message": "done"})
        assert (done["state"], done["message"]) == ("success", "done")
        assert post(f"/{id}/complete", token | {"message": "done"}) == done
