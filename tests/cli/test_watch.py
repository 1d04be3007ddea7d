import json

import pytest

from tests.support.commands import Command, Process
from tests.support.served import put, served
from tests.support.shop import open_shop


@pytest.mark.parametrize("way", ["daemon", "alone"])
async def test_a_line_names_the_fields_that_changed(tmp_path, way):
    async with open_shop(tmp_path) as it:
        with Process("watch", "units,applications", "-m", "shop", *getattr(it, way), env=it.env) as watch:
            await watch.shows("exists +unit web/0")
            it.lab.set_status("web/7", "blocked")
            it.shop.set_status("web/0", "blocked", "no database")
            await watch.shows(r'updated +unit web/0 +workload_status.current: active -> blocked, .*"no database"')
            it.shop.update("application", "mysql", config={"password": "swordfish"})
            await watch.shows(r"updated +application mysql +config.password: changed \(redacted\)")
            it.shop.remove("unit", "mysql/1")
            await watch.shows("removed +unit mysql/1")
            assert await watch.interrupt() == 130
    assert watch.messages == ""
    assert not any(text in watch.stdout for text in ("web/7", "swordfish", "hunter2"))


async def test_leaving_a_filter_is_not_a_removal():
    async with served([put("a"), put("b", "blue")]) as it:
        with Command("watch", "item", "--where", "colour=red", "-o", "json", "--server", it.url) as watch:
            await watch.shows("exists")
            await it.source.push([put("a", "green"), put("b", "red")])
            await watch.shows(r"entered.*\n")
    events = [json.loads(line) for line in watch.stdout.splitlines()]
    assert [(event["type"], event["name"]) for event in events] == [("exists", "a"), ("left", "a"), ("entered", "b")]
    assert events[1]["changes"] == [{"path": "colour", "old": "red", "new": "green"}]


async def test_what_no_feed_can_see_is_forgotten_and_not_removed(tmp_path):
    async with open_shop(tmp_path) as it:
        with Command("watch", "charms", "-m", "shop", *it.daemon) as watch:
            await watch.shows("exists +charm")
            it.fake.upgrade("4.0")
            await watch.shows("forgotten +charm .* may still exist")
    assert "removed" not in watch.stdout


async def test_an_outage_and_its_end_are_told(tmp_path):
    async with open_shop(tmp_path) as it:
        with Command("watch", "units", "-o", "json", *it.daemon) as watch:
            await watch.shows("mysql/1")
            with it.fake.faults.outage():
                await watch.shows('"type":"stale".*prod/models')
            await watch.shows('"type":"live"')
