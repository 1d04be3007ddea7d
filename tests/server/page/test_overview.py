"""The overview: its tiles, and what they say."""

import re

from playwright.sync_api import expect

import cachewatch
from cachewatch.server import open_server
from cachewatch.store import SQLiteStore
from cachewatch.testing import ScriptedSource
from tests.support.browser import MARKUP, TASK, Task, expect_live
from tests.support.daemon import Daemon
from tests.support.data import capture


def tile_colours(page):
    tiles = page.locator(".tile").evaluate_all("all => all.map(a => [a.querySelector('h3').textContent, a.className])")
    return {name: re.search("red|yellow|green|unknown", classes)[0] for name, classes in tiles}


def test_tiles_have_the_colours_of_the_summaries(page, background, fake, serve):
    cases = [
        *(("set_status", "web/0", word) for word in ("active", "error", "blocked", "waiting", "terminated", "failed")),
        *(("set_agent_status", "web/0", word) for word in ("error", "lost", "failed", "executing")),
        *(("set_agent_status", "0", word) for word in ("error", "down", "pending", "blocked")),
        *(("set_status", "0", word) for word in ("provisioning error", "error")),
        ("set_status", "web", "error"),
        ("set_lost", "web/0"),
        ("set_lost", "0"),
    ]

    def build():
        for number, (method, *arguments) in enumerate(cases):
            model = fake.add_model(f"case-{number}")
            model.add_application("web", units=2)
            getattr(model, method)(*arguments)
        return model

    last = background.call(build)
    daemon = serve(source='status_interval = "1s"\npoll_share = 100')
    daemon.wait_ready()
    page.goto(daemon.url)

    def summaries():
        return {
            f"{each['owner']}/{each['name']}": each["status"] for each in daemon.get("/v1/summaries").json()["items"]
        }

    for lost, colour in ((True, "red"), (False, "green")):
        background.call(last.set_lost, "0", lost)
        daemon.wait_until(lambda colour=colour: summaries()[f"admin/{last.name}"] == colour)
        daemon.wait_until(lambda: tile_colours(page) == summaries())
    colours = list(tile_colours(page).values())
    assert list(dict.fromkeys(colours)) == ["red", "yellow", "green"]


def test_the_browser_is_told_to_refuse_markup_and_inline_scripts(browser, demo):
    tab = browser.new_page()
    policy = tab.goto(demo.url).headers["content-security-policy"]
    attempt = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.name } }"
    assert tab.evaluate(attempt) == "TypeError"
    assert policy.startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in policy
    tab.close()


def test_a_tile_names_a_failed_job_by_its_action_and_subject(page, background, tmp_path):
    store = background.enter(SQLiteStore(tmp_path / "store.db"))
    facts = {"action": "backup", "subject": "db/0", "state": "failed", "message": "disk full"}
    background.run(lambda: store.create("job-history", "db-0-backup.a06c0748", spec=facts))
    cache = background.enter(cachewatch.open_cache(store.source(["job-history"])))
    page.goto(background.enter(open_server(cache, listen="127.0.0.1:0")).url)
    expect(page.locator(".tile.red")).to_contain_text("backup for db/0 failed: disk full")


def test_a_replica_shows_captured_models_as_the_summaries_have_them(page):
    patterns = {"fullstatus": "dashboard-*", "status": "k8s-*.json"}
    files = [file for folder, pattern in patterns.items() for file in capture(folder).glob(pattern)]
    with Daemon(*(f"--file={file}" for file in files)) as daemon, Daemon("--upstream", daemon.url) as replica:
        daemon.wait_ready()
        page.goto(replica.url)
        summaries = daemon.get("/v1/summaries").json()["items"]
        expect_live(page)
        expect(page.locator(".tile")).to_have_count(len(summaries))
        colours = {name.partition(":")[0]: colour for name, colour in tile_colours(page).items()}
        assert colours == {each["source"]: each["status"] for each in summaries}
        assert set(colours.values()) >= {"red", "green"}


def test_a_models_tile_says_why_and_counts_and_names_as_the_commands_do(page, background, fake, shop, serve):
    def build():
        shop.set_agent_status("web/1", "failed", "resolver loop error")
        shop.add_machine(host="0")
        fake.add_model("shop", owner="bob")
        twins = [fake.add_model("twin"), fake.add_model("renamed")]
        twins[1].update("model", twins[1].names("model")[0], name="twin")
        fake.add_model(MARKUP)
        return twins

    twins = background.call(build)
    daemon = serve()
    page.goto(daemon.url)
    tile = page.locator(".tile.red")
    expect(tile.locator("h3")).to_have_text("admin/shop")
    expect(tile.locator("li")).to_have_text(["web/1 failed: resolver loop error"])
    assert daemon.get("/v1/summaries", scope=shop.uuid).json()["items"][0]["machine_count"] == 2
    expect(tile.locator(".contents")).to_have_text("1 app · 2 units · 2 machines · 1 container")
    names = {"bob/shop", f"admin/{MARKUP}", *(f"admin/twin ({twin.uuid[:8]})" for twin in twins)}
    assert names < set(tile_colours(page))
    assert page.locator("main img, main script").count() == 0


def test_an_optional_source_that_is_down_keeps_a_tile(page, background, fake, shop, serve):
    outage = background.call(fake.faults.outage)
    page.goto(serve(source="required = false").url)
    expect(page.locator(".tile.unknown")).to_contain_text(re.compile("prod.*incomplete"))
    expect(page.locator(".banner strong")).to_have_text("Incomplete")
    background.call(outage.clear)
    expect_live(page)
    expect(page.locator(".tile.green")).to_have_count(2)


def test_a_kind_is_not_green_while_part_of_it_is_missing_or_cannot_be_read(page, background, embed):
    source = ScriptedSource("work", [TASK], required=False, restart_max="100ms")
    for name in "ab":
        source.put("task", name, Task("done"))
    outage = source.outage()
    outage.__enter__()
    page.goto(embed(source))
    expect(page.locator(".tile.unknown")).to_contain_text("connection refused")
    background.call(outage.__exit__, None, None, None)
    expect(page.locator(".tile.green")).to_contain_text("2 entities")
    background.call(source.corrupt, "task", "never-seen")
    expect(page.locator(".tile.unknown")).to_contain_text("Cannot read task never-seen")
    expect(page.locator(".banner strong")).to_have_text("Incomplete")
    background.call(source.put, "task", "never-seen", Task("failed"))
    expect(page.locator(".tile.red")).to_contain_text("never-seen failed")
    expect_live(page)
