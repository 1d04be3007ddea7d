"""The tables of scopes and kinds, and the view of one entity."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

import cachewatch
from cachewatch.server import open_server
from cachewatch.testing import generate_fleet
from tests.support.browser import MARKUP, TASK, Background, Task, link, region, saved, thing, view
from tests.support.daemon import Daemon


def names(area):
    return area.locator("td.name > a")


def row(area, name):
    return area.locator("tr").filter(has=area.page.locator(f'td.name > a:text-is("{name}")'))


def expect_cells(area, name, **cells):
    for heading, text in cells.items():
        expect(row(area, name).locator(f'[data-label="{heading.replace("_", " ")}"]')).to_have_text(text)


def test_the_demo_leads_from_a_red_tile_to_its_failing_unit_and_back_at_a_past_moment(page, demo):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{demo.url}/#/?at={demo.in_incident()}")
    page.locator(".tile.red", has_text="admin/shop").click()
    attention = region(page, "Needs attention")
    unit = attention.locator("tr", has_text="checkout/").first
    expect(unit.locator('[data-label="When"]')).to_have_text(re.compile(r"^\d+[sm] ago"))
    name = names(unit).text_content()
    link(page, name, "Needs attention").click()
    expect(page.locator(".message")).to_contain_text("hook failed")
    page.reload()
    link(page, "checkout", "Application").click()
    link(page, name, "Units").click()
    names(region(page, "Machine")).click()
    expect(page.locator("h1")).to_have_text(re.compile(r"machine \d"))
    expect(row(region(page, "Units"), name).locator(".status.red")).to_be_visible()
    expect(page.locator(".banner.past")).to_be_visible()
    for title in (name, "checkout", name, "admin/shop", "Overview"):
        page.go_back()
        expect(page.locator("h1")).to_have_text(title)
    assert all(url.startswith(demo.url) for url in requested)


def test_a_model_shows_what_juju_status_does_and_each_entity_leads_to_its_ties(page, background, shop, follow):
    application = "a-rather-long-name-for-an-application-of-the-payments-team"

    def build():
        shop.set_agent_status("web/1", "failed", "resolver loop error")
        shop.update("unit", "web/0", life="dying")
        shop.add_application("agent", subordinate=True)
        shop.add_unit("agent", principal="web/0", message="said first")
        shop.add_unit("agent", principal="web/1", message="said second")
        shop.add_application(application, units=1)
        shop.set_status(shop.add_machine(host="0"), "provisioning error", "no space left")
        shop.set_status("1", "running", "Deployed in rack 7")
        shop.add("remote-application", "database")
        shop.add_relation("web:db", "database:db")
        shop.add("offer", "site", application_name="web")

    background.call(build)
    page.goto(follow() + "/#/browse?scope=shop")
    expect_cells(region(page, "Needs attention"), "web/1", Status="failed", Message="resolver loop error")
    units, machines = region(page, "Units"), region(page, "Machines and containers")
    expect(names(units)).to_have_text(["web/1", "agent/1", f"{application}/0", "web/0", "agent/0"])
    expect(units.locator(".nested + a")).to_have_text(["agent/1", "agent/0"])
    expect(row(units, "web/1").locator(".status.red")).to_have_text("failed")
    expect(row(units, "web/0")).to_contain_text("dying")
    assert link(page, f"{application}/0").evaluate("a => a.scrollWidth <= a.clientWidth && a.offsetHeight < 30")
    expect_cells(region(page, "Applications"), "web", Units_active="1 of 2")
    expect_cells(region(page, "Applications"), "agent", Message="said first")
    expect(names(machines)).to_have_text(["0", "0/lxd/0", "1", "2"])
    expect_cells(machines, "0/lxd/0", Message="no space left")
    expect_cells(machines, "1", Message="Deployed in rack 7")

    row(units, "web/0").get_by_role("link", name="0", exact=True).click()
    for title, name in [
        ("Containers", "0/lxd/0"),
        ("Host", "0"),
        ("Units", "agent/0"),
        ("Principal", "web/0"),
        ("Subordinates", "agent/0"),
        ("Principal", "web/0"),
        ("Relations", "web:db database:db"),
        ("Applications", "database"),
        ("Relations", "web:db database:db"),
        ("Applications", "web"),
        ("Offers", "site"),
        ("Application", "web"),
    ]:
        link(page, name, title).click()
        expect(page.locator("h1")).to_have_text(re.compile(f"^(machine )?{name}$"))
    expect(names(region(page, "Units"))).to_have_text(["web/1", "web/0"])


def test_an_address_may_be_ambiguous_wrong_or_out_of_date(page, background, fake, shop, serve, tmp_path):
    other = background.call(fake.add_model, "shop", owner="bob")
    background.call(other.add_application, "web", units=2)
    url = serve(top='state_dir = "state"\n[history]').url
    for fragment, text in [
        ("browse?scope=nowhere", "The cache does not hold this"),
        ("browse?kind=unti", 'Unknown kind "unti"'),
        ("browse", "names nothing"),
        ("entity", "needs a kind and a name"),
        ("entity?scope=admin/shop&kind=Unit&name=web/2", "web/2The cache does not hold this"),
    ]:
        page.goto(f"{url}/#/{fragment}")
        expect(page.locator("main")).to_contain_text(text)
    background.call(shop.add_unit, "web", message="just arrived")
    expect(page.locator(".title .status")).to_have_text("active")
    background.call(shop.remove, "unit", "web/2")
    expect(page.locator("main")).to_contain_text("It was removed at")
    link(page, "See it as it last was").click()
    expect(page.locator(".message")).to_have_text("just arrived")
    expect(page.locator(".banner.past")).to_be_visible()

    page.goto(f"{url}/#/entity?scope=shop&kind=unit&name=web/1")
    names(page.locator("tr", has_text="bob/shop")).click()
    expect(page.locator(".trail")).to_contain_text("bob/shop")
    page.goto(f"{url}/#/browse?scope=shop&kind=unit")
    expect(page.locator(".tile")).to_have_count(2)
    page.locator(".tile", has_text="bob/shop").click()
    expect(page.locator("h1")).to_have_text("bob/shop")
    expect(names(page)).to_have_text(["web/0", "web/1"])

    background.call(fake.remove_model, other)
    page.goto(f"{url}/#/entity?scope=bob/shop&kind=unit&name=web/1")
    link(page, "See it as it last was").click()
    expect(page.locator(".title .status")).to_have_text("active")


def test_long_lists_are_paged_and_filtered_by_the_daemon(page, background, fake, shop, serve):
    def build():
        generate_fleet(fake, models=3, units=300)
        for _ in range(20):
            shop.add_unit("web", status="error")

    background.call(build)
    daemon = serve()
    page.goto(daemon.url + "/#/browse?scope=shop")
    link(page, "15 of 22: show all", "Units").click()
    expect(names(page)).to_have_count(22)
    expect(page.locator("h1")).to_be_in_viewport()
    page.go_back()
    link(page, "15 of 21: show all", "Needs attention").click()
    expect(names(page)).to_have_text(["web", *(f"web/{number}" for number in range(2, 22))])
    page.goto(daemon.url + "/#/browse?kind=units&page=x")
    expect(page.locator(".pager")).to_contain_text("1 to 50 of 322")
    link(page, "Next").click()
    expect(page.locator(".pager")).to_contain_text("51 to 100 of 322")
    page.locator(".chips a", has_text="Failing").click()
    expect(page.locator("td .status:not(.red)")).to_have_count(0)

    def listed(**place):
        pages = (
            daemon.get("/page/api/browse", kind="unit", page=n, **place).json()["data"]["list"] for n in range(1, 8)
        )
        items = [item for each in {each["page"]: each for each in pages}.values() for item in each["items"]]
        return sorted((item["scope"], item["name"], item["level"]) for item in items)

    held = daemon.get("/v1/entities/unit?rows=true").json()["items"]
    every = sorted((each["scope"], each["name"], each["row"]["level"]) for each in held)
    assert listed() == every
    assert listed(show="green") == [each for each in every if each[2] == "green"]
    for scope in {each[0] for each in every}:
        assert listed(scope=scope) == [each for each in every if each[0] == scope]


def test_upstream_text_stays_text_and_fits_a_narrow_screen(page, background, fake, follow):
    def build():
        model = fake.add_model(MARKUP)
        model.add_application("__proto__", units=1, workload_version=MARKUP)
        model.add_unit("__proto__", status="error", message=f"{MARKUP} \x1b[2J \u202egnp.exe é😀 " + "x" * 100_000)

    background.call(build)
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(follow())
    for target in (page.locator(".tile.red"), link(page, "__proto__/1"), link(page, "__proto__", "Application")):
        expect(target).to_be_visible()
        expect(page.locator("main")).to_contain_text(rf"{MARKUP} \u001b[2J \u202egnp.exe é😀")
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        assert page.locator(".scrolls").evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")
        target.click()
    expect(page.locator("h1")).to_have_text("__proto__")


def test_any_other_kind_can_be_browsed_and_its_fields_are_bounded(page, background, embed):
    source = cachewatch.PushSource("odd", [TASK])
    url, name = embed(source), "a/b?c=d&e#f%20 +é"
    detail = {"big": 2**63 - 1, "long": "x" * 5000 + "end", "none": None, "many": list(range(300))}
    background.run(source.snapshot, [cachewatch.Put("task", name, Task("done", detail), "s p&ce")])
    page.goto(f"{url}/#/browse?source=odd")
    page.locator(".tile", has_text="s p&ce").click()
    link(page, name).click()
    fields = region(page, "Fields")
    expect(fields.locator("dl > div", has_text="detail.big").locator("dd")).to_have_text(str(2**63 - 1))
    expect(fields.locator(".pager")).to_contain_text("1 to 200 of 303")
    link(page, "… 3,003 more characters").click()
    expect(fields).to_contain_text("xend")
    link(page, "Show 1 empty").click()
    expect(fields).to_contain_text("detail.nonenull")


def test_an_entity_is_not_green_while_it_cannot_be_decoded(page, background, embed):
    source = cachewatch.PushSource("work", [TASK])
    url, done = embed(source), cachewatch.Put("task", "a", Task("done"))
    page.goto(url + "/#/entity?kind=task&name=a")
    expect(page.locator("main")).to_contain_text("It may exist")
    background.run(source.snapshot, [done])
    page.goto(url + "/#/browse?kind=task")
    expect(page.locator("td .status.green")).to_have_text("done")
    background.run(source.push, [cachewatch.Bad("garbled", "task", name, "") for name in "ab"])
    expect(page.locator("td .status.unknown")).to_have_text("unreadable")
    expect(page.locator(".notes")).to_contain_text("ask b could not be decoded")
    link(page, "a").click()
    expect(page.locator("main")).to_contain_text("its last value that could be read")
    background.run(source.push, [done])
    expect(page.locator(".title .status.green")).to_have_text("done")
    page.goto(url + "/#/entity?kind=task&name=b")
    expect(page.locator("main")).to_contain_text("It may exist. Task b could not be decoded")


def test_a_list_stays_in_order_as_names_come_and_go(background, embed):
    source = cachewatch.PushSource("work", [TASK])
    url = embed(source)
    background.run(source.snapshot, [cachewatch.Put("task", f"t{n}", Task("done")) for n in range(2500, 0, -2)])

    def first(asking):
        return [item["name"] for item in view(url, "browse", kind="task", asking=asking)["list"]["items"]]

    assert first(1) == [f"t{n}" for n in range(2, 102, 2)]
    new = [cachewatch.Put("task", "t9", Task("done")), cachewatch.Put("task", "t2000", Task("failed"))]
    background.run(source.push, [*new, cachewatch.Remove("task", "t4")])
    assert first(2)[:6] == ["t2000", "t2", "t6", "t8", "t9", "t10"]


def pod(name, phase, *, init=(), owner=None, **status):
    spec = {"nodeName": "one", "containers": [{"name": "web"}], "initContainers": list(init)}
    return thing("Pod", name, owner=owner, spec=spec, status={"phase": phase, **status})


def container(name, restarts=0, **state):
    is_up = "running" in state
    return {"name": name, "ready": is_up, "started": is_up, "restartCount": restarts, "state": state}


def event(name, minutes, count, /, **subject):
    seen = (datetime.now(UTC) - timedelta(minutes=minutes)).isoformat()
    return thing(
        "Event", name, type="Warning", reason="BackOff", lastTimestamp=seen, count=count, involvedObject=subject
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    ready, unready = ([{"type": "Ready", "status": word}] for word in ("True", "False"))
    quota = [{"type": "ReplicaFailure", "status": "True", "reason": "FailedCreate", "message": "exceeded quota"}]
    crashing = container("init", 9, waiting={"reason": "CrashLoopBackOff"})
    killed = container("web", terminated={"reason": "OOMKilled", "exitCode": 137})
    items = [
        pod(
            "sidecar",
            "Running",
            init=[{"name": "proxy", "restartPolicy": "Always"}],
            owner=("Deployment", "web"),
            conditions=ready,
            initContainerStatuses=[container("proxy", 14, running={})],
            containerStatuses=[container("web", running={})],
        ),
        pod("crashing", "Pending", init=[{"name": "init"}], initContainerStatuses=[crashing]),
        pod("killed", "Failed", owner=("ReplicaSet", "old"), containerStatuses=[killed]),
        pod("lost", "Unknown", reason="NodeLost", conditions=unready),
        thing(
            "Deployment", "web", group="apps/", spec={"replicas": 3}, status={"readyReplicas": 3, "conditions": quota}
        ),
        thing("Node", "one", namespace="", spec={"unschedulable": True}, status={"conditions": ready}),
        thing("Job", "backup", group="batch/", spec={}, status={"active": 1}),
        thing("Secret", "login", data={"password": "aHVudGVyMg=="}),
        event("a", 300, 3, kind="Pod", name="crashing", namespace="shop", uid="uid-crashing"),
        event("b", 30, 41, kind="Pod", name="crashing", namespace="shop", uid="uid-crashing"),
        event("of-a-namesake", 5, 1, kind="Pod", name="crashing", namespace="shop", uid="uid-earlier"),
        event("of-the-node", 5, 1, kind="Node", name="one", uid="one"),
    ]
    with Background() as background:
        cache = background.enter(cachewatch.open_cache(saved(tmp_path_factory.mktemp("cluster"), items)))
        background.run(cache.ready)
        yield background.enter(open_server(cache, listen="127.0.0.1:0")).url


def test_the_tiles_of_a_cluster_agree_with_kubectl(page, cluster):
    page.goto(cluster)
    expect(page.locator(".tile.red", has_text="pods").locator("li")).to_have_text(
        [
            re.compile("^crashing in shop Init:CrashLoopBackOff"),
            "killed in shop OOMKilled: web: OOMKilled",
            "and 1 more",
        ]
    )
    expect(page.locator(".tile.red", has_text="deployments")).to_contain_text("FailedCreate: exceeded quota")
    expect(page.locator(".tile.yellow", has_text="nodes")).to_contain_text("one Ready,SchedulingDisabled")
    expect(page.locator(".tile.busy")).to_contain_text("jobs")
    page.get_by_role("searchbox").fill("oomkilled")
    expect(names(page)).to_have_text(["killed"])


def test_a_namespace_agrees_with_kubectl(page, cluster):
    page.goto(f"{cluster}/#/")
    link(page, "Namespaces").click()
    region(page, "Namespaces").locator(".tile.red", has_text="shop").click()
    expect(page.locator(".title .status")).to_have_text("Failing")
    expect(page.locator("ul.notes")).to_have_count(0)
    pods = region(page, "pods")
    expect_cells(pods, "sidecar", Ready="2/2", Restarts="14")
    expect_cells(pods, "crashing", Status="Init:CrashLoopBackOff", Restarts="9")
    expect(pods.locator(".status.red")).to_have_text(["Init:CrashLoopBackOff", "OOMKilled", "NodeLost"])
    expect(region(page, "deployments.apps").locator(".status.red")).to_have_text("FailedCreate")
    expect_cells(region(page, "jobs.batch"), "backup", Status="Running")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".scrolls").evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")
    link(page, "one", "pods").click()
    expect(page.locator(".title .status.yellow")).to_have_text("Ready,SchedulingDisabled")
    expect(names(region(page, "Pods"))).to_have_text(["crashing", "killed", "lost", "sidecar"])
    expect(names(region(page, "Events"))).to_have_text(["of-the-node"])


def test_a_replica_has_the_same_tables_and_ties(demo, cluster):
    def ties(url, **place):
        found = view(url, "entity", **place)["ties"]
        return {tie["title"]: sorted(item["name"] for item in tie["items"]) for tie in found}

    for url, place, title in [
        (demo.url, {"scope": "shop", "kind": "unit", "name": "mysql/0"}, "Subordinates"),
        (cluster, {"scope": "shop", "kind": "pod", "name": "sidecar"}, "Owners"),
    ]:
        with Daemon("--upstream", url) as replica:
            replica.wait_ready()
            assert ties(replica.url, **place) == ties(url, **place)
            assert ties(url, **place)[title]
            summary = replica.get("/page/api/browse", scope="shop").json()["data"]
            assert any(item["name"] == place["name"] for each in summary["sections"] for item in each["items"])


def test_an_object_leads_to_its_owners_children_and_events(page, cluster):
    page.goto(f"{cluster}/#/entity?scope=shop&kind=pod&name=crashing")
    expect(names(region(page, "Events"))).to_have_text(["b", "a"])
    expect_cells(region(page, "Events"), "b", Count="41", Last_Seen=re.compile(r"3\dm"))
    link(page, "b", "Events").click()
    link(page, "crashing", "About").click()
    link(page, "one", "Node").click()
    link(page, "sidecar", "Pods").click()
    expect(link(page, "Timeline")).to_have_attribute("href", "#/timeline?source=k8s&scope=shop")
    link(page, "web", "Owners").click()
    expect(link(page, "Timeline")).to_have_attribute("href", "#/timeline?source=k8s&scope=shop&application=web")
    expect(names(region(page, "Owns"))).to_have_text(["sidecar"])
    page.goto(f"{cluster}/#/entity?kind=Pod&name=killed")
    expect(region(page, "Owners")).to_contain_text("ReplicaSet old is not in the cache")
    page.goto(f"{cluster}/#/entity?scope=shop&kind=secret&name=login")
    expect(page.locator(".fields div", has_text="data.password").locator("dd")).to_have_text("<redacted>")


def test_what_a_source_does_not_watch_is_not_called_absent(page, kube_lab, kube_namespace, tmp_path):
    spec = {"nodeName": "far", "containers": [{"name": "web", "image": "web:1"}]}
    pods = f"/api/v1/namespaces/{kube_namespace}/pods"
    kube_lab.create(pods, {"metadata": {"name": "web-1"}, "spec": spec})
    (tmp_path / "config.toml").write_text(f"""
        [sources.cluster]
        type = "kubernetes"
        kubeconfig = "{kube_lab.kubeconfig}"
        namespaces = ["{kube_namespace}"]
        resources = ["pods"]
    """)
    with Daemon(tmp_path / "config.toml") as daemon:
        for place, text in [
            (f"scope={kube_namespace}&kind=po&name=web-1", "far is not watched.*Not watched, so not shown: Events"),
            (f"scope={kube_namespace}&kind=pod&name=web-2", "The cache does not hold this"),
            ("scope=elsewhere&kind=pod&name=web-1", 'It may exist. "elsewhere" is not watched'),
            (f"scope={kube_namespace}&kind=secret&name=login", "It may exist. .*the cache has pods"),
        ]:
            page.goto(f"{daemon.url}/#/entity?{place}")
            expect(page.locator("main")).to_contain_text(re.compile(text))
