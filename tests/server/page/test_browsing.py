"""Finding things in the page."""

import re

import attrs
from playwright.sync_api import expect

import cachewatch
from cachewatch.server import open_server
from cachewatch.store import SQLiteStore
from cachewatch.testing import generate_fleet
from tests.support.daemon import Daemon
from tests.support.data import capture

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;"


def link(page, name, section=None):
    area = page.get_by_role("region", name=section, exact=True) if section else page
    return area.get_by_role("link", name=name, exact=True).first


def tile_colours(page):
    tiles = page.locator(".tile").evaluate_all("all => all.map(a => [a.querySelector('h3').textContent, a.className])")
    return {name: re.search("red|yellow|green|unknown", classes)[0] for name, classes in tiles}


def test_the_demo_leads_from_a_red_tile_to_its_failing_unit_and_back(page):
    with Daemon("--demo") as daemon:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(daemon.url)
        page.locator(".tile", has_text="shop").filter(has_text="Failing").first.click()
        link(page, "checkout/1", "Needs attention").click()
        expect(page.locator(".message")).to_have_text('hook failed: "database-relation-changed"')
        page.reload()
        expect(page.locator("h1")).to_have_text("checkout/1")
        link(page, "checkout", "Application").click()
        link(page, "checkout/0", "Units").click()
        page.get_by_role("region", name="Machine").get_by_role("link").click()
        expect(page.locator("h1")).to_have_text(re.compile(r"machine \d"))
        expect(link(page, "checkout/0", "Units")).to_be_visible()
        for title in ("checkout/0", "checkout", "checkout/1", "admin/shop", "Overview"):
            page.go_back()
            expect(page.locator("h1")).to_have_text(title)
        page.locator(".tile", has_text="job-history").click()
        expect(page.locator("thead")).to_contain_text("SubjectAction")
        assert all(url.startswith(daemon.url) for url in requested)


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


def test_a_replica_shows_captured_models_in_the_colours_of_the_summaries(page):
    patterns = {"fullstatus": "dashboard-*", "status": "k8s-*.json"}
    files = [file for folder, pattern in patterns.items() for file in capture(folder).glob(pattern)]
    with Daemon(*(f"--file={file}" for file in files)) as daemon:
        daemon.wait_ready()
        with Daemon("--upstream", daemon.url) as replica:
            replica.wait_ready()
            page.goto(replica.url)
            summaries = daemon.get("/v1/summaries").json()["items"]
            expect(page.locator(".tile")).to_have_count(len(summaries))
            colours = {name.partition(":")[0]: colour for name, colour in tile_colours(page).items()}
            assert colours == {each["source"]: each["status"] for each in summaries}
            assert set(colours.values()) >= {"red", "green"}
            for each in summaries:
                page.goto(f"{replica.url}/#/browse?source={each['source']}&scope={each['uuid']}")
                expect(page.locator(".trail")).to_contain_text(each["source"])


def test_changes_name_their_fields_and_never_a_secret(page, background, fake, shop, serve):
    background.call(shop.update, "application", "web", config={"password": "first-secret"})
    daemon = serve()
    page.goto(daemon.url + "/#/changes")
    expect(page.locator("#session")).to_have_text("Live")
    background.call(shop.set_status, "web/0", "blocked", "no database")
    expect(
        page.locator(".changes li", has_text="web/0").locator(".difference").filter(has_text="workload_status")
    ).to_have_text(["workload_status.current: active → blocked", "workload_status.message: empty → no database"])
    background.call(shop.update, "application", "web", config={"password": "second-secret"})
    expect(page.locator(".difference", has_text="password")).to_contain_text("<redacted, changed>")
    assert "-secret" not in page.content()

    page.get_by_role("button", name="Pause").click()
    background.call(shop.remove, "unit", "web/1")
    daemon.wait_until(lambda: daemon.get("/v1/entities/unit?name=web/1").json()["total"] == 0)
    background.call(fake.faults.outage)
    expect(page.locator(".banner")).to_contain_text("Stale")  # so the removal has arrived
    removal = page.locator(".changes li", has_text="web/1").filter(has_text="removed")
    expect(removal).to_have_count(0)
    page.get_by_role("button", name="Resume").click()
    expect(removal).to_have_count(1)


def test_the_keyboard_searches_and_keeps_its_place_through_changes(page, background, shop, serve):
    background.call(shop.set_status, "web/1", "blocked", "Needs a Database")
    page.goto(serve().url)
    expect(page.locator(".tile")).to_have_count(2)
    page.keyboard.press("/")
    page.keyboard.type("shop unit DATABASE")
    page.keyboard.press("Enter")
    expect(page.locator("td.name")).to_have_text(["web/1"])
    background.call(shop.set_status, "web/0", "error", "database lost")
    expect(page.locator("td.name")).to_have_text(["web/0", "web/1"])
    background.call(shop.set_status, "web/1", "error", "database lost")
    background.call(shop.set_status, "web/0", "waiting", "for the database")
    expect(page.locator("td.name")).to_have_text(["web/1", "web/0"])
    expect(link(page, "web/1")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("web/1")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("shop unit DATABASE")
    page.go_back()
    expect(page.locator("h1")).to_have_text("Overview")


def test_a_large_fleet_is_drawn_a_page_at_a_time(page, background, fake, serve):
    background.call(generate_fleet, fake, models=200, units=3000)
    page.goto(serve().url)
    expect(page.locator(".pager")).to_contain_text("1 to 24 of 201")
    for fragment, text in [
        ("?page=999", "193 to 201 of 201"),
        ("browse?kind=units&page=x", "1 to 50 of 3,000"),
        ("search?q=unit&page=2", "51 to 100 of"),
    ]:
        page.evaluate("fragment => location.hash = `#/${fragment}`", fragment)
        expect(page.locator(".pager")).to_contain_text(text)
        assert page.locator("*").count() < 1500
    link(page, "Next").click()
    expect(page.locator(".pager")).to_contain_text("101 to 150 of")


def test_a_link_may_name_a_model_and_a_wrong_one_says_so(page, background, shop, serve):
    url = serve().url
    for fragment, text in [
        ("browse?scope=shop", "Applications"),
        ("browse?scope=nowhere", "The cache does not hold this"),
        ("constructor?%E0%A4%A", "No such view"),
        ("entity", "The cache does not hold this"),
        ("entity?scope=shop&kind=unit&name=web/2", "web/2The cache does not hold this"),
    ]:
        page.goto(f"{url}/#/{fragment}")
        expect(page.locator("main")).to_contain_text(text)
    background.call(shop.add_unit, "web")
    expect(page.locator(".title .status")).to_have_text("active")


def test_upstream_text_stays_text_and_fits_a_narrow_screen(page, background, fake, serve):
    def build():
        model = fake.add_model(MARKUP)
        model.add_application("__proto__", units=1, workload_version=MARKUP)
        model.add_unit("__proto__", status="error", message=f"{MARKUP} \x1b[2J \u202egnp.exe é😀 " + "x" * 100_000)

    background.call(build)
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(serve().url)
    for target in (page.locator(".tile.red"), link(page, "__proto__/1"), link(page, "__proto__", "Application")):
        expect(page.locator("main")).to_contain_text(rf"{MARKUP} \u001b[2J \u202egnp.exe é😀")
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        target.click()
    expect(page.locator("h1")).to_have_text("__proto__")


def test_the_browser_is_told_to_refuse_markup_and_inline_scripts(browser, serve):
    tab = browser.new_page()
    policy = tab.goto(serve().url).headers["content-security-policy"]
    attempt = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.name } }"
    assert tab.evaluate(attempt) == "TypeError"
    assert policy.startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in policy
    tab.close()


@attrs.frozen
class Reading:
    value: object


def test_any_other_kind_can_be_browsed(page, background, tmp_path):
    store = background.enter(SQLiteStore(tmp_path / "store.db"))
    odd = cachewatch.PushSource("odd", [cachewatch.Kind("reading", Reading)])
    cache = background.enter(cachewatch.open_cache(store.source(["backup"]), odd))
    name = "a/b?c=d&e#f%20 +é"
    background.run(odd.snapshot, [cachewatch.Put("reading", name, Reading(2**63 - 1), "s p&ce")])
    record = background.run(lambda: store.create("backup", "nightly", spec={"disk": "sda"}, status={"state": "queued"}))
    page.goto(background.enter(open_server(cache, listen="127.0.0.1:0")).url)

    page.locator(".tile", has_text="reading").click()
    link(page, name).click()
    expect(page.locator("dd")).to_have_text([str(2**63 - 1)])
    link(page, "Overview").click()
    page.locator(".tile", has_text="backup").click()
    expect(page.locator("td")).to_contain_text(["nightly", "queued", "disk=sda"])
    background.run(lambda: store.update(record, status={"state": "failed", "error": "disk full"}))
    page.go_back()
    expect(page.locator(".tile.red")).to_contain_text("nightly disk full")


@attrs.frozen
class Task:
    state: str


def test_an_entity_is_not_green_while_it_cannot_be_decoded(page, background):
    source = cachewatch.PushSource("work", [cachewatch.Kind("task", Task)])
    cache = background.enter(cachewatch.open_cache(source))
    done = cachewatch.Put("task", "a", Task("done"))
    background.run(source.snapshot, [done])
    page.goto(background.enter(open_server(cache, listen="127.0.0.1:0")).url + "/#/browse?kind=task")
    expect(page.locator("td .status.green")).to_have_text("done")
    background.run(source.push, [cachewatch.Bad("garbled", "task", "a", "")])
    expect(page.locator("td .status.unknown")).to_have_text("unreadable")
    background.run(source.push, [done])
    expect(page.locator("td .status.green")).to_have_text("done")


def test_a_tile_names_a_failed_job_by_its_action_and_subject(page, background, tmp_path):
    store = background.enter(SQLiteStore(tmp_path / "store.db"))
    facts = {"action": "backup", "subject": "db/0", "state": "failed", "message": "disk full"}
    background.run(lambda: store.create("job-history", "db-0-backup.a06c0748", spec=facts))
    cache = background.enter(cachewatch.open_cache(store.source(["job-history"])))
    page.goto(background.enter(open_server(cache, listen="127.0.0.1:0")).url)
    expect(page.locator(".tile.red")).to_contain_text("backup for db/0 disk full")


def test_an_application_has_the_message_of_the_first_of_its_equal_units(page, background, shop, serve):
    for unit in ("web/1", "web/0"):  # a snapshot is in order of modification
        background.call(shop.set_status, unit, "active", f"said by {unit}")
    page.goto(serve().url + "/#/browse?scope=shop&kind=application")
    expect(page.locator("tbody")).to_contain_text("said by web/0")


def test_kubernetes_objects_are_found_by_kind_namespace_and_owner(page, kube_lab, kube_namespace, tmp_path):
    base = f"/api/v1/namespaces/{kube_namespace}"
    spec, labels = {"containers": [{"name": "web", "image": "web:1"}]}, {"app": "web"}
    template = {"metadata": {"labels": labels}, "spec": spec}
    owner = kube_lab.create(
        f"/apis/apps/v1/namespaces/{kube_namespace}/replicasets",
        {"metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": labels}, "template": template}},
    )
    reference = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": owner["metadata"]["uid"]}
    metadata = {"name": "web-1", "labels": labels, "annotations": {"note": MARKUP}, "ownerReferences": [reference]}
    kube_lab.create(f"{base}/pods", {"metadata": metadata, "spec": spec})
    kube_lab.create(f"{base}/secrets", {"metadata": {"name": "login"}, "stringData": {"password": "hunter2"}})
    (tmp_path / "config.toml").write_text(f"""
        [sources.cluster]
        type = "kubernetes"
        kubeconfig = "{kube_lab.kubeconfig}"
        namespaces = ["{kube_namespace}"]
        resources = ["pods", "replicasets", "secrets"]
    """)
    with Daemon(tmp_path / "config.toml") as daemon:
        page.goto(daemon.url)
        expect(page.locator(".tile.busy")).to_contain_text("pods")
        waiting = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 5m"}}
        container = {
            "name": "web",
            "image": "web:1",
            "imageID": "",
            "ready": False,
            "restartCount": 7,
            "state": waiting,
        }
        kube_lab.patch(f"{base}/pods/web-1/status", {"status": {"phase": "Running", "containerStatuses": [container]}})
        expect(page.locator(".tile.red")).to_contain_text("web-1 back-off 5m")
        link(page, "Namespaces").click()
        page.locator(".tile.red", has_text=kube_namespace).click()
        expect(page.get_by_role("region", name="pods").locator("tbody")).to_contain_text("CrashLoopBackOff0/17")
        link(page, "web").click()
        link(page, "web-1", "Owns").click()
        expect(page.locator(".fields div", has_text="annotations.note").locator("dd")).to_have_text(MARKUP)
        expect(link(page, "web", "Owners")).to_be_visible()
        kube_lab.delete(f"{base}/pods/web-1")
        expect(page.locator("main")).to_contain_text("The cache does not hold this")
        page.get_by_role("searchbox").fill("secret login")
        link(page, "login").click()
        expect(page.locator(".fields div", has_text="data.password").locator("dd")).to_have_text("<redacted>")
