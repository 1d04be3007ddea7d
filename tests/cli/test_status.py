import json

import pytest

from tests.support.commands import Command, Process, cli
from tests.support.daemon import Daemon, fetch_async
from tests.support.shop import open_shop
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize(("way", "version"), [("daemon", "3.6"), ("alone", "4.0")])
async def test_the_fleet_is_listed_worst_first(tmp_path, way, version):
    async with open_shop(tmp_path, version) as it:
        it.lab.set_status("web/3", "blocked", "needs a database")
        it.shop.fail_hook("mysql/1", "install")
        await it.cache.wait_for(
            lambda r: r.count("unit", by="workload_status").keys() >= {"error", "blocked"}, timeout=PATIENCE
        )
        result = await cli("status", *getattr(it, way), env=it.env)
    models = [row[:2] for row in result.rows if row and row[0].startswith("admin/")]
    assert models == [["admin/shop", "red"], ["admin/lab", "yellow"], ["admin/controller", "green"]]
    assert 'mysql/1 error: hook failed: "install"' in result.stdout
    assert ["prod", "controller", "live"] in [row[:3] for row in result.rows]


async def test_one_model_by_itself_shows_leaders_and_lost_agents(tmp_path):
    async with open_shop(tmp_path) as it:
        it.shop.set_lost("mysql/1")
        result = await cli("status", "shop", *it.alone, env=it.env)
    rows = {row[0]: row[1:] for row in result.rows if row}
    assert rows["admin/shop"][0] == "red"
    assert rows["web"][:2] == ["active", "1/1"]
    assert rows["mysql/0*"][:2] == ["active", "idle"]
    assert rows["mysql/1"][1] == "lost"
    assert rows["0"][0] == "started"


async def test_the_fleet_and_one_entity_are_read_without_a_watch_stream(tmp_path):
    async with open_shop(tmp_path) as it:
        await cli("get", "unit", "mysql/0", *it.daemon)
        with Command("status", "--watch", *it.daemon) as status:
            await status.shows("admin/shop")
            assert "cachewatch_stream_readers 0.0" in (await fetch_async(it.url, "/metrics")).text


async def test_watching_redraws_and_gives_the_terminal_back(tmp_path):
    async with open_shop(tmp_path) as it:
        with Process("status", "shop", "--watch", *it.daemon, terminal=True) as status:
            await status.shows("mysql/1")
            it.shop.set_status("mysql/1", "blocked", "disk is full")
            await status.shows("disk is full")
            assert await status.interrupt() == 130
    assert "\x1b[?25h" in status.stdout[-30:]
    assert "\x1b[?1049l" in status.stdout[-30:]


async def test_watching_marks_the_last_picture_once_the_daemon_has_gone():
    async with Daemon("--demo") as daemon:
        with Command("status", "--watch", "--server", daemon.url, terminal=True) as status:
            await status.shows("admin/shop")
            daemon.process.kill()
            await status.shows(r"(?s)STALE.*unreachable.*admin/shop")


@pytest.mark.parametrize("way", ["daemon", "alone"])
async def test_a_model_names_what_could_not_be_decoded_in_it_alone(tmp_path, way):
    async with open_shop(tmp_path) as it:
        path = tmp_path / "deltas.jsonl"
        deltas = [["model", "change", model.get("model", model.uuid)] for model in (it.shop, it.lab)]
        deltas.append(["unit", "change", it.shop.get("unit", "mysql/1") | {"workload-status": 7}])
        path.write_text("\n".join(map(json.dumps, deltas)))
    async with Daemon("--file", path) as daemon:
        flags = ["--server", daemon.url] if way == "daemon" else ["--file", path]
        assert "unit mysql/1 could not be decoded" in (await cli("status", "shop", *flags)).stdout
        assert "decoded" not in (await cli("status", "lab", *flags)).stdout
