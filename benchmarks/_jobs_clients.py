"""The processes that `jobs` measures. Each prints one line of JSON."""

import json
import sys
import threading
import time

WORKERS = 16


def huey(path: str, count: int, producers: int) -> dict[str, float]:
    from huey import SqliteHuey

    queue = SqliteHuey(filename=path, fsync=True, results=False, timeout=600)
    done, all_done = [], threading.Event()

    @queue.task()
    def nothing() -> None:
        done.append(None)
        if len(done) == count:
            all_done.set()

    def produce(share: int) -> None:
        for _ in range(share):
            nothing()

    assert queue.storage.sql("PRAGMA synchronous", results=True) == [(2,)]
    # By default an idle worker sleeps for 0.1 s and more, which would be counted against it.
    consumer = queue.create_consumer(workers=WORKERS, periodic=False, initial_delay=0.01, max_delay=0.01)
    consumer.start()
    began, cpu = time.perf_counter(), time.process_time()
    for _ in range(producers):
        threading.Thread(target=produce, args=(count // producers,), daemon=True).start()
    all_done.wait()
    return {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu}


async def cachewatch(path: str, count: int, producers: int) -> dict[str, float]:
    import trio

    from cachewatch.control import Control, open_control

    control, done, all_done = Control(workers=WORKERS), [], trio.Event()

    @control.handler("nothing")
    async def nothing(job, context) -> None:
        done.append(job.id)
        if len(done) == count:
            all_done.set()

    async def produce(first: int) -> None:
        for number in range(first, count, producers):
            await control.jobs.submit("nothing", f"s{number}")

    async with open_control(control, store=path) as cache:
        await cache.ready()
        began, cpu = time.perf_counter(), time.process_time()
        async with trio.open_nursery() as nursery:
            for first in range(producers):
                nursery.start_soon(produce, first)
        await all_done.wait()
        await cache.wait_for(lambda reader: not reader.list("job"))
        result = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu}
        assert len(await control.jobs.history(state="success")) == count
    return result


async def claims(path: str, count: int, waiting: int) -> dict[str, float]:
    """Run `count` jobs while at least `waiting` others wait behind them, in the same pool and for the same action."""
    import trio

    from cachewatch.control import Control, open_control

    started, enough = [], trio.Event()

    async def nothing(job, context) -> None:
        started.append((time.perf_counter(), time.process_time()))
        if len(started) == count + 1:
            enough.set()

    filling, working = Control(workers=0), Control(workers=WORKERS)
    for control in (filling, working):
        control.handler("nothing")(nothing)

    async def fill(first: int) -> None:
        for number in range(first, waiting + count + 1, 200):
            await filling.jobs.submit("nothing", f"s{number}", priority=number % 10)

    async with open_control(filling, store=path), trio.open_nursery() as nursery:
        for first in range(200):
            nursery.start_soon(fill, first)
    async with open_control(working, store=path):
        await enough.wait()
    return {"seconds": started[count][0] - started[0][0], "cpu": started[count][1] - started[0][1]}


if __name__ == "__main__":
    name, path, *numbers = sys.argv[1:]
    if name == "huey":
        result = huey(path, *map(int, numbers))
    else:
        import trio

        result = trio.run({"cachewatch": cachewatch, "claims": claims}[name], path, *map(int, numbers))
    print(json.dumps(result), flush=True)
