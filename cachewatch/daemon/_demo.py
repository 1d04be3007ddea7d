"""What `cachewatch serve --demo` adds to the fake fleet: a past hour, and jobs at work."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime

import trio

import cachewatch
from cachewatch import juju
from cachewatch.control import Control
from cachewatch.control.jobs import Job, JobContext
from cachewatch.juju.model import Unit
from cachewatch.pipeline import Source
from cachewatch.reading import engine_of
from cachewatch.tasks import WALL_CLOCK
from cachewatch.testing import FakeJuju

_PATIENCE = 5
_HURRIED = {"mode": "auto", "watch_interval": 0, "status_interval": 0.1}


class PastHour:
    """The hour before the demo starts. It is played on the fake controller by an earlier clock, and really recorded.

    `source` makes a source of the fake, and takes settings to replace.
    """

    def __init__(self, history: cachewatch.History, source: Callable[..., Source]) -> None:
        self._history, self._source = history, source
        self._minutes_ago = 65.0

    def now(self) -> datetime:
        return datetime.fromtimestamp(time.time() - 60 * self._minutes_ago, UTC)

    async def play(self, fake: FakeJuju) -> None:
        shop, analytics, trial = fake.model("shop"), fake.model("analytics"), fake.add_model("load-test")
        trial.add_application("locust", units=2)

        def limit_connections(limit: int) -> None:
            shop.update("application", "mysql", config={"workers": 6, "max-connections": limit})

        limit_connections(500)
        async with self._watching(fake) as then:
            await then(52)
            fake.remove_model(trial)
            await then(45)
        self._minutes_ago = 40  # Nothing is watching.
        analytics.set_status("kafka/1", "active", "Rebalanced 12 partitions")
        self._minutes_ago = 35
        async with self._watching(fake) as then:
            await then(21)
            limit_connections(5)  # The cause.
            await then(20.7)
            shop.set_status("mysql/0", "active", "Primary; refusing connections")
            await then(20.5)
            shop.fail_hook("checkout/0", "database-relation-changed")
            await then(20.3)
            shop.set_status("storefront/2", "waiting", "Waiting for checkout")
            await then(9)
            limit_connections(400)
            await then(8.7)
            shop.set_status("mysql/0", "active", "Primary")
            await then(8.3)
            shop.set_status("checkout/0", "active", "Taking orders")
            shop.set_status("storefront/2", "active", "Serving")
            await then(0)

    @contextlib.asynccontextmanager
    async def _watching(self, fake: FakeJuju) -> AsyncIterator[Callable[[float], Awaitable[None]]]:
        """Gives a function that lets the cache catch up, and then moves the clock on to so many minutes ago."""
        from trio.testing import wait_all_tasks_blocked  # it loads pytest, which a demo without a past can spare

        async def then(minutes_ago: float) -> None:
            with trio.move_on_after(_PATIENCE):
                await fake.wait_for_watchers()
                await wait_all_tasks_blocked()
            self._minutes_ago = minutes_ago

        real_clock = WALL_CLOCK.set(lambda: self.now().timestamp())
        logging.disable(logging.WARNING)  # the log is about the present
        try:
            async with cachewatch.open_cache(self._source(fake, **_HURRIED), history=self._history) as cache:
                with trio.move_on_after(_PATIENCE):
                    await cache.ready()
                    await engine_of(cache).until(lambda: all(unit.leader is not None for unit in cache.list(Unit)))
                yield then
        finally:
            logging.disable(logging.NOTSET)
            WALL_CLOCK.reset(real_clock)


def demo_control() -> Control:
    control = Control(capacity={"slots": 4})
    control.pool("/urgent", {"slots": {"reservation": 1, "static": True}})
    control.pool("/routine", {"slots": {"limit": 2}})

    @control.handler("page", pool="/urgent", priority=10)
    async def page(job: Job, context: JobContext) -> str:
        context.report("calling whoever is on duty")
        await trio.sleep(3)
        return f"paged about {job.subject}"

    @control.handler("inspect", pool="/routine")
    async def inspect(job: Job, context: JobContext) -> str:
        await context.cache.ready()
        name = job.input["name"] if isinstance(job.input, dict) and "name" in job.input else job.subject
        units = [unit for unit in context.cache.list(juju.Unit) if name in (unit.application, unit.name)]
        for unit in units:
            context.report(f"inspecting {unit.name}", total=len(units))
            await trio.sleep(2)
            status = unit.workload_status.current
            context.item_done(warning=f"{unit.name} is {status}" if status in ("blocked", "error") else None)
        return f"inspected {', '.join(unit.name for unit in units) or 'nothing'}"

    control.trigger("unit", where="workload_status.current=error", action="page", name="unit-failed")
    control.trigger("unit", where="workload_status.current=maintenance", action="inspect", name="unit-installing")
    control.trigger("application", action="inspect", name="application-deployed")
    return control
