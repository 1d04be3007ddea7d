"""Ways to run reconcilers in tests."""

import contextlib

import trio

from cachewatch.control import Control, open_control
from cachewatch.reading import engine_of
from cachewatch.reading._metrics import CacheCollector
from tests.support.hosts import settle, upstream
from tests.support.stores import InlineStore
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def running(control, *sources, store=None):
    """On virtual time: run it on an `InlineStore`, and give the cache once all is quiet."""
    async with (
        contextlib.nullcontext(store) if store else InlineStore() as opened,
        open_control(control, *sources, store=opened) as cache,
    ):
        await settle()
        yield cache


def recording(control, kind="host", **options):
    """Register a reconciler that does nothing. Give it, and the names that it was called for."""
    calls = Calls()

    async def record(key, context):
        calls.append(key.name)

    return control.reconciler(kind, **options)(record), calls


class Calls(list):
    async def taken(self):
        """Those since the last time, sorted, once all is quiet."""
        await trio.sleep(0.001)
        await settle()
        names = sorted(self)
        self.clear()
        return names


def metric(cache, name, **labels):
    """The sum of the samples of `cachewatch_reconciler_NAME` that have these labels."""
    samples = [sample for family in CacheCollector(engine_of(cache)).collect() for sample in family.samples]
    named = [sample for sample in samples if sample.name == f"cachewatch_reconciler_{name}"]
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


async def one_pass(function, *sources, store=None, kinds=()):
    """Run `await function(context)` as the only pass of a new control. Return what it returns, or raise its error."""
    control, outcome = Control(), []
    for kind in kinds:
        control.record_kind(kind)

    @control.reconciler("host")
    async def only(key, context):
        try:
            outcome.append(await function(context))
        except BaseException as error:
            outcome.append(error)

    async with (
        contextlib.nullcontext(store) if store else InlineStore() as opened,
        open_control(control, upstream(hosts="a"), *sources, store=opened) as cache,
    ):
        await until(lambda: outcome, cache.health)
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0]
