"""The page never passes old or partial data for the present state, and finds its way back."""

import re
import signal

import trio
from playwright.sync_api import expect

from cachewatch import Put
from cachewatch.testing import ScriptedSource
from tests.support.browser import TASK, Proxy, Task, expect_live
from tests.support.daemon import fetch


def expect_banner(page, title):
    expect(page.locator(".banner strong")).to_have_text(title)
    expect(page.locator(".banner")).to_be_in_viewport()


def shop_tile(page):
    return page.locator(".tile", has_text="shop")


def test_an_outage_goes_from_not_ready_to_live_to_stale_and_back(page, background, fake, shop, follow):
    outage = background.call(fake.faults.outage)
    page.goto(follow())
    expect_banner(page, "Not ready")
    expect(page.locator(".banner")).to_contain_text("prod/controller is starting")
    expect(page.get_by_role("region", name="Feeds")).to_contain_text("starting")
    background.call(outage.clear)
    expect_live(page)

    outage = background.call(fake.faults.outage)
    expect_banner(page, "Stale")
    assert page.title().startswith("STALE")
    expect(page.locator(".banner")).to_contain_text(re.compile(r"prod/\w+ is stale"))
    expect(page.locator(".banner")).to_contain_text(re.compile(r"Showing data from \d\d:.*, \d+s ago"))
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
    page.get_by_role("link", name="See feeds").click()
    expect(page.locator("tbody tr").first).to_contain_text("the database is busy")
    background.call(fault.clear)
    expect_live(page)


def test_half_a_snapshot_stays_hidden(page, background, embed):
    sent, go_on = trio.Event(), trio.Event()

    class Halting(ScriptedSource):
        async def watch(self, sink):
            await sink.begin_snapshot()
            await sink.send([Put("task", "early", Task("failed"), "team")])
            sent.set()
            await go_on.wait()
            await sink.end_snapshot()
            await trio.sleep_forever()

    url = embed(Halting("work", [TASK], required=False), ScriptedSource("other", [TASK]))
    background.run(sent.wait)
    for fragment, text in [
        ("", "remembers changes"),
        ("browse?source=work", "incomplete"),
        ("browse?source=work&kind=task", "incomplete"),
        ("browse?source=work&scope=team", "It may exist"),
        ("search?q=earl", "There may be other matches"),
        ("changes?all=1", "No change was seen"),
        ("timeline?scope=team", "No unit or Pod is known"),
    ]:
        page.goto("about:blank")
        page.goto(f"{url}/#/{fragment}")
        expect(page.locator("main")).to_contain_text(re.compile(text))
        assert not re.search("early|1 entity|Nothing here", page.locator("main").inner_text()), fragment
        assert not page.locator("main .mark.red").count(), fragment
    page.goto(f"{url}/#/entity?source=work&kind=task&scope=team&name=early")
    expect(page.locator("main")).to_contain_text("It may exist")
    background.call(go_on.set)
    expect(page.locator(".title .status")).to_have_text("failed")


def test_a_restarted_daemon_is_found_again(page, background, shop, serve):
    background.call(shop.update, "application", "web", config={"password": "unchanged"})
    options = {"source": 'status_interval = "off"'}
    daemon = serve(**options)
    page.goto(daemon.url)
    expect_live(page)
    daemon.kill()
    expect_banner(page, "Disconnected")
    expect(page.locator(".banner")).to_contain_text(re.compile(r"Showing data from .*s ago"))
    background.call(shop.remove, "unit", "web/1")
    background.call(shop.fail_hook, "web/0")
    serve(listen=daemon.url.removeprefix("http://"), **options)
    expect_live(page)
    expect(shop_tile(page)).to_contain_text("Failing")
    expect(shop_tile(page)).to_contain_text("1 unit ")


def test_a_daemon_that_hangs_is_noticed(page, shop, serve):
    daemon = serve()
    page.clock.install()
    page.goto(daemon.url)
    expect_live(page)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.run_for(10_000)
        expect(page.locator(".banner")).to_contain_text("has not answered")
        expect_banner(page, "Disconnected")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect_live(page)


def test_behind_a_path_prefix_it_goes_on_after_a_break(page, background, shop, follow):
    proxy = Proxy(background, follow())
    page.goto(proxy.url + "/")
    expect_live(page)
    proxy.close()
    expect_banner(page, "Disconnected")
    background.call(shop.fail_hook, "web/0")
    proxy.is_open = True
    expect_live(page)
    expect(shop_tile(page)).to_contain_text("Failing")


def test_a_token_is_asked_for_kept_out_of_addresses_and_can_be_revoked(page, shop, serve, tmp_path):
    token = "correct-horse-battery-staple"
    (tmp_path / "tokens").write_text(token)
    daemon = serve(top='token_file = "tokens"')
    requested = []
    page.on("request", lambda request: requested.append(request.url))

    def enter(text):
        page.get_by_label("Token", exact=True).fill(text)
        page.keyboard.press("Enter")

    page.goto(daemon.url + "/#/feeds")
    for wrong, complaint in (("wrong", "does not accept"), ("“quoted”", "only ASCII")):
        enter(wrong)
        expect(page.locator(".problem")).to_contain_text(complaint)
    enter(f" {token} ")
    expect(page.locator("h1")).to_have_text("Feeds")
    page.reload()
    expect(page.locator("h1")).to_have_text("Feeds")
    page.get_by_role("button", name="Forget token").click()
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0
    enter(token)
    expect_live(page)

    (tmp_path / "tokens").write_text("another-token-altogether")
    expect(page.locator(".problem")).to_contain_text("does not accept")
    assert "prod" not in page.content()
    assert not [url for url in (*requested, page.url) if token in url]


def test_the_token_form_says_that_the_daemon_hangs(page, serve, tmp_path):
    (tmp_path / "tokens").write_text(token := "correct-horse-battery-staple")
    daemon = serve(top='token_file = "tokens"')
    assert daemon.get("/page/api/overview").status == 401
    page.clock.install()
    page.goto(daemon.url)
    page.get_by_label("Token", exact=True).fill(token)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_have_text("Checking…")
        page.clock.run_for(8000)
        expect(page.locator("#problem")).to_contain_text("has not answered")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect_live(page)


def test_a_view_whose_answer_is_late_does_not_pass_for_live(page, demo):
    page.clock.install()
    page.goto(demo.url)
    expect_live(page)
    held = []
    page.route("**/page/api/overview", lambda route: held.append(route))
    with page.expect_request("**/page/api/overview"):
        page.clock.run_for(2000)
    page.clock.set_system_time(page.evaluate("Date.now() / 1000 + 20"))
    expect_banner(page, "Behind")
    page.unroute("**/page/api/overview")
    expect_live(page)


def test_nothing_is_live_while_the_daemon_cannot_tell_how_its_feeds_are(page, embed, monkeypatch):
    monkeypatch.setattr("cachewatch.server.views._feeds._trouble", lambda look: 1 / 0)
    page.goto(embed(ScriptedSource("work", [TASK])))
    expect(page.locator("#session .status")).to_have_text("Unsure")
    monkeypatch.undo()
    expect_live(page)


def test_only_the_files_of_the_page_are_served(demo):
    url = demo.url
    assert fetch(url, "/page/app.js").headers.get_content_type() == "text/javascript"
    assert [fetch(url, f"/page/{name}").status for name in ("absent.js", "..%2F_page.py", "..")] == [404] * 3
