"""The overview: its tiles, and what they say."""

import re

from playwright.sync_api import expect

import cachewatch
from cachewatch.server import open_server
from cachewatch.store import SQLiteStore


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
    daemon = serve(source='status_interval = "1s"')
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


def test_the_browser_is_told_to_refuse_markup_and_inline_scripts(browser, serve):
    tab = browser.new_page()
    policy = tab.goto(serve().url).headers["content-security-policy"]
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
