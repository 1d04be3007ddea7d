"""Reconcilers, handlers and steps that are asyncio or plain functions, and programs that aren't Trio's."""

import asyncio
import contextlib
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
import trio
from aiohttp import web

from cachewatch import Cache, Closed, ConfigError
from cachewatch.control import (
    Context,
    Control,
    JobClaim,
    Jobs,
    Plan,
    Pools,
    Step,
    in_thread,
    on_asyncio,
    open_control,
    start_control,
)
from cachewatch.store import SQLiteStore, Store
from cachewatch.tasks import _foreign


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def with_things():
    control = Control()
    control.record_kind("thing")
    return control


async def status_of(cache, name, field):
    return await cache.wait_for(lambda r: (each := r.get("thing", name)) and each.status.get(field), timeout=30)


async def until(event):
    assert await trio.to_thread.run_sync(event.wait, 30)


@contextlib.asynccontextmanager
async def echo_server():
    async def echo(request):
        return web.Response(text=f"{request.query['say']} from {request.transport.get_extra_info('peername')[1]}")

    app = web.Application()
    app.router.add_get("/", echo)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    await runner.cleanup()


async def test_a_reconciler_a_handler_and_a_step_share_one_aiohttp_connection(path):
    control = with_things()
    url, session = control.asyncio_resource(echo_server), control.asyncio_resource(aiohttp.ClientSession)

    @on_asyncio
    async def say(word, context=None):
        async with session().get(url(), params={"say": word}) as response:
            return await response.text()

    @control.handler("say")
    @on_asyncio
    async def handle(job, context):
        await context.cache.ready()
        return await say(job.subject)

    @control.reconciler("thing")
    @on_asyncio
    async def reconcile(key, context):
        if not (thing := context.get(key)).status:
            job = await control.jobs.wait(await control.jobs.submit("say", "job"))
            outcome = await Plan([Step("say", say)]).ensure("step")
            await context.set_status(thing, {"said": [job.message, outcome.steps["say"].change, await say("pass")]})

    async with open_control(control, store=path) as cache:
        await control.store.create("thing", "a")
        said, opened = await status_of(cache, "a", "said"), session()
    assert [each.split()[0] for each in said] == ["job", "step", "pass"]
    assert len({each.split()[-1] for each in said}) == 1
    assert opened.closed
    with pytest.raises(RuntimeError, match="only while its control runs"):
        session()


async def test_a_resource_that_cannot_open_stops_the_start(path):
    control = Control()
    control.asyncio_resource(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        async with open_control(control, store=path):
            pytest.fail("it started")


async def test_unmarked_asyncio_is_told_the_cure(path):
    control = Control()

    @control.handler("sleeps")
    async def sleeps(job, context):
        await asyncio.sleep(1)

    @control.handler("fetches")
    async def fetches(job, context):
        aiohttp.ClientSession()

    async with open_control(control, store=path):
        for action in ("sleeps", "fetches"):
            job = await control.jobs.wait(await control.jobs.submit(action, "a"))
            assert f"{action} uses asyncio" in job.message
            assert "@cachewatch.control.on_asyncio" in job.message
    with pytest.raises(ConfigError, match="right under this decorator"):
        on_asyncio(control.reconciler("thing")(sleeps))


async def test_a_cancelled_asyncio_handler_cleans_up_but_cannot_write(path):
    control, started, seen = Control(), threading.Event(), []

    @control.handler("slow")
    @on_asyncio
    async def slow(job, context):
        try:
            started.set()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            with pytest.raises(Closed, match="slow has been cancelled") as refused:
                await control.store.create("thing", "late")
            seen.append(refused)
            raise

    async with open_control(control, store=path):
        job = await control.jobs.submit("slow", "a")
        await until(started)
        await control.jobs.cancel(job)
        assert ((await control.jobs.wait(job)).state, len(seen)) == ("cancelled", 1)
        assert await control.store.get("thing", "late") is None


async def test_a_plain_reconciler_keeps_its_key_past_its_timeout_and_cannot_write(path):
    control, told, go_on, log = with_things(), threading.Event(), threading.Event(), []

    @control.reconciler("thing", timeout=0.5, workers=2)
    def reconcile(key, context):
        thing = context.get(key)
        if told.is_set():
            log.append("next pass")
            context.set_status(thing, {"by": "next pass"})
            return
        while not context.cancelled:
            go_on.wait(0.01)
        told.set()
        go_on.wait()
        with ThreadPoolExecutor() as pool:
            for write in (
                lambda: context.set_status(thing, {"late": True}),
                lambda: control.store.create("thing", "late"),
                lambda: pool.submit(lambda: context.store.create("thing", "late")).result(),
            ):
                try:
                    write()
                except Closed:
                    log.append("refused")

    async with open_control(control, store=path) as cache:
        thing = await control.store.create("thing", "a")
        await until(told)
        await control.store.wait_until_cached(cache, await control.store.update(thing, spec={"n": 1}))
        await trio.sleep(0.05)  # room for a pass that must not come
        assert log == []
        go_on.set()
        await status_of(cache, "a", "by")
        assert log[:4] == ["refused"] * 3 + ["next pass"]
        assert [dict(each.status) for each in await control.store.list("thing")] == [{"by": "next pass"}]


async def test_a_stuck_handler_keeps_its_slot_but_does_not_hold_up_a_shutdown(path, monkeypatch, caplog):
    monkeypatch.setattr(_foreign, "GRACE", 0.01)
    control, started, go_on = Control(capacity={"slots": 1}), threading.Event(), threading.Event()
    control.handler("stuck")(lambda job, context: (started.set(), go_on.wait()))
    try:
        async with open_control(control, store=path):
            first = await control.jobs.submit("stuck", "a")
            await until(started)
            await control.jobs.submit("stuck", "b")
            await control.jobs.cancel(first)
            while "has not stopped" not in caplog.text:
                await trio.sleep(0.01)
            assert [job.state for job in await control.jobs.list()] == ["working", "pending"]
        assert "is left running" in caplog.text
    finally:
        go_on.set()


async def test_blocking_steps_run_side_by_side_and_asyncio_ones_time_out():
    both = threading.Barrier(2, timeout=30)

    @in_thread
    def meet(parent, context):
        both.wait()

    @on_asyncio
    async def hang(parent, context):
        await asyncio.Event().wait()

    outcome = await Plan([Step("a", meet), Step("b", meet), Step("c", hang, timeout=0.05)]).ensure(None)
    assert [step.state for step in outcome.steps.values()] == ["done", "done", "failed"]
    assert isinstance(outcome.errors["c"], TimeoutError)


async def test_a_stray_asyncio_cancellation_fails_its_step_alone():
    @on_asyncio
    async def stray(parent, context):
        (future := asyncio.Future()).cancel()
        await future

    outcome = await Plan([Step("a", stray), Step("b")]).ensure(None)
    assert [step.state for step in outcome.steps.values()] == ["failed", "done"]


def test_a_blocking_program(path):
    control = Control()
    control.handler("note")(lambda job, context: control.store.create("note", job.subject).name)
    with start_control(control, store=SQLiteStore(path)) as handle:
        handle.ready()
        assert control.jobs.wait(control.jobs.submit("note", "a"), timeout=30).message == "a"
        assert control.store.get("note", "a").name == "a"
        assert control.pools.get("/default").path == "/default"


def test_an_asyncio_program_lends_its_loop(path):
    async def main():
        control, loop = Control(), asyncio.get_running_loop()
        session = control.asyncio_resource(aiohttp.ClientSession)

        @control.handler("where")
        @on_asyncio
        async def where(job, context):
            return str(asyncio.get_running_loop() is loop)

        async with open_control(control, store=path) as cache:
            await cache.ready()
            opened, job = session(), await control.jobs.wait(await control.jobs.submit("where", "a"))
        return job.message, opened.closed

    assert asyncio.run(main()) == ("True", True)


def test_an_error_that_ends_the_control_interrupts_an_asyncio_program(path):
    async def main():
        control = Control()
        control.reconciler("nonsense", name="lost")(lambda key, context: None)
        async with open_control(control, store=path):
            await asyncio.Event().wait()

    with pytest.raises(ConfigError, match="reconciler lost"):
        asyncio.run(main())


@pytest.mark.parametrize("cls", [Cache, Context, JobClaim, Jobs, Plan, Pools, Store])
def test_no_public_method_is_for_trio_alone(cls):
    assert [name for name, each in vars(cls).items() if name[0] != "_" and inspect.iscoroutinefunction(each)] == []
