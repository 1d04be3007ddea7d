"""Real worker processes, killed and paused at random. Every state that the store accepted is audited afterwards."""

import contextlib
import json
import random
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import trio

from cachewatch import Removed
from cachewatch.control import open_control
from cachewatch.reading import engine_of
from tests.support.control.chaos_worker import LEASE, LIMITS, make_control

JOBS = 1000
_AUDIT = """
    CREATE TABLE audit (version, kind, name, body);
    CREATE TRIGGER audit AFTER INSERT ON records
    BEGIN INSERT INTO audit VALUES (new.version, new.kind, new.name, new.body); END
"""


@contextlib.contextmanager
def audit(settings, cache):
    """Gives a list that ends up with (kind, name, spec, status) of every write, in order."""
    states = []

    def observe(changes):
        records = [change.value for change in changes if not isinstance(change, Removed)]
        states.extend((record.kind, record.name, record.spec, record.status) for record in records)

    if "path" not in settings:  # a Kubernetes watch skips no state
        with engine_of(cache).listen(changed=observe):
            yield states
        return
    with contextlib.closing(sqlite3.connect(settings["path"], timeout=60)) as db:
        db.executescript(_AUDIT)
        yield states
        for kind, name, body in db.execute("SELECT kind, name, body FROM audit ORDER BY version"):
            states.append((kind, name, json.loads(body)["spec"], json.loads(body)["status"]))


async def torment(settings, cache):
    def start():
        command = [sys.executable, "-m", "tests.support.control.chaos_worker", json.dumps(settings)]
        return subprocess.Popen(command, cwd=Path(__file__).parents[3])

    def done(reader):
        return len(reader.list("job-history"))

    def is_busy(worker):
        return lambda reader: any(
            job.status.get("worker", "").endswith(f":{worker.pid}")
            for job in reader.list("job", where="status.state=working")
        )

    chance, workers = random.Random(7), [start() for _ in range(3)]
    try:
        for number, mark in enumerate(range(50, JOBS - 100, 80)):
            while done(cache) < mark:
                assert all(worker.poll() is None for worker in workers)
                await trio.sleep(0.05)
            victim = workers[place := chance.randrange(3)]
            with trio.move_on_after(0.5):
                await cache.wait_for(is_busy(victim))
            if number % 2:
                victim.kill()
                victim.wait()
                workers[place] = start()
            else:
                victim.send_signal(signal.SIGSTOP)
                trio.lowlevel.spawn_system_task(resume, victim, LEASE * chance.uniform(1, 2.5))
        while cache.list("job") or cache.get("pool-tree", "root").status["grants"]:
            await trio.sleep(0.2)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


async def resume(worker, delay):
    await trio.sleep(delay)
    worker.send_signal(signal.SIGCONT)


@pytest.mark.timeout(900)
async def test_a_thousand_jobs_end_once_each_within_their_limits(store, store_settings):
    control, ids = make_control(workers=0), []

    async def submit(first):
        for number in range(first, JOBS, 20):
            ids.append((await control.jobs.submit("work", f"s{number}", pool=list(LIMITS)[number % 2])).id)

    async with open_control(control, store=store) as cache:
        await cache.ready()
        limits = {await control.pools.lookup(path): limit for path, limit in LIMITS.items()}
        with audit(store_settings, cache) as states:
            async with trio.open_nursery() as nursery:
                for first in range(20):
                    nursery.start_soon(submit, first)
            await torment(store_settings, cache)

    history = [record.spec for record in await store.list("job-history")]
    assert sorted(job["id"] for job in history) == sorted(ids)
    assert all((job["state"], job["message"]) == ("success", f"{job['worker']} {job['attempts']}") for job in history)
    assert any(job["attempts"] > 1 for job in history), "no claim was ever lost, so this has shown nothing"

    latest, working, fenced, grants = {}, {}, set(), {}
    for kind, name, spec, status in states:
        if kind == "pool-tree":
            grants = status["grants"]
            assert all(count <= limits[pool] for pool, count in Counter(g["pool"] for g in grants.values()).items())
        elif kind == "job":
            before, latest[name] = latest.get(name, {}), status
            assert before.get("state") != "success"
            assert status.get("epoch", 0) >= before.get("epoch", 0)
            if before.get("token") not in (None, status.get("token")):
                fenced.add(before["token"])
            assert status.get("token") not in fenced
            if "token" in status:
                assert status.get("message") in (None, f"{status['worker']} {status['attempts']}")
            working[spec["id"]] = status.get("token")
            if status["state"] != "working":
                del working[spec["id"]]
        assert all(id in grants and grants[id]["token"] == token for id, token in working.items())
    assert fenced and len(latest) == JOBS
