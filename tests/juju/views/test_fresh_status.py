"""Waits that rest on status read it before they succeed."""

import contextlib

import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from tests.support.juju.cache import synced

SETTLED = juju.settled("shop", quiet_for=0)
ACTIVE = cachewatch.all_of(juju.Unit, "workload_status.current=active")
RARELY = {"status_interval": "1h", "poll_interval": "1h"}


def shop(fake):
    model = fake.add_model("shop", type="caas")
    model.add_application("web", units=1)
    return model


@contextlib.asynccontextmanager
async def chain(cache, links, token_file):
    token_file.write_text("a-token-that-only-reads\n")
    token_file.with_name("write").write_text("a-token-that-also-writes\n")
    tokens = {"token_file": token_file, "write_token_file": token_file.with_name("write")}
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(links):
            server = await stack.enter_async_context(open_server(cache, listen="127.0.0.1:0", **tokens))
            source = cachewatch.UpstreamSource(server.url, token_file=token_file)
            cache = await stack.enter_async_context(cachewatch.open_cache(source))
            await cache.ready(timeout=60)
        yield cache


async def blocker_of(cache, condition, text):
    """Wait until the condition is blocked by this text. It must not succeed."""
    with trio.fail_after(30), trio.CancelScope() as scope:
        await cache.wait_for(condition, on_progress=lambda blockers: text in str(blockers) and scope.cancel())
    assert scope.cancelled_caught


@pytest.mark.parametrize("mode", ["watch", "poll"])
@pytest.mark.parametrize(("links", "condition"), [(0, ACTIVE), (2, SETTLED)])
async def test_a_pod_that_cannot_be_scheduled_blocks_though_the_last_reading_was_fine(mode, links, condition, tmp_path):
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake, mode=mode, **RARELY) as primary, chain(primary, links, tmp_path / "read") as cache:
            await cache.wait_for(condition, timeout=30)
            model.set_pod_status("web/0", "blocked", "no node fits")
            await blocker_of(cache, condition, "blocked")
            assert juju.ControllerView(cache).model("shop").summary().status == "yellow"


@pytest.mark.parametrize("mode", ["watch", "poll"])
@pytest.mark.parametrize(("word", "colour"), [("waiting", "green"), ("blocked", "yellow"), ("error", "red")])
async def test_an_application_counts_by_its_own_status_and_its_operator(mode, word, colour):
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake, mode=mode, **RARELY) as cache:
            (model.set_status if word == "blocked" else model.set_operator_status)("web", word, "why")
            await blocker_of(cache, SETTLED, f"application web is {word}")
            assert juju.ControllerView(cache).model("shop").summary().status == colour


async def test_many_waits_share_a_reading_and_one_that_needs_none_asks_for_none():
    async with FakeJuju() as fake:
        shop(fake)
        async with synced(fake, **RARELY) as cache:
            await cache.wait_for(SETTLED, timeout=30)
            before = fake.calls["FullStatus"]
            async with trio.open_nursery() as nursery:
                for _ in range(50):
                    nursery.start_soon(cache.wait_for, SETTLED)
            assert 1 <= fake.calls["FullStatus"] - before <= 2
            with fake.faults.fail("FullStatus", "boom"):
                await cache.wait_for(cachewatch.all_of(juju.Unit, "life=alive"), timeout=30)
                await blocker_of(cache, SETTLED, "the status of admin/shop could not be read: FullStatus: boom")


async def test_with_status_off_a_wait_says_what_it_could_not_check(caplog):
    async with FakeJuju() as fake:
        shop(fake)
        async with synced(fake) as cache:
            await cache.wait_for(SETTLED, timeout=30)
            assert "could not check pods, operators, lost agents or leaders" in caplog.text
