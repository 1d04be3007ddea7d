"""Changes, the timeline and past moments."""

import json
import re

import pytest
from playwright.sync_api import expect

from cachewatch import History, kubernetes
from cachewatch.testing import FakeKubernetes
from tests.support.browser import MARKUP, Proxy, expect_live, link, region, view
from tests.support.daemon import fetch
from tests.support.waiting import eventually

with_and_without_history = pytest.mark.parametrize("history", [False, True], ids=["log", "history"])


def pod(name, namespace="default", image="web:1", **metadata):
    spec = {"containers": [{"name": "web", "image": image}]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, **metadata},
        "spec": spec,
    }


def config_map(name, namespace="default", **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace}, "data": data}


def entries(page, text=None):
    return page.locator("ol.changes > li:not(.gap)", has_text=text)


@pytest.fixture
def cluster(background):
    return background.enter(FakeKubernetes())


@pytest.fixture
def watch(cluster, embed, tmp_path):
    """Serves some resources of the cluster, and gives the address once it is ready."""

    def start(*resources, history=False):
        source = kubernetes.Source("k8s", resources=resources, kubeconfig=cluster.kubeconfig)
        url = embed(source, state_dir=tmp_path, history=history or None)
        eventually(lambda: fetch(url, "/readyz").status == 200)
        return url

    return start


def test_after_an_incident_the_overview_leads_to_what_failed_when_and_what_changed_before(page, demo):
    page.goto(demo.url)
    recovered = page.get_by_role("region", name="Recent failures").locator(".incident", has_text="checkout/0")
    expect(recovered).to_contain_text(re.compile(r"recovered at .*, after 12m"))
    recovered.get_by_role("link", name="What happened").click()

    expect(page.locator("h1")).to_have_text("Timeline of admin/shop")
    incident = page.locator(".incident").first
    expect(incident).to_contain_text('hook failed: "database-relation-changed"')
    expect(incident).to_contain_text(re.compile(r"Changed just beforemysql(29|30)s earlier"))
    expect(incident).to_contain_text("config.max-connections: 500 → 5")
    expect(page.locator(".lane", has_text="checkout/0").locator(".stretch.red")).to_have_text("error")
    assert page.locator(".lane", has_text="checkout/0").locator(".hatched[title*='not running']").count()

    page.locator("a.diamond[aria-label*='max-connections']").first.click()
    expect(page.locator(".title")).to_contain_text("Newer changes are not listed")
    expect(entries(page).first).to_contain_text("500 → 5")
    page.go_back()

    incident.locator(".when").first.click()
    expect(page.locator(".banner.past")).to_contain_text("As it was on")
    assert re.search(r"at=\d{4}-[^&]+Z", page.url)
    shared = page.context.new_page()
    shared.goto(page.url)
    link(shared, "checkout/0", "Lanes").click()
    expect(shared.locator(".title .status")).to_have_text("error")
    link(shared, "Overview").click()
    expect(shared.locator(".tile.red", has_text="shop")).to_contain_text("checkout/0")


def test_each_cause_says_how_much_earlier_it_was(page, demo):
    page.goto(demo.url + "/#/timeline?scope=shop")
    later = page.locator(".incident", has_text="checkout/1").last
    expect(later.locator("li", has_text="5 → 400")).to_contain_text(re.compile(r"\d+m earlier"))
    leads = re.findall(r"(\d+)m earlier", later.inner_text())
    assert int(leads[1]) - int(leads[0]) in (11, 12, 13)


def test_a_stretch_shows_its_status_whole_or_not_at_all(page, demo):
    is_in_sight = """stretch => {
        const word = document.createRange();
        word.selectNodeContents(stretch);
        return word.getBoundingClientRect().top < stretch.getBoundingClientRect().bottom;
    }"""
    for width, fits in ((1280, True), (100, False)):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(demo.url + "/#/timeline?scope=shop")
        assert page.locator(".lane", has_text="checkout/0").locator(".stretch.red").evaluate(is_in_sight) == fits


def test_a_machine_is_named_with_its_kind_wherever_it_stands_among_others(page, background, shop, follow):
    url = follow()
    page.goto(url + "/#/timeline?scope=shop")
    expect_live(page)
    machine = background.call(shop.add_machine)
    background.call(shop.set_status, machine, "provisioning error", "no space left")
    name = f"machine {machine}"
    expect(link(page, name, "Lanes")).to_be_visible()
    link(page, name, "What failed").first.click()
    expect(page.locator("h1")).to_have_text(name)
    link(page, "All changes").click()
    expect(page.locator("h1")).to_have_text(f"Changes to {name}")
    page.goto(url + "/#/entity?scope=shop&kind=machine&name=99")
    expect(page.locator("h1")).to_have_text("machine 99")


def test_a_moment_is_typed_in_the_readers_zone_or_picked_by_keyboard_on_a_narrow_screen(browser, demo):
    page = browser.new_page(viewport={"width": 390, "height": 800}, timezone_id="Asia/Kolkata")
    page.goto(demo.url + "/#/timeline?scope=shop&application=checkout")
    expect(page.locator(".lane .label a")).to_have_text([re.compile("checkout/")] * 2)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    state = page.locator(".lane", has_text="checkout/0").locator(".label .mark")
    slider = page.get_by_role("slider", name="Moment")
    slider.focus()
    for key in ("Home", *["PageDown"] * 8):
        before = slider.get_attribute("aria-valuetext")
        page.keyboard.press(key)
        expect(slider).not_to_have_attribute("aria-valuetext", before)
        expect(slider).to_be_focused()
        if "red" in state.get_attribute("class"):
            break
    expect(state).to_have_class("mark red")

    recovery = re.search(r"recovered at .*?(\d\d:\d\d:\d\d)", page.locator(".incident", has_text="12m").inner_text())[1]
    for typed, shown in ((recovery, recovery), ("soon", "This is not the present")):
        page.get_by_label("Go to a time").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator(".banner.past")).to_contain_text(shown)
    expect(page.locator("h1")).to_have_text("That moment cannot be shown")
    link(page, "Back to now").click()
    expect_live(page)
    page.close()


def test_what_was_deleted_is_shown_as_it_last_was_and_a_resync_says_between(page, demo):
    page.goto(demo.url + "/#/changes?scope=analytics&kind=unit&name=kafka/1")
    expect(entries(page, "Rebalanced 12 partitions").last).to_contain_text(re.compile("happened between .* and "))
    expect(page.locator(".gap", has_text="(10m)")).to_contain_text("cachewatch was not running")
    page.goto(demo.url + "/#/timeline?scope=load-test&span=21600")
    expect(page.locator(".lane", has_text="locust/1")).to_contain_text("removed")
    page.goto(demo.url + "/#/changes?scope=load-test")
    entries(page, "removed").get_by_role("link", name="locust/1").click()
    expect(page.locator(".banner.past")).to_be_visible()
    expect(page.locator(".title .status")).to_have_text("active")


@with_and_without_history
def test_an_optional_source_that_is_down_after_a_restart_has_removed_nothing(
    page, background, fake, shop, serve, tmp_path, history
):
    (tmp_path / "deltas.jsonl").touch()
    options = {
        "top": '[history]\ndirectory = "history"' * history,
        "source": 'required = false\n[sources.file]\ntype = "file"\npath = "deltas.jsonl"',
    }
    daemon = serve(**options)
    page.goto(daemon.url + "/#/changes?all=1")
    expect_live(page)
    daemon.stop()
    background.call(fake.faults.outage)
    serve(listen=daemon.url.removeprefix("http://"), **options)
    expect(page.locator(".banner strong")).to_have_text("Incomplete")
    expect(page.locator(".gap", has_text="Not watching since")).to_be_visible()
    expect(entries(page, re.compile("removed|out of sight"))).to_have_count(0)


@with_and_without_history
def test_a_restart_from_an_older_save_is_no_rollback(page, background, fake, shop, serve, tmp_path, history):
    options = {"top": 'state_dir = "state"\n' + "[history]" * history, "source": 'status_interval = "off"'}
    daemon = serve(**options)
    daemon.wait_ready()
    daemon.stop()  # which saves
    [snapshot] = tmp_path.glob("state/*.snapshot")
    older = snapshot.read_bytes()
    options["listen"] = daemon.url.removeprefix("http://")
    daemon = serve(**options)
    page.goto(daemon.url + "/#/changes?scope=shop&kind=unit")
    expect_live(page)
    background.call(shop.set_status, "web/0", "blocked", "Needs a database")
    background.call(shop.add_unit, "web")
    background.call(shop.remove, "unit", "web/1")
    truth = [re.compile(text) for text in ("^web/1removed", "^web/2added", "^web/0.*active → blocked")]

    def expect_only(texts):
        for text in texts:
            expect(entries(page, text)).to_have_count(1)
        expect(entries(page)).to_have_count(len(texts))

    expect_only(truth)
    daemon.kill()
    snapshot.write_bytes(older)  # it may have saved again by now
    outage = background.call(fake.faults.outage)
    serve(**options)
    expect(page.locator(".gap", has_text="Not watching since")).to_be_visible()
    expect_only(truth if history else [])
    if history:
        lanes = view(daemon.url, "timeline", scope="shop")["lanes"]["items"]
        assert {lane["name"]: lane.get("gone") for lane in lanes} == {"web/0": None, "web/1": "removed", "web/2": None}
    background.call(outage.clear)
    expect_live(page)
    page.reload()
    expect_only(truth)
    expect(entries(page, "found on resync")).to_have_count(0 if history else 3)


@with_and_without_history
def test_a_scope_keeps_its_changes_through_a_thousand_elsewhere_and_a_reload(page, background, cluster, watch, history):
    url = watch("configmaps", history=history)
    background.call(cluster.create, config_map("mine"))
    background.call(lambda: [cluster.create(config_map(f"other-{n}", "kube-system")) for n in range(1010)])
    page.goto(url + "/#/changes")
    expect(entries(page).first).to_contain_text("other-1009")
    link(page, "Older").click()
    expect(entries(page).first).to_contain_text("other-959")

    page.goto(url + "/#/changes?scope=default")
    page.reload()
    expect(entries(page)).to_have_text([re.compile("^mineadded")])
    expect(page.locator(".reach")).to_contain_text("History begins at" if history else "remembers changes since")

    names, place = [], {}
    while place is not None:
        data = view(url, "changes", **place)
        names += [item["name"] for item in data["items"]]
        place = data["older"] and {"before": data["older"]}
    assert names == [*(f"other-{n}" for n in reversed(range(1010))), "mine"]
    for wrong in ("x", "1~2~3", "nan~~0", "1e99~~0"):
        assert view(url, "changes", before=wrong)["code"] == "refused"


@with_and_without_history
def test_differences_can_be_read(page, background, cluster, watch, history):
    def apply(manifest):
        applied = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(manifest)}
        background.call(cluster.apply, {**manifest, "metadata": {**manifest["metadata"], "annotations": applied}})

    def release(image, names, ending, password, value):
        env = [{"name": name, "value": name.lower()} for name in names]
        template = {
            "metadata": {"labels": {"a": "b"}},
            "spec": {"containers": [{"name": "web", "image": image, "env": env}]},
        }
        spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
        apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec})
        apply(config_map("long", text="the same line\n" * 300 + ending))
        apply(config_map("wide", **{f"key{n:03}": value for n in range(250)}))
        apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}, "data": {"password": password}})

    release("web:1", "BCDEF", "workers = 4", "aHVudGVyMg==", "old")
    url = watch("deployments", "configmaps", "secrets", history=history)
    release("web:2", "ABCDEF", MARKUP, "c3dvcmRmaXNo", "new")
    page.goto(url + "/#/changes")

    lines = entries(page, "deployments").locator(".difference")
    expect(lines).to_have_count(2)
    expect(lines.filter(has_text="image")).to_contain_text("web:1 → web:2")
    expect(lines.filter(has_text="env")).to_contain_text('[?(@.name=="A")]: added')
    long = entries(page, "data.text")
    expect(long.locator(".excerpt :is(del, ins)")).to_have_text(["301 - workers = 4", f"301 + {MARKUP}"])
    long.get_by_role("button", name="Show in full").click()
    expect(long.locator("pre").last).to_have_text("the same line\n" * 300 + MARKUP)
    entries(page, "wide").get_by_role("button", name="and 193 or more").click()
    expect(entries(page, "wide").locator(".difference")).to_have_count(250)
    expect(entries(page, "login").locator(".difference")).to_have_text("data.password: changed (redacted)")

    background.call(cluster.delete, "secrets", "login")
    expect(page.locator("main")).not_to_contain_text("last-applied")
    entries(page, "removed").get_by_role("button", name="Show it as it last was").click()
    expect(entries(page, "removed").locator("pre")).to_contain_text('"password": "<redacted>"')
    assert not re.search("aHVudGVyMg|c3dvcmRmaXNo", page.content())


def test_pause_bookkeeping_and_a_break_in_the_connection(page, background, shop, serve):
    daemon = serve(source='status_interval = "off"')
    daemon.wait_ready()
    proxy = Proxy(background, daemon.url)
    page.goto(proxy.url + "/#/changes?scope=shop&kind=unit")
    expect(page.locator(".empty")).to_contain_text("No change was seen since")
    proxy.close()
    expect(page.locator(".banner strong")).to_have_text("Disconnected")
    background.call(shop.set_status, "web/1", "blocked", "first")
    proxy.is_open = True
    expect(entries(page)).to_have_text([re.compile("web/1.*blocked.*first")])

    page.get_by_role("button", name="Pause").click()
    background.call(shop.set_agent_status, "web/0", "executing", "running a hook")
    daemon.wait_until(lambda: len(view(daemon.url, "changes", scope="shop", kind="unit")["items"]) == 2)
    link(page, "Feeds").click()
    expect(page.locator("h1")).to_have_text("Feeds")
    for move in (page.go_back, page.reload):
        move()
        expect(page.get_by_role("button", name="Resume")).to_be_visible()
        expect(entries(page)).to_have_count(1)
    page.get_by_role("button", name="Resume").click()
    expect(entries(page)).to_have_count(2)

    page.goto(proxy.url + "/#/changes")
    expect(entries(page, "web/1")).to_be_visible()
    expect(entries(page, "running a hook")).to_have_count(0)
    page.get_by_role("link", name="Show bookkeeping").click()
    expect(entries(page, "running a hook")).to_be_visible()


@with_and_without_history
def test_a_workloads_lanes_are_troubled_first_paged_and_keep_deleted_pods(page, background, cluster, watch, history):
    labels, kind = {"pod-template-hash": "5d8"}, {"apiVersion": "apps/v1", "kind": "ReplicaSet"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod("")["spec"]}}
    replicas = background.call(cluster.create, {**kind, "metadata": {"name": "web-5d8"}, "spec": spec})
    owner = {**kind, "name": "web-5d8", "uid": replicas["metadata"]["uid"]}
    made = {"ownerReferences": [owner], "labels": labels}
    background.call(lambda: [cluster.create(pod(f"web-{n}", **made)) for n in range(35)])
    background.call(cluster.create, pod("web-other"))
    background.call(cluster.create, config_map("settings", memory="1Gi"))
    url = watch("pods", "configmaps", history=history)
    page.goto(url + "/#/timeline?scope=default&application=web")
    expect(page.locator(".pager")).to_contain_text("1 to 30 of 35")

    background.call(cluster.patch, "configmaps", "settings", {"data": {"memory": "1Mi"}})
    expect(page.locator("a.diamond")).to_have_attribute("aria-label", re.compile("settings: data.memory"))
    failed = {"status": {"phase": "Failed", "reason": "Evicted"}}
    background.call(cluster.patch, "pods", "web-33", failed, subresource="status")
    background.call(cluster.delete, "pods", "web-33")
    expect(page.locator(".lane").nth(2).locator(".label")).to_have_text("web-33removed")
    expect(page.locator(".lane").nth(2).locator(".stretch.red")).to_have_text("Evicted")
    expect(page.locator(".incident")).to_contain_text(re.compile("web-33Evicted.*removed at.*data.memory: 1Gi → 1Mi"))
    expect(page.get_by_role("slider")).to_have_count(int(history))
    assert view(url, "timeline", scope="default", span="-1")["parameter"] == "span"
    assert view(url, "timeline", source="k8s")["in"] == "k8s, outside its models or namespaces"


def test_a_kind_that_history_leaves_out_gets_no_lanes(background, cluster, watch):
    background.call(cluster.create, pod("web"))
    data = view(watch("pods", "configmaps", history=History(kinds=["!pods"])), "timeline", scope="default")
    assert not data["lanes"]["total"]
    assert "history leaves out pods of k8s" in data["doubts"]


def test_a_turn_is_brief_beside_the_overview_and_a_lane_is_not_green_unwatched(page, background, fake, shop, follow):
    page.goto(follow())
    expect_live(page)
    background.call(shop.set_status, "web/0", "blocked", "Needs a database")
    turn = region(page, "Recent changes").locator("li", has_text="web/0")
    expect(turn).to_contain_text("Needs a database")
    expect(turn.locator(".difference")).to_have_count(0)
    turn.get_by_role("button", name="Show the fields").click()
    expect(turn).to_contain_text("workload_status.current: active → blocked")

    link(page, "What happened").click()
    state = page.locator(".lane", has_text="web/1").locator(".label .mark")
    expect(state).to_have_class("mark green")
    background.call(fake.faults.outage)
    expect(state).to_have_class("mark unknown")
