"""Jobs, pools and reconcilers."""

import re
from datetime import UTC, datetime

import attrs
import pytest
import trio
from playwright.sync_api import expect

import cachewatch
from cachewatch import History, Kind
from cachewatch.control import Control, JobFailed, TerminalError, open_control
from cachewatch.daemon._job_views import job_views
from cachewatch.server import Settings, bind
from cachewatch.testing import ScriptedSource
from tests.support.browser import MARKUP, expect_live, link, view
from tests.support.daemon import fetch
from tests.support.waiting import eventually

OUTPUT = "connecting\n" + "still trying\n" * 100 + f"fatal: {MARKUP}"


@attrs.frozen
class Host:
    state: str


@attrs.frozen
class Site:
    url: str
    control: Control
    source: ScriptedSource
    submit: object


def serve_with_jobs(background, cache, control=None):
    """As a daemon does."""
    sockets = background.enter(bind(Settings(listen="127.0.0.1:0")))
    return background.enter(sockets.serve(cache, None, job_views=lambda: job_views(control))).url


@pytest.fixture
def site(background, tmp_path):
    control, source = Control(capacity={"slots": 4}), ScriptedSource("lab", [Kind("host", Host)])
    source.put("host", "web", Host("running"))
    control.pool("/narrow", {"slots": {"limit": 1}})
    control.external("outside")

    async def fail(job, context):
        raise JobFailed(OUTPUT, retry_after=1800)

    control.handler("repair")(fail)
    control.handler("insist", retries=3)(fail)
    control.trigger("host", where="state=error", action="repair", name="host-down")

    @control.handler("hold", pool="/narrow")
    async def hold(job, context):
        await trio.sleep_forever()

    @control.reconciler("host", name="dns")
    async def dns(key, context):
        if key.name == "bad":
            raise TerminalError("no such zone")
        if key.name == "flaky":
            raise OSError("timed out")

    history = History(directory=tmp_path / "history")
    cache = background.enter(open_control(control, source, store=tmp_path / "store.db", history=history))
    background.run(cache.ready)

    def submit(action, subject, wait=False):
        job = background.run(control.jobs.submit, action, subject)
        return background.run(control.jobs.wait, job) if wait else job

    return Site(serve_with_jobs(background, cache, control), control, source, submit)


def fact(page, name):
    return page.locator(".details > div", has=page.get_by_text(name, exact=True)).locator("dd")


def test_a_failed_job_leads_to_its_trigger_its_subject_and_its_error(page, background, site):
    page.goto(site.url)
    page.get_by_role("navigation", name="Sections").get_by_role("link", name="Jobs").click()
    background.call(site.source.put, "host", "web", Host("error"))
    row = page.get_by_role("region", name="Finished").locator("tbody tr")
    expect(row).to_have_text([re.compile(r"^repair for webfailedhost in labhost-down\d\d:\d\d:\d\d")])
    expect(row.locator(".prose")).to_have_text(f"fatal: {MARKUP}")
    link(page, "repair for web").click()
    expect(page.locator("h1")).to_have_text("repair for web")
    expect(page.locator(".message")).to_have_text(f"fatal: {MARKUP}")
    expect(page.get_by_role("region", name="Output")).to_contain_text("connecting")
    expect(fact(page, "Trigger")).to_have_text("host-down")
    expect(fact(page, "Ended")).to_have_text(re.compile(r"\d\d:\d\d:\d\d.* ago$"))
    link(page, "host web").click()
    expect(page).to_have_url(re.compile(r"#/entity\?source=lab&kind=host&name=web$"))


def test_the_latest_comes_first_in_the_list_and_in_search(page, site):
    for subject in ("b", "a", "c"):
        site.submit("repair", subject, wait=True)
    latest_first = ["repair for c", "repair for a", "repair for b"]
    for fragment in ("jobs", "search?q=job+error", "search?q=failed+jobs"):
        page.goto("about:blank")
        page.goto(f"{site.url}/#/{fragment}")
        expect(page.locator("td.name")).to_have_text(latest_first)
        expect(page.locator("td.prose").first).to_have_text(f"fatal: {MARKUP}")
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator("h1")).to_have_text("repair for c")


def test_a_link_to_a_job_under_way_still_leads_to_it_once_it_has_ended(page, site):
    job = site.submit("repair", "web", wait=True)
    page.goto(f"{site.url}/#/entity?source=store&kind=job&name={job.name}")
    expect(page.locator(".title")).to_have_text("repair for webfailed")
    site.submit("repair", "web", wait=True)
    expect(page.get_by_role("region", name="Other runs").locator("tbody tr")).to_have_count(1)
    page.goto(f"{site.url}/#/job?id=never")
    expect(page.locator("h1")).to_have_text("No such job")


def test_a_retry_shows_the_error_and_the_next_try(page, site):
    site.submit("insist", "web")
    page.goto(f"{site.url}/#/jobs")
    expect(page.locator("td.state")).to_have_text("will be retried")
    expect(page.locator("td.prose")).to_have_text(re.compile(r"^Retry 1 in \d+m: fatal: "))
    link(page, "insist for web").click()
    expect(fact(page, "Next try")).to_contain_text(" · in ")


def test_pools_show_what_is_used_and_why_jobs_wait(page, site):
    for subject in "abc":
        site.submit("hold", subject)
    site.submit("outside", "d")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{site.url}/#/pools")
    narrow = page.locator("tr", has=link(page, "/narrow"))
    expect(narrow).to_contain_text("2 jobs: /narrow has no room: 1 of 1 slots in use")
    expect(page.locator("tr", has_text="All pools")).to_contain_text("1 of 4 slots")
    expect(page.locator("tr", has=link(page, "/default"))).to_contain_text('no worker for "outside" is free')
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    link(page, "/narrow").click()
    expect(page.locator("td.state")).to_have_text(["running", "waiting", "waiting"])


def test_a_replica_and_the_past_have_the_jobs_too(background, site):
    site.submit("repair", "web", wait=True)
    running = site.submit("hold", "db")
    eventually(lambda: [job["status"] for job in view(site.url, "jobs")["under_way"]["items"]] == ["running"])
    expected, then = {name: view(site.url, name) for name in ("jobs", "pools")}, datetime.now(UTC).isoformat()
    replica = serve_with_jobs(background, background.enter(cachewatch.open_cache(cachewatch.UpstreamSource(site.url))))
    eventually(lambda: {name: view(replica, name) for name in expected} == expected)
    assert view(replica, "search", q="job error")["items"][0]["title"] == "repair for web"
    assert not view(replica, "reconcilers")["runs_here"]
    background.run(site.control.jobs.cancel, running)
    background.run(site.control.jobs.wait, running)
    assert {name: view(site.url, name, at=then) for name in expected} == expected


def test_failing_keys_have_their_errors_and_next_tries(page, background, site):
    page.goto(f"{site.url}/#/reconcilers")
    expect(page.locator("td.state")).to_have_text("running")
    background.call(site.source.put, "host", "bad", Host("running"))
    background.call(site.source.put, "host", "flaky", Host("running"))
    expect(page.locator("td.state")).to_have_text("failing")
    expect(page.locator("tr", has=link(page, "bad"))).to_contain_text(re.compile("when it changes.*no such zone"))
    expect(page.locator("tr", has=link(page, "flaky"))).to_contain_text(re.compile(r"in \d+s.*timed out"))
    expect(link(page, "bad")).to_have_attribute("href", "#/entity?source=lab&kind=host&name=bad")


def test_one_job_is_one_entry_in_changes_and_it_leads_to_the_job(page, background, site):
    eventually(lambda: fetch(site.url, "/v1/history").json().get("items"))
    page.goto(f"{site.url}/#/changes")
    background.call(site.source.put, "host", "web", Host("error"))
    eventually(lambda: fetch(site.url, "/v1/history", kind="job-history").json().get("items"))
    page.reload()
    expect(page.locator("main a[href^='#/entity'][href*='source=store']")).to_have_text(["repair for web"])
    expect(page.locator("ol.changes > li", has_text="repair for web")).to_contain_text("fatal: ")
    link(page, "repair for web").click()
    expect(fact(page, "Trigger")).to_have_text("host-down")


def test_the_demo_shows_its_jobs(page, demo):
    page.goto(f"{demo.url}/#/jobs?trigger=application-deployed")
    expect(page.locator("td.name").first).to_contain_text("inspect for ")
    page.goto(f"{demo.url}/#/jobs?at={demo.in_incident()}")
    expect(page.locator(".empty")).to_contain_text("History has no record")
    link(page, "Back to now").click()
    expect_live(page)
    link(page, "Overview").click()
    tiles = page.get_by_role("region", name="store").locator(".tile h3")
    expect(tiles).to_have_count(2)
    tiles.filter(has_text="Finished jobs").click()
    expect(page.locator("h1")).to_have_text("Jobs")


def test_a_daemon_without_jobs_says_so(page, embed):
    page.goto(f"{embed(ScriptedSource('lab', [Kind('host', Host)]))}/#/jobs")
    expect(page.locator(".empty")).to_contain_text("has no jobs")
    expect(page.get_by_role("navigation", name="Sections")).not_to_contain_text("Jobs")
