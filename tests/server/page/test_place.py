"""The reader keeps their place: through changes, pages, Back, Forward and reload, and in the past."""

import re

import pytest
from playwright.sync_api import expect

from cachewatch.testing import ScriptedSource, generate_fleet
from tests.support.browser import TASK, expect_live, link


@pytest.fixture
def sources():
    return [ScriptedSource(f"source-{n:03}", [TASK], required=False) for n in range(120)]


def top_of(locator):
    return locator.evaluate("node => Math.round(node.getBoundingClientRect().top)")


def expect_scroll(page, y):
    page.wait_for_function("y => Math.abs(scrollY - y) <= 1", arg=y)


def test_nothing_jumps_when_a_failing_row_at_the_top_edge_recovers(page, background, embed, sources):
    outages = {n: sources[n].outage() for n in (*range(10), 45)}
    for outage in outages.values():
        background.call(outage.__enter__)
    page.goto(embed(*sources) + "/#/feeds")
    expect(page.locator("td .status.red")).to_have_count(11)
    expect(page.locator("td .status.green")).to_have_count(39)  # a feed that is still starting ranks higher
    failing, read = page.locator("tr", has_text="source-045"), page.locator("tr", has_text="source-016")
    failing.evaluate("node => node.scrollIntoView()")
    before = top_of(read)
    background.call(outages.pop(45).__exit__, None, None, None)
    expect(page.locator("td .status.red")).to_have_count(10)
    assert abs(top_of(read) - before) <= 1
    for outage in outages.values():
        background.call(outage.__exit__, None, None, None)
    expect_live(page)  # the banner, the filter and a column have gone
    expect(page.locator("td .status.red")).to_have_count(0)
    assert abs(top_of(read) - before) <= 1


def test_a_next_page_opens_at_its_start_and_every_way_back_keeps_the_place(page, embed, sources):
    page.goto(embed(*sources) + "/#/feeds")
    expect_live(page)
    link(page, "Next").focus()
    bottom = page.evaluate("scrollY")
    assert bottom > 500
    page.keyboard.press("Enter")
    expect(page.locator(".pager")).to_contain_text("51 to 100 of 120")
    expect(page.locator("tbody tr").first).to_be_in_viewport()
    page.evaluate("scrollTo(0, 400)")
    page.evaluate("import('./page/place.js').then((place) => place.remember('paused', 7))")
    recall = "import('./page/place.js').then((place) => place.recall('paused'))"

    page.go_back()
    expect(page.locator(".pager")).to_contain_text("1 to 50 of 120")
    expect_scroll(page, bottom)
    expect(link(page, "Next")).to_be_focused()
    assert page.evaluate(recall) is None
    for move in (page.go_forward, page.reload):
        move()
        expect(page.locator(".pager")).to_contain_text("51 to 100 of 120")
        expect_scroll(page, 400)
        assert page.evaluate(recall) == 7


def test_a_link_opens_at_the_top_and_back_returns_to_it(page, background, fake, follow):
    background.call(generate_fleet, fake, models=60, units=60)
    page.goto(follow() + "/#/?page=999")
    expect(page.locator(".pager")).to_contain_text("49 to 61 of 61")
    link(page, "Previous").click()
    expect(page.locator(".pager")).to_contain_text("25 to 48 of 61")
    expect_live(page)
    tile = page.locator(".tile").nth(20)
    tile.focus()
    scroll = page.evaluate("scrollY")
    assert scroll > 0
    page.keyboard.press("Enter")
    expect(page.locator("h1")).not_to_have_text("Overview")
    expect_scroll(page, 0)
    page.go_back()
    expect(tile).to_be_focused()
    expect_scroll(page, scroll)


def test_a_late_side_panel_does_not_take_the_reader_back(page, background, fake, follow):
    background.call(generate_fleet, fake, models=60, units=60)
    held = []
    page.route("**/page/api/changes?*", lambda route: held.append(route))
    page.goto(follow())
    tile = page.locator(".tile").nth(20)
    tile.focus()
    expect(page.locator("aside")).to_contain_text("Loading")
    page.unroute("**/page/api/changes?*")
    expect(page.locator("aside")).not_to_contain_text("Loading")
    expect(tile).to_be_focused()
    expect(tile).to_be_in_viewport()


def test_a_narrow_table_hides_nothing_to_the_right(page, background, embed):
    source = ScriptedSource("a-very-long-name-" * 3 + "7", [TASK], required=False)
    outage = source.outage(OSError("no route to " + "the-host." * 12))
    background.call(outage.__enter__)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(embed(source) + "/#/feeds")
    expect(page.locator("td.prose")).to_contain_text("the-host." * 12)
    expect(page.locator("td.name")).to_contain_text(source.name)
    for cell in ("td.prose", "td.name"):
        expect(page.locator(cell)).to_be_in_viewport(ratio=1)
    assert page.locator(".scrolls").evaluate("node => node.scrollWidth - node.clientWidth") == 0


def test_the_past_is_marked_carried_in_every_link_and_left_for_now(page, demo):
    page.goto(f"{demo.url}/#/?at={demo.in_incident()}")
    expect(page).to_have_url(re.compile(r"#/\?at=\d{4}-.*Z$"))  # which means the same to whoever is sent it
    moment = page.url.partition("at=")[2]
    expect(page.locator(".tile").first).to_contain_text(re.compile(r"admin/shop.*Failing.*hook failed"))
    expect(page.locator(".banner.past")).to_contain_text(re.compile(r", \d+m ago"))
    expect(page).to_have_title(re.compile("^PAST"))
    expect(page.locator("#session")).to_have_text("Past")
    for tile_or_section in page.locator(".tile, #sections a").all():
        assert f"at={moment}" in tile_or_section.get_attribute("href")
    link(page, "Feeds").click()
    expect(page.locator("h1")).to_have_text("Feeds")
    ground = "getComputedStyle(document.body).backgroundColor"
    past_ground = page.evaluate(ground)
    link(page, "Back to now").click()
    expect_live(page)
    expect(page).to_have_url(demo.url + "/#/feeds")
    assert page.evaluate(ground) != past_ground


def test_a_moment_that_cannot_be_shown_says_why(page, demo, embed):
    without_history = embed(ScriptedSource("work", [TASK]))
    for url, at, why in (
        (demo.url, "2001-01-01T00:00:00Z", "history begins"),
        (demo.url, "teatime", "not a usable time"),
        (without_history, "5m", "No history is kept"),
    ):
        page.goto(f"{url}/#/?at={at}")
        expect(page.locator("main")).to_contain_text(why)
        expect(page.locator("h1")).to_have_text("That moment cannot be shown")
    link(page, "Back to now").click()
    expect_live(page)
    page.goto(f"{url}/#/constructor?%E0%A4%A")
    expect(page.locator("h1")).to_have_text("No such view")
