"""An idle fleet on virtual time, at a source's default settings.

`python -m tests.support.juju.idle_day VERSION` runs a whole day on 100 models. On Juju 4 that is 1.7 million polls.
"""

import sys

import trio
import trio.testing

import cachewatch
from cachewatch import juju
from cachewatch.testing import FakeJuju
from cachewatch.testing._controller import dial_in_memory
from tests.support.juju.cache import feeds
from tests.support.juju.fake import source_for


def add_tied_models(fake, count):
    for number in range(count):
        model = fake.add_model(f"shop-{number}")
        model.add_application("web", units=2)
        model.set_status("web/0", "active", "one"), model.set_status("web/1", "active", "other")
    return model


def is_undisturbed(cache):
    return all((feed.state, feed.restarts) == ("live", 0) for feed in feeds(cache).values())


async def stay_idle(version, count, hours=24, report=lambda line: None, **options):
    """Nothing may change or restart, and no connection may make more than 500 calls."""
    async with FakeJuju(version) as fake:
        add_tied_models(fake, count - 1)
        dial_in_memory(fake)
        async with cachewatch.open_cache(source_for(fake, **options)) as cache:
            await trio.sleep(60 + count)
            revision = cache.revision
            assert len(cache.list(juju.Model)) == count
            for hour in range(1, hours + 1):
                await trio.sleep(3600)
                calls = fake.calls_by_connection
                report(f"hour {hour}: {sum(calls):,} calls, at most {max(calls)} on one connection")
                assert cache.revision == revision
                assert is_undisturbed(cache)
                assert max(calls) <= 500


if __name__ == "__main__":
    trio.run(stay_idle, sys.argv[1], 100, 24, print, clock=trio.testing.MockClock(autojump_threshold=0))
