"""Search: what it finds, in which order, what it admits to, and what Enter opens."""

import json
import re
from datetime import UTC, datetime

import attrs
from playwright.sync_api import expect

from cachewatch import History, Kind, juju
from cachewatch.server.views import _search
from cachewatch.testing import ScriptedSource
from tests.support.browser import MARKUP, link, saved, thing, view
from tests.support.daemon import fetch
from tests.support.data import capture
from tests.support.waiting import eventually


@attrs.frozen
class Host:
    state: str = "running"
    message: str = ""
    cores: int = 1
    password: str = ""


class HostKind(Kind):
    def redact(self, value, hide):
        return attrs.evolve(value, password=hide("password", value.password))


def hosts(name="lab", **values):
    source = ScriptedSource(name, [HostKind("host", Host)], required=name == "lab")
    for key, value in values.items():
        source.put("host", key.replace("_", "-"), value)
    return source


def search(url, q, **more):
    eventually(lambda: fetch(url, "/readyz").status == 200)
    return view(url, "search", q=q, **more)


def names(url, q, **more):
    return [item["name"] for item in search(url, q, **more)["items"]]


def enter(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def expect_entity(page, kind, name):
    expect(page).to_have_url(re.compile(rf"#/entity\?.*kind={kind}&.*name={re.escape(name)}$"))


def test_enter_opens_the_exact_match(page, demo):
    page.goto(demo.url)
    demo.wait_until(lambda: "job" in {item["kind"][:3] for item in search(demo.url, "checkout/1")["items"]})
    for text, kind, name in [
        ("checkout/1", "unit", "checkout/1"),
        ("shop machine 5", "machine", "5"),
        ("10.92.0.15", "unit", "checkout/1"),
        ("machine 5", "machine", "5"),
        ("Grafana", "application", "grafana"),
    ]:
        enter(page, text)
        expect_entity(page, kind, name)
        page.go_back()
        expect(page.get_by_role("searchbox")).to_have_value(text)
    enter(page, "shop")
    expect(page).to_have_url(re.compile(r"#/browse\?source=demo&scope=[0-9a-f-]{36}$"))


def test_a_large_model_is_found_by_name_and_by_any_of_its_addresses(page, embed):
    path = capture("status/openstack-large-2.9.31.json")
    url = embed(juju.FileSource(path))
    machines = json.loads(path.read_text())["machines"]
    machines |= {name: each for machine in machines.values() for name, each in machine.get("containers", {}).items()}
    owners = [(address, name) for name, each in machines.items() for address in each.get("ip-addresses", ())]
    assert len(owners) == 603
    assert names(url, "keystone")[:4] == ["keystone", "keystone/0", "keystone/1", "keystone/2"]
    page.goto(url)
    enter(page, "keystone")
    expect_entity(page, "application", "keystone")
    enter(page, "10.130.48.19")
    expect_entity(page, "machine", "0")
    for address, name in owners[::20]:
        assert names(url, f"machine {address}")[0] == name


def test_reasons_and_messages_are_found(page, background, shop, follow):
    background.call(shop.set_agent_status, "web/1", "failed", "resolver loop error")
    pending = background.call(shop.add_machine)
    background.call(shop.set_agent_status, pending, "pending")
    background.call(shop.set_status, pending, "allocating", "no matching agent binaries (amd64)")
    page.goto(f"{follow()}/#/search?q=Resolver+loop")
    expect(page.locator("tbody tr")).to_have_text([re.compile("web/1.*failed.*resolver loop error")])
    page.get_by_role("searchbox").fill("agent binaries (amd64)")
    expect(page.locator("td.name")).to_have_text([pending])


def test_enter_keeps_a_chosen_status(page, embed):
    page.goto(embed(hosts(web=Host(), web_1=Host("error", MARKUP), web_2=Host("blocked"), db=Host("error"))))
    expect(page.locator(".tile")).to_have_count(1)
    page.keyboard.press("/")
    page.keyboard.type("we")
    expect(page.locator("td.name")).to_have_text(["web-1", "web-2", "web"])
    page.get_by_role("link", name="Failing").click()
    expect(page.locator("td.prose")).to_have_text([MARKUP])
    enter(page, "web")
    expect_entity(page, "host", "web-1")
    page.go_back()
    expect(page.locator("td.name")).to_have_text(["web-1"])
    expect(page.get_by_role("link", name="Failing")).to_have_attribute("aria-current", "true")


def test_results_follow_changes_and_keep_the_focus(page, background, embed):
    source = hosts(a=Host("blocked", "no database"), b=Host())
    page.goto(f"{embed(source)}/#/search?q=database")
    link(page, "a").focus()
    background.call(source.put, "host", "b", Host("error", "database lost"))
    expect(page.locator("td.name")).to_have_text(["b", "a"])
    expect(link(page, "a")).to_be_focused()


def test_expressions_select_and_their_mistakes_are_shown(page, embed):
    url = embed(hosts(web=Host(cores=8), db=Host(cores=16), ci=Host(message="load(5m) > 3 &&")))
    assert names(url, "cores > 4") == ["db", "web"]
    assert names(url, 'hosts web cores > 4 && state == "running"') == ["web"]
    assert names(url, "cores== 8") == ["web"]
    assert names(url, "cores in [1, 8]") == ["ci", "web"]
    assert names(url, "load(5m) > 3 &&") == ["ci"]
    page.goto(url)
    page.get_by_role("searchbox").fill("host cors > 4")
    expect(page.locator(".message.red")).to_contain_text('did you mean "cores"')
    page.get_by_role("searchbox").fill("cores > 4 && && true")
    expect(page.locator(".message.red mark")).to_have_text("&")
    page.get_by_role("searchbox").fill("16 / (cores - 1) > 1")
    expect(page.locator("td.name")).to_have_text(["web"])
    expect(page.locator(".message.yellow")).to_contain_text("no answer for 1 entity, such as host ci")


def test_an_expression_is_put_only_to_the_kinds_that_have_its_fields(demo):
    found = search(demo.url, 'agent_status.current != ""')
    assert {item["kind"] for item in found["items"]} == {"unit", "machine"}
    assert not (found["untested"] or found["mistake"] or found["gaps"])


def test_kubernetes_objects_are_found_and_secrets_are_not(embed, tmp_path):
    spec = {"containers": [{"name": "app"}]}
    killed = {"name": "app", "state": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}}
    items = [
        thing("Pod", "a", spec=spec, status={"phase": "Failed", "containerStatuses": [killed], "podIP": "10.0.0.10"}),
        thing("Pod", "b", labels={"app": "web"}, spec=spec, status={"podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]}),
        thing("Secret", "login", data={"password": "aHVudGVyMg=="}),
    ]
    url = embed(saved(tmp_path, items), hosts(web=Host(password="hunter2")))
    assert names(url, "oomkilled") == ["a"]
    assert names(url, "pod app=web") == names(url, "fd00::1") == ["b"]
    assert names(url, "10.0.0.1") == ["b", "a"]
    assert names(url, "secret login") == ["login"]
    assert search(url, "shop")["best"]["scope"] == "shop"
    assert names(url, "aHVudGVyMg") == names(url, "hunter2") == []
    for guess in ('secret data.password == "aHVudGVyMg=="', 'host password.startsWith("h")'):
        found = search(url, guess)
        assert not found["items"]
        assert "redacted" in found["untested"]["why"]


def test_what_could_not_be_searched_is_said(page, background, embed):
    source, down = hosts(web=Host()), hosts("far")
    source.corrupt("host", "db")
    with down.outage():
        page.goto(f"{embed(source, down)}/#/search?q=db")
        note = page.locator(".message.yellow")
        expect(note).to_contain_text("host db could not be decoded")
        expect(note).to_contain_text("connection refused")
        page.get_by_role("searchbox").fill("web")
        expect(page.locator("td.state")).to_have_text(["running"])
        background.call(source.corrupt, "host", "web")
        expect(page.locator("td.state")).to_have_text(["unreadable"])


def test_the_past_is_searched_as_it_was(page, background, embed, tmp_path):
    source = hosts(web=Host("error", "disk full"))
    url = embed(source, history=History(directory=tmp_path))
    eventually(lambda: fetch(url, "/v1/history").json().get("items"))
    then = datetime.now(UTC).isoformat().replace("+00:00", "Z")
    background.call(source.remove, "host", "web")
    eventually(lambda: not names(url, "disk"))
    page.goto(f"{url}/#/?at={then}")
    expect(page.locator(".banner.past")).to_be_visible()
    enter(page, "disk")
    expect(page).to_have_url(re.compile(r"#/entity\?.*name=web&at="))


def test_among_many_an_exact_name_comes_at_once_and_the_list_is_bounded(page, embed, monkeypatch):
    monkeypatch.setattr(_search, "_MOST_AT_ONCE", 100)
    monkeypatch.setattr(_search, "_MOST_LISTED", 120)
    url = embed(hosts(**{f"web_{n}": Host("error" if n == 199 else "running") for n in range(200)}))
    first = search(url, "web-1")
    assert (first["partial"], first["matches"], first["best"]["exact"]) == (True, 1, True)
    assert names(url, "web", all=1, show="red") == ["web-199"]
    page.goto(f"{url}/#/search?q=web&page=2")
    expect(page.get_by_role("status")).to_have_text("200 matches")
    expect(page.locator(".pager")).to_contain_text("51 to 100 of 120")
    enter(page, "error")
    expect_entity(page, "host", "web-199")


def test_typing_on_abandons_the_search_before(page, embed):
    page.goto(embed(hosts(web=Host())))
    with page.expect_request(re.compile(r"search\?q=w$")):
        page.route(re.compile(r"search\?q=w$"), lambda route: None)
        page.get_by_role("searchbox").fill("w")
    with page.expect_event("requestfailed", lambda request: request.url.endswith("q=w")):
        page.get_by_role("searchbox").fill("we")
    expect(page.locator("td.name")).to_have_text(["web"])
