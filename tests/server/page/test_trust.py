"""The page never passes old or partial data for the present state, and finds its way back."""

import re
import signal

from playwright.sync_api import expect

from cachewatch.testing import generate_fleet
from tests.support.browser import Proxy
from tests.support.daemon import fetch


def expect_banner(page, title):
    expect(page.locator(".banner strong")).to_have_text(title)
    expect(page.locator(".banner")).to_be_in_viewport()


def expect_live(page):
    expect(page.locator("#session .status")).to_have_text("Live")
    expect(page.locator(".banner, .doubted")).to_have_count(0)


def shop_tile(page):
    return page.locator(".tile", has_text="shop")


def test_an_outage_goes_from_not_ready_to_live_to_stale_and_back(page, background, fake, shop, serve):
    outage = background.call(fake.faults.outage)
    page.goto(serve().url)
    expect_banner(page, "Not ready")
    expect(page.locator(".banner")).to_contain_text("Waiting: prod/controller is starting")
    expect(page.locator("tr", has_text="prod/controller")).to_contain_text("starting")
    background.call(outage.clear)
    expect_live(page)

    outage = background.call(fake.faults.outage)
    expect_banner(page, "Stale")
    assert page.title().startswith("STALE")
    expect(page.locator(".banner")).to_contain_text(re.compile(r"prod/\w+ is stale"))
    expect(shop_tile(page).locator(".flag")).to_have_text("stale")
    background.call(shop.fail_hook, "web/0")
    background.call(outage.clear)
    expect_live(page)
    expect(shop_tile(page)).to_contain_text("Failing")


def test_data_that_is_stale_for_too_long_is_also_not_ready(page, background, fake, shop, serve):
    page.goto(serve(top='max_staleness = "100ms"').url)
    expect_live(page)
    background.call(fake.faults.outage)
    expect_banner(page, "Not ready, stale")


def test_a_model_that_cannot_be_read_is_unknown_and_alone_in_that(page, background, fake, shop, serve):
    fault = background.call(fake.faults.fail, "FullStatus", "the database is busy", model=shop)
    page.goto(serve(source='mode = "poll"').url)
    expect_banner(page, "Incomplete")
    expect(page.locator(".tile.unknown")).to_contain_text("the database is busy")
    expect(page.locator(".tile.green:not(.doubted)")).to_contain_text("controller")
    shop_tile(page).click()
    expect(page.locator("main")).to_contain_text("It may exist")
    page.get_by_role("link", name="See feeds").click()
    expect(page.locator("tbody tr").first).to_contain_text("the database is busy")
    background.call(fault.clear)
    expect_live(page)


def test_a_restarted_daemon_is_resynced_with_what_happened_meanwhile(page, background, shop, serve):
    background.call(shop.update, "application", "web", config={"password": "unchanged"})
    options = {"source": 'status_interval = "off"'}
    daemon = serve(**options)
    page.goto(daemon.url)
    expect_live(page)
    daemon.kill()
    expect_banner(page, "Disconnected")
    expect(shop_tile(page).locator(".flag")).to_have_text("stale")
    background.call(shop.remove, "unit", "web/1")
    background.call(shop.fail_hook, "web/0")
    serve(listen=daemon.url.removeprefix("http://"), **options)
    expect_live(page)
    expect(shop_tile(page)).to_contain_text("Failing")
    expect(shop_tile(page)).to_contain_text("1 unit ")
    changes = page.locator(".changes li", has_text="found on resync")
    expect(changes).to_have_count(3)  # the application's status follows that of its units
    of_units = changes.filter(has_text="web/")
    expect(of_units.get_by_role("link")).to_have_text(["web/1", "web/0"])
    expect(of_units.first).to_contain_text("removed")


def test_a_silent_connection_is_found_by_its_missed_heartbeats(page, shop, serve):
    daemon = serve()
    page.clock.install()
    page.goto(daemon.url)
    expect_live(page)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.run_for(8000)
        expect(page.locator(".banner")).to_contain_text("heartbeats have stopped")
        expect_banner(page, "Disconnected")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect_live(page)


def test_behind_a_path_prefix_a_broken_stream_resumes_where_it_was(page, background, shop, serve):
    daemon = serve(source='status_interval = "off"')
    proxy = Proxy(background, daemon.url)
    page.goto(proxy.url + "/#/changes")
    expect_live(page)
    background.call(shop.set_status, "web/0", "active", "one")
    messages = page.locator(".changes li", has_text="web/0").locator("ins")
    expect(messages).to_have_text(["one"])
    proxy.close()
    expect_banner(page, "Disconnected")
    for message in ("two", "three"):
        background.call(shop.set_status, "web/0", "active", message)
        daemon.wait_until(
            lambda text=message: daemon.entities("unit", where=f"workload_status.message={text}")["total"]
        )
    proxy.is_open = True
    expect_live(page)
    expect(messages).to_have_text(["three", "two", "one"])  # a snapshot would have skipped "two"


def test_half_a_snapshot_is_neither_shown_nor_resumed(page, background, fake, serve):
    background.call(generate_fleet, fake, models=2, units=2000)
    daemon = serve()
    daemon.wait_ready()
    proxy = Proxy(background, daemon.url)
    proxy.cut_after = 1_000_000
    page.goto(proxy.url + "/#/browse?kind=unit")
    expect_banner(page, "Disconnected")
    expect(page.locator("main")).to_have_text("No data yet.")
    proxy.is_open = True
    expect(page.locator(".pager")).to_contain_text("of 2,000")


def test_a_token_is_asked_for_kept_out_of_addresses_and_can_be_revoked(page, shop, serve, tmp_path):
    token = "correct-horse-battery-staple"
    (tmp_path / "tokens").write_text(token)
    daemon = serve(top='token_file = "tokens"')
    requested = []
    page.on("request", lambda request: requested.append(request.url))

    def enter(text):
        page.get_by_label("Token", exact=True).fill(text)
        page.keyboard.press("Enter")

    page.goto(daemon.url + "/#/browse?scope=shop")
    for wrong, complaint in (("wrong", "does not accept"), ("“quoted”", "only ASCII")):
        enter(wrong)
        expect(page.locator(".problem")).to_contain_text(complaint)
    enter(f" {token} ")
    expect(page.locator("h1")).to_have_text("admin/shop")
    page.reload()
    expect(page.locator("h1")).to_have_text("admin/shop")
    page.get_by_role("button", name="Forget token").click()
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0
    enter(token)
    expect_live(page)

    (tmp_path / "tokens").write_text("another-token-altogether")
    expect(page.locator(".problem")).to_contain_text("does not accept")
    assert "shop" not in page.content()
    assert not [url for url in (*requested, page.url) if token in url]


def test_only_the_files_of_the_page_are_served(serve):
    url = serve().url
    assert fetch(url, "/page/main.js").headers.get_content_type() == "text/javascript"
    assert [fetch(url, f"/page/{name}").status for name in ("absent.js", "..%2F_page.py", "..")] == [404] * 3
