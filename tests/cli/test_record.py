import json
import re
from datetime import datetime

import pytest

from tests.support.commands import Process, cli
from tests.support.daemon import Daemon
from tests.support.shop import open_shop
from tests.support.waiting import until


async def holds(path, text):
    await until(lambda: path.exists() and text in path.read_text())


async def snapshot(tmp_path, version="3.6"):
    path = tmp_path / "shop.jsonl"
    async with open_shop(tmp_path, version) as it:
        await cli("record", path, "--duration", "0", *it.daemon)
    return path


@pytest.mark.parametrize(("way", "version"), [("daemon", "3.6"), ("alone", "3.6"), ("daemon", "4.0")])
async def test_a_recording_is_redacted_and_replays_to_its_end(tmp_path, way, version):
    path = tmp_path / "prod.jsonl"
    async with open_shop(tmp_path, version) as it:
        with Process("record", path, "-m", "shop", *getattr(it, way), env=it.env) as record:
            await holds(path, '"type":"synced"')
            it.shop.set_status("web/0", "blocked", "no database")
            await holds(path, "no database")
            assert await record.interrupt() == 0
    assert "hunter2" not in path.read_text()
    assert it.lab.uuid not in path.read_text()
    watch = await cli("watch", "units", "--changes-only", "--file", path)
    assert "workload_status.current: active -> blocked" in watch.stdout
    assert "exists" not in watch.stdout
    await cli("wait", "settled", "web", "-m", "shop", "--status", "blocked", "--quiet-for", "10ms", "--file", path)


async def test_a_daemon_is_ready_only_at_the_end_of_a_long_recording(tmp_path):
    path = await snapshot(tmp_path)
    unit = next(f for f in map(json.loads, path.read_text().splitlines()) if f.get("name") == "mysql/0")
    with path.open("a") as file:
        for number in range(1500):
            unit["value"]["workload_version"] = str(number)
            file.write(json.dumps(unit | {"type": "updated"}) + '\n{"type":"commit","revision":"r-1"}\n')
    async with Daemon("--file", path) as daemon:
        await daemon.aio.wait_ready()
        [item] = (await daemon.aio.entities("unit", name="mysql/0"))["items"]
    assert item["value"]["workload_version"] == "1499"


async def test_a_recording_that_was_cut_is_played_as_far_as_it_goes_or_refused(tmp_path):
    path = await snapshot(tmp_path)
    whole = path.read_text()
    path.write_text(whole + '{"type":"upd')
    assert "skipped unreadable lines" in (await cli("status", "--file", path)).stdout
    path.write_text(whole[: len(whole) // 2])
    assert "ends before its snapshot" in (await cli("get", "units", "--file", path, code=1)).messages


async def test_a_recording_from_a_bug_report_is_played_and_its_flaws_are_named(tmp_path):
    path = await snapshot(tmp_path)
    unit = next(f for f in map(json.loads, path.read_text().splitlines()) if f.get("name") == "mysql/0")
    broken = json.dumps(unit | {"type": "updated", "value": {"name": 7}})
    path.write_text(f"```json\n{path.read_text()}{broken}\n```\n")
    result = await cli("get", "unit", "mysql/0", "-o", "name", "--file", path)
    assert result.stdout == "mysql/0\n"
    assert "skipped unreadable lines: 1, " in result.messages
    assert re.search("could not be decoded.*mysql/0", result.messages)


async def test_two_recordings_of_one_source_stand_side_by_side(tmp_path):
    path, copy = await snapshot(tmp_path), tmp_path / "copy.jsonl"
    copy.write_text(path.read_text(), encoding="utf-16")
    result = await cli("get", "unit", "mysql/0", "--file", path, "--file", copy)
    assert [row[0] for row in result.rows] == ["SOURCE", "prod", "recording-2.prod"]


async def test_an_existing_file_is_not_replaced_unasked(tmp_path):
    path = tmp_path / "precious"
    path.write_text("notes")
    assert "--force" in (await cli("record", path, "--demo", code=2)).messages
    assert path.read_text() == "notes"


async def test_jobs_have_their_columns_in_a_recording_that_describes_none(tmp_path):
    job = {"generation": 1, "status": {"state": "pending"}}
    key, path = {"source": "store", "kind": "job"}, tmp_path / "old.jsonl"
    feed = {"source": "store", "feed": "records", "state": "live", "readable": True, "confirmed": True}
    feed |= {"type": "feed", "required": True, "last_contact": 0, "stale_for": 0, "kinds": ["job"]}
    frames = [
        {"type": "hello", "version": 1, "heartbeat": 10},
        {"type": "snapshot"},
        {"type": "kind", **key, "details": {"parent": None, "aliases": []}},
        {"type": "added", **key, "scope": "", "scope_name": "", "name": "a", "revision": "e-1", "value": job},
        {"type": "synced", "revision": "e-1", "ready": True, "stale": False, "incomplete": [], "feeds": [feed]},
    ]
    path.write_text("".join(json.dumps(frame) + "\n" for frame in frames))
    assert (await cli("get", "job", "--file", path)).stdout.splitlines()[1].split()[:3] == ["a", "pending", "1"]


async def test_a_replay_shows_when_a_change_was_seen_or_that_it_is_not_known(tmp_path):
    path = await snapshot(tmp_path)
    unit = next(f for f in map(json.loads, path.read_text().splitlines()) if f.get("name") == "mysql/0")
    seen = datetime(2020, 2, 3, 4, 5, 6).astimezone()
    with path.open("a") as file:
        for version, timed in (("a", {"time": seen.timestamp()}), ("b", {})):
            unit["value"]["workload_version"] = version
            file.write(json.dumps(unit | {"type": "updated"} | timed) + "\n")
    replay = ("watch", "units", "--changes-only", "--file", path)
    lines = (await cli(*replay)).stdout.splitlines()
    assert [line.partition("updated")[0].strip() for line in lines] == ["2020-02-03 04:05:06", "-"]
    assert datetime.fromisoformat(json.loads((await cli(*replay, "-o", "json")).stdout.splitlines()[0])["time"]) == seen
